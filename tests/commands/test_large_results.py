"""A slow reader receives a complete 50 MB result, and peak memory is a small multiple of that size."""

import json
import subprocess
import sys
import time

import pytest
from harness import SERVERS, wait_until
from servers import large_payloads
from servers.faulty_peers import FaultyHttp, FaultyStdio

RESULT_BYTES = 50_000_000
MAX_MEMORY_BYTES = {"ascii": 5 * RESULT_BYTES, "emoji": 10 * RESULT_BYTES}


def start_measured_command(cli, report_name, *arguments):
    """Start mcpc with `arguments`. At exit, its peak memory is written to the file `report_name`."""
    original_command = cli.mcpc_command
    cli.mcpc_command = [sys.executable, "-IS", SERVERS / "peak_memory.py", cli.tmp / report_name, *original_command]
    try:
        return cli.start(*arguments)
    finally:
        cli.mcpc_command = original_command


def read_peak_memory(cli, report_name):
    return int((cli.tmp / report_name).read_text())


def configure_large_call(cli, http_server, transport, charset, size):
    """Configure a server that returns `size` bytes of text, and return the arguments that call it."""
    if transport == "stdio":
        cli.configure(s=FaultyStdio(cli.tmp / "server").entry)
        return "call", "s", "verbatim", json.dumps(large_payloads.build_text_arguments(charset, size))
    cli.configure(s=http_server.entry)
    http_server.set_fault("tools/call", large_payloads.build_http_fault(charset, size, transport == "events"))
    return "call", "s", "work"


def read_slowly(stream):
    """Read `stream`, pausing at the start, when all buffers are full, and near the end, when the writer can exit."""
    chunks = [stream.read(1)]
    for size in (RESULT_BYTES - 30_000, -1):
        time.sleep(0.15)  # simulates the slow reader; no assertion depends on the duration
        chunks.append(stream.read(size))
    return b"".join(chunks)


@pytest.mark.parametrize(
    "transport, charset, flag",
    [("stdio", "ascii", "--json"), ("body", "ascii", "--text"), ("events", "emoji", "--json")],
)
def test_slow_reader_receives_complete_result_in_bounded_memory(cli, transport, charset, flag):
    if cli.use_daemon:
        daemon = start_measured_command(cli, "daemon", "daemon", "start", "--foreground")
        wait_until(lambda: cli("daemon", "status", "--json").parse_json()["running"])
    with FaultyHttp("modern") as http_server:
        arguments = configure_large_call(cli, http_server, transport, charset, RESULT_BYTES)
        client = start_measured_command(cli, "client", *arguments, flag)
        output = read_slowly(client.stdout)
    assert client.wait(60) == 0
    assert client.stderr.read() == b""
    text_bytes = json.loads(output)["content"][0]["text"].encode() if flag == "--json" else output
    is_complete = text_bytes == large_payloads.LINES[charset].encode() * large_payloads.count_lines(
        charset, RESULT_BYTES
    )
    assert is_complete  # a direct comparison would make pytest compute a 50 MB diff
    peak_memory = read_peak_memory(cli, "client")
    if cli.use_daemon:
        cli("daemon", "stop")
        daemon.wait(60)
        peak_memory += read_peak_memory(cli, "daemon")
    assert RESULT_BYTES < peak_memory < MAX_MEMORY_BYTES[charset]


def test_memory_is_bounded_for_text_with_mixed_character_widths(cli_without_daemon):
    arguments = large_payloads.build_text_arguments("ascii", RESULT_BYTES)
    arguments["line"] += "—".encode().decode("latin-1")
    arguments["end"] = "😀".encode().decode("latin-1") + arguments["end"]
    cli_without_daemon.configure(s=FaultyStdio(cli_without_daemon.tmp / "server").entry)
    client = start_measured_command(cli_without_daemon, "client", "call", "s", "verbatim", json.dumps(arguments))
    output, _ = client.communicate(timeout=60)
    assert output[:4].decode() == "—A"
    assert output[-6:].decode() == "\n😀\n"
    assert read_peak_memory(cli_without_daemon, "client") < MAX_MEMORY_BYTES["emoji"]


def get_resident_bytes(pid):
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)]))


def test_daemon_releases_large_result(cli_with_daemon):
    arguments = configure_large_call(cli_with_daemon, None, "stdio", "emoji", RESULT_BYTES // 2)
    assert cli_with_daemon.start(*arguments, stdout=subprocess.DEVNULL).wait(60) == 0
    pid = cli_with_daemon("daemon", "status", "--json").parse_json()["pid"]
    wait_until(lambda: get_resident_bytes(pid) < 2 * RESULT_BYTES)  # the size of the decoded result alone
