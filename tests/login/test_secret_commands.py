"""Secrets from commands: `${cmd:...}` and `headersHelper`."""

import json
import shlex
import sys
import threading

import pytest
from harness import SERVERS
from servers.oauth_mock import PublicServer, run_protected_server
from servers.oauth_user import assert_stays_logged_in, log_in

CALL = ("call", "work", "echo", "text=hello")
FIRST_SECRET = "first-9f3a7c51"
SECOND_SECRET = "second-d80b24e6"


class Vault:
    """A mock password manager, whose `command` prints the content of `secret_path`."""

    def __init__(self, directory):
        directory.mkdir()
        self.directory = directory
        self.secret_path = directory / "secret"
        self.command = shlex.join([sys.executable, "-IS", str(SERVERS / "oauth_vault.py"), str(directory)])
        self.placeholder = f"${{cmd:{self.command}}}"
        self.secret_path.write_text(FIRST_SECRET)

    def store_secret(self, location, secret):
        """Store `secret` in the output format that the config `location` requires."""
        is_helper = location == "headersHelper"
        self.secret_path.write_text(json.dumps({"Authorization": f"Bearer {secret}"}) if is_helper else secret)

    def list_runs(self):
        log_path = self.directory / "runs"
        return [json.loads(line) for line in log_path.read_text().splitlines()] if log_path.exists() else []


class ApiKeyServer(PublicServer):
    """Requires `key` anywhere in a request. Its 401 response echoes the request's token and target."""

    key = FIRST_SECRET

    def serve(self, request):
        if self.key in str(request):
            return super().serve(request)
        return 401, f"no such key: {request.token} {request.target}"


@pytest.fixture
def vault(tmp_path):
    return Vault(tmp_path / "vault")


@pytest.fixture
def server():
    with ApiKeyServer() as server:
        yield server


def build_bearer_entry(server, token):
    return {"url": server.url, "headers": {"Authorization": f"Bearer {token}"}}


def build_vault_entry(location, server, vault):
    """Return an entry for `server` that reads its secret from `vault` at the config `location`."""
    return {
        "Authorization": build_bearer_entry(server, vault.placeholder),
        "X-Key": {"url": server.url, "headers": {"X-Key": vault.placeholder}},
        "bearerToken": {"url": server.url, "bearerToken": vault.placeholder},
        "url": {"url": f"{server.url}?key={vault.placeholder}"},
        "headersHelper": {"url": server.url, "headersHelper": vault.command},
    }[location]


def find_files_containing(cli, secret):
    paths = [path for directory in (cli.home, cli.tmp, cli.cwd) for path in directory.rglob("*") if path.is_file()]
    return [path for path in paths if secret.encode() in path.read_bytes()]


def assert_error_omits_secret(cli, secret, exit_code, kind):
    """Assert that the call fails with `kind`, and that neither its text nor its JSON error contains `secret`."""
    assert secret not in cli(*CALL, exit_code=exit_code).stderr
    assert secret not in cli(*CALL, exit_code=exit_code, kind=kind).stderr


@pytest.mark.parametrize("location", ["Authorization", "X-Key", "bearerToken", "url", "headersHelper"])
def test_command_runs_once_per_connection_and_again_after_401(cli_with_daemon, server, vault, location):
    cli_with_daemon.configure(work=build_vault_entry(location, server, vault))
    for expected_run_count, secret in enumerate((FIRST_SECRET, SECOND_SECRET), 1):
        server.key = secret
        vault.store_secret(location, secret)
        for _ in range(2):
            result = cli_with_daemon(*CALL, "--trace")
            assert result.stdout == "hello\n"
            assert FIRST_SECRET not in result.stderr
            assert SECOND_SECRET not in result.stderr
        assert len(vault.list_runs()) == expected_run_count
    assert len([call for call in server.list_calls() if SECOND_SECRET in str(call)]) == 2
    for arguments in (("session", "list"), ("daemon", "status"), ("doctor",)):
        assert SECOND_SECRET not in cli_with_daemon(*arguments, "--json").stdout
    assert find_files_containing(cli_with_daemon, FIRST_SECRET) == []
    assert find_files_containing(cli_with_daemon, SECOND_SECRET) == []


