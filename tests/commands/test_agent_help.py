"""`agent-help` prints a short guide followed by the overview."""

import re

import pytest

from mcpc import FLAGS

MAX_GUIDE_BYTES = 2000


def test_agent_help_prints_short_guide_and_overview(cli, recorder):
    cli.configure(s=recorder.entry)
    guide, _, overview = cli("agent-help").stdout.partition("\n\n")
    assert overview == cli().stdout
    assert overview.startswith("s: echo\n")
    assert len(guide.encode()) <= MAX_GUIDE_BYTES
    for expected_text in ("mcpc call SERVER TOOL", "mcpc answer ID", "mcpc wait ID", "-t SECONDS", "\n7 "):
        assert expected_text in guide
    assert re.search("Only the user may run .*`mcpc trust`", guide)
    assert set(re.findall(r"--[a-z-]+", guide)) <= {name for flag in FLAGS for name in flag.names.split()}


@pytest.mark.parametrize("flag", ["--restricted", "--read-only"])
def test_guide_includes_restriction_flag_and_stays_short(cli_without_daemon, flag):
    guide = cli_without_daemon(flag, "agent-help").stdout.partition("\n\n")[0]
    assert f"mcpc {flag} call SERVER TOOL" in guide
    assert len(guide.encode()) <= MAX_GUIDE_BYTES


def test_guide_is_printed_without_servers_or_with_invalid_config(cli):
    guide, _, setup_instructions = cli("agent-help").stdout.partition("\n\n")
    assert "mcpc add NAME URL" in setup_instructions
    cli.configure()
    cli.config.write_text("{")
    result = cli("agent-help")
    assert result.stdout.strip() == guide
    assert str(cli.config) in result.stderr
