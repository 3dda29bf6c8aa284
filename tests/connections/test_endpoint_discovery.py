"""Detecting and caching the URL path and the transport of an HTTP server."""

import pytest
from connections.error_assertions import assert_short_json_error
from servers.faulty_peers import FaultyHttp


@pytest.fixture
def cli(cli):
    """Never sends `initialize` during the probe, even on a slow machine."""
    cli.set_timers(probe=60, choke=60)
    return cli


def list_requested_paths(server):
    return list(dict.fromkeys(request.path for request in server.requests))


@pytest.mark.parametrize(
    "url_suffix, era, server_path, expected_paths",
    [
        ("", "modern", "/mcp", ["/mcp"]),
        ("/", "legacy", "/", ["/mcp", "/"]),
        ("", "sse", "/sse", ["/mcp", "/", "/sse", "/messages"]),
        ("/api", "sse", "/api", ["/api", "/messages"]),
        ("/api/", "sse", "/api/sse", ["/api/", "/api/sse", "/messages"]),
        ("?team=a", "legacy", "/?team=a", ["/mcp?team=a", "/?team=a"]),
    ],
)
def test_paths_are_tried_in_order_and_cached(cli_without_daemon, url_suffix, era, server_path, expected_paths):
    with FaultyHttp(era, server_path) as server:
        assert cli_without_daemon(server.address + url_suffix, "work").stdout == "done\n"
        assert list_requested_paths(server) == expected_paths
        server.requests.clear()
        assert cli_without_daemon(server.address + url_suffix, "work").stdout == "done\n"
        assert list_requested_paths(server) == expected_paths[expected_paths.index(server_path) :]
        assert server.execution_count == 2


def test_stale_cached_path_is_detected_again(cli):
    with FaultyHttp("sse", "/sse") as server:
        cli.configure(s={"url": f"http://{server.address}"})
        cli("call", "s", "work")
        cli.stop_daemon()
        server.era = "modern"
        server.path = "/mcp"
        assert cli("call", "s", "work").stdout == "done\n"
        assert server.execution_count == 2


def test_sse_server_that_opens_stream_for_post_is_detected(cli_without_daemon):
    def handle_post(request):
        if request.path == "/messages":
            return request.handle_default()
        request.send_chunks(b"event: endpoint\ndata: /messages\n\n")
        return request.wait_for_disconnect()

    with FaultyHttp("sse", "/sse") as server:
        server.faults = dict.fromkeys(("server/discover", "initialize"), handle_post)
        assert cli_without_daemon(server.url, "work").stdout == "done\n"


def test_url_without_endpoint_reports_most_specific_response(cli_without_daemon):
    def serve_home_page(request):
        if request.path == "/":
            return request.reply(200, b"<title>Shop</title>", "text/html")
        return request.handle_default()

    with FaultyHttp(path="/elsewhere") as server:
        result = cli_without_daemon(server.address, exit_code=3, kind="http_error")
        assert_short_json_error(result, "endpoint", "HTTP 404")
        assert list_requested_paths(server) == ["/mcp", "/", "/sse"]
        server.set_fault("GET", serve_home_page)
        result = cli_without_daemon(server.address, exit_code=3, kind="invalid_response")
        assert_short_json_error(result, "endpoint", "HTML page 'Shop'")


def test_configured_transport_has_no_fallback(cli):
    with FaultyHttp("sse") as server:
        cli.configure(s={**server.entry, "type": "http"})
        assert_short_json_error(cli("call", "s", "work", exit_code=3, kind="http_error"), "HTTP 405")
    assert not server.list_received("GET")
