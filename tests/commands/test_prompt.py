"""Error handling of the interactive prompt on a terminal. tests/interop runs the prompt with a real server."""

import os
import signal
import stat
import subprocess

import pytest
from harness import is_running, wait_until
from servers.notifying_setup import build_notifying_entry
from terminal import Terminal


def open_prompt(cli, entry=None, **options):
    cli.configure(s=entry or build_notifying_entry())
    terminal = Terminal(cli, "connect", "s", **options)
    terminal.expect("\ns> ")
    return terminal


def enter_line(terminal, keys, pattern=""):
    """Type `keys` and Enter, wait for `pattern` and the next prompt, and return the match of `pattern`."""
    terminal.type(keys + "\n")
    match = terminal.expect(pattern)
    terminal.expect("s> ")
    return match


def get_server_pid(terminal):
    return int(enter_line(terminal, "pid", r"(?m)(?:^|…)(\d+)\n")[1])  # a status line may precede it


def exit_prompt(terminal):
    terminal.type("\x04")
    assert terminal.finish() == 0


def test_server_killed_between_lines_is_reported_and_restarted(cli):
    terminal = open_prompt(cli)
    old_pid = get_server_pid(terminal)
    os.kill(old_pid, signal.SIGKILL)
    wait_until(lambda: not is_running(old_pid))
    enter_line(terminal, "stat\t", "Protocol")
    assert get_server_pid(terminal) != old_pid
    assert terminal.text.count("killed") == 1
    exit_prompt(terminal)


def test_prompt_continues_after_failed_restart(cli_without_daemon):
    block_file = cli_without_daemon.tmp / "block"
    terminal = open_prompt(
        cli_without_daemon, build_notifying_entry(env={"NOTIFYING_BLOCK": block_file}, session={"watch": []})
    )
    block_file.touch()
    enter_line(terminal, "die", "the request may have run")
    enter_line(terminal, "pid", "blocked")
    block_file.unlink()
    assert is_running(get_server_pid(terminal))
    exit_prompt(terminal)


def test_session_stopped_by_other_command_is_reported_and_restarted(cli_with_daemon):
    terminal = open_prompt(cli_with_daemon)
    get_server_pid(terminal)  # a write, since only the loss of a stateful instance is reported
    cli_with_daemon("session", "stop", "s")
    enter_line(terminal, "notify method=tools/list_changed", "'s'.*stop")
    terminal.type("notifications\n")
    terminal.expect("Ctrl-C to stop\ntools/list_changed\n")


def test_daemon_stop_terminates_prompt(cli_with_daemon):
    terminal = open_prompt(cli_with_daemon)
    cli_with_daemon("daemon", "stop")
    terminal.type("pid\n")
    assert terminal.finish() == 5
    assert "the daemon stopped" in terminal.text


def test_ctrl_c_discards_input_line(cli):
    terminal = open_prompt(cli)
    terminal.type("die")
    terminal.expect("die")
    # Python misses a signal that comes while readline is handling a key, so wait until the process sleeps again.
    state_command = ["ps", "-o", "stat=", "-p", str(terminal.process.pid)]
    wait_until(lambda: subprocess.check_output(state_command).strip().startswith(b"S"))
    terminal.type("\x03")
    terminal.expect("\ns> ")
    enter_line(terminal, "call status", "did status")
    exit_prompt(terminal)


def test_ctrl_c_cancels_call_and_keeps_server_running(cli, recorder):
    recorder.set_tools({"echo": {"properties": {"sleep": {"type": "number"}}}})
    terminal = open_prompt(cli, recorder.entry)
    terminal.type("echo sleep=600\n")
    call = wait_until(lambda: recorder.list_received("tools/call"))[0]
    terminal.type("\x03")
    terminal.expect("s> ")
    enter_line(terminal, "echo sleep=0", '{"sleep": 0}')
    cancellations = recorder.list_received("notifications/cancelled")
    assert [message["params"]["requestId"] for message in cancellations] == [call["id"]]
    assert len(recorder.list_pids()) == 1
    exit_prompt(terminal)


def test_prompt_continues_after_timeout(cli_without_daemon):
    terminal = open_prompt(cli_without_daemon, build_notifying_entry(timeout=2))
    enter_line(terminal, "stall", "no response to tools/call")
    enter_line(terminal, "call status", "did status")
    exit_prompt(terminal)


def test_history_is_private_and_persistent(cli):
    terminal = open_prompt(cli)
    enter_line(terminal, "call status", "did status")
    exit_prompt(terminal)
    history = cli.home / ".local/state/mcpc/history"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    terminal = open_prompt(cli)
    enter_line(terminal, "\x1b[A", "did status")
    exit_prompt(terminal)


@pytest.mark.parametrize(
    "arguments", ["secretAccessKey=hunter2", '{"password" : "hunter2"}', "auth.token:='\"hunter2\"'"]
)
def test_history_omits_line_with_secret(cli_without_daemon, arguments):
    terminal = open_prompt(cli_without_daemon)
    enter_line(terminal, "call status", "did status")
    enter_line(terminal, f"call no_such_tool {arguments}", "has no tool")
    exit_prompt(terminal)
    history = (cli_without_daemon.home / ".local/state/mcpc/history").read_text()
    assert "status" in history
    assert "hunter2" not in history


def test_prompt_works_with_unwritable_history(cli):
    (cli.home / ".local/state/mcpc/history").mkdir(parents=True)
    terminal = open_prompt(cli)
    enter_line(terminal, "call status", "did status")
    exit_prompt(terminal)


def test_prompt_continues_after_invalid_utf8(cli):
    # Python decodes strictly under this locale alias, as it does under en_US.UTF-8.
    terminal = open_prompt(cli, env={"LC_ALL": "C.UTF8"})
    terminal.type("notify method=")
    os.write(terminal._fd, b"\xff.")
    enter_line(terminal, "", "not valid UTF-8|did notify")  # newer versions of readline drop the byte as it is typed
    exit_prompt(terminal)


def test_completion_omits_name_with_escape_sequence(cli_without_daemon, recorder):
    recorder.set_tools({"zap\x1b]0;title\x07": {}, "zip": {}})
    terminal = open_prompt(cli_without_daemon, recorder.entry)
    enter_line(terminal, "z\t", "{}")
    assert [call["name"] for call in recorder.list_calls()] == ["zip"]
    assert b"\x1b]" not in terminal.raw_output


def test_tab_without_completions_does_nothing(cli_without_daemon):
    terminal = open_prompt(cli_without_daemon)
    enter_line(terminal, "status \t", "Protocol: ")
    enter_line(terminal, "read note://{name} name=\ta", "no such method")
    exit_prompt(terminal)
