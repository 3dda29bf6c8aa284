"""The parsers of lines, events, frames and messages, on seeded random input split at random offsets."""

import json
import random
import re

import pytest

import mcpc


def split_randomly(data, rng):
    """Return `data` as non-empty chunks, with a random maximum size from one byte to all of `data`."""
    max_size = rng.choice([1, 3, 20, len(data) + 1])
    offset = 0
    chunks = []
    while offset < len(data):
        size = rng.randint(1, max_size)
        chunks.append(data[offset : offset + size])
        offset += size
    return chunks


def join_random_fragments(rng, fragments, count_limit):
    return b"".join(rng.choices(fragments, k=rng.randrange(count_limit)))


# ---- Lines ----


def test_lines_do_not_depend_on_chunk_boundaries():
    rng = random.Random(1)
    for _ in range(2000):
        stream_bytes = join_random_fragments(rng, [b"\n", b"\n", b"\r", b"\0", b"text", "é\u2028\x85".encode()], 30)
        chunks = iter([*split_randomly(stream_bytes, rng), b""])
        expected_lines = stream_bytes.removesuffix(b"\n").split(b"\n") if stream_bytes else []
        assert list(mcpc.read_lines(chunks.__next__)) == expected_lines, stream_bytes


def test_size_limit_applies_per_line_and_per_event(monkeypatch):
    monkeypatch.setattr(mcpc, "MAX_MESSAGE_BYTES", 100)
    splitter = mcpc.LineSplitter()
    for _ in range(5):
        assert splitter.feed(b"x" * 60) == []
        assert splitter.feed(b"x" * 40 + b"\n") == [b"x" * 100]
    splitter.feed(b"x" * 60)
    with pytest.raises(mcpc.LimitError):
        splitter.feed(b"x" * 41 + b"\n")
    events, _, _ = parse_events([b"data: 123456789\n" * 10 + b"\n"] * 5)
    assert len(events) == 5
    with pytest.raises(mcpc.LimitError):
        parse_events([b"data: 123456789\n" * 11])


# ---- Server-sent events ----


def parse_events(chunks):
    """Parse `chunks` with `SseReader`. Return the events, the last event id and the retry delay."""
    reader = mcpc.SseReader()
    events = [
        (event_type, event_data.decode(errors="replace"), reader.last_event_id)
        for chunk in chunks
        for event_type, event_data in reader.feed(chunk)
    ]
    return events, reader.last_event_id, reader.retry_delay


def parse_events_by_specification(stream):
    """Parse the complete `stream` with the HTML standard's algorithm. Return the same values as `parse_events`."""
    events = []
    event_type = event_data = pending_id = last_id = ""
    retry_delay = None
    for line in re.split(r"\r\n|\n|\r", stream.decode(errors="replace").removeprefix("\ufeff"))[:-1]:
        name, _, field_value = line.partition(":")
        field_value = field_value.removeprefix(" ")
        if not line:
            last_id = pending_id
            if event_data:
                events.append((event_type or "message", event_data[:-1], last_id))
            event_type = event_data = ""
        elif name == "event":
            event_type = field_value
        elif name == "data":
            event_data += field_value + "\n"
        elif name == "id" and "\0" not in field_value:
            pending_id = field_value
        elif name == "retry" and re.fullmatch("[0-9]+", field_value):
            retry_delay = int(field_value) / 1000
    return events, last_id, retry_delay


def test_events_match_specification_for_any_chunk_boundaries():
    rng = random.Random(2)
    bom = "\ufeff".encode()
    names = [b"data", b"data", b"data", b"event", b"id", b"retry", b"", b" data", b"Data", bom + b"data"]
    field_values = [b"a", b"25", b" ", b":", b"\0", b"-", b"\xff", b"\xe2\x80", "😀\u2028\x0c٣".encode(), bom]
    event_count = 0
    for _ in range(3000):
        stream = rng.choice([b"", bom])
        for _ in range(rng.randrange(10)):
            stream += rng.choice(names) + rng.choice([b":", b": ", b""]) + join_random_fragments(rng, field_values, 3)
            stream += join_random_fragments(rng, [b"\n", b"\r", b"\r\n"], 4)
        expected_events = parse_events_by_specification(stream)
        chunks = [part for chunk in split_randomly(stream, rng) for part in (chunk, b"")]
        assert parse_events(chunks) == expected_events, stream
        event_count += len(expected_events[0])
    assert event_count > 1000


