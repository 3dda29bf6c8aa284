"""The examples of the manual work as printed.

The code blocks of a page run in order, each in a new process, in one git project that has a README.md. The servers
`files`, `demo` and `handbook` are configured, except for `PAGES_WITHOUT_SERVERS`.

- `sh` and `python` blocks must exit 0.
- In a `console` block, each command follows `$ ` and must print the lines below it. `...` matches any text.
- A `json` block must be a valid config file, batch file, or key of a remote server's entry.
- A `text` block is a synopsis or quoted output. Any other block must be in one of the tables below.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys

import pytest
from harness import INTERNAL_ERROR_PATTERN, ROOT, SOURCE, kill_process_group
from interop.real_servers import NODE, NODE_BIN, build_node_entry, build_skills_entry
from manual import PAGES, list_code_blocks

PAGES_WITHOUT_SERVERS = ("README.md", "tutorial.md")
# (page, text in the block): the test that covers the block. An empty text selects all blocks of the page.
BLOCKS_TESTED_ELSEWHERE = {
    ("README.md", "sh install.sh"): "install/test_installers.py",
    ("README.md", "python3 mcpc.py run"): "project/test_manual.py",
    ("administration.md", ""): "sandbox/test_recipes.py",
    ("ci.md", ""): "sandbox/test_recipes.py",
    ("debugging.md", ""): "interop/test_debugging.py",
    ("login.md", "mcpc login tracker\n"): "login/test_oauth_login.py",
    ("login.md", "mcpc login tracker --device"): "login/test_oauth_device_flow.py",
    ("login.md", "mcpc login --callback"): "login/test_oauth_pending_login.py",
    ("login.md", "ACTIONS_ID_TOKEN_REQUEST_URL"): "login/test_github_actions_recipe.py",
}
# (page, text in the block): the settings of other apps, which mcpc does not read. Only their syntax is checked.
OTHER_APP_SETTINGS = (
    ("agents.md", '"permissions"'),
    ("agents.md", '"terminalAllowlist"'),
    ("agents.md", "[[rule]]"),
)
OUTPUT_SEPARATOR = "\x1e"
NPX_SCRIPT = f"""\
[ "$1" = -y ] && shift
name=mcp-${{1#@modelcontextprotocol/}}
shift
exec {shlex.quote(str(NODE))} {shlex.quote(str(NODE_BIN))}/"$name" "$@"
"""


def write_executable(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def cli(cli_with_daemon, tmp_path):
    """Return a runner in a git project, with `mcpc`, `npx` and `python3` on PATH and no access to remote hosts."""
    cli = cli_with_daemon
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    (bin_directory / "mcpc").symlink_to(cli.mcpc_command[-1])
    write_executable(bin_directory / "npx", NPX_SCRIPT)
    write_executable(bin_directory / "python3", f'exec {shlex.quote(sys.executable)} "$@"')
    cli.env["PATH"] = f"{bin_directory}{os.pathsep}{cli.env['PATH']}"
    cli.env["PYTHONPATH"] = str(SOURCE.parent)
    (cli.cwd / "README.md").write_text("# Example\n")
    subprocess.run(["git", "init", "-q"], cwd=cli.cwd, env=cli.env, check=True)
    with socket.socket() as proxy_socket:  # never listens, so each request to a remote host fails locally
        proxy_socket.bind(("127.0.0.1", 0))
        cli.env["ALL_PROXY"] = f"http://127.0.0.1:{proxy_socket.getsockname()[1]}"
        cli.env["MCP_SERVER_URL"] = cli.env["ALL_PROXY"]  # replaces the default target of `mcpc connect`
        cli.env["NO_PROXY"] = "localhost,127.0.0.1"
        yield cli


def run_program(cli, *argv):
    """Run `argv` in the project, and return its exit code and its combined stdout and stderr."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(argv, env=cli.env, cwd=cli.cwd, start_new_session=True, **streams)
    try:
        output = process.communicate(timeout=120)[0].decode()
    finally:
        kill_process_group(process)
    assert not INTERNAL_ERROR_PATTERN.search(output), output
    return process.returncode, output


def check_shell_script(cli, script):
    exit_code, output = run_program(cli, "sh", "-ec", script)
    assert exit_code == 0, f"{script}\n{output}"


def check_python_script(cli, script):
    exit_code, output = run_program(cli, sys.executable, "-c", script)
    assert exit_code == 0, f"{script}\n{output}"


def build_output_pattern(expected_output):
    """Return the regular expression for `expected_output`, in which a line of `...` also matches no line."""
    parts = re.split(r"(?m)^\.\.\.\n|\.\.\.", expected_output.strip())
    return "(?s)" + ".*".join(map(re.escape, parts))


def check_transcript(cli, transcript):
    """Run the commands of `transcript` in one shell, so that they share variables and `$?`, and compare the output."""
    assert transcript.startswith("$ "), transcript
    steps = re.findall(r"(?m)^\$ ((?:.*[\\|]\n)*.*)\n((?:(?!\$ ).*\n)*)", transcript)
    separator_command = f"exit_code=$?; printf {OUTPUT_SEPARATOR}; (exit $exit_code)"
    script = "".join(f"{command}\n{separator_command}\n" for command, _ in steps)
    outputs = run_program(cli, "sh", "-c", script)[1].split(OUTPUT_SEPARATOR)
    assert len(outputs) == len(steps) + 1, outputs
    for (command, expected_output), output in zip(steps, outputs):
        failure_message = f"$ {command}\n{output}"
        assert re.fullmatch(build_output_pattern(expected_output), output.strip()), failure_message
        has_error = re.search(r"(?m)^error: ", output)
        assert not has_error or "error" in expected_output, failure_message  # a wildcard must not match an error


def check_json_file(cli, text):
    path = cli.tmp / "example.json"
    if text.startswith('"'):
        text = f'{{"mcpServers": {{"example": {{"url": "https://example.com/mcp", {text}}}}}}}'
    path.write_text(text)
    if '"tool"' in text and '"mcpServers"' not in text:
        cli("batch", path, "--dry-run")
        return
    assert re.search(r'"(mcpServers|imports)"', text), f"neither a config file nor a batch file:\n{text}"
    variables = dict.fromkeys(set(re.findall(r"\$\{(\w+)\}", text)) - set(cli.env), "example")
    result = cli("list-servers", "--config", path, "--json", env=variables)
    assert result.stderr == "", text
    assert [server for server in result.parse_json() if server.get("error")] == []


BLOCK_CHECKS = {
    "sh": check_shell_script,
    "python": check_python_script,
    "console": check_transcript,
    "json": check_json_file,
}


def check_settings_syntax(language, text):
    if language == "json":
        json.loads(text)
    elif sys.version_info >= (3, 11):
        import tomllib

        tomllib.loads(text)


def is_listed(page_name, text, selectors):
    return any(name == page_name and substring in text for name, substring in selectors)


def list_examples(page_name):
    """Return (language, text) for each block of the page that this module checks."""
    return [
        (language, text)
        for language, text in list_code_blocks(page_name)
        if language != "text" and not is_listed(page_name, text, BLOCKS_TESTED_ELSEWHERE)
    ]


@pytest.mark.parametrize("page_name", [name for name in PAGES if list_examples(name)])
def test_page_examples_succeed(cli, page_name):
    if page_name not in PAGES_WITHOUT_SERVERS:
        cli.configure(
            files=build_node_entry("mcp-server-filesystem", cli.cwd),
            demo=build_node_entry("mcp-server-everything"),
            handbook=build_skills_entry(),
        )
    for language, text in list_examples(page_name):
        if is_listed(page_name, text, OTHER_APP_SETTINGS):
            check_settings_syntax(language, text)
        else:
            assert language in BLOCK_CHECKS, f"no test covers this {language!r} block:\n{text}"
            BLOCK_CHECKS[language](cli, text)


def test_each_listed_block_and_test_exists():
    selectors = [*BLOCKS_TESTED_ELSEWHERE, *OTHER_APP_SETTINGS]
    unused_selectors = [
        (name, substring)
        for name, substring in selectors
        if not any(substring in text for _, text in list_code_blocks(name))
    ]
    assert unused_selectors == []
    assert [path for path in BLOCKS_TESTED_ELSEWHERE.values() if not (ROOT / "tests" / path).exists()] == []
