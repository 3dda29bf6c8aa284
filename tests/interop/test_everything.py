"""Every listing and calling command, against server-everything over each of its transports."""

import contextlib
import json
import shlex
import stat
import struct
from pathlib import Path

import pytest
from harness import CliRunner
from interop.real_servers import NODE, NODE_BIN, build_node_entry, run_everything_server

SERVER_COMMAND = shlex.join([str(NODE), str(NODE_BIN / "mcp-server-everything")])
DOCUMENT_URI = "demo://resource/static/document/features.md"
TEXT_URI_TEMPLATE = "demo://resource/dynamic/text/{resourceId}"
# The server's name for each transport, and mcpc's.
TRANSPORT_LABELS = {"stdio": "stdio", "sse": "sse", "streamableHttp": "http"}


@pytest.fixture(scope="module", params=TRANSPORT_LABELS)
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def entry(transport):
    if transport == "stdio":
        yield build_node_entry("mcp-server-everything")
    else:
        with run_everything_server(transport) as url:
            yield {"url": url}


@pytest.fixture(scope="module")
def shared_cli(mcpc_command, tmp_path_factory, entry):
    """A runner with one server instance, for the tests that do not change the server's state."""
    with contextlib.closing(CliRunner(mcpc_command, tmp_path_factory.mktemp("cli"), use_daemon=True)) as runner:
        runner.configure(e=entry)
        yield runner


def read_png_size(path):
    file_bytes = path.read_bytes()
    assert file_bytes.startswith(b"\x89PNG\r\n\x1a\n")
    assert file_bytes.endswith(b"IEND\xaeB`\x82")
    return struct.unpack(">II", file_bytes[16:24])


def test_first_call_needs_only_the_config_entry(cli, entry):
    cli.configure(e=entry)
    result = cli("call", "e", "echo", "message=007 é 😀")
    assert result.stdout == "Echo: 007 é 😀\n"
    assert result.stderr == ""


def test_overview_and_listings_match_tools_list(shared_cli):
    tools = shared_cli("request", "e", "tools/list").parse_json()["tools"]
    tool_names = [tool["name"] for tool in tools]
    assert {"echo", "trigger-elicitation-request", "trigger-url-elicitation"} <= set(tool_names)
    # The server lists these only for a client that declares the roots or the sampling capability.
    assert not {"get-roots-list", "trigger-sampling-request"} & set(tool_names)
    assert shared_cli().stdout.splitlines()[0] == f"e (Everything Reference Server): {' '.join(tool_names)}"
    assert shared_cli("--json").parse_json() == {"servers": {"e": tools}}
    assert shared_cli("list-tools", "e", "--json").parse_json() == tools
    tool_lines = shared_cli("list-tools", "e").stdout.splitlines()
    assert [line.partition("(")[0] for line in tool_lines] == tool_names
    assert "get-sum(a:num, b:num) [ro] Returns the sum of two numbers" in tool_lines


def test_info_describes_the_server(shared_cli, transport):
    stdout = shared_cli("info", "e").stdout
    assert f"Protocol: 2025-11-25 (legacy) over {TRANSPORT_LABELS[transport]}\n" in stdout
    assert "resources(subscribe, listChanged)" in stdout
    assert "Instructions:\n# Everything Server" in stdout
    [server] = shared_cli("list-servers", "--json").parse_json()
    assert server["name"] == "e"
    assert server["state"] == "running"


def test_example_from_info_runs(shared_cli):
    stdout = shared_cli("info", "e", "get-structured-content").stdout
    assert "Returns: {temperature:num, conditions, humidity:num}" in stdout
    example_argv = shlex.split(stdout.rpartition("Example: ")[2])
    assert set(shared_cli(*example_argv[1:]).parse_json()) == {"temperature", "conditions", "humidity"}


def test_arguments_are_accepted_as_pairs_json_or_stdin(shared_cli):
    results = [
        shared_cli("call", "e", "get-sum", "a=2", "b=3.5"),
        shared_cli("call-tool", "e", "get-sum", '{"a": 2, "b": 3.5}'),
        shared_cli("e", "get-sum", "{a: 2, b: 3.5,}"),
        shared_cli("e", "get-sum", input="a=2 b=3.5"),
    ]
    assert {result.stdout for result in results} == {"The sum of 2 and 3.5 is 5.5.\n"}


def test_json_flag_prints_the_result_object(shared_cli):
    result = shared_cli("e", "echo", "message=hi", "--json").parse_json()
    assert result == {"content": [{"type": "text", "text": "Echo: hi"}]}


def test_usage_errors_exit_2(shared_cli):
    assert "did you mean get-sum" in shared_cli("call", "e", "get-summ", exit_code=2, kind="unknown_tool").message
    type_error_result = shared_cli("call", "e", "get-sum", "a=x", "b=1", exit_code=2, kind="invalid_arguments")
    assert "'a' must be num" in type_error_result.message


def test_server_errors_exit_1(shared_cli):
    tool_error_result = shared_cli("call", "e", "get-sum", "a=x", "b=1", "--no-check", exit_code=1)
    assert tool_error_result.stdout == ""
    assert "validation" in tool_error_result.stderr
    assert "not found" in shared_cli("read", "e", "demo://nothing", exit_code=1, kind="server_error").message
    method_error_result = shared_cli("request", "e", "no/such", exit_code=1, kind="server_error")
    assert method_error_result.error["code"] == -32601
    assert "-32601" in method_error_result.message


