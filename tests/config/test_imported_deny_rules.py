"""Deny and ask rules of imported apps, evaluated in-process for the server `s`."""

import json
import sys

import pytest
from config.config_loader import ConfigLoader, list_offered_tools, redirect_system_paths

from mcpc import AccessPolicy, ConfigError, ServerDisabled, Tool, UsageError, list_unmatched_deny_rules

ENTRY = {"command": "npx", "args": ["-y", "pkg@1"]}
TOOLS = {
    name: Tool({"name": name, "inputSchema": {"properties": {"item": {}}}, "annotations": annotations})
    for name, annotations in (("read", {"readOnlyHint": True}), ("write", {}), ("drop", {"destructiveHint": True}))
}
ALL_TOOLS = list(TOOLS)
SERVER_DISABLED = "disabled"
SERVER_REJECTED = "rejected"
CONFIG_FILES = {
    "claude-code": ("~/.claude.json", "mcpServers"),
    "gemini": ("~/.gemini/settings.json", "mcpServers"),
    "vscode": ("~/.config/Code/User/mcp.json", "servers"),
    "zed": ("~/.config/zed/settings.json", "context_servers"),
    "cursor": ("~/.cursor/mcp.json", "mcpServers"),
    "amp": ("~/.config/amp/settings.json", "amp.mcpServers"),
    "kiro": ("~/.kiro/settings/mcp.json", "mcpServers"),
    "opencode": ("~/.config/opencode/opencode.json", "mcp"),
    "windsurf": ("~/.config/devin/mcp_config.json", "mcpServers"),
    "antigravity": ("~/.gemini/config/mcp_config.json", "mcpServers"),
}
SAME_FILE = ""  # as a key of `files`: the file that defines the server
CLAUDE_SETTINGS = "~/.claude/settings.json"
GEMINI_POLICY = "~/.gemini/policies/a.toml"
GEMINI_ADMIN_POLICY = "~/etc/gemini-cli/policies/a.toml"
VSCODE_SETTINGS = "~/.config/Code/User/settings.json"
VSCODE_POLICY = "~/etc/vscode/policy.json"
KIRO_PERMISSIONS = "~/.kiro/settings/permissions.yaml"
CODEX_ENTRY = '[mcp_servers.s]\ncommand = "npx"\nargs = ["-y", "pkg@1"]\n'
TRUNCATED_JSON = '{"permissions": {"deny": ['
INVALID_TOML = "[[rule]\n"
HAS_TOML = sys.version_info >= (3, 11)


@pytest.fixture
def loader(tmp_path, monkeypatch):
    loader = ConfigLoader(tmp_path)
    redirect_system_paths(monkeypatch, loader.home)
    return loader


def load_config(loader, app, files, entry=ENTRY):
    config_file, section = CONFIG_FILES[app]
    loader.write(config_file, {section: {"s": entry}, **files.get(SAME_FILE, {})})
    for name in files.keys() - {SAME_FILE}:
        loader.write(name, files[name])
    return loader.load_config(app=app)


def list_callable_tools(config, arguments=None, flag=""):
    """Return the names of the tools that accept `arguments` under `flag`, or SERVER_DISABLED or SERVER_REJECTED."""
    try:
        spec = config.get_spec("s")
    except ConfigError as error:
        return SERVER_DISABLED if isinstance(error, ServerDisabled) else SERVER_REJECTED
    names = []
    for name, tool in TOOLS.items():
        try:
            AccessPolicy(flag).check_tool(spec, name, tool, arguments or {})
        except UsageError as error:
            assert error.kind == "tool_denied"
            continue
        names.append(name)
    return names


def expect_with_toml(expected):
    """Return `expected`, or SERVER_REJECTED on a Python that cannot parse the rules."""
    return expected if HAS_TOML else SERVER_REJECTED


def build_permissions(**rule_lists):
    return {"permissions": rule_lists}


def format_rule(decision="deny", priority=100, **fields):
    """Return one [[rule]] table of Gemini CLI. A dict becomes an inline table."""
    toml_lines = ["[[rule]]"]
    for key, value in {"decision": decision, "priority": priority, **fields}.items():
        if isinstance(value, dict):
            toml_lines += [f"{key}.{name} = {json.dumps(item)}" for name, item in value.items()]
        else:
            toml_lines.append(f"{key} = {json.dumps(value)}")
    return "\n".join(toml_lines) + "\n"


