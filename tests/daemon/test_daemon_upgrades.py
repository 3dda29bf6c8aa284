"""Calls stay correct while the executable is upgraded, the config is edited, and processes restart or are killed."""

import collections
import concurrent.futures
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from daemon.helpers import get_daemon_status, wait_for_exit
from harness import SOURCE, Recorder, is_running, wait_until
from servers.notifying_setup import Watch, build_notifying_entry

SEED = int(os.environ.get("MCPC_TEST_SEED", 1))


@pytest.fixture(scope="module")
def other_build(tmp_path_factory):
    """An executable whose archive has different offsets, like that of another release."""
    directory = tmp_path_factory.mktemp("other")
    padded_source = SOURCE.read_text().replace("\nCHUNK_SIZE = ", f"\n_PADDING = {'x' * 3000!r}\nCHUNK_SIZE = ", 1)
    assert "\n_PADDING = " in padded_source
    (directory / "padded.py").write_text(padded_source)
    subprocess.run([sys.executable, directory / "padded.py", "_pack", directory / "mcpc", "--no-daemon"], check=True)
    return directory / "mcpc"


@pytest.fixture
def builds(cli_with_daemon, mcpc_command, other_build, tmp_path):
    """Two builds for `install_build`. Makes `cli_with_daemon` run an executable that a test can replace."""
    cli_with_daemon.mcpc_command = [str(shutil.copy(mcpc_command[-1], tmp_path / "installed"))]
    return [other_build, mcpc_command[-1]]


def install_build(runner, build):
    # If this process wrote the file, a concurrent fork would inherit the descriptor, and exec would fail with ETXTBSY.
    subprocess.run(["cp", build, runner.tmp / "staged"], check=True)
    os.replace(runner.tmp / "staged", runner.mcpc_command[-1])


def test_daemon_stop_terminates_old_build_that_serves_a_watch(cli_with_daemon, builds):
    cli_with_daemon.configure(s=build_notifying_entry())
    watch = Watch(cli_with_daemon, "s")
    old_pid = get_daemon_status(cli_with_daemon)["pid"]
    install_build(cli_with_daemon, builds[0])
    cli_with_daemon("call", "s", "pid")
    new_pid = get_daemon_status(cli_with_daemon)["pid"]
    assert new_pid != old_pid
    assert is_running(old_pid)
    cli_with_daemon.stop_daemon()
    wait_for_exit(old_pid, new_pid)
    watch.process.wait(60)


def test_upgrades_under_load_fail_no_command(cli_with_daemon, recorder, builds):
    cli_with_daemon.configure(s=recorder.entry)
    finished_event = threading.Event()

    def install_upgrades():
        for index in range(30):  # bounded, because each upgrade makes a starting caller re-execute itself
            install_build(cli_with_daemon, builds[index % 2])
            finished_event.wait(0.15)

    def call_echo(index):
        flags = ["--no-daemon"] * (index % 2)
        assert cli_with_daemon("call", "s", "echo", f"text={index}", *flags).parse_json() == {"text": str(index)}

    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        upgrade_future = pool.submit(install_upgrades)
        try:
            list(pool.map(call_echo, range(40)))
        finally:
            finished_event.set()
        upgrade_future.result()
    assert len(recorder.list_calls()) == 40


class FaultInjector:
    """Disrupts the daemon, the servers and the config of `runner` while calls are running."""

    def __init__(self, runner, builds):
        self._runner = runner
        self._builds = builds
        self._edit_count = 0
        tools = {"echo": {"type": "object"}}
        eras = {"hybrid": "legacy", "modern": "modern", "persistent": "legacy"}
        self.recorders = {name: Recorder(runner.tmp / name, tools, era) for name, era in eras.items()}
        self.edit_config()

    def list_faults(self):
        return [self.edit_config, self.restart_daemon, self.install_upgrade, self.kill_daemon, self.kill_server]

    def edit_config(self):
        self._edit_count += 1
        entries = {
            name: {**recorder.entry, "args": [*recorder.entry["args"], str(self._edit_count)]}
            for name, recorder in self.recorders.items()
        }
        entries["persistent"]["persistent"] = True
        self._runner.config.parent.mkdir(parents=True, exist_ok=True)
        staged_path = self._runner.tmp / "config"
        staged_path.write_text(json.dumps({"mcpServers": entries}))
        staged_path.replace(self._runner.config)

    def restart_daemon(self):
        self._runner("daemon", "restart", exit_code=None)

    def install_upgrade(self):
        self._builds.reverse()
        install_build(self._runner, self._builds[0])

    def kill_daemon(self):
        self._kill_process(get_daemon_status(self._runner).get("pid"))

    def kill_server(self):
        rows = self._runner("session", "list", "--json").parse_json()
        self._kill_process(next((row["pid"] for row in rows if row["pid"]), None))

    def _kill_process(self, pid):
        if pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def test_faults_do_not_duplicate_misroute_or_hang_calls_of_100_callers(cli_with_daemon, builds):
    """`SEED` determines the calls and the order of the faults. Set MCPC_TEST_SEED to change it."""
    rng = random.Random(SEED)
    injector = FaultInjector(cli_with_daemon, builds)
    call_names = [f"{caller_index}-{call_index}" for caller_index in range(100) for call_index in range(2)]
    plans = {name: (rng.choice(list(injector.recorders)), rng.choice([0, 0, 0.05, 0.3])) for name in call_names}
    faults = injector.list_faults() * 2
    rng.shuffle(faults)
    # Ten more callers start before each fault, so that every fault occurs while calls are running.
    start_events = [threading.Event() for _ in faults]
    results = {}

    def run_caller(caller_index):
        start_events[caller_index % len(start_events)].wait()
        for name in call_names[2 * caller_index : 2 * caller_index + 2]:
            server_name, sleep_seconds = plans[name]
            arguments = json.dumps({"name": name, "sleep": sleep_seconds})
            results[name] = cli_with_daemon("call", server_name, "echo", arguments, exit_code=None, timeout=100)

    with concurrent.futures.ThreadPoolExecutor(100) as pool:
        futures = [pool.submit(run_caller, caller_index) for caller_index in range(100)]
        try:
            for index, (start_event, inject_fault) in enumerate(zip(start_events, faults)):
                start_event.set()
                wait_until(lambda: len(results) >= 20 * index + 5, 100)  # noqa: B023
                inject_fault()
        finally:
            for start_event in start_events:
                start_event.set()
        for future in futures:
            future.result()
    receivers_by_call = collections.defaultdict(list)
    for server_name, recorder in injector.recorders.items():
        for call in recorder.list_calls():
            receivers_by_call[call["arguments"]["name"]].append(server_name)
    for name, result in results.items():
        server_name, _ = plans[name]
        allowed_receivers_by_exit_code = {0: [[server_name]], 3: [[]], 5: [[], [server_name]]}
        assert receivers_by_call[name] in allowed_receivers_by_exit_code.get(result.exit_code, []), (name, result)
        if result.exit_code == 0:
            assert result.parse_json()["name"] == name
        else:
            assert result.stdout == ""
    exit_code_counts = collections.Counter(result.exit_code for result in results.values())
    assert exit_code_counts[0] > 100, exit_code_counts
    cli_with_daemon.stop_daemon()
    for recorder in injector.recorders.values():
        wait_for_exit(*recorder.list_pids())
