"""Detached calls on each Python SDK, over stdio and HTTP. Each step of a tool runs exactly once."""

import contextlib
import json

import pytest
from harness import SERVERS, CliRunner, build_timers_env, find_free_port, run_server, wait_until
from interop.real_servers import LEGACY_BIN, MODERN_BIN
from servers.elicitation_setup import parse_call_id
from terminal import Terminal

from mcpc import Client

SERVER_SCRIPT = SERVERS / "sdk_jobs.py"
PYTHON_BY_ERA = {"modern": MODERN_BIN / "python", "legacy": LEGACY_BIN / "python"}
SERVER_NAMES = [f"{transport}-{era}" for transport in ("stdio", "http") for era in PYTHON_BY_ERA]
RELEASE_LOG = ["built v1", "published v1 on beta", "announced v1 to all"]
INPUT_REQUIRED = {"exit_code": 6, "kind": "input_required"}
pytestmark = pytest.mark.parametrize("server_name", SERVER_NAMES)


@pytest.fixture(scope="module")
def cli(mcpc_command, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        entries = {}
        for era, python in PYTHON_BY_ERA.items():
            port = find_free_port()
            stack.enter_context(run_server([python, SERVER_SCRIPT, port], port, env={}))
            entries[f"http-{era}"] = {"url": f"http://127.0.0.1:{port}/mcp"}
            entries[f"stdio-{era}"] = {"command": python, "args": [SERVER_SCRIPT]}
        runner = CliRunner(mcpc_command, tmp_path_factory.mktemp("cli"), use_daemon=True)
        stack.callback(runner.close)
        runner.configure(**entries)
        yield runner


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log"


def read_log(log_path):
    return log_path.read_text().splitlines() if log_path.exists() else []


def test_two_elicitations_are_answered_by_separate_commands(cli, server_name, log_path):
    era = server_name.split("-")[1]
    assert f"({era})" in cli("info", server_name).stdout
    first_call_result = cli("call", server_name, "release", f"log={log_path}", **INPUT_REQUIRED)
    assert "Publish v1?" in first_call_result.message
    assert read_log(log_path) == RELEASE_LOG[:1]
    call_id = first_call_result.error["call"]
    assert "Announce v1?" in cli("answer", call_id, "channel=beta", **INPUT_REQUIRED).message
    assert cli("answer", call_id, "audience=all").stdout == "released v1\n"
    assert read_log(log_path) == RELEASE_LOG


def test_two_elicitations_are_answered_by_repeating_the_command(cli, server_name, log_path):
    arguments = ["call", server_name, "release", f"log={log_path}"]
    cli(*arguments, **INPUT_REQUIRED)
    cli(*arguments, "--answer", "channel=beta", **INPUT_REQUIRED)
    assert cli(*arguments, "--answer", "channel=beta", "--answer", "audience=all").stdout == "released v1\n"
    assert read_log(log_path) == RELEASE_LOG


def test_two_elicitations_are_answered_in_and_after_a_batch(cli, server_name, log_path):
    batch_line = json.dumps({"server": server_name, "tool": "release", "arguments": {"log": str(log_path)}})
    error = cli("batch", "--answer", "channel=beta", input=batch_line, exit_code=1).parse_json()["error"]
    assert error["kind"] == "input_required"
    assert cli("answer", error["call"], "audience=all").stdout == "released v1\n"
    assert read_log(log_path) == RELEASE_LOG


def test_two_elicitations_are_answered_at_the_interactive_prompt(cli, server_name, log_path):
    terminal = Terminal(cli, "connect", server_name)
    for pattern, input_line in [
        (f"{server_name}> ", f"release log={log_path}"),
        (r"channel \(str\): ", "beta"),
        (r"\[e\]dit: ", "y"),
        (r"audience \(str\): ", "all"),
        (r"\[e\]dit: ", "y"),
        ("(?s)released v1.*> ", "quit"),
    ]:
        terminal.expect(pattern)
        terminal.type(input_line + "\n")
    assert terminal.finish() == 0
    assert read_log(log_path) == RELEASE_LOG


def test_two_elicitations_are_answered_by_the_library_handler(cli, server_name, log_path):
    content_by_message = {"Publish v1?": {"channel": "beta"}, "Announce v1?": {"audience": "all"}}

    def handle_elicitation(request):
        return {"action": "accept", "content": content_by_message.pop(request["message"])}

    with Client(server_name, env=cli.env, cwd=cli.cwd, elicit=handle_elicitation) as client:
        assert client.call_tool("release", {"log": str(log_path)})["content"][0]["text"] == "released v1"
    assert read_log(log_path) == RELEASE_LOG


def test_each_agent_answers_its_own_elicitation(cli, server_name, log_path):
    arguments = ["call", server_name, "release", f"log={log_path}"]
    first_env = {"CLAUDE_CODE_SESSION_ID": "first"}
    second_env = {"CLAUDE_CODE_SESSION_ID": "second"}
    assert "Publish v1?" in cli(*arguments, env=first_env, **INPUT_REQUIRED).message
    assert "Publish v2?" in cli(*arguments, env=second_env, **INPUT_REQUIRED).message
    assert cli(*arguments, "--answer", "decline", env=second_env).stdout == "stopped at v2\n"
    result = cli(*arguments, "--answer", "channel=beta", "--answer", "audience=all", env=first_env)
    assert result.stdout == "released v1\n"
    assert read_log(log_path) == ["built v1", "built v2", *RELEASE_LOG[1:]]


def test_wait_returns_result_of_tool_that_sends_no_progress(cli, server_name, log_path):
    release_file = log_path.with_name("release")
    options = {"exit_code": 7, "kind": "still_running", "env": build_timers_env(wait=0.3)}
    call_id = cli("call", server_name, "migrate", f"log={log_path}", f"until={release_file}", **options).error["call"]
    cli("wait", call_id, **options)
    release_file.touch()
    assert cli("wait", call_id).stdout == "migrated\n"
    assert read_log(log_path) == ["began", "ended"]


def test_tool_that_blocks_its_server_runs_to_completion(cli, server_name, log_path):
    release_file = log_path.with_name("release")
    tool_arguments = [f"log={log_path}", f"until={release_file}", "blocking=true"]
    call_id = parse_call_id(cli("call", server_name, "migrate", *tool_arguments, "--detach"))
    try:
        wait_until(log_path.exists)
        env = build_timers_env(busy=0.3)
        rejection_result = cli(
            "call", server_name, "release", f"log={log_path}", exit_code=3, kind="server_busy", env=env
        )
        assert call_id in rejection_result.hint
    finally:
        release_file.touch()
    assert cli("wait", call_id).stdout == "migrated\n"
    assert read_log(log_path) == ["began", "ended"]


def test_cancel_command_cancels_the_tool(cli, server_name, log_path):
    tool_arguments = [f"log={log_path}", f"until={log_path.with_name('never')}"]
    call_id = parse_call_id(cli("call", server_name, "migrate", *tool_arguments, "--detach"))
    wait_until(log_path.exists)
    cli("cancel", call_id)
    wait_until(lambda: read_log(log_path) == ["began", "cancelled"])
