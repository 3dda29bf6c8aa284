"""The files that -o may write under --restricted and --read-only, and the content that it writes."""

import json
import subprocess

import pytest
from harness import wait_until

from mcpc import AccessPolicy, UsageError, get_output_content

TEXT_RESULT = {"content": [{"type": "text", "text": "new"}]}
parametrize_restriction_flags = pytest.mark.parametrize("flag", ["--restricted", "--read-only"])


@pytest.fixture
def home(tmp_path):
    return tmp_path.resolve() / "home"


@pytest.fixture
def project(home):
    (home / "project/.git").mkdir(parents=True)
    return home / "project"


@pytest.fixture
def cli(cli_without_daemon, recorder):
    (cli_without_daemon.cwd / ".git").mkdir()
    recorder.set_tools({"any": {"inputSchema": {}, "annotations": {"readOnlyHint": True}}})
    cli_without_daemon.configure(s=recorder.entry)
    return cli_without_daemon


def build_call(result):
    return "call", "s", "any", json.dumps({"result": result})


def is_path_allowed(flag, cwd, home, path, is_write=True):
    try:
        AccessPolicy(flag, str(cwd), {"HOME": str(home)}).resolve_path(path, is_write)
    except UsageError:
        return False
    return True


@parametrize_restriction_flags
@pytest.mark.parametrize("is_write", [False, True])
@pytest.mark.parametrize("directory", ["Library", "Library/Keychains", "Library/Application Support/Claude", ".ssh"])
def test_application_data_directory_is_not_a_project(home, flag, directory, is_write):
    (home / directory).mkdir(parents=True)
    assert not is_path_allowed(flag, home / directory, home, "data.json", is_write)


def test_macos_library_directory_is_not_a_project_when_home_is_a_repository(home):
    (home / ".git").mkdir(parents=True)
    (home / "Library/Keychains").mkdir(parents=True)
    assert not is_path_allowed("--restricted", home / "Library/Keychains", home, "login.db", is_write=False)


@pytest.mark.parametrize("directory", ["LibraryApp", "code/Library", "Library/Mobile Documents/repository"])
def test_project_under_directory_named_library_is_allowed(home, directory):
    (home / directory).mkdir(parents=True)
    if directory.endswith("repository"):
        (home / directory / ".git").mkdir()
    assert is_path_allowed("--restricted", home / directory, home, "data.json")


@parametrize_restriction_flags
@pytest.mark.parametrize(
    "path",
    "AGENTS.md agents.md docs/AGENTS.md AGENTS.override.md CLAUDE.md CLAUDE.local.md GEMINI.md skills/a/SKILL.md "
    "copilot-instructions.md mcp_servers.json mcp.json opencode.jsonc config/mcporter.json .mcp.json .cursorrules "
    ".claude/settings.json .git/hooks/pre-commit docs/../CLAUDE.md".split(),
)
def test_instruction_or_config_file_is_not_writable(home, project, flag, path):
    assert not is_path_allowed(flag, project, home, path)
    assert is_path_allowed(flag, project, home, path, is_write=False)


@pytest.mark.parametrize("path", ["out.json", "./out.json", "README.md", "agents.json", "my-agents.md", "docs/a.b/c"])
def test_ordinary_file_is_writable(home, project, path):
    assert is_path_allowed("--restricted", project, home, path)


@pytest.mark.parametrize(
    "link, target, path",
    [
        ("out.json", "AGENTS.md", "out.json"),
        ("CLAUDE.md", "rules.txt", "rules.txt"),
        (".mcp.json", "servers.json", "servers.json"),
        (".cursorrules", "rules.txt", ".cursorrules"),
        (".cursorrules", "rules.txt", "rules.txt"),
        (".claude", "agent", ".claude/settings.json"),
        (".claude", "agent", "agent/settings.json"),
    ],
)
def test_protected_file_is_not_writable_through_symlink(home, project, link, target, path):
    (project / "agent").mkdir()
    (project / link).symlink_to(target)
    assert not is_path_allowed("--restricted", project, home, path)


def test_restricted_mode_does_not_replace_env_file_of_an_entry(cli, recorder):
    env_file = cli.cwd / "server.env"
    env_file.write_text("REGION=north\n")
    cli.configure(s={**recorder.entry, "envFile": env_file})
    cli("--restricted", *build_call(TEXT_RESULT), "-o", "server.env", exit_code=2, kind="access_denied")
    assert env_file.read_text() == "REGION=north\n"


@pytest.mark.parametrize("path", ["export.json", "link"])
def test_read_only_mode_rejects_existing_file_before_the_call(cli, recorder, path):
    (cli.cwd / "export.json").write_text("old")
    (cli.cwd / "link").symlink_to("export.json")
    cli("--read-only", *build_call(TEXT_RESULT), "-o", path, exit_code=2, kind="access_denied")
    assert (cli.cwd / "export.json").read_text() == "old"
    assert recorder.list_calls() == []


def test_read_only_mode_keeps_file_created_during_the_call(cli, recorder):
    output_file = cli.cwd / "export.json"
    process = cli.start("--read-only", "call", "s", "any", f"until={output_file}", "-o", output_file)
    wait_until(recorder.list_calls)
    output_file.write_text("old")
    assert process.wait(30) in (1, 5)  # exit 2 would state that the tool did not run
    assert output_file.read_text() == "old"


def test_restricted_mode_replaces_ordinary_file(cli):
    (cli.cwd / "export.json").write_text("old")
    cli("--restricted", *build_call(TEXT_RESULT), "-o", "export.json")
    assert json.loads((cli.cwd / "export.json").read_text()) == TEXT_RESULT["content"]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_failed_call_neither_replaces_nor_creates_output_file(cli, flags):
    (cli.cwd / "export.json").write_text("old")
    for name in ("export.json", "new.json"):
        cli(*build_call({**TEXT_RESULT, "isError": True}), "-o", name, *flags, exit_code=1)
    assert (cli.cwd / "export.json").read_text() == "old"
    assert sorted(path.name for path in cli.cwd.iterdir()) == [".git", "export.json"]


@pytest.mark.parametrize("structured_content", [{"rows": [1]}, {}, 0, False], ids=str)
@pytest.mark.parametrize("other_fields", [{}, {"content": []}, {"content": None}], ids=str)
def test_output_content_is_structured_content_if_result_has_no_blocks(other_fields, structured_content):
    assert get_output_content({**other_fields, "structuredContent": structured_content}) == structured_content


def test_output_content_is_structured_content_if_text_is_empty():
    result = {"content": [{"type": "text", "text": ""}], "structuredContent": {"rows": [1]}}
    assert get_output_content(result) == {"rows": [1]}


@pytest.mark.parametrize(
    "path, stream", [("/dev/stdout", "stdout"), ("/dev/fd/1", "stdout"), ("/dev/stderr", "stderr")]
)
def test_output_to_standard_stream_appends_to_redirected_file(cli, recorder, path, stream):
    recorder.set_tools({"any": {}})
    cli.configure(s=recorder.entry)
    log_file = cli.cwd / "log"
    log_file.write_text("before\n")
    with log_file.open("a") as log:
        streams = {"stdin": subprocess.DEVNULL, stream: log}
        assert cli.start(*build_call({"structuredContent": {"rows": 7}}), "-o", path, **streams).wait(30) == 0
        log.write("after\n")
    log_lines = log_file.read_text().splitlines()
    assert log_lines[0] == "before"
    assert '  "rows": 7' in log_lines
    assert log_lines[-1] == "after"
