"""`mcpc lint`: a server for each rule, the output formats, the exit codes, and the lint step of `doctor`."""

import contextlib
import shlex

import pytest
from harness import CliRunner
from servers.lint_setup import LintServer, build_page, build_tool, build_tool_with_parameter
from servers.rpc import METHOD_NOT_FOUND
from servers.skill_server import EXTENSIONS, SkillServer

import mcpc

INVALID_PARAMS = {"error": {"code": -32602, "message": "invalid params"}}
INVALID_API_KEY = {"error": {"code": -32603, "message": "invalid API key"}}
SKILL_WITHOUT_DESCRIPTION = {"uri": "skill://refund/SKILL.md", "frontmatter": {"name": "refund"}, "resources": []}
TOOL_WITH_ERROR = build_tool_with_parameter({"type": "str"})
TOOL_WITH_WARNING = build_tool(name="u", description="")

# For each rule: the JSON path of its finding, and the behavior of a server that violates only that rule.
RULE_FIXTURES = {
    "stdout-noise": ("stdout", {"stdout": "Starting...\n"}),
    "missing-name": ("tools[0].name", {"tools": [build_tool(name="")]}),
    "duplicate-name": ("name", {"tools": [build_tool(), build_tool(title="Second")]}),
    "invalid-input-schema": ("inputSchema", {"tools": [build_tool(inputSchema=None)]}),
    "invalid-output-schema": ("outputSchema", {"tools": [build_tool(outputSchema="object")]}),
    "unknown-type": ("inputSchema.properties.p.type", {"tools": [TOOL_WITH_ERROR]}),
    "dangling-ref": ("inputSchema.properties.p.$ref", {"tools": [build_tool_with_parameter({"$ref": "#/$defs/x"})]}),
    "invalid-keyword": ("inputSchema.properties.p.enum", {"tools": [build_tool_with_parameter({"enum": "a"})]}),
    "invalid-field": ("title", {"tools": [build_tool(title=1)]}),
    "invalid-header-parameter": (
        "",
        {"tools": [build_tool_with_parameter({"type": "number", "x-mcp-header": "P"})]},
    ),
    "broken-pagination": ("tools/list.nextCursor", {"responses": {"tools/list": build_page(tools=[], nextCursor=2)}}),
    "unserved-capability": ("capabilities", {"capabilities": {"tools": {}, "prompts": {}}}),
    "undeclared-capability": ("capabilities.tools", {"capabilities": {}}),
    "invalid-skill": (
        "uri",
        {
            "capabilities": {"tools": {}, "resources": {}, "extensions": EXTENSIONS},
            "responses": {
                "resources/list": build_page(resources=[]),
                "resources/templates/list": build_page(resourceTemplates=[]),
                "skills/list": build_page(skills=[SKILL_WITHOUT_DESCRIPTION]),
            },
        },
    ),
    "no-description": ("description", {"tools": [TOOL_WITH_WARNING]}),
    "no-annotations": ("annotations", {"tools": [build_tool(annotations={})]}),
    "large-definition": ("", {"tools": [build_tool(description="x" * mcpc.MAX_DEFINITION_BYTES)]}),
    "unportable-name": ("name", {"tools": [build_tool(name="get value")]}),
    "external-ref": ("inputSchema.properties.p.$ref", {"tools": [build_tool_with_parameter({"$ref": "other.json"})]}),
    "unchecked-list": (
        "capabilities",
        {"capabilities": {"tools": {}, "prompts": {}}, "responses": {"prompts/list": INVALID_API_KEY}},
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return LintServer(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def shared_cli(mcpc_command, server, tmp_path_factory):
    """A runner whose daemon serves the module. Its tests call no tool, so each `lint` starts a new `server`."""
    with contextlib.closing(CliRunner(mcpc_command, tmp_path_factory.mktemp("user"), use_daemon=True)) as cli:
        cli.configure(s=server.entry)
        yield cli


def list_findings(cli, exit_code, target="s"):
    return cli("lint", target, "--json", exit_code=exit_code).parse_json()["findings"]


def test_each_rule_has_a_fixture():
    assert sorted(RULE_FIXTURES) == sorted([*mcpc.LINT_ERROR_RULES, *mcpc.LINT_WARNING_RULES])


@pytest.mark.parametrize("rule", RULE_FIXTURES)
def test_fixture_triggers_only_its_rule(shared_cli, server, rule):
    path, behavior = RULE_FIXTURES[rule]
    server.set_behavior(**behavior)
    is_error = rule in mcpc.LINT_ERROR_RULES
    findings = list_findings(shared_cli, exit_code=int(is_error))
    assert [finding["rule"] for finding in findings] == [rule]
    assert findings[0]["severity"] == ("error" if is_error else "warning")
    assert findings[0]["path"] == path
    assert server.list_calls() == []


@pytest.mark.parametrize("era, version", [("modern", "2026-07-28"), ("legacy", "2025-11-25")])
def test_conforming_server_passes_strict_lint(shared_cli, server, era, version):
    responses = {
        "tools/list": build_page(tools=[build_tool()], nextCursor=""),
        "tools/list ": build_page(tools=[], nextCursor="last"),
        "tools/list last": build_page(tools=[build_tool(name="u")]),
        "prompts/list": build_page(prompts=[{"name": "review"}]),
        "completion/complete": INVALID_PARAMS,
        "logging/setLevel": {"result": {}},
    }
    capabilities = {"tools": {}, "prompts": {}, "completions": {}, "logging": {}}
    server.set_behavior(responses=responses, capabilities=capabilities, era=era)
    assert shared_cli("lint", "s", "--strict").stdout == f"0 errors, 0 warnings in server 's', protocol {version}\n"
    assert len(server.list_received("tools/list")) == 3


def test_server_without_tools_needs_no_tools_capability(shared_cli, server):
    server.set_behavior(responses={"tools/list": METHOD_NOT_FOUND}, capabilities={})
    assert list_findings(shared_cli, exit_code=0) == []


@pytest.mark.parametrize(
    "second_page",
    [
        build_page(tools=[build_tool(name="u")], nextCursor="b"),
        build_page(tools=[build_tool()], nextCursor="c"),
        INVALID_PARAMS,
    ],
    ids=["repeated_cursor", "repeated_items", "rejected_cursor"],
)
def test_broken_pagination_ends_the_listing(shared_cli, server, second_page):
    first_page = build_page(tools=[build_tool()], nextCursor="b")
    server.set_behavior(responses={"tools/list": first_page, "tools/list b": second_page})
    assert [finding["rule"] for finding in list_findings(shared_cli, exit_code=1)] == ["broken-pagination"]
    assert len(server.list_received("tools/list")) == 2


def test_failed_tool_list_is_an_error_without_a_report(shared_cli, server):
    server.set_behavior(responses={"tools/list": INVALID_API_KEY})
    result = shared_cli("lint", "s", exit_code=1)
    assert "invalid API key" in result.stderr
    assert result.stdout == ""


def test_null_result_is_a_finding(shared_cli, server):
    server.set_behavior(responses={"tools/list": {"result": None}})
    assert [finding["rule"] for finding in list_findings(shared_cli, exit_code=1)] == ["invalid-field"]


@pytest.mark.parametrize(
    "response, paths",
    [
        (build_page(resourceTemplates=[{"name": "file"}]), ["resourceTemplates[0].uriTemplate"]),
        (METHOD_NOT_FOUND, []),
    ],
)
def test_resource_templates_are_checked_but_optional(shared_cli, server, response, paths):
    responses = {"resources/list": build_page(resources=[]), "resources/templates/list": response}
    server.set_behavior(responses=responses, capabilities={"tools": {}, "resources": {}})
    assert [finding["path"] for finding in list_findings(shared_cli, exit_code=len(paths))] == paths


def test_each_unserved_capability_is_reported(shared_cli, server):
    capabilities = {name: {} for name in ("tools", "prompts", "resources", "completions", "logging")}
    responses = {"tools/list": METHOD_NOT_FOUND, "resources/templates/list": build_page(resourceTemplates=[])}
    server.set_behavior(responses=responses, capabilities=capabilities, era="legacy")
    methods = [finding["value"] for finding in list_findings(shared_cli, exit_code=1)]
    assert methods == ["tools/list", "prompts/list", "resources/list", "completion/complete", "logging/setLevel"]


@pytest.mark.parametrize(
    "era, expected_paths", [("modern", ["tools/list.ttlMs", "tools/list.cacheScope"]), ("legacy", [])]
)
def test_only_a_modern_list_needs_cache_hints(shared_cli, server, era, expected_paths):
    server.set_behavior(responses={"tools/list": {"result": {"resultType": "complete", "tools": []}}}, era=era)
    findings = list_findings(shared_cli, exit_code=int(bool(expected_paths)))
    assert [finding["path"] for finding in findings] == expected_paths


def test_skill_file_must_match_its_digest(cli_without_daemon):
    with SkillServer() as skill_server:
        skill_server.era = "legacy"
        skill_server.tools = []
        skill_server.responses["resources/list"] = build_page(resources=[])
        skill_server.responses["resources/templates/list"] = build_page(resourceTemplates=[])
        skill_server.add_skill("conforming", files={"notes.md": b"original"})
        skill_server.add_skill("refund", files={"notes.md": b"original"})
        skill_server.contents["skill://refund/notes.md"] = b"modified"
        [finding] = list_findings(cli_without_daemon, exit_code=1, target=skill_server.url)
    assert finding["rule"] == "invalid-skill"
    assert finding["skill"] == "refund"
    assert finding["value"] == "notes.md"


def test_text_names_tool_path_value_and_rule_with_errors_last(shared_cli, server):
    server.set_behavior(tools=[TOOL_WITH_ERROR, TOOL_WITH_WARNING])
    warning_line, error_line, summary = shared_cli("lint", "s", exit_code=1).stdout.splitlines()
    assert warning_line.startswith("warning: tool 'u': description is \"\": ")
    assert warning_line.endswith(" [no-description]")
    assert error_line.startswith("error: tool 't': inputSchema.properties.p.type is \"str\": ")
    assert error_line.endswith(" [unknown-type]")
    assert summary == "1 error, 1 warning in server 's', protocol 2026-07-28"


def test_json_has_counts_and_findings(shared_cli, server):
    server.set_behavior(tools=[TOOL_WITH_ERROR])
    finding = {
        "severity": "error",
        "rule": "unknown-type",
        "tool": "t",
        "path": "inputSchema.properties.p.type",
        "value": "str",
        "message": mcpc.LINT_ERROR_RULES["unknown-type"],
    }
    report = shared_cli("lint", "s", "--json", exit_code=1).parse_json()
    assert report == {"protocolVersion": "2026-07-28", "errors": 1, "warnings": 0, "findings": [finding]}


def test_strict_fails_on_a_warning(shared_cli, server):
    server.set_behavior(tools=[TOOL_WITH_WARNING])
    assert "0 errors, 1 warning" in shared_cli("lint", "s", "--strict", exit_code=1).stdout


def test_findings_are_masked_truncated_and_escaped(cli, server):
    secret = "sk-0123456789abcdef"
    server.set_behavior(tools=[build_tool(name="t\x1b[2J", title=["x" * 5000])], stdout=f"key {secret}\n")
    cli.configure(s={**server.entry, "env": {**server.entry["env"], "API_KEY": secret}})
    output = cli("lint", "s", exit_code=1).stdout
    assert "2 errors, 1 warning" in output
    assert secret not in output
    assert "\x1b" not in output
    assert len(output) < 1000


def test_command_line_is_linted_with_env_flag(shared_cli, server):
    server.set_behavior(tools=[TOOL_WITH_ERROR])
    command = shlex.join([server.entry["command"], *server.entry["args"]])
    result = shared_cli("lint", command, "-e", f"RECORDER_DIRECTORY={server.url}", exit_code=1)
    assert "[unknown-type]" in result.stdout


def test_unreachable_server_exits_3_without_a_report(cli_without_daemon):
    cli_without_daemon.configure(s={"command": str(cli_without_daemon.cwd / "missing")})
    assert cli_without_daemon("lint", "s", exit_code=3).stdout == ""


def test_restricted_mode_rejects_lint(shared_cli, server):
    server.set_behavior()
    shared_cli("--restricted", "lint", "s", exit_code=2, kind="access_denied")
    assert server.list_pids() == []


def test_doctor_counts_warnings_and_passes(shared_cli, server):
    server.set_behavior(tools=[TOOL_WITH_WARNING])
    assert "lint: 1 warning; run: mcpc lint s\n" in shared_cli("doctor", "s").stdout


def test_doctor_fails_on_errors(shared_cli, server):
    server.set_behavior(tools=[TOOL_WITH_ERROR, TOOL_WITH_WARNING])
    output = shared_cli("doctor", "s", exit_code=1).stdout
    assert "1 error, 1 warning" in output
    assert "run: mcpc lint s\n" in output


def test_lint_and_doctor_use_the_running_instance_and_call_no_tool(cli_with_daemon, server):
    server.set_behavior()
    cli_with_daemon.configure(s=server.entry)
    cli_with_daemon("call", "s", "t")
    listing_count = len(server.list_received("tools/list"))
    cli_with_daemon("lint", "s")
    assert len(server.list_received("tools/list")) == listing_count + 1
    cli_with_daemon("doctor", "s")
    assert len(server.list_calls()) == 1
    assert cli_with_daemon("call", "s", "t").stderr == ""
    assert len(server.list_pids()) == 1


def test_lint_checks_a_new_instance_if_the_running_one_is_stale(cli_with_daemon, server):
    server.set_behavior()
    cli_with_daemon.configure(s=server.entry)
    cli_with_daemon("call", "s", "t")
    server.set_behavior(tools=[TOOL_WITH_ERROR])
    cli_with_daemon.configure(s={**server.entry, "args": [*server.entry["args"], "changed"]})
    assert [finding["rule"] for finding in list_findings(cli_with_daemon, exit_code=1)] == ["unknown-type"]