def test_image_between_text_blocks_is_saved_to_private_file(shared_cli):
    first_line, image_line, last_line = shared_cli("call", "e", "get-tiny-image").stdout.splitlines()
    image_path = Path(image_line.split()[0])
    assert first_line == "Here's the image you requested:"
    assert image_line == f"{image_path} (image/png, {image_path.stat().st_size} bytes)"
    assert last_line == "The image above is the MCP logo."
    assert read_png_size(image_path) == (20, 20)
    assert stat.S_IMODE(image_path.stat().st_mode) == 0o600


def test_embedded_blob_is_saved_in_output_directory(shared_cli, tmp_path):
    output_directory = tmp_path / "new"
    result = shared_cli("call", "e", "get-resource-reference", "resourceType=Blob", "--output-dir", output_directory)
    [blob_path] = output_directory.iterdir()
    assert blob_path.read_text().startswith("Resource 1: This is a base64 blob")
    assert f"\n{blob_path} (" in result.stdout


def test_resource_link_can_be_read(shared_cli):
    uri = shared_cli("call", "e", "get-resource-links", "count=2").stdout.splitlines()[-1].split()[0]
    assert shared_cli("read", "e", uri).stdout.startswith("Resource 2: This is a plaintext resource")


def test_list_resources_includes_templates(shared_cli):
    uris = [line.split()[0] for line in shared_cli("list-resources", "e").stdout.splitlines()]
    assert {DOCUMENT_URI, TEXT_URI_TEMPLATE} <= set(uris)
    resources = shared_cli("list-resources", "e", "--json").parse_json()
    assert [resource.get("uri") or resource["uriTemplate"] for resource in resources] == uris


def test_read_prints_exact_resource_bytes(shared_cli):
    document = ((NODE_BIN / "mcp-server-everything").resolve().parent / "docs" / "features.md").read_bytes()
    assert shared_cli("read", "e", DOCUMENT_URI).stdout_bytes == document
    assert shared_cli("e", DOCUMENT_URI).stdout_bytes == document
    blob = shared_cli("read", "e", "demo://resource/dynamic/blob/4").stdout
    assert blob.startswith("Resource 4: This is a base64 blob")
    resource_text = shared_cli("read", "e", TEXT_URI_TEMPLATE, "resourceId=7").stdout
    assert resource_text.startswith("Resource 7: This is a plaintext")


def test_prompts_are_listed_and_fetched(shared_cli):
    assert "\nargs-prompt(city, state?) " in shared_cli("list-prompts", "e").stdout
    assert shared_cli("prompt", "e", "args-prompt", "city=007").stdout == "user: What's weather in 007?\n"
    prompt_lines = shared_cli(
        "e", "prompt/resource-prompt", "{resourceType: 'Text', resourceId: '3'}"
    ).stdout.splitlines()
    assert prompt_lines[1].startswith("user: Resource 3: This is a plaintext")
    missing_argument_result = shared_cli("prompt", "e", "args-prompt", exit_code=2, kind="invalid_arguments")
    assert "missing required key 'city'" in missing_argument_result.message


def test_request_sends_any_method(shared_cli):
    assert shared_cli("request", "e", "ping").parse_json() == {}
    params = {
        "ref": {"type": "ref/prompt", "name": "completable-prompt"},
        "argument": {"name": "department", "value": "E"},
    }
    result = shared_cli("request", "e", "completion/complete", json.dumps(params)).parse_json()
    assert result["completion"]["values"] == ["Engineering"]


def test_bare_target_prints_all_sections_with_runnable_examples(shared_cli):
    stdout = shared_cli("e").stdout
    headings = [line for line in stdout.splitlines() if line.istitle() and line.isalpha()]
    assert headings == ["Tools", "Resources", "Prompts"]
    for example in ("call e get-sum a=1 b=1", f"read e {DOCUMENT_URI}", "prompt e args-prompt city=CITY"):
        assert f"\n  mcpc {example}\n" in stdout
        assert shared_cli(*example.split()).stdout


@pytest.mark.parametrize("http_transport", ["sse", "streamableHttp"])
def test_url_target_needs_no_config_scheme_or_path(cli_without_daemon, http_transport):
    with run_everything_server(http_transport) as url:
        host = url.split("/")[2]
        assert cli_without_daemon(host, "echo", "{message: 'hi'}").stdout == "Echo: hi\n"
        assert cli_without_daemon("call", url, "echo", "message=hi").stdout == "Echo: hi\n"
        assert cli_without_daemon(host, "prompt/simple-prompt").stdout.startswith("user: ")
        assert cli_without_daemon(host, "--json").parse_json()["server_info"]["name"] == "mcp-servers/everything"


def test_run_lists_or_calls_once_and_prints_json(cli_without_daemon):
    assert "echo" in [tool["name"] for tool in cli_without_daemon("run", SERVER_COMMAND).parse_json()]
    result = cli_without_daemon("run", SERVER_COMMAND, "echo", input="{message: 'hi'}").parse_json()
    assert result["content"][0]["text"] == "Echo: hi"
    assert cli_without_daemon("run", SERVER_COMMAND, "echo", "message=hi", "--text").stdout == "Echo: hi\n"


@pytest.mark.parametrize("item_name, result_key", [(DOCUMENT_URI, "contents"), ("prompt/simple-prompt", "messages")])
def test_output_flag_saves_resource_and_prompt(shared_cli, item_name, result_key):
    output_name = f"{result_key}.json"
    result = shared_cli("e", item_name, "--json", "-o", output_name).parse_json()
    assert result[result_key] != []
    assert json.loads((shared_cli.cwd / output_name).read_text()) == result[result_key]
