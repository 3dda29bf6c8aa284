"""`mcpc batch FILE` reads JSON Lines or a JSON array, in the forms that editors and tools save."""

import json

import pytest
from servers.data_setup import build_request, parametrize_restrictions, parse_json_lines

ARGUMENTS = [{"body": "é\u2028}\n{"}, {"page": {"size": 2}}]
REQUESTS = [build_request(arguments=arguments) for arguments in ARGUMENTS]
LINES = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]
JSON_LINES = "\n".join(LINES)
INDENTED_ARRAY = json.dumps(REQUESTS, indent=2)
INDENTED_OBJECTS = "\n".join(json.dumps(request, indent=2) for request in REQUESTS)
FILE_CONTENTS = {
    "lines_without_final_newline": JSON_LINES.encode(),
    "lines_with_blank_lines": ("\n" + "\n \n".join(LINES) + "\n\n").encode(),
    "lines_with_bom_and_crlf": ("\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
    "lines_in_utf16": ("\r\n".join(LINES) + "\r\n").encode("utf-16"),
    "lines_with_trailing_commas": "".join(f"{line},\n" for line in LINES).encode(),
    "lines_with_comments": f"// first\n{LINES[0]} // second\n/* third */\n{LINES[1]}\n".encode(),
    "lines_with_carriage_returns": "\r".join(LINES).encode(),
    "lines_with_block_comments": f"/*\n{LINES[1]}\n*/ {LINES[0]}, /* a\n{LINES[0]} */\n{LINES[1]}\n".encode(),
    "compact_array": json.dumps(REQUESTS).encode(),
    "indented_array_in_utf16": INDENTED_ARRAY.replace("\n", "\r\n").encode("utf-16"),
    "array_with_comments_and_trailing_comma": f"// calls\n/* a */ [\n{LINES[0]}, // b\n{LINES[1]},\n]\n// c".encode(),
    "indented_objects": f"{INDENTED_OBJECTS}\n".encode(),
    "indented_objects_with_bom_and_crlf": INDENTED_OBJECTS.replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("form", FILE_CONTENTS)
def test_every_form_runs_the_same_calls(shared_cli, server, form):
    (shared_cli.cwd / "calls").write_bytes(FILE_CONTENTS[form])
    result = shared_cli("batch", "calls")
    assert len(parse_json_lines(result.stdout)) == 2
    assert server.list_arguments() == ARGUMENTS


@pytest.mark.parametrize("form", [form for form in FILE_CONTENTS if form.startswith("lines") and "returns" not in form])
def test_stdin_runs_the_same_calls_as_a_file(shared_cli, server, form):
    shared_cli("batch", input=FILE_CONTENTS[form])
    assert server.list_arguments() == ARGUMENTS


def test_truncated_utf16_on_stdin_is_rejected(shared_cli):
    shared_cli("batch", input=LINES[0].encode("utf-16")[:-1], exit_code=2, kind="invalid_encoding")


def test_comment_syntax_inside_a_string_is_text(shared_cli, server):
    arguments = {"body": "src/*.py \" // it's */ http://x /*"}
    shared_cli("batch", input=f"{json.dumps(build_request(arguments=arguments))}\n{LINES[1]}")
    assert server.list_arguments() == [arguments, ARGUMENTS[1]]


@pytest.mark.parametrize("source", ["calls", "-"])
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"<<<<<<< HEAD\n{LINES[0]}\n=======\n{LINES[1]}\n>>>>>>> topic\n", ":1: unresolved merge conflict"),
        (f"\n/*\n{JSON_LINES}", ":2: unterminated comment"),
    ],
    ids=["conflict", "comment"],
)
def test_ambiguous_lines_are_not_run(shared_cli, server, source, text, reason):
    (shared_cli.cwd / "calls").write_text(text, encoding="utf-8")
    assert reason in shared_cli("batch", source, input=text, exit_code=2, kind="invalid_json").message
    assert server.list_calls() == []


def test_many_comments_do_not_cause_exponential_backtracking(shared_cli, server):
    (shared_cli.cwd / "calls").write_text("/* disabled */\n" * 40 + JSON_LINES, encoding="utf-8")
    shared_cli("batch", "calls", "--no-daemon", timeout=20)  # so that a timeout cannot block the shared daemon
    assert server.list_arguments() == ARGUMENTS


@pytest.mark.parametrize("text", ["[]\n", ""])
def test_empty_file_is_rejected(shared_cli, text):
    (shared_cli.cwd / "calls").write_text(text)
    assert shared_cli("batch", "calls", exit_code=2, kind="empty_batch").message == "file 'calls' has no calls"


@pytest.mark.parametrize(
    ("text", "kind"),
    [(INDENTED_ARRAY[:-1], "invalid_json"), (json.dumps([REQUESTS[0], None]), "invalid_batch_line")],
    ids=["unclosed", "null_item"],
)
def test_invalid_array_sends_nothing(shared_cli, server, text, kind):
    (shared_cli.cwd / "calls").write_text(text)
    shared_cli("batch", "calls", exit_code=2, kind=kind)
    assert server.list_calls() == []


def test_missing_file_is_a_usage_error(shared_cli):
    shared_cli("batch", "missing", exit_code=2, kind="file_error")


def test_failure_reports_the_position_in_the_array(shared_cli, server):
    (shared_cli.cwd / "calls").write_text(
        json.dumps([REQUESTS[0], build_request(tool="unknown"), REQUESTS[1]], indent=2)
    )
    response = json.loads(shared_cli("batch", "calls", "--failures", exit_code=1).stdout.splitlines()[0])
    assert response["line"] == 2
    assert response["error"]["kind"] == "unknown_tool"
    assert server.list_arguments() == ARGUMENTS


@parametrize_restrictions
def test_saved_selection_is_a_batch(cli, server, restriction):
    server.set_data([{"state": "open", "title": "a"}, {"state": "closed", "title": "b"}])
    expression = "[?state=='open'].{server: 's', tool: 'get', arguments: {body: title}}"
    cli(restriction, "call", "s", "get", "-q", expression, "--save", "calls.json")
    cli(restriction, "batch", "calls.json", "--failures")
    assert server.list_arguments() == [{}, {"body": "a"}]
