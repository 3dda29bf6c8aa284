"""Trust covers a project's envFile, applies to identical content in a repository, and migrates from 2.0.0."""

import hashlib
import json
import shutil
import subprocess

import pytest

from mcpc import ClientProcessIO, Config, ConfigDocumentCache, ConfigError, Invocation

CONFIG_NAME = "mcp_servers.json"


def write_config(directory, command="first", name=CONFIG_NAME, **fields):
    (directory / name).write_text(json.dumps({"mcpServers": {"s": {"command": command, **fields}}}))


def is_server_trusted(cli, directory):
    config = Config(Invocation([], str(directory), cli.env, client_io=ClientProcessIO()), ConfigDocumentCache())
    try:
        config.resolve_target("s")
    except ConfigError as error:
        assert error.kind == "untrusted_config"
        assert "mcpc trust" in error.fix
        return False
    return True


def run_git(cli, *arguments):
    identity_flags = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(
        ["git", *identity_flags, *map(str, arguments)], cwd=cli.cwd, env=cli.env, check=True, capture_output=True
    )


def write_legacy_trust(cli, *paths):
    """Write trust.json in the format of 2.0.0, which has a checksum for each config file only."""
    entries = {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    store_path = cli.home / ".local" / "share" / "mcpc" / "trust.json"
    store_path.parent.mkdir(parents=True)
    store_path.write_text(json.dumps({"version": 1, "entries": entries}))


@pytest.fixture
def env_file(cli_without_daemon):
    write_config(cli_without_daemon.cwd, envFile="mcp.env")
    path = cli_without_daemon.cwd / "mcp.env"
    path.write_text("MODE=first\n")
    return path


@pytest.fixture
def worktree(cli_without_daemon, env_file):
    path = cli_without_daemon.cwd.parent / "worktree"
    run_git(cli_without_daemon, "init")
    run_git(cli_without_daemon, "add", ".")
    run_git(cli_without_daemon, "commit", "-m", "Add the config")
    run_git(cli_without_daemon, "worktree", "add", "--detach", path)
    return path


def test_changed_env_file_blocks_call_until_trusted(cli, recorder):
    write_config(cli.cwd, **recorder.entry, envFile="mcp.env")
    (cli.cwd / "mcp.env").write_text("MODE=first\n")
    assert str(cli.cwd / "mcp.env") in cli("trust", "--json").parse_json()["files"]
    cli("call", "s", "echo", "{}")
    (cli.cwd / "mcp.env").write_text("MODE=second\n")
    assert "mcp.env" in cli("call", "s", "echo", "{}", exit_code=2, kind="untrusted_config").message
    cli(exit_code=2)
    assert len(recorder.list_pids()) == 1
    cli("trust")
    assert cli("call", "s", "echo", "whoami:=true", "--no-check").parse_json()["env"]["MODE"] == "second"


def test_env_file_created_after_trust_is_untrusted(cli_without_daemon, env_file):
    env_file.unlink()
    cli_without_daemon("trust")
    env_file.write_text("MODE=first\n")
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


def test_env_file_outside_project_needs_no_trust(cli_without_daemon):
    write_config(cli_without_daemon.cwd, envFile="~/secrets.env")
    (cli_without_daemon.home / "secrets.env").write_text("TOKEN=first\n")
    cli_without_daemon("trust")
    (cli_without_daemon.home / "secrets.env").write_text("TOKEN=second\n")
    assert is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


def test_project_env_file_of_user_entry_needs_trust(cli_without_daemon):
    cli_without_daemon.configure(s={"command": "server", "envFile": "${workspaceFolder}/.env"})
    (cli_without_daemon.cwd / ".env").write_text("MODE=first\n")
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)
    cli_without_daemon("trust")
    assert is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


def test_editing_config_does_not_trust_changed_env_file(cli_without_daemon, env_file):
    cli_without_daemon("trust")
    env_file.write_text("MODE=second\n")
    cli_without_daemon("add", "other", "--project", "--", "server")
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


def test_trust_applies_to_identical_content_in_worktree(cli_without_daemon, worktree):
    cli_without_daemon("trust", cwd=worktree)
    (worktree / "subdirectory").mkdir()
    assert is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)
    assert is_server_trusted(cli_without_daemon, worktree / "subdirectory")
    (cli_without_daemon.cwd / "mcp.env").write_text("MODE=second\n")
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


