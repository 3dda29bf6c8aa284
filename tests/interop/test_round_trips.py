"""Without the daemon, a repeated call takes one round trip to a modern server and three to a legacy one."""

import contextlib

import pytest
from harness import SERVERS, find_free_port, run_server, wait_until
from interop.real_servers import LEGACY_BIN, MODERN_BIN, run_everything_server
from servers.round_trip_proxy import CONCURRENT_METHODS, RoundTripProxy

CALL = ("call", "s", "echo", "message=hello")


@contextlib.contextmanager
def run_echo_server(bin_directory, log_path):
    port = find_free_port()
    with run_server([bin_directory / "python", SERVERS / "sdk_echo.py", port, log_path], port):
        yield f"http://127.0.0.1:{port}/mcp"


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    """The file to which the Python servers append the message of each call that they run."""
    return tmp_path_factory.mktemp("echo") / "log"


@pytest.fixture(scope="module")
def modern_url(log_path):
    with run_echo_server(MODERN_BIN, log_path) as url:
        yield url


@pytest.fixture(scope="module")
def legacy_url(log_path):
    with run_echo_server(LEGACY_BIN, log_path) as url:
        yield url


@pytest.fixture(scope="module")
def everything_url():
    with run_everything_server("streamableHttp") as url:
        yield url


@pytest.fixture
def proxy(cli_without_daemon):
    with RoundTripProxy() as proxy:
        cli_without_daemon.configure(s={"url": proxy.url})
        cli_without_daemon.set_timers(stream=60, probe=60)
        yield proxy


def test_repeated_call_to_modern_server_takes_one_round_trip(cli_without_daemon, proxy, modern_url):
    proxy.reset(modern_url)
    cli_without_daemon(*CALL)
    assert proxy.rounds == [["server/discover"], ["tools/list"], ["tools/call"]]
    for _ in range(2):
        proxy.reset(modern_url)
        assert cli_without_daemon(*CALL).stdout == "Echo: hello\n"
        assert proxy.rounds == [["tools/call"]]


@pytest.mark.parametrize("url_fixture", ["legacy_url", "everything_url"])
def test_repeated_call_to_legacy_server_takes_three_round_trips(cli_without_daemon, proxy, request, url_fixture):
    url = request.getfixturevalue(url_fixture)

    def call_without_listing():
        proxy.reset(url, CONCURRENT_METHODS)
        assert cli_without_daemon(*CALL).stdout == "Echo: hello\n"
        wait_until(lambda: ("DELETE", 200) in proxy.statuses)  # the command has exited without this response
        return "tools/list" not in proxy.list_methods()

    wait_until(call_without_listing)  # server-everything's change notification can invalidate the first list
    assert proxy.rounds == [["initialize"], ["GET", "notifications/initialized"], ["tools/call"], ["DELETE"]]


def test_call_runs_once_after_modern_server_becomes_legacy(cli_without_daemon, proxy, modern_url, legacy_url, log_path):
    proxy.reset(modern_url)
    cli_without_daemon(*CALL)
    log_path.write_text("")
    proxy.reset(legacy_url)
    assert cli_without_daemon(*CALL).stdout == "Echo: hello\n"
    assert proxy.statuses[0] == ("tools/call", 400)
    assert log_path.read_text() == "hello\n"


def test_tool_list_of_replaced_server_is_discarded(cli_without_daemon, proxy, modern_url, everything_url):
    """Only the Python server's `echo` has an outputSchema, which the other server's result violates."""
    proxy.reset(modern_url)
    cli_without_daemon(*CALL)
    proxy.reset(everything_url)
    assert cli_without_daemon(*CALL).stdout == "Echo: hello\n"
    assert cli_without_daemon(*CALL).stderr == ""
