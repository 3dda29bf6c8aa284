"""`batch` reads requests as JSON Lines and writes one response for each."""

import json
import os
import select
import signal

import pytest
from harness import Recorder, is_running, wait_until

REQUEST = {"server": "s", "tool": "any", "arguments": {"n": 1}}


@pytest.fixture
def server(cli, recorder):
    recorder.set_tools({"any": {}, "strict": {"properties": {"n": {"type": "integer"}}, "required": ["n"]}})
    cli.configure(s=recorder.entry)
    return recorder


def build_line(arguments, **fields):
    return json.dumps({"server": "s", "tool": "any", "arguments": arguments, **fields}) + "\n"


def parse_responses(result):
    return [json.loads(line) for line in result.stdout_bytes.splitlines()]


def parse_echoed_arguments(response):
    return json.loads(response["result"]["content"][0]["text"])


def write_stdin(process, text):
    process.stdin.write(text.encode())
    process.stdin.flush()


def read_response(process):
    assert select.select([process.stdout], [], [], 30)[0], "no response within 30 s while stdin is open"
    return json.loads(process.stdout.readline())


def send_request(process, text):
    """Write `text` to the stdin of `process` and return the next response."""
    write_stdin(process, text)
    return read_response(process)


def test_each_response_has_result_and_request_id(cli, server):
    request_ids = [0, "a", None, {"any": [2**70]}]
    batch_lines = [build_line({"index": index}, id=request_id) for index, request_id in enumerate(request_ids)]
    batch_lines.append(' \r\n\n{"server": "s", "tool": "any"}')
    *responses, last_response = parse_responses(cli("batch", input="".join(batch_lines)))
    assert [response["id"] for response in responses] == request_ids
    assert list(map(parse_echoed_arguments, responses)) == [{"index": index} for index in range(4)]
    assert last_response == {"line": 7, "result": {"content": [{"type": "text", "text": "{}"}]}}
    assert len(server.list_pids()) == 1
    assert len(server.list_received("tools/list")) == 1


def test_empty_input_is_rejected_before_a_server_starts(cli, server):
    assert cli("batch", exit_code=2, kind="empty_batch").stdout == ""
    assert server.list_pids() == []


@pytest.mark.parametrize("flags", [[], ["--parallel", "3"]], ids=["serial", "parallel"])
def test_response_is_written_while_stdin_is_open(cli, server, flags):
    process = cli.start("batch", *flags)
    echoed_number = 1
    for _ in range(5):
        echoed_number = parse_echoed_arguments(send_request(process, build_line({"n": echoed_number * 2})))["n"]
    assert send_request(process, "invalid\n")["error"]["kind"] == "invalid_batch_line"
    process.stdin.close()
    assert echoed_number == 32
    assert process.wait(30) == 1


def test_invalid_line_is_not_sent_and_does_not_fail_other_lines(cli, server):
    expected_errors = {
        "not json\n": ("invalid_batch_line", "line 1"),
        "[1]\n": ("invalid_batch_line", "JSON Lines"),
        '{"tool": "any"}\n': ("invalid_batch_line", "'server'"),
        "\udcff\n": ("invalid_encoding", "line 4"),
        '{"id":' + "[" * 5000 + "\n": ("limit_exceeded", "nesting"),
        "[" * 5000 + "\n": ("invalid_batch_line", "JSON Lines"),
        build_line([1]): ("invalid_batch_line", "'arguments'"),
        build_line({}, args={}): ("invalid_batch_line", "'args'"),
        build_line({}, server="t"): ("unknown_server", "'t'"),
        build_line({}, tool="anny"): ("unknown_tool", "did you mean any?"),
        build_line({"n": "1"}, tool="strict", id=7): ("invalid_arguments", "'n' must be int"),
    }
    batch_input = "".join(expected_errors) + build_line({"valid": 1})
    result = cli("batch", input=batch_input.encode(errors="surrogateescape"), exit_code=1)
    *failed_responses, valid_response = parse_responses(result)
    assert result.stderr == ""
    assert [response["error"]["exit"] for response in failed_responses] == [2] * len(expected_errors)
    for (kind, expected_text), response in zip(expected_errors.values(), failed_responses):
        assert response["error"]["kind"] == kind
        assert expected_text in response["error"]["message"]
    assert failed_responses[-1]["id"] == 7
    assert failed_responses[-1]["error"]["fix"] == "usage: strict(n:int)"
    assert parse_echoed_arguments(valid_response) == {"valid": 1}
    assert [call["arguments"] for call in server.list_calls()] == [{"valid": 1}]


