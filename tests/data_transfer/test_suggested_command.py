"""The command that follows a truncated result runs in a real shell, whatever the keys and the path."""

import json
import os
import subprocess

import pytest

ROWS = [{"id": number, "name": f"row {number}"} for number in range(100)]
JSON_VALUES = [
    ROWS,
    [{"rows": ROWS}],
    *({"data": {key: ROWS}, "next": "c2"} for key in ("items", "end", "E1", 'it\'s \\(odd) "é"', "0", "")),
    {"@odata": {"$values": ROWS}},
]


def build_text_block(text):
    return {"type": "text", "text": text}


RESULT_BUILDERS = {
    "text": lambda value: {"content": [build_text_block(json.dumps(value))]},
    "second_block": lambda value: {"content": [build_text_block("Found."), build_text_block(json.dumps(value))]},
    "structured": lambda value: {"content": [], "structuredContent": value},
}


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])
@pytest.mark.parametrize("result_format", RESULT_BUILDERS)
def test_suggested_command_prints_first_items(cli_with_daemon, recorder, result_format, flags):
    recorder.set_tools({"any": {}})
    cli_with_daemon.configure(s=recorder.entry)
    command_directory = os.path.dirname(cli_with_daemon.mcpc_command[-1])
    env = {**cli_with_daemon.env, "PATH": f"{command_directory}{os.pathsep}{cli_with_daemon.env['PATH']}"}
    for value in JSON_VALUES:
        arguments = json.dumps({"result": RESULT_BUILDERS[result_format](value)})
        result = cli_with_daemon("call", "s", "any", arguments, "--max-bytes", 600, "--output-dir", "it's here", *flags)
        command = (result.parse_json()["content"][0]["text"] if flags else result.stdout).splitlines()[-1]
        completed_process = subprocess.run(["sh", "-c", command], env=env, capture_output=True, text=True)
        assert completed_process.returncode == 0, (command, completed_process.stderr)
        assert json.loads(completed_process.stdout) == ROWS[:3], command
