"""Containers with a read-only root, and containers whose PID 1 does not reap orphaned processes."""

import contextlib
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from harness import SOURCE, wait_until
from sandbox.sandboxes import create_namespaces, get_daemon_status, wrap_command

SYSTEM_PYTHON = "/usr/bin/python3"  # executable by every user
ARBITRARY_UID = 54321
PYTHON_INIT_SOURCE = "import time; print('ready', flush=True); time.sleep(600)"
# The setup commands of `create_namespaces`, whose PID 1 is `sleep` unless the command replaces it.
INIT_COMMANDS = {
    "sleep": "true",
    "python": shlex.join(["exec", sys.executable, "-ISc", PYTHON_INIT_SOURCE]),
    "shell": "echo ready && sleep 600",
}
WRAPPER_SCRIPT = '"$@"; exit'  # remains the server's parent, as npx does
BACKGROUND_CHILD_SCRIPT = 'sleep 600 >/dev/null 2>&1 & "$@"; exit'
SLOW_EXIT_SCRIPT = 'trap "" TERM; "$@"; exec sleep 600'
CALL = ("call", "s", "echo", "text=hello")


def wrap_in_read_only_container(cli, has_writable_tmp, *bwrap_flags):
    """Return a copy of `cli` that runs as a uid with no passwd entry, on a read-only root, under a shell as PID 1."""
    root_directory = cli.home.parent
    root_directory.chmod(0o755)
    executable = root_directory / "mcpc"
    pack_cli = wrap_command(cli)
    pack_cli.mcpc_command = [SYSTEM_PYTHON, str(SOURCE)]
    pack_cli("_pack", executable, "--no-daemon")
    entry = {"command": str(executable), "args": ["serve", "."]}
    (cli.cwd / "servers.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    bwrap_argv = [shutil.which("bwrap"), "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    bwrap_argv += ["--unshare-pid", "--as-pid-1", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    if has_writable_tmp:
        bwrap_argv += ["--perms", "1777", "--tmpfs", "/tmp"]
    setpriv_argv = ["setpriv", f"--reuid={ARBITRARY_UID}", f"--regid={ARBITRARY_UID}", "--clear-groups"]
    shell_argv = ["sh", "-c", WRAPPER_SCRIPT, "sh", str(executable)]
    container_cli = wrap_command(cli)
    container_cli.mcpc_command = [*bwrap_argv, *bwrap_flags, *setpriv_argv, *shell_argv]
    return container_cli


@pytest.mark.parametrize("has_writable_tmp", [True, False], ids=["writable_tmp", "read_only_tmp"])
@pytest.mark.parametrize("has_home", [True, False], ids=["read_only_home", "no_home"])
def test_doctor_passes_on_read_only_root(host_cli, has_home, has_writable_tmp):
    container_cli = wrap_in_read_only_container(host_cli, has_writable_tmp)
    env = {"HOME": host_cli.home if has_home else None, "TMPDIR": None, "PATH": "/usr/bin:/bin"}
    call_result = container_cli("--config", "servers.json", "call", "s", "run_command", "command=ls", env=env)
    assert "servers.json" in call_result.stdout
    findings = container_cli("--config", "servers.json", "doctor", "--json", env=env, exit_code=None).parse_json()
    assert findings["problems"] == []
    assert [report["state"] for report in findings["servers"]] == ["ok"]
    assert any("MCPC_OUTPUT_DIR to a writable" in note for note in findings["notes"]) != has_writable_tmp


def test_user_without_home_writes_nothing_to_working_directory(host_cli):
    host_cli.cwd.chmod(0o777)
    container_cli = wrap_in_read_only_container(host_cli, True, "--bind", host_cli.cwd, host_cli.cwd)
    env = {"HOME": None, "TMPDIR": None, "PATH": "/usr/bin:/bin"}
    result = container_cli("--config", "servers.json", "call", "s", "run_command", "command=ls", env=env)
    assert sorted(path.name for path in host_cli.cwd.iterdir()) == [".git", "servers.json"]
    assert "temporary instance" not in result.stderr


@contextlib.contextmanager
def create_container(cli, init_name="sleep"):
    with create_namespaces(cli, "--pid", "--mount-proc", setup_command=INIT_COMMANDS[init_name]) as container_cli:
        yield container_cli


def list_processes(container_cli):
    """Return the pid, name and state letter of each process in the container, except PID 1."""
    processes = []
    for path in Path(container_cli.root, "proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name, _, fields = (path / "stat").read_text().partition("(")[2].rpartition(") ")
            processes.append((int(path.name), name, fields[:1]))
    return [process for process in processes if process[0] != 1]


def list_final_zombies(container_cli):
    """Stop the daemon, wait for every process to exit, and return the zombies other than the daemon."""
    daemon_pid = get_daemon_status(container_cli).get("pid")
    container_cli("daemon", "stop")
    wait_until(lambda: all(state == "Z" for _, _, state in list_processes(container_cli)))
    return [process for process in list_processes(container_cli) if process[0] != daemon_pid]


def wrap_entry(entry, script):
    return {**entry, "command": "sh", "args": ["-c", script, "sh", entry["command"], *entry["args"]]}


@pytest.mark.parametrize("init_name", ["sleep", "python"])
@pytest.mark.parametrize("flags", [[], ["--no-daemon"]], ids=["with_daemon", "without_daemon"])
def test_ordinary_commands_leave_no_zombie(host_cli, recorder, init_name, flags):
    host_cli.configure(s=recorder.entry)
    with create_container(host_cli, init_name) as container_cli:
        container_cli(*CALL, *flags)
        container_cli("doctor", *flags)
        assert list_final_zombies(container_cli) == []


@pytest.mark.parametrize("script", [WRAPPER_SCRIPT, BACKGROUND_CHILD_SCRIPT], ids=["wrapper", "background_child"])
@pytest.mark.parametrize("mode", ["session_stop", "without_daemon", "library"])
def test_wrapped_server_leaves_no_zombie(host_cli, recorder, mode, script):
    host_cli.configure(s=wrap_entry(recorder.entry, script))
    with create_container(host_cli) as container_cli:
        if mode == "library":
            library_cli = wrap_command(container_cli)
            library_cli.mcpc_command[-1] = sys.executable
            source = "import mcpc\nwith mcpc.Client('s') as client: client.call_tool('echo', {'text': 'hello'})"
            library_cli("-Bc", source, env={"PYTHONPATH": SOURCE.parent})
        elif mode == "without_daemon":
            container_cli(*CALL, "--no-daemon")
        else:
            container_cli(*CALL)
            container_cli("session", "stop", "s")
        assert len(recorder.list_calls()) == 1
        assert list_final_zombies(container_cli) == []


@pytest.mark.parametrize("victim", ["server", "wrapper"])
def test_crash_leaves_no_zombie(host_cli, recorder, victim):
    host_cli.configure(s=wrap_entry(recorder.entry, WRAPPER_SCRIPT))
    with create_container(host_cli) as container_cli:
        container_cli(*CALL)
        (wrapper_pid,) = [pid for pid, name, _ in list_processes(container_cli) if name == "sh"]
        victim_pid = wrapper_pid if victim == "wrapper" else recorder.list_pids()[0]
        container_cli.run_command("kill", "-KILL", str(victim_pid))
        wait_until(lambda: all(name != "sh" or state == "Z" for _, name, state in list_processes(container_cli)))
        container_cli(*CALL)
        assert list_final_zombies(container_cli) == []


@pytest.mark.parametrize("flags", [[], ["--no-daemon"]], ids=["with_daemon", "without_daemon"])
def test_secret_command_leaves_no_zombie(host_cli, recorder, flags):
    (script_path := host_cli.tmp / "secret.sh").write_text("(true &); echo secret-value")
    env = {**recorder.entry["env"], "TOKEN": f"${{cmd:sh {script_path}}}"}
    host_cli.configure(s={**recorder.entry, "env": env})
    with create_container(host_cli) as container_cli:
        container_cli(*CALL, *flags)
        wait_until(lambda: all(state != "Z" for _, _, state in list_processes(container_cli)), 5)
        assert list_final_zombies(container_cli) == []


def test_builtin_server_leaves_no_zombie(host_cli):
    host_cli.configure(s={"command": host_cli.mcpc_command[0], "args": ["serve", "."]})
    with create_container(host_cli) as container_cli:
        container_cli("call", "s", "run_command", "command=ls", "--no-daemon")
        assert list_final_zombies(container_cli) == []


def test_command_exits_before_slow_server_if_init_reaps(host_cli, recorder):
    host_cli.configure(s=wrap_entry(recorder.entry, SLOW_EXIT_SCRIPT))
    with create_container(host_cli, "shell") as container_cli:
        container_cli(*CALL, "--no-daemon")
        # One sleep process is the child of PID 1. The other is the server, until the reaper sends SIGKILL.
        wait_until(lambda: [name for _, name, _ in list_processes(container_cli)].count("sleep") == 2)
        assert "Z" not in [state for _, _, state in list_processes(container_cli)]
