"""A firewall's response is reported as `firewall_blocked`, not as a missing login."""

import pytest
from servers.oauth_mock import ISSUER_METADATA, RESOURCE_METADATA
from servers.oauth_user import install_mock_browser, log_in

HTML_HEADERS = {"Content-Type": "text/html"}
FIREWALL_RESPONSES = {
    "Cloudflare text": (403, "error code: 1010", {"Content-Type": "text/plain", "Server": "cloudflare"}),
    "Cloudflare page": (403, "<title>Attention Required! | Cloudflare</title>", HTML_HEADERS),
    "Cloudflare JSON": (403, {"cloudflare_error": True, "error_code": 1010, "title": "Access denied"}),
    "Cloudflare challenge": (503, "<title>Just a moment...</title>", {**HTML_HEADERS, "cf-mitigated": "challenge"}),
    "CloudFront": (403, "<h2>The request could not be satisfied.</h2>Request blocked.", HTML_HEADERS),
    "AWS challenge": (202, "", {"x-amzn-waf-action": "challenge"}),
    "AWS load balancer": (403, "<title>403 Forbidden</title>", {**HTML_HEADERS, "Server": "awselb/2.0"}),
    "Azure gateway": (
        403,
        "<h1>403 Forbidden</h1><center>Microsoft-Azure-Application-Gateway/v2</center>",
        HTML_HEADERS,
    ),
    "Akamai": (403, "<TITLE>Access Denied</TITLE>https&#58;&#47;&#47;errors&#46;edgesuite&#46;net", HTML_HEADERS),
    "Vercel": (429, "<title>Security Checkpoint</title>", {**HTML_HEADERS, "x-vercel-mitigated": "challenge"}),
}


@pytest.mark.parametrize("firewall", FIREWALL_RESPONSES)
def test_firewall_in_front_of_server_starts_no_login(cli_without_daemon, server, firewall):
    list_opened_urls = install_mock_browser(cli_without_daemon)
    server.routes["/mcp"] = FIREWALL_RESPONSES[firewall]
    cli_without_daemon("call", server.url, "echo", "--login", exit_code=3, kind="firewall_blocked")
    assert list_opened_urls() == []
    assert server.provider.requests == []


@pytest.mark.parametrize("path", [RESOURCE_METADATA, ISSUER_METADATA, "/registration", "/token"])
def test_firewall_block_is_reported_at_every_login_step(cli_without_daemon, server, path):
    install_mock_browser(cli_without_daemon)
    site = server if path == RESOURCE_METADATA else server.provider
    site.routes[path] = FIREWALL_RESPONSES["Cloudflare page"]
    result = cli_without_daemon("login", server.url, exit_code=3, kind="firewall_blocked")
    assert f"in front of {site.address}" in result.message


@pytest.mark.parametrize("path", ["/mcp", "/token"])
def test_temporary_firewall_block_keeps_credentials(cli, server, path):
    log_in(cli, server.url)
    cli("call", server.url, "echo")
    server.provider.access_tokens.clear()
    routes = server.routes if path == "/mcp" else server.provider.routes
    original_route = routes[path]
    routes[path] = FIREWALL_RESPONSES["Cloudflare text"]
    cli("call", server.url, "echo", exit_code=3, kind="firewall_blocked")
    routes[path] = original_route
    cli("call", server.url, "echo")


@pytest.mark.parametrize(
    "response",
    [
        (403, {"error": "you may not edit firewall rules"}, {"Server": "cloudflare"}),
        (403, "this key may not edit firewall rules", {"Content-Type": "text/plain"}),
        (401, "<title>Log in to Cloudflare</title>", HTML_HEADERS),
    ],
    ids=["JSON", "text", "401"],
)
def test_servers_own_auth_error_is_not_firewall_block(cli_without_daemon, server, response):
    server.routes["/mcp"] = response
    assert "blocked" not in cli_without_daemon("call", server.url, "echo", exit_code=4, kind="login_required").message
