"""Elicitation requests are answered from --answer or on a terminal, and never without the user's consent."""

import contextlib
import json
import os
import re
import signal
import sys
import time

import pytest
from harness import is_running, retry_with_longer_timeout, wait_until
from servers.elicitation_setup import (
    CONFIRM_FORM,
    NAME_FORM,
    build_accept_response,
    build_ask_arguments,
    build_call_arguments,
    build_form,
    configure_elicitation_server,
    has_accepted,
    parse_call_id,
)
from terminal import Terminal

URL_ELICITATION = {"mode": "url", "message": "Sign in.", "url": "https://example.com/sign-in?step=1"}
DECLINE_RESPONSE = {"action": "decline"}
BOOKING_FORM = build_form(
    "Where to?",
    ["city"],
    city={"type": "string", "description": "The last stop", "minLength": 2},
    nights={"type": "integer", "default": 2, "minimum": 1, "maximum": 30},
    insured={"type": "boolean"},
    room={"type": "string", "oneOf": [{"const": "1", "title": "Single"}, {"const": "2", "title": "Suite"}]},
    meals={
        "type": "array",
        "maxItems": 2,
        "items": {"anyOf": [{"const": hour, "title": f"{hour} am"} for hour in "789"]},
    },
)
NAME_PROMPT = "name.*: "
REVIEW_PROMPT = r"\[e\]dit: "
CONFIRMATION_PROMPT = r"\[y/N\] "


@pytest.fixture(params=["legacy", "modern"])
def server(request, cli):
    return configure_elicitation_server(cli, request.param)


def build_reply_arguments(*response_bodies):
    return build_call_arguments("reply", bodies=response_bodies)


def run_until_input_required(cli, *elicitations, answers=(), **options):
    """Call the tool that sends `elicitations`, assert that `answers` leave one open, and return the result."""
    return cli(*build_ask_arguments(*elicitations, answers=answers), exit_code=6, kind="input_required", **options)


def collect_responses(cli, *elicitations, **arguments):
    """Call the tool that sends `elicitations`, and return the responses that it received."""
    return cli(*build_ask_arguments(*elicitations, **arguments)).parse_json()


def install_recording_browser(cli):
    """Set BROWSER to a script that writes its URL to a file. Return the path of that file."""
    opened_url_path = cli.tmp / "opened_url"
    script_path = cli.tmp / "browser.py"
    script_path.write_text(f"import sys; open({str(opened_url_path)!r}, 'w').write(sys.argv[1])")
    cli.env["BROWSER"] = f"{sys.executable} {script_path} %s"
    return opened_url_path


def answer_prompts(terminal, *prompts):
    """For each `(pattern, line)` of `prompts`, wait for `pattern` and enter `line`."""
    for pattern, line in prompts:
        terminal.expect(pattern)
        terminal.type(line + "\n")


def read_responses(terminal):
    """Wait for the command to succeed, and return the elicitation responses in its result."""
    assert terminal.finish() == 0, terminal.text
    return json.loads(terminal.text[terminal.text.rindex('[{"action"') :])


# ---- Without a terminal


def test_answers_are_coerced_to_field_types_and_defaults_apply(cli, server):
    responses = collect_responses(cli, BOOKING_FORM, answers=["city=007", "insured=false", "meals=7", "meals=9"])
    assert responses == [build_accept_response(city="007", nights=2, insured=False, meals=["7", "9"])]


def test_long_default_value_is_shown(cli, server):
    default_value = "It was a dark and stormy night."
    form = build_form("Begin?", start={"type": "string", "default": default_value})
    assert f'  start?  (default "{default_value}")' in cli(*build_ask_arguments(form), exit_code=6).stderr.splitlines()


def test_unanswered_elicitation_exits_6_with_fields_and_hints(cli, server):
    result = cli(*build_ask_arguments(BOOKING_FORM), exit_code=6)
    assert result.stdout == ""
    stderr_lines = result.stderr.splitlines()
    assert stderr_lines[:6] == [
        "error: server 's': input required: Where to?",
        "  city  The last stop",
        "  nights?:int=2",
        "  insured?:bool",
        '  room?:"1"|"2"  (1: Single, 2: Suite)',
        '  meals?:["7"|"8"|"9"]  (7: 7 am, 8: 8 am, 9: 9 am)',
    ]
    if cli.use_daemon:
        call_id = parse_call_id(result)
        assert stderr_lines[6:] == [
            f"hint: to answer, run: mcpc answer {call_id} city=VALUE",
            f"hint: to decline, run: mcpc answer {call_id} decline",
        ]
    else:
        hints_pattern = r"\nhint: .* mcpc call s ask .* --answer (\w+):city=VALUE\nhint: .* --answer \1:decline\n\Z"
        assert re.search(hints_pattern, result.stderr)
    assert len(server.list_calls()) == 1


