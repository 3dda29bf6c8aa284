"""How a result is printed to a pipe."""

import base64
import json
import re
import stat
from pathlib import Path

import pytest
from commands.result_builders import CONTROL_SEQUENCES, build_result_call, build_text_block, configure_result_server

from mcpc import ServerError, find_hidden_structured_content, iter_json_chunks, render_result

BINARY_DATA = bytes(range(256)) * 3
BASE64_DATA = base64.b64encode(BINARY_DATA).decode()
IMAGE_BLOCK = {"type": "image", "data": BASE64_DATA, "mimeType": "image/png"}


@pytest.fixture
def server(cli, recorder):
    configure_result_server(cli, recorder)
    return recorder


def render_result_text(result, errors):
    return "".join(render_result(result, lambda extension, data: f"{data.hex()}{extension}", False, errors))


@pytest.mark.parametrize(
    "result, expected_output",
    [
        ({"content": []}, ""),
        ({"_meta": {}, "resultType": "complete"}, ""),
        ({"content": [], "structuredContent": {"é": [1]}}, '{"é":[1]}\n'),
        ({"structuredContent": 0}, "0\n"),
        ({"content": [build_text_block("a")], "structuredContent": {"b": 1}}, "a\n"),
        ({"content": [{"type": "resource", "resource": {"uri": "x://a", "text": "inside"}}]}, "inside\n"),
        ({"content": [{"type": "resource_link", "uri": "x://a", "name": "A", "mimeType": "a/b"}]}, "x://a (a/b) A\n"),
        ({"content": [{"type": "unknown", "depth": 3}]}, '{"type":"unknown","depth":3}\n'),
        ({"toolResult": 5}, '{"toolResult":5}\n'),
        ({"contents": [{"text": "a"}, {"blob": "-_8"}]}, "a\nfbff.bin (application/octet-stream, 2 bytes)\n"),
        ({"content": [{"data": "AA\n==", "mimeType": "audio/wav; x"}]}, "00.wav (audio/wav; x, 1 byte)\n"),
        (
            {
                "messages": [
                    {"role": "user", "content": build_text_block("a")},
                    {"role": "assistant", "content": [build_text_block("b")]},
                ]
            },
            "user: a\nassistant: b\n",
        ),
    ],
)
def test_each_content_type_is_rendered_as_text(result, expected_output):
    errors = []
    assert render_result_text(result, errors) == expected_output
    assert errors == []


@pytest.mark.parametrize("invalid_base64", ["not base64!", "AAAAA"])
def test_invalid_base64_is_an_error(invalid_base64):
    errors = []
    render_result_text({"content": [{**IMAGE_BLOCK, "data": invalid_base64}]}, errors)
    [error] = errors
    assert type(error) is ServerError
    assert error.kind == "invalid_response"


def test_chunked_json_round_trips():
    json_value = {"a": [{"text": '"é\n😀' * 400_000}, [], {}], "b": list(range(200)), "c": [[[[[1.5]]]]]}
    assert json.loads("".join(iter_json_chunks(json_value))) == json_value


def test_text_blocks_are_printed_verbatim_and_in_order(cli, server):
    blocks = map(build_text_block, ['{"a":  1}', "  é😀\r\n\n", CONTROL_SEQUENCES])
    result = cli(*build_result_call(*blocks))
    assert result.stdout == f'{{"a":  1}}\n  é😀\r\n\n{CONTROL_SEQUENCES}\n'
    assert result.stderr == ""


def test_json_flag_prints_result_object_unchanged(cli, server):
    tool_result = {
        "content": [build_text_block("[1]"), IMAGE_BLOCK],
        "structuredContent": {"n": 2**70 + 1, "surrogate": "\ud800"},
        "_meta": {},
    }
    assert cli("call", "s", "any", json.dumps({"result": tool_result}), "--json").parse_json() == tool_result
    raw_output = cli(*build_result_call(build_text_block("[1]")), "-r").stdout
    assert raw_output == '{"content":[{"type":"text","text":"[1]"}]}\n'
    assert list(cli.tmp.glob("mcpc-*.png")) == []


def test_structured_content_missing_from_text_goes_to_stderr(cli, server):
    structured_content = {"count": 2, "names": ["ant", "bee"]}
    result = cli(*build_result_call(build_text_block("Found 2 projects."), structuredContent=structured_content))
    assert result.stdout == "Found 2 projects.\n"
    note_line, json_line = result.stderr.splitlines()
    assert note_line.startswith("note:")
    assert "--json" in note_line
    assert json_line == '{"count":2,"names":["ant","bee"]}'


