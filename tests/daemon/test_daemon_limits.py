"""A server has its caller's resource limits, regardless of which caller started the daemon."""

import shutil

import pytest
from daemon.helpers import get_daemon_status, with_command
from harness import wait_until

ECHO = ("call", "s", "echo", "--no-check")


@pytest.fixture
def runner(cli_with_daemon, recorder):
    """A runner whose server has its soft and hard limits on open files in the variable FILE_LIMITS."""
    script = 'export FILE_LIMITS="$(ulimit -S -n) $(ulimit -H -n)"; exec "$@"'
    arguments = ["-c", script, "sh", recorder.entry["command"], *recorder.entry["args"]]
    cli_with_daemon.configure(s={**recorder.entry, "command": "sh", "args": arguments})
    return cli_with_daemon


def with_ulimit(runner, ulimit_flags):
    return with_command(runner, ["sh", "-c", f'ulimit {ulimit_flags} && exec "$@"', "sh", *runner.mcpc_command])


def get_server_limits(runner, *flags):
    return runner(*ECHO, "whoami:=true", *flags).parse_json()["env"]["FILE_LIMITS"]


@pytest.mark.parametrize("first_caller", ["limited", "default"])
@pytest.mark.parametrize("ulimit_flags", ["-S -n 77", "-n 77"], ids=["soft", "hard"])
def test_resource_limit_does_not_leak_between_callers(runner, ulimit_flags, first_caller):
    limited_runner = with_ulimit(runner, ulimit_flags)
    first_runner = limited_runner if first_caller == "limited" else runner
    second_runner = runner if first_caller == "limited" else limited_runner
    try:
        for caller in (first_runner, second_runner, first_runner):
            assert get_server_limits(caller) == get_server_limits(caller, "--no-daemon")
        assert get_server_limits(limited_runner).startswith("77 ")
        assert not get_server_limits(runner).startswith("77 ")
    finally:
        directory = get_daemon_status(limited_runner).get("folder", "")
        limited_runner.stop_daemon()
        shutil.rmtree(directory, ignore_errors=True)


def test_daemon_raises_its_soft_descriptor_limit(runner, recorder):
    release_path = runner.tmp / "release"
    with_ulimit(runner, "-S -n 32")("daemon", "start")
    callers = [runner.start(*ECHO, f"until={release_path}", "--no-lock") for _ in range(40)]
    wait_until(lambda: len(recorder.list_calls()) == 40, 60)
    release_path.touch()
    assert [caller.wait(60) for caller in callers] == [0] * 40
    assert runner("daemon", "logs").stdout.count("started as process") == 1
