"""Threads that share a `Client` share one server process."""

import concurrent.futures
import contextlib
import json
import threading

import pytest
from harness import Recorder, is_running, wait_until
from library.helpers import create_client, get_text, trigger_notification
from servers.notifying_setup import build_notifying_entry

import mcpc as library

pytestmark = pytest.mark.usefixtures("isolated_environment")


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_threads_share_one_server_and_get_own_results(tmp_path, era):
    recorder = Recorder(tmp_path / "recorder", {"echo": {}}, era)
    client = create_client(recorder.entry)
    sent_arguments = [{"index": index, "sleep": index % 3 / 1000} for index in range(300)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda arguments: client.call_tool("echo", arguments), sent_arguments))
    client.close()
    assert [json.loads(get_text(result)) for result in results] == sent_arguments
    assert len(recorder.list_pids()) == 1
    assert len(recorder.list_calls()) == 300


def test_threads_that_connect_concurrently_subscribe_once():
    notifications = []
    client = create_client(build_notifying_entry("modern"), on_notification=notifications.append)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(client.call_tool, ["pid"] * 8))
    trigger_notification(client, "tools/list_changed")
    client.close()
    assert len(notifications) == 1


@pytest.mark.parametrize("finishes_last", [False, True], ids=["before_next_attempt", "after_next_attempt"])
def test_cancelled_connection_attempt_that_succeeds_leaks_no_server(recorder, monkeypatch, finishes_last):
    find_route = library.ConnectionAttempt.find_route
    attempts = []
    release_event = threading.Event()

    def block_first_attempt(attempt):
        channel_and_route = find_route(attempt)
        attempts.append(attempt)
        if attempt is attempts[0]:
            release_event.wait(60)
        return channel_and_route

    monkeypatch.setattr(library.ConnectionAttempt, "find_route", block_first_attempt)
    with contextlib.closing(create_client(recorder.entry)) as client, concurrent.futures.ThreadPoolExecutor() as pool:
        connection = client._state.server.connection
        first_context = library.RequestContext(threading.Event())
        first_future = pool.submit(connection.open_channel, first_context)
        wait_until(lambda: attempts)
        first_context.cancel_event.set()
        assert isinstance(first_future.exception(60), library.Cancelled)
        second_future = pool.submit(connection.open_channel, library.RequestContext(threading.Event()))
        wait_until(second_future.done if finishes_last else lambda: connection._attempt is not attempts[0])
        release_event.set()
        assert second_future.result(60)
        assert attempts[0].finished_event.wait(60)
        wait_until(lambda: sum(map(is_running, recorder.list_pids())) == 1)
        assert get_text(client.call_tool("echo", {"text": "a"})) == '{"text": "a"}'
