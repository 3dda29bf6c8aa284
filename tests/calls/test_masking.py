"""Secrets are masked in every output format of a failed result, and ordinary words are not."""

import json

import pytest
from servers.elicitation_setup import (
    build_ask_arguments,
    build_form,
    build_work_arguments,
    configure_elicitation_server,
    parse_call_id,
)

API_KEY = "key-5f2b9c1e"


@pytest.fixture(autouse=True)
def server_with_secrets(cli):
    cli.env.update(API_KEY=API_KEY, STAGE="prod", PASSWORD="rose")
    server = configure_elicitation_server(cli, "modern")
    server.entry["env"].update(API_KEY="${API_KEY}", STAGE="${STAGE}", PASSWORD="${PASSWORD}")
    cli.configure(s=server.entry)


def build_outcome(text, is_error=True, **result_fields):
    return {"result": {"content": [{"type": "text", "text": text}], "isError": is_error, **result_fields}}


def test_failed_result_is_masked_in_every_output_format(cli):
    outcome = build_outcome(f"bad {API_KEY} " + "." * 200, structuredContent={"seen": [f"bad {API_KEY}"]})
    call_arguments = build_work_arguments(outcome=outcome)
    truncation_flags = ("--max-bytes", "100", "--output-dir", "saved")
    commands = [
        call_arguments,
        [*call_arguments, "--json"],
        [*call_arguments, "-o", "out.json"],
        [*call_arguments, *truncation_flags],
        [*call_arguments, *truncation_flags, "--json"],
    ]
    if cli.use_daemon:
        call_id = parse_call_id(cli(*call_arguments, "--detach"))
        commands += [["wait", call_id], ["wait", call_id, "--json"]]
    results = [cli(*arguments, exit_code=1) for arguments in commands]
    batch_line = json.dumps({"server": "s", "tool": "work", "arguments": {"outcome": outcome}})
    results.append(cli("batch", input=batch_line, exit_code=1))
    results.append(cli("connect", "--json", "s", input=f"work {call_arguments[-1]}", exit_code=1))
    saved_texts = [path.read_text() for path in cli.cwd.rglob("*") if path.is_file()]
    assert not (cli.cwd / "out.json").exists()
    assert len(saved_texts) == 2
    for output_text in (*saved_texts, *(result.stdout + result.stderr for result in results)):
        assert API_KEY not in output_text
        assert "bad ${API_KEY}" in output_text


def test_secret_in_object_key_is_masked(cli):
    outcome = {"result": {"content": [], "structuredContent": {API_KEY: "revoked"}, "isError": True}}
    for flags in ([], ["--json"]):
        result = cli(*build_work_arguments(outcome=outcome), *flags, exit_code=1)
        assert "revoked" in result.stdout + result.stderr
        assert API_KEY not in result.stdout + result.stderr


def test_successful_result_is_not_masked(cli):
    assert cli(*build_work_arguments(outcome=build_outcome(API_KEY, is_error=False))).stdout == f"{API_KEY}\n"


def test_short_value_is_masked_only_if_credential_and_separate_word(cli):
    error_text = "no such product in prod: a problem arose with rose"
    for outcome in (build_outcome(error_text), {"error": {"code": 1, "message": error_text}}):
        result = cli(*build_work_arguments(outcome=outcome), exit_code=1)
        assert "no such product in prod: a problem arose with ${PASSWORD}" in result.stderr


def test_elicitation_message_is_masked_in_error_and_call_list(cli):
    assert "Use ${API_KEY}?" in cli(*build_ask_arguments(build_form(f"Use {API_KEY}?")), exit_code=6).stderr
    if cli.use_daemon:
        assert "Use ${API_KEY}?" in cli("calls").stdout


def test_inherited_credential_is_masked(cli):
    secret_variables = {"FORGE_TOKEN": "tok-81d4e0c7", "CLOUD_ACCESS_KEY": "/tR4x9LqB27m"}
    public_variables = {"GIT_AUTHOR_NAME": "somebody-7", "SIGNING_KEY": str(cli.config), "SORT_KEY": "created_at"}
    env = {**secret_variables, **public_variables}
    result = cli(*build_work_arguments(outcome=build_outcome(" ".join(env.values()))), env=env, exit_code=1)
    assert result.stderr.split() == ["${FORGE_TOKEN}", "${CLOUD_ACCESS_KEY}", *public_variables.values()]
