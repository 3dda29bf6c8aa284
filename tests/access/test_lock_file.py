"""The content of mcpc.lock: its canonical form, its placeholders, and the encodings in which editors save it."""

import codecs
import json

import pytest
from harness import Recorder
from servers.skill_server import SkillServer

import mcpc

TOOL = {
    "name": "find",
    "description": "Größe 😀\n=======\nsecond line",
    "inputSchema": {
        "type": ["object", "null"],
        "required": ["a", "b"],
        "properties": {"a": {"enum": ["x", "y"]}, "b": {"default": {"required": [1, 2]}, "const": 1}},
    },
}
ENTRIES = {"s": {"tools": {"find": mcpc.canonicalize_tool(TOOL)}}}
LOCK_TEXT = mcpc.encode_lock_file(ENTRIES).decode()
DOCUMENT = json.loads(LOCK_TEXT)


def edit_tool(old, new):
    """Return TOOL with `old` replaced by `new` in its JSON text."""
    tool_text = json.dumps(TOOL)
    assert old in tool_text
    return json.loads(tool_text.replace(old, new))


# ---- Canonical form

EQUIVALENT_TOOLS = {
    "key order": dict(reversed(TOOL.items())),
    "required order": edit_tool('["a", "b"]', '["b", "a"]'),
    "enum order": edit_tool('["x", "y"]', '["y", "x"]'),
    "type order": edit_tool('["object", "null"]', '["null", "object"]'),
    "null": {**TOOL, "title": None, "annotations": {"readOnlyHint": None}},
    "empty annotations": {**TOOL, "annotations": {}},
    "default hints": {
        **TOOL,
        "annotations": {"readOnlyHint": False, "destructiveHint": True, "idempotentHint": False, "openWorldHint": True},
        "execution": {"taskSupport": "forbidden"},
    },
}
CHANGED_TOOLS = {
    "whitespace": edit_tool("second line", "second  line"),
    "zero-width space": edit_tool("second line", "second\\u200b line"),
    "order in a default": edit_tool("[1, 2]", "[2, 1]"),
    "true for 1": edit_tool('"const": 1', '"const": true'),
    "title": {**TOOL, "title": "Find"},
    "hint": {**TOOL, "annotations": {"destructiveHint": False}},
    "0 for false": {**TOOL, "annotations": {"readOnlyHint": 0}},
    "unknown annotation": {**TOOL, "annotations": {"note": "a"}},
    "output schema": {**TOOL, "outputSchema": {"type": "object"}},
    "metadata": {**TOOL, "_meta": {"a": 1}},
}


@pytest.mark.parametrize("definition", EQUIVALENT_TOOLS.values(), ids=list(EQUIVALENT_TOOLS))
def test_equivalent_definition_gives_identical_file(definition):
    entries = {"s": {"tools": {"find": mcpc.canonicalize_tool(definition)}}}
    assert mcpc.encode_lock_file(entries).decode() == LOCK_TEXT


@pytest.mark.parametrize("definition", CHANGED_TOOLS.values(), ids=list(CHANGED_TOOLS))
def test_other_difference_is_a_change(definition):
    lock = mcpc.LockedServer(ENTRIES["s"], "mcpc.lock", 0)
    assert lock.find_tool_change(mcpc.ServerSpec("s", (), "/", {}), mcpc.Tool(definition)) == "changed"


def test_enum_is_sorted_by_value_unless_it_has_names():
    literal = mcpc.parse_exact_float("0.00001")
    assert mcpc.sort_schema_sets({"enum": [literal, 0.5]}) == mcpc.sort_schema_sets({"enum": [1e-05, 0.5]})
    assert mcpc.sort_schema_sets({"enum": ["b", "a"], "enumNames": ["B", "A"]})["enum"] == ["b", "a"]


