"""Which command lines `mcpc serve` allows, and how it interprets them without a shell."""

import os
import shlex
import shutil

import pytest

import mcpc as library

ALLOW_ALL_ENV = {"ALLOWED_COMMANDS": "all", "ALLOWED_FLAGS": "all", "ALLOW_SHELL_OPERATORS": "true"}


@pytest.fixture
def directory(tmp_path):
    """The served directory. Its parent also contains the file `outside` and the directory `served-sibling`."""
    directory = tmp_path.resolve() / "served"
    for path in (directory / "sub", directory.with_name("served-sibling")):
        path.mkdir(parents=True)
    for path in (directory.with_name("outside"), directory.with_name("served-sibling") / "file"):
        path.write_text("outside\n")
    (directory / "note").write_text("b\na\n")
    symlink_targets = {
        "in": "note",
        "out": "../outside",
        "up": "..",
        "dangling": "../new",
        "sub/back": "..",
        "-out": "../outside",
    }
    for name, target in symlink_targets.items():
        (directory / name).symlink_to(target)
    return directory


def run_command(directory, line, **env):
    """Execute `line`, and return the text of each content block. The last is the status line."""
    policy = library.CommandPolicy(str(directory), {"PATH": os.environ["PATH"], **env})
    result = library.CommandExecution(policy, None).execute(line)
    block_texts = [block["text"] for block in result["content"]]
    assert result["isError"] == (block_texts[-1] != "Command completed with return code: 0")
    return block_texts


def get_output(directory, line, **env):
    *block_texts, status_line = run_command(directory, line, **env)
    assert status_line.startswith("Command completed"), (block_texts, status_line)
    return "".join(block_texts)


def get_violation(directory, line, **env):
    """Assert that the policy rejects `line`, and return the status line."""
    [status_line] = run_command(directory, line, **env)
    assert status_line.startswith("Security violation: ")
    return status_line


def write_executable(path, output):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {output}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("line", ["rm note", "LS", "/bin/ls", "./ls", "A=1 ls", "'ls -l'", "l?"])
def test_command_must_match_allowlist_exactly(directory, line):
    assert f"command {shlex.split(line)[0]!r}" in get_violation(directory, line)


def test_allowlists_accept_spaces_case_insensitive_all_and_empty_value(directory):
    assert get_output(directory, "echo -n a", ALLOWED_COMMANDS="ls, echo", ALLOWED_FLAGS=" -l , -n") == "a"
    assert get_output(directory, "echo -n a", ALLOWED_COMMANDS="ALL", ALLOWED_FLAGS="All") == "a"
    assert "command 'ls'" in get_violation(directory, "ls", ALLOWED_COMMANDS="")
    assert "flag '-l'" in get_violation(directory, "ls -l", ALLOWED_FLAGS="")
    assert "command 'echo'" in get_violation(directory, "echo", ALLOWED_COMMANDS="ls,all")


def test_combined_short_flags_are_allowed_if_each_is_allowed(directory):
    assert get_output(directory, "ls -la sub") == get_output(directory, "ls -a -l sub")
    for flag in ("-R", "-lR", "--all", "--la", "--hel", "--color=never", "-l=a"):
        assert f"flag {flag!r}" in get_violation(directory, f"ls {flag}")
    assert get_output(directory, "echo --name=a", ALLOWED_COMMANDS="echo", ALLOWED_FLAGS="--name") == "--name=a\n"


def test_argument_after_double_dash_is_a_flag_unless_the_file_exists(directory):
    (directory / "-n").write_text("dashed\n")
    assert get_output(directory, "cat -- -n") == "dashed\n"
    assert get_output(directory, "echo -- -n", ALLOWED_COMMANDS="echo") == "-- ./-n\n"
    assert "flag '-R'" in get_violation(directory, "ls -- -R")


