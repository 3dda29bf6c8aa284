"""`mcpc -f HOSTS`: one record for each host, in input order, regardless of the host's behavior."""

import json
import re
import signal

import pytest
from harness import retry_with_longer_timeout, wait_until
from servers.hosts import CONFORMING_KINDS, FAULTY_KINDS, Hosts
from terminal import Terminal

TIMEOUT_PATTERN = "no response to|the deadline expired"
# A scan record has a message but no error kind.
ERROR_PATTERNS = {
    "refused": "Connection refused",
    "unresponsive": TIMEOUT_PATTERN,
    "keepalive-only": TIMEOUT_PATTERN,
    "slow-list": TIMEOUT_PATTERN,
    "endless": TIMEOUT_PATTERN,
    "401": "requires a login",
    "page": "HTTP 200 .*without a valid MCP response: HTML page 'Welcome'",
    "json": 'HTTP 200 .*without a valid MCP response: {"status": "ok"}',
    "500": "HTTP 500",
    "garbage": "HTTP transfer failed: .*this is not HTTP",
}


def write_hosts_file(cli, hosts):
    (cli.cwd / "hosts").write_text("".join(f"{host.address}\n" for host in hosts))


def read_records(cli):
    return json.loads((cli.cwd / "out.json").read_text())


@pytest.fixture(scope="module")
def conforming_hosts():
    with Hosts(CONFORMING_KINDS) as hosts:
        yield hosts


def test_scan_of_200_mixed_hosts_has_one_record_for_each(cli_without_daemon):
    # A slow host occupies a thread for the entire timeout, so there are fewer slow hosts than threads.
    fast_kinds = [kind for kind in CONFORMING_KINDS + FAULTY_KINDS if ERROR_PATTERNS.get(kind) != TIMEOUT_PATTERN]
    kinds = [*(CONFORMING_KINDS + FAULTY_KINDS) * 4, *fast_kinds * 20][:200]

    def run_scan(timeout):
        with Hosts(kinds) as hosts:
            write_hosts_file(cli_without_daemon, hosts)
            result = cli_without_daemon("-f", "hosts", "-o", "out.json", "-t", timeout, "-T", 24, timeout=200)
        timed_out_kinds = {
            host.kind
            for host, record in zip(hosts, read_records(cli_without_daemon))
            if re.search(TIMEOUT_PATTERN, record.get("error", ""))
        }
        return timed_out_kinds.isdisjoint(fast_kinds) and (hosts, result)

    hosts, result = retry_with_longer_timeout(run_scan, 3)
    records = read_records(cli_without_daemon)
    assert [record["host"] for record in records] == [host.address for host in hosts]
    assert [line.split()[0] for line in result.stdout.splitlines()] == [host.address for host in hosts]
    for host, record in zip(hosts, records):
        if host.kind in CONFORMING_KINDS:
            assert record == host.record
        else:
            assert set(record) == {"host", "success", "error"}
            assert record["success"] is False
            assert re.search(ERROR_PATTERNS[host.kind], record["error"]), host.kind
    other_methods = {method for host in hosts for method in host.methods if not method.endswith("/list")}
    assert other_methods <= {"server/discover", "initialize", "notifications/initialized", "notifications/cancelled"}


def test_threads_flag_limits_concurrent_hosts(cli_without_daemon):
    with Hosts(["unresponsive"] * 4) as hosts:
        write_hosts_file(cli_without_daemon, hosts)
        cli_without_daemon.start("-f", "hosts", "-T", 3, "-t", 60)
        # The second request follows the `probe` timer, by which time a fourth thread would have sent its first.
        wait_until(lambda: all(len(host.methods) == 2 for host in hosts[:3]))
        assert hosts[3].methods == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_hosts_file_allows_comments_blank_lines_bom_and_crlf(cli_without_daemon, conforming_hosts, encoding):
    first_address, second_address, third_address = (host.address for host in conforming_hosts)
    hosts_text = f"{first_address}\r\n\r\n# a comment\r\n  {second_address}  # another\r\n\t\r\n{third_address}"
    (cli_without_daemon.cwd / "hosts").write_bytes(hosts_text.encode(encoding))
    assert cli_without_daemon("-f", "hosts", "--json").parse_json() == [host.record for host in conforming_hosts]


def test_hosts_are_read_from_arguments_and_stdin(cli, conforming_hosts):
    argument_host, stdin_host = conforming_hosts[:2]
    records = cli("-f", "-", argument_host.address, "--json", input=stdin_host.address).parse_json()
    assert records == [argument_host.record, stdin_host.record]


