"""Logins at an authorization server on the official Python SDK, in both eras."""

import json
import shlex
import sys

import pytest
from harness import SERVERS, find_free_port, run_server, wait_until
from interop.real_servers import CHROMIUM_FLAGS, LEGACY_BIN, MODERN_BIN
from servers.oauth_browser import visit_url
from servers.oauth_user import expire_stored_tokens, fetch_redirect_url, log_in

# Usage: SCRIPT OUTPUT_PATH BROWSER_ARGV... Writes the browser's stdout to OUTPUT_PATH atomically.
CAPTURE_PAGE_SCRIPT = """
import os, subprocess, sys
page = subprocess.run(sys.argv[2:], stdout=subprocess.PIPE, timeout=100).stdout
with open(sys.argv[1] + ".part", "wb") as file:
    file.write(page)
os.rename(file.name, sys.argv[1])
"""


@pytest.fixture(scope="module", params=[MODERN_BIN, LEGACY_BIN], ids=["modern", "legacy"])
def origin(request):
    port = find_free_port()
    with run_server([request.param / "python", SERVERS / "oauth_sdk.py", port, "mcp"], port):
        yield f"http://127.0.0.1:{port}"


def grant_consent(authorization_url):
    """Submit the consent form, and return the redirect URL for the client."""
    return fetch_redirect_url(fetch_redirect_url(authorization_url), "POST")


def assert_login_required(cli):
    assert "mcpc login sdk" in cli("call", "sdk", "scopes", exit_code=4, kind="login_required").hint


@pytest.mark.parametrize("origin", [MODERN_BIN], ids=["modern"], indirect=True)
def test_login_succeeds_through_chromium(cli_with_daemon, origin):
    page_path = cli_with_daemon.tmp / "page.html"
    script_path = cli_with_daemon.tmp / "browser.py"
    script_path.write_text(CAPTURE_PAGE_SCRIPT)
    chromium_argv = ["chromium", "--headless", *CHROMIUM_FLAGS, "--virtual-time-budget=20000", "--dump-dom", "%s"]
    cli_with_daemon.configure(sdk={"url": f"{origin}/mcp"})
    assert_login_required(cli_with_daemon)
    # With a long TMPDIR, the path of Chromium's Unix socket would exceed the length limit.
    env = {"BROWSER": shlex.join([sys.executable, str(script_path), str(page_path), *chromium_argv]), "TMPDIR": None}
    assert cli_with_daemon("login", "sdk", env=env, timeout=110).stdout == "Logged in to sdk.\n"
    assert cli_with_daemon("call", "sdk", "scopes").stdout == "read\n"
    wait_until(page_path.exists, 110)
    assert "return to the terminal" in page_path.read_text()


def test_login_without_browser_is_refreshed_until_logout(cli, origin):
    cli.configure(sdk={"url": f"{origin}/mcp"})
    assert_login_required(cli)
    log_in(cli, "sdk", authorize=grant_consent)
    assert cli("call", "sdk", "scopes").stdout == "read\n"
    visit_url(f"{origin}/expire")
    assert cli("call", "sdk", "scopes").stdout == "read\n"
    expire_stored_tokens(cli)
    assert cli("call", "sdk", "scopes").stdout == "read\n"
    assert json.loads(visit_url(f"{origin}/counts")) == {"refreshes": 2}
    cli("logout", "sdk")
    assert_login_required(cli)


def test_login_and_refresh_succeed_over_sse_transport(cli):
    port = find_free_port()
    origin = f"http://127.0.0.1:{port}"
    with run_server([LEGACY_BIN / "python", SERVERS / "oauth_sdk.py", port, "sse"], port):
        cli.configure(sdk={"url": f"{origin}/sse"})
        assert_login_required(cli)
        log_in(cli, "sdk", authorize=grant_consent)
        assert cli("call", "sdk", "scopes").stdout == "read\n"
        visit_url(f"{origin}/expire")
        assert cli("call", "sdk", "scopes").stdout == "read\n"


@pytest.mark.parametrize("client_id", ["client_secret_basic", "client_secret_post"])
def test_preregistered_client_logs_in_and_refreshes(cli_without_daemon, origin, client_id):
    flags = ["--client-id", client_id, "--client-secret-env", "KEY"]
    flags += ["--redirect-uri", "https://app.example.com/callback"]
    env = {"KEY": "a secret: with+odd%characters"}
    log_in(cli_without_daemon, f"{origin}/mcp", *flags, env=env, authorize=grant_consent)
    visit_url(f"{origin}/expire")
    assert cli_without_daemon("call", f"{origin}/mcp", "scopes").stdout == "read\n"


@pytest.mark.parametrize("origin", [MODERN_BIN], ids=["modern"], indirect=True)
def test_twenty_processes_share_one_refresh(cli_without_daemon, origin):
    cli_without_daemon.configure(sdk={"url": f"{origin}/mcp", "timeout": 120})
    log_in(cli_without_daemon, "sdk", authorize=grant_consent)
    visit_url(f"{origin}/expire")
    processes = [cli_without_daemon.start("call", "sdk", "scopes") for _ in range(20)]
    assert [process.communicate(timeout=150) for process in processes] == [(b"read\n", b"")] * 20
    assert json.loads(visit_url(f"{origin}/counts")) == {"refreshes": 1}
