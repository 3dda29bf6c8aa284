"""A variable in `args` also resolves from the entry's own `env`."""

import pytest
from config.config_loader import ConfigLoader

from mcpc import ConfigError

HEADER_VALUE = "Bearer fake-test-token"


@pytest.mark.parametrize("config_path", ["a.json", ".mcp.json", ".gemini/settings.json", ".kiro/settings/mcp.json"])
def test_argument_resolves_from_entry_env(tmp_path, config_path):
    entry = {"command": "npx", "args": ["--header", "Authorization:${AUTH}"], "env": {"AUTH": HEADER_VALUE}}
    assert ConfigLoader(tmp_path).load_spec(config_path, entry).argv == (
        "npx",
        "--header",
        f"Authorization:{HEADER_VALUE}",
    )


@pytest.mark.parametrize(
    ("argument", "env", "expected"),
    [
        ("${WORD}", {"WORD": "entry"}, "hello"),
        ("${NAME:-default}", {"NAME": "entry"}, "entry"),
        ("${NAME}", {"NAME": "${WORD}!"}, "hello!"),
        ("${NAME}", {"NAME": 8080}, "8080"),
        ("echo $NAME", {"NAME": "entry"}, "echo $NAME"),
    ],
    ids=str,
)
def test_entry_env_overrides_default_but_not_caller_env(tmp_path, argument, env, expected):
    spec = ConfigLoader(tmp_path).load_spec("a.json", {"command": "server", "args": [argument], "env": env})
    assert spec.argv == ("server", expected)


def test_argument_within_command_resolves_from_entry_env(tmp_path):
    entry = {"command": "npx --header Authorization:${AUTH}", "env": {"AUTH": HEADER_VALUE}}
    assert ConfigLoader(tmp_path).load_spec("a.json", entry).argv == (
        "npx",
        "--header",
        f"Authorization:{HEADER_VALUE}",
    )


@pytest.mark.parametrize("value", [None, "${NAME}"])
def test_removed_or_self_referential_variable_is_missing(tmp_path, value):
    with pytest.raises(ConfigError, match="'NAME'") as error_info:
        ConfigLoader(tmp_path).load_spec("a.json", {"command": "server", "args": ["${NAME}"], "env": {"NAME": value}})
    assert error_info.value.kind == "missing_variable"


def test_value_from_entry_env_is_masked(cli_without_daemon):
    cli_without_daemon.configure(
        s={"command": "sh", "args": ["-c", 'echo "$0" >&2', "${VALUE}"], "env": {"VALUE": HEADER_VALUE}}
    )
    stderr = cli_without_daemon("list-tools", "s", exit_code=3).stderr
    assert "${VALUE}" in stderr
    assert "fake-test-token" not in stderr
