"""Test helpers for lint_server.py, and builders of tool definitions that violate no lint rule."""

import json

from harness import Recorder, build_mock_entry
from servers.rpc import build_text_result

CACHE_HINTS = {"ttlMs": 0, "cacheScope": "private"}


def build_tool(**fields):
    """Return a conforming definition of the tool `t`, with `fields` added or replaced."""
    return {
        "name": "t",
        "description": "Return a value.",
        "inputSchema": {"type": "object"},
        "annotations": {"readOnlyHint": True},
        **fields,
    }


def build_tool_with_parameter(schema, **root_keywords):
    """Return a tool whose parameter `p` has `schema`."""
    return build_tool(inputSchema={"type": "object", "properties": {"p": schema}, **root_keywords})


def build_page(**fields):
    """Return the response body for one page of a list."""
    return {"result": {"resultType": "complete", **CACHE_HINTS, **fields}}


class LintServer(Recorder):
    """A mock that conforms to the specification, unless `set_behavior` injects a fault."""

    def __init__(self, directory):
        super().__init__(directory)
        self.entry.update(build_mock_entry("lint_server.py"))
        self.set_behavior()

    def set_behavior(self, tools=None, responses=None, capabilities=None, era="modern", stdout=""):
        """Set the behavior of the next process, and clear the log. See lint_server.py for the parameters."""
        default_responses = {
            "tools/list": build_page(tools=tools or [build_tool()]),
            "tools/call": {"result": build_text_result("done")},
        }
        behavior = {
            "era": era,
            "stdout": stdout,
            "capabilities": {"tools": {}} if capabilities is None else capabilities,
            "responses": {**default_responses, **(responses or {})},
        }
        (self.directory / "behavior.json").write_text(json.dumps(behavior))
        (self.directory / "log").write_text("")
