"""--restricted and --read-only: what they allow, and that no later argument overrides them."""

import json
import re
import shlex

import pytest
from harness import CliRunner, Recorder, is_running
from servers.elicitation_setup import (
    CONFIRM_FORM,
    NAME_FORM,
    build_ask_arguments,
    build_work_arguments,
    configure_elicitation_server,
    has_accepted,
    parse_call_id,
)
from servers.oauth_mock import PublicServer, run_protected_server
from servers.oauth_user import install_mock_browser
from terminal import Terminal

from mcpc import COMMANDS, RESTRICTED_COMMANDS

parametrize_mode_flags = pytest.mark.parametrize("mode_flag", ["--restricted", "--read-only"])
OBJECT_SCHEMA = {"type": "object"}
TOOLS = {
    "lookup": {"inputSchema": OBJECT_SCHEMA, "annotations": {"readOnlyHint": True}},
    "update": {"inputSchema": OBJECT_SCHEMA, "annotations": {"readOnlyHint": False}},
    "unannotated": OBJECT_SCHEMA,
    "string_hint": {"inputSchema": OBJECT_SCHEMA, "annotations": {"readOnlyHint": "true"}},
}
ALICE_ENV = {"CLAUDE_CODE_SESSION_ID": "alice"}
BOB_ENV = {"CLAUDE_CODE_SESSION_ID": "bob"}
LOOKUP_COMMAND = ["call", "s", "lookup"]
LOOKUP_CALL = [*LOOKUP_COMMAND, "a=1"]

DENIED_FLAGS = [
    "--config other.json",
    "--config=other.json",
    "-H X-Team:blue",
    "-HX-Team:blue",
    "--header=X-Team:blue",
    "--login",
    "-o ../out.json",
    "--output=.git/config",
    "--output-dir ../saved",
]
DENIED_COMMANDS = [
    "run SERVER",
    "connect s",
    "lint s",
    "connect SERVER",
    "serve .",
    "-f hosts",
    "s -o records.json",
    "URL",
    "HOST echo text=a",
    "call URL echo text=a",
    "call-tool URL echo text=a",
    "list-tools HOST",
    "info URL",
    "read URL a://b",
    "request URL ping",
    "watch URL",
    "session start URL --session mine",
    "add other URL",
    "remove s",
    "import",
    "create-config new.json",
    "trust",
    "login s",
    "logout s",
    "doctor",
    "daemon stop",
    "daemon restart",
    "daemon start --foreground",
    "daemon logs",
    "session attach s",
    "session cleanup",
    "_pack packed",
    "completion bash",
    "_complete mcpc",
    "call s lookup a@=../secret",
    "call s lookup a@=link",
    "call s lookup a@=~/secret",
]


def set_up_project(cli, **entry_keys):
    """Make the working directory a repository, configure server `s` with `entry_keys`, and return its `Recorder`."""
    (cli.cwd / ".git").mkdir()
    server = Recorder(cli.tmp / "server", TOOLS)
    cli.configure(s={**server.entry, **entry_keys})
    return server


@pytest.fixture
def server(cli):
    return set_up_project(cli)


