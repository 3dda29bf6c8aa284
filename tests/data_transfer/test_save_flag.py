"""--save writes the text, the selection or the bytes of a result to a file."""

import base64
import json
import os

import pytest
from harness import wait_until
from servers.data_setup import (
    IMAGE_BYTES,
    build_error_result,
    build_image_block,
    list_saved_paths,
    parametrize_restrictions,
)
from servers.rpc import build_text_result

CALL = ("call", "s", "get")


@pytest.mark.parametrize("text", ["é\r\n\x1b[1m  no final newline ", '{ "price" : 1.10 }\n\n', ""])
def test_text_is_saved_exactly(shared_cli, server, text):
    server.set_text(text)
    result = shared_cli(*CALL, "--save", "out.txt", "--max-bytes", 5)
    assert (shared_cli.cwd / "out.txt").read_bytes() == text.encode()
    assert len(result.stdout.splitlines()) == 1
    assert "out.txt" in result.stdout
    assert result.stderr == ""


def test_selection_is_saved_as_it_would_be_printed(shared_cli, server):
    server.set_text('{"prices": [1.10], "name": "a\\nb"}')
    shared_cli(*CALL, "-q", "prices", "--save", "out")
    assert (shared_cli.cwd / "out").read_text() == "[1.10]\n"
    shared_cli(*CALL, "-q", "name", "--save", "out")
    assert (shared_cli.cwd / "out").read_text() == "a\nb"


def test_summary_is_json_under_json(shared_cli, server):
    server.set_text("é")
    assert shared_cli(*CALL, "--save", "out", "--json").parse_json() == {
        "file": str(shared_cli.cwd / "out"),
        "bytes": 2,
    }


def test_image_is_saved_as_bytes(cli, server):
    server.set_result({"content": [{"type": "text", "text": "Took a screenshot."}, build_image_block()]})
    result = cli(*CALL, "--save", "shot.png")
    assert (cli.cwd / "shot.png").read_bytes() == IMAGE_BYTES
    assert len(result.stdout.splitlines()) == 1
    assert "Took a screenshot." in result.stderr


def test_blob_is_saved_as_bytes(shared_cli, server):
    server.set_result({"contents": [{"uri": "data://a", "blob": base64.b64encode(IMAGE_BYTES).decode()}]})
    shared_cli("read", "s", "data://a", "--save", "out.bin")
    assert (shared_cli.cwd / "out.bin").read_bytes() == IMAGE_BYTES


def test_request_saves_the_complete_result(shared_cli, server):
    server.set_result({"total": 2})
    shared_cli("request", "s", "items/list", "--save", "out.json")
    assert json.loads((shared_cli.cwd / "out.json").read_text()) == {"total": 2}


def test_several_images_are_all_kept(shared_cli, server):
    server.set_result({"content": [build_image_block(b"first"), build_image_block(b"second")]})
    result = shared_cli(*CALL, "--save", "shot.png", exit_code=1)
    assert [path.read_bytes() for path in list_saved_paths(result.stdout)] == [b"first", b"second"]
    assert list(shared_cli.cwd.iterdir()) == []


def test_text_is_not_saved_under_an_image_name(shared_cli, server):
    server.set_text("The page did not load.")
    result = shared_cli(*CALL, "--save", "shot.png", exit_code=1, kind="output_not_saved")
    assert list_saved_paths(result.hint)[0].read_text() == "The page did not load."
    assert list(shared_cli.cwd.iterdir()) == []


@pytest.mark.parametrize(
    ("tool_result", "arguments", "exit_code"),
    [
        (build_error_result("quota exceeded"), [], 1),
        (build_text_result("{}"), ["cursor=unknown"], 1),
        (build_text_result("{}"), ["offset=text"], 2),
        (build_text_result("{}"), ["-q", "abs(@)"], 1),
        ({"content": [{**build_image_block(), "data": "A"}]}, [], 1),
    ],
    ids=["tool_error", "protocol_error", "invalid_argument", "query_error", "invalid_base64"],
)
def test_failure_leaves_the_file_unchanged(shared_cli, server, tool_result, arguments, exit_code):
    server.set_result(tool_result)
    path = shared_cli.cwd / "out"
    path.write_text("previous")
    shared_cli(*CALL, *arguments, "--save", path, exit_code=exit_code)
    assert path.read_text() == "previous"
    assert list(shared_cli.cwd.iterdir()) == [path]


def test_replacement_is_atomic_and_keeps_the_mode(cli, server):
    server.set_text("current")
    path = cli.cwd / "out"
    path.write_text("previous")
    path.chmod(0o640)
    with path.open() as reader:
        cli(*CALL, "--save", path)
        assert reader.read() == "previous"
    assert path.read_text() == "current"
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("path", ["missing/out", "."])
def test_unwritable_path_sends_nothing(cli, server, path):
    cli(*CALL, "--save", path, exit_code=2, kind="file_error")
    assert server.list_calls() == []


def test_empty_path_sends_nothing(shared_cli, server):
    shared_cli(*CALL, "--save", "", exit_code=2)
    assert server.list_calls() == []


def test_result_is_kept_if_the_directory_is_removed_during_the_call(shared_cli, server, tmp_path):
    server.set_text("created")
    (shared_cli.cwd / "output").mkdir()
    process = shared_cli.start(*CALL, f"until={tmp_path / 'release'}", "--save", "output/out")
    wait_until(server.list_calls)
    os.rmdir(shared_cli.cwd / "output")
    (tmp_path / "release").touch()
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 1
    assert list_saved_paths(stderr.decode())[0].read_text() == "created"


@pytest.mark.parametrize("name", ["shot.png", "SHOT.JPG"])
def test_output_flag_rejects_an_image_name(shared_cli, server, name):
    result = shared_cli(*CALL, "-o", name, exit_code=2)
    assert f"--save {name}" in result.stderr
    assert server.list_calls() == []
    assert list(shared_cli.cwd.iterdir()) == []


@parametrize_restrictions
def test_restricted_mode_saves_in_the_project(cli, server, restriction):
    server.set_result({"content": [build_image_block()]})
    cli(restriction, *CALL, "--save", "shot.png")
    assert (cli.cwd / "shot.png").read_bytes() == IMAGE_BYTES


@pytest.mark.parametrize("path", ["../outside", ".hidden", "AGENTS.md", "symlink"])
def test_restricted_mode_rejects_a_protected_path(shared_cli, server, path):
    (shared_cli.cwd / "symlink").symlink_to(shared_cli.home / "outside")
    shared_cli("--restricted", *CALL, "--save", path, exit_code=2, kind="access_denied")
    assert server.list_calls() == []


def test_read_only_mode_does_not_overwrite(shared_cli):
    path = shared_cli.cwd / "out"
    path.write_text("previous")
    shared_cli("--read-only", *CALL, "--save", path, exit_code=2, kind="access_denied")
    assert path.read_text() == "previous"
