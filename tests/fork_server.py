"""Starts commands by forking a process that has already loaded mcpc, which is most of a short command's CPU time.

A forked command runs `mcpc.main` of the packed executable with its own streams, environment and working directory.
The daemon and the reaper that it starts can be forks too. Servers always start as they do for a user.
"""

import contextlib
import gc
import marshal
import os
import re
import select
import signal
import socket
import sys
import types
import warnings

# mcpc imports these on demand. The commands that are not forked show that it does import them.
PRELOADED_MODULES = """
    base64 datetime difflib encodings.idna fcntl fractions glob hashlib hmac http.client http.cookiejar http.server
    ipaddress pathlib pwd resource tempfile termios textwrap traceback urllib.parse urllib.request
""".split()
MAX_REQUEST_BYTES = 100_000
MAX_PATTERN_LENGTH = 4000
STARTUP_ENV = {"LANG": "C.UTF-8"}


def can_fork(argv, env):
    """Return whether a fork behaves as a new interpreter would, which reads these variables as it starts."""
    locale_env = {name: value for name, value in env.items() if name.startswith(("LANG", "LC_", "TZ"))}
    is_small = len(marshal.dumps((argv, env))) < MAX_REQUEST_BYTES // 2
    return is_small and locale_env == STARTUP_ENV and "greeting" not in env.get("MCPC_TIMERS", "")


class ForkServer:
    """The test process's end. It runs one command at a time."""

    def __init__(self, executable_path):
        import subprocess
        import threading

        self.executable_path = executable_path
        self.lock = threading.Lock()
        self._socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_socket:
            argv = [sys._base_executable, "-IS", __file__, executable_path]
            self._process = subprocess.Popen(argv, stdin=server_socket, env=STARTUP_ENV)

    def run(self, argv, env, cwd, stdin_bytes, timeout, forks_helpers):
        """Run a command as `subprocess.run` would. Without `stdin_bytes`, its stdin is /dev/null.

        With `forks_helpers`, its daemon and its reaper are forks, not new interpreters.
        """
        import subprocess
        import time

        pipes = [os.pipe() for _ in range(3)]
        stdin_fd, stdin_writer = pipes[0]
        if stdin_bytes is None:
            os.close(stdin_fd)
            stdin_fd = os.open(os.devnull, os.O_RDWR)
        else:
            os.write(stdin_writer, stdin_bytes)
        os.close(stdin_writer)
        child_fds = [stdin_fd, pipes[1][1], pipes[2][1]]
        umask = os.umask(0o077)
        os.umask(umask)
        socket.send_fds(self._socket, [marshal.dumps((argv, env, os.fspath(cwd), umask, forks_helpers))], child_fds)
        for fd in child_fds:
            os.close(fd)
        pid = int(self._socket.recv(32))
        outputs = {pipes[1][0]: bytearray(), pipes[2][0]: bytearray(), self._socket.fileno(): bytearray()}
        deadline = time.monotonic() + timeout
        open_fds = set(outputs)
        try:
            while open_fds:
                readable_fds = select.select(open_fds, [], [], max(0, deadline - time.monotonic()))[0]
                if not readable_fds:
                    raise subprocess.TimeoutExpired(argv, timeout)
                for fd in readable_fds:
                    chunk = os.read(fd, 1 << 16)
                    outputs[fd] += chunk
                    if not chunk or fd == self._socket.fileno():
                        open_fds.remove(fd)
        finally:
            if self._socket.fileno() in open_fds:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                self._socket.recv(32)
            os.close(pipes[1][0])
            os.close(pipes[2][0])
        stdout, stderr, exit_code = map(bytes, outputs.values())
        return subprocess.CompletedProcess(argv, int(exit_code), stdout, stderr)

    def close(self):
        self._socket.close()
        self._process.wait()


class PatternCache:
    """Compiles in the server each regular expression that two forks have used, so that later forks inherit it."""

    def __init__(self):
        self._reader, self._writer = socket.socketpair(type=socket.SOCK_DGRAM)
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._compile = re._compile
        self._reported_keys = set()
        self._compiled_patterns = {}

    def install_in_fork(self):
        self._reader.close()
        re._compile = self._get_pattern

    def _get_pattern(self, pattern, flags):
        key = (pattern, int(flags))
        if type(pattern) is not str or len(pattern) > MAX_PATTERN_LENGTH:
            return self._compile(pattern, flags)
        if key not in self._compiled_patterns:
            compiled_pattern = self._compile(pattern, flags)
            if len(self._compiled_patterns) < 2000:
                self._compiled_patterns[key] = compiled_pattern
                with contextlib.suppress(OSError):
                    self._writer.send(marshal.dumps(key))
            return compiled_pattern
        return self._compiled_patterns[key]

    def compile_reported_patterns(self):
        with contextlib.suppress(BlockingIOError), warnings.catch_warnings():
            warnings.simplefilter("error")  # a pattern that causes a warning must cause it in every fork
            while True:
                key = marshal.loads(self._reader.recv(MAX_REQUEST_BYTES))
                if key in self._reported_keys:
                    with contextlib.suppress(Warning):
                        self._compiled_patterns[key] = self._compile(*key)
                self._reported_keys.add(key)


