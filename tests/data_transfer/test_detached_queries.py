"""-q and --save on `wait` and `answer`, and in the hints of exit codes 6 and 7."""

import json

import pytest
from servers.data_setup import parse_suggested_arguments
from servers.elicitation_setup import (
    CONFIRM_FORM,
    build_ask_arguments,
    configure_elicitation_server,
    parse_call_id,
)

EXPRESSION = "items[?state=='open'].\"the id\""
DATA = {"items": [{"state": "open", "the id": 1}, {"state": "closed", "the id": 2}]}


def test_wait_applies_the_query(shared_cli, server):
    server.set_data(DATA)
    call_id = parse_call_id(shared_cli("call", "s", "get", "--detach"))
    shared_cli("wait", call_id, "-q", "items[", exit_code=2, kind="invalid_query")
    assert shared_cli("wait", call_id, "-q", EXPRESSION).parse_json() == [1]


@pytest.mark.parametrize("flags", [("-q", "items"), ("--save", "items.json")])
def test_detach_does_not_silently_ignore_the_flag(shared_cli, flags):
    result = shared_cli("call", "s", "get", "--detach", *flags, exit_code=None)
    assert flags[0] in result.stderr


@pytest.mark.parametrize("restriction", [(), ("--read-only",)])
def test_hint_of_a_running_call_keeps_the_flags(shared_cli, server, tmp_path, restriction):
    server.set_data(DATA)
    release_path = tmp_path / "release"
    call_id = parse_call_id(shared_cli(*restriction, "call", "s", "get", f"until={release_path}", "--detach"))
    flags = ("-q", EXPRESSION, "--save", "open ids.json", "-t", 0.05)
    result = shared_cli(*restriction, "wait", call_id, *flags, exit_code=7)
    assert list(shared_cli.cwd.iterdir()) == []
    release_path.touch()
    shared_cli(*parse_suggested_arguments(result.stderr, "wait"))
    assert json.loads((shared_cli.cwd / "open ids.json").read_text()) == [1]


def test_hint_of_an_elicitation_keeps_the_flags(shared_cli):
    configure_elicitation_server(shared_cli, "modern")
    flags = ("-q", "[?action=='accept'] | [0].action", "--save", "the action.txt")
    result = shared_cli(*build_ask_arguments(CONFIRM_FORM), *flags, exit_code=6)
    assert list(shared_cli.cwd.iterdir()) == []
    arguments = parse_suggested_arguments(result.stderr, "answer")
    shared_cli(*arguments)
    assert (shared_cli.cwd / "the action.txt").read_text() == "accept"


def test_answer_applies_the_query(shared_cli):
    configure_elicitation_server(shared_cli, "modern")
    call_id = parse_call_id(shared_cli(*build_ask_arguments(CONFIRM_FORM), exit_code=6))
    shared_cli("answer", call_id, "accept", "-q", "[", exit_code=2, kind="invalid_query")
    assert shared_cli("answer", call_id, "decline", "-q", "[0].action").stdout == "decline\n"
