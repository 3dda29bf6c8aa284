"""Syntax from other tools never silently sends a wrong value, and gets a hint with mcpc's syntax."""

import subprocess

import pytest
from config.config_loader import ConfigLoader
from harness import CommandResult

from mcpc import Client, UsageError


@pytest.fixture
def server(cli, recorder):
    cli.configure(time=recorder.entry)
    return recorder


def list_sent_texts(server):
    return [call["arguments"]["text"] for call in server.list_calls()]


def run_with_stdin_file(cli, *arguments):
    """Run mcpc with a file as stdin, so that the input is available at startup, as with a heredoc."""
    input_path = cli.cwd / "input"
    input_path.write_text("a\\b\n")
    with input_path.open() as stdin:
        process = cli.start(*arguments, stdin=stdin)
        stdout, stderr = process.communicate(timeout=60)
    return CommandResult(subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr))


def test_only_one_value_can_be_read_from_stdin(cli, server):
    result = run_with_stdin_file(cli, "call", "time", "echo", "text@=-")
    assert result.exit_code == 0
    assert result.stderr == ""
    result = cli("call", "time", "echo", "-", input="text@=-", exit_code=2, kind="invalid_usage")
    assert "already in use" in result.message
    assert list_sent_texts(server) == ["a\\b\n"]


@pytest.mark.parametrize("value", ["-", "@-"])
def test_dash_value_is_literal_unless_stdin_has_input(cli, server, value):
    result = run_with_stdin_file(cli, "--json", "call", "time", "echo", f"text={value}")
    assert result.exit_code == 2
    result.assert_error_kind("ambiguous_stdin")
    assert "text@=-" in result.hint
    cli("call", "time", "echo", f"text={value}")
    assert list_sent_texts(server) == [value]


def test_at_sign_before_file_name_is_sent_literally_with_warning(cli, server):
    (cli.cwd / "notes").write_text("private")
    stderr = cli("call", "time", "echo", "text=@notes").stderr
    assert stderr.startswith("warning:")
    assert "text@=notes" in stderr
    assert list_sent_texts(server) == ["@notes"]


def test_backslash_on_stdin_is_preserved_or_rejected(cli, server):
    result = cli("call", "time", "echo", "-", input=r"text=C:\new", exit_code=2, kind="invalid_usage")
    assert "single quotes" in result.hint
    cli("call", "time", "echo", "-", input=r"text='C:\new'\ x")
    assert list_sent_texts(server) == [r"C:\new x"]


@pytest.mark.parametrize("target", ["time.localhost", "time/localhost", "time:localhost", "mcp__time__localhost"])
def test_qualified_tool_name_is_not_treated_as_hostname(cli, server, target):
    result = cli(target, "text=a", exit_code=2, kind="unknown_server")
    assert result.hint.endswith(": time localhost")


def resolve_target(directory, target):
    """Resolve `target` in the test process, which performs no DNS lookup."""
    loader = ConfigLoader(directory)
    servers = dict.fromkeys(("github", "time", "notion", "docs.example"), {"command": "x"})
    return loader.load_config(loader.write("a.json", {"mcpServers": servers})).resolve_target(target)


@pytest.mark.parametrize(
    ("target", "expected_suggestion"),
    [
        *((target, "github") for target in ("githb.search", "GitHub.search", "gihtub.get_issue", "githb/search")),
        ("tmie.get_current_time", "time"),
        ("docs.exampel", "docs.example"),
    ],
)
def test_misspelled_server_name_is_not_treated_as_hostname(tmp_path, target, expected_suggestion):
    with pytest.raises(UsageError, match=f"did you mean {expected_suggestion}") as error_info:
        resolve_target(tmp_path, target)
    assert error_info.value.kind == "unknown_server"


@pytest.mark.parametrize(
    "target",
    ["mcp.example.com", "mcp.notion.example", "githb.example:8443", "https://githb.example", "githb.example/mcp"],
)
def test_unambiguous_hostname_resolves_to_url(tmp_path, target):
    assert target.removeprefix("https://") in resolve_target(tmp_path, target).url


def test_run_rejects_executable_named_like_configured_server(cli, server):
    result = cli("run", "time", "echo", "text=a", exit_code=2, kind="invalid_usage")
    assert "mcpc call time echo" in result.hint
    assert server.list_pids() == []


def test_tool_argument_written_as_flag_gets_key_value_hint(cli, server):
    result = cli("call", "time", "echo", "--path", "a", exit_code=2, kind="unknown_flag")
    assert "path=VALUE" in result.hint


def test_file_name_with_nul_is_rejected(cli, server):
    result = cli("call", "time", "echo", "-", input="text@=a\0b", exit_code=2, kind="file_error")
    assert "NUL" in result.message


def test_request_creates_output_directory(cli, server):
    cli("request", "time", "tools/list", "--max-bytes", 3, "--output-dir", "new")
    [saved_path] = (cli.cwd / "new").iterdir()
    assert b"echo" in saved_path.read_bytes()


def test_session_commands_suggest_existing_named_session(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    cli_with_daemon("session", "start", "s", "--session", "mine")
    for action in ("status", "stop"):
        assert "--session mine" in cli_with_daemon("session", action, "s").stdout


def test_unquoted_run_command_gets_quoting_hint(cli_without_daemon):
    result = cli_without_daemon("run", "server", "--port", "1", exit_code=2, kind="unknown_flag")
    assert "--port" in result.message
    assert 'mcpc run "' in result.hint


def test_adding_server_named_like_command_prints_warning(cli_without_daemon):
    stderr = cli_without_daemon("add", "search", "--", "server").stderr
    assert stderr.startswith("warning:")
    assert "mcpc call search TOOL" in stderr


def test_library_rejects_arguments_passed_as_string():
    with pytest.raises(UsageError, match="must be a dict") as error_info:
        Client(["never-started"]).call_tool("echo", '{"text": "a"}')
    assert error_info.value.kind == "invalid_arguments"
