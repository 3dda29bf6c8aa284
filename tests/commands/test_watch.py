"""`watch`: its output, its errors, and reconnection."""

import json
import os
import re
import signal

import pytest
from harness import is_running, wait_until
from servers.hosts import Hosts
from servers.notifying_setup import Watch, build_notifying_entry

parametrize_eras = pytest.mark.parametrize("era", ["legacy", "modern"])


def send_notification(cli, method, **params):
    cli("call", "s", "notify", json.dumps({"method": method, "params": params}))


@parametrize_eras
def test_each_notification_is_printed_on_one_line(cli_with_daemon, era):
    cli_with_daemon.configure(s=build_notifying_entry(era))
    watch = Watch(cli_with_daemon, "s", "note://a")
    send_notification(cli_with_daemon, "tools/list_changed")
    send_notification(cli_with_daemon, "resources/updated", uri="note://a")
    send_notification(cli_with_daemon, "message", level="warning", logger="disk", data="nearly\nfull")
    send_notification(cli_with_daemon, "message", level="info", data={"free": 3})
    watch.wait_for_line("free")
    assert watch.stdout_lines == [
        "tools/list_changed",
        "resources/updated note://a",
        "message [warning disk] nearly full",
        'message [info] {"free":3}',
    ]


def test_json_flag_prints_complete_notification(cli_with_daemon):
    cli_with_daemon.configure(s=build_notifying_entry())
    watch = Watch(cli_with_daemon, "s", "--json")
    send_notification(cli_with_daemon, "message", level="info", data="two\nlines")
    params = {"level": "info", "data": "two\nlines"}
    assert json.loads(watch.wait_for_line("two")) == {
        "jsonrpc": "2.0",
        "method": "notifications/message",
        "params": params,
    }


@parametrize_eras
def test_watches_on_one_instance_receive_only_their_own_resource(cli_with_daemon, era):
    cli_with_daemon.configure(s=build_notifying_entry(era))
    watches = {uri: Watch(cli_with_daemon, "s", uri) for uri in ("note://a", "note://b")}
    send_notification(cli_with_daemon, "resources/updated", uri="note://a")
    send_notification(cli_with_daemon, "resources/updated", uri="note://b")
    send_notification(cli_with_daemon, "tools/list_changed")
    for uri, watch in watches.items():
        watch.wait_for_line("list_changed")
        assert watch.stdout_lines == [f"resources/updated {uri}", "tools/list_changed"]


def test_sigint_terminates_watch_without_error_output(cli):
    cli.configure(s=build_notifying_entry("modern"))
    watch = Watch(cli, "s")
    assert watch.interrupt() == -signal.SIGINT
    assert watch.stderr == "note: watching s\n"


@parametrize_eras
def test_watch_resubscribes_after_server_restart(cli_with_daemon, era):
    cli_with_daemon.configure(s=build_notifying_entry(era))
    watch = Watch(cli_with_daemon, "s", "note://a")
    cli_with_daemon("call", "s", "die", exit_code=5, kind="connection_lost")
    watch.wait_for_stderr("watching s again")
    assert re.search(r"warning: .*exited with code 1; reconnecting in 0\.5 s", watch.stderr)
    send_notification(cli_with_daemon, "resources/updated", uri="note://a")
    assert watch.wait_for_line("updated") == "resources/updated note://a"


def test_watch_resubscribes_after_server_ends_subscription(cli_with_daemon):
    cli_with_daemon.configure(s=build_notifying_entry("modern"))
    watch = Watch(cli_with_daemon, "s")
    cli_with_daemon("call", "s", "end-subscriptions")
    watch.wait_for_stderr("watching s again")
    assert "warning: the subscription ended; reconnecting" in watch.stderr
    send_notification(cli_with_daemon, "tools/list_changed")
    assert watch.wait_for_line("changed") == "tools/list_changed"


def test_backoff_delay_doubles_while_server_is_down(cli, tmp_path):
    block_file = tmp_path / "block"
    pid_file = tmp_path / "pid"
    entry = build_notifying_entry()
    args = ["-c", 'echo $$ >"$PID_FILE"; exec "$@"', "sh", entry["command"], *entry["args"]]
    cli.configure(s={"command": "sh", "args": args, "env": {"NOTIFYING_BLOCK": block_file, "PID_FILE": pid_file}})
    watch = Watch(cli, "s")
    block_file.touch()
    os.kill(int(pid_file.read_text()), signal.SIGKILL)
    watch.wait_for_stderr("reconnecting in 1 s")
    block_file.unlink()
    watch.wait_for_stderr("watching s again")
    assert re.findall(r"reconnecting in (\S+) s", watch.stderr)[:2] == ["0.5", "1"]
    assert watch.interrupt() == -signal.SIGINT
    cli.close()
    wait_until(lambda: not is_running(int(pid_file.read_text())))