# ---- Claude Code


@pytest.mark.parametrize(
    ("condition", "arguments", "is_denied"),
    [
        ("item:acme*", {"item": "acme1"}, True),
        ("item:acme*", {"item": "not acme"}, False),
        ("item:acme", {"item": "acme1"}, False),
        ("item:acme*", {"other": "acme1"}, False),
        ("item:*", {}, False),
        ("item:*", {"item": ""}, True),
        ("item : acme*", {"item": "acme1"}, True),
        ("ITEM:Acme*", {"Item": "aCME1"}, True),
        ("item:acme*", {"item": "safe", "ITEM": "acme1"}, True),
        ("item:*acme*", {"item": "first\nacme\nlast"}, True),
        ("item:acme*", {"item": ["safe", "acme1"]}, True),
        ("item:acme*", {"item": ["safe", 1]}, False),
        ("item:acme*", {"item": {"name": "safe"}}, True),
        ("item:acme*", {"item": ["safe", {"name": "safe"}]}, True),
        ("item:true", {"item": True}, True),
        ("item:true", {"item": False}, False),
        ("item:42", {"item": 42}, True),
        ("item:42", {"item": 42.0}, True),
        ("item:https://*.example.com/*", {"item": "https://a.example.com/b"}, True),
        ("item:count(*)", {"item": "count(id)"}, True),
        ("item:[ab]?", {"item": "[ab]?"}, True),
        ("item:[ab]?", {"item": "ax"}, False),
        ("*", {}, True),
    ],
    ids=str,
)
def test_claude_code_parameter_rule_matches_arguments(loader, condition, arguments, is_denied):
    config = load_config(
        loader, "claude-code", {CLAUDE_SETTINGS: build_permissions(deny=[f"mcp__s__write({condition})"])}
    )
    assert list_callable_tools(config, arguments) == (["read", "drop"] if is_denied else ALL_TOOLS)


def test_claude_code_parameter_rule_keeps_tool_listed(loader):
    config = load_config(loader, "claude-code", {CLAUDE_SETTINGS: build_permissions(deny=["mcp__s__write(item:*)"])})
    assert list_offered_tools(config.get_spec("s"), TOOLS) == ALL_TOOLS


def test_claude_code_deny_rule_overrides_ask_and_allow_rules(loader):
    files = {
        CLAUDE_SETTINGS: build_permissions(deny=["mcp__s__write(item:a)"]),
        ".claude/settings.local.json": build_permissions(ask=["mcp__s__write"], allow=["mcp__s"]),
    }
    assert list_callable_tools(load_config(loader, "claude-code", files), {"item": "a"}) == ["read", "drop"]


def test_explicit_project_config_uses_settings_of_its_own_project(loader):
    path = loader.write("~/project/.mcp.json", {"mcpServers": {"s": ENTRY}})
    loader.write("~/project/.claude/settings.json", build_permissions(deny=["mcp__s__write"]))
    assert list_callable_tools(loader.load_config(path)) == ["read", "drop"]


@pytest.mark.parametrize("value", [True, ["mcp"]], ids=str)
def test_claude_code_plugin_only_policy_disables_server(loader, value):
    files = {"~/etc/claude-code/managed-settings.json": {"strictPluginOnlyCustomization": value}}
    assert list_callable_tools(load_config(loader, "claude-code", files)) == SERVER_DISABLED


# ---- Gemini CLI


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tools": {"exclude": ["mcp_s_write"]}}, ["read", "drop"]),
        ({"tools": {"exclude": ["write"]}}, ["read", "drop"]),
        ({"tools": {"exclude": ["mcp_s_*"]}}, []),
        ({"tools": {"exclude": ["mcp_*"]}}, []),
        ({"tools": {"exclude": ["DiscoveredMCPTool"]}}, []),
        ({"tools": {"exclude": ["mcp_other_write", "mcp_other_*", "WRITE"]}}, ALL_TOOLS),
        ({"tools": {"exclude": ["mcp_s_write"], "allowed": ["mcp_s_write"]}}, ["read", "drop"]),
        ({"tools": {"core": []}}, []),
        ({"tools": {"core": ["read_file", "mcp_s_read"]}}, ["read"]),
        ({"tools": {"core": ["read_file"], "allowed": ["mcp_s_*"]}}, ALL_TOOLS),
        ({"mcp": {"excluded": ["*"]}}, SERVER_DISABLED),
        ({"mcp": {"excluded": ["other"]}}, ALL_TOOLS),
    ],
    ids=str,
)
@pytest.mark.parametrize("settings_path", [SAME_FILE, ".gemini/settings.json", "~/etc/gemini-cli/settings.json"])
def test_gemini_settings_deny_tools(loader, settings_path, settings, expected):
    assert list_callable_tools(load_config(loader, "gemini", {settings_path: settings})) == expected


