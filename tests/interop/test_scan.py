"""A scan of real servers: Streamable HTTP in both eras, and the HTTP+SSE transport."""

from harness import SERVERS, find_free_port, run_server
from interop.real_servers import MODERN_BIN, run_everything_server


def test_scan_lists_items_of_each_real_server(cli_without_daemon):
    with run_everything_server("streamableHttp") as legacy_url, run_everything_server("sse") as sse_url:
        modern_port = find_free_port()
        hosts = [legacy_url.split("/")[2], sse_url.split("/")[2], f"127.0.0.1:{modern_port}"]
        with run_server([MODERN_BIN / "python", SERVERS / "notifying_sdk.py", modern_port], modern_port):
            records = cli_without_daemon("-f", "-", "--json", "-t", 40, input="\n".join(hosts)).parse_json()
    assert [record["host"] for record in records] == hosts
    assert [record["success"] for record in records] == [True] * 3
    *everything_records, modern_record = records
    for record in everything_records:
        assert record["server_info"]["name"] == "mcp-servers/everything"
        assert "echo" in [tool["name"] for tool in record["tools"]]
        assert "simple-prompt" in [prompt["name"] for prompt in record["prompts"]]
        assert any("uri" in resource for resource in record["resources"])
    assert modern_record["server_info"]["name"] == "notifying-sdk"
    assert [resource["uriTemplate"] for resource in modern_record["resources"]] == ["note://{name}"]
