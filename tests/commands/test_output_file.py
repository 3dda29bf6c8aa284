"""-o replaces its file atomically."""

import json
import os
import stat

import pytest
from servers.faulty_peers import FaultyStdio
from servers.large_payloads import build_text_arguments

ECHO_CALL = ("call", "s", "echo", "--no-check")


@pytest.fixture
def output_file(cli, recorder):
    cli.configure(s=recorder.entry)
    path = cli.cwd / "out.json"
    path.write_text("old")
    return path


def test_output_follows_symlink_and_preserves_mode(cli, output_file):
    output_file.chmod(0o640)
    (cli.cwd / "link").symlink_to(output_file)
    assert cli(*ECHO_CALL, "text=a", "-o", "link").parse_json() == {"text": "a"}
    assert json.loads(output_file.read_text()) == [{"type": "text", "text": '{"text": "a"}'}]
    assert stat.S_IMODE(output_file.stat().st_mode) == 0o640
    assert sorted(os.listdir(cli.cwd)) == ["link", "out.json"]


def test_call_without_result_preserves_existing_file(cli, output_file):
    cli("call", "s", "absent", "{}", "-o", output_file, exit_code=2, kind="unknown_tool")
    cli.run_until_timeout(*ECHO_CALL, "sleep:=600", "-o", output_file)
    assert output_file.read_text() == "old"
    assert os.listdir(cli.cwd) == ["out.json"]


def test_partial_write_preserves_existing_file(cli, output_file):
    cli.configure(s=FaultyStdio(cli.tmp / "server").entry)
    cli.mcpc_command = ["sh", "-c", 'ulimit -S -f 100; exec "$@"', "sh", *cli.mcpc_command]
    arguments = json.dumps(build_text_arguments("ascii", 500_000))
    result = cli("call", "s", "verbatim", arguments, "-o", output_file, exit_code=1, kind="output_not_saved")
    assert len(result.stdout) > 400_000
    assert str(output_file) in result.message
    assert output_file.read_text() == "old"
    assert os.listdir(cli.cwd) == ["out.json"]


def test_directory_is_rejected_before_call(cli, recorder, output_file):
    result = cli(*ECHO_CALL, "text=a", "-o", cli.tmp, exit_code=2, kind="file_error")
    assert str(cli.tmp) in result.message
    assert recorder.list_calls() == []
