"""The locations and formats of other apps' config files. tests/interop/test_dialects.py uses a real server."""

import json
import re
import sys

import pytest
from config.config_loader import ConfigLoader, list_offered_tools

from mcpc import APP_DIALECTS_BY_NAME, CONFIG_KEY_PATTERN, ConfigError

ENTRY = {"command": "server"}
URL = "http://127.0.0.1:1/mcp"


@pytest.fixture
def loader(tmp_path):
    return ConfigLoader(tmp_path)


@pytest.mark.parametrize(
    ("config_path", "content", "dialect"),
    [
        ("a.json", {"mcpServers": {"s": ENTRY}}, "mcpc"),
        ("mcp_servers.json", {"mcpServers": {"s": {**ENTRY, "excludeTools": []}}}, "mcpc"),
        ("a.json", {"mcpServers": {"s": {"httpUrl": URL}}}, "gemini"),
        ("a.json", {"mcpServers": {"s": ENTRY}, "projects": {}}, "claude-code"),
        ("claude_desktop_config.json", {"mcpServers": {"s": ENTRY}}, "claude-desktop"),
        ("a.json", {"servers": {"s": ENTRY}}, "vscode"),
        ("settings.json", {"mcp": {"servers": {"s": ENTRY}}}, "vscode"),
        ("a.json", {"mcp": {"s": {"type": "local", "command": ["x"]}}}, "opencode"),
        ("a.json", {"mcp": {"servers": {"s": {"type": "remote", "url": URL}}}}, "opencode"),
        ("a.json", {"context_servers": {"s": ENTRY}}, "zed"),
        (".roo/mcp.json", {"mcpServers": {"s": ENTRY}}, "roo"),
        ("a.json", {"amp.mcpServers": {"s": ENTRY}}, "amp"),
        (".github/mcp.json", {"s": ENTRY}, "copilot"),
        (".kiro/settings/mcp.json", {"mcpServers": {"s": ENTRY}}, "kiro"),
        (".agents/mcp_config.json", {"mcpServers": {"s": ENTRY}}, "antigravity"),
        (".devin/mcp_config.json", {"mcpServers": {"s": ENTRY}}, "windsurf"),
    ],
)
def test_dialect_is_inferred_from_path_then_from_keys(loader, config_path, content, dialect):
    assert loader.load_config(loader.write(config_path, content)).entries["s"].source.dialect.name == dialect


@pytest.mark.parametrize(
    ("app", "variable", "config_path", "section"),
    [
        ("claude-code", "CLAUDE_CONFIG_DIR", ".claude.json", "mcpServers"),
        ("gemini", "GEMINI_CLI_HOME", ".gemini/settings.json", "mcpServers"),
        ("opencode", "XDG_CONFIG_HOME", "opencode/opencode.jsonc", "mcp"),
        ("opencode", "OPENCODE_CONFIG_DIR", "opencode.json", "mcp"),
        ("mcporter", "XDG_CONFIG_HOME", "mcporter/mcporter.json", "mcpServers"),
        ("zed", "XDG_CONFIG_HOME", "zed/settings.json", "context_servers"),
        ("copilot", "COPILOT_HOME", "mcp-config.json", "mcpServers"),
        ("kiro", "KIRO_HOME", "settings/mcp.json", "mcpServers"),
        ("amp", "XDG_CONFIG_HOME", "amp/settings.jsonc", "amp.mcpServers"),
        ("windsurf", "XDG_CONFIG_HOME", "devin/mcp_config.json", "mcpServers"),
    ],
)
def test_app_variable_relocates_config_file(loader, app, variable, config_path, section):
    loader.write(f"~/relocated/{config_path}", {section: {"s": ENTRY}})
    assert loader.load_config(app=app).list_enabled_names() == []
    loader.env[variable] = str(loader.home / "relocated")
    assert loader.load_config(app=app).list_enabled_names() == ["s"]


