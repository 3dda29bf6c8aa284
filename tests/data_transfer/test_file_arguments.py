"""key@base64=FILE, binary files in key@=FILE, and the files that restricted mode can read."""

import base64
import json
import os

import pytest
from servers.data_setup import IMAGE_BYTES, build_image_block, list_saved_paths, parametrize_restrictions

CALL = ("call", "s", "get")
IMAGE_BASE64 = base64.b64encode(IMAGE_BYTES).decode()


def write_private_file(path, mode=0o600):
    path.write_text(json.dumps({"token": "private"}))
    path.chmod(mode)
    return path


def test_base64_sends_files_and_stdin(cli, server):
    (cli.cwd / "a=b.png").write_bytes(IMAGE_BYTES)
    (cli.cwd / "empty").touch()
    (cli.cwd / "digits").write_bytes(base64.b64decode("1234"))
    cli(*CALL, "body@base64=-", "tags@base64=a=b.png", "tags@base64=empty", "untyped@base64=digits", input=IMAGE_BYTES)
    assert server.list_arguments() == [{"body": IMAGE_BASE64, "tags": [IMAGE_BASE64, ""], "untyped": "1234"}]


def test_large_file_is_sent_intact(shared_cli, server):
    data = IMAGE_BYTES * 20_000
    (shared_cli.cwd / "large.png").write_bytes(data)
    shared_cli("--restricted", "call", "s", "post", "body@base64=large.png")
    is_intact = base64.b64decode(server.list_arguments()[0]["body"]) == data
    assert is_intact


def test_binary_file_as_text_names_the_base64_form(shared_cli, server):
    (shared_cli.cwd / "shot.png").write_bytes(IMAGE_BYTES)
    result = shared_cli(*CALL, "body@=shot.png", exit_code=2, kind="invalid_encoding")
    assert "body@base64=shot.png" in result.hint
    assert server.list_calls() == []


def test_text_with_nul_is_sent_with_a_warning(shared_cli, server):
    (shared_cli.cwd / "archive").write_bytes(b"valid UTF-8 with \0")
    result = shared_cli("call", "s", "get", "body@=archive", "--dry-run")
    assert result.parse_json() == {"body": "valid UTF-8 with \0"}
    assert "body@base64=archive" in result.stderr


@pytest.mark.parametrize(
    ("argument", "kind"), [("body@base64=missing", "file_error"), ("@base64=a", "invalid_arguments")]
)
def test_invalid_base64_argument_sends_nothing(shared_cli, server, argument, kind):
    shared_cli(*CALL, argument, exit_code=2, kind=kind)
    assert server.list_calls() == []


@parametrize_restrictions
def test_restricted_mode_sends_a_saved_image(cli, server, restriction):
    server.set_result({"content": [build_image_block()]})
    (path,) = list_saved_paths(cli(restriction, *CALL).stdout)
    cli(restriction, *CALL, f"body@base64={path}")
    assert server.list_arguments()[-1] == {"body": IMAGE_BASE64}


def test_restricted_mode_does_not_overwrite_a_saved_file(shared_cli, server):
    server.set_result({"content": [build_image_block()]})
    (path,) = list_saved_paths(shared_cli(*CALL).stdout)
    shared_cli("--restricted", *CALL, "--save", path, exit_code=2, kind="access_denied")


@pytest.mark.parametrize("prefix", ["jmespath @ ", "batch ", "call s get body@base64="])
def test_restricted_mode_rejects_a_file_outside_the_project(shared_cli, prefix):
    *arguments, last_argument = prefix.split(" ")
    path = write_private_file(shared_cli.tmp / "private.json")
    shared_cli("--restricted", *arguments, f"{last_argument}{path}", exit_code=2, kind="access_denied")


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
def test_restricted_mode_rejects_a_link_named_like_a_saved_file(shared_cli, create_link):
    path = shared_cli.tmp / f"mcpc-{create_link.__name__:_<8}.json"
    create_link(write_private_file(shared_cli.home / "private.json"), path)
    shared_cli("--restricted", "jmespath", "@", path, exit_code=2, kind="access_denied")


def test_restricted_mode_rejects_a_similar_name_with_another_mode(shared_cli):
    path = write_private_file(shared_cli.tmp / "mcpc-abcd1234.json", 0o644)
    shared_cli("--restricted", "jmespath", "@", path, exit_code=2, kind="access_denied")


def test_restricted_mode_rejects_a_similar_name_in_another_directory(shared_cli):
    path = write_private_file(shared_cli.home / "mcpc-accounts.json")
    shared_cli("--restricted", "jmespath", "@", path, exit_code=2, kind="access_denied")
