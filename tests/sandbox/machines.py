"""A private mount namespace in which a test may write to /etc and other system directories."""

import contextlib
import json
import os
import shlex
from pathlib import Path

from sandbox.sandboxes import create_namespaces

ARBITRARY_UID = 54321  # has no passwd entry
SETPRIV_ARGV = ("setpriv", f"--reuid={ARBITRARY_UID}", f"--regid={ARBITRARY_UID}", "--clear-groups")
SYSTEM_PYTHON = "/usr/bin/python3"  # executable by every user
MACHINE_CONFIG_PATH = "/etc/mcpc/mcp_servers.json"


def build_overlay_command(layers_directory, directories):
    """Return a command that mounts an overlay on each of `directories`. Writes go to a tmpfs on `layers_directory`."""
    commands = [["mount", "-t", "tmpfs", "tmpfs", str(layers_directory)]]
    for index, directory in enumerate(directories):
        upper_directory = f"{layers_directory}/upper{index}"
        work_directory = f"{layers_directory}/work{index}"
        options = f"lowerdir={directory},upperdir={upper_directory},workdir={work_directory}"
        commands.append(["mkdir", "-m", "755", upper_directory, work_directory])
        commands.append(["mount", "-t", "overlay", "-o", options, "overlay", directory])
    return " && ".join(map(shlex.join, commands))


@contextlib.contextmanager
def create_machine(cli, directories=("/etc",)):
    """Yield a copy of `cli`, as `create_namespaces` does, for which `directories` are private copies."""
    assert not os.path.lexists("/etc/mcpc"), "these tests require a host without /etc/mcpc"
    layers_directory = cli.home.parent / "layers"
    layers_directory.mkdir()
    with create_namespaces(cli, "--mount", setup_command=build_overlay_command(layers_directory, directories)) as copy:
        try:
            yield copy
        finally:
            copy.run_command("rm", "-rf", "/etc/mcpc")  # a policy may reject the commands that stop the daemon
    assert not os.path.lexists("/etc/mcpc")


def get_host_path(machine_cli, path):
    """Return the path at which the test process reaches the absolute `path` of the namespace."""
    return Path(machine_cli.root + path)


def write_machine_config(machine_cli, servers, **policy):
    path = get_host_path(machine_cli, MACHINE_CONFIG_PATH)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"mcpServers": servers, "policy": policy}, default=str))


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
