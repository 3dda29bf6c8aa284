"""Relative paths in a call's arguments, when the caller and the server have different working directories."""

import json
import shlex

import pytest
from sessions.helpers import create_repository

import mcpc

STRING_SCHEMA = {"type": "string"}
SCHEMA = {"type": "object", "properties": {"path": STRING_SCHEMA, "text": STRING_SCHEMA}}


@pytest.fixture
def subdirectory(tmp_path, recorder):
    """A subdirectory of the project root, for a server with a destructive, an additive and a read-only tool."""
    annotations = {"write": {}, "append": {"destructiveHint": False}, "read": {"readOnlyHint": True}}
    recorder.set_tools({name: {"inputSchema": SCHEMA, "annotations": hints} for name, hints in annotations.items()})
    return create_repository(tmp_path.resolve() / "project") / "sub"


def test_hint_suggests_absolute_path_and_no_check(cli, recorder, subdirectory):
    cli.configure(s=recorder.entry)
    hint = cli("call", "s", "write", "path=a b.txt", cwd=subdirectory, exit_code=2, kind="ambiguous_path").hint
    assert shlex.quote(f"path={subdirectory / 'a b.txt'}") in hint
    assert "--no-check" in hint
    assert recorder.list_calls() == []
    assert cli("call", "s", "write", "path=a b.txt", "--no-check", cwd=subdirectory).parse_json() == {"path": "a b.txt"}
    assert cli("call", "s", "write", "path=a.txt", cwd=subdirectory.parent).parse_json() == {"path": "a.txt"}
    cli("call", "s", "write", f"path={subdirectory / 'a.txt'}", "text=a.txt", cwd=subdirectory)


@pytest.mark.parametrize(
    "tool, accepted_values",
    [("read", ["server-file", "missing"]), ("append", ["server-file"]), ("write", [])],
)
def test_path_parameter_is_sent_only_if_unambiguous(cli_with_daemon, recorder, subdirectory, tool, accepted_values):
    cli_with_daemon.configure(s=recorder.entry)
    (subdirectory / "caller-file").touch()
    (subdirectory.parent / "server-file").touch()
    for path_argument in ("caller-file", ".", "./missing", "../missing", "server-file", "missing"):
        expected_error = {} if path_argument in accepted_values else {"exit_code": 2, "kind": "ambiguous_path"}
        result = cli_with_daemon("call", "s", tool, f"path={path_argument}", cwd=subdirectory, **expected_error)
        assert str(subdirectory.parent) in result.stderr
    assert [call["arguments"]["path"] for call in recorder.list_calls()] == accepted_values


def test_non_path_parameter_is_checked_only_for_existing_file_in_write_call(cli_with_daemon, recorder, subdirectory):
    cli_with_daemon.configure(s=recorder.entry)
    (subdirectory / "report.csv").touch()
    (subdirectory / "docs").mkdir()
    result = cli_with_daemon(
        "call", "s", "write", "text=report.csv", cwd=subdirectory, exit_code=2, kind="ambiguous_path"
    )
    assert f"text={subdirectory / 'report.csv'}" in result.hint
    for tool, path_argument in (("read", "report.csv"), ("write", "docs"), ("write", "missing.csv"), ("write", ".")):
        assert cli_with_daemon("call", "s", tool, f"text={path_argument}", cwd=subdirectory).stderr == ""


def test_hint_covers_all_arguments_and_only_existing_directories(cli_without_daemon, recorder, subdirectory):
    cli_without_daemon.configure(s=recorder.entry)
    (subdirectory / "report.csv").touch()
    (subdirectory.parent / "output").mkdir()
    result = cli_without_daemon(
        "call",
        "s",
        "write",
        "path=output/new.csv",
        "text=report.csv",
        cwd=subdirectory,
        exit_code=2,
        kind="ambiguous_path",
    )
    assert f"text={subdirectory / 'report.csv'}" in result.hint
    assert f"path={subdirectory.parent / 'output' / 'new.csv'}" in result.hint
    assert str(subdirectory / "output") not in result.stderr


