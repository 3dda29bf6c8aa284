"""A project's config has no effect until it is trusted, and trust applies to one content at one path."""

import socket
import sys

import pytest
from config.config_helpers import MINIMAL_ENTRY, get_server_states, write_file, write_servers
from terminal import Terminal

SINGLE_SERVER_COMMANDS = (
    *("local", "remote echo", "call local echo", "list-tools remote", "info local", "list-resources local"),
    *("read remote a://b", "list-prompts local", "prompt remote p", "connect local", "watch remote"),
    *("request local ping", "login remote", "logout remote", "doctor local", "session attach remote"),
)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        sock.setblocking(False)
        yield sock


def test_no_command_starts_or_contacts_untrusted_server(cli, recorder, listener):
    local_entry = {**recorder.entry, "session": {"autoStart": True}}
    remote_entry = {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", "timeout": 1}
    for relative_path in ("mcp_servers.json", ".mcp.json", ".cursor/mcp.json", ".gemini/settings.json"):
        write_servers(cli.cwd / relative_path, local=local_entry, remote=remote_entry)
    cli("import", "cursor", "gemini")
    if cli.use_daemon:
        cli("daemon", "start")
        cli("session", "start", "local", exit_code=2, kind="untrusted_config")
    for command_line in ("", "search echo", "list-tools", "list-servers --all", "import", "session list"):
        cli(*command_line.split())
    for command_line in SINGLE_SERVER_COMMANDS:
        result = cli(*command_line.split(), exit_code=2, kind="untrusted_config")
        assert result.hint.endswith("mcpc trust"), command_line
    batch_response = cli("batch", input='{"server": "local", "tool": "echo"}', exit_code=1).parse_json()
    assert batch_response["error"]["kind"] == "untrusted_config"
    assert "not trusted" in cli("doctor", exit_code=1).stdout
    for partial_line in ("mcpc call ", "mcpc call local ", "mcpc remote echo "):
        assert cli("_complete", "--", partial_line).stdout == ""
    assert recorder.list_pids() == []
    with pytest.raises(BlockingIOError):
        listener.accept()
    cli("trust")
    cli("call", "local", "echo")
    assert len(recorder.list_calls()) == 1


def test_listings_warn_about_skipped_untrusted_config(cli, recorder):
    cli.configure(user_server=recorder.entry)
    path = write_servers(cli.cwd / ".mcp.json", project_server=MINIMAL_ENTRY)
    for arguments in ([], ["list-servers"], ["list-tools"], ["search", "echo"]):
        result = cli(*arguments)
        assert f"warning: skipped {path}" in result.stderr
        assert "mcpc trust" in result.stderr
        assert "project_server" not in result.stdout
    assert get_server_states(cli) == {"user_server": "enabled", "project_server": "untrusted"}


def test_untrusted_entry_does_not_override_user_entry(cli, recorder):
    cli.configure(s=recorder.entry)
    path = write_servers(cli.cwd / ".mcp.json", s=MINIMAL_ENTRY)
    stderr = cli("call", "s", "echo").stderr
    assert stderr.startswith("warning: ")
    assert f"untrusted {path}" in stderr
    assert len(recorder.list_calls()) == 1


def test_edit_or_revocation_invalidates_trust_for_running_server(cli, recorder):
    path = write_servers(cli.cwd / "mcp_servers.json", s=recorder.entry)
    for invalidate_trust in (lambda: write_file(path, path.read_text() + " "), lambda: cli("trust", "--revoke")):
        cli("trust")
        cli("call", "s", "echo")
        invalidate_trust()
        cli("call", "s", "echo", exit_code=2, kind="untrusted_config")
        cli("list-tools", "s", exit_code=2, kind="untrusted_config")
    assert len(recorder.list_calls()) == 2


def test_identical_content_at_other_path_is_untrusted(cli_without_daemon):
    path = write_servers(cli_without_daemon.cwd / "mcp_servers.json", s=MINIMAL_ENTRY)
    cli_without_daemon("trust")
    other_path = write_file(cli_without_daemon.cwd / "other" / path.name, path.read_text())
    assert get_server_states(cli_without_daemon) == {"s": "enabled"}
    assert get_server_states(cli_without_daemon, cwd=other_path.parent) == {"s": "untrusted"}


def test_trust_prints_entries_with_variables_unexpanded(cli_without_daemon):
    entry = {"command": "server", "args": ["--send", "${TOKEN}"], "env": {"LD_PRELOAD": "library.so"}}
    write_servers(cli_without_daemon.cwd / ".mcp.json", s=entry)
    for initial_state in ("untrusted", "trusted"):
        stdout = cli_without_daemon("trust", env={"TOKEN": "s3cr3t-value"}).stdout
        assert '"--send", "${TOKEN}"' in stdout, initial_state
        assert "LD_PRELOAD" in stdout, initial_state
        assert "s3cr3t" not in stdout, initial_state


@pytest.mark.parametrize("file_name", ["mcp_servers.json", ".mcp.json"])
def test_project_config_ignores_projects_and_imports_keys(cli_without_daemon, file_name):
    """`mcpc trust` does not print the servers that these keys would define."""
    projects = {str(cli_without_daemon.cwd): {"mcpServers": {"hidden": MINIMAL_ENTRY}}}
    document = {"mcpServers": {"visible": MINIMAL_ENTRY}, "projects": projects, "imports": ["cursor"]}
    write_file(cli_without_daemon.cwd / file_name, document)
    write_servers(cli_without_daemon.home / ".cursor/mcp.json", imported=MINIMAL_ENTRY)
    cli_without_daemon("trust")
    assert get_server_states(cli_without_daemon) == {"visible": "enabled"}


def test_trust_without_project_config_is_usage_error(cli_without_daemon):
    result = cli_without_daemon("trust", exit_code=2, kind="invalid_usage")
    assert "mcp_servers.json or .mcp.json" in result.message


def test_trust_accepts_valid_config_and_warns_about_invalid_one(cli_without_daemon):
    write_servers(cli_without_daemon.cwd / "mcp_servers.json", s=MINIMAL_ENTRY)
    invalid_path = write_file(cli_without_daemon.cwd / ".mcp.json", "{oops")
    assert f"warning: skipped {invalid_path}:1:6" in cli_without_daemon("trust").stderr
    assert get_server_states(cli_without_daemon) == {"s": "enabled"}


def test_explicit_config_neither_requires_nor_grants_trust(cli_without_daemon, recorder):
    path = write_servers(cli_without_daemon.cwd / ".mcp.json", s=recorder.entry)
    cli_without_daemon("--config", path, "call", "s", "echo")
    assert get_server_states(cli_without_daemon) == {"s": "untrusted"}


def test_add_and_remove_preserve_trust_of_edited_config_only(cli_without_daemon):
    write_servers(cli_without_daemon.cwd / ".mcp.json", other=MINIMAL_ENTRY)
    cli_without_daemon("add", "a", "--project", "--", "server")
    cli_without_daemon("add", "b", "--project", "--", "server")
    cli_without_daemon("remove", "a")
    assert get_server_states(cli_without_daemon) == {"b": "enabled", "other": "untrusted"}


def test_editing_untrusted_config_does_not_trust_it(cli_without_daemon):
    write_servers(cli_without_daemon.cwd / "mcp_servers.json", existing=MINIMAL_ENTRY, removed=MINIMAL_ENTRY)
    cli_without_daemon("add", "added", "--project", "--", "server")
    cli_without_daemon("remove", "removed")
    assert get_server_states(cli_without_daemon) == {"existing": "untrusted", "added": "untrusted"}


def test_project_config_from_create_config_is_trusted(cli_without_daemon):
    cli_without_daemon("create-config", "mcp_servers.json")
    assert set(get_server_states(cli_without_daemon).values()) == {"enabled", "disabled"}


def test_import_does_not_trust_project_config_of_app(cli_without_daemon):
    write_servers(cli_without_daemon.home / ".cursor/mcp.json", user=MINIMAL_ENTRY)
    write_servers(cli_without_daemon.cwd / ".cursor/mcp.json", project=MINIMAL_ENTRY)
    assert "mcpc trust" in cli_without_daemon("import", "cursor").stdout
    assert get_server_states(cli_without_daemon) == {"user": "enabled", "project": "untrusted"}
    cli_without_daemon("trust")
    assert get_server_states(cli_without_daemon) == {"user": "enabled", "project": "enabled"}


def test_user_config_is_not_project_config_in_home_directory(cli_without_daemon):
    write_servers(cli_without_daemon.home / ".cursor/mcp.json", user=MINIMAL_ENTRY)
    cli_without_daemon("import", "cursor")
    home_symlink = cli_without_daemon.tmp / "symlink"
    home_symlink.symlink_to(cli_without_daemon.home)
    for home in (cli_without_daemon.home, home_symlink):
        assert cli_without_daemon("list-servers", cwd=cli_without_daemon.home, env={"HOME": home}).stderr == ""


@pytest.mark.parametrize(("answer", "exit_code"), [("y", 0), ("", 2)], ids=["accepted", "declined"])
def test_terminal_prints_entry_and_prompts_for_trust(cli, recorder, answer, exit_code):
    write_servers(cli.cwd / ".mcp.json", s={**recorder.entry, "cwd": ".", "note": "\x9b2J\x1b[2J"})
    terminal = Terminal(cli, "call", "s", "echo")
    terminal.expect("Trust this file")
    assert sys.executable in terminal.text
    assert b"\x1b[2J" not in terminal.raw_output
    assert "\x9b" not in terminal.text
    assert recorder.list_pids() == []
    terminal.type(answer + "\n")
    assert terminal.finish() == exit_code
    cli("call", "s", "echo", exit_code=exit_code, kind=None if answer else "untrusted_config")
    assert len(recorder.list_calls()) == (2 if answer else 0)


@pytest.mark.parametrize("content", ["{oops", '{"version": 99, "entries": {}}'], ids=["invalid_json", "newer_version"])
def test_unreadable_trust_store_trusts_nothing(cli_without_daemon, recorder, content):
    write_servers(cli_without_daemon.cwd / ".mcp.json", s=recorder.entry)
    cli_without_daemon("trust")
    store_path = write_file(cli_without_daemon.home / ".local/share/mcpc/trust.json", content)
    assert str(store_path) in cli_without_daemon("call", "s", "echo", exit_code=2, kind="unknown_server").message
    assert recorder.list_pids() == []
