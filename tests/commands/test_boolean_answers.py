"""In an answer to an elicitation request, yes and no are booleans only for a boolean field."""

import pytest
from servers.elicitation_setup import (
    build_accept_response,
    build_ask_arguments,
    build_form,
    configure_elicitation_server,
    has_accepted,
    parametrize_eras,
    parse_call_id,
)

BOOLEAN_FORM = build_form(required=["flag"], flag={"type": "boolean"})


@parametrize_eras
@pytest.mark.parametrize("text, expected", [("yes", True), ("no", False)])
def test_boolean_field_accepts_yes_and_no(cli, era, text, expected):
    configure_elicitation_server(cli, era)
    [response] = cli(*build_ask_arguments(BOOLEAN_FORM, answers=[f"flag={text}"])).parse_json()
    assert response["action"] == "accept"
    assert response["content"]["flag"] is expected


@pytest.mark.parametrize("text, expected", [("Y", True), ("n", False), ("YES", True), ("false", False)])
def test_boolean_field_accepts_abbreviations_in_any_case(cli_without_daemon, text, expected):
    configure_elicitation_server(cli_without_daemon, "modern")
    [response] = cli_without_daemon(*build_ask_arguments(BOOLEAN_FORM, answers=[f"flag={text}"])).parse_json()
    assert response["content"]["flag"] is expected


@pytest.mark.parametrize(
    "schema", [{"type": "string"}, {"type": "string", "enum": ["yes", "no"]}], ids=["string", "enum"]
)
def test_yes_remains_text_for_string_field(cli, schema):
    configure_elicitation_server(cli, "modern")
    form = build_form(required=["flag", "reply"], flag={"type": "boolean"}, reply=schema)
    responses = cli(*build_ask_arguments(form, answers=["flag=yes", "reply=yes"])).parse_json()
    assert responses == [build_accept_response(flag=True, reply="yes")]


def test_answer_command_rejects_other_text_and_accepts_no(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    call_id = parse_call_id(cli_with_daemon(*build_ask_arguments(BOOLEAN_FORM), exit_code=6, kind="input_required"))
    result = cli_with_daemon("answer", call_id, "flag=maybe", exit_code=6, kind="input_required")
    assert "maybe" in result.message
    assert not has_accepted(server)
    assert cli_with_daemon("answer", call_id, "flag=no").parse_json() == [build_accept_response(flag=False)]
