"""HTTPS servers on the official Python SDK, in both eras: connection reuse and client certificates."""

import collections
import json

import pytest
from harness import SERVERS, find_free_port, run_server, wait_until
from interop.real_servers import LEGACY_BIN, MODERN_BIN
from servers.tls_certificates import CertificateAuthority


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path / "ca")


def read_events(log_path):
    """Return the events in the complete lines of the server's log."""
    return [json.loads(line) for line in log_path.read_text().split("\n")[:-1]]


@pytest.mark.parametrize(
    "era, bin_directory", [("modern", MODERN_BIN), ("legacy", LEGACY_BIN)], ids=["modern", "legacy"]
)
def test_warm_call_sends_one_request_and_opens_no_connection(cli_with_daemon, tmp_path, authority, era, bin_directory):
    port = find_free_port()
    log_path = tmp_path / "log"

    def count_events():
        return collections.Counter(record["event"] for record in read_events(log_path))

    def count_open_requests():
        event_counts = count_events()
        return event_counts["request"] - event_counts["answered"]

    def call_and_count_events(text):
        assert cli_with_daemon("call", "secure", "echo", f"text={text}").stdout == f"{text}\n"
        # One request stays open, for notifications. The call's response stream ends just after its result.
        wait_until(lambda: count_open_requests() == 1)
        cli_with_daemon("session", "list")
        return count_events()

    argv = [bin_directory / "python", SERVERS / "tls_sdk.py", port, authority.create_server_certificate(), log_path]
    with run_server(argv, port):
        cli_with_daemon.configure(secure={"url": f"https://localhost:{port}/mcp", "caFile": authority.certificate_path})
        initial_counts = call_and_count_events("cold")
        for call_count in range(1, 6):
            assert call_and_count_events(call_count) - initial_counts == {"request": call_count, "answered": call_count}
        assert cli_with_daemon("info", "secure", "--json").parse_json()["era"] == era


def test_client_certificate_authenticates_to_mutual_tls_server(cli_with_daemon, tmp_path, authority):
    port = find_free_port()
    log_path = tmp_path / "log"
    entry = {"url": f"https://localhost:{port}/mcp", "caFile": authority.certificate_path}

    def call_echo(**entry_keys):
        cli_with_daemon.configure(secure={**entry, **entry_keys})
        return cli_with_daemon("call", "secure", "echo", "text=hello")

    def assert_rejected(**entry_keys):
        cli_with_daemon.configure(secure={**entry, **entry_keys})
        result = cli_with_daemon("--json", "call", "secure", "echo", "text=hello", exit_code=3)
        error = json.loads(result.stderr)["error"]
        # The server may close the connection before its TLS alert is delivered.
        assert error["kind"] in ("tls_error", "connection_failed")
        assert "certFile" in error["fix"]

    def get_last_client_name():
        return [record["client"] for record in read_events(log_path) if "client" in record][-1]

    argv = [MODERN_BIN / "python", SERVERS / "tls_sdk.py", port, authority.create_server_certificate(), log_path]
    with run_server([*argv, authority.certificate_path], port):
        certificate_path, key_path = authority.create_client_certificate("first")
        assert call_echo(certFile=certificate_path, keyFile=key_path).stdout == "hello\n"
        assert get_last_client_name() == "first@example.com"

        combined_path = cli_with_daemon.config.parent / "combined.pem"
        for name in ("second", "renewed"):
            combined_path.write_bytes(b"".join(path.read_bytes() for path in authority.create_client_certificate(name)))
            call_echo(certFile=combined_path.name)
            assert get_last_client_name() == f"{name}@example.com"

        assert_rejected()
        untrusted_authority = CertificateAuthority(tmp_path / "untrusted")
        certificate_path, key_path = untrusted_authority.create_client_certificate("untrusted")
        assert_rejected(certFile=certificate_path, keyFile=key_path)
