"""`mcpc lint` on real servers: no error on the reference servers, the SDKs and `mcpc serve`, and one true error."""

import shlex

import pytest
from interop.real_servers import (
    LEGACY_BIN,
    SDK_SERVER,
    build_memory_entry,
    build_node_entry,
    build_python_entry,
    build_skills_entry,
    run_sdk_http_server,
)

VERSIONS_BY_ERA = {"modern": "2026-07-28", "legacy": "2025-11-25"}
ENTRIES = {
    "everything": build_node_entry("mcp-server-everything"),
    "filesystem": build_node_entry("mcp-server-filesystem", "."),
    "memory": build_memory_entry("memory.json"),
    "sequential-thinking": build_node_entry("mcp-server-sequential-thinking"),
    "git": build_python_entry("mcp-server-git"),
    "time": build_python_entry("mcp-server-time"),
    "python-sdk-1": {"command": str(LEGACY_BIN / "cli-mcp-server"), "env": {"ALLOWED_DIR": "."}},
    "python-sdk-2": SDK_SERVER,
    "fastmcp-skills": build_skills_entry(),
}


def list_errors(report):
    return [finding for finding in report["findings"] if finding["severity"] == "error"]


def assert_no_errors_in_either_era(cli, target):
    for era, version in VERSIONS_BY_ERA.items():
        report = cli("lint", target, "--json", "--protocol-version", version, exit_code=None).parse_json()
        assert list_errors(report) == [], era
        assert report["protocolVersion"] == version


@pytest.mark.parametrize("name", ENTRIES)
def test_server_has_no_errors(cli_without_daemon, name):
    cli_without_daemon.configure(s=ENTRIES[name])
    result = cli_without_daemon("lint", "s", "--json", exit_code=None)
    assert list_errors(result.parse_json()) == []
    assert result.exit_code == 0


def test_sdk_http_server_has_no_errors_in_either_era(cli_without_daemon):
    with run_sdk_http_server() as url:
        assert_no_errors_in_either_era(cli_without_daemon, url)


def test_mcpc_serve_has_no_errors_in_either_era(cli_without_daemon):
    assert_no_errors_in_either_era(cli_without_daemon, shlex.join(cli_without_daemon.build_argv("serve", ".")))


def test_hubspot_declares_resources_without_serving_them(cli_without_daemon):
    cli_without_daemon.configure(s={**build_node_entry("mcp-hubspot"), "env": {"PRIVATE_APP_ACCESS_TOKEN": "dummy"}})
    [error] = list_errors(cli_without_daemon("lint", "s", "--json", exit_code=1).parse_json())
    assert error["rule"] == "unserved-capability"
    assert error["value"] == "resources/list"
