"""A faulty stdio server produces the correct result or a short error, and leaves no process running."""

import json
import signal
import threading

import pytest
from connections.error_assertions import assert_short_json_error
from harness import build_timers_env, is_running, retry_with_longer_timeout, wait_until
from servers.faulty_peers import FaultyStdio, assert_short_error

from mcpc import Client, Unreachable

ERAS = ["legacy", "modern"]


@pytest.fixture
def server(cli, tmp_path):
    server = FaultyStdio(tmp_path / "server")
    cli.configure(s=server.entry)
    yield server
    if cli.use_daemon:
        cli.stop_daemon()
    server.wait_until_exited()


def call_verbatim(cli, line, *flags, **options):
    """Call the tool that writes the bytes `line` to stdout, with ID replaced by the request id."""
    return cli("call", "s", "verbatim", json.dumps({"line": line.decode("latin-1")}), *flags, **options)


def build_response(encoded_result):
    return b'{"jsonrpc": "2.0", "id": ID, "result": %s}' % encoded_result


def build_error_response(encoded_error):
    return b'{"jsonrpc": "2.0", "id": ID, "error": %s}' % encoded_error


@pytest.mark.parametrize("behavior", [{"noise": 1}, {"frame": "JSON\r\n"}], ids=["noise", "crlf"])
def test_non_protocol_lines_and_crlf_are_ignored(cli, server, behavior):
    server.set_behavior(**behavior)
    result = cli("call", "s", "echo", "text=hi")
    assert result.parse_json() == {"text": "hi"}
    assert result.stderr == ""
    assert len(server.list_pids()) == 1


def test_non_protocol_line_over_parser_limit_is_ignored(cli, server):
    for line in (b"7" * 5000, b"[" * 5000):
        assert call_verbatim(cli, line + b"\n" + build_response(b'{"structuredContent": 1}')).stdout == "1\n"


def test_large_stderr_output_does_not_block_and_is_not_printed(cli, server):
    result = cli("call", "s", "flood_stderr")
    assert result.stdout == "done\n"
    assert result.stderr == ""


def test_unmatched_and_duplicate_responses_are_ignored(cli, server):
    assert cli("call", "s", "stray_ids").stdout == "done\n"
    assert cli("call", "s", "echo", "n=2").parse_json() == {"n": "2"}


def test_server_request_with_same_id_as_call_gets_response(cli, server):
    response = cli("call", "s", "reuse_id", "method=ping").parse_json()
    assert response == {"jsonrpc": "2.0", "id": server.list_received("tools/call")[0]["id"], "result": {}}
    assert cli("call", "s", "reuse_id", "method=sampling/createMessage").parse_json()["error"]["code"] == -32601


def test_request_from_modern_server_gets_no_response(cli, server):
    server.set_behavior("modern")
    for method in ("ping", "elicitation/create"):
        assert cli("call", "s", "reuse_id", f"method={method}").parse_json() == {}
    cli("call", "s", "echo")
    assert None not in server.list_methods()


def test_unicode_text_is_preserved(cli, server):
    unicode_text = "é 世界 😀 \u2028\u2029\x85\x0b\x0c\x1c \x00 \ufeff\uffff\U0010ffff \r end"
    for ensure_ascii in (True, False):
        tool_result = json.dumps({"content": [{"type": "text", "text": unicode_text}]}, ensure_ascii=ensure_ascii)
        assert call_verbatim(cli, build_response(tool_result.encode())).stdout_bytes == unicode_text.encode() + b"\n"
    assert cli("call", "s", "echo", json.dumps({"text": unicode_text})).parse_json() == {"text": unicode_text}


def test_lone_surrogates_are_preserved_as_escapes(cli, server):
    tool_result = rb'{"content": [{"type": "text", "text": "a\ud83d b\ude00"}]}'
    response = build_response(tool_result)
    assert call_verbatim(cli, response).stdout_bytes == rb"a\ud83d b\ude00" + b"\n"
    assert json.loads(call_verbatim(cli, response, "--json").stdout_bytes.decode()) == json.loads(tool_result)
    assert cli("call", "s", "echo", r'{"text": "\udead"}').parse_json() == {"text": "\udead"}
    error_response = build_error_response(rb'{"code": 1, "message": "bad \ud800"}')
    assert_short_error(call_verbatim(cli, error_response, exit_code=1), r"bad \ud800")


def test_invalid_utf8_bytes_become_replacement_characters(cli, server):
    response = build_response(b'{"content": [{"type": "text", "text": "caf\xe9!"}]}')
    assert call_verbatim(cli, response).stdout == "caf\ufffd!\n"


