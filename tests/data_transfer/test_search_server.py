"""`mcpc search --server NAME` searches one server."""

import pytest


def list_matches(result):
    return sorted((match["server"], match["name"]) for match in result.parse_json())


def test_other_servers_are_not_started(cli, server, recorder):
    recorder.set_tools({"get": {"type": "object"}})
    cli.configure(s=server.entry, other=recorder.entry)
    assert list_matches(cli("search", "get", "--server", "s", "--json")) == [("s", "get")]
    assert recorder.list_pids() == []


@pytest.mark.parametrize(("restriction", "tools"), [("--restricted", ["get", "post"]), ("--read-only", ["get"])])
def test_restricted_mode_finds_the_allowed_tools(shared_cli, restriction, tools):
    result = shared_cli(restriction, "search", "get", "post", "--server", "s", "--json")
    assert list_matches(result) == [("s", tool) for tool in tools]


def test_unknown_server_is_a_usage_error(shared_cli):
    shared_cli("search", "get", "--server", "unknown", exit_code=2, kind="unknown_server")