class MonitoredProject:
    """A project with a running daemon, and the files and servers that a denied command must not affect."""

    def __init__(self, cli, http_server):
        self.cli = cli
        self.http_server = http_server
        self.server = set_up_project(cli)
        self._other_server = Recorder(cli.tmp / "other", TOOLS)
        other_entry = self._other_server.entry
        (cli.cwd / "other.json").write_text(json.dumps({"mcpServers": {"s": other_entry}}))
        (cli.cwd / ".mcp.json").write_text(json.dumps({"mcpServers": {"untrusted": other_entry}}))
        (cli.cwd / "hosts").write_text(http_server.url)
        for directory in (cli.cwd.parent, cli.home):
            (directory / "secret").write_text("secret")
        (cli.cwd / "link").symlink_to("../secret")
        command = shlex.join(
            ["env", f"RECORDER_DIRECTORY={self._other_server.directory}", other_entry["command"], *other_entry["args"]]
        )
        self._placeholders = {"URL": http_server.url, "HOST": f"127.0.0.1:{http_server.port}", "SERVER": command}
        cli(*LOOKUP_CALL)
        self._initial_snapshot = self._take_snapshot()

    def _take_snapshot(self):
        directories = (self.cli.cwd, self.cli.config.parent, self.cli.home / ".local" / "share")
        paths = [path for directory in directories for path in directory.rglob("*")]
        return {
            "files": {path: path.is_file() and path.read_bytes() for path in paths},
            "sibling_paths": sorted(self.cli.cwd.parent.iterdir()),
            "calls": self.server.list_calls(),
            "pids": self.server.list_pids(),
            "other_server_messages": self._other_server.list_received(),
            "http_requests": list(self.http_server.requests),
        }

    def assert_unchanged(self):
        assert self._take_snapshot() == self._initial_snapshot

    def assert_denied(self, mode_flag, arguments, **options):
        """Assert that `mode_flag` denies `arguments`, in which URL, HOST and SERVER are placeholders."""
        arguments = [self._placeholders.get(argument, argument) for argument in arguments]
        result = self.cli(mode_flag, *arguments, exit_code=2, kind="access_denied", **options)
        assert result.message.startswith(f"{mode_flag} "), arguments
        self.assert_unchanged()


@pytest.fixture(scope="module")
def project(mcpc_command, tmp_path_factory):
    cli = CliRunner(mcpc_command, tmp_path_factory.mktemp("restricted"), use_daemon=True)
    with PublicServer() as http_server:
        project = MonitoredProject(cli, http_server)
        yield project
    try:
        cli(*LOOKUP_CALL)
        assert len(project.server.list_pids()) == 1  # no denied command stopped the daemon
    finally:
        cli.close()


@parametrize_mode_flags
@pytest.mark.parametrize("flag", DENIED_FLAGS)
def test_denied_flag_is_rejected_at_every_position(project, mode_flag, flag):
    for index in range(len(LOOKUP_CALL) + 1):
        project.assert_denied(mode_flag, [*LOOKUP_CALL[:index], *flag.split(), *LOOKUP_CALL[index:]])


@pytest.mark.parametrize("line", DENIED_COMMANDS)
def test_denied_command_is_rejected_after_other_arguments(project, line):
    project.assert_denied("--restricted", line.split())
    project.assert_denied("--read-only", ["-v", "--restricted", *line.split()])
    if " -" not in f" {line}":
        project.assert_denied("--restricted", ["-t", "5", "--", *line.split()])


@parametrize_mode_flags
def test_denial_text_names_flag_and_command(project, mode_flag):
    error_line, hint_line = project.cli(mode_flag, "remove", "s", exit_code=2).stderr.splitlines()
    assert error_line == f"error: {mode_flag} rejects command 'remove'"
    assert hint_line.startswith("hint: ")
    project.assert_unchanged()


@parametrize_mode_flags
def test_restrictions_also_apply_without_daemon(project, mode_flag):
    for line in ("call s lookup --config other.json", "call URL echo text=a", "call s lookup a@=link", "run SERVER"):
        project.assert_denied(mode_flag, ["--no-daemon", *line.split()])


@parametrize_mode_flags
def test_config_variable_is_rejected(project, mode_flag):
    project.assert_denied(mode_flag, LOOKUP_CALL, env={"MCPC_CONFIG": "other.json"})


@parametrize_mode_flags
def test_url_in_batch_is_rejected(project, mode_flag):
    line = json.dumps({"server": project.http_server.url, "tool": "echo", "arguments": {"text": "a"}})
    error = project.cli(mode_flag, "batch", input=line, exit_code=1).parse_json()["error"]
    assert error["kind"] == "access_denied"
    assert mode_flag in error["message"]
    project.assert_unchanged()


@parametrize_mode_flags
def test_file_outside_project_is_rejected_in_stdin_arguments(project, mode_flag):
    project.assert_denied(mode_flag, [*LOOKUP_COMMAND, "-"], input="a@=../secret")


