"""The candidates that `_complete` returns to a shell. tests/interop runs the completion scripts in real shells."""

import json

import pytest
from harness import SERVERS, is_running, wait_until

# Responds to each list method with the current content of lists.json in the recorder's directory.
LIST_SERVER_SOURCE = f"""
import sys

sys.path.append({str(SERVERS.parent)!r})
from servers.rpc import build_text_result, describe_server
from servers.stdio import build_base_handlers, get_recorder_path, load_json, record_start, serve, wait_for_file


def list_items(request):
    return {{"result": load_json(get_recorder_path("lists.json"))[request["method"]]}}


def call_tool(request):
    wait_for_file(request["params"]["arguments"].get("until"))
    return {{"result": build_text_result("done")}}


record_start()
handlers = build_base_handlers("legacy", describe_server("lists", prompts={{}}, resources={{}}))
handlers.update(dict.fromkeys(load_json(get_recorder_path("lists.json")), list_items))
handlers["tools/call"] = call_tool
serve(handlers, ["tools/call"])
"""
TOOL = {"name": "echo", "inputSchema": {"properties": {"until": {"type": "string"}}}}
PROMPTS = [
    {"name": "review", "arguments": [{"name": "path", "required": True}, {"name": "style"}]},
    {"name": "summarize"},
]
URIS = ["note://a", "note://b", "file:///log.txt"]
ITEM_LINES = ["prompt s ", "prompt s review ", "s prompt/", "s prompt/review ", "read s ", "watch s ", "s note:"]


def list_completions(cli, line, **options):
    """Return the candidates for the end of the command line `mcpc LINE`."""
    result = cli("_complete", "--", f"mcpc {line}", **options)
    assert result.stderr == ""
    return result.stdout.splitlines()


def set_items(recorder, prompts=PROMPTS, uris=URIS):
    results = {
        "tools/list": {"tools": [TOOL]},
        "prompts/list": {"prompts": prompts},
        "resources/list": {"resources": [{"uri": uri, "name": "resource"} for uri in uris]},
        "resources/templates/list": {"resourceTemplates": [{"uriTemplate": "note://{id}", "name": "template"}]},
    }
    (recorder.directory / "lists.json").write_text(json.dumps(results))


def configure_list_server(cli, recorder):
    """Configure the servers `s` and `other`, which list `PROMPTS` and `URIS` and write to the log of `recorder`."""
    script_path = cli.tmp / "list_server.py"
    script_path.write_text(LIST_SERVER_SOURCE)
    set_items(recorder)
    cli.configure(**{name: {**recorder.entry, "args": ["-IS", script_path, name]} for name in ("s", "other")})


def fill_cache(cli):
    cli("list-prompts", "s")
    cli("list-resources", "s")


def test_import_completes_app_names(cli_without_daemon):
    assert list_completions(cli_without_daemon, "import claude") == ["claude-desktop", "claude-code"]


def test_hidden_commands_and_actions_are_not_completed(cli_without_daemon, recorder):
    cli_without_daemon.configure(s=recorder.entry)
    assert list_completions(cli_without_daemon, "daemon ") == ["start", "stop", "status", "restart", "logs"]
    candidates = list_completions(cli_without_daemon, "")
    assert {"s", "call"} <= set(candidates)
    assert [candidate for candidate in candidates if candidate.startswith("_")] == []


def test_arguments_are_completed_only_for_known_tool(cli_without_daemon, recorder):
    recorder.set_tools({"echo": {"properties": {"text": {}, "loud": {"type": "boolean"}}}, "a b": {}})
    cli_without_daemon.configure(s=recorder.entry)
    cli_without_daemon("list-tools", "s")
    assert list_completions(cli_without_daemon, "call s ") == ["echo"]
    assert list_completions(cli_without_daemon, "call s echo loud=") == ["loud=true", "loud=false"]
    assert list_completions(cli_without_daemon, "call s other ") == []


def test_tools_are_completed_from_other_directory_and_environment(cli, recorder):
    cli.configure(s=recorder.entry)
    cli("list-tools", "s")
    assert list_completions(cli, "call s e", cwd=cli.tmp, env={"NEW_VARIABLE": "1"}) == ["echo"]
    assert len(recorder.list_pids()) == 1


