"""The output of `call`, `read` and `prompt` on real servers, for valid and for mistyped commands."""

import json
from pathlib import Path


def test_edit_file_follows_its_signature_and_typos_edit_nothing(core_cli):
    signature = "edit_file(path, edits:[{oldText, newText}], dryRun?:bool=false) [destructive]"
    assert f"\n{signature}" in core_cli("list-tools", "filesystem").stdout
    path = core_cli.cwd / "notes.txt"
    path.write_text("version 007\n")
    arguments = ["call", "filesystem", "edit_file", f"path={path}", "edits=[{oldText: '007', newText: '1.10'}]"]
    typo_error_result = core_cli(*arguments, "dryrun=true", exit_code=2, kind="invalid_arguments")
    assert "'dryrun'" in typo_error_result.message
    assert "did you mean dryRun?" in typo_error_result.message
    assert "+version 1.10" in core_cli(*arguments, "dryRun=true").stdout
    move_arguments = [f"source={path}", f"destination={path}.moved"]
    core_cli("call", "filesystem", "remove_file", *move_arguments, exit_code=2, kind="unknown_tool")
    assert path.read_text() == "version 007\n"
    core_cli(*arguments)
    assert path.read_text() == "version 1.10\n"


def test_image_is_saved_and_not_printed(core_cli):
    image_path = core_cli.cwd / "a.png"
    image_path.write_bytes(bytes(range(256)) * 40)
    stdout = core_cli("call", "filesystem", "read_media_file", f"path={image_path}").stdout
    assert len(stdout) < 400
    saved_path = Path(stdout.partition(" (image/png, 10240 bytes)\n")[0])
    assert saved_path.read_bytes() == image_path.read_bytes()


def test_single_resource_is_written_to_pipe_as_raw_bytes(core_cli):
    arguments = ["read", "everything", "demo://resource/dynamic/blob/{resourceId}", "resourceId=3"]
    for env in ({}, {"MCPC_MAX_BYTES": 1000}):
        stdout = core_cli(*arguments, env=env).stdout
        assert stdout.startswith("Resource 3:")
        assert not stdout.endswith("\n")
    for flags in (["--output-dir", "saved"], ["--max-bytes", 5]):
        assert not core_cli(*arguments, *flags).stdout.startswith("Resource 3:")
    assert next((core_cli.cwd / "saved").iterdir()).read_text().startswith("Resource 3:")
    uri = "demo://resource/static/document/features.md"
    assert core_cli("everything", uri).stdout == core_cli("everything", uri, "-r").parse_json()["contents"][0]["text"]


def test_prompt_is_validated_and_printed_with_roles(core_cli):
    assert "args-prompt(city, state?)" in core_cli("list-prompts", "everything").stdout
    assert core_cli("prompt", "everything", "args-prompt", "city=007").stdout == "user: What's weather in 007?\n"
    missing_argument_result = core_cli("everything", "prompt/args-prompt", exit_code=2, kind="invalid_arguments")
    assert "missing required key 'city'" in missing_argument_result.message
    unknown_prompt_result = core_cli("prompt", "everything", "arg-prompt", exit_code=2, kind="unknown_prompt")
    assert "did you mean args-prompt" in unknown_prompt_result.message


def test_structured_content_that_duplicates_text_is_not_reported(core_cli):
    path = core_cli.cwd / "quoted.txt"
    path.write_text('a "b"\n\té\n')
    for arguments in (
        ["filesystem", "read_text_file", f"path={path}"],
        ["filesystem", "directory_tree", f"path={core_cli.cwd}"],
        ["memory", "create_entities", "entities=[{name: 'é', entityType: 'a', observations: ['b\\nc']}]"],
        ["everything", "get-structured-content", "location=Chicago"],
    ):
        assert core_cli("call", *arguments).stderr == ""
        assert core_cli("call", *arguments, "--json").parse_json()["structuredContent"]


def test_structured_content_with_additional_keys_is_printed_to_stderr(core_cli):
    arguments = ["call", "memory", "delete_entities", "entityNames=é"]
    result = core_cli(*arguments)
    assert result.stdout == "Entities deleted successfully\n"
    note_line, json_line = result.stderr.splitlines()
    assert note_line.startswith("note: ")
    assert "--json" in note_line
    assert json.loads(json_line) == {"success": True, "message": "Entities deleted successfully"}
    assert core_cli(*arguments, "--json").parse_json()["structuredContent"] == json.loads(json_line)
