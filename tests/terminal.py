"""Runs mcpc on a real pseudo-terminal."""

import fcntl
import os
import pty
import re
import select
import struct
import sys
import termios
import time

# The child leads its own session, so opening the terminal by name makes it the controlling one.
ATTACH_TERMINAL_SCRIPT = (
    "import os, sys; os.close(os.open(os.ttyname(0), os.O_RDWR)); os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, cli, *arguments, env=None, cwd=None):
        self._fd, child_fd = pty.openpty()
        fcntl.ioctl(child_fd, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        original_command, cli.mcpc_command = (
            cli.mcpc_command,
            [sys.executable, "-ISc", ATTACH_TERMINAL_SCRIPT, *cli.mcpc_command],
        )
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), child_fd)
        self.process = cli.start(*arguments, env={"TERM": "xterm", **(env or {})}, cwd=cwd, **streams)
        cli.mcpc_command = original_command
        os.close(child_fd)
        self.raw_output = b""
        self._search_offset = 0

    @property
    def text(self):
        """All output so far, without escape sequences."""
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\r", "", self.raw_output.decode(errors="replace"))

    def _read(self, deadline):
        """Append available output to `raw_output`. Return False once the child has closed the terminal."""
        assert time.monotonic() < deadline, f"timed out; the screen shows:\n{self.text}"
        was_running = self.process.poll() is None  # checked first: it may write and exit just after `select`
        if not select.select([self._fd], [], [], 0.1)[0]:
            return was_running
        try:
            chunk = os.read(self._fd, 65536)
        except OSError:
            return False
        self.raw_output += chunk
        return bool(chunk)

    def expect(self, pattern, timeout=30):
        """Wait for the regular expression `pattern` in the output after the previous match. Return the match."""
        deadline = time.monotonic() + timeout
        while not (match := re.compile(pattern).search(self.text, self._search_offset)):
            assert self._read(deadline), f"process exited without printing {pattern!r}; the screen shows:\n{self.text}"
        self._search_offset = match.end()
        return match

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def finish(self, timeout=30):
        """Wait for the process to exit, and return its exit code."""
        deadline = time.monotonic() + timeout
        while self._read(deadline):
            pass
        exit_code = self.process.wait(timeout)
        os.close(self._fd)
        return exit_code
