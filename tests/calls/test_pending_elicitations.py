"""An elicitation request outlives its command, and is answered by `answer` or by a repeated call with --answer."""

import json
import shlex
import signal

import pytest
from harness import build_timers_env, is_running, wait_until
from servers.elicitation_setup import (
    CONFIRM_FORM,
    NAME_FORM,
    build_accept_response,
    build_ask_arguments,
    build_form,
    build_work_arguments,
    configure_elicitation_server,
    get_call_states,
    has_accepted,
    parametrize_eras,
    parse_call_id,
)
from terminal import Terminal

ADA_ENV = {"CLAUDE_CODE_SESSION_ID": "ada"}
BOB_ENV = {"CLAUDE_CODE_SESSION_ID": "bob"}
CITY_FORM = build_form("Where?", ["city"], city={"type": "string"})
CANCELLED_METHOD = "notifications/cancelled"
ACCEPTED_CALL_ARGUMENTS = build_ask_arguments(CONFIRM_FORM, answers=["accept"])


def count_tool_starts(server):
    """Return the number of calls that started the tool, as opposed to continuing it with a `requestState`."""
    return sum("requestState" not in call for call in server.list_calls())


def start_eliciting_call(cli, *elicitations, env=None, **arguments):
    """Run a call until one of `elicitations` has no answer, and return the call id."""
    return parse_call_id(cli(*build_ask_arguments(*elicitations, **arguments), exit_code=6, env=env))


def parse_answer_hint(text):
    """Return the arguments of the mcpc command in the first hint of `text`."""
    return shlex.split(text.partition("run: mcpc ")[2].splitlines()[0])


# ---- `answer`


@parametrize_eras
@pytest.mark.parametrize("lifetime", ["hybrid", "stateless"])
def test_answer_advances_to_next_elicitation_then_to_result(cli_with_daemon, era, lifetime):
    server = configure_elicitation_server(cli_with_daemon, era, session={"type": lifetime})
    call_id = start_eliciting_call(cli_with_daemon, NAME_FORM, CONFIRM_FORM)
    assert get_call_states(cli_with_daemon) == {call_id: "asking"}
    result = cli_with_daemon("answer", call_id, "name=a", exit_code=6, kind="input_required")
    assert result.stdout == ""
    assert "Delete everything?" in result.message
    assert f"mcpc answer {call_id} accept" in result.hint
    responses = cli_with_daemon("answer", call_id, "decline").parse_json()
    assert responses == [build_accept_response(name="a"), {"action": "decline"}]
    assert count_tool_starts(server) == 1
    assert len(server.list_pids()) == 1
    assert server.list_received(CANCELLED_METHOD) == []
    if lifetime == "stateless":
        wait_until(lambda: not is_running(server.list_pids()[0]))


def test_elicitation_stays_open_after_invalid_answer(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    call_id = start_eliciting_call(cli_with_daemon, NAME_FORM)
    for answer in ("accept", "nmae=a", "name:=1"):
        cli_with_daemon("answer", call_id, answer, exit_code=6, kind="input_required")
    cli_with_daemon("answer", call_id, exit_code=2, kind="invalid_usage")
    cli_with_daemon("answer", call_id, "yes", exit_code=2, kind="invalid_arguments")
    cli_with_daemon("answer", call_id, "name=a", "decline", exit_code=2, kind="invalid_usage")
    assert not has_accepted(server)
    assert cli_with_daemon("answer", call_id, "name=a").parse_json() == [build_accept_response(name="a")]


def test_extra_answer_arguments_do_not_apply_to_next_elicitation(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM, build_form("And the backups?"))
    result = cli_with_daemon("answer", call_id, "accept", "accept", exit_code=6, kind="input_required")
    assert "And the backups?" in result.message
    assert len(server.list_calls()) == 2


def test_second_answer_is_rejected_and_result_stays_readable(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "legacy")
    call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM)
    cli_with_daemon("answer", call_id, "accept")
    result = cli_with_daemon("answer", call_id, "decline", exit_code=2, kind="invalid_answer")
    assert f"mcpc wait {call_id}" in result.hint
    assert cli_with_daemon("wait", call_id).parse_json() == [build_accept_response()]


