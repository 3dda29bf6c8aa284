"""A `Client` in a process that forks, exits or is killed."""

import json
import subprocess
import sys

import pytest
from harness import SOURCE, is_running, wait_until
from servers.faulty_peers import FaultyStdio
from servers.oauth_mock import PublicServer

PRELUDE_SCRIPT = """
import json, multiprocessing, os, sys, threading, time
from mcpc import Client
entry, options = json.loads(sys.argv[1])
client = Client(entry.get("url") or [entry["command"], *entry["args"]], env=entry.get("env"), **options)
def call_echo(text, **arguments):
    return client.call_tool("echo", {"text": text, **arguments}, check=False)["content"][0]["text"]
"""
PROCESS_POOL_SCRIPT = """
call_echo("before fork")
with multiprocessing.get_context("fork").Pool(4) as pool:
    texts = [f"m{index}" for index in range(40)]
    print(json.dumps([*zip(texts, pool.map(call_echo, texts, 1)), ("parent", call_echo("parent"))]))
"""


def run_script(cli, entry, script, **options):
    """Run `script` with a `client` for the config `entry` and `options`, and return its stdout."""
    settings = json.dumps([entry, options])
    argv = [sys.executable, "-B", "-W", "ignore::DeprecationWarning", "-c", PRELUDE_SCRIPT + script, settings]
    env = {**cli.env, "PYTHONPATH": str(SOURCE.parent)}
    completed_process = subprocess.run(argv, env=env, cwd=cli.cwd, capture_output=True, text=True, timeout=60)
    assert completed_process.stderr == ""
    return completed_process.stdout


def test_forked_children_get_own_results_from_own_servers(cli_without_daemon, recorder):
    pairs = json.loads(run_script(cli_without_daemon, recorder.entry, PROCESS_POOL_SCRIPT))
    assert len(pairs) == 41
    for sent_text, received_text in pairs:
        assert json.loads(received_text) == {"text": sent_text}
    assert len(recorder.list_calls()) == 42
    assert len(recorder.list_pids()) > 1
    wait_until(lambda: not any(map(is_running, recorder.list_pids())))


def test_forked_children_get_own_results_over_http(cli_without_daemon):
    with PublicServer() as server:
        pairs = json.loads(run_script(cli_without_daemon, {"url": server.url}, PROCESS_POOL_SCRIPT))
        assert len(pairs) == 41
        for sent_text, received_text in pairs:
            assert received_text == sent_text
        assert len(server.list_calls()) == 42


@pytest.mark.parametrize("exit_statement", ["client.close()", "sys.exit()", "call_echo('child'); client.close()"])
def test_child_exit_does_not_affect_parents_server_or_call(cli_without_daemon, recorder, exit_statement):
    script = f"""
pid = client.connect()["pid"]
results = []
call_thread = threading.Thread(target=lambda: results.append(call_echo("slow", until="release")))
call_thread.start()
while "slow" not in open({str(recorder.directory / "log")!r}).read():
    time.sleep(0.01)
if not os.fork():
    {exit_statement}
    os._exit(0)
assert os.wait()[1] == 0
open("release", "w").close()
call_thread.join()
assert "slow" in results[0]
assert client.connect()["pid"] == pid
print("finished")
"""
    assert run_script(cli_without_daemon, recorder.entry, script, parallel_writes=True) == "finished\n"


def test_child_forked_during_write_does_not_keep_write_lock(cli_without_daemon, recorder):
    script = f"""
client.connect()
writer = threading.Thread(target=lambda: call_echo("slow", until="release"))
writer.start()
while "slow" not in open({str(recorder.directory / "log")!r}).read():
    time.sleep(0.01)
read_end, write_end = os.pipe()
if not os.fork():
    os.close(write_end)
    os.read(read_end, 1)
    client.call_tool("echo", {{"text": "child"}}, timeout=10)
    os._exit(0)
open("release", "w").close()
writer.join()
client.call_tool("echo", {{"text": "parent"}}, timeout=10)
os.close(write_end)
assert os.wait()[1] == 0
"""
    run_script(cli_without_daemon, recorder.entry, script)
    assert [call["arguments"]["text"] for call in recorder.list_calls()] == ["slow", "parent", "child"]


def test_write_lock_is_released_when_parent_exits_and_forked_child_continues(cli_without_daemon, recorder):
    script = f"""
client.connect()
threading.Thread(target=lambda: call_echo("slow", sleep=600)).start()
while "slow" not in open({str(recorder.directory / "log")!r}).read():
    time.sleep(0.01)
if not os.fork():
    client.call_tool("echo", {{"text": "child"}}, timeout=10)
os._exit(0)
"""
    run_script(cli_without_daemon, recorder.entry, script)
    assert [call["arguments"]["text"] for call in recorder.list_calls()] == ["slow", "child"]


def test_client_writes_only_under_home_of_its_environment(cli_without_daemon, recorder):
    client_home = cli_without_daemon.tmp / "client_home"
    entry = {**recorder.entry, "env": {**recorder.entry["env"], "HOME": str(client_home)}}
    run_script(cli_without_daemon, entry, "call_echo('a'); client.close()")
    assert list((client_home / ".local" / "state" / "mcpc" / "locks").iterdir())
    assert list(cli_without_daemon.home.iterdir()) == []


@pytest.mark.parametrize("exit_statement", ["pass", "sys.exit(1)", "os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_server_stops_when_process_exits_without_close(cli_without_daemon, tmp_path, exit_statement):
    server = FaultyStdio(tmp_path / "server")
    server.set_behavior(ignore_shutdown=True)
    run_script(cli_without_daemon, server.entry, f"call_echo('a'); {exit_statement}")
    server.wait_until_exited()


def test_server_stops_when_parent_is_killed_and_forked_child_continues(cli_without_daemon, tmp_path):
    server = FaultyStdio(tmp_path / "server")
    server.set_behavior(ignore_shutdown=True)
    script = """
call_echo("a")
if not os.fork():
    os.close(1)
    os.close(2)
    deadline = time.monotonic() + 60
    while not os.path.exists("release") and time.monotonic() < deadline:
        time.sleep(0.02)
    os._exit(0)
os.kill(os.getpid(), 9)
"""
    run_script(cli_without_daemon, server.entry, script)
    try:
        server.wait_until_exited()
    finally:
        (cli_without_daemon.cwd / "release").touch()


@pytest.mark.parametrize("is_gc_enabled", [True, False])
def test_large_result_preserves_garbage_collector_settings(cli_without_daemon, recorder, is_gc_enabled):
    script = f"""
import gc
gc.enable() if {is_gc_enabled} else gc.disable()
frozen_object = []
gc.freeze()
call_echo("x" * 2**21)
is_unfrozen = any(value is frozen_object for value in gc.get_objects())  # get_objects omits frozen objects
print(is_unfrozen, gc.isenabled())
"""
    assert run_script(cli_without_daemon, recorder.entry, script) == f"False {is_gc_enabled}\n"