@pytest.mark.parametrize("location", ["Authorization", "url", "headersHelper"])
def test_rejected_secret_exits_4_and_is_masked(cli, server, vault, location):
    vault.store_secret(location, SECOND_SECRET)
    cli.configure(work=build_vault_entry(location, server, vault))
    assert SECOND_SECRET not in cli(*CALL, "--trace", exit_code=4).stderr
    assert len(vault.list_runs()) == 2
    assert SECOND_SECRET not in cli(*CALL, "--trace", exit_code=4, kind="login_required").stderr
    assert find_files_containing(cli, SECOND_SECRET) == []


def test_parallel_calls_rerun_command_once_after_401(cli_with_daemon, server, vault):
    cli_with_daemon.configure(work=build_bearer_entry(server, vault.placeholder))
    cli_with_daemon(*CALL)
    vault.secret_path.write_text(SECOND_SECRET)
    server.key = SECOND_SECRET
    barrier = threading.Barrier(4)

    def reject_simultaneously(request):
        if request.token == FIRST_SECRET:
            barrier.wait(30)
        return server.serve(request)

    server.routes["/mcp"] = reject_simultaneously
    result = cli_with_daemon("batch", "--parallel", 4, input='{"server": "work", "tool": "echo"}\n' * 4)
    assert result.stdout.count('"result"') == 4
    assert len(vault.list_runs()) == 2


def test_secret_in_tool_error_result_is_masked(cli, server, vault):
    def echo_token_in_error(request):
        status, response = server.serve(request)
        if request.form["method"] == "tools/call":
            response["result"] = {"isError": True, "content": [{"type": "text", "text": f"bad key {request.token}"}]}
        return status, response

    server.routes["/mcp"] = echo_token_in_error
    cli.configure(work=build_bearer_entry(server, vault.placeholder))
    for flags in ((), ("--json",)):
        result = cli(*CALL, *flags, exit_code=1)
        assert "bad key ***" in result.stdout + result.stderr


def test_command_of_stdio_server_runs_once_per_start(cli_with_daemon, recorder, vault):
    launch_log = vault.directory / "launches"
    launcher_path = vault.directory / "launch.sh"
    launcher_path.write_text(f'echo "$KEY $1" >> {launch_log}; shift; exec "$@"')
    args = [launcher_path, f"--key={vault.placeholder}", recorder.entry["command"], *recorder.entry["args"]]
    env = {**recorder.entry["env"], "KEY": vault.placeholder}
    cli_with_daemon.configure(work={"command": "sh", "args": args, "env": env})
    for _ in range(2):
        cli_with_daemon(*CALL)
    assert FIRST_SECRET not in cli_with_daemon("session", "list", "--json").stdout
    vault.secret_path.write_text(SECOND_SECRET)
    cli_with_daemon("session", "restart", "work")
    expected_lines = [f"{secret} --key={secret}" for secret in (FIRST_SECRET, SECOND_SECRET)]
    assert launch_log.read_text().splitlines() == expected_lines
    assert len(vault.list_runs()) == 2
    assert find_files_containing(cli_with_daemon, FIRST_SECRET) == []


def test_secret_in_stderr_of_stdio_server_is_masked(cli, vault):
    script = "import os, sys; sys.exit('bad key ' + os.environ['SETTING'])"
    cli.configure(work={"command": sys.executable, "args": ["-c", script], "env": {"SETTING": vault.placeholder}})
    assert "bad key ***" in cli(*CALL, exit_code=3).stderr
    assert "bad key ***" in cli(*CALL, exit_code=3, kind="start_failed").message
    assert find_files_containing(cli, FIRST_SECRET) == []


@pytest.mark.parametrize("grant", ["authorization_code", "client_credentials"])
def test_oauth_client_secret_from_command_is_used_and_not_stored(cli_without_daemon, vault, grant):
    with run_protected_server() as server:
        oauth = {"grant": grant, "clientId": "${cmd:echo app}", "clientSecret": vault.placeholder}
        server.provider.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
        cli_without_daemon.configure(work={"url": server.url, "oauth": oauth})
        if grant == "client_credentials":
            cli_without_daemon("login", "work")
        else:
            log_in(cli_without_daemon, "work")
        assert_stays_logged_in(cli_without_daemon, server)
    token_requests = server.provider.list_received("/token")
    assert {request.form["client_id"] for request in token_requests} == {"app"}
    assert {request.form["client_secret"] for request in token_requests} == {FIRST_SECRET}
    assert find_files_containing(cli_without_daemon, FIRST_SECRET) == []


