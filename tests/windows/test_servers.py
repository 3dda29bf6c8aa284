"""Real Node servers on Windows: stdio, HTTP, pipe encoding and paths."""

import json
import os

import pytest
from harness import find_free_port, run_server
from windows.native import NODE, UNICODE_TEXT, build_node_entry, get_server_script


def test_pipes_use_utf8_and_preserve_line_breaks(cli):
    cli.configure(s=build_node_entry("server-everything"))
    text = f"{UNICODE_TEXT}\nunix\r\ndos\x1aafter Ctrl-Z"
    expected_output = f"Echo: {text}\n".encode()
    assert cli("call", "s", "echo", f"message={text}").stdout_bytes == expected_output
    arguments_json = json.dumps({"message": text}, ensure_ascii=False)
    assert cli("call", "s", "echo", "-", input=arguments_json).stdout_bytes == expected_output
    assert UNICODE_TEXT in cli("call", "s", UNICODE_TEXT, exit_code=2).stderr


def test_argument_and_result_may_exceed_pipe_buffer(cli):
    cli.configure(s=build_node_entry("server-everything"))
    large_text = UNICODE_TEXT * 40_000
    (cli.cwd / "big file.txt").write_bytes(large_text.encode())
    assert cli("call", "s", "echo", "message@=.\\big file.txt").stdout == f"Echo: {large_text}\n"


def test_image_is_saved_without_newline_translation(cli_without_daemon):
    cli_without_daemon.configure(s=build_node_entry("server-everything"))
    cli_without_daemon("call", "s", "get-tiny-image", "--output-dir", "my pictures\\new")
    (image_path,) = (cli_without_daemon.cwd / "my pictures" / "new").iterdir()
    assert image_path.read_bytes().startswith(b"\x89PNG\r\n\x1a\n")


def test_command_line_preserves_backslashes_and_quoted_spaces(cli_without_daemon):
    directory = cli_without_daemon.cwd / "new directory" / "tést"
    directory.mkdir(parents=True)
    command_line = f'"{NODE}" "{get_server_script("server-filesystem")}" "{directory}\\"'
    cli_without_daemon("run", command_line, "write_file", f"path={directory}\\notes.txt", f"content={UNICODE_TEXT}")
    assert (directory / "notes.txt").read_bytes() == UNICODE_TEXT.encode()


def test_root_path_is_sent_as_file_uri(cli_without_daemon):
    directory = cli_without_daemon.cwd / "my root"
    directory.mkdir()
    cli_without_daemon.configure(s={**build_node_entry("server-everything"), "roots": [str(directory)]})
    assert directory.as_uri() in cli_without_daemon("call", "s", "get-roots-list").stdout


@pytest.mark.parametrize(("transport", "path"), [("streamableHttp", "mcp"), ("sse", "sse")])
def test_call_succeeds_over_http_transport(cli_with_daemon, transport, path):
    port = find_free_port()
    with run_server(
        [NODE, get_server_script("server-everything"), transport], port, env={**os.environ, "PORT": str(port)}
    ):
        cli_with_daemon.configure(s={"url": f"http://127.0.0.1:{port}/{path}"})
        for target in ("s", "s", f"127.0.0.1:{port}"):
            assert (
                cli_with_daemon("call", target, "echo", f"message={UNICODE_TEXT}").stdout == f"Echo: {UNICODE_TEXT}\n"
            )
    result = cli_with_daemon("list-tools", f"127.0.0.1:{port}", exit_code=3, kind="connection_failed")
    assert f"127.0.0.1:{port}" in result.message
    assert "refused" in result.message.lower()  # the text of WSAECONNREFUSED


def test_unread_stdin_is_detected_in_pipe_and_file(cli, recorder):
    cli.configure(s=recorder.entry)
    assert cli("call", "s", "echo").parse_json() == {}  # stdin is NUL, which is not a terminal and has no data
    read_fd, write_fd = os.pipe()
    os.write(write_fd, b"text=a")
    (cli.cwd / "input").write_bytes(b"text=a")
    with open(read_fd, "rb") as pipe, open(write_fd, "wb"), open(cli.cwd / "input", "rb") as file:
        for stdin in (pipe, file):
            process = cli.start("--json", "call", "s", "echo", stdin=stdin)
            _, stderr = process.communicate(timeout=60)
            assert process.returncode == 2
            assert json.loads(stderr)["error"]["kind"] == "ambiguous_stdin"
    assert len(recorder.list_calls()) == 1


def test_batch_responds_before_stdin_is_closed(cli, recorder):
    cli.configure(s=recorder.entry)
    batch_process = cli.start("batch", bufsize=0)
    for request_id in range(2):
        batch_process.stdin.write(b'{"id": %d, "server": "s", "tool": "echo", "arguments": {}}\r\n' % request_id)
        assert json.loads(batch_process.stdout.readline())["id"] == request_id
    batch_process.stdin.close()
    assert batch_process.wait(60) == 0


def test_closed_stdout_causes_no_error(cli, recorder):
    cli.configure(s=recorder.entry)
    process = cli.start("call", "s", "echo", "text=a")
    process.stdout.close()
    assert process.stderr.read() == b""
    assert process.wait(60) == 0


def test_interactive_prompt_reads_piped_lines(cli, recorder):
    cli.configure(s=recorder.entry)
    cli("connect", "s", input=f'echo text="C:\\new {UNICODE_TEXT}"\r\n/quit\r\n')
    assert recorder.list_calls()[0]["arguments"] == {"text": f"C:\\new {UNICODE_TEXT}"}
