"""The encodings and layouts that a config file may have, and the errors for an invalid file."""

import json
import sys

import pytest
from config.config_helpers import MINIMAL_ENTRY, get_process_info, get_server_states, write_file


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_json5_config_is_parsed_in_each_encoding(cli_without_daemon, recorder, encoding, newline):
    recorder_arguments = json.dumps(recorder.entry["args"])[1:-1]
    config_text = f"""// my servers
    {{ mcpServers: {{
      "//": "a comment",
      'café noir': {{ /* the only entry */
        "command": {json.dumps(sys.executable)},
        "args": [{recorder_arguments}, 8080, 1.10, 1e3, true, "~/Zoë's files", "a~", "",],
        "env": {{
          "RECORDER_DIRECTORY": {json.dumps(str(recorder.directory))},
          "INTEGER": 3, "FLOAT": 2.50, "BOOLEAN": false, "REMOVED": null
        }},
      }},
    }}, }}"""
    path = cli_without_daemon.cwd / "mes réglages.json"
    path.write_bytes(config_text.replace("\n", newline).encode(encoding))
    process_info = get_process_info(cli_without_daemon, "café noir", "--config", path, env={"REMOVED": "inherited"})
    assert process_info["argv"] == ["8080", "1.10", "1e3", "true", f"{cli_without_daemon.home}/Zoë's files", "a~", ""]
    assert process_info["env"]["INTEGER"] == "3"
    assert process_info["env"]["FLOAT"] == "2.50"
    assert process_info["env"]["BOOLEAN"] == "false"
    assert "REMOVED" not in process_info["env"]


@pytest.mark.parametrize("text", ["", "\ufeff \r\n", "// only a comment", "{}", '{"mcpServers": {}}'])
def test_empty_config_has_no_servers(cli_without_daemon, text):
    write_file(cli_without_daemon.config, text)
    assert "No servers are configured" in cli_without_daemon().stdout


def test_top_level_entries_are_loaded(cli_without_daemon):
    write_file(cli_without_daemon.config, {"$schema": "schema.json", "s": MINIMAL_ENTRY})
    assert get_server_states(cli_without_daemon) == {"s": "enabled"}


# The file content, the error kind, the position that follows the path, and a substring of the message.
INVALID_FILES = {
    "missing_comma": (b'{"mcpServers": {\n  "a": {"command": "x"}\n  "b": {}\n}}', "invalid_json", ":3:3", "','"),
    "markdown_fence": (b'```json\n{"mcpServers": {}}\n```', "invalid_json", ":1:1", "value"),
    "duplicate_key": (b'{"mcpServers": {"a": {"url": "x"},\n"a": {"url": "y"}}}', "invalid_json", ":2:1", "key 'a'"),
    "top_level_array": (b"[]", "invalid_config", ":1:1", "an object"),
    "latin_1": (b'{\n"caf\xe9": 1}', "invalid_encoding", ":2", "UTF-8"),
    "section_array": (b'{"mcpServers": []}', "invalid_config", "", "'mcpServers' must be an object"),
    "section_typo": (b'{"mcpservers": {}}', "invalid_config", "", "'mcpservers' (did you mean mcpServers?)"),
    "deep_nesting": (b"{a:" * 300, "limit_exceeded", ":1:601", "200 levels"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_config_error_has_path_and_position(cli_without_daemon, case):
    content, kind, position, substring = INVALID_FILES[case]
    write_file(cli_without_daemon.config, "").write_bytes(content)
    overview_result = cli_without_daemon(exit_code=2)
    assert overview_result.stderr.startswith(f"error: {cli_without_daemon.config}{position}: ")
    assert substring in overview_result.stderr
    assert overview_result.stdout == ""
    call_result = cli_without_daemon("call", "a", "tool", exit_code=2, kind=kind)
    assert call_result.message.startswith(f"{cli_without_daemon.config}{position}: ")
    assert substring in call_result.message
    assert call_result.stdout == ""


def test_invalid_project_config_is_error_if_no_other_exists(cli):
    path = write_file(cli.cwd / ".mcp.json", '{"mcpServers": {oops}}')
    for arguments in ([], ["list-servers"]):
        assert f"error: {path}:1:21: " in cli(*arguments, exit_code=2).stderr
    for arguments in (["list-servers"], ["search", "tool"], ["trust"]):
        assert f"{path}:1:21: " in cli(*arguments, exit_code=2, kind="invalid_json").message
    assert f"{path}:1:21: " in cli("call", "oops", "tool", exit_code=2, kind="unknown_server").message


def test_config_over_64_mib_is_rejected(cli_without_daemon):
    with write_file(cli_without_daemon.config, "").open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    for flags in ([], ["--config", cli_without_daemon.config]):
        result = cli_without_daemon("list-servers", *flags, exit_code=2, kind="limit_exceeded")
        assert str(cli_without_daemon.config) in result.message
        assert "64 MiB" in result.message


def test_directory_at_config_path_is_file_error(cli_without_daemon):
    cli_without_daemon.config.mkdir(parents=True)
    result = cli_without_daemon("list-servers", exit_code=2, kind="file_error")
    assert str(cli_without_daemon.config) in result.message
