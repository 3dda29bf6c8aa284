"""SIGINT and timeouts cancel a call by the mechanism that its era and transport specify."""

import itertools
import json
import os
import shlex
import signal
import subprocess

import pytest
from harness import kill_process_group, wait_until
from servers.elicitation_setup import build_work_arguments, configure_elicitation_server, parametrize_eras
from servers.faulty_peers import FaultyHttp, FaultyStdio, assert_short_error

import mcpc

CANCELLED_METHOD = "notifications/cancelled"
parametrize_triggers = pytest.mark.parametrize("trigger", ["sigint", "timeout"])


@pytest.fixture
def server(cli, tmp_path):
    server = FaultyStdio(tmp_path / "server")
    cli.configure(s=server.entry)
    return server


def run_cancelled_call(cli, trigger, tool_name, is_request_received):
    """Call `tool_name`, and cancel the call by a timeout, or by SIGINT once `is_request_received()` is true."""
    if trigger == "timeout":
        assert_short_error(cli.run_until_timeout("call", "s", tool_name), "no response to tools/call", "may have run")
        return
    process = cli.start("call", "s", tool_name, "-t", "600")
    wait_until(is_request_received)
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate(timeout=60)
    assert stdout == b""
    assert stderr == b""
    assert process.returncode == -signal.SIGINT


def list_cancellations(messages, get_method):
    """Return the cancellations after the tool call. An earlier one is for a `tools/list` that timed out."""
    later_messages = itertools.dropwhile(lambda message: get_method(message) != "tools/call", messages)
    return [message for message in later_messages if get_method(message) == CANCELLED_METHOD]


def assert_sigint_stops_bash_loop(cli, command, is_ready):
    """Run `command` in a bash loop. Once `is_ready()` is true, send SIGINT to the process group as a terminal does."""
    shell = subprocess.Popen(
        ["bash", "-c", f"for index in 1 2; do {command}; echo continued; done; echo finished"],
        env=cli.env,
        cwd=cli.cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        wait_until(is_ready)
        os.killpg(shell.pid, signal.SIGINT)
        stdout, _ = shell.communicate(timeout=20)
    finally:
        kill_process_group(shell)
    assert b"continued" not in stdout
    assert shell.returncode == -signal.SIGINT


@parametrize_triggers
@parametrize_eras
def test_stdio_cancellation_notifies_server_and_drops_late_response(cli, server, era, trigger):
    server.set_behavior(era)
    run_cancelled_call(cli, trigger, "late", server.list_calls)
    (notification,) = wait_until(lambda: list_cancellations(server.list_received(), lambda message: message["method"]))
    (call,) = server.list_received("tools/call")
    assert notification["params"]["requestId"] == call["id"]
    assert "id" not in notification
    start_count = len(server.list_pids())
    assert cli("call", "s", "echo", "n=2").parse_json() == {"n": "2"}
    assert len(server.list_pids()) == (1 if cli.use_daemon else start_count + 1)


@parametrize_triggers
@pytest.mark.parametrize("era", ["legacy", "sse"])
def test_legacy_http_call_is_cancelled_by_notification(cli, era, trigger):
    def wait_without_responding(request):
        if era == "sse":
            request.reply(202)
        else:
            request.send_chunks(b"id: a\n\n")
            request.wait_for_disconnect()

    with FaultyHttp(era) as http_server:
        cli.configure(s=http_server.entry)
        http_server.set_fault("tools/call", wait_without_responding)
        run_cancelled_call(cli, trigger, "work", http_server.list_calls)
        (notification,) = wait_until(lambda: list_cancellations(http_server.requests, lambda request: request.method))
        if era == "legacy":
            wait_until(lambda: http_server.disconnected_methods)
    (call,) = http_server.list_calls()
    assert notification.message["params"]["requestId"] == call.message["id"]
    assert notification.headers["Mcp-Session-Id"] == call.headers["Mcp-Session-Id"]


@parametrize_triggers
def test_modern_http_call_is_cancelled_by_disconnect(cli, trigger):
    def wait_without_responding(request):
        if trigger == "timeout":
            request.send_chunks(b": working\n\n")
        request.wait_for_disconnect()

    with FaultyHttp("modern") as http_server:
        cli.configure(s=http_server.entry)
        http_server.set_fault("tools/call", wait_without_responding)
        run_cancelled_call(cli, trigger, "work", http_server.list_calls)
        wait_until(lambda: http_server.disconnected_methods)
    handshake_methods = ("server/discover", "initialize")  # if the probe is slow, `initialize` is also sent
    methods = [request.method for request in http_server.requests if request.method not in handshake_methods]
    assert set(methods[:-1]) == {"tools/list"}
    assert methods[-1] == "tools/call"
    if trigger == "sigint":
        assert len(methods) == 2


def test_sigint_during_handshake_stops_server_without_notification(cli, server):
    server.set_behavior(probe="hang")
    run_cancelled_call(cli, "sigint", "echo", lambda: server.list_received("server/discover"))
    server.wait_until_exited()
    assert not server.list_received(CANCELLED_METHOD)


def test_call_cancelled_during_channel_setup_is_not_sent(in_process_daemon, modern_server, monkeypatch):
    prepare_channel = mcpc.RequestExecutor._prepare_channel

    def prepare_channel_and_cancel(executor, step, context):
        channel = prepare_channel(executor, step, context)
        if step.method == "tools/call":
            context.cancel_event.set()
        return channel

    with monkeypatch.context() as patch:
        patch.setattr(mcpc.RequestExecutor, "_prepare_channel", prepare_channel_and_cancel)
        in_process_daemon.run(*build_work_arguments(pause=1), exit_code=130)
    in_process_daemon.run(*build_work_arguments())
    assert [call["arguments"] for call in modern_server.list_calls()] == [{"notifications": []}]


@pytest.mark.parametrize("command_type", ["call", "command_substitution", "batch", "prompt_script"])
def test_sigint_cancels_call_and_stops_bash_loop(cli, release_path, command_type):
    server = configure_elicitation_server(cli, "modern")
    arguments = {"notifications": [], "until": str(release_path)}
    call_command = shlex.join(cli.build_argv("call", "s", "work", json.dumps(arguments)))
    batch_line = json.dumps({"server": "s", "tool": "work", "arguments": arguments})
    prompt_line = f"work {json.dumps(arguments)}"
    commands = {
        "call": call_command,
        "command_substitution": f"result=$({call_command})",
        "batch": f"{shlex.join(cli.build_argv('batch'))} <<< {shlex.quote(batch_line)}",
        "prompt_script": f"{shlex.join(cli.build_argv('connect', 's'))} <<< {shlex.quote(prompt_line)}",
    }
    assert_sigint_stops_bash_loop(cli, commands[command_type], server.list_calls)
    wait_until(lambda: server.list_received(CANCELLED_METHOD))
    assert len(server.list_calls()) == 1


def test_subscription_cancelled_by_server_is_renewed(cli, server):
    server.set_behavior("modern", cancels_subscriptions=True)
    assert cli.start("watch", "s").stderr.readline().startswith(b"note: watching s")
    (server.directory / "cancel").touch()
    wait_until(lambda: len(server.list_received("subscriptions/listen")) > 1)
