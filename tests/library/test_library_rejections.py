"""A `Client` raises an error when a tool listing, an elicitation or a subscription fails."""

import pytest
from servers.canned import CannedServer
from servers.faulty_peers import FaultyHttp

from mcpc import Client, InputRequired, McpcError, ServerError

FORM = {"mode": "form", "message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
ELICITATION_RESULT = {
    "resultType": "input_required",
    "inputRequests": {"q": {"method": "elicitation/create", "params": FORM}},
}


@pytest.fixture
def server(cli_environment):
    with CannedServer() as running_server:
        running_server.set_items("tools/list", {"name": "t", "inputSchema": {}})
        yield running_server


def test_call_requires_check_false_when_tool_listing_fails(cli_environment):
    error = {"code": -32603, "message": "no database"}
    with FaultyHttp("modern") as server, Client(server.url) as client:
        server.set_fault("tools/list", lambda request: request.reply(200, request.build_response(error=error)))
        with pytest.raises(ServerError, match="no database") as error_info:
            client.call_tool("work")
        assert error_info.value.kind == "server_error"
        assert server.list_calls() == []
        assert client.call_tool("work", check=False)["content"][0]["text"] == "done"


@pytest.mark.parametrize("response", [None, {"sure": True}, {"action": "yes"}], ids=["none", "no_action", "unknown"])
def test_elicit_handler_without_valid_action_raises_input_required(server, response):
    server.results["tools/call"] = ELICITATION_RESULT
    with Client(server.url, elicit=lambda request: response) as client, pytest.raises(InputRequired) as error_info:
        client.call_tool("t")
    assert error_info.value.kind == "input_required"
    assert "'accept', 'decline' or 'cancel'" in error_info.value.message
    assert len(server.list_requests("tools/call")) == 1


def test_unacknowledged_subscription_raises_invalid_response(server):
    server.description["capabilities"]["resources"] = {"subscribe": True}
    server.results["subscriptions/listen"] = {}
    with Client(server.url) as client, pytest.raises(McpcError, match="subscriptions/listen") as error_info:
        client.subscribe("demo://a")
    assert error_info.value.kind == "invalid_response"
