"""The output of `mcpc skill` passes the reference validator of the Agent Skills format."""

import json
import re
import subprocess

import pytest
from interop.real_servers import INSTALL_DIRECTORY

VALIDATOR = INSTALL_DIRECTORY / "catalogs" / "python" / "bin" / "agentskills"


def validate_skill(result, skills_directory):
    """Save the stdout of `result` at the path that its stderr names, validate it, and return its properties."""
    skill_path = skills_directory / re.search(r"(?m)^note: .* (\S+/SKILL\.md)", result.stderr)[1]
    skill_path.parent.mkdir()
    skill_path.write_bytes(result.stdout_bytes)
    completed_process = subprocess.run([VALIDATOR, "validate", skill_path.parent], capture_output=True, text=True)
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr
    return json.loads(subprocess.check_output([VALIDATOR, "read-properties", skill_path.parent]))


@pytest.mark.parametrize("flags", [[], ["--restricted"]], ids=["unrestricted", "restricted"])
def test_general_skill_passes_validator(cli_without_daemon, tmp_path, flags):
    assert validate_skill(cli_without_daemon(*flags, "skill"), tmp_path)["name"] == "mcpc"


def test_skill_of_each_large_server_is_valid_and_lists_every_tool(catalog_cli, tmp_path):
    for server, tools in catalog_cli.tools.items():
        result = catalog_cli("skill", server)
        assert validate_skill(result, tmp_path)["name"] == f"mcpc-{server}"
        assert [tool["name"] for tool in tools if f"\n{tool['name']}(" not in result.stdout] == []
        assert result.stdout.count("\n") < 500
    instructions = catalog_cli("info", "ms365", "--json").parse_json()["instructions"]
    assert instructions.strip() in catalog_cli("skill", "ms365").stdout


@pytest.mark.parametrize(
    "name, description",
    [
        ("My__Server.2", 'Says: "a" # b\n---\nname: other \\ <b>'),
        ("x" * 58 + "-y" * 10, "long " * 1000),
        ("名前", "😀 \x1b[0m \x85\u2028\ufffe"),
    ],
    ids=["markup", "long", "unicode"],
)
def test_skill_is_valid_for_unusual_name_and_description(cli_without_daemon, recorder, tmp_path, name, description):
    cli_without_daemon.configure(**{name: {**recorder.entry, "description": description}})
    properties = validate_skill(cli_without_daemon("skill", name), tmp_path)
    assert properties["name"] != "mcpc", "the server's skill would overwrite the general skill"
    assert "echo" in properties["description"]
