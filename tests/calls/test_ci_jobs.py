"""In a CI job, a command waits for a call that reports no progress, instead of detaching it."""

import pytest
from harness import build_timers_env
from servers.elicitation_setup import build_work_arguments, configure_elicitation_server, parse_call_id

SHORT_WAIT_TIMEOUT = build_timers_env(wait=0.05)
LOG_MESSAGE = {"level": "info", "data": "finishing"}  # the mock sleeps for `pause` before it sends this


@pytest.mark.parametrize("ci_value", ["true", "1", "woodpecker"])
def test_ci_job_awaits_call_beyond_wait_timeout(cli_with_daemon, ci_value):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    cli_with_daemon(*build_work_arguments(LOG_MESSAGE, pause=0.5), env={"CI": ci_value, **SHORT_WAIT_TIMEOUT})
    assert len(server.list_calls()) == 1


@pytest.mark.parametrize("variables", [{"CI": "false"}, {"CI": "0"}, {"CI": ""}, {"CI": "true", "CLAUDECODE": "1"}])
def test_call_exits_7_outside_ci_or_under_agent(cli_with_daemon, release_path, variables):
    configure_elicitation_server(cli_with_daemon, "modern")
    cli_with_daemon("list-tools", "s", env=variables)
    env = {**variables, **SHORT_WAIT_TIMEOUT}
    cli_with_daemon(*build_work_arguments(until=release_path), env=env, exit_code=7, kind="still_running")


def test_wait_in_ci_job_awaits_detached_call(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "modern")
    env = {"CI": "true", **SHORT_WAIT_TIMEOUT}
    call_id = parse_call_id(cli_with_daemon(*build_work_arguments(LOG_MESSAGE, pause=1.5), "--detach", env=env))
    cli_with_daemon("wait", call_id, env=env)


def test_explicit_timeout_applies_in_ci_job(cli, release_path):
    configure_elicitation_server(cli, "modern")
    result = cli.run_until_timeout(*build_work_arguments(until=release_path), "--json", env={"CI": "true"})
    result.assert_error_kind("timeout")
