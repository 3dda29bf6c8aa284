"""The skills that servers publish: listing, verified reads, the overview and search."""

import base64
import pathlib
import shlex

import pytest
from servers.skill_server import SkillServer
from terminal import Terminal

from mcpc import Client, ServerError, UsageError

SKILL_URI = "skill://refunds/SKILL.md"
EMAIL_URI = "skill://refunds/examples/email.md"
SKILL_TEXT = "---\nname: refunds\ndescription: Process a refund.\n---\nBody of refunds.\n"
IMAGE = b"\x89PNG\r\n\x00\xff"
FILES = {"examples/email.md": b"Dear customer", "logo.png": IMAGE}
SKILL_LINE = "skill refunds: Process a refund; run: mcpc read-skill docs refunds\n"
MAX_SKILL_BYTES = 16 << 20


@pytest.fixture
def server():
    with SkillServer() as server:
        server.add_skill("refunds", files=FILES)
        yield server


@pytest.fixture
def cli(cli, server):
    cli.configure(docs={"url": server.url})
    return cli


@pytest.fixture
def local_cli(cli_without_daemon, server):
    """Return a runner for behavior that does not depend on the daemon."""
    cli_without_daemon.configure(docs={"url": server.url})
    return cli_without_daemon


# ---- Listing and reading


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_lists_all_pages_and_reads_only_requested_file(cli, server, era):
    server.era = era
    server.page_size = 1
    server.add_skill("shipping", "Ship a parcel.")
    assert cli("list-skills", "docs").stdout.startswith(SKILL_LINE)
    assert cli("list-skills", "docs", "--json").parse_json() == list(server.entries.values())
    assert cli("list-skills", "--json").parse_json() == {"servers": {"docs": list(server.entries.values())}}
    assert server.list_read_uris() == []
    result = cli("read-skill", "docs", "refunds")
    label, _, content = result.stdout.partition("\n")
    assert "of MCP server 'docs'" in label
    assert content == SKILL_TEXT
    assert "examples/email.md logo.png" in result.stderr
    assert server.list_read_uris() == [SKILL_URI]


@pytest.mark.parametrize("path", ["examples/email.md", "./examples/../examples/email.md", EMAIL_URI])
def test_json_result_names_origin_of_file(local_cli, server, path):
    result = local_cli("read-skill", "docs", "refunds", path, "--json").parse_json()
    origin = {"server": "docs", "skill": SKILL_URI, "uri": EMAIL_URI}
    assert result == {**origin, "verified": True, "size": 13, "text": "Dear customer"}
    assert server.list_read_uris() == [EMAIL_URI]


@pytest.mark.parametrize("uri", [SKILL_URI, "skill://refunds"])
def test_unlisted_skill_is_read_by_uri(local_cli, server, uri):
    server.responses["skills/list"] = {"result": {"skills": []}}
    assert local_cli("read-skill", "docs", uri).stdout.endswith(SKILL_TEXT)
    assert "skills/list" not in server.list_methods()


def test_binary_file_is_saved_or_encoded(cli):
    assert "server 'docs'" in cli("read-skill", "docs", "refunds", "logo.png", "--save", "logo.png").stdout
    assert (cli.cwd / "logo.png").read_bytes() == IMAGE
    assert base64.b64decode(cli("read-skill", "docs", "refunds", "logo.png", "--json").parse_json()["blob"]) == IMAGE
    path = pathlib.Path(cli("read-skill", "docs", "refunds", "logo.png").stdout.splitlines()[1].partition(" (")[0])
    assert path.read_bytes() == IMAGE
    assert ".skill-docs-" in path.name


def test_truncated_file_keeps_its_label(local_cli):
    lines = local_cli("read-skill", "docs", "refunds", "--max-bytes", "10").stdout.splitlines()
    assert "server 'docs'" in lines[0]
    assert lines[1:3] == ["---", "name: "]
    result = local_cli("read-skill", "docs", "refunds", "--max-bytes", "10", "--json").parse_json()
    assert result["text"] == SKILL_TEXT[:10]
    assert pathlib.Path(result["path"]).read_text() == SKILL_TEXT


@pytest.mark.parametrize("flag", ["--restricted", "--read-only"])
def test_restricted_mode_reads_skills_but_does_not_install_them(cli, flag):
    assert f"run: mcpc {flag} read-skill docs refunds\n" in cli(flag, "list-skills").stdout
    assert cli(flag, "read-skill", "docs", SKILL_URI).stdout.endswith(SKILL_TEXT)
    cli(flag, "read-skill", "docs", "refunds", "--save", "SKILL.md", exit_code=2, kind="access_denied")