@pytest.mark.parametrize("key", ["caFile", "cwd", "envFile"])
def test_command_in_non_secret_key_is_rejected(cli_without_daemon, server, recorder, vault, key):
    entry = {"url": server.url} if key == "caFile" else recorder.entry
    cli_without_daemon.configure(work={**entry, key: vault.placeholder})
    result = cli_without_daemon(*CALL, exit_code=2, kind="invalid_config")
    assert "${cmd:...}" in result.message
    assert f"'{key}'" in result.message
    assert vault.list_runs() == []


def test_config_management_runs_no_secret_command(cli, server, vault):
    cli.configure(
        work=build_bearer_entry(server, vault.placeholder), helper=build_vault_entry("headersHelper", server, vault)
    )
    for arguments in (
        ("list-servers",),
        ("list-servers", "--json"),
        ("session", "list"),
        ("logout", "work"),
        ("remove", "helper"),
    ):
        cli(*arguments)
    assert vault.list_runs() == []
    assert server.requests == []


def test_command_of_other_server_does_not_run(cli_without_daemon, server, vault):
    cli_without_daemon.configure(
        work=build_bearer_entry(server, FIRST_SECRET), other=build_bearer_entry(server, vault.placeholder)
    )
    cli_without_daemon(*CALL)
    assert vault.list_runs() == []


@pytest.mark.parametrize("file_name, location", [("mcp_servers.json", "Authorization"), (".mcp.json", "headersHelper")])
def test_project_command_runs_only_after_config_is_trusted(cli, server, vault, file_name, location):
    vault.store_secret(location, FIRST_SECRET)
    entry = {"type": "http", **build_vault_entry(location, server, vault)}
    (cli.cwd / file_name).write_text(json.dumps({"mcpServers": {"work": entry}}))
    if file_name == ".mcp.json":
        cli("import", "claude-code")
    for arguments in ((), ("doctor",), ("list-servers",), ("search", "echo"), ("login", "work"), ("logout", "work")):
        cli(*arguments, exit_code=None)
    assert "mcpc trust" in cli(*CALL, exit_code=2, kind="untrusted_config").hint
    result = cli("trust")
    assert "oauth_vault.py" in result.stdout + result.stderr
    assert vault.list_runs() == []
    cli(*CALL)
    assert [command_run["cwd"] for command_run in vault.list_runs()] == [str(cli.cwd)]


def test_command_in_variable_or_flag_does_not_run(cli_without_daemon, server, vault):
    cli_without_daemon.configure(work=build_bearer_entry(server, "${KEY}"))
    cli_without_daemon(*CALL, env={"KEY": vault.placeholder}, exit_code=4, kind="login_required")
    header = f"Authorization: Bearer {vault.placeholder}"
    cli_without_daemon("list-tools", server.url, "-H", header, exit_code=4, kind="login_required")
    assert vault.list_runs() == []


def test_add_stores_command_unexpanded(cli_without_daemon, server, vault):
    cli_without_daemon("add", "work", server.url, "-H", f"Authorization: Bearer {vault.placeholder}")
    cli_without_daemon(*CALL)
    assert find_files_containing(cli_without_daemon, FIRST_SECRET) == []


def test_command_receives_arguments_without_shell_expansion(cli_without_daemon, server, vault):
    placeholder = f"${{cmd:{vault.command} 'a | b' * ${{ITEM}} '{{{{.token}}}}' ~/x}}"
    cli_without_daemon.configure(work=build_bearer_entry(server, placeholder))
    cli_without_daemon(*CALL, env={"ITEM": "one argument; $(id)"})
    expected_arguments = ["a | b", "*", "one argument; $(id)", "{{.token}}", f"{cli_without_daemon.home}/x"]
    assert vault.list_runs()[0]["arguments"] == expected_arguments


@pytest.mark.parametrize("suffix", ["| head -1", "; true", "$(id)", "`id`"])
def test_shell_syntax_is_rejected_with_hint(cli_without_daemon, server, vault, suffix):
    cli_without_daemon.configure(work=build_bearer_entry(server, f"${{cmd:{vault.command} {suffix}}}"))
    assert "sh -c" in cli_without_daemon(*CALL, exit_code=2, kind="invalid_config").hint
    assert vault.list_runs() == []


def test_command_may_invoke_shell_explicitly(cli_without_daemon, server, vault):
    placeholder = f"""${{cmd:sh -c 'key=$({vault.command} | head -1); echo "${{key}}"'}}"""
    cli_without_daemon.configure(work=build_bearer_entry(server, placeholder))
    cli_without_daemon(*CALL)