@pytest.mark.parametrize(
    "batch_input",
    [json.dumps([REQUEST, REQUEST]), json.dumps(REQUEST, indent=2), "s any n=1\ns any n=2\n"],
    ids=["array", "pretty_printed_object", "plain_text"],
)
def test_input_that_is_not_json_lines_is_reported(cli, server, batch_input):
    responses = parse_responses(cli("batch", input=batch_input, exit_code=1))
    assert len(responses) == len(batch_input.splitlines())
    for line_number, response in enumerate(responses, 1):
        error = response["error"]
        assert error["exit"] == 2
        assert error["kind"] == "invalid_batch_line"
        assert error["message"].startswith(f"line {line_number}: ")
        assert "not JSON Lines" in error["message"]
        assert '{"server": NAME, "tool": NAME, "arguments": {...}}' in error["fix"]
    assert server.list_pids() == []


def test_array_with_one_request_per_line_is_reported(cli, server):
    batch_input = f"[\n{json.dumps(REQUEST)},\n{json.dumps(REQUEST)}\n]\n"
    assert "not JSON Lines" in cli("batch", input=batch_input, exit_code=2, kind="invalid_batch_line").message
    assert server.list_pids() == []


def test_tool_error_is_result_with_exit_code_1(cli, server):
    tool_result = {"content": [], "isError": True}
    result = cli("batch", input=build_line({"result": tool_result}), exit_code=1)
    assert parse_responses(result) == [{"result": tool_result}]


def test_unavailable_server_does_not_fail_lines_for_other_servers(cli, server, tmp_path):
    other_server = Recorder(tmp_path / "other", {"any": {}}, era="modern")
    cli.configure(s=server.entry, other=other_server.entry, unavailable={"command": str(tmp_path / "absent")})
    batch_lines = "".join(build_line({"to": name}, server=name) for name in ("s", "unavailable", "other"))
    first_response, failed_response, last_response = parse_responses(cli("batch", input=batch_lines, exit_code=1))
    assert parse_echoed_arguments(first_response) == {"to": "s"}
    assert failed_response["error"]["exit"] == 3
    assert failed_response["error"]["kind"] == "executable_not_found"
    assert parse_echoed_arguments(last_response) == {"to": "other"}
    assert len(server.list_calls()) == 1
    assert len(other_server.list_calls()) == 1


def test_parallel_calls_overlap_up_to_limit(cli, server):
    cli.configure(s={**server.entry, "session": {"parallelWrites": True}})
    process = cli.start("batch", "--parallel", 3)
    write_stdin(process, "".join(build_line({"sleep": 600, "index": index}) for index in range(5)))
    wait_until(lambda: len(server.list_calls()) >= 3)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == -signal.SIGINT
    assert sorted(call["arguments"]["index"] for call in server.list_calls()) == [0, 1, 2]
    assert len(server.list_pids()) == 1


def test_parallel_responses_are_in_input_order(cli, server):
    cli.configure(s={**server.entry, "session": {"parallelWrites": True}})
    indexes = list(range(200))
    batch_lines = [
        build_line({"sleep": index % 3 / 200 if index else 0.3, "index": index}, id=index) for index in indexes
    ]
    responses = parse_responses(cli("batch", "--parallel", 8, input="".join(batch_lines)))
    assert [response["id"] for response in responses] == indexes
    assert [parse_echoed_arguments(response)["index"] for response in responses] == indexes


def test_response_is_not_delayed_by_slower_later_line(cli, server):
    cli.configure(s={**server.entry, "session": {"parallelWrites": True}})
    process = cli.start("batch", "--parallel", 2)
    response = send_request(process, build_line({"index": 0}) + build_line({"sleep": 600}))
    assert parse_echoed_arguments(response) == {"index": 0}


def test_call_is_not_retried_after_server_exit_and_next_line_runs(cli, server):
    process = cli.start("batch")
    write_stdin(process, build_line({"sleep": 600}))
    wait_until(server.list_calls)
    pid = server.list_pids()[0]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    error = read_response(process)["error"]
    assert error["exit"] == 5
    assert error["kind"] == "connection_lost"
    assert parse_echoed_arguments(send_request(process, build_line({"index": 1}))) == {"index": 1}
    assert len(server.list_calls()) == 2


def test_flags_apply_to_every_line(cli, server):
    batch_input = build_line({"n": "x" * 500}, tool="strict") + build_line({})
    long_response, short_response = parse_responses(cli("batch", "--no-check", "--max-bytes", 100, input=batch_input))
    assert "bytes; the complete result is in" in long_response["result"]["content"][0]["text"]
    assert parse_echoed_arguments(short_response) == {}
