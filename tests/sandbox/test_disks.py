"""Commands that run with a read-only or full file system."""

import json
import os
from pathlib import Path

import pytest
from harness import Recorder
from sandbox.sandboxes import build_read_only_mount_command, create_namespaces, get_daemon_status
from servers.oauth_mock import run_protected_server
from servers.oauth_user import expire_stored_tokens, get_token_path, log_in

CALL = ("call", "work", "echo", "text=hello")
IMAGE_ARGUMENTS = json.dumps({"result": {"content": [{"type": "image", "mimeType": "image/png", "data": "AAAA"}]}})
parametrize_daemon_use = pytest.mark.parametrize("flags", [[], ["--no-daemon"]], ids=["with_daemon", "without_daemon"])


@pytest.fixture
def recorder(host_cli):
    recorder = Recorder(host_cli.cwd / "recorder", {"echo": {"type": "object"}})
    host_cli.configure(s=recorder.entry)
    return recorder


@pytest.fixture
def provider(host_cli):
    with run_protected_server() as server:
        host_cli.configure(work={"url": server.url})
        log_in(host_cli, "work")
        yield server.provider


def mount_read_only(cli, directory):
    """Return the context manager of a mount namespace in which `directory` is read-only."""
    return create_namespaces(cli, "--mount", setup_command=build_read_only_mount_command(directory))


def mount_small_disk(cli, directory):
    """Return the context manager of a mount namespace in which `directory` is a 1 MiB tmpfs with the same files."""
    backup = f"{directory}.0"
    commands = [
        f"cp -a {directory} {backup}",
        f"mount -t tmpfs -o size=1m none {directory}",
        f"cp -a {backup}/. {directory}",
    ]
    return create_namespaces(cli, "--mount", setup_command=" && ".join(commands))


def fill_disk(sandboxed_cli, directory):
    filler_path = Path(sandboxed_cli.root + str(directory), "filler")
    with pytest.raises(OSError, match="No space"):
        filler_path.write_bytes(bytes(2 << 20))
    return filler_path


def test_daemon_keeps_sessions_with_read_only_home(host_cli, recorder):
    with mount_read_only(host_cli, host_cli.home) as sandboxed_cli:
        sandboxed_cli("session", "start", "s")
        assert sandboxed_cli("call", "s", "echo", "a=1").stderr == ""
        assert len(recorder.list_pids()) == 1
        assert not get_daemon_status(sandboxed_cli)["folder"].startswith(str(host_cli.home))


def test_cache_is_read_from_read_only_home_and_written_to_tmpdir(host_cli, recorder):
    host_cli("list-tools", "s", "--no-daemon")
    with mount_read_only(host_cli, host_cli.home) as sandboxed_cli:
        assert "echo" in sandboxed_cli("list-tools", "s", "--no-daemon").stdout
        recorder.set_tools({"newer": {"type": "object"}})
        sandboxed_cli("list-tools", "s", "--no-daemon", "--refresh")
        assert sandboxed_cli("list-tools", "s", "--no-daemon").stdout.startswith("newer(")
        assert len(recorder.list_pids()) == 2
        notes = "\n".join(sandboxed_cli("doctor", "--json").parse_json()["notes"])
    assert f"cached in {host_cli.tmp}" in notes
    assert f"saved in {host_cli.tmp}" in notes


@parametrize_daemon_use
def test_files_are_saved_in_new_tmpdir_or_output_directory(host_cli, recorder, flags):
    with mount_read_only(host_cli, host_cli.home) as sandboxed_cli:
        for variable in ("TMPDIR", "MCPC_OUTPUT_DIR"):
            result = sandboxed_cli(
                "call", "s", "echo", IMAGE_ARGUMENTS, *flags, env={variable: host_cli.tmp / variable}
            )
            saved_path = Path(result.stdout.split()[0])
            assert saved_path.parent == host_cli.tmp / variable
            assert saved_path.read_bytes() == bytes(3)
        env = {"MCPC_OUTPUT_DIR": host_cli.home}
        rejection_result = sandboxed_cli(
            "call", "s", "echo", IMAGE_ARGUMENTS, *flags, env=env, exit_code=2, kind="file_error"
        )
    assert str(host_cli.home) in rejection_result.message
    assert len(recorder.list_calls()) == 2


