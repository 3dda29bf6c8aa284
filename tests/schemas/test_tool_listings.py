"""How `info`, `list-tools` and the overview describe tools."""

import json
import re
import shlex

import pytest
from harness import Recorder
from schemas.schema_builders import (
    INT,
    STR,
    build_object_schema,
)

EDIT_TOOL = {
    "description": "Edits a file. All of this is in info.",
    "annotations": {"destructiveHint": True},
    "inputSchema": build_object_schema(
        "path",
        "edits",
        path={**STR, "description": "The file path", "minLength": 2, "default": "a default that is rather long"},
        edits={"type": "array", "items": build_object_schema("old", old={**STR, "description": "The text to replace"})},
    ),
    "outputSchema": build_object_schema("changed", changed=INT),
    "x-vendor": [1.5, None],
}
EDIT_SIGNATURE = "edit(path?, edits:[{old}]) [destructive]"


@pytest.fixture
def server(cli, tmp_path):
    server = Recorder(tmp_path / "files", {"edit": EDIT_TOOL, "ping": {}})
    cli.configure(files={**server.entry, "description": "My files"})
    return server


def test_info_prints_signature_descriptions_and_runnable_example(cli, server):
    *info_lines, example = cli("info", "files", "edit").stdout.splitlines()
    assert info_lines == [
        EDIT_SIGNATURE,
        "Edits a file. All of this is in info.",
        '  path: The file path (minLength 2) (default "a default that is rather long")',
        "  edits[].old: The text to replace",
        "Returns: {changed:int}",
    ]
    assert server.list_calls() == []
    sent_arguments = cli(*shlex.split(example.removeprefix("Example: mcpc "))).parse_json()
    assert sent_arguments == {"path": "a default that is rather long", "edits": [{"old": "OLD"}]}


def test_info_with_parameter_path_prints_only_that_parameter(cli, server):
    assert cli("info", "files", "edit", "edits").stdout == "edits: [{old}]\n  edits[].old: The text to replace\n"
    assert cli("info", "files", "edit", "edits.old").stdout == "edits.old: str\nThe text to replace\n"
    assert cli("info", "files", "edit", "edits[].old", "--json").parse_json() == {
        **STR,
        "description": "The text to replace",
    }
    result = cli("info", "files", "edit", "paht", exit_code=2, kind="unknown_parameter")
    assert "'paht' (did you mean path?)" in result.message


def test_info_includes_keys_that_listing_omits(cli_without_daemon, recorder):
    keys = [f"parameter{number}" for number in range(100)]
    recorder.set_tools({"t": build_object_schema("n", **dict.fromkeys(keys, STR), n=INT)})
    cli_without_daemon.configure(s=recorder.entry)
    assert re.fullmatch(r"t\(parameter0\?, .*, n:int, …\d+ more\)\n", cli_without_daemon("list-tools", "s").stdout)
    assert cli_without_daemon("info", "s", "t").stdout.startswith(f"t({'?, '.join(keys)}?, n:int)\n")


@pytest.mark.parametrize("pattern", ["^[A-Z]+$", r"^\d+$"])
def test_example_names_pattern_in_a_comment(cli_without_daemon, recorder, pattern):
    recorder.set_tools({"t": build_object_schema("key", key={**STR, "pattern": pattern})})
    cli_without_daemon.configure(s=recorder.entry)
    command, comment = cli_without_daemon("info", "s", "t").stdout.splitlines()[-1].split("  # ")
    assert command.endswith("mcpc call s t key=KEY")
    assert comment.endswith(pattern)


def test_help_flag_on_call_prints_info_without_calling(cli, server):
    info_output = cli("info", "files", "ping").stdout
    assert cli("call", "files", "ping", "--help").stdout == info_output
    assert cli("files", "ping", "a=1", "-h").stdout == info_output
    assert server.list_calls() == []


