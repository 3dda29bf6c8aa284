"""Tab completion in real shells: bash and zsh on a pseudo-terminal, and fish through `complete -C`."""

import copy
import os
import shlex
import shutil
import subprocess

import pytest
from harness import Recorder
from servers.canned import CannedServer
from terminal import Terminal

# The flags of each shell, and the command that loads the completion script.
SHELL_SETUPS = {
    "bash": (["--norc", "--noprofile", "-i"], 'eval "$(mcpc completion bash)"'),
    "zsh": (["-f", "-i"], 'autoload -Uz compinit; compinit -u -D; eval "$(mcpc completion zsh)"'),
    "zsh from fpath": (
        ["-f", "-i"],
        "mcpc completion zsh > ~/_mcpc; fpath=(~ $fpath); autoload -Uz compinit; compinit -u -D",
    ),
}
TOOLS = {
    "edit_file": {"properties": {"path": {}, "mode": {"enum": ["append", "replace"]}, "dryRun": {"type": "boolean"}}},
    "ns:lookup": {},
    "x$(touch executed)": {},
}
# The keys typed, and the resulting arguments. A trailing Z shows whether the shell appended a space.
EXPECTED_LINES = {
    "list-to\tZ": "list-tools Z",
    "fi\tZ": "files Z",
    "call fi\ted\tdr\tt\tZ": "call files edit_file dryRun=true Z",
    "-v files edit_file 'path=a b' mo\ta\t": "-v files edit_file path=a b mode=append",
    "files edit_file path=a mode=replace \tZ": "files edit_file path=a mode=replace dryRun=Z",
    "info files ns:\tZ": "info files ns:lookup Z",
    "call files x\tZ": "call files xZ",
    "call unc\tec\tZ": "call uncached ecZ",
    "batch --par\tZ": "batch --parallel Z",
    "session res\tfi\t": "session restart files",
    "--config oth\tcall ext\t": "--config other.json call external",
    "call files edit_file path@=oth\t": "call files edit_file path@=other.json",
    "prompt no\tsum\tla\tZ": "prompt notes summarize language=Z",
    "notes prompt/tr\tZ": "notes prompt/translate Z",
    "read notes no\tZ": "read notes note://docs/Z",
    "read notes note://docs/ch\tZ": "read notes note://docs/changelog Z",
}
# The command line after `mcpc`, and the candidates that fish prints for it.
EXPECTED_FISH_CANDIDATES = {
    "list-to": ["list-tools"],
    "session res": ["restart"],
    "batch --par": ["--parallel"],
    "fi": ["files"],
    "call fi": ["files"],
    "--config other.json call ext": ["external"],
    "call files ": ["edit_file", "ns:lookup"],
    "info files ns:": ["ns:lookup"],
    "call files x": [],
    "call uncached ec": [],
    "call files edit_file ": ["dryRun=", "mode=", "path="],
    "-v files edit_file 'path=a b' ": ["dryRun=", "mode="],
    "call files edit_file mode=": ["mode=append", "mode=replace"],
    "call files edit_file dryRun=t": ["dryRun=true"],
    "list-servers | mcpc call fi": ["files"],
    "prompt notes ": ["summarize", "translate"],
    "prompt notes summarize la": ["language="],
    "notes prompt/tr": ["prompt/translate"],
    "read notes ": ["note://docs/changelog", "note://docs/readme"],
    "read notes note://docs/ch": ["note://docs/changelog"],
    "--config oth": ["other.json"],
    "--config ~/.config/mcpc/mcp_s": ["~/.config/mcpc/mcp_servers.json"],
    "call files edit_file path@=oth": ["path@=other.json"],
}
# Forwards the commands of the setup and of completion to mcpc. For any other command, prints its arguments.
WRAPPER_SCRIPT = """#!/bin/sh
case $1 in _complete|completion|list-tools|list-prompts|list-resources) [ "$2" = Z ] || exec {} "$@";; esac
echo "<<$*>>"
"""
CACHE_FILL_COMMANDS = "mcpc list-tools files; mcpc list-prompts notes; mcpc list-resources notes"


