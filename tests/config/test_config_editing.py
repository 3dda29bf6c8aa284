"""The commands that edit a config: create-config, add, remove and import. No example server is started."""

import json

import pytest
from config.config_helpers import MINIMAL_ENTRY, get_process_info, get_server_states, write_file, write_servers

CONFIG_WITH_COMMENTS = """\
// my servers
{
    "theme": "dark", /* another app's key */
    "mcpServers": {
        // leading comment
        "old": {"command": "server"}, // trailing comment
    },
}
"""


def read_servers(path):
    return json.loads(path.read_text())["mcpServers"]


def build_set_flags(assignments):
    """Return a --set flag for each of the whitespace-separated `assignments`."""
    return [f"--set={assignment}" for assignment in assignments.split()]


def test_create_config_writes_private_config_that_needs_no_variable(cli_without_daemon):
    assert str(cli_without_daemon.config) in cli_without_daemon("create-config").stdout
    assert cli_without_daemon.config.stat().st_mode & 0o777 == 0o600
    states = get_server_states(cli_without_daemon)
    assert list(states) == list(read_servers(cli_without_daemon.config))
    assert {"playwright", "context7", "time"} < set(states)
    assert set(states.values()) == {"enabled", "disabled"}


def test_create_config_does_not_overwrite_existing_file(cli_without_daemon):
    write_file(cli_without_daemon.config, "// existing")
    result = cli_without_daemon("create-config", exit_code=2, kind="already_exists")
    assert str(cli_without_daemon.config) in result.message
    assert cli_without_daemon.config.read_text() == "// existing"


def test_create_config_omits_already_defined_servers(cli_without_daemon):
    write_servers(cli_without_daemon.home / ".config/mcp-cli-ent/mcp_servers.json", time=MINIMAL_ENTRY)
    cli_without_daemon("create-config", "subdirectory/custom.json")
    servers = read_servers(cli_without_daemon.cwd / "subdirectory/custom.json")
    assert "time" not in servers
    assert "context7" in servers


def test_added_local_server_can_be_called_and_removed(cli, recorder):
    env_flags = ["-e", f"RECORDER_DIRECTORY={recorder.directory}", "-e", "KEY=${KEY}=é"]
    server_argv = [recorder.entry["command"], *recorder.entry["args"], "--json"]
    cli("add", "my é", *env_flags, "--", *server_argv, env={"KEY": "secret-value"})
    assert "secret-value" not in cli.config.read_text()
    process_info = get_process_info(cli, "my é", env={"KEY": "later"})
    assert process_info["argv"] == ["--json"]
    assert process_info["env"]["KEY"] == "later=é"
    cli("remove", "my é")
    assert "'my é'" in cli("call", "my é", "echo", exit_code=2, kind="unknown_server").message


def test_add_stores_url_and_headers_unexpanded(cli_without_daemon):
    cli_without_daemon("add", "a", "http://127.0.0.1:1/mcp", "-H", "Authorization: Bearer ${TOKEN}")
    cli_without_daemon("add", "b", "${URL}")
    assert read_servers(cli_without_daemon.config) == {
        "a": {"url": "http://127.0.0.1:1/mcp", "headers": {"Authorization": "Bearer ${TOKEN}"}},
        "b": {"url": "${URL}"},
    }


@pytest.mark.parametrize(
    ("command_line", "kind", "in_message", "in_hint"),
    [
        ("add old -- server", "already_exists", "'old'", "mcpc remove old"),
        ("add a npx server", "invalid_url", "'npx'", "-- COMMAND"),
        ("add a ftp://127.0.0.1:1", "invalid_url", "ftp://127.0.0.1:1", "https://"),
        ("add a -e KEY -- server", "invalid_usage", "NAME=value", "-e "),
        ("add a -e K=V localhost:1", "invalid_usage", "-e ", "-H "),
        ("add a -H K:V -- server", "invalid_usage", "-H ", "-e "),
        ("add http://127.0.0.1:1 -- server", "invalid_usage", "'http://127.0.0.1:1'", "mcpc add NAME"),
        ("remove olt", "unknown_server", "old?", "mcpc list-servers"),
        ("import cursr", "invalid_usage", "cursor?", "claude-code"),
    ],
)
def test_rejected_edit_does_not_modify_config(cli_without_daemon, command_line, kind, in_message, in_hint):
    write_file(cli_without_daemon.config, CONFIG_WITH_COMMENTS)
    result = cli_without_daemon(*command_line.split(), exit_code=2, kind=kind)
    assert in_message in result.message
    assert in_hint in result.hint
    assert cli_without_daemon.config.read_text() == CONFIG_WITH_COMMENTS


