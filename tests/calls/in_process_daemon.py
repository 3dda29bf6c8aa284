"""Runs commands in the test process, on a `Daemon` with no socket, so that a test can patch mcpc's internals."""

import subprocess
import threading

from harness import CommandResult, wait_until

import mcpc


class InProcessDaemon:
    """A daemon that uses the environment and the directories of the `CliRunner` `cli`."""

    def __init__(self, cli):
        self._cli = cli
        self._log_lines = []
        self._daemon = mcpc.Daemon(str(cli.tmp), cli.env, None)
        self._daemon.set_log_listener(self._log_lines.append)

    def run(self, *arguments, exit_code=0, kind=None, input="", env=None):
        """Run a command and return its `CommandResult`. The parameters are those of `CliRunner.__call__`."""
        argv = ["--json", *arguments] if kind else list(arguments)
        output_by_fd = {1: b"", 2: b""}
        stdin_chunks = [input.encode()]
        exit_codes = []

        def handle_client_method(method, *method_arguments):
            if method == "write":
                fd, data = method_arguments[:2]
                output_by_fd[fd] += data
            if method == "read_stdin":
                return stdin_chunks.pop() if stdin_chunks else b""
            return "nothing" if method == "peek_stdin" else None

        def execute_command():
            exit_codes.append(mcpc.execute_command_line(invocation, self._daemon, self._daemon.pool))

        command_env = {**self._cli.env, **(env or {})}
        del command_env["MCPC_NO_DAEMON"]
        client_io = mcpc.ClientProcessProxy(handle_client_method)
        invocation = mcpc.Invocation(argv, str(self._cli.cwd), command_env, client_io=client_io)
        command_thread = threading.Thread(target=execute_command)
        command_thread.start()
        command_thread.join(20)
        invocation.cancel_event.set()
        assert exit_codes, f"{argv} did not exit within 20 s; output by file descriptor: {output_by_fd}"
        result = CommandResult(subprocess.CompletedProcess(argv, exit_codes[0], output_by_fd[1], output_by_fd[2]))
        assert exit_code is None or result.exit_code == exit_code, result
        if kind:
            result.assert_error_kind(kind)
        return result

    def detach_call(self, *arguments):
        """Run `arguments` with --detach, and return the call id."""
        return self.run(*arguments, "--detach").stdout.strip()

    def create_unread_result(self, *arguments):
        """Detach a call, wait until the store has its result and has applied its limits, and return the call id."""
        call_id = self.detach_call(*arguments)
        wait_until(lambda: self._daemon.call_store.get_call(call_id).size_bytes)
        self._daemon.call_store.evict_results()
        return call_id

    def get_log(self):
        return "\n".join(self._log_lines)

    def close(self):
        self._daemon.pool.close("the test has ended")