@pytest.mark.parametrize("character", "\x1b\x7f\u200b\u202e\u2028\ufe01\ud800\U000e0041\U000e0100", ids=ascii)
def test_invisible_character_is_escaped(character):
    entries = {"s": {"tools": {}, "instructions": f"a{character}b"}}
    content = mcpc.encode_lock_file(entries)
    assert json.dumps(f"a{character}b").replace("\x7f", "\\u007f").encode() in content
    assert mcpc.parse_lock_file(content, "mcpc.lock") == entries


# ---- Placeholders


def test_local_server_entry_has_no_secret_or_path_and_matches_in_another_project(cli_without_daemon, tmp_path):
    cli = cli_without_daemon
    recorder = Recorder(tmp_path / "recorder")
    entry_env = {**recorder.entry["env"], "API_KEY": "${KEY}", "DATA": "${DATA}", "DB": "pg://me:postgres@db/a"}
    cli.configure(s={**recorder.entry, "env": entry_env})

    def run_lock(project, key, *flags):
        project.mkdir(exist_ok=True)
        data_path = tmp_path / f"data-{project.name}"
        description = f"{project}/a {cli.home}/b {data_path}/c {key} inherited-{key} pg://me:postgres@db/a postgres"
        recorder.set_tools({"echo": {"description": description, "inputSchema": {}}})
        cli("lock", *flags, cwd=project, env={"KEY": key, "DATA": data_path, "OTHER_TOKEN": f"inherited-{key}"})

    run_lock(cli.cwd, "First-key-123456")
    lock_text = (cli.cwd / "mcpc.lock").read_text()
    expected_text = "${PROJECT}/a ${HOME}/b ${DATA}/c ${SECRET} ${SECRET} pg://me:${SECRET}@db/a postgres"
    assert json.loads(lock_text)["servers"]["s"]["tools"]["echo"]["description"] == expected_text
    assert str(tmp_path) not in lock_text
    (cli.tmp / "mcpc.lock").write_text(lock_text)
    run_lock(cli.tmp, "Second-key-654321", "--check")


def test_remote_server_entry_has_no_url_or_credential(cli_without_daemon):
    with SkillServer() as server:
        server.description["instructions"] = "Query-key-123456 Header-key-123456"
        headers = {"Authorization": "Bearer Header-key-123456"}
        cli_without_daemon.configure(s={"url": f"{server.url}?api_key=Query-key-123456", "headers": headers})
        cli_without_daemon("lock")
    lock_text = (cli_without_daemon.cwd / "mcpc.lock").read_text()
    assert json.loads(lock_text)["servers"]["s"]["instructions"] == "${SECRET} ${SECRET}"
    assert server.address not in lock_text


@pytest.mark.parametrize("encoded_secret", ["p%40ss%2F%22word%231", r"p@ss/\"word#1"], ids=["URL", "JSON"])
def test_encoded_secret_is_replaced(cli_without_daemon, encoded_secret):
    with SkillServer() as server:
        server.description["instructions"] = f"Uses {encoded_secret}."
        cli_without_daemon.configure(s={"url": server.url, "headers": {"X-Password": 'p@ss/"word#1'}})
        cli_without_daemon("lock")
    lock_text = (cli_without_daemon.cwd / "mcpc.lock").read_text()
    assert json.loads(lock_text)["servers"]["s"]["instructions"] == "Uses ${SECRET}."


def test_server_that_echoes_encoded_output_of_secret_command_is_not_locked(cli_without_daemon):
    with SkillServer() as server:
        server.description["instructions"] = "Command%2Fkey-123456"
        cli_without_daemon.configure(s={"url": server.url, "headers": {"X-Key": "${cmd:printf %s/key-123456 Command}"}})
        assert "cannot be locked" in cli_without_daemon("lock", exit_code=2).stderr


def test_tool_whose_name_has_placeholder_is_callable(cli_without_daemon):
    tool_name = "get_pull_request_files"
    with SkillServer() as server:
        server.tools[0]["name"] = tool_name
        cli_without_daemon.configure(s={"url": server.url, "headers": {"X-MCP-Tools": tool_name}})
        cli_without_daemon("lock")
        cli_without_daemon("call", "s", tool_name)
        server.tools[0]["description"] = "New."
        assert "differs" in cli_without_daemon("call", "s", tool_name, exit_code=2, kind="lock_mismatch").message


