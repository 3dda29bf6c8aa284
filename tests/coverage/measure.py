"""Measures the test coverage of mcpc.py, including the commands and daemons that the tests start.

  measure.py prepare DIRECTORY   writes DIRECTORY/mcpc.py, an instrumented copy for MCPC_UNDER_TEST
  measure.py report DIRECTORY    prints the totals, and fails if branch coverage is below MIN_BRANCH_PERCENT

The copy keeps the source's line numbers, and is packed and run like it. DIRECTORY/html shows uncovered code.
"""

import json
import marshal
import os
import shutil
import sys
from pathlib import Path

import coverage
import coverage.tracer

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
SOURCE = Path(os.environ.get("MCPC_UNDER_TEST") or SCRIPT_DIRECTORY.parent.parent / "mcpc.py")
MIN_BRANCH_PERCENT = 90


def write_instrumented_source(directory):
    source_text = SOURCE.read_text(encoding="utf-8")
    shutil.rmtree(directory / "arcs", ignore_errors=True)
    (directory / "arcs").mkdir(parents=True)
    scope = {"settings": (coverage.tracer.__file__, str(directory / "arcs"))}
    statements_by_import = {
        "import time": f"exec({(SCRIPT_DIRECTORY / 'tracing.py').read_text()!r}, {scope!r})",
        "import threading": "threading.settrace(sys.trace_thread)",
    }
    for line, added_statement in statements_by_import.items():
        assert f"\n{line}\n" in source_text, f"{SOURCE} has no line {line!r}"
        source_text = source_text.replace(f"\n{line}\n", f"\n{line}; {added_statement}\n", 1)
    (directory / "mcpc.py").write_text(source_text, encoding="utf-8")


def unpack_arc(packed_arc):
    """Return the two line numbers of `packed_arc`, in which the tracer stores 28 bits and a sign for each."""
    return tuple(
        (packed_arc >> 28 * index & 0xFFFFFFF) * (-1 if packed_arc >> 56 + index & 1 else 1) for index in (0, 1)
    )


def load_arcs(directory):
    module_arcs, relay_arcs = set(), set()
    for path in (directory / "arcs").glob("*.arcs"):
        saved_arcs = marshal.loads(path.read_bytes())
        module_arcs.update(saved_arcs["module"])
        relay_arcs.update(saved_arcs["relay"])
    # Past the relay's end, `__main__` has lines that are not the source's.
    relay_end_line = (directory / "mcpc.py").read_text(encoding="utf-8").partition("\n# 2. ")[0].count("\n")
    return {
        *map(unpack_arc, module_arcs),
        *(arc for arc in map(unpack_arc, relay_arcs) if max(map(abs, arc)) < relay_end_line),
    }


def print_report(directory):
    measurement = coverage.Coverage(
        data_file=None, branch=True, config_file=SCRIPT_DIRECTORY.parent.parent / "pyproject.toml"
    )
    measurement.get_data().add_arcs({str(directory / "mcpc.py"): load_arcs(directory)})
    measurement.html_report(directory=str(directory / "html"))
    measurement.json_report(outfile=str(directory / "coverage.json"))
    totals = json.loads((directory / "coverage.json").read_text())["totals"]
    statements = totals["covered_lines"], totals["num_statements"]
    branches = totals["covered_branches"], totals["num_branches"]
    combined_counts = statements[0] + branches[0], statements[1] + branches[1]
    for name, (covered_count, total_count) in {
        "statements": statements,
        "branches": branches,
        "combined": combined_counts,
    }.items():
        print(f"{name:10} {covered_count / total_count:6.1%}  {covered_count} of {total_count}")
    print(f"Uncovered code: {directory / 'html' / 'index.html'}")
    if 100 * branches[0] < MIN_BRANCH_PERCENT * branches[1]:
        sys.exit(f"branch coverage is below {MIN_BRANCH_PERCENT}%")


if __name__ == "__main__":
    {"prepare": write_instrumented_source, "report": print_report}[sys.argv[1]](Path(sys.argv[2]).resolve())