def test_integers_over_64_bits_are_exact_in_both_directions(cli, server):
    large_integers = {"a": 2**64 + 1, "b": -(2**64) - 1, "c": 10**400 + 1}
    assert cli("call", "s", "echo", json.dumps(large_integers)).parse_json() == large_integers
    response = build_response(json.dumps({"structuredContent": large_integers}).encode())
    assert call_verbatim(cli, response).parse_json() == large_integers
    assert call_verbatim(cli, response, "--json").parse_json() == {"structuredContent": large_integers}


def test_response_in_json_rpc_batch_is_accepted(cli, server):
    notification = b'{"jsonrpc": "2.0", "method": "notifications/message", "params": []}'
    response = build_response(b'{"structuredContent": 1}')
    assert call_verbatim(cli, b"[%s, %s]" % (notification, response)).stdout == "1\n"


def test_malformed_response_produces_short_error(cli, server):
    for response, exit_code, kind, expected_text in (
        (build_response(b"null"), 5, "invalid_response", "no result"),
        (build_response(b'{"resultType": "novel"}'), 5, "invalid_response", "novel"),
        (build_error_response(b'"plain string"'), 1, "server_error", "plain string"),
    ):
        assert_short_json_error(call_verbatim(cli, response, exit_code=exit_code, kind=kind), expected_text)
    assert len(server.list_calls()) == 3


@pytest.mark.parametrize("code", [-32022, -32020])
def test_legacy_tool_error_with_modern_code_is_not_retried(cli, server, code):
    response = build_error_response(b'{"code": %d, "message": "card declined"}' % code)
    assert_short_json_error(call_verbatim(cli, response, exit_code=1, kind="server_error"), "card declined")
    assert len(server.list_calls()) == 1


@pytest.mark.parametrize("era", ERAS)
def test_slow_startup_does_not_count_against_entry_timeout(cli, server, era):
    def run_attempt(timeout):
        server.set_behavior(era, start_seconds=timeout + 0.2)
        cli.configure(s={**server.entry, "timeout": timeout, "env": {**server.entry["env"], "ATTEMPT": timeout}})
        previous_start_count = len(server.list_pids())
        result = cli("info", "s", exit_code=None)
        if "no response to tools/list" in result.stderr:  # `timeout` is too short for this machine
            return None
        return result, len(server.list_pids()) - previous_start_count

    cli.set_timers(probe=0.1)  # so that the startup also outlasts the probe timeout
    result, start_count = retry_with_longer_timeout(run_attempt)
    assert result.exit_code == 0, result
    assert result.stdout.count(f"({era})") == 1
    assert start_count == 1


def test_server_that_never_reads_stdin_fails_at_startup_timeout(cli, server):
    server.set_behavior(start_seconds=600)
    cli.configure(s={**server.entry, "session": {"timeout": 0.3}})
    assert_short_json_error(cli("call", "s", "echo", exit_code=3, kind="start_timeout"), "session.timeout")
    if server.list_pids():
        server.wait_until_exited()
    server.set_behavior()
    cli.configure(s=server.entry)
    cli("call", "s", "echo")


def test_large_request_times_out_when_server_stops_reading(cli, server):
    server.set_behavior(stall_after_listing=1)
    arguments = json.dumps({"text": "x" * 2**21})

    def run_attempt(timeout):
        result = cli("call", "s", "echo", "-", "--json", "-t", timeout, input=arguments, exit_code=None)
        if result.exit_code != 3:
            return result
        cli.stop_daemon()  # the next attempt needs a server that still reads stdin
        return None

    result = retry_with_longer_timeout(run_attempt)
    assert result.exit_code == 5, result
    result.assert_error_kind("timeout")
    assert_short_json_error(result, "tools/call")


def test_request_larger_than_pipe_buffer_is_sent_completely(cli, server):
    arguments = {"text": "".join(map(str, range(200_000)))}
    assert cli("call", "s", "echo", "-", input=json.dumps(arguments)).parse_json() == arguments


def test_exit_during_startup_reports_exit_code_and_stderr(cli, server):
    server.set_behavior(startup_error="API_KEY is not set" + "\n    at start (server.js:1:1)" * 30)
    result = cli("call", "s", "echo", exit_code=3, kind="start_failed")
    assert_short_json_error(result, "code 1", "API_KEY is not set")


