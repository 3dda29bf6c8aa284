"""A `Client` that is garbage-collected without `close` stops its server and its threads."""

import gc
import queue
import threading
import weakref

import pytest
from harness import is_running, wait_until
from servers.notifying_setup import build_notifying_entry, get_entry_argv

import mcpc as library
from mcpc import Client

CALLBACK_NAMES = ["on_connected", "on_disconnected", "on_notification", "on_error", "on_progress", "elicit"]
pytestmark = pytest.mark.usefixtures("cli_environment")


class ClientOwner:
    """Stores a client whose callbacks are its own bound methods, which makes a reference cycle."""

    def __init__(self, era, callback_names):
        self.client = Client(
            get_entry_argv(build_notifying_entry(era)), **dict.fromkeys(callback_names, self.handle_event)
        )

    def handle_event(self, event):
        pass


def assert_collected(client_reference, pid):
    def is_collected():
        gc.collect()
        return client_reference() is None

    try:
        wait_until(is_collected)  # after a timeout, a thread references the client for up to 2 s
    finally:
        if client := client_reference():
            client.close()
    wait_until(lambda: not is_running(pid))


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_collected_client_with_callbacks_and_subscription_stops_server_and_threads(era):
    initial_threads = set(threading.enumerate())
    notifications = queue.Queue()
    callbacks = {**dict.fromkeys(CALLBACK_NAMES, lambda event: None), "on_notification": notifications.put}
    client = Client(get_entry_argv(build_notifying_entry(era)), **callbacks)
    client.subscribe("note://a")
    client.call_tool("notify", {"method": "resources/updated", "params": {"uri": "note://a"}})
    assert notifications.get(timeout=20)["params"]["uri"] == "note://a"
    client_reference = weakref.ref(client)
    pid = client.status()["pid"]
    del client
    assert_collected(client_reference, pid)
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)


@pytest.mark.parametrize(
    ("era", "callback_names"),
    [*(("legacy", [name]) for name in CALLBACK_NAMES), ("modern", CALLBACK_NAMES)],
    ids=[*CALLBACK_NAMES, "modern"],
)
def test_client_whose_callback_references_it_is_collected(era, callback_names):
    owner = ClientOwner(era, callback_names)
    owner.client.subscribe("note://a")
    owner.client.call_tool("pid")
    client_reference = weakref.ref(owner.client)
    pid = owner.client.status()["pid"]
    del owner
    assert_collected(client_reference, pid)


@pytest.mark.parametrize(
    "send_failing_request",
    [
        lambda client: client.call_tool("absent"),
        lambda client: client.request("no/such"),
        lambda client: client.call_tool("stall", timeout=0.1),
        lambda client: client.call_tool("die"),
    ],
    ids=["usage_error", "server_error", "timeout", "server_exit"],
)
def test_client_is_collected_after_error(send_failing_request):
    client = Client(get_entry_argv(build_notifying_entry()))
    client.connect()
    with pytest.raises(library.McpcError):
        send_failing_request(client)
    client_reference = weakref.ref(client)
    pid = client.connect()["pid"]
    del client
    assert_collected(client_reference, pid)


def test_garbage_collection_keeps_server_and_callbacks_of_referenced_client():
    events = queue.Queue()
    client = Client(
        get_entry_argv(build_notifying_entry()),
        on_notification=lambda message: events.put(message["params"]["data"]),
        on_disconnected=lambda reason: events.put("disconnected"),
    )
    with client:
        pid = client.status()["pid"]
        gc.collect()
        client.call_tool("notify", {"method": "message", "params": {"level": "info", "data": "logged"}})
        assert events.get(timeout=20) == "logged"
        assert client.status()["pid"] == pid
    assert events.get(timeout=20) == "disconnected"


def test_temporary_client_completes_its_call():
    result = Client(get_entry_argv(build_notifying_entry())).call_tool("pid")
    pid = int(result["content"][0]["text"].split()[-1])
    wait_until(lambda: not is_running(pid))
