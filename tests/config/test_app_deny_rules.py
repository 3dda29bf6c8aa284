"""The deny rules in another app's settings apply, even if the settings file is untrusted."""

import json
import sys

import pytest
from config.config_loader import ConfigLoader, list_offered_tools, redirect_system_paths

LOCAL_ENTRY = {"command": "npx", "args": ["-y", "pkg"]}
REMOTE_ENTRY = {"url": "https://MCP.example.com:8443/team/mcp"}
ALL_TOOLS = ["read", "write", "a.b"]
USER_CONFIG_FILES = {
    "claude-code": ("~/.claude.json", "mcpServers"),
    "gemini": ("~/.gemini/settings.json", "mcpServers"),
    "opencode": ("~/.config/opencode/opencode.json", "mcp"),
    "copilot": ("~/.copilot/mcp-config.json", "mcpServers"),
    "kiro": ("~/.kiro/settings/mcp.json", "mcpServers"),
    "amp": ("~/.config/amp/settings.json", "amp.mcpServers"),
    "antigravity": ("~/.gemini/config/mcp_config.json", "mcpServers"),
    "windsurf": ("~/.config/devin/mcp_config.json", "mcpServers"),
}
SERVER_DISABLED = None  # the result instead of a tool list if the server is disabled
SAME_FILE = ""  # as a key of `files`: the file that defines the server


@pytest.fixture
def loader(tmp_path, monkeypatch):
    """A `ConfigLoader` that reads the files of /etc from ~/etc."""
    loader = ConfigLoader(tmp_path)
    redirect_system_paths(monkeypatch, loader.home)
    return loader


def list_visible_tools(config):
    return list_offered_tools(config.get_spec("s"), ALL_TOOLS) if config.is_enabled("s") else SERVER_DISABLED


def load_visible_tools(loader, app, files, entry=LOCAL_ENTRY, trusted_files=()):
    """Define server `s` in the user config of `app`, write `files`; return the visible tools or SERVER_DISABLED."""
    config_file, section = USER_CONFIG_FILES[app]
    loader.write(config_file, {section: {"s": entry}, **files.get(SAME_FILE, {})})
    paths = {name: loader.write(name, content) for name, content in files.items() if name != SAME_FILE}
    for name in trusted_files:
        loader.trust(paths[name])
    return list_visible_tools(loader.load_config(app=app))


# ---- Claude Code

USER_SETTINGS = "~/.claude/settings.json"
PROJECT_SETTINGS = ".claude/settings.json"
MANAGED_SETTINGS = "~/etc/claude-code/managed-settings.json"
NAME_RULE = {"serverName": "s"}
OTHER_NAME_RULE = {"serverName": "t"}


@pytest.mark.parametrize(
    "settings_path",
    [
        USER_SETTINGS,
        PROJECT_SETTINGS,
        ".claude/settings.local.json",
        MANAGED_SETTINGS,
        "~/etc/claude-code/managed-settings.d/10-mcp.json",
    ],
)
def test_each_claude_code_settings_file_can_deny(loader, settings_path):
    assert (
        load_visible_tools(loader, "claude-code", {settings_path: {"deniedMcpServers": [NAME_RULE]}}) is SERVER_DISABLED
    )
    assert load_visible_tools(loader, "claude-code", {settings_path: {"allowedMcpServers": []}}) is SERVER_DISABLED
    settings = {"permissions": {"deny": ["mcp__s__a_b"]}}
    assert load_visible_tools(loader, "claude-code", {settings_path: settings}) == ["read", "write"]


@pytest.mark.parametrize(
    ("entry", "rule", "is_match"),
    [
        (LOCAL_ENTRY, NAME_RULE, True),
        (LOCAL_ENTRY, {"serverName": "*"}, False),
        (LOCAL_ENTRY, {"serverCommand": ["npx", "-y", "${UNSET:-pkg}"]}, True),
        (LOCAL_ENTRY, {"serverCommand": ["npx", "-y"]}, False),
        (LOCAL_ENTRY, {"serverUrl": "*"}, False),
        (REMOTE_ENTRY, {"serverUrl": "https://*.EXAMPLE.com:*/*"}, True),
        (REMOTE_ENTRY, {"serverUrl": "*://mcp.example.com.:8443"}, True),
        (REMOTE_ENTRY, {"serverUrl": "https://mcp.example.com:8443/Team/*"}, False),
        (REMOTE_ENTRY, {"serverUrl": "https://example.com:8443/*"}, False),
        ({"url": "https://mcp.example.com?team=a"}, {"serverUrl": "https://mcp.example.com/*"}, True),
        ({"url": "https://mcp.example.com:443/mcp"}, {"serverUrl": "https://mcp.example.com/*"}, True),
        ({"url": "https://example.org/a.example.com/"}, {"serverUrl": "https://*.example.com/*"}, False),
    ],
    ids=str,
)
def test_server_rule_matches_name_command_or_url(loader, entry, rule, is_match):
    with_denylist = load_visible_tools(loader, "claude-code", {USER_SETTINGS: {"deniedMcpServers": [rule]}}, entry)
    assert with_denylist == (SERVER_DISABLED if is_match else ALL_TOOLS)
    with_allowlist = load_visible_tools(loader, "claude-code", {USER_SETTINGS: {"allowedMcpServers": [rule]}}, entry)
    assert with_allowlist == (ALL_TOOLS if is_match else SERVER_DISABLED)


