"""Builds config entries and calls for servers/stderr_server.py, and reads the output of running commands."""

import json

from harness import build_mock_entry
from servers.rpc import build_text_result

SECRET = "sk-first0half-second0half"
FAILURE_STEP = {"result": {**build_text_result("it failed"), "isError": True}}


def build_stderr_entry(**env):
    return {**build_mock_entry("stderr_server.py"), "env": {"API_KEY": SECRET, **env}}


def build_write_arguments(*steps):
    """Return the arguments of a command that executes `steps` on the server `s`."""
    return ("call", "s", "write", json.dumps({"steps": steps}))


def build_write_request(*steps, **fields):
    """Return a batch request that executes `steps` on the server `s`."""
    return {"server": "s", "tool": "write", "arguments": {"steps": steps}, **fields}


def encode_batch(*requests):
    return "".join(f"{json.dumps(request)}\n" for request in requests)


def build_numbered_lines(start, stop):
    return "".join(f"line {number}\n" for number in range(start, stop))


def list_log_files(cli):
    return sorted(cli.home.glob(".local/state/mcpc/logs/*"))


def read_until(stream, substring):
    """Return the lines of the binary `stream` up to the first that contains `substring`, as text."""
    text = ""
    while substring not in text:
        line = stream.readline().decode()
        assert line, f"EOF before {substring!r}: {text!r}"
        text += line
    return text
