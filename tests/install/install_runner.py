"""Builds and serves a release, and runs installers in a temporary home directory."""

import functools
import hashlib
import http.server
import os
import shutil
import subprocess
import threading

from harness import ROOT, SOURCE, CliRunner, CommandResult

TOOLS_DIRECTORY = ROOT / ".interop" / "tools"
PWSH = TOOLS_DIRECTORY / "main" / "bin" / "pwsh"
OLD_PYTHONS = [TOOLS_DIRECTORY / name / "bin" / "python" for name in ("python2.7", "python3.8")]
PYTHON_39 = TOOLS_DIRECTORY / "python3.9" / "bin" / "python3.9"
REQUIRED_UTILITIES = ("cp", "dirname", "grep", "mkdir", "mktemp", "mv", "rm", "sed", "uname")
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
SYSTEM_PYTHON = shutil.which("python3", path=SYSTEM_PATH)  # executable by every user


def build_release(directory, *make_arguments, **options):
    """Run `make dist` on a copy of the sources, and return the release directory."""
    directory.mkdir()
    for source in (SOURCE, ROOT / "Makefile", ROOT / "install.sh", ROOT / "install.ps1"):
        shutil.copy(source, directory)
    subprocess.run(["make", "-s", "dist", *make_arguments], cwd=directory, check=True, **options)
    return directory / "dist" / "release"


def create_path_directory(runner, **executables):
    """Return a directory for PATH that contains only `executables`, which maps a link name to its target."""
    directory = runner.home / "executables"
    directory.mkdir()
    for name, target in executables.items():
        (directory / name).symlink_to(shutil.which(target, path=SYSTEM_PATH))
    return directory


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


class ReleaseServer:
    """Serves the release in `directory` over HTTP on the loopback interface."""

    def __init__(self, directory):
        self.directory = directory
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def patch_source(self, old_bytes, new_bytes):
        """Replace the first `old_bytes` in mcpc.py with `new_bytes`, and update SHA256SUMS."""
        source = (self.directory / "mcpc.py").read_bytes()
        assert old_bytes in source
        source = source.replace(old_bytes, new_bytes, 1)
        (self.directory / "mcpc.py").write_bytes(source)
        (self.directory / "SHA256SUMS").write_text(f"{hashlib.sha256(source).hexdigest()}  mcpc.py\n")


class InstallRunner(CliRunner):
    """Runs the mcpc in `install_directory`, which is initially absent."""

    def __init__(self, directory):
        super().__init__([], directory, use_daemon=True)
        self.install_directory = self.home / ".local" / "bin"
        self._user_options = {}
        self.env.update(PATH=SYSTEM_PATH, POWERSHELL_TELEMETRY_OPTOUT="1", POWERSHELL_UPDATECHECK="Off")
        (self.cwd / "note.txt").write_text("it works")

    @property
    def install_directory(self):
        return self.executable.parent

    @install_directory.setter
    def install_directory(self, directory):
        self.executable = directory / "mcpc"
        self.mcpc_command = [str(self.executable)]

    def drop_root_privileges(self):
        if os.geteuid() == 0:
            self._user_options = {"user": 65534, "group": 65534, "extra_groups": []}
            for path in (self.home.parent, *self.home.parent.rglob("*")):
                os.lchown(path, 65534, 65534)

    def _build_process_options(self, env, cwd):
        return {**super()._build_process_options(env, cwd), **self._user_options}

    def run_command(self, *argv, exit_code=0, input=b"", **env):
        options = self._build_process_options(env, None)
        result = CommandResult(
            subprocess.run([*map(str, argv)], input=input, capture_output=True, timeout=120, **options)
        )
        assert exit_code is None or result.exit_code == exit_code, result
        return result

    def assert_call_succeeds(self):
        """Assert that the installed executable works as the client, the daemon and the server of one call."""
        self.configure(files={"command": self.executable, "args": ["serve", self.cwd]})
        result = self("call", "files", "run_command", "command=cat note.txt", env={"PATH": SYSTEM_PATH})
        assert result.stdout.startswith("it works")
        assert "files" in self("session", "list").stdout

    def list_installed_files(self):
        return sorted(path.name for path in self.install_directory.iterdir())

    def close(self):
        if any(self.home.glob(".local/state/mcpc/run*/socket")):
            super().close()
