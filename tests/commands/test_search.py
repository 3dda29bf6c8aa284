"""`search`: stemming, typos, ranking and output. Its relevance is measured in tests/interop."""

import pytest
from harness import Recorder

from mcpc import Catalog, search_catalogs

TOOLS = {
    "crm": {
        "listCustomerInvoices": ("Returns the bills of one client.", {}),
        "purge_entries": ("Drops old rows. An invoice is never touched.", {}),
        "parseHTMLTable": ("Converts markup into rows.", {}),
        "notify": ("Alerts a user.", {"channel": {"enum": ["sms", "pigeon"]}, "urgency": {"description": "Priority"}}),
        "old_export": ("Exports a report. Deprecated.", {}),
        "new_export": ("Exports a report.", {}),
        "it": ("Übersetzt einen Text.", {}),
    },
    "wiki": {"notify": ("Alerts a user.", {})},
}
DEFINITIONS = {
    server: {
        name: {"description": description, "inputSchema": {"properties": properties}}
        for name, (description, properties) in tools.items()
    }
    for server, tools in TOOLS.items()
}


def search_tools(query):
    catalogs = {
        server: Catalog([{"name": name, **definition} for name, definition in tools.items()], 0, 0)
        for server, tools in DEFINITIONS.items()
    }
    return [f"{server}/{tool.name}" for server, tool in search_catalogs(query, catalogs)]


@pytest.mark.parametrize(
    "query, expected_tool",
    [
        ("customer", "crm/listCustomerInvoices"),
        ("html", "crm/parseHTMLTable"),
        ("PURGING an ENTRY", "crm/purge_entries"),
        ("purgeEntries", "crm/purge_entries"),
        ("cusotmer", "crm/listCustomerInvoices"),
        ("cust", "crm/listCustomerInvoices"),
        ("delete", "crm/purge_entries"),
        ("markup", "crm/parseHTMLTable"),
        ("urgency", "crm/notify"),
        ("priority", "crm/notify"),
        ("pigeon", "crm/notify"),
        ("wiki notify", "wiki/notify"),
        ("report", "crm/new_export"),
        ("it", "crm/it"),
        ("übersetzt", "crm/it"),
    ],
)
def test_query_ranks_expected_tool_first(query, expected_tool):
    assert search_tools(query)[0] == expected_tool


def test_name_outranks_description_and_two_terms_outrank_one():
    assert search_tools("invoice") == ["crm/listCustomerInvoices", "crm/purge_entries"]
    assert search_tools("invoice old rows")[0] == "crm/purge_entries"


@pytest.mark.parametrize("query", ["", "the of", "(*[", "zebra"])
def test_query_without_matches_returns_no_tools(query):
    assert search_tools(query) == []


@pytest.mark.parametrize("name", ["listMySQL", "mysql_list", "my_sql_list"])
def test_term_matches_regardless_of_word_boundaries(name):
    catalog = Catalog([{"name": tool_name} for tool_name in ("sql_list", "postgres_list", name)], 0, 0)

    def search_names(query):
        return [tool.name for _, tool in search_catalogs(query, {"s": catalog})]

    assert search_names("MySQL") == [name]
    assert search_names("mysql") == [name]
    assert name in search_names("my sql")


@pytest.mark.parametrize("arguments", [["search"], ["list-tools", "s", "--search"]], ids=" ".join)
def test_five_long_signatures_fit_in_2500_bytes(cli_without_daemon, recorder, arguments):
    schema = {"properties": {f"parameter{number}": {} for number in range(100)}}
    recorder.set_tools({f"export_{number}": schema for number in range(8)})
    cli_without_daemon.configure(s=recorder.entry)
    result = cli_without_daemon(*arguments, "export")
    assert result.stdout.count("\n") == 5
    assert 2000 < len(result.stdout_bytes) <= 2500


def test_search_prints_top_five_matches_across_servers(cli, tmp_path):
    cli.configure(**{name: Recorder(tmp_path / name, tools).entry for name, tools in DEFINITIONS.items()})
    output_lines = cli("search", "notify", "pigeon").stdout.splitlines()
    assert output_lines == [
        "crm notify(channel?:sms|pigeon, urgency?:any) Alerts a user",
        "wiki notify() Alerts a user",
    ]
    assert len(cli("search", "notify export rows invoice").stdout.splitlines()) == 5
    matches = cli("--search", "wiki", "--json").parse_json()
    assert matches == [{"server": "wiki", "name": "notify", **DEFINITIONS["wiki"]["notify"]}]
    assert cli("list-tools", "wiki", "--search", "pigeon notify").stdout == "notify() Alerts a user\n"
    empty_result = cli("search", "zebra")
    assert empty_result.stdout == ""
    assert empty_result.stderr.startswith("note:")
    assert "'zebra'" in empty_result.stderr


def test_search_reports_failed_server_and_continues(cli, recorder):
    cli.configure(broken={"command": str(cli.cwd / "absent")}, good=recorder.entry)
    result = cli("search", "echo")
    assert result.stdout == "good echo(text?)\n"
    assert "warning: server 'broken'" in result.stderr