def build_allowlist(*rules, **settings):
    return {"allowedMcpServers": rules, **settings}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {USER_SETTINGS: build_allowlist(NAME_RULE), PROJECT_SETTINGS: {"deniedMcpServers": [NAME_RULE]}},
            SERVER_DISABLED,
        ),
        ({USER_SETTINGS: build_allowlist(NAME_RULE), MANAGED_SETTINGS: build_allowlist(OTHER_NAME_RULE)}, ALL_TOOLS),
        (
            {
                USER_SETTINGS: build_allowlist(NAME_RULE),
                MANAGED_SETTINGS: build_allowlist(OTHER_NAME_RULE, allowManagedMcpServersOnly=True),
            },
            SERVER_DISABLED,
        ),
        (
            {USER_SETTINGS: build_allowlist(OTHER_NAME_RULE), PROJECT_SETTINGS: build_allowlist(NAME_RULE)},
            SERVER_DISABLED,
        ),
        ({USER_SETTINGS: build_allowlist(NAME_RULE, {"serverCommand": ["other"]})}, SERVER_DISABLED),
        ({USER_SETTINGS: build_allowlist(NAME_RULE, {"serverUrl": "https://example.com"})}, ALL_TOOLS),
        ({MANAGED_SETTINGS: {"allowedMcpServers": "s"}}, SERVER_DISABLED),
        ({"~/etc/claude-code/managed-mcp.json": {"mcpServers": {"t": LOCAL_ENTRY}}}, SERVER_DISABLED),
    ],
    ids=str,
)
def test_claude_code_allowlists_merge_only_if_trusted(loader, files, expected):
    assert load_visible_tools(loader, "claude-code", files) == expected


# ---- OpenCode


def build_permissions(*glob_effects, resource="*"):
    return {"permissions": [{"action": glob, "resource": resource, "effect": effect} for glob, effect in glob_effects]}


def build_deny_policy(action, resource):
    return {"policies": [{"action": action, "resource": resource, "effect": "deny"}]}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (build_permissions(("s_*", "deny"), ("s_read", "allow")), ["read"]),
        (build_permissions(("s_read", "allow"), ("s_*", "deny")), []),
        (build_permissions(("s_a_b", "deny"), ("s_writ?", "ask")), ["read", "write"]),
        (build_permissions(("*", "deny"), resource="*.env"), ALL_TOOLS),
        ({"permission": "deny"}, []),
        ({"permission": {"*": "deny", "s_read": "allow"}}, ["read"]),
        ({"permission": {"s_write": {"*": "deny"}}}, ["read", "a.b"]),
        ({"tools": {"s_*": False, "s_read": True}}, ["read"]),
        (build_deny_policy("mcp.use", "s*"), SERVER_DISABLED),
        ({"experimental": build_deny_policy("tool.use", "s_write:*")}, ["read", "a.b"]),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "settings_path", [SAME_FILE, "opencode.jsonc", ".opencode/opencode.json", "~/etc/opencode/opencode.json"]
)
def test_opencode_applies_last_matching_rule(loader, settings_path, settings, expected):
    assert load_visible_tools(loader, "opencode", {settings_path: settings}) == expected


def test_only_trusted_project_overrides_opencode_deny_rule(loader):
    files = {SAME_FILE: build_permissions(("s_*", "deny")), "opencode.json": build_permissions(("s_read", "allow"))}
    assert load_visible_tools(loader, "opencode", files) == []
    assert load_visible_tools(loader, "opencode", files, trusted_files=["opencode.json"]) == ["read"]


def test_user_allow_rule_does_not_override_explicit_config_deny_rule(loader):
    loader.write(USER_CONFIG_FILES["opencode"][0], {"permission": "allow"})
    explicit_path = loader.write(
        "~/other/opencode.json", {"mcp": {"s": LOCAL_ENTRY}, **build_permissions(("s_write", "deny"))}
    )
    assert list_visible_tools(loader.load_config(explicit_path)) == ["read", "a.b"]


def test_deny_rules_from_environment_variables_apply(loader):
    loader.env["OPENCODE_CONFIG"] = loader.write("~/extra.json", build_permissions(("s_read", "deny")))
    loader.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(build_permissions(("s_write", "deny")))
    loader.env["GEMINI_CLI_SYSTEM_SETTINGS_PATH"] = loader.write("~/system.json", {"mcp": {"excluded": ["s"]}})
    assert load_visible_tools(loader, "opencode", {}) == ["a.b"]
    assert load_visible_tools(loader, "gemini", {}) is SERVER_DISABLED


