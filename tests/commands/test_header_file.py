"""-H @FILE reads one header from each line of FILE."""

import subprocess

import pytest
from servers.faulty_peers import FaultyHttp

import mcpc

TOKEN = "private-123456"
HEADER_TEXT = f"# comment\nAuthorization: Bearer {TOKEN}\n\n  X-Origin :  http://a:1  \n"


@pytest.fixture
def server():
    with FaultyHttp("modern") as server:
        yield server


def parse_header_file(directory, content):
    """Return the headers of `-H @FILE` for a file `headers` in `directory` that has `content`."""
    (directory / "headers").write_bytes(content)
    options, _ = mcpc.parse_argv(["-H", f"@{directory / 'headers'}"])
    invocation = mcpc.Invocation([], str(directory), {}, client_io=mcpc.ClientProcessIO())
    return mcpc.parse_header_flags(options, invocation)


def test_file_is_read_for_each_command_and_combined_with_other_flags(cli, server):
    cli.configure(s=server.entry)
    header_path = cli.cwd / "headers"
    header_path.write_text(HEADER_TEXT)
    result = cli("call", "s", "work", "-H", "@headers", "-H", "X-Origin: flag", "--trace")
    assert TOKEN not in result.stderr
    header_path.write_text("Authorization: Bearer rotated")
    cli("call", "s", "work", "-H", "@headers")
    first_headers, second_headers = (request.headers for request in server.list_calls())
    assert first_headers["Authorization"] == f"Bearer {TOKEN}"
    assert first_headers.get_all("X-Origin") == ["flag"]
    assert second_headers["Authorization"] == "Bearer rotated"


def test_pipe_is_read_by_command_that_starts_daemon(cli_with_daemon, server):
    cli = cli_with_daemon
    cli.configure(s=server.entry)
    argv = ["bash", "-c", '"$@" -H @<(echo "X-Key: a")', "bash", *cli.build_argv("call", "s", "work")]
    subprocess.run(argv, env=cli.env, cwd=cli.cwd, stdin=subprocess.DEVNULL, check=True, timeout=60)
    cli("call", "s", "work", "-H", "@-", input="X-Key: b")
    assert [request.headers["X-Key"] for request in server.list_calls()] == ["a", "b"]


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_comments_blank_lines_and_byte_order_mark_are_ignored(tmp_path, encoding, newline):
    headers = parse_header_file(tmp_path, HEADER_TEXT.replace("\n", newline).encode(encoding))
    assert headers == {"Authorization": f"Bearer {TOKEN}", "X-Origin": "http://a:1"}


@pytest.mark.parametrize(
    "text, expected_message",
    [
        (f"X-A: b\n{TOKEN}\n", "headers:2: expected 'Name: value'"),
        (f"Bearer {TOKEN}:a", "headers:1: expected 'Name: value'"),
        ("", "headers has no header"),
        ("# comment\n", "headers has no header"),
    ],
    ids=["no colon", "invalid name", "empty", "only a comment"],
)
def test_invalid_file_is_rejected_without_quoting_it(tmp_path, text, expected_message):
    with pytest.raises(mcpc.UsageError) as error_info:
        parse_header_file(tmp_path, text.encode())
    assert error_info.value.kind == "invalid_header"
    assert error_info.value.message == str(tmp_path / expected_message)


def test_missing_file_and_restricted_mode_send_nothing(cli_without_daemon, server):
    cli = cli_without_daemon
    cli.configure(s=server.entry)
    cli("call", "s", "work", "-H", "@headers", exit_code=2, kind="file_error")
    (cli.cwd / "headers").write_text(HEADER_TEXT)
    cli("--restricted", "call", "s", "work", "-H", "@headers", exit_code=2, kind="access_denied")
    assert server.requests == []
