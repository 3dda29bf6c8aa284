"""The expansion of variables in a config, and the masking of their values."""

import json
import random
import subprocess
import sys

import pytest
from config.config_helpers import get_process_info
from harness import find_free_port

from mcpc import (
    APP_DIALECTS_BY_NAME,
    MCPC_DIALECT,
    ConfigError,
    ConfigSource,
    Invocation,
    VariableExpander,
    parse_env_file,
)

SECRET = "secret-4f9a1c"


def expand_variables(text, env, dialect=MCPC_DIALECT):
    """Return the expansion of `text` in `env`, and the names of the missing variables."""
    expander = VariableExpander(
        ConfigSource("/config.json", dialect, None), Invocation([], "/", env, client_io=None), "/project"
    )
    return expander.expand(text), list(expander.missing_names)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${A} $A x${A}y $A/b", "a a xay a/b"),
        ("${A:-d} ${UNSET:-d} ${EMPTY:-d} [${UNSET:-}]", "a d d []"),
        ("${ONLY} ${BLANK} ${BOTH} ${ONLY:-d} $ONLY", "ent ent plain ent ent"),
        ("pa$word, $5, $, ${}, ${1}", "pa$word, $5, $, ${}, ${1}"),
        ("${NESTED}", "${A} $A \\1"),
        ("${A:-${BOTH}} ${UNSET:-${A}/b} ${UNSET:-~/b}", "a a/b /home/b"),
        ('${UNSET:-{"k": 1}}', '{"k": 1}'),
    ],
)
def test_variables_are_expanded(text, expected):
    env = {"A": "a", "EMPTY": "", "BLANK": "", "BOTH": "plain", "NESTED": "${A} $A \\1", "HOME": "/home"}
    env.update(ENT_ONLY="ent", ENT_BLANK="ent", ENT_BOTH="ent", USERPROFILE="/home")
    assert expand_variables(text, env) == (expected, [])


@pytest.mark.parametrize("text", ["${X}", "$X", "a ${X} b", "${UNSET:-${X}}"])
@pytest.mark.parametrize("env", [{}, {"X": "", "ENT_X": ""}])
def test_unset_or_empty_variable_is_missing(text, env):
    assert expand_variables(text, env)[1] == ["X"]


@pytest.mark.parametrize("seed", range(3))
def test_expansion_matches_posix_shell(seed):
    rng = random.Random(seed)
    env = {name: "".join(rng.choices("ab $\\{}&é1", k=rng.randint(1, 6))) for name in ("A", "AB", "A_1")}
    templates = ["${%s}", "$%s.", "${%s:-other}", "${UNSET:-$%s}", "${EMPTY:-x${%s}}"]
    sample_templates = [
        "".join(rng.choice(templates) % rng.choice(list(env)) + rng.choice(["", " ", "-", "é/", "}"]) for _ in range(4))
        for _ in range(200)
    ]
    env["EMPTY"] = ""
    script = "".join(f'printf "%s\\n" "{text}"\n' for text in sample_templates)
    shell_result = subprocess.run(["/bin/sh"], input=script, env=env, capture_output=True, encoding="utf-8", check=True)
    assert [expand_variables(text, env) for text in sample_templates] == [
        (line, []) for line in shell_result.stdout.splitlines()
    ]


@pytest.mark.parametrize("dialect", [MCPC_DIALECT, *APP_DIALECTS_BY_NAME.values()], ids=lambda dialect: dialect.name)
def test_text_without_variables_is_unchanged(dialect):
    rng = random.Random(dialect.name)
    for _ in range(300):
        template = "".join(rng.choices(["$", "{", "}", ":-", "1", " ", "\\", "\n", "%"], k=12))
        assert expand_variables(template, {}, dialect) == (template, [])