def test_server_cwd_is_reported_if_result_has_relative_path(cli_with_daemon, recorder, subdirectory):
    def get_stderr(text, cwd):
        result = json.dumps({"content": [{"type": "text", "text": text}]})
        return cli_with_daemon("call", "s", "read", f"result:={result}", "--no-check", cwd=cwd).stderr

    cli_with_daemon.configure(s=recorder.entry)
    (subdirectory.parent / "page.png").touch()
    assert str(subdirectory.parent) in get_stderr("Saved [screenshot](page.png).", subdirectory)
    assert get_stderr("Saved page.png.", subdirectory.parent) == ""
    assert (
        get_stderr(
            f"Saved {subdirectory.parent / 'page.png'}, not missing.png or https://example.com/page.png", subdirectory
        )
        == ""
    )


def test_server_with_cwd_dot_receives_a_relative_path_unchecked(cli, recorder, subdirectory):
    cli.configure(s={**recorder.entry, "cwd": "."})
    assert cli("call", "s", "write", "path=a.txt", cwd=subdirectory).parse_json() == {"path": "a.txt"}


def test_symlink_to_server_cwd_is_not_ambiguous(cli_without_daemon, recorder, subdirectory):
    (cli_without_daemon.home / "link").symlink_to(subdirectory)
    cli_without_daemon.configure(s={**recorder.entry, "cwd": "~/link"})
    assert cli_without_daemon("call", "s", "write", "path=a.txt", cwd=subdirectory).parse_json() == {"path": "a.txt"}


def test_batch_line_with_ambiguous_path_is_rejected(cli_with_daemon, recorder, subdirectory):
    cli_with_daemon.configure(s=recorder.entry)
    line = json.dumps({"server": "s", "tool": "write", "arguments": {"path": "a.txt"}})
    error = cli_with_daemon("batch", input=line, cwd=subdirectory, exit_code=None).parse_json()["error"]
    assert error["kind"] == "ambiguous_path"
    assert str(subdirectory / "a.txt") in error["fix"]
    assert recorder.list_calls() == []


def list_path_values(arguments, name="tool", **properties):
    tool = mcpc.Tool({"name": name, "inputSchema": {"type": "object", "properties": properties}})
    return [path for key, path in mcpc.iter_relative_path_candidates(arguments) if mcpc.is_path_parameter(tool, key)]


@pytest.mark.parametrize("key", "path filePath file_path filename repo_path outputDir directory folder cwd".split())
def test_path_parameter_is_detected_by_name_at_any_depth(key):
    assert list_path_values({key: "a", "edits": [{key: "b"}], "other": {key: ["c", "/d"]}}) == ["a", "b", "c"]


@pytest.mark.parametrize("key", "text url xpath jsonPath json_path profile aws_profile awsProfile direction".split())
def test_other_parameter_names_are_not_paths(key):
    assert list_path_values({key: "a"}) == []


@pytest.mark.parametrize("value", ["/a", "~/a", "file:///a", "s3://bucket/a", "", "two\nlines", 7])
def test_absolute_path_url_or_invalid_value_is_not_a_relative_path(value):
    assert list_path_values({"path": value}) == []


def test_source_and_destination_are_paths_only_for_file_tools():
    assert list_path_values({"source": "a", "destination": "b"}, "move_file") == ["a", "b"]
    assert list_path_values({"source": "a"}, "copy", source={**STRING_SCHEMA, "description": "The file to copy"}) == [
        "a"
    ]
    assert list_path_values({"source": "en", "target": "de"}, "translate") == []


def test_parameter_described_as_file_is_checked_in_read_call(cli_without_daemon, recorder, subdirectory):
    schema = {
        "properties": {"attachment": {**STRING_SCHEMA, "description": "The file to attach"}, "text": STRING_SCHEMA}
    }
    recorder.set_tools({"preview": {"inputSchema": schema, "annotations": {"readOnlyHint": True}}})
    cli_without_daemon.configure(s=recorder.entry)
    (subdirectory / "a.txt").touch()
    result = cli_without_daemon(
        "call", "s", "preview", "attachment=a.txt", cwd=subdirectory, exit_code=2, kind="ambiguous_path"
    )
    assert f"attachment={subdirectory / 'a.txt'}" in result.hint
    cli_without_daemon("call", "s", "preview", "attachment=none", "text=a.txt", cwd=subdirectory)
    assert [call["arguments"] for call in recorder.list_calls()] == [{"attachment": "none", "text": "a.txt"}]