def test_untrusted_server_is_rejected_without_trust_prompt(project):
    terminal = Terminal(project.cli, "--restricted", "call", "untrusted", "lookup", "{}")
    assert terminal.finish() == 2
    assert "Trust this file?" not in terminal.text
    assert "mcpc trust" in terminal.text
    project.assert_unchanged()


@pytest.mark.parametrize(
    "flags, kind",
    [
        (["--restricted=false"], "invalid_usage"),
        (["--no-restricted"], "unknown_flag"),
        (["--restricted", "--read-only=0"], "invalid_usage"),
    ],
    ids=str,
)
def test_later_flag_cannot_disable_restricted_mode(project, flags, kind):
    project.cli("--read-only", "call", "s", "update", "{}", *flags, exit_code=2, kind=kind)
    project.assert_unchanged()


def test_every_command_is_allowlisted_or_tested_as_denied():
    tested_commands = {line.split()[0] for line in DENIED_COMMANDS}
    assert set(COMMANDS) - set(RESTRICTED_COMMANDS) - tested_commands == {"scan"}  # tested through -f and -o


def test_login_is_not_started_on_terminal(cli_without_daemon):
    list_opened_urls = install_mock_browser(cli_without_daemon)
    with run_protected_server() as server:
        cli_without_daemon.configure(work={"url": server.url})
        terminal = Terminal(cli_without_daemon, "--restricted", "call", "work", "echo", "text=a")
        assert terminal.finish() == 4
        assert "mcpc login work" in terminal.text
        assert list_opened_urls() == []
        assert server.provider.list_authorizations() == []


@parametrize_mode_flags
def test_listings_and_calls_with_project_files_are_allowed(cli, server, mode_flag):
    subdirectory = cli.cwd / "sub"
    subdirectory.mkdir()
    (cli.cwd / "note").write_text("hello")
    for arguments in ([], ["search", "lookup"], ["list-tools", "s"], ["info", "s", "lookup"], ["s"]):
        assert "lookup" in cli(mode_flag, *arguments).stdout
    result = cli(mode_flag, "s", "lookup", "a@=../note", "b@=-", "-o", "out.json", input="piped", cwd=subdirectory)
    assert result.parse_json() == {"a": "hello", "b": "piped"}
    assert "hello" in (subdirectory / "out.json").read_text()


def test_home_directory_is_not_a_project(cli_without_daemon):
    cli = cli_without_daemon
    server = set_up_project(cli)
    (cli.home / "secret").write_text("secret")
    result = cli("--restricted", *LOOKUP_COMMAND, "a@=secret", cwd=cli.home, exit_code=2, kind="access_denied")
    assert "--restricted" in result.message
    assert server.list_calls() == []


def test_working_directory_set_by_model_is_not_a_project(cli_without_daemon):
    """Codex and Gemini CLI let the model set the working directory without a `cd` that a rule could match."""
    cli = cli_without_daemon
    server = set_up_project(cli)
    original_config = cli.config.read_text()
    for arguments in (["a@=mcp_servers.json"], ["a=1", "-o", "mcp_servers.json"]):
        result = cli(
            "--read-only", *LOOKUP_COMMAND, *arguments, cwd=cli.config.parent, exit_code=2, kind="access_denied"
        )
        assert "--read-only" in result.message
    assert server.list_calls() == []
    assert cli.config.read_text() == original_config


def test_answer_from_file_outside_project_is_rejected(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "legacy")
    (cli_with_daemon.home / "secret").write_text("secret")
    call_id = parse_call_id(cli_with_daemon("--restricted", *build_ask_arguments(NAME_FORM), exit_code=6))
    answer = "name@=~/secret"
    for arguments in (["answer", call_id, answer], build_ask_arguments(NAME_FORM, answers=[answer])):
        result = cli_with_daemon("--restricted", *arguments, exit_code=2, kind="access_denied")
        assert "--restricted" in result.message
    assert not has_accepted(server)


