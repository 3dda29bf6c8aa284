"""Installer scripts that are piped into a shell."""

import os
import subprocess

import pytest
from harness import ROOT
from install.install_runner import PWSH, REQUIRED_UTILITIES, SYSTEM_PYTHON, create_path_directory


@pytest.mark.parametrize(
    "download_command, executables",
    [
        ("curl -fsSL", {"sh": "dash", "curl": "curl", **{name: name for name in REQUIRED_UTILITIES}}),
        ("wget -qO-", {"sh": "dash", "wget": "wget", **{name: name for name in REQUIRED_UTILITIES}}),
        ("wget -qO-", dict.fromkeys(("sh", "wget", *REQUIRED_UTILITIES), "busybox")),
    ],
    ids=["dash-curl", "dash-wget", "busybox"],
)
def test_non_root_user_installs_through_pipe(runner, release_server, download_command, executables):
    path = create_path_directory(runner, python3=SYSTEM_PYTHON, **executables)
    runner.drop_root_privileges()
    command_line = f'{download_command} "$MCPC_BASE_URL/install.sh" | sh'
    assert runner.run_command(path / "sh", "-c", command_line, PATH=path, MCPC_BASE_URL=release_server.url).stderr == ""
    assert runner.executable.stat().st_uid != 0
    assert runner.list_installed_files() == ["mcpc"]
    runner.assert_call_succeeds()


def test_missing_python_or_downloader_is_reported(runner, release_server):
    script = (release_server.directory / "install.sh").read_bytes()
    path = create_path_directory(runner, sh="dash", **{name: name for name in REQUIRED_UTILITIES})
    options = {"input": script, "exit_code": 1, "PATH": path, "MCPC_BASE_URL": release_server.url}
    assert "needs Python 3.9 or later" in runner.run_command(path / "sh", **options).stderr
    assert "curl or wget" in runner.run_command(path / "sh", MCPC_PYTHON=SYSTEM_PYTHON, **options).stderr


def test_piped_script_ignores_mcpc_py_in_cwd(runner, release_server):
    for name in ("mcpc.py", "sh"):
        (runner.cwd / name).write_text("open('ran', 'w')")
    assert (
        "MCPC_BASE_URL"
        in runner.run_command("sh", input=(release_server.directory / "install.sh").read_bytes(), exit_code=1).stderr
    )
    command_line = (
        f"try {{ irm {release_server.url}/install.ps1 | iex }} catch {{ \"caught $_\" }}; 'session continues'"
    )
    error_line, next_line = runner.run_command(PWSH, "-NoProfile", "-c", command_line).stdout.splitlines()
    assert error_line.startswith("caught error: ")
    assert "hint: set MCPC_BASE_URL" in error_line
    assert next_line == "session continues"
    assert not (runner.cwd / "ran").exists()


@pytest.mark.parametrize("shell", [["dash"], ["busybox", "sh"], ["bash", "--posix"]], ids=lambda argv: argv[0])
def test_truncated_install_sh_has_no_effect(runner, release_server, shell):
    script = (release_server.directory / "install.sh").read_bytes().rstrip()
    for length in [*range(0, len(script), 97), *range(len(script) - 40, len(script))]:
        assert (
            runner.run_command(*shell, input=script[:length], exit_code=None, MCPC_BASE_URL=release_server.url).stdout
            == ""
        )
        assert os.listdir(runner.home) == []
    runner.run_command(*shell, input=script, MCPC_BASE_URL=release_server.url)
    assert runner.list_installed_files() == ["mcpc"]


def test_iex_installs_without_changing_powershell_session(runner, release_server):
    command_line = """
        $script = irm "$env:MCPC_BASE_URL/install.ps1"
        for ($length = 1; $length -lt $script.LastIndexOf('}'); $length += 97) {
            try { iex $script.Substring(0, $length) } catch {}
        }
        Test-Path ~/.local/bin
        $script | iex
        "$ErrorActionPreference [$python] [$(Get-Command Find-Python -ErrorAction Ignore)]"
    """
    output_lines = runner.run_command(
        PWSH, "-NoProfile", "-c", command_line, MCPC_BASE_URL=release_server.url
    ).stdout.splitlines()
    assert output_lines[0] == "False"
    assert output_lines[-1] == "Continue [] []"
    runner.assert_call_succeeds()


def test_make_install_uses_the_installer(runner):
    subprocess.run(["make", "-s", "-C", ROOT, "install"], env=runner.env, check=True)
    runner.assert_call_succeeds()