@pytest.fixture
def recorders(cli, tmp_path):
    """Configure the stdio servers `files` and `uncached` and the HTTP server `notes`. Yield the first two."""
    recorders = {"files": Recorder(tmp_path / "files", TOOLS), "uncached": Recorder(tmp_path / "uncached")}
    (cli.cwd / "other.json").write_text('{"mcpServers": {"external": {"command": "absent"}}}')
    with CannedServer() as notes_server:
        prompts = [{"name": "summarize", "arguments": [{"name": "language"}]}, {"name": "translate"}]
        notes_server.set_items("prompts/list", *prompts)
        resources = [{"name": name, "uri": f"note://docs/{name}"} for name in ("changelog", "readme")]
        notes_server.set_items("resources/list", *resources)
        entries = {name: recorder.entry for name, recorder in recorders.items()}
        cli.configure(**entries, notes={"url": notes_server.url})
        yield recorders


@pytest.fixture
def shell_env(cli, tmp_path):
    """An environment whose PATH starts with the directory of WRAPPER_SCRIPT."""
    wrapper_path = tmp_path / "bin" / "mcpc"
    wrapper_path.parent.mkdir()
    wrapper_path.write_text(WRAPPER_SCRIPT.format(shlex.join(cli.mcpc_command)))
    wrapper_path.chmod(0o755)
    return {**cli.env, "PATH": f"{wrapper_path.parent}{os.pathsep}{cli.env['PATH']}"}


def find_shell(name):
    path = shutil.which(name)
    assert path, f"{name} is not on PATH; run: apt-get install {name}"
    return path


def assert_completion_started_no_process(cli, recorders):
    assert len(recorders["files"].list_pids()) == 1  # started by CACHE_FILL_COMMANDS
    assert recorders["uncached"].list_pids() == []
    assert not (cli.cwd / "executed").exists()


@pytest.mark.parametrize("shell", SHELL_SETUPS)
def test_tab_completes_from_cache_and_starts_no_server(cli, recorders, shell_env, shell):
    flags, setup_command = SHELL_SETUPS[shell]
    shell_runner = copy.copy(cli)
    shell_runner.mcpc_command = [find_shell(shell.split()[0])]
    terminal = Terminal(shell_runner, *flags, env={"PATH": shell_env["PATH"]})
    terminal.type(f"{setup_command}; {CACHE_FILL_COMMANDS}; PS1=ready$((1+1))\n")
    actual_lines = {}
    for keys in EXPECTED_LINES:
        terminal.expect("ready2", 60)
        terminal.type(f"mcpc {keys}\n")
        actual_lines[keys] = terminal.expect("<<(.*)>>", 60)[1]
    assert actual_lines == EXPECTED_LINES
    assert_completion_started_no_process(cli, recorders)


def test_fish_completes_from_cache_and_starts_no_server(cli, recorders, shell_env):
    def run_fish(script, *arguments):
        argv = [find_shell("fish"), "--no-config", "-c", script, *arguments]
        options = {"env": shell_env, "cwd": cli.cwd, "stdin": subprocess.DEVNULL, "timeout": 60}
        completed_process = subprocess.run(argv, capture_output=True, text=True, **options)
        assert completed_process.stderr == ""
        return completed_process.stdout

    def list_candidates(line):
        stdout = run_fish("mcpc completion fish | source; complete -C $argv[1]", f"mcpc {line}")
        return sorted(row.partition("\t")[0] for row in stdout.splitlines())  # a tab precedes the description

    run_fish(CACHE_FILL_COMMANDS)
    assert {line: list_candidates(line) for line in EXPECTED_FISH_CANDIDATES} == EXPECTED_FISH_CANDIDATES
    assert_completion_started_no_process(cli, recorders)
