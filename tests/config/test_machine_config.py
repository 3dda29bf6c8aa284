"""Validation of the machine's config, and the commands and tools that its policy allows. Runs in this process."""

import json

import pytest
from config.config_loader import ConfigLoader, list_offered_tools

import mcpc

ENTRY = {"command": "server"}
PERSON_COMMANDS = {"login", "logout", "doctor", "daemon", "completion", "_complete", "_pack"}
SERVER_COMMANDS = {"run", "connect", "lint", "scan", "serve"}
REJECTED_COMMANDS = SERVER_COMMANDS | {"create-config", "add", "remove", "import", "trust", "lock", "_pack"}


@pytest.fixture
def write_machine_config(tmp_path, monkeypatch):
    """A function that writes the machine's config, from a string or a JSON value, to a temporary directory."""
    path = tmp_path / "etc" / "mcp_servers.json"
    path.parent.mkdir()
    monkeypatch.setattr(mcpc, "MACHINE_CONFIG_DIRECTORY", str(path.parent))
    monkeypatch.setattr(mcpc, "MACHINE_CONFIG_PATH", str(path))
    return lambda content: path.write_text(content if isinstance(content, str) else json.dumps(content))


def list_rejected_commands(cwd, flag="", **env):
    access = mcpc.AccessPolicy(flag, str(cwd), env)
    rejected_names = set()
    for name in mcpc.COMMANDS:
        try:
            access.check_command(name, ["status"], {})
        except mcpc.UsageError:
            rejected_names.add(name)
    return rejected_names


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ("", "expected the key 'mcpServers' or 'policy'"),
        ("// a comment", "expected the key 'mcpServers' or 'policy'"),
        ({}, "expected the key 'mcpServers' or 'policy'"),
        ([], "expected an object"),
        ('{"policy": {"restricted": true', ":1:"),
        ('{"policy": {"restricted": true, "restricted": false}}', "duplicate key 'restricted'"),
        ('{"policy": {"restricted": true}, "policy": {}}', "duplicate key 'policy'"),
        ({"Policy": {"restricted": True}}, "unknown key 'Policy' at the top level"),
        ({"mcpServers": {}, "restricted": True}, "unknown key 'restricted' at the top level"),
        ({"mcpServers": {}, "imports": ["cursor"]}, "unknown key 'imports' at the top level"),
        ({"mcpServers": []}, "key 'mcpServers' must be an object"),
        ({"mcpServers": None}, "key 'mcpServers' must be an object"),
        ({"mcpServers": {"denyTools": ["wipe"]}}, "denyTools"),
        ({"mcpServers": {"s": ENTRY, "policy": {"restricted": True}}}, "'policy'"),
        ({"policy": None}, "key 'policy' must be an object"),
        ({"policy": {"allowTools": ["echo"]}}, "unknown key 'allowTools' in 'policy'"),
        ({"policy": {"restricted": "true"}}, "'policy.restricted' must be true or false"),
        ({"policy": {"onlyTheseServers": ["s"]}}, "'policy.onlyTheseServers' must be true or false"),
        ({"policy": {"denyTools": "wipe"}}, "'policy.denyTools' must be a list"),
        ({"policy": {"denyTools": [1]}}, "must be TOOL or SERVER/TOOL"),
        ({"policy": {"denyTools": ["mcp__s__wipe"]}}, "must be TOOL or SERVER/TOOL"),
        ({"policy": {"auditLog": None}}, "'policy.auditLog' must be an absolute path"),
        ({"policy": {"auditLog": ""}}, "'policy.auditLog' must be an absolute path"),
        ({"policy": {"auditLog": "~/audit.jsonl"}}, "'policy.auditLog' must be an absolute path"),
    ],
)
def test_invalid_config_is_invalid_policy(write_machine_config, content, expected_text):
    write_machine_config(content)
    with pytest.raises(mcpc.ConfigError) as error_info:
        mcpc.load_machine_config().raise_if_invalid()
    assert error_info.value.kind == "invalid_policy"
    assert expected_text in error_info.value.message


@pytest.mark.parametrize(
    "content",
    [
        {"policy": {}},
        {"mcpServers": {"policy": ENTRY}},
        {"$schema": "schema.json", "policy": {"_comment": "text", "restricted": False, "denyTools": []}},
        "// a comment\n{policy: {onlyTheseServers: false,},}",
    ],
)
def test_valid_config_without_restrictions_rejects_no_command(write_machine_config, tmp_path, content):
    write_machine_config(content)
    assert mcpc.load_machine_config().error is None
    assert list_rejected_commands(tmp_path) == set()


def test_directory_without_config_rejects_no_command(write_machine_config, tmp_path):
    assert list_rejected_commands(tmp_path) == set()


def test_invalid_policy_allows_only_help_version_and_daemon(write_machine_config, tmp_path):
    write_machine_config("")
    assert mcpc.COMMANDS.keys() - list_rejected_commands(tmp_path) == {"help", "version", "daemon"}


def test_restricted_allows_maintenance_commands_only_to_person(write_machine_config, tmp_path):
    write_machine_config({"policy": {"restricted": True}})
    assert list_rejected_commands(tmp_path) == REJECTED_COMMANDS
    assert list_rejected_commands(tmp_path, CLAUDECODE="1") == REJECTED_COMMANDS | PERSON_COMMANDS
    assert list_rejected_commands(tmp_path, "--restricted") == REJECTED_COMMANDS | PERSON_COMMANDS


@pytest.mark.parametrize(
    ("glob", "expected_names"),
    [
        ("wipe", ["echo", "wipe_all"]),
        ("wipe*", ["echo"]),
        ("s/wipe", ["echo", "wipe_all"]),
        ("*/wipe_*", ["echo", "wipe"]),
        ("s/*", []),
        ("other/wipe", ["echo", "wipe", "wipe_all"]),
    ],
)
def test_deny_glob_overrides_allow_tools_of_entry(write_machine_config, tmp_path, glob, expected_names):
    write_machine_config({"policy": {"denyTools": [glob]}})
    spec = ConfigLoader(tmp_path).load_spec("own.json", {**ENTRY, "allowTools": ["*"]})
    assert list_offered_tools(spec, ["echo", "wipe", "wipe_all"]) == expected_names


def test_user_cannot_enable_server_that_machine_disables(write_machine_config, tmp_path):
    write_machine_config({"mcpServers": {"s": {**ENTRY, "enabled": False}}})
    loader = ConfigLoader(tmp_path)
    path = loader.write("~/.config/mcpc/mcp_servers.json", {"mcpServers": {"s": ENTRY, "own": ENTRY}})
    assert loader.load_config().list_enabled_names() == ["own"]
    assert loader.load_config(path).list_enabled_names() == ["own"]


def test_policy_in_other_config_is_error(tmp_path):
    with pytest.raises(mcpc.ConfigError, match="key 'policy' has an effect only in"):
        ConfigLoader(tmp_path).load_spec("own.json", ENTRY, policy={"restricted": True})