def test_command_length_is_limited(directory):
    assert get_output(directory, "pwd".ljust(1024)) == f"{directory}\n"
    assert "1024 characters" in get_violation(directory, "pwd".ljust(1025))
    assert "2 characters" in get_violation(directory, "pwd", MAX_COMMAND_LENGTH="2")


@pytest.mark.parametrize("line", ["", "  ", "cat a\0b", "cat \ud800"])
def test_empty_command_or_invalid_character_is_rejected(directory, line):
    assert get_violation(directory, line)


@pytest.mark.parametrize("path", ["note", "./note", "in", "sub/../note", "sub/back/note", "../served/note", "{}/note"])
def test_path_that_resolves_inside_directory_is_allowed(directory, path):
    assert get_output(directory, f"cat {path.format(directory)}") == "b\na\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "out",
        "..",
        "../outside",
        "'..'/\"outside\"",
        "sub/../../outside",
        "absent/../../outside",
        "up/outside",
        "sub/back/../outside",
        "dangling",
        "up/new",
        "{}/../outside",
        "/{}/../outside",
        "{}-sibling/file",
        "../served-sibling/file",
        "note out",
        "--file=out",
        "--file=../outside",
        "--file={}-sibling/file",
        "-fout",
        "-f../outside",
        "-nf{}-sibling/file",
        "-f out",
        "if=../outside",
        "@out",
        "--data=@out",
        "file://{}-sibling/file",
        "-- out",
        "-- -out",
        "< out",
        "> ../new",
        "> dangling",
        ">> out",
    ],
)
def test_path_that_resolves_outside_directory_is_rejected(directory, arguments):
    assert f"is outside {directory}" in get_violation(directory, f"cat {arguments.format(directory)}", **ALLOW_ALL_ENV)
    assert directory.with_name("outside").read_text() == "outside\n"
    assert not directory.with_name("new").exists()


def test_served_directory_may_be_a_symlink(directory):
    directory.with_name("alias").symlink_to(directory)
    assert get_output(directory.with_name("alias"), f"cat {directory}/note ../alias/note") == "b\na\n" * 2


def test_symlink_chain_longer_than_path_max_is_rejected(directory):
    """The kernel follows these symlinks, although the resolved path exceeds PATH_MAX."""
    name = "d" * 250
    fd = os.open(directory, os.O_RDONLY)
    for _ in range(17):
        os.mkdir(name, dir_fd=fd)
        os.symlink(name, "s", dir_fd=fd)
        parent_fd = fd
        fd = os.open(name, os.O_RDONLY, dir_fd=parent_fd)
        os.close(parent_fd)
    os.symlink(directory.with_name("outside"), "out", dir_fd=fd)
    os.close(fd)
    assert "is outside" in get_violation(directory, "cat " + "s/" * 17 + "out")
    assert get_output(directory, f"echo {'w' * 900}", **ALLOW_ALL_ENV) == "w" * 900 + "\n"


def test_symlink_loop_fails_in_the_command(directory):
    (directory / "loop").symlink_to("loop")
    assert run_command(directory, "cat loop")[-1] == "Command failed with return code: 1"


def test_symlink_moved_by_earlier_command_is_validated_again(directory):
    (directory / "sub" / "link").symlink_to("../outside")
    assert "'link' is outside" in get_violation(directory, "mv sub/link link && cat link", **ALLOW_ALL_ENV)


@pytest.mark.parametrize("path_entry", [".", "", "bin", "{}", "{}/bin", "{}/../alias"])
def test_file_in_served_directory_cannot_shadow_allowed_command(directory, path_entry):
    for path in (directory / "pwd", directory / "bin" / "pwd"):
        write_executable(path, "shadowed")
    directory.with_name("alias").symlink_to(directory / "bin")
    path = path_entry.format(directory) + os.pathsep + os.environ["PATH"]
    assert get_output(directory, "pwd", PATH=path) == f"{directory}\n"
    assert get_output(directory, "env pwd", PATH=path, ALLOWED_COMMANDS="env") == f"{directory}\n"
    assert run_command(directory, "pwd", PATH=path_entry.format(directory))[0] == "pwd: command not found\n"


