"""The speed goals. Each row compares a case with its baseline, from interleaved samples."""

import concurrent.futures
import contextlib
import json
import os
import subprocess
import time

import anyio.from_thread
from bench.entries import (
    ECHO_CALL,
    ECHO_OUTPUT,
    EVERYTHING_ARGV,
    EVERYTHING_ENTRY,
    build_scalable_entry,
    configure_core_servers,
)
from bench.minimal_client import MinimalClient
from bench.timing import (
    EMPTY_INTERPRETER_ARGV,
    build_command_case,
    create_runner,
    measure_medians,
    open_client,
    print_table,
    write_file,
)
from mcp import ClientSession, StdioServerParameters, stdio_client

WARM_ROUND_COUNT = 150
SEQUENTIAL_CALL_COUNT = 2000
ECHO_ARGUMENTS = {"message": "hi"}
LARGE_RESULT_SIZE = 88_000_000


def build_ratio_row(name, duration, baseline_duration, goal):
    return name, duration, duration / baseline_duration, goal


def build_new_context_case(cli):
    """Return a `call` case whose every run has a new working directory and new agent harness ids."""
    cases = []
    for index in range(WARM_ROUND_COUNT + 1):
        directory = cli.cwd / f"directory{index}"
        directory.mkdir()
        env = {**cli.env, "CODEX_THREAD_ID": f"thread-{index}", "CODEX_TOOL_CALL_ID": f"call-{index}"}
        cases.append(build_command_case(cli, cli.build_argv(*ECHO_CALL), ECHO_OUTPUT, env=env, cwd=directory))
    return lambda: cases.pop()()


def configure_warm_servers(cli, **top_level_keys):
    configure_core_servers(cli, **top_level_keys)
    # These writes make the instance stateful, so that its callers are recorded.
    cli("call", "everything", "toggle-subscriber-updates")
    cli("call", "everything", "toggle-subscriber-updates")


def measure_warm_calls():
    with create_runner() as cli, create_runner() as audited_cli:
        audit_log_path = audited_cli.tmp / "audit.jsonl"
        configure_warm_servers(cli)
        configure_warm_servers(audited_cli, auditLog=str(audit_log_path))
        audited_cli("lock")
        cases = {
            "interpreter": build_command_case(cli, EMPTY_INTERPRETER_ARGV),
            "call": build_command_case(cli, cli.build_argv(*ECHO_CALL), ECHO_OUTPUT),
            "new context": build_new_context_case(cli),
            "audited": build_command_case(audited_cli, audited_cli.build_argv(*ECHO_CALL), ECHO_OUTPUT),
        }
        durations = measure_medians(cases, WARM_ROUND_COUNT)
        assert len(audit_log_path.read_text().splitlines()) > 2 * WARM_ROUND_COUNT
    return [
        build_ratio_row("Warm `call`", durations["call"], durations["interpreter"], "1.2"),
        build_ratio_row("New directory and harness ids", durations["new context"], durations["interpreter"], "1.2"),
        build_ratio_row("Lock file and audit log", durations["audited"], durations["call"], "1.1"),
    ]


def build_client_case(client):
    def call_repeatedly():
        for _ in range(SEQUENTIAL_CALL_COUNT):
            assert client.call_tool("echo", ECHO_ARGUMENTS)["content"][0]["text"] == "Echo: hi"

    return call_repeatedly


@contextlib.contextmanager
def open_sdk_case():
    """Yield the equivalent of `build_client_case` for the official Python SDK 1."""

    async def call_repeatedly():
        for _ in range(SEQUENTIAL_CALL_COUNT):
            assert (await session.call_tool("echo", ECHO_ARGUMENTS)).content[0].text == "Echo: hi"

    parameters = StdioServerParameters(command=EVERYTHING_ARGV[0], args=EVERYTHING_ARGV[1:])
    with (
        open(os.devnull, "w") as null_file,
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(stdio_client(parameters, null_file)) as streams,
        portal.wrap_async_context_manager(ClientSession(*streams)) as session,
    ):
        portal.call(session.initialize)
        yield lambda: portal.call(call_repeatedly)


def measure_sequential_calls():
    batch_line = json.dumps({"server": "everything", "tool": "echo", "arguments": ECHO_ARGUMENTS})
    with (
        create_runner() as cli,
        contextlib.closing(MinimalClient(EVERYTHING_ARGV, cli.env)) as minimal_client,
        open_client(cli, EVERYTHING_ARGV) as client,
        open_sdk_case() as sdk_case,
    ):
        cli.configure(everything=EVERYTHING_ENTRY)
        batch_path = write_file(cli, "batch", f"{batch_line}\n" * SEQUENTIAL_CALL_COUNT)
        cases = {
            "minimal": build_client_case(minimal_client),
            "batch": build_command_case(cli, cli.build_argv("batch"), ECHO_OUTPUT, batch_path),
            "library": build_client_case(client),
            "sdk": sdk_case,
        }
        measure_medians(cases, 1)  # until Node has compiled its hot paths
        durations = {name: duration / SEQUENTIAL_CALL_COUNT for name, duration in measure_medians(cases, 11).items()}
    return [
        build_ratio_row("`batch`, per call", durations["batch"], durations["minimal"], "1.5"),
        build_ratio_row("Library, per call", durations["library"], durations["minimal"], "1.5"),
        build_ratio_row("Python SDK 1, per call", durations["sdk"], durations["minimal"], ""),
    ]


def measure_concurrent_caller():
    """Return the row of the slowest call to one server while the daemon handles a large result from another."""
    with create_runner() as cli, concurrent.futures.ThreadPoolExecutor() as executor:
        cli.configure(everything=EVERYTHING_ENTRY, large=build_scalable_entry("large", 2))
        large_argv = cli.build_argv("call", "large", "echo", f"objects={LARGE_RESULT_SIZE}", "--json")
        run_echo = build_command_case(cli, cli.build_argv(*ECHO_CALL), ECHO_OUTPUT)
        run_echo()
        durations = []
        with open(cli.tmp / "output", "wb") as output_file:
            options = {"env": cli.env, "cwd": cli.cwd, "stdin": subprocess.DEVNULL, "stdout": output_file}
            large_call = executor.submit(subprocess.run, large_argv, check=True, **options)
            while not large_call.done():
                start_time = time.perf_counter()
                run_echo()
                durations.append((time.perf_counter() - start_time) * 1000)
            large_call.result()
        assert (cli.tmp / "output").stat().st_size > 0.9 * LARGE_RESULT_SIZE
    return "Slowest call during another's 88 MB result", max(durations), "", "1,000 ms"


def measure_goals():
    rows = [*measure_warm_calls(), *measure_sequential_calls(), measure_concurrent_caller()]
    print_table("Goals", ("Case", "ms", "Ratio", "Goal"), rows)
