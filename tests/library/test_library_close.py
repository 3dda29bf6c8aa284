"""Closing a `Client` aborts its pending requests, and releases its processes and descriptors."""

import concurrent.futures
import os
import threading

import pytest
from harness import is_running, wait_until
from library.helpers import create_client
from servers.hosts import Hosts
from servers.notifying_setup import build_notifying_entry, get_entry_argv

import mcpc as library
from mcpc import Client

pytestmark = pytest.mark.usefixtures("isolated_environment")


def test_close_aborts_running_call_and_rejects_later_calls():
    progress_event = threading.Event()
    client = create_client(build_notifying_entry(), on_progress=lambda progress: progress_event.set())
    pid = client.connect()["pid"]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        call_future = pool.submit(client.call_tool, "stall")
        assert progress_event.wait(30)
        client.close()
        assert isinstance(call_future.exception(30), library.OutcomeUnknown)
    assert not is_running(pid)
    client.close()
    with pytest.raises(library.Unreachable, match="closed") as error_info:
        client.list_tools()
    assert error_info.value.kind == "connection_failed"


def test_close_stops_servers_children_and_closes_descriptors(cli_without_daemon):
    initial_descriptor_count = len(os.listdir("/dev/fd"))
    script = 'sleep 600 & echo $! >child_pid; exec "$@"'
    with Client(["sh", "-c", script, "sh", *get_entry_argv(build_notifying_entry())]):
        child_pid = int((cli_without_daemon.cwd / "child_pid").read_text())
        assert is_running(child_pid)
    assert not is_running(child_pid)
    wait_until(lambda: len(os.listdir("/dev/fd")) <= initial_descriptor_count)


def test_exception_in_enter_stops_server():
    pids = []

    def on_connected(status):
        pids.append(status["pid"])
        raise RuntimeError

    with pytest.raises(RuntimeError), create_client(build_notifying_entry(), on_connected=on_connected):
        pass
    assert not is_running(pids[0])


def test_close_stops_server_during_startup(cli_without_daemon):
    pid_path = cli_without_daemon.cwd / "pid"
    client = Client(["sh", "-c", "read probe; echo $$ >pid; exec sleep 50"])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        connect_future = pool.submit(client.connect)
        pid = int(wait_until(lambda: pid_path.exists() and pid_path.read_text()))
        client.close()
        assert not is_running(pid)
        assert isinstance(connect_future.exception(30), library.Unreachable)


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_close_aborts_handshake_with_unresponsive_host(transport):
    with Hosts(["unresponsive"]) as (host,), concurrent.futures.ThreadPoolExecutor(1) as pool:
        client = Client(host.address, transports=[transport], timeout=50)
        connect_future = pool.submit(client.connect)
        wait_until(lambda: host.headers)
        client.close()
        assert isinstance(connect_future.exception(30), library.Unreachable)
