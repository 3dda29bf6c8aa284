"""Skills on FastMCP's implementation of the extension, over stdio and HTTP."""

import shutil

import pytest
from harness import SERVERS, find_free_port, run_server
from interop.real_servers import build_skills_entry

from mcpc import Client

IMAGE = bytes(range(256))
WINDOWS_SKILL = (
    "\ufeff---\r\nname: windows\r\ndescription: 'Café: one\r\n  two'\r\nuser-invocable: no\r\n---\r\nBody\r\n"
)


@pytest.fixture(scope="module")
def skills_directory(tmp_path_factory):
    directory = shutil.copytree(SERVERS / "skills", tmp_path_factory.mktemp("handbook") / "skills")
    (directory / "refunds" / "company logo.png").write_bytes(IMAGE)
    (directory / "windows").mkdir()
    (directory / "windows" / "SKILL.md").write_bytes(WINDOWS_SKILL.encode())
    return directory


@pytest.fixture(scope="module")
def server_url(skills_directory):
    entry = build_skills_entry(skills_directory)
    port = find_free_port()
    with run_server([entry["command"], *entry["args"], str(port)], port, env=entry["env"]):
        yield f"http://127.0.0.1:{port}/mcp"


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_skills_are_found_and_read(cli_with_daemon, skills_directory, server_url, transport):
    cli = cli_with_daemon
    cli.configure(handbook=build_skills_entry(skills_directory) if transport == "stdio" else {"url": server_url})
    assert cli("list-tools", "handbook").stdout.count("; run: mcpc read-skill handbook ") == 2
    assert "handbook [2 skills]: find_order\n" in cli().stdout
    assert "run: mcpc read-skill handbook refunds\n" in cli("search", "refund", "a", "customer").stdout
    skill_text = (skills_directory / "refunds" / "SKILL.md").read_text()
    assert cli("read-skill", "handbook", "refunds").stdout.partition("\n")[2] == skill_text
    cli("read-skill", "handbook", "skill://refunds/SKILL.md", "company logo.png", "--save", "logo.png")
    assert (cli.cwd / "logo.png").read_bytes() == IMAGE
    cli("read-skill", "handbook", "skill://missing/SKILL.md", exit_code=2, kind="unknown_skill")


def test_library_reads_exact_bytes(cli_environment, server_url):
    with Client(server_url) as client:
        assert sorted(entry["frontmatter"]["name"] for entry in client.list_skills()) == ["refunds", "windows"]
        assert client.read_skill("windows")["text"] == WINDOWS_SKILL
