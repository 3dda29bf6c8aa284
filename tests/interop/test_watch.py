"""`mcpc watch` on real servers of both eras."""

import json

import pytest
from harness import SERVERS, find_free_port, run_server
from interop.real_servers import MODERN_BIN, build_node_entry, build_python_entry, run_everything_server
from servers.notifying_setup import Watch

DOCUMENT_URI = "demo://resource/static/document/features.md"


def test_watch_prints_updates_and_logs_of_legacy_server(cli_with_daemon):
    cli_with_daemon.configure(everything=build_node_entry("mcp-server-everything"))
    watch = Watch(cli_with_daemon, "everything", DOCUMENT_URI)
    cli_with_daemon("call", "everything", "toggle-subscriber-updates")
    assert watch.wait_for_line("updated") == f"resources/updated {DOCUMENT_URI}"
    assert f"message [info] Received Subscribe Resource request for URI: {DOCUMENT_URI}" in watch.stdout_lines


@pytest.mark.parametrize("transport", ["streamableHttp", "sse"])
def test_watch_resubscribes_after_legacy_server_restart(cli_with_daemon, transport):
    port = find_free_port()
    with run_everything_server(transport, port) as url:
        cli_with_daemon.configure(everything={"url": url})
        watch = Watch(cli_with_daemon, "everything", DOCUMENT_URI, "--json")
    watch.wait_for_stderr("reconnecting")
    with run_everything_server(transport, port):
        watch.wait_for_stderr("watching everything again")
        cli_with_daemon("call", "everything", "toggle-subscriber-updates")
        assert json.loads(watch.wait_for_line("resources/updated"))["params"] == {"uri": DOCUMENT_URI}


def test_watch_prints_update_and_list_change_of_modern_server(cli_with_daemon):
    cli_with_daemon.configure(notes=build_python_entry("python", SERVERS / "notifying_sdk.py"))
    watch = Watch(cli_with_daemon, "notes", "note://a")
    for uri in ("note://other", "note://a"):
        cli_with_daemon("call", "notes", "touch", f"uri={uri}")
    cli_with_daemon("call", "notes", "grow", "name=added_tool")
    watch.wait_for_line("list_changed")
    assert watch.stdout_lines == ["resources/updated note://a", "tools/list_changed"]
    assert cli_with_daemon("info", "notes", "--json").parse_json()["era"] == "modern"


def test_watch_resubscribes_after_modern_http_server_restart(cli_without_daemon):
    port = find_free_port()
    argv = [MODERN_BIN / "python", SERVERS / "notifying_sdk.py", port]
    host = f"127.0.0.1:{port}"
    with run_server(argv, port):
        watch = Watch(cli_without_daemon, host, "note://a", "note://b")
        cli_without_daemon(host, "touch", "uri=note://a")
        watch.wait_for_line("note://a")
    watch.wait_for_stderr("reconnecting")
    with run_server(argv, port):
        watch.wait_for_stderr(f"watching {host} again")
        cli_without_daemon(host, "touch", "uri=note://b")
        watch.wait_for_line("note://b")
    assert watch.stdout_lines == ["resources/updated note://a", "resources/updated note://b"]
