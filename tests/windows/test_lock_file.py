"""mcpc.lock on Windows: line endings, paths and letter case."""

import json

from windows.native import UNICODE_TEXT, build_node_entry


def test_file_is_written_with_lf_and_checked_with_crlf(cli):
    cli.configure(s=build_node_entry("server-everything"))
    cli("lock")
    lock_path = cli.cwd / "mcpc.lock"
    content = lock_path.read_bytes()
    assert b"\r" not in content

    crlf_content = content.replace(b"\n", b"\r\n")  # as after a checkout with core.autocrlf
    lock_path.write_bytes(crlf_content)
    assert cli("lock", "--check").stdout == "No change in 1 server.\n"

    lock_path.write_bytes(crlf_content.replace(b"Echoes", b"Repeats"))
    assert "echo" in cli("lock", "--check", exit_code=1).stdout
    cli("call", "s", "echo", "message=a", exit_code=2, kind="lock_mismatch", cwd=str(cli.cwd).swapcase())
    cli("lock")
    assert lock_path.read_bytes() == content


def test_paths_with_backslashes_become_placeholders(cli_without_daemon, recorder):
    cli = cli_without_daemon
    description = f"{UNICODE_TEXT} in {cli.cwd} and {cli.home}"
    recorder.set_tools({"echo": {"description": description, "inputSchema": {"type": "object"}}})
    cli.configure(s=recorder.entry)
    cli("lock")
    locked_tool = json.loads((cli.cwd / "mcpc.lock").read_bytes())["servers"]["s"]["tools"]["echo"]
    assert locked_tool["description"] == f"{UNICODE_TEXT} in ${{PROJECT}} and ${{HOME}}"
    assert cli("call", "s", "echo").parse_json() == {}