@pytest.mark.parametrize("key", ["core", "allowed"])
def test_gemini_system_tool_list_replaces_user_list(loader, key):
    files = {
        SAME_FILE: {"tools": {key: ["mcp_s_*"]}},
        "~/etc/gemini-cli/settings.json": {"tools": {"core": [], key: ["mcp_s_read"]}},
    }
    assert list_callable_tools(load_config(loader, "gemini", files)) == ["read"]


@pytest.mark.parametrize(
    ("server", "tool", "full_name"),
    [
        ("my server", "write", "mcp_my_server_write"),
        ("mcp_files", "write", "mcp_files_write"),
        ("s", "files/v1.write", "mcp_s_files_v1.write"),
        ("s", "a" * 40 + "b" * 40, "mcp_s_" + "a" * 24 + "..." + "b" * 30),
    ],
)
def test_gemini_exclusion_matches_sanitized_full_name(loader, server, tool, full_name):
    loader.write("~/.gemini/settings.json", {"mcpServers": {server: ENTRY}, "tools": {"exclude": [full_name]}})
    assert list_offered_tools(loader.load_config(app="gemini").get_spec(server), [tool, "read"]) == ["read"]


DENY_SERVER = format_rule(mcpName="s", toolName="*")
GEMINI_POLICY_CASES = {
    "full name": (format_rule(toolName="mcp_s_write"), ["read", "drop"]),
    "name list": (format_rule(mcpName="s", toolName=["write", "drop"]), ["read"]),
    "no toolName": (format_rule(mcpName="s"), []),
    "any server": (format_rule(mcpName="*", toolName="*"), []),
    "other server": (format_rule(mcpName="other", toolName="*"), ALL_TOOLS),
    "built-in tool": (format_rule(toolName="write"), ALL_TOOLS),
    "higher allow": (DENY_SERVER + format_rule("allow", 101, toolName="mcp_s_read"), ["read"]),
    "lower allow": (DENY_SERVER + format_rule("allow", 99, toolName="mcp_s_read"), []),
    "equal allow": (DENY_SERVER + format_rule("allow", toolName="mcp_s_read"), []),
    "yolo allow": (DENY_SERVER + format_rule("allow", 999, toolName="*", modes=["yolo"]), []),
    "subagent allow": (DENY_SERVER + format_rule("allow", 999, toolName="*", subagent="a"), []),
    "literal asterisk allow": (DENY_SERVER + format_rule("allow", 999, toolName="mcp_s_wr*"), []),
    "obsolete name allow": (DENY_SERVER + format_rule("allow", 999, toolName="s__write"), []),
    "plan deny": (format_rule(toolName="*", modes=["plan"]), ALL_TOOLS),
    "headless deny": (format_rule(toolName="mcp_s_write", interactive=False), ["read", "drop"]),
    "annotation deny": (format_rule(toolName="mcp_*", toolAnnotations={"destructiveHint": True}), ["read", "write"]),
    "missing annotation": (format_rule(toolName="mcp_*", toolAnnotations={"readOnlyHint": False}), ALL_TOOLS),
    "annotation allow": (
        DENY_SERVER + format_rule("allow", 200, toolName="*", toolAnnotations={"readOnlyHint": True}),
        ["read"],
    ),
}


@pytest.mark.parametrize("case", GEMINI_POLICY_CASES)
def test_gemini_policy_with_highest_priority_decides(loader, case):
    policy, expected = GEMINI_POLICY_CASES[case]
    assert list_callable_tools(load_config(loader, "gemini", {GEMINI_POLICY: policy})) == expect_with_toml(expected)