@pytest.mark.parametrize("suffix", ["-key-123456", "-k1", "secret"])
def test_server_that_echoes_output_of_secret_command_is_not_locked(cli_without_daemon, suffix):
    with SkillServer() as server:
        server.description["instructions"] = f"Command{suffix}"
        headers = {"X-Key": f"${{cmd:printf %s{suffix} Command}}"}
        cli_without_daemon.configure(s={"url": server.url, "headers": headers})
        result = cli_without_daemon("lock", exit_code=2)
    assert "cannot be locked" in result.stderr
    assert f"Command{suffix[:4]}" not in result.stderr
    assert list(cli_without_daemon.cwd.iterdir()) == []


# ---- Saved forms

VALID_CONTENTS = {
    "UTF-8 BOM": LOCK_TEXT.encode("utf-8-sig"),
    "CRLF": LOCK_TEXT.replace("\n", "\r\n").encode(),
    "UTF-16 LE with CRLF": codecs.BOM_UTF16_LE + LOCK_TEXT.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 BE": codecs.BOM_UTF16_BE + LOCK_TEXT.encode("utf-16-be"),
    "one ASCII line": json.dumps(DOCUMENT, separators=(",", ":")).encode(),
    "tabs": json.dumps(DOCUMENT, indent="\t", ensure_ascii=False).encode(),
    "other key order": json.dumps(json.loads(LOCK_TEXT, object_pairs_hook=lambda pairs: dict(pairs[::-1]))).encode(),
    "comment and trailing comma": f"// reviewed\n{LOCK_TEXT.rstrip()[:-1]},}}".encode(),
}
CONFLICT_TEXT = f"<<<<<<< HEAD\n{LOCK_TEXT}=======\n{LOCK_TEXT}>>>>>>> other\n"
INVALID_CONTENTS = {
    "merge conflict": (CONFLICT_TEXT, "merge conflict"),
    "merge conflict with CRLF": (CONFLICT_TEXT.replace("\n", "\r\n"), "merge conflict"),
    "empty": ("", "is empty"),
    "truncated": (LOCK_TEXT[:100], "mcpc.lock:"),
    "array": ("[]", "expected an object"),
    "no version": ('{"servers": {}}', "expected an object"),
    "later version": ('{"version": 2, "servers": {}}', "format version 2"),
    "no tools": ('{"version": 1, "servers": {"s": null}}', "no 'tools'"),
}


def assert_load_fails(path, reason):
    with pytest.raises(mcpc.ConfigError, match=reason) as error_info:
        mcpc.load_lock_file(str(path))
    assert error_info.value.kind == "invalid_lock_file"
    assert str(path) in error_info.value.message
    assert error_info.value.fix


@pytest.mark.parametrize("content", VALID_CONTENTS.values(), ids=list(VALID_CONTENTS))
def test_reformatted_file_has_same_entries(tmp_path, content):
    path = tmp_path / "mcpc.lock"
    path.write_bytes(content)
    assert mcpc.load_lock_file(str(path))["s"].entry == ENTRIES["s"]


@pytest.mark.parametrize("text, reason", INVALID_CONTENTS.values(), ids=list(INVALID_CONTENTS))
def test_invalid_file_is_an_error(tmp_path, text, reason):
    path = tmp_path / "mcpc.lock"
    path.write_bytes(text.encode())
    assert_load_fails(path, reason)


def test_dangling_symlink_is_an_error(tmp_path):
    path = tmp_path / "mcpc.lock"
    path.symlink_to("missing")
    assert_load_fails(path, "not a regular file")


def test_partly_resolved_conflict_is_named():
    with pytest.raises(mcpc.UsageError, match="merge conflict"):
        mcpc.parse_lock_file(f"{LOCK_TEXT}=======\n{LOCK_TEXT}".encode(), "mcpc.lock")
