"""The structure of the help. tests/interop runs its examples."""

import pytest

from mcpc import COMMAND_GROUPS, COMMAND_HELP, COMMANDS, FLAGS, find_similar_flag, render_command_help, render_main_help

PUBLIC_COMMANDS = sorted(name for name in COMMANDS if not name.startswith("_"))


def test_each_public_command_is_in_exactly_one_group():
    assert sorted(" ".join(COMMAND_GROUPS.values()).split()) == PUBLIC_COMMANDS
    assert sorted(COMMAND_HELP) == PUBLIC_COMMANDS


def test_main_help_lists_groups_and_global_flags():
    help_text = "".join(render_main_help())
    assert [heading for heading in COMMAND_GROUPS if f"\n{heading}:\n" not in help_text] == []
    assert [flag.name for flag in FLAGS if not flag.commands and flag.name not in help_text] == []


@pytest.mark.parametrize("name", PUBLIC_COMMANDS)
def test_command_help_has_description_own_flags_and_examples(name):
    help_text, _, examples = "".join(render_command_help(name, COMMANDS[name].usage)).partition("\nExamples:\n")
    first_paragraph = help_text.split("\n\n")[1].strip()
    assert first_paragraph[0].isupper()
    assert first_paragraph.endswith((".", ":"))
    assert [flag.name for flag in FLAGS if name in flag.commands.split() and flag.name not in help_text] == []
    assert ("key:=JSON" in help_text) == ("ARGS" in COMMANDS[name].usage)
    assert max(map(len, help_text.splitlines())) <= 80
    assert "mcpc" in examples


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("--jsno", "--json"),
        ("--timout", "--timeout"),
        ("--max-b", "--max-bytes"),
        ("--readonly", "--read-only"),
        ("--transport", ""),
        ("--format", ""),
        ("--no", ""),
        ("--portabl", ""),
    ],
)
def test_only_close_documented_flag_is_suggested(name, expected):
    assert find_similar_flag(name) == expected


def test_prefix_of_commands_suggests_them(cli_without_daemon):
    result = cli_without_daemon("list", exit_code=2, kind="unknown_server")
    assert "list-tools" in result.message
    assert "list-servers" in result.message


def test_unrelated_name_suggests_nothing(cli_without_daemon):
    result = cli_without_daemon("weather", exit_code=2, kind="unknown_server")
    assert "did you mean" not in result.message


@pytest.mark.parametrize("flags", [[], ["--restricted"], ["--read-only"]], ids=str)
def test_agent_guide_fits_2000_bytes_and_advises_subagents(cli_without_daemon, flags):
    guide = cli_without_daemon(*flags, "agent-help").stdout.partition("\n\n")[0]
    assert len(guide.encode()) <= 2000
    assert "subagents" in guide
    assert "--session NAME" in guide
