"""A large result, a large schema or a suspended `watch` barely delays other callers, and retains little memory."""

import json
import signal
import subprocess
import time

import pytest
from daemon.helpers import get_daemon_status, get_resident_bytes, with_script
from harness import Recorder, build_timers_env, wait_until
from servers.faulty_peers import FaultyStdio
from servers.large_payloads import build_many_objects_arguments, build_union_schema
from servers.notifying_setup import Watch, build_notifying_entry

MB = 1_000_000
# On SIGUSR1 this daemon holds the GIL and uses the CPU for longer than two handshake timeouts.
BUSY_DAEMON_SCRIPT = """
import signal, time
def hold_gil(*_):
    open("spinning", "w").close()
    switch_interval = sys.getswitchinterval()
    deadline = time.monotonic() + 2 * mcpc.DAEMON_HANDSHAKE_TIMEOUT + 2
    sys.setswitchinterval(100)
    while time.monotonic() < deadline:
        pass
    sys.setswitchinterval(switch_interval)
signal.signal(signal.SIGUSR1, hold_gil)
mcpc.main()
"""


def test_result_of_many_objects_blocks_no_caller_and_memory_is_released(cli_with_daemon, recorder):
    large_entry = FaultyStdio(cli_with_daemon.tmp / "large").entry
    cli_with_daemon.configure(large=large_entry, s={**recorder.entry, "persistent": True})
    cli_with_daemon("session", "start", "s")
    daemon_pid = get_daemon_status(cli_with_daemon)["pid"]
    output_path = cli_with_daemon.tmp / "output"
    latencies = []
    start_time = time.monotonic()
    with open(output_path, "wb") as output_file:
        arguments = json.dumps(build_many_objects_arguments(44 * MB))
        caller = cli_with_daemon.start("call", "large", "verbatim", arguments, "--json", "-t", 600, stdout=output_file)
    while caller.poll() is None:
        call_start_time = time.monotonic()
        assert cli_with_daemon("call", "s", "echo", "text=a").stderr == ""
        latencies.append(time.monotonic() - call_start_time)
        time.sleep(0.1)  # the sampling interval, far below the latency bound
    assert caller.returncode == 0
    assert output_path.stat().st_size > 43 * MB
    # The bound is a fraction of the total duration, because load on the machine increases both equally.
    assert max(latencies) < max(1, (time.monotonic() - start_time) / 4)
    assert get_daemon_status(cli_with_daemon)["pid"] == daemon_pid
    assert len(recorder.list_pids()) == 1
    # The peak is 500 MB. The other callers' objects fragment the heap, so some of it cannot be released.
    wait_until(lambda: get_resident_bytes(daemon_pid) < 150 * MB)


def test_cpu_bound_daemon_is_not_killed_after_handshake_timeout(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "persistent": True})
    timers_env = build_timers_env(greeting=0.5)
    daemon = with_script(cli_with_daemon, BUSY_DAEMON_SCRIPT).start(
        "daemon", "start", "--foreground", stdout=subprocess.DEVNULL, env=timers_env
    )
    wait_until(lambda: get_daemon_status(cli_with_daemon)["running"], 60)
    cli_with_daemon("session", "start", "s")
    daemon.send_signal(signal.SIGUSR1)
    wait_until((cli_with_daemon.cwd / "spinning").exists)
    assert cli_with_daemon("call", "s", "echo", "text=a", env=timers_env).stderr == ""
    assert daemon.poll() is None
    assert len(recorder.list_pids()) == 1


@pytest.mark.parametrize(
    "sibling_keywords", [{}, {"description": "A code"}, {"minimum": 0}], ids=["ref_only", "description", "minimum"]
)
def test_many_references_to_large_union_use_little_memory(cli_with_daemon, sibling_keywords):
    schema = build_union_schema()
    for property_schema in schema["properties"].values():
        property_schema.update(sibling_keywords)
    cli_with_daemon.configure(s=Recorder(cli_with_daemon.tmp / "server", {"wide": schema}).entry)
    cli_with_daemon("list-tools", "s")
    assert cli_with_daemon("call", "s", "wide", "p7=511", "p1499:=0").parse_json() == {"p7": 511, "p1499": 0}
    result = cli_with_daemon("call", "s", "wide", "p7=512", exit_code=2, kind="invalid_arguments")
    assert "p7" in result.message
    assert get_resident_bytes(get_daemon_status(cli_with_daemon)["pid"]) < 100 * MB


def test_ctrl_c_interrupts_info_for_large_schema(cli):
    server = Recorder(cli.tmp / "server", {"wide": build_union_schema()})
    cli.configure(s=server.entry)
    caller = cli.start("info", "s", "wide")  # cannot finish: its unread output exceeds the pipe's capacity
    wait_until(lambda: server.list_received("tools/list"))
    caller.send_signal(signal.SIGINT)
    assert caller.wait(20) == -signal.SIGINT


def test_suspended_watch_uses_little_memory_and_warns_of_dropped_events(cli_with_daemon):
    cli_with_daemon.configure(s=build_notifying_entry())
    watch = Watch(cli_with_daemon, "s")
    daemon_pid = get_daemon_status(cli_with_daemon)["pid"]
    initial_bytes = get_resident_bytes(daemon_pid)
    watch.process.send_signal(signal.SIGSTOP)
    arguments = json.dumps({"count": 5000, "interval": "x" * 20_000})  # each notification contains `interval`
    cli_with_daemon("call", "s", "start-notification-stream", arguments, "--no-check")
    assert get_resident_bytes(daemon_pid) - initial_bytes < 40 * MB
    watch.process.send_signal(signal.SIGCONT)
    watch.wait_for_stderr("warning: dropped")
    watch.wait_for_line("tick 5000 ")
