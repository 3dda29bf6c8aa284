"""install.ps1 on Windows, and the launcher that it writes."""

import json
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, SOURCE, CliRunner, CommandResult, wait_until
from windows.native import IS_WINE, SPECIAL_ARGUMENTS, get_process_info, run_with_console

SHELLS = ["pwsh"] if IS_WINE else ["pwsh", "powershell"]  # Wine's `powershell` is an empty stub


class PowerShellInstaller(CliRunner):
    """Runs install.ps1 with `shell`. Calling the instance runs the installed mcpc.exe."""

    def __init__(self, directory, shell):
        super().__init__([], directory, use_daemon=True)
        self.shell = shutil.which(shell)
        self.install_directory = self.home / "Zoë's bin [1]"
        self.mcpc_command = [str(self.install_directory / "mcpc.exe")]
        self.env.update(
            MCPC_INSTALL_DIR=str(self.install_directory), POWERSHELL_TELEMETRY_OPTOUT="1", POWERSHELL_UPDATECHECK="Off"
        )
        for source_path in (SOURCE, ROOT / "install.ps1"):
            shutil.copy(source_path, self.cwd)

    def run_powershell(self, *arguments, exit_code=0, **env):
        argv = [self.shell, "-NoProfile", "-NonInteractive", "-ExecutionPolicy", "Bypass", *arguments]
        result = CommandResult(run_with_console(argv, env={**self.env, **env}, cwd=self.cwd))
        assert result.exit_code == exit_code, result
        return result

    def install(self, **options):
        return self.run_powershell("-File", "install.ps1", **options)

    def list_installed_files(self):
        return sorted(path.name for path in self.install_directory.iterdir())


@pytest.fixture(params=SHELLS)
def installer(request, tmp_path):
    installer = PowerShellInstaller(tmp_path, request.param)
    yield installer
    if (installer.install_directory / "mcpc.exe").exists() and (installer.install_directory / "mcpc.pyz").exists():
        installer.close()


def test_launcher_passes_arguments_literally_and_uses_daemon(installer, recorder):
    assert "not on PATH" in installer.install().stdout
    assert installer.list_installed_files() == ["mcpc.exe", "mcpc.pyz"]
    installer.env["PATH"] = f"{installer.install_directory};{installer.env['PATH']}"
    installer.configure(s=recorder.entry)
    tool_arguments = {f"k{index}": text for index, text in enumerate([*SPECIAL_ARGUMENTS, "two\nlines"])}
    assignments = [f"{key}={text}" for key, text in tool_arguments.items()]
    assert installer("call", "s", "echo", "--no-check", *assignments).parse_json() == tool_arguments
    assert get_process_info(installer)["pid"] == recorder.list_pids()[0]
    installer("call", "s", "no-such-tool", exit_code=2, kind="unknown_tool")
    assert installer("doctor", "--json").parse_json()["problems"] == []

    result = installer.run_powershell("-Command", "mcpc call s echo 'text=a&b|c>%PATH%'")
    assert json.loads(result.stdout) == {"text": "a&b|c>%PATH%"}


def test_upgrade_succeeds_during_call_and_failed_upgrade_keeps_install(installer, recorder):
    installer.install()
    installer.configure(s=recorder.entry)
    installer.start("call", "s", "echo", "sleep:=300", "--no-check")
    wait_until(recorder.list_calls, 60)
    source_path = installer.cwd / "mcpc.py"
    source_path.write_bytes(source_path.read_bytes().replace(b'__version__ = "', b'__version__ = "9'))
    installer.install()
    assert installer("version").stdout.startswith("mcpc 9")

    source_path.write_text("raise SystemExit(1)")
    assert "nothing was installed" in installer.install(exit_code=1).stderr
    assert installer("version").stdout.startswith("mcpc 9")
    assert installer.list_installed_files() == ["mcpc.exe", "mcpc.pyz"]


def test_other_program_named_mcpc_is_not_replaced(installer):
    installer.install_directory.mkdir()
    (installer.install_directory / "mcpc.cmd").write_text("@node other.js %*")
    stderr = installer.install(exit_code=1).stderr
    assert stderr.startswith("error: ")
    assert "mcpc.cmd' is another program" in stderr
    assert installer.list_installed_files() == ["mcpc.cmd"]


def test_virtual_environment_resolves_to_base_interpreter(installer, recorder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", installer.cwd / "venv"], check=True)
    installer.install(MCPC_PYTHON=str(installer.cwd / "venv" / "Scripts" / "python.exe"))
    shutil.rmtree(installer.cwd / "venv")
    installer.configure(s=recorder.entry)
    assert installer("call", "s", "echo").parse_json() == {}


def test_python_without_launcher_stub_gets_cmd_launcher(installer, recorder):
    python_directory = installer.home / "minimal python"
    ignore_unneeded_files = shutil.ignore_patterns(
        "ensurepip", "site-packages", "test", "__pycache__", "*.pdb", "include", "tcl"
    )
    # The default copy_function needs CopyFile2, which Wine lacks.
    shutil.copytree(sys.base_prefix, python_directory, ignore=ignore_unneeded_files, copy_function=shutil.copyfile)
    installer.install(MCPC_PYTHON=str(python_directory / "python.exe"))
    assert installer.list_installed_files() == ["mcpc.cmd", "mcpc.pyz"]
    installer.configure(s=recorder.entry)
    result = installer.run_powershell(
        "-Command", "& (Join-Path $env:MCPC_INSTALL_DIR mcpc.cmd) call s echo 'text=a & b' --no-daemon"
    )
    assert json.loads(result.stdout) == {"text": "a & b"}

    installer.install()
    assert installer.list_installed_files() == ["mcpc.exe", "mcpc.pyz"]


def test_python_311_is_preferred_and_older_version_is_fallback(installer):
    old_python = installer.home / "Python39" / "python.exe"
    for name, is_preferred, path in (("python3", False, old_python), ("python3.11", True, sys.executable)):
        (installer.tmp / f"{name}.cmd").write_text(f"@echo {is_preferred}::{str(path).encode().hex()}\n")
    assert f", on {sys.executable}\r\n" in installer.install(PATH=str(installer.tmp)).stdout

    (installer.tmp / "python3.11.cmd").unlink()
    assert f"does not run on {old_python};" in installer.install(exit_code=1, PATH=str(installer.tmp)).stderr


def test_python_behind_batch_shim_is_found(installer):
    # Like a shim of pyenv-win. `call` expands each % in the arguments.
    (installer.tmp / "python.bat").write_text(f'@call "{sys.executable}" %*\n')
    assert f", on {sys.executable}\r\n" in installer.install(PATH=str(installer.tmp)).stdout