@pytest.mark.parametrize("prefix", ["${a:-", "${input:", "${file:", "{env:", "${a:-{}"])
def test_megabyte_of_unclosed_variables_does_not_hang(prefix):
    template = prefix * (2**20 // len(prefix))
    for dialect in (MCPC_DIALECT, APP_DIALECTS_BY_NAME["vscode"], APP_DIALECTS_BY_NAME["opencode"]):
        assert expand_variables(template, {}, dialect) == (template, [])


def test_entry_fields_are_expanded_from_caller_environment(cli, recorder):
    entry = {"command": "${PYTHON}", "args": [*recorder.entry["args"], "--key=$KEY"], "cwd": "${DIRECTORY}"}
    cli.configure(s={**entry, "env": {**recorder.entry["env"], "FORWARDED": "${KEY}"}})
    for name, key, directory in (("KEY", "two words", cli.home), ("ENT_KEY", "'other'", cli.tmp)):
        process_info = get_process_info(cli, "s", env={"PYTHON": sys.executable, "DIRECTORY": directory, name: key})
        assert process_info["argv"] == [f"--key={key}"]
        assert process_info["env"]["FORWARDED"] == key
        assert process_info["cwd"] == str(directory)


def test_missing_variables_are_listed_and_affect_only_their_server(cli, recorder):
    remote_entry = {"url": "${URL}", "headers": {"X": "${ONE}"}, "oauth": {"clientId": "$ID", "clientSecret": "${TWO}"}}
    cli.configure(local={**recorder.entry, "cwd": "${DIRECTORY}"}, remote=remote_entry, valid=recorder.entry)
    assert cli("call", "local", "echo", exit_code=2).stderr.splitlines() == [
        "error: server 'local': variable 'DIRECTORY' is not set",
        "hint: in your shell, run: export DIRECTORY=...",
    ]
    assert "'ONE', 'ID', 'TWO', 'URL'" in cli("call", "remote", "echo", exit_code=2, kind="missing_variable").message
    assert recorder.list_pids() == []
    assert list(cli("--json").parse_json()["servers"]) == ["valid"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_env_file_syntax_is_parsed(newline):
    env_file_lines = [
        *("# a comment", "", "  ", "PLAIN=a b  ", "export EXPORTED=1", "  SPACED = 2 # comment", "EMPTY=", "NONE= # x"),
        *("URL=http://example.com/?a=b#c", "SINGLE='\\n $X # y'", 'DOUBLE="a\\n\\"b\\" \\\\" # z', 'LONG="one', 'two"'),
        "WINDOWS=C:\\new",
    ]
    assert parse_env_file(newline.join(env_file_lines), "keys.env") == {
        "PLAIN": "a b",
        "EXPORTED": "1",
        "SPACED": "2",
        "EMPTY": "",
        "NONE": "",
        "URL": "http://example.com/?a=b#c",
        "SINGLE": "\\n $X # y",
        "DOUBLE": 'a\n"b" \\',
        "LONG": "one\ntwo",
        "WINDOWS": "C:\\new",
    }


@pytest.mark.parametrize(
    "line",
    [SECRET, "A: b", 'A="open', 'A= "open', "A='a' b", " " * 2**20 + "!"],
    ids=["no_assignment", "colon", "unclosed_quote", "space_and_unclosed_quote", "text_after_quote", "long_line"],
)
def test_env_file_error_has_line_number_but_no_content(line):
    with pytest.raises(ConfigError, match="^keys.env:2: expected NAME=value$") as error_info:
        parse_env_file(f"OK=1\n{line}\n", "keys.env")
    assert error_info.value.kind == "invalid_config"


def test_env_file_supplies_variables_and_is_reloaded_after_edit(cli, recorder):
    entry = {**recorder.entry, "envFile": "keys.env", "args": [*recorder.entry["args"], "${KEY}"]}
    cli.configure(s={**entry, "env": {**entry["env"], "BOTH": "entry"}})
    for key, encoding in (("één", "utf-8-sig"), ("two", "utf-16")):
        (cli.config.parent / "keys.env").write_bytes(f"KEY={key}\r\nBOTH=file\r\n".encode(encoding))
        process_info = get_process_info(cli, "s")
        assert process_info["argv"] == [key]
        assert process_info["env"]["KEY"] == key
        assert process_info["env"]["BOTH"] == "entry"


def test_expanded_values_are_masked_in_output_logs_and_cache(cli, recorder):
    closed_address = f"127.0.0.1:{find_free_port()}"
    failing_script = "import os, sys; sys.exit(f'bad key {sys.argv[1]} {os.environ.get(\"FROM_FILE_KEY\")}')"
    cli.configure(
        valid={**recorder.entry, "args": [*recorder.entry["args"], "${S}"], "persistent": True},
        failing={"command": sys.executable, "args": ["-ISc", failing_script, "$S"], "envFile": "keys.env"},
        executable={"command": "/nonexistent/${S}"},
        directory={**recorder.entry, "cwd": "${DIRECTORY}"},
        remote={
            "url": f"http://{closed_address}/${{S}}?k=${{S}}",
            "headers": {"X-Key": "${S}"},
            "oauth": {"clientId": "$S"},
        },
        host={"url": "${URL}"},
        scheme={"url": "${S}://x"},
        header={"url": closed_address, "headers": {"X": "${S}\n${S}"}},
    )
    (cli.config.parent / "keys.env").write_text(f"FROM_FILE_KEY={SECRET}-2")
    env = {"S": SECRET, "DIRECTORY": f"/nonexistent/{SECRET}/", "URL": f"http://localhost:{find_free_port()}/{SECRET}"}
    command_lines = ["--trace", "--json", "list-servers -v", "doctor", "info valid", "valid -v", "session list --json"]
    command_lines += ["call failing x", "call remote x --trace", "daemon status", "daemon logs"]
    results = [cli(*command_line.split(), env=env, exit_code=None) for command_line in command_lines]
    output = "".join(result.stdout + result.stderr for result in results)
    assert "bad key ${S} ${FROM_FILE_KEY}" in output
    assert "/nonexistent/${S}" in output
    assert SECRET not in output
    assert "localhost" not in output
    files = [path for path in (*cli.home.rglob("*"), *cli.tmp.rglob("*")) if path.is_file()]
    assert any("bad key" in path.read_text() for path in files)  # the cached failure
    assert [path.name for path in files if SECRET in path.read_text()] == ["keys.env"]


def test_expanded_value_is_masked_in_tool_error_but_not_in_result(cli, recorder):
    cli.configure(s={**recorder.entry, "args": [*recorder.entry["args"], "${S}"]})

    def get_call_output(is_error):
        tool_result = {"content": [{"type": "text", "text": f"key {SECRET}"}], "isError": is_error}
        result = cli(
            "s", "echo", json.dumps({"result": tool_result}), "--no-check", env={"S": SECRET}, exit_code=int(is_error)
        )
        return result.stdout + result.stderr

    assert get_call_output(is_error=False) == f"key {SECRET}\n"
    assert "key ${S}" in get_call_output(is_error=True)


def test_expanded_values_are_absent_from_process_command_lines(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "env": {**recorder.entry["env"], "KEY": "${S}"}})
    server_pid = get_process_info(cli_with_daemon, "s", env={"S": SECRET})["pid"]
    daemon_pid = cli_with_daemon("daemon", "status", "--json").parse_json()["pid"]
    ps_output = subprocess.check_output(["ps", "-ww", "-o", "args=", "-p", f"{server_pid},{daemon_pid}"], text=True)
    assert len(ps_output.splitlines()) == 2
    assert SECRET not in ps_output
