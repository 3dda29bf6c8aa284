"""Shared fixtures: the packed mcpc executable, and runners for it."""

import contextlib
import gc
import os
import re
import signal
import subprocess
import sys
import zlib

import pytest

pytest.register_assert_rewrite("harness", "terminal")

from fork_server import ForkServer  # noqa: E402
from harness import SOURCE, CliRunner, Recorder  # noqa: E402

CLI_MODES = ("with_daemon", "without_daemon")
# The tests of these directories start the daemon and the reaper as new interpreters, not as forks.
REAL_HELPER_DIRECTORIES = ("catalogs", "conformance", "daemon", "install", "interop", "sandbox")

sys.path.insert(0, str(SOURCE.parent))
# A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--both-modes", action="store_true", help="run each case of `cli` with and without the daemon")
    parser.addoption("--no-fork", action="store_true", help="start the executable for every command")


def is_default_mode(item):
    """Return whether `item` has the mode of `cli` that a checksum of its case selects, or has no mode."""
    mode = item.callspec.params.get("cli") if hasattr(item, "callspec") else None
    case_id = re.sub("|".join(CLI_MODES), "", item.nodeid)
    return mode not in CLI_MODES or mode == CLI_MODES[zlib.crc32(case_id.encode()) % 2]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    names_tests = any("::" in argument for argument in config.args)
    if not (config.option.both_modes or names_tests):
        items[:] = filter(is_default_mode, items)
    for item in items:
        if "mcpc_command" not in item.fixturenames and item.path.parent.name != "library":
            item.add_marker(pytest.mark.quick)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the collected tests from garbage collection, which would traverse them in every full pass."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def mcpc_command(tmp_path_factory):
    """The argv prefix that runs the zipapp through its shebang line, as users run it."""
    from mcpc import FileLock

    base_directory = tmp_path_factory.getbasetemp()
    run_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    zipapp_path = run_directory / "executable" / "mcpc"
    with contextlib.closing(FileLock(str(run_directory / "pack.lock"))) as lock:  # one worker packs it for all
        assert lock.acquire(120)
        if not zipapp_path.exists():
            subprocess.run([sys.executable, SOURCE, "_pack", zipapp_path, "--no-daemon"], check=True)
    return [sys.executable, "-IS", str(zipapp_path)] if os.name == "nt" else [str(zipapp_path)]


@pytest.fixture(scope="session")
def fork_server(request, mcpc_command):
    if request.config.option.no_fork or sys.platform != "linux":
        yield None
    else:
        with contextlib.closing(ForkServer(mcpc_command[0])) as server:
            yield server


def yield_runner(request, mcpc_command, fork_server, directory, use_daemon):
    forks_helpers = request.path.parent.name not in REAL_HELPER_DIRECTORIES
    cli = CliRunner(mcpc_command, directory, use_daemon, fork_server, forks_helpers)
    yield cli
    cli.close()


@pytest.fixture(params=CLI_MODES)
def cli(request, mcpc_command, fork_server, tmp_path):
    """A `CliRunner` that uses the daemon or not. With --both-modes, each case runs in both modes."""
    yield from yield_runner(request, mcpc_command, fork_server, tmp_path, request.param == "with_daemon")


@pytest.fixture
def cli_without_daemon(request, mcpc_command, fork_server, tmp_path):
    """A `CliRunner` for behavior that does not depend on the daemon."""
    yield from yield_runner(request, mcpc_command, fork_server, tmp_path, False)


@pytest.fixture
def cli_with_daemon(request, mcpc_command, fork_server, tmp_path):
    """A `CliRunner` for behavior that requires the daemon."""
    yield from yield_runner(request, mcpc_command, fork_server, tmp_path, True)


@pytest.fixture
def cli_environment(cli_without_daemon, monkeypatch):
    """Give the test process the environment and working directory of `cli_without_daemon`, for a `Client`."""
    for name in set(os.environ) - set(cli_without_daemon.env):
        monkeypatch.delenv(name)
    for name, value in cli_without_daemon.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(cli_without_daemon.cwd)


@pytest.fixture
def recorder(tmp_path):
    return Recorder(tmp_path / "recorder")