@pytest.mark.parametrize(
    ("app", "current_file", "legacy_file"),
    [
        ("windsurf", "~/.config/devin/mcp_config.json", "~/.codeium/windsurf/mcp_config.json"),
        ("antigravity", "~/.gemini/config/mcp_config.json", "~/.gemini/antigravity/mcp_config.json"),
    ],
)
def test_current_config_path_overrides_legacy_path(loader, app, current_file, legacy_file):
    loader.write(current_file, {"mcpServers": {"s": {"command": "new"}}})
    loader.write(legacy_file, {"mcpServers": {"s": ENTRY, "t": ENTRY}})
    config = loader.load_config(app=app)
    assert config.list_enabled_names() == ["s", "t"]
    assert config.get_spec("s").argv == ("new",)


@pytest.mark.parametrize(
    ("config_path", "section", "timeout", "expected_seconds"),
    [
        ("a.json", "mcpServers", 2.5, 2.5),
        ("a.json", "mcpServers", "45", 45),
        (".mcp.json", "mcpServers", 2500, 2.5),
        (".mcp.json", "mcpServers", 60, None),  # Claude Code ignores a timeout under 1 s
        (".gemini/settings.json", "mcpServers", 2500, 2.5),
        ("opencode.json", "mcp", 2500, 2.5),
        (".zed/settings.json", "context_servers", 90, 90),
        (".roo/mcp.json", "mcpServers", 90, 90),
        ("~/.copilot/mcp-config.json", "mcpServers", 2500, 2.5),
        (".kiro/settings/mcp.json", "mcpServers", 2500, 2.5),
    ],
)
def test_timeout_uses_unit_of_app(loader, config_path, section, timeout, expected_seconds):
    assert loader.load_spec(config_path, {**ENTRY, "timeout": timeout}, section).policy.timeout == expected_seconds


@pytest.mark.parametrize("gemini_fields", [{"trust": True}, {"includeTools": ["a"]}])
def test_gemini_key_does_not_convert_short_timeout_to_milliseconds(loader, gemini_fields):
    assert loader.load_spec("a.json", {**ENTRY, **gemini_fields, "timeout": 30}).policy.timeout == 30


def test_trust_key_does_not_convert_long_timeout_to_milliseconds(loader):
    assert loader.load_spec("a.json", {**ENTRY, "trust": True, "timeout": 3600}).policy.timeout == 3600


@pytest.mark.parametrize(("timeout", "expected_seconds"), [(90, 90), (0, None), (-1, 3600)])
def test_antigravity_timeout_seconds_is_read(loader, timeout, expected_seconds):
    assert (
        loader.load_spec(".agents/mcp_config.json", {**ENTRY, "timeoutSeconds": timeout}).policy.timeout
        == expected_seconds
    )


def test_defaults_match_manual(loader):
    spec = loader.load_spec("a.json", ENTRY)
    assert spec.policy.timeout is None
    assert spec.policy.startup_timeout == 300
    assert spec.protocol_version == "auto"
    assert spec.policy.idle_timeout is None  # the default depends on whether the instance is stateful


def test_opencode_servers_section_is_read(loader):
    entry = {"type": "local", "command": ["x"], "protocol": "legacy", "timeout": {"startup": 9000, "execution": 4000}}
    config = loader.load_config(
        loader.write("opencode.json", {"mcp": {"servers": {"s": entry, "t": {**entry, "disabled": True}}}})
    )
    spec = config.get_spec("s")
    assert spec.policy.startup_timeout == 9
    assert spec.policy.timeout == 4
    assert spec.protocol_version == "legacy"
    assert config.list_enabled_names() == ["s"]