@pytest.mark.parametrize(
    "line, expected",
    [
        ("prompt s ", ["review", "summarize"]),
        ("prompt s re", ["review"]),
        ("prompt s review ", ["path=", "style="]),
        ("prompt s review path=a ", ["style="]),
        ("prompt s summarize ", []),
        ("prompt s unknown ", []),
        ("s prompt/", ["prompt/review", "prompt/summarize"]),
        ("s prompt/review st", ["style="]),
        ("read s ", URIS),  # without the template, whose braces need shell quoting
        ("read s note:", ["note://a", "note://b"]),
        ("read s note://a ", []),
        ("watch s ", URIS),
        ("watch s note://a f", ["file:///log.txt"]),
        ("s note:", ["note://a", "note://b"]),
        ("call s prompt/", []),
        ("call s note:", []),
        ("prompt other ", []),
        ("read other ", []),
    ],
)
def test_prompts_and_uris_are_completed_from_cache(cli_without_daemon, recorder, line, expected):
    configure_list_server(cli_without_daemon, recorder)
    fill_cache(cli_without_daemon)
    messages = recorder.list_received()
    assert list_completions(cli_without_daemon, line) == expected
    assert recorder.list_received() == messages


def test_cached_completions_are_replaced_by_next_listing(cli_without_daemon, recorder):
    cli = cli_without_daemon
    configure_list_server(cli, recorder)
    fill_cache(cli)
    set_items(recorder, [{"name": "translate"}], ["note://new"])
    assert list_completions(cli, "prompt s ") == ["review", "summarize"]
    cli("list-prompts", "s")
    assert list_completions(cli, "prompt s ") == ["translate"]
    assert list_completions(cli, "read s ") == URIS
    cli("list-resources", "s")
    assert list_completions(cli, "read s ") == ["note://new"]


def test_server_inventory_caches_prompts_and_uris(cli_without_daemon, recorder):
    configure_list_server(cli_without_daemon, recorder)
    cli_without_daemon("s")
    assert list_completions(cli_without_daemon, "prompt s ") == ["review", "summarize"]
    assert list_completions(cli_without_daemon, "read s ") == URIS


def test_completion_with_empty_cache_starts_no_server(cli, recorder):
    configure_list_server(cli, recorder)
    if cli.use_daemon:
        cli("daemon", "start")
    for line in ITEM_LINES:
        assert list_completions(cli, line) == []
    assert recorder.list_pids() == []


def test_prompts_and_uris_are_completed_from_running_instance(cli_with_daemon, recorder):
    cli = cli_with_daemon
    configure_list_server(cli, recorder)
    cli("call", "s", "echo", "{}")
    assert list_completions(cli, "prompt s ") == ["review", "summarize"]
    assert list_completions(cli, "prompt s review ") == ["path=", "style="]
    assert list_completions(cli, "s prompt/") == ["prompt/review", "prompt/summarize"]
    assert list_completions(cli, "read s ") == URIS
    assert list_completions(cli, "watch s ") == URIS
    assert list_completions(cli, "prompt other ") == []
    assert len(recorder.list_pids()) == 1


def test_running_instance_takes_precedence_over_cache(cli_with_daemon, recorder):
    cli = cli_with_daemon
    configure_list_server(cli, recorder)
    cli("call", "s", "echo", "{}")
    fill_cache(cli)
    set_items(recorder, [{"name": "translate"}], ["note://new"])
    assert list_completions(cli, "prompt s ") == ["translate"]
    assert list_completions(cli, "read s ") == ["note://new"]


def test_stopped_instance_is_not_restarted_for_completion(cli_with_daemon, recorder):
    cli = cli_with_daemon
    configure_list_server(cli, recorder)
    fill_cache(cli)
    cli("session", "stop", "s")
    pids = recorder.list_pids()
    wait_until(lambda: not any(map(is_running, pids)))
    assert list_completions(cli, "prompt s ") == ["review", "summarize"]
    assert list_completions(cli, "read s ") == URIS
    assert recorder.list_pids() == pids


def test_busy_instance_receives_no_completion_request(cli_with_daemon, recorder):
    cli = cli_with_daemon
    configure_list_server(cli, recorder)
    fill_cache(cli)
    release_file = cli.tmp / "release"
    process = cli.start("call", "s", "echo", f"until={release_file}")
    wait_until(recorder.list_calls)
    messages = recorder.list_received()
    assert list_completions(cli, "prompt s ") == ["review", "summarize"]
    assert list_completions(cli, "read s ") == URIS
    assert recorder.list_received() == messages
    release_file.touch()
    assert process.wait(30) == 0
