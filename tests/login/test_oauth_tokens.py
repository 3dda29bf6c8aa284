"""The token file, and token refresh."""

import json
import signal
import sys
import threading
import time

import pytest
from harness import SOURCE, find_free_port, retry_with_longer_timeout, wait_until
from servers.oauth_mock import Provider
from servers.oauth_user import expire_stored_tokens, get_token_path, log_in

CALL = ("call", "work", "echo", "text=hello")
# Usage: FRACTION MCPC_PATH ARGUMENT... Runs mcpc, and kills it after it has written FRACTION of a new file.
KILL_DURING_WRITE_SCRIPT = """
import os, runpy, sys
def fsync(fd, fraction=float(sys.argv.pop(1))):
    os.ftruncate(fd, int(os.fstat(fd).st_size * fraction))
    os.kill(os.getpid(), 9)
os.fsync = fsync
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def configure_and_log_in(cli, server, **settings):
    """Configure `server` as `work` with `settings`, log in, and return its provider."""
    cli.configure(work={"url": server.url, **settings})
    log_in(cli, "work")
    return server.provider


def delay_token_responses(provider):
    """Make `provider` issue tokens immediately, but respond only after the returned event is set."""
    release_event = threading.Event()

    def grant_and_wait(request):
        response = provider.grant(request)
        release_event.wait(60)
        return response

    provider.routes["/token"] = grant_and_wait
    return release_event


def test_token_file_is_private_and_versioned(cli_without_daemon, server):
    cli_without_daemon.mcpc_command = ["/bin/sh", "-c", 'umask 0; exec "$@"', "sh", *cli_without_daemon.mcpc_command]
    provider = configure_and_log_in(cli_without_daemon, server)
    token_path = get_token_path(cli_without_daemon)
    assert token_path.stat().st_mode & 0o777 == 0o600
    assert token_path.parent.stat().st_mode & 0o777 == 0o700
    document = json.loads(token_path.read_text())
    (credentials,) = document["entries"].values()
    assert document["version"] == 1
    assert credentials["issuer"] == provider.origin


@pytest.mark.parametrize("content, expected_hint", [('{"version": 2, "entries": {}}', "upgrade"), ("{", "restore")])
def test_unreadable_token_file_is_not_modified(cli_without_daemon, server, content, expected_hint):
    configure_and_log_in(cli_without_daemon, server)
    token_path = get_token_path(cli_without_daemon)
    token_path.write_text(content)
    for arguments in (CALL, ("login", "work", "--no-browser"), ("logout", "work")):
        result = cli_without_daemon(*arguments, exit_code=2, kind="file_error")
        assert str(token_path) in result.message
        assert expected_hint in result.hint
    assert token_path.read_text() == content


def test_credentials_are_bound_to_server_name_and_url(cli, server):
    configure_and_log_in(cli, server)
    cli(*CALL)
    server.requests.clear()
    server.routes["/other"] = server.serve
    cli.configure(work={"url": f"{server.origin}/other"}, renamed={"url": server.url})
    for target in ("work", "renamed", server.url):
        cli("call", target, "echo", exit_code=4, kind="login_required")
    assert {request.token for request in server.requests} == {""}


def test_new_issuer_receives_no_credentials_of_old_issuer(cli_without_daemon, server):
    old_provider = configure_and_log_in(cli_without_daemon, server)
    with Provider() as new_provider:
        server.set_provider(new_provider)
        cli_without_daemon(*CALL, exit_code=4, kind="login_required")
        assert new_provider.requests == []
        log_in(cli_without_daemon, "work")
        cli_without_daemon(*CALL)
    received_text = "".join(map(str, new_provider.requests))
    assert not any(
        secret in received_text for secret in (*old_provider.issued_secrets, f"client-of-{old_provider.port}")
    )


def test_configured_client_is_not_sent_to_new_issuer(cli_without_daemon, server):
    oauth = {"clientId": "app", "clientSecret": "top-secret"}
    old_provider = configure_and_log_in(cli_without_daemon, server, oauth=oauth)
    with Provider() as new_provider:
        server.set_provider(new_provider)
        result = cli_without_daemon("login", "work", "--no-browser", exit_code=4, kind="login_failed")
    assert f"from {old_provider.origin} to {new_provider.origin}" in result.message
    assert new_provider.list_received("/token") == []


@pytest.mark.parametrize("lifetime", [3600, "3600"])
def test_token_near_expiry_is_refreshed_before_use(cli, server, lifetime):
    server.provider.lifetime = lifetime
    provider = configure_and_log_in(cli, server)
    cli(*CALL)
    expire_stored_tokens(cli)
    cli(*CALL)
    cli(*CALL)
    (refresh_request,) = provider.list_token_requests("refresh_token")
    assert refresh_request.form["resource"] == server.url
    old_token, new_token = provider.access_tokens
    assert [call.token for call in server.list_calls()] == [old_token, new_token, new_token]


def test_non_rotating_refresh_token_is_kept(cli_without_daemon, server):
    server.provider.rotates_tokens = False
    server.provider.lifetime = None
    provider = configure_and_log_in(cli_without_daemon, server)
    for _ in range(2):
        provider.access_tokens.clear()
        cli_without_daemon(*CALL)
    assert len(provider.list_token_requests("refresh_token")) == 2


def test_twenty_processes_with_expired_token_refresh_once(cli, server):
    provider = configure_and_log_in(cli, server, timeout=120)
    release_event = threading.Event()
    (expired_token,) = provider.access_tokens
    cli(*CALL)
    provider.access_tokens.clear()
    server.requests.clear()
    provider.routes["/token"] = lambda request: release_event.wait(120) and provider.grant(request)
    # Half of the processes bypass the daemon, if there is one.
    processes = [cli.start(*CALL, *flags) for flags in [(), ("--no-daemon",)] * 10]
    wait_until(lambda: sum(request.token == expired_token for request in server.requests) >= 20, 80)
    release_event.set()
    assert [process.communicate(timeout=60) for process in processes] == [(b"hello\n", b"")] * 20
    assert len(provider.list_token_requests("refresh_token")) == 1


def test_failed_refresh_keeps_credentials(cli, server):
    provider = configure_and_log_in(cli, server)
    provider.access_tokens.clear()
    original_content = get_token_path(cli).read_bytes()
    unreachable_provider_env = {"HTTP_PROXY": f"127.0.0.1:{find_free_port()}", "NO_PROXY": server.address}
    assert provider.address in cli(*CALL, env=unreachable_provider_env, exit_code=3, kind="proxy_error").message
    for response, exit_code, kind in (
        (None, 3, "connection_lost"),
        ((503, ""), 3, "http_error"),
        ((429, ""), 3, "http_error"),
        ((200, "<html>Join the hotel's network"), 4, "login_required"),
        ((401, {"error": "invalid_client"}), 4, "login_required"),
    ):
        provider.routes["/token"] = response
        cli(*CALL, exit_code=exit_code, kind=kind)
        assert get_token_path(cli).read_bytes() == original_content
    provider.routes["/token"] = provider.grant
    assert cli(*CALL).stdout == "hello\n"


def test_revoked_refresh_token_is_sent_once(cli, server):
    provider = configure_and_log_in(cli, server)
    provider.access_tokens.clear()
    provider.refresh_tokens.clear()
    for _ in range(2):
        assert "mcpc login work" in cli(*CALL, exit_code=4, kind="login_required").hint
    assert len(provider.list_token_requests("refresh_token")) == 1


def test_kill_during_refresh_releases_lock(cli_without_daemon, server):
    def wait_and_disconnect(request):
        release_event.wait(60)

    provider = configure_and_log_in(cli_without_daemon, server)
    release_event = threading.Event()
    provider.access_tokens.clear()
    provider.routes["/token"] = wait_and_disconnect
    process = cli_without_daemon.start(*CALL)
    wait_until(lambda: provider.list_token_requests("refresh_token"))
    process.kill()
    release_event.set()
    provider.routes["/token"] = provider.grant
    assert cli_without_daemon(*CALL).stdout == "hello\n"


@pytest.mark.parametrize("exit_reason", ["timeout", "interrupt"])
def test_refresh_that_outlasts_its_command_is_stored(cli, server, exit_reason):
    provider = configure_and_log_in(cli, server)
    provider.access_tokens.clear()
    release_event = delay_token_responses(provider)

    def start_refresh(timeout):
        process = cli.start(*CALL, "-t", timeout)
        wait_until(lambda: provider.list_token_requests("refresh_token") or process.poll() is not None)
        return provider.list_token_requests("refresh_token") and (process, timeout)

    process, timeout = retry_with_longer_timeout(start_refresh, 0.5 if exit_reason == "timeout" else 60)
    # Without the daemon, the process exits only after the refresh, so there is no event to wait for.
    if exit_reason == "interrupt":
        process.send_signal(signal.SIGINT)
        time.sleep(0.5)  # outlasts mcpc's CANCEL_POLL_INTERVAL
    else:
        time.sleep(timeout + 0.5)  # outlasts the command's -t timeout
    release_event.set()
    process.communicate(timeout=60)
    assert cli(*CALL).stdout == "hello\n"
    assert len(provider.list_token_requests("refresh_token")) == 1


def test_daemon_stop_waits_for_refresh(cli_with_daemon, server):
    provider = configure_and_log_in(cli_with_daemon, server)
    provider.access_tokens.clear()
    release_event = delay_token_responses(provider)
    cli_with_daemon.start(*CALL)
    wait_until(lambda: provider.list_token_requests("refresh_token"))
    stop_process = cli_with_daemon.start("daemon", "stop")
    wait_until(lambda: not cli_with_daemon("daemon", "status", "--json").parse_json()["running"])
    release_event.set()
    assert stop_process.wait(60) == 0
    assert cli_with_daemon(*CALL).stdout == "hello\n"
    assert len(provider.list_token_requests("refresh_token")) == 1


@pytest.mark.parametrize("written_fraction", [0, 0.5, 1])
def test_kill_during_token_file_write_keeps_credentials(cli_without_daemon, server, written_fraction):
    server.provider.rotates_tokens = False
    provider = configure_and_log_in(cli_without_daemon, server)
    log_in(cli_without_daemon, server.url)
    provider.access_tokens.clear()
    original_command = cli_without_daemon.mcpc_command
    cli_without_daemon.mcpc_command = [
        sys.executable,
        "-c",
        KILL_DURING_WRITE_SCRIPT,
        str(written_fraction),
        str(SOURCE),
    ]
    cli_without_daemon(*CALL, exit_code=-signal.SIGKILL)
    cli_without_daemon.mcpc_command = original_command
    for target in ("work", server.url):
        assert cli_without_daemon("call", target, "echo", "text=x").stdout == "x\n"