@parametrize_daemon_use
def test_refresh_token_is_not_used_with_read_only_home(host_cli, provider, flags):
    expire_stored_tokens(host_cli)
    with mount_read_only(host_cli, host_cli.home) as sandboxed_cli:
        assert sandboxed_cli(*CALL, *flags).stdout == "hello\n"  # the server still accepts the old access token
        provider.access_tokens.clear()
        result = sandboxed_cli(*CALL, *flags, exit_code=4, kind="file_error")
        assert "Read-only file system" in result.message
        assert "mcpc list-tools work --refresh" in result.hint
        assert provider.list_token_requests("refresh_token") == []
        host_cli("list-tools", "work", "--refresh")
        assert sandboxed_cli(*CALL, *flags).stdout == "hello\n"


@parametrize_daemon_use
def test_refresh_token_is_not_used_with_full_disk(host_cli, provider, flags):
    directory = get_token_path(host_cli).parent
    provider.access_tokens.clear()
    with mount_small_disk(host_cli, directory) as sandboxed_cli:
        filler_path = fill_disk(sandboxed_cli, directory)
        assert "No space left" in sandboxed_cli(*CALL, *flags, exit_code=4, kind="file_error").message
        assert provider.list_token_requests("refresh_token") == []
        filler_path.unlink()
        assert sandboxed_cli(*CALL, *flags).stdout == "hello\n"


def test_credentials_are_saved_if_disk_fills_during_refresh(host_cli, provider):
    directory = get_token_path(host_cli).parent
    with mount_small_disk(host_cli, directory) as sandboxed_cli:
        provider.routes["/token"] = lambda request: fill_disk(sandboxed_cli, directory) and provider.grant(request)
        provider.access_tokens.clear()
        for _ in range(2):
            assert sandboxed_cli(*CALL, "--no-daemon").stdout == "hello\n"
    assert len(provider.list_token_requests("refresh_token")) == 1


@pytest.mark.parametrize("daemon_state", ["running", "absent"])
def test_calls_work_and_doctor_reports_full_home_disk(host_cli, recorder, daemon_state):
    with mount_small_disk(host_cli, host_cli.home) as sandboxed_cli:
        if daemon_state == "running":
            sandboxed_cli("daemon", "start")
        fill_disk(sandboxed_cli, host_cli.home)
        assert "echo" in sandboxed_cli().stdout
        assert sandboxed_cli("call", "s", "echo", "a=1").parse_json() == {"a": "1"}
        problems = sandboxed_cli("doctor", "--json", exit_code=1).parse_json()["problems"]
        assert str(host_cli.home) in problems[0]
        assert " is full" in problems[0]


def test_config_edit_on_full_disk_keeps_old_file(host_cli, recorder):
    with mount_small_disk(host_cli, host_cli.home) as sandboxed_cli:
        fill_disk(sandboxed_cli, host_cli.home)
        result = sandboxed_cli("add", "other", "--", "executable", exit_code=2, kind="file_error")
        assert "No space left" in result.message
        assert Path(sandboxed_cli.root + str(host_cli.config)).read_bytes() == host_cli.config.read_bytes()


@parametrize_daemon_use
def test_output_to_full_disk_keeps_old_file_and_prints_result(host_cli, recorder, flags):
    (output_directory := host_cli.cwd / "out").mkdir()
    (output_directory / "result.json").write_text("old")
    with mount_small_disk(host_cli, output_directory) as sandboxed_cli:
        fill_disk(sandboxed_cli, output_directory)
        result = sandboxed_cli("call", "s", "echo", "a=1", "-o", "out/result.json", *flags, exit_code=1)
        assert result.parse_json() == {"a": "1"}
        assert "No space left" in result.stderr
        assert sorted(os.listdir(sandboxed_cli.root + str(output_directory))) == ["filler", "result.json"]
        assert Path(sandboxed_cli.root + str(output_directory), "result.json").read_text() == "old"
        stderr = sandboxed_cli("call", "s", "echo", IMAGE_ARGUMENTS, "--output-dir", "out", *flags, exit_code=1).stderr
        assert "the tool ran" in stderr
        sandboxed_cli("call", "s", "echo", "a=1", "-o", "out/result.json", *flags, exit_code=1, kind="output_not_saved")
        assert len(os.listdir(sandboxed_cli.root + str(output_directory))) == 2


def test_read_only_output_path_is_rejected_before_call(host_cli, recorder):
    (output_directory := host_cli.cwd / "out").mkdir()
    with mount_read_only(host_cli, output_directory) as sandboxed_cli:
        result = sandboxed_cli("call", "s", "echo", "a=1", "-o", "out/result.json", exit_code=2, kind="file_error")
    assert "out/result.json" in result.message
    assert "Read-only" in result.message
    assert recorder.list_calls() == []