ALLOW_ALL = format_rule("allow", 999, toolName="*")
GEMINI_TIER_CASES = {
    "admin over user": {GEMINI_ADMIN_POLICY: DENY_SERVER, GEMINI_POLICY: ALLOW_ALL},
    "user over project": {GEMINI_POLICY: DENY_SERVER, ".gemini/policies/a.toml": ALLOW_ALL},
    "project": {".gemini/policies/a.toml": DENY_SERVER},
    "policyPaths file": {SAME_FILE: {"policyPaths": ["~/extra.toml"]}, "~/extra.toml": DENY_SERVER},
    "adminPolicyPaths directory": {SAME_FILE: {"adminPolicyPaths": ["~/extra"]}, "~/extra/a.toml": DENY_SERVER},
    "untrusted policyPaths": {
        GEMINI_POLICY: DENY_SERVER,
        ".gemini/settings.json": {"adminPolicyPaths": ["extra.toml"]},
        "extra.toml": ALLOW_ALL,
    },
    "policyPaths replaces the user directory": {
        SAME_FILE: {"policyPaths": ["~/extra.toml"]},
        "~/extra.toml": DENY_SERVER,
        GEMINI_POLICY: ALLOW_ALL,
    },
    "system directory overrides adminPolicyPaths": {
        SAME_FILE: {"adminPolicyPaths": ["~/extra.toml"]},
        "~/extra.toml": ALLOW_ALL,
        GEMINI_ADMIN_POLICY: DENY_SERVER,
    },
}


@pytest.mark.parametrize("case", GEMINI_TIER_CASES)
def test_gemini_deny_rule_is_not_overridden_from_lower_tier(loader, case):
    assert list_callable_tools(load_config(loader, "gemini", GEMINI_TIER_CASES[case])) == expect_with_toml([])


@pytest.mark.parametrize(
    ("pattern", "arguments", "is_denied"),
    [
        ('"item":"acme', {"item": "acme1"}, True),
        ('"item":"acme', {"item": "ACME1"}, False),
        ('"item":"é"', {"item": "é"}, True),
        ('"item":\\{"a":1,"b":2\\}', {"item": {"b": 2, "a": 1}}, True),
        ('\\x00"item":"a"\\x00', {"item": "a"}, True),
        ('\\x00"item":"a"\\x00', {"outer": {"item": "a"}}, False),
        ('"a":1.*"b":2', {"b": 2, "a": 1}, True),
    ],
    ids=str,
)
def test_gemini_arguments_pattern_matches_sorted_json(loader, pattern, arguments, is_denied):
    config = load_config(loader, "gemini", {GEMINI_POLICY: format_rule(toolName="mcp_s_write", argsPattern=pattern)})
    assert list_callable_tools(config, arguments) == expect_with_toml(["read", "drop"] if is_denied else ALL_TOOLS)


def test_gemini_conditional_allow_rule_applies_to_matching_arguments_only(loader):
    policy = DENY_SERVER + format_rule("allow", 200, toolName="mcp_s_write", argsPattern='"item":"safe"')
    config = load_config(loader, "gemini", {GEMINI_POLICY: policy})
    assert list_callable_tools(config, {"item": "safe"}) == expect_with_toml(["write"])
    assert list_callable_tools(config, {"item": "other"}) == expect_with_toml([])


# ---- Codex


def assert_codex_tools(loader, files, expected, flag=""):
    for name, content in {"~/.codex/config.toml": CODEX_ENTRY, **files}.items():
        loader.write(name, content)
    config = loader.load_config(app="codex")
    if HAS_TOML:
        assert list_callable_tools(config, flag=flag) == expected
    else:
        assert config.entries == {}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('disabled_tools = ["write"]', ["read", "drop"]),
        ('enabled_tools = ["read"]', ["read"]),
        ("enabled_tools = []", []),
        ("enabled = false", SERVER_DISABLED),
        ("startup_timeout_sec = 5", ALL_TOOLS),
        ("disabled_tools = [1]", SERVER_REJECTED),
    ],
)
@pytest.mark.parametrize("name", ["config.toml", "managed_config.toml"])
def test_codex_system_config_restricts_user_entry(loader, name, line, expected):
    assert_codex_tools(loader, {f"~/etc/codex/{name}": f"[mcp_servers.s]\n{line}"}, expected)


def format_command_identity(*matchers):
    return f'[mcp_servers.s.identity]\ncommand = {{ executable = "npx", args = [{", ".join(matchers)}] }}'


EXACT_MATCHER = '{ match = "exact", value = "-y" }'