class ForkedProcess:
    """The part of `subprocess.Popen` that mcpc uses for the reaper."""

    def __init__(self, pid, stdin):
        self.pid, self.stdin, self.returncode = pid, stdin, None

    def poll(self, wait_flags=os.WNOHANG if os.name == "posix" else 0):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, wait_flags)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def communicate(self):
        self.stdin.close()
        self.poll(0)


def set_streams(fds):
    for target_fd, fd in enumerate(fds):
        os.dup2(fd, target_fd)
    for fd in set(fds):
        os.close(fd)


def set_environment(env):
    os.environ.clear()
    os.environ.update(env)


def run_and_exit(function):
    try:
        function()
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)


def fork_reaper(argv, reaper_code):
    """Run `reaper_code` in a fork that, as after `exec`, has no other descriptor and no signal handler."""
    stdin_reader, stdin_writer = os.pipe()
    ready_reader, ready_writer = os.pipe()

    def run_reaper():
        gc.disable()
        os.setsid()
        os.chdir("/")
        signal.set_wakeup_fd(-1)
        for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_DFL)
        null_fd = os.open(os.devnull, os.O_RDWR)
        set_streams([stdin_reader, null_fd, null_fd])
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        sys.argv = ["-c", argv[-1]]
        exec(reaper_code, {})

    if not (pid := os.fork()):
        run_and_exit(run_reaper)
    os.close(stdin_reader)
    os.close(ready_writer)
    os.read(ready_reader, 1)  # EOF: the fork has closed its descriptors
    os.close(ready_reader)
    return ForkedProcess(pid, open(stdin_writer, "wb", 0))


def fork_standby_daemon(mcpc):
    """Fork before the command changes the state of `mcpc`. Return a function that starts the daemon in that fork."""
    command_socket, daemon_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def run_daemon():
        command_socket.close()
        os.setsid()
        os.chdir("/")
        null_fd = os.open(os.devnull, os.O_RDWR)
        set_streams([null_fd] * 3)
        with daemon_socket:
            request, fds, _, _ = socket.recv_fds(daemon_socket, MAX_REQUEST_BYTES, 1)
        if request:
            (mcpc.__file__, build, mcpc.DAEMON_DIRECTORY, *arguments), env = marshal.loads(request)
            mcpc.BUILD = build.encode()
            sys.argv = ["-c", *arguments]
            os.dup2(fds[0], 1)
            os.close(fds[0])
            set_environment(env)
            mcpc.main()

    def start_daemon(argv, env):
        stdout_reader, stdout_writer = os.pipe()
        with command_socket:
            request = marshal.dumps((argv[argv.index("-c") + 2 :], env))
            socket.send_fds(command_socket, [request], [stdout_writer])
        os.close(stdout_writer)
        stdin, stdout = open(os.devnull, "wb", 0), open(stdout_reader, "rb", 0)
        return types.SimpleNamespace(pid=pid, stdin=stdin, stdout=stdout, wait=lambda: 0)

    if not (pid := os.fork()):
        run_and_exit(run_daemon)
    daemon_socket.close()
    return start_daemon


def patch_helper_start(mcpc, reaper_code):
    """Make `mcpc` fork its reapers and the first daemon that it starts."""
    start_interpreter, module_code = mcpc.start_detached_process, mcpc._MODULE_CODE
    daemon_starters = []

    def start_detached_process(argv, **options):
        if mcpc._REAPER_SCRIPT in argv:
            return fork_reaper(argv, reaper_code)
        if argv[-2:] == ["daemon", "_run"] and daemon_starters:
            mcpc._MODULE_CODE = None  # the fork does not read the bytecode
            return daemon_starters.pop()(argv, options["env"])
        mcpc._MODULE_CODE = module_code
        return start_interpreter(argv, **options)

    mcpc.start_detached_process = start_detached_process
    if "MCPC_NO_DAEMON" not in os.environ:
        daemon_starters.append(fork_standby_daemon(mcpc))


def run_forked_command(mcpc, reaper_code, request, fds):
    sys.argv, env, cwd, umask, forks_helpers = marshal.loads(request)
    set_streams(fds)
    set_environment(env)
    os.chdir(cwd)
    os.umask(umask)
    if forks_helpers:
        patch_helper_start(mcpc, reaper_code)
    run_and_exit(mcpc.main)


def serve_requests(executable_path):
    sys.path.insert(0, executable_path)
    mcpc = __import__("mcpc")
    sys.path.remove(executable_path)
    for name in PRELOADED_MODULES:
        __import__(name)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork", DeprecationWarning)
    reaper_code = compile(mcpc._REAPER_SCRIPT, "<string>", "exec")
    pattern_cache = PatternCache()
    with socket.socket(fileno=os.dup(0)) as sock:
        while True:
            request, fds, _, _ = socket.recv_fds(sock, MAX_REQUEST_BYTES, 3)
            if not request:
                return
            pattern_cache.compile_reported_patterns()
            gc.freeze()
            pid = os.fork()
            if not pid:
                sock.close()
                pattern_cache.install_in_fork()
                run_forked_command(mcpc, reaper_code, request, fds)
            for fd in fds:
                os.close(fd)
            sock.send(b"%d" % pid)
            sock.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    serve_requests(sys.argv[1])
