"""Tool results, and the command lines that make a `Recorder` return them."""

import json

CONTROL_SEQUENCES = "a\x1b]0;title\x07\x1b[2J\x9b\rb\u202e"


def build_text_block(text):
    return {"type": "text", "text": text}


def build_result_call(*blocks, **other_fields):
    """Return the arguments of a call whose result has the content `blocks` and `other_fields`."""
    return "call", "s", "any", json.dumps({"result": {"content": list(blocks), **other_fields}})


def configure_result_server(cli, recorder):
    """Configure `recorder` as server `s`, with one tool `any` that accepts all arguments."""
    recorder.set_tools({"any": {}})
    cli.configure(s=recorder.entry)
