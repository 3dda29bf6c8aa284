"""Writes config files, and reads the resulting server list through the CLI."""

import json

MINIMAL_ENTRY = {"command": "server"}


def write_file(path, content):
    """Write `content`, a string or a JSON value, to `path` and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def write_servers(path, **entries):
    return write_file(path, {"mcpServers": entries})


def get_server_column(cli, key, *arguments, **options):
    """Return the value of `key` in each row of `list-servers --all`, by server name."""
    rows = cli("list-servers", "--all", "--json", *arguments, **options).parse_json()
    return {row["name"]: row.get(key) for row in rows}


def get_server_states(cli, **options):
    return get_server_column(cli, "state", **options)


def list_server_names(cli, *arguments, **options):
    return list(get_server_column(cli, "name", *arguments, **options))


def get_process_info(cli, server_name, *arguments, **options):
    """Return the pid, cwd, env and argv of the `Recorder` that is configured as `server_name`."""
    return cli("call", server_name, "echo", "{whoami: true}", "--no-check", *arguments, **options).parse_json()
