"""Helpers that perform the user's steps of an OAuth login."""

import http.client
import json
import re
import shlex
import subprocess
import sys
import urllib.parse

from harness import SERVERS, CommandResult
from terminal import Terminal


def install_mock_browser(cli):
    """Set BROWSER to oauth_browser.py. Return a function that lists the URLs that it has opened."""
    log = cli.tmp / "browser.log"
    log.touch()
    cli.env["BROWSER"] = shlex.join([sys.executable, "-IS", str(SERVERS / "oauth_browser.py"), "%s"])
    cli.env["BROWSER_LOG"] = str(log)
    return lambda: log.read_text().splitlines()


def fetch_redirect_url(url, method="GET", tls=None):
    """Request `url` and return the Location header of its redirect."""
    url_parts = urllib.parse.urlsplit(url)
    if tls:
        connection = http.client.HTTPSConnection(url_parts.netloc, timeout=60, context=tls)
    else:
        connection = http.client.HTTPConnection(url_parts.netloc, timeout=60)
    try:
        connection.request(method, f"{url_parts.path}?{url_parts.query}")
        response = connection.getresponse()
        assert response.status in (302, 303), response.read()
        return response.headers["Location"]
    finally:
        connection.close()


def parse_url_query(url):
    return dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(url).query))


class Login:
    """A command that runs on a terminal and has printed an authorization URL."""

    def __init__(self, cli, *arguments, env=None):
        self.terminal = Terminal(cli, *arguments, env=env)
        self.read_authorization_url()

    def read_authorization_url(self):
        """Read the next authorization URL from the terminal into `url` and `query`."""
        self.url = self.terminal.expect(r"\n  (http\S+)\n")[1]
        self.query = parse_url_query(self.url)

    def paste_keys(self, keys):
        self.terminal.expect("Paste the URL.*: ")
        self.terminal.type(keys)

    def finish(self, keys="", exit_code=0):
        """Paste any `keys` and wait for `exit_code`. The result's `stderr` is all output but their echo."""
        if keys:
            self.paste_keys(keys)
        actual_exit_code = self.terminal.finish(60)
        output = self.terminal.text.replace(keys.strip(), "", 1).encode()
        result = CommandResult(subprocess.CompletedProcess([], actual_exit_code, b"", output))
        assert result.exit_code == exit_code, result
        return result


def log_in(cli, target, *flags, exit_code=0, env=None, authorize=fetch_redirect_url):
    """Log in to `target` with --no-browser on a terminal, and paste the redirect URL that `authorize` returns."""
    login = Login(cli, "login", target, "--no-browser", *flags, env=env)
    return login.finish(authorize(login.url) + "\n", exit_code)


def start_pending_login(cli, target, *flags, **options):
    """Run `login --no-browser` off a terminal, and return the authorization URL."""
    result = cli("login", target, "--no-browser", *flags, exit_code=4, kind="login_pending", **options)
    return result.parse_json()["url"]


def assert_stays_logged_in(cli, server, name="work"):
    """Assert that a call succeeds now, and again after the provider's access tokens have expired."""
    for _ in range(2):
        assert cli("call", name, "echo", "text=hello").stdout == "hello\n"
        server.provider.access_tokens.clear()


def parse_login_hint(result):
    """Return the arguments of the `mcpc login` command that ends the hint of `result`, a text or JSON error."""
    return shlex.split(re.search(r"run: mcpc (login .*)$", getattr(result, "hint", result.stderr))[1])


def get_token_path(cli):
    return cli.home / ".local" / "share" / "mcpc" / "tokens.json"


def expire_stored_tokens(cli):
    """Make every stored token due for renewal."""
    token_document = json.loads(get_token_path(cli).read_text())
    for login in token_document["entries"].values():
        login["renew_at"] -= 86400
    get_token_path(cli).write_text(json.dumps(token_document))
