"""A server author's workflow on the official Python SDK, and the CI script of docs/debugging.md."""

import re
import shlex
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from harness import ROOT, SERVERS
from interop.real_servers import MODERN_BIN, build_python_entry

import mcpc

PAGE = (ROOT / "docs" / "debugging.md").read_text(encoding="utf-8")


def extract_last_code_block(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)[-1]


def run_ci_script(cli, defects):
    """Run the documented script for sdk_shop.py. Return the completed process and the root of each report."""
    shutil.copy(SERVERS / "sdk_shop.py", cli.cwd / "server.py")
    (cli.cwd / "calls.jsonl").write_text(extract_last_code_block("jsonl"))
    script = f'mcpc() {{ {shlex.join(cli.mcpc_command)} "$@"; }}\n{extract_last_code_block("sh")}'
    env = {**cli.env, "PATH": f"{MODERN_BIN}:{cli.env['PATH']}", "SHOP_DEFECTS": defects}
    process = subprocess.run(["sh", "-c", script], env=env, cwd=cli.cwd, capture_output=True, text=True, timeout=120)
    return process, [ElementTree.parse(path).getroot() for path in cli.cwd.glob("junit-*.xml")]


def test_author_finds_print_exception_and_wrong_schema(cli_with_daemon):
    cli = cli_with_daemon
    entry = build_python_entry("python", SERVERS / "sdk_shop.py")
    cli.configure(shop={**entry, "env": {"SHOP_DEFECTS": "print raise schema"}})

    schema_warning = cli("call", "shop", "get_price", "item=coffee").stderr
    assert "violates its outputSchema: 'structuredContent.price'" in schema_warning

    [finding] = cli("lint", "shop", "--json", exit_code=1).parse_json()["findings"]
    assert finding["rule"] == "stdout-noise"
    assert finding["value"] == "starting the shop"

    failure = cli("call", "shop", "get_price", "item=tea", exit_code=1)
    hint_arguments = shlex.split(re.search(r"run: mcpc (logs .*)", failure.stderr)[1])
    assert "KeyError: 'tea'" in cli(*hint_arguments).stdout
    assert "KeyError: 'tea'" in failure.stderr


def test_ci_script_passes_in_both_eras(cli_without_daemon):
    process, reports = run_ci_script(cli_without_daemon, "")
    assert process.returncode == 0, process
    assert re.findall(r"protocol (\S+)", process.stdout) == [mcpc.LEGACY_VERSIONS[0], mcpc.MODERN_VERSION]
    assert [len(report.findall(".//testcase")) for report in reports] == [2, 2]


def test_ci_script_fails_for_wrong_schema(cli_without_daemon):
    process, reports = run_ci_script(cli_without_daemon, "schema")
    assert process.returncode == 1, process
    assert [report.find(".//failure").get("type") for report in reports] == ["invalid_output"] * 2


def test_page_lists_every_lint_rule():
    assert [rule for rule in (*mcpc.LINT_ERROR_RULES, *mcpc.LINT_WARNING_RULES) if f"`{rule}`" not in PAGE] == []


@pytest.mark.parametrize("framework", ["sdk", "fastmcp"])
def test_legacy_elicitation_has_working_hint(cli_without_daemon, framework):
    command = shlex.join([str(MODERN_BIN / "python"), str(SERVERS / "sdk_legacy_elicitation.py"), framework])
    arguments = ("run", command, "ask_name", "--answer", "name=Ada", "--text", "-e", "FASTMCP_CHECK_FOR_UPDATES=off")
    failure = cli_without_daemon(*arguments, exit_code=1)
    assert "--protocol-version legacy" in failure.stderr
    assert cli_without_daemon(*arguments, "--protocol-version", "legacy").stdout == "Ada\n"