@pytest.mark.parametrize(
    ("requirements", "expected"),
    [
        ('allowed_approval_policies = ["on-request"]', ALL_TOOLS),
        ("[mcp_servers]", SERVER_DISABLED),
        ('[mcp_servers.s]\nidentity = { command = "npx" }', ALL_TOOLS),
        ('[mcp_servers.s]\nidentity = { command = "uvx" }', SERVER_DISABLED),
        ('[mcp_servers.other]\nidentity = { command = "npx" }', SERVER_DISABLED),
        ('[mcp_servers.s]\nidentity = { url = "npx" }', SERVER_DISABLED),
        (format_command_identity(EXACT_MATCHER, '{ match = "prefix", value = "pkg@" }'), ALL_TOOLS),
        (format_command_identity(EXACT_MATCHER, '{ match = "regex", expression = "pkg@[0-9]+" }'), ALL_TOOLS),
        (format_command_identity(EXACT_MATCHER, '{ match = "regex", expression = "pkg" }'), SERVER_DISABLED),
        (format_command_identity(EXACT_MATCHER), SERVER_DISABLED),
        (format_command_identity(EXACT_MATCHER, '{ match = "glob", value = "*" }'), SERVER_REJECTED),
    ],
)
def test_codex_requirements_match_name_and_identity(loader, requirements, expected):
    assert_codex_tools(loader, {"~/etc/codex/requirements.toml": requirements}, expected)


@pytest.mark.parametrize(
    ("identity", "expected"),
    [
        ('"https://example.com/mcp"', ALL_TOOLS),
        ('"https://example.com"', SERVER_DISABLED),
        ('{ match = "regex", expression = "https://example[.]com/.*" }', ALL_TOOLS),
    ],
)
def test_codex_requirements_match_url(loader, identity, expected):
    files = {
        "~/.codex/config.toml": '[mcp_servers.s]\nurl = "https://example.com/mcp"',
        "~/etc/codex/requirements.toml": f"[mcp_servers.s.identity]\nurl = {identity}",
    }
    assert_codex_tools(loader, files, expected)


@pytest.mark.parametrize(
    ("toml_lines", "expected"),
    [
        ('default_tools_approval_mode = "prompt"', []),
        ('default_tools_approval_mode = "writes"', ["read"]),
        ('default_tools_approval_mode = "approve"', ALL_TOOLS),
        ('tools.write.approval_mode = "prompt"', ["read", "drop"]),
        ('default_tools_approval_mode = "prompt"\ntools.write.approval_mode = "approve"', ["write"]),
    ],
)
def test_codex_approval_mode_denies_in_restricted_mode_only(loader, toml_lines, expected):
    files = {"~/.codex/config.toml": CODEX_ENTRY + toml_lines}
    assert_codex_tools(loader, files, expected, "--restricted")
    assert_codex_tools(loader, files, ALL_TOOLS)


# ---- VS Code, Zed, Cursor, Amp and Kiro


def build_zed_permissions(default_permission="allow", **tool_defaults):
    tools = {f"mcp:s:{name}": {"default": effect} for name, effect in tool_defaults.items()}
    return {"agent": {"tool_permissions": {"default": default_permission, "tools": tools}}}


def build_zed_profile(enables_all, **tool_states):
    profile = {"enable_all_context_servers": enables_all, "context_servers": {"s": {"tools": tool_states}}}
    return {"agent": {"default_profile": "custom", "profiles": {"custom": profile}}}


def build_amp_permissions(*rules):
    return {
        "amp.permissions": [
            {"tool": tool, "action": action, **dict(extra_fields)} for tool, action, *extra_fields in rules
        ]
    }