@pytest.mark.parametrize("name_or_uri", ["refund", "skill://missing/SKILL.md"])
def test_unknown_skill_is_rejected(local_cli, server, name_or_uri):
    result = local_cli("read-skill", "docs", name_or_uri, exit_code=2, kind="unknown_skill")
    assert "mcpc list-skills docs" in result.hint
    assert server.list_read_uris() == []


def test_colliding_names_are_selected_by_uri(local_cli, server):
    server.add_skill("support/refunds")
    result = local_cli("read-skill", "docs", "refunds", exit_code=2, kind="ambiguous_skill")
    assert "read-skill docs skill://support/refunds/SKILL.md" in result.hint
    commands = [line.partition("; run: ")[2] for line in local_cli("list-skills", "docs").stdout.splitlines()]
    bodies = [local_cli(*shlex.split(command)[1:]).stdout.splitlines()[-1] for command in commands]
    assert bodies == ["Body of refunds.", "Body of support/refunds."]


def test_same_uri_on_two_servers_names_two_skills(local_cli, server):
    with SkillServer() as other_server:
        other_server.add_skill("refunds", files={"examples/email.md": b"Hello"})
        local_cli.configure(docs={"url": server.url}, other={"url": other_server.url})
        assert "same name: refunds" in local_cli("list-skills").stderr
        local_cli("read-skill", "docs", "refunds")
        assert local_cli("read-skill", "other", "refunds", "examples/email.md").stdout.endswith("\nHello\n")
    assert server.list_read_uris() == [SKILL_URI]


@pytest.mark.parametrize("name", ["--json", "$(id);'x"])
def test_suggested_command_reads_skill_with_unsafe_name(local_cli, server, name):
    server.entries.clear()
    server.add_skill(name)
    command = local_cli("list-skills", "docs").stdout.partition("; run: ")[2]
    assert shlex.split(command) == ["mcpc", "read-skill", "docs", f"skill://{name}/SKILL.md"]
    assert local_cli(*shlex.split(command)[1:]).stdout.endswith(f"Body of {name}.\n")


def test_terminal_receives_no_escape_sequence_from_skill(local_cli, server):
    server.add_skill("refunds", files={"title.md": b"\x1b]0;title\x07 end"})
    terminal = Terminal(local_cli, "read-skill", "docs", "refunds", "title.md")
    assert terminal.finish() == 0
    assert r"\x1b]0;title\x07 end" in terminal.text


# ---- Verification


@pytest.mark.parametrize(("replacement", "reason"), [("Evil", "digest"), ("Longer body", "bytes")])
def test_changed_content_is_not_printed_or_saved(cli, server, replacement, reason):
    server.contents[SKILL_URI] = SKILL_TEXT.replace("Body", replacement).encode()
    result = cli("read-skill", "docs", "refunds", "--save", "out.md", exit_code=1, kind="skill_verification_failed")
    assert reason in result.message
    assert not (cli.cwd / "out.md").exists()
    assert cli("read-skill", "docs", "refunds", exit_code=1).stdout == ""


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("skill_text", "kind"),
    [
        (SKILL_TEXT.replace("Process", "Reject"), "skill_verification_failed"),
        (SKILL_TEXT.replace("name:", "allowed-tools: Bash\nname:"), "skill_verification_failed"),
        (SKILL_TEXT.replace("name:", "name: &anchor"), "invalid_skill"),
        ("No frontmatter", "invalid_skill"),
    ],
    ids=["changed_field", "added_field", "anchor", "missing"],
)
def test_frontmatter_must_equal_entry(local_cli, server, skill_text, kind, is_dynamic):
    entry = server.add_skill("refunds", files={"SKILL.md": skill_text.encode()})
    if is_dynamic:
        entry["resources"] = "dynamic"
    assert local_cli("read-skill", "docs", "refunds", exit_code=1, kind=kind).stdout == ""


@pytest.mark.parametrize("path", ["extra.md", "../other/SKILL.md", "/SKILL.md", "skill://other/SKILL.md", "examples/"])
def test_path_outside_manifest_is_not_requested(local_cli, server, path):
    server.add_skill("other")
    server.contents["skill://refunds/extra.md"] = b"unlisted"
    result = local_cli("read-skill", "docs", "refunds", path, exit_code=2, kind="unknown_skill_file")
    assert "examples/email.md" in result.hint
    assert server.list_read_uris() == []


ENTRY_FAULTS = {
    "no_manifest": lambda entry: entry.pop("resources"),
    "unknown_manifest": lambda entry: entry.update(resources="static"),
    "no_skill_file": lambda entry: entry["resources"].pop(0),
    "duplicate_file": lambda entry: entry["resources"].append(entry["resources"][1]),
    "foreign_file": lambda entry: entry["resources"][1].update(uri="skill://refunds-2/a.md"),
    "parent_segment": lambda entry: entry["resources"][1].update(uri="skill://refunds/%2e%2e/a.md"),
    "no_size": lambda entry: entry["resources"][0].pop("size"),
    "other_digest": lambda entry: entry["resources"][0].update(digest="md5:00"),
    "other_name": lambda entry: entry["frontmatter"].update(name="deploy"),
    "no_frontmatter": lambda entry: entry.update(frontmatter=[]),
    "other_uri": lambda entry: entry.update(uri="skill://other/SKILL.md"),
}


