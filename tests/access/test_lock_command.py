"""`mcpc lock` and `mcpc lock --check`: the file's location, the report and the exit codes."""

import json

import pytest
from harness import find_free_port
from servers.skill_server import SkillServer


@pytest.fixture
def server():
    with SkillServer() as server:
        yield server


@pytest.fixture
def cli(cli_without_daemon, server):
    cli_without_daemon.configure(s={"url": server.url})
    return cli_without_daemon


def build_unreachable_entry():
    return {"url": f"http://127.0.0.1:{find_free_port()}/mcp"}


def read_locked_servers(directory):
    return json.loads((directory / "mcpc.lock").read_text())["servers"]


def test_file_is_written_at_repository_root_or_beside_config(cli):
    (cli.cwd / ".git").mkdir()
    subdirectory = cli.cwd / "src"
    subdirectory.mkdir()
    assert cli("lock", cwd=subdirectory).stdout == f"Locked 1 tool of 1 server in {cli.cwd / 'mcpc.lock'}\n"
    config_path = cli.tmp / "servers.json"
    config_path.write_bytes(cli.config.read_bytes())
    cli("lock", "--config", config_path)
    assert read_locked_servers(cli.tmp) == read_locked_servers(cli.cwd)


def test_order_of_tools_and_server_version_make_no_difference(cli, server):
    server.tools.append({"name": "add", "inputSchema": {}})
    cli("lock")
    content = (cli.cwd / "mcpc.lock").read_bytes()
    server.tools.reverse()
    server.description["serverInfo"]["version"] = "2"
    server.era = "legacy"
    assert cli("lock", "--json", "--refresh").parse_json()["changes"] == []
    assert (cli.cwd / "mcpc.lock").read_bytes() == content


def test_named_server_is_updated_and_others_are_kept(cli, server):
    cli.configure(s={"url": server.url}, other={"url": server.url})
    cli("lock")
    server.tools[0]["description"] = "New."
    cli("lock", "s")
    locked_servers = read_locked_servers(cli.cwd)
    assert locked_servers["s"]["tools"]["echo"]["description"] == "New."
    assert locked_servers["other"]["tools"]["echo"]["description"] == "Repeat a text."


def test_unconfigured_server_is_removed_only_if_named(cli, server):
    cli("lock")
    cli.configure(renamed={"url": server.url})
    assert "run: mcpc lock s\n" in cli("lock").stderr
    assert list(read_locked_servers(cli.cwd)) == ["renamed", "s"]
    cli("lock", "s")
    assert list(read_locked_servers(cli.cwd)) == ["renamed"]


def test_nothing_is_written_if_one_server_fails(cli, server):
    cli.configure(s={"url": server.url}, down=build_unreachable_entry())
    assert "was not written" in cli("lock", exit_code=3, kind="connection_failed").hint
    assert list(cli.cwd.iterdir()) == []


def test_check_prints_changed_lines_and_writes_nothing(cli, server):
    server.tools[0]["description"] = "Same.\nOld."
    cli("lock")
    locked_servers = read_locked_servers(cli.cwd)
    server.tools[0]["description"] = "Same.\nNew\u200b\x1b[2K."
    assert cli("lock", "--check", exit_code=1).stdout.splitlines() == [
        's: tool "echo" changed',
        "  description",
        '    - "Old."',
        r'    + "New\u200b\u001b[2K."',
        f"1 change since {cli.cwd / 'mcpc.lock'} was written.",
        "To approve, run: mcpc lock s",
    ]
    assert read_locked_servers(cli.cwd) == locked_servers


def test_check_exits_3_for_unreachable_server_unless_another_changed(cli, server):
    cli.configure(s={"url": server.url}, down={"url": server.url})
    cli("lock")
    cli.configure(s={"url": server.url}, down=build_unreachable_entry())
    result = cli("lock", "--check", exit_code=3)
    assert result.stdout == ""
    assert "not checked: server 'down'" in result.stderr
    server.tools.clear()
    assert list(cli("lock", "--check", "--json", exit_code=1).parse_json()["errors"]) == ["down"]


def test_check_exits_3_without_lock_file(cli):
    cli("lock", "--check", exit_code=3, kind="invalid_lock_file")


def test_invalid_file_fails_check_and_denies_calls(cli, server):
    (cli.cwd / "mcpc.lock").write_text("<<<<<<< HEAD\n{}\n=======\n{}\n>>>>>>> other\n")
    cli("lock", "--check", exit_code=3, kind="invalid_lock_file")
    cli("call", "s", "echo", exit_code=2, kind="invalid_lock_file")
    assert "tools/call" not in server.list_methods()


def test_check_does_not_connect_to_url_that_only_the_lock_file_names(cli, server):
    (cli.cwd / "mcpc.lock").write_text(json.dumps({"version": 1, "servers": {server.url: {"tools": {}}}}))
    assert "is not a configured server" in cli("lock", "--check", exit_code=3).stderr
    assert server.requests == []


def test_restricted_mode_cannot_write_lock_file_or_trace(cli):
    cli("lock")
    content = (cli.cwd / "mcpc.lock").read_bytes()
    cli("--restricted", "lock", exit_code=2, kind="access_denied")
    cli("--restricted", "call", "s", "echo", "--save", "mcpc.lock", exit_code=2, kind="access_denied")
    cli("--restricted", "list-tools", "s", "--trace", exit_code=2, kind="access_denied")
    assert (cli.cwd / "mcpc.lock").read_bytes() == content
