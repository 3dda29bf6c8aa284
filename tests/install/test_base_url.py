"""`make dist BASE_URL=...`, and the installers that it writes."""

import shutil
import subprocess

import pytest
from harness import ROOT
from install.install_runner import PWSH, ReleaseServer, build_release

URL_PATH = "v1.0+a,b=c@d~[e]%26f"
DIRECTORY_NAME = "v1.0+a,b=c@d~[e]&f"
PIPED_COMMANDS = {
    "install.sh": ["dash", "-c", 'curl -gfsSL "$SCRIPT_URL" | sh'],
    "install.ps1": [PWSH, "-NoProfile", "-c", "irm $env:SCRIPT_URL | iex"],
}
SHELLS = {"install.sh": ["dash"], "install.ps1": [PWSH, "-NoProfile", "-File"]}
INVALID_URLS = [
    *(f"http://127.0.0.1/a{character}b" for character in "'\"&$|\\` \n?#;\u2019"),
    "http://127.0.0.1/$(shell touch expanded)",
    "127.0.0.1/release",
    "https://",
]


@pytest.fixture(scope="module")
def published_release(tmp_path_factory):
    """The URL and the directory of a release that was built with that URL."""
    server = ReleaseServer(tmp_path_factory.mktemp("published"))
    url = f"{server.url}/{URL_PATH}"
    directory = build_release(server.directory / "sources", f"BASE_URL={url}/")
    yield url, directory.rename(server.directory / DIRECTORY_NAME)
    server.close()


def test_checksums_cover_installers_with_url(published_release):
    _, directory = published_release
    assert subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=directory).returncode == 0


@pytest.mark.parametrize("script_name", PIPED_COMMANDS)
def test_piped_installer_uses_release_url_unless_overridden(published_release, release_server, runner, script_name):
    url, _ = published_release
    argv = PIPED_COMMANDS[script_name]
    script_url = f"{url}/{script_name}"
    runner.run_command(*argv, SCRIPT_URL=script_url)
    runner.assert_call_succeeds()
    release_server.patch_source(b'__version__ = "', b'__version__ = "9')
    result = runner.run_command(*argv, SCRIPT_URL=script_url, MCPC_BASE_URL=release_server.url)
    assert "Installed mcpc 9" in result.stdout


@pytest.mark.parametrize("script_name", SHELLS)
def test_local_files_with_checksums_take_precedence(published_release, release_server, runner, script_name):
    _, directory = published_release
    script_path = shutil.copy(directory / script_name, release_server.directory)
    release_server.patch_source(b'__version__ = "', b'__version__ = "9')
    assert "Installed mcpc 9" in runner.run_command(*SHELLS[script_name], script_path).stdout
    (release_server.directory / "SHA256SUMS").unlink()
    assert "Installed mcpc 9" not in runner.run_command(*SHELLS[script_name], script_path).stdout


@pytest.mark.parametrize("url", INVALID_URLS)
def test_invalid_url_is_rejected_and_previous_release_is_kept(tmp_path, url):
    (previous_release := tmp_path / "dist" / "release").mkdir(parents=True)
    argv = ["make", "-s", "-f", ROOT / "Makefile", "dist", f"BASE_URL={url}"]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert result.returncode == 2
    assert result.stderr.startswith(f"error: BASE_URL '{url}' is not a valid base URL\nhint: ")
    assert sorted(tmp_path.rglob("*")) == [previous_release.parent, previous_release]
