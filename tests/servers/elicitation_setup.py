"""Test helpers for elicitation_server.py: its config entry, its forms, and the arguments that call its tools."""

import json
import re

import pytest
from harness import Recorder, build_mock_entry

parametrize_eras = pytest.mark.parametrize("era", ["legacy", "modern"])


def configure_elicitation_server(cli, era, **entry_keys):
    """Configure the server as `s`, with `entry_keys` added to its entry. Return its `Recorder`."""
    server = Recorder(cli.tmp / "elicitation")
    server.entry.update(build_mock_entry("elicitation_server.py", era), **entry_keys)
    cli.configure(s=server.entry)
    return server


def build_form(message="Who?", required=(), **fields):
    return {"message": message, "requestedSchema": {"type": "object", "properties": fields, "required": list(required)}}


NAME_FORM = build_form(required=["name"], name={"type": "string"})
CONFIRM_FORM = build_form("Delete everything?")


def build_accept_response(**content):
    return {"action": "accept", "content": content}


def build_call_arguments(tool, **arguments):
    return ["call", "s", tool, json.dumps(arguments, default=str)]


def build_ask_arguments(*elicitations, answers=(), **tool_arguments):
    return [
        *build_call_arguments("ask", elicitations=elicitations, **tool_arguments),
        *(f"--answer={answer}" for answer in answers),
    ]


def build_work_arguments(*notifications, **tool_arguments):
    return build_call_arguments("work", notifications=notifications, **tool_arguments)


def build_job_arguments(*states, **tool_arguments):
    return build_call_arguments("job", states=states, **tool_arguments)


def has_accepted(server):
    return '"action": "accept"' in json.dumps(server.list_received())


def parse_call_id(result):
    """Return the call id that `--detach` printed, or else the first one in the error of `result`."""
    match = re.search(r"\bc[0-9a-f]{7}\b", result.stdout + result.stderr)
    assert match, result
    return match[0]


def get_call_states(cli, **options):
    return {row["call"]: row["state"] for row in cli("calls", "--json", **options).parse_json()}
