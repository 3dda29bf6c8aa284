"""Results and schemas of any size, generated in chunks so that no server keeps them in memory."""

import json

LINES = {
    "ascii": 'A line of "plain" text, such as a log or a source file is made of.\n',
    # One such character makes Python store the text with four bytes per character.
    "emoji": 'A line of "plain" text, with a single wide character in it: 😀\n',
}
RESPONSE_PREFIX = '{"jsonrpc": "2.0", "id": ID, "result": {"content": [{"type": "text", "text": "'
RESPONSE_SUFFIX = '"}]}}'


def escape_line(kind):
    return json.dumps(LINES[kind], ensure_ascii=False)[1:-1].encode()


def count_lines(kind, size):
    return size // len(LINES[kind].encode())


def build_text_arguments(kind, size):
    """Return arguments for the tool `verbatim` of faulty_stdio.py: a text of `size` bytes of `LINES[kind]`."""
    return {
        "line": RESPONSE_PREFIX,
        "repeat": escape_line(kind).decode("latin-1"),
        "times": count_lines(kind, size),
        "end": RESPONSE_SUFFIX + "\n",
    }


def build_many_objects_arguments(size):
    """Return `verbatim` arguments for `size` bytes of small objects, the slowest result to decode."""
    item_json = '{"id":12345,"name":"row","tags":["a"]},'
    line = '{"jsonrpc": "2.0", "id": ID, "result": {"content": [], "structuredContent": {"rows": ['
    return {"line": line, "repeat": item_json, "times": size // len(item_json), "end": "{}]}}}\n"}


def build_union_schema(reference_count=1500, variant_count=512):
    """Return a small schema that becomes huge if each `$ref` is inlined."""
    union = {"anyOf": [{"const": index} for index in range(variant_count)]}
    properties = {f"p{index}": {"$ref": "#/$defs/u"} for index in range(reference_count)}
    return {"type": "object", "properties": properties, "$defs": {"u": union}}


def build_http_fault(kind, size, as_event):
    def send_large_response(request):
        prefix, line, line_count = (
            RESPONSE_PREFIX.replace("ID", str(request.message["id"])),
            escape_line(kind),
            count_lines(kind, size),
        )
        request.send_chunks(
            b"data: " * as_event + prefix.encode(), content_type="text/event-stream" if as_event else "application/json"
        )
        for sent_count in range(0, line_count, 10_000):
            request.send_chunks(line * min(10_000, line_count - sent_count))
        request.send_chunks(RESPONSE_SUFFIX.encode() + b"\n\n", b"")

    return send_large_response