def test_trust_does_not_apply_to_clone_copy_or_other_path(cli_without_daemon, worktree):
    cli_without_daemon("trust")
    clone = worktree.parent / "clone"
    copied_worktree = worktree.parent / "copied_worktree"
    subdirectory = worktree / "subdirectory"
    run_git(cli_without_daemon, "clone", ".", clone)
    shutil.copytree(worktree, copied_worktree)  # its .git file refers to the repository, which does not list it
    shutil.copytree(clone, subdirectory, ignore=shutil.ignore_patterns(".git"))
    assert is_server_trusted(cli_without_daemon, worktree)
    assert not is_server_trusted(cli_without_daemon, clone)
    assert not is_server_trusted(cli_without_daemon, copied_worktree)
    assert not is_server_trusted(cli_without_daemon, subdirectory)


def test_revoke_removes_trust_of_all_file_versions_in_all_worktrees(cli_without_daemon, worktree):
    cli_without_daemon("trust")
    write_config(cli_without_daemon.cwd, "second", envFile="mcp.env")
    cli_without_daemon("trust")
    write_config(cli_without_daemon.cwd, envFile="mcp.env")
    assert is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)
    cli_without_daemon("trust", "--revoke", cwd=worktree)
    assert not is_server_trusted(cli_without_daemon, worktree)
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)
    write_config(cli_without_daemon.cwd, "second", envFile="mcp.env")
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


def test_revoke_removes_trust_recorded_in_deleted_worktree(cli_without_daemon, worktree):
    cli_without_daemon("trust", cwd=worktree)
    run_git(cli_without_daemon, "worktree", "remove", worktree)
    assert is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)
    cli_without_daemon("trust", "--revoke")
    run_git(cli_without_daemon, "worktree", "add", "--detach", worktree)
    assert not is_server_trusted(cli_without_daemon, worktree)
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


@pytest.mark.parametrize("is_deleted", [True, False], ids=["deleted", "invalid"])
def test_revoke_removes_trust_of_currently_unreadable_config(cli_without_daemon, is_deleted):
    write_config(cli_without_daemon.cwd)
    (cli_without_daemon.cwd / ".mcp.json").write_text('{"mcpServers": {"other": {"command": "server"}}}')
    cli_without_daemon("trust")
    (cli_without_daemon.cwd / CONFIG_NAME).write_text("{")
    if is_deleted:
        (cli_without_daemon.cwd / CONFIG_NAME).unlink()
    cli_without_daemon("trust", "--revoke")
    write_config(cli_without_daemon.cwd)
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


def test_legacy_trust_records_env_file_checksum_once(cli_without_daemon, env_file):
    write_legacy_trust(cli_without_daemon, cli_without_daemon.cwd / CONFIG_NAME)
    assert is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)
    env_file.write_text("MODE=second\n")
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


def test_legacy_trust_survives_config_edit_by_mcpc(cli_without_daemon, env_file):
    write_legacy_trust(cli_without_daemon, cli_without_daemon.cwd / CONFIG_NAME)
    cli_without_daemon("add", "other", "--project", "--", "server")
    assert is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


def test_legacy_trust_applies_in_worktree(cli_without_daemon, worktree):
    write_legacy_trust(cli_without_daemon, cli_without_daemon.cwd / CONFIG_NAME)
    assert is_server_trusted(cli_without_daemon, worktree)


def test_legacy_trust_does_not_cover_different_env_file_of_worktree(cli_without_daemon, worktree):
    write_legacy_trust(cli_without_daemon, cli_without_daemon.cwd / CONFIG_NAME)
    (worktree / "mcp.env").write_text("MODE=second\n")
    assert not is_server_trusted(cli_without_daemon, worktree)


def test_legacy_trust_is_kept_after_new_content_is_trusted(cli_without_daemon):
    write_config(cli_without_daemon.cwd)
    write_legacy_trust(cli_without_daemon, cli_without_daemon.cwd / CONFIG_NAME)
    write_config(cli_without_daemon.cwd, "second")
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)
    cli_without_daemon("trust")
    write_config(cli_without_daemon.cwd)
    assert is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)


def test_legacy_trust_is_revoked_from_worktree(cli_without_daemon, worktree):
    write_legacy_trust(cli_without_daemon, cli_without_daemon.cwd / CONFIG_NAME)
    cli_without_daemon("trust", "--revoke", cwd=worktree)
    assert not is_server_trusted(cli_without_daemon, cli_without_daemon.cwd)
