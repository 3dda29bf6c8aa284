"""Real browser servers keep their page between commands, with no session settings."""

import json
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import find_free_port, is_running, run_server, wait_until
from interop.real_servers import CHROMIUM_FLAGS, build_claude_env, build_node_entry, parse_hint_arguments
from sessions.helpers import create_repository

# The count is in the profile's local storage, so sessions that shared a profile would share it.
COUNTER_PAGE = """<!doctype html><title>Counter</title><link rel="icon" href="data:,"><p id="label"></p>
<button onclick="localStorage.count = getCount() + 1; render()">Press</button>
<script>
const getCount = () => Number(localStorage.count ?? 0)
const render = () => label.textContent = `Clicked ${getCount()} times`
render()
</script>"""


@pytest.fixture
def page_url(tmp_path):
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    (site_directory / "index.html").write_text(COUNTER_PAGE)
    port = find_free_port()
    with run_server([sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", site_directory, port], port):
        yield f"http://127.0.0.1:{port}/"


@pytest.fixture
def cli(cli_with_daemon):
    # Chromium creates a Unix socket in TMPDIR, so that path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory:
        cli_with_daemon.env["TMPDIR"] = temporary_directory
        yield cli_with_daemon
        cli_with_daemon.stop_daemon()


def find_chromium():
    path = shutil.which("chromium")
    assert path, "chromium is not on PATH; run: apt-get install chromium"
    return path


def get_example_config_flags(cli, server_name):
    """Return the flags that follow the package name in the entry `server_name` of `mcpc create-config`."""
    config_path = cli.tmp / "example.json"
    cli("create-config", config_path)
    return json.loads(config_path.read_text())["mcpServers"][server_name]["args"][2:]


class BrowserDriver:
    """Calls the tools of the server `browser`."""

    def __init__(self, cli, entry):
        self.cli = cli
        cli.configure(browser=entry)

    def call_tool(self, *arguments, **options):
        return self.cli("call", "browser", *arguments, "-t", 120, timeout=150, **options)


class PlaywrightDriver(BrowserDriver):
    SNAPSHOT_TOOL = "browser_snapshot"

    def __init__(self, cli):
        settings_path = cli.tmp / "playwright.json"
        settings_path.write_text(json.dumps({"browser": {"launchOptions": {"args": CHROMIUM_FLAGS}}}))
        flags = ["--headless", "--executable-path", find_chromium(), "--config", settings_path]
        flags += ["--timeout-action", 60_000, *{"--no-sandbox"}.intersection(CHROMIUM_FLAGS)]
        flags += get_example_config_flags(cli, "playwright")
        super().__init__(cli, build_node_entry("playwright-mcp", *flags))

    def open_url(self, url, *flags):
        return self.call_tool("browser_navigate", f"url={url}", *flags)

    def take_snapshot(self, *flags):
        return self.call_tool(self.SNAPSHOT_TOOL, *flags).stdout

    def click_button(self, snapshot, *flags):
        self.call_tool("browser_click", "target=" + re.search(r'button "Press".*\[ref=(\w+)\]', snapshot)[1], *flags)

    def take_screenshot(self):
        return self.call_tool("browser_take_screenshot").stdout


class DevToolsDriver(BrowserDriver):
    SNAPSHOT_TOOL = "take_snapshot"

    def __init__(self, cli):
        flags = ["--headless", f"--executablePath={find_chromium()}", "--no-usage-statistics", "--no-performance-crux"]
        flags += [f"--chromeArg={flag}" for flag in CHROMIUM_FLAGS]
        flags += get_example_config_flags(cli, "chrome-devtools")
        disabled_features = ("UPDATE_CHECKS", "USAGE_STATISTICS", "CONFIG_DISCOVERY")
        env = {f"CHROME_DEVTOOLS_MCP_NO_{feature}": "1" for feature in disabled_features}
        super().__init__(cli, {**build_node_entry("chrome-devtools-mcp", *flags), "env": env})

    def open_url(self, url, *flags):
        return self.call_tool("navigate_page", "pageId=1", f"url={url}", "timeout=60000", *flags)

    def take_snapshot(self, *flags):
        return self.call_tool(self.SNAPSHOT_TOOL, "pageId=1", *flags).stdout

    def click_button(self, snapshot, *flags):
        self.call_tool("click", "pageId=1", "uid=" + re.search(r'uid=(\S+) button "Press"', snapshot)[1], *flags)

    def take_screenshot(self):
        return self.call_tool("take_screenshot", "pageId=1").stdout


def list_browser_pids(server_pid):
    """Return the pids of the Chromium processes whose parent is `server_pid`."""
    process_table = subprocess.check_output(["ps", "-eo", "pid=,ppid=,comm="], text=True)
    rows = (line.split(None, 2) for line in process_table.splitlines())
    return [int(pid) for pid, parent_pid, name in rows if int(parent_pid) == server_pid and "chromium" in name]


def assert_reports_new_instance(result):
    [line] = result.stderr.splitlines()
    assert line.startswith("note: ")
    assert "persistent" in line
    assert "'browser'" in line


@pytest.mark.parametrize("driver_class", [PlaywrightDriver, DevToolsDriver])
def test_separate_commands_share_one_browser_per_session(cli, page_url, driver_class):
    browser = driver_class(cli)
    assert_reports_new_instance(browser.open_url(page_url))
    snapshot = browser.take_snapshot()
    assert "Clicked 0 times" in snapshot
    browser.click_button(snapshot)
    cli.env["UNRELATED"] = "1"
    assert "UNRELATED" in browser.call_tool(browser.SNAPSHOT_TOOL, exit_code=3, kind="session_changed").message
    cli("session", "start", "browser")
    assert "Clicked 1 times" in browser.take_snapshot()

    image = Path(re.search(r"(?m)^(\S+) \(image/png, \d+ bytes\)$", browser.take_screenshot())[1]).read_bytes()
    assert image.startswith(b"\x89PNG")
    assert min(struct.unpack(">II", image[16:24])) > 100

    for session_name in "ab":
        navigation = browser.open_url(page_url, "--session", session_name)
        assert_reports_new_instance(navigation)
        assert f"session '{session_name}'" in navigation.stderr
        snapshot = browser.take_snapshot("--session", session_name)
        assert "Clicked 0 times" in snapshot
        browser.click_button(snapshot, "--session", session_name)
    assert "Clicked 1 times" in browser.take_snapshot("--session", "a")

    sessions = cli("session", "list", "--json").parse_json()
    session_types = {session["session"]: session["type"] for session in sessions}
    assert session_types == dict.fromkeys([None, "a", "b"], "persistent")
    browser_pids = [pid for session in sessions for pid in list_browser_pids(session["pid"])]
    assert len(browser_pids) == 3
    cli.stop_daemon()
    wait_until(lambda: not any(map(is_running, browser_pids)))


def test_playwright_uses_project_root_and_rejects_interleaved_writes(cli, page_url):
    def call_as_agent(agent_id, *arguments, **options):
        env = build_claude_env(agent_id)
        return browser.call_tool(*arguments, "--restricted", cwd=subdirectory, env=env, **options)

    browser = PlaywrightDriver(cli)
    subdirectory = create_repository(cli.cwd) / "sub"
    directory_warning = re.compile(rf"(?m)^warning: .*'browser'.* relative .* {re.escape(str(cli.cwd))}$")
    navigation = call_as_agent("a", "browser_navigate", f"url={page_url}")
    assert directory_warning.search(navigation.stderr)
    assert "Press" in (cli.cwd / re.search(r"\]\((\S+\.yml)\)", navigation.stdout)[1]).read_text()
    screenshot = call_as_agent("a", "browser_take_screenshot")
    assert directory_warning.search(screenshot.stderr)
    assert (cli.cwd / re.search(r"\]\((\S+\.png)\)", screenshot.stdout)[1]).read_bytes().startswith(b"\x89PNG")
    assert list(subdirectory.iterdir()) == []
    assert call_as_agent("a", "browser_snapshot").stderr == ""

    image_path = subdirectory / "a.png"
    call_as_agent("a", "browser_take_screenshot", f"filename={image_path}")
    assert list(subdirectory.iterdir()) == [image_path]
    path_rejection = call_as_agent("a", "browser_take_screenshot", "filename=a.png", exit_code=2, kind="ambiguous_path")
    assert str(image_path) in path_rejection.hint

    agent_note = re.compile(r"(?m)^note: .*'browser'.* another agent")
    assert agent_note.search(call_as_agent("b", "browser_navigate", f"url={page_url}?second").stderr)
    rejection = call_as_agent("a", "browser_navigate", f"url={page_url}?first", exit_code=2, kind="session_in_use")
    assert "'browser'" in rejection.message
    snapshot = call_as_agent("a", "browser_snapshot")
    assert "?second" in snapshot.stdout
    assert agent_note.search(snapshot.stderr)
    cli(*parse_hint_arguments(rejection.hint, "start"), env=build_claude_env("a"))
    assert "?first" in call_as_agent("a", "browser_navigate", f"url={page_url}?first").stdout
    call_as_agent("b", "browser_navigate", f"url={page_url}?second", exit_code=2, kind="session_in_use")
