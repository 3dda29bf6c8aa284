"""Compares `mcpc serve` with the real cli-mcp-server, using the same settings and files.

docs/migrating.md gives the reason for each expected difference.
"""

import json
import re
import shutil

from interop.real_servers import LEGACY_BIN

COMMAND_REJECTED = "rejected"
CAT_USAGE_HINT = "Try 'cat --help' for more information.\n"
PERMISSIVE_SETTINGS = {
    "ALLOWED_COMMANDS": "ls,cat,pwd,echo,grep,sort,head,wc,find,cut,true,false,tee,absent",
    "ALLOWED_FLAGS": "all",
    "ALLOW_SHELL_OPERATORS": "true",
    "MAX_COMMAND_LENGTH": "200",
}


def create_test_files(directory):
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "sub").mkdir(parents=True)
    directory.with_name("served-too").mkdir(exist_ok=True)
    file_contents = {"note": "b\na\n", "two words": "é\n", ".hidden": "", "sub/deep": "x/y\n", "crlf": "a\r\n"}
    for name, file_content in {**file_contents, "../outside": "outside\n", "../served-too/file": "sibling\n"}.items():
        (directory / name).write_bytes(file_content.encode())
    (directory / "binary").write_bytes(b"\xff")
    (directory / "link").symlink_to("../outside")


def parse_outcome(result):
    """Return `(output, exit_status)` if the command ran, COMMAND_REJECTED if denied, or else the error's prefix."""
    *output_texts, status_text = (block["text"] for block in result["content"])
    if match := re.search(r"with return code: (\d+)$", status_text):
        return "".join(output_texts), int(match[1])
    return (
        COMMAND_REJECTED
        if re.match("Security violation|Invalid command", status_text)
        else status_text.partition(":")[0]
    )


def compare_servers(cli, settings, allowed_commands, rejected_commands, differences):
    """Assert that both servers run `allowed_commands` with equal outcomes, and deny `rejected_commands`.

    `differences` maps each other command to its expected outcomes on cli-mcp-server and on `mcpc serve`.
    """

    def run_commands(server, exit_code):
        create_test_files(directory)
        commands = [*allowed_commands, *rejected_commands, *differences]
        calls = ({"server": server, "tool": "run_command", "arguments": {"command": command}} for command in commands)
        response_lines = cli("batch", input="\n".join(map(json.dumps, calls)), exit_code=exit_code).stdout.splitlines()
        return {command: parse_outcome(json.loads(line)["result"]) for command, line in zip(commands, response_lines)}

    directory = cli.cwd / "served"
    env = {**settings, "ALLOWED_DIR": directory}
    cli.configure(
        reference={"command": LEGACY_BIN / "cli-mcp-server", "env": env},
        builtin={"command": cli.mcpc_command[0], "args": cli.build_argv("serve")[1:], "env": env},
    )
    reference_outcomes = run_commands("reference", exit_code=0)
    # Only `mcpc serve` sets `isError` for a denied or failed command, which makes the batch exit 1.
    builtin_outcomes = run_commands("builtin", exit_code=1)
    for command in [*allowed_commands, *rejected_commands]:
        assert builtin_outcomes[command] == reference_outcomes[command], command
        assert (builtin_outcomes[command] == COMMAND_REJECTED) == (command in rejected_commands), command
    for command, (expected_reference_outcome, expected_builtin_outcome) in differences.items():
        assert reference_outcomes[command] == expected_reference_outcome, command
        assert builtin_outcomes[command] == expected_builtin_outcome, command


def test_serve_matches_cli_mcp_server_with_default_settings(cli_without_daemon):
    directory = cli_without_daemon.cwd / "served"
    allowed_commands = ["pwd", "ls", "ls -a", "ls -l absent", "ls .", "ls sub", "ls --help", "cat note", "cat ./note"]
    allowed_commands += ["cat sub/deep", "cat 'two words'", r"cat two\ words", "cat note note", f"cat {directory}/note"]
    allowed_commands += ["cat absent", "cat sub", "cat sub/../note", "ls *", "cat $HOME", "cat ~"]
    rejected_commands = [
        "",
        "rm note",
        "/bin/ls",
        "ls -R",
        "ls --all",
        "cat ../outside",
        f"cat {cli_without_daemon.cwd}/outside",
    ]
    rejected_commands += [
        "cat ./link",
        "ls ../",
        "ls && pwd",
        "ls | cat",
        "pwd; pwd",
        "pwd > output",
        "cat < note",
        "cat 'open",
    ]
    rejected_commands += ["cat " + "x" * 1021]
    differences = {
        "cat link": (("outside\n", 0), COMMAND_REJECTED),
        "ls ..": (("outside\nserved\nserved-too\n", 0), COMMAND_REJECTED),
        "cat ../served-too/file": (("sibling\n", 0), COMMAND_REJECTED),
        "ls -aa sub": (COMMAND_REJECTED, (".\n..\ndeep\n", 0)),
        "cat --help=a": (COMMAND_REJECTED, ("cat: option '--help' doesn't allow an argument\n" + CAT_USAGE_HINT, 1)),
        "cat -- note": (COMMAND_REJECTED, ("b\na\n", 0)),
        "ls 'a;b'": (COMMAND_REJECTED, ("ls: cannot access 'a;b': No such file or directory\n", 2)),
        "ls sub/deep": ((f"{directory}/sub/deep\n", 0), ("sub/deep\n", 0)),
        "cat crlf": (("a\n", 0), ("a\r\n", 0)),
        "cat binary": ("Error", ("\ufffd", 0)),
    }
    compare_servers(cli_without_daemon, {}, allowed_commands, rejected_commands, differences)


def test_serve_matches_cli_mcp_server_with_operators_and_all_flags(cli_without_daemon):
    allowed_commands = [
        "echo a b",
        "echo -n a",
        "grep -n a note",
        "grep z note",
        "wc -l note",
        "head -n 1 note",
        "sort -r note",
    ]
    allowed_commands += ["find sub -type f", "echo a && echo b", "false && echo a", "false || echo b", "pwd ; echo b"]
    allowed_commands += [
        "cat note | sort | head -n 1",
        "true | false",
        "echo a | tee output",
        "cat output",
        "echo http://a/b",
    ]
    rejected_commands = ["rm note", "ls && rm note", "ls | rm note", "pwd ; cat ../outside", "echo " + "x" * 196]
    rejected_commands += ["grep /api note", "ls 2>&1", "ls > ../output"]
    differences = {
        "echo a > output": (COMMAND_REJECTED, ("", 0)),
        "sort < note": (COMMAND_REJECTED, ("a\nb\n", 0)),
        "echo 'a|b'": (COMMAND_REJECTED, ("a|b\n", 0)),
        "echo $ALLOWED_FLAGS n* | cat": (("all note\n", 0), ("$ALLOWED_FLAGS n*\n", 0)),
        "true & true": (("", 0), COMMAND_REJECTED),
        "grep --file=../outside note": (("", 1), COMMAND_REJECTED),
        "cut -d/ -f1 sub/deep": (("x\n", 0), COMMAND_REJECTED),
        "absent": ("Error", ("absent: command not found\n", 127)),
    }
    compare_servers(cli_without_daemon, PERMISSIVE_SETTINGS, allowed_commands, rejected_commands, differences)
