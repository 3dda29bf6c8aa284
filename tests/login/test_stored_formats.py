"""The config, token and trust files that releases 1.0.0 (commit f8e1718) and 2.0.0 (4de3151) wrote remain usable."""

import hashlib
import sys
import time

import pytest
from harness import ROOT, SERVERS
from servers.oauth_mock import PublicServer
from servers.oauth_user import expire_stored_tokens, get_token_path

CALL = ("call", "work", "echo", "text=hello")
PROJECT_CONFIG_PATH = ROOT / "tests" / "login" / "stored_by_1.0.0" / "project.json"  # which both releases trusted


@pytest.fixture(params=["1.0.0", "2.0.0"])
def template_directory(request):
    return ROOT / "tests" / "login" / f"stored_by_{request.param}"


@pytest.fixture
def cli(cli, server, recorder, template_directory):
    """Has the files that a release wrote for `add`, `login` and `trust`, with each @PLACEHOLDER@ substituted."""
    substitutions = {
        "@SERVER@": server.origin,
        "@PROVIDER@": server.provider.origin,
        "@KEY@": hashlib.sha256(f"work\n{server.url}".encode()).hexdigest(),  # the key derivation of both
        '"@RENEW_AT@"': time.time() + 3600,
        "@PROJECT@": cli.cwd,
        "@PYTHON@": sys.executable,
        "@SERVERS@": SERVERS,
        "@RECORDER@": recorder.directory,
        "RECORDER_FOLDER": "RECORDER_DIRECTORY",  # the template has an earlier name of the mock's variable
    }
    for path in (cli.config, get_token_path(cli), get_token_path(cli).with_name("trust.json")):
        file_content = (template_directory / path.name).read_text()
        for placeholder, value in substitutions.items():
            file_content = file_content.replace(placeholder, str(value))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_text(file_content)
    (cli.cwd / ".mcp.json").write_bytes(PROJECT_CONFIG_PATH.read_bytes())
    server.provider.access_tokens["old-access"] = "read"
    server.provider.refresh_tokens["old-refresh"] = "read"
    return cli


@pytest.mark.parametrize("refresh_cause", ["expiry time", "401"])
def test_stored_credentials_are_used_and_refreshed(cli, server, refresh_cause):
    provider = server.provider
    assert cli(*CALL).stdout == "hello\n"
    assert server.list_calls()[-1].token == "old-access"
    assert provider.requests == []
    if refresh_cause == "expiry time":
        expire_stored_tokens(cli)
    else:
        provider.access_tokens.clear()
    assert cli(*CALL).stdout == "hello\n"
    (refresh_request,) = provider.list_received("/token")
    assert refresh_request.form["refresh_token"] == "old-refresh"
    assert refresh_request.form["client_id"] == "old-client"
    assert refresh_request.form["resource"] == server.url
    assert server.list_calls()[-1].token == provider.issued_secrets[0]
    assert provider.issued_secrets[1] in get_token_path(cli).read_text()


def test_stored_config_and_trust_file_remain_valid(cli):
    assert cli("call", "notes", "echo", "text=hello").parse_json() == {"text": "hello"}
    with PublicServer() as project_server:
        cli.env["PROJECT_URL"] = project_server.url
        assert cli("call", "project", "echo", "text=hello").stdout == "hello\n"
        with open(cli.cwd / ".mcp.json", "a") as project_file:
            project_file.write("\n")
        cli("call", "project", "echo", exit_code=2, kind="untrusted_config")
        assert len(project_server.list_calls()) == 1
