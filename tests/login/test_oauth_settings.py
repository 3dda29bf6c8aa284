"""`issuer`, `resource` and `authorizationParams`: as config keys, as persisted flags, and in imported configs."""

import json
import sys

import pytest
from login.login_assertions import assert_login_fails
from servers.oauth_mock import ISSUER_METADATA, RESOURCE_METADATA, Provider
from servers.oauth_user import assert_stays_logged_in, install_mock_browser, log_in, parse_login_hint

API_RESOURCE = "api://11111111-2222-4333-8444-555555555555"


def configure_oauth(cli, server, **oauth):
    cli.configure(work={"url": server.url, "oauth": oauth})
    install_mock_browser(cli)


def set_mismatched_issuer(server):
    """Make `server` list the issuer ORIGIN/tenant, whose metadata declares the issuer ORIGIN."""
    provider = server.provider
    server.metadata["authorization_servers"] = [f"{provider.origin}/tenant"]
    provider.routes[f"{ISSUER_METADATA}/tenant"] = provider.routes.pop(ISSUER_METADATA)


def collect_sent_resources(server):
    token_forms = [request.form for request in server.provider.list_received("/token")]
    return {parameters.get("resource") for parameters in server.provider.list_authorizations() + token_forms}


def test_issuer_setting_accepts_only_that_issuer(cli_without_daemon, server):
    set_mismatched_issuer(server)
    configure_oauth(cli_without_daemon, server, issuer=f"{server.provider.origin}/other")
    assert f"another issuer, '{server.provider.origin}'" in assert_login_fails(cli_without_daemon, "work").message
    configure_oauth(cli_without_daemon, server, issuer=server.provider.origin)
    log_in(cli_without_daemon, "work")
    assert_stays_logged_in(cli_without_daemon, server)


def test_issuer_setting_selects_among_providers(cli_without_daemon, server):
    with Provider() as first_provider:
        server.metadata["authorization_servers"].insert(0, first_provider.origin)
        configure_oauth(cli_without_daemon, server, issuer=server.provider.origin + "/")
        log_in(cli_without_daemon, "work")
    assert first_provider.requests == []


@pytest.mark.parametrize("listed_path", [None, "/missing"])
def test_issuer_setting_is_fallback_for_discovery(cli_without_daemon, server, listed_path):
    server.metadata["authorization_servers"] = listed_path and [server.origin + listed_path]
    configure_oauth(cli_without_daemon, server, issuer=server.provider.origin)
    log_in(cli_without_daemon, "work")


def test_unknown_iss_with_configured_endpoints_hints_issuer_setting(cli_without_daemon, server):
    origin = server.provider.origin
    server.challenge = "Bearer"
    del server.routes[RESOURCE_METADATA]
    settings = {"clientId": "app", "authorizationUrl": f"{origin}/authorization", "tokenUrl": f"{origin}/token"}
    configure_oauth(cli_without_daemon, server, **settings)
    result = log_in(cli_without_daemon, "work", "--json", exit_code=4)
    result.assert_error_kind("login_failed")
    assert origin in result.hint
    assert "oauth.issuer" in result.hint
    assert server.provider.list_received("/token") == []
    configure_oauth(cli_without_daemon, server, **settings, issuer=origin)
    log_in(cli_without_daemon, "work")
    assert_stays_logged_in(cli_without_daemon, server)


@pytest.mark.parametrize("setting, expected_resource", [(False, None), ("false", None), (API_RESOURCE, API_RESOURCE)])
def test_resource_setting_applies_to_every_request(cli_without_daemon, server, setting, expected_resource):
    configure_oauth(cli_without_daemon, server, resource=setting)
    log_in(cli_without_daemon, "work")
    assert_stays_logged_in(cli_without_daemon, server)
    assert collect_sent_resources(server) == {expected_resource}


def test_resource_setting_true_equals_default(cli_without_daemon, server):
    configure_oauth(cli_without_daemon, server, resource=True)
    log_in(cli_without_daemon, "work")
    assert collect_sent_resources(server) == {server.url}


