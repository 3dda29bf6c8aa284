"""Helpers for the Windows tests, which run both on Windows and under Wine."""

import _winapi
import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import ROOT

IS_WINE = hasattr(ctypes.windll.ntdll, "wine_get_version")
NODE = shutil.which("node")
PACKAGE_DIRECTORY = ROOT / ".interop" / "node_modules" / "@modelcontextprotocol"
UNICODE_TEXT = "naïve Ωmega 日本語 🙂"
# Each argument has a special meaning to cmd.exe, or to the C runtime's command-line parser.
SPECIAL_ARGUMENTS = [
    *("two words", "", "a&b", "a|b", "a>b", "(a)", "a^b", "%PATH%", "100%", "!PATH!", "a,b;c=d"),
    *('say "hi"', '"&echo injected&"', "C:\\dir\\", "C:\\two words\\", 'a\\"b', UNICODE_TEXT),
]
# Wine's cmd.exe expands the arguments of a .cmd file a second time. The cmd.exe of Windows does not.
SPECIAL_CMD_ARGUMENTS = [argument for argument in SPECIAL_ARGUMENTS if not (IS_WINE and "%" in argument)]


def get_server_script(package_name):
    return PACKAGE_DIRECTORY / package_name / "dist" / "index.js"


def build_node_entry(package_name, *arguments):
    return {"command": "node", "args": [str(get_server_script(package_name)), *map(str, arguments)]}


def is_running(pid):
    try:
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
    except OSError:
        return False
    try:
        return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
    finally:
        _winapi.CloseHandle(handle)


def get_process_info(cli, server_name="s"):
    """Return the pid, cwd, env and argv of the `Recorder` that is configured as `server_name`."""
    return cli("call", server_name, "echo", "whoami:=true", "--no-check").parse_json()


def get_daemon_file_path(cli, name):
    return Path(cli.list_daemon_directories()[0], name)


def read_daemon_pid(cli):
    return int(get_daemon_file_path(cli, "pid").read_text())


def run_with_console(argv, **options):
    """Run `argv` with a hidden console. Capture its output in files, because Wine's desktop keeps pipes open."""
    with tempfile.TemporaryFile() as stdout_file, tempfile.TemporaryFile() as stderr_file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout_file, "stderr": stderr_file}
        result = subprocess.run(argv, creationflags=subprocess.CREATE_NO_WINDOW, timeout=180, **streams, **options)
        stdout_file.seek(0)
        stderr_file.seek(0)
        result.stdout = stdout_file.read()
        result.stderr = stderr_file.read()
    return result