def test_json_error_has_call_id_and_hint_preserves_json_flag(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "modern")
    result = cli_with_daemon(*build_ask_arguments(CONFIRM_FORM), exit_code=6, kind="input_required")
    assert result.error["exit"] == 6
    assert get_call_states(cli_with_daemon) == {result.error["call"]: "asking"}
    assert list(cli_with_daemon(*parse_answer_hint(result.hint)).parse_json()) == ["content"]


@parametrize_eras
def test_elicitation_cannot_be_answered_before_it_is_shown(cli_with_daemon, release_path, era):
    server = configure_elicitation_server(cli_with_daemon, era)
    call_id = parse_call_id(cli_with_daemon(*build_ask_arguments(CONFIRM_FORM, after=release_path), "--detach"))
    cli_with_daemon("answer", call_id, "accept", exit_code=2, kind="invalid_answer")
    release_path.touch()
    wait_until(lambda: get_call_states(cli_with_daemon) == {call_id: "asking"})
    result = cli_with_daemon("answer", call_id, "accept", exit_code=6, kind="input_required")
    assert "Delete everything?" in result.message
    assert not has_accepted(server)
    assert cli_with_daemon("answer", call_id, "accept").parse_json() == [build_accept_response()]


def test_answer_to_cancelled_elicitation_does_not_apply_to_next(cli_with_daemon, release_path):
    server = configure_elicitation_server(cli_with_daemon, "legacy")
    call_id = start_eliciting_call(cli_with_daemon, build_form("List files?"), CONFIRM_FORM, cancel_after=release_path)
    release_path.touch()
    wait_until(lambda: "Delete" in cli_with_daemon("calls").stdout)
    warning = cli_with_daemon("answer", call_id, "accept", exit_code=6, kind="input_required").stderr.splitlines()[0]
    assert warning.startswith("warning: ")
    assert "ignored" in warning
    assert call_id in warning
    assert not has_accepted(server)


def test_repeated_call_warns_that_late_answer_was_ignored(cli_with_daemon, release_path):
    server = configure_elicitation_server(cli_with_daemon, "legacy")
    call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM, cancel_after=release_path)
    release_path.touch()
    wait_until(lambda: get_call_states(cli_with_daemon) == {call_id: "done"})
    arguments = build_ask_arguments(CONFIRM_FORM, cancel_after=release_path, answers=["accept"])
    warning = cli_with_daemon(*arguments, exit_code=None).stderr
    assert warning.startswith("warning: ")
    assert "ignored" in warning
    assert call_id in warning
    assert count_tool_starts(server) == 1


@parametrize_eras
def test_elicitation_timeout_cancels_call(cli_with_daemon, era):
    server = configure_elicitation_server(cli_with_daemon, era)
    call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM, env=build_timers_env(question=0.2))
    wait_until(lambda: get_call_states(cli_with_daemon) == {call_id: "cancelled"})
    for arguments in (ACCEPTED_CALL_ARGUMENTS, ["answer", call_id, "accept"]):
        assert "not answered" in cli_with_daemon(*arguments, exit_code=5, kind="cancelled").message
    assert count_tool_starts(server) == 1
    assert not has_accepted(server)
    assert len(server.list_received(CANCELLED_METHOD)) == (1 if era == "legacy" else 0)


@parametrize_eras
def test_answer_exits_7_if_call_keeps_running(cli_with_daemon, release_path, era):
    server = configure_elicitation_server(cli_with_daemon, era)
    call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM, until=release_path)
    env = build_timers_env(wait=0.2)
    result = cli_with_daemon("answer", call_id, "accept", exit_code=7, kind="still_running", env=env)
    assert f"mcpc wait {call_id}" in result.hint
    release_path.touch()
    assert cli_with_daemon("wait", call_id).parse_json() == [build_accept_response()]
    assert count_tool_starts(server) == 1


def test_sigint_during_answer_cancels_call(cli_with_daemon, release_path):
    server = configure_elicitation_server(cli_with_daemon, "legacy")
    call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM, until=release_path)
    process = cli_with_daemon.start("answer", call_id, "accept")
    wait_until(lambda: has_accepted(server))
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == -signal.SIGINT
    wait_until(lambda: server.list_received(CANCELLED_METHOD))
    wait_until(lambda: get_call_states(cli_with_daemon) == {call_id: "cancelled"})


def test_answer_without_arguments_prompts_on_terminal(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "legacy")
    call_id = start_eliciting_call(cli_with_daemon, NAME_FORM)
    terminal = Terminal(cli_with_daemon, "answer", call_id)
    terminal.expect("name.*: ")
    terminal.type("a\n")
    terminal.expect(r"\[e\]dit: ")
    terminal.type("y\n")
    assert terminal.finish() == 0
    assert json.dumps([build_accept_response(name="a")]) in terminal.text


