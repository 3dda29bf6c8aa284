"""Runs in each process of the instrumented mcpc, and saves the executed arcs (pairs of line numbers).

Importing coverage.py would take longer than a command, so this loads only its C tracer. It imports no more
modules than the relay, whose behavior changes once `os` is loaded. measure.py provides the global `settings`.
"""

import _imp
import _thread
import atexit
import marshal
import posix
import sys
import time
from _frozen_importlib import ModuleSpec

TRACER_PATH, OUTPUT_DIRECTORY = globals()["settings"]
START_TIME_NS = time.time_ns()
tracer_module = _imp.create_dynamic(ModuleSpec("tracer", None, origin=TRACER_PATH))
_imp.exec_dynamic(tracer_module)
arcs = {"relay": set(), "module": set()}
dispositions, tracers = {}, {}


def build_disposition(filename, frame):
    """Return the tracing settings for `filename`. The zipapp contains the relay again as its `__main__`."""
    is_module = filename.rpartition("/")[2] == "mcpc.py"
    is_relay = filename.endswith("__main__.py") and "marshal" in frame.f_globals
    disposition = tracer_module.CFileDisposition()
    disposition.trace, disposition.source_filename = is_module or is_relay, "module" if is_module else "relay"
    disposition.file_tracer, disposition.has_dynamic_filename = None, False
    return disposition


def start_tracer():
    # Garbage collection of a running tracer would disable tracing in the collecting thread.
    if stale_tracer := tracers.get(_thread.get_ident()):
        stale_tracer.stop()
    tracer = tracers[_thread.get_ident()] = tracer_module.CTracer()
    tracer.data, tracer.trace_arcs, tracer.file_tracers = arcs, True, {}
    tracer.should_trace, tracer.should_trace_cache = build_disposition, dispositions
    tracer.concur_id_func = tracer.should_start_context = None
    tracer.lock_data = tracer.unlock_data = type(None)
    return tracer.start()


def trace_thread(frame, event, argument):
    return start_tracer()(frame, event, argument)


def save_arcs():
    path = f"{OUTPUT_DIRECTORY}/{START_TIME_NS}-{posix.getpid()}"
    try:
        with open(f"{path}-{_thread.get_ident()}.part", "wb") as file:
            file.write(marshal.dumps({name: list(file_arcs) for name, file_arcs in arcs.items()}))
        posix.replace(file.name, f"{path}.arcs")
    except OSError:
        pass  # the test has removed write permission or filled the disk


def save_arcs_periodically():
    """Save new arcs every 0.5 s, because a process that a signal kills does not run `atexit` handlers."""
    saved_count = 0
    while True:
        time.sleep(0.5)
        if saved_count != (saved_count := sum(map(len, arcs.values()))):
            save_arcs()


if not hasattr(sys, "trace_thread"):  # tracing was not already started by the relay
    sys.trace_thread = trace_thread
    atexit.register(save_arcs)
    _thread.start_new_thread(save_arcs_periodically, ())
    start_tracer()
