"""The output of --help and --version."""

from mcpc import COMMANDS, __version__

# The other commands have no name on the command line.
NAMED_COMMANDS = [name for name in COMMANDS if name not in ("overview", "target", "scan") and name[0] != "_"]


def test_help_lists_every_command_without_reading_config(cli_without_daemon):
    stdout = cli_without_daemon("--help", "--config", "absent.json").stdout
    assert [name for name in NAMED_COMMANDS if f"\n  {name} " not in stdout] == []
    assert cli_without_daemon("help").stdout == stdout


def test_command_help_shows_its_flags_and_usage(cli_without_daemon):
    assert "--parallel N" in cli_without_daemon("batch", "--help").stdout
    assert cli_without_daemon("call-tool", "-h").stdout.startswith("Usage: mcpc call TARGET TOOL [ARGS] [FLAGS]\n")


def test_version_is_printed_as_json(cli_without_daemon):
    assert cli_without_daemon("--version", "--json").parse_json() == {"version": __version__}