def test_legacy_call_is_cancelled_before_its_elicitation_request(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "legacy")
    call_id = parse_call_id(run_until_input_required(cli_with_daemon, NAME_FORM))
    cli_with_daemon("cancel", call_id)
    wait_until(lambda: any("result" in message for message in server.list_received()))
    cancellation, response = [
        message for message in server.list_received() if message.get("method") in (None, "notifications/cancelled")
    ]
    assert cancellation["params"]["requestId"] == server.list_received("tools/call")[0]["id"]
    assert response["result"] == {"action": "cancel"}


@pytest.mark.parametrize(
    "elicitation",
    [CONFIRM_FORM, build_form(sure={"type": "boolean", "default": True}), URL_ELICITATION],
    ids=["no_fields", "field_with_default", "url"],
)
def test_elicitation_is_accepted_only_by_explicit_answer(cli_without_daemon, modern_server, elicitation):
    assert ":decline" in run_until_input_required(cli_without_daemon, elicitation, input="y\ny\n").hint
    run_until_input_required(cli_without_daemon, elicitation, answers=["unrelated=1"])
    assert not has_accepted(modern_server)
    assert collect_responses(cli_without_daemon, elicitation, answers=["accept"])[0]["action"] == "accept"


@pytest.mark.parametrize("action", ["decline", "cancel"])
def test_rejection_response_has_no_content(cli_without_daemon, modern_server, action):
    responses = collect_responses(cli_without_daemon, BOOKING_FORM, URL_ELICITATION, answers=[action] * 2)
    assert responses == [{"action": action}] * 2


def test_each_answer_is_used_once(cli, server):
    result = run_until_input_required(cli, build_form("Continue?"), CONFIRM_FORM, answers=["accept"])
    assert "Delete everything?" in result.message
    responses = collect_responses(cli, NAME_FORM, NAME_FORM, answers=["name=a", "name=b"])
    assert responses == [build_accept_response(name="a"), build_accept_response(name="b")]


def test_field_answer_does_not_accept_next_elicitation(cli_without_daemon, modern_server):
    result = run_until_input_required(cli_without_daemon, NAME_FORM, CONFIRM_FORM, answers=["name=a"])
    assert "Delete everything?" in result.message


def test_decline_applies_to_elicitation_at_its_position(cli_without_daemon, modern_server):
    responses = collect_responses(cli_without_daemon, NAME_FORM, NAME_FORM, answers=["decline", "name=a"])
    assert responses == [DECLINE_RESPONSE, build_accept_response(name="a")]
    responses = collect_responses(cli_without_daemon, NAME_FORM, NAME_FORM, answers=["name=a", "decline"])
    assert responses == [build_accept_response(name="a"), DECLINE_RESPONSE]


def test_elicitations_of_one_round_are_answered_in_one_request(cli_without_daemon, modern_server):
    answers = ["city=Rome", "name=a"]
    responses = collect_responses(cli_without_daemon, NAME_FORM, BOOKING_FORM, answers=answers, single_round=True)
    assert responses == [build_accept_response(name="a"), build_accept_response(city="Rome", nights=2)]
    first_request, second_request = modern_server.list_received("tools/call")
    assert first_request["id"] != second_request["id"]
    assert second_request["params"]["requestState"] == "[]"


@pytest.mark.parametrize(
    "answers, validation_error",
    [
        (["accept"], "missing required key 'city'"),
        (["city=Rome", "nights=many"], "'nights' must be int"),
        (["city=Rome", "insurd=true"], "did you mean insured"),
        (["city=Rome", "room=Suite"], '\'room\' must be "1"|"2"'),
        (["city=Rome", "nights=31"], "'nights' violates maximum 30"),
        (["city=R"], "'city' violates minLength 2"),
        (["city=Rome", "meals=7", "meals=8", "meals=9"], "'meals' violates maxItems 2"),
        (["city=Rome", "meals=['7'"], "meals:1"),
    ],
    ids=["required", "type", "typo", "enum", "maximum", "minLength", "maxItems", "json_syntax"],
)
def test_invalid_answer_is_not_sent(cli_without_daemon, modern_server, answers, validation_error):
    assert validation_error in run_until_input_required(cli_without_daemon, BOOKING_FORM, answers=answers).message
    assert not has_accepted(modern_server)


