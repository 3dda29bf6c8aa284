"""The public API of `Client`: its targets, options, results and error classes."""

import json
import marshal
import subprocess
import sys

import pytest
from harness import SOURCE, is_running
from library.helpers import create_client, get_text
from servers.faulty_peers import FaultyHttp
from servers.hosts import CONFORMING_KINDS, Hosts
from servers.notifying_setup import build_notifying_entry, get_entry_argv

import mcpc as library
from mcpc import Client

IMPORT_AUDIT_SCRIPT = """
import signal, sys, threading
sys.trace_thread = None  # otherwise a source that is instrumented for coverage starts a thread
events = []
prefixes = ("subprocess.", "socket.connect", "socket.bind", "os.fork", "os.posix_spawn", "_thread.start")
sys.addaudithook(lambda event, details: event.startswith(prefixes) and events.append(event))
from mcpc import Client
client = Client(["true"])
client.status()
print(events, threading.active_count(), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
pytestmark = pytest.mark.usefixtures("isolated_environment")


def test_import_and_constructor_have_no_side_effects(cli_without_daemon):
    env = {**cli_without_daemon.env, "PYTHONPATH": str(SOURCE.parent)}
    argv = [sys.executable, "-Bc", IMPORT_AUDIT_SCRIPT, "--version"]
    completed_process = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert completed_process.stderr == ""
    assert completed_process.stdout == "[] 1 True\n"
    assert list(cli_without_daemon.home.iterdir()) == []


def test_public_names_are_client_and_error_classes():
    error_classes = [getattr(library, name) for name in library.__all__ if name != "Client"]
    assert all(issubclass(error_class, library.McpcError) for error_class in error_classes)
    assert {error_class.exit_code for error_class in error_classes} == {1, 2, 3, 4, 5, 6}


def test_command_target_runs_with_given_cwd_and_env(cli_without_daemon, recorder):
    recorder.set_tools({"echo": {}})
    env = {**recorder.entry["env"], "COLOR": "red"}
    with Client(get_entry_argv(recorder.entry), cwd=str(cli_without_daemon.tmp), env=env) as client:
        server_state = json.loads(get_text(client.call_tool("echo", {"whoami": True})))
    assert server_state["cwd"] == str(cli_without_daemon.tmp)
    assert server_state["env"]["COLOR"] == "red"
    assert server_state["env"]["HOME"] == str(cli_without_daemon.home)
    assert not is_running(server_state["pid"])


def test_name_target_uses_config_entry_and_its_deny_rules(cli_without_daemon):
    cli_without_daemon.configure(s=build_notifying_entry(denyTools=["die"]))
    with Client("s") as client:
        assert "die" not in [tool["name"] for tool in client.list_tools()]
        with pytest.raises(library.UsageError, match="'die'") as error_info:
            client.request("tools/call", {"name": "die"})
        assert error_info.value.kind == "tool_denied"
    cli_without_daemon.config.rename(cli_without_daemon.cwd / "custom.json")
    with pytest.raises(library.UsageError, match="'s'") as error_info:
        Client("s")
    assert error_info.value.kind == "unknown_server"
    with Client("s", config="custom.json") as client:
        assert client.status()["name"] == "s"


def test_project_config_requires_trust(cli_without_daemon):
    (cli_without_daemon.cwd / ".mcp.json").write_text(json.dumps({"mcpServers": {"s": build_notifying_entry()}}))
    with pytest.raises(library.ConfigError, match=r"\.mcp\.json") as error_info:
        Client("s")
    assert error_info.value.kind == "untrusted_config"
    cli_without_daemon("trust")
    with Client("s") as client:
        assert client.status()["connected"]


@pytest.mark.parametrize("host_kind", CONFORMING_KINDS)
def test_url_target_receives_headers(host_kind):
    with Hosts([host_kind]) as (host,), Client(f"http://{host.address}", headers={"X-Team": "blue"}) as client:
        assert client.list_tools() == host.record["tools"]
        assert client.list_resources() == host.record["resources"]
        assert client.list_prompts() == host.record["prompts"]
        assert host.headers["X-Team"] == "blue"


def test_transports_and_protocol_version_options_are_applied():
    with Hosts(["sse", "legacy"]) as (sse_host, legacy_host):
        with Client(f"http://{sse_host.address}/sse", transports=["sse", "http"]) as client:
            assert client.status()["transport"] == "sse"
            assert sse_host.methods[0] == "initialize"
        with (
            pytest.raises(library.Unreachable, match="404") as error_info,
            Client(sse_host.address, transports=["http"]),
        ):
            pass
        assert error_info.value.kind == "http_error"
        with Client(legacy_host.address, protocol_version="2025-03-26") as client:
            assert client.status()["protocolVersion"] == "2025-03-26"
            assert legacy_host.methods[0] == "initialize"


@pytest.mark.parametrize(
    ("target", "options", "expected_kind"),
    [
        pytest.param([], {}, "invalid_usage", id="empty_argv"),
        pytest.param("python server.py", {}, "unknown_server", id="command_string"),
        pytest.param("ftp://{address}", {}, "invalid_url", id="unsupported_scheme"),
        pytest.param(["true"], {"headers": {"A": "b"}}, "invalid_usage", id="headers_for_command"),
        pytest.param(["true"], {"protocol_version": "1999"}, "invalid_config", id="unknown_version"),
        pytest.param("http://{address}", {"transports": ["ws"]}, "invalid_usage", id="unknown_transport"),
        pytest.param("s", {"config": "missing.json"}, "file_error", id="missing_config"),
    ],
)
def test_constructor_rejects_invalid_target_or_option(target, options, expected_kind):
    with Hosts(["refused"]) as (host,), pytest.raises(library.UsageError) as error_info:
        Client(target.format(address=host.address) if isinstance(target, str) else target, **options)
    assert error_info.value.kind == expected_kind


@pytest.mark.parametrize(
    ("send_request", "expected_class", "expected_kind"),
    [
        (lambda client: client.call_tool("pdi"), library.UsageError, "unknown_tool"),
        (lambda client: client.tool("pdi"), library.UsageError, "unknown_tool"),
        (lambda client: client.call_tool("notify", {"method": 1}), library.UsageError, "invalid_arguments"),
        (lambda client: client.call_tool("pid", {"set": {1}}), library.UsageError, "invalid_arguments"),
        (lambda client: client.read_resource("note://a"), library.ServerError, "server_error"),
        (lambda client: client.call_tool("stall", timeout=0.2), library.Timeout, "timeout"),
        (lambda client: client.call_tool("die"), library.OutcomeUnknown, "connection_lost"),
    ],
    ids=["unknown_tool", "unknown_definition", "wrong_type", "not_json", "server_error", "timeout", "server_exit"],
)
def test_error_is_raised_and_reported_and_client_stays_usable(send_request, expected_class, expected_kind):
    errors = []
    with create_client(build_notifying_entry(), on_error=errors.append) as client:
        client.call_tool("pid")
        with pytest.raises(expected_class) as error_info:
            send_request(client)
        assert error_info.value.kind == expected_kind
        assert errors == [error_info.value]
        assert get_text(client.call_tool("status")) == "did status"


def test_errors_have_code_kind_and_hint():
    with create_client(build_notifying_entry()) as client, pytest.raises(library.ServerError) as error_info:
        client.request("no/such")
    assert error_info.value.code == -32601
    with pytest.raises(library.Unreachable, match="'./missing'") as error_info:
        Client(["./missing"]).connect()
    assert error_info.value.kind == "executable_not_found"
    assert str(error_info.value) == f"{error_info.value.message}\nhint: {error_info.value.fix}"
    with Hosts(["401"]) as (host,), pytest.raises(library.LoginRequired) as error_info, Client(host.address):
        pass
    assert error_info.value.kind == "login_required"


def test_check_false_skips_validation(recorder):
    with create_client(recorder.entry) as client:
        assert get_text(client.call_tool("echo", {"text": 1}, check=False)) == '{"text": 1}'


def test_result_contains_builtin_floats_for_any_notation():
    body = b'{"jsonrpc": "2.0", "id": %s, "result": {"content": [], "structuredContent": {"a": [2.50, {"b": 1e-7}]}}}'
    with FaultyHttp("modern") as server, Client(server.url) as client:
        server.set_fault(
            "tools/call", lambda request: request.reply(200, body % json.dumps(request.message["id"]).encode())
        )
        for result in (client.call_tool("work"), client.request("tools/call", {"name": "work"})):
            # `marshal` rejects a subclass of float.
            assert marshal.loads(marshal.dumps(result))["structuredContent"] == {"a": [2.5, {"b": 1e-7}]}
