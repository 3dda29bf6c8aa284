"""The time and peak memory of a large result, with and without a query."""

import contextlib
import os
import subprocess

from bench.entries import build_scalable_entry
from bench.timing import PYTHON, create_runner, measure_medians, print_table

RESULT_SIZE = 20_000_000
JSON_ROUND_TRIP_SCRIPT = "import json, sys; sys.stdout.write(json.dumps(json.loads(open(sys.argv[1], 'rb').read())))"
BASELINE_NAME = "`json.loads`, `json.dumps`"
LARGE_CALL = ("call", "s", "echo", f"objects={RESULT_SIZE}")
QUERY_FLAGS = ("-q", "rows[?score > `900`].id")
FLAGS_BY_NAME = {
    "`structuredContent`": ("--json",),
    "`structuredContent`, `-q`": QUERY_FLAGS,
    "JSON text": ("as_text=true",),
    "JSON text, `-q`": ("as_text=true", *QUERY_FLAGS),
}


def read_peak_megabytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000


def build_redirected_case(cli, argv):
    """Return a function that runs `argv` with stdout redirected to the file `output` in `cli.tmp`."""

    def run_command():
        with open(cli.tmp / "output", "wb") as output_file:
            subprocess.run(argv, env=cli.env, cwd=cli.cwd, stdin=subprocess.DEVNULL, stdout=output_file, check=True)

    return run_command


def measure_peak_megabytes(argv):
    process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, argv
    return usage.ru_maxrss / 1000


def measure_large_results():
    """Each case has its own daemon, whose peak memory is reported."""
    with contextlib.ExitStack() as stack:
        runners = {name: stack.enter_context(create_runner()) for name in FLAGS_BY_NAME}
        cases = {}
        for name, cli in runners.items():
            cli.configure(s=build_scalable_entry("s", 2))
            cases[name] = build_redirected_case(cli, cli.build_argv(*LARGE_CALL, *FLAGS_BY_NAME[name]))
        # The baseline reads the output of the first case, which precedes it in each round.
        baseline_argv = [PYTHON, "-IS", "-c", JSON_ROUND_TRIP_SCRIPT, runners["`structuredContent`"].tmp / "output"]
        cases[BASELINE_NAME] = build_redirected_case(stack.enter_context(create_runner()), baseline_argv)
        durations = measure_medians(cases, 3)
        pids = {name: cli("daemon", "status", "--json").parse_json()["pid"] for name, cli in runners.items()}
        peak_megabytes = {name: read_peak_megabytes(pid) for name, pid in pids.items()}
        peak_megabytes[BASELINE_NAME] = measure_peak_megabytes(baseline_argv)
    rows = [(name, duration, peak_megabytes[name]) for name, duration in durations.items()]
    print_table("Large results", ("20 MB result", "ms", "Peak MB"), rows)
