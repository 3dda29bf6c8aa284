"""--paginate repeats a call, and concatenates the pages."""

import json
import shlex
import sys

import pytest
from harness import SERVERS, build_timers_env
from servers.data_setup import build_error_result, build_json_result, list_saved_paths, parametrize_restrictions
from servers.elicitation_setup import CONFIRM_FORM, build_ask_arguments, configure_elicitation_server
from servers.rpc import build_text_result

CALL = ("call", "s", "get")
FLAGS = ("--paginate", "cursor=next", "-q", "items")
PAGES = {None: {"items": [1, 2], "next": "b"}, "b": {"items": [], "next": "c"}, "c": {"items": [[3], None]}}
ALL_ITEMS = [1, 2, [3], None]


def parse_resume_argument(hint):
    return shlex.split(hint.splitlines()[-1].partition(": ")[2])[-1]


def test_pages_are_concatenated(cli, server):
    server.set_pages(PAGES)
    result = cli(*CALL, "body@=-", *FLAGS, input="a")
    assert result.parse_json() == ALL_ITEMS
    assert result.stderr == ""
    assert server.list_arguments() == [{"body": "a"}, {"body": "a", "cursor": "b"}, {"body": "a", "cursor": "c"}]


@pytest.mark.parametrize("last_cursor", [None, "", [], {}])
def test_null_or_empty_cursor_is_the_last(shared_cli, server, last_cursor):
    server.set_pages({None: {"items": [], "next": "b"}, "b": {"items": [], "next": last_cursor}})
    assert shared_cli(*CALL, *FLAGS).parse_json() == []
    assert len(server.list_calls()) == 2


def test_values_that_are_not_arrays_become_items(shared_cli, server):
    server.set_pages(PAGES)
    assert shared_cli(*CALL, "--paginate", "cursor=next").parse_json() == list(PAGES.values())
    assert shared_cli(*CALL, "--paginate", "cursor=next", "-q", "length(items)").parse_json() == [2, 0, 2]


def test_cursor_zero_is_not_empty(shared_cli, server):
    server.set_pages({1: {"items": [1], "next": 0}, 0: {"items": [0]}})
    assert shared_cli(*CALL, "offset=1", "--paginate", "offset=next", "-q", "items").parse_json() == [1, 0]


@pytest.mark.parametrize("expression", ["next", "to_number(next)"])
def test_cursor_takes_the_type_of_the_parameter(shared_cli, server, expression):
    server.set_pages({None: {"items": [1], "next": "2"}, 2: {"items": [2]}})
    assert shared_cli(*CALL, "--paginate", f"offset={expression}", "-q", "items").parse_json() == [1, 2]


def test_nested_cursor_keeps_its_sibling_arguments(shared_cli, server):
    server.set_pages({None: {"info": {"more": True, "end": "b"}}, "b": {"info": {"more": False, "end": "c"}}})
    shared_cli(*CALL, "page.size=5", "--paginate", "page.after=info.more == `true` && info.end")
    assert server.list_arguments() == [{"page": {"size": 5}}, {"page": {"size": 5, "after": "b"}}]


def test_request_is_paginated(shared_cli, server):
    server.set_results(PAGES)
    assert shared_cli("request", "s", "items/list", *FLAGS).parse_json() == ALL_ITEMS


def test_misspelled_cursor_key_prints_the_shape(shared_cli, server):
    server.set_pages({None: {"items": [1], "nextCursor": "b"}})
    assert "nextCursor" in shared_cli(*CALL, *FLAGS).stderr


@pytest.mark.parametrize(
    "flags",
    ["--paginate cursor", "--paginate cursor=next[", "--paginate cusror=next", "--max-pages 2"]
    + [f"--paginate cursor=next {flags}" for flags in ("--max-pages 0", "--detach", "--save missing/out")],
)
def test_invalid_usage_sends_nothing(shared_cli, server, flags):
    shared_cli(*CALL, *flags.split(), exit_code=2)
    assert server.list_calls() == []


def test_cursor_cycle_fails(cli, server):
    server.set_pages({**PAGES, "c": {"items": [3], "next": "b"}})
    result = cli(*CALL, *FLAGS, exit_code=1, kind="pagination_failed")
    assert result.error["cursor"] == "b"
    assert result.parse_json() == [1, 2, 3]


def test_repeated_initial_cursor_does_not_duplicate_items(shared_cli, server):
    server.set_pages({"b": {"items": [1], "next": "b"}})
    assert shared_cli(*CALL, "cursor=b", *FLAGS, exit_code=1, kind="pagination_failed").parse_json() == [1]


@pytest.mark.parametrize(
    ("later_results", "kind"),
    [
        ({"b": build_error_result("quota exceeded")}, "pagination_failed"),
        ({"b": build_text_result("Try again later.")}, "query_failed"),
        ({}, "server_error"),
    ],
    ids=["tool_error", "not_json", "protocol_error"],
)
def test_failed_page_reports_its_cursor_and_keeps_the_file(shared_cli, server, later_results, kind):
    server.set_results({None: build_json_result(PAGES[None]), **later_results})
    path = shared_cli.cwd / "out.json"
    path.write_text("previous")
    result = shared_cli(*CALL, *FLAGS, "--save", path, exit_code=1, kind=kind)
    assert result.error["cursor"] == "b"
    assert path.read_text() == "previous"
    assert json.loads(list_saved_paths(result.hint)[-1].read_text()) == [1, 2]


def test_cursor_that_the_schema_rejects_is_not_a_usage_error(shared_cli, server):
    server.set_pages({None: {"items": [1], "next": "b"}})
    result = shared_cli(*CALL, "--paginate", "offset=next", exit_code=None)
    assert result.exit_code in (1, 5)  # exit code 2 would mean that nothing ran


