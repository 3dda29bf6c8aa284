"""With `IS_FORK_UNSAFE`, as on macOS, processes start by `posix_spawn` and get the same state as by `fork`."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys

import pytest
from harness import SOURCE, is_running, wait_until

import mcpc as library

PRINT_STATE_SCRIPT = """
import json, os, resource, sys
print(json.dumps({
    "argv": sys.argv[1:],
    "cwd": os.getcwd(),
    "umask": os.umask(0),
    "limit": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "ids": [os.getpid(), os.getsid(0), os.getpgid(0)],
    "descriptors": [fd for fd in range(256) if os.path.exists(f"/dev/fd/{fd}")],
}))
"""


@pytest.fixture
def spawned_pids(monkeypatch):
    """Enable `IS_FORK_UNSAFE`, and return the list of the pids that `os.posix_spawn` returns."""
    pids = []
    posix_spawn = os.posix_spawn

    def record_spawn(*arguments, **options):
        pids.append(posix_spawn(*arguments, **options))
        return pids[-1]

    monkeypatch.setattr(library, "IS_FORK_UNSAFE", True)
    monkeypatch.setattr(subprocess, "_USE_POSIX_SPAWN", True)  # as on macOS, whichever C library runs the test
    monkeypatch.setattr(os, "posix_spawn", record_spawn)
    return pids


def run_process(argv, cwd="/", **options):
    process = library.start_in_new_session(argv, str(cwd), stdout=subprocess.PIPE, **options)
    return process, process.communicate(timeout=60)[0]


def test_spawned_process_has_requested_state(spawned_pids, tmp_path):
    arguments = ["", "with space", "-c", "é\n", os.fsdecode(b"\xff")]
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource_limits = [(resource.RLIMIT_NOFILE, (77, hard_limit))]
    with open(os.devnull) as inheritable_file:
        os.set_inheritable(inheritable_file.fileno(), True)
        argv = [sys.executable, "-ISc", PRINT_STATE_SCRIPT, *arguments]
        process, output = run_process(argv, tmp_path, umask=0o027, limits=resource_limits, stdin=subprocess.DEVNULL)
    assert spawned_pids == [process.pid]
    assert json.loads(output) == {
        "argv": arguments,
        "cwd": str(tmp_path.resolve()),
        "umask": 0o027,
        "limit": 77,
        "ids": [process.pid] * 3,
        "descriptors": [0, 1, 2],
    }


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"LANG": "C"},
        {"LC_CTYPE": "C"},
        {"LC_CTYPE": ""},
        {"LC_ALL": "C", "TEXT": "é\n=", "BYTES": os.fsdecode(b"\xff"), "EMPTY": "", "a.b-c": "1"},
        {"PYTHONHOME": "/absent", "PYTHONPATH": "/absent", "PYTHONINSPECT": "1"},
    ],
    ids=["empty", "c_locale", "c_ctype", "empty_ctype", "unusual_values", "python_variables"],
)
def test_spawned_process_has_exact_environment(spawned_pids, env):
    output = run_process(["/usr/bin/env", "-0"], env=env)[1]
    variables = dict(os.fsdecode(pair).split("=", 1) for pair in output.split(b"\0")[:-1])
    variables.pop("__CF_USER_TEXT_ENCODING", None)  # macOS adds it
    assert variables == env


@pytest.mark.parametrize("name", ["PIPE", "XFSZ", "INT", "TERM"])
def test_spawned_process_has_default_signal_disposition(spawned_pids, tmp_path, name):
    process, _ = run_process(["/bin/sh", "-c", f"ulimit -c 0; kill -{name} $$"], tmp_path)
    assert process.returncode == -signal.Signals[f"SIG{name}"]


def test_spawned_process_keeps_argv0_and_resolves_executable_from_cwd(spawned_pids):
    assert run_process(["alias", "-c", "echo $0"], "/bin", executable="./sh")[1] == b"alias\n"


def test_process_group_exists_when_start_returns(spawned_pids):
    process = library.start_in_new_session(["/bin/sleep", "60"], "/")
    try:
        assert os.getpgid(process.pid) == process.pid
    finally:
        process.kill()
        process.wait()


def test_client_spawns_server_reaper_and_variable_command(cli_environment, cli_without_daemon, recorder, spawned_pids):
    cli_without_daemon.configure(
        s={**recorder.entry, "env": {**recorder.entry["env"], "VALUE": "${cmd:echo computed}"}}
    )
    with library.Client("s") as client:
        state = json.loads(client.call_tool("echo", {"whoami": True}, check=False)["content"][0]["text"])
    assert state["env"]["VALUE"] == "computed"
    assert state["pid"] in spawned_pids
    assert len(spawned_pids) == 3
    wait_until(lambda: not any(map(is_running, spawned_pids)))


def test_exec_failure_of_spawned_server_raises_unreachable(cli_environment, cli_without_daemon, spawned_pids):
    script = cli_without_daemon.cwd / "server"
    script.write_text("#!/absent/interpreter\n")
    script.chmod(0o755)
    with pytest.raises(library.Unreachable, match=os.strerror(errno.ENOENT)) as error_info, library.Client([script]):
        pass
    assert error_info.value.kind == "start_failed"


def test_browser_launcher_is_spawned(cli_environment, cli_without_daemon, spawned_pids, monkeypatch):
    monkeypatch.setenv("BROWSER", "touch")
    library.ClientProcessIO().open_browser(str(cli_without_daemon.cwd / "opened"))
    wait_until((cli_without_daemon.cwd / "opened").exists)
    assert len(spawned_pids) == 1


def list_users_of_name(code, name):
    """Return the names of `code` and its nested code objects that access the attribute or global `name`."""
    nested_codes = [constant for constant in code.co_consts if isinstance(constant, type(code))]
    nested_users = [user for nested_code in nested_codes for user in list_users_of_name(nested_code, name)]
    return [code.co_name, *nested_users] if name in code.co_names else nested_users


def test_source_has_no_preexec_fn_or_fork_call():
    assert "preexec_fn" not in SOURCE.read_text()
    assert list_users_of_name(library._MODULE_CODE, "fork") == []
    assert "start_in_new_session" in list_users_of_name(library._MODULE_CODE, "Popen")
