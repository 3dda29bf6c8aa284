"""Calls through a real proxy, tinyproxy, to servers with a private CA."""

import contextlib
import ssl
import types

import pytest
from harness import SERVERS, find_free_port, run_server
from interop.real_servers import MODERN_BIN
from servers.oauth_mock import PublicServer, run_protected_server
from servers.oauth_user import fetch_redirect_url, log_in
from servers.tls_certificates import CertificateAuthority, create_server_context

PROXY_PASSWORD = "proxy-password"
ECHO_CALL = ("call", "secure", "echo", "text=x")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return CertificateAuthority(tmp_path_factory.mktemp("proxy") / "ca")


@pytest.fixture(scope="module")
def https_server(authority):
    port = find_free_port()
    log_path = authority.directory / "requests"
    argv = [MODERN_BIN / "python", SERVERS / "tls_sdk.py", port, authority.create_server_certificate(), log_path]
    with run_server(argv, port):
        entry = {"url": f"https://localhost:{port}/mcp", "caFile": authority.certificate_path}
        yield types.SimpleNamespace(port=port, read_log=log_path.read_text, entry=entry)


@contextlib.contextmanager
def run_tinyproxy(directory, *extra_settings):
    port = find_free_port()
    log_path = directory / f"{port}.log"
    config_path = directory / f"{port}.conf"
    settings = [f"Port {port}", "Listen 127.0.0.1", "Timeout 300", "LogLevel Connect", *extra_settings]
    config_path.write_text("\n".join(settings) + "\n")
    with open(log_path, "w") as log_file, run_server(["tinyproxy", "-d", "-c", config_path], port, stdout=log_file):
        yield types.SimpleNamespace(address=f"127.0.0.1:{port}", read_log=log_path.read_text)


@pytest.fixture
def proxy(tmp_path):
    with run_tinyproxy(tmp_path, f"BasicAuth worker {PROXY_PASSWORD}") as running_proxy:
        running_proxy.url = f"http://worker:{PROXY_PASSWORD}@{running_proxy.address}"
        yield running_proxy


def test_https_call_uses_authenticated_tunnel(cli, https_server, proxy):
    cli.configure(secure=https_server.entry)
    env = {"HTTPS_PROXY": proxy.url.replace("-", "%2D")}
    for text in ("first", "second"):
        assert cli("call", "secure", "echo", f"text={text}", env=env).stdout == f"{text}\n"
    assert f"CONNECT localhost:{https_server.port} " in proxy.read_log()
    assert "proxy-authorization" not in https_server.read_log()


def test_certificate_is_verified_through_tunnel(cli_without_daemon, https_server, proxy):
    arguments = ["call", https_server.entry["url"], "echo", "text=x"]
    result = cli_without_daemon(*arguments, env={"HTTPS_PROXY": proxy.url}, exit_code=3, kind="tls_error")
    assert f"certificate of localhost:{https_server.port}" in result.message
    assert "not trusted" in result.message
    assert "CONNECT" in proxy.read_log()


@pytest.mark.parametrize("userinfo", ["", "worker:wrong-password@"])
def test_proxy_rejection_names_proxy_and_omits_password(cli, https_server, proxy, userinfo):
    cli.configure(secure=https_server.entry)
    env = {"HTTPS_PROXY": f"http://{userinfo}{proxy.address}"}
    for kind in ("proxy_error", None):  # as JSON, then as text
        result = cli(*ECHO_CALL, env=env, exit_code=3, kind=kind)
        assert f"proxy {proxy.address}" in result.stderr
        assert "wrong-password" not in result.stderr


def test_daemon_uses_each_callers_proxy_variables(cli_with_daemon, https_server, proxy, tmp_path):
    cli_with_daemon.configure(secure=https_server.entry)
    with run_tinyproxy(tmp_path) as second_proxy:
        cli_with_daemon(*ECHO_CALL, env={"HTTPS_PROXY": proxy.url})
        tunnel_count = proxy.read_log().count("CONNECT localhost")
        assert tunnel_count > 0
        cli_with_daemon(*ECHO_CALL)
        cli_with_daemon(*ECHO_CALL, env={"HTTPS_PROXY": proxy.url, "NO_PROXY": "example.com, localhost"})
        cli_with_daemon(*ECHO_CALL, env={"https_proxy": second_proxy.address})
        assert "CONNECT localhost" in second_proxy.read_log()
        assert proxy.read_log().count("CONNECT localhost") == tunnel_count


def test_plain_http_call_uses_proxy(cli, proxy):
    with PublicServer() as server:
        cli.configure(plain={"url": server.url})
        for text in ("first", "second"):
            assert cli("call", "plain", "echo", f"text={text}", env={"HTTP_PROXY": proxy.url}).stdout == f"{text}\n"
    for request in server.requests:
        assert "tinyproxy" in request.headers["Via"]
        assert "Proxy-Authorization" not in request.headers


def test_login_and_refresh_use_proxy_and_ca_file(cli, authority, proxy):
    browser_tls_context = ssl.create_default_context(cafile=authority.certificate_path)
    cli.env["HTTPS_PROXY"] = proxy.url
    with run_protected_server(create_server_context(authority.create_server_certificate())) as server:
        cli.configure(work={"url": server.url, "caFile": authority.certificate_path})
        log_in(cli, "work", authorize=lambda url: fetch_redirect_url(url, tls=browser_tls_context))
        server.provider.access_tokens.clear()
        assert cli("call", "work", "echo", "text=x").stdout == "x\n"
        assert len(server.provider.list_token_requests("refresh_token")) == 1
        # Only the browser's connection is direct.
        tunnel_count = proxy.read_log().count(f"CONNECT 127.0.0.1:{server.provider.port} ")
        assert tunnel_count == len(server.provider.connections) - 1