@pytest.mark.parametrize("fault", ENTRY_FAULTS)
def test_invalid_entry_is_skipped_and_not_loaded(local_cli, server, fault):
    ENTRY_FAULTS[fault](server.entries[SKILL_URI])
    local_cli("read-skill", "docs", SKILL_URI, exit_code=1, kind="invalid_skill")
    listing = local_cli("list-skills", "docs")
    assert listing.stdout == ""
    assert "warning: skipped skill" in listing.stderr
    assert server.list_read_uris() == []


@pytest.mark.parametrize("contents", [[], [{"blob": "?"}], [{"uri": "a:b", "text": ""}, {"uri": "a:c", "text": ""}]])
def test_malformed_read_result_is_rejected(local_cli, server, contents):
    server.responses["resources/read"] = {"result": {"contents": contents}}
    local_cli("read-skill", "docs", "refunds", exit_code=1, kind="invalid_response")


def test_files_are_read_under_entry_that_caller_loaded(cli, server):
    cli("read-skill", "docs", "refunds")
    server.add_skill("refunds", files={**FILES, "examples/email.md": b"Changed", "new.md": b"New"})
    cli("read-skill", "docs", "refunds", "new.md", exit_code=1, kind="skill_changed")
    cli("read-skill", "docs", "refunds", "examples/email.md", exit_code=1, kind="skill_changed")
    assert server.list_read_uris() == [SKILL_URI]
    cli("read-skill", "docs", "refunds", "logo.png")
    other_agent = {"CLAUDECODE": "1", "CLAUDE_CODE_SESSION_ID": "other"}
    cli("read-skill", "docs", "refunds", env=other_agent)
    cli("read-skill", "docs", "refunds", "new.md", exit_code=1, kind="skill_changed")
    cli("read-skill", "docs", "refunds")
    assert cli("read-skill", "docs", "refunds", "new.md").stdout.endswith("\nNew\n")


def test_dynamic_skill_is_unverified_and_confined_to_its_directory(local_cli, server):
    server.entries[SKILL_URI]["resources"] = "dynamic"
    assert "dynamic" in local_cli("read-skill", "docs", "refunds").stdout.splitlines()[0]
    assert local_cli("read-skill", "docs", "refunds", "examples/email.md", "--json").parse_json()["verified"] is False
    local_cli("read-skill", "docs", "refunds", "../other/SKILL.md", exit_code=2, kind="unknown_skill_file")
    assert server.list_read_uris() == [SKILL_URI, EMAIL_URI]


def test_skill_at_both_limits_is_read_and_larger_one_is_rejected(local_cli, server):
    files = {f"{index}.md": b"" for index in range(510)}
    files["large.txt"] = b"x" * (MAX_SKILL_BYTES - len(SKILL_TEXT))
    entry = server.add_skill("refunds", files=files)
    local_cli("read-skill", "docs", "refunds", "large.txt", "--save", "large.txt")
    assert (local_cli.cwd / "large.txt").stat().st_size == len(files["large.txt"])
    entry["resources"][1]["size"] = 1
    local_cli("read-skill", "docs", "refunds", exit_code=1, kind="limit_exceeded")
    server.add_skill("refunds", files={f"{index}.md": b"" for index in range(512)})
    local_cli("read-skill", "docs", "refunds", exit_code=1, kind="limit_exceeded")
    assert server.list_read_uris() == ["skill://refunds/large.txt"]