@pytest.mark.parametrize(
    ("config_path", "section", "text", "expected"),
    [
        (".mcp.json", "mcpServers", "[${EMPTY:-d}] ${UNSET:-d} ${env:WORD}", "[] d ${env:WORD}"),
        (".mcp.json", "mcpServers", "${CLAUDE_PROJECT_DIR}", "CWD"),
        (
            ".cursor/mcp.json",
            "mcpServers",
            "${userHome}${pathSeparator} ${workspaceFolder} ${WORD}",
            "HOME/ CWD ${WORD}",
        ),
        (".gemini/settings.json", "mcpServers", "${UNSET:-d} $WORD", "d hello"),
        ("opencode.json", "mcp", "{file:key.txt} {env:WORD} ${WORD}", "from a file hello ${WORD}"),
        ("a.json", "mcpServers", "${file:key.txt} ${env:WORD} $env:WORD", "from a file hello hello"),
        (".github/mcp.json", "mcpServers", "$WORD ${WORD} ${UNSET:-d}", "hello hello d"),
        (".kiro/settings/mcp.json", "mcpServers", "${WORD} ${env:WORD} $WORD", "hello hello $WORD"),
        (".amp/settings.json", "amp.mcpServers", "${WORD} ${UNSET:-d} $WORD", "hello ${UNSET:-d} $WORD"),
    ],
)
def test_variables_use_syntax_of_app(loader, config_path, section, text, expected):
    loader.write("key.txt", "from a file\n")
    expected_argument = expected.replace("HOME", str(loader.home)).replace("CWD", str(loader.cwd))
    assert loader.load_spec(config_path, {**ENTRY, "args": [text]}, section).argv == ("server", expected_argument)


def test_vscode_input_is_read_from_variable_in_hint(cli_without_daemon, recorder):
    path = cli_without_daemon.cwd / "mcp.json"
    entry = {**recorder.entry, "args": [*recorder.entry["args"], "${input:api-key}"]}
    path.write_text(json.dumps({"servers": {"s": entry}}))
    arguments = ["--config", path, "call", "s", "echo", "{whoami: true}", "--no-check"]
    assert "export MCPC_INPUT_API_KEY=" in cli_without_daemon(*arguments, exit_code=2, kind="missing_variable").hint
    assert cli_without_daemon(*arguments, env={"MCPC_INPUT_API_KEY": "value"}).parse_json()["argv"] == ["value"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"oauth": {"clientId": "id", "clientSecret": "$WORD", "scopes": ["a", "b"]}}, ("id", "hello", ("a", "b"), "")),
        ({"oauth": {"clientId": "id", "callbackPort": 8080}}, ("id", "", (), "http://localhost:8080/callback")),
        ({"auth": {"CLIENT_ID": "id", "CLIENT_SECRET": "s", "scopes": ["a"]}}, ("id", "s", ("a",), "")),
        ({"oauth": {"client_id": "id", "scope": "a b", "redirect_uri": URL}}, ("id", "", ("a", "b"), URL)),
        ({"oauth": {"client_id": "id"}, "scopes": ["a"]}, ("id", "", ("a",), "")),
        ({"auth": "oauth", "oauthClientSecretEnv": "WORD", "oauthRedirectUrl": URL}, ("", "hello", (), URL)),
        ({"oauth": False}, None),
        ({"oauth": {"enabled": False}}, None),
    ],
)
def test_oauth_key_aliases_are_read(loader, fields, expected):
    oauth = loader.load_spec("a.json", {"url": URL, **fields}).oauth
    oauth_settings = (oauth.client_id, oauth.client_secret, oauth.scopes, oauth.redirect_uri) if oauth else None
    assert oauth_settings == expected


@pytest.mark.parametrize(
    ("fields", "expected_tools"),
    [
        *(({key: ["read"]}, ["read"]) for key in ("allowedTools", "enabled_tools", "includeTools", "tools")),
        *(({key: ["read"]}, ["write"]) for key in ("blockedTools", "disabledTools", "excludeTools", "deniedTools")),
        ({"allowedTools": []}, []),
        ({"tools": ["*"]}, ["read", "write"]),
        ({"denyTools": "read, write"}, []),
        ({"denyTools": ["read"], "disabledTools": ["write"]}, []),
        ({"autoApprove": ["read"], "alwaysAllow": ["read"]}, ["read", "write"]),
    ],
)
def test_filter_key_aliases_are_read(loader, fields, expected_tools):
    assert list_offered_tools(loader.load_spec("a.json", {**ENTRY, **fields}), ["read", "write"]) == expected_tools


