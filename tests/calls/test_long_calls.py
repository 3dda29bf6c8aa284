"""When a command detaches from a long call and exits 7, when it keeps waiting, and when it cancels the call."""

import json
import shlex
import time

import pytest
from harness import build_timers_env, retry_with_longer_timeout, wait_until
from servers.elicitation_setup import (
    build_work_arguments,
    configure_elicitation_server,
    get_call_states,
    parametrize_eras,
    parse_call_id,
)
from servers.faulty_peers import FaultyHttp
from terminal import Terminal

import mcpc

CANCELLED_METHOD = "notifications/cancelled"
SHORT_WAIT_TIMEOUT = build_timers_env(wait=0.2)


def assert_outlasts_wait_timeout(process, server, release_path):
    """Assert that `process` is still waiting for its call after `SHORT_WAIT_TIMEOUT`. Then complete the call."""
    wait_until(server.list_calls)
    time.sleep(0.8)  # outlasts the `wait` timer of 0.2 s
    assert process.poll() is None
    release_path.touch()


@parametrize_eras
@pytest.mark.parametrize("lifetime", ["hybrid", "stateless"])
def test_call_without_progress_exits_7_and_runs_once(cli_with_daemon, release_path, era, lifetime):
    server = configure_elicitation_server(cli_with_daemon, era, session={"type": lifetime})
    result = cli_with_daemon(*build_work_arguments(until=release_path), exit_code=7, env=SHORT_WAIT_TIMEOUT)
    call_id = parse_call_id(result)
    assert result.stdout == ""
    assert result.stderr.splitlines(keepends=True) == [
        f"error: server 's': work is still running, as call {call_id}\n",
        f"hint: to get the result, run: mcpc wait {call_id}\n",
    ]
    assert cli_with_daemon("wait", call_id, exit_code=7, env=SHORT_WAIT_TIMEOUT).stderr == result.stderr
    assert cli_with_daemon("wait", call_id, "-t", "0.1", exit_code=7).stderr == result.stderr
    release_path.touch()
    for _ in range(2):
        assert cli_with_daemon("wait", call_id).parse_json() == "done"
    assert len(server.list_calls()) == 1
    assert server.list_received(CANCELLED_METHOD) == []


def test_call_to_unconfigured_url_is_detached(cli_with_daemon, release_path):
    def reply_after_release(request):
        wait_until(release_path.exists)
        request.handle_default()

    with FaultyHttp("modern") as http_server:
        http_server.set_fault("tools/call", reply_after_release)
        call_id = parse_call_id(cli_with_daemon("call", http_server.url, "work", exit_code=7, env=SHORT_WAIT_TIMEOUT))
        release_path.touch()
        assert cli_with_daemon("wait", call_id).stdout == "done\n"
        assert http_server.execution_count == 1


def test_hinted_wait_command_preserves_output_flags(cli_with_daemon, release_path):
    configure_elicitation_server(cli_with_daemon, "modern")
    arguments = [*build_work_arguments(until=release_path), "-o", "out.json"]
    result = cli_with_daemon(*arguments, exit_code=7, kind="still_running", env=SHORT_WAIT_TIMEOUT)
    assert result.error["exit"] == 7
    assert get_call_states(cli_with_daemon) == {result.error["call"]: "running"}
    release_path.touch()
    wait_arguments = shlex.split(result.hint.partition("run: mcpc ")[2])
    content = cli_with_daemon(*wait_arguments, cwd=cli_with_daemon.tmp).parse_json()["content"]
    assert json.loads((cli_with_daemon.cwd / "out.json").read_text()) == content


def test_progress_resets_wait_timeout(cli_with_daemon):
    def run_attempt(timeout):
        notifications = [{"progress": step} for step in range(20)]
        arguments = build_work_arguments(*notifications, pause=timeout / 10)
        result = cli_with_daemon(*arguments, env=build_timers_env(wait=timeout), exit_code=None)
        return result.exit_code != 7 and result

    configure_elicitation_server(cli_with_daemon, "modern")
    assert retry_with_longer_timeout(run_attempt).exit_code == 0


@pytest.mark.parametrize("agent_variable", ["CLAUDECODE", "CODEX_THREAD_ID"])
def test_progress_does_not_reset_wait_timeout_under_agent(cli_with_daemon, release_path, agent_variable):
    configure_elicitation_server(cli_with_daemon, "modern")
    cli_with_daemon(*build_work_arguments())
    arguments = build_work_arguments(until=release_path, heartbeat=True)
    call_env = {**build_timers_env(wait=1), agent_variable: "1"}
    call_id = parse_call_id(cli_with_daemon(*arguments, exit_code=7, env=call_env))
    wait_until(lambda: "heartbeat" in cli_with_daemon("calls").stdout)
    wait_env = {**build_timers_env(wait=0.1), agent_variable: "1"}
    result = cli_with_daemon("wait", call_id, exit_code=7, kind="still_running", env=wait_env)
    assert "heartbeat" in result.message
    assert call_id in result.message
    release_path.touch()
    assert cli_with_daemon("wait", call_id).parse_json() == "done"


