"""Prints the tables of docs/performance.md. Arguments name the parts to run; the default is all."""

import os
import platform
import signal
import sys
import time

from bench import commands, goals, large_result, peers, remote, scale, scan, serve

BENCHMARKS_BY_NAME = {
    "goals": goals.measure_goals,
    "commands": commands.measure_commands,
    "peers": peers.measure_local_calls,
    "remote": remote.measure_remote_calls,
    "scale": scale.measure_every_command,
    "large": large_result.measure_large_results,
    "serve": serve.measure_command_servers,
    "scan": scan.measure_slow_scan,
}


def main(part_names):
    for name in part_names:
        if name not in BENCHMARKS_BY_NAME:
            sys.exit(f"error: unknown part {name!r}; expected one of: {' '.join(BENCHMARKS_BY_NAME)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinds the stack, which stops servers and daemons
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    for name in part_names:
        start_time = time.perf_counter()
        BENCHMARKS_BY_NAME[name]()
        print(f"\npart {name!r} took {time.perf_counter() - start_time:.0f} s", file=sys.stderr)


main(sys.argv[1:] or list(BENCHMARKS_BY_NAME))
