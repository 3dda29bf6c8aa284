"""The library against real servers, including every example in docs/library.md."""

import concurrent.futures
import contextlib
import inspect
import os
import queue
import re
import shlex
import subprocess
import sys
import threading

import pytest
from harness import ROOT, SERVERS, SOURCE, find_free_port, run_server, wait_until
from interop.real_servers import MODERN_BIN, build_node_entry, run_everything_server

import mcpc
from mcpc import Client

MANUAL_TEXT = (ROOT / "docs" / "library.md").read_text()
EXAMPLES = re.findall(r"(?s)```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", MANUAL_TEXT)


@pytest.fixture(scope="module")
def url():
    with run_everything_server("streamableHttp") as server_url:
        yield server_url


@pytest.fixture
def client_env(cli_without_daemon):
    """The environment for an in-process `Client`. The teardown fails if the test leaks a thread."""
    initial_threads = set(threading.enumerate())
    yield {"HOME": str(cli_without_daemon.home), "XDG_DATA_HOME": "", "no_proxy": "*"}
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)


@pytest.mark.parametrize(("code", "expected_stdout"), EXAMPLES, ids=range(1, len(EXAMPLES) + 1))
def test_manual_example_prints_documented_output(cli_without_daemon, url, code, expected_stdout):
    cli_without_daemon.configure(everything=build_node_entry("mcp-server-everything"))
    launcher = cli_without_daemon.tmp / "mcpc"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(cli_without_daemon.mcpc_command)} "$@"\n')
    launcher.chmod(0o755)
    code = code.replace("https://example.com/mcp", url)
    assert "https://" not in code
    env = {
        **cli_without_daemon.env,
        "PYTHONPATH": str(SOURCE.parent),
        "PATH": f"{cli_without_daemon.tmp}{os.pathsep}{cli_without_daemon.env['PATH']}",
    }
    argv = [sys.executable, "-Xdev", "-c", code]  # -Xdev warns of a leaked file, socket or process
    completed_process = subprocess.run(
        argv, env=env, cwd=cli_without_daemon.cwd, capture_output=True, text=True, timeout=100
    )
    assert completed_process.stderr == ""
    assert completed_process.stdout == expected_stdout
    assert completed_process.returncode == 0


def test_manual_names_every_method_option_and_error():
    method_names = [name for name in vars(Client) if not name.startswith("_")]
    option_names = list(inspect.signature(Client).parameters)[1:]
    public_names = [*method_names, *option_names, *mcpc.__all__]
    assert [name for name in public_names if not re.search(rf"`{name}[`(=]", MANUAL_TEXT)] == []
    assert EXAMPLES
    assert len(EXAMPLES) == MANUAL_TEXT.count("```python")


def test_elicitation_without_handler_raises_input_required(url, client_env):
    with Client(url, env=client_env) as client:
        with pytest.raises(mcpc.InputRequired) as exception_info:
            client.call_tool("trigger-elicitation-request")
        assert exception_info.value.kind == "input_required"
        assert "elicit handler" in exception_info.value.fix
        assert client.call_tool("echo", {"message": "after"})["content"][0]["text"] == "Echo: after"


def test_each_thread_receives_its_own_progress_and_elicitation(url, client_env):
    thread_state = threading.local()

    def call_tools(step_count):
        thread_state.name = f"caller {step_count}"
        thread_state.progress_totals = set()
        client.call_tool("trigger-long-running-operation", {"duration": 0.1, "steps": step_count})
        return thread_state.progress_totals, client.call_tool("trigger-elicitation-request")["content"][1]["text"]

    handlers = {
        "on_progress": lambda progress: thread_state.progress_totals.add(progress["total"]),
        "elicit": lambda request: {"action": "accept", "content": {"name": thread_state.name}},
    }
    step_counts = range(2, 6)
    with Client(url, env=client_env, **handlers) as client, concurrent.futures.ThreadPoolExecutor(4) as executor:
        results = list(executor.map(call_tools, step_counts))
    assert results == [({step_count}, f"User inputs:\n- Name: caller {step_count}") for step_count in step_counts]


def test_notifications_continue_after_modern_server_restart(client_env):
    port = find_free_port()
    notifications = queue.Queue()
    argv = [MODERN_BIN / "python", SERVERS / "notifying_sdk.py", port]
    client = Client(f"http://127.0.0.1:{port}/mcp", env=client_env, on_notification=notifications.put)
    with contextlib.closing(client):
        for tool_name in ("first", "second"):
            with run_server(argv, port):
                client.call_tool("grow", {"name": tool_name})
                assert notifications.get(timeout=30)["method"] == "notifications/tools/list_changed"
                if tool_name == "first":
                    client.subscribe("note://a")
                client.call_tool("touch", {"uri": "note://a"})
                assert notifications.get(timeout=30)["params"]["uri"] == "note://a"
                assert client.call_tool(tool_name)["content"][0]["text"] == tool_name
    assert notifications.empty()
