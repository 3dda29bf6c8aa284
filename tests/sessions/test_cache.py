"""The cache of tool lists: expiry, invalidation and keys."""

import json
import os
import stat

import pytest
from harness import Recorder, wait_until
from sessions.helpers import extend_env, write_server_script

import mcpc


def list_cache_files(cli):
    return list((cli.home / ".cache" / "mcpc" / "tools").glob("*"))


def backdate_cache(cli, seconds):
    """Subtract `seconds` from the fetch time of the only cached tool list."""
    [path] = list_cache_files(cli)
    cache_entry = json.loads(path.read_text())
    cache_entry["catalog"][1] -= seconds
    path.unlink()
    path.write_text(json.dumps(cache_entry))


def list_tool_names(cli, *flags, **options):
    return [tool["name"] for tool in cli("list-tools", "s", "--json", *flags, **options).parse_json()]


def list_overview_tools(cli, *flags):
    return [tool["name"] for tool in cli("--json", *flags).parse_json()["servers"]["s"]]


def test_legacy_list_expires_after_5_minutes(cli, recorder):
    cli.configure(s=recorder.entry)
    assert list_tool_names(cli) == ["echo"]
    recorder.set_tools({"new": {}})
    backdate_cache(cli, 200)
    assert list_tool_names(cli) == ["echo"]
    assert cli("info", "s", "echo").stdout.startswith("echo(")
    assert len(recorder.list_pids()) == 1
    assert len(recorder.list_received("tools/list")) == 1
    backdate_cache(cli, 101)
    assert list_tool_names(cli) == ["new"]


def test_modern_list_expires_after_its_ttl(cli, tmp_path):
    recorder = Recorder(tmp_path / "modern", era="modern")
    cli.configure(s=extend_env(recorder, RECORDER_TTL="1000000"))
    assert list_tool_names(cli) == ["echo"]
    recorder.set_tools({"new": {}})
    backdate_cache(cli, 900)
    assert list_tool_names(cli) == ["echo"]
    backdate_cache(cli, 101)
    assert list_tool_names(cli) == ["new"]


def test_modern_list_without_ttl_is_cached_only_for_overview(cli, tmp_path):
    recorder = Recorder(tmp_path / "modern", era="modern")
    cli.configure(s=recorder.entry)
    assert list_tool_names(cli) == ["echo"]
    recorder.set_tools({"new": {}})
    assert list_overview_tools(cli) == ["echo"]
    assert list_tool_names(cli) == ["new"]
    assert list_overview_tools(cli) == ["new"]


def test_overview_and_search_use_cache_for_a_day(cli, recorder):
    cli.configure(s=recorder.entry)
    assert list_overview_tools(cli) == ["echo"]
    recorder.set_tools({"new": {}})
    backdate_cache(cli, 86_000)
    assert list_overview_tools(cli) == ["echo"]
    assert "echo(" in cli("search", "echo").stdout
    assert len(recorder.list_pids()) == 1
    backdate_cache(cli, 401)
    assert list_overview_tools(cli) == ["new"]


def test_list_with_future_fetch_time_is_a_cache_miss(cli_without_daemon, recorder):
    cli_without_daemon.configure(s=recorder.entry)
    list_overview_tools(cli_without_daemon)
    recorder.set_tools({"new": {}})
    backdate_cache(cli_without_daemon, -3600)
    assert list_overview_tools(cli_without_daemon) == ["new"]


def test_overview_caches_failure_for_a_minute(cli, recorder):
    cli.configure(s={**recorder.entry, "cwd": cli.cwd / "later"})
    failure = cli(exit_code=3).stderr
    assert "later" in failure
    (cli.cwd / "later").mkdir()
    assert cli(exit_code=3).stderr == failure
    backdate_cache(cli, 61)
    assert list_overview_tools(cli) == ["echo"]


@pytest.mark.parametrize("arguments", [["--refresh"], ["list-tools", "s"], ["call", "s", "echo"]])
def test_successful_listing_replaces_cached_failure(cli, recorder, arguments):
    cli.configure(s={**recorder.entry, "cwd": cli.cwd / "later"})
    cli(exit_code=3)
    (cli.cwd / "later").mkdir()
    cli(*arguments)
    assert list_overview_tools(cli) == ["echo"]


def test_change_notification_invalidates_cache(cli, recorder):
    cli.configure(s=recorder.entry)
    assert list_tool_names(cli) == ["echo"]
    cli("call", "s", "echo", "changed:=true", "--no-check")
    wait_until(lambda: not list_cache_files(cli))
    recorder.set_tools({"new": {}})
    assert list_overview_tools(cli) == ["new"]
    assert list_tool_names(cli) == ["new"]


def test_refresh_bypasses_and_updates_cache(cli, recorder):
    cli.configure(s=recorder.entry)
    list_tool_names(cli)
    recorder.set_tools({"second": {}})
    assert list_tool_names(cli, "--refresh") == ["second"]
    assert list_overview_tools(cli) == ["second"]
    recorder.set_tools({"third": {}})
    assert list_overview_tools(cli, "--clear-cache") == ["third"]
    assert list_tool_names(cli) == ["third"]
    recorder.set_tools({"third": {}, "fourth": {}})
    cli("call", "s", "third", "--refresh")
    assert list_tool_names(cli) == ["third", "fourth"]


