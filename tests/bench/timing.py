"""Times cases in interleaved rounds, so that a load spike affects all of them equally."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import unittest.mock
from pathlib import Path

from harness import ROOT, CliRunner

from mcpc import Client

PYTHON = getattr(sys, "_base_executable", sys.executable)
MCPC_COMMAND = [str(ROOT / "dist" / "mcpc")]
EMPTY_INTERPRETER_ARGV = [PYTHON, "-IS", "-c", "pass"]


@contextlib.contextmanager
def create_runner(command=MCPC_COMMAND):
    """Yield a `CliRunner` that uses the daemon and a temporary home directory."""
    with tempfile.TemporaryDirectory(prefix="bench") as directory:
        with contextlib.closing(CliRunner(command, Path(directory), use_daemon=True)) as cli:
            del cli.env["MCPC_TIMERS"]  # measure the defaults
            yield cli


@contextlib.contextmanager
def open_client(cli, target):
    """Yield a library `Client` of `target` that uses the environment and working directory of `cli`."""
    with unittest.mock.patch.dict(os.environ, cli.env, clear=True), Client(target, cwd=str(cli.cwd)) as client:
        yield client


def write_file(cli, relative_path, text):
    path = cli.cwd / relative_path
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return str(path)


def build_command_case(cli, argv, expected_output=b"", stdin_path=None, env=None, cwd=None):
    """Return a function that runs `argv` once, and asserts that it succeeds and prints `expected_output`."""

    def run_command():
        with open(stdin_path or os.devnull, "rb") as stdin:
            completed_process = subprocess.run(
                argv, env=env or cli.env, cwd=cwd or cli.cwd, stdin=stdin, capture_output=True
            )
        diagnostics = (argv, completed_process.stdout[:500], completed_process.stderr[:500])
        assert completed_process.returncode == 0, diagnostics
        assert expected_output in completed_process.stdout, diagnostics

    return run_command


def measure_medians(cases, round_count, setups=None):
    """Return the median milliseconds of each function in `cases`, after one warm-up round.

    `setups` maps the name of a case to an untimed function that precedes each of its runs.
    """
    durations = {name: [] for name in cases}
    for _ in range(round_count + 1):
        for name, run_case in cases.items():
            if setups and name in setups:
                setups[name]()
            start_time = time.perf_counter()
            run_case()
            durations[name].append((time.perf_counter() - start_time) * 1000)
    return {name: statistics.median(values[1:]) for name, values in durations.items()}


def format_cell(value):
    if isinstance(value, str):
        return value
    decimal_places = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimal_places}f}"


def print_table(title, header, rows):
    print(f"\n## {title}\n")
    print("|", " | ".join(header), "|")
    print("|---" * len(header) + "|")
    for row in rows:
        print("|", " | ".join(map(format_cell, row)), "|", flush=True)
