"""Which config files are read, and which definition of a server name takes precedence."""

import json

from config.config_helpers import (
    get_process_info,
    get_server_column,
    get_server_states,
    list_server_names,
    write_file,
    write_servers,
)


def write_config(path, *server_names, **settings):
    """Write a config whose entries differ from those of every other `path`."""
    entries = {name: {"command": "server", "args": [str(path)]} for name in server_names}
    return write_file(path, {"mcpServers": entries, **settings})


def test_first_definition_takes_precedence_except_over_mcp_json(cli_without_daemon):
    home = cli_without_daemon.home
    source_paths = {
        "a": write_config(cli_without_daemon.config, "a", "z", imports=["cursor", "windsurf"]),
        "b": write_config(home / ".cursor/mcp.json", *"abz"),
        "c": write_config(home / ".codeium/windsurf/mcp_config.json", *"abcz"),
        "d": write_config(home / ".config/mcp-cli-ent/mcp_servers.json", *"abcdz"),
        "e": write_config(cli_without_daemon.cwd / "mcp_servers.json", *"abcdez"),
        "z": write_config(cli_without_daemon.cwd / ".mcp.json", "z"),
    }
    cli_without_daemon("trust")
    assert get_server_column(cli_without_daemon, "source") == {name: str(path) for name, path in source_paths.items()}


def test_shadowed_entry_is_reported_only_if_different(cli, recorder):
    cli.configure(different=recorder.entry, identical=recorder.entry)
    shadowed_path = cli.home / ".config/mcp-cli-ent/mcp_servers.json"
    write_servers(shadowed_path, different={"command": "server"}, identical=recorder.entry)
    expected_warning = f"warning: server 'different' in {cli.config} shadows the entry in {shadowed_path}\n"
    for arguments in (["call", "different", "echo"], ["list-tools", "different"]):
        assert cli(*arguments).stderr == expected_warning
    assert cli("call", "identical", "echo").stderr == ""


def test_explicit_config_is_exclusive_and_flag_overrides_variable(cli_without_daemon):
    write_config(cli_without_daemon.config, "default")
    write_config(cli_without_daemon.home / ".cursor/mcp.json", "imported")
    write_config(cli_without_daemon.cwd / "one.json", "one", imports=["cursor"])
    write_config(cli_without_daemon.home / "two.json", "two")
    env = {"MCPC_CONFIG": "one.json"}
    assert list_server_names(cli_without_daemon, env=env) == ["one"]
    assert list_server_names(cli_without_daemon, "--config", "~/two.json", env=env) == ["two"]
    result = cli_without_daemon("list-servers", "--config", "missing.json", exit_code=2, kind="file_error")
    assert "missing.json" in result.message


def test_config_is_read_from_pipe(cli, recorder):
    config_text = json.dumps({"mcpServers": {"s": recorder.entry}})
    if cli.use_daemon:
        cli("daemon", "start")
    assert cli("--config", "/dev/stdin", "call", "s", "echo", "text=a", input=config_text).parse_json() == {"text": "a"}


def test_piped_config_is_available_after_daemon_startup(cli_with_daemon, recorder):
    config_text = json.dumps({"mcpServers": {"s": recorder.entry}})
    result = cli_with_daemon("--config", "/dev/stdin", "call", "s", "echo", "text=a", input=config_text)
    assert result.parse_json() == {"text": "a"}


def test_xdg_config_home_relocates_user_config(cli_without_daemon):
    xdg_directory = cli_without_daemon.home / "xdg"
    write_config(cli_without_daemon.config, "default")
    write_config(xdg_directory / "mcpc/mcp_servers.json", "relocated")
    assert list_server_names(cli_without_daemon, env={"XDG_CONFIG_HOME": xdg_directory}) == ["relocated"]


def test_nearest_project_config_within_repository_is_used(cli_without_daemon):
    repository = cli_without_daemon.cwd / "repository"
    subdirectory = repository / "a" / "b"
    subdirectory.mkdir(parents=True)
    write_config(cli_without_daemon.cwd / ".mcp.json", "outside")
    write_config(repository / "mcp_servers.json", "root")
    assert list_server_names(cli_without_daemon, cwd=subdirectory) == []
    (repository / ".git").mkdir()
    assert list_server_names(cli_without_daemon, cwd=subdirectory) == ["root"]
    write_config(repository / "a" / "mcp_servers.json", "nearest")
    assert list_server_names(cli_without_daemon, cwd=subdirectory) == ["nearest"]


def test_invalid_or_unknown_import_does_not_affect_other_imports(cli, recorder):
    write_file(cli.config, {"imports": ["cursor", "cursr", "zed", "windsurf"]})
    invalid_path = write_file(cli.home / ".cursor/mcp.json", "{\n oops")
    write_servers(cli.home / ".codeium/windsurf/mcp_config.json", valid=recorder.entry)
    result = cli()
    assert "valid: echo" in result.stdout
    syntax_warning, import_warning = [line for line in result.stderr.splitlines() if line.startswith("warning: ")]
    assert f"skipped {invalid_path}:2:6: " in syntax_warning
    assert "'cursr'" in import_warning
    assert "cursor?" in import_warning


def test_10_mb_claude_json_is_loaded_and_reloaded_after_edit(cli, recorder):
    def write_claude_json(argument, **project_settings):
        entry = {**recorder.entry, "args": [*recorder.entry["args"], argument]}
        projects = {f"/old/{index}": {"history": [{"display": "x" * 1000}] * 10} for index in range(1000)}
        projects[str(cli.cwd)] = {"mcpServers": {"local": entry}, **project_settings}
        return write_file(cli.home / ".claude.json", {"projects": projects, "mcpServers": {"user": entry}})

    assert write_claude_json("one").stat().st_size > 10**7
    cli("import", "claude-code")
    assert get_process_info(cli, "user")["argv"] == ["one"]
    assert get_process_info(cli, "local")["argv"] == ["one"]
    write_claude_json("two")  # the file size does not change
    assert get_process_info(cli, "user")["argv"] == ["two"]
    write_claude_json("two", disabledMcpServers=["user"])
    assert get_server_states(cli)["user"] == "disabled"
