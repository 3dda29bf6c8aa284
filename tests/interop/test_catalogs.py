"""Listings of real servers: their sizes, their examples and the servers' instructions."""

import shlex
import subprocess

import jsonschema
import pytest
from harness import Recorder


def test_listings_of_core_servers_fit_byte_budgets(core_cli):
    tool_names = [tool["name"] for tools in core_cli.tools.values() for tool in tools]
    assert len(tool_names) >= 75
    overview_result = core_cli()
    assert set(tool_names) <= set(overview_result.stdout.split())
    assert len(overview_result.stdout_bytes) <= 2000
    listings = "".join(core_cli("list-tools", server).stdout for server in core_cli.tools)
    assert [line.partition("(")[0] for line in listings.splitlines()] == tool_names
    assert len(listings.encode()) <= 9500


@pytest.mark.parametrize("fixture_name", ["core_cli", "devtools_cli"])
def test_tool_examples_parse_in_each_shell_and_match_schemas(request, fixture_name, cli_with_daemon, tmp_path):
    """Runs the examples against recorders that list the real tool definitions."""
    catalog_cli = request.getfixturevalue(fixture_name)
    server_tools = [(server, tool) for server, tools in catalog_cli.tools.items() for tool in tools]
    recorders = {
        server: Recorder(tmp_path / server, {tool["name"]: tool for tool in tools})
        for server, tools in catalog_cli.tools.items()
    }
    cli_with_daemon.configure(**{server: recorder.entry for server, recorder in recorders.items()})
    examples = [
        catalog_cli("info", server, tool["name"]).stdout.rpartition("\nExample: ")[2] for server, tool in server_tools
    ]

    def run_examples(shell, function_body):
        script = f"set -e; mcpc() {{ {function_body}; }}\n" + "".join(examples)
        options = {"env": cli_with_daemon.env, "cwd": cli_with_daemon.cwd, "stdin": subprocess.DEVNULL, "timeout": 180}
        completed_process = subprocess.run([shell, "-c", script], capture_output=True, text=True, **options)
        assert completed_process.returncode == 0, completed_process.stderr
        return completed_process.stdout

    assert len({run_examples(shell, "printf '<%s>' \"$@\"") for shell in ("sh", "bash", "zsh")}) == 1
    run_examples("bash", f'{shlex.join(cli_with_daemon.mcpc_command)} "$@"')
    calls = [call for recorder in recorders.values() for call in recorder.list_calls()]
    assert [call["name"] for call in calls] == [tool["name"] for _, tool in server_tools]
    for call, (_, tool) in zip(calls, server_tools):
        jsonschema.validate(call["arguments"], tool["inputSchema"], format_checker=jsonschema.FormatChecker())


def test_resource_and_prompt_examples_run(core_cli):
    overview_lines = core_cli("everything").stdout.splitlines()
    examples = [shlex.split(line)[1:] for line in overview_lines if line.startswith("  mcpc ")]
    read_examples = [arguments for arguments in examples if arguments[0] == "read"]
    listed_uris = [line.split()[0] for line in core_cli("list-resources", "everything").stdout.splitlines()]
    assert [arguments[2] for arguments in read_examples] == listed_uris
    assert core_cli(*read_examples[0]).stdout
    prompt_example = next(arguments for arguments in examples if "args-prompt" in arguments)
    assert core_cli(*prompt_example).stdout == "user: What's weather in CITY?\n"


def test_list_tools_prints_truncated_instructions_and_info_hint(core_cli):
    instructions = " ".join(core_cli("info", "everything", "--json").parse_json()["instructions"].split())
    stderr = core_cli("list-tools", "everything").stderr
    assert stderr.startswith(f"note: instructions from server 'everything': {instructions[:300]}")
    assert len(stderr) < 500
    hint_line = stderr.splitlines()[-1]
    assert hint_line.startswith("hint: ")
    assert hint_line.endswith("mcpc info everything")
    assert core_cli("list-tools", "everything", "--json").stderr == ""
    assert core_cli("list-tools", "time").stderr == ""


def test_info_prints_complete_instructions(core_cli):
    instructions = core_cli("info", "everything", "--json").parse_json()["instructions"]
    assert core_cli("info", "everything").stdout.endswith(f"Instructions:\n{instructions.strip()}\n")