@parametrize_eras
def test_session_restart_closes_open_elicitation(cli_with_daemon, era):
    server = configure_elicitation_server(cli_with_daemon, era)
    call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM)
    cli_with_daemon("session", "restart", "s")
    wait_until(lambda: get_call_states(cli_with_daemon) != {call_id: "asking"})
    cli_with_daemon("answer", call_id, "accept", exit_code=5, kind="connection_lost")
    assert count_tool_starts(server) == 1
    assert not has_accepted(server)


# ---- A repeated call with --answer


@parametrize_eras
@pytest.mark.parametrize("lifetime", ["hybrid", "stateless"])
def test_repeated_call_resumes_and_skips_used_answers(cli_with_daemon, era, lifetime):
    server = configure_elicitation_server(cli_with_daemon, era, session={"type": lifetime})
    forms = (build_form("Continue?"), NAME_FORM, CONFIRM_FORM)
    call_id = start_eliciting_call(cli_with_daemon, *forms)
    assert start_eliciting_call(cli_with_daemon, *forms, answers=["accept"]) == call_id
    arguments = build_ask_arguments(*forms, answers=["accept", "name=a"])
    assert "Delete everything?" in cli_with_daemon(*arguments, exit_code=6, kind="input_required").message
    responses = cli_with_daemon(*arguments, "--answer=decline").parse_json()
    assert responses == [build_accept_response(), build_accept_response(name="a"), {"action": "decline"}]
    assert count_tool_starts(server) == 1


