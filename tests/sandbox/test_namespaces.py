"""A daemon serves no caller in another mount, network or PID namespace."""

import os
import shutil
from pathlib import Path

import pytest
from harness import Recorder
from interop.real_servers import build_node_entry
from sandbox.sandboxes import (
    build_read_only_mount_command,
    build_shell_entry,
    create_namespaces,
    get_daemon_status,
    wrap_command,
    wrap_in_bubblewrap,
)
from servers.notifying_setup import build_notifying_entry
from servers.oauth_mock import PublicServer
from sessions.helpers import assert_one_warning

parametrize_first_side = pytest.mark.parametrize("first_side", ["inside", "outside"])
UNSHARE_FLAGS = {"mnt": ["--mount"], "net": ["--net"], "pid": ["--pid", "--mount-proc"]}


def order_callers(first_side, sandboxed_cli, host_cli):
    """Return the pairs of side and runner, starting with `first_side`."""
    pairs = [("inside", sandboxed_cli), ("outside", host_cli)]
    return pairs if first_side == "inside" else pairs[::-1]


@parametrize_first_side
def test_file_is_written_in_callers_mount_namespace(host_cli, first_side):
    (mount_point := host_cli.cwd / "shared").mkdir()
    host_cli.configure(files=build_node_entry("mcp-server-filesystem", mount_point))
    with create_namespaces(host_cli, "--mount", setup_command=f"mount -t tmpfs none {mount_point}") as sandboxed_cli:
        for side, caller in order_callers(first_side, sandboxed_cli, host_cli):
            caller("call", "files", "write_file", f"path={mount_point / side}", "content=x")
        assert os.listdir(sandboxed_cli.root + str(mount_point)) == ["inside"]
        assert os.listdir(mount_point) == ["outside"]
        assert get_daemon_status(sandboxed_cli)["pid"] != get_daemon_status(host_cli)["pid"]


@parametrize_first_side
def test_server_is_reachable_only_from_its_network_namespace(host_cli, first_side):
    with (
        PublicServer() as server,
        create_namespaces(host_cli, "--net", setup_command="ip link set lo up") as sandboxed_cli,
    ):
        host_cli.configure(web={"url": server.url})
        for side, caller in order_callers(first_side, sandboxed_cli, host_cli):
            caller("daemon", "start")
            expected_error = {"exit_code": 3, "kind": "connection_failed"} if side == "inside" else {}
            caller("call", "web", "echo", f"text={side}", **expected_error)
        assert [call.form["params"]["arguments"] for call in server.list_calls()] == [{"text": "outside"}]


@parametrize_first_side
@pytest.mark.parametrize("namespace_type", UNSHARE_FLAGS)
def test_each_namespace_has_its_own_server_and_daemon(host_cli, namespace_type, first_side):
    wrapper_script = f'export NAMESPACE_ID=$(readlink /proc/self/ns/{namespace_type}); exec "$@"'
    entry = Recorder(host_cli.tmp / "recorder", {"echo": {"type": "object"}}).entry
    host_cli.configure(
        s={**entry, "command": "sh", "args": ["-c", wrapper_script, "sh", entry["command"], *entry["args"]]}
    )

    stderr_texts = []

    def identify_server(caller):
        result = caller("call", "s", "echo", "whoami:=true")
        stderr_texts.append(result.stderr)
        return result.parse_json()["env"]["NAMESPACE_ID"], result.parse_json()["pid"]

    with create_namespaces(host_cli, *UNSHARE_FLAGS[namespace_type]) as sandboxed_cli:
        callers = order_callers(first_side, sandboxed_cli, host_cli)
        (_, first_cli), (second_side, second_cli) = callers
        servers = {side: identify_server(caller) for side, caller in callers}
        assert servers["inside"][0] == sandboxed_cli.run_command("readlink", f"/proc/self/ns/{namespace_type}").strip()
        assert servers["outside"][0] == os.readlink(f"/proc/self/ns/{namespace_type}")
        assert servers["outside"][0] != servers["inside"][0]
        assert {side: identify_server(caller) for side, caller in callers} == servers
        first_cli("daemon", "stop")
        assert second_cli("call", "s", "echo", "whoami:=true").parse_json()["pid"] == servers[second_side][1]
    assert_one_warning(stderr_texts.pop(1), "separate instance")
    assert stderr_texts == [""] * 3