def test_resource_setting_applies_to_client_credentials_grant(cli_without_daemon, server):
    configure_oauth(
        cli_without_daemon, server, grant="client_credentials", clientId="robot", clientSecret="sesame", resource=False
    )
    assert_stays_logged_in(cli_without_daemon, server)
    assert collect_sent_resources(server) == {None}


def test_resource_setting_accepts_only_that_resource(cli_without_daemon, server):
    server.metadata["resource"] = "https://other.example.com/mcp"
    configure_oauth(cli_without_daemon, server, resource=API_RESOURCE)
    result = assert_login_fails(cli_without_daemon, "work")
    assert "another resource, 'https://other.example.com/mcp'" in result.message
    assert server.provider.requests == []


@pytest.mark.parametrize("mismatches", [["issuer"], ["resource"], ["issuer", "resource"]], ids=" and ".join)
def test_hinted_commands_log_in_and_settings_persist(cli, server, mismatches):
    configure_oauth(cli, server)
    if "issuer" in mismatches:
        set_mismatched_issuer(server)
    if "resource" in mismatches:
        server.metadata["resource"] = API_RESOURCE
    arguments = ("login", "work")
    for _ in mismatches:
        arguments = parse_login_hint(cli(*arguments, exit_code=4, kind="login_failed"))
    cli(*arguments)
    assert_stays_logged_in(cli, server)
    server.provider.refresh_tokens.clear()
    cli("call", "work", "echo", "--login")
    cli("login", "work")


def test_hinted_command_keeps_original_flags(cli_without_daemon, server):
    configure_oauth(cli_without_daemon, server)
    set_mismatched_issuer(server)
    cli_without_daemon.env["KEY"] = "sesame"
    flags = ("--client-id", "app", "--client-secret-env", "KEY", "--scope", "a b")
    assert "sesame" not in assert_login_fails(cli_without_daemon, "work", *flags).stderr
    result = cli_without_daemon("login", "work", *flags, exit_code=4)
    assert "sesame" not in result.stderr
    cli_without_daemon(*parse_login_hint(result))
    (query,) = server.provider.list_authorizations()
    assert query["client_id"] == "app"
    assert query["scope"] == "a b"


def test_hinted_command_is_shell_quoted(cli_without_daemon, server):
    configure_oauth(cli_without_daemon, server)
    issuer = f"{server.provider.origin}/{{tenantid}}/$(id) 'x';"
    server.provider.set_issuer(issuer)
    result = cli_without_daemon("login", "work", exit_code=4)  # text output, which users copy into a shell
    assert parse_login_hint(result) == ["login", "work", "--issuer", issuer]


@pytest.mark.parametrize(
    "path, response",
    [
        ("/authorization", {"error": "invalid_target"}),
        ("/token", (400, {"error": "invalid_request", "error_description": "AADSTS9010010: no match"})),
    ],
    ids=str,
)
def test_rejected_resource_hints_command_that_omits_it(cli_without_daemon, server, path, response):
    configure_oauth(cli_without_daemon, server)
    server.provider.override_route(path, lambda request: "resource" in {**request.query, **request.form}, response)
    cli_without_daemon(*parse_login_hint(assert_login_fails(cli_without_daemon, "work")))
    assert_stays_logged_in(cli_without_daemon, server)


def test_authorization_params_apply_only_to_authorization_request(cli_without_daemon, server):
    cli_without_daemon.env["TEAM"] = "a&b c"
    configure_oauth(
        cli_without_daemon, server, authorizationParams={"team": "${TEAM}", "max_age": 0, "fresh": True, "none": None}
    )
    log_in(cli_without_daemon, "work")
    (query,) = server.provider.list_authorizations()
    (token_request,) = server.provider.list_received("/token")
    assert query["team"] == "a&b c"
    assert query["max_age"] == "0"
    assert query["fresh"] == "true"
    assert "none" not in query
    assert "team" not in token_request.form


