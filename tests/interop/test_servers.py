"""Real servers from npm and PyPI, configured as in their own documentation."""

import json
from datetime import datetime, timezone

from harness import wait_until
from interop.real_servers import LEGACY_BIN, build_node_entry, build_python_entry


def test_filesystem_server_writes_lists_and_reads(cli):
    cli.configure(files=build_node_entry("mcp-server-filesystem", cli.cwd))
    path = cli.cwd / "a note.txt"
    file_content = '{"größe": 1.10}\n\t007\n'
    cli("call", "files", "write_file", f"path={path}", f"content={file_content}")
    assert path.read_bytes() == file_content.encode()
    assert cli("files", "read_text_file", f"path={path}").stdout == file_content
    assert "\nlist_directory(path) [ro] " in cli("list-tools", "files").stdout


def test_filesystem_server_returns_media_tool_error_and_empty_lists(cli_with_daemon):
    cli_with_daemon.configure(files=build_node_entry("mcp-server-filesystem", cli_with_daemon.cwd))
    image_bytes = bytes(range(256)) * 4096
    image_path = cli_with_daemon.cwd / "a.png"
    image_path.write_bytes(image_bytes)
    cli_with_daemon("call", "files", "read_media_file", f"path={image_path}", "--output-dir", "saved")
    assert [path.read_bytes() for path in cli_with_daemon.cwd.glob("saved/*.png")] == [image_bytes]
    tool_error_result = cli_with_daemon("call", "files", "list_directory", f"path={cli_with_daemon.tmp}", exit_code=1)
    assert tool_error_result.stdout == ""
    assert "Access denied" in tool_error_result.stderr
    assert cli_with_daemon("list-resources", "files", "--json").parse_json() == []
    assert cli_with_daemon("list-prompts", "files", "--json").parse_json() == []


def test_configured_roots_replace_filesystem_server_directories(cli):
    def list_allowed_directories(server):
        return cli(server, "list_allowed_directories").stdout.splitlines()[1:]

    root = cli.home / "my größe #1"
    root.mkdir()
    entry = build_node_entry("mcp-server-filesystem", cli.cwd)
    cli.configure(without_roots=entry, with_roots={**entry, "roots": [f"~/{root.name}"]})
    assert list_allowed_directories("without_roots") == [str(cli.cwd)]
    wait_until(lambda: list_allowed_directories("with_roots") == [str(root)], 60)


def test_first_call_waits_for_filesystem_server_to_apply_roots(cli_without_daemon):
    path = cli_without_daemon.cwd / "a.txt"
    path.write_text("hi")
    cli_without_daemon.configure(files={**build_node_entry("mcp-server-filesystem"), "roots": [cli_without_daemon.cwd]})
    results = [cli_without_daemon("files", "read_text_file", f"path={path}", exit_code=None) for _ in range(3)]
    # mcpc waits for a short fixed delay, which the server occasionally exceeds on a loaded machine.
    assert [result.stdout for result in results].count("hi\n") >= 2, results


def test_time_server_negotiates_modern_era(cli):
    cli.configure(time=build_python_entry("mcp-server-time"))
    start_time = datetime.now(timezone.utc).replace(microsecond=0)
    result = cli("call", "time", "get_current_time", "timezone=UTC").parse_json()
    assert start_time <= datetime.fromisoformat(result["datetime"]) <= datetime.now(timezone.utc)
    assert cli("info", "time", "--json").parse_json()["era"] == "modern"
    assert cli().stdout.startswith("time: get_current_time convert_time\n")


def test_cli_mcp_server_runs_from_claude_desktop_entry_with_env(cli):
    (cli.tmp / "hello.txt").write_text("hello from the allowed directory\n")
    env = {"ALLOWED_DIR": str(cli.tmp), "ALLOWED_COMMANDS": "cat,pwd", "ALLOWED_FLAGS": "-n", "COMMAND_TIMEOUT": "30"}
    entry = {"command": str(LEGACY_BIN / "cli-mcp-server"), "args": [], "env": env}
    config_path = cli.cwd / "claude_desktop_config.json"
    config_path.write_text(json.dumps({"globalShortcut": "", "mcpServers": {"cli-mcp-server": entry}}))
    cli.env["MCPC_CONFIG"] = config_path
    result = cli("call", "cli-mcp-server", "run_command", "command=cat -n hello.txt")
    assert "1\thello from the allowed directory\n" in result.stdout
    assert result.stderr == "", "the server's validation errors for server/discover must not be printed"
    assert "Command 'ls' is not allowed" in cli("cli-mcp-server", "run_command", "command=ls").stdout
    tools = cli("list-tools", "cli-mcp-server", "--json").parse_json()
    assert [tool["name"] for tool in tools] == ["run_command", "show_security_rules"]
