"""A server on the Python SDK 2, over stdio and HTTP, in each era."""

import base64
import shlex
import signal
from pathlib import Path

import pytest
from harness import CliRunner, wait_until
from interop.real_servers import SDK_SERVER, run_sdk_http_server
from terminal import Terminal

ALL_BYTE_VALUES = bytes(range(256))
VERSION_BY_ERA = {"modern": "2026-07-28", "legacy": "2025-11-25"}
STDIO_SERVERS = [f"stdio-{era}" for era in VERSION_BY_ERA]
HTTP_SERVERS = [f"http-{era}" for era in VERSION_BY_ERA]
# Without the daemon, each call over stdio starts the SDK, which is slow. Only a few tests cover that case.
SERVER_MODES = [(name, True) for name in STDIO_SERVERS + HTTP_SERVERS] + [(name, False) for name in HTTP_SERVERS]
INPUT_REQUIRED = {"exit_code": 6, "kind": "input_required"}

parametrize_servers = pytest.mark.parametrize(
    "server_name, use_daemon",
    SERVER_MODES,
    ids=[f"{name}-{'with_daemon' if use_daemon else 'without_daemon'}" for name, use_daemon in SERVER_MODES],
)


@pytest.fixture(scope="module")
def entries():
    with run_sdk_http_server() as url:
        entry_by_transport = {"stdio": SDK_SERVER, "http": {"url": url}}
        entry_keys_by_era = {"modern": {}, "legacy": {"protocolVersion": "legacy"}}
        yield {
            f"{transport}-{era}": {**entry, **entry_keys, "roots": ["/srv/a b"]}
            for transport, entry in entry_by_transport.items()
            for era, entry_keys in entry_keys_by_era.items()
        }


@pytest.fixture(scope="module")
def runners(mcpc_command, tmp_path_factory, entries):
    """A `CliRunner` with all `entries` for each value of `use_daemon`."""
    runners = {
        use_daemon: CliRunner(mcpc_command, tmp_path_factory.mktemp("cli"), use_daemon) for use_daemon in (True, False)
    }
    for runner in runners.values():
        runner.configure(**entries)
        runner.env["TERM"] = "xterm"  # so that commands with and without a terminal share their instances
    yield runners
    for runner in runners.values():
        runner.close()


@pytest.fixture
def cli(runners, use_daemon):
    return runners[use_daemon]


@parametrize_servers
def test_info_reports_negotiated_era(cli, server_name):
    transport, era = server_name.split("-")
    stdout = cli("info", server_name).stdout
    assert stdout.startswith(f"sdk 7\nProtocol: {VERSION_BY_ERA[era]} ({era}) over {transport}\n")
    assert stdout.endswith("Instructions:\nBook before you pay.\n")
    assert "()" not in stdout


@parametrize_servers
def test_tools_are_listed_and_called(cli, server_name):
    listing = cli("list-tools", server_name).stdout
    assert "shift(point:{x:int, y:int}, by?:int=1) Move a point along both axes\n" in listing
    result = cli("call", server_name, "shift", "point.x=1", f"point.y={2**70}", "--json").parse_json()
    assert result["structuredContent"] == {"x": 2, "y": 2**70 + 1}
    assert "out of seats" in cli(server_name, "fail", exit_code=1).stderr


@parametrize_servers
def test_image_and_audio_are_saved_unchanged(cli, server_name):
    image_path, audio_path = (Path(line.split()[0]) for line in cli("call", server_name, "media").stdout.splitlines())
    assert image_path.suffix == ".png"
    assert image_path.read_bytes() == ALL_BYTE_VALUES
    assert audio_path.suffix == ".wav"
    assert audio_path.read_bytes() == ALL_BYTE_VALUES[::-1]


@parametrize_servers
def test_resources_templates_and_prompts_are_listed_and_fetched(cli, server_name):
    inventory = cli(server_name, "--json").parse_json()
    assert [resource["name"] for resource in inventory["resources"]] == ["motto", "every_byte", "person"]
    assert [prompt["name"] for prompt in inventory["prompts"]] == ["review"]
    assert cli("read", server_name, "note://bytes").stdout_bytes == ALL_BYTE_VALUES
    assert cli(server_name, "note://people/{name}", "name=Zoë Ng").stdout == "All about Zoë Ng"
    assert cli("prompt", server_name, "review", "code=1.10").stdout == "user: Review 1.10\nassistant: Gladly.\n"


@parametrize_servers
def test_server_receives_configured_roots(cli, server_name):
    assert cli("call", server_name, "roots").stdout == "file:///srv/a%20b\n"


@parametrize_servers
def test_tool_runs_only_after_both_elicitations_are_accepted(cli, server_name, tmp_path):
    receipt_path = tmp_path / "receipt"
    arguments = ["call", server_name, "book", f"receipt={receipt_path}"]
    assert "name=VALUE" in cli(*arguments, **INPUT_REQUIRED).hint
    arguments += ["--answer", "name=Ada", "--answer", "row=3"]
    assert "Pay for row 3?" in cli(*arguments, **INPUT_REQUIRED).message
    cli(*arguments, "--answer", "decline", exit_code=1)
    assert cli(*arguments, "--answer", "pay=true").stdout == "booked\n"
    assert receipt_path.read_text() == "Ada 3 True\n"


