"""The sizes of the overview, listings and searches on large real catalogs."""

import re

from harness import Recorder

from mcpc import Catalog, render_search_results, search_catalogs

TYPE_PATTERNS = {"integer": ":int", "number": ":num", "boolean": ":bool", "array": r":\[", "object": r":\{"}
GENERATED_DEFINITION_NAME = re.compile(r"\bdef\d")


def remove_nested_keys(signature):
    """Replace each outermost `{...}` in `signature` with `{}`."""
    replacement_count = 1
    while replacement_count:
        signature, replacement_count = re.subn(r"\{[^{}]*\}", "\0", signature)
    return signature.replace("\0", "{}")


def list_missing_keys(line, tool):
    """Return the required parameters of `tool` that the listing line `line` omits, or shows without their type."""
    schema = tool["inputSchema"]
    signature = remove_nested_keys(line)
    nodes = {key: schema["properties"][key] for key in schema.get("required", [])}
    patterns = {
        key: TYPE_PATTERNS.get(str(node.get("type")), "[:,)]") for key, node in nodes.items() if "default" not in node
    }
    return [key for key, pattern in patterns.items() if not re.search(rf"(\(|, ){re.escape(key)}{pattern}", signature)]


def test_overview_summarizes_large_servers_by_count_and_topic(catalog_cli):
    assert sum(map(len, catalog_cli.tools.values())) >= 420
    overview_result = catalog_cli()
    line_by_server = dict(zip(catalog_cli.tools, overview_result.stdout.splitlines()))
    assert len(overview_result.stdout_bytes) <= 4000
    assert re.fullmatch(r"ms365 \(Microsoft Graph.*\): 188 tools: .*calendar, mail.*", line_by_server["ms365"])
    expected_names = [tool["name"] for tool in catalog_cli.tools["desktop-commander"]]
    assert line_by_server["desktop-commander"].split()[1:] == expected_names
    all_names = {tool["name"] for tools in catalog_cli.tools.values() for tool in tools}
    assert all_names <= set(re.findall(r"[\w-]+", catalog_cli("-v").stdout))


def test_overview_of_850_tools_fits_in_4000_bytes(catalog_cli, cli_with_daemon, tmp_path):
    """Two recorders list the tools of each real server."""
    entries = {}
    for server, tools in catalog_cli.tools.items():
        for name in (f"{server}-home", f"{server}-work"):
            entries[name] = Recorder(tmp_path / name, {tool["name"]: tool for tool in tools}).entry
    cli_with_daemon.configure(**entries)
    overview_result = cli_with_daemon("--refresh")
    assert [line.partition(":")[0] for line in overview_result.stdout.splitlines()] == [*entries, "Next"]
    assert len(overview_result.stdout_bytes) <= 4000


def test_each_listing_line_fits_in_700_bytes_with_its_required_keys(catalog_cli):
    for server, tools in catalog_cli.tools.items():
        tool_lines = catalog_cli("list-tools", server).stdout.splitlines()
        assert [line.partition("(")[0] for line in tool_lines] == [tool["name"] for tool in tools]
        for line, tool in zip(tool_lines, tools):
            assert list_missing_keys(line, tool) == [], line
            assert not GENERATED_DEFINITION_NAME.search(line)
    assert max(map(len, catalog_cli("list-tools").stdout_bytes.splitlines(keepends=True))) <= 700


def test_search_by_name_finds_each_tool_within_2500_bytes(catalog_cli):
    catalogs = {server: Catalog(tools, 0, 0) for server, tools in catalog_cli.tools.items()}
    for name in (name for catalog in catalogs.values() for name in catalog.tools):
        matches = search_catalogs(name, catalogs)
        search_output = "".join(render_search_results(matches, 0))
        assert matches[0][1].name == name
        assert len(search_output.encode()) <= 2500
        for line, (_, tool) in zip(search_output.splitlines(), matches):
            assert list_missing_keys(line, tool.definition) == [], line
    result = catalog_cli("search", "create", "a", "calendar", "event")
    assert "ms365 create-calendar-event(body:{" in result.stdout
    assert len(result.stdout_bytes) <= 2500


def test_info_shows_omitted_keys_and_a_single_parameter(catalog_cli):
    assert "dateTime?" not in catalog_cli("search", "create-calendar-event").stdout.splitlines()[0]
    tool_info = catalog_cli("info", "ms365", "create-calendar-event").stdout
    assert "start?:{dateTime?, timeZone?}" in tool_info
    assert not GENERATED_DEFINITION_NAME.search(tool_info)
    parameter_info = catalog_cli("info", "ms365", "create-calendar-event", "body.start").stdout
    assert parameter_info.startswith("body.start: {dateTime?, timeZone?}\n")
    assert len(parameter_info) < 700


def test_long_output_suggests_a_narrower_command(catalog_cli):
    assert "mcpc list-tools ms365 --search WORDS" in catalog_cli("list-tools", "ms365").stderr
    nested_tool_info_result = catalog_cli("info", "ms365", "create-onedrive-folder")
    assert len(nested_tool_info_result.stdout_bytes) < 20_000
    assert "KEY.INNER" in nested_tool_info_result.stdout


def test_ambiguous_string_or_array_argument_is_rejected(catalog_cli):
    result = catalog_cli("call", "ms365", "list-mail-messages", 'select=["id"]', exit_code=2, kind="invalid_arguments")
    assert "'select'" in result.message
    assert re.search(r"""array.* 'select:=\["id"\]'""", result.hint)
