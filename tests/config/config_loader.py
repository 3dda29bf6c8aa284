"""Writes config files and loads them in the test process."""

import json
from pathlib import Path

from mcpc import (
    APP_DIALECTS_BY_NAME,
    AccessPolicy,
    ClientProcessIO,
    Config,
    ConfigDocumentCache,
    Invocation,
    compute_checksum,
    list_system_config_paths,
)


def list_offered_tools(spec, tool_names):
    """Return the items of `tool_names` that a listing of `spec` includes outside restricted mode."""
    return [name for name in tool_names if AccessPolicy().is_tool_allowed(spec, name, None)]


class ConfigLoader:
    def __init__(self, directory):
        self.home, self.cwd = directory / "home", directory / "work"
        self.env = {"HOME": str(self.home), "WORD": "hello", "EMPTY": ""}

    def write(self, name, content):
        path = self.home / name[2:] if name.startswith("~/") else self.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return str(path)

    def load_config(self, config_path="", app=None):
        invocation = Invocation([], str(self.cwd), self.env, client_io=ClientProcessIO())
        return Config(invocation, ConfigDocumentCache(), config_path, APP_DIALECTS_BY_NAME.get(app))

    def load_spec(self, config_path, entry, section="mcpServers", **settings):
        return self.load_config(self.write(config_path, {section: {"s": entry}, **settings})).get_spec("s")

    def trust(self, path):
        self.load_config().trust_store.add({path: compute_checksum(Path(path).read_bytes())})


def redirect_system_paths(monkeypatch, home):
    """Make mcpc read the machine-wide files of /etc from `home`/etc, in this process."""

    def list_system_paths(path_pattern, env):
        directory, _, name = path_pattern.removeprefix("SYSTEM/").rpartition("/")
        assert all(path.startswith(f"/etc/{directory}/") for path in list_system_config_paths(path_pattern, env))
        parent = home / "etc" / directory
        return [str(path) for path in (sorted(parent.glob(name)) if "*" in name else [parent / name])]

    monkeypatch.setattr("mcpc.list_system_config_paths", list_system_paths)