def test_read_only_denies_write_tool_in_every_call_form(cli, server):
    command_lines = [
        *(["call", "s", tool, "{}"] for tool in ("update", "unannotated", "string_hint")),
        ["s", "update", "{}"],
        ["call", "s", "update", "{}", "--no-check"],
        ["call", "s", "absent", "--no-check"],
        ["request", "s", "tools/call", '{"name": "update", "arguments": {}}'],
    ]
    if cli.use_daemon:
        command_lines.append(["call", "s", "update", "{}", "--detach"])
    for arguments in command_lines:
        result = cli("--read-only", *arguments, exit_code=2, kind="tool_denied")
        assert "--read-only" in result.message
        assert "readTools" in result.message
    batch_input = "".join(json.dumps({"server": "s", "tool": tool}) + "\n" for tool in ("update", "lookup"))
    batch_output = cli("--read-only", "batch", input=batch_input, exit_code=1).stdout
    denied_response, allowed_response = map(json.loads, batch_output.splitlines())
    assert denied_response["error"]["kind"] == "tool_denied"
    assert "readTools" in denied_response["error"]["message"]
    assert "result" in allowed_response
    assert [call["name"] for call in server.list_calls()] == ["lookup"]


def test_read_only_denies_write_method(cli, server):
    result = cli("--read-only", "request", "s", "records/delete", "{}", exit_code=2, kind="access_denied")
    assert "records/delete" in result.message
    assert server.list_received("records/delete") == []
    tools = cli("--read-only", "request", "s", "tools/list").parse_json()["tools"]
    assert [tool["name"] for tool in tools] == ["lookup"]


def test_read_tools_allows_more_tools_except_denied_ones(cli):
    server = set_up_project(cli, readTools=["un*", "string_hint"], denyTools=["string_hint"])
    tools = cli("--read-only", "list-tools", "s", "--json").parse_json()
    assert [tool["name"] for tool in tools] == ["lookup", "unannotated"]
    cli("--read-only", "call", "s", "unannotated", "{}")
    result = cli("--read-only", "call", "s", "string_hint", "{}", exit_code=2, kind="tool_denied")
    assert "denyTools" in result.message
    cli("--restricted", "call", "s", "update", "{}")
    assert [call["name"] for call in server.list_calls()] == ["unannotated", "update"]


def test_read_only_hint_comes_from_running_server_not_cache(cli, server):
    cli("--read-only", *LOOKUP_CALL)
    if cli.use_daemon:
        cli("session", "stop", "s")
    server.set_tools({"lookup": OBJECT_SCHEMA})
    result = cli("--read-only", *LOOKUP_CALL, exit_code=2, kind="tool_denied")
    assert "readTools" in result.message
    assert len(server.list_calls()) == 1


