"""The official SDKs' clients list and call the tools of `mcpc serve`."""

import json
import subprocess

from harness import ROOT
from interop.real_servers import INSTALL_DIRECTORY, MODERN_BIN, NODE

CLIENTS_DIRECTORY = ROOT / "tests" / "interop" / "clients"


def run_client(cli, *client_argv):
    """Run `client_argv` with the command line of `mcpc serve` appended, and return its JSON output."""
    (cli.cwd / "note").write_text("hello\n")
    env = {**cli.env, "NODE_PATH": str(INSTALL_DIRECTORY / "node_modules")}
    argv = [*client_argv, *cli.build_argv("serve", cli.cwd)]
    return json.loads(subprocess.check_output(argv, env=env, stdin=subprocess.DEVNULL, timeout=120))


def assert_expected_results(report, directory):
    """Check a client's `report`, in which each result is `[is_error, *texts]`."""
    rules_result, allowed_result, denied_result = report["results"]
    assert report["tools"] == ["run_command", "show_security_rules"]
    assert rules_result[0] is False
    assert rules_result[1].startswith(f"Directory: {directory}\n")
    assert allowed_result == [False, "hello\n", "Command completed with return code: 0"]
    assert denied_result == [True, "Security violation: the command 'rm' is not allowed"]


def test_python_sdk_calls_both_tools_in_each_era(cli_without_daemon):
    client_argv = [MODERN_BIN / "python", CLIENTS_DIRECTORY / "python_sdk.py", "legacy,auto,2026-07-28"]
    reports = run_client(cli_without_daemon, *client_argv)
    assert [report["version"] for report in reports] == ["2025-11-25", "2026-07-28", "2026-07-28"]
    for report in reports:
        assert_expected_results(report, cli_without_daemon.cwd)


def test_typescript_sdk_calls_both_tools(cli_without_daemon):
    report = run_client(cli_without_daemon, NODE, CLIENTS_DIRECTORY / "typescript_sdk.cjs")
    assert_expected_results(report, cli_without_daemon.cwd)