@pytest.mark.parametrize(
    "arguments, expected_reason",
    [({}, "code 7"), ({"signal": 9}, "signal 9"), ({"child": True}, "code 7")],
    ids=["exit", "signal", "child-inherits-pipes"],
)
def test_crash_during_call_is_reported_and_not_retried(cli, server, arguments, expected_reason):
    result = cli("call", "s", "crash", json.dumps(arguments), "-t", "600", exit_code=5, kind="connection_lost")
    assert_short_json_error(result, expected_reason, "panic: the disk is gone")
    server.wait_until_exited()
    assert cli("call", "s", "echo").parse_json() == {}
    assert [call["name"] for call in server.list_calls()] == ["crash", "echo"]


def test_crash_text_output_has_unknown_outcome_and_stderr_excerpt(cli, server):
    assert cli("call", "s", "crash", exit_code=5).stderr.splitlines() == [
        "error: server 's': the process exited with code 7; the request may have run",
        "  | panic: the disk is gone",
    ]


def test_response_without_newline_before_exit_is_accepted(cli, server):
    assert cli("call", "s", "respond_and_exit").stdout == "done\n"


def test_server_that_closes_stdout_is_stopped(cli, server):
    result = cli("call", "s", "close_output", "-t", "600", exit_code=5, kind="connection_lost")
    assert_short_json_error(result, "stdout")
    server.wait_until_exited()


def test_hung_server_is_replaced_for_later_call(cli, server):
    result = cli.run_until_timeout("call", "s", "freeze", "--json")
    result.assert_error_kind("timeout")
    assert_short_json_error(result, "-t SECONDS")
    assert cli("call", "s", "echo", env=build_timers_env(busy=0.3, stuck=0.1)).parse_json() == {}
    assert [call["name"] for call in server.list_calls()] == ["freeze", "echo"]
    wait_until(lambda: not is_running(server.list_pids()[0]))


def test_server_that_ignores_eof_and_sigterm_is_killed_with_children(cli, server):
    server.set_behavior(ignore_shutdown=1)
    assert cli("call", "s", "echo").parse_json() == {}
    assert len(server.list_received("forked")) == 1
    cli.stop_daemon()
    server.wait_until_exited()


def test_killed_client_leaves_no_orphan_process(cli_without_daemon, tmp_path):
    server = FaultyStdio(tmp_path / "server")
    server.set_behavior(ignore_shutdown=1)
    cli_without_daemon.configure(s=server.entry)
    client_process = cli_without_daemon.start("call", "s", "freeze")
    wait_until(server.list_calls)
    client_process.send_signal(signal.SIGKILL)
    server.wait_until_exited()


def test_startup_failure_after_client_close_leaves_no_process(cli_without_daemon, tmp_path):
    def close_client_during_startup():
        wait_until(server.list_pids)
        client.close()

    server = FaultyStdio(tmp_path / "server")
    server.set_behavior(start_seconds=0.5, version="2023-01-01")
    argv = [server.entry["command"], *server.entry["args"]]
    client = Client(argv, env={**cli_without_daemon.env, **server.entry["env"]})
    threading.Thread(target=close_client_during_startup).start()
    with pytest.raises(Unreachable):
        client.connect()
    server.wait_until_exited()


def test_spawn_failure_names_executable_or_directory(cli):
    (cli.cwd / "broken").write_bytes(b"\0 not an executable")
    (cli.cwd / "broken").chmod(0o755)
    cli.configure(
        missing={"command": "no-such-executable"},
        invalid={"command": "./broken"},
        bad_cwd={"command": "cat", "cwd": "no-such-directory"},
    )
    for name, kind, expected_text in (
        ("missing", "executable_not_found", "'no-such-executable'"),
        ("invalid", "start_failed", "'./broken'"),
        ("bad_cwd", "start_failed", "no-such-directory' does not exist"),
    ):
        assert_short_json_error(cli("call", name, "echo", exit_code=3, kind=kind), expected_text)


def test_process_that_echoes_requests_fails_handshake(cli):
    cli.configure(s={"command": "cat"})
    assert_short_json_error(cli("list-tools", "s", exit_code=3, kind="start_failed"), "server 's'")


def test_closed_stdout_pipe_exits_0_without_error(cli, server):
    prefix = '{"jsonrpc": "2.0", "id": ID, "result": {"content": [{"type": "text", "text": "'
    arguments = {"line": prefix, "repeat": "line\\n", "times": 10**6, "end": '"}]}}\n'}
    client_process = cli.start("call", "s", "verbatim", json.dumps(arguments))
    assert client_process.stdout.readline() == b"line\n"
    client_process.stdout.close()
    assert client_process.wait(60) == 0
    assert client_process.stderr.read() == b""
    assert cli("call", "s", "echo").parse_json() == {}
    assert len(server.list_calls()) == 2