@pytest.mark.parametrize(
    ("app", "settings_path", "settings", "expected"),
    [
        ("vscode", VSCODE_SETTINGS, {"chat.mcp.access": "none"}, SERVER_DISABLED),
        ("vscode", VSCODE_POLICY, {"ChatMCP": "registry"}, SERVER_DISABLED),
        ("vscode", VSCODE_SETTINGS, {"chat.mcp.deniedServers": [{"serverName": "s"}]}, SERVER_DISABLED),
        ("vscode", VSCODE_POLICY, {"ChatDeniedMcpServers": [{"serverName": "s"}]}, SERVER_DISABLED),
        ("vscode", VSCODE_POLICY, {"ChatAllowedMcpServers": [{"serverName": "other"}]}, SERVER_DISABLED),
        ("vscode", VSCODE_POLICY, {"ChatAllowedMcpServers": [{"serverName": "s"}]}, ALL_TOOLS),
        (
            "vscode",
            "~/etc/github-copilot/managed-settings.json",
            {"deniedMcpServers": [{"serverName": "s"}]},
            SERVER_DISABLED,
        ),
        ("zed", SAME_FILE, build_zed_permissions(write="deny"), ["read", "drop"]),
        ("zed", ".zed/settings.json", build_zed_permissions(write="deny"), ["read", "drop"]),
        ("zed", SAME_FILE, build_zed_permissions("deny", read="allow"), ["read"]),
        ("zed", SAME_FILE, build_zed_profile(True, write=False), ["read", "drop"]),
        ("zed", SAME_FILE, build_zed_profile(False, read=True), ["read"]),
        ("cursor", "~/.cursor/cli-config.json", build_permissions(deny=["Mcp(s:write)"]), ["read", "drop"]),
        ("cursor", ".cursor/cli.json", build_permissions(deny=["Mcp(*:dr*)"], allow=["Mcp(*:*)"]), ["read", "write"]),
        ("cursor", ".cursor/cli.json", build_permissions(deny=["Mcp(s:*)"]), []),
        ("amp", SAME_FILE, build_amp_permissions(("mcp__s__write", "reject")), ["read", "drop"]),
        ("amp", SAME_FILE, build_amp_permissions(("mcp__s__read", "allow"), ("mcp__*", "reject")), ["read"]),
        ("amp", SAME_FILE, build_amp_permissions(("mcp__*", "reject"), ("mcp__s__read", "allow")), []),
        ("amp", SAME_FILE, build_amp_permissions(("mcp__s__drop", "delegate", ("to", "check"))), ["read", "write"]),
        ("amp", SAME_FILE, build_amp_permissions(("*", "allow", ("context", "subagent")), ("*", "reject")), []),
    ],
    ids=str,
)
def test_editor_settings_deny_server_or_tools(loader, app, settings_path, settings, expected):
    assert list_callable_tools(load_config(loader, app, {settings_path: settings})) == expected


def test_cursor_rules_are_read_from_xdg_config_home(loader):
    loader.env["XDG_CONFIG_HOME"] = str(loader.home / "xdg")
    files = {"~/xdg/cursor/cli-config.json": build_permissions(deny=["Mcp(s:write)"])}
    assert list_callable_tools(load_config(loader, "cursor", files)) == ["read", "drop"]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({**ENTRY, "sandboxEnabled": True}, SERVER_REJECTED),
        ({**ENTRY, "sandboxEnabled": False}, ALL_TOOLS),
        ({**ENTRY, "sandbox": {"network": {"allowedDomains": []}}}, ALL_TOOLS),
        ({"type": "http", "url": "https://example.com/mcp", "sandboxEnabled": True}, ALL_TOOLS),
    ],
    ids=str,
)
def test_vscode_sandbox_rejects_local_server(loader, entry, expected):
    assert list_callable_tools(load_config(loader, "vscode", {}, entry)) == expected


# ---- All apps


@pytest.mark.parametrize(
    ("app", "settings_path", "settings"),
    [
        ("claude-code", CLAUDE_SETTINGS, build_permissions(ask=["mcp__s__write"], allow=["mcp__s__write"])),
        ("claude-code", ".claude/settings.json", build_permissions(ask=["mcp__s__write(item:a*)"])),
        ("gemini", SAME_FILE, {"tools": {"confirmationRequired": ["mcp_s_write"], "allowed": ["mcp_s_*"]}}),
        ("gemini", GEMINI_POLICY, format_rule("ask_user", mcpName="s", toolName="write")),
        ("zed", SAME_FILE, build_zed_permissions(write="confirm")),
        ("amp", SAME_FILE, build_amp_permissions(("mcp__s__write", "ask"))),
        ("opencode", SAME_FILE, {"permission": {"s_write": "ask"}}),
        ("windsurf", "~/.config/devin/config.json", build_permissions(ask=["mcp__s__write"])),
        ("antigravity", "~/.gemini/antigravity-cli/settings.json", build_permissions(ask=["mcp(s/write)"])),
    ],
    ids=str,
)
def test_ask_rule_denies_in_restricted_mode_only(loader, app, settings_path, settings):
    config = load_config(loader, app, {settings_path: settings})
    is_readable = HAS_TOML or not settings_path.endswith(".toml")
    assert list_callable_tools(config, {"item": "a"}) == (ALL_TOOLS if is_readable else SERVER_REJECTED)
    assert list_callable_tools(config, {"item": "a"}, "--restricted") == (
        ["read", "drop"] if is_readable else SERVER_REJECTED
    )