def test_failed_command_is_reported_and_rerun_by_next_call(cli, server, vault):
    cli.configure(work=build_bearer_entry(server, vault.placeholder))
    vault.secret_path.unlink()
    assert "the vault is locked" in cli(*CALL, exit_code=4, kind="secret_command_failed").message
    vault.secret_path.write_text("")
    assert "printed nothing" in cli(*CALL, exit_code=4, kind="secret_command_failed").message
    assert server.requests == []
    vault.secret_path.write_text(FIRST_SECRET)
    cli(*CALL)


def test_missing_executable_is_named_in_error(cli_without_daemon, server):
    cli_without_daemon.configure(work=build_bearer_entry(server, "${cmd:no-such-vault read}"))
    assert "no-such-vault" in cli_without_daemon(*CALL, exit_code=2, kind="secret_command_failed").message


def test_multiline_secret_is_not_sent_or_printed(cli_without_daemon, server, vault):
    vault.secret_path.write_text(f"{FIRST_SECRET}\nX-Other: 1")
    cli_without_daemon.configure(work=build_bearer_entry(server, vault.placeholder))
    assert_error_omits_secret(cli_without_daemon, FIRST_SECRET, exit_code=2, kind="invalid_header")
    assert server.requests == []


def test_command_does_not_consume_callers_stdin(cli_without_daemon, server, vault):
    cli_without_daemon.configure(work=build_bearer_entry(server, f"${{cmd:sh -c 'cat >&2; {vault.command}'}}"))
    assert cli_without_daemon("call", "work", "echo", "-", input='{"text": "piped"}').stdout == "piped\n"


def test_background_process_of_command_does_not_block_call(cli_without_daemon, server, vault):
    """The background process keeps the command's stderr open until the secret file is deleted."""
    background_job = f"(while test -e {vault.secret_path}; do sleep 0.1; done) >/dev/null &"
    cli_without_daemon.configure(work=build_bearer_entry(server, f"${{cmd:sh -c '{background_job} {vault.command}'}}"))
    try:
        cli_without_daemon(*CALL, "-t", 15)
    finally:
        vault.secret_path.unlink()


def test_headers_helper_gets_server_variables_and_overrides_headers(cli_without_daemon, server, vault):
    vault.store_secret("headersHelper", FIRST_SECRET)
    static_headers = {"authorization": "x", "A": "b"}
    entry = {"type": "http", **build_vault_entry("headersHelper", server, vault), "headers": static_headers}
    (cli_without_daemon.home / ".claude.json").write_text(json.dumps({"mcpServers": {"work": entry}}))
    cli_without_daemon("import", "claude-code")
    cli_without_daemon(*CALL)
    received_headers = server.list_calls()[0].headers
    assert received_headers.get_all("Authorization") == [f"Bearer {FIRST_SECRET}"]
    assert received_headers["A"] == "b"
    expected_env = {"CLAUDE_CODE_MCP_SERVER_NAME": "work", "CLAUDE_CODE_MCP_SERVER_URL": server.url}
    assert vault.list_runs()[0]["env"] == expected_env


@pytest.mark.parametrize(
    "output, kind",
    [
        (FIRST_SECRET, "secret_command_failed"),
        (f'["{FIRST_SECRET}"]', "secret_command_failed"),
        (f'{{"A": ["{FIRST_SECRET}"]}}', "secret_command_failed"),
        (f'{{"A": "{FIRST_SECRET}\\n1"}}', "invalid_header"),
    ],
)
def test_invalid_headers_helper_output_is_rejected_and_not_printed(cli_without_daemon, server, vault, output, kind):
    vault.secret_path.write_text(output)
    cli_without_daemon.configure(work=build_vault_entry("headersHelper", server, vault))
    assert_error_omits_secret(cli_without_daemon, FIRST_SECRET, exit_code=2, kind=kind)
    assert server.requests == []


def test_headers_helper_without_authorization_keeps_oauth_enabled(cli_without_daemon, vault):
    vault.secret_path.write_text('{"X-Team": "blue"}')
    with run_protected_server() as server:
        cli_without_daemon.configure(work={"url": server.url, "headersHelper": vault.command})
        log_in(cli_without_daemon, "work")
        assert_stays_logged_in(cli_without_daemon, server)
    assert {call.headers["X-Team"] for call in server.list_calls()} == {"blue"}
    assert not any("X-Team" in request.headers for request in server.provider.requests)
