"""A repeated call to a remote server of each era, with 100 ms of latency: mcpc compared with other clients."""

import contextlib
import functools
import os
import statistics
import time

from bench.entries import ECHO_OUTPUT
from bench.latency_proxy import LatencyProxy
from bench.peer_clients import ApifyMcpc, Mcpdo, Mcporter
from bench.timing import build_command_case, create_runner, measure_medians, print_table
from harness import SERVERS, find_free_port, run_server
from interop.real_servers import LEGACY_BIN, MODERN_BIN

PYTHON_BY_ERA = {"modern": MODERN_BIN / "python", "legacy": LEGACY_BIN / "python"}
ROUND_COUNT = 3


@contextlib.contextmanager
def open_mcpc_case(flags, entry):
    with create_runner() as cli:
        cli.configure(server=entry)
        yield build_command_case(cli, cli.build_argv("call", "server", "echo", "message=hi", *flags), ECHO_OUTPUT)


@contextlib.contextmanager
def open_mcporter_case(entry):
    with Mcporter.open(entry) as client:
        yield client.call_echo


@contextlib.contextmanager
def open_new_session_case(client_class, entry):
    with client_class.open(entry) as client:
        yield client.call_echo_in_new_session


@contextlib.contextmanager
def open_existing_session_case(client_class, entry):
    with client_class.open(entry) as client:
        client.connect()
        yield client.call_echo


CASE_OPENERS = {
    "mcpc `--no-daemon`": functools.partial(open_mcpc_case, ["--no-daemon"]),
    "mcporter": open_mcporter_case,
    "@apify/mcpc, reconnecting": functools.partial(open_new_session_case, ApifyMcpc),
    "mcpdo, reconnecting": functools.partial(open_new_session_case, Mcpdo),
    "mcpc, daemon": functools.partial(open_mcpc_case, []),
    "@apify/mcpc, session": functools.partial(open_existing_session_case, ApifyMcpc),
    "mcpdo, session": functools.partial(open_existing_session_case, Mcpdo),
}


def run_counted_case(run_case, proxy, round_trip_counts):
    start_time = time.perf_counter()
    run_case()
    round_trip_counts.append(proxy.count_round_trips(start_time, time.perf_counter()))


def measure_era(era):
    """Return each client's median milliseconds and median count of round trips."""
    port = find_free_port()
    cases = {}
    round_trip_counts = {name: [] for name in CASE_OPENERS}
    with contextlib.ExitStack() as stack:
        server_argv = [PYTHON_BY_ERA[era], SERVERS / "sdk_echo.py", port, os.devnull]
        stack.enter_context(run_server(server_argv, port, env={}))
        for name, open_case in CASE_OPENERS.items():
            proxy = stack.enter_context(LatencyProxy(port))
            run_case = stack.enter_context(open_case({"type": "http", "url": proxy.url}))
            cases[name] = functools.partial(run_counted_case, run_case, proxy, round_trip_counts[name])
        durations = measure_medians(cases, ROUND_COUNT)
    return {name: (durations[name], str(statistics.median_high(round_trip_counts[name][1:]))) for name in cases}


def measure_remote_calls():
    modern_cells = measure_era("modern")
    legacy_cells = measure_era("legacy")
    rows = [(name, *modern_cells[name], *legacy_cells[name]) for name in CASE_OPENERS]
    print_table("Remote calls", ("Client", "Modern, ms", "Round trips", "Legacy, ms", "Round trips"), rows)
