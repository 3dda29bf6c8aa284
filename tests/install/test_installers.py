"""The behavior that install.sh and install.ps1 have in common."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import is_running, wait_until
from install.install_runner import (
    OLD_PYTHONS,
    PWSH,
    PYTHON_39,
    REQUIRED_UTILITIES,
    SYSTEM_PATH,
    SYSTEM_PYTHON,
    create_path_directory,
    write_executable,
)

SHELLS = {"install.sh": ["dash"], "install.ps1": [PWSH, "-NoProfile", "-NonInteractive", "-File"]}


@pytest.fixture(params=SHELLS)
def script_name(request):
    return request.param


@pytest.fixture
def run_installer(script_name, runner, release_server):
    def run_script(*argv_prefix, exit_code=0, **env):
        result = runner.run_command(
            *argv_prefix, *SHELLS[script_name], release_server.directory / script_name, exit_code=exit_code, **env
        )
        if exit_code:
            error_line, hint_line = result.stderr.splitlines()[-2:]
            assert error_line.startswith("error: "), result
            assert hint_line.startswith("hint: "), result
            assert result.stdout == ""
        return result

    return run_script


def test_local_install_prints_runnable_path_and_uninstall_commands(run_installer, script_name, runner):
    def run_in_shell(command_line):
        return runner.run_command(*SHELLS[script_name][:-1] or ["dash"], "-c", command_line)

    runner.install_directory = runner.home / "Zoë's $bin [1]"
    output_lines = run_installer(MCPC_INSTALL_DIR=runner.install_directory).stdout.splitlines()
    assert runner.list_installed_files() == ["mcpc"]
    runner.assert_call_succeeds()
    assert output_lines[1].startswith("hint: ")
    assert "not on PATH" in output_lines[1]
    assert "To upgrade" in output_lines[3]
    assert run_in_shell(f"{output_lines[2]}; mcpc version").stdout == runner("version").stdout

    daemon_pid = int(next(runner.home.glob(".local/state/mcpc/run*/pid")).read_text())
    run_in_shell(output_lines[4])
    assert runner.list_installed_files() == []
    wait_until(lambda: not is_running(daemon_pid))


def test_installer_warns_if_another_mcpc_is_first_on_path(run_installer, runner):
    other_executable = write_executable(runner.home / "npm" / "mcpc", "#!/bin/sh\n")
    assert (
        "PATH" not in run_installer(PATH=f"{runner.install_directory}:{other_executable.parent}:{SYSTEM_PATH}").stdout
    )
    assert (
        f"first on PATH: {other_executable}"
        in run_installer(PATH=f"{other_executable.parent}:{runner.install_directory}/:{SYSTEM_PATH}").stdout
    )


def test_upgrade_replaces_running_daemon(run_installer, runner, release_server):
    run_installer(MCPC_BASE_URL=release_server.url)
    runner.assert_call_succeeds()
    release_server.patch_source(b'__version__ = "', b'__version__ = "9')
    assert "Installed mcpc 9" in run_installer(MCPC_BASE_URL=release_server.url + "/").stdout
    assert runner("version").stdout.startswith("mcpc 9")
    runner.assert_call_succeeds()


def test_failed_install_keeps_previous_installation(run_installer, runner, release_server):
    run_installer()
    old_inode = runner.executable.stat().st_ino
    old_content = runner.executable.read_bytes()
    source_path = release_server.directory / "mcpc.py"
    complete_source = source_path.read_bytes()

    source_path.write_bytes(complete_source[: complete_source.index(b"\ndef main(")])  # truncated, but valid Python
    assert "checksum" in run_installer(exit_code=1, MCPC_BASE_URL=release_server.url).stderr
    assert "checksum" in run_installer(exit_code=1).stderr
    source_path.write_bytes(complete_source)
    release_server.patch_source(
        b"def run_version(", b"def run_version(extra_parameter, "
    )  # `_pack` succeeds and `version` fails
    assert "does not run" in run_installer(exit_code=1, MCPC_BASE_URL=release_server.url).stderr
    (release_server.directory / "SHA256SUMS").write_text("")
    assert "checksum" in run_installer(exit_code=1, MCPC_BASE_URL=release_server.url).stderr
    (release_server.directory / "SHA256SUMS").unlink()
    assert (
        f"cannot download {release_server.url}/SHA256SUMS"
        in run_installer(exit_code=1, MCPC_BASE_URL=release_server.url).stderr
    )

    assert runner.executable.stat().st_ino == old_inode
    assert runner.executable.read_bytes() == old_content
    assert runner.list_installed_files() == ["mcpc"]
    runner.assert_call_succeeds()


def test_unrelated_file_named_mcpc_is_not_overwritten(run_installer, runner):
    other_executable = write_executable(runner.home / "lib" / "mcpc.js", "#!/usr/bin/env node\n")
    runner.install_directory.mkdir(parents=True)
    runner.executable.symlink_to(other_executable)
    assert "another program" in run_installer(exit_code=1).stderr
    assert runner.executable.read_text() == "#!/usr/bin/env node\n"
    runner.executable.unlink()
    runner.executable.mkdir()
    assert "another program" in run_installer(exit_code=1).stderr
    assert list(runner.install_directory.rglob("*")) == [runner.executable]


def test_symlink_to_clone_is_replaced_without_changing_its_target(run_installer, runner, release_server):
    (release_server.directory / "SHA256SUMS").unlink()
    source = (release_server.directory / "mcpc.py").read_bytes()
    runner.install_directory.mkdir(parents=True)
    runner.executable.symlink_to(release_server.directory / "mcpc.py")
    run_installer()
    assert not runner.executable.is_symlink()
    assert (release_server.directory / "mcpc.py").read_bytes() == source


def test_unwritable_install_directory_is_reported(run_installer, runner):
    assert "MCPC_INSTALL_DIR" in run_installer(exit_code=1, MCPC_INSTALL_DIR=runner.cwd / "note.txt" / "bin").stderr


def test_installer_resolves_shim_and_venv_to_base_interpreter(run_installer, runner):
    venv = runner.home / "my venv"
    runner.run_command(sys.executable, "-m", "venv", "--without-pip", "--copies", venv)
    shim = write_executable(runner.home / "shims" / "python3", f'#!/bin/sh\nexec "{venv}/bin/python" "$@"\n')
    run_installer(PATH=f"{shim.parent}:{SYSTEM_PATH}", MCPC_INSTALL_DIR="~/.local/bin")
    runner.run_command("rm", "-r", venv, shim)
    assert runner.executable.read_bytes().startswith(os.fsencode(f"#!{sys.base_prefix}/bin/python"))
    runner.assert_call_succeeds()


def test_installer_skips_old_python_and_broken_shim(run_installer, runner):
    shim_directory = write_executable(
        runner.home / "shims" / "python", "#!/bin/sh\necho no such version >&2; exit 127\n"
    ).parent
    (shim_directory / "python3").symlink_to(OLD_PYTHONS[1])
    (shim_directory / "python3.15").symlink_to(SYSTEM_PYTHON)
    assert run_installer(PATH=f"{shim_directory}:{SYSTEM_PATH}", MCPC_INSTALL_DIR="../home/.local/bin").stderr == ""
    runner.assert_call_succeeds()


@pytest.mark.parametrize("python", [*OLD_PYTHONS, "no-such-python"], ids=["2.7", "3.8", "absent"])
def test_unsupported_python_is_reported_without_traceback(run_installer, runner, python):
    error_line, _ = run_installer(exit_code=1, MCPC_PYTHON=python).stderr.splitlines()
    assert "needs Python 3.9 or later" in error_line
    assert not runner.install_directory.exists()


def create_path_with_python3(runner, python):
    """Return a directory for PATH whose only interpreter is `python`, under the name python3."""
    return create_path_directory(runner, python3=python, **{name: name for name in ("dash", *REQUIRED_UTILITIES)})


def test_python_311_is_preferred_unless_mcpc_python_is_set(run_installer, runner):
    path = create_path_with_python3(runner, PYTHON_39)
    assert f", on {path}/python3\n" in run_installer(PATH=path).stdout
    runner.assert_call_succeeds()
    (path / "python3.10").symlink_to(PYTHON_39)
    (path / "python3.11").symlink_to(SYSTEM_PYTHON)
    assert f", on {path}/python3.11\n" in run_installer(PATH=path).stdout
    assert f", on {path}/python3\n" in run_installer(PATH=path, MCPC_PYTHON="python3").stdout


def test_non_ascii_python_path_is_preserved(run_installer, runner):
    python = runner.home / "Zoë's 100%41: python"
    python.symlink_to(SYSTEM_PYTHON)
    assert f", on {python}\n" in run_installer(MCPC_PYTHON=python).stdout


@pytest.fixture
def minimal_python(runner):
    """An interpreter that consists of the files of Debian's python3-minimal, copied from this system."""
    python = Path("/usr/bin/python3").resolve()
    root = runner.home / "minimal"
    packages = [f"{python.name}-minimal", f"lib{python.name}-minimal"]
    for name in subprocess.check_output(["dpkg", "--listfiles", *packages], text=True).splitlines():
        if name.startswith(("/usr/bin/", "/usr/lib/")) and os.path.isfile(name):
            destination = root / name[1:]
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(name, destination)
    return root / python.relative_to("/")


