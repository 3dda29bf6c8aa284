"""Test helpers for data_server.py: its tools, its responses, and parsers for the paths and commands in hints."""

import base64
import json
import re
import shlex
from pathlib import Path

import pytest
from harness import Recorder, build_mock_entry
from servers.rpc import build_text_result

parametrize_restrictions = pytest.mark.parametrize("restriction", ["--restricted", "--read-only"])

IMAGE_BYTES = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
PARAMETERS = {
    "cursor": {"type": "string"},
    "offset": {"type": "integer"},
    "page": {"type": "object", "properties": {"after": {}, "size": {"type": "integer"}}},
    "page_count": {"type": "integer"},
    "item_count": {"type": "integer"},
    "until": {"type": "string"},
    "body": {"type": "string"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "untyped": {},
}
SCHEMA = {"type": "object", "properties": PARAMETERS}
TOOLS = {"get": {"inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}, "post": SCHEMA}


class DataServer(Recorder):
    """A mock with the read-only tool `get` and the write tool `post`. A test sets the responses."""

    def __init__(self, directory):
        super().__init__(directory, TOOLS)
        self.entry.update(build_mock_entry("data_server.py"))

    def reset_state(self):
        (self.directory / "log").write_text("")
        self.set_data({})

    def set_response_texts(self, texts_by_cursor):
        responses = {json.dumps(cursor): text for cursor, text in texts_by_cursor.items()}
        (self.directory / "responses.json").write_text(json.dumps(responses))

    def set_results(self, results_by_cursor):
        self.set_response_texts({key: json.dumps({"result": result}) for key, result in results_by_cursor.items()})

    def set_result(self, result):
        self.set_results({None: result})

    def set_text(self, text):
        self.set_result(build_text_result(text))

    def set_data(self, data):
        self.set_text(json.dumps(data))

    def set_pages(self, pages_by_cursor):
        self.set_results({cursor: build_json_result(page) for cursor, page in pages_by_cursor.items()})

    def list_arguments(self):
        return [call["arguments"] for call in self.list_calls()]


def build_json_result(data):
    return build_text_result(json.dumps(data))


def build_error_result(text):
    return {**build_text_result(text), "isError": True}


def build_image_block(data=IMAGE_BYTES):
    return {"type": "image", "mimeType": "image/png", "data": base64.b64encode(data).decode()}


def build_request(**keys):
    """Return a batch request for the tool `get`."""
    return {"server": "s", "tool": "get", **keys}


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def list_saved_paths(text):
    """Return the paths of the temporary result files that `text` names."""
    return [Path(path) for path in dict.fromkeys(re.findall(r"/\S*/mcpc-\w+\.\w+", text))]


def parse_suggested_arguments(text, command):
    """Return the arguments of the first `mcpc COMMAND` that `text` suggests."""
    match = re.search(rf"(?m)\bmcpc ((?:--\S+ )*{command} .*)$", text)
    assert match, text
    return shlex.split(match[1])
