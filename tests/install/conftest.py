"""Fixtures for the installation tests."""

import shutil
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("install.install_runner")

from install.install_runner import InstallRunner, ReleaseServer, build_release  # noqa: E402


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    return build_release(tmp_path_factory.mktemp("release") / "sources")


@pytest.fixture
def release_server(release_directory, tmp_path):
    server = ReleaseServer(shutil.copytree(release_directory, tmp_path / "release [1]"))
    yield server
    server.close()


@pytest.fixture
def runner():
    # pytest's temporary directory has mode 0700, and some tests run as another user.
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        runner = InstallRunner(Path(directory))
        yield runner
        runner.close()