def test_call_on_terminal_is_not_detached(cli_with_daemon, release_path):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    terminal = Terminal(cli_with_daemon, *build_work_arguments(until=release_path), env=SHORT_WAIT_TIMEOUT)
    assert_outlasts_wait_timeout(terminal.process, server, release_path)
    assert terminal.finish() == 0


@pytest.mark.parametrize("arguments", [["batch"], ["connect", "s"]], ids=["batch", "prompt"])
def test_batch_and_prompt_script_do_not_detach_under_agent(cli_with_daemon, release_path, arguments):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    tool_arguments = {"until": str(release_path)}
    batch_line = json.dumps({"server": "s", "tool": "work", "arguments": tool_arguments})
    input_path = cli_with_daemon.tmp / "input"
    input_path.write_text(batch_line if arguments == ["batch"] else f"work {json.dumps(tool_arguments)}")
    with open(input_path) as input_file:
        process = cli_with_daemon.start(*arguments, stdin=input_file, env={**SHORT_WAIT_TIMEOUT, "CLAUDECODE": "1"})
    assert_outlasts_wait_timeout(process, server, release_path)
    assert process.wait(30) == 0


def test_call_without_daemon_waits_until_default_read_timeout(cli_without_daemon, modern_server, release_path):
    process = cli_without_daemon.start(*build_work_arguments(until=release_path), env=SHORT_WAIT_TIMEOUT)
    assert_outlasts_wait_timeout(process, modern_server, release_path)
    assert process.wait(30) == 0
    arguments = build_work_arguments(until=cli_without_daemon.tmp / "never")
    result = cli_without_daemon(*arguments, exit_code=5, kind="timeout", env=build_timers_env(silence=0.3))
    assert "0.3 s" in result.message


def test_library_call_waits_until_default_read_timeout(cli_without_daemon, modern_server, release_path):
    env = {**cli_without_daemon.env, **build_timers_env(wait=0.05, silence=0.4)}
    with mcpc.Client("s", env=env, cwd=cli_without_daemon.cwd) as client:
        with pytest.raises(mcpc.Timeout) as error_info:
            client.call_tool("work", {"until": str(release_path)})
        assert error_info.value.kind == "timeout"
        assert "0.4 s" in error_info.value.message
        wait_until(lambda: modern_server.list_received(CANCELLED_METHOD))


def test_default_timeouts_match_documentation():
    timeouts = mcpc.Timeouts.from_env({})
    assert timeouts.wait == 90
    assert timeouts.silence == 600
    assert timeouts.question == 1800
    assert timeouts.result == 3600
    assert timeouts.stuck == 600


@pytest.mark.parametrize("value", ["wiat=1", "wait=soon", "wait", "wait=nan", "wait=-1"])
def test_invalid_mcpc_timers_is_rejected(value):
    with pytest.raises(mcpc.UsageError) as error_info:
        mcpc.Timeouts.from_env({"MCPC_TIMERS": value})
    assert error_info.value.kind == "invalid_variable"
    assert "MCPC_TIMERS" in error_info.value.message
    assert repr(value) in error_info.value.message


def test_detached_call_ignores_default_read_and_total_timeouts(cli_with_daemon, release_path):
    configure_elicitation_server(cli_with_daemon, "modern")
    env = build_timers_env(silence=0.2, longest=0.2)
    call_id = parse_call_id(cli_with_daemon(*build_work_arguments(until=release_path), "--detach", env=env))
    cli_with_daemon("wait", call_id, "-t", "0.6", exit_code=7, kind="still_running")


@pytest.mark.parametrize("entry_keys, flags", [({}, ["-t", "0.6"]), ({"timeout": 0.6}, [])], ids=["flag", "entry"])
def test_explicit_timeout_cancels_call(cli_with_daemon, release_path, entry_keys, flags):
    server = configure_elicitation_server(cli_with_daemon, "legacy", **entry_keys)
    cli_with_daemon(*build_work_arguments(), "-t", "60")
    arguments = build_work_arguments(until=release_path)
    cli_with_daemon(*arguments, *flags, exit_code=5, kind="timeout", env=SHORT_WAIT_TIMEOUT)
    wait_until(lambda: server.list_received(CANCELLED_METHOD))
    assert get_call_states(cli_with_daemon) == {}


def test_killing_client_process_cancels_call(cli_with_daemon, release_path):
    server = configure_elicitation_server(cli_with_daemon, "legacy")
    process = cli_with_daemon.start(*build_work_arguments(until=release_path))
    wait_until(server.list_calls)
    process.kill()
    wait_until(lambda: server.list_received(CANCELLED_METHOD))
    assert get_call_states(cli_with_daemon) == {}
