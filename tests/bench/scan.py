"""A scan of 200 loopback hosts, some of which are unresponsive and block a thread until the timeout."""

import math
import re
import time

from bench.timing import create_runner, print_table, write_file
from servers.hosts import CONFORMING_KINDS, FAULTY_KINDS, Hosts

HOST_COUNT = 200
TIMEOUT_SECONDS = 2
THREAD_COUNT = 30
TIMEOUT_PATTERN = re.compile("no response .* within|deadline expired")  # a scan record has no error kind


def measure_slow_scan():
    kinds = ((CONFORMING_KINDS + FAULTY_KINDS) * HOST_COUNT)[:HOST_COUNT]
    with create_runner() as cli, Hosts(kinds) as hosts:
        hosts_path = write_file(cli, "hosts", "".join(f"{host.address}\n" for host in hosts))
        start_time = time.perf_counter()
        records = cli("-f", hosts_path, "--json", "-t", TIMEOUT_SECONDS, "-T", THREAD_COUNT).parse_json()
        measured_seconds = time.perf_counter() - start_time
    timeout_count = sum(bool(TIMEOUT_PATTERN.search(record.get("error", ""))) for record in records)
    minimum_seconds = TIMEOUT_SECONDS * math.ceil(timeout_count / THREAD_COUNT)
    row = (f"{HOST_COUNT}, {timeout_count} unresponsive", minimum_seconds, measured_seconds)
    print_table("Scan", ("Hosts", "Minimum, s", "Measured, s"), [row])