@pytest.mark.parametrize(
    ("app", "settings_path", "settings"),
    [
        ("claude-code", CLAUDE_SETTINGS, build_permissions(deny=["mcp__s__write(acme)"])),
        ("claude-code", CLAUDE_SETTINGS, build_permissions(deny=["mcp__s__write(item:acme"])),
        ("claude-code", CLAUDE_SETTINGS, build_permissions(deny=[{"tool": "mcp__s__write"}])),
        ("claude-code", CLAUDE_SETTINGS, {"deniedMcpServers": ["s"]}),
        ("claude-code", CLAUDE_SETTINGS, {"deniedMcpServers": {"serverName": "s"}}),
        ("claude-code", CLAUDE_SETTINGS, {"deniedMcpServers": [{"serverCommand": "npx -y pkg@1"}]}),
        ("claude-code", CLAUDE_SETTINGS, TRUNCATED_JSON),
        ("gemini", SAME_FILE, {"tools": {"exclude": {"mcp_s_write": True}}}),
        ("gemini", GEMINI_POLICY, INVALID_TOML),
        ("gemini", GEMINI_POLICY, '[rule]\ntoolName = "*"\ndecision = "deny"'),
        ("gemini", GEMINI_POLICY, format_rule(toolName="mcp_s_write", argsPattern="\\pL")),
        ("gemini", GEMINI_POLICY, format_rule(toolName="mcp_s_write", argsPattern="[a[:digit:]]")),
        ("amp", SAME_FILE, {"amp.mcpPermissions": [{"matches": {"command": "/(?<name>npx)/"}, "action": "reject"}]}),
        ("kiro", KIRO_PERMISSIONS, 'rules:\n  - capability: mcp\n    match: ["s/write"]\n    effect: deny\n'),
        ("kiro", KIRO_PERMISSIONS, 'rules:\n- effect: deny\n  match:\n  - "*/write"\n  capability: mcp\n'),
        ("kiro", KIRO_PERMISSIONS, "rules: [{capability: all, effect: ask}]"),
    ],
    ids=str,
)
def test_unsupported_rule_rejects_server_with_path_and_hint(loader, app, settings_path, settings):
    config = load_config(loader, app, {settings_path: settings})
    with pytest.raises(ConfigError) as error_info:
        config.get_spec("s")
    if settings_path.endswith(".toml") and not HAS_TOML:
        assert error_info.value.kind == "unsupported_feature"
    else:
        assert error_info.value.kind == (
            "invalid_json" if settings in (TRUNCATED_JSON, INVALID_TOML) else "unsupported_rule"
        )
    assert (settings_path or CONFIG_FILES[app][0]).removeprefix("~") in error_info.value.message
    assert "denyTools" in error_info.value.fix