def test_python3_minimal_is_reported_or_skipped(run_installer, runner, minimal_python):
    run_installer()
    old_content = runner.executable.read_bytes()
    path = create_path_with_python3(runner, minimal_python)
    for env in ({"PATH": path}, {"MCPC_PYTHON": minimal_python}):
        error_line, hint_line = run_installer(exit_code=1, **env).stderr.splitlines()
        assert "incomplete standard library (missing modules: http, json" in error_line
        assert "apt-get install python3" in hint_line
    assert runner.executable.read_bytes() == old_content
    (path / "python3.9").symlink_to(PYTHON_39)
    assert f", on {path}/python3.9\n" in run_installer(PATH=path).stdout


def build_noexec_prefix(directory):
    """Return an argv prefix that runs a command in a private mount namespace, where `directory` is mounted noexec."""
    script = 'mount --bind "$0" "$0" && mount -o remount,bind,noexec "$0" && exec "$@"'
    user_flags = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", "--mount", *user_flags, "sh", "-c", script, directory]


def test_noexec_install_directory_is_reported_and_unchanged(run_installer, runner):
    run_installer()
    old_inode = runner.executable.stat().st_ino
    result = run_installer(*build_noexec_prefix(runner.install_directory), exit_code=1)
    error_line, hint_line = result.stderr.splitlines()
    assert f"'{runner.install_directory}': its file system is mounted noexec" in error_line
    assert "MCPC_INSTALL_DIR" in hint_line
    assert runner.executable.stat().st_ino == old_inode
    assert runner.list_installed_files() == ["mcpc"]


def test_noexec_temporary_directory_does_not_affect_install(run_installer, runner):
    assert run_installer(*build_noexec_prefix(runner.tmp)).stderr == ""
    runner.assert_call_succeeds()