@pytest.mark.parametrize(
    ("config_path", "section", "fields", "is_allowed"),
    [
        (".cursor/mcp.json", "mcpServers", {"tools": [{"name": "other", "description": "cached by the app"}]}, True),
        (".cursor/mcp.json", "mcpServers", {"tools": []}, True),
        (".github/mcp.json", "mcpServers", {"tools": []}, False),
        (".amp/settings.json", "amp.mcpServers", {"includeTools": []}, True),
        (".agents/mcp_config.json", "mcpServers", {"enabledTools": [], "tools": {"other": {}}}, True),
    ],
)
def test_tool_list_is_filter_only_in_some_dialects(loader, config_path, section, fields, is_allowed):
    assert bool(list_offered_tools(loader.load_spec(config_path, {**ENTRY, **fields}, section), ["read"])) == is_allowed


@pytest.mark.parametrize(
    ("config_path", "fields", "directory"),
    [
        ("config/mcporter.json", {}, "work/config"),
        ("config/mcporter.json", {"cwd": ".."}, "work"),
        ("~/.mcporter/mcporter.json", {}, "home/.mcporter"),
        ("~/.mcporter/mcporter.json", {"cwd": "~/notes"}, "home/notes"),
    ],
)
def test_mcporter_server_runs_in_config_directory(loader, tmp_path, config_path, fields, directory):
    spec = loader.load_spec(config_path, {**ENTRY, **fields})
    assert spec.cwd == str(tmp_path / directory)
    assert spec.fixed_cwd == str(tmp_path / directory)


GEMINI_SETTINGS = {"mcpServers": {"s": {**ENTRY, "env": {"T": "$T"}}}}


@pytest.mark.parametrize(
    ("files", "env", "expected"),
    [
        ({"~/.gemini/.env": "T=a", "~/.env": "T=b"}, {}, "a"),
        ({"~/.env": "not a line\nexport T='b c'"}, {}, "b c"),
        ({"~/.gemini/.env": "T=a"}, {"T": "inherited"}, "inherited"),
        ({"~/.env/pyvenv.cfg": "", "~/.gemini/.env": "T=a"}, {}, "a"),
        ({".env": "T=untrusted", "~/.env": "T=b"}, {}, "b"),
    ],
)
def test_gemini_reads_first_env_file(loader, files, env, expected):
    for name, content in {"~/.gemini/settings.json": GEMINI_SETTINGS, **files}.items():
        loader.write(name, content)
    loader.env.update(env)
    assert dict(loader.load_config(app="gemini").get_spec("s").env) == {"T": expected}


def test_gemini_reads_env_file_of_trusted_project(loader):
    env_path = loader.write(".env", "T=a")
    loader.trust(loader.write(".gemini/settings.json", GEMINI_SETTINGS))
    with pytest.raises(ConfigError, match=re.escape(env_path)) as error_info:
        loader.load_config(app="gemini").get_spec("s")
    assert error_info.value.kind == "untrusted_config"
    loader.trust(env_path)
    assert dict(loader.load_config(app="gemini").get_spec("s").env) == {"T": "a"}


def test_gemini_cli_home_relocates_env_file(loader):
    loader.env["GEMINI_CLI_HOME"] = str(loader.home / "relocated")
    loader.write("~/relocated/.gemini/settings.json", GEMINI_SETTINGS)
    loader.write("~/relocated/.gemini/.env", "T=a")
    assert dict(loader.load_config(app="gemini").get_spec("s").env) == {"T": "a"}