def test_invalid_config_is_not_edited(cli_without_daemon):
    invalid_text = '{"mcpServers": {\n oops'
    write_file(cli_without_daemon.config, invalid_text)
    for arguments in (["add", "a", "--", "server"], ["remove", "a"], ["import", "cursor"]):
        result = cli_without_daemon(*arguments, exit_code=2, kind="invalid_json")
        assert f"{cli_without_daemon.config}:2:6: " in result.message
    assert cli_without_daemon.config.read_text() == invalid_text


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_edits_preserve_comments_other_keys_encoding_and_mode(cli_without_daemon, encoding, newline):
    path = write_file(cli_without_daemon.config, "")
    path.write_bytes(CONFIG_WITH_COMMENTS.replace("\n", newline).encode(encoding))
    path.chmod(0o640)
    cli_without_daemon("add", "new", "--", "server")
    assert list(get_server_states(cli_without_daemon)) == ["old", "new"]
    cli_without_daemon("remove", "new")
    without_trailing_comma = CONFIG_WITH_COMMENTS.replace("}, //", "} //")
    assert path.read_bytes() == without_trailing_comma.replace("\n", newline).encode(encoding)
    assert path.stat().st_mode & 0o777 == 0o640


def test_edit_is_atomic_and_preserves_symlink(cli_without_daemon):
    target_path = write_file(cli_without_daemon.home / "dotfiles/servers.json", "{}")
    cli_without_daemon.config.parent.mkdir(parents=True)
    cli_without_daemon.config.symlink_to(target_path)
    with target_path.open() as reader:
        cli_without_daemon("add", "a", "--", "server")
        assert reader.read() == "{}"
    assert cli_without_daemon.config.is_symlink()
    assert list(read_servers(target_path)) == ["a"]
    assert list(target_path.parent.iterdir()) == [target_path]


def test_concurrent_edits_are_all_applied(cli_without_daemon):
    cli_without_daemon.configure(old=MINIMAL_ENTRY)
    names = [f"s{index}" for index in range(8)]
    processes = [cli_without_daemon.start("add", name, "--", "server") for name in names]
    processes.append(cli_without_daemon.start("remove", "old"))
    assert [process.wait(60) for process in processes] == [0] * 9
    assert sorted(read_servers(cli_without_daemon.config)) == names


def test_edits_preserve_top_level_layout(cli_without_daemon):
    write_file(cli_without_daemon.config, {"a": MINIMAL_ENTRY})
    cli_without_daemon("add", "b", "--", "other")
    cli_without_daemon("remove", "a")
    assert json.loads(cli_without_daemon.config.read_text()) == {"b": {"command": "other", "args": []}}


def test_project_flag_edits_config_in_repository_root(cli_without_daemon):
    for name in (".git", "subdirectory"):
        (cli_without_daemon.cwd / name).mkdir()
    for name in "abc":
        cli_without_daemon("add", name, "--project", "--", "server", cwd=cli_without_daemon.cwd / "subdirectory")
    cli_without_daemon("remove", "a", "--project")
    cli_without_daemon("remove", "b")
    assert list(read_servers(cli_without_daemon.cwd / "mcp_servers.json")) == ["c"]
    assert not cli_without_daemon.config.exists()


def test_edits_apply_to_explicit_config(cli_without_daemon):
    cli_without_daemon("add", "a", "--config", "custom.json", "--", "server")
    cli_without_daemon("add", "b", "--", "server", env={"MCPC_CONFIG": "custom.json"})
    cli_without_daemon("remove", "a", "--config", "custom.json")
    assert list(read_servers(cli_without_daemon.cwd / "custom.json")) == ["b"]
    assert not cli_without_daemon.config.exists()


@pytest.mark.parametrize(
    "relative_path", ["home/.cursor/mcp.json", "home/.config/mcp-cli-ent/mcp_servers.json", "work/.mcp.json"]
)
def test_config_of_other_app_is_not_modified(cli_without_daemon, relative_path):
    path = write_servers(cli_without_daemon.home.parent / relative_path, imported=MINIMAL_ENTRY)
    original_text = path.read_text()

    def assert_edit_rejected(*arguments):
        result = cli_without_daemon(*arguments, exit_code=2, kind="invalid_usage")
        assert str(path) in result.message
        assert "another app" in result.message

    cli_without_daemon("import", "cursor")
    assert_edit_rejected("remove", "imported")
    assert_edit_rejected("add", "a", "--config", path, "--", "server")
    (cli_without_daemon.cwd / "mcp_servers.json").symlink_to(path)
    assert_edit_rejected("add", "a", "--project", "--", "server")
    assert path.read_text() == original_text