def test_repeated_accept_is_used_once(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    forms = (build_form("Continue?"), CONFIRM_FORM)
    call_id = start_eliciting_call(cli_with_daemon, *forms, answers=["accept"])
    assert start_eliciting_call(cli_with_daemon, *forms, answers=["accept"]) == call_id
    assert len(server.list_calls()) == 2


def test_repeated_call_that_changes_used_answer_is_rejected(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    call_id = start_eliciting_call(cli_with_daemon, NAME_FORM, CONFIRM_FORM, answers=["name=a"])
    arguments = build_ask_arguments(NAME_FORM, CONFIRM_FORM, answers=["name=b", "accept"])
    assert call_id in cli_with_daemon(*arguments, exit_code=2, kind="invalid_answer").message
    assert len(server.list_calls()) == 2


def test_repeated_call_that_matches_two_calls_is_rejected(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    first_call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM)
    second_call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM)
    result = cli_with_daemon(*ACCEPTED_CALL_ARGUMENTS, exit_code=2, kind="invalid_answer")
    assert first_call_id in result.message
    assert second_call_id in result.message
    assert len(server.list_calls()) == 2


def test_different_arguments_or_finished_call_start_new_call(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM)
    cli_with_daemon(*build_ask_arguments(build_form("Other?"), answers=["accept"]))
    assert get_call_states(cli_with_daemon) == {call_id: "asking"}
    assert count_tool_starts(server) == 2
    cli_with_daemon("answer", call_id, "accept")
    cli_with_daemon(*ACCEPTED_CALL_ARGUMENTS)
    assert count_tool_starts(server) == 3


# ---- Two callers


@parametrize_eras
@pytest.mark.parametrize("answer_method", ["answer_command", "repeated_call"])
def test_answers_of_two_callers_are_isolated(cli_with_daemon, era, answer_method):
    def send_answers(call_id, env, *answers, exit_code=0):
        if answer_method == "answer_command":
            return cli_with_daemon("answer", call_id, answers[-1], env=env, exit_code=exit_code)
        return cli_with_daemon(
            *build_ask_arguments(NAME_FORM, CITY_FORM, answers=answers), env=env, exit_code=exit_code
        )

    server = configure_elicitation_server(cli_with_daemon, era)
    ada_call_id = start_eliciting_call(cli_with_daemon, NAME_FORM, CITY_FORM, env=ADA_ENV)
    bob_call_id = start_eliciting_call(cli_with_daemon, NAME_FORM, CITY_FORM, env=BOB_ENV)
    assert parse_call_id(send_answers(bob_call_id, BOB_ENV, "name=bob", exit_code=6)) == bob_call_id
    assert parse_call_id(send_answers(ada_call_id, ADA_ENV, "name=ada", exit_code=6)) == ada_call_id
    ada_responses = send_answers(ada_call_id, ADA_ENV, "name=ada", "city=A").parse_json()
    assert ada_responses == [build_accept_response(name="ada"), build_accept_response(city="A")]
    bob_responses = send_answers(bob_call_id, BOB_ENV, "name=bob", "city=B").parse_json()
    assert bob_responses == [build_accept_response(name="bob"), build_accept_response(city="B")]
    assert count_tool_starts(server) == 2
    assert len(server.list_pids()) == 1


@parametrize_eras
def test_repeated_call_does_not_answer_other_agents_elicitation(cli_with_daemon, era):
    server = configure_elicitation_server(cli_with_daemon, era)
    call_id = start_eliciting_call(cli_with_daemon, CONFIRM_FORM, env=ADA_ENV)
    assert cli_with_daemon(*ACCEPTED_CALL_ARGUMENTS, env=BOB_ENV).parse_json() == [build_accept_response()]
    # A caller with no id may or may not be the agent that started the call.
    assert call_id in cli_with_daemon(*ACCEPTED_CALL_ARGUMENTS, exit_code=2, kind="invalid_answer").message
    assert get_call_states(cli_with_daemon) == {call_id: "asking"}
    assert count_tool_starts(server) == 2


def test_elicitation_of_cancelled_call_rejects_other_callers_answer(cli_with_daemon, release_path):
    def has_received_response():
        return any("method" not in message for message in server.list_received())

    server = configure_elicitation_server(cli_with_daemon, "legacy")
    ada_arguments = build_ask_arguments(CONFIRM_FORM, after=release_path)
    ada_call_id = parse_call_id(cli_with_daemon(*ada_arguments, "--detach", env=ADA_ENV))
    cli_with_daemon("cancel", ada_call_id)
    bob_arguments = build_work_arguments(until=cli_with_daemon.tmp / "never")
    bob_process = cli_with_daemon.start(*bob_arguments, "--answer", "accept", env=BOB_ENV)
    wait_until(lambda: len(server.list_calls()) == 2)
    release_path.touch()
    wait_until(lambda: bob_process.poll() is not None or has_received_response())
    assert not has_accepted(server)


# ---- Without the daemon


@parametrize_eras
def test_call_without_daemon_is_cancelled_and_hint_answers_it(cli_without_daemon, era):
    server = configure_elicitation_server(cli_without_daemon, era)
    first_result = cli_without_daemon(*build_ask_arguments(build_form("Continue?"), CONFIRM_FORM), exit_code=6)
    assert "was cancelled" in first_result.stderr
    assert "runs the tool from the start" in first_result.stderr
    second_result = cli_without_daemon(*parse_answer_hint(first_result.stderr), exit_code=6)
    assert cli_without_daemon(*parse_answer_hint(second_result.stderr)).parse_json() == [build_accept_response()] * 2
    assert count_tool_starts(server) == 3


def test_tagged_answer_does_not_apply_to_different_elicitation(cli_without_daemon, modern_server):
    first_result = cli_without_daemon(*build_ask_arguments(build_form("Publish v1?")), exit_code=6)
    tagged_answer = parse_answer_hint(first_result.stderr)[-1]
    assert tagged_answer.endswith(":accept")
    arguments = build_ask_arguments(build_form("Publish v2?"), answers=[tagged_answer])
    assert "Publish v2?" in cli_without_daemon(*arguments, exit_code=6, kind="input_required").message
    assert not has_accepted(modern_server)


# ---- In `batch`


def test_elicitation_in_batch_is_answered_later_by_call_id(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "legacy")
    batch_line = json.dumps({"server": "s", "tool": "ask", "arguments": {"elicitations": [NAME_FORM]}})
    result = cli_with_daemon("batch", input=f"{batch_line}\n{batch_line}\n", exit_code=1)
    first_error, second_error = (json.loads(line)["error"] for line in result.stdout.splitlines())
    for error in (second_error, first_error):
        call_id = error["call"]
        assert error["exit"] == 6
        assert error["kind"] == "input_required"
        assert f"mcpc answer {call_id} name=VALUE" in error["fix"]
        responses = cli_with_daemon("answer", call_id, f"name={call_id}").parse_json()
        assert responses == [build_accept_response(name=call_id)]
    assert count_tool_starts(server) == 2
