"""`skill` prints a SKILL.md for mcpc or for one server."""

import json
import re
import shlex

from harness import Recorder
from servers.faulty_peers import FaultyHttp


def parse_skill(text):
    """Return the name, the description and the body of the SKILL.md `text`."""
    _, front_matter, body = text.split("---\n", 2)
    name, description = re.fullmatch(r"name: (.+)\ndescription: (.+)\n", front_matter).groups()
    return name, json.loads(description), body


def test_general_skill_contains_guide_and_starts_no_server(cli, recorder):
    cli.configure(s=recorder.entry)
    result = cli("skill")
    name, _, body = parse_skill(result.stdout)
    assert name == "mcpc"
    assert "mcpc/SKILL.md" in result.stderr
    assert recorder.list_pids() == []
    assert list(cli.cwd.iterdir()) == []
    assert cli("agent-help").stdout.partition("\n\n")[0] in body


def test_server_skill_contains_signatures_and_working_call_command(cli, recorder):
    cli.configure(**{"My Notes": {**recorder.entry, "description": "Keeps notes."}})
    name, description, body = parse_skill(cli("skill", "My Notes").stdout)
    assert name == "mcpc-my-notes"
    assert "Keeps notes." in description
    assert "\necho(text?)\n" in body
    usage = re.search(r"(?m)^mcpc (call .*) TOOL key=value", body)[1]
    assert cli(*shlex.split(usage), "echo", "text=a").parse_json() == {"text": "a"}
    assert list(cli.cwd.iterdir()) == []


def test_skill_omits_denied_tools(cli_without_daemon, tmp_path):
    server = Recorder(tmp_path / "s", {"inspect": {}, "wipe": {}})
    cli_without_daemon.configure(s={**server.entry, "denyTools": ["wipe"]})
    skill = cli_without_daemon("skill", "s").stdout
    assert "inspect()" in skill
    assert "wipe" not in skill


def test_skill_requires_configured_server(cli_without_daemon, recorder):
    cli_without_daemon.configure(files=recorder.entry)
    assert "did you mean files" in cli_without_daemon("skill", "fiels", exit_code=2, kind="unknown_server").message
    with FaultyHttp() as http_server:
        result = cli_without_daemon("skill", http_server.url, exit_code=2, kind="unknown_server")
        assert "configured server" in result.message
        assert http_server.requests == []
