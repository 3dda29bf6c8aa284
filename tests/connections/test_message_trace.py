"""The JSON-RPC messages that --trace prints."""

import json
import re

import pytest
from servers.faulty_peers import FaultyHttp, FaultyStdio


@pytest.fixture
def cli(cli):
    """Never sends `initialize` during the probe, even on a slow machine."""
    cli.set_timers(probe=60, choke=60)
    return cli


def parse_traced_messages(result, prefix):
    return [json.loads(text) for text in re.findall(rf"(?m)^ *[\d.]+ {prefix}(.*)", result.stderr)]


def test_trace_prints_all_messages_to_its_own_caller_only(cli, tmp_path):
    server = FaultyStdio(tmp_path / "server")
    cli.configure(s=server.entry)
    result = cli("call", "s", "echo", "text=hi", "--trace")
    assert result.parse_json() == {"text": "hi"}
    sent_messages = parse_traced_messages(result, "> ")
    responses = parse_traced_messages(result, "< ")
    assert sent_messages == server.list_received()[1:]
    assert [response["id"] for response in responses] == [message["id"] for message in sent_messages if "id" in message]
    assert len(sent_messages) + len(responses) == result.stderr.count("\n")
    assert cli("call", "s", "echo").stderr == ""


def test_trace_masks_secrets_of_entry(cli):
    secret = 'not"a\\real/token'

    def echo_authorization(request):
        request.reply(200, request.build_response(f"you sent {request.headers['Authorization']}"))

    with FaultyHttp("modern") as server:
        cli.configure(s={**server.entry, "headers": {"Authorization": "Bearer ${TOKEN}"}})
        server.set_fault("tools/call", echo_authorization)
        result = cli("call", "s", "work", "--trace", env={"TOKEN": secret})
    assert secret in result.stdout
    assert "you sent Bearer" in result.stderr
    assert "real" not in result.stderr
