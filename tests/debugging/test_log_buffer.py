"""`ServerLog` and `LogFileReader`: chunk boundaries, dropped output and file rotation."""

import time

import pytest
from debugging.stderr_steps import SECRET, build_numbered_lines

import mcpc

MULTILINE_SECRET = "-----BEGIN KEY-----\nMIIEvQfirst0line0of0key\nAoIBAQsecond0line0of0key\n-----END KEY-----"
PASSPHRASE = "QU ZÜRICH QU"


@pytest.fixture
def advance_clock(monkeypatch):
    """Stop the monotonic clock, and return a function that advances it by a number of seconds."""
    increments = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: sum(increments))
    return increments.append


@pytest.fixture
def log():
    return mcpc.ServerLog(lambda: [(secret, "***") for secret in (SECRET, MULTILINE_SECRET, PASSPHRASE)])


def read_in_two_chunks(log, data, index, after_first_chunk=lambda: None):
    """Add `data` to `log` in two chunks, split at `index`. Return what a follower reads."""
    offset = log.end_offset
    log.add(data[:index])
    after_first_chunk()
    first_text, offset = log.read(offset, is_final=False)
    log.add(data[index:])
    return first_text + log.read(offset)[0]


def test_chunk_boundary_does_not_change_output(log, advance_clock):
    data = f"é \x1b[1m{SECRET[:5]}\x1b[0m{SECRET[5:]} €\nnext\n".encode()
    outputs = {read_in_two_chunks(log, data, index) for index in range(len(data))}
    assert outputs == {"é *** €\nnext\n"}


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        (f"KEY={SECRET} OK", SECRET),
        (f"KEY={SECRET[:9]}\x1b[0m{SECRET[9:]} OK", SECRET),
        (f"key={PASSPHRASE} ok", PASSPHRASE),
        ("db://me:HUNTER@host", "HUNTER"),
    ],
)
def test_no_character_of_secret_is_returned_if_server_pauses_inside_it(log, advance_clock, line, secret):
    data = f"{line}\n".encode()
    outputs = [read_in_two_chunks(log, data, index, lambda: advance_clock(1)) for index in range(len(data))]
    assert not set("".join(outputs)) & set(secret) - {" "}
    assert {output.replace("…", "").replace("\n", "") for output in outputs} == {outputs[0].strip()}


@pytest.mark.parametrize("line", ["Loading tasks", "Listening on http://localhost:3000", "Open https://x.test/a:b"])
def test_incomplete_line_without_secret_is_unchanged(log, line):
    log.add(line.encode())
    assert log.read(0)[0] == f"{line}\n"


def test_overflow_keeps_lines_that_end_in_carriage_return(log):
    log.add(b"downloading\r" * mcpc.MAX_SERVER_LOG_BYTES + b"done")
    assert log.read(0)[0].endswith("downloading\rdone\n")


def test_multiline_secret_is_masked_if_read_between_its_lines(log, advance_clock):
    data = f"{MULTILINE_SECRET}\n".encode()
    output = read_in_two_chunks(log, data, data.index(b"AoIB"))
    assert "line0of0key" not in output


def test_incomplete_line_is_returned_once_server_is_idle(log, advance_clock):
    log.add(b"Password: ")
    assert log.read(0, is_final=False) == ("", 0)
    advance_clock(1)
    assert log.read(0, is_final=False) == ("Password: \n", 10)


def test_overflow_reports_dropped_bytes_and_drops_partial_secret(log):
    remainder = "x" * (mcpc.MAX_SERVER_LOG_BYTES - 15) + "\n"
    log.add(f"{SECRET}\n{remainder}".encode())
    assert log.read(0)[0] == f"[{len(SECRET) + 1} bytes were dropped]\n{remainder}"


@pytest.mark.parametrize("saves_per_read", [1, 2, 3])
def test_reader_returns_each_line_once_across_rotations(log, tmp_path, monkeypatch, saves_per_read):
    monkeypatch.setattr(mcpc, "MAX_SERVER_LOG_BYTES", 1000)
    path = str(tmp_path / "logs" / "server.log")
    log.get_path = lambda: path
    reader = mcpc.LogFileReader(path)
    output = ""
    for index in range(60):
        log.add(build_numbered_lines(index * 30, index * 30 + 30).encode())
        log.save()
        if (index + 1) % saves_per_read == 0:
            output += reader.read_new_text()
    assert output == build_numbered_lines(0, 1800)


def test_unwritable_log_file_keeps_output_in_memory(log, tmp_path):
    (tmp_path / "logs").touch()
    log.get_path = lambda: str(tmp_path / "logs" / "server.log")
    log.add(b"line\n")
    log.save()
    assert log.read(0)[0] == "line\n"
