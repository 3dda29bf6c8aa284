"""Secret names, and masking in stderr, the cache and the prompt's history."""

import json
import sys
from unittest.mock import Mock

import pytest

from mcpc import ClientProcessIO, build_server_error, is_credential, is_secret_name, mask_secrets

MARKER = "Zq7x"  # every fragment of a test secret with 7 or more characters contains it
SECRET = MARKER * 10
SECRET_NAMES = (
    "GITHUB_TOKEN GITHUB_PAT DB_PASS PGPASSWORD MYSQL_PWD apiKey X-Api-Key OPENAI_KEY client_secret Authorization "
    "Cookie passphrase credentials private_key accessKey jwt"
).split()


def build_failing_entry(statement, **fields):
    """Return an entry whose server runs `statement` and exits with code 1."""
    return {"command": sys.executable, "args": ["-ISc", f"import json, os, sys; {statement}; sys.exit(1)"], **fields}


def assert_no_leak(cli, env=None):
    overview_result = cli(exit_code=None, env=env)
    listing_result = cli("list-tools", "s", exit_code=3, env=env)
    assert "started" in listing_result.stderr
    assert MARKER not in overview_result.stdout + overview_result.stderr + listing_result.stderr
    stored_files = [path for path in cli.home.rglob("*") if path.is_file() and path != cli.config]
    assert stored_files
    assert [path for path in stored_files if MARKER.encode() in path.read_bytes()] == []


def is_kept_in_history(line):
    readline = Mock()
    readline.get_current_history_length.return_value = 1
    readline.get_history_item.return_value = line
    ClientProcessIO._save_history(None, readline, "history", line)
    return not readline.remove_history_item.called


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_secret_name_applies_to_variables_and_history(name):
    assert is_secret_name(name)
    assert is_credential(name, SECRET)
    for arguments in (f"{name}={SECRET}", f"{name}:='\"{SECRET}\"'", json.dumps({"outer": {name: SECRET}})):
        assert not is_kept_in_history(f"call login {arguments}")


@pytest.mark.parametrize("name", "PATH PWD OLDPWD author keyword KEYBOARD tokenizer bypass pattern mapping".split())
def test_ordinary_name_is_not_a_secret_name(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    "arguments",
    [
        f"authorization='Bearer {SECRET}'",
        json.dumps({"headers": {"Authorization": f"Basic {SECRET}"}}),
        "credential=swordfish",
        "pwd=swordfish",
        "private_key=swordfish",
        f"url=postgres://app:{SECRET}@db/app",
        f"url=https://example.com/?api_key={SECRET}",
    ],
)
def test_history_omits_line_with_secret(arguments):
    assert not is_kept_in_history(f"call login {arguments}")


@pytest.mark.parametrize("arguments", ["key=Enter", "author=ada1", "url=http://localhost:3000/a@b", "auth_mode=basic"])
def test_history_keeps_ordinary_line(arguments):
    assert is_kept_in_history(f"call press {arguments}")


def test_inherited_password_of_only_letters_is_a_credential():
    assert is_credential("MYSQL_PWD", "correcthorse")


@pytest.mark.parametrize(
    "url", ["postgres://app:{}@db/app", "redis://:{}@db", "amqp://me@example.com:{}@db", "x://a:b@{}@db"]
)
def test_password_in_url_is_masked(url):
    assert MARKER not in mask_secrets(f"cannot connect to {url.format(SECRET)}", [])


@pytest.mark.parametrize(
    "text", ["https://example.com:8443/@ada", "https://example.com:8443?email=ada@example.com", "ssh://git@host:22/a"]
)
def test_url_without_password_is_unchanged(text):
    assert mask_secrets(text, []) == text


@pytest.mark.parametrize("field, max_length", [("message", 4000), ("data", 300)])
def test_server_error_is_masked_before_truncation(field, max_length):
    for offset in range(max_length - len(SECRET), max_length):
        error = {"code": 1, "message": "failed", field: "." * offset + SECRET + "." * 100}
        assert MARKER not in build_server_error(error, lambda text: mask_secrets(text, [(SECRET, "***")])).message


@pytest.mark.parametrize(
    "value, expression",
    [
        (SECRET, "value"),
        (SECRET, "'.' * 270 + value"),
        (MARKER * 300, "value"),
        (f"postgres://app:{SECRET}@db/app", "value.split(':')[2].split('@')[0]"),
        (f'"{SECRET}\\n{SECRET}2"', "value"),
        (f'"{SECRET}\\n{SECRET}2"', "value.splitlines()[0]"),
        (f"{SECRET}é", "json.dumps(value)"),
    ],
    ids=["plain", "at-line-limit", "long", "url-password", "multiline", "one-of-its-lines", "ascii-json"],
)
def test_env_file_value_is_masked_in_stderr_and_cache(cli_without_daemon, value, expression):
    env_file = cli_without_daemon.tmp / "server.env"
    env_file.write_text(f"SETTING={value}\n", encoding="utf-8")
    statement = f"value = os.environ['SETTING']; print('started', {expression}, file=sys.stderr)"
    cli_without_daemon.configure(s=build_failing_entry(statement, envFile=env_file))
    assert_no_leak(cli_without_daemon)


@pytest.mark.parametrize(
    "statement",
    [
        "print('started', value)",
        "print('started', value, end='', flush=True)",
        "print('started', value, '.' * 40_000, file=sys.stderr)",
    ],
    ids=["stdout", "stdout-without-newline", "stderr-over-buffer-size"],
)
def test_secret_longer_than_output_buffer_is_masked(cli_without_daemon, statement):
    cli_without_daemon.configure(s=build_failing_entry(f"value = os.environ['API_TOKEN']; {statement}"))
    assert_no_leak(cli_without_daemon, {"API_TOKEN": MARKER * 600})


@pytest.mark.parametrize(
    "url",
    [f"postgres://app:{SECRET}@db/app", f"postgres://app:{SECRET}/+@db/app", f"jdbc:mysql://db/app?password={SECRET}"],
    ids=["userinfo", "unescaped-slash", "query"],
)
def test_password_in_inherited_url_is_masked(cli_without_daemon, url):
    cli_without_daemon.configure(s=build_failing_entry("print('started', os.environ['DATABASE_URL'], file=sys.stderr)"))
    assert_no_leak(cli_without_daemon, {"DATABASE_URL": url})
