"""The HTTP heads and the skipped stdout lines that --trace prints."""

import re

import pytest
from debugging.stderr_steps import SECRET, build_stderr_entry, build_write_arguments
from servers.faulty_peers import FaultyHttp
from servers.oauth_mock import run_protected_server
from servers.oauth_user import expire_stored_tokens, install_mock_browser

import mcpc


def list_traced_lines(result, marker):
    return re.findall(rf"(?m)^\d+\.\d{{3}} {marker} (.*)$", result.stderr)


@pytest.mark.parametrize("era", ["modern", "legacy", "sse"])
def test_trace_has_head_of_each_post_without_credentials(cli, era):
    with FaultyHttp(era) as server:
        headers = {"Authorization": "Bearer literal-credential", "X-Tenant": "${TENANT_TOKEN}", "X-Region": "north"}
        cli.configure(s={"url": server.url, "headers": headers})
        result = cli("call", "s", "work", "--trace", env={"TENANT_TOKEN": SECRET})
        post_count = sum(request.method not in ("GET", "DELETE") for request in server.requests)
    request_lines = list_traced_lines(result, ">>")
    assert sum(line.startswith("POST http://127.0.0.1:") for line in request_lines) == post_count
    assert "X-Region: north" in request_lines
    assert "Authorization: ***" in request_lines
    assert any("200" in line for line in list_traced_lines(result, "<<"))
    assert not re.search(rf"literal-credential|{SECRET}|session-\d", result.stderr)


def test_trace_masks_cookies_and_redirect_parameters(cli):
    def redirect_with_cookie(request):
        request.reply(307, Location="/moved?access_token=hidden-parameter", Set_Cookie="affinity=hidden-cookie; Path=/")
        server.path = "/moved?access_token=hidden-parameter"

    with FaultyHttp("modern") as server:
        cli.configure(s=server.entry)
        server.set_fault_once("tools/call", redirect_with_cookie)
        result = cli("call", "s", "work", "--trace")
    assert server.list_calls()[-1].headers["Cookie"] == "affinity=hidden-cookie"
    assert "Location: /moved?access_token=***" in list_traced_lines(result, "<<")
    assert "hidden" not in result.stderr


def test_trace_masks_session_id_in_sse_endpoint():
    urls = [
        "http://127.0.0.1/messages?session_id=0123456789abcdef",
        "http://127.0.0.1/messages?sessionId=0123456789abcdef",
    ]
    heads = [mcpc.format_http_head(">>", f"POST {url}", []) for url in urls]
    assert [head for head in heads if "0123456789abcdef" in head] == []


def test_trace_of_oauth_requests_has_no_code_or_token(cli_without_daemon):
    cli = cli_without_daemon
    install_mock_browser(cli)
    with run_protected_server() as server:
        cli.configure(work={"url": server.url})
        login = cli("login", "work", "--trace")
        expire_stored_tokens(cli)
        renewal = cli("call", "work", "echo", "text=hello", "--trace")
    token_request_line = f"POST {server.provider.metadata['token_endpoint']}"
    assert token_request_line in list_traced_lines(login, ">>")
    assert token_request_line in list_traced_lines(renewal, ">>")
    assert any("resource_metadata=" in line for line in list_traced_lines(login, "<<"))
    assert len(server.provider.issued_secrets) >= 4
    assert [secret for secret in server.provider.issued_secrets if secret in login.stderr + renewal.stderr] == []


def test_trace_has_only_stdout_lines_skipped_during_its_command(cli_with_daemon):
    cli = cli_with_daemon
    cli.configure(s=build_stderr_entry())
    cli(*build_write_arguments({"stdout": "earlier command\n"}))
    result = cli(*build_write_arguments({"stdout": "key $API_KEY\n"}), "--trace")
    assert SECRET not in result.stderr
    assert [line.split()[3] for line in list_traced_lines(result, "!")] == ["key"]
