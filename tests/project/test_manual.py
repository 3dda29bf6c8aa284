"""The manual is complete and within its word budget, and its links resolve.

interop/test_manual_examples.py runs its examples.
"""

import re
import shlex
import subprocess
import sys

import pytest
from harness import SOURCE
from manual import CODE_BLOCK_PATTERN, PAGES, list_code_blocks, read_page

import mcpc

MAX_WORD_COUNT = 20_000


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of the Markdown file at `path`."""
    text = CODE_BLOCK_PATTERN.sub("", path.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in re.findall(r"(?m)^#+ (.*)", text)]


def is_valid_link(page_path, link):
    relative_path, _, anchor = link.partition("#")
    path = page_path.parent / relative_path if relative_path else page_path
    return path.exists() and (not anchor or anchor in list_anchors(path))


@pytest.mark.parametrize("name", PAGES)
def test_links_and_anchors_resolve(name):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", CODE_BLOCK_PATTERN.sub("", read_page(name)))
    assert [link for link in links if not is_valid_link(PAGES[name], link)] == []


def test_readme_lists_every_page():
    listed_names = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", read_page("README.md"))
    assert {"README.md", *listed_names} == set(PAGES)


def test_manual_is_within_word_budget():
    word_counts = {name: len(read_page(name).split()) for name in PAGES}
    assert sum(word_counts.values()) <= MAX_WORD_COUNT, word_counts


def test_manual_lists_every_command_and_flag():
    page = read_page("commands.md")
    excluded_names = ("overview", "target", "scan", "help")
    commands = [f"mcpc {name}" for name in mcpc.COMMANDS if name not in excluded_names and name[0] != "_"]
    flags = [name for flag in mcpc.FLAGS if flag.commands != "_pack" for name in flag.names.split()]
    assert [name for name in commands + flags if not re.search(rf"`{name}[` ]", page)] == []


def test_login_command_lines_parse():
    """These examples need a browser and a provider, so no test runs them as printed."""
    scripts = [text for language, text in list_code_blocks("login.md") if language == "sh"]
    command_lines = "".join(scripts).splitlines()
    assert command_lines
    for line in command_lines:
        mcpc.choose_command(*mcpc.parse_argv(shlex.split(line, comments=True)[1:]))


def test_readme_command_calls_tool_without_installation(cli_without_daemon, tmp_path):
    cli = cli_without_daemon
    command = re.search(r"(?m)^python3 mcpc\.py .*", read_page("README.md"))[0]
    (cli.cwd / "mcpc.py").write_bytes(SOURCE.read_bytes())
    launcher = tmp_path / "python3"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    launcher.chmod(0o755)
    env = {**cli.env, "PATH": f"{tmp_path}:/usr/bin:/bin"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(["sh", "-c", command], env=env, cwd=cli.cwd, timeout=60, text=True, **streams)
    assert result.stdout == "mcpc.py\nCommand completed with return code: 0\n"
    assert result.returncode == 0