@parametrize_servers
def test_form_is_answered_on_a_terminal(cli, server_name):
    terminal = Terminal(cli, "call", server_name, "choose")
    for label, input_line in [("Who travels\n  name", "Ada"), ("row", ""), ("side", "window"), ("Send", "y")]:
        terminal.expect(f"{label} .*: ")
        terminal.type(input_line + "\n")
    assert terminal.finish() == 0
    assert terminal.text.endswith('{"name":"Ada","row":12,"side":"window"}\n')


@parametrize_servers
def test_url_elicitation_requires_explicit_answer(cli, server_name):
    arguments = ["call", server_name, "sign_in", "url=https://example.com/in"]
    assert "Sign in first.\n  https://example.com/in\n" in cli(*arguments, **INPUT_REQUIRED).message
    assert cli(*arguments, "--answer", "accept").stdout == "accept\n"
    assert cli(*arguments, "--answer", "decline").stdout == "decline\n"


@parametrize_servers
def test_terminal_shows_progress_and_log_during_call(cli, server_name, tmp_path):
    release_file = tmp_path / "release"
    arguments = ["call", server_name, "work", f"until={release_file}"]
    terminal = Terminal(cli, *arguments, "-v")
    terminal.expect(rf"note: {server_name} \[warning press\] low on ink\n1/2 printing")
    release_file.touch()
    assert terminal.finish() == 0
    assert terminal.raw_output.endswith(b"\r\x1b[Kprinted\r\n")
    assert cli(*arguments).stderr == ""


@parametrize_servers
def test_sigint_cancels_the_tool(cli, server_name, tmp_path):
    process = cli.start("call", server_name, "work", f"until={tmp_path / 'release'}")
    wait_until((tmp_path / "release.begun").exists, 60)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == -signal.SIGINT
    wait_until((tmp_path / "release.cancelled").exists)


@pytest.mark.parametrize("server_name, use_daemon", [mode for mode in SERVER_MODES if "modern" in mode[0]])
def test_modern_task_with_elicitation_completes_or_is_cancelled(cli, server_name, use_daemon):
    answered_id, cancelled_id, detached_id = (f"{server_name}-{use_daemon}-{number}" for number in (1, 2, 3))
    assert cli("call", server_name, "enqueue", f"key={answered_id}", "--answer", "name=Ada").stdout == "queued Ada\n"
    input_required_result = cli("call", server_name, "enqueue", f"key={cancelled_id}", **INPUT_REQUIRED)
    assert "Who travels?" in input_required_result.message
    if use_daemon:
        detached_call_result = cli("call", server_name, "enqueue", f"key={detached_id}", **INPUT_REQUIRED)
        assert cli("answer", detached_call_result.error["call"], "name=Bob").stdout == "queued Bob\n"
        cli("cancel", input_required_result.error["call"])
    task = cli("request", server_name, "tasks/get", f"taskId={cancelled_id}").parse_json()
    assert task["status"] == "cancelled"
    assert task.get("routedBy") == (cancelled_id if server_name in HTTP_SERVERS else None)


@pytest.mark.parametrize("use_daemon", [True, False], ids=["with_daemon", "without_daemon"])
def test_annotated_parameters_become_headers_only_in_modern_era(cli):
    assert cli("call", "http-modern", "route", "region=eu", "shard=-7", "urgent=false").parse_json() == {
        "region": "eu",
        "mcp-param-region": "eu",
        "mcp-param-shard": "-7",
        "mcp-param-urgent": "false",
    }
    assert cli("call", "http-legacy", "route", "region=eu").parse_json() == {"region": "eu"}


@pytest.mark.parametrize("region", ["Zürich 😀", " padded ", "a\r\nX-Other: b", "=?base64?ZXU=?=", ""])
def test_sdk_accepts_base64_encoded_parameter_header(runners, region):
    expected_header = region and f"=?base64?{base64.b64encode(region.encode()).decode()}?="
    result = runners[True]("call", "http-modern", "route", f"region={region}")
    assert result.parse_json() == {"region": region, "mcp-param-region": expected_header}


@pytest.mark.parametrize("server_name", STDIO_SERVERS)
def test_stdio_call_without_daemon_answers_elicitation(runners, server_name):
    result = runners[False]("call", server_name, "choose", "--answer", "name=Ada")
    assert result.parse_json() == {"name": "Ada", "row": 12, "side": "aisle"}


def test_run_negotiates_modern_era(cli_without_daemon):
    server_command = shlex.join([SDK_SERVER["command"], *SDK_SERVER["args"]])
    result = cli_without_daemon("run", server_command, "note://motto").parse_json()
    assert result["resultType"] == "complete"
    assert result["contents"][0]["text"] == "Größe zählt nicht"


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"])
def test_each_protocol_version_can_be_pinned(cli_without_daemon, entries, version):
    cli_without_daemon.configure(s={**entries["http-modern"], "protocolVersion": version})
    assert cli_without_daemon("info", "s", "--json").parse_json()["protocolVersion"] == version
    assert cli_without_daemon("call", "s", "shift", "{point: {x: 0, y: 1}}").parse_json() == {"x": 1, "y": 2}
