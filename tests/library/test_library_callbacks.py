"""The callbacks of a `Client`, and the subscriptions that deliver notifications to them."""

import queue
import threading

import pytest
from library.helpers import create_client, get_text, trigger_notification
from servers.notifying_setup import build_notifying_entry, get_entry_argv

import mcpc as library
from mcpc import Client

pytestmark = pytest.mark.usefixtures("isolated_environment")


def list_methods(notifications):
    return [notification["method"].removeprefix("notifications/") for notification in notifications]


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_reconnection_runs_callbacks_and_renews_subscriptions(era):
    statuses = []
    disconnect_reasons = queue.Queue()
    notifications = []
    with create_client(
        build_notifying_entry(era),
        on_connected=statuses.append,
        on_disconnected=disconnect_reasons.put,
        on_notification=notifications.append,
    ) as client:
        client.subscribe("note://a", "note://a")
        with pytest.raises(library.OutcomeUnknown):
            client.call_tool("die")
        assert disconnect_reasons.get(timeout=30) == "the process exited with code 1"
        assert not client.status()["connected"]
        trigger_notification(client, "resources/updated", uri="note://a")
        trigger_notification(client, "tools/list_changed")
        trigger_notification(client, "message", level="info", data="hi")
    assert list_methods(notifications) == ["resources/updated", "tools/list_changed", "message"]
    assert [status["era"] for status in statuses] == [era, era]
    assert list(disconnect_reasons.queue) == ["the client disconnected"]


def test_subscription_ended_by_server_is_renewed_on_next_call():
    notifications = []
    with create_client(build_notifying_entry("modern"), on_notification=notifications.append) as client:
        client.subscribe("note://a")
        client.call_tool("end-subscriptions")
        trigger_notification(client, "resources/updated", uri="note://a")
        trigger_notification(client, "tools/list_changed")
    assert list_methods(notifications) == ["resources/updated", "tools/list_changed"]


def test_failed_subscription_renewal_is_reported_once(cli_without_daemon):
    errors = []
    fault_path = cli_without_daemon.tmp / "fault"
    fault_path.write_text("")
    argv = ["sh", "-c", 'exec "$@" $(cat "$0")', str(fault_path), *get_entry_argv(build_notifying_entry())]
    with Client(argv, on_error=errors.append, watch=[]) as client:
        client.subscribe("note://a")
        fault_path.write_text("plain")
        with pytest.raises(library.OutcomeUnknown):
            client.call_tool("die")
        for _ in range(2):
            assert get_text(client.call_tool("status")) == "did status"
    assert [error.kind for error in errors] == ["connection_lost", "unsupported_feature"]
    assert "resource subscriptions" in errors[1].message


def test_callback_can_call_client_and_its_exception_goes_to_on_error():
    results = queue.Queue()
    errors = []

    def on_notification(message):
        if message["params"]["data"] == "raise":
            raise RuntimeError
        results.put(get_text(client.call_tool("status")))

    with create_client(build_notifying_entry(), on_notification=on_notification, on_error=errors.append) as client:
        trigger_notification(client, "message", data="raise")
        trigger_notification(client, "message", data="call")
        assert results.get(timeout=30) == "did status"
    assert [type(error) for error in errors] == [RuntimeError]


def test_callback_can_close_client():
    closed_event = threading.Event()

    def on_disconnected(reason):
        client.close()
        closed_event.set()

    client = create_client(build_notifying_entry(), on_disconnected=on_disconnected)
    with pytest.raises(library.OutcomeUnknown):
        client.call_tool("die")
    assert closed_event.wait(30)