def test_answer_is_read_from_file(cli):
    configure_elicitation_server(cli, "modern")
    (cli.cwd / "name.txt").write_text("two\nlines")
    assert collect_responses(cli, NAME_FORM, answers=["name@=name.txt"]) == [build_accept_response(name="two\nlines")]


def test_blocking_answer_file_does_not_block_other_callers(cli_with_daemon):
    def try_open_fifo():
        """Return a write descriptor for the FIFO; None until it has a reader."""
        with contextlib.suppress(OSError):
            return os.open(fifo_path, os.O_WRONLY | os.O_NONBLOCK)

    configure_elicitation_server(cli_with_daemon, "modern")
    fifo_path = cli_with_daemon.cwd / "fifo"
    os.mkfifo(fifo_path)
    blocked_process = cli_with_daemon.start(*build_ask_arguments(NAME_FORM, answers=["name@=fifo"]))
    with open(wait_until(try_open_fifo), "w") as fifo_writer:
        result = cli_with_daemon(*build_ask_arguments(NAME_FORM, answers=["name=fast"]), timeout=20)
        assert result.parse_json() == [build_accept_response(name="fast")]
        fifo_writer.write("slow")
    stdout, _ = blocked_process.communicate(timeout=60)
    assert json.loads(stdout) == [build_accept_response(name="slow")]


def test_malformed_answer_is_rejected_before_call(cli_without_daemon, modern_server):
    result = cli_without_daemon(*build_ask_arguments(NAME_FORM, answers=["yes"]), exit_code=2, kind="invalid_arguments")
    assert "'yes'" in result.message
    assert "key=value" in result.message
    assert modern_server.list_calls() == []


def test_json_elicitation_error_is_one_line_on_stderr(cli_without_daemon, modern_server):
    result = run_until_input_required(cli_without_daemon, NAME_FORM)
    assert result.stdout == ""
    assert json.loads(result.stderr) == {"error": result.error}
    assert result.error["exit"] == 6
    assert "Who?" in result.message
    assert ":name=VALUE" in result.hint


def test_unanswered_elicitation_fails_only_its_batch_line(cli, server):
    calls = [
        {"server": "s", "tool": "ask", "arguments": {"elicitations": [form]}} for form in (CONFIRM_FORM, NAME_FORM)
    ]
    result = cli("batch", "--answer", "name=a", input="\n".join(map(json.dumps, calls)), exit_code=1)
    unanswered_response, answered_response = map(json.loads, result.stdout.splitlines())
    assert unanswered_response["error"]["exit"] == 6
    assert unanswered_response["error"]["kind"] == "input_required"
    assert json.loads(answered_response["result"]["content"][0]["text"]) == [build_accept_response(name="a")]


def test_elicitation_with_ambiguous_caller_is_rejected(cli_with_daemon, release_path):
    server = configure_elicitation_server(cli_with_daemon, "legacy", session={"parallelWrites": True})
    other_process = cli_with_daemon.start("call", "s", "work", f"until={release_path}", "--answer", "accept")
    wait_until(server.list_calls)
    (error_response,) = collect_responses(cli_with_daemon, CONFIRM_FORM, answers=["accept"])
    assert "2 active calls" in error_response["message"]
    release_path.touch()
    assert other_process.wait(30) == 0
    assert not has_accepted(server)


# ---- URL elicitation


def test_url_is_printed_in_full_and_not_opened_without_terminal(cli, server):
    opened_url_path = install_recording_browser(cli)
    assert f"\n  {URL_ELICITATION['url']}\n" in cli(*build_ask_arguments(URL_ELICITATION), exit_code=6).stderr
    result = cli(*build_ask_arguments(URL_ELICITATION, answers=["accept"]))
    assert result.parse_json() == [{"action": "accept"}]
    assert result.stderr.startswith("note: ")
    assert URL_ELICITATION["url"] in result.stderr
    assert not opened_url_path.exists()


@pytest.mark.parametrize("url", ["file:///etc/hosts", "javascript:alert(1)", "https://example.com/\x1b[2J", "", None])
def test_invalid_or_non_http_url_cannot_be_accepted(cli_without_daemon, modern_server, url):
    result = cli_without_daemon(*build_ask_arguments({**URL_ELICITATION, "url": url}, answers=["accept"]), exit_code=6)
    assert "not a valid http or https URL" in result.stderr
    assert "\x1b" not in result.stderr
    assert not has_accepted(modern_server)