def test_initial_start_failure_is_an_error(cli_without_daemon):
    cli_without_daemon.configure(s=build_notifying_entry(env={"NOTIFYING_BLOCK": cli_without_daemon.home}))
    assert "blocked" in cli_without_daemon("watch", "s", exit_code=3, kind="start_failed").message


@pytest.mark.parametrize(
    ("era", "fault", "exit_code", "kind", "expected_text"),
    [
        ("legacy", "plain", 2, "unsupported_feature", "resource subscriptions"),
        ("modern", "no-resources", 1, "unsupported_feature", "'note://a'"),
        ("legacy", "no-resources", 1, "server_error", "no such method"),
    ],
)
def test_rejected_subscription_is_an_error(cli_without_daemon, era, fault, exit_code, kind, expected_text):
    cli_without_daemon.configure(s=build_notifying_entry(era, fault))
    result = cli_without_daemon("watch", "s", "note://a", exit_code=exit_code, kind=kind)
    assert "server 's'" in result.message
    assert expected_text in result.message


def test_watch_reports_server_without_change_notifications(cli_without_daemon):
    cli_without_daemon.configure(s=build_notifying_entry("modern", "plain"))
    Watch(cli_without_daemon, "s").wait_for_stderr("no change notifications")


def test_watch_reports_server_without_event_stream(cli_without_daemon):
    with Hosts(["legacy"]) as hosts:
        Watch(cli_without_daemon, hosts[0].address).wait_for_stderr("no event stream")


@parametrize_eras
def test_watch_follows_instance_that_another_caller_restarts(cli_with_daemon, era):
    cli_with_daemon.configure(s=build_notifying_entry(era))
    watch = Watch(cli_with_daemon, "s", "note://a")
    old_pid = int(cli_with_daemon("call", "s", "pid").stdout)
    cli_with_daemon.env["AWS_PROFILE"] = "other"
    cli_with_daemon("session", "restart", "s")
    new_pid = int(cli_with_daemon("call", "s", "pid").stdout)
    assert not is_running(old_pid)
    watch.wait_for_stderr("watching s again")
    send_notification(cli_with_daemon, "resources/updated", uri="note://a")
    watch.wait_for_line("updated")
    instances = cli_with_daemon("session", "list", "--json").parse_json()
    assert [instance["pid"] for instance in instances] == [new_pid]


@parametrize_eras
def test_log_level_of_one_caller_does_not_affect_another(cli_with_daemon, era):
    cli_with_daemon.configure(s=build_notifying_entry(era))
    log_call = (
        "call",
        "s",
        "notify",
        json.dumps({"method": "message", "params": {"level": "debug", "data": "detail"}}),
    )
    original_pid = cli_with_daemon("call", "s", "pid").stdout
    watch = Watch(cli_with_daemon, "s", "-v")
    assert cli_with_daemon(*log_call).stderr == ""
    watch.wait_for_line("detail")
    assert "detail" in cli_with_daemon(*log_call, "-v").stderr
    assert cli_with_daemon(*log_call).stderr == ""
    assert cli_with_daemon("call", "s", "pid").stdout == original_pid


def test_watch_from_other_environment_keeps_agents_instance(cli_with_daemon):
    cli_with_daemon.configure(s=build_notifying_entry())
    original_pid = cli_with_daemon("call", "s", "pid", env={"CODEX_THREAD_ID": "a", "AWS_PROFILE": "a"}).stdout
    Watch(cli_with_daemon, "s")
    assert cli_with_daemon("call", "s", "pid", env={"CODEX_THREAD_ID": "a", "AWS_PROFILE": "a"}).stdout == original_pid


def test_reconnecting_watch_keeps_other_projects_exclusive_instance(cli_with_daemon):
    (cli_with_daemon.home / "notes.duckdb").write_bytes(bytes(8) + b"DUCK" + bytes(100))
    cli_with_daemon.configure(s=build_notifying_entry(env={"STORE": "~/notes.duckdb"}))
    watch = Watch(cli_with_daemon, "s")
    original_pid = cli_with_daemon("call", "s", "pid", cwd=cli_with_daemon.tmp).stdout
    wait_until(lambda: "watching s again" in watch.stderr or watch.stderr.count("reconnecting") > 1)
    assert cli_with_daemon("call", "s", "pid", cwd=cli_with_daemon.tmp).stdout == original_pid