def test_restricted_mode_cannot_answer_call_of_tool_that_is_now_denied(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    call_id = parse_call_id(cli_with_daemon("--restricted", *build_ask_arguments(CONFIRM_FORM), exit_code=6))
    cli_with_daemon.configure(s={**server.entry, "denyTools": ["ask"]})
    cli_with_daemon("--restricted", "answer", call_id, "accept", exit_code=2, kind="tool_denied")
    assert not has_accepted(server)
    cli_with_daemon("--restricted", "cancel", call_id)


def test_read_only_cannot_answer_call_of_write_tool(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "legacy")
    call_id = parse_call_id(cli_with_daemon(*build_ask_arguments(CONFIRM_FORM), exit_code=6))
    result = cli_with_daemon("--read-only", "answer", call_id, "accept", exit_code=2, kind="tool_denied")
    assert "readTools" in result.message
    assert not has_accepted(server)
    cli_with_daemon("--restricted", "answer", call_id, "accept")
    assert has_accepted(server)


@parametrize_mode_flags
def test_only_owner_can_list_answer_or_cancel_call(cli_with_daemon, mode_flag):
    server = configure_elicitation_server(cli_with_daemon, "legacy", readTools=["ask"])
    call_id = parse_call_id(cli_with_daemon(mode_flag, *build_ask_arguments(CONFIRM_FORM), env=ALICE_ENV, exit_code=6))
    assert cli_with_daemon(mode_flag, "calls", "--json", env=BOB_ENV).parse_json() == []
    for arguments in (["wait", call_id], ["answer", call_id, "accept"], ["cancel", call_id]):
        result = cli_with_daemon(mode_flag, *arguments, env=BOB_ENV, exit_code=2, kind="access_denied")
        assert f"call {call_id}" in result.message
    assert not has_accepted(server)
    assert call_id in cli_with_daemon(mode_flag, "calls", env=ALICE_ENV).stdout
    cli_with_daemon(mode_flag, "answer", call_id, "accept", env=ALICE_ENV)


def test_only_owner_can_use_or_stop_named_session(cli_with_daemon):
    cli = cli_with_daemon
    server = set_up_project(cli)
    session_flags = ("--session", "mine")
    cli("--restricted", "session", "start", "s", *session_flags, env=ALICE_ENV)
    for arguments in (LOOKUP_CALL, *(["session", action, "s"] for action in ("start", "stop", "restart"))):
        result = cli("--restricted", *arguments, *session_flags, env=BOB_ENV, exit_code=2, kind="access_denied")
        assert "another user" in result.message
    session_env = {**BOB_ENV, "MCPC_SESSION": "mine"}
    result = cli("--restricted", *LOOKUP_CALL, env=session_env, exit_code=2, kind="access_denied")
    assert "another user" in result.message
    cli("--restricted", *LOOKUP_CALL, *session_flags, env=ALICE_ENV)
    assert len(server.list_calls()) == 1
    assert len(server.list_pids()) == 1
    result = cli("--restricted", "session", "stop", "s", *session_flags, "--json", env=ALICE_ENV)
    assert result.parse_json()["stopped"] == 1


@pytest.mark.parametrize("action", ["start", "stop", "restart"])
def test_session_command_requires_instance_that_caller_has_used(cli_with_daemon, action):
    server = set_up_project(cli_with_daemon)
    cli_with_daemon("--restricted", *LOOKUP_CALL, env=ALICE_ENV)
    result = cli_with_daemon("--restricted", "session", action, "s", env=BOB_ENV, exit_code=2, kind="access_denied")
    assert "--restricted" in result.message
    [pid] = server.list_pids()
    assert is_running(pid)
    cli_with_daemon("--restricted", "session", action, "s", env=ALICE_ENV)
    assert is_running(pid) == (action == "start")


def assert_suggested_commands_have_flag(result, mode_flag):
    """Assert that `result` suggests a command with `mode_flag`, and no allowed command without it."""
    output = result.stdout + result.stderr
    assert f"mcpc {mode_flag}" in output, result
    assert re.findall(rf"mcpc (?:{'|'.join(RESTRICTED_COMMANDS)}|--help|s)\b.*|(?m:^ +mcpc  .*)", output) == []


@parametrize_mode_flags
@pytest.mark.parametrize(
    "line",
    ["agent-help", "", "s", "info s lookup", "call s absent {}", "call s absent {} --json", "call", "--no-such-flag"],
)
def test_suggested_commands_include_mode_flag(project, mode_flag, line):
    result = project.cli(mode_flag, *line.split(), exit_code=None)
    assert_suggested_commands_have_flag(result, mode_flag)


def test_hints_for_detached_call_include_mode_flag(cli):
    configure_elicitation_server(cli, "legacy")
    result = cli("--restricted", *build_ask_arguments(CONFIRM_FORM), exit_code=6)
    assert_suggested_commands_have_flag(result, "--restricted")
    if cli.use_daemon:
        blocked_call = build_work_arguments(until=cli.tmp / "release")
        result = cli("--restricted", *blocked_call, exit_code=7, env={"MCPC_TIMERS": "wait=0.2"})
        assert_suggested_commands_have_flag(result, "--restricted")