def test_single_host_with_output_file_is_a_scan(cli_without_daemon, conforming_hosts):
    host = conforming_hosts[1]
    expected_summary = f"{host.address} modern {host.port}: 1 tool, 1 resource, 1 prompt\n"
    assert cli_without_daemon(host.address, "-o", "out.json").stdout == expected_summary
    assert read_records(cli_without_daemon) == [host.record]


def test_scan_without_output_file_prints_examples(cli_without_daemon, conforming_hosts):
    write_hosts_file(cli_without_daemon, conforming_hosts)
    output = cli_without_daemon("-f", "hosts").stdout
    for host in conforming_hosts:
        assert f"  mcpc call {host.address} tool-{host.port}\n" in output


def test_invalid_url_fails_only_its_own_record(cli_without_daemon, conforming_hosts):
    invalid_urls = ["two words", "http://[", "ftp://127.0.0.1", "127.0.0.1:99999"]
    hosts_text = "\n".join([*invalid_urls, conforming_hosts[0].address])
    records = cli_without_daemon("-f", "-", "--json", input=hosts_text).parse_json()
    expected_error = "the URL is not a valid http or https URL"
    assert records[:-1] == [{"host": url, "success": False, "error": expected_error} for url in invalid_urls]
    assert records[-1] == conforming_hosts[0].record


def test_header_is_sent_and_password_is_not_recorded(cli_without_daemon):
    with Hosts(["modern", "401"]) as hosts:
        hosts_text = "".join(f"http://me:hunter2@{host.address}\n" for host in hosts)
        result = cli_without_daemon("-f", "-", "-o", "out.json", "-H", "X-Team: blue", "-v", input=hosts_text)
    records = read_records(cli_without_daemon)
    assert [host.headers["X-Team"] for host in hosts] == ["blue", "blue"]
    assert [record["host"] for record in records] == [f"http://{host.address}" for host in hosts]
    assert "hunter2" not in result.stdout + result.stderr + json.dumps(records)


def test_scan_that_finds_no_server_exits_3(cli_without_daemon):
    with Hosts(["refused"]) as hosts:
        cli_without_daemon(hosts[0].address, "-o", "out.json", exit_code=3)
    assert read_records(cli_without_daemon)[0]["success"] is False


@pytest.mark.parametrize(
    "arguments, kind, expected_text",
    [
        (["-f", "hosts", "-o", "./hosts"], "invalid_usage", "overwrite"),
        (["-f", "hosts", "-o", "missing/out.json"], "file_error", "missing/out.json"),
        (["-f", "missing"], "file_error", "read file 'missing'"),
        (["-f", "-"], "invalid_usage", "no hosts"),
    ],
    ids=["output-is-input", "unwritable-output", "missing-input", "empty-input"],
)
def test_invalid_file_is_rejected_before_any_request(cli_without_daemon, arguments, kind, expected_text):
    with Hosts(["legacy"]) as hosts:
        write_hosts_file(cli_without_daemon, hosts)
        result = cli_without_daemon(*arguments, input="# only a comment\n", exit_code=2, kind=kind)
    assert expected_text in result.message
    assert hosts[0].methods == []
    assert (cli_without_daemon.cwd / "hosts").read_text() == f"{hosts[0].address}\n"


def test_interrupted_scan_writes_completed_records(cli_without_daemon):
    with Hosts(["legacy", "unresponsive", "modern", "unresponsive", "sse"]) as hosts:
        write_hosts_file(cli_without_daemon, hosts)
        process = cli_without_daemon.start("-f", "hosts", "-o", "out.json", "-T", 2, "-t", 60)
        wait_until(lambda: hosts[1].methods and hosts[3].methods)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1] == b""
    assert process.returncode == -signal.SIGINT
    assert read_records(cli_without_daemon) == [hosts[0].record, hosts[2].record]


def test_terminal_shows_progress_while_host_is_pending(cli_without_daemon):
    with Hosts(["legacy", "unresponsive"]) as hosts:
        write_hosts_file(cli_without_daemon, hosts)
        terminal = Terminal(cli_without_daemon, "-f", "hosts", "-o", "out.json", "-t", 60)
        terminal.expect("0/2 hosts")
        terminal.expect("1 prompt\n1/2 hosts")
        terminal.type("\x03")
        assert terminal.finish() == -signal.SIGINT
    assert read_records(cli_without_daemon) == [hosts[0].record]


def test_output_file_is_written_after_stdout_closes(cli_without_daemon, conforming_hosts):
    write_hosts_file(cli_without_daemon, conforming_hosts)
    process = cli_without_daemon.start("-f", "hosts", "-o", "out.json")
    process.stdout.close()
    assert process.wait(60) == 0
    assert len(read_records(cli_without_daemon)) == 3
