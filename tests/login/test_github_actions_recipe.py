"""The GitHub Actions recipe of docs/login.md, against a mock of GitHub's token endpoint."""

import json
import re

from harness import ROOT
from servers.oauth_mock import Site

REQUEST_TOKEN = "secret-request-token"


def read_recipe_block(language):
    page = (ROOT / "docs" / "login.md").read_text(encoding="utf-8")
    section = page.partition("### GitHub Actions\n")[2]
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", section)[1]


def test_recipe_exchanges_oidc_token_for_access_token(cli, server):
    oauth = json.loads(f"{{{read_recipe_block('json')}}}")["oauth"]
    cli.configure(work={"url": server.url, "oauth": {**oauth, "issuer": server.provider.origin}})
    (cli.config.parent / "github_token.py").write_text(read_recipe_block("python"))
    with Site() as github:
        github.routes["/idtoken"] = 200, {"value": "secret-oidc-token"}
        cli.env["ACTIONS_ID_TOKEN_REQUEST_URL"] = f"{github.origin}/idtoken?api-version=2.0"
        cli.env["ACTIONS_ID_TOKEN_REQUEST_TOKEN"] = REQUEST_TOKEN
        result = cli("call", "work", "echo", "text=hello", "--trace")
    assert result.stdout == "hello\n"
    assert "secret-" not in result.stderr
    assert "ACTIONS_ID_TOKEN" not in oauth["assertion"]  # an argument would appear in the process list
    [github_request] = github.requests
    assert github_request.token == REQUEST_TOKEN
    assert github_request.query == {"api-version": "2.0", "audience": server.provider.origin}
    [token_request] = server.provider.list_token_requests("urn:ietf:params:oauth:grant-type:jwt-bearer")
    assert token_request.form["assertion"] == "secret-oidc-token"