def test_info_suggests_name_for_misspelled_tool(cli, server):
    result = cli("info", "files", "eddit", exit_code=2, kind="unknown_tool")
    assert "'eddit' (did you mean edit?)" in result.message


def test_info_describes_each_recursive_parameter_once(cli_without_daemon, recorder):
    recorder.set_tools(
        {
            "walk": build_object_schema(
                left={"$ref": "#"}, right={"$ref": "#"}, n={**INT, "description": "Maximum depth"}
            )
        }
    )
    cli_without_daemon.configure(s=recorder.entry)
    output = cli_without_daemon("info", "s", "walk").stdout
    assert output.count("Maximum depth") == 1
    assert "\n  n: Maximum depth\n" in output


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_server_info_includes_era_and_capabilities(cli_without_daemon, tmp_path, era):
    cli_without_daemon.configure(s=Recorder(tmp_path / "s", era=era).entry)
    name, protocol, capabilities = cli_without_daemon("info", "s").stdout.splitlines()
    assert name == "recorder 1"
    assert capabilities == "Capabilities: tools"
    assert protocol.endswith(f"({era}) over stdio")


def test_examples_run_for_names_with_special_characters(cli_without_daemon, recorder):
    keys = {"-dash": "-k", "it's": "a b", "colon": "k:", "equals": "a=b", "dotted": "a.b", "at": "@type"}
    recorder.set_tools({name: build_object_schema(key, **{key: INT}) for name, key in keys.items()})
    cli_without_daemon.configure(**{"my server": recorder.entry})
    examples = [line for line in cli_without_daemon("my server").stdout.splitlines() if line.startswith("  mcpc ")]
    assert [cli_without_daemon(*shlex.split(line)[1:]).parse_json() for line in examples] == [
        {key: 1} for key in keys.values()
    ]


def test_listing_detail_depends_on_command_and_verbose_flag(cli, server):
    names, hint = cli().stdout.splitlines()
    assert names == "files (My files): edit ping"
    assert hint.startswith("Next: mcpc list-tools SERVER")
    assert cli("-v").stdout.startswith("files: My files\n  edit: Edits a file\n")
    assert cli("list-tools", "files").stdout == f"{EDIT_SIGNATURE} Edits a file\nping()\n"
    assert cli("list-tools").stdout == f"files:\n  {EDIT_SIGNATURE} Edits a file\n  ping()\n"
    assert EDIT_TOOL["description"] in cli("list-tools", "files", "-v").stdout


def test_json_listings_contain_unmodified_definitions(cli, server):
    definitions = json.loads((server.directory / "tools.json").read_text())
    assert cli("--json").parse_json() == {"servers": {"files": definitions}}
    assert cli("list-tools", "files", "--json").parse_json() == definitions
    assert cli("info", "files", "edit", "--json").parse_json() == definitions[0]


def test_overview_reports_failed_server(cli, recorder):
    broken_entry = {"command": str(cli.cwd / "absent")}
    cli.configure(broken=broken_entry, good=recorder.entry)
    text_result = cli()
    assert text_result.stdout.startswith("good: echo\n")
    assert "warning: server 'broken'" in text_result.stderr
    overview = cli("--json").parse_json()
    assert list(overview["servers"]) == ["good"]
    assert list(overview["meta"]["errors"]) == ["broken"]
    cli.configure(broken=broken_entry)
    assert cli(exit_code=3).stdout == ""


def test_info_and_validation_error_list_all_enum_values(cli_without_daemon, tmp_path):
    choices = [f"c{number}" for number in range(40)]
    cli_without_daemon.configure(s=Recorder(tmp_path / "s", {"t": build_object_schema(k={"enum": choices})}).entry)
    assert "c39" not in cli_without_daemon("list-tools", "s").stdout
    assert "c39" in cli_without_daemon("info", "s", "t").stdout
    assert "c39" in cli_without_daemon("call", "s", "t", "k=other", exit_code=2, kind="invalid_arguments").message