@pytest.mark.parametrize("namespace_type", UNSHARE_FLAGS)
def test_daemon_rejects_caller_from_other_namespace(host_cli, namespace_type):
    host_cli.configure(s=build_notifying_entry())
    with create_namespaces(host_cli, *UNSHARE_FLAGS[namespace_type]) as sandboxed_cli:
        sandbox_directory = Path(sandboxed_cli("daemon", "start", "--json").parse_json()["folder"])
        sandboxed_cli("daemon", "stop")
        pid = host_cli("call", "s", "pid").stdout
        status_before = get_daemon_status(host_cli)
        (sandbox_directory / "socket").symlink_to(Path(status_before["folder"], "socket"))
        assert sandboxed_cli("call", "s", "pid").stdout != pid
        assert "note: the daemon rejects" in sandboxed_cli("doctor").stdout
        sandboxed_cli("daemon", "stop")
        status_after = get_daemon_status(host_cli)
        assert status_after["pid"] == status_before["pid"]
        assert status_after["commands"] == status_before["commands"] + 1  # the second `daemon status`


def test_caller_with_read_only_root_cannot_write_through_daemon(host_cli):
    host_cli.configure(shell=build_shell_entry(host_cli))
    host_cli("call", "shell", "run_command", "command=touch outside")
    result = wrap_in_bubblewrap(host_cli)("call", "shell", "run_command", "command=touch inside", exit_code=None)
    assert "Read-only file system" in result.stdout + result.stderr
    assert sorted(os.listdir(host_cli.cwd)) == [".git", "outside"]


@pytest.mark.parametrize("flags", [["--no-new-privs"], ["--groups", "4242"]], ids=["no_new_privs", "groups"])
def test_server_has_privileges_of_its_caller(host_cli, flags):
    host_cli.configure(s=build_notifying_entry())

    def read_server_privileges(caller):
        status = Path("/proc", caller("call", "s", "pid").stdout.strip(), "status").read_text()
        return [line for line in status.splitlines() if line.startswith(("NoNewPrivs", "Groups"))]

    sandboxed_cli = wrap_command(host_cli, shutil.which("setpriv"), *flags)
    try:
        host_privileges = read_server_privileges(host_cli)
        assert read_server_privileges(sandboxed_cli) != host_privileges
        assert read_server_privileges(host_cli) == host_privileges
    finally:
        sandboxed_cli("daemon", "stop")


def test_ambiguous_sandboxes_share_daemon_per_project_and_agent(host_cli):
    """Landlock is visible only as no_new_privs, so two callers with that flag may have different rules."""
    sandboxed_cli = wrap_command(host_cli, shutil.which("setpriv"), "--no-new-privs")
    (other_project := host_cli.tmp / "other").mkdir()
    (subdirectory := host_cli.cwd / "subdirectory").mkdir()
    first_agent_env = {"CLAUDE_CODE_SESSION_ID": "first"}
    second_agent_env = {"CLAUDE_CODE_SESSION_ID": "second"}
    sandboxed_cli("daemon", "start", env=first_agent_env)
    try:
        callers = [(first_agent_env, subdirectory), (second_agent_env, host_cli.cwd), (first_agent_env, other_project)]
        running_flags = [
            sandboxed_cli("daemon", "status", "--json", env=env, cwd=cwd).parse_json()["running"]
            for env, cwd in callers
        ]
        assert running_flags == [True, False, False]
    finally:
        sandboxed_cli("daemon", "stop", env=first_agent_env)


