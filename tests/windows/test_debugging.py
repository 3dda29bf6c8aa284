"""`logs`, -v, `lint` and `batch --junit` on Windows."""

from xml.etree import ElementTree

from debugging.stderr_steps import (
    FAILURE_STEP,
    SECRET,
    build_stderr_entry,
    build_write_arguments,
    encode_batch,
    list_log_files,
    read_until,
)
from harness import wait_until
from windows.native import UNICODE_TEXT, build_node_entry

import mcpc


def test_stderr_with_crlf_is_printed_and_logged(cli):
    cli.configure(s=build_stderr_entry())
    stderr_step = {"stderr": f"{UNICODE_TEXT}\r\nkey $API_KEY\r\n"}
    verbose_stderr = cli(*build_write_arguments(stderr_step), "-v").stderr
    assert f"s | {UNICODE_TEXT}\n" in verbose_stderr
    assert SECRET not in verbose_stderr
    assert (
        "  | the cause\n" in cli(*build_write_arguments({"stderr": "the cause\r\n"}, FAILURE_STEP), exit_code=1).stderr
    )
    logs_output = cli("logs", "s").stdout
    assert f"\n{UNICODE_TEXT}\nkey " in logs_output
    assert logs_output.endswith("\nthe cause\n")
    assert SECRET not in logs_output


def test_secret_split_between_two_writes_is_masked_in_log(cli):
    cli.configure(s=build_stderr_entry())
    gate_path = cli.tmp / "gate"
    steps = [{"stderr": f"first\nkey {SECRET[:13]}"}, {"until": str(gate_path)}, {"stderr": f"{SECRET[13:]}\n"}]
    call_process = cli.start(*build_write_arguments(*steps))
    wait_until(lambda: any(b"first" in path.read_bytes() for path in list_log_files(cli)), 60)
    gate_path.touch()
    assert call_process.wait(60) == 0
    logs_output = cli("logs", "s").stdout
    assert SECRET[:13] not in logs_output
    assert SECRET[13:] not in logs_output


def test_follow_prints_each_line_once_across_rotation(cli_with_daemon):
    cli = cli_with_daemon
    cli.configure(s=build_stderr_entry(KILOBYTE="x" * 1000))
    cli(*build_write_arguments({"stderr": "start\n"}))
    follow_process = cli.start("logs", "s", "--follow")
    read_until(follow_process.stdout, "start")
    for marker in ("first", "second", "third"):
        cli(*build_write_arguments({"stderr": "$KILOBYTE\n" * 100 + f"{marker}\n"}))
        assert read_until(follow_process.stdout, marker).count("x" * 1000) == 100
    assert list_log_files(cli)[-1].suffix == ".old"


def test_open_reader_only_delays_rotation(tmp_path):
    log_path = tmp_path / "server.log"
    log_path.write_bytes(b"x" * mcpc.MAX_SERVER_LOG_BYTES + b"\n")
    log = mcpc.ServerLog(str)
    log.get_path = lambda: str(log_path)
    log.begin_process(1)
    with log_path.open("rb"):  # an open file cannot be renamed
        log.add(b"first\n")
        log.save()
    log.add(b"second\n")
    log.save()
    assert (tmp_path / "server.log.old").read_text().splitlines()[2:] == ["first", "second"]


def test_lint_reports_only_real_stdout_noise(cli_without_daemon):
    cli = cli_without_daemon
    server_path = cli.cwd / "server.py"
    entry = build_stderr_entry()
    cli.configure(s=build_node_entry("server-everything"), noisy={**entry, "args": ["-IS", str(server_path)]})
    server_path.write_text(f"import runpy\nprint('starting', flush=True)\nrunpy.run_path({entry['args'][1]!r})\n")
    assert "stdout-noise" not in cli("lint", "s").stdout
    lint_output = cli("lint", "noisy", exit_code=1).stdout
    assert "stdout-noise" in lint_output
    assert "starting" in lint_output
    assert "\\r" not in lint_output


def test_junit_report_of_crlf_batch_file_is_utf8(cli):
    cli.configure(s=build_node_entry("server-everything"))
    request = {"server": "s", "tool": "echo", "arguments": {"message": "a"}}
    batch_text = encode_batch({**request, "id": UNICODE_TEXT}, {**request, "id": "fails", "expect": "@ == 'b'"})
    (cli.cwd / "calls.jsonl").write_bytes(batch_text.replace("\n", "\r\n").encode("utf-8-sig"))
    (cli.cwd / "test reports").mkdir()
    cli("batch", ".\\calls.jsonl", "--junit", "test reports\\junit.xml", exit_code=1)
    suite = ElementTree.parse(cli.cwd / "test reports" / "junit.xml").find("testsuite")
    assert [(case.get("name"), len(case)) for case in suite] == [(UNICODE_TEXT, 0), ("fails", 1)]
