"""Faults in the device flow (RFC 8628). tests/interop covers the flow itself, at the real oidc-provider."""

import time
import types

import pytest
from login.login_assertions import assert_login_fails
from servers.oauth_mock import DEVICE_CODE, USER_CODE, enable_device_flow
from servers.oauth_user import get_token_path, parse_login_hint

import mcpc

AUTHORIZATION_PENDING = 400, {"error": "authorization_pending"}
SLOW_DOWN = 400, {"error": "slow_down"}


@pytest.fixture
def device_client(cli_without_daemon, cli_environment, server, monkeypatch):
    """A library client with the grant `device_code`, whose delays between polls are recorded and skipped."""
    cli_without_daemon.configure(work={"url": server.url, "oauth": {"grant": "device_code"}})
    delays = []
    shown_urls = []
    read_clock = time.monotonic
    monkeypatch.setattr(mcpc.RequestContext, "sleep", lambda _, duration: delays.append(duration))
    monkeypatch.setattr(time, "monotonic", lambda: read_clock() + sum(delays))
    client = mcpc.Client("work", login=True, on_oauth_redirect=shown_urls.append)
    yield types.SimpleNamespace(connect=client.connect, delays=delays, shown_urls=shown_urls)
    client.close()


def test_slow_down_adds_5_seconds_to_every_later_interval(device_client, server):
    enable_device_flow(server.provider, AUTHORIZATION_PENDING, SLOW_DOWN, AUTHORIZATION_PENDING, interval=1)
    device_client.connect()
    assert device_client.delays == [1, 1, 6, 6]


def test_server_error_doubles_interval(device_client, server):
    enable_device_flow(server.provider, (503, ""), interval=2)
    device_client.connect()
    assert device_client.delays == [2, 4]


def test_polling_stops_after_expires_in(device_client, server):
    enable_device_flow(server.provider, *[AUTHORIZATION_PENDING] * 3, interval=100, expires_in=250)
    with pytest.raises(mcpc.LoginRequired, match="device code expired"):
        device_client.connect()
    assert len(server.provider.list_received("/token")) == 2


def test_library_shows_user_code(device_client, server, capfd):
    enable_device_flow(server.provider)
    device_client.connect()
    assert USER_CODE in capfd.readouterr().err + "".join(device_client.shown_urls)


def test_polling_continues_after_503_and_prints_only_user_code(cli, server):
    enable_device_flow(server.provider, AUTHORIZATION_PENDING, (503, ""))
    result = cli("login", server.url, "--device", "--json", "--trace")
    assert result.parse_json()["loggedIn"]
    assert USER_CODE in result.stderr
    assert f"{server.provider.origin}/verify" in result.stderr
    assert "still waiting" in result.stderr
    assert DEVICE_CODE not in result.stderr
    assert DEVICE_CODE not in get_token_path(cli).read_text()


def test_access_denied_stops_polling_and_masks_device_code(cli_without_daemon, server):
    enable_device_flow(server.provider, (400, {"error": "access_denied", "error_description": f"for {DEVICE_CODE}"}))
    result = assert_login_fails(cli_without_daemon, server.url, "--device")
    assert "access_denied: for ***" in result.message
    assert len(server.provider.list_received("/token")) == 1
    assert not get_token_path(cli_without_daemon).exists()


def test_expired_token_hints_same_login_command(cli_without_daemon, server):
    enable_device_flow(server.provider, (400, {"error": "expired_token"}))
    result = assert_login_fails(cli_without_daemon, server.url, "--device", "--client-id", "app")
    assert "device code expired" in result.message
    assert sorted(parse_login_hint(result)) == sorted(["login", server.url, "--device", "--client-id", "app"])


def test_missing_device_endpoint_hints_no_browser(cli_without_daemon, server):
    result = assert_login_fails(cli_without_daemon, server.url, "--device")
    assert "--no-browser" in result.hint
    assert server.provider.list_received("/registration") == []


def test_insecure_verification_url_is_not_shown(device_client, server):
    enable_device_flow(server.provider, verification_uri="javascript:void(0)")
    with pytest.raises(mcpc.LoginRequired, match="verification URL"):
        device_client.connect()
    assert device_client.shown_urls == []