def test_executable_in_served_directory_runs_if_allowed_by_path(directory):
    write_executable(directory / "build", "built")
    assert get_output(directory, "./build", ALLOWED_COMMANDS="./build") == "built\n"


def test_system_commands_are_found_when_root_directory_is_served(directory):
    assert get_output("/", f"cat {directory}/note") == "b\na\n"


@pytest.mark.parametrize("operator", ["&&", "||", "|", ";", ">", ">>", "<", "&", "\n"])
def test_operators_are_denied_by_default_and_literal_when_quoted(directory, operator):
    assert "ALLOW_SHELL_OPERATORS" in get_violation(directory, f"pwd{operator}pwd")
    for allows_operators in ("false", "true"):
        env = {"ALLOWED_COMMANDS": "echo", "ALLOW_SHELL_OPERATORS": allows_operators}
        assert get_output(directory, f"echo '{operator}' a\"{operator}\"b", **env) == f"{operator} a{operator}b\n"


@pytest.mark.parametrize(
    ("line", "expected_output"),
    [
        ("echo a && echo b", "a\nb\n"),
        ("false && echo a || echo b", "b\n"),
        ("true || echo a && echo b", "b\n"),
        ("false ; echo a ;", "a\n"),
        ("echo a\necho b &&\necho c", "a\nb\nc\n"),
        ("cat note|sort|head -n 1", "a\n"),
        ("false | true", ""),
        ("yes | head -n 1", "y\n"),
        ("sort < note", "a\nb\n"),
        ("echo a > created ; echo b >> created ; cat created", "a\nb\n"),
        ("echo a > note ; cat note", "a\n"),
        ("> 'a b' echo a | cat ; cat < 'a b'", "a\n"),
        ("echo a\\;b \\> c", "a;b > c\n"),
        ("cat < absent || echo b", "b\nabsent: No such file or directory\n"),
        ("absent | echo a", "a\nabsent: command not found\n"),
    ],
)
def test_operators_have_shell_semantics(directory, line, expected_output):
    assert get_output(directory, line, **ALLOW_ALL_ENV) == expected_output


def test_pipeline_has_exit_code_of_last_stage(directory):
    assert run_command(directory, "true | false", **ALLOW_ALL_ENV) == ["Command failed with return code: 1"]


def test_redirect_from_fifo_fails_without_blocking(directory):
    os.mkfifo(directory / "pipe")
    assert run_command(directory, "cat < pipe", **ALLOW_ALL_ENV)[0] == "pipe: not a regular file\n"


@pytest.mark.parametrize(
    "suffix",
    ["; rm note", "|| rm note", "| rm note", "&& ls -R", "; cat out", "; ls > out", "\nrm note"]
    + ["&", "& ls", "|& ls", "<< END", "2> log", "2>&1", "&> log", ">", "> ; ls", "|", "&&", "; ; ls", "; > note"],
)
def test_nothing_runs_unless_every_stage_and_redirect_is_allowed(directory, suffix):
    assert get_violation(directory, f"pwd > ran {suffix}", ALLOW_SHELL_OPERATORS="true")
    assert not (directory / "ran").exists()


def test_arguments_are_not_expanded_and_no_shell_is_used(directory):
    bin_directory = directory.with_name("tools")
    bin_directory.mkdir()
    for name in ("echo", "cat"):
        (bin_directory / name).symlink_to(shutil.which(name))
    arguments = "$HOME ${HOME} $(pwd) `pwd` * n?te ~ {a,b} (a) #b"
    assert (
        get_output(directory, f"echo {arguments} | cat", **ALLOW_ALL_ENV, PATH=str(bin_directory), HOME="home")
        == arguments + "\n"
    )
    assert run_command(directory, "cd sub", **ALLOW_ALL_ENV, PATH=str(bin_directory))[0] == "cd: command not found\n"
