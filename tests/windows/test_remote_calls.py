"""Calls to a remote server on Windows: -H @FILE, and the cache of a repeated call."""

import pytest
from servers.oauth_mock import PublicServer


@pytest.fixture
def server():
    with PublicServer() as server:
        yield server


def test_header_file_may_be_utf16_with_crlf(cli, server):
    cli.configure(s={"url": server.url})
    (cli.cwd / "my headers.txt").write_bytes("# comment\r\nX-Key: a\r\n".encode("utf-16"))
    cli("call", "s", "echo", "text=a", "-H", "@.\\my headers.txt")
    assert server.list_calls()[0].headers["X-Key"] == "a"


def test_headers_are_read_from_stdin(cli, server):
    cli.configure(s={"url": server.url})
    cli("call", "s", "echo", "text=a", "-H", "@-", input="X-Key: a\r\n")
    assert server.list_calls()[0].headers["X-Key"] == "a"


def test_repeated_call_without_daemon_sends_one_request(cli_without_daemon, server):
    cli_without_daemon.configure(s={"url": server.url})
    cli_without_daemon("call", "s", "echo", "text=first")
    server.requests.clear()
    assert cli_without_daemon("call", "s", "echo", "text=second").stdout == "second\n"
    assert [request.form["method"] for request in server.requests] == ["tools/call"]
