"""HTTP handshakes that fail. No call has been sent, so the error is never `OutcomeUnknown`."""

import pytest
from servers.faulty_peers import FaultyHttp

from mcpc import Client, Unreachable

pytestmark = pytest.mark.usefixtures("cli_environment")


def test_error_response_to_initialize_raises_unreachable():
    error = {"code": -32603, "message": "no database"}
    with FaultyHttp() as server:
        server.set_fault("initialize", lambda request: request.reply(200, request.build_response(error=error)))
        with pytest.raises(Unreachable, match="no database") as error_info:
            Client(server.url, protocol_version="legacy").connect()
    assert error_info.value.kind == "server_error"


def test_sse_stream_without_endpoint_event_times_out():
    def open_idle_stream(request):
        request.send_chunks(b": open\n\n")
        request.wait_for_disconnect()

    with FaultyHttp("sse") as server:
        server.set_fault("GET", open_idle_stream)
        with pytest.raises(Unreachable) as error_info:
            Client(server.url, transports=["sse"], timeout=0.5).connect()
    assert error_info.value.kind == "start_timeout"


def test_rejected_version_listed_as_supported_is_retried_once():
    error = {"code": -32022, "message": "unsupported version", "data": {"supported": ["2026-07-28"]}}
    with FaultyHttp("modern") as server:
        server.set_fault_once(
            "server/discover", lambda request: request.reply(400, request.build_response(error=error))
        )
        with Client(server.url, protocol_version="2026-07-28") as client:
            assert client.status()["era"] == "modern"
        assert len(server.list_received("server/discover")) == 2