def test_failed_refresh_invalidates_cache(cli_without_daemon, recorder):
    (cli_without_daemon.cwd / "directory").mkdir()
    cli_without_daemon.configure(s={**recorder.entry, "cwd": cli_without_daemon.cwd / "directory"})
    list_tool_names(cli_without_daemon)
    (cli_without_daemon.cwd / "directory").rmdir()
    cli_without_daemon("list-tools", "s", "--refresh", exit_code=3, kind="start_failed")
    cli_without_daemon("list-tools", "s", exit_code=3, kind="start_failed")


def test_tool_missing_from_cache_is_fetched_from_server(cli, recorder):
    cli.configure(s=recorder.entry)
    list_tool_names(cli)
    recorder.set_tools({"second": {}})
    assert cli("info", "s", "second").stdout.startswith("second(")
    recorder.set_tools({"third": {}})
    assert cli("call", "s", "third").stdout == "{}\n"


def test_cache_key_ignores_cwd_environment_and_policy(cli, recorder):
    cli.configure(s=recorder.entry)
    list_tool_names(cli)
    recorder.set_tools({"new": {}})
    assert list_tool_names(cli, env={"TOOLSETS": "all"}) == ["echo"]
    assert list_tool_names(cli, cwd=cli.home) == ["echo"]
    cli.configure(s={**recorder.entry, "timeout": 99, "description": "edited", "denyTools": ["other"]})
    assert list_tool_names(cli) == ["echo"]
    assert list_tool_names(cli, "--session", "a") == ["echo"]
    assert len(recorder.list_pids()) == 1
    assert len(list_cache_files(cli)) == 1
    cli.configure(s=extend_env(recorder, TOOLSETS="all"))
    assert list_tool_names(cli) == ["new"]


def test_relative_script_is_cached_per_project_and_version(cli, recorder):
    cli.configure(s={**recorder.entry, "args": ["-IS", "server.py", "legacy"]})
    for directory in (cli.cwd, cli.tmp):
        write_server_script(directory / "server.py")
        recorder.set_tools({directory.name: {}})
        assert list_tool_names(cli, cwd=directory) == [directory.name]
    assert list_overview_tools(cli) == ["work"]
    write_server_script(cli.cwd / "server.py", "edited")
    assert cli("--json", exit_code=2).parse_json()["servers"] == {}  # the overview does not run the edited script
    assert list_tool_names(cli) == ["tmp"]
    assert list_overview_tools(cli) == ["tmp"]


def test_call_is_validated_against_live_schema_not_cache(cli, recorder):
    cli.configure(s=recorder.entry)
    list_overview_tools(cli)
    recorder.set_tools({"echo": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}})
    cli("call", "s", "echo", exit_code=2, kind="invalid_arguments")
    assert recorder.list_calls() == []


def test_commands_with_and_without_daemon_share_cache(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    assert list_tool_names(cli_with_daemon) == list_tool_names(cli_with_daemon, "--no-daemon")
    assert len(recorder.list_pids()) == 1


def test_corrupt_cache_file_is_a_cache_miss(cli, recorder):
    cli.configure(s=recorder.entry)
    list_tool_names(cli)
    [path] = list_cache_files(cli)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    valid_entry = json.loads(path.read_text())
    corrupt_texts = ["{", "[]", json.dumps({**valid_entry, "catalog": 1}), json.dumps({**valid_entry, "mcpc": "0.0"})]
    for text in corrupt_texts:
        path.write_text(text)
        assert list_tool_names(cli) == ["echo"]
    assert len(recorder.list_received("tools/list")) == 1 + len(corrupt_texts)


def test_full_cache_evicts_oldest_files(tmp_path):
    for index in range(1001):
        (tmp_path / str(index)).touch()
        os.utime(tmp_path / str(index), (index, index))
    mcpc.JsonFileCache(mcpc.CACHE_FORMAT_VERSION).put([str(tmp_path / "new")], {}, None)
    assert {path.name for path in tmp_path.iterdir()} == {"new", *map(str, range(500, 1001))}


def test_remote_list_is_cached_per_login(cli_without_daemon, monkeypatch):
    spec = mcpc.ServerSpec(
        "s", ("http",), str(cli_without_daemon.cwd), cli_without_daemon.env, url="http://127.0.0.1/mcp"
    )
    catalog_cache = mcpc.CatalogCache(mcpc.JsonFileCache(mcpc.CACHE_FORMAT_VERSION))

    def get_listing_as_user(login_id):
        monkeypatch.setattr(mcpc.OAuthTokenManager, "get_login_id", lambda self: login_id)
        return catalog_cache.get(spec)

    get_listing_as_user("first")
    catalog_cache.put(spec, mcpc.ToolListing(mcpc.Catalog([{"name": "private"}], 300, 0)))
    assert get_listing_as_user("second") is None
    assert get_listing_as_user("") is None
    assert list(get_listing_as_user("first").catalog.tools) == ["private"]
