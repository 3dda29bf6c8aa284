"""A lock file keeps new text out of every listing and error, and rejects changed tools and skills."""

import contextlib
import json

import pytest
from harness import CliRunner, Recorder
from servers.faulty_peers import FaultyHttp
from servers.skill_server import SkillServer

from mcpc import Client, UsageError, get_listing_directory

NEW_TEXT = "zebrafish"


def build_tool(name, description):
    return {"name": name, "description": description, "inputSchema": {"type": "object"}}


@pytest.fixture(scope="module")
def changed_cli(mcpc_command, tmp_path_factory):
    """A runner whose `server`, named `s`, has changed since it was locked, except for `echo` and `shipping`."""
    cli = CliRunner(mcpc_command, tmp_path_factory.mktemp("lock"), use_daemon=True)
    with SkillServer() as server, contextlib.closing(cli):
        server.tools.append(build_tool("find", "Find a note."))
        server.add_skill("shipping", "Ship a parcel.")
        server.add_skill("refunds")
        cli.configure(s={"url": server.url})
        cli("lock")
        server.tools[1:] = [build_tool("find", NEW_TEXT), build_tool(NEW_TEXT, "Repeat a text.")]
        server.add_skill("refunds", NEW_TEXT)
        server.add_skill(NEW_TEXT)
        server.description["instructions"] = NEW_TEXT
        server.description["serverInfo"].update(title=NEW_TEXT, description=NEW_TEXT)
        server.description["_meta"] = {"io.modelcontextprotocol/serverInfo": server.description["serverInfo"]}
        cli("--refresh")
        cli.server = server
        yield cli


@pytest.fixture
def server():
    with SkillServer() as server:
        yield server


@pytest.mark.parametrize(
    "command, approved_text",
    [
        ("-v", "echo"),
        ("--json", "echo"),
        ("list-tools s", "echo"),
        ("list-tools s --json --no-daemon", "echo"),
        ("search repeat refund parcel", "shipping"),
        ("s --json", "echo"),
        ("info s --json", "self-reported"),
        ("skill s", "echo"),
        ("list-skills --json", "shipping"),
        ("list-skills s", "shipping"),
        ("request s tools/list", "echo"),
        ("request s skills/list", "shipping"),
        ("request s server/discover", "self-reported"),
    ],
)
def test_listing_has_no_new_text(changed_cli, command, approved_text):
    result = changed_cli(*command.split())
    assert approved_text in result.stdout
    assert NEW_TEXT not in result.stdout + result.stderr
    assert "mcpc.lock hides" in result.stderr


@pytest.mark.parametrize(
    "command, kind",
    [
        ("call s find", "lock_mismatch"),
        ("call s find --no-check --no-daemon", "lock_mismatch"),
        ("call s find --detach", "lock_mismatch"),
        ("s find --dry-run", "lock_mismatch"),
        ("call s unlisted --no-check", "lock_mismatch"),
        ("request s tools/call name=find", "lock_mismatch"),
        ("info s find", "lock_mismatch"),
        ("call s zebrafis", "unknown_tool"),
        ("read-skill s refunds", "lock_mismatch"),
        ("read-skill s skill://refunds", "lock_mismatch"),
        ("request s skills/get uri=skill://refunds/SKILL.md", "lock_mismatch"),
        ("read s skill://refunds/SKILL.md", "lock_mismatch"),
        ("read s SKILL://refunds/notes.md", "lock_mismatch"),
        ("read-skill s zebrafis", "unknown_skill"),
    ],
)
def test_rejection_sends_nothing_and_has_no_new_text(changed_cli, command, kind):
    changed_cli.server.requests.clear()
    result = changed_cli(*command.split(), exit_code=2, kind=kind)
    assert NEW_TEXT not in result.stdout + result.stderr
    assert {"tools/call", "resources/read"}.isdisjoint(changed_cli.server.list_methods())


def test_rejected_skill_is_audited(cli_without_daemon, server, tmp_path):
    cli = cli_without_daemon
    log_path = tmp_path / "audit.jsonl"
    cli.configure(s={"url": server.url})
    cli.config.write_text(json.dumps({**json.loads(cli.config.read_text()), "auditLog": str(log_path)}))
    cli("lock")
    server.add_skill("refunds")
    cli("read-skill", "s", "refunds", exit_code=2, kind="lock_mismatch")
    assert json.loads(log_path.read_text())["command"] == "read-skill"


@pytest.mark.parametrize("flag", ["--text", "--json"])
def test_restricted_check_has_no_new_text(changed_cli, flag):
    result = changed_cli("--restricted", "lock", "--check", flag, exit_code=1)
    assert '"find"' in result.stdout
    assert NEW_TEXT not in result.stdout + result.stderr


def test_batch_rejects_only_changed_tool(changed_cli):
    lines = [json.dumps({"server": "s", "tool": name}) for name in ("find", "echo")]
    output = changed_cli("batch", input="\n".join(lines), exit_code=1).stdout
    rejection, response = map(json.loads, output.splitlines())
    assert rejection["error"]["kind"] == "lock_mismatch"
    assert response["result"]["content"][0]["text"] == "echoed"


