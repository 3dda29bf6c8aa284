"""Command line parsing: flags, command selection and usage errors."""

import os

import pytest

from mcpc import UsageError, __version__, choose_command, parse_argv


def parse_options(line):
    return parse_argv(line.split())[0]


def parse_command(line):
    """Return the name and the arguments of the command that `line` selects."""
    return choose_command(*parse_argv(line.split()))


@pytest.mark.parametrize(
    "line, command, arguments",
    [
        ("", "overview", ""),
        ("s", "target", "s"),
        ("call-tool s t a=1", "call", "s t a=1"),
        ("call search t", "call", "search t"),
        ("overview", "target", "overview"),
        ("call s t -", "call", "s t -"),
        ("call s -- -t --json", "call", "s -t --json"),
        ("--session call call s t", "call", "s t"),
        ("-v connect node server.js --port 1 -v", "connect", "node server.js --port 1 -v"),
        ("connect http://localhost:1 -v", "connect", "http://localhost:1"),
        ("list-tools --search file", "search", "file"),
        ("search old --search file", "search", "old file"),
        ("-f hosts -T 2", "scan", ""),
        ("localhost:1 -o out.json", "scan", "localhost:1"),
        ("call s t --version", "version", ""),
        ("call s t a=1 -h", "info", "s t"),
        ("call s --help", "help", "call"),
        ("-f hosts -h", "help", "scan"),
    ],
)
def test_command_line_selects_command(line, command, arguments):
    assert parse_command(line) == (command, arguments.split())


@pytest.mark.parametrize(
    "line",
    [
        "--json -v --timeout 2.5 --refresh call s t a=1",
        "call s t a=1 --raw --verbose --timeout=2.5 --clear-cache",
        "call -rv s -t2.5 t --refresh a=1",
    ],
)
def test_flags_and_aliases_are_accepted_at_any_position(line):
    assert parse_command(line) == ("call", ["s", "t", "a=1"])
    options = parse_options(line)
    assert options.json is True
    assert options.verbose is True
    assert options.timeout == 2.5
    assert options.refresh is True


def test_zero_timeout_selects_maximum():
    assert parse_options("s -t 0").timeout == 3600


def test_repeatable_flag_keeps_no_state_between_parses():
    assert parse_options("s -H a:1 --header b:2").header == ["a:1", "b:2"]
    assert parse_options("s -H c:3").header == ["c:3"]


@pytest.mark.parametrize(
    "line, kind, expected_text",
    [
        ("--verb", "unknown_flag", "--verb (did you mean --verbose"),
        ("call s t --path=secret", "unknown_flag", "--path"),
        ("-x", "unknown_flag", "-x"),
        ("--config", "invalid_usage", "--config requires a value"),
        ("--session --json", "invalid_usage", "--session requires a value"),
        ("--json=yes", "invalid_usage", "--json"),
        *((f"--timeout={value}", "invalid_usage", f"got '{value}'") for value in ("-1", "nan", "inf", "soon")),
        ("--max-bytes 1.5", "invalid_usage", "got '1.5'"),
        ("batch --parallel 0", "invalid_usage", "got '0'"),
        ("call s t --parallel 2", "invalid_usage", "--parallel is a flag of: mcpc batch"),
        ("list-tools s -o out", "invalid_usage", "--output is a flag of: mcpc"),
        ("call s t --failures", "invalid_usage", "--failures is a flag of: mcpc batch"),
        ("--json --text", "invalid_usage", "--json and --text"),
        ("call s", "invalid_usage", "usage: mcpc call TARGET TOOL [ARGS]"),
        ("search", "invalid_usage", "usage: mcpc search WORDS..."),
        ("info s t key more", "invalid_usage", "usage: mcpc info TARGET [TOOL [PARAMETER]]"),
        ("batch file more", "invalid_usage", "usage: mcpc batch"),
        ("completion csh", "invalid_usage", "bash|zsh|fish"),
        ("daemon", "invalid_usage", "usage: mcpc daemon"),
        ("session stop", "invalid_usage", "usage: mcpc session"),
        ("session list s", "invalid_usage", "usage: mcpc session"),
    ],
)
def test_invalid_command_line_raises_usage_error(line, kind, expected_text):
    with pytest.raises(UsageError) as error_info:
        parse_command(line)
    assert error_info.value.kind == kind
    assert expected_text in f"{error_info.value.message}\n{error_info.value.fix}"


def test_misspelled_name_is_not_run_as_executable(cli, recorder):
    cli.configure(files=recorder.entry)
    executable = cli.cwd / "serach"
    executable.write_text("#!/bin/sh\ntouch executed\n")
    executable.chmod(0o755)
    env = {"PATH": f"{cli.cwd}{os.pathsep}{cli.env['PATH']}"}
    assert "did you mean search" in cli("serach", "query", env=env, exit_code=2, kind="unknown_server").message
    assert "did you mean files" in cli("call", "fiels", "echo", exit_code=2, kind="unknown_server").message
    cli("list-tools", "serach", env=env, exit_code=2, kind="unknown_server")
    assert not (cli.cwd / "executed").exists()
    assert recorder.list_received() == []


def test_command_name_takes_precedence_over_server_name(cli, recorder):
    cli.configure(version=recorder.entry)
    assert cli("version").stdout == f"mcpc {__version__}\n"
    assert cli("call", "version", "echo", "text=a").parse_json() == {"text": "a"}


def test_json_flag_prints_error_as_one_line_on_stderr(cli, recorder):
    cli.configure(s=recorder.entry, unavailable={"command": str(cli.cwd / "absent")})

    def get_error(*arguments, exit_code, kind):
        result = cli(*arguments, "--json", exit_code=exit_code, kind=kind)
        assert result.stdout == ""
        assert result.stderr.count("\n") == 1
        assert result.error["exit"] == exit_code
        assert result.message
        return result.error

    assert "--bogus" in get_error("--bogus", exit_code=2, kind="unknown_flag")["message"]
    assert (
        get_error("call", "s", "echo", "txet=a", exit_code=2, kind="invalid_arguments")["fix"] == "usage: echo(text?)"
    )
    assert get_error("request", "s", "no/such", exit_code=1, kind="server_error")["code"] == -32601
    assert "absent" in get_error("call", "unavailable", "echo", exit_code=3, kind="executable_not_found")["message"]


def test_error_names_invalid_variable_or_header(cli_without_daemon, recorder):
    cli_without_daemon.configure(s=recorder.entry)
    result = cli_without_daemon("call", "s", "echo", env={"MCPC_MAX_BYTES": "1k"}, exit_code=2, kind="invalid_variable")
    assert "MCPC_MAX_BYTES" in result.message
    result = cli_without_daemon("call", "s", "echo", "-H", "no colon", exit_code=2, kind="invalid_header")
    assert "Name: value" in result.hint
    result = cli_without_daemon("-H", "A: b", exit_code=2, kind="invalid_usage")
    assert "every server" in result.message
    assert recorder.list_received() == []