def test_gemini_tolerates_non_utf8_env_file(loader):
    loader.write("~/.gemini/settings.json", GEMINI_SETTINGS)
    (loader.home / ".env").write_bytes("# café\nT=a".encode("latin-1"))
    assert dict(loader.load_config(app="gemini").get_spec("s").env) == {"T": "a"}


@pytest.mark.parametrize(
    ("config_path", "text", "is_reported"),
    [
        (".cursor/mcp.json", "${WORD}", True),
        (".mcp.json", "${env:WORD}", True),
        (".mcp.json", "$WORD", True),
        ("claude_desktop_config.json", "a ${WORD}", True),
        (".mcp.json", "${WORD}", False),
        (".mcp.json", "pa$word", False),
    ],
)
def test_doctor_reports_unexpanded_variable(cli_without_daemon, recorder, config_path, text, is_reported):
    entry = {**recorder.entry, "env": {**recorder.entry["env"], "VALUE": text}}
    path = ConfigLoader(cli_without_daemon.home.parent).write(config_path, {"mcpServers": {"s": entry}})
    report = cli_without_daemon(
        "--config", path, "doctor", "s", env={"WORD": "hello"}, exit_code=int(is_reported)
    ).stdout
    assert (f"{text.removeprefix('a ')} is not expanded" in report) == is_reported


USER_FILES = {
    "claude-code": ("~/.claude.json", "mcpServers"),
    "gemini": ("~/.gemini/settings.json", "mcpServers"),
    "opencode": ("~/.config/opencode/opencode.json", "mcp"),
}


def build_deny_settings(*rules):
    return {"permissions": {"deny": rules}}


@pytest.mark.parametrize(
    ("app", "settings_path", "settings", "expected_tools"),
    [
        ("claude-code", "~/.claude/settings.json", build_deny_settings("mcp__My_s__write", "Bash(rm:*)"), ["read"]),
        ("claude-code", ".claude/settings.local.json", build_deny_settings("mcp__*__write"), ["read"]),
        ("claude-code", ".claude/settings.json", build_deny_settings("mcp__My_s__*"), []),
        ("claude-code", ".claude/settings.json", build_deny_settings("mcp__*"), []),
        ("claude-code", ".claude/settings.json", build_deny_settings("mcp__My_s"), None),
        ("claude-code", ".claude/settings.json", build_deny_settings("mcp__other__*", "mcp__My"), ["read", "write"]),
        ("claude-code", ".claude/settings.json", {"disabledMcpjsonServers": ["My.s"]}, None),
        ("claude-code", ".claude/settings.json", {"my.s": {"enabled": False}}, ["read", "write"]),
        ("gemini", "~/.gemini/mcp-server-enablement.json", {"my.s": {"enabled": False}}, None),
        ("gemini", ".gemini/settings.json", {"mcp": {"allowed": ["other"]}}, None),
        ("gemini", ".gemini/settings.json", {"allowMCPServers": ["other"]}, None),
        ("gemini", ".gemini/settings.json", {"mcp": {"allowed": []}}, ["read", "write"]),
        ("opencode", "opencode.json", {"tools": {"My.s": False}}, None),
        ("opencode", "opencode.json", {"tools": {"My*": False}}, []),
        ("opencode", "opencode.json", {"permission": {"My_s_write": "deny", "My_s_read": "ask"}}, ["read"]),
    ],
)
def test_app_settings_files_disable_server_or_tools(loader, app, settings_path, settings, expected_tools):
    """`expected_tools` is None if the server is disabled."""
    config_file, section = USER_FILES[app]
    loader.write(config_file, {section: {"My.s": ENTRY}})
    loader.write(settings_path, settings)
    config = loader.load_config(app=app)
    assert (
        list_offered_tools(config.get_spec("My.s"), ["read", "write"]) if config.list_enabled_names() else None
    ) == expected_tools


