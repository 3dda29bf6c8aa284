"""The tests of a module share one daemon and one `DataServer`, configured as `s`, to save their startup time."""

import shutil

import pytest
from harness import CliRunner
from servers.data_setup import DataServer


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    return DataServer(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def shared_runner(mcpc_command, fork_server, tmp_path_factory):
    runner = CliRunner(mcpc_command, tmp_path_factory.mktemp("user"), use_daemon=True, fork_server=fork_server)
    yield runner
    runner.close()


@pytest.fixture
def server(shared_server):
    shared_server.reset_state()
    return shared_server


@pytest.fixture
def shared_cli(shared_runner, server):
    """The module's `CliRunner` with the daemon. Its working directory is empty."""
    for path in shared_runner.cwd.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    shared_runner.configure(s=server.entry)
    return shared_runner


@pytest.fixture(params=["with_daemon", "without_daemon"])
def cli(request, mcpc_command, server):
    """`shared_cli`, and then a `CliRunner` without the daemon."""
    runner = request.getfixturevalue("shared_cli" if request.param == "with_daemon" else "cli_without_daemon")
    runner.configure(s=server.entry)
    return runner