def test_stream_reset_discards_partial_event_and_keeps_last_id():
    reader = mcpc.SseReader()
    assert list(reader.feed(b"id: 1\nretry: 20\n\nid: 2\nevent: partial\ndata: a\ndata: b")) == []
    reader.reset_stream()
    assert list(reader.feed("\ufeffdata: c\n\n".encode())) == [("message", b"c")]
    assert reader.last_event_id == "1"
    assert reader.retry_delay == 0.02


# ---- Frames between a client and the daemon ----


class MockSocket:
    """A socket whose `recv` returns `chunks` one at a time, and whose `sendall` appends to them."""

    def __init__(self, chunks=()):
        self.chunks = list(chunks)

    def sendall(self, data):
        self.chunks.append(data)

    def recv(self, size):
        return self.chunks.pop(0) if self.chunks else b""


def test_frames_arrive_in_order_and_truncated_frame_raises_reset():
    rng = random.Random(3)
    for _ in range(500):
        frames = [(rng.randrange(2**70), "wr\udc80te", (1, rng.randbytes(rng.randrange(300)))) for _ in range(4)]
        sender = MockSocket()
        for frame in frames:
            mcpc.FramedSocket(sender).send(*frame)
        complete_count = rng.randrange(4)
        last_frame = sender.chunks[complete_count]
        stream = b"".join(sender.chunks[:complete_count]) + last_frame[: rng.randrange(len(last_frame))]
        receiver = mcpc.FramedSocket(MockSocket(split_randomly(stream, rng)))
        assert [receiver.receive() for _ in range(complete_count)] == frames[:complete_count]
        with pytest.raises(ConnectionResetError):
            receiver.receive()


def test_oversized_frame_is_rejected_before_body_is_read():
    mock_socket = MockSocket([b"\0\0\0\0\0\0\1\0", b"x" * 256, b"\0\0\1\1", b"x" * 257])
    receiver = mcpc.FramedSocket(mock_socket)
    assert receiver.receive_bytes(256) == b""
    assert receiver.receive_bytes(256) == b"x" * 256
    with pytest.raises(ConnectionResetError):
        receiver.receive_bytes(256)
    assert mock_socket.chunks == [b"x" * 257]


# ---- Messages ----


def generate_json_value(rng, depth=3):
    text = "".join(rng.choices(["a", '"', "\\", "\n", "\0", "é", "\u2028", "😀", "\udead", "{"], k=rng.randrange(6)))
    choices = [None, True, text, rng.randrange(-(2**80), 2**80), rng.uniform(-1e9, 1e9)]
    if depth:
        children = [generate_json_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        choices += [children, children, {f"{text}{index}": child for index, child in enumerate(children)}]
    return rng.choice(choices)


def test_encoded_message_is_one_line_and_round_trips():
    rng = random.Random(4)
    for request_id in range(1000):
        message = {"jsonrpc": "2.0", "id": request_id, "result": generate_json_value(rng)}
        line = mcpc.encode_message(message)
        assert line.decode().splitlines(keepends=True) == [line.decode()]
        assert line.endswith(b"\n")
        assert mcpc.decode_messages(line) == [message]
        assert mcpc.decode_messages(bytearray(line)) == [message]


def test_corrupt_message_is_dropped_or_remains_routable():
    rng = random.Random(5)
    decoded_count = 0
    for _ in range(3000):
        keys = rng.sample(["jsonrpc", "id", "method", "params", "result", "error"], rng.randrange(6))
        line = bytearray(json.dumps({key: generate_json_value(rng, 1) for key in keys}).encode())
        if rng.random() < 0.5:
            line[rng.randrange(len(line))] = rng.randrange(256)
        for message in mcpc.decode_messages(line):
            decoded_count += 1
            assert type(message.get("id")) in (type(None), int, float, str)
            if "method" in message:
                assert isinstance(message["method"], str)
            else:
                assert {"result", "error"} & set(message)
    assert 100 < decoded_count < 2000


def test_unserializable_or_oversized_message_is_rejected(monkeypatch):
    for value in (float("nan"), b"bytes", {1, 2}):
        with pytest.raises(mcpc.UsageError) as error_info:
            mcpc.encode_message({"params": value})
        assert error_info.value.kind == "invalid_arguments"
    monkeypatch.setattr(mcpc, "MAX_MESSAGE_BYTES", 100)
    with pytest.raises(mcpc.UsageError) as error_info:
        mcpc.encode_message({"params": "x" * 100})
    assert error_info.value.kind == "limit_exceeded"