@pytest.mark.parametrize(
    "flags, exit_code, kind, call_count",
    [([], 6, "input_required", 1), (["--answer=decline"], 1, "server_error", 1), (["--answer=accept"], 0, None, 2)],
    ids=["unanswered", "decline", "accept"],
)
def test_url_elicitation_error_is_retried_only_after_accept(cli_without_daemon, flags, exit_code, kind, call_count):
    server = configure_elicitation_server(cli_without_daemon, "legacy")
    error = {"code": -32042, "message": "URL elicitation required", "data": {"elicitations": [URL_ELICITATION]}}
    arguments = build_reply_arguments({"error": error}, {"result": {"content": []}})
    cli_without_daemon(*arguments, *flags, exit_code=exit_code, kind=kind)
    assert len(server.list_calls()) == call_count


# ---- Input rounds


def test_request_state_is_echoed_unmodified_and_only_if_received(cli_without_daemon, modern_server):
    state_body = {"result": {"resultType": "input_required", "requestState": ' {"é": 1.0} '}}
    roots_body = {"result": {"resultType": "input_required", "inputRequests": {"r": {"method": "roots/list"}}}}
    cli_without_daemon(*build_reply_arguments(state_body, roots_body, {"result": {"content": []}}))
    round_params = [
        {key: params[key] for key in ("requestState", "inputResponses") if key in params}
        for params in modern_server.list_calls()
    ]
    assert round_params == [{}, {"requestState": ' {"é": 1.0} '}, {"inputResponses": {"r": {"roots": []}}}]


@pytest.mark.parametrize(
    "tool_result, exit_code, kind, expected_text, call_count",
    [
        ({"resultType": "input_required", "requestState": "again"}, 6, "limit_exceeded", "20 input rounds", 21),
        (
            {"resultType": "input_required", "inputRequests": {"a": {"method": "sampling/createMessage"}}},
            6,
            "unsupported_feature",
            "sampling/createMessage",
            1,
        ),
        ({"resultType": "input_required"}, 5, "invalid_response", "'input_required'", 1),
        ({"resultType": "novel"}, 5, "invalid_response", "'novel'", 1),
    ],
    ids=["too_many_rounds", "sampling", "no_input_requests", "unknown_result_type"],
)
def test_unsatisfiable_input_request_fails_call(
    cli_without_daemon, modern_server, tool_result, exit_code, kind, expected_text, call_count
):
    result = cli_without_daemon(*build_reply_arguments({"result": tool_result}), exit_code=exit_code, kind=kind)
    assert expected_text in result.message
    assert len(modern_server.list_calls()) == call_count


@pytest.mark.parametrize("schema", [None, [], {"properties": {"a": 7}, "required": [3]}, {"properties": 1}])
def test_elicitation_with_malformed_schema_is_shown(cli_without_daemon, modern_server, schema):
    result = run_until_input_required(cli_without_daemon, {"message": "Who?", "requestedSchema": schema})
    assert "Who?" in result.message


# ---- On a terminal


def test_terminal_form_is_validated_and_reviewed(cli, server):
    terminal = Terminal(cli, *build_ask_arguments(BOOKING_FORM))
    answer_prompts(
        terminal,
        (r"s requests input: Where to\?\n  The last stop\n  city \(str\): ", "Rome"),
        (r"nights \(int\) \[2\]: ", "99"),
        (r"maximum 30: got 99\n  nights.*\[2\]: ", "3"),
        (r"insured \(bool\) \(optional\): ", "Yes"),
        (r"2: Suite\)\n  room.*: ", "3"),
        (r"'room' must be .*\n  room.*: ", "2"),
        (r"meals.*\(optional\): ", ""),
    )
    terminal.expect(r'Send \{.*"Rome".*' + REVIEW_PROMPT)
    assert not has_accepted(server)
    terminal.type("y\n")
    assert read_responses(terminal) == [build_accept_response(city="Rome", nights=3, insured=True, room="2")]


def test_review_prompt_has_no_default_and_allows_editing(cli_without_daemon, modern_server):
    terminal = Terminal(cli_without_daemon, *build_ask_arguments(NAME_FORM))
    answer_prompts(
        terminal,
        (NAME_PROMPT, "a"),
        (REVIEW_PROMPT, ""),
        (REVIEW_PROMPT, "e"),
        (r'name.*\["a"\]: ', "b"),
        (REVIEW_PROMPT, "y"),
    )
    assert read_responses(terminal) == [build_accept_response(name="b")]


def test_form_can_be_declined_at_review_or_at_required_field(cli_without_daemon, modern_server):
    terminal = Terminal(cli_without_daemon, *build_ask_arguments(CONFIRM_FORM, NAME_FORM))
    answer_prompts(terminal, (r"Accept\?.*" + REVIEW_PROMPT, "n"))
    answer_prompts(terminal, (NAME_PROMPT, ""), (CONFIRMATION_PROMPT, ""))
    answer_prompts(terminal, (NAME_PROMPT, ""), (CONFIRMATION_PROMPT, "y"))
    assert read_responses(terminal) == [DECLINE_RESPONSE, DECLINE_RESPONSE]


