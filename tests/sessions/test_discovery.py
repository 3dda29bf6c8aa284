"""Tool discovery for the overview and `search`, with cached, unresponsive and failed servers."""

import time

import pytest
from harness import Recorder, build_timers_env, wait_until
from sessions.helpers import assert_one_warning, build_agent_env, call_write, create_repository, list_running_pids

SHORT_DISCOVERY_ENV = build_timers_env(discovery=0.5)


@pytest.fixture
def slow_server(tmp_path):
    """A server that does not start until its file `hold` is removed."""
    server = Recorder(tmp_path / "slow", {"late": {}})
    (server.directory / "hold").touch()
    return server


def test_cached_servers_are_not_started_for_new_cwd_or_environment(cli, recorder):
    cli.configure(**{f"s{index}": recorder.entry for index in range(25)})
    create_repository(cli.cwd)
    assert len(cli("--json").parse_json()["servers"]) == 25
    assert len(recorder.list_pids()) == 25
    for index in range(50):
        directory = (cli.cwd if index % 4 < 2 else cli.home) / f"directory{index}"
        directory.mkdir()
        result = cli(*["search", "echo"] * (index % 2), cwd=directory, env=build_agent_env(f"agent-{index}", FOO=index))
        assert "s1" in result.stdout
        assert result.stderr == ""
    assert len(recorder.list_pids()) == 25


@pytest.mark.parametrize("arguments", [[], ["search", "echo", "late"]])
def test_starting_server_is_reported_and_listed_in_background(cli_with_daemon, recorder, slow_server, arguments):
    cli_with_daemon.configure(s=recorder.entry, slow=slow_server.entry)
    cli_with_daemon("list-tools", "s")
    for _ in range(2):
        result = cli_with_daemon(*arguments, env=SHORT_DISCOVERY_ENV)
        assert "echo" in result.stdout
        assert "late" not in result.stdout
        assert result.stderr.splitlines() == [
            "warning: skipped servers that are still starting: slow",
            "hint: to wait for them, add --refresh",
        ]
    (slow_server.directory / "hold").unlink()
    wait_until(lambda: slow_server.list_received("tools/list") and not list_running_pids(slow_server))
    result = cli_with_daemon(*arguments, env=SHORT_DISCOVERY_ENV)
    assert "late" in result.stdout
    assert result.stderr == ""
    assert len(slow_server.list_pids()) == 1


def test_timeout_flag_ends_wait_but_not_discovery_task(cli_with_daemon, slow_server):
    cli_with_daemon.configure(slow=slow_server.entry)
    assert "still starting: slow\n" in cli_with_daemon("-t", 0.3, exit_code=3).stderr
    (slow_server.directory / "hold").unlink()
    assert list(cli_with_daemon("--json").parse_json()["servers"]) == ["slow"]
    assert len(slow_server.list_pids()) == 1


@pytest.mark.parametrize("flag", ["--json", "--refresh"])
def test_json_and_refresh_wait_for_all_servers(cli_with_daemon, slow_server, flag):
    cli_with_daemon.configure(slow=slow_server.entry)
    process = cli_with_daemon.start(flag, env=SHORT_DISCOVERY_ENV)
    wait_until(slow_server.list_pids)
    cli_with_daemon(env=build_timers_env(discovery=1), exit_code=3)  # outlasts the `discovery` timer of `process`
    (slow_server.directory / "hold").unlink()
    stdout, stderr = process.communicate(timeout=60)
    assert b"late" in stdout
    assert stderr == b""


def test_unresponsive_servers_do_not_block_responsive_server(cli_with_daemon, recorder, slow_server):
    cli_with_daemon.configure(**{f"slow{index}": slow_server.entry for index in range(17)}, s=recorder.entry)
    wait_until(lambda: "echo" in cli_with_daemon(env=SHORT_DISCOVERY_ENV, exit_code=None).stdout, 30)


def test_handshake_timeout_is_cached_without_daemon(cli_without_daemon, recorder, slow_server):
    cli_without_daemon.configure(s=recorder.entry, slow=slow_server.entry)
    cli_without_daemon("list-tools", "s")
    overview_result = cli_without_daemon("-t", 1)
    started_at = time.monotonic()
    assert "echo" in overview_result.stdout
    warning, hint = overview_result.stderr.splitlines()
    assert_one_warning(warning, "'slow'", "handshake")
    assert hint.startswith("hint: ")
    assert cli_without_daemon("search", "echo", env={"FOO": "1"}).stderr == overview_result.stderr
    assert time.monotonic() - started_at < 30


def test_unresponsive_server_is_retried_in_background(cli_with_daemon, recorder, slow_server):
    cli_with_daemon.configure(s=recorder.entry, slow=slow_server.entry)
    cli_with_daemon("list-tools", "s")
    cli_with_daemon("--no-daemon", "-t", 1)
    retry_env = build_timers_env(retry=0, discovery=600)
    warning, _ = cli_with_daemon(env=retry_env).stderr.splitlines()
    assert_one_warning(warning, "'slow'", "handshake")
    (slow_server.directory / "hold").unlink()
    wait_until(lambda: "late" in cli_with_daemon().stdout)


def test_start_failure_is_cached_and_reported_briefly(cli, recorder, tmp_path):
    broken_server = Recorder(tmp_path / "broken")
    (broken_server.directory / "fail").write_text("Error: no access token\n" + "a line of usage\n" * 40)
    cli.configure(s=recorder.entry, broken=broken_server.entry)
    stderr = cli("--refresh").stderr
    warning, hint = stderr.splitlines()
    assert_one_warning(warning, "'broken'", "no access token")
    assert hint.startswith("hint: ")
    assert "mcpc list-tools broken" in hint
    assert len(stderr) < 200
    started_pids = broken_server.list_pids()
    assert cli("search", "echo", cwd=cli.home, env=build_agent_env("a")).stderr == stderr
    assert broken_server.list_pids() == started_pids


def test_failed_server_is_retried_after_variable_changes(cli, recorder):
    (recorder.directory / "fail").write_text("set TOKEN")
    cli.configure(s=recorder.entry)
    cli("--json", exit_code=3)
    (recorder.directory / "fail").unlink()
    assert list(cli("--json", env={"TOKEN": "set"}).parse_json()["servers"]) == ["s"]


def test_refresh_from_another_environment_stops_no_server(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    first_state = call_write(cli_with_daemon, "note=kept")
    cli_with_daemon("search", "echo", "--refresh", env={"AWS_PROFILE": "other"}, cwd=cli_with_daemon.home)
    assert call_write(cli_with_daemon) == first_state
    assert len(recorder.list_pids()) == 1