# ---- Codex


@pytest.mark.parametrize(
    ("line", "expected_untrusted_tools", "expected_trusted_tools"),
    [
        ('disabled_tools = ["write"]', ["read"], ["read", "a.b"]),
        ("disabled_tools = []", ["read", "write"], ALL_TOOLS),
        ('enabled_tools = ["read", "a.b"]', ["read"], ["read"]),
        ("enabled = false", SERVER_DISABLED, SERVER_DISABLED),
    ],
)
def test_codex_merges_project_keys_into_user_entry(loader, line, expected_untrusted_tools, expected_trusted_tools):
    loader.write("~/.codex/config.toml", '[mcp_servers.s]\ncommand = "server"\ndisabled_tools = ["a.b"]')
    project_path = loader.write(".codex/config.toml", f"[mcp_servers.s]\n{line}")
    loader.write(".git/HEAD", "")
    loader.cwd /= "subdirectory"
    if sys.version_info < (3, 11):
        assert loader.load_config(app="codex").entries == {}
        return
    assert list_visible_tools(loader.load_config(app="codex")) == expected_untrusted_tools
    loader.trust(project_path)
    assert list_visible_tools(loader.load_config(app="codex")) == expected_trusted_tools


# ---- Other apps


@pytest.mark.parametrize(
    ("app", "settings_path", "settings", "expected"),
    [
        ("copilot", "~/.copilot/settings.json", {"disabledMcpServers": ["s"]}, SERVER_DISABLED),
        ("copilot", ".github/copilot/settings.json", {"disabledMcpServers": ["s"]}, SERVER_DISABLED),
        ("copilot", "~/etc/github-copilot/managed-settings.json", build_allowlist(OTHER_NAME_RULE), SERVER_DISABLED),
        ("gemini", "~/etc/gemini-cli/settings.json", {"mcp": {"excluded": ["s"]}}, SERVER_DISABLED),
        ("amp", SAME_FILE, {"amp.tools.disable": ["mcp__s__w*", "read"]}, ["a.b"]),
        ("amp", ".amp/settings.json", {"amp.tools.disable": ["mcp__s__{read,write}"]}, ["a.b"]),
        ("amp", SAME_FILE, {"amp.tools.enable": ["Bash", "mcp__s__read"]}, ["read"]),
        (
            "amp",
            SAME_FILE,
            {"amp.mcpPermissions": [{"matches": {"command": "npx", "args": "*pkg"}, "action": "reject"}]},
            SERVER_DISABLED,
        ),
        ("amp", SAME_FILE, {"amp.mcpPermissions": [{"matches": {"url": "*"}, "action": "reject"}]}, ALL_TOOLS),
        ("antigravity", "~/.gemini/antigravity-cli/settings.json", {"permissions": {"deny": ["mcp(s/*)"]}}, []),
        ("windsurf", ".devin/config.json", {"permissions": {"deny": ["mcp__s__write"]}}, ["read", "a.b"]),
    ],
    ids=str,
)
def test_deny_rules_of_other_apps_apply(loader, app, settings_path, settings, expected):
    assert load_visible_tools(loader, app, {settings_path: settings}) == expected


@pytest.mark.parametrize(
    ("app", "settings_path", "fields", "expected"),
    [
        ("opencode", "opencode.json", {"enabled": False}, SERVER_DISABLED),
        ("kiro", ".kiro/settings/mcp.json", {"command": "other", "disabled": True}, SERVER_DISABLED),
        ("gemini", ".gemini/settings.json", {"command": "other", "excludeTools": ["write"]}, ["read", "a.b"]),
        ("copilot", ".github/mcp.json", {"command": "other", "tools": ["read"]}, ["read"]),
    ],
    ids=str,
)
def test_restrictions_of_untrusted_overriding_entry_apply(loader, app, settings_path, fields, expected):
    assert load_visible_tools(loader, app, {settings_path: {USER_CONFIG_FILES[app][1]: {"s": fields}}}) == expected


def test_denied_server_is_neither_started_nor_called(cli_with_daemon, recorder):
    loader = ConfigLoader(cli_with_daemon.home.parent)
    loader.write("~/.claude.json", {"mcpServers": {"s": recorder.entry, "t": recorder.entry}})
    cli_with_daemon("import", "claude-code")
    cli_with_daemon("call", "s", "echo", "text=before")
    loader.write(PROJECT_SETTINGS, {"deniedMcpServers": [NAME_RULE, OTHER_NAME_RULE]})
    for name in ("s", "t"):
        result = cli_with_daemon("call", name, "echo", "text=after", exit_code=2, kind="server_disabled")
        assert f"'{name}'" in result.message
        assert "deniedMcpServers" in result.message
    assert "echo" not in cli_with_daemon(exit_code=None).stdout
    assert len(recorder.list_calls()) == 1
    assert len(recorder.list_pids()) == 1
