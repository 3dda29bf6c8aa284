"""Private CAs, client certificates, and certificates that must be rejected."""

import datetime
import shutil
import socket
import ssl
import subprocess

import pytest
from harness import CommandResult
from servers.oauth_mock import PublicServer
from servers.tls_certificates import CertificateAuthority, create_nonconforming_ca, create_server_context

import mcpc as library

CALL = ("call", "secure", "echo", "text=hello")


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path / "ca")


@pytest.fixture
def other_authority(tmp_path):
    return CertificateAuthority(tmp_path / "other-ca")


@pytest.fixture
def server(authority):
    with PublicServer(create_server_context(authority.create_server_certificate())) as server:
        yield server


def assert_untrusted(cli, arguments=CALL, **options):
    """Assert that the command `arguments` rejects the server's certificate, and return its result."""
    result = cli(*arguments, exit_code=3, kind="tls_error", **options)
    assert "not trusted" in result.message
    return result


def test_unknown_ca_is_rejected_with_hint(cli, server):
    cli.configure(secure={"url": server.url})
    result = assert_untrusted(cli, env={"PYTHONHTTPSVERIFY": "0", "NODE_TLS_REJECT_UNAUTHORIZED": "0"})
    assert server.address in result.message
    assert "caFile" in result.hint
    assert "SSL_CERT_FILE" in result.hint
    assert server.requests == []


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_trust_store_variables_apply_per_caller(cli, server, authority, other_authority, variable):
    def build_env(ca):
        return {variable: ca.certificate_path if variable == "SSL_CERT_FILE" else ca.create_hashed_directory()}

    trusting_env = build_env(authority)
    cli.configure(secure={"url": server.url})
    cli(*CALL, env=trusting_env)  # starts the daemon, which must not apply this trust store to other callers
    assert_untrusted(cli)
    assert_untrusted(cli, env=build_env(other_authority))
    cli(*CALL, env=trusting_env)
    assert len(server.list_calls()) == 2


@pytest.mark.parametrize("variable", ["NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_third_party_ca_variables_extend_trust_store(cli_with_daemon, server, authority, other_authority, variable):
    missing_path = cli_with_daemon.cwd / "missing.pem"
    cli_with_daemon.configure(secure={"url": server.url})
    cli_with_daemon(
        *CALL, env={variable: authority.certificate_path, "SSL_CERT_FILE": other_authority.certificate_path}
    )
    assert_untrusted(cli_with_daemon, env={variable: other_authority.certificate_path})
    cli_with_daemon(*CALL, env={variable: missing_path, "SSL_CERT_FILE": authority.certificate_path})


def test_requests_ca_bundle_may_be_directory(cli_without_daemon, server, authority):
    env = {"REQUESTS_CA_BUNDLE": authority.create_hashed_directory()}
    assert "echo" in cli_without_daemon("list-tools", server.url, env=env).stdout


@pytest.mark.parametrize("default_ca_file, expected_paths", [(None, ["/etc/ssl/cert.pem"]), ("/python/cert.pem", [])])
def test_macos_python_without_roots_loads_system_roots(monkeypatch, default_ca_file, expected_paths):
    verify_paths = ssl.get_default_verify_paths()._replace(cafile=default_ca_file)
    loaded_paths = []
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: verify_paths)
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda self, path: loaded_paths.append(path))
    monkeypatch.setattr(library.sys, "platform", "darwin")
    library.create_tls_context.__wrapped__(library.TlsFiles("", "", "", "", "", ()), None)
    assert loaded_paths == expected_paths


def test_persistent_session_does_not_share_trust_store(cli_with_daemon, server, authority):
    cli_with_daemon.configure(secure={"url": server.url, "persistent": True})
    cli_with_daemon(*CALL, env={"SSL_CERT_FILE": authority.certificate_path})
    assert_untrusted(cli_with_daemon)


def test_relative_ca_path_is_resolved_and_reloaded_per_call(cli_with_daemon, server, authority, other_authority):
    cli_with_daemon.configure(secure={"url": server.url})
    cli_with_daemon.env["SSL_CERT_FILE"] = "ca.pem"
    cli_with_daemon(*CALL, cwd=authority.directory)
    assert_untrusted(cli_with_daemon, cwd=other_authority.directory)
    shutil.copy(other_authority.certificate_path, authority.certificate_path)
    assert_untrusted(cli_with_daemon, cwd=authority.directory)


def test_ca_file_is_relative_to_config_and_applies_per_entry(cli, server, authority, other_authority):
    cli.configure(secure={"url": server.url, "caFile": "ca.pem"}, other={"url": server.url})
    shutil.copy(authority.certificate_path, cli.config.parent)
    cli(*CALL)
    cli(*CALL, env={"SSL_CERT_FILE": other_authority.certificate_path})
    assert_untrusted(cli, ("call", "other", "echo"))
    shutil.copy(other_authority.certificate_path, cli.config.parent)
    assert_untrusted(cli)
    cli(*CALL, env={"SSL_CERT_FILE": authority.certificate_path})


def test_ssl_cert_file_keeps_system_ca_directory_like_curl(server, authority, other_authority, monkeypatch):
    verify_paths = ssl.get_default_verify_paths()._replace(openssl_capath=str(authority.create_hashed_directory()))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: verify_paths)
    env = {"SSL_CERT_FILE": str(other_authority.certificate_path), "SSL_CERT_DIR": "", "no_proxy": "*"}
    with library.Client(server.url, env={**env, "XDG_DATA_HOME": str(other_authority.directory)}) as client:
        assert client.status()["connected"]