def test_overview_without_config_suggests_import_of_detected_apps(cli, recorder):
    write_servers(cli.home / ".cursor/mcp.json", s=recorder.entry)
    write_file(cli.home / ".gemini/settings.json", {"theme": "dark"})
    assert "  mcpc import cursor  " in cli().stdout
    assert recorder.list_pids() == []
    cli("import", "cursor")
    assert "s: echo" in cli().stdout


def test_import_without_arguments_only_lists_detected_apps(cli_without_daemon):
    assert "No config file found" in cli_without_daemon("import").stdout
    valid_path = write_servers(cli_without_daemon.home / ".cursor/mcp.json", a=MINIMAL_ENTRY, b=MINIMAL_ENTRY)
    invalid_path = write_file(cli_without_daemon.home / ".config/zed/settings.json", "{oops")
    stdout = cli_without_daemon("import").stdout
    assert f"cursor: a b\n  {valid_path}\n" in stdout
    assert f"{invalid_path}:1:6: " in stdout
    assert stdout.endswith("Next: mcpc import cursor\n")
    assert not cli_without_daemon.config.exists()


def test_import_references_file_without_copying_entries(cli):
    path = write_servers(cli.home / ".cursor/mcp.json", a={**MINIMAL_ENTRY, "env": {"KEY": "secret-value"}})
    assert cli("import", "cursor", "--json").parse_json()["cursor"]["imported"] is True
    cli("import", "zed", "cursor")
    assert json.loads(cli.config.read_text()) == {"imports": ["cursor", "zed"]}
    assert get_server_states(cli) == {"a": "enabled"}
    write_servers(path, b=MINIMAL_ENTRY)
    assert get_server_states(cli) == {"b": "enabled"}


def test_set_flag_converts_value_to_field_type(cli_without_daemon):
    set_flags = build_set_flags(
        'persistent=true cwd=. timeout=90 description=1.10 roots=~/a roots=~/b denyTools=["x","y"] '
        "maxIdle=3600 session.ignoreEnv=BUILD_*"
    )
    cli_without_daemon("add", "s", *set_flags, "--", "server", "--set", "option=value")
    assert read_servers(cli_without_daemon.config)["s"] == {
        "command": "server",
        "args": ["--set", "option=value"],
        "persistent": True,
        "cwd": ".",
        "timeout": 90,
        "description": "1.10",
        "roots": ["~/a", "~/b"],
        "denyTools": ["x", "y"],
        "session": {"maxIdle": 3600, "ignoreEnv": ["BUILD_*"]},
    }
    assert get_server_states(cli_without_daemon) == {"s": "enabled"}


def test_set_flag_splits_tool_names_but_not_paths_at_commas(cli_without_daemon):
    cli_without_daemon("add", "s", "--set=denyTools=a,b", "--set=roots=~/a,b", "--", "server")
    assert read_servers(cli_without_daemon.config)["s"] == {
        "command": "server",
        "args": [],
        "denyTools": ["a", "b"],
        "roots": ["~/a,b"],
    }


def test_set_flag_accepts_remote_server_keys(cli_without_daemon):
    cli_without_daemon("add", "s", "http://127.0.0.1:1/mcp", "--set", "type=sse", "--set", "oauth.clientId=007")
    assert read_servers(cli_without_daemon.config)["s"] == {
        "url": "http://127.0.0.1:1/mcp",
        "type": "sse",
        "oauth": {"clientId": "007"},
    }


@pytest.mark.parametrize(
    ("assignments", "kind", "in_message", "in_hint"),
    [
        ("persistant=true", "invalid_usage", "persistent", "KEY=VALUE"),
        ("persistent", "invalid_usage", "'persistent'", "KEY=VALUE"),
        ("persistent=maybe", "invalid_config", "'persistent'", ""),
        ("timeout=soon", "invalid_config", "'timeout'", ""),
        ("session.type=forever", "invalid_config", "stateless, hybrid, persistent", ""),
        ("command=other", "invalid_usage", "cannot set 'command'", ""),
        ("env=A", "invalid_usage", "cannot set 'env'", ""),
        ("roots=[oops", "invalid_json", "roots", ""),
        ("oauth=false oauth.clientId=a", "invalid_usage", "with --set oauth", ""),
        ("oauth.clientId=a oauth=false", "invalid_usage", "with --set oauth.clientId", ""),
    ],
)
def test_set_flag_rejects_invalid_key_or_value(cli_without_daemon, assignments, kind, in_message, in_hint):
    result = cli_without_daemon("add", "s", *build_set_flags(assignments), "--", "server", exit_code=2, kind=kind)
    assert in_message in result.message
    assert in_hint in result.hint
    assert not cli_without_daemon.config.exists()