def test_authorization_param_flag_overrides_only_same_key(cli_without_daemon, server):
    configure_oauth(cli_without_daemon, server, authorizationParams={"audience": "api", "login_hint": "ada"})
    log_in(cli_without_daemon, "work", "--authorization-param", "login_hint=bob=1")
    (query,) = server.provider.list_authorizations()
    assert query["audience"] == "api"
    assert query["login_hint"] == "bob=1"


def test_login_flags_persist_until_logout(cli_without_daemon, server):
    configure_oauth(cli_without_daemon, server)
    flags = ("--resource", "false", "--authorization-param", "a=1", "--authorization-param", "b=2")
    log_in(cli_without_daemon, "work", *flags)
    log_in(cli_without_daemon, "work")
    cli_without_daemon("logout", "work")
    log_in(cli_without_daemon, "work")
    queries = server.provider.list_authorizations()
    assert [query.get("resource") for query in queries] == [None, None, server.url]
    assert [query.get("a") for query in queries] == ["1", "1", None]
    assert [query.get("b") for query in queries] == ["2", "2", None]


def test_setting_removed_from_config_no_longer_applies(cli_without_daemon, server):
    configure_oauth(cli_without_daemon, server, resource=False, authorizationParams={"login_hint": "ada"})
    log_in(cli_without_daemon, "work")
    configure_oauth(cli_without_daemon, server)
    log_in(cli_without_daemon, "work")
    query = server.provider.list_authorizations()[1]
    assert query["resource"] == server.url
    assert "login_hint" not in query


@pytest.mark.parametrize("name", ["state", "redirect_uri", "code_challenge_method"])
def test_reserved_authorization_params_are_rejected(cli_without_daemon, server, name):
    configure_oauth(cli_without_daemon, server)
    flags = ("--authorization-param", f"{name}=x")
    assert name in cli_without_daemon("login", "work", *flags, exit_code=2, kind="invalid_usage").message
    configure_oauth(cli_without_daemon, server, authorizationParams={name: "x"})
    assert name in cli_without_daemon("login", "work", exit_code=2, kind="invalid_config").message


def test_authorization_param_requires_name_and_value(cli_without_daemon, server):
    for assignment in ("prompt", "=x"):
        flags = ("--authorization-param", assignment)
        assert (
            "NAME=value" in cli_without_daemon("login", server.url, *flags, exit_code=2, kind="invalid_usage").message
        )


def test_codex_oauth_resource_key_is_imported(cli_without_daemon, server):
    config_path = cli_without_daemon.home / ".codex" / "config.toml"
    config_path.parent.mkdir()
    config_path.write_text(f'[mcp_servers.work]\nurl = "{server.url}"\noauth_resource = "{API_RESOURCE}"\n')
    cli_without_daemon("import", "codex")
    if sys.version_info < (3, 11):
        assert "Python 3.11" in cli_without_daemon("login", "work", exit_code=2).stderr
        return
    log_in(cli_without_daemon, "work")
    assert collect_sent_resources(server) == {API_RESOURCE}


def test_gemini_issuer_and_audiences_are_imported(cli_without_daemon, server):
    set_mismatched_issuer(server)
    oauth = {"enabled": True, "issuer": server.provider.origin, "audiences": ["one", "two"]}
    config_path = cli_without_daemon.home / ".gemini" / "settings.json"
    config_path.parent.mkdir()
    config_path.write_text(json.dumps({"mcpServers": {"work": {"httpUrl": server.url, "oauth": oauth}}}))
    cli_without_daemon("import", "gemini")
    log_in(cli_without_daemon, "work")
    assert server.provider.list_authorizations()[0]["audience"] == "one two"


def test_claude_code_metadata_url_is_imported(cli_without_daemon, server):
    server.metadata["authorization_servers"] = [server.origin]
    oauth = {"authServerMetadataUrl": server.provider.origin + ISSUER_METADATA}
    entry = {"type": "http", "url": server.url, "oauth": oauth}
    (cli_without_daemon.home / ".claude.json").write_text(json.dumps({"mcpServers": {"work": entry}}))
    cli_without_daemon("import", "claude-code")
    log_in(cli_without_daemon, "work")
    assert_stays_logged_in(cli_without_daemon, server)