@pytest.mark.parametrize(
    "text, structured_content, is_shown",
    [
        ('{\n  "a": [1.5, "é\\n", null, false]\n}', {"a": [1.5, "é\n", None, False]}, False),
        ('two\n"lines"', {"result": 'two\n"lines"'}, False),
        ("{'on': True}", {"on": True}, True),
        ("Ada has 1,200 points.", {"name": "Ada", "points": 1200, "success": True, "next": None}, True),
        ("Done.", {}, False),
        ("Ada has 1,200 points.", {"name": "Ada", "cursor": "c2"}, True),
        ("Created the issue.", {"id": 7}, True),
        ("Created the issue on 2030-01-17.", {"id": 7}, True),
        ("Found 25 projects.", {"total": 25, "nextPage": 2}, True),
        ("Checked whether it is valid.", {"valid": False}, True),
    ],
)
def test_structured_content_is_shown_unless_text_has_same_data(text, structured_content, is_shown):
    result = {"content": [build_text_block(text)], "structuredContent": structured_content}
    assert (find_hidden_structured_content(result) is not None) == is_shown


def test_tool_error_goes_to_stderr_unless_json_flag_is_set(cli, server):
    block = build_text_block("no such file")
    arguments = build_result_call(block, isError=True)
    text_result = cli(*arguments, exit_code=1)
    assert text_result.stdout == ""
    assert text_result.stderr == "no such file\n"
    json_result = cli(*arguments, "--json", exit_code=1)
    assert json_result.parse_json() == {"content": [block], "isError": True}
    assert json_result.stderr == ""
    assert "without an error message" in cli(*build_result_call(isError=True), exit_code=1).stderr


def test_images_audio_and_blobs_are_saved_to_private_files(cli, server):
    audio_block = {**IMAGE_BLOCK, "type": "audio", "mimeType": "audio/wav"}
    resource = {"uri": "file:///../../x.sh", "blob": BASE64_DATA, "mimeType": "../x.sh"}
    blocks = [IMAGE_BLOCK, build_text_block("between"), audio_block, {"type": "resource", "resource": resource}]
    image_line, text_line, *other_lines = cli(*build_result_call(*blocks)).stdout.splitlines()
    assert text_line == "between"
    matches = [re.fullmatch(r"(.+) \((.+), 768 bytes\)", line) for line in (image_line, *other_lines)]
    assert [match[2] for match in matches] == ["image/png", "audio/wav", "../x.sh"]
    paths = [Path(match[1]) for match in matches]
    assert [path.suffix for path in paths] == [".png", ".wav", ".bin"]
    for path in paths:
        assert path.parent == cli.tmp
        assert path.read_bytes() == BINARY_DATA
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_base64_repeated_in_structured_content_is_omitted(cli_without_daemon, recorder):
    configure_result_server(cli_without_daemon, recorder)
    result = cli_without_daemon(*build_result_call(IMAGE_BLOCK, structuredContent={"png": BASE64_DATA, "width": 3}))
    assert BASE64_DATA[:20] not in result.stdout
    assert json.loads(result.stdout.splitlines()[1])["width"] == 3


def test_output_directory_is_created_and_no_file_is_overwritten(cli, server):
    outputs = [cli(*build_result_call(IMAGE_BLOCK), "--output-dir", "a/b").stdout for _ in range(2)]
    paths = {Path(output.split(" (")[0]) for output in outputs}
    assert len(paths) == 2
    assert paths == set((cli.cwd / "a" / "b").iterdir())


def test_unusable_output_directory_is_rejected_before_call(cli, server):
    (cli.cwd / "file").touch()
    result = cli(*build_result_call(IMAGE_BLOCK), "--output-dir", "file/x", exit_code=2, kind="file_error")
    assert server.list_calls() == []
    assert "file/x" in result.message
    assert "--output-dir" in result.hint


def test_result_is_not_truncated_by_default(cli, server):
    long_text = "0123456789" * 300_000
    json_arguments = build_result_call(build_text_block(long_text))[-1]
    assert cli("call", "s", "any", "-", input=json_arguments).stdout == long_text + "\n"


def test_closed_stdout_pipe_prints_no_error(cli, server):
    process = cli.start("call", "s", "any", "-")
    process.stdin.write(build_result_call(build_text_block("line\n" * 400_000))[-1].encode())
    process.stdin.close()
    assert process.stdout.readline() == b"line\n"
    process.stdout.close()
    process.wait(30)
    assert process.stderr.read() == b""