def test_two_sandboxes_without_proc_do_not_share_a_daemon(host_cli):
    host_cli.configure(shell=build_shell_entry(host_cli))
    hide_proc_command = "mount -t tmpfs none /proc"
    with create_namespaces(host_cli, "--mount", setup_command=hide_proc_command) as writable_cli:
        with create_namespaces(
            host_cli, "--mount", setup_command=f"{hide_proc_command} && {build_read_only_mount_command(host_cli.cwd)}"
        ) as read_only_cli:
            writable_cli("call", "shell", "run_command", "command=touch first")
            read_only_cli("call", "shell", "run_command", "command=touch second", exit_code=None)
    assert sorted(os.listdir(host_cli.cwd)) == [".git", "first"]


def test_daemon_stop_does_not_signal_pid_from_other_namespace(host_cli):
    """Both namespaces share the home directory, and the pid file names an unrelated process on the host."""
    host_cli.configure(s=build_notifying_entry())
    host_directory = Path(host_cli("daemon", "start", "--json").parse_json()["folder"])
    host_cli("daemon", "stop")
    unrelated_process = host_cli.start("serve", ".")
    with create_namespaces(host_cli, "--pid", "--mount-proc") as sandboxed_cli:
        sandbox_daemon_status = sandboxed_cli("daemon", "start", "--json").parse_json()
        for name in ("lock", "socket"):
            (host_directory / name).unlink(missing_ok=True)
            os.link(Path(sandbox_daemon_status["folder"], name), host_directory / name)
        (host_directory / "pid").write_text(str(unrelated_process.pid))
        sandboxed_cli.run_command("kill", "-STOP", str(sandbox_daemon_status["pid"]))
        try:
            host_cli("daemon", "stop")
        finally:
            sandboxed_cli.run_command("kill", "-CONT", str(sandbox_daemon_status["pid"]))
        assert unrelated_process.poll() is None


def test_daemon_cannot_start_with_proc_of_other_namespace(host_cli):
    host_cli.configure(s=build_notifying_entry())
    with create_namespaces(host_cli, "--pid") as sandboxed_cli:
        assert_one_warning(sandboxed_cli("call", "s", "pid").stderr, "temporary instance")
        message = sandboxed_cli("daemon", "start", exit_code=3, kind="daemon_unavailable").message
        assert "/proc" in message
        assert "PID namespace" in message


@pytest.mark.parametrize("home_access", ["writable", "read-only"])
def test_session_terminated_with_its_sandbox_is_reported_as_lost(host_cli, home_access):
    host_cli.configure(s=build_notifying_entry(persistent=True))
    setup_command = f"mount --bind -o ro {host_cli.home} {host_cli.home} && " * (home_access == "read-only")
    # Process 1 is a shell, so mcpc cannot detect that the sandbox ends with the command.
    sandboxed_cli = wrap_command(
        host_cli, shutil.which("unshare"), "-pf", "--mount-proc", "sh", "-c", setup_command + '"$@"; exit', "sh"
    )
    assert "new persistent instance" in sandboxed_cli("call", "s", "pid").stderr
    rejection_result = sandboxed_cli("call", "s", "pid", exit_code=3, kind="session_lost")
    assert "daemon exited" in rejection_result.message
    assert "new persistent instance" in sandboxed_cli("call", "s", "pid").stderr


def test_single_command_sandbox_starts_no_daemon(host_cli):
    host_cli.configure(s=build_notifying_entry())
    sandboxed_cli = wrap_in_bubblewrap(host_cli, host_cli.home, host_cli.tmp)
    assert_one_warning(sandboxed_cli("call", "s", "pid").stderr, "temporary instance")
    result = sandboxed_cli("session", "start", "s", exit_code=3, kind="daemon_unavailable")
    assert "when the command exits" in result.message
    assert list(host_cli.home.rglob("socket")) == []