def test_claude_config_dir_relocates_deny_rules(loader):
    loader.env["CLAUDE_CONFIG_DIR"] = str(loader.home / "relocated")
    loader.write("~/relocated/settings.json", build_deny_settings("mcp__s__write"))
    assert list_offered_tools(loader.load_spec(".mcp.json", ENTRY), ["write"]) == []


def test_invalid_settings_file_rejects_server(loader):
    invalid_path = loader.write("~/.claude/settings.json", '{"permissions": oops}')
    with pytest.raises(ConfigError) as error_info:
        loader.load_spec(".mcp.json", ENTRY)
    assert error_info.value.kind == "invalid_json"
    assert f"{invalid_path}:1:17" in error_info.value.message


def test_project_section_overrides_mcp_json_but_not_mcpc_config(cli_without_daemon):
    def build_servers(description, *names):
        return {"mcpServers": {name: {**ENTRY, "description": description} for name in names}}

    loader = ConfigLoader(cli_without_daemon.home.parent)
    loader.write("~/.config/mcpc/mcp_servers.json", {"imports": ["claude-code"], **build_servers("mcpc", "a")})
    section = {**build_servers("section", "a", "b"), "disabledMcpjsonServers": ["e"]}
    loader.write(
        "~/.claude.json",
        {**build_servers("user", "a", "b", "c", "d"), "projects": {str(cli_without_daemon.cwd): section}},
    )
    loader.write(".mcp.json", build_servers("shared", "b", "c", "e"))
    cli_without_daemon("trust")
    descriptions = {
        row["name"]: row["description"] for row in cli_without_daemon("list-servers", "--json").parse_json()
    }
    assert descriptions == {"a": "mcpc", "b": "section", "c": "shared", "d": "user"}


def test_duplicate_keys_in_unrelated_editor_settings_are_accepted(loader):
    settings_text = '{"theme": "a", "theme": "b", "context_servers": {"s": {"command": "x"}}}'
    assert loader.load_config(loader.write(".zed/settings.json", settings_text)).list_enabled_names() == ["s"]


CODEX_CONFIG = """\
[mcp_servers."my server"]
url = "http://127.0.0.1:1/mcp"
bearer_token_env_var = "WORD"
http_headers = { X-Fixed = "$WORD" }
env_http_headers = { X-Set = "WORD", X-Blank = "EMPTY" }
startup_timeout_ms = 9000
tool_timeout_sec = 0.5
"""


def test_codex_config_requires_python_3_11(loader):
    loader.env["CODEX_HOME"] = str(loader.home / "relocated")
    path = loader.write("~/relocated/config.toml", CODEX_CONFIG)
    config = loader.load_config(app="codex")
    if sys.version_info < (3, 11):
        (error,) = config.load_errors
        assert error.kind == "unsupported_feature"
        assert path in error.message
        assert "Python 3.11" in error.message
    else:
        spec = config.get_spec("my server")
        assert dict(spec.headers) == {"X-Fixed": "$WORD", "X-Set": "hello", "Authorization": "Bearer hello"}
        assert spec.policy.startup_timeout == 9
        assert spec.policy.timeout == 0.5


def test_invalid_toml_error_has_path_and_position(cli_without_daemon):
    (cli_without_daemon.cwd / "config.toml").write_text("[mcp_servers.s]\ncommand = x\n")
    has_toml = sys.version_info >= (3, 11)
    kind = "invalid_json" if has_toml else "unsupported_feature"
    result = cli_without_daemon("--config", "config.toml", exit_code=2, kind=kind)
    assert "config.toml" in result.message
    assert ("line 2, column 11" if has_toml else "Python 3.11 or later") in result.message


def test_config_key_pattern_matches_section_of_every_app():
    sections = [section for app in APP_DIALECTS_BY_NAME.values() for section in app.sections]
    assert [section for section in sections if not re.match(CONFIG_KEY_PATTERN, section)] == []