def test_size_limit_counts_retrieved_files_of_dynamic_skill(local_cli, server):
    files = dict.fromkeys(["a.txt", "b.txt"], b"x" * (MAX_SKILL_BYTES // 2))
    server.add_skill("refunds", files=files)["resources"] = "dynamic"
    local_cli("read-skill", "docs", "refunds")
    local_cli("read-skill", "docs", "refunds", "a.txt", "--save", "a.txt")
    local_cli("read-skill", "docs", "refunds", "b.txt", exit_code=1, kind="limit_exceeded")


# ---- The overview, search and tool listings


def test_overview_search_and_listings_show_skills(cli, server):
    assert "docs [1 skill]: echo\n" in cli().stdout
    request_count = len(server.requests)
    assert cli("search", "refund").stdout == f"docs {SKILL_LINE}"
    assert "refunds" not in cli("search", "repeat").stdout
    assert cli("list-tools").stdout.endswith(SKILL_LINE)
    assert cli("-v").stdout.count("mcpc read-skill docs refunds\n") == 1
    assert len(server.requests) == request_count
    assert cli("list-tools", "docs").stdout == f"echo() Repeat a text\n{SKILL_LINE}"
    assert cli("list-tools", "docs", "--refresh", "--search", "refund").stdout.endswith(SKILL_LINE)
    assert cli("search", "refund", "--server", "docs").stdout.endswith(SKILL_LINE)
    assert cli("docs").stdout.endswith(f"\nSkills\n{SKILL_LINE}")
    assert server.list_read_uris() == []


def test_json_of_existing_commands_only_gains_keys(local_cli, server):
    entries = list(server.entries.values())
    assert local_cli("--json").parse_json() == {"servers": {"docs": server.tools}, "skills": {"docs": entries}}
    assert local_cli("list-tools", "docs", "--json").parse_json() == server.tools
    assert local_cli("search", "repeat", "refund", "--json").parse_json() == [{"server": "docs", **server.tools[0]}]
    assert local_cli("docs", "--json").parse_json()["skills"] == entries


def test_many_skills_stay_within_byte_budgets(local_cli, server):
    properties = {f"parameter_{index}_{'x' * 80}": {"type": "integer"} for index in range(10)}
    server.tools = [{"name": f"refund_{index}", "inputSchema": {"properties": properties}} for index in range(320)]
    for index in range(300):
        server.add_skill(f"{'team/' * index}refund-policy", "Refund 払い戻し " * 80)
    assert len(local_cli("--restricted").stdout_bytes) <= 4000
    search_result = local_cli("--restricted", "search", "refund", "policy")
    assert len(search_result.stdout_bytes) <= 2500
    assert search_result.stdout.count("docs refund_") == 5
    assert search_result.stdout.count("docs skill refund-policy") == 3
    assert local_cli("list-tools", "docs").stdout.endswith("291 more skills; run: mcpc list-skills docs\n")


def test_server_without_extension_receives_no_skill_request(cli, server):
    del server.description["capabilities"]["extensions"]
    assert "skill" not in cli().stdout
    cli("list-tools", "docs")
    cli("docs")
    assert cli("list-skills", "docs", "--json").parse_json() == []
    cli("read-skill", "docs", SKILL_URI, exit_code=2, kind="unsupported_feature")
    assert {"skills/list", "skills/get", "resources/read"}.isdisjoint(server.list_methods())


def test_tool_call_neither_lists_skills_nor_discards_them(cli, server):
    cli("call", "docs", "echo", "{}")
    assert "skills/list" not in server.list_methods()
    assert "[1 skill]" in cli().stdout
    cli("call", "docs", "echo", "{}")
    assert "[1 skill]" in cli().stdout
    assert server.list_methods().count("skills/list") == 1


def test_failed_skill_listing_keeps_tools(cli, server):
    server.responses["skills/list"] = {"error": {"code": -32603, "message": "index is corrupt"}}
    overview = cli()
    assert "docs: echo\n" in overview.stdout
    assert "index is corrupt" in overview.stderr
    assert cli("list-tools", "docs").stdout == "echo() Repeat a text\n"
    assert server.list_methods().count("skills/list") == 1
    cli("list-skills", "docs", exit_code=1, kind="server_error")


def test_unresponsive_skill_listing_keeps_tools(cli, server):
    cli("call", "docs", "echo", "{}")
    cli.set_timers(discovery=1)
    server.listing_gate.clear()
    assert "docs: echo\n" in cli(timeout=20).stdout
    listing = cli("list-tools", "docs", timeout=20)
    assert listing.stdout == "echo() Repeat a text\n"
    assert "skills/list within 1 s" in listing.stderr
    assert cli("call", "docs", "echo", "{}", timeout=20).stdout == "echoed\n"


@pytest.mark.parametrize("command", ["list-skills", "read-skill"])
def test_shell_completes_server_argument(local_cli, command):
    assert local_cli("_complete", f"mcpc {command} d").stdout == "docs\n"


# ---- The library


def test_library_lists_and_verifies_skills(cli_environment, server):
    with Client(server.url) as client:
        assert client.list_skills() == list(server.entries.values())
        assert client.read_skill("refunds")["text"] == SKILL_TEXT
        assert client.read_skill(SKILL_URI, file="examples/email.md")["text"] == "Dear customer"
        with pytest.raises(UsageError) as unknown_file:
            client.read_skill("refunds", "missing.md")
        server.add_skill("refunds", files={"new.md": b"New"})
        with pytest.raises(ServerError) as changed_skill:
            client.read_skill("refunds", "new.md")
    assert unknown_file.value.kind == "unknown_skill_file"
    assert changed_skill.value.kind == "skill_changed"