def test_terminal_prompts_only_for_forms_without_valid_answers(cli_without_daemon, modern_server):
    two_field_form = build_form("And?", ["a", "b"], a={"type": "string"}, b={"type": "string"})
    arguments = build_ask_arguments(NAME_FORM, two_field_form, answers=["name=x", "a=1", "b:=2"])
    terminal = Terminal(cli_without_daemon, *arguments)
    answer_prompts(terminal, (r'a \(str\) \["1"\]: ', ""), (r"b \(str\): ", "2"), (REVIEW_PROMPT, "y"))
    assert read_responses(terminal) == [build_accept_response(name="x"), build_accept_response(a="1", b="2")]
    assert "Who?" not in terminal.text


@pytest.mark.parametrize("keystroke, exit_code", [("\x03", -signal.SIGINT), ("\x04", 6)], ids=["ctrl-c", "ctrl-d"])
def test_aborting_prompt_cancels_call(cli, keystroke, exit_code):
    def is_cancelled_or_stopped():
        # Without the daemon, the server may be stopped before it has read the cancellation.
        is_stopped = not cli.use_daemon and not is_running(server.list_pids()[0])
        return is_stopped or server.list_received("notifications/cancelled")

    server = configure_elicitation_server(cli, "legacy")
    terminal = Terminal(cli, *build_ask_arguments(NAME_FORM))
    terminal.expect(NAME_PROMPT)
    terminal.type(keystroke)
    assert terminal.finish() == exit_code
    wait_until(is_cancelled_or_stopped)
    assert not has_accepted(server)


def test_time_at_prompt_does_not_count_toward_timeout(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "legacy")
    cli_with_daemon(*build_ask_arguments(), env={"TERM": "xterm"})
    timeout_message = "no response to"

    def run_attempt(timeout):
        terminal = Terminal(cli_with_daemon, *build_ask_arguments(CONFIRM_FORM), "-t", timeout)
        if terminal.expect(f"{REVIEW_PROMPT}|{timeout_message}")[0] == timeout_message:
            return None
        time.sleep(timeout + 0.2)  # outlasts -t
        terminal.type("y\n")
        return terminal.expect(f'"action"|{timeout_message}')[0] != timeout_message and terminal

    assert read_responses(retry_with_longer_timeout(run_attempt)) == [build_accept_response()]


def test_control_characters_in_form_are_escaped(cli_without_daemon, modern_server):
    escape_sequence = "\x1b]0;title\x07"
    field_schema = {"description": escape_sequence, "default": escape_sequence, "enum": [escape_sequence]}
    form = build_form(escape_sequence, **{escape_sequence: field_schema})
    terminal = Terminal(cli_without_daemon, *build_ask_arguments(form))
    answer_prompts(terminal, (r"\]: ", ""), (REVIEW_PROMPT, "n"))
    assert read_responses(terminal) == [DECLINE_RESPONSE]
    assert b"\x1b]" not in terminal.raw_output
    assert b"\x07" not in terminal.raw_output


def test_url_is_opened_after_confirmation_and_accepted_after_enter(cli, server):
    opened_url_path = install_recording_browser(cli)
    terminal = Terminal(cli, *build_ask_arguments(URL_ELICITATION))
    terminal.expect(r"sign-in\?step=1\n.*" + CONFIRMATION_PROMPT)
    assert not opened_url_path.exists()
    terminal.type("y\n")
    terminal.expect("Press Enter.*: ")
    assert wait_until(lambda: opened_url_path.exists() and opened_url_path.read_text()) == URL_ELICITATION["url"]
    assert not has_accepted(server)
    terminal.type("\n")
    assert read_responses(terminal) == [{"action": "accept"}]


def test_url_prompt_shows_host_without_userinfo_and_defaults_to_decline(cli_without_daemon, modern_server):
    opened_url_path = install_recording_browser(cli_without_daemon)
    elicitation = {**URL_ELICITATION, "url": "https://example.com@example.org/a@b"}
    terminal = Terminal(cli_without_daemon, *build_ask_arguments(elicitation))
    answer_prompts(terminal, (r"page on example\.org in the browser\? " + CONFIRMATION_PROMPT, ""))
    assert read_responses(terminal) == [DECLINE_RESPONSE]
    assert not opened_url_path.exists()