@pytest.mark.parametrize("content", [None, "not a certificate"])
def test_missing_or_invalid_ca_file_error_names_setting(cli_without_daemon, server, content):
    ca_path = cli_without_daemon.cwd / "ca.pem"
    if content:
        ca_path.write_text(content)
    cli_without_daemon.configure(secure={"url": server.url, "caFile": ca_path})
    assert "caFile" in cli_without_daemon(*CALL, exit_code=2, kind="tls_error").hint
    result = cli_without_daemon("list-tools", server.url, env={"SSL_CERT_FILE": ca_path}, exit_code=2, kind="tls_error")
    assert "SSL_CERT_FILE" in result.hint


@pytest.mark.parametrize("fault", ["mismatch", "expired"])
def test_mismatched_or_expired_certificate_is_rejected(cli_without_daemon, authority, fault):
    if fault == "mismatch":
        pem_path = authority.create_server_certificate("other.example.com")
    else:
        pem_path = authority.create_server_certificate(not_after=datetime.datetime(2020, 1, 1))
    env = {"SSL_CERT_FILE": authority.certificate_path}
    with PublicServer(create_server_context(pem_path)) as server:
        result = assert_untrusted(cli_without_daemon, ("list-tools", server.url), env=env)
    assert fault in result.message
    assert "renew" in result.hint


def test_ca_that_fails_strict_x509_verification_is_accepted(cli, tmp_path):
    ca_path, pem_path = create_nonconforming_ca(tmp_path)
    strict_context = ssl.create_default_context(cafile=ca_path)
    strict_context.verify_flags |= ssl.VERIFY_X509_STRICT  # the default since Python 3.13
    with PublicServer(create_server_context(pem_path)) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as sock, pytest.raises(ssl.SSLCertVerificationError):
            strict_context.wrap_socket(sock, server_hostname="127.0.0.1")
        cli.configure(secure={"url": server.url, "caFile": ca_path})
        assert cli(*CALL).stdout == "hello\n"


@pytest.mark.parametrize("version", ["TLSv1_2", "TLSv1_3"])
def test_required_client_certificate_is_hinted_and_sent(cli_without_daemon, authority, version):
    context = create_server_context(authority.create_server_certificate())
    context.load_verify_locations(authority.certificate_path)
    context.verify_mode = ssl.CERT_REQUIRED
    context.maximum_version = ssl.TLSVersion[version]
    certificate_path, key_path = authority.create_client_certificate("me")
    with PublicServer(context) as server:
        entry = {"url": server.url, "caFile": authority.certificate_path}
        cli_without_daemon.configure(secure=entry)
        result = cli_without_daemon(*CALL, "--json", exit_code=3)
        # Under TLS 1.3 the handshake completes first, so a TCP reset can replace the server's alert.
        result.assert_error_kind(
            "tls_error" if version == "TLSv1_2" or "alert" in result.stderr else "connection_failed"
        )
        assert "certFile" in result.hint
        cli_without_daemon.configure(secure={**entry, "certFile": certificate_path, "keyFile": key_path})
        assert cli_without_daemon(*CALL).stdout == "hello\n"


def test_missing_encrypted_or_mismatched_key_error_names_setting(cli_without_daemon, server, authority):
    certificate_path, encrypted_key_path = authority.create_client_certificate("me", b"password")
    _, other_key_path = authority.create_client_certificate("other")
    entry = {"url": server.url, "caFile": authority.certificate_path, "certFile": certificate_path}
    for key_path in (None, cli_without_daemon.cwd / "missing.key", encrypted_key_path, other_key_path):
        cli_without_daemon.configure(secure={**entry, "keyFile": key_path})
        assert "keyFile" in cli_without_daemon(*CALL, exit_code=2, kind="tls_error").hint
    assert server.requests == []


def test_intermediate_ca_is_trusted_without_root(cli_without_daemon, authority):
    authority.ca = authority.ca.create_child_ca()
    authority.ca.cert_pem.write_to_path(authority.certificate_path)
    env = {"SSL_CERT_FILE": authority.certificate_path}
    with PublicServer(create_server_context(authority.create_server_certificate())) as server:
        assert "echo" in cli_without_daemon("list-tools", server.url, env=env).stdout


def test_pooled_tls_connection_closed_by_server_is_replaced(cli_with_daemon, server, authority):
    cli_with_daemon.configure(secure={"url": server.url, "caFile": authority.certificate_path})
    cli_with_daemon(*CALL)
    server.close_connections()
    cli_with_daemon(*CALL)
    assert len(server.list_calls()) == 2


def test_https_to_plain_http_port_is_tls_error(cli_without_daemon):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        process = cli_without_daemon.start("list-tools", f"https://{address}/mcp", "--json")
        listener.settimeout(60)
        with listener.accept()[0] as sock:
            sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            stdout, stderr = process.communicate(timeout=60)
    result = CommandResult(subprocess.CompletedProcess([], process.returncode, stdout, stderr))
    assert result.exit_code == 3
    result.assert_error_kind("tls_error")
    assert f"cannot connect to {address}" in result.message
