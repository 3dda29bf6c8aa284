"""Helpers for notification tests: a config entry for notifying.py, and a running `mcpc watch`."""

import signal

from harness import build_mock_entry, wait_until


def build_notifying_entry(era="legacy", *fault, **entry_keys):
    return {**build_mock_entry("notifying.py", era, *fault), **entry_keys}


def get_entry_argv(entry):
    return [entry["command"], *entry["args"]]


class Watch:
    """A running `mcpc watch` that has subscribed. Its output goes to files, so that a missing flush is detected."""

    def __init__(self, cli, *arguments):
        index = len(list(cli.tmp.glob("watch-*.out")))
        self._stdout_path, self._stderr_path = (cli.tmp / f"watch-{index}.{extension}" for extension in ("out", "err"))
        with self._stdout_path.open("wb") as stdout, self._stderr_path.open("wb") as stderr:
            self.process = cli.start("watch", *arguments, stdout=stdout, stderr=stderr)
        self.wait_for_stderr("watching")

    @property
    def stdout_lines(self):
        return self._stdout_path.read_text().split("\n")[:-1]

    @property
    def stderr(self):
        return self._stderr_path.read_text()

    def wait_for_stderr(self, text):
        wait_until(lambda: text in self.stderr or self.process.poll() is not None, 60)
        assert text in self.stderr

    def wait_for_line(self, text):
        return wait_until(lambda: next((line for line in self.stdout_lines if text in line), None), 60)

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(30)
