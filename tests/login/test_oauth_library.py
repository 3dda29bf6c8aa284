"""The OAuth options of `Client`."""

import concurrent.futures
import shlex
import sys

import pytest
from harness import SERVERS, find_free_port
from servers.oauth_browser import visit_url
from servers.oauth_user import fetch_redirect_url, get_token_path, log_in

import mcpc as library


@pytest.fixture
def server(server, monkeypatch, cli_without_daemon):
    monkeypatch.setenv("XDG_DATA_HOME", str(get_token_path(cli_without_daemon).parent.parent))
    monkeypatch.setenv("no_proxy", "*")
    return server


def call_echo(client, tool="echo"):
    return client.call_tool(tool, {"text": "x"})["content"][0]["text"]


def test_default_client_starts_no_login_and_uses_cli_credentials(cli_without_daemon, server):
    client = library.Client(server.url)
    with pytest.raises(library.LoginRequired, match="mcpc login") as error_info:
        client.connect()
    assert error_info.value.kind == "login_required"
    assert server.provider.requests == []
    log_in(cli_without_daemon, server.url)
    with client:
        assert call_echo(client) == "x"
        cli_without_daemon("logout", server.url)
        with pytest.raises(library.LoginRequired):
            call_echo(client)


def test_login_option_opens_browser(cli_without_daemon, server, monkeypatch):
    monkeypatch.setenv("BROWSER", shlex.join([sys.executable, str(SERVERS / "oauth_browser.py"), "%s"]))
    with library.Client(server.url, login=True) as client:
        assert call_echo(client) == "x"
    assert cli_without_daemon("call", server.url, "echo", "text=y").stdout == "y\n"


def test_callbacks_receive_urls_with_callback_port(server):
    port = find_free_port()
    callback_urls = []
    options = {"on_oauth_redirect": visit_url, "on_oauth_callback": callback_urls.append, "callback_port": port}
    with library.Client(server.url, **options) as client:
        assert call_echo(client) == "x"
    (callback_url,) = callback_urls
    assert callback_url.startswith(f"http://127.0.0.1:{port}/callback?code={server.provider.issued_secrets[0]}&")


def test_oauth_handler_replaces_listener_including_for_step_up(server):
    shown_urls = []
    with library.Client(server.url, oauth=fetch_redirect_url, on_oauth_redirect=shown_urls.append) as client:
        assert call_echo(client, "write") == "x"
    assert [url.rpartition("&scope=")[2] for url in shown_urls] == ["read", "read+write"]


def test_client_metadata_is_sent_in_registration(server):
    metadata = {"client_name": "Reports", "client_uri": "https://app.example.com"}
    with library.Client(server.url, oauth=fetch_redirect_url, client_metadata=metadata):
        (registration,) = server.provider.list_received("/registration")
    assert {**metadata, "application_type": "native"}.items() <= registration.form.items()


@pytest.mark.parametrize("option", ["oauth", "on_oauth_redirect"])
def test_exception_in_callback_aborts_login(server, monkeypatch, option):
    def raise_error(url):
        raise ZeroDivisionError

    monkeypatch.setattr(library, "LOGIN_TIMEOUT", 20)
    with pytest.raises(ZeroDivisionError), library.Client(server.url, **{option: raise_error}):
        pass


def test_login_times_out_without_redirect(server, monkeypatch):
    monkeypatch.setattr(library, "LOGIN_TIMEOUT", 0.05)
    with pytest.raises(library.LoginRequired, match=r"0\.05 s") as error_info:
        library.Client(server.url, on_oauth_redirect=lambda url: None).connect()
    assert error_info.value.kind == "login_failed"


def test_threads_share_one_login(server):
    client = library.Client(server.url, on_oauth_redirect=visit_url)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(call_echo, [client] * 6)) == ["x"] * 6
    client.close()
    assert len(server.provider.list_authorizations()) == 1