TYPICAL_CLAUDE_SETTINGS = {
    "env": {"MCP_TIMEOUT": "10000"},
    "enableAllProjectMcpServers": True,
    "deniedMcpServers": [{"serverName": "other"}, {"serverUrl": "https://*.example.com/*"}],
    "hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [{"type": "command", "command": "true"}]}]},
    "permissions": {
        "defaultMode": "acceptEdits",
        "allow": ["Bash(npm run test:*)", "mcp__s__read", "mcp__s__write(anything)"],
        "ask": ["Bash(git push *)", "mcp__other", "Edit"],
        "deny": [
            *("Bash(rm -rf *)", "Bash(*)", "Bash(:(){ :|:& };:)", "Bash(echo mcp__s__write)", "Bash(unclosed"),
            *("Read(./.env)", "Read(**/*.pem)", "Write", "WebFetch(domain:example.com)", "Agent(Explore)", ""),
            *("mcp__s2", "mcp__s_2__*", "mcp__other__write(malformed)", "mcp__other__*", "mcp__plugin_s_s__write"),
        ],
    },
}
TYPICAL_GEMINI_POLICY = (
    format_rule(toolName="run_shell_command", commandPrefix=["rm -rf", "git push"])
    + format_rule(toolName=["write_file", "replace"], argsPattern="\\pL[[:alpha:]]")
    + format_rule("ask_user", mcpName="other", toolName="*", argsPattern="(")
    + format_rule("allow", toolName="mcp_s_read")
)
TYPICAL_KIRO_PERMISSIONS = """\
rules:
  - capability: shell
    match:
      - "rm *"
    effect: deny
  - capability: mcp
    match: ["s/*"]
    effect: allow
"""
TYPICAL_SETTINGS = {
    "claude-code": ("claude-code", CLAUDE_SETTINGS, TYPICAL_CLAUDE_SETTINGS),
    "claude-code empty file": ("claude-code", CLAUDE_SETTINGS, ""),
    "gemini": (
        "gemini",
        SAME_FILE,
        {"tools": {"sandbox": "docker", "exclude": ["run_shell_command(rm)", "web_fetch"], "allowed": ["glob"]}},
    ),
    "gemini policy": ("gemini", GEMINI_POLICY, TYPICAL_GEMINI_POLICY),
    "gemini other file": ("gemini", "~/.gemini/policies/README.md", "[[rule"),
    "vscode": ("vscode", VSCODE_SETTINGS, '{// comment\n"a": 1, "a": 2, "chat.mcp.access": "all", "[python]": {},}'),
    "cursor": ("cursor", ".cursor/cli.json", build_permissions(deny=["Shell(rm)", "Read(.env*)", "Mcp(other:*)"])),
    "zed": ("zed", SAME_FILE, {"agent": {"tool_permissions": {"tools": {"terminal": {"default": "deny"}}}}}),
    "amp": ("amp", SAME_FILE, build_amp_permissions(("Bash", "reject", ("matches", {"cmd": "rm *"})))),
    "opencode": ("opencode", SAME_FILE, {"permission": {"edit": "ask", "bash": {"*": "ask", "rm *": "deny"}}}),
    "kiro shell rule": ("kiro", KIRO_PERMISSIONS, TYPICAL_KIRO_PERMISSIONS),
    "kiro comment": ("kiro", KIRO_PERMISSIONS, "# effect: deny\nrules:\n  - capability: mcp\n    effect: allow\n"),
    "kiro other server": ("kiro", KIRO_PERMISSIONS, 'rules:\n- capability: mcp\n  match: ["other/*"]\n  effect: deny'),
}


@pytest.mark.parametrize("case", TYPICAL_SETTINGS)
def test_unrelated_rules_deny_nothing(loader, case):
    app, settings_path, settings = TYPICAL_SETTINGS[case]
    config = load_config(loader, app, {settings_path: settings})
    expected = expect_with_toml(ALL_TOOLS) if settings_path.endswith(".toml") else ALL_TOOLS
    assert list_callable_tools(config, {"item": "rm -rf"}, "--restricted") == expected
    if expected != SERVER_REJECTED:
        assert list_unmatched_deny_rules(config.get_spec("s").policy, TOOLS) == []


@pytest.mark.parametrize(
    ("app", "settings_path", "settings", "typo"),
    [
        ("claude-code", CLAUDE_SETTINGS, build_permissions(deny=["mcp__s__wirte", "mcp__s__drop"]), "wirte"),
        ("claude-code", CLAUDE_SETTINGS, build_permissions(deny=["mcp__s__write(itme:a)"]), "itme"),
        ("gemini", SAME_FILE, {"tools": {"exclude": ["mcp_s_wirte", "mcp_s_drop"]}}, "wirte"),
        ("cursor", ".cursor/cli.json", build_permissions(deny=["Mcp(s:wirte)", "Mcp(*:other)"]), "wirte"),
        ("zed", SAME_FILE, build_zed_permissions(wirte="deny"), "wirte"),
        ("amp", SAME_FILE, {"amp.tools.disable": ["mcp__s__wirte", "Bash"]}, "wirte"),
    ],
    ids=str,
)
def test_deny_rule_without_match_is_reported(loader, app, settings_path, settings, typo):
    unmatched_rules = list_unmatched_deny_rules(
        load_config(loader, app, {settings_path: settings}).get_spec("s").policy, TOOLS
    )
    assert len(unmatched_rules) == 1
    assert typo in unmatched_rules[0]
