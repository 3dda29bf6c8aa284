"""Helpers for the tests of sessions: projects, callers, entries, and calls that return a recorder's state."""

import copy
import json
import re
import shlex
import sys

from harness import SERVERS, build_mock_entry, is_running, wait_until

TOOLS = {"echo": {}, "read": {"inputSchema": {}, "annotations": {"readOnlyHint": True}}}
WRITE = ("call", "s", "echo", "whoami:=true", "--no-check")
READ = ("call", "s", "read", "whoami:=true", "--no-check")


def create_repository(directory):
    for name in (".git", "sub"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    return directory


def build_agent_env(name, **variables):
    """Return the environment of an agent whose harness sets the session id `name`."""
    return {"CODEX_THREAD_ID": name, **variables}


def list_sessions(cli):
    return cli("session", "list", "--json").parse_json()


def create_projects(cli):
    """Return two repositories, of which the first is the default working directory."""
    return create_repository(cli.cwd), create_repository(cli.home / "other")


def extend_env(recorder, **env):
    return {**recorder.entry, "env": {**recorder.entry["env"], **env}}


def extend_args(recorder, *args):
    return {**recorder.entry, "args": [*recorder.entry["args"], *args]}


def configure_store(cli, recorder, name="notes.json", **entry_keys):
    """Configure a server that reads its store at startup and rewrites it in each write. Return the store's path."""
    store = cli.home / name
    cli.configure(s={**extend_env(recorder, RECORDER_STORE=store), **entry_keys})
    return store


def build_note_store_entry(recorder, *flags, **env):
    """Return an entry for servers/note_store.py, which logs to `recorder`."""
    return {**extend_env(recorder, **env), **build_mock_entry("note_store.py", *flags)}


def write_server_script(path, *arguments):
    """Write a script that runs the recorder with `arguments` appended to its argv."""
    path.parent.mkdir(parents=True, exist_ok=True)
    run_statement = f"runpy.run_path({str(SERVERS / 'recorder.py')!r})"
    path.write_text(f"#!{sys.executable} -IS\nimport runpy, sys\nsys.argv += {arguments!r}\n{run_statement}\n")
    return path


def wrap_in_shell(cli, setup_command):
    """Return a copy of `cli` whose commands run after the shell command `setup_command`."""
    wrapped_cli = copy.copy(cli)
    wrapped_cli.mcpc_command = ["sh", "-c", f'{setup_command} && exec "$@"', "sh", *cli.mcpc_command]
    return wrapped_cli


def call_write(cli, *arguments, **options):
    """Make a write to server `s`. Return the server's state, with mcpc's stderr as `stderr`."""
    result = cli(*WRITE, *arguments, **options)
    return {**result.parse_json(), "stderr": result.stderr}


def call_read(cli, *arguments, **options):
    """Like `call_write`, but call the read-only tool of `TOOLS`."""
    result = cli(*READ, *arguments, **options)
    return {**result.parse_json(), "stderr": result.stderr}


def expect_rejection(cli, recorder, *arguments, kind, **options):
    """Assert that a write exits 3 with an error of `kind` and is not sent. Return the `CommandResult`.

    With `kind=None`, the error is printed as text.
    """
    call_count = len(recorder.list_calls())
    result = cli(*WRITE, *arguments, exit_code=3, kind=kind, **options)
    assert len(recorder.list_calls()) == call_count
    return result


def parse_printed_command(hint, action):
    """Return the arguments of the `mcpc session ACTION` command that `hint` suggests."""
    match = re.search(rf"mcpc ((?:--\S+ )*session {action} .*)", hint)
    assert match, hint
    return shlex.split(match[1])


def assert_one_warning(stderr, *substrings):
    """Assert that `stderr` is exactly one warning line, which contains each of `substrings`."""
    [line] = stderr.splitlines()
    assert line.startswith("warning: "), line
    for substring in substrings:
        assert substring in line, line


def format_batch_line(server="s", tool="echo", **arguments):
    return json.dumps({"server": server, "tool": tool, "arguments": arguments}) + "\n"


def list_running_pids(recorder):
    return list(filter(is_running, recorder.list_pids()))


def read_notes(store):
    return json.loads(store.read_text())


class BlockedCall:
    """A write that server `s` has received, and to which it responds only in `finish`."""

    def __init__(self, cli, recorder, *arguments, **options):
        call_count = len(recorder.list_calls())
        self._release_file = recorder.directory / f"release-{call_count}"
        self._process = cli.start(*WRITE, f"until={self._release_file}", *arguments, **options)
        wait_until(lambda: len(recorder.list_calls()) > call_count)

    def finish(self):
        self._release_file.touch()
        stdout, stderr = self._process.communicate(timeout=60)
        assert self._process.returncode == 0, stderr
        return json.loads(stdout)