def test_last_page_may_equal_max_pages(shared_cli, server):
    server.set_pages(PAGES)
    assert shared_cli(*CALL, *FLAGS, "--max-pages", 3).parse_json() == ALL_ITEMS


def test_default_limit_is_1000_pages(shared_cli):
    result = shared_cli(*CALL, "page_count=1001", "--paginate", "offset=next", exit_code=1, kind="pagination_failed")
    assert result.error["cursor"] == 1000
    assert len(result.parse_json()) == 1000


@pytest.mark.parametrize(
    ("parameter", "cursor"),
    [("cursor", "it's a=b $x"), ("cursor", "007"), ("offset", 0), ("page.after", "12"), ("page.after", "null")],
)
def test_resuming_returns_exactly_the_rest(shared_cli, server, parameter, cursor):
    server.set_pages({None: {"items": [1], "next": cursor}, cursor: {"items": [2]}})
    command = (*CALL, "--paginate", f"{parameter}=next", "-q", "items")
    result = shared_cli(*command, "--max-pages", 1, exit_code=1, kind="pagination_failed")
    assert result.parse_json() == [1]
    assert result.error["cursor"] == cursor
    assert shared_cli(*command, parse_resume_argument(result.hint)).parse_json() == [2]


def test_numeric_cursor_resumes_a_string_parameter(shared_cli, server):
    server.set_pages({None: {"items": [1], "next": 2}, "2": {"items": [2]}})
    result = shared_cli(*CALL, *FLAGS, "--max-pages", 1, exit_code=1, kind="pagination_failed")
    assert shared_cli(*CALL, *FLAGS, parse_resume_argument(result.hint)).parse_json() == [2]


def test_nested_cursor_takes_the_type_of_the_parameter(shared_cli, server):
    server.set_pages({None: {"next": "5"}})
    shared_cli(*CALL, "--paginate", "page.size=next", exit_code=1, kind="pagination_failed")
    assert server.list_arguments() == [{}, {"page": {"size": 5}}]


def test_binary_file_name_is_rejected(shared_cli, server):
    shared_cli(*CALL, *FLAGS, "--save", "pages.png", exit_code=2, kind="invalid_usage")
    assert server.list_calls() == []


def test_agent_gets_the_cursor_before_its_harness_times_out(shared_cli, server):
    server.set_pages(PAGES)
    env = {"CLAUDECODE": "1", **build_timers_env(wait=0)}
    shared_cli(*CALL, "{}")  # so that the server is running
    result = shared_cli(*CALL, *FLAGS, env=env, exit_code=1, kind="pagination_failed")
    assert result.parse_json() == [1, 2]
    assert result.error["cursor"] == "b"


def test_page_that_elicits_input_is_not_detached(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "modern")
    arguments = (*build_ask_arguments(CONFIRM_FORM), "--no-check", "--paginate", "cursor=`null`")
    result = cli_with_daemon(*arguments, exit_code=6, kind="input_required")
    assert "call" not in result.error
    assert "--answer" in result.hint


def test_answer_is_not_reused_for_a_later_page(cli):
    configure_elicitation_server(cli, "modern")
    second_page = [{**CONFIRM_FORM, "message": "And the backups?"}]  # the mock's requests serve as the cursor
    pagination = f"elicitations=`{json.dumps(second_page)}`"
    arguments = (*build_ask_arguments(CONFIRM_FORM), "--no-check", "--paginate", pagination)
    result = cli(*arguments, "--answer", "accept", exit_code=6, kind="input_required")
    assert result.error["cursor"] == second_page


def test_max_bytes_applies_to_all_pages_together(shared_cli, server):
    server.set_pages({None: {"items": ["a" * 300], "next": "b"}, "b": {"items": ["b" * 300]}})
    result = shared_cli(*CALL, *FLAGS, "--max-bytes", 400)
    assert json.loads(list_saved_paths(result.stdout)[0].read_text()) == ["a" * 300, "b" * 300]


@parametrize_restrictions
def test_restricted_mode_saves_all_pages(cli, server, restriction):
    server.set_pages(PAGES)
    temporary_files = set(cli.tmp.glob("mcpc-*.json"))
    result = cli(restriction, *CALL, *FLAGS, "--save", "out.json")
    assert json.loads((cli.cwd / "out.json").read_text()) == ALL_ITEMS
    assert len(result.stdout.splitlines()) == 1
    assert set(cli.tmp.glob("mcpc-*.json")) == temporary_files


@pytest.mark.parametrize("flags", [("--save", "out.json"), ()], ids=["save", "redirection"])
def test_memory_does_not_grow_with_the_pages(cli_without_daemon, server, flags):
    cli = cli_without_daemon
    cli.configure(s=server.entry)
    cli.env["MCPC_MAX_BYTES"] = "1000"
    cli.mcpc_command = [sys.executable, "-IS", SERVERS / "peak_memory.py", cli.tmp / "peak", *cli.mcpc_command]

    def measure_peak_bytes(page_count):
        arguments = (f"page_count={page_count}", "item_count=20", "--paginate", "offset=next", "-q", "items", *flags)
        with open(cli.cwd / ("summary" if flags else "out.json"), "wb") as stdout:
            assert cli.start(*CALL, *arguments, stdout=stdout).wait(60) == 0
        return int((cli.tmp / "peak").read_text())

    baseline_bytes = measure_peak_bytes(5)
    assert measure_peak_bytes(60) - baseline_bytes < 5_000_000
    assert (cli.cwd / "out.json").stat().st_size > 12_000_000