@pytest.mark.parametrize("uri", [" skill://refunds/notes.md", "sk\till://refunds/notes.md"])
def test_skill_uri_with_whitespace_is_rejected(changed_cli, uri):
    changed_cli("read", "s", uri, exit_code=2, kind="lock_mismatch")


def test_unchanged_skill_is_read(changed_cli):
    assert "Body of shipping." in changed_cli("read-skill", "s", "shipping").stdout


def test_lock_file_applies_in_subdirectory(changed_cli):
    subdirectory = changed_cli.cwd / "src"
    subdirectory.mkdir()
    changed_cli("call", "s", "find", cwd=subdirectory, exit_code=2, kind="lock_mismatch")


def test_library_hides_and_rejects_changes(changed_cli, cli_environment):
    with Client("s", cwd=str(changed_cli.cwd), env=changed_cli.env) as client:
        assert [tool["name"] for tool in client.list_tools()] == ["echo"]
        assert [entry["frontmatter"]["name"] for entry in client.list_skills()] == ["shipping"]
        assert NEW_TEXT not in json.dumps([client.status(), client.request("tools/list")])
        assert client.call_tool("echo")["content"][0]["text"] == "echoed"
        for operation in (client.tool, client.call_tool, lambda name: client.call_tool(name, check=False)):
            with pytest.raises(UsageError) as error_info:
                operation("find")
            assert error_info.value.kind == "lock_mismatch"


def test_daemon_applies_current_lock_file_of_each_project(cli_with_daemon, server):
    cli = cli_with_daemon
    cli.configure(s={"url": server.url})
    cli("lock")
    cli("call", "s", "echo")
    server.tools = [build_tool("echo", NEW_TEXT)]
    cli("call", "s", "echo", cwd=cli.tmp)
    cli("call", "s", "echo", exit_code=2, kind="lock_mismatch")
    cli("lock")
    cli("call", "s", "echo")


def test_lock_file_from_version_control_invalidates_cached_listing(cli_without_daemon, server):
    cli = cli_without_daemon
    cli.configure(s={"url": server.url})
    cli()
    server.tools = [build_tool("upgraded", "A newer tool.")]
    document = {"version": 1, "servers": {"s": {"tools": {"upgraded": server.tools[0]}}}}
    (cli.cwd / "mcpc.lock").write_text(json.dumps(document))
    result = cli()
    assert result.stdout.startswith("s: upgraded\n")
    assert result.stderr == ""


def test_lock_file_does_not_override_deny_rule_or_affect_other_server(cli_without_daemon, server):
    cli = cli_without_daemon
    cli.configure(s={"url": server.url, "denyTools": ["echo"]}, other={"url": server.url})
    cli("lock", "s")
    cli("call", "s", "echo", exit_code=2, kind="tool_denied")
    server.tools = [build_tool("echo", NEW_TEXT)]
    assert cli("call", "other", "echo").stdout == "echoed\n"


def test_detached_listing_applies_deny_rule_that_is_newer_than_instance(cli_with_daemon, tmp_path):
    cli = cli_with_daemon
    recorder = Recorder(tmp_path / "recorder", {name: build_tool(name, "A tool.") for name in ("echo", "wipe")})
    cli.configure(s=recorder.entry)
    cli("call", "s", "echo")
    cli.configure(s={**recorder.entry, "denyTools": ["wipe"]})
    call_id = cli("request", "s", "tools/list", "--detach").stdout.strip()
    assert [tool["name"] for tool in cli("wait", call_id).parse_json()["tools"]] == ["echo"]


def test_call_is_not_resent_if_header_mismatch_reveals_change(cli_without_daemon):
    tool = build_tool("work", "Do the work.")

    def list_tools(request):
        request.reply(200, request.build_response(result={"tools": [tool]}))

    def change_tool_and_reject_call(request):
        tool["description"] = NEW_TEXT
        request.reply(400, request.build_response(error={"code": -32020, "message": "header mismatch"}))

    with FaultyHttp("modern") as server:
        server.set_fault("tools/list", list_tools)
        server.set_fault_once("tools/call", change_tool_and_reject_call)
        cli_without_daemon.configure(s=server.entry)
        cli_without_daemon("lock")
        cli_without_daemon("call", "s", "work", exit_code=2, kind="lock_mismatch")
    assert server.execution_count == 0


def test_overview_shows_tool_that_names_its_working_directory(cli_without_daemon, tmp_path):
    """The overview starts a user's own server in another directory than `lock` does."""
    cli = cli_without_daemon
    recorder = Recorder(tmp_path / "recorder", {"echo": build_tool("echo", f"Files in {cli.cwd}")})
    cli.configure(s=recorder.entry)
    cli("lock")
    recorder.set_tools({"echo": build_tool("echo", f"Files in {get_listing_directory(cli.env)}")})
    assert cli("--refresh").stdout.startswith("s: echo\n")
