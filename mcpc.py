#!/usr/bin/env python3
"""mcpc: use any MCP server from a shell, or from Python with `from mcpc import Client`.

Each section has one job and uses only the sections above it.

 1. Relay            hands a command to a running daemon, and acts for it in the caller's process
 2. Basics           errors, limits, `Invocation`, `Context`, small helpers
 3. Platform         private files, locks, command lines and process trees on Unix and Windows
 4. Config           JSON5, dialects, variables and trust; yields frozen `ServerSpec`s
 5. Schemas          signatures, examples, typing and checking of arguments; no I/O
 6. Access           `AccessPolicy`: the commands, servers, tools, arguments and paths that a command may use
 7. Wire             JSON-RPC, the SSE reader, the headers of the modern era; no I/O
 8. HTTP             connections, proxies, TLS, redirects
 9. OAuth            discovery, grants, the token store
10. Local processes  named paths, file snapshots, the write lock and exit markers of local servers
11. Transports       stdio, Streamable HTTP and HTTP+SSE behind one interface
12. Connections      JSON-RPC over a transport, era detection, connecting on demand
13. Calls            a call as a record; `advance`, the one policy for sending again; its runner
14. Catalogs         what a server lists, the one cache of tools, search
15. Sessions         which instance of a server serves a command; discovery in the background
16. Broker           checks before a call and masking after it; calls that outlive their command
17. Library          `Client`
18. Rendering        results and listings as text
19. Daemon           lock, socket, idle exit; runs the handler that it is given
20. Command server   `mcpc serve`
21. Command line     flags, questions, arguments, printing; the context of one command
22. Commands         one function for each
23. Prompt           the interactive prompt
24. Main             help, completion, packing, the table of commands, `main`

Three rules hold throughout. A `tools/call` that may have arrived is never sent again. The
environment, the folder and the streams come from an `Invocation`, because the same code runs in
the caller and in the daemon. Errors are raised where the cause is known and printed by `report`.
"""

# ==================================================================================================
# 1. Relay
# ==================================================================================================
# A warm call runs this section and no other, so it imports only what costs next to nothing.

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import marshal
import sys
import time

# A Python too old for `:=` fails at the next line and prints it, so the line carries the message too.
if (_python := sys.version_info) < (3, 9):  # mcpc needs Python 3.9 or later
    sys.exit("mcpc needs Python 3.9 or later")

TYPE_CHECKING = False
if TYPE_CHECKING:
    import hashlib
    import http.client
    import os
    import ssl
    import urllib.parse
    from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
    from typing import IO, Any, NamedTuple, NoReturn, TypedDict, TypeVar

    Greeting = tuple[str, "Link | None"]

__version__ = "2.0.0"

WINDOWS = sys.platform == "win32"
CHUNK = 1 << 16
# As in the module `stat`.
S_IFMT = 0o170000
S_IFREG = 0o100000
S_IFDIR = 0o040000
S_IFCHR = 0o020000
S_IFIFO = 0o010000
DEFAULT_GREETING = 2.5  # seconds
INTERRUPTED_EXIT_CODE = 130
NO_TIMEOUT = float("inf")
MIN_HANDSHAKE_TIMEOUT = 1.0  # seconds, however little of -t remains
# The greeting by which any build may reach the open calls of another. Its number changes with the frames or `Caller`.
OPEN_CALLS_VERB = b"visit1"
JSON_FLAGS = {"--json", "--raw", "-r"}
SOCKET_FAMILY = getattr(_socket, "AF_INET" if WINDOWS else "AF_UNIX")
# The variables in which agent harnesses identify their sessions.
AGENT_ID_VARIABLES = (
    "CLAUDE_CODE_SESSION_ID CODEX_THREAD_ID CURSOR_CONVERSATION_ID COPILOT_AGENT_SESSION_ID OPENCODE_SESSION_ID "
    "AMP_CURRENT_THREAD_ID AGENT_SESSION_ID KIRO_SESSION_ID QWEN_CODE_SESSION_ID ANTIGRAVITY_CONVERSATION_ID"
).split()
# The variables by which harnesses identify themselves. The text before the first underscore names the harness.
HARNESS_VARIABLES = (
    "CLAUDECODE CODEX_CI CODEX_SANDBOX CODEX_SANDBOX_NETWORK_DISABLED GEMINI_CLI CURSOR_AGENT OPENCODE COPILOT_CLI "
    "COPILOT_AGENT CLINE_ACTIVE ROO_ACTIVE GOOSE_TERMINAL QWEN_CODE ANTIGRAVITY_AGENT AI_AGENT"
).split()
_CAPABILITY_SETS = (b"CapInh", b"CapPrm", b"CapEff", b"CapBnd", b"CapAmb")
_FILTERS = (b"NoNewPrivs", b"Seccomp", b"Seccomp_filters")
_FOLDERS = {
    "config": (".config", "APPDATA"),
    "data": (".local/share", "LOCALAPPDATA"),
    "state": (".local/state", "LOCALAPPDATA"),
    "cache": (".cache", "LOCALAPPDATA"),
}


# ---- The process and its surroundings ------------------------------------------------------------


class LazyModule:
    """Stands for a module, which is imported only when a name that is not `at_hand` is wanted."""

    def __init__(self, name: str, at_hand: Mapping[str, object] | None = None) -> None:
        vars(self).update(at_hand or {}, _name=name)

    def __getattr__(self, name: str) -> Any:
        __import__(self._name)
        return getattr(sys.modules[self._name], name)


if not TYPE_CHECKING:
    # `os` costs a sixth of a start, so a warm call keeps to its built-in half: no os.path, no os.environ.
    _system = sys.modules["nt" if WINDOWS else "posix"]
    _built_in = {name: value for name, value in vars(_system).items() if name != "environ"}
    os = sys.modules.get("os") or LazyModule("os", _built_in)


def environment() -> dict[str, str]:
    if "os" in sys.modules or WINDOWS:
        return dict(os.environ)
    encoding = sys.getfilesystemencoding()
    return {
        name.decode(encoding, "surrogateescape"): value.decode(encoding, "surrogateescape")
        for name, value in sys.modules["posix"].environ.items()
    }


def greeting_seconds() -> float:
    """How long a daemon may take to greet. It is the one timer that the relay reads, since `Timers` is not loaded."""
    setting = environment().get("MCPC_TIMERS", "").partition("greeting=")[2]
    try:
        seconds = float(setting.replace(",", " ").partition(" ")[0])
    except ValueError:  # none is given, or else `Timers.of` will report it
        return DEFAULT_GREETING
    return seconds if 0 < seconds < 1e6 else DEFAULT_GREETING


GREETING_SECONDS = greeting_seconds()


def join_path(folder: str, *names: str) -> str:
    """`os.path.join`, for plain names."""
    return os.path.join(folder, *names) if WINDOWS else "/".join((folder.rstrip("/"), *names))


def home_folder(env: Mapping[str, str]) -> str:
    return env.get("USERPROFILE" if WINDOWS else "HOME") or os.path.expanduser("~")


def user_folder(env: Mapping[str, str], kind: str) -> str:
    """The folder under which programs keep a user's config, data, state or cache."""
    below_home, on_windows = _FOLDERS[kind]
    chosen = env.get(f"XDG_{kind.upper()}_HOME", "")
    if chosen.startswith("/") or (WINDOWS and os.path.isabs(chosen)):
        return chosen
    if WINDOWS and env.get(on_windows):
        return env[on_windows]
    return join_path(home_folder(env), below_home)


def list_project_directories(cwd: str, env: Mapping[str, str]) -> list[str]:
    """Return `cwd` and its ancestors within its repository, nearest first. The last is the project root.

    A repository at HOME (dotfiles) or at /tmp (sandboxes create one) is not the project of its subdirectories.
    """
    directories = [cwd]
    while not os.path.exists(os.path.join(directories[-1], ".git")):
        parent = os.path.dirname(directories[-1])
        if parent == directories[-1]:
            return [cwd]
        directories.append(parent)
    home = home_folder(env)
    is_home = os.path.exists(home) and os.path.samefile(directories[-1], home)
    return [cwd] if is_home or directories[-1] == "/tmp" else directories


def identify_agent(env: Mapping[str, str]) -> str:
    """Return an id for the agent that runs the command: from its session ids, else its harness; "" for no agent."""
    session_ids = [env[name] for name in AGENT_ID_VARIABLES if env.get(name)]  # an inner harness inherits the outer's
    if session_ids:
        return f"agent {short_hash(ascii(session_ids).encode())}"
    for name in HARNESS_VARIABLES:
        if env.get(name):
            return f"harness {name.partition('_')[0]}"
    return ""


_SECRET_NAME = (
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|TOKEN(?!IZ)|AUTH(?!OR(?!IZ))|^(BW|OP)_SESSION"
    r"|(KEYS?|(^|_)(PG|DB)?(PASS|PWD?)|(^|_)(PIN|PAT|JWT|SIG|SIGNATURE))(_|\d|$)"
)


def is_secret_name(name: str) -> bool:
    """Return whether a variable, header, URL parameter or argument called `name` may hold a credential."""
    import re

    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).upper()
    return name != "PWD" and bool(re.search(_SECRET_NAME, words))


def is_likely_secret(name: str, value: str) -> bool:
    """Like `is_secret_name`, for data that nobody declared: `key=Enter` and `AUTH_MODE=basic` are no secrets."""
    is_identifier = value.replace("_", "").isalpha() and len(value) < 16
    explicit_words = ("SECRET", "PASS", "PWD", "TOKEN", "API", "AUTHORIZ", "CREDENTIAL", "PRIVATE", "COOKIE", "JWT")
    has_explicit_name = any(word in name.upper() for word in explicit_words)
    return is_secret_name(name) and (has_explicit_name or not is_identifier)


def terminal_id() -> int:
    """A number that all commands of one terminal share, redirected or not; 0 outside any."""
    if sys.platform == "win32":
        return 0
    try:
        if not any(map(os.isatty, range(3))):
            os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return 0
    return os.getsid(0)


def resource_limits() -> list[tuple[int, tuple[int, int]]]:
    if sys.platform == "win32":
        return []
    import resource

    kinds = sorted({number for name, number in vars(resource).items() if name.startswith("RLIMIT_")})
    return [(kind, resource.getrlimit(kind)) for kind in kinds]


def read_proc(path: str) -> bytes:
    fd = os.open(f"/proc/{path}", os.O_RDONLY)
    try:
        return os.read(fd, CHUNK)
    finally:
        os.close(fd)


def status_fields(process: str, *names: bytes) -> list[bytes]:
    """The values of some lines of /proc/PID/status."""
    status = read_proc(f"{process}/status")
    values = []
    for name in names:
        after_name = status.partition(b"\n%b:" % name)[2]
        values.append(after_name.partition(b"\n")[0].strip())
    return values


def read_security_labels(process: str) -> list[bytes]:
    """Return a process's SELinux or AppArmor label. AppArmor has its own file where security modules are stacked."""
    labels = []
    for name in ("current", "apparmor/current"):
        try:
            labels.append(read_proc(f"{process}/attr/{name}"))
        except OSError:  # no such module is active
            labels.append(b"")
    return labels


def confinement(process: str = "self") -> tuple[object, ...]:
    """What the system shows of a process's sandbox, or of its having none. Raises OSError if it shows nothing."""
    if sys.platform == "darwin":
        import ctypes

        pid = os.getpid() if process == "self" else int(process)
        return (ctypes.CDLL("/usr/lib/system/libsystem_sandbox.dylib").sandbox_check(pid, None, 0),)
    if sys.platform != "linux":
        return ()
    root = os.stat(f"/proc/{process}/root")
    namespaces = [os.readlink(f"/proc/{process}/ns/{kind}") for kind in ("mnt", "net", "pid", "user")]
    credentials = status_fields(process, b"Uid", b"Gid", b"Groups", *_CAPABILITY_SETS, *_FILTERS)
    return root.st_dev, root.st_ino, *namespaces, *read_security_labels(process), *credentials


def is_inexact(sandbox: tuple[object, ...]) -> bool:
    """Whether two processes that look alike may yet differ: in a macOS profile, Landlock or a seccomp filter."""
    if sys.platform != "linux" or not sandbox:
        return any(sandbox)
    filters = list(sandbox[-len(_FILTERS) :])
    no_new_privs, seccomp, _ = filters
    if no_new_privs == b"0" and seccomp == b"0":
        return False
    try:  # a container gives all its processes the same
        return filters != status_fields("1", *_FILTERS)
    except OSError:
        return True


# ---- Finding the daemon --------------------------------------------------------------------------


def daemon_folders(env: Mapping[str, str], sandbox: tuple[object, ...] | None = None) -> list[str]:
    """Return the candidate directories of this process's daemon. The last serves a long or read-only home.

    Each name ends in a hash of the hard resource limits, which a daemon could not raise for its servers.
    """
    if sandbox is None:
        try:
            sandbox = confinement()
        except OSError:  # without /proc, confinements cannot be compared
            return []
    identity: list[object] = [sandbox, INSTALL_ID, get_host_name()]
    if is_inexact(sandbox):
        identity += [list_project_directories(os.getcwd(), env)[-1], identify_agent(env) or terminal_id()]
    prefix = join_path(user_folder(env, "state"), "mcpc", f"run-{short_hash(ascii(identity).encode())}")
    hard_limits = [hard for _, (_, hard) in resource_limits()]
    suffix = "-" + short_hash(ascii(hard_limits).encode())[-6:]
    if sys.platform == "win32":
        return [prefix + suffix]
    path = prefix.encode(errors="surrogateescape")
    fallback = f"/tmp/mcpc-{os.getuid()}-{short_hash(path)}{suffix}"
    return [prefix + suffix, fallback] if len(path) < 81 else [fallback]  # a socket path holds about 100 bytes


def get_host_name() -> str:
    """Distinguish machines and containers that share a home. On macOS the name changes with the network."""
    if sys.platform != "linux":
        return ""
    return os.uname().nodename


def short_hash(data: bytes) -> str:
    return f"{int.from_bytes(data, 'big') % (2**48 - 59):x}"


def is_private(folder: str) -> bool:
    status = os.lstat(folder)
    if sys.platform == "win32":
        return True  # the profile's access list admits its owner alone
    return status.st_uid == os.getuid() and status.st_mode & (S_IFMT | 0o777) == S_IFDIR | 0o700


def program_path() -> str:
    """The file that holds this code: the script or the zipapp."""
    return os.path.abspath(getattr(getattr(__spec__, "loader", None), "archive", __file__))


def exit_now(code: int) -> NoReturn:
    """Exit at once. Nothing is buffered, and an orderly shutdown would cost milliseconds."""
    if "atexit" in sys.modules:  # coverage tools save their data there
        sys.modules["atexit"]._run_exitfuncs()
    if code == INTERRUPTED_EXIT_CODE and not WINDOWS:  # a shell stops its script only if the command dies of SIGINT
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        _signal.raise_signal(_signal.SIGINT)
    os._exit(code)


def file_id(file: str | int) -> bytes:
    status = os.stat(file)
    return b"%x-%x-%x-%x" % (sys.hexversion, status.st_ino, status.st_size, status.st_mtime_ns)


# Tells this program from any other. A launcher gives it, or the open file that the code was read from.
BUILD: bytes = globals().get("BUILD") or file_id(
    globals()["PROGRAM_FD"] if "PROGRAM_FD" in globals() else program_path()
)


def identify_install() -> str:
    """Return an id that an upgrade in place keeps, and that differs for another path or another Python."""
    descriptor = globals().get("PROGRAM_FD")  # asking the kernel for its path avoids the import of os.path
    if descriptor is not None and sys.platform == "linux":
        try:
            path = os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")
        except OSError:
            path = os.path.realpath(program_path())
    elif descriptor is not None and sys.platform == "darwin":
        import fcntl

        path = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0").decode(errors="surrogateescape")
    else:
        path = os.path.realpath(program_path())
    return f"{path} {sys.base_prefix} {sys.version_info[1]}"


INSTALL_ID: str = globals().get("INSTALL_ID") or identify_install()


class Link:
    """Length-prefixed frames between a caller and the daemon."""

    def __init__(self, sock: _socket.socket, folder: str = "") -> None:
        self.sock = sock
        self.folder = folder  # the daemon's, at the caller's end
        self._buffer = bytearray()
        self._sending = _thread.allocate_lock()
        if WINDOWS:
            sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)

    def send_bytes(self, data: bytes) -> None:
        with self._sending:
            self.sock.sendall(len(data).to_bytes(4, "big") + data)

    def receive_bytes(self, limit: int = 1 << 30) -> bytearray:
        self._fill(4)
        size = int.from_bytes(self._buffer[:4], "big")
        if size > limit:
            raise ConnectionResetError("the other end sent no frame")
        self._fill(4 + size)
        frame = self._buffer[4 : 4 + size]
        del self._buffer[: 4 + size]
        return frame

    def _fill(self, size: int) -> None:
        """Read until the buffer has so many bytes."""
        while len(self._buffer) < size:
            if WINDOWS:
                self._await_bytes()
            chunk = self.sock.recv(CHUNK)
            if not chunk:
                raise ConnectionResetError("the other end left")
            self._buffer += chunk

    def _await_bytes(self) -> None:
        """Wait in short steps, since on Windows Ctrl-C is heard only between waits."""
        from select import select

        seconds = self.sock.gettimeout()
        if not seconds:
            return
        for _ in range(max(1, int(seconds * 10))):
            readable = select([self.sock], [], [], 0.1)[0]
            if readable:
                return
        raise _socket.timeout

    def send(self, *values: object) -> None:
        self.send_bytes(marshal.dumps(values, 4))  # type: ignore[arg-type]

    def receive(self) -> Any:
        return marshal.loads(self.receive_bytes())


def cpu_seconds(pid: int) -> float:
    if sys.platform == "win32":
        import ctypes

        kernel = ctypes.windll.kernel32
        times = (ctypes.c_uint64 * 4)()
        handle = kernel.OpenProcess(0x1000, False, pid)  # PROCESS_QUERY_LIMITED_INFORMATION
        kernel.GetProcessTimes(handle, *(ctypes.byref(times, 8 * n) for n in range(4)))
        kernel.CloseHandle(handle)
        return float(times[2] + times[3]) / 1e7
    if sys.platform == "linux":
        fields = read_proc(f"{pid}/stat").rpartition(b")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    import subprocess

    output = subprocess.run(["/bin/ps", "-o", "time=", "-p", str(pid)], capture_output=True, close_fds=False).stdout
    minutes, _, seconds = output.rpartition(b":")
    return 60 * float(minutes) + float(seconds)


def is_using_cpu(folder: str) -> bool:
    """Whether a daemon that does not answer is using the processor, as for a huge result."""
    try:
        with open(os.path.join(folder, "pid")) as file:
            pid = int(file.read())
        before = cpu_seconds(pid)
        time.sleep(0.5)
        return cpu_seconds(pid) - before > 0.015
    except (OSError, ValueError):
        return False


class DaemonTimeout(Exception):
    """The daemon did not respond to a handshake within the command's -t."""


class WaitBudget:
    """The `timeout` that consecutive waits for the daemon share, and the seconds that they have used."""

    def __init__(self, timeout: float = NO_TIMEOUT, elapsed: float = 0.0) -> None:
        self.timeout = timeout
        self.elapsed = elapsed


def parse_daemon_timeout(argv: Sequence[str]) -> float:
    """Return the value of -t as a bound on the wait for the daemon, of at least a second. Flags are not parsed yet."""
    timeout = NO_TIMEOUT
    for previous, argument in zip(("", *argv), argv):
        if argument == "--":
            break
        if previous in ("-t", "--timeout") or argument.startswith(("-t", "--timeout=")):
            try:
                timeout = max(1.0, float(argument.removeprefix("--timeout").removeprefix("-t").lstrip("=")) or 3600)
            except ValueError:  # the flag itself, or a value that the parser will report
                pass
    return timeout


def greet(
    env: Mapping[str, str],
    verb: bytes = b"run",
    sandbox: tuple[object, ...] | None = None,
    budget: WaitBudget | None = None,
) -> Greeting:
    """Reach the daemon. The state is "ready" (with a link), "other" build, "unlike", "hung" or "absent"."""
    for folder in daemon_folders(env, sandbox):
        state, link = greet_at(folder, "socket", verb, budget)
        if state != "absent":
            return state, link
    return "absent", None


def greet_at(folder: str, name: str, verb: bytes, budget: WaitBudget | None = None) -> Greeting:
    """The greeting is plain bytes that every build understands. Raise DaemonTimeout if `budget` is exhausted."""
    sock = None
    state = "absent"
    try:
        if is_private(folder):
            sock = _socket.socket(SOCKET_FAMILY)  # which a sandbox may refuse
            ours, theirs = connect_daemon(sock, join_path(folder, name))
            link = Link(sock, folder)
            link.send_bytes(b" ".join((ours, verb, BUILD)))
            secret, _, word = await_greeting(link, folder, verb, budget or WaitBudget()).partition(b" ")
            if secret == theirs and word == b"ready":
                return "ready", link
            if secret == theirs:
                state = word.decode()
    except (_socket.timeout, BlockingIOError):
        state = "hung"
    except (OSError, ValueError):
        pass
    if sock:
        sock.close()
    return state, None


def connect_daemon(sock: _socket.socket, address: str) -> tuple[bytes, bytes]:
    """Gives the secret that each end must show. Only Windows has any: there all users can reach the port."""
    if not WINDOWS:
        sock.settimeout(GREETING_SECONDS)
        sock.connect(address)
        return b"-", b"-"
    with open(address, "rb") as file:
        port, ours, theirs = file.read().split()
    sock.settimeout(0.3)  # a closed port takes two seconds to say so
    if sock.connect_ex(("127.0.0.1", int(port))):
        raise ConnectionRefusedError
    sock.settimeout(GREETING_SECONDS)
    return ours, theirs


def await_greeting(link: Link, folder: str, verb: bytes, budget: WaitBudget) -> bytearray:
    deadline = time.monotonic() + max(MIN_HANDSHAKE_TIMEOUT, budget.timeout - budget.elapsed)
    while True:
        start_time = time.monotonic()
        link.sock.settimeout(max(0.1, min(GREETING_SECONDS, deadline - time.monotonic())))
        try:
            return link.receive_bytes(256)
        except _socket.timeout:
            if time.monotonic() >= deadline:
                raise DaemonTimeout(f"the daemon did not respond within {budget.timeout:g} s (-t)") from None
            if verb == b"stop" or not is_using_cpu(folder):
                link.sock.settimeout(0.1)  # its work may have ended this instant
                return link.receive_bytes(256)
        finally:
            budget.elapsed += time.monotonic() - start_time


# ---- Acting for the daemon -----------------------------------------------------------------------


class Caller:
    """All that a command does to the process that the user started: streams, files, browser."""

    def __init__(self) -> None:
        self.complete: Callable[[str], list[str]] = lambda line: []
        self.prompting = False  # at the prompt, Ctrl-C ends a call and not the program
        self.wait_budget = WaitBudget()  # `hand_over` sets its timeout
        self._files: dict[str, bytes] = {}

    def describe(self) -> tuple[Any, ...]:
        """The first arguments of an `Invocation`."""
        terminals = tuple(self._is_terminal(fd) for fd in range(3))
        columns = os.get_terminal_size(1).columns if terminals[1] else 0
        umask = os.umask(0o077)  # it cannot be read without being set
        os.umask(umask)
        cwd = os.getcwd()
        real = os.path.realpath(cwd) if WINDOWS else cwd
        if real.lower() == cwd.lower():
            cwd = real  # in the case that it has on disk, however it was typed
        return sys.argv[1:], cwd, environment(), terminals, columns, umask, terminal_id(), resource_limits()

    def _is_terminal(self, fd: int) -> bool:
        if sys.platform == "win32" and os.isatty(fd):  # true of NUL as well as of a console
            import ctypes
            import msvcrt

            handle = ctypes.c_void_p(msvcrt.get_osfhandle(fd))
            mode = ctypes.c_ulong()
            return bool(ctypes.windll.kernel32.GetConsoleMode(handle, ctypes.byref(mode)))
        return os.isatty(fd)

    def write(self, fd: int, data: bytes, exit_if_closed: int | None = None) -> None:
        """Write to stdout or stderr. What a closed pipe will not take is dropped, unless an exit code is given."""
        stream = sys.stdout if fd == 1 else sys.stderr
        rest = memoryview(data if stream else b"")
        try:
            while rest:
                written = getattr(stream.buffer, "raw", stream.buffer).write(rest)
                if written is None:  # the parent gave us a non-blocking pipe, and it is full
                    time.sleep(0.001)
                rest = rest[written or 0 :]
        except OSError as error:
            is_closed = isinstance(error, BrokenPipeError) or (WINDOWS and error.errno == 22)
            if fd == 1 and not is_closed:
                self.write(2, f"mcpc: cannot write the result: {error.strerror}\n".encode())
                exit_now(1)
            if fd == 1 and exit_if_closed is not None:
                exit_now(exit_if_closed)

    def writes_to_file(self) -> bool:
        return os.fstat(1).st_mode & S_IFMT == S_IFREG

    def read(self) -> bytes:
        while sys.stdin:
            try:
                # Only the stream knows how to get UTF-8 from a Windows console.
                return sys.stdin.buffer.raw.read(CHUNK) if WINDOWS else os.read(0, CHUNK)  # type: ignore[union-attr]
            except BlockingIOError:
                time.sleep(0.005)
        return b""

    def peek_input(self, seconds: float) -> str:
        """What stdin holds: "bytes", "nothing", or "silence" from a pipe that stayed open. No byte is taken."""
        try:
            status = os.fstat(0)
            kind = status.st_mode & S_IFMT
            if kind == S_IFREG:
                return "bytes" if status.st_size > os.lseek(0, 0, 1) else "nothing"
            if kind == S_IFCHR:  # /dev/null or a terminal
                return "nothing"
            return self._peek_stream(seconds, is_pipe=kind == S_IFIFO)
        except OSError:
            return "nothing"

    def _peek_stream(self, seconds: float, is_pipe: bool) -> str:
        if sys.platform == "win32":
            import _winapi
            import msvcrt

            end = time.monotonic() + seconds
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))[0]:  # which raises at the pipe's end
                if time.monotonic() >= end:
                    return "silence"
                time.sleep(0.005)
            return "bytes"
        import fcntl
        import termios
        from select import select

        if is_pipe and not select([0], [], [], seconds)[0]:
            return "silence"
        return "bytes" if any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))) else "nothing"

    def ask(self, question: bytes) -> str | None:
        self.write(2, question)
        line = sys.stdin.buffer.readline()
        return line.decode(errors="replace").rstrip("\r\n") if line else None

    def edit(self, prompt: str, history: str) -> str | None:
        """One line typed at the prompt; None at the end of input."""
        self._files.clear()
        try:
            import readline
        except ImportError:  # Windows has none; its console edits lines itself
            history = ""
        if history and not self.prompting:
            self._start_editing(readline, history)
        self.prompting = True
        try:
            line = input(prompt)
        except (KeyboardInterrupt, EOFError) as stop:
            self.write(1, b"\n")
            return None if isinstance(stop, EOFError) else ""
        except UnicodeDecodeError as error:  # refused later, as any such argument is
            return error.object.decode(errors="surrogateescape")
        if history:
            self._save_history(readline, history, line)
        return line

    def _save_history(self, readline: Any, history: str, line: str) -> None:
        import re

        assignment = r"""(?i)(?<![\w-])([\w-]+)["']?\s*(?::?=|:)\s*(?=["']*((?:Bearer |Basic )?[^\s"',}]*))"""
        assignments = re.findall(assignment, line)
        gives_secret = any(is_likely_secret(*pair) for pair in assignments) or re.search(r"://[^\s/]*:[^\s/]*@", line)
        last = readline.get_current_history_length()
        if gives_secret and readline.get_history_item(last) == line:
            readline.remove_history_item(last - 1)  # which counts from 0
        try:
            readline.write_history_file(history)
        except OSError:
            pass  # the prompt works without a history

    def _start_editing(self, readline: Any, history: str) -> None:
        matches: list[str] = []

        def nth_match(word: str, index: int) -> str | None:
            if index == 0:
                matches[:] = self.complete(readline.get_line_buffer()[: readline.get_endidx()])
            return matches[index] if index < len(matches) else None

        readline.set_completer(nth_match)
        readline.set_completer_delims(" ")
        libedit = "libedit" in (readline.__doc__ or "")
        readline.parse_and_bind("bind ^I rl_complete" if libedit else "tab: complete")
        readline.set_history_length(1000)
        try:
            readline.read_history_file(history)
        except OSError:
            pass

    def read_file(self, path: str, limit: int) -> bytes:
        """Up to one byte past `limit`. Remembered, because a pipe can be read only once."""
        if path not in self._files:
            chunks = []
            size = 0
            with open(path, "rb") as file:
                while size <= limit and (chunk := file.read(CHUNK)):
                    chunks.append(chunk)
                    size += len(chunk)
            if os.path.isfile(path):
                return b"".join(chunks)
            self._files[path] = b"".join(chunks)
        return self._files[path]

    def write_file(self, path: str, data: bytes | None) -> None:
        """Replace a file whole or not at all. With no data, only make sure that this can be done."""
        if (descriptor := self._find_own_descriptor(path)) is not None:
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data or b"")
            return
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe, which holds nothing to lose
            if data is not None or os.path.isdir(path):
                with open(path, "wb") as stream:
                    stream.write(data or b"")
            return
        path = os.path.realpath(path)
        temp_path = f"{path}.{os.urandom(4).hex()}.tmp"
        try:
            with open(temp_path, "xb") as file:
                if os.path.exists(path):
                    open(path, "ab").close()  # a file that may not be written is not replaced either
                    os.chmod(temp_path, os.stat(path).st_mode & 0o7777)
                file.write(data or b"")
            if data is not None:
                os.replace(temp_path, path)
        finally:
            if os.path.exists(temp_path):
                os.unlink(temp_path)

    def _find_own_descriptor(self, path: str) -> int | None:
        """Return the open descriptor behind a path such as /dev/stdout, whose regular file must not be replaced."""
        if WINDOWS or not os.path.isfile(path):
            return None
        directory, name = os.path.split(path)
        if name.isdecimal() and os.path.realpath(directory) == os.path.realpath("/dev/fd"):
            return int(name)
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            if stream and os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
        return None

    def enter(self, folder: str) -> None:
        sys.path[:] = map(os.path.abspath, sys.path)  # so that no module comes from there
        os.chdir(folder)

    def restart_if_replaced(self) -> None:
        """Become the program that an upgrade has just installed, rather than drive out its daemon."""
        if WINDOWS or self._files:  # what was read from a pipe would be lost
            return
        argv = [program_path(), *sys.argv[1:]]
        runs_by_own_first_line = "PROGRAM_FD" in vars(sys.modules["__main__"])
        if not runs_by_own_first_line:
            argv = [sys.executable, "-IS", *argv]
        try:
            if file_id(program_path()) != BUILD:
                os.execv(argv[0], argv)
        except OSError:
            pass  # it was removed, and this build goes on

    def make_folder(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(13, "Permission denied")

    def save(self, folder: str | None, suffix: str, data: bytes) -> str:
        import tempfile

        fd, path = tempfile.mkstemp(suffix, "mcpc-", folder)
        try:
            with open(fd, "wb") as file:
                file.write(data)
        except OSError:
            os.unlink(path)
            raise
        return path

    def browse(self, url: str) -> None:
        """Open a browser that holds none of our streams. Without TERM, it is no text browser."""
        import subprocess

        detach = "" if WINDOWS else "os.setsid(); os.closerange(3, 1024); "  # as Popen's options, these need a fork
        code = f"import os, sys, webbrowser; {detach}webbrowser.open(sys.argv[1])"
        null = subprocess.DEVNULL
        subprocess.Popen(
            [sys.executable, "-I", "-c", code, url],
            env={name: value for name, value in os.environ.items() if name != "TERM"},
            stdin=null,
            stdout=null,
            stderr=null,
            close_fds=WINDOWS,
        )


def relay(link: Link, caller: Caller, is_passed_on: bool) -> None:
    """Have the daemon run this command, and exit with its code. Returns if it declines.

    The daemon sends (ticket, action, arguments), where the action is "exit", "decline" or a method of
    `Caller`. A ticket other than 0 asks for a reply: (ticket, "done" or "failed", value).
    """

    def serve(ticket: int, action: str, arguments: tuple[Any, ...]) -> None:
        try:
            outcome = "done", getattr(caller, action)(*arguments)
        except OSError as error:
            outcome = "failed", (error.errno, error.strerror)
        if ticket:
            link.send(ticket, *outcome)

    def complete(line: str) -> list[str]:
        link.send(0, "complete", line)
        while (frame := link.receive())[1] != "completions":
            serve(*frame)
        return list(frame[2])

    caller.complete = complete
    timeout = caller.wait_budget.timeout
    ping_interval = min(4 * GREETING_SECONDS, max(2, timeout / 2))
    link.sock.settimeout(ping_interval)
    link.send(*caller.describe(), is_passed_on)
    while True:
        try:
            frame = link.receive()
            ticket, action, arguments = frame
            if action == "exit":
                exit_now(arguments)
            elif action == "decline":
                return link.sock.close()
            elif action == "read":  # results must flow while stdin is silent
                _thread.start_new_thread(serve, frame)
            else:
                serve(ticket, action, arguments)
        except KeyboardInterrupt:
            if not caller.prompting:
                raise
            link.send(0, "interrupt", None)
        except _socket.timeout:
            try:
                is_hung = greet_at(link.folder, "socket", b"ping", WaitBudget(timeout, ping_interval))[0] == "hung"
            except DaemonTimeout:
                is_hung = True
            if is_hung:
                raise


def is_daemon_disabled(env: Mapping[str, str]) -> bool:
    return env.get("MCPC_NO_DAEMON", "") not in ("", "0", "false")


def find_daemon(env: Mapping[str, str], budget: WaitBudget) -> Link | None:
    if sys.platform == "darwin":  # there it costs an import to learn of a sandbox, and the daemon checks anyway
        if link := greet(env, sandbox=(0,), budget=budget)[1]:
            return link
    return greet(env, budget=budget)[1]


def exit_with_error(caller: Caller, code: int, message: str) -> NoReturn:
    """Print an error of the relay, which cannot reach `report`. `message` must need no escaping in JSON."""
    line = f"mcpc: {message}"
    if JSON_FLAGS.intersection(sys.argv):
        line = f'{{"error":{{"exit":{code},"message":"{message}"}}}}'
    caller.write(2, f"{line}\n".encode())
    exit_now(code)


def hand_over(caller: Caller, link: Link | None = None) -> None:
    """Exit by way of the daemon if one is running and takes the command. Else return."""
    words = sys.argv[1:]
    env = environment()
    stays_here = is_daemon_disabled(env) or "--no-daemon" in words or words[:1] in (["daemon"], ["serve"])
    is_passed_on = link is not None
    caller.wait_budget.timeout = parse_daemon_timeout(words)
    try:
        if not link and not stays_here:
            link = find_daemon(env, caller.wait_budget)
        if link:
            relay(link, caller, is_passed_on)
    except DaemonTimeout as error:
        exit_with_error(caller, 3, f"{error}, and nothing was sent; a command without -t replaces a hung daemon")
    except KeyboardInterrupt:
        exit_now(INTERRUPTED_EXIT_CODE)  # the dropped link cancels the command
    except FileNotFoundError:
        return  # the current folder is gone, which `main` reports
    except OSError:
        exit_with_error(caller, 5, "the daemon stopped answering, so the call may or may not have run")


# pip's launcher imports this file. To hand over now spares a warm call all that follows.
_IS_LAUNCHED = __name__ == "mcpc" and os.path.basename(getattr(sys.modules.get("__main__"), "__file__", "")) == "mcpc"
_caller: Caller | None = globals().get("_caller")  # once the daemon has been tried
if (__name__ == "__main__" or _IS_LAUNCHED) and not _caller:
    hand_over(_caller := Caller())

# ==================================================================================================
# 2. Basics
# ==================================================================================================
# Modules that only some commands need (HTTP, TLS, difflib...) are imported where they are used.

import binascii
import codecs
import collections
import collections.abc
import contextlib
import enum
import fnmatch
import functools
import gc
import itertools
import json
import math
import os
import queue
import re
import select
import shlex
import signal
import subprocess
import threading
import types
from _blake2 import blake2b

if not TYPE_CHECKING:
    hashlib = LazyModule("hashlib")
    urllib = types.SimpleNamespace(parse=LazyModule("urllib.parse"))

    class _RecordMeta(type):
        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = body["__annotations__"]
            record = collections.namedtuple(name, fields, defaults=[body[key] for key in fields if key in body])
            for key, value in body.items():
                if key not in fields:
                    setattr(record, key, value)
            return record

    class NamedTuple(metaclass=_RecordMeta):
        """As `typing.NamedTuple`, which with `typing` itself would cost a command a whole interpreter start."""


__all__ = [
    "Client",
    "ConfigError",
    "InputRequired",
    "LoginRequired",
    "McpcError",
    "OutcomeUnknown",
    "ServerError",
    "Timeout",
    "Unreachable",
    "UsageError",
]

if TYPE_CHECKING:
    Json = dict[str, Any]
    T = TypeVar("T")
    R = TypeVar("R")
    Error = TypeVar("Error", bound="McpcError")

MIB = 1 << 20
MAX_MESSAGE = 256 * MIB
MAX_CONFIG = 64 * MIB
MAX_DEPTH = 200
TOO_DEEP = f"more than {MAX_DEPTH} levels of nesting"
TOO_LARGE = f"a message over the limit of {MAX_MESSAGE // MIB} MiB"
MAX_PAGES = 10_000
MAX_INPUT_ROUNDS = 20
MAX_REDIRECTS = 10
MAX_CALL_SECONDS = 3600.0
DAY = 86400.0
DEFAULT_TIMEOUT = 30.0  # of silence, for any request but a tool call
TICK = 0.1  # every wait wakes this often to notice a cancellation


# ---- Errors --------------------------------------------------------------------------------------


class McpcError(Exception):
    """The root of mcpc's errors: a cause and, where one is known, the remedy."""

    exit_code = 1

    def __init__(self, message: str, *, fix: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.call_id = ""  # of the call in the daemon that it is about

    def __str__(self) -> str:
        return f"{self.message}\n  {self.fix}" if self.fix else self.message

    def __reduce__(self) -> tuple[object, ...]:
        error = self.without_secrets()
        return restore_error, (type(error), vars(error))

    def without_secrets(self) -> McpcError:
        """Return the error without any token or environment, for a library's caller."""
        return self


def restore_error(error_class: type[Error], attributes: Json) -> Error:
    """Create an error without its constructor, whose parameters differ from class to class."""
    error = Exception.__new__(error_class, attributes["message"])
    vars(error).update(attributes)
    return error


def copy_error(error: Error) -> Error:
    """A copy for one of several waiters, since each of them rewords it."""
    return restore_error(type(error), vars(error))


class ServerError(McpcError):
    """The server answered with a JSON-RPC error."""

    def __init__(self, message: str, code: Any = None, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data


class UsageError(McpcError):
    """Bad usage or arguments, or an unknown server or tool. Nothing ran."""

    exit_code = 2


class ConfigError(UsageError):
    """A config file or one of its entries cannot be used."""


class UnknownName(UsageError):
    """The server lists no such tool or prompt."""


class Disabled(ConfigError):
    """The user, or the settings of another app, have turned a server off."""


class Unreachable(McpcError):
    """The server could not be started or reached. Nothing ran."""

    exit_code = 3


class SessionRejected(Unreachable):
    """A call was rejected because it would lose, fork or misapply a server's state. Nothing ran."""


class LoginRequired(McpcError):
    """A login is needed, or was refused. Nothing ran."""

    exit_code = 4


class OutcomeUnknown(McpcError):
    """The request was sent and no usable answer came. It may have run."""

    exit_code = 5


class Timeout(OutcomeUnknown):
    """The server stayed silent for too long."""


class ConnectionLost(OutcomeUnknown):
    """The server died or the connection broke."""


class InputRequired(McpcError):
    """The server asked for input that was not given."""

    exit_code = 6


class Unanswered(InputRequired):
    """A question that a later command could answer, with words like those of `sample`."""

    def __init__(self, message: str, sample: Sequence[str], tag: str) -> None:
        super().__init__(message)
        self.sample = sample
        self.tag = tag  # stands for the question's exact content


class StillRunning(McpcError):
    """The command has waited long enough. The call goes on in the daemon."""

    exit_code = 7


class InternalError(OutcomeUnknown):
    """A fault in mcpc itself."""

    def __init__(self, cause: BaseException) -> None:
        import traceback

        super().__init__(f"internal error: {type(cause).__name__}: {one_line(str(cause), 200)}")
        # Without the exception's own words, which may hold an argument or a result.
        frames = "".join(traceback.format_tb(cause.__traceback__))
        self.traceback = f"Traceback (most recent call last):\n{frames}{type(cause).__name__}"


class Cancelled(KeyboardInterrupt):
    """Raised on any thread whose caller has pressed Ctrl-C or has gone."""


def as_error(exception: Exception) -> McpcError:
    return exception if isinstance(exception, McpcError) else InternalError(exception)


class LimitError(ValueError):
    """Input is past a stated limit. The code that knows whose input it is names the culprit."""


# ---- Invocations and contexts --------------------------------------------------------------------


class Styled(str):
    """Text that a terminal shows in the given SGR style."""

    style: str

    @classmethod
    def of(cls, style: str, text: str) -> Styled:
        styled = cls(text)
        styled.style = style
        return styled


bold = functools.partial(Styled.of, "1")
dim = functools.partial(Styled.of, "2")
red = functools.partial(Styled.of, "31")


def escape_controls(text: str) -> str:
    """Text with the characters that would steer a terminal spelt out."""
    steering = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)"
    return re.sub(steering, lambda found: ascii(found[0])[1:-1], text)


class Invocation:
    """One run of a command: its words, folder and environment, and the way to its `Caller`."""

    def __init__(
        self,
        argv: list[str],
        cwd: str,
        env: dict[str, str],
        terminals: tuple[bool, ...] = (False, False, False),
        columns: int = 0,
        umask: int = -1,
        terminal_id: int = 0,
        limits: Sequence[tuple[int, tuple[int, int]]] = (),
        *,
        caller: Caller,
    ) -> None:
        self.argv = argv
        self.cwd = cwd
        self.env = env
        self.terminals = terminals
        self.columns = columns
        self.umask = umask
        self.terminal_id = terminal_id
        self.limits = limits
        self.adapt_hint: Callable[[str], str] = str  # the command's AccessPolicy provides these two
        self._resolve_path: Callable[[str], str] = str
        self.caller = caller  # in the daemon, a `CallerProxy`
        self.interactive = terminals[0] and terminals[2] and not identify_agent(env)  # some harnesses use a PTY
        self.is_passed_on = False  # to the daemon by a caller that has done its own part
        self.cancel = threading.Event()
        self.may_have_run = False  # a tool, so that no exit code may say that nothing did
        self.has_read_stdin = False
        self.exit_if_closed: int | None = None  # set by a command that must stop when its reader does
        self.complete: Callable[[str], list[str]] = lambda line: []
        default_term = "dumb" if WINDOWS else ""
        self._styles = env.get("TERM", default_term) != "dumb" or "WT_SESSION" in env
        self._status_shown = False

    def write(self, parts: Iterable[str], fd: int = 1) -> None:
        """Write text in bounded pieces, so that a huge result is never copied whole."""
        terminal = self.terminals[fd]
        colour = terminal and self._styles and not self.env.get("NO_COLOR")
        self.status("")
        ready: list[str] = []
        size = 0
        for part in parts:
            style = part.style if colour and isinstance(part, Styled) else ""
            for start in range(0, len(part), 4 * CHUNK):
                piece = part[start : start + 4 * CHUNK]
                if terminal or fd == 2:
                    piece = escape_controls(piece)
                ready.append(f"\x1b[{style}m{piece}\x1b[0m" if style else piece)
                size += len(piece)
                if size >= CHUNK:
                    self.caller.write(fd, to_bytes("".join(ready)), self.exit_if_closed)
                    ready = []
                    size = 0
        if ready:
            self.caller.write(fd, to_bytes("".join(ready)), self.exit_if_closed)

    def trace(self, line: str) -> None:
        self.write((line, "\n"), 2)

    def say(self, text: str) -> None:
        self.write((text, "\n"))

    def note(self, text: str) -> None:
        self.write((dim("mcpc: "), self.adapt_hint(text), "\n"), 2)

    def restrict(self, adapt_hint: Callable[[str], str], resolve_path: Callable[[str], str]) -> None:
        """Pass each suggested command through `adapt_hint`, and each path to read through `resolve_path`."""
        self.adapt_hint = adapt_hint
        self._resolve_path = resolve_path

    def status(self, text: str) -> None:
        """Show a passing line on a terminal. The next output wipes it."""
        if not (self.terminals[2] and self._styles):
            return
        if text or self._status_shown:
            self._status_shown = bool(text)
            width = (self.columns or 80) - 1
            line = escape_controls(one_line(text))[:width]
            self.caller.write(2, to_bytes(f"\r\x1b[K{line}"))

    def ask(self, question: str) -> str:
        self.status("")
        answer = self.caller.ask(to_bytes(escape_controls(question)))
        if answer is None:
            raise InputRequired("input ended before the question was answered")
        return answer.strip()

    def read_file(self, path: str, limit: int) -> bytes:
        """A file that the command line names, read with the caller's rights and descriptors."""
        if "\0" in path:
            raise UsageError("a file's name holds a NUL character")
        try:
            data = self.caller.read_file(self._resolve_path(expand_home(path, self.env)), limit)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if len(data) > limit:
            raise UsageError(f"{path} is over the limit of {limit // MIB} MiB")
        return data

    def read_text(self, path: str) -> str:
        return to_text(self.read_file(path, MAX_MESSAGE), path)

    def path(self, word: str) -> str:
        """The absolute path that a word of the command line names."""
        return os.path.join(self.cwd, expand_home(word, self.env))

    def folder(self, kind: str, *names: str) -> str:
        return os.path.join(user_folder(self.env, kind), "mcpc", *names)

    def identify_caller(self) -> str:
        """Return the id of the agent or the terminal that runs the command; "" for a script."""
        terminal = self.terminal_id or (WINDOWS and self.env.get("WT_SESSION"))
        return identify_agent(self.env) or (f"terminal {terminal}" if terminal else "")


def local_invocation(caller: Caller) -> Invocation:
    invocation = Invocation(*caller.describe(), caller=caller)
    caller.complete = lambda line: invocation.complete(line)
    return invocation


def ignore(*arguments: object) -> None:
    """The callback of one who does not care."""


class LoginUi(NamedTuple):
    """How a login reaches the user."""

    turn: threading.Lock  # one user makes one login at a time
    show: Callable[[str], object]  # gets the URL to visit
    paste: Callable[[str], str] | None = None  # turns it into the redirect URL, in place of a listener
    returned: Callable[[str], object] = ignore  # gets the redirect URL


class Timers(NamedTuple):
    """The waits, in seconds, that no flag or entry sets. MCPC_TIMERS="wait=5,busy=1" changes them."""

    wait: float = 90  # until a command leaves a long call to the daemon
    silence: float = 600  # of a tool call that cannot be left
    longest: float = MAX_CALL_SECONDS  # of such a call in all, progress or not
    question: float = 1800  # until an unanswered question cancels its call
    result: float = 3600  # for which the daemon keeps a result
    busy: float = 30  # for a server that is busy with an earlier call
    stuck: float = 600  # from a cancellation until a silent hybrid server is replaced
    start: float = 15  # until a silent start is reported
    discovery: float = 8  # for which the overview and search wait for a server
    retry: float = 60  # until a server that failed to list its tools is asked again
    idle: float = 600  # until a daemon with nothing to keep leaves
    stdin: float = 2  # for arguments on an open pipe
    probe: float = 1.5  # of silence after `server/discover`, before `initialize` is tried as well
    choke: float = 8  # of silence from a server that has read that probe, before it is started without it
    misframing: float = 3  # for a real answer to follow output that looks like one; longer than `probe`
    stream: float = 0.25  # for a legacy server's event stream to open, before a call is sent without it
    backoff: float = 0.25  # before the second retry of a repeatable request; it doubles for each further one
    grace: float = 2  # for which a cancelled write keeps the write lock, unless the server responds to it
    greeting: float = DEFAULT_GREETING  # until a daemon that does not answer counts as hung

    @classmethod
    def of(cls, env: Mapping[str, str], defaults: Timers | None = None) -> Timers:
        defaults = defaults or cls()
        setting = env.get("MCPC_TIMERS")
        if not setting:
            return defaults
        pairs = [word.partition("=") for word in setting.replace(",", " ").split()]
        with contextlib.suppress(TypeError, ValueError):
            timers = defaults._replace(**{name: float(seconds) for name, _, seconds in pairs})
            if all(0 <= seconds < 1e9 for seconds in timers):
                return timers
        raise UsageError("cannot read MCPC_TIMERS", fix=f"write NAME=SECONDS for any of: {' '.join(cls._fields)}")


class Context(NamedTuple):
    """On whose behalf a request is made. Callers that share a connection each bring their own."""

    cancel: threading.Event
    timeout: float | None = None  # the longest silence, if the user has set one
    deadline: float = math.inf  # on the monotonic clock; bounds every wait
    start_limit: float = math.inf  # the longest wait for a server to start, or to be free
    timers: Timers = Timers()
    trace: Callable[[str], object] | None = None
    log: Callable[[Json], object] | None = None
    progress: Callable[[Json], object] = ignore
    notice: Callable[[str], object] = ignore  # gets what the user should know of a wait
    login: LoginUi | None = None
    started: Callable[[str], object] = ignore  # gets why the last connection ended, if one did

    @property
    def silence(self) -> float:
        """The longest silence to wait through, for any request but a tool call."""
        return self.timeout or DEFAULT_TIMEOUT

    def check(self) -> None:
        if self.cancel.is_set():
            raise Cancelled

    def sleep(self, seconds: float) -> None:
        end = min(time.monotonic() + seconds, self.deadline)
        while (left := end - time.monotonic()) > 0:
            self.cancel.wait(min(left, TICK))
            self.check()

    def in_background(self) -> Context:
        """For work that may outlive its caller: it has its own cancellation, and asks nobody anything."""
        trace = unless_gone(self.trace) if self.trace else None
        log = unless_gone(self.log) if self.log else None
        return Context(threading.Event(), self.timeout, timers=self.timers, trace=trace, log=log)


def unless_gone(show: Callable[[T], object]) -> Callable[[T], None]:
    """`show`, for a caller who may have left by the time that it is used."""

    def guarded(value: T) -> None:
        with contextlib.suppress(Cancelled):
            show(value)

    return guarded


# ---- Bytes and JSON ------------------------------------------------------------------------------


def to_bytes(text: str) -> bytes:
    """UTF-8. A lone surrogate becomes its escape, which inside JSON means the same."""
    return text.encode("utf-8", "backslashreplace")


def encoding_of(data: bytes | bytearray) -> str:
    """UTF-8, unless a byte order mark says otherwise."""
    return json.detect_encoding(data) if data.startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE)) else "utf-8"


def to_text(data: bytes | bytearray, origin: str) -> str:
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{origin}:{line}: not UTF-8 text", fix="save it as UTF-8") from None


class LiteralFloat(float):
    """A number that remembers how it was written: 1.10 is not 1.1, nor is 1e999 infinite."""

    def __init__(self, literal: str) -> None:
        self.literal = literal


def exact_number(literal: str) -> float:
    """A JSON number with a fraction or an exponent, such that `to_json` gives its digits back."""
    number = float(literal)
    # A short cut past `repr`, which is slow: a float keeps 15 digits, and in this range is written with no exponent.
    if len(literal) < 16 and 1e-4 < abs(number) < 1e15:
        has_spare_zeros = literal[-1] == "0" or "0000" in literal
        if not (has_spare_zeros or "e" in literal or "E" in literal):
            return number
    return number if repr(number) == literal else LiteralFloat(literal)


_encode_plain = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_encode_ascii = json.JSONEncoder(separators=(",", ":")).encode


def is_plain_json(value: object) -> bool:
    """Whether `json` would write a value as it came. `marshal` finds a `LiteralFloat` faster than any walk."""
    try:
        marshal.dumps(value, 2)  # type: ignore[arg-type]
    except ValueError:
        return False
    return True


def with_plain_floats(value: Any) -> Any:
    """For other programs, whose serialisers may refuse a `LiteralFloat`."""
    if isinstance(value, LiteralFloat):
        return float(value)
    if not isinstance(value, (dict, list)) or is_plain_json(value):
        return value
    if isinstance(value, list):
        return [with_plain_floats(item) for item in value]
    return {key: with_plain_floats(item) for key, item in value.items()}


def to_json(value: object, encode: Callable[[object], str] = _encode_plain) -> str:
    if isinstance(value, LiteralFloat):  # JSON has no NaN or Infinity, which some servers send all the same
        return value.literal if value.literal[-1].isdigit() else f'"{value.literal}"'
    if not isinstance(value, (dict, list, tuple)) or is_plain_json(value):
        return encode(value)
    if not isinstance(value, dict):
        return f"[{','.join([to_json(item, encode) for item in value])}]"
    # Cutting `"key":` out of `{"key":0}` lets `json` spell a key that is no string.
    members = [encode({key: 0})[1:-2] + to_json(item, encode) for key, item in value.items()]
    return f"{{{','.join(members)}}}"


def indented_json(value: object, margin: str = "\n") -> str:
    if not isinstance(value, (dict, list)) or not value:
        return to_json(value)
    inner = margin + "  "
    if isinstance(value, list):
        items = ",".join(inner + indented_json(item, inner) for item in value)
        return "[" + items + margin + "]"
    members = ",".join(f"{inner}{to_json(key)}: {indented_json(item, inner)}" for key, item in value.items())
    return "{" + members + margin + "}"


def to_base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def is_small(value: object) -> bool:
    """Whether a JSON value has few parts and no long text. It looks at a hundred at most."""
    parts = [value]
    for part in parts:
        if isinstance(part, str):
            if len(part) > CHUNK:
                return False
        elif isinstance(part, (dict, list)):
            if len(parts) + len(part) > 100:
                return False
            parts += part.values() if isinstance(part, dict) else part
    return True


def json_parts(value: object, depth: int = 6) -> Iterator[str]:
    """Compact JSON in pieces, so that a huge result is not built a second time, and other threads get their turn."""
    if isinstance(value, str) and len(value) > MIB:
        yield '"'
        for start in range(0, len(value), MIB):
            yield to_json(value[start : start + MIB])[1:-1]
        yield '"'
    elif not isinstance(value, (dict, list)) or not value:
        yield to_json(value)
    elif len(value) >= 100:
        yield from _wide_json_parts(value)
    elif not depth:
        yield to_json(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            before = "," if index else "{"
            yield f"{before}{_encode_plain(key)}:"
            yield from json_parts(item, depth - 1)
        yield "}"
    else:
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from json_parts(item, depth - 1)
        yield "]"


def _wide_json_parts(value: Json | list[Any]) -> Iterator[str]:
    """An array or an object, a thousand members at a time."""
    members: Iterator[Any] = iter(value)
    gather: Callable[[Iterable[Any]], object] = list
    if isinstance(value, dict):
        members = iter(value.items())
        gather = dict
    brackets = to_json(gather(()))
    before = brackets[0]
    while some := gather(itertools.islice(members, 1000)):
        yield before + to_json(some)[1:-1]  # less its own brackets
        before = ","
    yield brackets[1]


def digest(*parts: object) -> str:
    return blake2b(to_bytes(repr(parts)), digest_size=16).hexdigest()


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_number(value: object, default: float) -> float:
    if not isinstance(value, (int, float)) or isinstance(value, bool):
        return default
    return value if abs(value) < 1e300 else default  # which leaves out NaN, and what would overflow a float


def dicts(value: object) -> list[Json]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def without_blanks(table: Json) -> Json:
    return {key: value for key, value in table.items() if value}


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = as_dict(value).get(key)
    return value


def check_depth(value: object) -> None:
    """Level by level, and with no loop in Python, since a result may hold millions of values."""
    is_container = {dict, list}.__contains__
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = list(itertools.compress(level, map(is_container, map(type, level))))
        if not containers:
            return
        level = gc.get_referents(*containers)
    raise LimitError(TOO_DEEP)


# ---- Text for people -----------------------------------------------------------------------------


_URL = r"\b[A-Za-z][A-Za-z0-9+]{0,31}://[^\s\"'<>\\]{1,8192}"


def find_url_span(text: str, index: int) -> tuple[int, int]:
    """Return the span of the URL that truncating `text` at `index` would split, or else (index, index)."""
    window = text[: index + 8192]
    if index < len(text) and "://" in window:
        for url in re.finditer(_URL, window):
            if url.start() < index < url.end():
                return url.span()
    return index, index


def one_line(text: str, limit: int = 2000) -> str:
    """Return `text` on one line, truncated to about `limit` characters at a space or at the end of a URL."""
    line = " ".join(text[: 4 * limit + 8192].split())
    if len(line) <= limit:
        return line
    head = line[:limit].rsplit(" ", 1)[0]
    _, end = find_url_span(line, len(head))
    head = line[:end]
    return line if head == line else head.rstrip(",;:") + "…"


def truncate_keeping_urls(text: str, limit: int) -> str:
    """Truncate a server's message to about `limit` characters. Its first URLs, which a user may need, follow."""
    if len(text) <= limit:
        return text
    urls = [url for url in re.finditer(_URL, text[:MIB]) if url.end() > limit][:3]
    end = min([limit, *(url.start() for url in urls)])
    return " ".join([text[:end] + "…", *(url[0] for url in urls)])


def size_of(text: str) -> int:
    return len(to_bytes(text))


def clip(text: str, size: int) -> str:
    """Truncate `text` to at most `size` bytes. A URL that does not fit is omitted."""
    if size_of(text) <= size:
        return text
    head = to_bytes(text)[: max(0, size - 3)].decode(errors="ignore")
    end, _ = find_url_span(text, len(head))
    return head[:end].rstrip() + "…"


def first_sentence(text: str) -> str:
    # A heading is no sentence, and a list's marker does not end one.
    heading = r"^([^\n.]{0,30}(?::|(?=\n\s*1\.)))\s*\n\s*(?:(?:1[.)]|[-*•])\s+)?"
    text = text.strip()
    _, end = find_url_span(text, 600)
    start = re.sub(heading, r"\1 ", text[:end])
    full_stop = r"(?<!e\.g)(?<!i\.e)\.\s"
    blank_line = r"\n\s*\n"
    new_item = r"\n\s*(?:[-*#A-Z]|\d[.)])"  # a line that begins with a marker or a capital
    return re.split(f"{full_stop}|{blank_line}|{new_item}", start, maxsplit=1)[0]


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.1f} s"


def describe_failure(error: BaseException) -> str:
    return one_line(getattr(error, "strerror", None) or str(error) or type(error).__name__, 200)


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> list[str]:
    import difflib

    folded = {choice.lower(): choice for choice in choices}
    return [folded[x] for x in difflib.get_close_matches(word[:200].lower(), folded, 3, cutoff)]


def suggest(word: str, choices: Iterable[str]) -> str:
    close = nearest(word, choices)
    return f" (did you mean {' or '.join(close)}?)" if close else ""


# ---- Masking secrets -----------------------------------------------------------------------------


# In each pattern, group 1 is the text before the password and group 2 is the password.
_URL_PASSWORD_PATTERNS = (
    r"(://[^\s/:?\[]*:)(?!\d{1,5}\?[\w.-]+=)([^\s/\"'<>]+)(?=@)",  # not a port followed by a query
    r"(?<!file)(://[^\s/:?\[@]*:)(?!\d{1,5}[/?])([^\s@\"'<>]{1,256})(?=@)",  # may contain an unescaped slash
    r"(?i)([?&;](?:password|passwd|pwd)=)([^\s&;\"'<>\\]+)",
)


def list_url_passwords(text: str) -> list[str]:
    """Return the password of each URL in `text`, as written and decoded."""
    if "://" not in text:
        return []
    passwords = [password for pattern in _URL_PASSWORD_PATTERNS for _, password in re.findall(pattern, text)]
    return [*passwords, *map(urllib.parse.unquote, passwords)]


def _list_secret_forms(secret: str) -> list[str]:
    """Return `secret` and each of its lines, as written and as JSON and URLs encode them."""
    lines = secret.splitlines()
    parts = [secret, *map(str.strip, lines)] if lines != [secret] else [secret]
    forms = []
    for part in parts:
        if len(part) >= 4:  # anything shorter would match ordinary words
            forms += [part, to_json(part)[1:-1], _encode_ascii(part)[1:-1], urllib.parse.quote(to_bytes(part), safe="")]
    return forms


def mask(text: str, secrets: Iterable[tuple[str, str]]) -> str:
    """Replace each secret in `text` by its label, also as JSON or a URL encodes it, and each password in a URL.

    Mask before truncating. The start of a secret is also replaced where an ellipsis shows an earlier truncation.
    """
    labels: dict[str, str] = {}
    for secret, label in secrets:
        for form in _list_secret_forms(secret):
            labels.setdefault(form, label)
    if present := sorted((secret for secret in labels if secret in text), key=len, reverse=True):
        text = re.sub("|".join(map(_secret_pattern, present)), lambda found: labels[found[0]], text)
    if "…" in text:
        *truncated, last = text.split("…")
        text = "…".join([*(_mask_truncated_end(part, labels) for part in truncated), last])
    if "://" in text:
        for pattern in _URL_PASSWORD_PATTERNS:
            text = re.sub(pattern, r"\1***", text)
    return text


def _mask_truncated_end(text: str, labels: Mapping[str, str]) -> str:
    for secret, label in labels.items():
        start = text.find(secret[:6], max(0, len(text) - len(secret)))
        while start >= 0 and not secret.startswith(text[start:]):
            start = text.find(secret[:6], start + 1)
        if start >= 0:
            return text[:start] + label
    return text


def _secret_pattern(secret: str) -> str:
    """A secret that could be part of an ordinary word or number counts only where it stands alone."""
    could_be_ordinary = len(secret) < 16 and (secret.isalpha() or secret.isdigit())
    if not could_be_ordinary:
        return re.escape(secret)
    start = r"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"  # an escape before it is no letter
    return start + re.escape(secret) + r"(?![^\W_])"


def mask_json(value: Any, redact: Callable[[str], str], is_data: bool = False) -> Any:
    """A result with each of its texts masked. The protocol's own keys stay, and so does base64."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list):
        return [mask_json(item, redact, is_data) for item in value]
    if not isinstance(value, dict):
        return value
    if is_data:
        return {redact(key): mask_json(item, redact, True) for key, item in value.items()}
    kept = ("type", "data") if value.get("type") in ("image", "audio") else ("type", "blob")
    masked = dict(value)
    for key, item in value.items():
        if key not in kept:
            masked[key] = mask_json(item, redact, is_data=key in ("structuredContent", "_meta"))
    return masked


# ---- Paths and projects --------------------------------------------------------------------------


def expand_home(path: str, env: Mapping[str, str]) -> str:
    if path[:2] in ("~", "~/", "~" + os.sep):
        return home_folder(env) + path[1:]
    return path


def is_within(path: str, folder: str) -> bool:
    """Whether a path is a folder or lies below it, by their spelling alone."""
    return os.path.normcase(path + os.sep).startswith(os.path.normcase(folder.rstrip(os.sep) + os.sep))


def can_be_project(folder: str, env: Mapping[str, str]) -> bool:
    """Return False for HOME, its ancestors and the temporary directories, whose contents are unrelated."""
    temporary = ("/tmp", "/var/tmp", *(env[name] for name in ("TMPDIR", "TEMP", "TMP") if env.get(name)))
    is_temporary = folder in map(os.path.realpath, temporary)
    return not (is_temporary or is_within(os.path.realpath(home_folder(env)), folder))


def is_in_project(folder: str, project: str, env: Mapping[str, str]) -> bool:
    root = list_project_directories(folder, env)[-1]
    if project in (folder, root):
        return True
    if os.path.exists(os.path.join(root, ".git")):
        return False
    return is_within(folder, project) and can_be_project(project, env)


# ---- Threads -------------------------------------------------------------------------------------


def spawn(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def next_in(inbox: queue.SimpleQueue[T], seconds: float = TICK) -> T | None:
    """The next item, or None if none comes in time."""
    try:
        return inbox.get(timeout=seconds)
    except queue.Empty:
        return None


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    end = time.monotonic() + seconds
    pause = 0.001
    while not condition():
        if time.monotonic() >= end:
            return False
        time.sleep(pause)
        pause = min(pause * 1.2, 0.02)
    return True


class FanOut:
    """The threads of one `fan_out`. `_taking` guards the source and the count of threads; `_giving` the delivery."""

    def __init__(
        self, work: Callable[[Any], object], items: Iterable[object], workers: int, deliver: Callable[[Any], object]
    ) -> None:
        self._work = work
        self._deliver = deliver
        self._source = enumerate(items)
        self._most_threads = workers
        self._threads = 1
        # A token for each item that may be taken and not yet delivered. A queue is far quicker than a semaphore.
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(workers + 1000):
            self._room.put(None)
        self._finished: dict[int, object] = {}  # by place in the input
        self._next_to_deliver = 0
        self._exits: queue.SimpleQueue[BaseException | bool] = queue.SimpleQueue()  # one for each thread
        self._taking = threading.Lock()
        self._giving = threading.Lock()

    def run(self) -> None:
        spawn(self._work_until_empty)
        ended = 0
        while ended < self._threads:
            outcome = next_in(self._exits)
            if isinstance(outcome, BaseException):
                raise outcome
            if outcome:
                ended += 1

    def _work_until_empty(self) -> None:
        try:
            while taken := self._take():
                index, item = taken
                self._finished[index] = self._work(item)
                self._deliver_ready()
            self._exits.put(True)
        except BaseException as error:
            self._exits.put(error)
        self._room.put(None)

    def _take(self) -> tuple[int, object] | None:
        self._room.get()
        with self._taking:
            taken = next(self._source, None)
            if taken and self._threads < self._most_threads:
                self._threads += 1
                spawn(self._work_until_empty)
        return taken

    def _deliver_ready(self) -> None:
        with self._giving:
            while self._next_to_deliver in self._finished:
                self._deliver(self._finished.pop(self._next_to_deliver))
                self._next_to_deliver += 1
                self._room.put(None)


def fan_out(work: Callable[[T], R], items: Iterable[T], workers: int, deliver: Callable[[R], object]) -> None:
    """Run `work` on several threads. Deliver its results in input order, each as soon as it can.

    Threads start as they are needed, and at most a thousand results wait behind a slow one.
    """
    FanOut(work, items, workers, deliver).run()


# ==================================================================================================
# 3. Platform
# ==================================================================================================

SIGTERM_DELAY = 2.0  # seconds from closing a server's stdin to SIGTERM
SIGKILL_DELAY = 3.0  # seconds from SIGTERM to SIGKILL


# ---- Files and locks -----------------------------------------------------------------------------


def stamp(path: str) -> tuple[int, ...] | None:
    """A value that changes whenever the file does; None if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def open_private(path: str, mode: str) -> IO[bytes]:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def temp_path_for(path: str) -> str:
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    return f"{path}.{os.urandom(6).hex()}.tmp"


def write_atomically(path: str, data: bytes, mode: int = 0o600, durable: bool = True, temp_path: str = "") -> None:
    """Write by way of a temporary file. One that is given exists already, and holds the room for the data."""
    how = "r+b" if temp_path else "xb"
    temp_path = temp_path or temp_path_for(path)
    try:
        with open_private(temp_path, how) as file:
            file.write(data)
            file.truncate()
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.chmod(temp_path, mode)
        if WINDOWS:  # there a reader blocks the swap for a moment
            for _ in range(50):
                with contextlib.suppress(PermissionError):
                    return os.replace(temp_path, path)
                time.sleep(0.02)
        os.replace(temp_path, path)
    finally:
        remove_file(temp_path)


def is_writable(folder: str) -> bool:
    """Whether a folder can be written to, or else be made."""
    while not os.path.lexists(folder) and os.path.dirname(folder) != folder:
        folder = os.path.dirname(folder)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def temporary_folder(env: Mapping[str, str]) -> str | None:
    """The first that can be used. A sandbox may name one that it has not made."""
    named = [env.get(name, "") for name in ("TMPDIR", "TEMP", "TMP")]
    for folder in (*named, "/tmp", "/var/tmp"):
        if WINDOWS and folder.startswith("/"):
            continue
        if os.path.isabs(folder) and is_writable(folder):
            with contextlib.suppress(OSError):
                os.makedirs(folder, 0o700, exist_ok=True)
                return folder
    return None


def get_fallback_directory(env: Mapping[str, str], kind: str) -> str | None:
    """Return the temporary directory that replaces mcpc's "cache" or "state" directory under a read-only home."""
    temporary = temporary_folder(env)
    if sys.platform == "win32" or not temporary:
        return None
    path_hash = short_hash(os.fsencode(os.path.join(user_folder(env, kind), "mcpc")))
    return os.path.join(temporary, f"mcpc-{os.getuid()}-{kind}-{path_hash}")


def list_storage_directories(env: Mapping[str, str], kind: str) -> list[str]:
    """Return the "cache" or "state" directories to read. Files are written to the first."""
    primary = os.path.join(user_folder(env, kind), "mcpc")
    if os.access(primary, os.W_OK) or is_writable(primary):
        return [primary]
    if fallback := get_fallback_directory(env, kind):
        with contextlib.suppress(OSError):
            os.makedirs(fallback, 0o700, exist_ok=True)
            if is_private(fallback):
                return [fallback, primary]
    return [primary]


def list_directory(directory: str) -> list[str]:
    """Return the paths of the entries of `directory`; none if it cannot be read."""
    try:
        return [os.path.join(directory, name) for name in os.listdir(directory)]
    except OSError:
        return []


def prune_directory(directory: str) -> None:
    """Remove the 500 oldest files of a directory that has more than 1,000. A lock file that is held stays."""
    paths = list_directory(directory)
    if len(paths) <= 1000:
        return
    with contextlib.suppress(OSError):
        for path in sorted(paths, key=os.path.getmtime)[:500]:
            if not is_held(path):
                remove_file(path)


def remove_file(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


_open_file_locks: set[FileLock] = set()
_open_file_locks_mutex = threading.RLock()  # held during a fork, so that the set has every open descriptor


class FileLock:
    """A lock across processes and threads, which the system releases when its holder exits.

    With `is_read_only` the file must exist, and may be on a read-only mount.
    """

    def __init__(self, path: str, is_read_only: bool = False, is_shared: bool = False) -> None:
        self.path = path
        self._is_read_only = is_read_only
        self._is_shared = is_shared
        self._fd = -1

    def acquire(self, timeout: float = 0) -> bool:
        with _open_file_locks_mutex:
            self._fd = self._open()
            _open_file_locks.add(self)
        is_acquired = False
        try:
            is_acquired = wait_until(self._try_lock, timeout)
        finally:
            if not is_acquired:
                self.close()
        return is_acquired

    def _open(self) -> int:
        if self._is_read_only:
            return os.open(self.path, os.O_RDONLY)
        try:
            return os.open(self.path, os.O_RDWR)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            return os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)

    def _try_lock(self) -> bool:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(self._fd, msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(self._fd, (fcntl.LOCK_SH if self._is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            if not WINDOWS and not isinstance(error, (BlockingIOError, PermissionError)):  # Wine's errno is stale
                raise
            return False
        return True

    def close(self) -> None:
        if self._fd < 0:
            return
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_UN)  # a forked child may have inherited the descriptor
        self.close_descriptor()

    def close_descriptor(self) -> None:
        """Close without unlocking, which in a forked child would release the parent's lock."""
        with _open_file_locks_mutex:
            _open_file_locks.discard(self)
            os.close(self._fd)
            self._fd = -1

    def __enter__(self) -> None:
        if not self.acquire(90):
            raise UsageError(f"another mcpc has held {self.path} for 90 s", fix="stop it and retry")

    def __exit__(self, *error: object) -> None:
        self.close()


def close_inherited_file_locks() -> None:
    """Run in a forked child, whose descriptors would keep the parent's locks held after the parent exits."""
    _open_file_locks_mutex.release()
    for file_lock in list(_open_file_locks):
        file_lock.close_descriptor()


if sys.platform != "win32":
    os.register_at_fork(
        before=_open_file_locks_mutex.acquire,
        after_in_parent=_open_file_locks_mutex.release,
        after_in_child=close_inherited_file_locks,
    )


def is_held(path: str) -> bool:
    """Return whether a running process holds the lock file at `path`."""
    with contextlib.suppress(OSError), contextlib.closing(FileLock(path, is_read_only=True, is_shared=True)) as lock:
        return not lock.acquire()
    return False


class StoredTable:
    """A private JSON table that must outlive upgrades, and so carries a format version."""

    VERSION = 1

    def __init__(self, path: str) -> None:
        self.path = path
        self._seen: tuple[object, Json] = (None, {})

    def read(self, afresh: bool = False) -> Json:
        current = stamp(self.path)
        if afresh or current != self._seen[0]:
            entries = self._load() if current else {}
            self._seen = current, entries
        return self._seen[1]

    def _load(self) -> Json:
        try:
            with open(self.path, "rb") as file:
                stored = json.load(file)
            version = stored["version"]
            entries = dict(stored["entries"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            cause = f"cannot read {self.path}: {error}"
            raise ConfigError(cause, fix="restore the file, or move it away to start anew") from None
        if version != self.VERSION:
            raise ConfigError(f"{self.path} has format version {version}", fix="upgrade mcpc")
        return entries

    @contextlib.contextmanager
    def reserved(self) -> Iterator[str]:
        """A temporary file for `put` that has its room on the disk already. Raises OSError if there is none."""
        temp_path = temp_path_for(self.path)
        try:
            with open_private(temp_path, "xb") as file:
                file.write(os.urandom(os.path.getsize(self.path) + CHUNK // 2))  # which no disk can compress
                file.flush()
                os.fsync(file.fileno())
            yield temp_path
        finally:
            remove_file(temp_path)

    def put(self, key: str, value: object, temp_path: str = "") -> None:
        """Set one entry, or with None remove it."""
        self.update({key: value}, temp_path)

    def update(self, changes: Mapping[str, object], temp_path: str = "") -> None:
        """Set several entries at once. A value of None removes its entry."""
        with FileLock(self.path + ".lock"):
            merged = {**self.read(afresh=True), **changes}
            entries = {key: value for key, value in merged.items() if value is not None}
            stored = {"version": self.VERSION, "entries": entries}
            write_atomically(self.path, json.dumps(stored, indent=1).encode(), temp_path=temp_path)


# ---- Command lines -------------------------------------------------------------------------------


def find_program(name: str, env: Mapping[str, str], cwd: str) -> str | None:
    """`shutil.which` for another's environment and folder. A bare name is found on PATH alone."""
    has_folder = bool(os.path.dirname(name))
    folders = [""] if has_folder else filter(None, env.get("PATH", os.defpath).split(os.pathsep))
    endings = [""]
    if WINDOWS:
        known = re.findall(r"\.\w+", env.get("PATHEXT", "").lower()) or [".com", ".exe", ".bat", ".cmd"]
        endings = [""] if os.path.splitext(name)[1].lower() in known else known
    for folder, ending in itertools.product(folders, endings):
        path = os.path.join(cwd, folder, name + ending)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    return None


def split_words(line: str, strict: bool = False) -> list[str]:
    """Split as a shell would, in linear time. On Windows a backslash belongs to a path.

    With `strict`, a backslash that a shell would drop from before a letter is refused.
    """
    return [word for word, _ in scan_words(line, strict=strict)]


def _word_part_pattern(operators: str) -> str:
    """Matches one part of a command line, in a group that is named for its kind."""
    escape = "" if WINDOWS else r"\\"
    quoted = r'[^"]*' if WINDOWS else r'[^"\\]*(?:\\.[^"\\]*)*'
    stops = re.escape(operators)
    operator = f"[{stops}]+" if stops else "(?!)"  # the latter never matches
    return (
        rf"(?P<operator>{operator})|(?P<gap>[ \t\r\n])"
        rf"""|'(?P<single>[^']*)'|"(?P<double>{quoted})"|(?P<bare>[^ \t\r\n'"{escape}{stops}]+)"""
        r"|(?P<joined>\\\r?\n)|\\(?P<escaped>.)|(?P<open>.)"
    )


def scan_words(line: str, operators: str = "", strict: bool = False) -> Iterator[tuple[str, bool]]:
    """Each word with its quotes removed, and whether it is one of the unquoted `operators`."""
    word: list[str] = []
    for found in re.finditer(_word_part_pattern(operators), line + " ", re.DOTALL):
        kind = found.lastgroup or ""
        escapes_nothing = kind == "escaped" and found.end() > len(line)
        if kind == "open" or escapes_nothing:
            raise UsageError("a quote is not closed, or a backslash ends the line")
        if strict and kind == "escaped" and found[kind].isalnum():
            raise UsageError(f"the backslash of {found[0]} would be lost", fix="put the value in single quotes")
        if kind in ("gap", "operator"):
            if word:
                yield "".join(word), False
            word = []
            if kind == "operator":
                yield found[0], True
        elif kind == "double" and not WINDOWS:
            word.append(re.sub(r'\\([\\"$`])|\\\n', r"\1", found[kind]))
        elif kind != "joined":
            word.append(found[kind])


def batch_command(argv: Sequence[str], env: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The way to run a .cmd file so that its arguments stay text.

    cmd.exe expands %NAME% even in quotes, but only once, so the line travels in a variable.
    """
    if any(re.search("[\r\n]", word) for word in argv):
        raise UsageError("a .cmd program cannot be given an argument with a line break")
    doubled = (re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') for word in argv)
    shell = os.path.join(env.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
    line = " ".join(f'"{word}"' for word in doubled)
    return f'"{shell}" /d /v:off /s /c "%MCPC_CMD_LINE%"', {**env, "MCPC_CMD_LINE": line}


# ---- Processes -----------------------------------------------------------------------------------


# On macOS, a child that is forked after a name lookup can crash before it executes its command.
AVOIDS_FORK = sys.platform == "darwin"
# Does in a new interpreter what `Popen` would do between fork and exec. Python may set LC_CTYPE, so that is restored.
_TRAMPOLINE = """# mcpc's launcher
import _signal, os, resource, sys
executable, cwd, umask, limits, locale, *argv = sys.argv[1:]
os.setsid()
for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
    os.closerange(max(int(name), 3), int(name) + 1)
for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
    _signal.signal(number, _signal.SIG_DFL)
if int(umask) >= 0:
    os.umask(int(umask))
for limit in limits.split():
    kind, soft, hard = map(int, limit.split(","))
    try:
        resource.setrlimit(kind, (soft, hard))
    except (OSError, ValueError):
        pass
os.environ.pop("LC_CTYPE", None)
if locale:
    os.environ["LC_CTYPE"] = locale.removeprefix("=")
try:
    os.chdir(cwd)
    os.execv(executable, argv)
except OSError as error:
    print(f"cannot start {executable}: {error.strerror}", file=sys.stderr)
    sys.exit(127)
"""


def start_in_new_session(
    argv: Sequence[str],
    cwd: str,
    env: Mapping[str, str] | None = None,
    executable: str | None = None,
    umask: int = -1,
    limits: Sequence[tuple[int, tuple[int, int]]] = (),
    **streams: Any,
) -> subprocess.Popen[bytes]:
    """Start a process in a new session on Unix, with resource `limits` if they differ from this process's."""
    if sys.platform == "win32":
        raise NotImplementedError
    has_other_limits = limits and list(limits) != resource_limits()
    if not (AVOIDS_FORK or has_other_limits) or hasattr(sys, "frozen"):  # a frozen program has no Python to start
        options = {"executable": executable, "umask": umask, "start_new_session": True, **streams}
        return subprocess.Popen(argv, cwd=cwd, env=env, **options)
    encoded_limits = " ".join(f"{kind},{soft},{hard}" for kind, (soft, hard) in limits if has_other_limits)
    locale = (environment() if env is None else env).get("LC_CTYPE")
    encoded_locale = "" if locale is None else f"={locale}"  # the prefix distinguishes empty from unset
    settings = [executable or argv[0], cwd, str(umask), encoded_limits, encoded_locale]
    # With none of its options for the child, and close_fds off, Popen uses posix_spawn.
    trampoline = [sys.executable, "-ISc", _TRAMPOLINE, *settings, *argv]
    process = subprocess.Popen(trampoline, env=env, close_fds=False, **streams)
    wait_until(lambda: process.poll() is not None or is_process_group_running(process.pid), 10)
    return process


def start_detached(argv: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a process that outlives us and holds none of our streams."""
    options = {**dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL), **options}
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        return subprocess.Popen(argv, cwd=os.path.dirname(argv[0]), creationflags=flags, **options)
    return start_in_new_session(argv, "/", **options)


# Its stdin brings lines: +GROUP to watch a process group, -GROUP to forget one, and an empty one to begin.
_REAPER = f"""# mcpc's reaper
import os, select, sys, time

SIGTERM, SIGKILL = 15, 9
parent = int(sys.argv[1])
pipe = open(0, "rb", 0)
groups = set()

def has_line(seconds):
    return select.select([pipe], [], [], seconds)[0]

def send(signal):
    for group in list(groups):
        try:
            os.killpg(group, signal)
        except OSError:
            groups.discard(group)

def wait_for_exits(seconds):
    end = time.monotonic() + seconds
    send(0)
    while groups and time.monotonic() < end:
        time.sleep(0.02)
        send(0)

while os.getppid() == parent or has_line(0):  # a forked child may keep the pipe open
    if has_line(0.5):
        line = pipe.readline().strip()
        if not line:
            break
        if line.startswith(b"+"):
            groups.add(int(line[1:]))
        else:
            groups.discard(int(line[1:]))
wait_for_exits({SIGTERM_DELAY})
send(SIGTERM)
wait_for_exits({SIGKILL_DELAY})
send(SIGKILL)
"""


def is_ready(pipe: IO[bytes], seconds: float, to_write: bool = False) -> bool:
    """Wait for a pipe, on Unix. Some Pythons for macOS lack `poll`, and `select` cannot count past 1023."""
    if sys.platform == "win32" or not hasattr(select, "poll"):
        if to_write:
            return any(select.select([], [pipe], [], seconds))
        return any(select.select([pipe], [], [], seconds))
    poller = select.poll()
    poller.register(pipe, select.POLLOUT if to_write else select.POLLIN)
    return bool(poller.poll(seconds * 1000))


class Reaper:
    """A small process that stops our process groups once we are gone, however we went.

    It lets a command return without waiting for its server's exit, and it cleans up after
    `kill -9`. Windows needs none: there a job object dies with us.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._groups: set[int] = set()
        self._lock = threading.RLock()

    def watch(self, group: int) -> None:
        with self._lock:
            self._groups.add(group)
            self._send(f"+{group}\n")
            self.revive()

    def forget(self, group: int) -> None:
        with self._lock:
            self._groups.discard(group)
            self._send(f"-{group}\n")

    def _send(self, lines: str) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(lines.encode())

    def revive(self) -> None:
        """Start the process if it is needed and not running."""
        with self._lock, contextlib.suppress(OSError):
            is_running = self._process and self._process.poll() is None
            if self._groups and not is_running:
                self.close()
                self._process = start_detached(
                    [sys.executable, "-ISc", _REAPER, str(os.getpid())], stdin=subprocess.PIPE, bufsize=0
                )
                self._send("".join(f"+{group}\n" for group in self._groups))

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._send("\n")  # the end of the pipe may never come, if a forked child holds it too
                self._process.communicate()
                self._process = None


class ProcessTree:
    """A child process with all that it starts."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], reaper: Reaper | None, **options: Any) -> None:
        self._reaper = None if WINDOWS else reaper
        self._stopping = threading.Lock()
        self._stopped = False
        if sys.platform == "win32":
            options.pop("umask", None)
            options.pop("limits", None)
            self._start_in_job(argv, env, options)
        else:
            self.process = start_in_new_session(argv, env=env, bufsize=0, **options)
        if self._reaper:
            self._reaper.watch(self.process.pid)

    if sys.platform == "win32":

        def _start_in_job(self, argv: Sequence[str], env: Mapping[str, str], options: Json) -> None:
            import ctypes

            command: str | Sequence[str] = argv
            if argv[0].lower().endswith((".cmd", ".bat")):
                command, env = batch_command(argv, env)
            kernel = ctypes.WinDLL("kernel32")
            kernel.CreateJobObjectW.restype = ctypes.c_void_p
            flags = subprocess.CREATE_NO_WINDOW | 0x4  # suspended, so no child escapes the job
            self.process: subprocess.Popen[Any] = subprocess.Popen(
                command, env=env, bufsize=0, creationflags=flags, **options
            )
            job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
            length = 36 if sys.maxsize > 2**32 else 28  # of JOBOBJECT_EXTENDED_LIMIT_INFORMATION, in 32-bit words
            limits = (ctypes.c_uint32 * length)()
            limits[4] = 0x2000  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))  # JobObjectExtendedLimitInformation
            handle = ctypes.c_void_p(int(self.process._handle))  # type: ignore[attr-defined]
            kernel.AssignProcessToJobObject(job, handle)
            ctypes.WinDLL("ntdll").NtResumeProcess(handle)
            self._end_job: Callable[[], object] = lambda: (kernel.TerminateJobObject(job, 1), kernel.CloseHandle(job))

    def _signal(self, number: int) -> bool:
        """Signal the group; False once it is empty."""
        self.process.poll()
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)
                return True
        return False

    def _is_empty(self) -> bool:
        return not self._signal(0)

    def stop(self, sigterm_delay: float = 0, sigkill_delay: float = 1) -> None:
        """Wait `sigterm_delay` seconds for the tree to exit, then send SIGTERM, and SIGKILL after `sigkill_delay`."""
        with self._stopping:
            if self._stopped:
                return
            if sys.platform == "win32":
                wait_until(lambda: self.process.poll() is not None, sigterm_delay)
                self._end_job()
            else:
                wait_until(self._is_empty, sigterm_delay)
                if sigkill_delay and self._signal(signal.SIGTERM):
                    wait_until(self._is_empty, sigkill_delay)
                self._signal(signal.SIGKILL)
            self.process.wait()
            self._stopped = True
            if self._reaper:
                self._reaper.forget(self.process.pid)

    def kill(self) -> None:
        """Stop the tree without letting an exit handler run."""
        self.stop(sigkill_delay=0)

    def abandon(self) -> None:
        """Stop the tree without waiting, for a caller that is about to exit."""
        if not self._reaper:
            self.stop(SIGTERM_DELAY, SIGKILL_DELAY)


def is_process_group_running(group_id: int) -> bool:
    """Return whether a process group exists. Its leader may be a zombie under a PID 1 that does not reap."""
    if sys.platform == "win32":
        return False
    try:
        os.killpg(group_id, 0)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        return not status_fields(str(group_id), b"State")[0].startswith(b"Z")
    return True


def apply_limits(limits: Iterable[tuple[int, tuple[int, int]]]) -> None:
    """Give this process resource limits, as far as it may."""
    if sys.platform != "win32":
        import resource

        for kind, pair in limits:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(kind, pair)


# ---- Sandboxes -----------------------------------------------------------------------------------

_SANDBOX_PROGRAMS = (b"bwrap", b"codex-linux-sandbox")
_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel
SANDBOX_REMEDY = "have the agent's host run `mcpc --restricted` outside its sandbox, as docs/agents.md shows"
PLAIN_COMMAND_HINT = "to reach it, make the call outside the sandbox: as a plain command, with no pipe, redirect or &&"


def peer_confinement(sock: _socket.socket) -> tuple[object, ...] | None:
    """The confinement of the process at a socket's other end, from the system; None if it will not say."""
    if sys.platform not in ("darwin", "linux"):
        return ()
    try:
        if sys.platform == "linux":
            pid = int.from_bytes(sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)[:4], sys.byteorder)
        else:
            pid = sock.getsockopt(0, 2)  # SOL_LOCAL, LOCAL_PEERPID
        return confinement(str(pid)) if pid else None  # 0 stands for one in another PID namespace
    except OSError:
        return None


def has_foreign_proc() -> bool:
    """Whether /proc shows another PID namespace, where our numbers are those of other processes."""
    return sys.platform == "linux" and os.path.exists("/proc/self") and os.readlink("/proc/self") != str(os.getpid())


def ends_with_command(env: Mapping[str, str]) -> bool:
    """Whether this is a sandbox made for one command, at whose end all its processes are killed."""
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError, ValueError):
        if os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE:
            return False
        if os.getpid() == 1 or env.get("SANDBOX_RUNTIME"):
            return True
        after_name = read_proc("1/stat").rpartition(b")")[2].split()
        born = int(after_name[19]) / os.sysconf("SC_CLK_TCK")  # `starttime` in proc(5)
        is_young = float(read_proc("uptime").split()[0]) - born < 120  # or else a whole shell or agent lives in it
        return is_young and os.path.basename(read_proc("1/cmdline").partition(b"\0")[0]) in _SANDBOX_PROGRAMS
    return False


def choose_probe_address(env: Mapping[str, str]) -> str | None:
    """Return an unused socket path in the directory that the daemon would use, or beside it if it does not exist.

    The directory is not created: a sandbox with a new identity for each command would accumulate them.
    """
    name = f"p{os.urandom(3).hex()}"
    for directory in filter(is_writable, daemon_folders(env)):
        with contextlib.suppress(OSError):
            if not os.path.lexists(directory):
                os.makedirs(os.path.dirname(directory), 0o700, exist_ok=True)
                return f"{directory}.{name}"
            if is_private(directory):
                return os.path.join(directory, name)
    return None


def refuses_sockets(env: Mapping[str, str]) -> bool:
    """Return whether a sandbox denies Unix sockets. macOS's checks only a path that a real `bind` would create."""
    try:
        with contextlib.closing(_socket.socket(SOCKET_FAMILY)) as sock:
            if WINDOWS:
                return False
            if address := choose_probe_address(env):
                sock.bind(address)
                remove_file(address)
            sock.connect(os.devnull + "/none")  # a seccomp filter denies this before the path is looked at
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def stalls_asyncio() -> bool:
    """Whether a sandbox blocks the socket pair by which Python's event loop is woken, as Codex's does."""
    if sys.platform == "win32":
        return False
    try:
        one, other = _socket.socketpair()
        with contextlib.closing(one), contextlib.closing(other):
            one.send(b"x")
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def sandbox_obstacle(env: Mapping[str, str]) -> str:
    """Why a sandbox leaves no room for a daemon, if that is so."""
    if refuses_sockets(env):
        return "this sandbox refuses Unix sockets"
    if ends_with_command(env):
        return "this sandbox ends with the command, and a daemon would die with it"
    if sys.platform == "linux" and not os.path.exists("/proc/self"):
        return "this sandbox has no /proc"
    if has_foreign_proc():
        return "this sandbox's /proc does not show its own processes"
    return ""


# ==================================================================================================
# 4. Config
# ==================================================================================================

# ---- JSON5 ---------------------------------------------------------------------------------------

# Repeats are bounded and matched in a loop, because `re` keeps memory for each turn.
_JSON5_GAP = r"(?s)(?:[\s\ufeff]+|//[^\n\r\u2028\u2029]*|/\*.*?\*/){1,999}"
_JSON5_TEXT = {quote: rf"(?s)(?:[^{quote}\\\n\r]+|\\(?:\r\n|.)){{1,999}}" for quote in "\"'"}
_JSON5_NUMBER = r"[+-]?(?:0[xX][0-9a-fA-F]+|(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
_JSON5_ESCAPES = dict(zip("bfnrtv0", "\b\f\n\r\t\v\0"))
_JSON5_WORDS = {"true": True, "false": False, "null": None}
# The top-level keys of a config that may concern servers. An editor's other settings may repeat.
CONFIG_KEYS = r"(?i).*(mcp|server|permission|tools|imports|projects|polic|strictPlugin)|(rule|agent|experimental)$"


class Member(NamedTuple):
    """Where one `key: value` stands in a JSON5 text."""

    start: int
    value: int
    end: int
    comma: int | None


def parse_finite(literal: str) -> float:
    """A number as JSON5 or a person writes it, with its digits kept."""
    if not math.isfinite(float(literal)):
        raise ValueError(f"JSON has no number {literal}")
    found = re.fullmatch(r"\+?(-?)0*(\d*)(?:\.(\d*))?([eE].*)?", literal.strip())
    if not found:
        return float(literal)
    sign, whole, fraction, exponent = found.groups("")
    mantissa = whole or "0"
    if fraction or not exponent:
        mantissa += "." + (fraction or "0")
    return exact_number(sign + mantissa + exponent)


def clashes(found: Json, key: str, value: object) -> bool:
    """Whether a repeated key makes an object ambiguous. People repeat keys that hold remarks."""
    return key in found and found[key] != value and not re.match(r"//|#|[_$]*comment", key)


class Json5Reader:
    """Reads JSON5, and notes where the outer members stand so that they can be edited."""

    def __init__(self, text: str, origin: str, is_config: bool = False) -> None:
        self.text = text
        self.origin = origin
        self.at = 0
        self.members: dict[tuple[str, ...], Member] = {}
        self._is_config = is_config
        self._to_float = LiteralFloat if is_config else parse_finite
        self._gap = re.compile(_JSON5_GAP)

    def document(self) -> Any:
        self._peek()
        start = self.at
        value = self._value(())
        self.members[()] = Member(start, start, self.at, None)
        if self._peek():
            self._fail("unexpected text after the value")
        return value

    def end_of_value(self, start: int) -> int:
        self.at = start
        self._value(())
        return self.at

    def is_blank(self) -> bool:
        return not self._peek()

    def _fail(self, cause: str) -> NoReturn:
        before = self.text[: self.at].replace("\r\n", "\n").replace("\r", "\n")
        line = before.count("\n") + 1
        column = len(before) - before.rfind("\n")
        if self.text[self.at : self.at + 1] in ("“", "”", "‘", "’"):
            cause = 'a curly quote stands where a straight one (") belongs'
        elif self.text.startswith("/*", self.at):
            cause = "this comment is not closed"
        raise UsageError(f"{self.origin}:{line}:{column}: {cause}")

    def _peek(self) -> str:
        while gap := self._gap.match(self.text, self.at):
            self.at = gap.end()
        return self.text[self.at : self.at + 1]

    def _take(self, pattern: str) -> str:
        found = re.compile(pattern).match(self.text, self.at)
        if not found:
            return ""
        self.at = found.end()
        return found[0]

    def _value(self, path: tuple[str, ...]) -> Any:
        first = self._peek()
        if first in ("{", "["):
            if len(path) >= MAX_DEPTH:
                self._fail(TOO_DEEP)
            self.at += 1
            return self._object(path) if first == "{" else self._array(path)
        if first in ('"', "'"):
            return self._quoted()
        if word := self._take(r"(?:true|false|null)\b"):
            return _JSON5_WORDS[word]
        number = self._take(_JSON5_NUMBER + r"(?![\w.])")
        if not number:
            self._fail("expected a value (text needs quotes)" if first else "the text ends early")
        try:
            is_whole = re.fullmatch(r"[+-]?(\d+|0[xX].*)", number)
            return int(number, 0) if is_whole else self._to_float(number)
        except ValueError:
            self._fail("this number is too large")

    def _quoted(self) -> str:
        def unescape(found: re.Match[str]) -> str:
            code = found[1]
            if code[0] in "\r\n\u2028\u2029":
                return ""
            if len(code) > 1:
                return chr(int(code[1:], 16))
            if code.isalnum() and code not in _JSON5_ESCAPES:  # as in a Windows path
                self.at = start + found.start()
                self._fail(f"unknown escape \\{code}; write a backslash as \\\\")
            return _JSON5_ESCAPES.get(code, code)

        quote = self._take(".")
        start = self.at
        body = "".join(iter(lambda: self._take(_JSON5_TEXT[quote]), ""))
        if not self._take(quote):
            self.at = start - 1
            self._fail("this string is not closed on its line")
        if "\\" not in body:
            return body
        body = re.sub(r"(?s)\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|\r\n|.)", unescape, body)
        # The round trip joins the halves of each surrogate pair.
        return body.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")

    def _comma(self, closer: str) -> int | None:
        if self._peek() == ",":
            self.at += 1
            return self.at - 1
        if self._peek() != closer:
            self._fail(f"expected ',' or '{closer}'")
        return None

    def _array(self, path: tuple[str, ...]) -> list[Any]:
        items = []
        inside = (*path, "[]")
        while self._peek() != "]":
            items.append(self._value(inside))
            self._comma("]")
        self.at += 1
        return items

    def _object(self, path: tuple[str, ...]) -> Json:
        found: Json = {}
        while (first := self._peek()) != "}":
            start = self.at
            if first in ('"', "'"):
                key = self._quoted()
            elif not (key := self._take(r"[\w$]+")):
                self._fail("expected a key or '}'")
            if self._peek() != ":":
                self._fail("expected ':'")
            self.at += 1
            self._peek()
            value_start = self.at
            value = self._value((*path, key))
            if clashes(found, key, value):
                top_key = path[0] if path else key
                if not self._is_config or re.match(CONFIG_KEYS, top_key):
                    self.at = start
                    self._fail(f"the key {key!r} is given twice, with different values")
            found[key] = value
            member = Member(start, value_start, self.at, self._comma("}"))
            if len(path) < 2:
                self.members[(*path, key)] = member
        self.at += 1
        return found


def _unambiguous(pairs: list[tuple[str, Any]]) -> Json:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a repeated key")
    return found


_CONFIG_DECODER = json.JSONDecoder(
    object_pairs_hook=_unambiguous, parse_float=LiteralFloat, parse_constant=parse_finite
)
_ARGUMENT_DECODER = json.JSONDecoder(
    object_pairs_hook=_unambiguous, parse_float=parse_finite, parse_constant=parse_finite
)


def parse_json5(text: str, origin: str, is_config: bool = False) -> Any:
    """Plain JSON takes the library's fast road; the rest, and every error, takes ours."""
    try:
        value = (_CONFIG_DECODER if is_config else _ARGUMENT_DECODER).decode(text)
        if len(text) > 2 * MAX_DEPTH:
            check_depth(value)
    except (LimitError, RecursionError):
        raise UsageError(f"{origin}: {TOO_DEEP}") from None
    except ValueError:
        return Json5Reader(text, origin, is_config).document()
    return value


def edit_json5(text: str, origin: str, path: tuple[str, ...], value: object) -> str:
    """Set one member, or with None remove it. Every other character stays."""
    newline = "\r\n" if "\r\n" in text else "\n"
    if Json5Reader(text, origin).is_blank():
        text = (text.rstrip() + newline).lstrip() + "{}" + newline
    reader = Json5Reader(text, origin)
    reader.document()
    members = reader.members
    parent_path = path[:-1]
    key = path[-1]
    if parent_path not in members:
        return edit_json5(text, origin, parent_path, {key: value})
    siblings = sorted(member for other, member in members.items() if other and other[:-1] == parent_path)
    if value is None:
        return _without_member(text, members[path], siblings)
    if member := members.get(path):
        return text[: member.value] + to_json(value) + text[member.end :]
    parent = members[parent_path]
    if text[parent.value] != "{":
        raise ConfigError(f"{origin}: {'.'.join(parent_path) or 'the file'} must be an object")

    first_indent = re.search(r"\n([ \t]+)[\"'\w]", text)
    step = first_indent[1] if first_indent else "  "
    added = f"\n{to_json(key)}: {json.dumps(value, indent=step, ensure_ascii=False)}"
    added = added.replace("\n", newline + step * len(path))
    closing_brace = parent.end - 1
    head = text[:closing_brace].rstrip()
    if siblings and siblings[-1].comma is None:
        last_end = siblings[-1].end
        head = head[:last_end] + "," + head[last_end:]
    return head + added + newline + step * len(parent_path) + text[closing_brace:]


def _without_member(text: str, member: Member, siblings: list[Member]) -> str:
    head = text[: member.start]
    tail = text[member.end :]
    if member.comma is not None:
        tail = text[member.end : member.comma] + text[member.comma + 1 :]
    elif len(siblings) > 1:  # it is the last, so the comma before it goes
        comma = siblings[-2].comma
        assert comma is not None
        head = head[:comma] + head[comma + 1 :]
    rest_of_line = re.match(r"[ \t]*\r?\n", tail)
    if rest_of_line and head.rstrip(" \t").endswith("\n"):
        return head.rstrip(" \t") + tail[rest_of_line.end() :]
    return head + tail


# ---- Dialects ------------------------------------------------------------------------------------

# The groups of these patterns: `name` and `default` of a variable, `bare` for $NAME, `file` to
# read, `command` to run, `input` of VS Code, and `editor` for a value that an editor supplies.
_DEFAULT = r"(?::-(?P<default>[^{}]*(?:\{[^{}]*\}[^{}]*)*))?"
_BRACED = r"\$\{(?P<name>[A-Za-z_]\w*)" + _DEFAULT + r"\}"
_BARE = r"\$(?P<bare>[A-Za-z_]\w*)"
_EDITOR = (
    r"\$\{(?P<editor>userHome|workspaceFolder(?:Basename)?|workspaceRoot|pathSeparator|cwd|/)\}"
    r"|\$\{input:(?P<input>[^{}]+)\}"
)
_COMMAND = r"\$\{cmd:(?P<command>(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})+)\}"
_VSCODE_SYNTAX = _EDITOR + r"|\$\{env:(?P<name>[^{}]+)\}"
_ANY_SYNTAX = (
    _EDITOR + r"|\$\{file:(?P<file>[^{}]+)\}|\$(?:(?P<brace>\{)(?:env:)?|env:)"
    r"(?P<name>[A-Za-z_]\w*)(?(brace)" + _DEFAULT + r"\})|" + _BARE
)


class Dialect(NamedTuple):
    """How one program writes its servers down.

    A path of the user's begins with `~`, APP, CONFIG or a variable; one of the machine's with
    SYSTEM and the app's folder there; any other is a project's.

    To add an app, list it in _APPS. The usual `variables` are _BRACED for ${VAR}, _BARE for $VAR, and
    _VSCODE_SYNTAX for ${env:VAR} with ${workspaceFolder} and the like. Its `sections` must match
    CONFIG_KEYS. Mind that `guess_dialect` takes any file given by --config for the app's, if it has
    the first of them and no mcpServers.
    """

    name: str  # as `mcpc import` takes it
    user_files: tuple[str, ...] = ()
    project_files: tuple[str, ...] = ()
    sections: tuple[str, ...] = ("mcpServers",)  # the first that is present holds the servers
    variables: str = ""  # the pattern of its syntax for them, with the groups named above
    timeout_unit: float = 1.0  # in seconds
    switch_files: tuple[str, ...] = ()  # other files that turn its servers and tools off, the weakest first
    runs_beside_file: bool = False  # its servers run in their file's folder
    empty_list_allows_all: bool = False  # of tools
    unreadable_rule_files: tuple[tuple[str, tuple[bytes, ...]], ...] = ()  # each with the signs of a rule on MCP


OWN = Dialect("mcpc", project_files=("mcp_servers.json",), variables=f"{_COMMAND}|{_ANY_SYNTAX}")
_EXTENSIONS = "APP/Code/User/globalStorage/"
_APPS = (
    Dialect(
        "claude-desktop",
        (
            "APP/Claude/claude_desktop_config.json",
            "~/AppData/Local/Packages/Claude_*/LocalCache/Roaming/Claude/claude_desktop_config.json",
        ),
    ),
    Dialect(
        "claude-code",
        ("${CLAUDE_CONFIG_DIR:-~}/.claude.json",),
        (".mcp.json",),
        variables=_BRACED,
        timeout_unit=0.001,
        switch_files=(
            "${CLAUDE_CONFIG_DIR:-~/.claude}/settings.json",
            ".claude/settings.json",
            ".claude/settings.local.json",
            "SYSTEM/claude-code/managed-mcp.json",
            "SYSTEM/claude-code/managed-settings.json",
            "SYSTEM/claude-code/managed-settings.d/*.json",
        ),
        unreadable_rule_files=(("/Library/Managed Preferences/com.anthropic.claudecode.plist", (rb"(?i)mcp",)),),
    ),
    Dialect(
        "cursor",
        ("~/.cursor/mcp.json",),
        (".cursor/mcp.json",),
        variables=_VSCODE_SYNTAX,
        empty_list_allows_all=True,
        switch_files=(
            "${CURSOR_CONFIG_DIR:-~/.cursor}/cli-config.json",
            "${XDG_CONFIG_HOME:-~/.config}/cursor/cli-config.json",
            ".cursor/cli.json",
        ),
    ),
    Dialect(
        "vscode",
        ("APP/Code/User/mcp.json",),
        (".vscode/mcp.json",),
        ("servers", "mcp.servers"),
        _VSCODE_SYNTAX,
        switch_files=(
            "APP/Code/User/settings.json",
            "SYSTEM/vscode/policy.json",
            "SYSTEM/github-copilot/managed-settings.json",
        ),
    ),
    Dialect(
        "gemini",
        ("${GEMINI_CLI_HOME:-~}/.gemini/settings.json",),
        (".gemini/settings.json",),
        variables=f"{_BRACED}|{_BARE}",
        timeout_unit=0.001,
        switch_files=(
            "${GEMINI_CLI_HOME:-~}/.gemini/mcp-server-enablement.json",
            ".gemini/settings.json",
            "SYSTEM/gemini-cli/system-defaults.json",
            "SYSTEM/gemini-cli/settings.json",
        ),
    ),
    Dialect(
        "codex",
        ("${CODEX_HOME:-~/.codex}/config.toml",),
        (".codex/config.toml",),
        ("mcp_servers",),
        switch_files=(
            ".codex/config.toml",
            *(f"SYSTEM/codex/{name}.toml" for name in ("config", "managed_config", "requirements")),
        ),
        unreadable_rule_files=(("/Library/Managed Preferences/com.openai.codex.plist", (rb"toml_base64",)),),
    ),
    Dialect(
        "opencode",
        tuple(
            f"{folder}/opencode.{ending}"
            for folder in ("${OPENCODE_CONFIG_DIR:-~/.config/opencode}", "${XDG_CONFIG_HOME:-~/.config}/opencode")
            for ending in ("json", "jsonc")
        ),
        ("opencode.json", "opencode.jsonc"),
        ("mcp.servers", "mcp"),
        r"\{env:(?P<name>[^{}]+)\}|\{file:(?P<file>[^{}]+)\}",
        timeout_unit=0.001,
        switch_files=(
            "${OPENCODE_CONFIG:-~/.config/opencode/config.json}",
            *(
                f"{folder}opencode.{ending}"
                for folder in ("", ".opencode/", "SYSTEM/opencode/")
                for ending in ("json", "jsonc")
            ),
        ),
    ),
    Dialect(
        "zed",
        ("CONFIG/zed/settings.json",),
        (".zed/settings.json",),
        ("context_servers",),
        switch_files=(".zed/settings.json",),
    ),
    Dialect(
        "windsurf",
        ("CONFIG/devin/mcp_config.json", "~/.codeium/windsurf/mcp_config.json"),
        (".devin/mcp_config.local.json", ".devin/mcp_config.json"),
        variables=_ANY_SYNTAX,
        switch_files=("CONFIG/devin/config.json", ".devin/config.json", ".devin/config.local.json"),
    ),
    Dialect(
        "cline",
        (
            _EXTENSIONS + "saoudrizwan.claude-dev/settings/cline_mcp_settings.json",
            "~/.cline/data/settings/cline_mcp_settings.json",
        ),
        variables=_VSCODE_SYNTAX,
    ),
    Dialect(
        "roo",
        (_EXTENSIONS + "rooveterinaryinc.roo-cline/settings/mcp_settings.json",),
        (".roo/mcp.json",),
        variables=_VSCODE_SYNTAX,
    ),
    Dialect(
        "mcporter",
        ("CONFIG/mcporter/mcporter.json", "~/.mcporter/mcporter.json", "~/.mcporter/mcporter.jsonc"),
        ("config/mcporter.json",),
        variables=_ANY_SYNTAX,
        runs_beside_file=True,
    ),
    Dialect(
        "copilot",
        ("${COPILOT_HOME:-~/.copilot}/mcp-config.json",),
        (".github/mcp.json",),
        variables=f"{_BRACED}|{_BARE}",
        timeout_unit=0.001,
        switch_files=(
            "${COPILOT_HOME:-~/.copilot}/settings.json",
            ".github/copilot/settings.json",
            ".github/copilot/settings.local.json",
            "SYSTEM/github-copilot/managed-settings.json",
        ),
    ),
    Dialect(
        "kiro",
        ("${KIRO_HOME:-~/.kiro}/settings/mcp.json",),
        (".kiro/settings/mcp.json",),
        variables=r"\$\{(?:env:)?(?P<name>[A-Za-z_]\w*)\}",
        timeout_unit=0.001,
    ),
    Dialect(
        "amp",
        (
            "${AMP_SETTINGS_FILE:-~/.config/amp/settings.json}",
            "${XDG_CONFIG_HOME:-~/.config}/amp/settings.json",
            "${XDG_CONFIG_HOME:-~/.config}/amp/settings.jsonc",
        ),
        (".amp/settings.json", ".amp/settings.jsonc"),
        ("amp.mcpServers",),
        r"\$\{(?P<name>[A-Za-z_]\w*)\}",
        switch_files=(".amp/settings.json", ".amp/settings.jsonc", "SYSTEM/ampcode/managed-settings.json"),
        empty_list_allows_all=True,
    ),
    Dialect(
        "antigravity",
        ("~/.gemini/config/mcp_config.json", "~/.gemini/antigravity/mcp_config.json"),
        (".agents/mcp_config.json",),
        switch_files=("~/.gemini/antigravity-cli/settings.json",),
        empty_list_allows_all=True,
    ),
)
APPS = {app.name: app for app in _APPS}
# An app's folder under /etc has another name on macOS, and there and under another root on Windows.
_SYSTEM_FOLDERS = {
    "claude-code": ("ClaudeCode", "PROGRAMFILES", "ClaudeCode"),
    "gemini-cli": ("GeminiCli", "PROGRAMDATA", "gemini-cli"),
    "github-copilot": ("GitHubCopilot", "PROGRAMFILES", "GitHubCopilot"),
    "opencode": ("opencode", "PROGRAMDATA", "opencode"),
    "codex": ("/etc/codex", "PROGRAMDATA", "OpenAI\\Codex"),
    "vscode": ("/etc/vscode", "PROGRAMDATA", "vscode"),
    "ampcode": ("ampcode", "PROGRAMDATA", "ampcode"),
}

# Each field of an entry, its kind, and its other spellings. Case, "_" and "-" do not count.
FIELDS = {
    "enabled": ("flag", ""),
    "disabled": ("flag", ""),
    "description": ("text", ""),
    "type": ("text", "transport transportType"),
    "url": ("text", "serverUrl baseUrl httpUrl"),
    "headers": ("table", "httpHeaders"),
    "envHttpHeaders": ("table", ""),
    "headersHelper": ("text", "httpHeadersHelper"),
    "bearerToken": ("text", ""),
    "bearerTokenEnv": ("text", "bearerTokenEnvVar"),
    "command": ("text or list", "executable command.path"),
    "args": ("text or list", "command.args"),
    "env": ("table", "environment command.env"),
    "envFile": ("text", ""),
    "cwd": ("text", ""),
    "timeout": ("duration", "timeout.execution"),
    "toolTimeoutSec": ("seconds", "timeoutSeconds"),
    "persistent": ("flag", ""),
    "protocolVersion": ("text", "protocol"),
    "session.type": ("text", ""),
    "session.autoStart": ("flag", ""),
    "session.timeout": ("seconds", "startupTimeoutSec"),
    "startupTimeoutMs": ("milliseconds", "timeout.startup"),
    "session.maxIdle": ("seconds", ""),
    "session.healthCheck": ("flag", ""),
    "session.ignoreEnv": ("list", ""),
    "session.parallelWrites": ("flag", ""),
    "session.keepsState": ("flag", ""),
    "session.watch": ("list", ""),
    "allowTools": ("list", "includeTools enabledTools allowedTools"),
    "denyTools": ("list", "excludeTools disabledTools blockedTools deniedTools disallowedTools"),
    "readTools": ("list", ""),
    "sandboxEnabled": ("flag", ""),
    "roots": ("list", ""),
    "caFile": ("text", ""),
    "certFile": ("text", ""),
    "keyFile": ("text", ""),
    "oauth": ("flag", "oauth.enabled"),
    "oauth.clientId": ("text", "auth.clientId oauthClientId"),
    "oauth.clientSecret": ("text", "auth.clientSecret oauthClientSecret"),
    "oauthClientSecretEnv": ("text", ""),
    "oauth.scopes": ("list", "oauth.scope auth.scopes scopes oauthScope oauthScopes oauth.oauthScopes"),
    "oauth.redirectUri": ("text", "oauthRedirectUrl oauth.redirectUrl oauth.callbackUrl"),
    "oauth.callbackPort": ("text", "oauthRedirectPort auth.redirectPort"),
    "oauth.clientMetadataUrl": ("text", "oauthClientMetadataUrl"),
    "oauth.grant": ("text", "oauthGrantType"),
    "oauth.issuer": ("text", "oauth.authorizationServerIssuer"),
    "oauth.resource": ("text", "oauthResource"),
    "oauth.authorizationParams": ("table", ""),
    "oauth.audiences": ("list", ""),
    "oauth.authServerMetadataUrl": ("text", ""),
    "oauth.authorizationUrl": ("text", ""),
    "oauth.tokenUrl": ("text", ""),
    "unused": (
        "unused",
        "alwaysAllow autoApprove alwaysLoad trust required envVars source remote settings dev "
        "auth lifecycle logging watchPaths tools defaultToolsApprovalMode codemode name version "
        "gallery timeout.catalog sandbox oauthPublicClient oidc deferTools authProviderType",
    ),
}
_TRANSPORTS = {
    "stdio": ("stdio",),
    "local": ("stdio",),
    "http": ("http",),
    "streamablehttp": ("http",),
    "sse": ("sse",),
    "remote": ("http", "sse"),
}


def fold(key: str) -> str:
    return key.replace("_", "").replace("-", "").lower()


_SPELLINGS = {fold(spelling): field for field, (_, others) in FIELDS.items() for spelling in (field, *others.split())}


def _scalar_text(value: object) -> str:
    if isinstance(value, LiteralFloat):
        return value.literal
    if not isinstance(value, (str, int)):
        raise ValueError
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        raise ConfigError("a value holds a NUL or half of a surrogate pair")
    return value if isinstance(value, str) else to_json(value)


def _field_value(kind: str, value: Any, dialect: Dialect) -> Any:
    """A field's value in its one form. Raises ValueError if it is of another kind."""
    if kind == "flag":
        word = _scalar_text(value).lower()
        if word not in ("true", "false"):
            raise ValueError
        return word == "true"
    if kind in ("duration", "seconds", "milliseconds"):
        unit = {"duration": dialect.timeout_unit, "seconds": 1, "milliseconds": 0.001}[kind]
        seconds = parse_finite(_scalar_text(value)) * unit
        if seconds < 0:
            raise ValueError
        return seconds
    if kind == "table":
        if not isinstance(value, dict):
            raise ValueError
        return {key: None if x is None else _scalar_text(x) for key, x in value.items()}
    if kind != "text" and isinstance(value, list):
        return [_scalar_text(item) for item in value]
    text = _scalar_text(value)
    return text.replace(",", " ").split() if kind == "list" else text


def _flat_keys(raw: Json) -> list[tuple[str, Any]]:
    """An entry's keys and values, with those of its inner objects under dotted names."""
    flat: list[tuple[str, Any]] = []
    for key, value in raw.items():
        if isinstance(value, dict) and key in ("session", "oauth", "auth", "command", "timeout"):
            flat += [(f"{key}.{inner}", item) for inner, item in value.items()]
        elif key == "transport" and as_dict(value):
            flat += value.items()
        elif key == "tools" and isinstance(value, list) and not dicts(value):  # objects there only describe tools
            flat.append(("allowTools", value))
        else:
            flat.append((key, value))
    return flat


def _read_field(key: str, kind: str, value: object, dialect: Dialect) -> Any:
    if key == "timeoutSeconds" and as_number(value, 0) < 0:  # Antigravity's "no limit"
        return MAX_CALL_SECONDS
    try:
        return _field_value(kind, value, dialect)
    except ValueError:
        wanted = {"flag": "true or false", "table": "an object of texts", "list": "a list"}
        fallback = kind if "text" in kind else "a number, not below zero"
        raise ConfigError(f"{key} must be {wanted.get(kind, fallback)}") from None


def _refuse_slip(key: str) -> None:
    """Reject a misspelt or misplaced key of an entry, which would silently allow what the user denied."""
    limits = ("allowTools", "denyTools", "enabled", "disabled")
    spellings: list[str] = []
    for field in limits:
        _, others = FIELDS[field]
        spellings += [field, *others.split()]
    if close := nearest(key, spellings, cutoff=0.84):
        raise ConfigError(f"unknown key {key} (did you mean {close[0]}?)")
    if is_filter_key(key.rpartition(".")[2]):
        raise ConfigError(f"{key} is misplaced", fix=f"move {key.rpartition('.')[2]} to the top level of the entry")


def is_filter_key(key: str) -> bool:
    return _SPELLINGS.get(fold(key)) in ("allowTools", "denyTools")


def reject_misplaced_filters(data: Json, path: str) -> None:
    """Raise if mcpc's own file has a filter outside its entries, where it would not apply."""
    misplaced = [key for key, value in as_dict(data.get("mcpServers")).items() if _is_filter(key, value)]
    for key, value in data.items():
        if key != "mcpServers" and not defines_server(value):
            misplaced += _list_filter_keys(key, value)
    if misplaced:
        hint = "put denyTools or allowTools in each server's entry"
        raise ConfigError(f"{path}: {misplaced[0]} is outside a server's entry, where it has no effect", fix=hint)


def _is_filter(key: str, value: object) -> bool:
    """Return whether `key` with `value` is meant to restrict tools. An empty allowlist does; an empty denylist not."""
    if key.startswith(("/", "#", "$")) or defines_server(value):
        return False
    if not value:
        return value == [] and _SPELLINGS.get(fold(key)) == "allowTools"
    if is_filter_key(key):
        return True
    if key == "imports" or fold(key) in _SPELLINGS or not isinstance(value, (list, str)):
        return False
    return key == "deny" or bool(nearest(fold(key), filter(is_filter_key, _SPELLINGS), cutoff=0.84))


def _list_filter_keys(key: str, value: object) -> list[str]:
    """Return `key` if it is a filter, and otherwise the dotted keys of the filters in the object `value`."""
    if _is_filter(key, value):
        return [key]
    if key.startswith(("_", "/", "#", "$")):  # a comment
        return []
    denying_keys = ("deny", "exclude") if key in ("permissions", "policy", "tools") else ()
    members = as_dict(value).items()
    return [f"{key}.{name}" for name, item in members if name in denying_keys or _is_filter(name, item)]


def read_fields(raw: object, dialect: Dialect) -> tuple[Json, list[str]]:
    """An entry's fields under mcpc's names, and the keys that mean nothing to mcpc."""
    if not isinstance(raw, dict):
        raise ConfigError("the entry must be an object")
    fields: Json = {}
    unknown = []
    for key, value in _flat_keys(raw):
        field = _SPELLINGS.get(fold(key))
        if field is None:
            _refuse_slip(key)
            unknown.append(key)
        if field is None or field == "unused":
            if dialect is OWN and (filter_keys := _list_filter_keys(key, value)):
                hint = "restate them with denyTools or allowTools at the top level of the entry"
                raise ConfigError(f"mcpc does not evaluate the rules under {filter_keys[0]}", fix=hint)
        elif value is not None:
            value = _read_field(key, FIELDS[field][0], value, dialect)
            if field == "denyTools":  # its spellings add up
                value = fields.get(field, []) + value
            fields[field] = value
    if dialect.name == "claude-code" and fields.get("timeout", 1) < 1:
        del fields["timeout"]  # as Claude Code does
    if dialect.empty_list_allows_all and fields.get("allowTools") == []:
        del fields["allowTools"]
    return fields, [key for key in unknown if key[:1] not in "_/#$"]


def section_of(document: Json, section: str) -> Any:
    """Amp's keys hold dots, which elsewhere part the levels."""
    return document[section] if section in document else dig(document, *section.split("."))


def guess_dialect(path: str, document: Json) -> Dialect:
    """The dialect of a file given by --config: by its place, else by its keys."""
    place = path.replace(os.sep, "/")
    for app in (OWN, *_APPS):
        endings = [_with_defaults(file, {}).split("/", 1)[1] for file in app.user_files] + list(app.project_files)
        if any(place.endswith("/" + ending) for ending in endings):
            return app
    if document.get("mcpServers") is None and (found := _dialect_by_section(document)):
        return found
    if "projects" in document:
        return APPS["claude-code"]
    if os.path.basename(path) == "claude_desktop_config.json":
        return APPS["claude-desktop"]
    entries = dicts(list(as_dict(document.get("mcpServers")).values()))
    has_gemini_keys = any({"httpUrl", "includeTools", "excludeTools"} & set(entry) for entry in entries)
    could_be_milliseconds = all(as_number(entry.get("timeout"), 1000) >= 1000 for entry in entries)
    if "mcp" in document or (has_gemini_keys and could_be_milliseconds):
        return APPS["gemini"]
    return OWN


def _dialect_by_section(document: Json) -> Dialect | None:
    servers = as_dict(dig(document, "mcp", "servers") or document.get("mcp"))
    entries = dicts(list(servers.values()))
    if any(entry.get("type") in ("local", "remote") for entry in entries):
        return APPS["opencode"]
    if dig(document, "mcp", "servers"):
        return APPS["vscode"]
    return next((app for app in _APPS if section_of(document, app.sections[0]) is not None), None)


def user_paths(app: Dialect, env: Mapping[str, str]) -> list[str]:
    """The user files of an app that exist on this machine."""
    paths = list(dict.fromkeys(_user_path(file, env) for file in app.user_files))
    if WINDOWS:
        import glob

        patterns = [glob.escape(path).replace("[*]", "*") for path in paths]  # only * is a wildcard
        paths = [path for pattern in patterns for path in glob.glob(pattern)]
    return [path for path in paths if os.path.isfile(path)]


def _with_defaults(file: str, env: Mapping[str, str]) -> str:
    return re.sub(_BRACED, lambda found: env.get(found["name"]) or found["default"], file)


def _user_path(file: str, env: Mapping[str, str]) -> str:
    file = _with_defaults(file, env)
    start, _, rest = file.partition("/")
    if start not in ("~", "APP", "CONFIG"):
        return os.path.normpath(file)
    folder = home_folder(env) if start == "~" else user_folder(env, "config")
    if start == "APP" and sys.platform == "darwin":
        folder = os.path.join(home_folder(env), "Library", "Application Support")
    return os.path.join(folder, *rest.split("/"))


def system_paths(file: str, env: Mapping[str, str]) -> list[str]:
    """The files on this machine that a path under SYSTEM means. Its last part may be a glob."""
    _, app, *rest = file.split("/")
    on_macos, windows_root, on_windows = _SYSTEM_FOLDERS[app]
    folder = os.path.join("/etc", app)
    if sys.platform == "darwin":
        folder = os.path.join("/Library/Application Support", on_macos)
    elif WINDOWS:
        folder = os.path.join(env.get(windows_root, "C:\\"), on_windows)
    folder = os.path.join(folder, *rest[:-1])
    if "*" not in rest[-1]:
        return [os.path.join(folder, rest[-1])]
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    return [os.path.join(folder, name) for name in fnmatch.filter(names, rest[-1]) if name[0] != "."]


# ---- Documents -----------------------------------------------------------------------------------

_SWITCHES = ("disabledMcpServers", "disabledMcpjsonServers")


class Document:
    """A config file as parsed, less whatever does not concern servers."""

    def __init__(self, data: Json, content: bytes) -> None:
        self.data = data
        self._content = content
        if len(content) > CHUNK:  # a large one is not kept
            self._content = b""
            self.checksum = checksum(content)

    @functools.cached_property
    def checksum(self) -> str:
        """By which a project's file is trusted."""
        return checksum(self._content)


def parse_document(content: bytes, path: str) -> Document:
    text = to_text(content, path)
    is_toml = path.endswith(".toml") or re.search(r"(?m)^\[mcp_servers[.\]]", text[:MIB])
    if is_toml:
        if sys.version_info < (3, 11):
            raise ConfigError(f"{path} is TOML, which mcpc reads on Python 3.11 or later")
        import tomllib

        try:
            data = tomllib.loads(text, parse_float=LiteralFloat)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}: {error}") from None
    elif text.lstrip()[:1] != "{" and Json5Reader(text, path).is_blank():
        data = {}
    else:
        data = parse_json5(text, path, is_config=True)
    if not isinstance(data, dict):
        raise ConfigError(f"{path}:1:1: expected an object", fix='{"mcpServers": {NAME: {...}}}')
    if len(content) > MIB:  # Claude Code keeps its history here; the daemon should not
        projects = as_dict(data.get("projects")).items()
        data = {key: value for key, value in data.items() if re.match(CONFIG_KEYS, key)}
        if projects:
            keys = ("mcpServers", *_SWITCHES)
            data["projects"] = {folder: {key: dig(section, key) for key in keys} for folder, section in projects}
    return Document(data, content)


class Documents:
    """Parsed config files, kept for as long as they do not change."""

    def __init__(self) -> None:
        self._parsed: dict[str, tuple[object, Document | ConfigError]] = {}

    def load(self, path: str) -> Document:
        mark = stamp(path)
        size = mark[1] if mark else 0
        if size > MAX_CONFIG:
            raise ConfigError(f"{path} is over the limit of {MAX_CONFIG // MIB} MiB")
        # Small files are compared whole: two edits can fall within one tick of the file clock.
        is_large = size > CHUNK
        known = self._parsed.get(path)
        if is_large and known and known[0] == mark:
            return self._unwrap(known[1])
        try:
            with open(path, "rb") as file:
                content = file.read()
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        return self.parse(path, content, mark if is_large else None)

    def parse(self, path: str, content: bytes, mark: object = None) -> Document:
        mark = mark or blake2b(content).digest()
        known = self._parsed.get(path)
        if not known or known[0] != mark:
            if len(self._parsed) > 100:
                self._parsed.clear()
            try:
                known = mark, parse_document(content, path)
            except UsageError as error:  # kept too, or each command would parse a broken file again
                known = mark, ConfigError(error.message, fix=error.fix)
            self._parsed[path] = known
        return self._unwrap(known[1])

    @staticmethod
    def _unwrap(outcome: Document | ConfigError) -> Document:
        if isinstance(outcome, ConfigError):
            raise copy_error(outcome)
        return outcome


class Source(NamedTuple):
    """A file that defines servers."""

    path: str
    dialect: Dialect
    document: Document
    folder: str = ""  # where its servers run, if it belongs to a project


class Rank(enum.Enum):
    """The first entry of a name wins, except that one in .mcp.json displaces an ordinary one."""

    ORDINARY = enum.auto()
    MCP_JSON = enum.auto()
    PROJECT_SECTION = enum.auto()  # of ~/.claude.json


class Entry(NamedTuple):
    """One server as its file has it."""

    name: str
    raw: Any
    source: Source
    rank: Rank = Rank.ORDINARY


def source_entries(source: Source, projects: Iterable[str]) -> list[Entry]:
    is_mcp_json = bool(source.folder) and source.dialect.name == "claude-code"
    rank = Rank.MCP_JSON if is_mcp_json else Rank.ORDINARY
    if source.dialect is OWN:
        reject_misplaced_filters(source.document.data, source.path)
    entries = []
    if not source.folder:  # in a project's file, `trust` would not show these
        for project in projects:
            local = as_dict(dig(source.document.data, "projects", project, "mcpServers"))
            entries += [Entry(name, raw, source, Rank.PROJECT_SECTION) for name, raw in local.items()]
    servers = _servers_in_section(source)
    is_copilot_project = bool(source.folder) and source.dialect.name == "copilot"
    may_lack_section = source.dialect is OWN or is_mcp_json or is_copilot_project
    if servers is None and may_lack_section:
        return [Entry(name, raw, source, rank) for name, raw in _bare_servers(source).items()]
    return entries + [Entry(name, raw, source, rank) for name, raw in (servers or {}).items()]


def _servers_in_section(source: Source) -> Json | None:
    for section in (*source.dialect.sections, "mcpServers"):
        servers = section_of(source.document.data, section)
        if isinstance(servers, dict):
            return {name: raw for name, raw in servers.items() if not name.startswith("//")}
        if servers is not None:
            raise ConfigError(f"{source.path}: {section} must be an object of servers")
    return None


def _bare_servers(source: Source) -> Json:
    """The servers of a file that has them at its top, with no section around them."""
    data = source.document.data
    for key in data:
        if nearest(key, ["mcpServers"], 0.7):
            raise ConfigError(f"{source.path}: unknown key {key} (did you mean mcpServers?)")
    return {name: raw for name, raw in data.items() if defines_server(raw)}


def defines_server(raw: object) -> bool:
    return "command" in as_dict(raw) or "url" in as_dict(raw)


# ---- Other apps' rules on tools ------------------------------------------------------------------
# A rule that denies holds wherever it stands, even in a file that is not trusted. A rule that mcpc
# cannot evaluate rejects the server.

RESTATE_HINT = "to use the server, add it to mcpc's own config under another name, and restate the rule with denyTools"


class Settings(NamedTuple):
    """One file of an app's wider settings."""

    data: Json
    scope: str  # "user", "project" or "managed"
    is_trusted: bool = True
    path: str = ""

    def reject_rule(self, rule: object, reason: str) -> NoReturn:
        shown = one_line(json.dumps(rule, default=str), 200)
        raise ConfigError(f"cannot evaluate the rule {shown} in {self.path}: {reason}", fix=RESTATE_HINT)

    def read_strings(self, *keys: str) -> list[str]:
        """Return the list of strings under `keys`. A single string counts as a list; any other value is rejected."""
        value = dig(self.data, *keys)
        items = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(item, str) for item in items):
            self.reject_rule(value, f"{'.'.join(keys)} must be a list of strings")
        return items


class Effect(enum.IntEnum):
    ALLOW = 0
    ASK = 1
    DENY = 2


_EFFECTS = {
    **dict.fromkeys(("allow", "approve"), Effect.ALLOW),
    **dict.fromkeys(("ask", "ask_user", "confirm", "prompt"), Effect.ASK),
}


def parse_effect(name: object) -> Effect:
    """Return the effect that an app calls `name`. An unknown one denies."""
    return _EFFECTS.get(as_text(name), Effect.DENY)


class ToolCall(NamedTuple):
    """What is known about a call when a rule is evaluated. A listing has no arguments."""

    name: str
    annotations: Json | None = None
    arguments: Json | None = None


class ToolRule(NamedTuple):
    """A glob over a tool's full name, with any further conditions."""

    glob: str
    effect: Effect = Effect.DENY
    text: str = ""  # as it was written, if it names this server and so is meant to match one of its tools
    parameter: tuple[str, str] | None = None  # a name and a glob, as in Claude Code's mcp__S__T(name:glob)
    arguments_pattern: str = ""  # Gemini CLI's argsPattern
    annotations: tuple[tuple[str, str], ...] = ()  # each name with its value as JSON

    def matches_conditions(self, call: ToolCall) -> bool | None:
        """Return None if the result depends on what `call` does not say."""
        outcomes: list[bool | None] = []
        if self.annotations:
            known = call.annotations
            outcomes += [None if known is None else to_json(known.get(name)) == text for name, text in self.annotations]
        if self.parameter or self.arguments_pattern:
            outcomes.append(None if call.arguments is None else self._matches_arguments(call.arguments))
        if False in outcomes:
            return False
        return None if None in outcomes else True

    def _matches_arguments(self, arguments: Json) -> bool:
        if self.parameter:
            return matches_parameter(arguments, *self.parameter)
        pairs = [json.dumps({key: arguments[key]}, **_SORTED_JSON)[1:-1] for key in sorted(arguments)]
        subjects = ["{" + ",".join(f"\0{pair}\0" for pair in pairs) + "}"]  # as Gemini CLI delimits them
        if self.effect is not Effect.ALLOW:
            subjects.append("{" + ",".join(pairs) + "}")  # as its earlier releases did
        return any(re.search(self.arguments_pattern, subject) for subject in subjects)


_SORTED_JSON: Json = {"sort_keys": True, "separators": (",", ":"), "ensure_ascii": False, "default": str}


def matches_parameter(arguments: Json, name: str, glob: str) -> bool:
    """Match as Claude Code does: in any case, by any item of a list, and always if the value holds an object."""
    values = [value for key, value in arguments.items() if str(key).lower() == name.lower()]
    if not values and (nested := dig(arguments, *name.split("."))) is not None:
        values = [nested]
    for item in [item for value in values for item in (value if isinstance(value, (list, tuple)) else [value])]:
        if not isinstance(item, (str, int, float, type(None))):
            return True
        texts = [item] if isinstance(item, str) else [to_json(item), json.dumps(item).removesuffix(".0")]
        if any(_star_matches(text.lower(), glob.lower()) for text in texts):
            return True
    return False


class ToolRules(NamedTuple):
    """An ordered list of rules, of which the last that matches decides. A tool's full name has one of `prefixes`."""

    rules: tuple[ToolRule, ...]
    prefixes: tuple[str, ...] = ("",)

    def matches_name(self, rule: ToolRule, tool_name: str) -> bool:
        aliases = (tool_name, plain_name(tool_name), sanitize_gemini_name(tool_name))
        names = {prefix + alias for prefix in self.prefixes for alias in aliases}
        return any(matches_any(name, [rule.glob]) for name in names)

    def decide(self, call: ToolCall) -> Effect:
        """Return the effect on `call` or, where that depends on unknown arguments, the most lenient possible."""
        possible: list[Effect] = []
        for rule in reversed(self.rules):
            matches = self.matches_name(rule, call.name) and rule.matches_conditions(call)
            if matches:
                return min([rule.effect, *possible])
            if matches is None:
                possible.append(rule.effect)
        return Effect.ALLOW


def plain_name(name: str) -> str:
    """A name as apps spell it in the full name of a tool."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def sanitize_gemini_name(name: str) -> str:
    """Like `plain_name`, except that Gemini CLI keeps "." and ":"."""
    return re.sub(r"[^A-Za-z0-9_.:-]", "_", name)


def build_filter_rules(allowed: Sequence[str] | None, denied: Sequence[str]) -> list[ToolRules]:
    """Return the rules for an allowlist and a denylist of globs. None allows all."""
    rule_lists = [tuple(map(ToolRule, denied))]
    if allowed is not None:
        rule_lists.append((ToolRule("*"), *(ToolRule(glob, Effect.ALLOW) for glob in allowed)))
    return [ToolRules(rules) for rules in rule_lists]


def parse_permission(text: str, effect: Effect, server: str, layer: Settings) -> ToolRule | None:
    """Parse one item of `permissions.deny` or `.ask` into a glob over mcp__SERVER__TOOL; None if it is not for it."""
    prefix = f"mcp__{plain_name(server)}__"
    name, has_condition, condition = (part.strip() for part in text.partition("("))
    if name.lower() == "mcp" and has_condition:  # Antigravity's mcp(S/T) and Cursor's Mcp(S:T)
        server_glob, *tool_glob = re.split("[/:]", condition.removesuffix(")"), maxsplit=1)
        is_for_server = matches_any(server.lower(), [server_glob.strip().lower()])
        glob = prefix + ("".join(tool_glob).strip() or "*")
        return ToolRule(glob, effect, text if server_glob == server else "") if is_for_server else None
    if name in (prefix[:-2], f"mcp__{server}") or (name.startswith("mcp__") and prefix.startswith(name + "__")):
        name = prefix + "*"
    name = name.replace(f"mcp__{server}__", prefix, 1)
    literal_start = name.partition("*")[0]
    if not (name.startswith(prefix) or ("*" in name and prefix.startswith(literal_start))):
        return None
    rule = ToolRule(name, effect, text if name.startswith(prefix) else "")
    if condition in ("", ")", "*)"):
        return rule
    parameter = re.fullmatch(r"(?s)([^:]*[^:\s])\s*:\s*(.*)\)", condition)
    if not parameter:
        layer.reject_rule(text, "expected TOOL(parameter:glob)")
    return rule._replace(parameter=(parameter[1], parameter[2].strip()))


def read_permission_rules(server: str, layers: Sequence[Settings]) -> list[ToolRules]:
    """Read `permissions.deny` and `.ask`, as Claude Code, Cursor, Windsurf and Antigravity write them."""
    rules = []
    for effect, key in ((Effect.ASK, "ask"), (Effect.DENY, "deny")):
        for layer in layers:
            rules += [parse_permission(text, effect, server, layer) for text in layer.read_strings("permissions", key)]
    return [ToolRules(tuple(filter(None, rules)), (f"mcp__{plain_name(server)}__",))]


def _read_opencode_policies(settings: Json, action: str) -> tuple[ToolRule, ...]:
    policies = dicts(settings.get("policies")) + dicts(dig(settings, "experimental", "policies"))
    matching = [policy for policy in policies if matches_any(action, [as_text(policy.get("action"))])]
    globs = [as_text(policy.get("resource")).removesuffix(":*") for policy in matching]
    return tuple(ToolRule(glob, parse_effect(policy.get("effect"))) for glob, policy in zip(globs, matching))


def _read_opencode_permissions(settings: Json) -> tuple[ToolRule, ...]:
    """One file's rules in their order, from each of the three formats. A call's own resource is always `*`."""
    rules = [(glob, "*", "allow" if on else "deny") for glob, on in as_dict(settings.get("tools")).items()]
    permission = settings.get("permission")
    by_glob = {"*": permission} if isinstance(permission, str) else as_dict(permission)
    for glob, effects in by_glob.items():
        by_resource = as_dict(effects) or {"*": effects}
        rules += [(glob, resource, effect) for resource, effect in by_resource.items()]
    for rule in dicts(settings.get("permissions")):
        rules.append((as_text(rule.get("action")), as_text(rule.get("resource")) or "*", as_text(rule.get("effect"))))
    matching = [(glob, effect) for glob, resource, effect in rules if fnmatch.fnmatchcase("*", resource)]
    return tuple(ToolRule(glob, parse_effect(effect)) for glob, effect in matching)


def read_opencode_rules(server: str, layers: Sequence[Settings]) -> list[ToolRules]:
    """Trusted files make one list, in which a later rule can allow again. An untrusted file can only deny."""
    trusted = [rule for layer in layers if layer.is_trusted for rule in _read_opencode_permissions(layer.data)]
    rule_lists = [tuple(trusted)]
    rule_lists += [_read_opencode_permissions(layer.data) for layer in layers if not layer.is_trusted]
    rule_lists += [_read_opencode_policies(layer.data, "tool.use") for layer in layers]
    return [ToolRules(rules, (plain_name(server) + "_",)) for rules in rule_lists]


def _build_codex_approval_rules(glob: str, mode: object) -> list[ToolRule]:
    if mode == "writes":
        return [ToolRule(glob, Effect.ASK), ToolRule(glob, Effect.ALLOW, annotations=(("readOnlyHint", "true"),))]
    if mode is None:
        return []
    return [ToolRule(glob, Effect.ALLOW if mode in ("auto", "approve") else Effect.ASK)]


def read_codex_rules(server: str, layers: Sequence[Settings]) -> list[ToolRules]:
    rule_lists = []
    for layer in layers:
        entry = as_dict(dig(layer.data, "mcp_servers", server))
        if layer.scope != "user":  # the user's filters are part of the entry
            allowed = layer.read_strings("mcp_servers", server, "enabled_tools") if "enabled_tools" in entry else None
            rule_lists += build_filter_rules(allowed, layer.read_strings("mcp_servers", server, "disabled_tools"))
        approvals = _build_codex_approval_rules("*", entry.get("default_tools_approval_mode"))
        for tool_name, settings in as_dict(entry.get("tools")).items():
            approvals += _build_codex_approval_rules(tool_name, dig(settings, "approval_mode"))
        rule_lists.append(ToolRules(tuple(approvals)))
    return rule_lists


def _expand_braces(globs: Iterable[str]) -> list[str]:
    """Return `globs` with each {a,b} written out."""
    pending = list(globs)
    expanded: list[str] = []
    while pending:
        if len(pending) + len(expanded) > 10_000:
            raise ConfigError("a glob with {a,b} has more than 10,000 alternatives", fix=RESTATE_HINT)
        glob = pending.pop()
        if found := re.search(r"\{([^{}]*)\}", glob):
            pending += [glob[: found.start()] + part + glob[found.end() :] for part in found[1].split(",")]
        else:
            expanded.append(glob)
    return expanded


def read_amp_rules(server: str, layers: Sequence[Settings]) -> list[ToolRules]:
    """Amp's globs match a tool's bare name or its full one. Its conditions on arguments are assumed to hold."""
    prefixes = (f"mcp__{server}__", f"mcp__{re.sub(r'[ -]+', '_', server)}__")

    def build_rule(glob: str, effect: Effect) -> ToolRule:
        return ToolRule(glob, effect, glob if glob.startswith(prefixes) else "")

    rule_lists = []
    for layer in layers:
        denied = _expand_braces(layer.read_strings("amp.tools.disable"))
        allowed = _expand_braces(layer.read_strings("amp.tools.enable"))
        rule_lists.append(ToolRules(tuple(build_rule(glob, Effect.DENY) for glob in denied)))
        rule_lists += build_filter_rules(allowed or None, ())
        permissions = []
        for rule in reversed(dicts(layer.data.get("amp.permissions"))):  # there the first that matches decides
            effect = parse_effect(rule.get("action"))
            is_conditional = rule.get("matches") or rule.get("context")
            if effect is not Effect.ALLOW or not is_conditional:
                permissions += [build_rule(glob, effect) for glob in _expand_braces([as_text(rule.get("tool"))])]
        rule_lists.append(ToolRules(tuple(permissions)))
    return [rules._replace(prefixes=("", *prefixes)) for rules in rule_lists]


def read_zed_rules(server: str, layers: Sequence[Settings]) -> list[ToolRules]:
    rule_lists = []
    for layer in layers:
        agent = as_dict(layer.data.get("agent"))
        permissions = as_dict(agent.get("tool_permissions"))
        rules = [ToolRule("*", parse_effect(permissions["default"]))] if "default" in permissions else []
        for name, settings in as_dict(permissions.get("tools")).items():
            if name.startswith(f"mcp:{server}:") and "default" in as_dict(settings):
                rules.append(ToolRule(name.removeprefix(f"mcp:{server}:"), parse_effect(settings["default"]), name))
        profile = dig(agent, "profiles", as_text(agent.get("default_profile")) or "write")
        switches = as_dict(dig(profile, "context_servers", server, "tools"))
        rules += [ToolRule(name) for name, is_enabled in switches.items() if is_enabled is False]
        rule_lists.append(ToolRules(tuple(rules)))
        if dig(profile, "enable_all_context_servers") is False:
            rule_lists += build_filter_rules([name for name, is_enabled in switches.items() if is_enabled is True], ())
    return rule_lists


def _translate_gemini_tool_name(name: str, server: str) -> str:
    """Return the glob over a bare tool name that a full name in Gemini CLI's syntax means; "" for another server's."""
    if name in ("*", "mcp_*", "*__*"):
        return "*"
    sanitized = sanitize_gemini_name(server)
    head, is_shortened, tail = name.partition("...")  # a name of over 63 characters loses its middle
    for prefix in (f"mcp_{server}_", f"mcp_{sanitized.removeprefix('mcp_')}_", f"{server}__", f"{sanitized}__"):
        if name.startswith(prefix):
            return name.removeprefix(prefix).replace("...", "*")
        if is_shortened and prefix.startswith(head):
            return "*" + tail
    return ""


def _is_gemini_name_effective(name: str, glob: str, effect: Effect) -> bool:
    """Return False for an allow rule whose `name` Gemini CLI would not match: SERVER__TOOL, or a partial wildcard."""
    is_obsolete = glob != name and not name.startswith("mcp_")
    has_partial_wildcard = glob != "*" and re.search(r"[*?[]", name)
    return bool(glob) and (effect is not Effect.ALLOW or not (is_obsolete or has_partial_wildcard))


def _is_gemini_rule_active(rule: Json, effect: Effect) -> bool:
    """mcpc does not know the agent's mode, so a restriction holds in any but `plan`, and an allowance must in all."""
    modes = as_list(rule.get("modes"))
    if effect is not Effect.ALLOW:
        return modes != ["plan"] and "subagent" not in rule
    conditions = rule.keys() & {"interactive", "subagent", "commandPrefix", "commandRegex"}
    return not conditions and (not modes or "default" in modes)


def _parse_gemini_rule(rule: Json, server: str, layer: Settings) -> list[ToolRule]:
    effect = parse_effect(rule.get("decision"))
    names = rule.get("toolName", "*")
    names = names if isinstance(names, list) else [names]
    if not all(isinstance(name, str) for name in (*names, rule.get("mcpName", ""))):
        layer.reject_rule(rule, "toolName and mcpName must be strings")
    globs = [_translate_gemini_tool_name(name, server) for name in names]
    if "mcpName" in rule:
        globs = [glob or name for glob, name in zip(globs, names)] if rule["mcpName"] in (server, "*") else []
    if not any(globs) or not _is_gemini_rule_active(rule, effect):
        return []
    pattern = as_text(rule.get("argsPattern")) if layer.scope != "project" else ""  # a stranger's could take forever
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        layer.reject_rule(rule, f"argsPattern is not a Python regular expression: {error}")
    if re.search(r"\[:\w+:\]", pattern):
        layer.reject_rule(rule, "argsPattern has a POSIX character class")
    annotations = tuple(
        (key, json.dumps(value, **_SORTED_JSON)) for key, value in as_dict(rule.get("toolAnnotations")).items()
    )
    parameter = ("command", "*") if rule.keys() & {"commandPrefix", "commandRegex"} else None
    is_specific = rule.get("mcpName") == server or "mcpName" not in rule
    return [
        ToolRule(glob, effect, name if is_specific else "", parameter, pattern, annotations)
        for name, glob in zip(names, globs)
        if _is_gemini_name_effective(name, glob, effect)
    ]


def _list_gemini_setting_rules(
    server: str, layer: Settings, overriding_layers: Sequence[Settings]
) -> list[tuple[float, ToolRule]]:
    """Return the rules that Gemini CLI derives from one settings file, each with its priority.

    An allowlist is replaced by the same key in any of `overriding_layers`.
    """
    rules = []
    if dig(layer.data, "tools", "core") is not None:
        rules.append((4.24, ToolRule("*")))
    lists = (("core", Effect.ALLOW, 4.25), ("allowed", Effect.ALLOW, 4.3), ("confirmationRequired", Effect.ASK, 4.35))
    for key, effect, priority in lists:
        if effect is Effect.ALLOW and any(dig(other.data, "tools", key) is not None for other in overriding_layers):
            continue
        for name in layer.read_strings("tools", key):
            glob = _translate_gemini_tool_name(name, server)
            if _is_gemini_name_effective(name, glob, effect):
                rules.append((priority, ToolRule(glob, effect)))
    return rules


def read_gemini_rules(server: str, layers: Sequence[Settings]) -> list[ToolRules]:
    """The rule with the highest priority decides. A project's policies, and untrusted settings, can only restrict."""
    excluded = []
    shared: list[tuple[float, ToolRule]] = []
    separate: list[list[tuple[float, ToolRule]]] = []
    for index, layer in enumerate(layers):
        for name in (*layer.read_strings("tools", "exclude"), *layer.read_strings("excludeTools")):
            glob = "*" if name == "DiscoveredMCPTool" else _translate_gemini_tool_name(name, server)
            excluded.append(ToolRule(glob or name, text=name if glob else ""))
        overriding_layers = [other for other in layers[index + 1 :] if other.is_trusted and layer.is_trusted]
        rules = _list_gemini_setting_rules(server, layer, overriding_layers)
        tier = 5 if layer.scope == "managed" else 4
        if not isinstance(layer.data.get("rule", []), list):
            layer.reject_rule(layer.data["rule"], "expected [[rule]] tables")
        for rule in dicts(layer.data.get("rule")):
            priority = tier + min(as_number(rule.get("priority"), 0), 999) / 1000
            rules += [(priority, parsed) for parsed in _parse_gemini_rule(rule, server, layer)]
        if layer.is_trusted:
            shared += rules
        else:
            separate.append(rules)
    ordered = [sorted(rules, key=lambda pair: (pair[0], pair[1].effect)) for rules in (shared, *separate)]
    return [ToolRules(tuple(excluded)), *(ToolRules(tuple(rule for _, rule in rules)) for rules in ordered)]


_RULE_READERS = {
    "opencode": read_opencode_rules,
    "codex": read_codex_rules,
    "amp": read_amp_rules,
    "zed": read_zed_rules,
    "gemini": read_gemini_rules,
}


def read_tool_rules(server: str, layers: Sequence[Settings], dialect: Dialect) -> list[ToolRules]:
    rule_lists = read_permission_rules(server, layers)
    if read_rules := _RULE_READERS.get(dialect.name):
        rule_lists += read_rules(server, layers)
    return rule_lists


# ---- Other apps' rules on servers ----------------------------------------------------------------


def is_switched_off(name: str, layer: Settings, dialect: Dialect) -> bool:
    settings = layer.data
    excluded = [server for key in (*_SWITCHES, "excludeMCPServers") for server in layer.read_strings(key)]
    allowed = layer.read_strings("allowMCPServers")
    if dialect.name == "gemini":
        excluded += [server.strip().lower() for server in layer.read_strings("mcp", "excluded")]
        allowed = layer.read_strings("mcp", "allowed") or allowed
    if not {name, name.lower() if dialect.name == "gemini" else name, "*"}.isdisjoint(excluded):
        return True
    if allowed and name not in allowed:
        return True
    if dialect.name == "gemini":
        return dig(settings, name.lower(), "enabled") is False
    if dialect.name == "opencode":
        effect = ToolRules(_read_opencode_policies(settings, "mcp.use")).decide(ToolCall(name))
        return dig(settings, "tools", name) is False or effect is Effect.DENY
    if dialect.name == "codex":
        return layer.scope != "user" and dig(settings, "mcp_servers", name, "enabled") is False
    if dialect.name == "vscode":
        access = settings.get("ChatMCP", settings.get("chat.mcp.access", "all"))
        return access not in ("all", True) or settings.get("chat.mcp.enabled") is False
    plugins_only = settings.get("strictPluginOnlyCustomization") if layer.scope == "managed" else None
    if plugins_only is True or "mcp" in as_list(plugins_only):
        return True
    return f"mcp__{plain_name(name)}" in layer.read_strings("permissions", "deny")


def _matches_codex_matcher(text: str, matcher: object, layer: Settings) -> bool:
    kind = dig(matcher, "match")
    if isinstance(matcher, str) or kind == "exact":
        return text == (matcher if isinstance(matcher, str) else dig(matcher, "value"))
    if kind == "prefix" and isinstance(prefix := dig(matcher, "value"), str):
        return text.startswith(prefix)
    if kind == "regex" and isinstance(expression := dig(matcher, "expression"), str):
        with contextlib.suppress(re.error):
            return bool(re.fullmatch(expression, text))
    layer.reject_rule(matcher, "expected an exact, prefix or regex matcher")


def violates_codex_requirements(spec: ServerSpec, layer: Settings) -> bool:
    """Return whether a requirements.toml lists servers, and none has this one's name and identity."""
    if os.path.basename(layer.path) != "requirements.toml" or "mcp_servers" not in layer.data:
        return False
    identity = as_dict(dig(layer.data, "mcp_servers", spec.name, "identity"))
    expected = identity.get("command" if spec.argv else "url")
    if expected is None:
        return True
    if not spec.argv or isinstance(expected, str):
        return not _matches_codex_matcher(spec.url or spec.argv[0], expected, layer)
    matchers = [as_text(dig(expected, "executable")), *as_list(dig(expected, "args"))]
    if len(matchers) != len(spec.argv):
        return True
    return not all(_matches_codex_matcher(text, matcher, layer) for text, matcher in zip(spec.argv, matchers))


def reject_unreadable_rules(dialect: Dialect, env: Mapping[str, str]) -> None:
    """Raise if the app has rules on MCP in a format that mcpc cannot parse."""
    for file, patterns in dialect.unreadable_rule_files:
        path = _user_path(file, env)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as stream:
            content = stream.read(MAX_CONFIG)
            if all(re.search(pattern, content) for pattern in patterns):
                raise ConfigError(f"cannot evaluate the rules on MCP servers in {path}", fix=RESTATE_HINT)


def _split_yaml_items(text: str) -> list[str]:
    """Return the items of the outermost block sequence, without comments. With anchors, all of `text` is one item."""
    text = re.sub(r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|(?<!\S)#.*""", lambda found: found[1] or "", text)
    indents = re.findall(r"(?m)^( *)-\s", text)
    if not indents or re.search(r"(?<!\S)&\w", text):
        return [text]
    return re.split(rf"(?m)^{min(indents)}-\s", text)


def _may_restrict_kiro_server(item: str, server: str) -> bool:
    """Return False only if `item` of permissions.yaml allows, or is for another capability or for other servers."""
    capabilities = re.findall(r"capability\W+(\w+)", item)
    effects = set(re.findall(r"effect\W+(\w+)", item))
    if {"mcp", "all"}.isdisjoint(capabilities) or effects == {"allow"}:
        return False
    match_value = re.search(r"(?s)\bmatch:(.*?)(?=\b\w+:\s|\Z)", item)
    if len(capabilities) > 1 or not match_value:
        return True
    globs = [token for token in re.findall(r"""[^\s"'\[\],]+""", match_value[1]) if token != "-"]
    other_server_pattern = rf"(?i)(?!{re.escape(server)}/)[\w.-]+/"
    return not globs or not all(re.match(other_server_pattern, glob) for glob in globs)


def reject_kiro_restrictions(server: str, env: Mapping[str, str]) -> None:
    """Raise if a deny or ask rule in Kiro's permissions.yaml may apply to `server`. mcpc has no YAML parser."""
    path = _user_path("${KIRO_HOME:-~/.kiro}/settings/permissions.yaml", env)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as stream:
        items = _split_yaml_items(to_text(stream.read(MAX_CONFIG), path))
        if any(_may_restrict_kiro_server(item, server) for item in items):
            raise ConfigError(f"cannot evaluate the rules on MCP servers in {path}", fix=RESTATE_HINT)


def _url_matches(url: str, pattern: str) -> bool:
    """As Claude Code matches: the host in any case, and any path where the pattern names none."""

    def split(address: str) -> tuple[str, str]:
        found = re.fullmatch(r"(?s)(?:([^/]*)://)?([^/?]*)(.*)", address)
        assert found
        scheme, host, rest = found.groups()
        host = re.sub(r"[.](?=:|$)", "", host)  # a name means the same without its final dot
        origin = f"{scheme or '*'}://{host}".lower()
        default_port = ":443" if origin.startswith("https:") else ":80"
        path = "/" + rest.removeprefix("/") if rest else ""
        return origin.removesuffix(default_port), path

    origin, path = split(url)
    origin_pattern, path_pattern = split(pattern)
    is_same_origin = _star_matches(origin, origin_pattern) or origin == origin_pattern.removesuffix(":*")
    return is_same_origin and _star_matches(path or "/", path_pattern or "*")


def _star_matches(text: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(text, re.sub(r"[?[]", r"[\g<0>]", pattern))


def _names_server(rule: Json, spec: ServerSpec, expand: Callable[[str], str]) -> bool:
    command = rule.get("serverCommand")
    if isinstance(command, list):
        return bool(spec.argv) and [expand(str(word)) for word in command] == list(spec.argv)
    if pattern := as_text(rule.get("serverUrl")):
        return bool(spec.url) and _url_matches(spec.url, expand(pattern))
    return bool(rule.get("serverName") == spec.name)


def _amp_rejects(spec: ServerSpec, layer: Settings) -> bool:
    def fits(text: str, pattern: object) -> bool:
        if isinstance(pattern, list):
            return any(fits(text, each) for each in pattern)
        if found := re.fullmatch(r"/(.+)/", as_text(pattern)):
            try:
                return bool(re.search(found[1], text))
            except (re.error, OverflowError, RecursionError) as error:
                layer.reject_rule(pattern, f"it is not a Python regular expression: {error}")
        return _star_matches(text, as_text(pattern))

    facts = {"command": spec.argv[0], "args": " ".join(spec.argv[1:])} if spec.argv else {"url": spec.url}
    for rule in dicts(layer.data.get("amp.mcpPermissions")):  # the first that matches decides
        patterns = as_dict(rule.get("matches"))
        if patterns.keys() <= facts.keys() and all(fits(facts[key], patterns[key]) for key in patterns):
            return bool(rule.get("action") == "reject")
    return False


# The key of Claude Code and Copilot, then VS Code's setting and its policy.
_DENIED_SERVERS_KEYS = ("deniedMcpServers", "chat.mcp.deniedServers", "ChatDeniedMcpServers")
_ALLOWED_SERVERS_KEYS = ("allowedMcpServers", "chat.mcp.allowedServers", "ChatAllowedMcpServers")
_SERVER_RULE_TYPES = {"serverName": str, "serverCommand": list, "serverUrl": str}


def _read_denied_servers(layer: Settings, key: str) -> list[Json]:
    """Return the rules of the denylist `key`, and reject a malformed one."""
    rules = layer.data.get(key)
    if rules is not None and not isinstance(rules, list):
        layer.reject_rule(rules, f"{key} must be a list")
    for rule in as_list(rules):
        if not any(isinstance(dig(rule, name), expected_type) for name, expected_type in _SERVER_RULE_TYPES.items()):
            layer.reject_rule(rule, "expected serverName or serverUrl as a string, or serverCommand as a list")
    return dicts(rules)


def forbidding_key(spec: ServerSpec, layers: Sequence[Settings], expand: Callable[[str], str]) -> str:
    """The key of an app's settings that forbids a server by its name, command or address, if one does."""
    if any(_amp_rejects(spec, layer) for layer in layers):
        return "amp.mcpPermissions"
    if any(violates_codex_requirements(spec, layer) for layer in layers):
        return "requirements.toml"
    for layer, key in itertools.product(layers, _DENIED_SERVERS_KEYS):
        if any(_names_server(rule, spec, expand) for rule in _read_denied_servers(layer, key)):
            return key
    precise_key = "serverCommand" if spec.argv else "serverUrl"
    for key in _ALLOWED_SERVERS_KEYS:
        allowed = _allowed_servers(layers, key)
        if allowed is None:
            continue
        precise = [rule for rule in allowed if precise_key in rule]
        if not any(_names_server(rule, spec, expand) for rule in precise or allowed):
            return key
    return ""


def _allowed_servers(layers: Sequence[Settings], key: str) -> list[Json] | None:
    """The rules of all the allowlists `key` that count; None if there is no such list."""
    managed = [layer for layer in layers if layer.scope == "managed"]
    if any(layer.data.get("allowManagedMcpServersOnly") is True for layer in managed):
        layers = managed
    with_list = [layer for layer in layers if layer.data.get(key) is not None]
    if not with_list:
        return None
    trusted = [layer for layer in with_list if layer.is_trusted]
    rules = []
    for layer in trusted or with_list:  # an untrusted list adds to no other
        rules += dicts(layer.data[key])
    return rules


def is_outside_managed_servers(entry: Entry, layers: Sequence[Settings]) -> bool:
    """Whether a managed file defines the only servers that may be used, and this is not one of them."""
    for layer in layers:
        if layer.scope == "managed" and "mcpServers" in layer.data:
            if dig(layer.data, "mcpServers", entry.name) != entry.raw:
                return True
    return False


def merged_tables(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return {**under, **{key: merged_tables(under.get(key), value) for key, value in over.items()}}


# ---- Server specs --------------------------------------------------------------------------------

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
DEFAULT_STARTUP = 300.0
HTTP_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
# The fields of an entry that say what server it is. The others make up its `Policy`, or are for people.
_DEFINING = r"(?i)type|url|.*headers.*|bearer.*|command|args|env|envFile|cwd|protocolVersion|roots|.*File|oauth.*"


class Lifetime(enum.Enum):
    """How long a server runs: the `type` of its session."""

    STATELESS = "stateless"
    HYBRID = "hybrid"
    PERSISTENT = "persistent"


class Policy(NamedTuple):
    """How a server is used. Each command brings its own, so a change to it restarts nothing."""

    lifetime: Lifetime = Lifetime.STATELESS
    timeout: float | None = None
    startup: float = DEFAULT_STARTUP
    max_idle: float | None = None  # by default it depends on whether the instance is stateful
    health_check: bool = False
    ignore_env: tuple[str, ...] = ()
    parallel_writes: bool = False  # its writes do not take the write lock
    keeps_state: bool = True  # whether a write can leave state in the server's memory
    watch: tuple[str, ...] | None = None  # globs that replace the entry's named paths and sources
    allow: tuple[str, ...] | None = None
    deny: tuple[str, ...] = ()
    rules: tuple[ToolRules, ...] = ()  # from another app's settings
    read_tools: tuple[str, ...] = ()  # those that count as read-only, whatever their server says

    def is_write(self, tool: str, is_read_only: bool) -> bool:
        """Return whether neither the server's annotation (`is_read_only`) nor readTools marks `tool` read-only."""
        return not (is_read_only or matches_any(tool, self.read_tools))


def matches_any(name: str, globs: Iterable[str]) -> bool:
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs)


class OAuthSettings(NamedTuple):
    client_id: str = ""
    client_secret: str = ""
    scopes: tuple[str, ...] = ()
    redirect_uri: str = ""
    client_metadata_url: str = ""
    grant: str = "authorization_code"
    client_metadata: Json | None = None  # more fields for dynamic registration
    issuer: str = ""  # one to accept, although it is not the one that the server names
    resource: str = ""  # in place of the one in the server's metadata; "false" sends none
    authorization_params: tuple[tuple[str, str], ...] = ()
    metadata_url: str = ""  # of the provider's metadata, where discovery cannot find it
    endpoints: tuple[str, str] = ("", "")  # for authorization and for tokens, of a provider that has no metadata
    flags: tuple[str, ...] = ()  # those given to `mcpc login`, for a command that repeats it
    to_remember: Json | None = None  # what they said of `issuer`, `resource` and `params`


class ServerSpec(NamedTuple):
    """All that it takes to reach one server, with its variables expanded."""

    name: str
    transports: tuple[str, ...]  # in the order to try
    cwd: str
    environ: Mapping[str, str]  # the caller's
    umask: int = -1
    limits: Sequence[tuple[int, tuple[int, int]]] = ()
    secrets: tuple[tuple[str, str], ...] = ()  # each with what to show in its place
    policy: Policy = Policy()
    variables: tuple[tuple[str, str], ...] = ()  # those that its entry names, with their values
    revision: str = ""  # changes when the entry is edited in a field that defines the server
    file_digest: str = ""  # of the files that were read to expand the entry: its envFile and ${file:...}
    project: str = ""
    dialect: Dialect = OWN
    is_browser: bool = False
    description: str = ""
    source: str = ""
    # The fields from here on make up the definition.
    folder: str = ""  # `cwd`, if the definition fixes it
    argv: tuple[str, ...] = ()
    env: tuple[tuple[str, str | None], ...] = ()
    url: str = ""
    scheme_guessed: bool = False
    headers: tuple[tuple[str, str], ...] = ()
    commands: tuple[tuple[str, tuple[str, ...]], ...] = ()  # each ${cmd:...} that stands in a field, and its words
    headers_helper: tuple[str, ...] = ()
    command_folder: str = ""  # where those run
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    oauth: OAuthSettings | None = OAuthSettings()
    version: str = "auto"
    roots: tuple[str, ...] = ()

    def definition(self) -> str:
        return digest(self.name, self.source, self.transports, self[self._fields.index("folder") :])

    def get_entry_id(self) -> str:
        """Return an id shared by all instances of the entry, and by identical entries in several projects' files."""
        return digest(self.name, self.revision if self.folder else self.source)

    def has_commands(self) -> bool:
        return bool(self.commands or self.headers_helper)

    def child_env(self) -> dict[str, str]:
        own = {name.upper() if WINDOWS else name: value for name, value in self.env}
        merged = {**self.environ, "PWD": self.cwd, **own}
        return {name: value for name, value in merged.items() if value is not None}

    def all_secrets(self) -> tuple[tuple[str, str], ...]:
        """Return its entry's secrets and, for a local server, the inherited credentials and the passwords in URLs."""
        if not self.argv:
            return self.secrets
        inherited = [(value, f"${{{name}}}") for name, value in self.environ.items() if is_credential(name, value)]
        texts = (*self.argv, *(value or "" for _, value in self.env), *self.environ.values())
        passwords = [(password, "***") for text in texts for password in list_url_passwords(text)]
        return (*self.secrets, *inherited, *passwords)

    def command(self, verb: str, *words: str) -> str:
        """An mcpc command line about this server, ready to paste."""
        if self.argv and not self.source:
            return shlex.join(("mcpc", "run", self.name, *words))
        return shlex.join(("mcpc", verb, self.name, *words))


def is_credential(name: str, value: str) -> bool:
    """Return whether an inherited variable must be masked. A short value, a path or a plain URL need not be."""
    if len(value) < 8 or not _is_secret_variable(name) or not is_likely_secret(name, value):
        return False
    is_plain_url = re.fullmatch(r"https?://[^@?]*", value) and re.search(r"(?i)UR[LI]$|ENDPOINT$", name)
    return not (is_plain_url or (os.path.isabs(value) and os.path.exists(value)))


_is_secret_variable = functools.lru_cache(maxsize=1000)(is_secret_name)


def is_loopback(url: str) -> bool:
    import ipaddress

    host = urllib.parse.urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def looks_like_address(word: str, or_domain: bool = True) -> bool:
    with_port = r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d+|localhost"
    domain = r"|[\w-]+(\.[\w-]+)+|\[[0-9a-fA-F:]+\]" if or_domain else ""
    return bool(re.fullmatch(rf"[A-Za-z][\w+.-]*://\S*|({with_port}{domain})([/?]\S*)?", word))


def _guess_scheme(port: int | None, netloc: str) -> str:
    if port == 443:
        return "https"
    return "http" if port or is_loopback(f"//{netloc}") else "https"


def with_address(spec: ServerSpec, address: str) -> ServerSpec:
    """The spec with its URL settled: a scheme chosen, and a user and password made a header."""
    guessed = "://" not in address
    try:
        if guessed:
            parts = urllib.parse.urlsplit(f"//{address.strip()}")
            parts = parts._replace(scheme=_guess_scheme(parts.port, parts.netloc))
        else:
            parts = urllib.parse.urlsplit(address.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
        if re.search(r"[\s\x00-\x1f]", parts.netloc) or not parts.hostname.encode("idna"):
            raise ValueError
    except ValueError:
        cause = f"{spec.name}: not an http or https address"
        raise UsageError(cause, fix="write it like https://HOST:PORT/PATH") from None
    user, _, host = parts.netloc.rpartition("@")
    query = urllib.parse.parse_qsl(parts.query)
    hidden = [value for name, value in query if is_secret_name(name)]
    spec = spec._replace(
        url=parts._replace(netloc=host, fragment="").geturl(),
        scheme_guessed=guessed,
        secrets=(*spec.secrets, *((value, "***") for value in (*hidden, parts.password or ""))),
    )
    return with_headers(spec, {"Authorization": basic_auth(user)} if user else {})


def require_known_scheme(spec: ServerSpec) -> None:
    if spec.scheme_guessed and spec.url.startswith("http:") and not is_loopback(spec.url):
        cause = "credentials are not sent to another machine over a guessed http"
        raise UsageError(cause, fix="begin the address with https://, or with http:// if you mean it")


def basic_auth(userinfo: str) -> str:
    pair = userinfo if ":" in userinfo else userinfo + ":"
    return "Basic " + to_base64(urllib.parse.unquote_to_bytes(pair))


def with_headers(spec: ServerSpec, headers: Mapping[str, str]) -> ServerSpec:
    if headers and not spec.url:
        raise UsageError(f"{spec.name} is a local program, so it takes no headers")
    merged = {name.lower(): (name, value) for name, value in spec.headers}
    secrets = list(spec.secrets)
    for name, value in headers.items():
        value = value.strip()
        if not re.fullmatch(HTTP_TOKEN, name) or re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            cause = f"{spec.name}: header {name!r} has a line break or another bad character"
            raise UsageError(cause)
        merged[name.lower()] = name, value
        if is_secret_name(name) or len(value) >= 20:
            secrets.append((value.split(" ", 1)[-1], "***"))
    oauth = None if "authorization" in merged else spec.oauth
    return spec._replace(headers=tuple(merged.values()), secrets=tuple(secrets), oauth=oauth)


def address_spec(address: str, inv: Invocation) -> ServerSpec:
    name = re.sub(r"(?<=//)[^/]*@", "", address)  # without a user and password
    url = re.sub(r"^sse(?:\+http(s?))?://", r"http\1://", address)
    transports = ("http", "sse") if url == address else ("sse",)
    return with_address(ServerSpec(name, transports, inv.cwd, inv.env), url)


def command_spec(argv: Sequence[str], inv: Invocation) -> ServerSpec:
    if not argv:
        raise UsageError("the server's command is empty")
    words = tuple(expand_home(word, inv.env) for word in argv)
    policy = Policy(keeps_state=not is_stateless_reference_server(words))
    return ServerSpec(shlex.join(argv), ("stdio",), inv.cwd, inv.env, inv.umask, inv.limits, policy=policy, argv=words)


def split_command(line: str, inv: Invocation) -> list[str]:
    """A command line's words. The path of a program may hold spaces without quotes."""
    is_program = find_program(expand_home(line, inv.env), inv.env, inv.cwd)
    return [line] if is_program else split_words(line)


def parse_env_file(text: str, path: str, skips_junk: bool = False) -> dict[str, str]:
    line = (
        r"[ \t]*(?![ \t])(?:(?:export[ \t]+)?([\w.-]+)[ \t]*=[ \t]*(?![ \t])"
        r"""(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|((?!["'])(?:[^\n#]|(?<![ \t])#)*)))?"""
        r"[ \t]*(?:#[^\n]*)?\n"
    )
    text = text.replace("\r\n", "\n").replace("\r", "\n") + "\n"
    values = {}
    at = 0
    while at < len(text):
        found = re.compile(line).match(text, at)
        if not found:
            if skips_junk:
                at = text.index("\n", at) + 1
                continue
            number = text.count("\n", 0, at) + 1
            raise ConfigError(f"{path}:{number}: expected NAME=value")
        name, double, single, plain = found.groups()
        if double is not None:
            values[name] = re.sub(r'\\([n"\\])', lambda x: x[1].replace("n", "\n"), double)
        elif name:
            values[name] = plain.strip() if single is None else single
        at = found.end()
    return values


class Variables:
    """Expands the variables of one entry, and remembers which values must stay hidden."""

    def __init__(self, source: Source, inv: Invocation, project: str) -> None:
        self.source = source
        self.inv = inv
        self.workspace = source.folder or project
        self.from_file: dict[str, str] = {}
        self.secrets: list[tuple[str, str]] = []
        self.missing: dict[str, None] = {}
        self.used: dict[str, str] = {}
        self.commands: dict[str, tuple[str, ...]] = {}
        self.fallback: dict[str, str] = {}  # from the app's own .env
        self.file_contents: list[str] = []
        self.project_files: dict[str, str] = {}  # the checksum of each file that was read, and needs trust
        self.entry_env: dict[str, str] = {}  # for `command` and `args`, once the entry's `env` is expanded
        self._project = project
        self._fallback_file: dict[str, str] = {}  # as `project_files`

    def load_fallback(self, path: str, needs_trust: bool) -> None:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            content = file.read(MAX_CONFIG)
            self.fallback = parse_env_file(content.decode("utf-8-sig", "replace"), path, skips_junk=True)
            self._fallback_file = {path: checksum(content)} if needs_trust else {}

    def lookup(self, name: str) -> str | None:
        env = self.inv.env
        key = name.upper() if WINDOWS else name
        value = env.get(key) or env.get(f"ENT_{key}") or self.from_file.get(name)
        if not value and (value := self.fallback.get(name)):
            self.project_files.update(self._fallback_file)
        self.used[name] = value or ""
        if value:
            self.mask_value(name, value)
        elif self.source.dialect.name == "claude-code":  # where an empty value counts as set
            return self.workspace if name == "CLAUDE_PROJECT_DIR" else env.get(key)
        return value or None

    def mask_value(self, name: str, value: str) -> None:
        """Have the value of the variable `name` masked, unless it is an ordinary word and the name is no secret's."""
        is_ordinary_word = re.fullmatch(r"[A-Za-z][a-z]{0,11}|[A-Z]{1,12}", value)
        if is_ordinary_word and not is_secret_name(name):
            return
        hosts = re.findall(r"^\w+://(?:[^/@]*@)?([^/:?]+)", value.lower())  # errors name these alone
        self.secrets += [(form, f"${{{name}}}") for form in (value, value.rstrip("/"), *hosts)]
        self.secrets += [(password, "***") for password in list_url_passwords(value)]

    def require(self, name: str) -> str:
        value = self.lookup(name)
        if value is None:
            self.missing[name] = None
        return value or ""

    def require_all(self) -> None:
        """Refuse the entry if any variable that it needs is not set, and name them all at once."""
        if self.missing:
            verb = "is" if len(self.missing) == 1 else "are"
            assignments = " ".join(f"{name}=..." for name in self.missing)
            raise ConfigError(f"{', '.join(self.missing)} {verb} not set", fix=f"export {assignments}")

    def expand(self, text: str, is_secret: bool = False) -> str:
        """Expand the variables in `text`. A file that only holds a secret (`is_secret`) can change without trust."""
        pattern = self.source.dialect.variables
        if not (pattern and re.search("[${]", text)):
            return text
        return re.sub(pattern, lambda found: self._replace(found, is_secret), text)

    def path(self, text: str, is_secret: bool = False) -> str:
        expanded = self.expand(text, is_secret)
        return expand_home(expanded, self.inv.env) if text[:1] == "~" else expanded

    def file(self, text: str) -> str:
        """A path to something that belongs with the config."""
        base = self.source.folder or os.path.dirname(self.source.path)
        return os.path.join(base, self.path(text))

    def read(self, text: str, is_secret: bool = False) -> str:
        path = os.path.normpath(self.file(text))
        try:
            with open(path, "rb") as file:
                content = file.read(MAX_CONFIG)
        except OSError as error:
            raise ConfigError(f"cannot read {text}: {error.strerror}") from None
        if not is_secret and self._is_project_file(text, path):
            self.project_files[path] = checksum(content)
        self.file_contents.append(to_text(content, text))
        return self.file_contents[-1]

    def _is_project_file(self, text: str, path: str) -> bool:
        """Return whether a pull or a stranger's repository decides the content of `path`, which is written `text`."""
        if not self.source.folder:
            return bool(re.search(r"\$\{?(env:)?(workspace|cwd|PWD|CLAUDE_PROJECT_DIR)", text))
        directories = (self.source.folder, self._project)
        return any(is_within(each, directory) for each in (path, os.path.realpath(path)) for directory in directories)

    def words_of(self, command: str) -> list[str]:
        """The words of a command that gives a secret. No shell runs it."""
        scanned = list(scan_words(command, "|&;<>"))
        has_operator = any(is_operator for _, is_operator in scanned)
        outside_single_quotes = re.sub(r"'[^']*'", "", command)
        if has_operator or re.search(r"\$\(|`", outside_single_quotes):
            raise ConfigError("a command that gives a secret is run with no shell", fix="write it as sh -c '...'")
        if not scanned:
            raise ConfigError("a command that gives a secret is empty")
        is_shell = len(scanned) > 1 and scanned[1][0] == "-c"  # which expands its own variables
        return [word if is_shell else self.path(word) for word, _ in scanned]

    def _replace(self, found: re.Match[str], is_secret: bool) -> str:
        groups = found.groupdict()
        if editor := groups.get("editor"):
            return {
                "userHome": home_folder(self.inv.env),
                "workspaceFolderBasename": os.path.basename(self.workspace),
                "pathSeparator": os.sep,
                "/": os.sep,
            }.get(editor, self.workspace)
        if groups.get("command"):  # it stays as it is, until a connection is made
            self.commands[found[0]] = tuple(self.words_of(groups["command"]))
            return found[0]
        if groups.get("input"):
            return self.require("MCPC_INPUT_" + re.sub(r"\W", "_", groups["input"]).upper())
        if groups.get("file"):
            content = self.read(groups["file"], is_secret).strip()
            self.secrets.append((content, found[0]))
            return content
        name = groups.get("name") or groups["bare"]
        value = self.lookup(name)
        if value is not None:
            return value
        if groups.get("bare") and found[0] != found.string:  # within a longer text, $NAME may be no variable
            return found[0]
        if name in self.entry_env:
            self.mask_value(name, self.entry_env[name])
            return self.entry_env[name]
        if groups.get("default") is not None:
            return self.path(groups["default"])
        return self.require(name)


def transports_of(fields: Json) -> tuple[str, ...]:
    named = fields.get("type") or ("remote" if fields.get("url") else "stdio")
    transports = _TRANSPORTS.get(fold(named))
    if not transports:
        raise ConfigError(f"type {named!r} is not one of stdio, http, sse")
    needed = "command" if transports == ("stdio",) else "url"
    if not fields.get(needed):
        raise ConfigError(f"it needs a {needed}" if "type" in fields else "it needs a command or url")
    return transports


_SCRIPT_EXTENSIONS = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".sh", ".php", ".pl", ".go")
_BROWSER = r"(?:playwright|chrome-devtools|puppeteer|selenium)"
_BROWSER_PACKAGE = rf"(?i)@?{_BROWSER}[/\\]mcp|(?:mcp|server)[-_/]{_BROWSER}|{_BROWSER}[-_]mcp"


@functools.lru_cache(maxsize=256)
def is_browser(argv: tuple[str, ...]) -> bool:
    """Whether a command line names the package or the program of a browser's server."""
    names = [_program_name(word, is_first=index == 0) for index, word in enumerate(argv)]
    return any(re.search(_BROWSER_PACKAGE, name) for name in names)


_STATELESS_REFERENCE_SERVER = (
    r"(?:(?:.*[/\\])?@modelcontextprotocol[/\\]server-(?:filesystem|memory)(?:[/\\]dist[/\\]index\.js)?"
    r"|(?:.*(?:bin|Scripts)[/\\])?mcp[-_]server[-_](?:filesystem|memory|git|fetch|time)"
    r"|(?:docker\.io/)?mcp/(?:filesystem|git|fetch|time))(?:(?:@|==|:)[\w.-]+|\.exe|\.cmd)?"
)


@functools.lru_cache(maxsize=256)
def is_stateless_reference_server(argv: tuple[str, ...]) -> bool:
    """Return whether `argv` runs the official filesystem, git, memory, fetch or time server."""
    for previous, argument in zip(("", *argv), argv):
        is_option_value = re.fullmatch(r"--(name|project|[\w-]*dir(ectory)?)", previous)
        name = _program_name(argument, is_first=not previous)
        if not is_option_value and re.fullmatch(_STATELESS_REFERENCE_SERVER, name):
            return True
    return False


def _program_name(word: str, is_first: bool) -> str:
    """The part of a word that may name a package or a program; "" for a flag or the path of some data."""
    if word.startswith("-"):
        return ""
    if not (os.path.isabs(word) or word.startswith(".")):
        return word
    is_program = is_first or word.endswith(_SCRIPT_EXTENSIONS) or os.path.dirname(word).endswith("bin")
    if not is_program:
        return ""
    if "node_modules" in word:
        return word
    parts = word.replace(os.sep, "/").split("/")
    return os.path.join(*parts[-3:])  # and not the folders far above it


def _lifetime(fields: Json, is_browser: bool) -> Lifetime:
    if named := fields.get("session.type"):
        try:
            return Lifetime(named)
        except ValueError:
            raise ConfigError(f"session.type must be one of {', '.join(x.value for x in Lifetime)}") from None
    if "persistent" in fields:
        return Lifetime.PERSISTENT if fields["persistent"] else Lifetime.STATELESS
    return Lifetime.PERSISTENT if is_browser else Lifetime.HYBRID


def _build_policy(fields: Json, spec: ServerSpec, variables: Variables) -> Policy:
    return Policy(
        lifetime=_lifetime(fields, spec.is_browser),
        timeout=fields.get("timeout") or fields.get("toolTimeoutSec") or None,
        startup=fields.get("session.timeout") or fields.get("startupTimeoutMs") or DEFAULT_STARTUP,
        max_idle=fields.get("session.maxIdle") or None,
        health_check=fields.get("session.healthCheck", False),
        ignore_env=tuple(fields.get("session.ignoreEnv", ())),
        parallel_writes=fields.get("session.parallelWrites", False),
        keeps_state=fields.get("session.keepsState", not is_stateless_reference_server(spec.argv)),
        watch=tuple(map(variables.path, fields["session.watch"])) if "session.watch" in fields else None,
        allow=tuple(fields["allowTools"]) if "allowTools" in fields else None,
        deny=tuple(fields.get("denyTools", ())),
        rules=tuple(rules for rules in fields.get("rules", ()) if any(rule.effect for rule in rules.rules)),
        read_tools=tuple(fields.get("readTools", ())),
    )


def check_version(version: str) -> str:
    if version not in (known := ("auto", "legacy", MODERN, *LEGACY)):
        raise ConfigError(f"protocolVersion must be one of {', '.join(known)}")
    return version


def _local_spec(spec: ServerSpec, fields: Json, variables: Variables) -> ServerSpec:
    folder = spec.folder
    if fields.get("cwd"):
        folder = os.path.normpath(os.path.join(spec.cwd, variables.path(fields["cwd"])))
    for name, text in variables.from_file.items():
        variables.mask_value(name, text)
    env: dict[str, str | None] = dict(variables.from_file)
    for name, value in fields.get("env", {}).items():
        env[name] = variables.path(value, _is_secret_variable(name)) if value else value
    for name, value in env.items():
        if value and _is_secret_variable(name):
            variables.secrets.append((value, f"${{{name}}}"))
    spec = spec._replace(env=tuple(env.items()), folder=folder, cwd=folder or spec.cwd)
    variables.entry_env = {name: value for name, value in env.items() if value}
    command = fields["command"]
    if isinstance(command, str):
        command = _command_words(command, spec, variables)
    args = fields.get("args", [])
    if isinstance(args, str):
        args = split_words(args)
    # Split first and expand after, so that a variable's value stays one word.
    return spec._replace(argv=tuple(variables.path(word) for word in command + args))


def _command_words(command: str, spec: ServerSpec, variables: Variables) -> list[str]:
    """A `command` may be a whole command line, or a path with spaces in it."""
    if re.match(r"[A-Za-z]:.*[\b\f\n\r\t]", command):
        raise ConfigError("command has a control character; write a backslash as \\\\")
    if " " not in command or find_program(variables.path(command), spec.child_env(), spec.cwd):
        return [command]
    return split_words(command) or [command]


_OWN_PARAMS = ("response_type", "client_id", "redirect_uri", "state", "code_challenge", "code_challenge_method")


def checked_params(params: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    for name in params:
        if name in _OWN_PARAMS:
            raise ConfigError(f"authorizationParams cannot set {name}, which mcpc sets itself")
    return tuple(params.items())


def _field_text(fields: Json, variables: Variables, key: str, variable_key: str = "") -> str:
    """A field's text, or the value of the variable that another field names."""
    if name := fields.get(variable_key):
        return variables.require(name)
    return variables.expand(fields.get(key, ""), is_secret=bool(variable_key))


def _oauth_settings(fields: Json, variables: Variables) -> OAuthSettings:
    text = functools.partial(_field_text, fields, variables)
    port = fields.get("oauth.callbackPort")
    default_redirect = f"http://localhost:{port}/callback" if port else ""
    params = {
        key: variables.expand(x) for key, x in fields.get("oauth.authorizationParams", {}).items() if x is not None
    }
    if audiences := fields.get("oauth.audiences"):
        params.setdefault("audience", variables.expand(" ".join(audiences)))

    def resource() -> str:
        written = fields.get("oauth.resource")
        if written in (None, "true"):
            return ""  # the server's metadata decides
        return text("oauth.resource") if written else "false"  # an empty one sends none

    settings = OAuthSettings(
        client_id=text("oauth.clientId"),
        client_secret=text("oauth.clientSecret", "oauthClientSecretEnv"),
        scopes=tuple(variables.expand(" ".join(fields.get("oauth.scopes", []))).split()),
        redirect_uri=text("oauth.redirectUri") or default_redirect,
        client_metadata_url=text("oauth.clientMetadataUrl"),
        grant=text("oauth.grant") or "authorization_code",
        issuer=text("oauth.issuer"),
        resource=resource(),
        metadata_url=text("oauth.authServerMetadataUrl"),
        endpoints=(text("oauth.authorizationUrl"), text("oauth.tokenUrl")),
        authorization_params=checked_params(params),
    )
    if settings.grant not in ("authorization_code", "client_credentials"):
        raise ConfigError("oauth.grant must be authorization_code or client_credentials")
    variables.secrets.append((settings.client_secret, "***"))
    return settings


def _remote_spec(spec: ServerSpec, fields: Json, variables: Variables) -> ServerSpec:
    def file(key: str) -> str:
        return variables.file(fields[key]) if fields.get(key) else ""

    written_headers = fields.get("headers", {}).items()
    headers = {name: variables.expand(text, is_secret=True) for name, text in written_headers if text is not None}
    for header, name in fields.get("envHttpHeaders", {}).items():
        value = variables.lookup(name or "")
        if value:
            headers[header] = value
    if token := _field_text(fields, variables, "bearerToken", "bearerTokenEnv"):
        headers["Authorization"] = f"Bearer {token}"
    if fields.get("keyFile") and not fields.get("certFile"):
        raise ConfigError("keyFile needs a certFile")
    oauth = _oauth_settings(fields, variables)
    spec = spec._replace(
        oauth=oauth if fields.get("oauth", True) else None,
        headers_helper=tuple(variables.words_of(fields["headersHelper"])) if fields.get("headersHelper") else (),
        ca_file=file("caFile"),
        cert_file=file("certFile"),
        key_file=file("keyFile"),
    )
    url = _field_text(fields, variables, "url")
    if re.match(r"(\w+://)?[^/?]*\$\{cmd:", url):
        raise ConfigError("${cmd:...} can stand in the path or the query of a url, but not in its host")
    if variables.missing:  # `build_spec` reports them
        return spec
    return with_headers(with_address(spec, url), headers)


def _root_uri(root: str, cwd: str) -> str:
    import pathlib

    return root if "://" in root else pathlib.Path(os.path.normpath(os.path.join(cwd, root))).as_uri()


_SECRET_FIELDS = "command args env url headers bearerToken oauth.clientId oauth.clientSecret description".split()


def _is_relative(root: str) -> bool:
    return "://" not in root and not os.path.isabs(root)


@functools.cache
def _is_defining(field: str) -> bool:
    return bool(re.fullmatch(_DEFINING, field))


def build_spec(entry: Entry, fields: Json, variables: Variables) -> ServerSpec:
    source = entry.source
    inv = variables.inv
    if source.dialect is OWN:
        _refuse_misplaced_commands(fields)
    if fields.get("envFile"):
        variables.from_file = parse_env_file(variables.read(fields["envFile"]), fields["envFile"])
    folder = os.path.dirname(source.path) if source.dialect.runs_beside_file else source.folder
    cwd = folder or inv.cwd
    roots = [variables.path(root) for root in fields.get("roots", ())]
    spec = ServerSpec(
        entry.name,
        transports_of(fields),
        cwd,
        inv.env,
        inv.umask,
        inv.limits,
        revision=digest(sorted(pair for pair in fields.items() if _is_defining(pair[0]))),
        description=fields.get("description", ""),
        source=source.path,
        dialect=source.dialect,
        folder=folder,
        version=check_version(fields.get("protocolVersion") or "auto"),
        roots=tuple(_root_uri(root, cwd) for root in roots),
    )
    if spec.transports == ("stdio",) and fields.get("sandboxEnabled") and not WINDOWS:  # as VS Code ignores it there
        hint = "add the server to mcpc's own config, with a sandbox such as srt or bwrap as its command"
        raise ConfigError("sandboxEnabled asks for a sandbox, which mcpc does not provide", fix=hint)
    if spec.transports == ("stdio",):
        spec = _local_spec(spec, fields, variables)
        if "PWD" in variables.used or any(map(_is_relative, roots)):  # the entry speaks of the caller's folder
            spec = spec._replace(folder=spec.cwd)
    else:
        spec = _remote_spec(spec, fields, variables)
    spec = _finished_spec(spec, fields, variables)
    variables.require_all()
    return spec


def _finished_spec(spec: ServerSpec, fields: Json, variables: Variables) -> ServerSpec:
    """The spec with its policy, and with what the expanding of its variables has found."""
    if variables.commands or spec.headers_helper:
        spec = spec._replace(commands=tuple(variables.commands.items()), command_folder=variables.file(""))
    spec = spec._replace(
        secrets=(*variables.secrets, *spec.secrets),
        variables=tuple(variables.used.items()),
        file_digest=digest(variables.file_contents, variables.fallback),
        is_browser=is_browser(spec.argv) or bool(re.fullmatch(_BROWSER, spec.name)),
    )
    return spec._replace(policy=_build_policy(fields, spec, variables))


def _refuse_misplaced_commands(fields: Json) -> None:
    for key, value in fields.items():
        if key not in _SECRET_FIELDS and "${cmd:" in str(value):
            raise ConfigError(f"${{cmd:...}} gives a secret, and cannot stand in {key}")


# ---- Secrets from commands -----------------------------------------------------------------------

COMMAND_SECONDS = 60.0  # a password manager may wait for its user


def collect(pipe: IO[bytes], data: bytearray) -> None:
    with pipe:
        while len(data) < MIB and (chunk := pipe.read(CHUNK)):
            data += chunk


def run_secret_command(words: Sequence[str], spec: ServerSpec, ctx: Context, env: Mapping[str, str]) -> str:
    """What a command prints. It gets no terminal, and a failure shows only what it says on stderr."""
    name = words[0]
    folder = spec.command_folder if os.path.isdir(spec.command_folder) else spec.cwd
    program = find_program(name, env, folder)
    if not program:
        raise ConfigError(
            f"cannot find the program {name}, which is to give a secret", fix=f"install it, or edit {spec.source}"
        )
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        tree = ProcessTree([program, *words[1:]], env, None, cwd=folder, **streams)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot start {name}: {describe_failure(error)}") from None
    output = bytearray()
    complaint = bytearray()
    readers = [spawn(collect, tree.process.stdout, output), spawn(collect, tree.process.stderr, complaint)]
    end = time.monotonic() + COMMAND_SECONDS
    while tree.process.poll() is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            tree.process.wait(TICK)
        if ctx.cancel.is_set() or time.monotonic() > end:
            tree.stop()
            ctx.check()
            raise LoginRequired(f"{name} gave no secret within {COMMAND_SECONDS:g} s")
    for reader in readers:
        reader.join(0.5)  # no longer, since an agent that it has started may hold the pipes
    secret: str = output.decode(errors="replace").strip()
    if tree.process.returncode or not secret:
        stderr = mask(complaint.decode(errors="replace"), [(secret, "***"), *spec.all_secrets()])
        reason = truncate_keeping_urls(one_line(stderr, CHUNK), 200)
        fate = f"exited with code {tree.process.returncode}" if tree.process.returncode else "printed nothing"
        raise LoginRequired(
            f"{name} was to give a secret, and {fate}: {reason}".rstrip(": "), fix=f"unlock {name}, or log in to it"
        )
    return secret


def with_secrets(spec: ServerSpec, ctx: Context) -> ServerSpec:
    """The spec with what its commands print in their places. It is for connecting, and is never stored."""
    values = {mark: run_secret_command(words, spec, ctx, spec.environ) for mark, words in spec.commands}

    def fill(text: str, spell: Callable[[str], str] = str) -> str:
        return re.sub(_COMMAND, lambda found: spell(values[found[0]]) if found[0] in values else found[0], text)

    oauth = spec.oauth
    if oauth:
        oauth = oauth._replace(client_id=fill(oauth.client_id), client_secret=fill(oauth.client_secret))
    filled = spec._replace(
        argv=tuple(map(fill, spec.argv)),
        env=tuple((name, fill(value) if value else value) for name, value in spec.env),
        url=fill(spec.url, functools.partial(urllib.parse.quote, safe="")),
        oauth=oauth,
        secrets=(*spec.secrets, *((value, "***") for value in values.values())),
    )
    headers = {name: fill(value) for name, value in spec.headers}
    helped = helper_headers(spec, ctx)
    tokens = [value.split(" ", 1)[-1] for value in helped.values()]  # less a scheme such as Bearer
    filled = filled._replace(secrets=(*filled.secrets, *((token, "***") for token in tokens)))
    return with_headers(filled, {**headers, **helped})


def helper_headers(spec: ServerSpec, ctx: Context) -> dict[str, str]:
    if not spec.headers_helper:
        return {}
    env = {**spec.environ, "CLAUDE_CODE_MCP_SERVER_NAME": spec.name, "CLAUDE_CODE_MCP_SERVER_URL": spec.url}
    with contextlib.suppress(ValueError, RecursionError):
        headers = json.loads(run_secret_command(spec.headers_helper, spec, ctx, env))
        if isinstance(headers, dict) and all(isinstance(value, str) for value in headers.values()):
            return headers
    raise ConfigError("its headersHelper must print a JSON object of strings", fix=f"see {spec.source}")


# ---- Discovery and trust -------------------------------------------------------------------------


def user_config_path(inv: Invocation) -> str:
    return inv.folder("config", "mcp_servers.json")


def find_git_common_directory(worktree: str) -> str:
    """Return the directory that all worktrees of a repository share; "" if `worktree` is not a registered one."""
    link = os.path.join(worktree, ".git")
    if os.path.isdir(link):
        return "" if os.path.islink(link) else os.path.realpath(link)

    def read_path(file: str) -> str:
        with open(file, "rb") as stream:
            target = os.fsdecode(stream.readline(CHUNK).removeprefix(b"gitdir:").strip())
        return os.path.realpath(os.path.join(os.path.dirname(file), target))

    with contextlib.suppress(OSError, ValueError):
        private_directory = read_path(link)
        common_directory = read_path(os.path.join(private_directory, "commondir"))
        is_registered = os.path.dirname(private_directory) == os.path.join(common_directory, "worktrees")
        if is_registered and read_path(os.path.join(private_directory, "gitdir")) == os.path.realpath(link):
            return common_directory  # a downloaded directory can claim any repository, but cannot be listed in it
    return ""


class TrustStore:
    """The contents of project files that the user has trusted, in trust.json.

    Its keys are PATH, for the latest checksum; "content LOCATION CHECKSUM", for each one ever trusted in any
    worktree; "location PATH", for the LOCATION of PATH, which cannot be computed once its worktree is removed;
    and "complete PATH", if the files that the config at PATH reads were recorded with it.
    """

    def __init__(self, invocation: Invocation) -> None:
        self._table = StoredTable(invocation.folder("data", "trust.json"))
        self._env = invocation.env
        self._unsaved: set[tuple[str, str]] = (
            set()
        )  # each location and checksum that was migrated where nothing can be written

    def _locate(self, path: str) -> str:
        """Return a name for `path` that is the same in all worktrees of its repository."""
        root = list_project_directories(os.path.dirname(path), self._env)[-1]
        common_directory = find_git_common_directory(root)
        return digest(common_directory, os.path.relpath(path, root)) if common_directory else digest(path)

    def _list_paths_at(self, location: str, checksum: str | None = None) -> list[str]:
        entries = self._table.read().items()
        paths = [key for key, value in entries if os.path.isabs(key) and checksum in (None, value)]
        return [path for path in paths if self._locate(path) == location]

    def _list_revocable_keys(self, path: str) -> list[str]:
        """Return the keys that record trust in any content of `path`, in any current or removed worktree."""
        entries = self._table.read()
        location = self._locate(path)
        prefixes = (f"content {location} ", f"content {entries.get(f'location {path}', location)} ")
        paths = [key.removeprefix("location ") for key, value in entries.items() if value == location]
        paths += self._list_paths_at(location)
        keys = [key for key in entries if key.startswith(prefixes)]
        return keys + [prefix + each for each in paths for prefix in ("", "complete ", "location ")]

    def list_recorded_paths(self, directories: Sequence[str]) -> list[str]:
        """Return the paths with any trusted content among the files in `directories` and their apps' config files."""
        paths = [key for key in self._table.read() if os.path.dirname(key) in directories]
        for directory, dialect in itertools.product(directories, (OWN, *_APPS)):
            paths += [os.path.join(directory, *file.split("/")) for file in dialect.project_files]
        return [path for path in dict.fromkeys(paths) if self._list_revocable_keys(path)]

    def is_trusted(self, path: str, checksum: str) -> bool:
        entries = self._table.read()
        if entries.get(path) == checksum:
            return True
        if not entries:
            return False
        location = self._locate(path)
        if (location, checksum) in self._unsaved:
            return True
        return f"content {location} {checksum}" in entries or bool(self._list_paths_at(location, checksum))

    def needs_migration(self, path: str, checksum: str) -> bool:
        """Return whether 1.0.0 or 2.0.0 stored the trust, without the files that the config reads."""
        entries = self._table.read()
        return entries.get(path) == checksum and entries.get(f"complete {path}") != checksum

    def list_unmigrated_paths(self, path: str, checksum: str) -> list[str]:
        """Return `path` and its counterparts in other worktrees, where their trust in `checksum` needs migration."""
        paths = [key for key in self._table.read() if os.path.isabs(key) and self.needs_migration(key, checksum)]
        return [other for other in paths if self._locate(other) == self._locate(path)]

    def add(self, checksums: Mapping[str, str], is_complete: bool = True) -> None:
        entries = self._table.read()
        changes: dict[str, str | None] = {}
        for path, checksum in checksums.items():
            location = self._locate(path)
            if path in entries and f"location {path}" not in entries:  # an earlier release stored no content key
                changes[f"content {location} {entries[path]}"] = entries[path]
            changes[path] = checksum
            changes[f"location {path}"] = location
            changes[f"content {location} {checksum}"] = checksum
            changes[f"complete {path}"] = checksum if is_complete else None
        self._table.update(changes)

    def migrate(self, checksums: Mapping[str, str]) -> None:
        self._unsaved.update((self._locate(path), checksum) for path, checksum in checksums.items())
        with contextlib.suppress(OSError):
            self.add(checksums)

    def revoke(self, paths: Iterable[str]) -> None:
        """Remove the trust in all contents of `paths`, in all worktrees."""
        keys = [key for path in paths for key in self._list_revocable_keys(path)]
        self._table.update(dict.fromkeys(keys))


def listed_imports(document: Json) -> list[str]:
    imports = document.get("imports") or []
    return [str(name) for name in (imports if isinstance(imports, list) else [imports])]


def list_project_keys(directories: Iterable[str]) -> list[str]:
    """Return the keys that `directories` can have under `projects` in ~/.claude.json."""
    return [directory.replace(os.sep, separator) for directory in directories for separator in {"/", os.sep}]


class SettingsLoader:
    """Finds and parses the app settings that apply to the servers of one source."""

    def __init__(
        self, source: Source, invocation: Invocation, documents: Documents, trust: TrustStore, directories: list[str]
    ) -> None:
        self._source = source
        self._invocation = invocation
        self._documents = documents
        self._trust = trust
        self._directories = directories  # in descending precedence
        if source.folder and source.folder not in directories:  # --config names a file of another project
            self._directories = list_project_directories(source.folder, invocation.env) + directories

    def load_layers(self) -> list[Settings]:
        """Return the settings in ascending precedence."""
        source = self._source
        reject_unreadable_rules(source.dialect, self._invocation.env)
        scopes = self._find_settings_files()
        layers = []
        for path, scope in scopes.items():
            document = self._load_document(path)
            needs_trust = scope == "project" and path != source.path
            is_trusted = not needs_trust or self._trust.is_trusted(path, document.checksum)
            layers.append(Settings(document.data, scope, is_trusted, path))
        if source.path not in scopes:
            after_user = sum(layer.scope == "user" for layer in layers)
            layers.insert(after_user, Settings(source.document.data, "user", path=source.path))
        inline = self._invocation.env.get("OPENCODE_CONFIG_CONTENT")
        if inline and source.dialect.name == "opencode":
            document = self._documents.parse("OPENCODE_CONFIG_CONTENT", to_bytes(inline))
            before_managed = sum(layer.scope != "managed" for layer in layers)
            layers.insert(before_managed, Settings(document.data, "user", path="OPENCODE_CONFIG_CONTENT"))
        if source.dialect.name == "gemini":
            return self._sort_gemini_layers(layers) + self._load_gemini_policies(layers)
        project_keys = list_project_keys(self._directories)
        sections = [(dig(layer.data, "projects", key), layer.path) for layer in layers for key in project_keys]
        return layers + [
            Settings(section, "user", path=path) for section, path in sections if isinstance(section, dict)
        ]

    def _load_document(self, path: str) -> Document:
        try:
            return self._documents.load(path)
        except ConfigError as error:
            raise ConfigError(error.message, fix=f"fix that file or, {RESTATE_HINT}") from None

    def _find_settings_files(self) -> dict[str, str]:
        """Return the scope of each existing settings file by its path, in ascending precedence."""
        dialect = self._source.dialect
        env = self._invocation.env
        scopes = dict.fromkeys(user_paths(dialect, env) if dialect.switch_files else (), "user")
        for file in dialect.switch_files:
            if file.startswith("SYSTEM/"):
                scopes.update(dict.fromkeys(system_paths(file, env), "managed"))
            elif re.match(r"[$~]|CONFIG/|APP/", file):
                scopes.setdefault(_user_path(file, env), "user")
            else:
                for directory in reversed(self._directories):
                    scopes.setdefault(os.path.join(directory, *file.split("/")), "project")
        for name in ("GEMINI_CLI_SYSTEM_DEFAULTS_PATH", "GEMINI_CLI_SYSTEM_SETTINGS_PATH"):
            if dialect.name == "gemini" and env.get(name):
                scopes[env[name]] = "managed"
        return {path: scope for path, scope in scopes.items() if os.path.isfile(path)}

    def _sort_gemini_layers(self, layers: Sequence[Settings]) -> list[Settings]:
        """Return `layers` with the system defaults first: although managed, they have the lowest precedence."""
        env = self._invocation.env
        defaults_paths = system_paths("SYSTEM/gemini-cli/system-defaults.json", env)
        defaults_paths.append(env.get("GEMINI_CLI_SYSTEM_DEFAULTS_PATH", ""))
        return sorted(layers, key=lambda layer: layer.path not in defaults_paths)

    def _load_gemini_policies(self, layers: Sequence[Settings]) -> list[Settings]:
        """Return the policy files. One that Gemini CLI would ignore is marked untrusted, so it can only restrict."""
        env = self._invocation.env
        scopes = {os.path.join(directory, ".gemini", "policies"): "project" for directory in self._directories}
        for layer, (key, scope) in itertools.product(
            layers, (("policyPaths", "user"), ("adminPolicyPaths", "managed"))
        ):
            locations = map(self._invocation.path, layer.read_strings(key))
            scopes.update(dict.fromkeys(locations, scope if layer.is_trusted else "project"))
        user_directory = _user_path("${GEMINI_CLI_HOME:-~}/.gemini/policies", env)
        system_directory = system_paths("SYSTEM/gemini-cli/policies", env)[0]
        ignored_locations = set()
        if any(path.endswith(".toml") for path in list_directory(system_directory)):  # overrides adminPolicyPaths
            ignored_locations = {location for location, scope in scopes.items() if scope == "managed"}
            ignored_locations -= {user_directory, system_directory}
        if "user" in scopes.values() and scopes.get(user_directory) != "user":  # policyPaths replaces it
            ignored_locations.add(user_directory)
        scopes[user_directory] = "user"
        scopes[system_directory] = "managed"
        policies = []
        for location, scope in scopes.items():
            is_trusted = scope != "project" and location not in ignored_locations
            for path in sorted(list_directory(location)) or [location]:
                if path.endswith(".toml") and os.path.isfile(path):
                    policies.append(Settings(self._load_document(path).data, scope, is_trusted, path))
        return policies


class Config:
    """The servers that one invocation can name, merged from every file that applies."""

    def __init__(self, inv: Invocation, documents: Documents, only: str = "", app: Dialect | None = None) -> None:
        self.inv = inv
        self._documents = documents
        self.own_path = user_config_path(inv)
        self.trust = TrustStore(inv)
        self._is_explicit = bool(only)  # given by --config, so it needs no trust
        self.folders = list_project_directories(inv.cwd, inv.env)
        self.project = self.folders[-1]
        self.is_in_repository = os.path.exists(os.path.join(self.project, ".git"))
        self.sources: list[Source] = []
        self.entries: dict[str, Entry] = {}
        self.shadowed: dict[str, list[Entry]] = {}
        self.untrusted: dict[str, list[Entry]] = {}  # by path
        self.project_files: dict[str, str] = {}  # path: checksum, trusted or not
        self.problems: list[ConfigError] = []
        self.imports: list[str] = []
        self._settings: dict[str, list[Settings]] = {}  # by the path of a source
        self._specs: dict[tuple[str, str], ServerSpec] = {}
        self._projects = list_project_keys(self.folders)
        if only:
            self._add_only(only)
        elif app:
            self._add_app(app)
        else:
            self._discover()
            self._migrate_trust()

    def _migrate_trust(self) -> None:
        """Extend the trust that an earlier release stored to the files that a config reads now."""
        for source in self.sources:
            if source.folder:
                for path in self.trust.list_unmigrated_paths(source.path, source.document.checksum):
                    with contextlib.suppress(ConfigError):  # the file in another worktree is missing or invalid
                        self._migrate_config_trust(source, path)

    def _migrate_config_trust(self, source: Source, path: str) -> None:
        """Trust the files that `source` reads in the worktree of `path`, if `path` still has the same content."""
        if self._documents.load(path).checksum != source.document.checksum:
            return
        directory = os.path.dirname(path.removesuffix(os.path.relpath(source.path, source.folder)))
        project = list_project_directories(directory, self.inv.env)[-1]
        entries = source_entries(source._replace(path=path, folder=directory), ())
        self.trust.migrate({path: source.document.checksum, **self._list_referenced_files(entries, project)})

    def _add_only(self, given: str) -> None:
        path = os.path.normpath(self.inv.path(given))
        document = self._documents.parse(path, self.inv.read_file(given, MAX_CONFIG))
        dialect = guess_dialect(path, document.data)
        folder = ""
        for ending in (os.sep + os.path.normpath(file) for file in dialect.project_files):
            if path.endswith(ending) and path not in user_paths(dialect, self.inv.env):
                folder = path[: -len(ending)]
        self._add(Source(path, dialect, document, folder))

    def _discover(self) -> None:
        if os.path.exists(self.own_path):
            own = Source(self.own_path, OWN, self._documents.load(self.own_path))
            self._add(own)
            self.imports = listed_imports(own.document.data)
        for name in self.imports:
            if name in APPS:
                self._add_app(APPS[name])
            else:
                cause = f"{self.own_path}: cannot import {name}{suggest(name, APPS)}"
                self.problems.append(ConfigError(cause, fix="mcpc import  (lists the apps)"))
        older = os.path.join(user_folder(self.inv.env, "config"), "mcp-cli-ent", "mcp_servers.json")
        if os.path.isfile(older):
            self._try_file(older, OWN)
        self._add_project_files(OWN, [self.own_path, older])
        self._add_project_files(APPS["claude-code"], [])

    def _add_app(self, app: Dialect) -> None:
        paths = user_paths(app, self.inv.env)
        if app.name != "claude-code":  # its project file is read with or without an import
            self._add_project_files(app, paths)
        for path in paths:
            self._try_file(path, app)

    def _add_project_files(self, dialect: Dialect, but: list[str]) -> None:
        for file in dialect.project_files:
            for folder in self.folders:
                path = os.path.join(folder, *file.split("/"))
                if os.path.isfile(path):
                    if os.path.realpath(path) not in map(os.path.realpath, but) and path not in self.project_files:
                        self._try_file(path, dialect, folder)
                    break

    def _try_file(self, path: str, dialect: Dialect, folder: str = "") -> None:
        try:
            source = Source(path, dialect, self._documents.load(path), folder)
            if folder:
                self.project_files[path] = source.document.checksum
                if not self.trust.is_trusted(path, source.document.checksum):
                    if entries := source_entries(source, ()):
                        self.untrusted[path] = entries
                    return
            self._add(source)
        except ConfigError as error:
            self.problems.append(error)

    def _add(self, source: Source) -> None:
        self.sources.append(source)
        for entry in source_entries(source, self._projects):
            holder = self.entries.setdefault(entry.name, entry)
            if holder is entry:
                continue
            if entry.source.dialect.name == holder.source.dialect.name == "codex":
                # Codex lays a project's keys over the user's.
                definer = holder if defines_server(holder.raw) else entry
                self.entries[entry.name] = definer._replace(raw=merged_tables(entry.raw, holder.raw))
                continue
            loser = entry
            if entry.rank is Rank.MCP_JSON and holder.rank is Rank.ORDINARY:
                self.entries[entry.name] = entry
                loser = holder
            if entry.raw != holder.raw:
                self.shadowed.setdefault(entry.name, []).append(loser)

    def settings(self, source: Source) -> list[Settings]:
        """The wider settings of a source's app, the weakest first."""
        if source.dialect is OWN:
            return []
        if source.path not in self._settings:
            loader = SettingsLoader(source, self.inv, self._documents, self.trust, self.folders)
            self._settings[source.path] = loader.load_layers()
        return self._settings[source.path]

    def fields(self, entry: Entry) -> Json:
        """An entry's fields, with every switch that its program would apply."""
        name = entry.name
        dialect = entry.source.dialect
        if dialect.name == "kiro":
            reject_kiro_restrictions(name, self.inv.env)
        layers = self.settings(entry.source)
        fields = read_fields(entry.raw, dialect)[0]
        is_on = fields.get("enabled", True) and not fields.get("disabled")
        overrides = []
        if dialect is not OWN:  # an untrusted entry of the same app can forbid, though it can allow nothing
            overrides = [x for x in self.untrusted_entries() if x.name == name and x.source.dialect is dialect]
        rules: list[ToolRules] = []
        for override in overrides:
            with contextlib.suppress(ConfigError):
                limits = read_fields(override.raw, dialect)[0]
                is_on = is_on and limits.get("enabled", True) and not limits.get("disabled")
                rules += build_filter_rules(limits.get("allowTools"), limits.get("denyTools", ()))
        for layer in layers:
            is_on = is_on and not is_switched_off(name, layer, dialect)
            if default := as_number(layer.data.get("context_server_timeout"), 0):
                fields.setdefault("timeout", default)
        fields["enabled"] = is_on
        if layers and is_on:
            fields["rules"] = (*rules, *read_tool_rules(name, layers, dialect))
        return fields

    def _find_dotenv(self, source: Source) -> tuple[str, bool]:
        """Return the first .env that Gemini CLI would read, and whether it is a project's, which needs trust."""
        trusted = [x.folder for x in (source, *self.sources) if x.folder and x.dialect is source.dialect]
        home = self.inv.env.get("GEMINI_CLI_HOME") or home_folder(self.inv.env)
        folders = [*self.folders, *trusted, home] if trusted else [home]
        for folder, name in itertools.product(folders, (os.path.join(".gemini", ".env"), ".env")):
            if os.path.isfile(path := os.path.join(folder, name)):
                return path, folder != home
        return "", False

    def _create_variables(self, source: Source, invocation: Invocation, project: str) -> Variables:
        variables = Variables(source, invocation, project)
        if source.dialect.name == "gemini":
            variables.load_fallback(*self._find_dotenv(source))
        return variables

    def list_files_to_trust(self, config_paths: Sequence[str]) -> dict[str, str]:
        """Return the checksums of the project's config files at `config_paths`, and of the files that they read."""
        sources = [source for source in self.sources if source.path in config_paths]
        entries = [entry for source in sources for entry in source_entries(source, self._projects)]
        entries += [entry for entry in self.untrusted_entries() if entry.source.path in config_paths]
        checksums = {path: self.project_files[path] for path in config_paths if path in self.project_files}
        return {**checksums, **self._list_referenced_files(entries, self.project)}

    def _list_referenced_files(self, entries: Iterable[Entry], project: str) -> dict[str, str]:
        """Return the checksums of the files of `project` that `entries` read."""
        checksums = {}
        for entry in entries:
            variables = self._create_variables(entry.source, self.inv, project)
            with contextlib.suppress(UsageError):  # the files that were read before the error still count
                build_spec(entry, read_fields(entry.raw, entry.source.dialect)[0], variables)
            checksums.update(variables.project_files)
        return checksums

    def is_enabled(self, name: str) -> bool:
        try:
            self.spec(name)
        except ConfigError as error:
            return not isinstance(error, Disabled)  # so that using it reports what is wrong
        return True

    def enabled(self) -> list[str]:
        return [name for name in self.entries if self.is_enabled(name)]

    def spec(self, name: str, project: str = "", invocation: Invocation | None = None) -> ServerSpec:
        """Return the entry `name` with its variables expanded, by default for this command's directory."""
        key = name, project or self.project
        if key not in self._specs:
            entry = self.entries[name]
            try:
                self._specs[key] = self._build(entry, key[1], invocation or self.inv)
            except UsageError as error:
                kind = Disabled if isinstance(error, Disabled) else ConfigError
                cause = error.message.removeprefix(f"{name}: ")
                raise kind(f"{name}: {cause}", fix=error.fix or f"edit {entry.source.path}") from None
        return self._specs[key]

    def may_run_project_code(self, name: str) -> bool:
        """Return whether the user has tied the entry `name`, or any config, to the current project."""
        is_home = self.inv.cwd == os.path.realpath(home_folder(self.inv.env))
        has_trusted_file = any(source.folder for source in self.sources)
        return self._is_explicit or is_home or has_trusted_file or self.entries[name].rank is Rank.PROJECT_SECTION

    def _build(self, entry: Entry, project: str, invocation: Invocation) -> ServerSpec:
        source = entry.source
        fields = self.fields(entry)
        if not fields["enabled"]:
            raise Disabled("it is disabled", fix=f"enable it in {source.path}")
        variables = self._create_variables(source, invocation, project)
        spec = build_spec(entry, fields, variables)
        for path, content_checksum in variables.project_files.items():
            if not (self._is_explicit or self.trust.is_trusted(path, content_checksum)):
                raise ConfigError(f"its entry reads {path}, whose content is not trusted", fix="mcpc trust")
        layers = self.settings(source)
        if not layers:
            return spec
        if source.dialect.name == "claude-code" and is_outside_managed_servers(entry, layers):
            raise Disabled("it is disabled by managed-mcp.json", fix="only the servers of that file may be used")
        expand = Variables(source, self.inv, project).path
        if key := forbidding_key(spec, layers, expand):
            raise Disabled(f"it is disabled by {key}", fix=f"see the settings of {source.dialect.name}")
        return spec

    def untrusted_entries(self) -> list[Entry]:
        return [entry for entries in self.untrusted.values() for entry in entries]

    def untrusted_file(self, name: str) -> str:
        """The skipped file that defines this name, if one does."""
        return next((x.source.path for x in self.untrusted_entries() if x.name == name), "")

    def resolve(self, target: str, commands: Iterable[str] = (), project: str = "") -> ServerSpec:
        """The server that a user means by a word."""
        if target in self.entries:
            return self.spec(target, project)
        if path := self.untrusted_file(target):
            raise ConfigError(f"{target} is defined in {path}, which is not trusted", fix="mcpc trust")
        parts = re.fullmatch(r"(?:mcp__)?(.+?)(?:__|[./:])([A-Za-z][\w-]*)", target)  # as in server.tool
        if parts and parts[1] in self.entries:  # and no host, whatever it looks like
            fix = f"give the server and the tool as two words: {shlex.join(parts.groups())}"
            raise UsageError(f"unknown server {target!r}", fix=fix)
        if not looks_like_address(target):
            raise self._unknown(target, parts[1] if parts else target, list(commands))
        if close := self._name_close_to_host(target):
            fix = "give the server and the tool as two words, or begin a host's name with https://"
            raise UsageError(f"unknown server {target!r} (did you mean {close}?)", fix=fix)
        return address_spec(target, self.inv)

    def _name_close_to_host(self, host: str) -> str:
        """The server of which a bare host's name may be a slip, as `githb.search` is."""
        if not re.fullmatch(r"[\w.-]+", host) or host == "localhost":
            return ""
        server, _, tool = host.rpartition(".")
        close = nearest(host, self.entries, 0.85)
        if not close and "." not in server:
            close = nearest(server, self.entries, 0.6 if "_" in tool else 0.75)
        return close[0] if close else ""

    def _unknown(self, target: str, first_part: str, commands: list[str]) -> UsageError:
        what = "command or server" if commands else "server"
        close = suggest(target, [*self.entries, *commands]) or suggest(first_part, self.entries)
        cause = f"unknown {what} {target!r}{close}"
        cause += "".join(f"\n  skipped {problem.message}" for problem in self.problems)
        if commands or not self.entries:
            return UsageError(cause, fix="mcpc --help")
        return UsageError(cause, fix="mcpc list-servers, or mcpc search WORDS for a tool")


def list_env_files(config: Config) -> list[str]:
    """Return the path of each entry's envFile, including those of disabled, shadowed and untrusted entries."""
    paths = []
    for entry in itertools.chain(config.entries.values(), *config.shadowed.values(), config.untrusted_entries()):
        with contextlib.suppress(UsageError):  # an invalid entry is reported when it is used
            if env_file := read_fields(entry.raw, entry.source.dialect)[0].get("envFile"):
                path = Variables(entry.source, config.inv, config.project).file(env_file)
                paths.append(os.path.normpath(path))
    return paths


def require_own(path: str, dialect: Dialect, fix: str = "edit it there") -> None:
    if dialect is not OWN or os.path.basename(os.path.dirname(path)) == "mcp-cli-ent":
        raise UsageError(f"{path} belongs to another program, and mcpc does not write to it", fix=fix)


class EditedFile:
    def __init__(self, text: str) -> None:
        self.text = text


@contextlib.contextmanager
def editing(inv: Invocation, path: str, is_project: bool) -> Iterator[EditedFile]:
    """Lend a config file's text, and write back what it has become. A project's file that was trusted stays so."""
    with FileLock(inv.folder("data", "config.lock")):
        real = os.path.realpath(path)
        trust = TrustStore(inv)
        require_own(real, guess_dialect(real, {}))  # where a link leads
        content = b""
        mode = 0o600
        is_new = True
        with contextlib.suppress(FileNotFoundError), open(real, "rb") as stream:
            content = stream.read()
            mode = os.fstat(stream.fileno()).st_mode & 0o7777
            is_new = False
        file = EditedFile(to_text(content, path))
        yield file
        edited = file.text.encode(encoding_of(content), "backslashreplace")
        parse_document(edited, path)  # so that nothing unreadable is written
        write_atomically(real, edited, mode)
        if is_project and (is_new or trust.is_trusted(path, checksum(content))):
            trust.add({path: checksum(edited)}, is_complete=not trust.needs_migration(path, checksum(content)))


# ==================================================================================================
# 5. Schemas
# ==================================================================================================

_TYPE_NAMES = {
    "string": "str",
    "integer": "int",
    "number": "num",
    "boolean": "bool",
    "null": "null",
    "array": "[]",
    "object": "{}",
}
_TYPE_ALIASES = {  # hand-written schemas use the names of programming languages, and Gemini's are in capitals
    **{name: name for name in _TYPE_NAMES},
    **dict.fromkeys(("str", "text"), "string"),
    **dict.fromkeys(("int", "int32", "int64", "long"), "integer"),
    **dict.fromkeys(("float", "double", "decimal"), "number"),
    **dict.fromkeys(("list", "tuple"), "array"),
    **dict.fromkeys(("dict", "map"), "object"),
    "bool": "boolean",
    "none": "null",
}
_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    tuple: "array",
    dict: "object",
}
# The keywords of a node that only points to others and says what they are for.
_WRAPPERS = {"$ref", "allOf", "anyOf", "oneOf", "description", "title", "default", "examples", "deprecated"}
_OPENERS = ("if", "dependentSchemas", "dependencies", "patternProperties", "$dynamicRef")
_SAMPLES = {
    "uri": "https://example.com",
    "url": "https://example.com",
    "email": "name@example.com",
    "date": "2030-01-31",
    "time": "12:00:00Z",
    "date-time": "2030-01-31T12:00:00Z",
    "duration": "PT1H",
    "hostname": "example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def kind_of(value: object) -> str:
    """A value's type as JSON Schema names it; "" if it has none."""
    if kind := _KINDS.get(type(value)):
        return kind
    for base, kind in _KINDS.items():
        if isinstance(value, base):
            return kind
    return ""


def same_json(left: Any, right: Any) -> bool:
    """Return whether two values are equal as JSON: unlike with `==`, true differs from 1 at any depth."""
    if left != right:
        return False
    if isinstance(left, dict):
        return all(map(same_json, left.values(), map(right.get, left)))
    if isinstance(left, list):
        return all(map(same_json, left, right))
    return isinstance(left, bool) == isinstance(right, bool)


def accepts_nothing(node: object) -> bool:
    if isinstance(node, dict) and "not" in node:
        return node["not"] is True or node["not"] == {}
    return node is False


class Shape:
    """One alternative of a schema, with its references and `allOf` folded in."""

    def __init__(self, node: Json) -> None:
        self.node = node
        self.is_never = accepts_nothing(node)
        properties = as_dict(node.get("properties"))
        self.forbidden = {key for key, child in properties.items() if accepts_nothing(child)}
        # The node's own dict where it can be, since its identity is how a recurring type is known.
        self.properties = properties
        if self.forbidden:
            self.properties = {key: child for key, child in properties.items() if key not in self.forbidden}
        self.required = [key for key in as_list(node.get("required")) if isinstance(key, str)]
        self.required_set = set(self.required)
        self.choices = [node["const"]] if "const" in node else as_list(node.get("enum"))
        self.prefix = as_list(node.get("prefixItems") or node.get("items"))
        self.others = node.get("additionalProperties", node.get("unevaluatedProperties"))
        self.unknown_type = ""  # a declared type that mcpc cannot convert text to
        self.types = self._declared_types()
        self.likely = self.types or self._implied_types()  # what a value should be; no ground for a refusal
        self.plain_types = self._plain_types()
        self.is_open = self._takes_other_keys()

    def _declared_types(self) -> list[str]:
        declared = as_list(self.node.get("type")) or [self.node.get("type")]
        named = [_TYPE_ALIASES.get(as_text(name).lower(), "") for name in declared]
        if not all(named):
            names = [as_text(name) or to_json(name) for name in declared if name]
            unknown = [name for name in names if name.lower() not in _TYPE_ALIASES]
            if "string" not in named and "" not in declared and "any" not in map(str.lower, unknown):
                self.unknown_type = next(iter(unknown), "")
            return []
        return [*named, "null"] if self.node.get("nullable") else named

    def _implied_types(self) -> list[str]:
        if self.choices:
            return list(dict.fromkeys(map(kind_of, self.choices)))
        if self.properties:
            return ["object"]
        return ["array"] if "items" in self.node else []

    def _plain_types(self) -> list[type]:
        """The Python types of which any value fits, with no closer look."""
        if self.choices or self.is_never:
            return []
        return [kind for kind in (str, int, float, bool) if _KINDS[kind] in self.types]

    def _takes_other_keys(self) -> bool:
        if any(key in self.node for key in _OPENERS):
            return True
        if self.others is None:
            return not self.properties
        return self.others is not False

    def admits(self, value: object) -> bool:
        """Whether a value has one of its types."""
        if self.is_never:
            return False
        kind = kind_of(value)
        if not self.types or kind in self.types:
            return True
        if kind == "integer":
            return "number" in self.types
        return isinstance(value, float) and value.is_integer() and "integer" in self.types

    def lists(self, key: str) -> bool:
        return key in self.properties or key in self.required_set

    def takes_text(self, text: str) -> bool:
        return (not self.likely or "string" in self.likely) and self.offers(text)

    def offers(self, value: object) -> bool:
        """Whether a value is among its choices, if it has any."""
        if not self.choices or (value is None and "null" in self.types):
            return True
        if isinstance(value, str):
            return value in self.choices
        return any(same_json(value, choice) for choice in self.choices)

    def item(self, index: int) -> object:
        return self.prefix[index] if index < len(self.prefix) else self.node.get("items")


ANYTHING = Shape({"additionalProperties": True})  # stands for what mcpc cannot understand, too
NEVER = Shape({"not": {}})


def _merge_nodes(nodes: Sequence[Json]) -> Json:
    """Return one node with the properties and required keys of all `nodes`. For other keywords, the first wins."""
    if len(nodes) == 1:
        return nodes[0]
    merged = {keyword: value for node in reversed(nodes) for keyword, value in node.items()}
    property_maps = [node["properties"] for node in nodes if as_dict(node.get("properties"))]
    if len(property_maps) == 1:
        merged["properties"] = property_maps[0]  # not a copy: its identity marks a recursive type
    elif property_maps:
        children: dict[str, list[object]] = {}
        for properties in property_maps:
            for key, child in properties.items():
                children.setdefault(key, []).append(child)
        merged["properties"] = {key: x[0] if len(x) == 1 else {"allOf": x} for key, x in children.items()}
    required = (key for node in nodes for key in as_list(node.get("required")) if isinstance(key, str))
    merged["required"] = list(dict.fromkeys(required))
    return merged


class Schema:
    """A JSON Schema as far as mcpc understands it. Nothing is ever fetched."""

    def __init__(self, root: object) -> None:
        self.root = as_dict(root)
        self._flat: dict[int, tuple[Json, list[Shape]]] = {}  # the node is held to keep its id
        self._budget = 20_000  # of shapes; references can make a small schema unfold without end
        self._unions: dict[int, Json] = {}  # made once, since `_flat` keeps every node that it is shown

    def shapes(self, node: object, trail: tuple[int, ...] = ()) -> list[Shape]:
        """The alternatives that a node allows. `trail` has the ids of the nodes above it, to stop a cycle."""
        if known := self._flat.get(id(node)):
            return known[1]
        if node is False:
            return [NEVER]
        if not isinstance(node, dict) or id(node) in trail or len(trail) > 40:
            return [ANYTHING]
        trail += (id(node),)
        groups = [[part] for part in as_list(node.get("allOf"))]
        groups += [node[key] for key in ("anyOf", "oneOf") if as_list(node.get(key))]
        if "$ref" in node:
            groups.append([self._follow(as_text(node["$ref"]))])
        shapes = self._combine(node, [self._alternatives(group, trail) for group in groups])
        self._flat[id(node)] = node, shapes
        return shapes

    def _alternatives(self, parts: list[object], trail: tuple[int, ...]) -> list[Shape]:
        """The shapes of several schemas, less those that accept nothing."""
        shapes = []
        for part in parts:
            shapes += self.shapes(part, trail)
        return [shape for shape in shapes if not shape.is_never]

    def _combine(self, node: Json, choices: list[list[Shape]]) -> list[Shape]:
        """A node's own keywords, with one shape from each list of alternatives."""
        if not all(choices):
            return [NEVER]
        if len(choices) == 1 and 8 < len(choices[0]) <= 1024 and node.keys() <= _WRAPPERS:
            return choices[0]  # a large union is shared by all that refer to it
        factors = [[node]]
        shape_count = 1
        for options in choices:
            combinations = shape_count * len(options)
            self._budget -= combinations
            is_past_budget = self._budget < 0 and len(options) > 8
            if combinations > 512 or is_past_budget:
                options = [ANYTHING]
            factors.append([option.node for option in options])
            shape_count *= len(options)
        return [Shape(_merge_nodes(nodes)) for nodes in itertools.product(*factors)]

    def _follow(self, reference: str) -> object:
        if reference != "#" and not reference.startswith("#/"):
            return None
        node: Any = self.root
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            children = {str(i): x for i, x in enumerate(as_list(node))} or as_dict(node)
            node = children.get(step.replace("~1", "/").replace("~0", "~"))
        return node

    def properties(self, node: object) -> Json:
        """The properties of every alternative together."""
        found: dict[str, list[object]] = {}
        shapes = self.shapes(node)
        if len(shapes) == 1:
            return shapes[0].properties
        if id(node) not in self._unions:
            for shape in shapes:
                for key, child in shape.properties.items():
                    found.setdefault(key, []).append(child)
            self._unions[id(node)] = {key: x[0] if len(x) == 1 else {"anyOf": x} for key, x in found.items()}
        return self._unions[id(node)]

    def parameters(self) -> Json:
        return self.properties(self.root)

    def needed(self, shape: Shape) -> list[str]:
        """The required keys. Some generators count those with a default too, which the server fills in."""
        return [key for key in shape.required if self.annotation(shape.properties.get(key), "default") is None]

    def needs_arguments(self) -> bool:
        return all(map(self.needed, self.shapes(self.root)))

    def annotation(self, node: object, key: str) -> Any:
        if isinstance(node, dict) and key in node:
            return node[key]
        return next((x.node[key] for x in self.shapes(node)[:32] if key in x.node), None)

    def choices(self, node: object) -> list[Any]:
        """The values that a parameter, or each item of it, can take, if they can be listed."""
        shapes = self.shapes(node)
        shapes = shapes + [x for shape in shapes for x in self.shapes(shape.item(0))]
        values: list[Any] = []
        for shape in shapes:
            if shape.choices:
                values += shape.choices
            elif "boolean" in shape.types:
                values += [True, False]
        return values


# ---- Signatures and examples ---------------------------------------------------------------------


MAX_LINE = 699  # bytes of a tool's line in a listing, less its newline
MAX_INLINE_DEFAULT = 24  # characters of a default that a signature shows
SIGNATURE_CHOICES = 12  # `info` and a refusal show the rest


class Describer:
    """Writes a schema as a short type. A key with no type is a string."""

    def __init__(self, schema: Schema, most_choices: int = 300, depth: int = 24, budget: int = 600) -> None:
        self.schema = schema
        self._most = most_choices
        self._depth = depth  # of the objects whose keys are shown
        self._budget = budget  # references can make a small schema unfold without end
        self.most_inner: int | None = None  # optional keys of an object within the parameters
        self._names: dict[int, str] = {}  # of the types that recur

    def parameters(self, most_optional: int | None = None) -> str:
        shapes = self.schema.shapes(self.schema.root)[: self._most]
        forms = (self._members(shape, (id(shape.properties),), 0, most_optional) for shape in shapes)
        return " | ".join(dict.fromkeys(forms))

    def type(self, node: object, trail: tuple[int, ...] = (), level: int = 0) -> str:
        self._budget -= 1
        if (self._budget < 0 and level) or len(trail) > 24:
            return "…"
        shapes = self.schema.shapes(node)[: self._most + 2]
        forms = dict.fromkeys(form for shape in shapes for form in self._forms(shape, trail, level))
        if len(forms) > 1:
            forms.pop("null", None)
        return "|".join(list(forms)[: self._most]) + ("|…" if len(forms) > self._most else "")

    def _forms(self, shape: Shape, trail: tuple[int, ...], level: int) -> Iterator[str]:
        inside = shape.properties or shape.prefix or as_dict(shape.item(0)) or as_dict(shape.others)
        if inside and id(inside) in trail:
            yield self._recurrence(shape, id(inside))
            return
        if inside:
            trail += (id(inside),)
        if shape.choices:
            yield from (self._choice(choice, len(shape.choices)) for choice in shape.choices[: self._most + 2])
            return
        kinds = shape.likely or ["any"]
        if shape.is_never:
            kinds = ["never"]
        for kind in kinds:
            form = self._form_of_kind(kind, shape, trail, level)  # which may find that the type recurs, and name it
            yield self._names.pop(id(inside), "") + form

    def _form_of_kind(self, kind: str, shape: Shape, trail: tuple[int, ...], level: int) -> str:
        if kind == "array":
            items = shape.prefix or [shape.item(0)]
            return "[" + ",".join(self.type(item, trail, level) for item in items) + "]"
        if kind == "object":
            has_room = level < self._depth and self._budget > 0
            members = self._members(shape, trail, level + 1, self.most_inner) if has_room else ""
            return "{" + (members or "…") + "}"
        return _TYPE_NAMES.get(kind, kind)

    def _choice(self, choice: object, how_many: int) -> str:
        is_plain = isinstance(choice, str) and re.fullmatch(r"[^\W\d][\w./-]*", choice)
        is_clear = is_plain and choice not in (*_TYPE_NAMES.values(), "any", "true", "false")
        return str(choice) if is_clear and how_many > 1 else to_json(choice)

    def _recurrence(self, shape: Shape, key: int) -> str:
        """What stands for a type within itself: its name, which then labels it too, if that is a real one."""
        name = as_text(shape.node.get("$ref")).rsplit("/", 1)[-1]
        if name == "#":
            return "self"
        if not re.fullmatch(r"[A-Z][A-Za-z]{0,39}", name):
            return "…"
        return self._names.setdefault(key, name)

    def _members(self, shape: Shape, trail: tuple[int, ...], level: int, most_optional: int | None = None) -> str:
        nodes = {**shape.properties, **{k: None for k in shape.required if k not in shape.properties}}
        needed = set(self.schema.needed(shape))
        left_out: set[str] = set()
        if most_optional is not None:
            optional = [key for key in nodes if key not in needed]
            left_out.update(optional[most_optional:])
        members = [self.member(k, x, k in needed, trail, level) for k, x in nodes.items() if k not in left_out]
        if left_out:
            members.append(f"…{len(left_out)} more")
        elif as_dict(shape.others):
            members.append(f"*:{self.type(shape.others, trail, level)}")
        return ", ".join(members)

    def member(self, key: str, node: object, required: bool, trail: tuple[int, ...] = (), level: int = 0) -> str:
        text = key if re.fullmatch(r"[\w$.-]+", key) else to_json(key)
        if not required:
            text += "?"
        kind = self.type(node, trail, level)
        if kind != "str":
            text += f":{kind}"
        default = self.schema.annotation(node, "default")
        shown = to_json(default)
        if default is not None and len(shown) <= MAX_INLINE_DEFAULT:
            is_plain_word = re.fullmatch(r'"[^\W\d][\w./-]*"', shown)
            text += "=" + (default if is_plain_word else shown)
        return text


# Ever shorter ways to write parameters: the depth, the choices of an enum, and the optional keys of an inner object.
_CUTS = ((24, 12, None), (2, 12, None), (1, 12, None), (1, 4, 12), (1, 4, 4), (0, 12, None), (0, 4, None))


def fitted_parameters(schema: Schema, room: int) -> str:
    """A list of parameters in so many bytes. Depth is cut first, and optional keys last."""
    for depth, choices, inner_keys in _CUTS:
        describer = Describer(schema, choices, depth)
        describer.most_inner = inner_keys
        text = describer.parameters()
        if size_of(text) <= room:
            return text
    fewest = 0
    most = min(len(schema.parameters()), room // 4)
    while fewest < most:
        middle = (fewest + most + 1) // 2
        if size_of(Describer(schema, 4, 0).parameters(middle)) <= room:
            fewest = middle
        else:
            most = middle - 1
    text = Describer(schema, 4, 0).parameters(fewest)
    if size_of(text) <= room:
        return text
    return clip(Describer(schema, 1, 0).parameters(0), room)


class ExampleBuilder:
    """Makes up the smallest value that a schema accepts."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.patterns: dict[str, str] = {}  # by placeholder; never run, since a server's pattern could take forever
        self._budget = 300

    def value(self, node: object, name: str = "text", depth: int = 0, nth: int = 0) -> Any:
        """`nth` tells the items of one array apart."""
        self._budget -= 1
        if self._budget < 0 or depth > 12:
            return None
        shape = self._shape_for(node, depth)
        if shape.choices:
            return shape.choices[nth % len(shape.choices)]
        if not nth:
            given = self._given_value(node, shape)
            if given is not None:
                return given
        kinds = shape.likely or ["string"]
        kind = next((kind for kind in kinds if kind != "null"), "null")
        if kind == "object" or not depth:
            return self._object(shape, depth)
        if kind == "array":
            return self._array(shape, name, depth)
        if kind in ("integer", "number"):
            return self._number(shape.node, kind, nth)
        if kind == "string":
            return self._text(shape.node, name, nth)
        return False if kind == "boolean" else None

    def _shape_for(self, node: object, depth: int) -> Shape:
        """The first alternative that is not null; far down, the one that needs least, so that recursion ends."""
        shapes = self.schema.shapes(node)
        shapes = [shape for shape in shapes if shape.likely != ["null"]] or shapes
        return shapes[0] if depth < 4 else min(shapes, key=lambda shape: len(shape.required))

    def _given_value(self, node: object, shape: Shape) -> object:
        """An example or a default of the schema's own, if it says something and fits."""
        for given in (*as_list(shape.node.get("examples")), shape.node.get("default")):
            if given not in (None, "", [], {}) and not first_problem(self.schema, given, node):
                return given
        return None

    def _object(self, shape: Shape, depth: int) -> Json:
        keys = list(dict.fromkeys([*shape.required, *shape.properties]))
        least = max(len(shape.required_set), int(as_number(shape.node.get("minProperties"), 0)))
        return {key: self.value(shape.properties.get(key, shape.others), key, depth + 1) for key in keys[:least]}

    def _array(self, shape: Shape, name: str, depth: int) -> list[Any]:
        least = max(int(as_number(shape.node.get("minItems"), 0)), len(shape.prefix), 1 if depth < 4 else 0)
        size = int(min(least, as_number(shape.node.get("maxItems"), 50), 50))
        if accepts_nothing(shape.node.get("items")):
            size = len(shape.prefix)
        return [self.value(shape.item(index), name, depth + 1, index) for index in range(size)]

    def _number(self, node: Json, kind: str, nth: int) -> float:
        low = as_number(node.get("minimum"), -math.inf)
        high = as_number(node.get("maximum"), math.inf)
        above = as_number(node.get("exclusiveMinimum"), -math.inf)
        below = as_number(node.get("exclusiveMaximum"), math.inf)
        step = as_number(node.get("multipleOf"), 1) or 1
        bounds = [x for x in (low, above, high, below) if math.isfinite(x)]
        tries = [(1 + nth) * step]
        for bound in bounds:  # the multiples around it
            tries += [(bound // step + offset) * step for offset in (0, 1, -1)]
        if kind == "number":
            tries += [(max(low, above) + min(high, below)) / 2]
        best = next((x for x in tries if low <= x <= high and above < x < below), 1)
        return int(best) if best == int(best) else best

    def _text(self, node: Json, name: str, nth: int) -> str:
        if sample := _SAMPLES.get(as_text(node.get("format"))):
            text = sample
        elif name.lower() in ("uri", "url"):
            text = _SAMPLES["url"]
        else:
            text = re.sub(r"\W", "_", name).upper()
        if nth:
            text += str(nth + 1)
        min_length = max(as_number(node.get("minLength"), 0), 0)
        text = text.ljust(int(min(min_length, 1000)), "X")
        text = text[: int(as_number(node.get("maxLength"), len(text)))]
        pattern = as_text(node.get("pattern"))
        if pattern and not sample:  # a pattern beside a known format restates that format
            self.patterns[one_line(text, 40)] = pattern
        return text


def example_words(schema: Schema, builder: ExampleBuilder | None = None) -> list[str]:
    """Arguments for a shell: key=value where that reads back the same, else one JSON object."""
    example = as_dict((builder or ExampleBuilder(schema)).value(schema.root))
    words = [f"{key}={x if isinstance(x, str) else to_json(x)}" for key, x in example.items()]
    with contextlib.suppress(UsageError):
        plain = all(re.match(r"\w[\w.-]*=", word) and word.isprintable() for word in words)
        if plain and same_json(type_arguments(schema, parse_pairs(words, str)), example):
            return words
    return [to_json(example, _encode_ascii)]


def example_line(schema: Schema, join: Callable[[list[str]], str]) -> str:
    """An example as a command line, with a comment on each placeholder that has a pattern."""
    builder = ExampleBuilder(schema)
    line = join(example_words(schema, builder))
    notes = [f"{text} must match the pattern {one_line(x, 100)}" for text, x in list(builder.patterns.items())[:3]]
    return f"{line}  # {'; '.join(notes)}" if notes else line


# ---- Checking ------------------------------------------------------------------------------------


def short_type(schema: Schema, node: object) -> str:
    text = Describer(schema).type(node)
    return text if len(text) <= MAX_LINE else Describer(schema, depth=0).type(node)


class Problem(NamedTuple):
    text: str
    is_wrong_constant: bool = False  # which usually means that another alternative was intended


class Checker:
    """Finds why a value does not fit a schema. What mcpc does not understand, it lets pass."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._seen: dict[tuple[int, int], Problem | None] = {}  # without it, nested unions cost exponential time

    def problem(self, value: Any, node: object, where: str) -> Problem | None:
        shapes = self._schema.shapes(node)
        if type(value) in shapes[0].plain_types:
            return None
        fitting = [shape for shape in shapes if shape.admits(value) and shape.offers(value)]
        if not fitting:
            return self._mismatch(value, node, shapes, where)
        if not isinstance(value, (dict, list)):
            return None
        key = id(value), id(node)
        if key not in self._seen:
            self._seen[key] = self._likeliest_problem(value, fitting, shapes, where)
        return self._seen[key]

    def _mismatch(self, value: object, node: object, shapes: list[Shape], where: str) -> Problem:
        wanted = "left out" if shapes[0].is_never else short_type(self._schema, node)
        try:
            shown = one_line(to_json(value), 60)
        except (TypeError, ValueError, RecursionError):  # a library's caller can pass any object
            shown = f"a {type(value).__name__} that is not JSON"
        text = f"{where or 'the arguments'} must be {wanted}, not {shown}"
        return Problem(text, len(shapes[0].choices) == 1)

    def _likeliest_problem(self, value: Any, fitting: list[Shape], shapes: list[Shape], where: str) -> Problem | None:
        problems = []
        for shape in fitting:
            if isinstance(value, list):
                problem = self._problem_in_array(value, shape, where)
            else:
                prefix = f"{where}." if where else ""
                problem = self._problem_in_object(value, shape, shapes, prefix)
            if not problem:
                return None
            problems.append(problem)
        return min(problems, key=lambda problem: problem.is_wrong_constant)

    def _problem_in_array(self, items: list[Any], shape: Shape, where: str) -> Problem | None:
        if not shape.prefix and "items" not in shape.node:
            return None
        for index, item in enumerate(items):
            if problem := self.problem(item, shape.item(index), f"{where}[{index}]"):
                return problem
        return None

    def _problem_in_object(self, value: Json, shape: Shape, shapes: list[Shape], prefix: str) -> Problem | None:
        for key, item in value.items():
            node = shape.properties.get(key)
            if key not in shape.properties:
                if problem := self._problem_of_key(key, shape, shapes, prefix):
                    return problem
                node = None if "patternProperties" in shape.node else shape.node.get("additionalProperties")
            if node and (problem := self.problem(item, node, f"{prefix}{key}")):
                return problem
        if value.keys() >= shape.required_set:
            return None
        missing = dict.fromkeys(prefix + key for key in self._schema.needed(shape) if key not in value)
        return Problem(f"missing {', '.join(missing)}") if missing else None

    def _problem_of_key(self, key: str, shape: Shape, shapes: list[Shape], prefix: str) -> Problem | None:
        """For a key that a shape does not list. One that another alternative lists is let through."""
        if key in shape.forbidden:
            return Problem(f"{prefix}{key} must be left out")
        if shape.is_open or any(each.lists(key) for each in shapes):
            return None
        known = [name for each in shapes for name in (*each.properties, *each.required)]
        return Problem(f"unknown key {prefix}{key}{suggest(str(key), known)}")


def first_problem(schema: Schema, value: Any, node: object, where: str = "") -> str:
    """Why a value does not fit, or "" if it does or mcpc cannot tell."""
    problem = Checker(schema).problem(value, node, where)
    return problem.text if problem else ""


# ---- Typing --------------------------------------------------------------------------------------


class Pair(NamedTuple):
    """One key=value word. Its value is text still to be typed, unless it came as key:=JSON."""

    key: str
    value: Any
    is_json: bool = False
    is_meant_as_text: bool = False  # if a string is among its types, since it came from a file


def parse_pairs(words: Sequence[str], read_file: Callable[[str], str]) -> list[Pair]:
    pairs = []
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key.rstrip(":@"):
            cause = f"expected key=value or one JSON object, not {one_line(word, 60)!r}"
            fix = "each value needs its key: text='two words' tag=a tag=b; one from stdin is text@=-"
            raise UsageError(cause, fix=fix)
        if key.endswith(":") and text.startswith("@"):
            pairs.append(Pair(key[:-1], parse_json5(read_file(text[1:]), text[1:]), is_json=True))
        elif key.endswith(":"):
            pairs.append(Pair(key[:-1], parse_json5(text, key[:-1]), is_json=True))
        elif key.endswith("@"):
            pairs.append(Pair(key[:-1], read_file(text), is_meant_as_text=True))
        else:
            pairs.append(Pair(key, text))
    return pairs


def type_arguments(schema: Schema, pairs: Sequence[Pair], node: object = None, where: str = "") -> Json:
    """Give each value the type that the schema asks for. Text that will not convert stays text."""
    node = node if where else schema.root
    if where.count(".") >= MAX_DEPTH:
        raise UsageError(f"a key has {TOO_DEEP}")
    properties = schema.properties(node)
    others = next((x.others for x in schema.shapes(node) if as_dict(x.others)), None)
    arguments: Json = {}
    for key, (direct, nested) in _grouped(pairs, properties).items():
        child = properties.get(key, others)
        if direct and nested:
            raise UsageError(f"{where}{key} is given both whole and as {key}.{nested[0].key}")
        if nested:
            arguments[key] = type_arguments(schema, nested, child, f"{where}{key}.")
        elif len(direct) == 1:
            arguments[key] = _typed(schema, direct[0], child, where)
        else:
            arguments[key] = _typed_items(schema, direct, child, where)
    return arguments


def _grouped(pairs: Sequence[Pair], properties: Json) -> dict[str, tuple[list[Pair], list[Pair]]]:
    """For each key, the pairs that give its value, and those that give a key within it."""
    grouped: dict[str, tuple[list[Pair], list[Pair]]] = collections.defaultdict(lambda: ([], []))
    dotted_keys = [key for key in properties if "." in key]
    for pair in pairs:
        if pair.key in properties:
            grouped[pair.key][0].append(pair)
        elif re.fullmatch(r"\[.+\]", pair.key):  # brackets keep the dots
            grouped[pair.key[1:-1]][0].append(pair)
        else:
            owners = [key for key in dotted_keys if pair.key.startswith(key + ".")]
            head = max(owners, key=len, default=pair.key.partition(".")[0])
            if head in ("", pair.key):
                grouped[pair.key][0].append(pair)
            else:
                grouped[head][1].append(pair._replace(key=pair.key[len(head) + 1 :]))
    return grouped


def _typed_items(schema: Schema, pairs: list[Pair], node: object, where: str, depth: int = 0) -> list[Any]:
    shapes = schema.shapes(node)
    array = next((shape for shape in shapes if "array" in shape.likely), shapes[0])
    return [_typed(schema, pair, array.item(i), where, depth + 1) for i, pair in enumerate(pairs)]


def _typed(schema: Schema, pair: Pair, node: object, where: str, depth: int = 0) -> Any:
    if pair.is_json:
        return pair.value
    text = pair.value
    shapes = schema.shapes(node)
    kinds = {kind for shape in shapes for kind in shape.likely}
    bare = text.strip()
    opens_like_json = {"[": "array", "{": "object"}.get(bare[:1]) in kinds
    unknown_shapes = [shape for shape in shapes if shape.unknown_type and not shape.likely]
    known_shapes = [shape for shape in shapes if shape.likely or not shape.unknown_type]
    if any(shape.takes_text(text) for shape in (shapes if pair.is_meant_as_text else known_shapes)):
        if opens_like_json and not pair.is_meant_as_text:
            _refuse_if_json(where + pair.key, text)
        return text
    if opens_like_json:
        return parse_json5(text, where + pair.key)
    scalar = _scalar(bare, kinds)
    if scalar is not _NO_SCALAR:
        return scalar
    if unknown_shapes:
        key = where + pair.key
        message = f"parameter '{key}' has the unknown type {one_line(unknown_shapes[0].unknown_type, 60)!r}"
        raise UsageError(message, fix=f"give the value as JSON: {key}:=3, or {key}:='\"text\"' for a string")
    if "array" in kinds and depth < 8:
        return _typed_items(schema, [pair], node, where, depth)
    return text


_NO_SCALAR = object()  # since None stands for null


def _scalar(text: str, kinds: set[str]) -> object:
    """The boolean, null or number that a text spells, if that is among the kinds."""
    if "boolean" in kinds and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if "null" in kinds and text == "null":
        return None
    if "integer" in kinds or "number" in kinds:
        number = _parse_number(text, may_have_fraction="number" in kinds)
        if number is not None:
            return number
    return _NO_SCALAR


def _refuse_if_json(key: str, text: str) -> None:
    try:
        kind = kind_of(parse_json5(text, key))
    except UsageError:
        return
    shown = text if len(text) <= 100 else text.strip()[:1] + "…"
    as_json, as_string = (shlex.quote(f"{key}:={value}") for value in (shown, to_json(shown)))
    raise UsageError(
        f"{key} takes a string or an {kind}, and this could be either",
        fix=f"write {as_json} for the {kind}, or {as_string} for the string",
    )


def _parse_number(text: str, may_have_fraction: bool) -> float | None:
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"[+-]?[0-9]+", text):
            return int(text)
        if re.fullmatch(r"[+-]?[0-9.]+([eE][+-]?[0-9]{1,4})?", text):
            number = parse_finite(text)
            if may_have_fraction:
                return number
            import fractions

            exact = fractions.Fraction(text)  # since a float would round 4503599627370497.5 to a whole number
            return int(exact) if exact.denominator == 1 else None
    return None


# ---- Tools and templates -------------------------------------------------------------------------


class Tool:
    """A tool's definition, with what mcpc works out from it."""

    def __init__(self, definition: Json) -> None:
        self.definition = definition
        self.name = as_text(definition.get("name"))
        self.description = as_text(definition.get("description")) or as_text(definition.get("title"))
        self.schema = Schema(definition.get("inputSchema"))
        self.needs_task = dig(definition, "execution", "taskSupport") == "required"
        self.annotations = as_dict(definition.get("annotations"))
        self.is_read_only = self.annotations.get("readOnlyHint") is True
        self.may_be_destructive = dig(definition, "annotations", "destructiveHint") is not False
        self._lines: dict[tuple[int, int], str] = {}

    @classmethod
    def of_prompt(cls, prompt: Json) -> Tool:
        """A prompt seen as a tool whose parameters are all strings."""
        arguments = {as_text(x.get("name")): x for x in dicts(prompt.get("arguments"))}
        properties = {
            name: {"type": "string", "description": argument.get("description")} for name, argument in arguments.items()
        }
        required = [name for name, argument in arguments.items() if argument.get("required")]
        return cls({**prompt, "inputSchema": {"properties": properties, "required": required}})

    def _framed(self, parameters: str) -> str:
        mark = ""
        if self.is_read_only:
            mark = " [ro]"
        elif dig(self.definition, "annotations", "destructiveHint") is True:
            mark = " [destructive]"
        return f"{one_line(self.name, 200)}({parameters}){mark}"

    @property
    def signature(self) -> str:
        return self.line(MAX_LINE, 0)

    def whole_signature(self) -> str:
        return self._framed(Describer(self.schema, SIGNATURE_CHOICES).parameters())

    def line(self, size: int, summary_length: int) -> str:
        """The signature and then the summary, in so many bytes."""
        if (size, summary_length) not in self._lines:
            summary = clip(self.summary(summary_length), size // 4) if summary_length else ""
            if summary:
                summary = f" {summary}"
            room = size - size_of(self._framed("") + summary)
            parameters = fitted_parameters(self.schema, room)
            if summary and parameters.endswith("…"):  # required keys matter more
                return self.line(size, 0)
            self._lines[size, summary_length] = clip(self._framed(parameters) + summary, size)
        return self._lines[size, summary_length]

    def summary(self, limit: int = 64) -> str:
        return one_line(first_sentence(self.description), limit).rstrip(".")

    def check(self, arguments: Json) -> None:
        if problem := first_problem(self.schema, arguments, self.schema.root):
            raise UsageError(f"{self.name}: {problem}", fix=self.signature)


class Operator(NamedTuple):
    """How one kind of expression in a URI template is written out (RFC 6570)."""

    first: str = ""
    joiner: str = ","
    is_named: bool = False
    safe: str = ""


_RESERVED = ":/?#[]@!$&'()*+,;=%"
_OPERATORS = {
    "": Operator(),
    "+": Operator(safe=_RESERVED),
    "#": Operator("#", safe=_RESERVED),
    ".": Operator(".", "."),
    "/": Operator("/", "/"),
    ";": Operator(";", ";", is_named=True),
    "?": Operator("?", "&", is_named=True),
    "&": Operator("&", "&", is_named=True),
}


def _expand_variable(name: str, modifier: str, value: object, operator: Operator) -> list[str]:
    def quoted(item: object) -> str:
        text = item if isinstance(item, str) else to_json(item)
        length = int(modifier[1:]) if modifier.startswith(":") else len(text)
        encoded = urllib.parse.quote(to_bytes(text[:length]), operator.safe)
        return re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", encoded)

    def named(key: str, text: str) -> str:
        return key if operator.first == ";" and not text else f"{key}={text}"

    if isinstance(value, dict) and modifier == "*":
        return [named(quoted(key), quoted(item)) for key, item in value.items()]
    if isinstance(value, dict):
        value = list(itertools.chain.from_iterable(value.items()))
    texts = [quoted(item) for item in (value if isinstance(value, list) else [value])]
    if texts and modifier != "*":
        texts = [",".join(texts)]
    return [named(name, text) for text in texts] if operator.is_named else texts


def fill_template(template: str, values: Json) -> str:
    """Expand a URI template (RFC 6570)."""
    used = set()

    def expand(found: re.Match[str]) -> str:
        operator = _OPERATORS[found[1]]
        parts = []
        for name, modifier in re.findall(r"([\w.%-]+)(\*|:\d{1,4})?", found[2]):
            used.add(name)
            if values.get(name) is not None:
                parts += _expand_variable(name, modifier, values[name], operator)
            elif not operator.first:
                raise UsageError(f"the URI needs {name}", fix=f"add {name}=VALUE")
        return operator.first + operator.joiner.join(parts) if parts else ""

    uri = re.sub(r"\{([+#./;?&]?)([\w.,*:%-]+)\}", expand, template)
    for name in values:
        if name not in used:
            raise UsageError(f"the URI has no {{{name}}}{suggest(name, used)}")
    return uri


# ==================================================================================================
# 6. Access
# ==================================================================================================

# All that --restricted and --read-only allow on a command line.
RESTRICTED_COMMANDS = (
    "overview search list-servers list-tools info call target list-resources read list-prompts prompt batch watch "
    "request answer wait cancel calls session agent-help skill version help"
).split()
_RESTRICTED_FLAGS = (
    "json text verbose timeout refresh no_daemon session no_check answer max_bytes output_dir output trace "
    "restricted read_only version help search all detach parallel stop_on_error failures no_lock pid"
).split()
_READING_METHODS = ("tools/call", "resources/read", "prompts/get", "completion/complete", "ping", "server/discover")
# The files, outside hidden directories, from which mcpc and agents take instructions or configuration.
_INSTRUCTION_FILES = "AGENTS.md AGENT.md CLAUDE.md GEMINI.md QWEN.md WARP.md CRUSH.md CONVENTIONS.md SKILL.md".split()
_PROTECTED_FILE = (
    rf"(?i)({'|'.join(name.removesuffix('.md') for name in _INSTRUCTION_FILES)})(\.local|\.override)?\.md"
    r"|.*[.-]instructions\.md|mcpc\.lock|(mcp|mcp_servers|mcp[-_]config|mcporter|opencode|crush)\.jsonc?"
)


class AccessPolicy:
    """Decides which commands, servers, tools, arguments and paths one command may use. Each check raises UsageError.

    `flag` is "--restricted", "--read-only" or "". The rules of an entry and of its app come with its ServerSpec.
    """

    def __init__(self, flag: str = "", cwd: str = "", env: Mapping[str, str] | None = None) -> None:
        self.flag = flag
        self.is_restricted = bool(flag)
        self._is_read_only = flag == "--read-only"
        self._cwd = cwd
        self._env = env or {}
        self._list_protected_files: Callable[[], list[str]] = list

    def protect_files(self, list_files: Callable[[], list[str]]) -> None:
        """Also reject writes to the paths that `list_files` returns. It is called only to check a write."""
        if self.is_restricted:
            self._list_protected_files = list_files

    def _require(self, is_allowed: object, subject: str, hint: str = "") -> None:
        if self.is_restricted and not is_allowed:
            raise UsageError(
                f"{self.flag} rejects {subject}", fix=hint or "that is for the user to run, without this flag"
            )

    def add_flag_to_commands(self, text: str) -> str:
        """Return `text` with the flag in each suggested command, except those that only the user may run."""
        if not self.is_restricted:
            return text
        program = rf"(?<![\w/.-])mcpc(?= (?:{'|'.join(RESTRICTED_COMMANDS)}|--help)\b)"
        return re.sub(program, f"mcpc {self.flag}", text)

    def check_command(self, name: str, arguments: Sequence[str], flags: Mapping[str, str]) -> None:
        """`flags` maps the `dest` of each given flag to its name."""
        self._require(not self._env.get("MCPC_CONFIG"), "MCPC_CONFIG")
        self._require(name in RESTRICTED_COMMANDS, "a scan" if name == "scan" else f"the command {name}")
        if name == "session":
            self._require(arguments[0] not in ("cleanup", "attach"), f"session {arguments[0]}")
        for dest in reversed(list(flags)):
            self._require(dest in _RESTRICTED_FLAGS, flags[dest])

    def check_server(self, spec: ServerSpec) -> None:
        self._require(spec.source, "an address, and takes configured servers only")

    def check_ownership(self, is_own: object, subject: str, hint: str = "") -> None:
        """Check the use of an instance or an open call, which `subject` describes."""
        self._require(is_own, subject, hint)

    def may_list(self, is_own: object) -> bool:
        """Return whether a listing may show an instance or a call."""
        return bool(is_own) or not self.is_restricted

    def check_method(self, method: str) -> None:
        if self._is_read_only:
            self._require(method in _READING_METHODS or method.endswith("/list"), f"the method {one_line(method, 80)}")

    def filters_tools(self, policy: Policy) -> bool:
        return bool(policy.deny or policy.rules) or policy.allow is not None or self._is_read_only

    def needs_definitions(self, policy: Policy) -> bool:
        """Return whether a tool's name is not enough to decide about it."""
        return self._is_read_only or any(rule.annotations for rules in policy.rules for rule in rules.rules)

    def _find_denial(self, policy: Policy, call: ToolCall) -> str:
        """Return what denies `call`; "" if nothing is known to."""
        if matches_any(call.name, policy.deny) or not (policy.allow is None or matches_any(call.name, policy.allow)):
            return "allowTools or denyTools"
        effect = max((rules.decide(call) for rules in policy.rules), default=Effect.ALLOW)
        if effect is Effect.DENY:
            return "a deny rule in the settings of the app that defines it"
        if effect is Effect.ASK and self.is_restricted:
            return f"{self.flag}, because the settings of the app that defines it require the user's confirmation"
        if self._is_read_only and call.annotations is not None:
            if policy.is_write(call.name, call.annotations.get("readOnlyHint") is True):
                return "--read-only, because neither the server nor readTools marks it read-only"
        return ""

    def offers_tool(self, policy: Policy, name: str, tool: Tool | None) -> bool:
        """Return whether a listing shows the tool `name`. `tool` is its definition, if `needs_definitions`."""
        return not self._find_denial(policy, ToolCall(name, tool.annotations if tool else None))

    def check_tool(self, spec: ServerSpec, name: str, tool: Tool | None = None, arguments: Json | None = None) -> None:
        """Check a tool by its name and, once they are known, by its definition and the call's arguments."""
        if not self.filters_tools(spec.policy):
            return
        if denial := self._find_denial(spec.policy, ToolCall(name, tool.annotations if tool else None, arguments)):
            subject = f"tool '{one_line(name, 200)}' of server '{one_line(spec.name, 80)}'"
            scope = "" if arguments is None else " with these arguments"
            raise UsageError(
                f"{subject} is not allowed{scope} by {denial}", fix=f"the user can change that: see {spec.source}"
            )

    def resolve_path(self, path: str, is_write: bool = False) -> str:
        """Return the path to open for `path`. Under a flag it is the real one, and lies within the project."""
        if not self.is_restricted:
            return path
        directories = list_project_directories(self._cwd, self._env)
        project = directories[-1]
        real_path = os.path.realpath(os.path.join(self._cwd, path))
        is_in_project = self._is_project(project) and is_within(real_path, project)
        self._require(is_in_project, f"{path}, which is not within a project", "use a file of this project")
        if is_write:
            hint = "choose another file name"
            lexical_path = os.path.normpath(os.path.join(self._cwd, path))
            subpaths = [each[len(project) :] for each in (lexical_path, real_path) if is_within(each, project)]
            is_hidden = any(f"{os.sep}." in subpath for subpath in subpaths)  # where hooks and hosts' settings are
            self._require(not is_hidden, f"writing to a hidden file or directory: {path}", hint)
            is_protected = self._is_protected(path, real_path, directories)
            self._require(not is_protected, f"writing to an instruction or config file: {path}", hint)
            is_replaced = self._is_read_only and os.path.isfile(real_path)
            self._require(not is_replaced, f"replacing the existing file {path}", hint)
        return real_path

    def _is_project(self, directory: str) -> bool:
        """Outside a repository, a directory such as ~/.ssh or ~/Library/Keychains is no project."""
        home = os.path.realpath(home_folder(self._env))
        app_directories = [os.path.join(home, name) for name in ("Library", "AppData")]
        holds_app_data = f"{os.sep}." in directory or any(is_within(directory, path) for path in app_directories)
        is_repository = os.path.exists(os.path.join(directory, ".git"))
        return can_be_project(directory, self._env) and (is_repository or not holds_app_data)

    def _is_protected(self, path: str, real_path: str, directories: Sequence[str]) -> bool:
        for each in (path, real_path):
            name = os.path.basename(each).partition(":")[0].rstrip(". ")  # as Windows reads it
            if re.fullmatch(_PROTECTED_FILE, name):
                return True
        own_directories = [os.path.join(user_folder(self._env, kind), "mcpc") for kind in _FOLDERS]
        linked_files = [os.path.join(directory, name) for directory in directories for name in _INSTRUCTION_FILES]
        linked_files += [os.path.join(directory, name) for directory in directories for name in _LINKED_CONFIG_FILES]
        linked_files.append(os.path.join(own_directories[0], "mcp_servers.json"))
        linked_files += [link for directory in directories for link in _list_protected_symlinks(directory)]
        protected = map(
            os.path.realpath, (program_path(), *own_directories, *linked_files, *self._list_protected_files())
        )
        return any(is_within(real_path.lower(), each.lower()) for each in protected)


def _list_protected_symlinks(directory: str) -> list[str]:
    """Return the symlinks among the hidden and protected entries of `directory`, and among their children."""
    paths = []
    for path in list_directory(directory):
        name = os.path.basename(path)
        if name.startswith(".") or re.fullmatch(_PROTECTED_FILE, name):
            paths += [path, *list_directory(path)]
    return list(filter(os.path.islink, paths))


_LINKED_CONFIG_FILES = [file for dialect in (OWN, *_APPS) for file in dialect.project_files]


def list_unmatched_deny_rules(policy: Policy, tools: Mapping[str, Tool]) -> list[str]:
    """Return the deny rules for one server that match none of its `tools`, or none of their parameters."""
    unmatched = [f"{glob} in denyTools" for glob in policy.deny if not any(matches_any(name, [glob]) for name in tools)]
    for rules in policy.rules:
        for rule in rules.rules:
            if not rule.text or rule.effect is not Effect.DENY or rule.glob.endswith("__*") or rule.glob == "*":
                continue
            matching = [tool for name, tool in tools.items() if rules.matches_name(rule, name)]
            if rule.parameter:
                key = rule.parameter[0].partition(".")[0].lower()
                parameters = [tool.schema.parameters() for tool in matching]
                matching = [
                    tool for tool, names in zip(matching, parameters) if not names or key in map(str.lower, names)
                ]
            if not matching:
                unmatched.append(rule.text)
    return unmatched


# ==================================================================================================
# 7. Wire
# ==================================================================================================

META = "io.modelcontextprotocol/"
PARSE_ERROR = -32700
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
URL_ELICITATION_REQUIRED = -32042
CLIENT_INFO = {"name": "mcpc", "version": __version__}
_NAME_FIELDS = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}

_to_wire = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_WIRE_DECODER = json.JSONDecoder(strict=False, parse_float=exact_number, parse_constant=LiteralFloat)
# The hook does nothing, but to call it lets other threads run, which the decoder alone never would.
_decode_yielding = json.JSONDecoder(
    strict=False, parse_float=exact_number, parse_constant=LiteralFloat, object_hook=lambda found: found
).decode
_could_be_message = re.compile(r"\s*(\[\s*)?\{").match


def decode_json(text: str) -> Any:
    if len(text) < MIB:
        return _WIRE_DECODER.decode(text)
    if not gc.isenabled():
        return _decode_yielding(text)
    gc.disable()  # it would walk the growing result again and again, and find nothing
    try:
        return _decode_yielding(text)
    finally:
        if not gc.get_freeze_count():  # or else the program has frozen objects, which must stay so
            gc.freeze()  # which counts all as old, so that the next collection does not walk the result either
            gc.unfreeze()
        gc.enable()


def encode_arguments(value: object, encode: Callable[[object], str] = _encode_plain) -> str:
    """Return a caller's `value` as JSON, or raise `UsageError` if it is not serializable."""
    try:
        return to_json(value, encode)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"the arguments are not JSON: {error}") from None


def encode_message(message: Json) -> bytes:
    text = encode_arguments(message, _to_wire)
    if len(text) > MAX_MESSAGE:
        raise UsageError(f"the request is over the limit of {MAX_MESSAGE // MIB} MiB")
    return (text + "\n").encode()


def _json_text(data: bytes | bytearray) -> str:
    """One emoji makes Python spend four bytes on each character, so a huge text gets escapes."""
    if len(data) < 16 * MIB or b"\xf0" not in data:
        return data.decode("utf-8", "replace").lstrip("\ufeff")
    pieces = codecs.iterdecode((bytes(data[at : at + MIB]) for at in range(0, len(data), MIB)), "utf-8-sig", "replace")
    return "".join(re.sub(r"[^\0-\x7f]+", lambda found: _to_wire(found[0])[1:-1], piece) for piece in pieces)


def own_id(echoed: object) -> object:
    """The id of one of our requests, which some servers echo as a string."""
    return int(echoed) if isinstance(echoed, str) and re.fullmatch(r"[0-9]{1,18}", echoed) else echoed


def decode_messages(data: bytes | bytearray) -> list[Json]:
    """The JSON-RPC messages in a line, event or body; none if it is anything else.

    A bytearray is emptied on the way, so that a huge message is not held twice.
    """
    text = _json_text(data)
    if isinstance(data, bytearray):
        data.clear()
    if not _could_be_message(text):  # noise is held to no limit
        return []
    try:
        value = decode_json(text)
    except RecursionError:
        raise LimitError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and len(text) < MIB:
            return _adjoining_messages(text)
        return []
    except ValueError:
        raise LimitError("a number with thousands of digits") from None
    is_long = len(text) > 2 * MAX_DEPTH
    del text
    if is_long:
        check_depth(value)
    batch = value if isinstance(value, list) else (value,)
    return list(filter(_is_message, batch))


def id_in_fragments(head: bytes, tail: bytes) -> int | None:
    """The id of an answer that cannot be read whole. Servers write it first or last."""
    version = rb'"jsonrpc"\s*:\s*"2.0"'
    # A "method" after the id shows a request of the server's, and no answer.
    first = re.match(rb'\s*\{\s*(?:%b\s*,\s*)?"id"\s*:\s*"?(\d{1,18})"?\s*,(?!\s*"method")' % version, head)
    last = re.search(rb',\s*"id"\s*:\s*"?(\d{1,18})"?\s*(?:,\s*%b\s*)?\}\s*$' % version, tail)
    found = first or last
    return int(found[1]) if found else None


def take_whole_messages(data: bytearray) -> list[Json]:
    """The messages in a line or event that was left open, if it holds nothing else. They are taken out of it."""
    messages: list[Json] = []
    if data.rstrip().endswith(b"}"):
        with contextlib.suppress(LimitError):
            messages = decode_messages(bytes(data))
    if messages:
        data.clear()
    return messages


def _adjoining_messages(text: str) -> list[Json]:
    """Messages with no newline between them; none if the text holds anything else."""
    messages = []
    rest = text.strip()
    try:
        while rest:
            message, end = _WIRE_DECODER.raw_decode(rest)
            check_depth(message)
            messages.append(message)
            rest = rest[end:].lstrip()
    except (ValueError, RecursionError):
        return []
    return messages if all(map(_is_message, messages)) else []


def _is_message(value: object) -> bool:
    if not isinstance(value, dict) or isinstance(value.get("id"), (dict, list, bool)):
        return False
    if "method" in value:
        return isinstance(value["method"], str) and "jsonrpc" in value
    has_outcome = "result" in value or "error" in value
    return has_outcome and ("jsonrpc" in value or "id" in value)


def server_error(error: object, redact: Callable[[str], str] = str) -> ServerError:
    """Return the exception for a JSON-RPC error object. `redact` masks its text before that is truncated."""
    code = dig(error, "code")
    data = dig(error, "data")
    text = as_text(dig(error, "message")) or as_text(error) or "it answered with an error"
    text = truncate_keeping_urls(redact(text), 4000)
    detail = one_line(redact(as_text(data) or to_json(data)), MIB) if data else ""
    if detail:
        text += f": {truncate_keeping_urls(detail, 300)}"
    if code:
        text += f" (error {code})"
    return ServerError(text, code, data)


def has_code(error: McpcError, code: int) -> bool:
    return isinstance(error, ServerError) and error.code == code


def error_reply(request_id: object, code: int, text: str, data: object = None) -> Json:
    error: Json = {"code": code, "message": text}
    if data:
        error["data"] = data
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


def text_result(texts: Iterable[str], is_error: bool) -> Json:
    return {"content": [{"type": "text", "text": text} for text in texts], "isError": is_error}


def bare_params(message: Json) -> Json:
    """A message's parameters without `_meta`."""
    return {key: x for key, x in as_dict(message.get("params")).items() if key != "_meta"}


def check_size(size: int) -> None:
    if size > MAX_MESSAGE:
        raise LimitError(TOO_LARGE)


class Lines:
    """Cuts a stream of chunks into lines. No byte is scanned twice."""

    def __init__(self, is_limited: bool = True) -> None:
        self.partial = bytearray()
        self._is_limited = is_limited

    def feed(self, chunk: bytes) -> list[bytes | bytearray]:
        lines: list[Any] = chunk.split(b"\n")
        rest = lines.pop()
        if lines and self.partial:
            self.partial += lines[0]
            lines[0] = self.partial
            self.partial = bytearray()
        self.partial += rest
        if self._is_limited:
            first_size = len(lines[0]) if lines else 0  # no other line can be longer than the chunk
            check_size(max(len(self.partial), first_size))
        return lines


def read_lines(read: Callable[[], bytes]) -> Iterator[bytes | bytearray]:
    lines = Lines()
    while chunk := read():
        yield from lines.feed(chunk)
    if lines.partial:
        yield lines.partial


def as_events(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """A stream of events as it is, and bare JSON under that type as one event."""
    rest = iter(chunks)
    first = next(rest, b"")
    if not first.lstrip().startswith(b"{"):
        yield first
        yield from rest
        return
    yield b"data:"
    for chunk in itertools.chain([first], rest):
        yield chunk.translate(bytes.maketrans(b"\r\n", b"  "))


class SseReader:
    """Server-sent events, as the HTML standard frames them, from chunks cut at any byte."""

    def __init__(self) -> None:
        self.last_id = ""
        self.retry: float | None = None  # seconds
        self.restart()

    def restart(self) -> None:
        """Begin a new stream. Half an event is dropped; the last id and `retry` stay."""
        self._lines = Lines()
        self._after_cr = False
        self._at_start = True
        self._id = self.last_id
        self._kind = ""
        self._data: bytearray | None = None

    def feed(self, chunk: bytes) -> Iterator[tuple[str, bytearray]]:
        if chunk:
            if self._after_cr:  # a CRLF may be split between two chunks
                chunk = chunk.removeprefix(b"\n")
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        for line in self._lines.feed(chunk):
            if self._at_start:
                self._at_start = False
                line = line.removeprefix(codecs.BOM_UTF8)
            if line:
                self._field(line if isinstance(line, bytearray) else bytearray(line))
                continue
            kind = self._kind or "message"
            data = self._data
            self.last_id = self._id
            self._kind = ""
            self._data = None
            if data is not None:
                yield kind, data

    def messages(self, chunks: Iterable[bytes]) -> Iterator[tuple[str, Any]]:
        """A stream's events: ("message", a message), ("endpoint", its address), and ("", None) after each chunk."""
        for chunk in as_events(chunks):
            for kind, data in self.feed(chunk):
                if kind == "endpoint":
                    yield kind, data.decode(errors="replace").strip()
                elif kind == "message":
                    yield from ((kind, message) for message in decode_messages(data))
            if len(self._lines.partial) + len(self._data or b"") < MIB:  # a larger one waits for the stream's end
                yield from self._left_open()
            yield "", None
        yield from self._left_open()

    def _left_open(self) -> Iterator[tuple[str, Json]]:
        """The message of an event that lacks its blank line, or even its newline, if the message is whole."""
        partial = self._lines.partial
        if self._kind not in ("", "message"):
            return
        if self._data and not partial.startswith(b"data"):
            found = take_whole_messages(self._data)
        elif not self._data and partial.startswith(b"data:"):
            found = take_whole_messages(partial[5:])
            if found:
                del partial[5:]
        else:
            return
        yield from (("message", message) for message in found)

    def _field(self, line: bytearray) -> None:
        colon = line.find(b":")
        if colon < 0:
            colon = len(line)
        name = line[:colon]
        value_at = colon + 1
        if line.startswith(b" ", value_at):
            value_at += 1
        del line[:value_at]
        if name == b"data" and self._data is None:
            self._data = line
        elif name == b"data" and self._data is not None:
            self._data += b"\n" + line
            check_size(len(self._data))
        elif name == b"event":
            self._kind = line.decode(errors="replace")
        elif name == b"id" and b"\0" not in line:
            self._id = line.decode(errors="replace")
        elif name == b"retry" and line.isdigit() and len(line) < 12:
            self.retry = int(line) / 1000


def header_value(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else encode_arguments(value)
    plain = text.isascii() and text.isprintable() and text == text.strip()
    looks_encoded = text.startswith("=?base64?") and text.endswith("?=")
    if plain and not looks_encoded:
        return text
    return f"=?base64?{to_base64(text.encode(errors='replace'))}?="


def routing_headers(method: str, params: Json) -> dict[str, str]:
    """The headers by which the modern era lets a gateway route a request unread."""
    field = "taskId" if method.startswith("tasks/") else _NAME_FIELDS.get(method, "")
    headers = {"Mcp-Method": header_value(method)}
    if field in params:
        headers["Mcp-Name"] = header_value(params[field])
    return headers


def _has_header_type(schema: Json) -> bool:
    named = schema.get("type")
    kinds = as_list(named) or [named]
    not_null = [kind for kind in kinds if kind != "null"]
    return not_null in (["string"], ["integer"], ["boolean"])


def header_parameters(schema: object) -> dict[str, tuple[str, ...]]:
    """Each `x-mcp-header` with the path to its argument. Raises ValueError if one is invalid."""
    found: dict[str, tuple[str, ...]] = {}

    def visit(node: object, path: tuple[str, ...] | None) -> None:
        for item in as_list(node):
            visit(item, None)
        for key, child in as_dict(node).items():
            if key == "x-mcp-header":
                if not re.fullmatch(HTTP_TOKEN, as_text(child)) or child.lower() in map(str.lower, found):
                    raise ValueError(f"x-mcp-header {child!r} is repeated or no header name")
                if not path or not _has_header_type(as_dict(node)):
                    raise ValueError(f"x-mcp-header {child!r} is not on a plain property")
                found[child] = path
            elif key in ("properties", "$defs", "definitions", "patternProperties"):
                for name, inner in as_dict(child).items():
                    if key == "properties" and path is not None:
                        visit(inner, (*path, name))
                    else:
                        visit(inner, None)
            elif key not in ("default", "const", "enum", "examples"):
                visit(child, None)

    visit(schema, ())
    return found


def parameter_headers(schema: object, arguments: Json) -> dict[str, str]:
    values = {name: dig(arguments, *path) for name, path in header_parameters(schema).items()}
    for name, value in values.items():
        if isinstance(value, int) and abs(value) >= 2**53:
            raise UsageError(f"{value} is too large for the header Mcp-Param-{name}")
    return {f"Mcp-Param-{name}": header_value(x) for name, x in values.items() if x is not None}


# ==================================================================================================
# 8. HTTP
# ==================================================================================================
# A connection belongs to the thread that sends a request on it, until that closes the `Reply`. Then
# it is idle, in a list that `Http._lock` guards. Another thread may only abort it.

PROXY_VARIABLES = "http_proxy https_proxy all_proxy no_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY".split()
_OTHERS_CA_VARIABLES = ("NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


MAX_CONNECTION_IDLE_SECONDS = 30  # NATs and load balancers drop idle connections without telling either end
CONNECT_STAGGER_SECONDS = 0.25  # until the next address is tried as well, as in RFC 8305


class ConnectionReset(ConnectionLost):
    """The peer reset or closed an HTTP connection in the middle of an exchange."""


class TransientFailure(Unreachable):
    """Connecting or a repeatable request failed by a reset, 502, 503 or 504. `retry_after` is in seconds."""

    def __init__(self, message: str, *, fix: str = "", retry_after: float = 0) -> None:
        super().__init__(message, fix=fix)
        self.retry_after = retry_after


def build_connection_error(error: BaseException) -> ConnectionLost:
    is_reset = isinstance(error, ConnectionError) or type(error).__name__ in ("SSLEOFError", "IncompleteRead")
    return (ConnectionReset if is_reset else ConnectionLost)(f"the connection broke: {describe_failure(error)}")


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> Origin:
        try:
            parts = urllib.parse.urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and "\\" not in parts.netloc:
                default = 443 if parts.scheme == "https" else 80
                host = parts.hostname if parts.hostname.isascii() else parts.hostname.encode("idna").decode()
                return cls(parts.scheme, host, parts.port or default)
        except ValueError:
            pass
        raise Unreachable(f"{one_line(url, 100)!r} is not an http or https address")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


# ---- Replies -------------------------------------------------------------------------------------


class AbortHandle:
    """Lets one thread abort the HTTP request on which another is blocked."""

    def __init__(self) -> None:
        self.is_aborted = False
        self.was_sent = False
        self._sock: Any = None
        self._lock = threading.Lock()

    def attach(self, sock: object) -> None:
        with self._lock:
            if self.is_aborted:
                raise Unreachable("the request was withdrawn")
            self._sock = sock
            self.was_sent = True

    def detach(self) -> bool:
        with self._lock:
            self._sock = None
            return not self.is_aborted

    def abort(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.is_aborted = True
            if self._sock:  # below TLS, whose state belongs to the reading thread
                _socket.socket.shutdown(self._sock, _socket.SHUT_RDWR)


def inflated(chunks: Iterable[bytes]) -> Generator[bytes, None, bool]:
    """In bounded pieces, however well they were packed. Returns whether the packed data came to its end."""
    import zlib

    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    for chunk in chunks:
        while chunk or not inflater.eof:
            if inflater.eof:
                inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            piece = inflater.decompress(chunk, CHUNK)
            chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if not piece and not chunk:
                break
            yield piece
    return inflater.eof


class Reply:
    """An HTTP response. Closing it keeps the connection if the body was read to its end."""

    def __init__(
        self, url: str, response: http.client.HTTPResponse, sock: Any, release: Callable[[bool], None]
    ) -> None:
        self.url = url
        self.status = response.status
        self.headers = response.headers
        self.is_stream = self.headers.get_content_type() == "text/event-stream"
        self.sock = sock
        self._response = response
        self._release = release
        self._finished = False
        self.received = 0  # bytes of the body

    def __str__(self) -> str:
        return f"HTTP {self.status} {one_line(self._response.reason, 60)}".rstrip()

    def chunks(self) -> Iterator[bytes]:
        import http.client
        import zlib

        try:
            yield from self._unpacked(self._raw_chunks())
        except (OSError, ValueError, http.client.HTTPException, zlib.error) as error:
            raise build_connection_error(error) from None

    def _raw_chunks(self) -> Iterator[bytes]:
        try:
            while chunk := self._response.read1(CHUNK):
                self.received += len(chunk)
                yield chunk
        except ConnectionResetError:
            is_close_delimited = self._response.length is None and not self._response.chunked
            if self.status < 400 or not is_close_delimited:  # closing on a rejected, unread upload sends a reset
                raise
        self._finished = not self._response.length

    def _unpacked(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Gateways get the header and the length of a packed body wrong, so the bytes decide."""
        encoding = self.headers.get("Content-Encoding", "identity").strip().lower()
        first = next(chunks, b"")
        chunks = itertools.chain([first], chunks)
        is_whole = False
        json_or_events = rb"\s*(?:[{:]|\[\s*\{|event:|data:|id:|$)"
        if encoding in ("identity", "") or re.match(json_or_events, first):
            yield from chunks
        elif encoding in ("gzip", "x-gzip", "deflate"):
            is_whole = yield from inflated(chunks)
        else:
            raise ValueError(f"it has the Content-Encoding {one_line(encoding, 20)}, which mcpc did not ask for")
        if not (self._finished or is_whole):
            raise ConnectionResetError("the body was cut short")

    def body(self, at_most: int | None = None, deadline: float = math.inf) -> bytearray:
        """The whole body or, with `at_most`, its start."""
        if not at_most:
            check_size(self._response.length or 0)
        body = bytearray()
        for chunk in self.chunks():
            body += chunk
            check_size(len(body))
            if (at_most and len(body) >= at_most) or time.monotonic() > deadline:
                break
        return body

    def __enter__(self) -> Reply:
        return self

    def __exit__(self, *error: object) -> None:
        self._response.close()
        self._release(self._finished and not self._response.will_close)


def parse_date(text: str) -> float | None:
    import email.utils

    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(text):
            return email.utils.mktime_tz(date)
    return None


def retry_after(header: str) -> float:
    if header.strip().isdecimal():
        return float(header)
    date = parse_date(header)
    return 1.0 if date is None else max(0.0, date - time.time())


_BLOCK_SIGNS = rb'(?i)^error code: 10\d\d|"cloudflare_error":\s*true'
_BLOCK_PAGE_SIGNS = (
    rb"(?i)request (was |is )?(blocked|rejected)|you have been blocked|just a moment|firewall"
    rb"|cloudflare<|cloudflare ray|\| cloudflare|incapsula|edgesuite|zscaler|azure-application-gateway|awselb"
)


def firewall_block(reply: Reply, body: bytes | bytearray) -> str:
    """What to say if a firewall in front of the service has answered, and "" if not."""
    headers = reply.headers
    is_block = any(headers.get(name) for name in ("cf-mitigated", "x-amzn-waf-action", "x-vercel-mitigated"))
    if reply.status == 403 and "WWW-Authenticate" not in headers:
        is_block = is_block or bool(re.search(_BLOCK_SIGNS, body))
        if headers.get_content_type() == "text/html":
            is_block = is_block or bool(re.search(_BLOCK_PAGE_SIGNS, body + to_bytes(headers.get("Server", ""))))
    if not is_block:
        return ""
    return f"a firewall in front of {Origin.of(reply.url)} blocked the request ({reply}); no login will help"


# ---- TLS, proxies and cookies --------------------------------------------------------------------


class TlsFiles(NamedTuple):
    system_file: str  # SSL_CERT_FILE
    system_folder: str  # SSL_CERT_DIR
    ca_file: str
    cert_file: str
    key_file: str
    more_cas: tuple[str, ...]  # named by other programs' variables

    @classmethod
    def of(cls, spec: ServerSpec) -> TlsFiles:
        def named_by(variable: str) -> str:
            path = spec.environ.get(variable, "")
            return os.path.join(spec.cwd, path) if path else ""

        more = tuple(filter(None, map(named_by, _OTHERS_CA_VARIABLES)))
        return cls(
            named_by("SSL_CERT_FILE"), named_by("SSL_CERT_DIR"), spec.ca_file, spec.cert_file, spec.key_file, more
        )

    def stamps(self) -> tuple[object, ...]:
        paths = (self.system_file, self.system_folder, self.ca_file, self.cert_file, self.key_file, *self.more_cas)
        return tuple(stamp(path) for path in paths if path)


@functools.lru_cache(maxsize=8)
def tls_context(files: TlsFiles, stamps: object) -> ssl.SSLContext:
    """Verifies as curl does: no strict X.509 profile, and any trusted certificate is an anchor."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_flags |= 0x80000  # VERIFY_X509_PARTIAL_CHAIN, which Python 3.9 does not name
    defaults = ssl.get_default_verify_paths()
    folder = files.system_folder
    extras = list(files.more_cas)
    if files.system_file:  # which takes the place of the system's file, and not of its folder
        folder = folder or defaults.openssl_capath
    elif not folder:
        context.load_default_certs()
        if sys.platform == "darwin" and not defaults.cafile:  # python.org's build comes with no roots
            extras.append("/etc/ssl/cert.pem")
    with tls_setting("SSL_CERT_FILE"):
        if files.system_file:
            context.load_verify_locations(files.system_file)
    with tls_setting("SSL_CERT_DIR"):
        if folder:
            context.load_verify_locations(None, folder)
    with tls_setting("caFile"):
        if files.ca_file:
            context.load_verify_locations(files.ca_file)
    for path in extras:
        with contextlib.suppress(OSError):  # it was not set for mcpc, and a certificate that needs it will say so
            if os.path.isdir(path):
                context.load_verify_locations(None, path)
            else:
                context.load_verify_locations(path)
    with tls_setting("certFile and keyFile", "certificates in PEM form, and a key that has no password"):
        if files.cert_file:  # the empty password keeps OpenSSL from asking a terminal for one
            context.load_cert_chain(files.cert_file, files.key_file or None, "")
    return context


@contextlib.contextmanager
def tls_setting(name: str, wanted: str = "certificates in PEM form") -> Iterator[None]:
    """Blame a setting for a file that cannot be loaded."""
    try:
        yield
    except OSError as error:
        cause = f"cannot load the certificates in {name}: {describe_failure(error)}"
        raise ConfigError(cause, fix=f"point {name} at {wanted}") from None


def refusal_of_client(error: BaseException, origin: Origin) -> Unreachable | None:
    """The error for a server's TLS alert about our certificate. In TLS 1.3 it comes only after the request."""
    if not re.search(r"ALERT_(\w*CERTIFICATE|UNKNOWN_CA|HANDSHAKE_FAILURE)", as_text(getattr(error, "reason", None))):
        return None
    cause = f"{origin} refused the TLS handshake, and may want a client certificate: {describe_failure(error)}"
    return Unreachable(cause, fix="name one in certFile and keyFile")


def is_exempt(origin: Origin, no_proxy: str) -> bool:
    import ipaddress
    from urllib import request

    entries = no_proxy.replace(",", " ").split()
    no_proxy = "*" if "*" in entries else ",".join(entry.removeprefix("*") for entry in entries)
    for entry in entries:
        with contextlib.suppress(ValueError):
            network = entry.replace("[", "").replace("]", "")
            if ipaddress.ip_address(origin.host) in ipaddress.ip_network(network, strict=False):
                return True
    bypass = request.proxy_bypass_environment  # type: ignore[attr-defined]
    return bool(bypass(str(origin), {"no": no_proxy}) or bypass(origin.host, {"no": no_proxy}))


class Cookies:
    """What servers have set, in memory, and each only for its own origin. Load balancers keep sessions by them."""

    def __init__(self) -> None:
        self._jars: dict[Origin, dict[tuple[str, str], tuple[str, float]]] = {}  # (path, name): (value, expiry)

    def take(self, origin: Origin, headers: Iterable[str]) -> None:
        for header in headers:
            pair, *rest = (part.strip() for part in header.split(";"))
            attributes: dict[str, str] = {}
            for attribute in rest:
                label, _, text = attribute.partition("=")
                attributes[label.strip().lower()] = text.strip()
            name, equals, value = pair.partition("=")
            jar = self._live(origin)
            self._jars[origin] = jar
            path = attributes.get("path", "/").rstrip("/") + "/"
            key = (path, name.strip())
            is_valid = equals and pair.isprintable() and len(pair) <= 4096
            has_room = key in jar or len(jar) < 50
            if is_valid and has_room:
                jar[key] = value.strip(), self._expiry(attributes)

    def _expiry(self, attributes: Mapping[str, str]) -> float:
        if re.fullmatch(r"-?\d{1,12}", attributes.get("max-age", "")):
            return time.time() + int(attributes["max-age"])
        date = parse_date(attributes.get("expires", ""))
        return math.inf if date is None else date

    def for_request(self, origin: Origin, path: str) -> list[str]:
        live = self._live(origin)
        return [f"{name}={value}" for (scope, name), (value, _) in live.items() if f"{path}/".startswith(scope)]

    def _live(self, origin: Origin) -> dict[tuple[str, str], tuple[str, float]]:
        jar = self._jars.get(origin, {}).copy()
        return {key: (value, expiry) for key, (value, expiry) in jar.items() if expiry > time.time()}

    def clear(self) -> None:
        self._jars = {}


class Proxy(NamedTuple):
    origin: Origin
    headers: dict[str, str]  # with its password, if it has one


# ---- Sockets -------------------------------------------------------------------------------------


def enable_keepalive(sock: _socket.socket) -> None:
    """Send TCP keepalive probes, which keep a NAT's mapping during a quiet call and detect a dead peer."""
    idle_option = 0x10 if sys.platform == "darwin" else getattr(_socket, "TCP_KEEPIDLE", None)  # TCP_KEEPALIVE
    sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_KEEPALIVE, 1)
    for option in filter(None, (idle_option, getattr(_socket, "TCP_KEEPINTVL", None))):
        with contextlib.suppress(OSError):
            sock.setsockopt(_socket.IPPROTO_TCP, option, MAX_CONNECTION_IDLE_SECONDS)


def connect_socket(address: tuple[str, int], timeout: float, source_address: None = None) -> _socket.socket:
    """Like `socket.create_connection`, but overlap the attempts, so that a dead address delays none after it."""
    import selectors
    import socket

    candidates = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    deadline = time.monotonic() + timeout
    error: OSError = socket.timeout("timed out")
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as cleanup:
        while (candidates or selector.get_map()) and (remaining := deadline - time.monotonic()) > 0:
            if candidates:
                family, kind, protocol, _, socket_address = candidates.pop(0)
                try:
                    sock = cleanup.enter_context(socket.socket(family, kind, protocol))
                    sock.setblocking(False)
                    with contextlib.suppress(BlockingIOError):
                        sock.connect(socket_address)
                except OSError as failure:
                    error = failure
                    continue
                selector.register(sock, selectors.EVENT_WRITE, sock)
            for key, _ in selector.select(min(remaining, CONNECT_STAGGER_SECONDS) if candidates else remaining):
                selector.unregister(key.data)
                if not (code := key.data.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    connected = socket.socket(fileno=key.data.detach())
                    connected.settimeout(timeout)
                    enable_keepalive(connected)
                    return connected
                error = OSError(code, os.strerror(code))
        raise socket.timeout("timed out") if selector.get_map() else error


def peek_final_response(reader: Any) -> bytes | None:
    """Consume the 1xx responses in `reader` and peek at what follows. Return None if nothing follows them yet."""
    head: bytes = reader.peek()
    while interim := re.match(rb"(?s)HTTP/1\.\d 1\d\d.*?\n\r?\n", head):
        reader.read(interim.end())
        head = reader.peek()
        if not head:
            return None
    return head


def upload_body(sock: Any, reader: Any, body: bytes) -> bool:
    """Send a large request body, unless `reader` shows an early error response. Return whether all was sent."""
    import selectors
    import ssl

    would_block = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
    timeout = sock.gettimeout()
    remaining = memoryview(body)
    sock.setblocking(False)
    with selectors.DefaultSelector() as selector, contextlib.suppress(ConnectionError, ssl.SSLError):
        selector.register(sock, selectors.EVENT_READ | selectors.EVENT_WRITE)
        while remaining and (ready := selector.select(timeout)):
            with contextlib.suppress(*would_block):
                if ready[0][1] & selectors.EVENT_READ and (head := peek_final_response(reader)) is not None:
                    if re.match(rb"HTTP/1\.\d [345]", head):
                        break
                    selector.modify(sock, selectors.EVENT_WRITE)  # the server responds and still reads
            with contextlib.suppress(*would_block):
                remaining = remaining[sock.send(remaining[:CHUNK]) :]
    sock.settimeout(timeout)
    return not remaining


def send_http_request(connection: Any, method: str, target: str, headers: dict[str, bytes], body: bytes | None) -> bool:
    """Send a request on an HTTPConnection. Return False if the server responded before it had the whole body."""
    import http.client

    connection.response_class = http.client.HTTPResponse
    if not body or len(body) <= CHUNK:
        connection.request(method, target, body, headers)
        return True
    connection.request(method, target, None, {**headers, "Content-Length": len(body)})
    response: Any = http.client.HTTPResponse(connection.sock, method=method)
    connection.response_class = lambda *arguments, **options: response  # its buffer holds what the upload peeked at
    return upload_body(connection.sock, response.fp, body)


# ---- Requests ------------------------------------------------------------------------------------


def request_head(url: str, headers: Mapping[str, str], forwarder: Proxy | None) -> tuple[str, dict[str, bytes]]:
    """The target and the headers of a request. Of two headers with one name, the later counts."""
    parts = urllib.parse.urlsplit(url)
    target = parts.path or "/"
    if parts.query:
        target += f"?{parts.query}"
    target = urllib.parse.quote(to_bytes(target), safe="%/:=&?~+!$,;'@()*[]")
    sent = {"User-Agent": f"mcpc/{__version__}", "Accept-Encoding": "gzip", **headers}
    if forwarder:  # some close after each answer without saying so, so no connection is kept
        target = f"http://{Origin.of(url)}{target}"
        sent.update(forwarder.headers, Connection="close")
    unique = {name.lower(): (name, to_bytes(value)) for name, value in sent.items()}
    return target, dict(unique.values())


def final_response(connection: http.client.HTTPConnection, forwarder: Proxy | None) -> http.client.HTTPResponse:
    response: Any = connection.getresponse()
    while response.status in (102, 103):  # http.client passes over 100 alone
        response.headers = None
        response.begin()
    if forwarder and response.status == 407:
        response.close()
        fix = "give it in HTTP_PROXY as http://USER:PASSWORD@HOST:PORT, or add the host to NO_PROXY"
        raise Unreachable(f"the proxy {forwarder.origin} wants a password", fix=fix)
    return response  # type: ignore[no-any-return]


def redirect_target(method: str, reply: Reply, location: str, only_origin: Origin | None) -> str:
    """The address to which a redirect leads, if it is safe to follow."""
    try:
        url = urllib.parse.urljoin(reply.url, location)
    except ValueError:
        url = location  # which the next line refuses
    target = Origin.of(url)
    if method == "POST" and reply.status < 307:  # which may mean that it was handled
        moved = url.partition("?")[0]
        raise OutcomeUnknown(f"{reply} points to {moved}", fix="use that address")
    drops_tls = Origin.of(reply.url).scheme == "https" and target.scheme == "http"
    enters_loopback = is_loopback(url) and not is_loopback(reply.url)
    leaves_origin = only_origin not in (None, target)
    if drops_tls or enters_loopback or leaves_origin:
        raise Unreachable(f"refused an unsafe redirect to {target.scheme}://{target}")
    return url


class Http:
    """HTTP for one server: kept-alive connections, the caller's proxy, and safe redirects."""

    def __init__(self, spec: ServerSpec) -> None:
        self._spec = spec
        self.cookies = Cookies()
        self._idle: dict[Origin, list[tuple[http.client.HTTPConnection, float]]] = {}  # each with when it was last used
        self._lock = threading.Lock()
        self._closed = False

    def open(
        self,
        method: str,
        url: str,
        headers: Callable[[Origin], Mapping[str, str]],
        body: bytes | None = None,
        *,
        timeout: float,
        abort_handle: AbortHandle | None = None,
    ) -> Reply:
        """Send a request, with the headers meant for each origin on its way.

        With an `abort_handle` only connecting is timed, and the body may follow a redirect anywhere.
        Without one the body holds credentials, and stays with its origin.
        """
        first = Origin.of(url)
        holds_credentials = body and not abort_handle
        for _ in range(MAX_REDIRECTS + 1):
            origin = Origin.of(url)
            sent = self._with_cookies(url, headers(origin))
            reply = self._send(method, url, sent, body, timeout, abort_handle)
            self.cookies.take(origin, reply.headers.get_all("Set-Cookie") or ())
            location = reply.headers.get("Location")
            if not location or reply.status not in (301, 302, 303, 307, 308):
                return reply
            with reply:
                if reply.headers.get("Content-Length"):
                    reply.body(CHUNK)
            url = redirect_target(method, reply, location, first if holds_credentials else None)
        raise Unreachable(f"more than {MAX_REDIRECTS} redirects")

    def _with_cookies(self, url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
        cookies = self.cookies.for_request(Origin.of(url), urllib.parse.urlsplit(url).path)
        if not cookies:
            return headers
        given = [value for name, value in headers.items() if name.lower() == "cookie"]
        return {**headers, "Cookie": "; ".join(given + cookies)}

    def _send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        timeout: float,
        abort_handle: AbortHandle | None,
    ) -> Reply:
        import http.client

        origin = Origin.of(url)
        proxy = self._proxy(origin)
        forwarder = proxy if origin.scheme == "http" else None  # https goes through a tunnel instead
        target, sent = request_head(url, headers, forwarder)
        connection = self._reuse(origin) or self._connect(origin, proxy, timeout)
        sock = connection.sock
        is_completely_sent = False

        def release(is_reusable: bool) -> None:
            was_aborted = abort_handle and not abort_handle.detach()
            self._release(origin, connection, is_reusable and is_completely_sent and not (was_aborted or forwarder))

        try:
            sock.settimeout(None if abort_handle else timeout)
            if abort_handle:
                abort_handle.attach(sock)
            is_completely_sent = send_http_request(connection, method, target, sent, body)
            return Reply(url, final_response(connection, forwarder), sock, release)
        except (OSError, ValueError, http.client.HTTPException) as error:
            release(False)
            raise refusal_of_client(error, origin) or build_connection_error(error) from None
        except BaseException:
            release(False)
            raise

    def _release(self, origin: Origin, connection: http.client.HTTPConnection, is_reusable: bool) -> None:
        with self._lock:
            idle = self._idle.setdefault(origin, [])
            if is_reusable and not self._closed and len(idle) < 8:
                return idle.append((connection, time.time()))
        connection.close()

    def _reuse(self, origin: Origin) -> http.client.HTTPConnection | None:
        """Return a recently used connection that is not closed. The wall clock also counts a laptop's sleep."""
        import selectors

        while True:
            with self._lock:
                if not self._idle.get(origin):
                    return None
                connection, used_at = self._idle[origin].pop()
            with selectors.DefaultSelector() as selector:
                selector.register(connection.sock, selectors.EVENT_READ)
                is_closed = selector.select(0)  # which makes it readable
                if not is_closed and abs(time.time() - used_at) < MAX_CONNECTION_IDLE_SECONDS:
                    return connection
            connection.close()

    def _proxy(self, origin: Origin) -> Proxy | None:
        env = self._spec.environ
        own = f"{origin.scheme}_proxy"
        name = next((x for x in (own, own.upper(), "all_proxy", "ALL_PROXY") if env.get(x)), "")
        no_proxy = env.get("no_proxy") or env.get("NO_PROXY", "")
        if not name or is_exempt(origin, no_proxy):
            return None
        scheme, _, rest = env[name].rpartition("://")
        user, _, host = rest.rpartition("@")
        proxy_origin = Origin.of(f"http://{host}")
        is_local = is_loopback(f"//{origin}")
        if is_local and not is_loopback(f"//{proxy_origin}"):  # it would get our credentials, and reach itself
            return None
        if scheme.lower() not in ("", "http"):
            if is_local and name.lower() == "all_proxy":
                return None
            fix = f"set {own.upper()} to an http:// proxy, or add the host to NO_PROXY"
            raise ConfigError(f"{name.upper()} must be an http:// proxy, not {scheme}://", fix=fix)
        headers = {"Proxy-Authorization": basic_auth(user)} if user else {}
        return Proxy(proxy_origin, headers)

    def _connect(self, origin: Origin, proxy: Proxy | None, timeout: float) -> http.client.HTTPConnection:
        import http.client

        _, host, port = proxy.origin if proxy else origin
        try:
            connection = http.client.HTTPConnection(host, port, timeout)
            if origin.scheme == "https":
                connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=self._tls())
                if proxy:
                    connection.set_tunnel(origin.host, origin.port, proxy.headers)
            connection._create_connection = connect_socket  # type: ignore[attr-defined]
            try:
                connection.connect()
            except BaseException:
                connection.close()
                raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            if refusal := refusal_of_client(error, origin):
                raise refusal from None
            if reason := getattr(error, "verify_message", None):
                fix = "if a private CA signed it, name the CA's PEM file in caFile or SSL_CERT_FILE"
                if "mismatch" in reason or "expired" in reason:
                    fix = "check the address and this machine's clock, or renew the certificate"
                raise Unreachable(f"the certificate of {origin} is not trusted: {reason}", fix=fix) from None
            if proxy:
                route = f" through the proxy {proxy.origin}"
                fix = "check the proxy variables, or add the host to NO_PROXY"
            else:
                route = ""
                fix = "check the address, and that the server is up"
            cause = f"cannot connect to {origin}{route}: {describe_failure(error)}"
            is_tls_eof = type(error).__name__ in ("SSLEOFError", "SSLZeroReturnError")
            is_reset = is_tls_eof or isinstance(error, ConnectionResetError)
            raise (TransientFailure if is_reset else Unreachable)(cause, fix=fix) from None
        connection.auto_open = 0
        return connection

    def _tls(self) -> ssl.SSLContext:
        files = TlsFiles.of(self._spec)
        return tls_context(files, files.stamps())

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle = self._idle
            self._idle = {}
        for connection, _ in itertools.chain.from_iterable(idle.values()):
            connection.close()


# ==================================================================================================
# 9. OAuth
# ==================================================================================================
# tokens.json is the truth, for every thread and process. A login's own lock file is held while it is
# renewed or replaced, and the table's lock is taken inside that one.

LOGIN_SECONDS = 300
_DONE_PAGE = (
    b"<!doctype html><meta charset=utf-8><title>mcpc</title>"
    b"<p>mcpc has the answer to its login request. Close this tab and return to the terminal."
)


if TYPE_CHECKING:

    class OAuthClient(TypedDict, total=False):
        id: str
        secret: str
        method: str  # by which it shows the secret at the token endpoint
        registered: bool  # by mcpc itself, and not by the user

    class Login(TypedDict, total=False):
        """One entry of tokens.json. An empty one stands for no login."""

        id: str  # new for each login, and the same through its renewals
        issuer: str
        token_endpoint: str
        revocation_endpoint: str  # "" if there is none; 1.0.0 did not store it
        resource: str
        client: OAuthClient
        redirect_uri: str  # if the user chose one
        scopes: list[str]
        settings: Json  # `issuer`, `resource` and `params` as the flags of `login` gave them
        access_token: str
        refresh_token: str
        renew_at: float | None  # shortly before the access token expires


# ---- Finding and asking the provider -------------------------------------------------------------


def parse_bearer_challenge(header: str) -> dict[str, str]:
    """Return the parameters of the Bearer scheme in WWW-Authenticate; without that scheme, those of the others."""
    parameter = r'([\w-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))'  # name="quoted" or name=bare
    scheme = r"(?:^|,)\s*(?i:(bearer(?![\w-]|\s*=)|[\w-]+(?=\s+[^\s=,])))"
    bearer: dict[str, str] = {}
    others: dict[str, str] = {}
    current = bearer  # some servers leave the scheme out
    has_bearer = False
    for scheme_name, name, quoted, bare in re.findall(f"{scheme}|{parameter}", header[:8192]):
        if scheme_name:
            current = bearer if scheme_name.lower() == "bearer" else others
            has_bearer |= current is bearer
        else:
            current[name.lower()] = re.sub(r"\\(.)", r"\1", quoted) or bare
    if has_bearer:
        others = {name: value for name, value in others.items() if name == "resource_metadata"}
    return {**others, **bearer}


class Challenge(LoginRequired):
    """A 401, or a 403 for want of scope: proof that the request did not run."""

    def __init__(self, spec: ServerSpec, url: str, header: str = "", token: str = "") -> None:
        self.fields = parse_bearer_challenge(header)
        self.spec = spec
        self.url = url
        self.token = token
        self.allows_login = True  # or else only the entry's own commands can satisfy it
        self.may_mean_lost_session = False  # a 401 to a request with a session id and no token
        self.is_final = False  # nothing is left that could satisfy it
        self.is_assumed = False  # by `mcpc login`, for a server that has not asked
        self.wants_scope = self.fields.get("error") == "insufficient_scope"
        need = f"a login with the scope {self.fields.get('scope')}" if self.wants_scope else "a login"
        scopes = ("--scope", self.fields["scope"]) if self.wants_scope and "scope" in self.fields else ()
        super().__init__(f"it needs {need}", fix=spec.command("login", *scopes))

    def without_secrets(self) -> McpcError:
        return LoginRequired(self.message, fix=self.fix)


class Provider(NamedTuple):
    """What discovery found."""

    issuer: str
    metadata: Json
    resource: str
    scopes: list[str]


def _covers(resource: str, url: str) -> bool:
    with contextlib.suppress(Unreachable, ValueError):
        outer, inner = (urllib.parse.urlsplit(x).path.rstrip("/") + "/" for x in (resource, url))
        return Origin.of(resource) == Origin.of(url) and inner.startswith(outer)
    return False


def is_same_issuer(one: str, other: str) -> bool:
    """Equal, but for a slash after the host."""
    bare = [re.sub(r"^(\w+://[^/]+)/$", r"\1", issuer) for issuer in (one, other)]
    return bool(one) and bare[0] == bare[1]


class ProviderBlocked(Unreachable):
    """A firewall has answered in the provider's place."""


def basic_credentials(client: OAuthClient) -> str:
    user = urllib.parse.quote(client["id"], safe="")
    password = urllib.parse.quote(client["secret"], safe="")
    return to_base64(f"{user}:{password}".encode())


def with_client_secret(login: Login, secret: str) -> Login:
    return {**login, "client": {**login["client"], "secret": secret}}


def oauth_refusal(answer: Json, status: int = 400) -> str:
    words = [as_text(answer.get(key)) for key in ("error", "error_description")]
    return truncate_keeping_urls(one_line(": ".join(filter(None, words)), CHUNK), 300) or f"HTTP {status}"


class OAuthHttp:
    """The requests of OAuth: small, JSON, and only to addresses that are safe for secrets."""

    def __init__(self, spec: ServerSpec, http: Http, ctx: Context) -> None:
        self._spec = spec
        self._http = http
        self._ctx = ctx

    def safe(self, url: object, what: str) -> str:
        text = as_text(url)
        with contextlib.suppress(Unreachable):
            secure = Origin.of(text).scheme == "https"
            local = is_loopback(text) and is_loopback(self._spec.url)
            is_visible_ascii = not re.search(r"[^\x21-\x7e]", text)
            if (secure or local) and is_visible_ascii:
                return text
        raise LoginRequired(f"refused its {what} {one_line(text, 100)!r}: it is no https URL")

    def fetch(self, url: str, body: bytes | None = None, **headers: str) -> tuple[int, Json]:
        self._ctx.check()
        now = time.monotonic()
        timeout = max(0.01, min(self._ctx.silence, self._ctx.deadline - now))
        sent = {"Accept": "application/json", **{k.replace("_", "-"): x for k, x in headers.items()}}
        method = "GET" if body is None else "POST"
        try:
            with self._http.open(method, url, lambda origin: sent, body, timeout=timeout) as reply:
                content = reply.body(MIB, now + timeout)
        except OutcomeUnknown as error:
            raise Unreachable(f"the login service at {Origin.of(url)}: {error.message}") from None
        if self._ctx.trace:
            self._ctx.trace(f"> {method} {url.partition('?')[0]} < {reply}")
        if block := firewall_block(reply, content):
            raise ProviderBlocked(block, fix="ask the provider to let mcpc in, or try from another network")
        if reply.status >= 500 or reply.status == 429:
            raise Unreachable(f"the login service at {Origin.of(url)} answered {reply}", fix="try again")
        if reply.headers.get_content_type() == "application/x-www-form-urlencoded":  # as GitHub answers
            return reply.status, dict(urllib.parse.parse_qsl(content.decode(errors="replace")))
        try:
            return reply.status, as_dict(json.loads(content))
        except (ValueError, RecursionError):
            return reply.status, {}

    def _post_as_client(self, url: str, client: OAuthClient, form: dict[str, str]) -> tuple[int, Json]:
        form = dict(form)
        headers = {}
        if client["method"].startswith("client_secret_basic"):
            headers["Authorization"] = f"Basic {basic_credentials(client)}"
        if client["method"] != "client_secret_basic":
            form["client_id"] = client["id"]
        if client["method"] == "client_secret_post":
            form["client_secret"] = client["secret"]
        body = urllib.parse.urlencode(without_blanks(form)).encode()
        return self.fetch(url, body, Content_Type="application/x-www-form-urlencoded", **headers)

    def revoke(self, login: Login) -> None:
        """Have the provider void a login's tokens."""
        endpoint = self.safe(login["revocation_endpoint"], "revocation endpoint")
        tokens = {"refresh_token": login.get("refresh_token"), "access_token": login.get("access_token")}
        refusals = []
        for kind, token in tokens.items():
            if token:
                form = {"token": token, "token_type_hint": kind}
                status, answer = self._post_as_client(endpoint, login["client"], form)
                refusal = mask(oauth_refusal(answer, status), [(token, "***")])
                refusals.append(refusal if status >= 300 else "")
        if refusals[0]:  # the second token may have gone with the first, so its refusal means nothing
            raise LoginRequired(f"it answered {refusals[0]}")

    def token(self, login: Login, form: dict[str, str]) -> tuple[Login, str]:
        """Ask for tokens. Gives the login with them in it, or else the service's refusal."""
        client = login["client"]
        status, answer = self._post_as_client(login["token_endpoint"], client, {**form, "resource": login["resource"]})
        if "access_token" not in answer and dig(answer, "authed_user", "access_token"):  # as Slack answers
            answer = answer["authed_user"]
        token = as_text(answer.get("access_token"))
        if status != 200 or not re.fullmatch(r"[\x21-\x7e]+", token):
            hidden = (
                client["secret"],
                basic_credentials(client),
                *(form.get(x, "") for x in ("code", "code_verifier", "refresh_token")),
            )
            return {}, mask(oauth_refusal(answer, status), [(secret, "***") for secret in hidden])
        refresh_token = as_text(answer.get("refresh_token")) or form.get("refresh_token", "")
        renew_at = renewal_time(answer.get("expires_in"))
        return {**login, "access_token": token, "refresh_token": refresh_token, "renew_at": renew_at}, ""


def renewal_time(expires_in: object) -> float | None:
    """Shortly before a new token expires; None if the provider does not say when that is."""
    if isinstance(expires_in, str) and expires_in.isdecimal():
        expires_in = int(expires_in[:12])
    seconds = as_number(expires_in, 0)
    if seconds <= 0:
        return None
    margin = min(30, seconds / 10)
    return time.time() + seconds - margin


def login_command(spec: ServerSpec, settings: OAuthSettings, flag: str, value: str) -> str:
    """The user's login again, with one flag more."""
    return spec.command("login", *settings.flags, flag, value[:300])


class ProviderSearch:
    """Finds a server's provider. An address that fails counts only if no other gives what is sought."""

    def __init__(self, spec: ServerSpec, web: OAuthHttp, settings: OAuthSettings) -> None:
        self._spec = spec
        self._web = web
        self._settings = settings
        self._failures: list[McpcError] = []
        self._forbidden = ""  # an address that answered 401 or 403

    def _documents(self, urls: Iterable[str], key: str) -> Iterator[Json]:
        for url in dict.fromkeys(urls):
            try:
                status, document = self._web.fetch(url)
            except Unreachable as error:
                self._failures.append(error)
                continue
            if status == 200 and key in document:
                yield document
            elif status in (401, 403):
                self._forbidden = f"; {url} answered HTTP {status}"

    def _safe(self, url: object, what: str) -> list[str]:
        try:
            return [self._web.safe(url, what)]
        except LoginRequired as error:
            self._failures.append(error)
            return []

    def metadata_of(self, issuer: str) -> Iterator[Json]:
        parts = urllib.parse.urlsplit(issuer)
        base = f"{parts.scheme}://{parts.netloc}"
        path = parts.path.rstrip("/")
        urls = (
            f"{base}/.well-known/oauth-authorization-server{path}",
            f"{base}/.well-known/openid-configuration{path}",
            f"{base}{path}/.well-known/openid-configuration",
            f"{base}{path}/.well-known/oauth-authorization-server",
        )
        return self._documents(urls, "token_endpoint")

    def find(self, challenge: Challenge) -> Provider:
        parts = urllib.parse.urlsplit(challenge.url)
        base = f"{parts.scheme}://{parts.netloc.lower()}"
        path = parts.path.rstrip("/")
        urls = [f"{base}/.well-known/oauth-protected-resource{tail}" for tail in (path, "")]
        if named := challenge.fields.get("resource_metadata"):
            if named.startswith("/"):
                named = base + named
            if _covers(base, named):
                urls.insert(0, named)
            else:
                urls = self._safe(named, "resource metadata") + urls
        described = next(self._documents(urls, "authorization_servers"), {})
        own_address = base if "${cmd:" in self._spec.url else base + path  # a path may hold a secret
        resource = self._resource(as_text(described.get("resource")) or own_address, challenge.url)
        issuers = [as_text(issuer) for issuer in as_list(described.get("authorization_servers"))][:5] or [base]
        own_base = "" if described else base
        found = self._given_metadata(issuers[0]) or self._published_metadata(issuers, own_base)
        if not found:
            known_issuer = issuers[0] if described else self._settings.issuer
            found = base, self._last_resort(base, known_issuer, challenge)
        return Provider(*found, resource, [as_text(scope) for scope in as_list(described.get("scopes_supported"))])

    def _resource(self, claimed: str, url: str) -> str:
        """The value of the parameter `resource`; "" to send none."""
        settings = self._settings
        if not (_covers(claimed, url) or settings.resource in (claimed, "false")):
            fix = f"if that is how its provider knows it: {login_command(self._spec, settings, '--resource', claimed)}"
            raise LoginRequired(f"its metadata describes another server, {one_line(claimed, 100)}", fix=fix)
        if settings.resource == "false":
            return ""
        return settings.resource or claimed

    def _given_metadata(self, issuer: str) -> tuple[str, Json] | None:
        """The issuer and its metadata, where the entry says how to find them."""
        settings = self._settings
        if settings.metadata_url:
            url = self._web.safe(settings.metadata_url, "metadata")
            for metadata in self._documents([url], "token_endpoint"):
                return as_text(metadata.get("issuer")) or issuer, metadata
        if all(settings.endpoints):
            endpoints = dict(zip(("authorization_endpoint", "token_endpoint"), settings.endpoints))
            return settings.issuer or issuer, endpoints
        return None

    def _published_metadata(self, issuers: list[str], own_base: str) -> tuple[str, Json] | None:
        """The first provider that claims to be the one which the server, or else the user, has named."""
        wanted = self._settings.issuer
        candidates = sorted(issuers, key=lambda issuer: not is_same_issuer(issuer, wanted))
        if wanted:
            candidates.append(wanted)
        safe_issuers: list[str] = []
        for candidate in candidates:
            safe_issuers += self._safe(candidate, "issuer")
        mismatches = []
        for named in dict.fromkeys(safe_issuers):
            for metadata in self.metadata_of(named):
                claimed = as_text(metadata.get("issuer"))
                if is_same_issuer(claimed, named) or is_same_issuer(claimed, wanted) or _covers(own_base, claimed):
                    return claimed, metadata
                mismatches.append((named, claimed))
            if mismatches:
                named, claimed = mismatches[0]
                fix = ""
                if claimed:
                    command = login_command(self._spec, self._settings, "--issuer", claimed)
                    fix = f"if you trust that one: {command}"
                raise LoginRequired(f"the metadata of {named} names another issuer, {claimed or None!r}", fix=fix)
        return None

    def _last_resort(self, base: str, issuer: str, challenge: Challenge) -> Json:
        """The endpoints of a server of 2025-03-26, which may publish nothing."""
        if self._failures:
            raise self._failures[0]
        if issuer:
            fix = "name its endpoints in oauth.authorizationUrl and oauth.tokenUrl"
            raise LoginRequired(f"its login service {issuer} publishes no OAuth metadata{self._forbidden}", fix=fix)
        if challenge.is_assumed:
            raise UsageError("it asks for no login and publishes no way to make one")
        paths = {"authorization": "authorize", "token": "token", "registration": "register"}
        return {f"{name}_endpoint": f"{base}/{path}" for name, path in paths.items()}


# ---- Logging in ----------------------------------------------------------------------------------


class ScopeRefused(LoginRequired):
    """The provider will not give one of the scopes that were asked for."""


class NotRegistered(LoginRequired):
    """The provider would not register mcpc. `is_about_address` says that another redirect URI might do."""

    is_about_address = False


class RedirectListener:
    """Waits on loopback for the browser to come back."""

    def __init__(self, redirect_uri: str) -> None:
        import http.server
        import socketserver

        parts = urllib.parse.urlsplit(redirect_uri or "http://127.0.0.1:0/callback")
        if parts.scheme != "http" or not is_loopback(parts.geturl()):
            cause = "mcpc can listen only at a redirect URI like http://127.0.0.1:PORT/callback"
            raise LoginRequired(cause, fix="for any other, log in with --no-browser")
        arrivals: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()
        self._arrivals = arrivals

        class Handler(http.server.BaseHTTPRequestHandler):
            timeout = 10
            log_message = ignore  # type: ignore[assignment]

            def do_GET(self) -> None:
                path, _, query = self.path.partition("?")
                if path != (parts.path or "/") or not re.search("(^|&)(code|error)=", query):
                    return self.send_error(404)
                self.send_response(200)
                self.send_header("Content-Type", "text/html")
                self.send_header("Content-Length", str(len(_DONE_PAGE)))
                self.end_headers()
                self.wfile.write(_DONE_PAGE)
                arrivals.put(self.path)

        class Server(socketserver.ThreadingTCPServer):
            address_family = _socket.AF_INET6 if parts.hostname == "::1" else _socket.AF_INET
            allow_reuse_address = not WINDOWS  # where it would let another program share the port
            daemon_threads = True
            timeout = TICK / 5
            handle_error = ignore  # type: ignore[assignment]

        try:
            host = "::1" if parts.hostname == "::1" else "127.0.0.1"
            self._server = Server((host, parts.port or 0), Handler)
        except (OSError, ValueError) as error:
            cause = f"cannot listen at {parts.netloc}: {describe_failure(error)}"
            raise LoginRequired(cause, fix="free the port, or give another --redirect-uri") from None
        self.uri = redirect_uri
        if not parts.port:  # on loopback a provider must take any port (RFC 8252)
            host = parts.netloc.removesuffix(":0")
            self.uri = parts._replace(netloc=f"{host}:{self._server.server_address[1]}").geturl()

    def wait(self, ctx: Context, show: Callable[[], object]) -> str:
        def run() -> None:
            try:
                show()
            except Exception as error:
                self._arrivals.put(error)

        spawn(run)  # since `show` may itself wait for the page
        end = time.monotonic() + LOGIN_SECONDS
        while self._arrivals.empty():
            ctx.check()
            if time.monotonic() > end:
                cause = f"no login came within {LOGIN_SECONDS} s"
                raise LoginRequired(cause, fix="with no browser here, log in with --no-browser")
            self._server.handle_request()
        arrival = self._arrivals.get()
        if isinstance(arrival, Exception):
            raise arrival
        return urllib.parse.urljoin(self.uri, arrival)

    def close(self) -> None:
        self._server.server_close()


_REGISTER_BY_HAND = (
    "register a client with the provider and give --client-id (oauth.clientId), with "
    "--client-secret-env and --redirect-uri if needed, or --client-metadata-url"
)


def with_remembered(settings: OAuthSettings, remembered: Json) -> OAuthSettings:
    """The settings, with their gaps filled from the flags of earlier logins."""
    params = {**remembered.get("params", {}), **dict(settings.authorization_params)}
    return settings._replace(
        issuer=settings.issuer or remembered.get("issuer", ""),
        resource=settings.resource or remembered.get("resource", ""),
        authorization_params=tuple(params.items()),
    )


class LoginFlow:
    """One login, from what discovery found to the first tokens."""

    def __init__(
        self, spec: ServerSpec, settings: OAuthSettings, web: OAuthHttp, challenge: Challenge, earlier: Login
    ) -> None:
        self._spec = spec
        self._web = web
        self._remembered = merged_tables(earlier.get("settings") or {}, settings.to_remember or {})
        self._settings = with_remembered(settings, self._remembered)
        self.provider = ProviderSearch(spec, web, self._settings).find(challenge)
        self._earlier: Login = {}  # the last login, if it was with the same provider
        if is_same_issuer(earlier.get("issuer", ""), self.provider.issuer):
            self._earlier = earlier
        elif earlier and settings.client_id == earlier["client"]["id"]:
            cause = f"its login service changed from {earlier['issuer']} to {self.provider.issuer}"
            raise LoginRequired(cause, fix="if the client id belongs to the new one: mcpc logout, then login")
        self._scopes = self._choose_scopes(challenge)

    def _choose_scopes(self, challenge: Challenge) -> list[str]:
        settings = self._settings
        asked = challenge.fields.get("scope", "").split()
        wanted = list(settings.scopes) or asked or self.provider.scopes
        scopes: list[str] = self._earlier.get("scopes", []) + wanted
        if challenge.wants_scope:
            scopes += asked
        is_ours_to_choose = scopes and not settings.scopes and settings.grant == "authorization_code"
        if is_ours_to_choose and "offline_access" in self._supported("scopes"):
            scopes.append("offline_access")
        return list(dict.fromkeys(scopes))

    def _supported(self, what: str) -> list[Any]:
        return as_list(self.provider.metadata.get(f"{what}_supported"))

    def _endpoint(self, what: str) -> str:
        return self._web.safe(self.provider.metadata.get(f"{what}_endpoint"), f"{what} endpoint")

    def _client(self, client_id: str, secret: str = "", method: str = "") -> OAuthClient:
        offered = self._supported("token_endpoint_auth_methods") or ["client_secret_basic"]
        usable = (x for x in ("client_secret_basic", "client_secret_post", "none") if x in offered)
        method = method or next(usable, "client_secret_basic")
        if not secret:
            method = "none"
        elif method == "none":  # a provider that hands out a secret may demand it, whatever it says
            method = "client_secret_post"
        return {"id": client_id, "secret": secret, "method": method}

    def _identify(self, redirect_uri: str) -> OAuthClient:
        settings = self._settings
        metadata = self.provider.metadata
        if settings.client_id:
            return self._client(settings.client_id, settings.client_secret)
        if settings.client_metadata_url and metadata.get("client_id_metadata_document_supported"):
            return self._client(settings.client_metadata_url)
        if self._earlier and not dig(self._earlier, "client", "registered"):
            return self._earlier["client"]  # given by flags at the last login
        if not metadata.get("registration_endpoint"):
            raise LoginRequired("its login service does not register clients", fix=_REGISTER_BY_HAND)
        return self._register(redirect_uri)

    def _register(self, redirect_uri: str) -> OAuthClient:
        offered = self._supported("token_endpoint_auth_methods") or ["none"]
        auth_method = "none"
        if "none" not in offered:
            auth_method = self._client("", secret="-")["method"]  # as for any client that has a secret
        request = {
            "client_name": "mcpc",
            "application_type": "native",
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": auth_method,
            **(self._settings.client_metadata or {}),
            "redirect_uris": [redirect_uri],
        }
        # Some providers want to hear the scopes now, and others refuse a registration that names any.
        scope_lists = [self._scopes, [scope for scope in self._scopes if scope != "offline_access"], []]
        for scope in dict.fromkeys(map(" ".join, scope_lists)):
            scoped_request = {"scope": scope, **request} if scope else request
            body = to_bytes(to_json(scoped_request))
            status, answer = self._web.fetch(self._endpoint("registration"), body, Content_Type="application/json")
            if status < 300 and as_text(answer.get("client_id")):
                self._scopes = scope.split() or self._scopes
                keys = ("client_id", "client_secret", "token_endpoint_auth_method")
                client_id, secret, method = (as_text(answer.get(key)) for key in keys)
                return {**self._client(client_id, secret, method), "registered": True}
            refusal = oauth_refusal(answer, status)
            if not re.search("(?i)scope|offline|invalid_client_metadata", refusal):
                break
        error = NotRegistered(f"its login service did not register mcpc: {refusal}", fix=_REGISTER_BY_HAND)
        error.is_about_address = status == 403 or "redirect" in refusal
        raise error

    def _identify_at(self, redirect_uri: str, is_fixed: bool) -> tuple[OAuthClient, str]:
        """The client and its redirect URI. Firewalls and providers that refuse 127.0.0.1 may take localhost."""
        try:
            return self._identify(redirect_uri), redirect_uri
        except (NotRegistered, ProviderBlocked) as error:
            is_about_address = isinstance(error, ProviderBlocked) or error.is_about_address
            if is_fixed or not is_about_address:
                raise
        redirect_uri = redirect_uri.replace("127.0.0.1", "localhost")
        return self._identify(redirect_uri), redirect_uri

    def _finish(self, client: OAuthClient, form: dict[str, str], redirect_uri: str = "") -> Login:
        login: Login = {
            "id": os.urandom(8).hex(),
            "issuer": self.provider.issuer,
            "token_endpoint": self._endpoint("token"),
            "resource": self.provider.resource,
            "client": client,
            "redirect_uri": redirect_uri,
            "scopes": self._scopes,
            "revocation_endpoint": as_text(self.provider.metadata.get("revocation_endpoint")),
            "settings": self._remembered,
        }
        # Metadata does not say how this one client must show its secret. Some services want its id
        # in the form as well as in the header, and others refuse that.
        methods = [client["method"]]
        if client["secret"]:
            methods += ["client_secret_post", "client_secret_basic and id", "client_secret_basic", "none"]
        refusals: dict[str, None] = {}
        for method in dict.fromkeys(methods):
            granted, refusal = self._web.token({**login, "client": {**client, "method": method}}, form)
            if granted:
                return granted
            refusals[refusal] = None
            is_about_client = refusal.startswith(
                ("invalid_client", "unauthorized_client", "invalid_request", "HTTP 401")
            )
            if not is_about_client or re.search("(?i)resource|scope|offline", refusal):
                break
        raise self._refused("; ".join(refusals))

    def _refused(self, refusal: str) -> LoginRequired:
        cause = f"the login was refused: {refusal}"
        is_about_resource = refusal.startswith("invalid_target") or "AADSTS901" in refusal  # the latter is Entra's
        if self.provider.resource and is_about_resource:
            command = login_command(self._spec, self._settings, "--resource", "false")
            return LoginRequired(cause, fix=f"if the provider refuses the parameter resource: {command}")
        is_about_scope = re.search("(?i)invalid_scope|offline", refusal) and not refusal.startswith("access_denied")
        return ScopeRefused(cause) if is_about_scope else LoginRequired(cause)

    def as_machine(self) -> Login:
        if not (self._settings.client_id and self._settings.client_secret):
            raise ConfigError("client_credentials needs oauth.clientId and oauth.clientSecret")
        form = {"grant_type": "client_credentials", "scope": " ".join(self._scopes)}
        return self._finish(self._identify(""), form)

    def as_user(self, ctx: Context, ui: LoginUi) -> Login:
        methods = self.provider.metadata.get("code_challenge_methods_supported")
        if methods is not None and "S256" not in as_list(methods):
            raise LoginRequired("its login service does not offer PKCE with S256, which MCP requires")
        self._endpoint("token")  # refuse a bad one before the user is troubled
        try:
            return self._authorize(ctx, ui)
        except ScopeRefused:
            if "offline_access" not in self._scopes or "offline_access" in self._settings.scopes:
                raise
        self._scopes.remove("offline_access")
        return self._authorize(ctx, ui)

    def _optional_params(self, endpoint: str) -> dict[str, str]:
        params = {"resource": self.provider.resource, "scope": " ".join(self._scopes)}
        host = Origin.of(endpoint).host
        if host == "accounts.google.com":  # its own way to ask for a refresh token
            params.update(access_type="offline", prompt="consent")
        elif "offline_access" in self._scopes and not host.startswith("login.microsoftonline."):
            params["prompt"] = "consent"  # OpenID Connect drops the scope without it; Entra would ask an admin
        params.update(self._settings.authorization_params)
        return without_blanks(params)

    def _authorize(self, ctx: Context, ui: LoginUi) -> Login:
        endpoint = self._endpoint("authorization")
        fixed_uri = self._settings.redirect_uri or self._earlier.get("redirect_uri", "")
        listen_at = "" if ui.paste else fixed_uri
        with contextlib.closing(RedirectListener(listen_at)) as listener:
            redirect_uri = fixed_uri if ui.paste and fixed_uri else listener.uri
            client, redirect_uri = self._identify_at(redirect_uri, bool(fixed_uri))
            state = os.urandom(16).hex()
            verifier = os.urandom(32).hex()
            proof = to_base64(hashlib.sha256(verifier.encode()).digest())
            query = {
                "response_type": "code",
                "client_id": client["id"],
                "redirect_uri": redirect_uri,
                "state": state,
                "code_challenge": proof.translate(str.maketrans("+/", "-_", "=")),
                "code_challenge_method": "S256",
                **self._optional_params(endpoint),
            }
            separator = "&" if "?" in endpoint else "?"
            url = endpoint + separator + urllib.parse.urlencode(query)
            if ui.paste:
                listener.close()  # it only chose a port; a browser would hang on it
                ui.show(url)
                returned = ui.paste(url)
            else:
                returned = listener.wait(ctx, lambda: ui.show(url))
        ui.returned(returned)
        form = {
            "grant_type": "authorization_code",
            "code": self._code(returned, state),
            "code_verifier": verifier,
            "redirect_uri": redirect_uri,
        }
        return self._finish(client, form, fixed_uri)

    def _code(self, returned: str, state: str) -> str:
        address = returned.strip().strip("'\"<>")
        query = address.partition("?")[2].partition("#")[0]
        answer = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
        if answer.get("state") != state:
            cause = "the redirect does not belong to this login: its state differs"
            raise LoginRequired(cause, fix="log in again, with the whole address of the new redirect")
        promised = self.provider.metadata.get("authorization_response_iss_parameter_supported")
        if (promised or "iss" in answer) and answer.get("iss") != self.provider.issuer:
            issuer_is_guessed = all(self._settings.endpoints) and not self._settings.issuer
            fix = ""
            if issuer_is_guessed and "iss" in answer:
                fix = f"if {one_line(answer['iss'], 200)} is your provider, name it in oauth.issuer"
            raise LoginRequired(f"the redirect does not come from the issuer {self.provider.issuer}", fix=fix)
        if "error" in answer or not answer.get("code"):
            raise self._refused(oauth_refusal(answer))
        return answer["code"]


# ---- Keeping a login -----------------------------------------------------------------------------

_RENEWALS: set[object] = set()  # those under way in this process


def finish_renewals() -> None:
    """Wait before an exit, since a token that was granted and not stored is a lost login."""
    wait_until(lambda: not _RENEWALS, DEFAULT_TIMEOUT)


class Authorizer:
    """Keeps one server's login. The file is the truth, so every process sees a change at once."""

    def __init__(self, spec: ServerSpec) -> None:
        self._spec = spec
        settings = spec.oauth or OAuthSettings()
        self.settings = settings
        self._is_machine = settings.grant == "client_credentials"
        folder = os.path.join(user_folder(spec.environ, "data"), "mcpc")
        self._store = StoredTable(os.path.join(folder, "tokens.json"))
        bound = [spec.name if spec.source else "", spec.url]
        if self._is_machine:
            bound += [settings.client_id, settings.client_secret, *settings.scopes]
        self._key = checksum(to_bytes("\n".join(bound))) if spec.url else ""
        self._revocation_key = f"revoke {self._key}"
        self._lock_path = os.path.join(folder, f"login-{self._key[:16]}.lock")
        self._unsaved: Login = {}  # a machine's login, where the home is read-only
        self.set_aside = False  # while true, requests go out as if there were no login

    def stored(self, afresh: bool = False) -> Login:
        if not (self._spec.url and self._spec.oauth):
            return {}
        return self._unsaved or self._in_file(afresh)

    def _in_file(self, afresh: bool) -> Login:
        entry: Any = as_dict(self._store.read(afresh).get(self._key))
        login: Login = entry
        return login

    def identity(self) -> str:
        return as_text(self.stored().get("id"))

    def token(self) -> str:
        return "" if self.set_aside else as_text(self.stored().get("access_token"))

    def secrets(self) -> list[tuple[str, str]]:
        with contextlib.suppress(ConfigError):
            login = self.stored()
            values = (login.get("access_token"), login.get("refresh_token"), dig(login, "client", "secret"))
            return [(as_text(value), "***") for value in values]
        return []

    def _has_secret_command(self) -> bool:
        return bool(self._spec.commands and self._spec.oauth and "${cmd:" in self._spec.oauth.client_secret)

    def _filled_settings(self, ctx: Context) -> OAuthSettings:
        if self.settings is self._spec.oauth and self._has_secret_command():
            self.settings = with_secrets(self._spec, ctx).oauth or self.settings
        return self.settings

    def _for_storage(self, login: Login) -> Login:
        """A client's secret that a command gives stays in memory."""
        return with_client_secret(login, "") if self._has_secret_command() else login

    def _with_secret(self, login: Login, ctx: Context) -> Login:
        client = login["client"]
        if client["secret"] or client["method"] == "none":
            return login
        return with_client_secret(login, self._filled_settings(ctx).client_secret)

    def renew_if_due(self, http: Http, ctx: Context) -> None:
        login = self.stored()
        renew_at = login.get("renew_at")
        is_due = renew_at and renew_at < time.time()
        if is_due and not self.set_aside:
            with contextlib.suppress(LoginRequired):  # the old token may still do
                self._refresh(http, ctx, login["access_token"])

    def recover(self, challenge: Challenge, http: Http, ctx: Context, tried: set[str]) -> bool:
        """Take the next step that could satisfy a challenge. False when none is left."""
        if self.set_aside:
            return False
        if not challenge.wants_scope and "refresh" not in tried:
            tried.add("refresh")
            if self._refresh(http, ctx, challenge.token):
                return True
        scope = challenge.fields.get("scope") if challenge.wants_scope else ""
        step = f"login {scope}"
        logins_tried = sum(x.startswith("login") for x in tried)
        if step in tried or logins_tried >= 3:
            raise LoginRequired(f"it refused the new login: {oauth_refusal(challenge.fields, 401)}")
        if not (ctx.login or self._is_machine):
            return False
        with ctx.login.turn if ctx.login else contextlib.nullcontext():
            if self.token() in (challenge.token, ""):  # else another call has just logged in
                tried.add(step)
                self.log_in(challenge, http, ctx)
        return True

    def _refresh(self, http: Http, ctx: Context, spent: str) -> bool:
        """Replace a spent token, unless another process just did. True if there is a new one.

        The service may void the refresh token as it answers, so neither -t nor Ctrl-C cuts this short.
        """
        if not self.stored().get("refresh_token"):
            return self.token() not in (spent, "")
        outcome: queue.SimpleQueue[bool | McpcError] = queue.SimpleQueue()
        own = ctx.in_background()._replace(timeout=max(ctx.silence, DEFAULT_TIMEOUT))
        web = OAuthHttp(self._spec, http, own)

        def renew() -> None:
            try:
                outcome.put(self._renew(web, spent, own))
            except Exception as error:
                outcome.put(as_error(error))
            _RENEWALS.discard(outcome)

        _RENEWALS.add(outcome)
        spawn(renew)
        while True:
            result = next_in(outcome)
            if isinstance(result, McpcError):
                raise result
            if result is not None:
                return result
            ctx.check()

    def _renew(self, web: OAuthHttp, spent: str, ctx: Context) -> bool:
        try:
            with FileLock(self._lock_path):
                login = self.stored(afresh=True)
                if login.get("access_token") != spent or not login.get("refresh_token"):
                    return self.token() not in (spent, "")
                with self._store.reserved() as temp_path:
                    form = {"grant_type": "refresh_token", "refresh_token": login["refresh_token"]}
                    login = self._with_secret(login, ctx)
                    renewed, refusal = web.token(login, form)
                    if "AADSTS" in refusal and login["scopes"]:  # Entra wants them named again
                        renewed, refusal = web.token(login, {**form, "scope": " ".join(login["scopes"])})
                    if refusal.startswith("invalid_grant"):  # any other refusal may pass, so keep the login
                        renewed = {**login, "access_token": "", "refresh_token": "", "renew_at": None}
                    if renewed:
                        self._store.put(self._key, self._for_storage(renewed), temp_path)
                return not refusal
        except OSError as error:
            cause = f"its login must be renewed, but {self._store.path} cannot be written: {describe_failure(error)}"
            renewal = self._spec.command("list-tools", "--refresh")
            fix = f"make room on its disk, or run this once where it can be written: {renewal}"
            raise LoginRequired(cause, fix=fix) from None

    def log_in(self, challenge: Challenge, http: Http, ctx: Context) -> None:
        require_known_scheme(self._spec)
        web = OAuthHttp(self._spec, http, ctx)
        flow = LoginFlow(self._spec, self._filled_settings(ctx), web, challenge, self.stored())
        if self._is_machine or not ctx.login:
            login = flow.as_machine()
            self._unsaved = {}
            kept = with_client_secret(login, "")  # it stays in the config, which can always get another token
            kept["refresh_token"] = ""
            try:
                self._store.put(self._key, kept)
            except OSError:
                self._unsaved = kept
        else:
            login = flow.as_user(ctx, ctx.login)
            with FileLock(self._lock_path):
                self._store.put(self._key, self._for_storage(login))

    def log_out(self) -> bool:
        """Make the login unusable, and keep it among the pending revocations. Return whether there was one."""
        if self._key not in self._store.read():
            return False
        with FileLock(self._lock_path):
            login = self._in_file(afresh=True)
            pending = [*self.list_pending_revocations(), login]
            self._store.update({self._key: None, self._revocation_key: {"logins": pending}})
        return True

    def list_pending_revocations(self) -> list[Login]:
        logins: Any = dicts(dig(self._store.read().get(self._revocation_key), "logins"))
        return list(logins)

    def discard_pending_revocation(self, login: Login) -> None:
        with FileLock(self._lock_path):
            pending = [other for other in self.list_pending_revocations() if other != login]
            self._store.put(self._revocation_key, {"logins": pending} if pending else None)

    def revoke(self, login: Login, ctx: Context) -> bool:
        """Have the provider void a login. False if it offers no way to."""
        if not (login.get("access_token") or login.get("refresh_token")):
            return False
        web = OAuthHttp(self._spec, Http(self._spec), ctx)
        if "revocation_endpoint" not in login:  # 1.0.0 did not store it
            issuer = web.safe(login["issuer"], "issuer")
            documents = ProviderSearch(self._spec, web, self.settings).metadata_of(issuer)
            metadata = next(documents, {})
            login = {**login, "revocation_endpoint": as_text(metadata.get("revocation_endpoint"))}
        if not login["revocation_endpoint"]:
            return False
        web.revoke(self._with_secret(login, ctx))
        return True


# ==================================================================================================
# 10. Local processes
# ==================================================================================================
# What keeps the processes of one entry from losing each other's writes. All of it works between the
# daemon, commands without a daemon, sandboxed commands and the library, through the file system.

# ---- Named paths ---------------------------------------------------------------------------------

FileSignatures = dict[str, object]  # by path
MAX_DIRECTORY_ENTRIES = 200
_EXPLICITLY_RELATIVE = r"\.\.?([/\\]|$)"  # ".", "..", or a path that starts with one of them


def resolve_executable(spec: ServerSpec) -> str:
    """Return the path of a local server's executable; "" if it is not found, or the server is remote."""
    if not spec.argv:
        return ""
    return find_program(spec.argv[0], spec.child_env(), spec.cwd) or ""


def is_named_path(value: str) -> bool:
    """Return whether `value` is absolute, starts with ./ or ../, or is a file name with an extension."""
    if "://" in value:
        return False
    return os.path.isabs(value) or bool(re.match(_EXPLICITLY_RELATIVE, value) or re.search(r"\.[A-Za-z]\w*$", value))


def list_named_paths(spec: ServerSpec) -> list[str]:
    """Return the named paths among a local server's `args` and `env`. `-m a.b` names the files that it runs."""
    values = []
    for previous, argument in zip(spec.argv, spec.argv[1:]):
        if previous == "-m" and re.fullmatch(r"[\w.]+", argument):
            module = os.path.join(*argument.split("."))
            values += [module + ".py", os.path.join(module, "__main__.py")]
        else:
            values.append(re.sub(r"^[\w.-]+=", "", argument))
    values += [value for _, value in spec.env if value]
    return list(filter(is_named_path, values))


def has_relative_paths(spec: ServerSpec) -> bool:
    """Return whether a local server's entry refers to its working directory, `spec.cwd`."""
    paths = list_named_paths(spec)
    if spec.argv and os.path.dirname(spec.argv[0]):
        paths.append(spec.argv[0])
    for path in itertools.filterfalse(os.path.isabs, paths):
        if re.match(_EXPLICITLY_RELATIVE, path) or os.path.isfile(os.path.join(spec.cwd, path)):
            return True
    return False


def list_named_scripts(spec: ServerSpec) -> list[str]:
    """Return the absolute paths of the scripts that an entry names, and of its executable if that is a path."""
    paths = [path for path in list_named_paths(spec) if path.endswith(_SCRIPT_EXTENSIONS)]
    paths += filter(os.path.dirname, spec.argv[:1])
    return [os.path.normpath(os.path.join(spec.cwd, path)) for path in paths]


def list_sources_beside(script: str) -> list[str]:
    """Return the files that `script` may import. The search is bounded, since every command compares them."""
    extension = os.path.splitext(script)[1]
    directories = [os.path.dirname(script)]
    sources = []
    remaining_entry_count = MAX_DIRECTORY_ENTRIES
    for directory in itertools.islice(directories, 16):
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for entry in itertools.islice(entries, remaining_entry_count):
                remaining_entry_count -= 1
                if entry.name.endswith(extension):
                    sources.append(entry.path)
                elif entry.is_dir(follow_symlinks=False) and not re.match(r"\.|__|node_modules|venv", entry.name):
                    directories.append(entry.path)
    return sorted(sources)


def read_source_signatures(spec: ServerSpec) -> FileSignatures:
    """Return the signatures of a local server's executable, its scripts and the sources beside them."""
    paths = [path for path in (resolve_executable(spec), *list_named_scripts(spec)) if os.path.isfile(path)]
    for script in list(map(os.path.realpath, paths)):
        if script.endswith(_SCRIPT_EXTENSIONS) and not re.search("node_modules|site-packages", script):
            paths += list_sources_beside(script)
    return {path: stamp(path) for path in paths}


def find_changed_path(signatures: FileSignatures) -> str:
    return next((path for path, signature in signatures.items() if stamp(path) != signature), "")


# ---- The write lock ------------------------------------------------------------------------------


def list_write_lock_paths(spec: ServerSpec) -> list[str]:
    """Return the lock files of an entry. A write creates the first, and also locks the other if it exists.

    A command under a read-only home uses the fallback directory, so each side must check the other's file.
    """
    if spec.is_browser:  # each instance has its own pages
        return []
    directories = list_storage_directories(spec.environ, "state")
    if len(directories) == 1 and (fallback := get_fallback_directory(spec.environ, "state")):
        directories.append(fallback)
    return [os.path.join(directory, "locks", spec.get_entry_id()) for directory in directories]


class WriteLock:
    """Serializes the writes to all instances of one entry. Any thread may release it."""

    def __init__(self, spec: ServerSpec) -> None:
        self.holder: Json = {}  # in this process: its "tool", its "thread" and, once detached, its "call" id
        self._spec = spec
        self._thread_lock = threading.Lock()
        self._file_locks: list[FileLock] = []
        self._holder_lock: FileLock | None = None  # held while the published record of a detached call is valid

    @functools.cached_property
    def _paths(self) -> list[str]:
        paths = list_write_lock_paths(self._spec)
        if paths and not os.path.exists(paths[0]):
            prune_directory(os.path.dirname(paths[0]))
        return paths

    def acquire(self, tool_name: str, timeout: float) -> bool:
        if not self._thread_lock.acquire(timeout=timeout):
            return False
        is_acquired = False
        try:
            is_acquired = wait_until(self._try_lock_files, timeout)
        finally:
            if is_acquired:
                self.holder = {"tool": tool_name, "thread": threading.get_ident()}
            else:
                self._unlock_files()
                self._thread_lock.release()
        return is_acquired

    def _try_lock_files(self) -> bool:
        """Lock all files or none, so that two processes cannot deadlock."""
        for index, path in enumerate(self._paths):
            file_lock = FileLock(path, is_read_only=index > 0 or not self._is_writable)
            with contextlib.suppress(OSError):  # the file is absent or cannot be created, so nobody holds it
                if index > 0 and not is_private(os.path.dirname(path)):
                    continue
                if not file_lock.acquire():
                    self._unlock_files()
                    return False
                self._file_locks.append(file_lock)
        return True

    @functools.cached_property
    def _is_writable(self) -> bool:
        return is_writable(os.path.dirname(self._paths[0]))

    def _unlock_files(self) -> None:
        while self._file_locks:
            self._file_locks.pop().close()

    def publish_detached_holder(self, call_id: str) -> None:
        """Record that the holder is the detached call `call_id`, for writes in this process and in others."""
        self.holder = {**self.holder, "call": call_id, "thread": None}
        for path in self._paths[:1]:
            with contextlib.suppress(OSError):
                write_atomically(f"{path}.holder", to_bytes(to_json(self.holder)), durable=False)
                self._holder_lock = FileLock(f"{path}.detached")
                self._holder_lock.acquire(1)

    def mark_cancelled(self) -> None:
        """Record that the holder is about to release the lock, so that other writes wait and are not rejected."""
        self.holder = {"tool": self.holder.get("tool")}
        self._withdraw_detached_holder()

    def _withdraw_detached_holder(self) -> None:
        holder_lock = self._holder_lock
        self._holder_lock = None
        if holder_lock:
            holder_lock.close()

    def find_holder(self) -> Json:
        """Return `holder`, or the record of another process's detached call; empty if the holder is unknown."""
        if holder := self.holder:
            return holder
        for path in self._paths:
            with contextlib.suppress(OSError, ValueError), open(f"{path}.holder", "rb") as file:
                if is_held(f"{path}.detached"):
                    return as_dict(json.load(file))
        return {}

    def release(self) -> None:
        now = time.time_ns()
        for path in self._paths[:1]:
            with contextlib.suppress(OSError):
                os.utime(path, ns=(now, now))  # shows a `FileSnapshot` that a write has run
        self.holder = {}
        self._withdraw_detached_holder()
        self._unlock_files()
        self._thread_lock.release()


# ---- File snapshots ------------------------------------------------------------------------------

_UNWATCHED_SUFFIXES = (".log", ".pid", "-wal", "-shm", "-journal", ".wal")  # the last four belong to a database
# Closing any descriptor of a SQLite file drops the locks that a program using the library holds on it.
_open_databases: dict[tuple[int, int], IO[bytes]] = {}  # by device and inode
_open_databases_lock = threading.Lock()


def detect_database_format(path: str) -> str:
    """Return "sqlite" or "duckdb" according to the header of the regular file at `path`; else ""."""
    with _open_databases_lock, contextlib.suppress(OSError):
        status = os.stat(path)
        file = _open_databases.pop((status.st_dev, status.st_ino), None) or open(path, "rb", 0)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(file).seek(0)
            header = file.read(16)
            if header != b"SQLite format 3\0":
                return "duckdb" if header[8:12] == b"DUCK" else ""
            if not WINDOWS:
                for key in [key for key, other in _open_databases.items() if not os.fstat(other.fileno()).st_nlink]:
                    _open_databases.pop(key).close()
                _open_databases[status.st_dev, status.st_ino] = file
                cleanup.pop_all()
            return "sqlite"
    return ""


def get_inode(path: str) -> int | None:
    signature = stamp(path)
    return signature[0] if signature else None


class FileSnapshot:
    """The signatures of the files that one process of a local server may have loaded. Any thread may use it.

    Data files are recorded again after each of the process's own writes. Scripts and sources never are.
    """

    def __init__(self, spec: ServerSpec) -> None:
        self._spec = spec
        self._watch = spec.policy.watch
        self._lock = threading.Lock()
        self._running_write_count = 0
        self._written_paths: set[str] = set()
        self._database_paths: set[str] = set()
        self._startup_changes: FileSignatures = {}
        self._write_lock_signatures: FileSignatures = {path: stamp(path) for path in list_write_lock_paths(spec)}
        self.has_served_write = False
        self.overlapped_write = False  # a write to the entry ran while the process was starting
        self._directory_inodes = {path: get_inode(path) for path in {spec.cwd, spec.project or spec.cwd}}
        self._script_paths = list_named_scripts(spec)
        named_paths = [os.path.normpath(os.path.join(spec.cwd, path)) for path in list_named_paths(spec)]
        self._data_paths = [path for path in dict.fromkeys(named_paths) if path not in self._script_paths]
        self._has_watched_files = functools.cache(self._should_watch_files_in)
        self.sources = read_source_signatures(spec)
        self._signatures = self._read_signatures()

    def _should_watch_files_in(self, directory: str) -> bool:
        spec = self._spec
        real_path = os.path.realpath(directory)
        contains_project = is_within(spec.project or spec.cwd, real_path)
        return not (spec.is_browser or contains_project) and can_be_project(real_path, spec.environ)

    def _list_data_paths(self) -> list[str]:
        if self._watch is None:
            return self._data_paths
        import glob

        patterns = [os.path.join(glob.escape(self._spec.cwd), pattern) for pattern in self._watch]
        return [os.path.normpath(path) for pattern in patterns for path in glob.iglob(pattern, recursive=True)]

    def _read_signatures(self) -> FileSignatures:
        """Return the inode, size and modification time of each data file that exists."""
        signatures: FileSignatures = {}
        for path in self._list_data_paths():
            with contextlib.suppress(OSError, ValueError):
                status = os.stat(path)
                if status.st_mode & S_IFMT != S_IFDIR:
                    self._add_signature(signatures, path, status)
                    continue
                signatures[path] = (status.st_ino,)
                if self._has_watched_files(path):
                    self._add_directory_entries(signatures, path)
        return signatures

    def _add_directory_entries(self, signatures: FileSignatures, directory: str) -> None:
        with os.scandir(directory) as entries:
            for entry in itertools.islice(entries, MAX_DIRECTORY_ENTRIES):
                with contextlib.suppress(OSError):
                    self._add_signature(signatures, entry.path, entry.stat())

    def _add_signature(self, signatures: FileSignatures, path: str, status: os.stat_result) -> None:
        is_watched = not path.endswith(_UNWATCHED_SUFFIXES) or path in (self._watch or ())
        if status.st_mode & S_IFMT == S_IFREG and is_watched:
            signatures[path] = (status.st_ino, status.st_size, status.st_mtime_ns)

    def _read_changes(self) -> FileSignatures:
        """Return the current signature of each data file that differs from its record; None if it was deleted."""
        current = self._read_signatures()
        if current == self._signatures:
            return {}
        paths = sorted(current.keys() | self._signatures.keys())
        return {path: current.get(path) for path in paths if self._is_change(path, current.get(path))}

    def _is_change(self, path: str, signature: Any) -> bool:
        recorded: Any = self._signatures.get(path)
        if signature == recorded:
            return False
        if not (signature and recorded) or signature[0] != recorded[0]:
            return True
        if path not in self._database_paths and detect_database_format(path):
            self._database_paths.add(path)
        return path not in self._database_paths  # a database has its own locks, so only its inode counts

    def _record(self, changes: FileSignatures) -> None:
        merged = {**self._signatures, **changes}
        self._signatures = {path: signature for path, signature in merged.items() if signature}

    def _apply_watch(self, watch: tuple[str, ...] | None) -> None:
        """Follow an edit of session.watch. A file that stays watched keeps its record."""
        if watch != self._watch:
            self._watch = watch
            current = self._read_signatures()
            self._signatures = {path: self._signatures.get(path, signature) for path, signature in current.items()}

    def find_changed_file(self, watch: tuple[str, ...] | None) -> str:
        """Return a named or declared path, or the project directory, that has changed; else ""."""
        for directory, inode in self._directory_inodes.items():
            if get_inode(directory) != inode:
                return directory
        for path in self._script_paths:
            if watch is None and stamp(path) != self.sources.get(path):
                return path
        with self._lock:
            self._apply_watch(watch)
            return "" if self._running_write_count else next(iter(self._read_changes()), "")

    def find_changed_source(self, watch: tuple[str, ...] | None) -> str:
        """Return a changed file that the server is guessed to have loaded; else ""."""
        return find_changed_path(self.sources) if watch is None else ""

    def record_startup_changes(self) -> None:
        """After the handshake, record the files that the process created, unless another's write may have."""
        with self._lock:
            changes = self._read_changes()
            if not changes:
                return
            signatures = self._write_lock_signatures
            self.overlapped_write = bool(find_changed_path(signatures)) or any(map(is_held, signatures))
            if not self.overlapped_write:
                self._record({path: changes.pop(path) for path in changes.keys() - self._signatures.keys()})
            self._startup_changes = changes

    def accept_repeated_startup_changes(self, previous: FileSnapshot) -> None:
        """Attribute the changes during this start to the server, if the `previous` start had changes too."""
        with self._lock:
            if previous._startup_changes:
                self._record(self._startup_changes)

    def accept_changes(self) -> None:
        with self._lock:
            self._directory_inodes = {path: get_inode(path) for path in self._directory_inodes}
            self.sources = read_source_signatures(self._spec)
            self._record(self._read_changes())

    def begin_write(self) -> None:
        with self._lock:
            self._running_write_count += 1
            self.has_served_write = True

    def end_write(self) -> None:
        with self._lock:
            self._running_write_count -= 1
            if changes := self._read_changes():
                self._written_paths.update(changes)
                self._record(changes)

    def has_stale_written_file(self) -> bool:
        """Return whether a file that the process has written was changed by something else since."""
        with self._lock:
            if self._running_write_count or not self._written_paths:
                return False
            return not self._written_paths.isdisjoint(self._read_changes())


# ---- Exit markers --------------------------------------------------------------------------------


class ExitMarkers:
    """An empty file for each process of an entry that is exiting, and may still save files or hold a port.

    A command exits without waiting for its server, so the entry's next start waits instead.
    """

    def __init__(self, spec: ServerSpec) -> None:
        self._directory = os.path.join(list_storage_directories(spec.environ, "state")[0], "exiting")
        self._prefix = os.path.join(self._directory, f"{spec.get_entry_id()}-")

    def add(self, group_id: int) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(self._directory, 0o700, exist_ok=True)
            open_private(f"{self._prefix}{group_id}", "wb").close()

    def remove(self, group_id: int) -> None:
        remove_file(f"{self._prefix}{group_id}")

    def wait_for_exits(self, context: Context) -> None:
        for path in list_directory(self._directory):
            with contextlib.suppress(OSError, ValueError):
                remaining = os.path.getmtime(path) + SIGTERM_DELAY + SIGKILL_DELAY + 1 - time.time()
                if remaining < 0:
                    remove_file(path)
                elif path.startswith(self._prefix):
                    self._wait_for_exit(int(path.removeprefix(self._prefix)), remaining, context)

    def _wait_for_exit(self, group_id: int, timeout: float, context: Context) -> None:
        timeout = min(timeout, SIGTERM_DELAY + SIGKILL_DELAY + 1)  # the file system's clock may be ahead
        wait_until(lambda: context.cancel.is_set() or not is_process_group_running(group_id), timeout)
        context.check()


# ==================================================================================================
# 11. Transports
# ==================================================================================================
# A transport reports what happened to a message, and decides nothing. Its own threads read (one for
# a child's stdout and one for its stderr; one for each HTTP request), and hand each message to the
# channel through `deliver`. An `Exchange` is settled once, by whichever thread learns its fate; the
# thread that sent it alone empties its inbox. `_reading` may be held while `_writing` is taken, and
# never the reverse.


class HttpRefusal(Unreachable):
    """An HTTP status of 3xx or 4xx. Only some of them prove that the request was not handled."""

    def __init__(self, message: str, status: int = 0, wait: float | None = None, fix: str = "") -> None:
        super().__init__(message, fix=fix)
        self.status = status
        self.wait = wait  # seconds after which the server wants it sent again


class SessionExpired(Unreachable):
    """The session was over before the request came, so a new session may send it."""


class HttpFailure(OutcomeUnknown):
    """An HTTP answer that is neither a refusal nor MCP, such as a 5xx."""

    def __init__(self, message: str, status: int, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


def get_transient_delay(error: object) -> float | None:
    """Return the seconds that the server asks to wait after a failure that may pass; None for any other."""
    if isinstance(error, TransientFailure) or (isinstance(error, HttpFailure) and error.status in (502, 503, 504)):
        return error.retry_after
    return 0 if isinstance(error, ConnectionReset) else None


MAX_TRANSIENT_RETRIES = 6


def get_backoff(retry_count: int, first_delay: float) -> float:
    """Return the delay after `retry_count` retries. The first retry has none, since a connection may be stale."""
    return first_delay * 2.0 ** (retry_count - 1) if retry_count else 0


class EmptyStream(ConnectionLost):
    """A request's stream came to an orderly end without its answer."""


class FirewallBlocked(HttpRefusal):
    """A firewall has answered in the server's place."""


class Exchange:
    """One message on its way out, and the inbox for all that comes back about it."""

    def __init__(self, message: Json, timeout: float, headers: Mapping[str, str] | None = None) -> None:
        self.message = message
        self.headers = headers
        self.timeout = timeout  # for making an HTTP connection
        self.data = encode_message(message)
        self.method: str = message.get("method", "")
        self.id: int | None = message.get("id") if self.method else None
        self.inbox: queue.SimpleQueue[Json | McpcError] = queue.SimpleQueue()
        self.abort_handle: AbortHandle | None = None
        self.reply: Reply | None = None
        self.outcome: Json | McpcError | None = None
        self.is_settled = False
        self.wants_notifications = False  # its waiter wants the server's log too
        self.granted: Json | None = None  # what a subscription was promised
        self.questions: set[object] = set()  # the ids of those that the server has put and is waiting on
        self.rival_cancelled_at = -math.inf  # when a call was cancelled to which its latest question may belong
        self.heard_at = time.monotonic()
        self.progress: Json = {}  # the latest
        self.uncorrelated_error = ""  # the latest error without a usable id that arrived while it was in flight
        self._blocks = 0

    def settle(self, outcome: Json | McpcError) -> None:
        if not self.is_settled:
            self.outcome = outcome
            self.is_settled = True
            self.inbox.put(outcome)

    def note_download(self) -> None:
        """A download is no silence, but keep-alive comments are."""
        if self.reply and self.reply.received // CHUNK > self._blocks:
            self._blocks = self.reply.received // CHUNK
            self.heard_at = time.monotonic()

    def has_unread_outcome(self) -> bool:
        return self.is_settled and not self.inbox.empty()


class Transport:
    """Carries messages to one server. `send` never blocks on it.

    Incoming messages go to `deliver`, with the exchange on whose stream they came if there is one.
    A message that expects no answer is settled with `{}` once it is out.
    """

    kind = ""

    def __init__(self, spec: ServerSpec) -> None:
        self.spec = spec
        self.url = ""
        self.pid: int | None = None
        self.version = ""  # as agreed
        self.ended = ""  # why it can carry no new request
        self.silenced = ""  # why the server cannot speak first, while that is so
        self.is_in_doubt = False  # the server may have forgotten the session
        self.ping_reset_count = 0  # of consecutive pings that failed with a connection reset
        self.transient_delay: float | None = None  # from the latest failure that may pass
        self.snapshot: FileSnapshot | None = None  # of the files that a local server's process has loaded
        # The channel sets these three: see its `_deliver`, `_broke` and `_rejected`.
        self.deliver: Callable[[Json, Exchange | None], object] = ignore
        self.broke: Callable[[McpcError], object] = ignore
        self.rejected: Callable[[int | None, McpcError, bool], bool] = lambda key, error, is_last_chance: False

    @property
    def is_legacy(self) -> bool:
        return self.version not in ("", MODERN)

    def start(self, ctx: Context) -> None:
        """Open it, once `deliver` and `broke` are set."""

    def send(self, exchange: Exchange) -> None:
        raise NotImplementedError

    def take(self, exchange: Exchange, seconds: float) -> Json | McpcError | None:
        """The next thing in an exchange's inbox, if it comes in time."""
        return next_in(exchange.inbox, seconds)

    def listen(self) -> None:
        """Make sure that the server has a way to speak first."""

    def is_up(self) -> bool:
        return not self.ended

    def has_exited(self) -> bool:
        """Return whether the server is known to work on no request of this transport any more."""
        return bool(self.ended)

    def can_hold_state(self) -> bool:
        """Return whether the server has a process or a session for this client alone."""
        return True

    def has_read(self, size: int) -> bool:
        """Whether a local server is known to have taken the first `size` bytes from its stdin."""
        return False

    def diagnosis(self) -> str:
        """The server's last words outside the protocol, as indented lines."""
        return ""

    def close(self, wait: bool) -> None:
        raise NotImplementedError

    def _break(self, error: McpcError) -> None:
        self.ended = self.ended or error.message.partition("\n")[0]
        self.broke(error)


# ---- stdio ---------------------------------------------------------------------------------------


class ServerOutput:
    """The first and the last of what a server has printed outside the protocol."""

    def __init__(self) -> None:
        self._head = b""
        self._tail = b""
        self._has_gap = False
        self._lock = threading.Lock()

    def add(self, chunk: bytes) -> None:
        with self._lock:
            room = CHUNK // 8 - len(self._head)
            self._head += chunk[:room]
            self._tail += chunk[room:]
            self._has_gap |= len(self._tail) > CHUNK // 4
            self._tail = self._tail[-CHUNK // 4 :]

    def excerpt(self, first: int, secrets: Iterable[tuple[str, str]], open_line: bytes = b"") -> str:
        """The `first` lines and the last ten, indented."""
        with self._lock:
            head = self._head
            tail = self._tail
            if self._has_gap:  # no half of a secret may be left at its edges
                head = head.rpartition(b"\n")[0] or head[:1000]
                tail = b"\n" + (tail.partition(b"\n")[2] or b"...")
        text = (head + tail + b"\n" + open_line).decode(errors="replace")
        ansi_escape = r"\x1b\[[0-9;?]*[A-Za-z]"
        plain = re.sub(ansi_escape, "", text)
        lines = [line.rstrip() for line in mask(plain, secrets).splitlines() if line.strip()]
        if len(lines) > 10:  # Node puts the cause first and a long stack after it
            lines = [line for line in lines if not re.match(r"\s+at ", line)]
        if len(lines) > first + 10:
            lines = [*lines[:first], "…", *lines[-10:]] if first else lines[-10:]
        return "".join(f"\n  | {truncate_keeping_urls(line, 300)}" for line in lines)


class StdioTransport(Transport):
    """A child process that reads and writes one message a line.

    On Unix a lone caller reads its own answer, since a hand-over between threads would cost more
    than the call. A thread reads between calls, and while callers overlap.
    """

    kind = "stdio"

    def __init__(self, spec: ServerSpec, reaper: Reaper | None) -> None:
        super().__init__(spec)
        self._reaper = reaper
        self._output = ServerOutput()
        self._sent = 0  # bytes
        self._has_spoken = False  # of JSON-RPC, outside a message
        self._misframing: tuple[str, float, int | None] | None = None  # what it is, since when, and for which request
        self._backlog: collections.deque[memoryview] = collections.deque()  # that a full pipe has not taken
        self._writing = threading.Lock()
        self._reading = threading.Lock()
        self._lines = Lines(is_limited=False)
        self._oversized = b""  # the start of a line past the limit, whose rest is being dropped
        self._dropped = 0  # bytes of that line
        self._is_reported = False  # to the call whose answer that line is
        self._is_drained = False  # its stdout has ended
        self._was_taken = False  # a caller has read lately, so the reader thread stands back
        self._followers: set[Exchange] = set()  # waiting while another reads
        self._wanted = threading.Event()  # wakes the reader thread

    def start(self, ctx: Context) -> None:
        spec = self.spec
        env = self.spec.child_env()
        self._misframing_seconds = ctx.timers.misframing
        if not os.path.isdir(spec.cwd):
            raise Unreachable(f"its folder {spec.cwd} does not exist", fix="correct its cwd")
        program = find_program(spec.argv[0], env, spec.cwd)
        if not program:
            raise Unreachable(
                f"cannot find the program {spec.argv[0]}", fix="install it, or give the full path of an executable file"
            )
        self._exit_markers = ExitMarkers(spec)
        self._exit_markers.wait_for_exits(ctx)
        self.snapshot = FileSnapshot(spec)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        try:
            argv = [program, *spec.argv[1:]]
            settings = {"cwd": spec.cwd, "umask": spec.umask, "limits": spec.limits}
            self._tree = ProcessTree(argv, env, self._reaper, **settings, **pipes)
        except (OSError, ValueError) as error:
            raise Unreachable(f"cannot start {spec.argv[0]}: {describe_failure(error)}") from None
        process = self._tree.process
        assert process.stdin and process.stdout and process.stderr
        self._stdin = process.stdin
        self._stdout = process.stdout
        if sys.platform != "win32":
            os.set_blocking(self._stdin.fileno(), False)
        self._drain = spawn(self._drain_stderr, process.stderr)
        self._reader = spawn(self._read_between_calls)
        self.pid = process.pid  # last, since it tells `close` that all the rest is there

    def _drain_stderr(self, stream: IO[bytes]) -> None:
        with stream:
            while chunk := stream.read(CHUNK):
                self._output.add(chunk)

    def take(self, exchange: Exchange, seconds: float) -> Json | McpcError | None:
        inbox = exchange.inbox
        if WINDOWS or self._is_drained or not inbox.empty():
            return next_in(inbox, seconds)
        self._was_taken = True
        if not self._reading.acquire(blocking=False):
            return self._follow_reader(exchange, seconds)
        try:
            is_still_wanted = inbox.empty() and not self._is_drained  # the last reader may have brought it
            if is_still_wanted and is_ready(self._stdout, seconds):
                self._read_once()
        finally:
            self._reading.release()
        return None if inbox.empty() else inbox.get()

    def _follow_reader(self, exchange: Exchange, seconds: float) -> Json | McpcError | None:
        """Wait while another thread reads. If that is a caller, the reader thread takes over when it is done."""
        self._followers.add(exchange)
        self._wanted.set()
        try:
            return next_in(exchange.inbox, seconds)
        finally:
            self._followers.discard(exchange)

    def _read_between_calls(self) -> None:
        while not self._is_drained:
            self._wanted.clear()
            if self._was_taken and all(exchange.is_settled for exchange in list(self._followers)):
                self._was_taken = False
                self._wanted.wait(0.02)
            else:
                with self._reading:
                    if not self._is_drained:
                        self._read_once()

    def _read_once(self) -> None:
        try:
            chunk = self._stdout.read(CHUNK)
            for line in self._lines.feed(chunk or b"\n"):
                self._take_line(line)
            if partial := self._lines.partial:
                self._look_at_partial(partial, chunk)
            if chunk:
                return
            wait_until(self.has_exited, 0.5)
            self._report_exit()
        except Exception as error:
            self._break(as_error(error))
        self._is_drained = True
        self._lines = Lines()
        self._stdout.close()

    def _take_line(self, line: bytes | bytearray) -> None:
        head = self._oversized or bytes(line[:2000])
        tail = bytes(line[-200:])
        try:
            if self._oversized or len(line) > MAX_MESSAGE:
                raise LimitError(TOO_LARGE)
            messages = decode_messages(line)
        except LimitError as error:
            if not (self._oversized and self._is_reported):
                self.rejected(id_in_fragments(head, tail), OutcomeUnknown(f"it sent {error}"), True)
            self._oversized = b""
            self._dropped = 0
            return
        self._take_messages(messages)
        if not messages:
            self._take_noise(head)

    @staticmethod
    def _is_log(line: bytes) -> bool:
        """Whether a line quotes a request, or is a record of some other kind."""
        is_record = line.startswith(b"{") and line.endswith(b"}") and b"jsonrpc" not in line
        return is_record or b'"method"' in line

    def _take_noise(self, line: bytes) -> None:
        """Note what looks like an answer in another framing. It may be only a log, with the real one to follow."""
        plain = line.replace(b"\0", b"")
        if not self.version:  # before the handshake, it may say why there will be none
            self._output.add(line + (b"\n" if len(line) < 2000 else "…\n".encode()))
        elif self._is_log(plain.strip()):
            return
        self._has_spoken |= b"jsonrpc" in plain
        if re.match(rb"(?i)content-length: *\d+\s*$", line):
            framing = "it frames its messages with Content-Length, as in LSP, and MCP has one a line"
        elif self._has_spoken and re.search(rb"""["'](result|error)["']\s*:""", plain):
            framing = "it does not write its messages as JSON in UTF-8, each alone on one line"
        else:
            return
        id_field = re.search(rb"""["']id["']\s*:\s*(\d{1,18})\b""", plain)
        key = int(id_field[1]) if id_field else None
        self._misframing = self._misframing or (framing, time.monotonic(), key)

    def _report_misframing(self, framing: str, key: int | None) -> None:
        self._misframing = None
        if self.version:
            self.rejected(key, OutcomeUnknown(framing), False)
        else:
            self._break(Unreachable(framing + self.diagnosis()))

    def _take_messages(self, messages: list[Json]) -> None:
        for message in messages:
            self._misframing = None
            self._has_spoken = False
            self.deliver(message, None)

    def _look_at_partial(self, partial: bytearray, chunk: bytes) -> None:
        """Deal with a line that is still open: one past the limit, or a whole message that lacks its newline."""
        limit = MIB if self._oversized else MAX_MESSAGE
        if len(partial) > limit:
            if not self._oversized:
                self._oversized = bytes(partial[:2000])
                error = OutcomeUnknown(f"it sent {TOO_LARGE}")
                self._is_reported = self.rejected(id_in_fragments(self._oversized, b""), error, False)
            self._dropped += len(partial)
            self._lines.partial = partial[-200:]
            if self._dropped > 2 * MAX_MESSAGE:
                raise OutcomeUnknown("it sent a line that does not end")
            return
        may_be_whole = chunk.rstrip().endswith(b"}") or not self.version
        if not self._oversized and may_be_whole and self._has_paused(len(partial)):
            self._take_messages(take_whole_messages(partial))
            if not self.version and re.search(rb"jsonrpc.*\}\W{0,2}$", partial[:CHUNK]):
                self._take_noise(bytes(partial[:2000]))

    def _has_paused(self, size: int) -> bool:
        """The more it would cost to try a line that proves unfinished, the longer the pause must be."""
        if WINDOWS:
            return size < CHUNK
        pause = 0.01 if size < MIB else 1
        return not is_ready(self._stdout, pause)

    def _report_exit(self) -> None:
        code = self._tree.process.poll()
        self._drain.join(2 * TICK)
        if code is None:
            fate = "closed its output"
        elif code < 0:
            fate = f"was killed by signal {-code}"
        else:
            fate = f"exited with code {code}"
        self._break(ConnectionLost(f"the server {fate}{self.diagnosis()}"))

    def is_up(self) -> bool:
        if misframing := self._misframing:
            framing, since, key = misframing
            if time.monotonic() > since + self._misframing_seconds and not self.ended:
                self._report_misframing(framing, key)
        if self.ended:
            return False
        code = self._tree.process.poll()
        if code is not None:
            # A child may hold the output open. After a clean exit, that child may be the server.
            self._reader.join(3 * TICK if code else 0.01)
            if code and not self.ended:
                self._report_exit()
        return not self.ended

    def has_exited(self) -> bool:
        return self._tree.process.poll() is not None

    def diagnosis(self) -> str:
        if self.version:
            return self._output.excerpt(0, self.spec.all_secrets())
        return self._output.excerpt(5, self.spec.all_secrets(), bytes(self._lines.partial[:2000]))

    def has_read(self, size: int) -> bool:
        if sys.platform != "linux":  # elsewhere the writing end of a pipe cannot tell
            return False
        import fcntl
        import termios

        with contextlib.suppress(OSError, ValueError):
            unread = int.from_bytes(fcntl.ioctl(self._stdin, termios.FIONREAD, bytes(4)), sys.byteorder)
            return self._sent - unread >= size
        return False

    def send(self, exchange: Exchange) -> None:
        rest = memoryview(exchange.data)
        with self._writing:
            self._sent += len(rest)
            if not self._backlog and not WINDOWS:
                rest = self._write(rest)
            if rest:
                self._backlog.append(rest)
                if len(self._backlog) == 1:
                    spawn(self._flush)
        if exchange.id is None:
            exchange.settle({})

    def _write(self, data: memoryview) -> memoryview:
        try:
            written = self._stdin.write(data) or 0  # None if the pipe is full
            return data[written:]
        except (OSError, ValueError):  # the reader reports why
            return data[:0]

    def _flush(self) -> None:
        """Write what a full pipe would not take, so that a deaf server blocks no caller."""
        while True:
            rest = self._backlog[0]
            while rest := self._write(rest):
                if sys.platform != "win32":
                    with contextlib.suppress(OSError, ValueError):  # it has been closed
                        is_ready(self._stdin, TICK, to_write=True)
            with self._writing:
                self._backlog.popleft()
                if not self._backlog:
                    return

    def close(self, wait: bool) -> None:
        if self.pid is None:
            return
        if self.snapshot and self.snapshot.has_stale_written_file():
            self._tree.kill()  # its exit handler could overwrite the newer content
        if WINDOWS and not wait_until(lambda: not self._backlog, 0.5):
            self._tree.stop()  # there a pipe cannot be closed under a blocked write
        self._exit_markers.add(self.pid)
        with self._writing, contextlib.suppress(OSError):
            self._stdin.close()
        if wait:
            self._tree.stop(SIGTERM_DELAY, SIGKILL_DELAY)
            self._exit_markers.remove(self.pid)
            self._wanted.set()
            self._reader.join(3 * TICK)
        else:
            self._tree.abandon()


# ---- Streamable HTTP and HTTP+SSE ----------------------------------------------------------------


def is_unknown_session(status: int, body: bytearray) -> bool:
    """The spec says 404. The official SDKs send a 400 with one of two codes, and with no request's id."""
    if status != 400:
        return status == 404
    try:
        messages = decode_messages(bytes(body))
    except LimitError:
        return False
    if not messages:
        return False
    names_no_request = messages[0].get("id") in (None, "server-error")
    return names_no_request and dig(messages[0], "error", "code") in (-32000, -32600)


class WebTransport(Transport):
    """What the two HTTP transports share: credentials, and the meaning of a status."""

    def __init__(self, spec: ServerSpec, url: str, http: Http, auth: Authorizer) -> None:
        super().__init__(spec)
        self.url = url
        self._http = http
        self._auth = auth
        self._origin = Origin.of(url)
        self._session: tuple[Origin, str] | None = None
        self._stream = AbortHandle()  # of the GET on which the server speaks first
        self._closed = threading.Event()
        self.refresh_secrets: Callable[[ServerSpec, Context], object] = ignore  # true if `spec` now has newer ones

    def _open(
        self,
        method: str,
        url: str,
        abort_handle: AbortHandle,
        timeout: float,
        extra: Mapping[str, str],
        body: bytes | None = None,
    ) -> Reply:
        """One request. Raises if the answer is about credentials."""
        token = self._auth.token()
        spec = self.spec

        def headers(origin: Origin) -> dict[str, str]:
            sent = dict(spec.headers) if origin == self._origin else {}
            if token and origin == self._origin:
                sent["Authorization"] = f"Bearer {token}"
            if self._session and origin == self._session[0]:
                sent["Mcp-Session-Id"] = self._session[1]
            if self.version:
                sent["MCP-Protocol-Version"] = self.version
            sent["Accept"] = "text/event-stream" if method == "GET" else "application/json, text/event-stream"
            if body:
                sent["Content-Type"] = "application/json"
            return {**sent, **extra}

        reply = self._http.open(method, url, headers, body, timeout=timeout, abort_handle=abort_handle)
        if reply.status not in (401, 403) and not firewall_block(reply, b""):
            return reply
        with reply:
            raise self._refusal(reply, spec, token)

    def _refusal(self, reply: Reply, spec: ServerSpec, token: str) -> McpcError:
        names = ("WWW-Authenticate", "x-amzn-remapped-www-authenticate")  # as AWS's API Gateway renames it
        values = []
        for name in names:
            values += reply.headers.get_all(name, [])
        challenge = Challenge(spec, self.url, ", ".join(values), token)
        elsewhere = Origin.of(reply.url)
        if elsewhere != self._origin:
            cause = f"it redirects to {elsewhere}, which answers {reply}"
            return LoginRequired(cause, fix="credentials do not follow; use that address itself")
        challenge.may_mean_lost_session = reply.status == 401 and bool(self._session) and not token
        if self.spec.oauth and (reply.status == 401 or challenge.wants_scope):
            return challenge
        body = reply.body(CHUNK)
        if block := firewall_block(reply, body):
            return FirewallBlocked(block, 403, fix="ask its operator to let mcpc in, or try from another network")
        cause = f"access was refused: {self._excerpt(reply, body)}"
        fix = "check its headers" if self.spec.headers else ""
        if not (self.spec.has_commands() or challenge.may_mean_lost_session):
            return LoginRequired(cause, fix=fix)
        challenge.allows_login = False  # but a newer secret or a new session may satisfy it
        challenge.message = cause
        challenge.fix = fix
        return challenge

    def _excerpt(self, reply: Reply, body: bytearray) -> str:
        text = mask(body[:CHUNK].decode(errors="replace"), (*self.spec.secrets, *self._auth.secrets()))
        if text.lstrip().startswith("<"):
            title = re.search(r"(?is)<title>([^<]*)", text)
            text = f"a web page titled {title[1]}" if title else "a web page"
        return f"{reply} ({truncate_keeping_urls(one_line(text, CHUNK), 160)})" if text.strip() else str(reply)

    def _failure(self, reply: Reply, body: bytearray) -> McpcError:
        """The meaning of an HTTP answer that holds no JSON-RPC answer."""
        text = self._excerpt(reply, body)
        if reply.status == 429:
            return HttpRefusal(text, 429, retry_after(reply.headers.get("Retry-After", "")))
        has_session = self._session and self.is_legacy
        if has_session and is_unknown_session(reply.status, body):
            self.ended = "the server had dropped its session"
            return SessionExpired(self.ended)
        if 300 <= reply.status < 500 and reply.status != 408:
            return HttpRefusal(text, reply.status)
        header = reply.headers.get("Retry-After")
        return HttpFailure(f"no MCP answer came, but {text}", reply.status, retry_after(header) if header else 0)

    def send(self, exchange: Exchange) -> None:
        exchange.abort_handle = AbortHandle()
        spawn(self._carry, exchange, exchange.abort_handle)

    def _carry(self, exchange: Exchange, abort_handle: AbortHandle) -> None:
        try:
            self._post(exchange, abort_handle)
        except LimitError as error:
            exchange.settle(OutcomeUnknown(f"it sent {error}"))
        except Exception as error:
            if (delay := get_transient_delay(error)) is not None:
                self.transient_delay = delay
            exchange.settle(as_error(error))

    def _post(self, exchange: Exchange, abort_handle: AbortHandle) -> None:
        raise NotImplementedError

    def close(self, wait: bool) -> None:
        self._closed.set()
        self._stream.abort()


class HttpTransport(WebTransport):
    """Streamable HTTP: a POST for each message, answered with JSON or with events."""

    kind = "http"

    def __init__(self, spec: ServerSpec, url: str, http: Http, auth: Authorizer) -> None:
        super().__init__(spec, url, http, auth)
        self._post_url = url
        self._listening: threading.Event | None = None
        self._has_streamed = False  # the GET on which the server speaks first has worked

    def start(self, ctx: Context) -> None:
        self._context = ctx.in_background()

    def can_hold_state(self) -> bool:
        return bool(self._session)

    def _post(self, exchange: Exchange, abort_handle: AbortHandle) -> None:
        extra = exchange.headers or {}
        if exchange.method == "initialize":
            self._session = None  # that of an offer which was refused
        with self._open("POST", self._post_url, abort_handle, exchange.timeout, extra, exchange.data) as reply:
            origin = Origin.of(reply.url)
            exchange.reply = reply
            accepted = 200 <= reply.status < 300
            if accepted and origin == self._origin:
                self._post_url = reply.url  # saves the next request a redirect
            session = reply.headers.get("Mcp-Session-Id")
            if accepted and session and exchange.method == "initialize":
                self._session = origin, session.strip()
            if accepted and exchange.id is None:
                self._discard_body(reply)
                conclude = functools.partial(exchange.settle, {})
            elif accepted and reply.is_stream:
                events = SseReader()
                broke = self._follow(reply, events, exchange)
                conclude = functools.partial(self._resume, exchange, abort_handle, events, broke)
            else:
                at_most = None if accepted else MIB
                conclude = functools.partial(self._answer, reply, reply.body(at_most), exchange)
        conclude()  # only now, so that the next request finds the connection free

    @staticmethod
    def _discard_body(reply: Reply) -> None:
        """Read a body that will soon end, so that its connection can be kept."""
        if reply.status == 204 or reply.headers.get("Content-Length") or not reply.is_stream:
            reply.sock.settimeout(TICK)
            with contextlib.suppress(ConnectionLost):
                reply.body(CHUNK)

    def _answer(self, reply: Reply, body: bytearray, exchange: Exchange) -> None:
        start = body[:CHUNK]
        if reply.status >= 300:
            messages = [self._error_answer(reply, body, exchange)]
        elif re.match(rb"\s*(?:event|data|id|retry|):", start):  # events under another type
            messages = [item for kind, item in SseReader().messages([bytes(body)]) if kind == "message"]
        else:
            messages = decode_messages(body)
        for message in messages:
            self.deliver(message, exchange)
        if exchange.is_settled:
            return
        is_deferred = reply.status == 202 or not start.strip()
        if not (is_deferred and self._await_elsewhere(exchange)):
            raise self._failure(reply, start)

    def _error_answer(self, reply: Reply, body: bytearray, exchange: Exchange) -> Json:
        """The JSON-RPC answer that came with a bad status, which may be the tool's own. Else raises that status."""
        failure = self._failure(reply, body[:CHUNK])
        is_unheard = reply.status == 429 or isinstance(failure, SessionExpired)
        is_poll = reply.status >= 500 and exchange.method in ("tasks/get", "tasks/update")
        is_passing = is_poll or (get_transient_delay(failure) is not None and exchange.method != "tools/call")
        if is_unheard or is_passing or exchange.id is None:
            raise failure
        for message in decode_messages(body):
            code = dig(message, "error", "code")
            is_modern_refusal = code in (HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION)
            if is_modern_refusal or own_id(message.get("id")) == exchange.id:
                return {**message, "id": exchange.id}
        raise failure

    def _await_elsewhere(self, exchange: Exchange) -> bool:
        """Some servers answer on the stream of the GET. Wait while that is open; false if no answer came."""
        if self.version == MODERN or exchange.method == "server/discover":
            return False
        if not self._listening:
            self._open_stream()
            if not self.silenced and exchange.method.endswith("/list"):  # its answer may have had nowhere to go
                if not wait_until(lambda: exchange.is_settled, 0.5):
                    raise ConnectionLost("it answers on another stream, which was not open yet")
        while not (exchange.is_settled or self.silenced):
            if self._closed.wait(TICK / 5):
                break
        return exchange.is_settled

    def _follow(self, reply: Reply, events: SseReader, exchange: Exchange | None) -> McpcError | None:
        """Deliver a stream's messages until it ends. Gives the error if it broke."""
        events.restart()
        end = math.inf
        try:
            for kind, item in events.messages(reply.chunks()):
                if kind == "message":
                    self.deliver(item, exchange)
                elif kind == "endpoint" and not self.version:
                    raise HttpRefusal("it speaks HTTP+SSE", 405)
                elif exchange and exchange.is_settled:  # if it ends soon, the connection is kept
                    end = min(end, time.monotonic() + 1)
                    with contextlib.suppress(OSError):  # a body's last byte can close the socket
                        reply.sock.settimeout(1)
                    if time.monotonic() > end:
                        break
        except ConnectionLost as error:
            return error
        return None

    def _resume(
        self, exchange: Exchange, abort_handle: AbortHandle, events: SseReader, broke: McpcError | None
    ) -> None:
        """Pick a legacy stream up where it stopped. The request is not sent again."""
        while not exchange.is_settled and not abort_handle.is_aborted:
            lost = broke or EmptyStream("the stream ended before the answer")
            seen = events.last_id
            if not seen and not broke and self._await_elsewhere(exchange):
                return
            if not seen or not self.is_legacy:
                raise lost
            pause = 0.5
            if events.retry is not None:
                pause = min(max(events.retry, 0.02), MAX_CALL_SECONDS)
            self._closed.wait(pause)
            try:
                with self._get_stream(seen, abort_handle, exchange.timeout) as reply:
                    broke = self._follow(reply, events, exchange)
            except McpcError:  # whatever it says of the GET, the request may have run
                raise lost from None

    def _try_get_stream(self, last_event_id: str, abort_handle: AbortHandle, timeout: float) -> Reply:
        self._auth.renew_if_due(self._http, self._context)
        headers = {"Last-Event-ID": last_event_id} if last_event_id else {}
        reply = self._open("GET", self._post_url, abort_handle, timeout, headers)
        if reply.status == 200 and reply.is_stream:
            return reply
        with reply:
            body = reply.body(CHUNK)
            if (self._has_streamed and abort_handle is self._stream) or reply.status >= 429:
                raise self._failure(reply, body)  # which notices a dropped session
            raise HttpRefusal(str(reply), reply.status)  # a 404 to the first GET means only that there is no stream

    def _get_stream(self, last_event_id: str, abort_handle: AbortHandle, timeout: float) -> Reply:
        """Open an event stream. A GET is safe to repeat: after a token renewal, and after a transient failure."""
        deadline = time.monotonic() + timeout
        login_steps: set[str] = set()
        retry_count = 0
        while True:
            try:
                return self._try_get_stream(last_event_id, abort_handle, timeout)
            except Challenge as challenge:
                if not self._renew_credentials(challenge, login_steps):
                    raise
            except McpcError as error:
                delay = error.wait if isinstance(error, HttpRefusal) else get_transient_delay(error)
                if type(error) is Unreachable and not abort_handle.is_aborted:  # a proxy may be restarting
                    delay = 0
                if delay is None or retry_count == MAX_TRANSIENT_RETRIES:
                    raise
                delay = max(delay, get_backoff(retry_count, self._context.timers.backoff))
                if time.monotonic() + delay > deadline or self._closed.wait(delay):
                    raise
                retry_count += 1

    def _renew_credentials(self, challenge: Challenge, login_steps: set[str]) -> bool:
        """Rerun the secret commands or refresh the token, each once. Return whether to repeat the GET."""
        if self.spec.has_commands() and "commands" not in login_steps:
            login_steps.add("commands")
            if self.refresh_secrets(challenge.spec, self._context):
                return True
        if not (challenge.allows_login and challenge.token) or challenge.wants_scope:
            return False
        return self._auth.recover(challenge, self._http, self._context, login_steps)

    def listen(self) -> None:
        if self.is_legacy and not self._listening:
            self._open_stream()

    def _open_stream(self) -> None:
        self._listening = threading.Event()
        spawn(self._keep_listening, self._listening)
        self._listening.wait(self._context.timers.stream)  # some servers hold the headers back until the first event

    def _keep_listening(self, opened: threading.Event) -> None:
        events = SseReader()
        pause = 0.25
        while not self.ended:
            began = time.monotonic()
            quietly = contextlib.suppress(McpcError, LimitError)
            with quietly, self._get_stream(events.last_id, self._stream, DEFAULT_TIMEOUT) as reply:
                self._has_streamed = True
                self.silenced = ""
                opened.set()
                self._follow(reply, events, None)
            has_worked = self._has_streamed
            self.silenced = "its event stream ended; reconnecting" if has_worked else "it offers no event stream"
            self.is_in_doubt |= has_worked
            opened.set()
            has_lasted = time.monotonic() - began > 10
            pause = 0.5 if has_lasted else min(pause * 2, 30)
            asked_pause = min(events.retry or 0, 60)
            if not has_worked or self._closed.wait(max(pause, asked_pause)):
                return

    def close(self, wait: bool) -> None:
        def end_session() -> None:
            quietly = contextlib.suppress(McpcError, LimitError)
            with quietly, self._open("DELETE", self._post_url, abort_handle, 1, {}) as reply:
                reply.body(CHUNK)

        super().close(wait)
        if self._session:
            abort_handle = AbortHandle()
            spawn(end_session).join(1)
            abort_handle.abort()


def endpoint_of(stream: str, named: str) -> str:
    """The address for POSTs, which never leaves the origin of the stream."""
    endpoint = urllib.parse.urljoin(stream, named)
    origin = Origin.of(endpoint)
    own = Origin.of(stream)
    if origin.host != own.host and is_loopback(endpoint):  # as the server sees itself, behind a proxy
        return urllib.parse.urlsplit(endpoint)._replace(scheme=own.scheme, netloc=str(own)).geturl()
    if origin != own:
        raise Unreachable(f"refused its endpoint on another origin, {origin}")
    return endpoint


class SseTransport(WebTransport):
    """The old HTTP+SSE: one GET brings every message, and names the address for POSTs."""

    kind = "sse"

    def start(self, ctx: Context) -> None:
        timeout = ctx.silence
        opening = Exchange({}, timeout)
        spawn(self._read, opening)
        end = min(time.monotonic() + timeout, ctx.deadline)
        while (outcome := self.take(opening, TICK)) is None:
            ctx.check()
            if time.monotonic() > end:
                raise Timeout("its event stream named no endpoint in time")
        if isinstance(outcome, McpcError):
            raise outcome
        self._endpoint: str = outcome["endpoint"]

    def _read(self, opening: Exchange) -> None:
        failure: McpcError = ConnectionLost("the server closed its event stream")
        events = SseReader()
        try:
            with self._open("GET", self.url, self._stream, opening.timeout, {}) as reply:
                if reply.status != 200 or not reply.is_stream:
                    raise self._failure(reply, reply.body(1000))
                for kind, item in events.messages(reply.chunks()):
                    if kind == "message":
                        self.deliver(item, None)
                    elif kind == "endpoint":
                        opening.settle({"endpoint": endpoint_of(reply.url, item)})
        except ValueError as error:
            failure = OutcomeUnknown(f"it sent {error}")
        except Exception as error:
            failure = as_error(error)
        if opening.is_settled:
            self._break(failure if isinstance(failure, OutcomeUnknown) else ConnectionLost(failure.message))
        opening.settle(failure)

    def _post(self, exchange: Exchange, abort_handle: AbortHandle) -> None:
        with self._open("POST", self._endpoint, abort_handle, exchange.timeout, {}, exchange.data) as reply:
            at_most = CHUNK if reply.status >= 300 or reply.is_stream else None
            body = reply.body(at_most)
        if reply.status == 404 and exchange.method == "initialize" and self._add_mount():
            return self._post(exchange, abort_handle)
        if reply.status >= 300:
            raise self._failure(reply, body)
        for message in decode_messages(body):  # some servers answer here, and not on the stream
            self.deliver(message, exchange)
        if exchange.id is None:
            exchange.settle({})

    def _add_mount(self) -> bool:
        """A server that is mounted under a path often leaves it out of its endpoint. False if it has not."""
        mount = urllib.parse.urlsplit(self.url).path.rstrip("/").rpartition("/")[0]
        parts = urllib.parse.urlsplit(self._endpoint)
        if parts.path.startswith(mount + "/"):
            return False
        self._endpoint = parts._replace(path=mount + parts.path).geturl()
        return True


# ==================================================================================================
# 12. Connections
# ==================================================================================================

_INTERACTIVE = ("tools/call", "prompts/get", "resources/read", "tasks/result")  # these may bring questions
# Only the arrival of their result matters, and servers send null, true or "pong" for it.
_METHODS_WITHOUT_RESULT = "ping logging/setLevel resources/subscribe resources/unsubscribe tasks/update".split()


# ---- Channels and the handshake ------------------------------------------------------------------


class Abandoned(NamedTuple):
    """A request that was cancelled, and with which the server may still be busy."""

    label: str
    at: float


def request_label(method: str, params: Json) -> str:
    return one_line(as_text(params.get(_NAME_FIELDS.get(method, ""))) or method, 80)


class Cancellations:
    """The requests on one channel that were cancelled. Any thread may call it."""

    def __init__(self) -> None:
        self._abandoned: dict[int, Abandoned] = {}  # until the server answers this or a later request
        self._may_ask: dict[object, float] = {}  # when each was cancelled that may yet put a question
        self._lock = threading.Lock()

    def add(self, exchange: Exchange) -> None:
        now = time.monotonic()
        with self._lock:
            if exchange.method in _INTERACTIVE and not exchange.questions:
                self._may_ask[exchange.id] = now
            if len(self._may_ask) > 100:
                del self._may_ask[next(iter(self._may_ask))]
            if exchange.id and exchange.method != "subscriptions/listen":
                label = request_label(exchange.method, exchange.message["params"])
                self._abandoned[exchange.id] = Abandoned(label, now)

    def note_answer(self, request_id: object) -> None:
        if not (self._may_ask or self._abandoned):
            return
        with self._lock:
            self._may_ask.pop(request_id, None)
            answered = as_number(request_id, 0)
            self._abandoned = {number: x for number, x in self._abandoned.items() if number > answered}

    def note_server_is_free(self) -> None:
        with self._lock:
            self._abandoned.clear()

    def is_unanswered(self, request_id: object) -> bool:
        return request_id in self._may_ask

    def abandoned(self) -> list[Abandoned]:
        """Those since which the server has answered nothing, oldest first."""
        with self._lock:
            return list(self._abandoned.values())

    def latest_possible_asker(self) -> float:
        """When the last of them was cancelled to which a new question could belong."""
        with self._lock:
            return max(self._may_ask.values(), default=-math.inf)


def task_in(result: object) -> Json:
    """The task that a result announces, in either era; empty if it is an ordinary result."""
    return as_dict(result) if dig(result, "resultType") == "task" else as_dict(dig(result, "task"))


class QuestionRouter:
    """Gives each question of a legacy server to the call that it belongs to, which the question may not name."""

    def __init__(self, pending: Mapping[object, Exchange]) -> None:
        self._pending = pending
        self._early: dict[str, Json] = {}  # questions that came before their task's `tasks/result`
        self._lock = threading.Lock()

    def route(self, request: Json, origin: Exchange | None, cancelled_at: float) -> str:
        """Put a question in its call's inbox, or else say why not. `cancelled_at` is the latest cancellation."""
        task_id = as_text(dig(request, "params", "_meta", META + "related-task", "taskId"))
        with self._lock:
            calls = self._possible_askers(task_id)
            if task_id and not calls:
                self._early[task_id] = request
                return ""
            if not origin and len(calls) != 1:  # one caller's answers must never go to another's question
                return f"mcpc cannot tell which of {len(calls)} calls asks this; try later, or add --session NAME"
            asker = origin or calls[0]
            asker.questions.add(request["id"])
            is_guessed = not (origin or task_id)
            asker.rival_cancelled_at = cancelled_at if is_guessed else -math.inf
            asker.inbox.put(request)
        return ""

    def _possible_askers(self, task_id: str) -> list[Exchange]:
        calls = [x for x in list(self._pending.values()) if x.method in _INTERACTIVE and not x.is_settled]
        if task_id:
            calls = [x for x in calls if x.message["params"].get("taskId") == task_id]
        at_work = [x for x in calls if not x.questions]  # one that waits for an answer is not
        return at_work or calls

    def route_early(self, exchange: Exchange) -> None:
        """Give a `tasks/result` the question that its task has already asked."""
        task_id = as_text(exchange.message["params"].get("taskId"))
        with self._lock:
            if question := self._early.pop(task_id, None):
                exchange.questions.add(question["id"])
                exchange.inbox.put(question)


class Channel:
    """JSON-RPC over one transport: gives each request its own answer, progress and questions.

    Any thread may send. The transport's threads call `_deliver`, which only fills inboxes; each
    inbox is emptied by the one thread that waits for that exchange.
    """

    def __init__(self, transport: Transport, notified: Callable[[Json], object], redact: Callable[[str], str]) -> None:
        self.transport = transport
        self.spec = transport.spec
        self.info: Json = {}  # protocolVersion, serverInfo, capabilities, instructions
        self.tools_changed = False  # since the last page of tools came
        self.sends_logs = False  # a legacy server has been asked to
        self.gave_roots = False
        self.has_answered = False
        self.cancellations = Cancellations()
        self.unwanted_tasks: set[object] = set()  # cancelled requests whose answer may yet name a task
        self.on_end: Callable[[], object] = ignore
        self._notified = notified
        self._redact = redact
        self._ids = itertools.count(1)
        self._last_id = 0
        self._pending: dict[object, Exchange] = {}
        self._questions = QuestionRouter(self._pending)
        self.capabilities: Json = {"elicitation": {"form": {}, "url": {}}}
        if self.spec.roots:  # some servers put these in the place of their own allowed folders
            self.capabilities["roots"] = {}
        transport.deliver = self._deliver
        transport.broke = self._broke
        transport.rejected = self._rejected

    @property
    def is_modern(self) -> bool:
        return self.transport.version == MODERN

    def is_busy(self) -> bool:
        return bool(self._awaited())

    def _awaited(self) -> list[Exchange]:
        """The requests under way, less the subscriptions, which never end by themselves."""
        return [exchange for exchange in list(self._pending.values()) if exchange.method != "subscriptions/listen"]

    def offers(self, *capability: str) -> bool:
        return dig(self.info, "capabilities", *capability) not in (None, False)

    def _broke(self, error: McpcError) -> None:
        for exchange in list(self._pending.values()):
            exchange.settle(copy_error(error))
        self.on_end()

    def _rejected(self, key: int | None, error: McpcError, is_last_chance: bool) -> bool:
        """Fail the request whose answer is past a limit. False if it is too soon to tell which that is."""
        waiting = self._awaited()
        if key is None and len(waiting) > 1 and not is_last_chance:
            return False
        for exchange in waiting:
            if key in (None, exchange.id):
                exchange.settle(copy_error(error))
        return True

    def _deliver(self, message: Json, origin: Exchange | None) -> None:
        if "method" not in message:
            self._route_answer(message, origin)
        elif message.get("id") is None:
            self._route_notification(message, origin)
        elif not self.is_modern:  # where a server may not ask, and a client may not respond
            self._serve(message, origin)

    def _route_answer(self, message: Json, origin: Exchange | None) -> None:
        key = own_id(message.get("id"))
        self.cancellations.note_answer(key)
        if key in self.unwanted_tasks:
            if task := task_in(message.get("result")):
                spawn(self._cancel_late_task, key, task.get("taskId"))
            else:
                self.unwanted_tasks.discard(key)
        exchange = self._pending.get(key)
        if not exchange and message.get("error") is not None and not self._was_sent(key):
            exchange = origin or self._open_handshake() or self._attribute_error(message["error"])
        self.has_answered = True
        if exchange:
            if exchange.method == "tools/list" and "cursor" not in exchange.message["params"]:
                self.tools_changed = False
            exchange.settle(message)

    def _was_sent(self, request_id: object) -> bool:
        return isinstance(request_id, int) and 0 < request_id <= self._last_id

    def _attribute_error(self, error: object) -> Exchange | None:
        """Return the only request in flight for a parse error. Any other error may concern a notification."""
        waiting = [exchange for exchange in self._awaited() if not exchange.is_settled]
        if len(waiting) == 1 and dig(error, "code") == PARSE_ERROR:
            return waiting[0]
        for exchange in waiting:
            exchange.uncorrelated_error = server_error(error, self._redact).message
        return None

    def _open_handshake(self) -> Exchange | None:
        """The request that an error with no id must be about. After the handshake there is no telling."""
        if self.info:
            return None
        return next((exchange for exchange in list(self._pending.values()) if not exchange.is_settled), None)

    def _cancel_late_task(self, key: object, task_id: object) -> None:
        with contextlib.suppress(McpcError):
            self.request("tasks/cancel", {"taskId": task_id}, Context(threading.Event(), 1))
        self.unwanted_tasks.discard(key)

    def _route_notification(self, message: Json, origin: Exchange | None) -> None:
        method = message["method"]
        params = as_dict(message.get("params"))
        if method == "notifications/subscriptions/acknowledged":
            return self._note_grant(params, origin)
        if method == "notifications/cancelled" and self._note_withdrawal(params.get("requestId")):
            return None
        if method == "notifications/progress":
            token = own_id(params.get("progressToken"))
            readers = [x for x in list(self._pending.values()) if x.id == token]
        else:
            pending = [origin] if origin else list(self._pending.values())
            readers = [x for x in pending if x.wants_notifications]
            self.tools_changed |= method == "notifications/tools/list_changed"
            self._notified(message)
        for exchange in readers:
            if exchange.method != "subscriptions/listen" and exchange.inbox.qsize() < 1000:
                exchange.inbox.put(message)
        return None

    def _note_grant(self, params: Json, origin: Exchange | None) -> None:
        key = own_id(dig(params, "_meta", META + "subscriptionId"))
        exchange = origin or self._pending.get(as_number(key, 0))
        if exchange:
            exchange.granted = as_dict(params.get("notifications"))

    def _note_withdrawal(self, key: object) -> bool:
        """The server has given up a question of its own, or a subscription of ours. True for the latter."""
        if not isinstance(key, (str, int)):
            return False
        subscription = self._pending.get(own_id(key))
        if subscription and subscription.method == "subscriptions/listen":
            subscription.settle(ConnectionLost("it ended the subscription"))
            return True
        for exchange in list(self._pending.values()):
            exchange.questions.discard(key)
        return False

    def _serve(self, request: Json, origin: Exchange | None) -> None:
        """Answer a legacy server's request, or pass it to the caller whom it concerns."""
        method = request["method"]
        reply = {"jsonrpc": "2.0", "id": request["id"]}
        if method == "ping":
            reply["result"] = {}
        elif method == "roots/list":
            reply["result"] = {"roots": [{"uri": uri} for uri in self.spec.roots]}
            self.gave_roots = True
        elif method != "elicitation/create":
            reply = error_reply(request["id"], METHOD_NOT_FOUND, f"mcpc does not offer {method}")
        elif refusal := self._questions.route(request, origin, self.cancellations.latest_possible_asker()):
            reply = error_reply(request["id"], -32603, refusal)
        else:
            return
        with contextlib.suppress(UsageError):
            self.transport.send(Exchange(reply, DEFAULT_TIMEOUT))

    def _trace(self, ctx: Context, arrow: str, message: Json) -> None:
        if ctx.trace:
            ctx.trace(self._redact(f"{arrow} {to_json(message)}"))

    def prepare(
        self, method: str, params: Json, ctx: Context, headers: Mapping[str, str] | None = None, version: str = ""
    ) -> Exchange:
        """A request that is ready to `send`."""
        number = next(self._ids)
        self._last_id = max(self._last_id, number)
        meta: Json = {"progressToken": number} if method in _INTERACTIVE else {}
        if (version or self.transport.version) == MODERN:
            meta[META + "protocolVersion"] = MODERN
            meta[META + "clientCapabilities"] = {**self.capabilities, "extensions": {META + "tasks": {}}}
            meta[META + "clientInfo"] = CLIENT_INFO
            if ctx.log:
                meta[META + "logLevel"] = "debug"
            if self.transport.url:
                headers = {"MCP-Protocol-Version": MODERN, **routing_headers(method, params), **(headers or {})}
        if meta and "_meta" in params:
            meta = {**as_dict(params["_meta"]), **meta}
        if meta:
            params = {**params, "_meta": meta}
        message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        self._trace(ctx, ">", message)
        exchange = Exchange(message, ctx.silence, headers)
        exchange.wants_notifications = bool(ctx.log or ctx.trace)
        return exchange

    def send(self, exchange: Exchange) -> Exchange:
        """Send a prepared request. Whoever sends an exchange must `finish` it."""
        self._pending[exchange.id] = exchange
        if self.transport.ended:
            del self._pending[exchange.id]
            raise SessionExpired(self.transport.ended + self.transport.diagnosis())
        if exchange.method == "tasks/result":
            self._questions.route_early(exchange)
        self.transport.send(exchange)
        return exchange

    def tell(self, message: Json, ctx: Context, seconds: float = 0) -> None:
        """Send a notification or a reply, and wait until it is out."""
        exchange = Exchange({"jsonrpc": "2.0", **message}, seconds or ctx.silence)
        self._trace(ctx, ">", exchange.message)
        self.transport.send(exchange)
        try:
            self.poll(exchange, ctx._replace(trace=None), exchange.timeout)
        finally:
            if exchange.abort_handle and not exchange.is_settled:
                exchange.abort_handle.abort()

    def tell_briefly(self, message: Json, ctx: Context) -> None:
        with contextlib.suppress(McpcError):
            self.tell(message, ctx.in_background(), 0.5)

    def receive(self, exchange: Exchange, ctx: Context, seconds: float) -> Json | None:
        """An exchange's answer or its next question, if one comes within a tick and within `seconds`."""
        item = self.transport.take(exchange, min(TICK, max(0, seconds)))
        if item is None:
            self.transport.is_up()
            exchange.note_download()
            return None
        if isinstance(item, McpcError):
            raise item
        self._trace(ctx, "<", item)
        if "method" not in item or item.get("id") is not None:
            return item
        if item["method"] == "notifications/progress":
            exchange.heard_at = time.monotonic()
            exchange.progress = as_dict(item.get("params"))
            ctx.progress(exchange.progress)
        elif item["method"] == "notifications/message" and ctx.log:
            ctx.log(as_dict(item.get("params")))
        return None

    def get_result(self, exchange: Exchange, response: Json) -> Json:
        """Return the result of `response`, or raise its error."""
        if response.get("error") is not None:
            raise server_error(response["error"], self._redact)
        result = response.get("result")
        if isinstance(result, dict):
            return result
        if exchange.method not in _METHODS_WITHOUT_RESULT:
            raise OutcomeUnknown("its answer holds no result object")
        return {}

    def poll(self, exchange: Exchange, ctx: Context, seconds: float) -> Json | None:
        """The result of a request that asks nothing, or None if it does not come in time."""
        end = min(time.monotonic() + seconds, ctx.deadline)
        while (left := end - time.monotonic()) > 0 or exchange.has_unread_outcome():
            message = self.receive(exchange, ctx, left)
            if message is not None and "method" not in message:
                return self.get_result(exchange, message) if exchange.id else message
            ctx.check()
        return None

    def request(self, method: str, params: Json, ctx: Context) -> Json:
        """One try at a request of mcpc's own, such as a ping."""
        exchange = self.send(self.prepare(method, params, ctx))
        try:
            result = self.poll(exchange, ctx, ctx.silence)
        finally:
            self.finish(exchange, ctx)
        if result is None:
            raise Timeout(f"no answer to {method} in time ({ctx.silence:g} s of silence)")
        return result

    @property
    def ping_method(self) -> str:
        return "server/discover" if self.is_modern else "ping"

    def finish(self, exchange: Exchange, ctx: Context) -> None:
        """Forget an exchange. One that is still unanswered is cancelled."""
        try:
            if not exchange.is_settled and exchange.id in self._pending:
                exchange.is_settled = True
                self._cancel(exchange, ctx)
        finally:
            self._pending.pop(exchange.id, None)

    def _cancel(self, exchange: Exchange, ctx: Context) -> None:
        method = exchange.method
        params = exchange.message["params"]
        may_become_task = "task" in params or self.offers("extensions", META + "tasks")
        if method == "tools/call" and may_become_task:
            self.unwanted_tasks.add(exchange.id)
        is_task = method.startswith("tasks/") or "task" in params  # which only `tasks/cancel` may stop
        if not is_task and method not in ("initialize", "server/discover", "ping"):
            self._announce_cancellation(exchange, ctx)
        if exchange.id in self.unwanted_tasks:
            seconds = 5 if is_task else 1
            wait_until(lambda: exchange.id not in self.unwanted_tasks or self.transport.ended, seconds)
        if exchange.abort_handle:
            exchange.abort_handle.abort()

    def _announce_cancellation(self, exchange: Exchange, ctx: Context) -> None:
        self.cancellations.add(exchange)
        is_by_hanging_up = self.is_modern and exchange.abort_handle
        if not (is_by_hanging_up or self.transport.ended):
            reason = {"requestId": exchange.id, "reason": "the caller gave up"}
            self.tell_briefly({"method": "notifications/cancelled", "params": reason}, ctx)
        if self.transport.pid and exchange.method != "subscriptions/listen":
            ping = self.prepare(self.ping_method, {}, ctx._replace(trace=None))
            self.transport.send(ping)  # its answer will show that the server is free again

    def close(self, why: str, wait: bool) -> None:
        self.transport.ended = self.transport.ended or why
        for exchange in list(self._pending.values()):
            exchange.settle(ConnectionLost(f"the connection was closed: {why}"))
            if exchange.abort_handle:
                exchange.abort_handle.abort()
        self.transport.close(wait)


class Handshake:
    """Finds out which era a started transport speaks, and agrees on a version."""

    def __init__(self, channel: Channel, ctx: Context, probe_seconds: float) -> None:
        self._channel = channel
        self._ctx = ctx
        self._probe_seconds = probe_seconds
        self._seconds = ctx.start_limit if channel.spec.argv else ctx.silence
        self._began = time.monotonic()
        self._open: list[Exchange] = []
        self._hello: Exchange | None = None  # an `initialize` that was sent while the probe was unanswered

    def run(self, probe: bool) -> None:
        pinned = self._channel.spec.version
        try:
            if pinned == MODERN:
                self._await_modern(self._discover())
            elif pinned == "auto" and probe:
                self._detect()
            elif pinned == "auto" and self._channel.spec.argv:
                self._initialize_or_discover()
            else:
                version = pinned if pinned in LEGACY else LEGACY[0]
                self._await_legacy(self._initialize(version))
        finally:
            for exchange in self._open:
                self._channel.finish(exchange, self._ctx)

    def _initialize_or_discover(self) -> None:
        """For a server that is thought to be old. If it refuses, the thought was wrong."""
        try:
            self._await_legacy(self._initialize(LEGACY[0]))
        except ServerError as refusal:
            try:
                self._await_modern(self._discover())
            except ServerError:
                raise refusal from None

    def _send(self, method: str, params: Json, version: str = "") -> Exchange:
        exchange = self._channel.send(self._channel.prepare(method, params, self._ctx, version=version))
        self._open.append(exchange)
        return exchange

    def _discover(self) -> Exchange:
        return self._send("server/discover", {}, MODERN)

    def _initialize(self, version: str) -> Exchange:
        params = {"protocolVersion": version, "capabilities": self._channel.capabilities, "clientInfo": CLIENT_INFO}
        return self._send("initialize", params)

    def _poll(self, exchange: Exchange, seconds: float) -> bool:
        """Wait a while for the answer, and take it up. False if none came."""
        left = self._began + self._seconds - time.monotonic()
        if left <= 0:
            setting = "session.timeout in its config" if self._channel.spec.argv else "-t SECONDS"
            cause = f"no answer in {time.monotonic() - self._began:.0f} s{self._channel.transport.diagnosis()}"
            raise Timeout(cause, fix=f"if it needs longer to start, raise {setting}")
        result = self._channel.poll(exchange, self._ctx, min(seconds, left))
        if result is None:
            return False
        if exchange.method == "initialize":
            self._adopt_legacy(result)
        else:
            self._adopt_modern(result)
        return True

    def _await(self, exchange: Exchange) -> None:
        while not self._poll(exchange, 60):
            pass

    def _await_modern(self, probe: Exchange) -> None:
        try:
            self._await(probe)
        except ServerError as error:
            if error.code != UNSUPPORTED_VERSION or MODERN not in offered_versions(error):
                raise
            self._await(self._discover())

    def _await_legacy(self, hello: Exchange) -> None:
        """Await `initialize`. If it is refused, offer less: plainer capabilities, then older versions."""
        first_refusal: McpcError | None = None
        while True:
            try:
                return self._await(hello)
            except (ServerError, HttpRefusal, OutcomeUnknown) as error:
                if not self._is_refusal(error) or self._channel.info:
                    raise
                first_refusal = first_refusal or error
                refused_version = hello.message["params"]["protocolVersion"]
                version = self._offer_less(refused_version, error)
                if not version:
                    raise first_refusal from None
            hello = self._initialize(version)

    def _is_refusal(self, error: McpcError) -> bool:
        if isinstance(error, HttpRefusal):
            return error.status in (400, 406, 412, 415, 422, 426)
        if isinstance(error, ServerError):
            return bool(error.code != METHOD_NOT_FOUND)
        return isinstance(error, EmptyStream) or (isinstance(error, HttpFailure) and error.status == 500)

    def _offer_less(self, version: str, refusal: McpcError) -> str:
        """Cut down the next offer, and give its version; "" when nothing is left to cut."""
        channel = self._channel
        offered = offered_versions(refusal)
        is_pinned = channel.spec.version in LEGACY
        older = [] if is_pinned else [x for x in LEGACY if x < version]
        if offered and version not in offered:
            return next((x for x in older if x in offered), "")
        if channel.capabilities.get("elicitation"):
            channel.capabilities = {**channel.capabilities, "elicitation": {}}
            return version
        if older and not offered:
            return older[0]
        if channel.capabilities:  # these were the trouble, so the newest version may do
            channel.capabilities = {}
            return version if is_pinned or offered else LEGACY[0]
        return ""

    def _detect(self) -> None:
        channel = self._channel
        probe = self._discover()
        version = LEGACY[0]
        try:
            self._await_probe(probe)
        except ServerError as refusal:
            if refusal.code == UNSUPPORTED_VERSION and MODERN in offered_versions(refusal):
                return self._await(self._discover())
            version = self._version_after(refusal)
        except Challenge as challenge:
            return self._try_without_login(challenge)
        except (HttpRefusal, LoginRequired, OutcomeUnknown) as error:
            if channel.spec.argv or isinstance(error, (Timeout, InternalError)) or asks_to_wait(error):
                raise
        if not channel.info:
            self._await_legacy(self._hello or self._initialize(version))

    def _await_probe(self, probe: Exchange) -> None:
        """Take up the probe's answer, unless `initialize`, which joins in after a silence, settles the era first."""
        if self._poll(probe, self._probe_seconds):
            return
        hello = self._initialize(LEGACY[0])  # an old server, or a slow start
        self._hello = hello
        self._race(probe, hello)
        if not self._channel.info and not self._is_taken_as_legacy(probe, hello):
            self._await(probe)

    def _version_after(self, refusal: ServerError) -> str:
        """The version to offer a server that has refused the probe."""
        offered = offered_versions(refusal)
        known = [version for version in LEGACY if version in offered]
        if refusal.code == UNSUPPORTED_VERSION and offered and not known:
            raise refusal
        return (known or LEGACY)[0]

    def _try_without_login(self, challenge: Challenge) -> None:
        """Some gateways refuse the probe alone. Unless `initialize` gets through, the challenge stands."""
        try:
            self._await(self._initialize(LEGACY[0]))
        except (Unreachable, OutcomeUnknown, ServerError, LoginRequired):
            raise challenge from None

    def _race(self, probe: Exchange, hello: Exchange) -> None:
        """Wait until either is answered.

        Old Python servers choke on the probe: they stop answering, and exit only when another line
        comes. A slow server that is taken for one is merely started again.
        """
        transport = self._channel.transport
        nudged_at = unread_at = time.monotonic()
        while not self._poll(probe, 0.005):
            if hello.is_settled and not probe.is_settled:
                return
            now = time.monotonic()
            if not transport.has_read(len(probe.data)):
                unread_at = now
            if now > unread_at + self._ctx.timers.choke:
                raise ConnectionLost(f"it stopped at server/discover{transport.diagnosis()}")
            if transport.pid and now > nudged_at + self._ctx.timers.choke:
                nudged_at = now
                self._send("ping", {})

    def _is_taken_as_legacy(self, probe: Exchange, hello: Exchange) -> bool:
        """Whether an answer to `initialize` settles the era. A modern server may refuse it, and then go on."""
        code = dig(hello.outcome, "error", "code")
        if MODERN in as_list(dig(hello.outcome, "error", "data", "supported")):
            return False
        if code in (UNSUPPORTED_VERSION, HEADER_MISMATCH, METHOD_NOT_FOUND, INVALID_PARAMS):
            self._poll(probe, self._ctx.timers.choke)
        return True

    def _adopt_modern(self, result: Json) -> None:
        offered = as_list(result.get("supportedVersions"))
        if MODERN not in offered:
            spoken = ", ".join(map(str, offered)) or "the legacy era"
            code = UNSUPPORTED_VERSION if offered else None
            raise ServerError(f"it does not speak {MODERN}, but {spoken}", code, {"supported": offered})
        self._channel.transport.version = MODERN
        self._describe(result, dig(result, "_meta", META + "serverInfo") or result.get("serverInfo"))

    def _adopt_legacy(self, result: Json) -> None:
        version = result.get("protocolVersion")
        if version not in (*LEGACY, "2024-10-07"):  # a draft that SDKs accept
            raise Unreachable(f"it speaks protocol version {version}, which mcpc does not")
        self._channel.transport.version = version
        self._describe(result, result.get("serverInfo"))
        try:
            self._send_initialized()
        except (HttpRefusal, HttpFailure) as error:  # many servers stumble over it, and then work
            if error.status == 400 and "version" in error.message.lower():  # a gateway that lags behind its server
                self._channel.info = {}
                self._channel.transport.version = ""
                raise
        if self._channel.spec.roots:
            self._await_roots()

    def _send_initialized(self) -> None:
        """Repeat it after a transient failure, since some servers reject every request until it arrives."""
        for retry_count in itertools.count():
            try:
                return self._channel.tell({"method": "notifications/initialized"}, self._ctx)
            except McpcError as error:
                delay = get_transient_delay(error)
                if delay is None or retry_count == MAX_TRANSIENT_RETRIES or delay > self._ctx.silence:
                    raise
                self._ctx.sleep(max(delay, get_backoff(retry_count, self._ctx.timers.backoff)))

    def _await_roots(self) -> None:
        """A server that asks for the roots now takes them up in the background, and does not say when it has."""
        for _ in range(3):
            with contextlib.suppress(ServerError, Timeout):
                self._channel.request("ping", {}, self._ctx._replace(timeout=1))
            if self._channel.gave_roots:
                self._ctx.sleep(0.05)

    def _describe(self, result: Json, server_info: object) -> None:
        info = {
            "protocolVersion": self._channel.transport.version,
            "serverInfo": as_dict(server_info),
            "capabilities": as_dict(result.get("capabilities")),
        }
        if instructions := as_text(result.get("instructions")):
            info["instructions"] = instructions
        self._channel.info = info


def offered_versions(refusal: McpcError) -> list[Any]:
    return as_list(dig(refusal.data, "supported")) if isinstance(refusal, ServerError) else []


# ---- Connections ---------------------------------------------------------------------------------


class Route(NamedTuple):
    """One way to reach a server. It holds no address, so it can be stored."""

    transport: str
    suffix: str = ""  # added to the URL's path
    probe: bool = True
    is_plain: bool = False  # its first offer has the plainest capabilities


def routes(spec: ServerSpec, remembered: Route | None = None) -> list[Route]:
    """The ways to try, in order."""
    found = [Route("stdio")] if spec.argv else _web_routes(spec)
    if not remembered:
        return found
    is_still_possible = any(x.transport == remembered.transport and x.suffix == remembered.suffix for x in found)
    return [remembered, *found] if is_still_possible else found


def _web_routes(spec: ServerSpec) -> list[Route]:
    path = urllib.parse.urlsplit(spec.url).path.rstrip("/")
    if not path:
        suffixes = ["/mcp", "", "/sse"]
    elif path.endswith("/sse"):
        suffixes = [""]
    else:
        suffixes = ["", "/sse"]
    kinds = list(spec.transports)
    if spec.version == MODERN and "sse" in kinds:  # which that era does not have
        kinds.remove("sse")
    return [Route(kind, suffix, probe=kind == "http") for suffix in suffixes for kind in kinds]


class Credentials:
    """All that a server is shown to let mcpc in, and must never be shown to anyone else."""

    def __init__(self, spec: ServerSpec) -> None:
        self.auth = Authorizer(spec)
        self._spec = spec
        self._filled = None if spec.has_commands() else spec  # with the secrets that its commands give
        self._secrets = spec.all_secrets()  # and every one that they have given
        self._lock = threading.Lock()

    def redact(self, text: str) -> str:
        return mask(text, (*self._secrets, *self.auth.secrets()))

    def for_connecting(self, ctx: Context) -> ServerSpec:
        """The spec with its secrets. A program gets new ones at each start, since it cannot ask for them later."""
        return self._filled if self._filled and self._spec.url else self._fill(ctx)

    def after_refusal(self, refused: ServerSpec, ctx: Context) -> ServerSpec:
        """Run the commands again, unless another call has done so since the refused request went out."""
        with self._lock:
            return self._filled if self._filled and self._filled is not refused else self._fill(ctx)

    def _fill(self, ctx: Context) -> ServerSpec:
        if not self._spec.has_commands():
            return self._spec
        filled = with_secrets(self._spec, ctx)
        self._filled = filled
        self._secrets = tuple(dict.fromkeys((*self._secrets, *filled.secrets)))[-200:]
        self.auth.settings = filled.oauth or self.auth.settings
        return filled


class StillStarting(Unreachable):
    """The server did not finish its handshake in the time that it was given."""


class StartFailure(Unreachable):
    """A local server's process was created, and exited or failed before the end of its handshake."""


class Attempt:
    """One try at connecting, by each route in turn. All who need the server meanwhile share it, and its failure."""

    def __init__(self, connection: Connection, ctx: Context) -> None:
        self._connection = connection
        self._spec = connection.spec
        given = ctx.start_limit if math.isfinite(ctx.start_limit) else 0
        # Its limits are its own, since the caller who began it may leave, and a more patient one may come.
        self.ctx = ctx.in_background()._replace(
            timeout=max(ctx.silence, DEFAULT_TIMEOUT), start_limit=max(self._spec.policy.startup, given)
        )
        seconds = min(ctx.start_limit, self._spec.policy.startup) if self._spec.argv else ctx.silence
        self._probe_seconds = min(ctx.timers.probe, seconds / 3)
        self._began = time.monotonic()
        self._transient_delay: float | None = None  # set once any request has failed in a way that may pass
        self.waiters = 0
        self.channel: Channel | None = None  # the one that is being opened
        self.error: McpcError | None = None
        self.is_over = threading.Event()

    def wait(self, ctx: Context) -> None:
        """Wait for its end, within one caller's limits."""
        began = time.monotonic()
        limit = math.inf if self._spec.argv else ctx.silence
        if self._spec.has_commands():
            limit += COMMAND_SECONDS
        end = min(began + min(limit, ctx.start_limit), ctx.deadline)
        is_reported = False
        while not self.is_over.wait(max(0, min(TICK, end - time.monotonic()))):
            ctx.check()
            if time.monotonic() >= end:
                raise StillStarting(self._state(), fix="if it needs longer to start, raise -t SECONDS")
            if time.monotonic() > began + ctx.timers.start and not is_reported:
                ctx.notice(self._connection.named(McpcError(f"still starting: {self._state()}")).message)
                is_reported = True

    def _state(self) -> str:
        state = f"no answer in {duration(time.monotonic() - self._began)}"
        if self.channel:
            state += self.channel.transport.diagnosis()
        if self._spec.argv and stalls_asyncio():
            state += f"\n  This sandbox blocks a socket that Python servers need: {SANDBOX_REMEDY}"
        return state

    def find_route(self) -> tuple[Channel, Route]:
        spec = self._connection.credentials.for_connecting(self.ctx)
        waiting = routes(spec, self._connection.route)
        failures: list[McpcError] = []
        tried: list[Route] = []
        while waiting and not self._connection.closed:
            route = waiting.pop(0)
            if route in tried:
                continue
            tried.append(route)
            follows_transient_failure = self._transient_delay is not None
            try:
                return self._open(spec, route), route
            except (HttpRefusal, SessionExpired, OutcomeUnknown, ServerError, LoginRequired) as error:
                if follows_transient_failure and may_mean_wrong_route(error):
                    break  # report the transient failure, so that the handshake is retried
                if rules_out_other_routes(error):
                    raise
                failures.append(error)
                waiting += self._routes_after(error, route)
        raise self._failure_of_all(failures)

    def _routes_after(self, error: McpcError, route: Route) -> list[Route]:
        """A program that died may have been killed by the probe, or else by what `initialize` offers."""
        has_died = self._spec.argv and isinstance(error, (ConnectionLost, SessionExpired))
        if not has_died or self._spec.version != "auto":
            return []
        took_probe = bool(route.probe and self.channel and self.channel.has_answered)
        return [Route("stdio", probe=False, is_plain=took_probe)]

    def _failure_of_all(self, failures: list[McpcError]) -> McpcError:
        if self._connection.closed or not failures:
            return Unreachable(f"the connection is closed: {self._connection.closed or 'no transport fits'}")
        if self._spec.argv:
            return StartFailure(failures[-1].message)
        telling = min(failures, key=lambda error: status_of(error) in (404, 405))
        fix = "check the address and its path"
        if self._spec.url.startswith("https:") and all(isinstance(error, ConnectionLost) for error in failures):
            fix += "; if it wants a client certificate, name one in certFile and keyFile"
        message = f"found no MCP server there: {telling.message}"
        if self._transient_delay is not None:
            return TransientFailure(message, fix=fix, retry_after=self._transient_delay)
        return Unreachable(message, fix=fix)

    def _open(self, spec: ServerSpec, route: Route) -> Channel:
        channel = self._connection.new_channel(spec, route)
        self.channel = channel
        if route.is_plain:
            channel.capabilities["elicitation"] = {}
        start_context = self.ctx
        if route.transport == "sse" and self._transient_delay is not None:
            # A Streamable HTTP server may hold this GET open, and never send an endpoint.
            start_context = self.ctx._replace(deadline=time.monotonic() + self._probe_seconds)
        try:
            channel.transport.start(start_context)
            Handshake(channel, self.ctx, self._probe_seconds).run(route.probe)
        except BaseException as error:
            for delay in (channel.transport.transient_delay, get_transient_delay(error)):
                if delay is not None:
                    self._transient_delay = delay
            channel.info = {}
            self._connection.retire(channel, "it did not start")
            raise
        if channel.transport.snapshot:
            channel.transport.snapshot.record_startup_changes()
        return channel


def status_of(error: McpcError) -> int:
    """The HTTP status behind an error; 0 if there is none."""
    return error.status if isinstance(error, (HttpRefusal, HttpFailure)) else 0


def asks_to_wait(error: McpcError) -> bool:
    return status_of(error) == 429 or bool(get_transient_delay(error))


def rules_out_other_routes(error: McpcError) -> bool:
    return isinstance(error, (Timeout, InternalError, FirewallBlocked, LoginRequired)) or asks_to_wait(error)


def may_mean_wrong_route(error: McpcError) -> bool:
    """Return whether a server or gateway may cause `error` merely because it does not serve the route."""
    if isinstance(error, Challenge) and "resource_metadata" in error.fields:
        return False
    return isinstance(error, (Timeout, LoginRequired))


def failure_to_start(exception: Exception) -> McpcError:
    """Whatever goes wrong in a handshake, no call has been sent."""
    error = as_error(exception)
    if isinstance(error, Timeout):
        return StillStarting(error.message, fix=error.fix)
    if (delay := get_transient_delay(error)) is not None:
        return TransientFailure(error.message, fix=error.fix, retry_after=delay)
    if isinstance(error, (OutcomeUnknown, ServerError)) and not isinstance(error, InternalError):
        return Unreachable(error.message, fix=error.fix)
    return error


class ConnectionAuthenticator:
    """Recovers one connection from a 401 or 403, and tracks the login with which its channel was opened."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._auth = connection.auth
        self._http = connection.http
        self._identity = ""  # of that login

    def record_login(self) -> None:
        self._identity = self._auth.identity()

    def has_login_changed(self) -> bool:
        try:
            return bool(self._connection.spec.url) and self._identity != self._auth.identity()
        except McpcError:  # the token store cannot be read, which the next request reports
            return False

    def satisfy_challenge(
        self, challenge: Challenge, request_channel: Channel | None, context: Context, tried: set[str]
    ) -> None:
        """Take the next step towards credentials that the server accepts, or raise `challenge` as final."""
        if self._connection.spec.has_commands() and "commands" not in tried:
            tried.add("commands")
            if self.refresh_secrets(challenge.spec, context):
                return
        if challenge.may_mean_lost_session and "session" not in tried:
            tried.add("session")
            if self._retire_lost_session(request_channel, context):
                return
        has_recovered = challenge.allows_login and self._auth.recover(challenge, self._http, context, tried)
        challenge.is_final = not has_recovered
        if self._identity and self.has_login_changed():
            self._http.cookies.clear()
        self.record_login()  # a login made here keeps the session
        if not challenge.is_final:
            return
        channel = self._connection.channel
        if channel and channel.transport.is_legacy and not challenge.wants_scope:
            self._connection.retire(channel, "the server refused it")  # some servers reject a lost session this way
        raise challenge

    def _retire_lost_session(self, channel: Channel | None, context: Context) -> bool:
        """Retire `channel` if its session rejects a list too. Return whether it is retired."""
        if not channel or channel is not self._connection.channel:
            return True  # another call has retired it
        had_changed = channel.tools_changed
        try:
            channel.request("tools/list", {}, context)
        except Challenge:
            self._connection.retire(channel, "the server had dropped its session")
        except McpcError:
            pass
        channel.tools_changed |= had_changed
        return channel is not self._connection.channel

    def refresh_secrets(self, rejected_spec: ServerSpec, context: Context) -> bool:
        """Rerun the secret commands. Return whether their output differs from that in `rejected_spec`."""
        filled = self._connection.credentials.after_refusal(rejected_spec, context)
        if filled != rejected_spec:
            self._http.cookies.clear()
        if channel := self._connection.channel:
            channel.transport.spec = filled
            if rejected_spec.url != filled.url:
                self._connection.retire(channel, "its address changed")
        return filled != rejected_spec


class ConnectionState(enum.Enum):
    IDLE = enum.auto()  # the next use connects
    STARTING = enum.auto()
    OPEN = enum.auto()
    CLOSED = enum.auto()  # for good


class Connection:
    """The lasting tie to one server. It opens a channel on demand, and never sends a request again.

    Each attempt to connect has a thread of its own, and so has the closing of a retired channel.
    `_lock` guards `channel`, `_attempt`, `_has_unreported_start` and `_retired`; nothing waits while it is held.
    """

    def __init__(self, spec: ServerSpec, reaper: Reaper | None = None) -> None:
        self.spec = spec
        self.credentials = Credentials(spec)
        self.auth = self.credentials.auth
        self.redact = self.credentials.redact
        self.http = Http(spec)
        self.authenticator = ConnectionAuthenticator(self)
        self.channel: Channel | None = None
        self.route: Route | None = None  # the way that worked last
        self.ended = ""  # why the last channel did
        self.closed = ""  # why it was closed for good, if it was
        self.listeners: list[Callable[[Json], object]] = []
        self.on_end: Callable[[str], object] = ignore
        self.before_start: Callable[[Context], object] = ignore
        self.recover_from_start_failure: Callable[[StartFailure], object] = ignore  # true if a retry may succeed
        self._reaper = reaper
        self._attempt: Attempt | None = None
        self._has_unreported_start = False  # until one caller's `ctx.started` has been told
        self._retired: list[tuple[Channel, threading.Thread]] = []
        self._lock = threading.Lock()

    @property
    def state(self) -> ConnectionState:
        if self.closed:
            return ConnectionState.CLOSED
        if self.channel:
            return ConnectionState.OPEN
        return ConnectionState.STARTING if self._attempt else ConnectionState.IDLE

    def named(self, error: Error) -> Error:
        """The error, saying whose it is and keeping the secrets."""
        credentials = [x for x in self.spec.secrets if x[1] == "***"]  # and not every variable's value
        name = one_line(mask(self.spec.name, credentials), 80)
        prefix = "" if error.message.startswith("server '") else f"{name}: "
        error.message = prefix + self.redact(error.message.removeprefix(f"{name}: "))
        error.fix = mask(error.fix, credentials)
        if isinstance(error, ServerError):
            error.data = mask_json(error.data, self.redact, is_data=True)
        error.args = (error.message,)
        return error

    def is_busy(self) -> bool:
        channel = self.channel
        return bool(channel and channel.is_busy())

    def abandoned(self) -> list[Abandoned]:
        """The cancelled requests since which the server has answered nothing, oldest first."""
        channel = self.channel
        return channel.cancellations.abandoned() if channel else []

    @contextlib.contextmanager
    def listening(self, listener: Callable[[Json], object]) -> Iterator[None]:
        self.listeners.append(listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)

    def live_channel(self) -> Channel | None:
        """The open channel, once it has been retired if it is of no more use."""
        channel = self.channel
        if not channel:
            return None
        if not channel.transport.is_up():
            self.retire(channel, channel.transport.ended)
        elif self.authenticator.has_login_changed():
            self.retire(channel, "the login changed")
        return self.channel

    def retire(self, channel: Channel, why: str) -> None:
        """Send nothing more over a channel, and close it once its requests have ended."""

        def close_when_idle() -> None:
            wait_until(lambda: self.closed or not channel.is_busy(), DAY)
            channel.close(why, wait=True)

        with self._lock:
            was_current = self.channel is channel
            if was_current:
                self.ended = self.redact(why)  # first, since others read it once the channel is gone
                self.channel = None
            if was_current or not channel.info:
                self._retired = [pair for pair in self._retired if pair[1].is_alive()]
                self._retired.append((channel, spawn(close_when_idle)))
        if was_current:
            self.on_end(self.ended)

    def open_channel(self, ctx: Context) -> Channel:
        """A channel to send on, after one attempt to connect if there is none."""
        if self.spec.url:
            self.auth.renew_if_due(self.http, ctx)
        channel = self.live_channel()
        if channel and channel.transport.is_in_doubt:
            # Servers answer a ping without a session, so a list is the surer test.
            method = "tools/list" if channel.transport.is_legacy else ""
            self.ping(channel, ctx, min(5, ctx.silence), method)
            channel = self.live_channel()
            if channel and channel.transport.ping_reset_count:
                raise TransientFailure("the connection was reset while checking the session")
        if not channel and self.authenticator.has_login_changed():
            self.http.cookies.clear()  # a gateway may know the last user by them
            self.authenticator.record_login()
        channel = channel or self._await_attempt(ctx)
        if self._has_unreported_start and self._claim_start_report():
            ctx.started(self.ended)
        return channel

    def _claim_start_report(self) -> bool:
        with self._lock:
            news = self._has_unreported_start
            self._has_unreported_start = False
        return news

    def ping(self, channel: Channel, ctx: Context, seconds: float, method: str = "") -> bool:
        """Whether anything comes back in time. A channel that the server no longer knows is retired."""
        had_changed = channel.tools_changed
        transport = channel.transport
        reset_count = transport.ping_reset_count + 1
        transport.ping_reset_count = 0
        transport.is_in_doubt = False
        try:
            channel.request(method or channel.ping_method, {}, ctx._replace(timeout=seconds))
        except Timeout:
            return False
        except McpcError as error:
            is_session_reset = isinstance(error, ConnectionReset) and transport.can_hold_state()
            if is_session_reset and reset_count < MAX_TRANSIENT_RETRIES:  # only persistent resets mean a lost session
                transport.ping_reset_count = reset_count
                transport.is_in_doubt = True
            elif self.spec.url and is_sign_of_lost_session(error):
                self.retire(channel, "the server had dropped its session")
        channel.cancellations.note_server_is_free()
        channel.tools_changed |= had_changed
        return True

    def note_failure(self, channel: Channel, error: McpcError) -> None:
        """Learn from a request's failure whether its channel is still of use."""
        has_moved = isinstance(error, HttpRefusal) and error.status in (404, 405, 406, 410)
        if has_moved or isinstance(error, SessionExpired) or is_outdated_version(error):
            self.retire(channel, error.message.partition("\n")[0])
        elif self.spec.url and is_sign_of_lost_session(error):
            channel.transport.is_in_doubt |= not (channel.is_modern and isinstance(error, ServerError))

    def _await_attempt(self, ctx: Context) -> Channel:
        if self.spec.headers or self.spec.has_commands() or self.auth.token():
            require_known_scheme(self.spec)
        with self._lock:
            if self.channel:
                return self.channel
            attempt = self._join_attempt(ctx)
        goes_on = False
        try:
            attempt.wait(ctx)
        except StillStarting:
            goes_on = bool(self.spec.argv)  # for the next command
            raise
        finally:
            with self._lock:
                attempt.waiters -= 1
                if not attempt.waiters and not goes_on:
                    attempt.ctx.cancel.set()
        if attempt.error or not attempt.channel:
            raise copy_error(attempt.error or Unreachable("it did not start"))
        return attempt.channel

    def _join_attempt(self, ctx: Context) -> Attempt:
        attempt = self._attempt
        if not attempt or attempt.ctx.cancel.is_set():
            withdrawn = attempt
            attempt = Attempt(self, ctx)
            self._attempt = attempt
            spawn(self._run_attempt, attempt, withdrawn)
        attempt.waiters += 1
        return attempt

    def _run_attempt(self, attempt: Attempt, withdrawn: Attempt | None) -> None:
        try:
            if withdrawn:
                withdrawn.is_over.wait(1)
            attempt.channel = self.channel  # which the withdrawn one may have opened in its last instant
            if not attempt.channel:
                self._start_server(attempt)
        except Cancelled:
            attempt.error = Unreachable("its start was cancelled")
        except Exception as error:
            attempt.error = failure_to_start(error)
        finally:
            with self._lock:
                if self._attempt is attempt:
                    self._attempt = None
            attempt.is_over.set()

    def _start_server(self, attempt: Attempt) -> None:
        self.before_start(attempt.ctx)
        while True:
            try:
                return self._adopt(*attempt.find_route())
            except StartFailure as error:
                if not self.recover_from_start_failure(error):
                    raise

    def _adopt(self, channel: Channel, route: Route) -> None:
        channel.on_end = lambda: self.retire(channel, channel.transport.ended)
        self.route = route._replace(probe=channel.is_modern)
        self.authenticator.record_login()
        if replaced := self.channel:
            self.retire(replaced, "another start took its place")
        with self._lock:
            self.channel = channel
            self._has_unreported_start = True
        if self.closed:
            self.close(self.closed)
            raise Unreachable(f"the connection is closed: {self.closed}")

    def new_channel(self, spec: ServerSpec, route: Route) -> Channel:
        """A channel that is not started yet. `spec` has its secrets filled in."""
        if spec.argv:
            for channel, closer in list(self._retired):  # the old process may hold a port or a lock
                if not channel.is_busy():
                    closer.join()
            return Channel(StdioTransport(spec, self._reaper), self._notify, self.redact)
        parts = urllib.parse.urlsplit(spec.url)
        if route.suffix:
            path = parts.path.rstrip("/") + route.suffix
        else:
            path = parts.path or "/"
        kind = HttpTransport if route.transport == "http" else SseTransport
        transport = kind(spec, parts._replace(path=path).geturl(), self.http, self.auth)
        transport.refresh_secrets = self.authenticator.refresh_secrets
        return Channel(transport, self._notify, self.redact)

    def _notify(self, message: Json) -> None:
        for listener in list(self.listeners):
            listener(message)

    def close(self, why: str = "it was closed", wait: bool = True) -> None:
        """With `wait`, no process is left on return. Without, the reaper sees to that."""
        with self._lock:
            self.closed = why
            channel = self.channel
            self.channel = None
            attempt = self._attempt
        if attempt and not channel:
            attempt.ctx.cancel.set()
            if attempt.channel:
                attempt.channel.close(why, wait)
            if wait and self.spec.argv:
                attempt.is_over.wait(2)
        if channel:
            channel.close(why, wait)
            self.on_end(why)
        if wait or WINDOWS:
            for _, closer in list(self._retired):
                closer.join()
        self.http.close()


def is_outdated_version(error: McpcError) -> bool:
    """In the legacy era the bare code is free for a tool's own failures, so the versions must be there."""
    return has_code(error, UNSUPPORTED_VERSION) and bool(offered_versions(error))


def is_sign_of_lost_session(error: McpcError) -> bool:
    """Servers say this with any status or code. Only the same answer to a ping makes it certain."""
    if isinstance(error, ServerError):
        return bool(error.code != METHOD_NOT_FOUND)
    if isinstance(error, (HttpRefusal, HttpFailure)):
        return error.status not in (429, 502, 503, 504)
    return isinstance(error, (SessionExpired, ConnectionLost, LoginRequired)) and not isinstance(error, Challenge)


# ==================================================================================================
# 13. Calls
# ==================================================================================================
# A call is a record, and `advance` says what comes next for it. A `Runner` does that, and tells
# `advance` what happened. So a call can stop between any two steps, and go on in another thread.

# ---- The policy ----------------------------------------------------------------------------------

CONNECT_ONLY = ""  # in a method's place: nothing is sent once the connection is made
_REPEATABLE = {"resources/read", "prompts/get", "tasks/get", "tasks/result", "ping", "server/discover"}
_REPEATABLE |= {CONNECT_ONLY, "tasks/update", "logging/setLevel", "resources/subscribe"}  # and the lists
# The only proof that a request which arrived was not handled. A 400 is none: a tool's own failure may be one.
_UNHANDLED_STATUSES = (401, 403, 404, 405, 406, 407, 410, 411, 413, 414, 415, 421, 429, 431)


class TotalTimeout(Timeout):
    """A call has taken as long in all as a call may."""


class Evidence(enum.Enum):
    """What a failure shows about its request."""

    NOT_SENT = enum.auto()
    REFUSED = enum.auto()  # it arrived, and was turned away unhandled
    UNKNOWN = enum.auto()


class Remedy(enum.Enum):
    """What to see to before a request is sent again."""

    NONE = enum.auto()
    LOG_IN = enum.auto()
    LIST_TOOLS = enum.auto()  # its headers came from a schema that has changed


class Question(NamedTuple):
    params: Json  # as for `elicitation/create`
    key: object = None  # its name in a round of input, or the id of a legacy server's request
    is_doubtful: bool = False  # it may belong to a call that was cancelled


# The steps: what `advance` says is to be done.


class Send(NamedTuple):
    method: str
    params: Json
    pause: float = 0
    remedy: Remedy = Remedy.NONE


class Wait(NamedTuple):
    """The request is under way."""

    reply: Json | None = None  # to a legacy server's question, to be sent first


UNDER_WAY = Wait()


class Ask(NamedTuple):
    question: Question


class Done(NamedTuple):
    result: Json


class Fail(NamedTuple):
    error: McpcError


# The events: what a `Runner` says has happened.


class GotResult(NamedTuple):
    """The server gave the request's result."""

    result: Json


class GotQuestion(NamedTuple):
    """A legacy server put a question in the middle of the request."""

    question: Question


class UserAnswered(NamedTuple):
    """The user answered the open question."""

    answer: Json


class GotError(NamedTuple):
    error: McpcError


if TYPE_CHECKING:
    Step = Send | Wait | Ask | Done | Fail
    Event = GotResult | GotQuestion | UserAnswered | GotError


class Call:
    """All that is known of one request, through its rounds of input and its task."""

    def __init__(self, method: str, params: Json, roots: Sequence[str] = (), longest_pause: float = 30) -> None:
        self.id = ""  # given when it is left to the daemon
        self.method = method
        self.params = params
        self.roots = roots
        self.longest_pause = longest_pause  # before a request is sent again
        self.first_backoff = Timers().backoff
        self.failing_seconds = 0.0  # since the first attempt at the current request
        self.follows = method in _NAME_FIELDS  # or else its first result is its last, whatever that says
        self.may_have_run = False  # never reset
        self.has_headers = False  # the request went over modern HTTP
        self.request = Send(method, params)  # the one that is under way, or is next
        self.is_midway = False  # the server has begun to handle that request
        self.retries: dict[str, int] = {}  # of that request, by cause
        self.failure: McpcError | None = None  # its last
        self.rounds = 0
        self.request_state: object = None
        self.questions: list[Question] = []  # the first is the open one
        self.responses: Json = {}  # to the questions of this round
        self.task: Json = {}  # as it was last reported
        self.task_id: object = None
        self.is_modern_task = False
        self.task_keys: set[str] = set()  # of the task's questions so far
        self.lost_because = ""  # why the connection on which the task began has ended

    @property
    def label(self) -> str:
        return request_label(self.method, self.params)


def is_repeatable(method: str) -> bool:
    return method in _REPEATABLE or method.endswith("/list")


def evidence_of(call: Call, error: McpcError) -> Evidence:
    if call.is_midway:
        return Evidence.UNKNOWN
    if isinstance(error, HttpRefusal):
        return Evidence.REFUSED if error.status in _UNHANDLED_STATUSES else Evidence.UNKNOWN
    if isinstance(error, ServerError):
        is_misrouted = error.code == HEADER_MISMATCH and call.has_headers
        if is_misrouted or is_outdated_version(error) or url_elicitations(error):
            return Evidence.REFUSED
        return Evidence.UNKNOWN
    if isinstance(error, LoginRequired):
        return Evidence.REFUSED
    return Evidence.NOT_SENT if isinstance(error, (Unreachable, UsageError)) else Evidence.UNKNOWN


def url_elicitations(error: McpcError) -> list[Json]:
    """The addresses that a server of 2025-11-25 wants visited before it takes the request."""
    if isinstance(error, ServerError) and error.code == URL_ELICITATION_REQUIRED:
        return dicts(dig(error.data, "elicitations"))
    return []


def advance(call: Call, event: Event) -> Step:
    """Record an event, and give the next step. It does no I/O, and alone may decide to send a request again."""
    if isinstance(event, GotError):
        return _after_failure(call, event.error)
    if isinstance(event, UserAnswered):
        return _after_reply(call, event.answer)
    call.may_have_run = True
    if isinstance(event, GotQuestion):
        call.is_midway = True
        call.questions = [event.question]
        return Ask(event.question)
    call.is_midway = False
    call.retries = {}
    call.failure = None
    if call.task:
        return _after_poll(call, event.result)
    return _after_result(call, event.result) if call.follows else Done(event.result)


def _send(call: Call, method: str, params: Json, pause: float = 0) -> Send:
    call.request = Send(method, params, pause)
    return call.request


def fail(call: Call, error: McpcError) -> Fail:
    """The end of a call. Exit codes that say "nothing ran" are kept for where that is so."""
    if call.may_have_run and not is_repeatable(call.method):
        error = after_running(error)
    elif is_repeatable(call.method) and (delay := get_transient_delay(error)) is not None:
        error = TransientFailure(error.message, fix=error.fix, retry_after=delay)
    if call.task:
        first, newline, rest = error.message.partition("\n")
        error.message = f"{first} (task {one_line(str(call.task_id), 200)}){newline}{rest}"
    return Fail(error)


def after_running(error: McpcError) -> McpcError:
    """The error as it must be told once a tool may have run."""
    if not isinstance(error, (UsageError, Unreachable, LoginRequired)):
        return error
    return OutcomeUnknown(error.message, fix=error.fix)


def _after_failure(call: Call, error: McpcError) -> Step:
    evidence = evidence_of(call, error)
    call.may_have_run |= evidence is Evidence.UNKNOWN
    call.is_midway = False
    call.failure = error
    if evidence is Evidence.REFUSED and url_elicitations(error) and call.follows:
        call.questions = [Question(params) for params in url_elicitations(error)]
        return _begin_round(call)
    if evidence is not Evidence.UNKNOWN or is_repeatable(call.request.method):
        if again := _resend(call, error):
            return again
    if call.lost_because and has_code(error, INVALID_PARAMS):
        error = ConnectionLost(f"its task was lost: {call.lost_because}")
    elif call.may_have_run and evidence is Evidence.REFUSED and isinstance(error, ServerError):
        error = OutcomeUnknown(error.message)  # it refuses a later request, and says nothing of the tool
    return fail(call, error)


class Retry(NamedTuple):
    """A reason to send a request again."""

    cause: str  # each has its own count
    most: int = 1
    pause: float = 0
    remedy: Remedy = Remedy.NONE


def _resend(call: Call, error: McpcError) -> Send | None:
    """How to send a request again that is safe to send again; None if that would not help."""
    retry = _retry_for(call, error)
    if not retry:
        return None
    tries = call.retries.get(retry.cause, 0) + 1
    call.retries[retry.cause] = tries
    if tries > retry.most or retry.pause > call.longest_pause:
        return None
    return call.request._replace(pause=retry.pause, remedy=retry.remedy)


def _retry_for(call: Call, error: McpcError) -> Retry | None:
    method = call.request.method
    if isinstance(error, (InternalError, TotalTimeout)):
        return None
    if isinstance(error, Challenge):
        return None if error.is_final else Retry("login", most=10, remedy=Remedy.LOG_IN)
    if isinstance(error, HttpRefusal) and error.wait is not None:
        error.fix = f"try again in {error.wait:.0f} s"
        return Retry("rate", most=3, pause=error.wait)
    if call.task and isinstance(error, (Unreachable, OutcomeUnknown)):
        backoff = 2 ** call.retries.get("poll", 0) / 8
        return Retry("poll", most=10, pause=backoff)
    if method == "tools/call" and has_code(error, HEADER_MISMATCH):
        return Retry("headers", remedy=Remedy.LIST_TOOLS)
    if isinstance(error, SessionExpired) or is_outdated_version(error):
        return Retry("session")
    if retry := _retry_for_transient_failure(call, error):
        return retry
    if is_repeatable(method) and isinstance(error, (HttpRefusal, ConnectionLost)):
        return Retry("connection")
    return None


def _retry_for_transient_failure(call: Call, error: McpcError) -> Retry | None:
    retry_count = call.retries.get("transient", 0)
    delay = get_transient_delay(error)
    if delay is None and retry_count and type(error) is Unreachable:  # a refused connection in the same outage
        delay = 0
    if delay is None:
        return None
    pause = max(delay, get_backoff(retry_count, call.first_backoff))
    if delay:
        error.fix = f"try again in {delay:.0f} s"
    has_time = call.failing_seconds + pause < call.longest_pause
    return Retry("transient", most=MAX_TRANSIENT_RETRIES if has_time else 0, pause=pause)


def _after_result(call: Call, result: Json) -> Step:
    kind = result.get("resultType") or "complete"
    may_be_task = kind == "task" or "task" in call.params
    if may_be_task and task_in(result):
        call.task = task_in(result)
        call.is_modern_task = kind == "task"
        call.task_id = call.task.get("taskId")
        return _follow_task(call)
    if kind == "complete":
        return Done(result)
    if kind != "input_required" or not {"inputRequests", "requestState"} & set(result):
        return fail(call, OutcomeUnknown(f"cannot use a result of type {kind!r}"))
    call.request_state = result.get("requestState")
    return _take_requests(call, as_dict(result.get("inputRequests")))


def _take_requests(call: Call, requests: Json) -> Step:
    """Begin a round of input. mcpc gives the roots itself, and the rest are questions."""
    call.responses = {}
    call.questions = []
    for key, request in requests.items():
        method = dig(request, "method")
        if method == "roots/list":
            call.responses[key] = {"roots": [{"uri": uri} for uri in call.roots]}
        elif method == "elicitation/create":
            call.questions.append(Question(as_dict(dig(request, "params")), key))
        else:
            return fail(call, InputRequired(f"it asks for {method}, which mcpc does not offer"))
    return _begin_round(call)


def _begin_round(call: Call) -> Step:
    call.rounds += 1
    most = 10 * MAX_INPUT_ROUNDS if call.task else MAX_INPUT_ROUNDS
    if call.rounds > most:
        return fail(call, InputRequired(f"it still wants input after the limit of {most} rounds"))
    return _continue_round(call)


def _continue_round(call: Call) -> Step:
    if call.questions:
        return Ask(call.questions[0])
    if call.failure:  # the visits that it was refused for are made
        return call.request._replace(pause=0)
    if call.task:
        return _send(call, "tasks/update", {"taskId": call.task_id, "inputResponses": call.responses})
    params = dict(call.params)
    if call.request_state is not None:
        params["requestState"] = call.request_state
    if call.responses:
        params["inputResponses"] = call.responses
    return _send(call, call.method, params)


def _after_reply(call: Call, answer: Json) -> Step:
    question = call.questions.pop(0)
    if call.is_midway:
        if task := dig(question.params, "_meta", META + "related-task"):
            answer = {**answer, "_meta": {META + "related-task": task}}
        return Wait({"id": question.key, "result": answer})
    if call.failure and answer.get("action") != "accept":
        return fail(call, call.failure)
    if not call.failure:
        call.responses[str(question.key)] = answer
    return _continue_round(call)


def _after_poll(call: Call, result: Json) -> Step:
    if call.request.method == "tasks/result":
        return Done(result)
    if call.request.method == "tasks/update":
        return _poll_later(call)
    status = result.get("status")
    has_result = status == "completed" and as_dict(result.get("result"))
    is_usable = has_result or status in ("working", "input_required", "failed", "cancelled")
    if call.is_modern_task and not is_usable:
        return fail(call, OutcomeUnknown(f"its task is {status!r}, with no result"))
    call.task = {**result, "taskId": call.task_id}
    return _follow_task(call)


def _follow_task(call: Call) -> Step:
    task = call.task
    status = task.get("status")
    if not call.is_modern_task:
        if status == "working":
            return _poll_later(call)
        return _send(call, "tasks/result", {"taskId": call.task_id})
    if status in ("failed", "cancelled"):
        reason = as_text(task.get("statusMessage")) or f"its task ended as {status}"
        return fail(call, server_error(task.get("error") or reason))
    if status == "completed" and isinstance(task.get("result"), dict):
        return Done(task["result"])
    requests = {key: x for key, x in as_dict(task.get("inputRequests")).items() if key not in call.task_keys}
    call.task_keys.update(requests)
    return _take_requests(call, requests) if requests else _poll_later(call)


def _poll_later(call: Call) -> Send:
    interval_ms = call.task.get("pollIntervalMs", call.task.get("pollInterval"))
    interval = as_number(interval_ms, 500) / 1000
    pause = min(max(interval, 0.02), 60)
    return _send(call, "tasks/get", {"taskId": call.task_id}, pause)


# ---- The runner ----------------------------------------------------------------------------------


class WaitLimit(NamedTuple):
    """How long a command stays with a call that can go on without it."""

    silence: float = math.inf
    until: float = math.inf  # on the monotonic clock, progress or not

    def left(self, heard_at: float) -> float:
        return min(heard_at + self.silence, self.until) - time.monotonic()


NO_WAIT_LIMIT = WaitLimit()


def progress_line(params: Json) -> str:
    done = as_number(params.get("progress"), -1)
    total = as_number(params.get("total"), 0)
    if total:
        amount = f"{done:g}/{total:g}"
    elif done >= 0:
        amount = f"{done:g}"
    else:
        amount = ""
    return f"{amount} {as_text(params.get('message'))}".strip()


class CallHooks:
    """The points at which a `Runner` lets a call be serialized with others, or rejected. These do nothing."""

    def before_connect(self, runner: Runner, context: Context) -> None:
        """Run before each request of the call. It may wait or raise."""

    def before_send(self, runner: Runner, channel: Channel, context: Context) -> bool:
        """Return False after retiring `channel`, so that the runner opens another. It may raise."""
        return True

    def before_reply(self, runner: Runner, response: Json) -> None:
        """Run before `response` answers an elicitation request in the middle of a request. It may raise."""

    def on_detach(self, runner: Runner) -> None:
        """Run when the call is left to the daemon."""

    def on_suspend_or_end(self, runner: Runner, context: Context) -> None:
        """Run when the call elicits, ends or is cancelled. It may run more than once."""


class Runner:
    """Does the I/O of one call. One thread at a time runs it; others may read `step`, `heard_at` and `progress`."""

    def __init__(
        self,
        connection: Connection,
        method: str,
        params: Json,
        ctx: Context,
        tool: Tool | None = None,
        fetch_tool: Callable[[Tool, Context], Tool] | None = None,
        hooks: CallHooks | None = None,
    ) -> None:
        self.connection = connection
        self.hooks = hooks or CallHooks()
        pause = min(ctx.silence, ctx.deadline - time.monotonic())
        self.call = Call(method, params, connection.spec.roots, pause)
        self.call.first_backoff = ctx.timers.backoff
        self.step: Step = self.call.request
        self.channel: Channel | None = None  # of its latest request
        self.heard_at = time.monotonic()  # when it last showed progress
        self.progress: Json = {}  # the latest
        self.tool = tool
        self._fetch_tool = fetch_tool  # gives the tool as it is now
        self._began = self.heard_at
        self._due = self.heard_at  # when its next request may be sent
        self._exchange: Exchange | None = None
        self._logins: set[str] = set()  # the steps that were tried
        self._task_state = ""
        self._reported_error = ""
        self._failing_since = 0.0  # when the first attempt at the current request began

    def run(self, ctx: Context, wait_limit: WaitLimit = NO_WAIT_LIMIT) -> Step:
        """Go on until the call asks or ends, or the wait limit does. An interruption cancels it."""
        try:
            while isinstance(self.step, (Send, Wait)):
                try:
                    event = self._perform(self.step, ctx, wait_limit)
                except McpcError as error:
                    event = self._failure(error, ctx)
                if event is None:
                    return UNDER_WAY
                self._take(event, ctx)
        except BaseException:
            self.cancel(ctx)
            raise
        return self.step

    def result(self, ctx: Context) -> Json:
        """Run a request that has no questions to its end."""
        step = self.run(ctx)
        if isinstance(step, Done):
            return step.result
        self.cancel(ctx)
        if isinstance(step, Fail):
            raise step.error
        raise self.connection.named(InputRequired("it asks a question"))

    def reply(self, asked: Ask, answer: Json, ctx: Context) -> None:
        """Answer the open question. `run` then goes on."""
        self.heard_at = self._began = time.monotonic()  # the user's time is not the server's silence
        if self.is_withdrawn():
            ctx.notice("the server had stopped waiting for this answer, and did not use it")
        try:
            if self.call.is_midway:
                self.hooks.before_reply(self, answer)
        except McpcError as error:
            self.cancel(ctx)
            self.step = fail(self.call, error)
        else:
            self._take(UserAnswered(answer), ctx)

    def is_withdrawn(self) -> bool:
        """Whether a legacy server has gone on without the answer to its open question."""
        if not (self._exchange and self.call.is_midway and isinstance(self.step, Ask)):
            return False
        return self._exchange.is_settled or self.step.question.key not in self._exchange.questions

    def may_still_run(self) -> bool:
        """Whether its request was cancelled, and the server has neither answered it nor ended."""
        if not (self.channel and self._exchange) or self.channel.transport.has_exited():
            return False
        return self.channel.cancellations.is_unanswered(self._exchange.id)

    def _take(self, event: Event, ctx: Context) -> None:
        step = advance(self.call, event)
        if self.call.task:
            self._report_task(ctx)
        if isinstance(step, Send):
            self._due = time.monotonic() + step.pause
        elif isinstance(step, Fail):
            self.connection.named(step.error)
            if isinstance(step.error, (Timeout, InputRequired)):
                self.cancel(ctx)
        self.step = step
        if isinstance(step, (Ask, Done, Fail)):
            self.hooks.on_suspend_or_end(self, ctx)

    def _report_task(self, ctx: Context) -> None:
        state = as_text(self.call.task.get("statusMessage")) or as_text(self.call.task.get("status"))
        if state != self._task_state:
            self._task_state = state
            self.heard_at = time.monotonic()
            self.progress = {"message": state}
            ctx.progress(self.progress)

    def _failure(self, error: McpcError, ctx: Context) -> GotError:
        if self.channel and self._exchange:
            self.connection.note_failure(self.channel, error)
            self._finish(ctx)
        self.call.failing_seconds = time.monotonic() - self._failing_since
        return GotError(error)

    def _finish(self, ctx: Context) -> None:
        if self.channel and self._exchange:
            self.channel.finish(self._exchange, ctx)

    def _perform(self, step: Send | Wait, ctx: Context, wait_limit: WaitLimit) -> Event | None:
        if isinstance(step, Send):
            self._exchange = None
            if not self.call.retries:
                self._failing_since = time.monotonic()
            if step.pause and not self._pause(ctx, wait_limit):
                return None
            self.hooks.before_connect(self, ctx)
            channel = self._prepare(step, ctx)
            while not self.hooks.before_send(self, channel, ctx):
                channel = self._prepare(step, ctx)
            if step.method == CONNECT_ONLY:
                return GotResult({})
            ctx.check()  # nothing is sent for a caller who has left
            self._send(channel, step, ctx)
            if step.method.startswith("notifications/"):
                return GotResult({})
        elif step.reply:
            self._send_reply(step.reply, ctx)
        self.step = UNDER_WAY
        return self._receive(ctx, wait_limit)

    def _pause(self, ctx: Context, wait_limit: WaitLimit) -> bool:
        """Wait until the next request is due. False if the wait limit ends first."""
        if time.monotonic() > self._last_moment(ctx):
            raise TotalTimeout("its task did not end within the limits")
        pause = self._due - time.monotonic()
        left = wait_limit.left(self.heard_at)
        ctx.sleep(min(pause, left))
        return pause <= left

    def _prepare(self, step: Send, ctx: Context) -> Channel:
        if step.remedy is Remedy.LOG_IN and isinstance(self.call.failure, Challenge):
            self.connection.authenticator.satisfy_challenge(self.call.failure, self.channel, ctx, self._logins)
        if step.remedy is Remedy.LIST_TOOLS and self.tool and self._fetch_tool:
            self.tool = self._fetch_tool(self.tool, ctx)
        channel = self.connection.open_channel(ctx)
        if self.call.task and channel is not self.channel:
            self.call.lost_because = self.connection.ended
        self.channel = channel
        if step.method in _INTERACTIVE:
            channel.transport.listen()
        if ctx.log and step.method != CONNECT_ONLY:
            ask_for_logs(channel, ctx)
        return channel

    def _send(self, channel: Channel, step: Send, ctx: Context) -> None:
        if step.method.startswith("notifications/"):
            return channel.tell({"method": step.method, "params": step.params}, ctx)
        headers = None
        self.call.has_headers = bool(channel.transport.url) and channel.is_modern
        if self.call.has_headers and self.tool and step.method == "tools/call":
            headers = parameter_headers(self.tool.schema.root, as_dict(step.params.get("arguments")))
        self._exchange = channel.prepare(step.method, step.params, ctx, headers)
        channel.send(self._exchange)
        if not self.call.may_have_run:
            self.heard_at = self._began = self._exchange.heard_at

    def _send_reply(self, reply: Json, ctx: Context) -> None:
        assert self.channel and self._exchange
        is_awaited = reply["id"] in self._exchange.questions and not self._exchange.is_settled
        self._exchange.questions.discard(reply["id"])
        self._exchange.heard_at = time.monotonic()
        try:
            if is_awaited:
                self.channel.tell(reply, ctx)
        except McpcError as error:
            raise OutcomeUnknown(f"the answer to its question was lost: {error.message}") from None

    def _last_moment(self, ctx: Context) -> float:
        return min(self._began + max(ctx.timers.longest, ctx.timeout or 0), ctx.deadline)

    def _longest_silence(self, method: str, ctx: Context) -> float:
        if method == "tasks/result":  # which is meant to block
            return math.inf
        if ctx.timeout:
            return ctx.timeout
        return ctx.timers.silence if method == "tools/call" else DEFAULT_TIMEOUT

    def _receive(self, ctx: Context, wait_limit: WaitLimit) -> Event | None:
        """The answer or the question that comes next; None if the wait limit ends first."""
        channel = self.channel
        exchange = self._exchange
        assert channel and exchange
        while True:
            if exchange.heard_at > self.heard_at and not self.call.task:  # where every poll is answered at once
                self.heard_at = exchange.heard_at
            self.progress = exchange.progress or self.progress
            seconds = self._time_left(exchange, ctx, wait_limit)
            if seconds <= 0 and not exchange.has_unread_outcome():
                return None
            message = channel.receive(exchange, ctx, seconds)
            if message is None:
                ctx.check()
                self._report_uncorrelated_error(exchange, ctx)
            elif "method" in message:
                is_doubtful = time.monotonic() - exchange.rival_cancelled_at < ctx.timers.stuck
                return GotQuestion(Question(as_dict(message.get("params")), message["id"], is_doubtful))
            else:
                channel.finish(exchange, ctx)
                return GotResult(channel.get_result(exchange, message))

    def _report_uncorrelated_error(self, exchange: Exchange, context: Context) -> None:
        """Show an error without an id once the real response is overdue, since none may follow."""
        is_overdue = time.monotonic() - exchange.heard_at > context.timers.misframing
        if is_overdue and exchange.uncorrelated_error not in ("", self._reported_error):
            self._reported_error = exchange.uncorrelated_error
            context.notice(f"still waiting, after the server sent an error without an id: {self._reported_error}")

    def _time_left(self, exchange: Exchange, ctx: Context, wait_limit: WaitLimit) -> float:
        """Until the wait limit ends, or the call's own time does. Raises once the latter has."""
        silence = self._longest_silence(exchange.method, ctx)
        left = min(exchange.heard_at + silence, self._last_moment(ctx)) - time.monotonic()
        if left <= 0 and not exchange.has_unread_outcome():
            raise self._timeout(exchange, silence, ctx)
        if wait_limit is NO_WAIT_LIMIT:
            return left
        return min(left, wait_limit.left(self.heard_at))

    def _timeout(self, exchange: Exchange, silence: float, ctx: Context) -> McpcError:
        if exchange.abort_handle and not exchange.abort_handle.was_sent:
            exchange.abort_handle.abort()
            if not exchange.abort_handle.was_sent:  # and now it cannot be
                if time.monotonic() - exchange.heard_at >= silence:
                    return Unreachable(f"no connection within {silence:g} s")
                return Unreachable("no answer in time")
        if exchange.uncorrelated_error:
            return Timeout(f"no answer to {exchange.method}, but an error without an id: {exchange.uncorrelated_error}")
        fix = "if it needs longer, raise -t SECONDS"
        if time.monotonic() - self._began >= ctx.timers.longest:
            return TotalTimeout(
                f"no answer to {exchange.method} in time ({duration(ctx.timers.longest)} in all)", fix=fix
            )
        return Timeout(f"no answer to {exchange.method} in time ({silence:g} s of silence)", fix=fix)

    def cancel(self, ctx: Context) -> None:
        """Tell the server to stop whatever is still under way. It is safe on a call that has ended."""
        try:
            self._send_cancellation(ctx)
        finally:
            self.hooks.on_suspend_or_end(self, ctx)

    def _send_cancellation(self, ctx: Context) -> None:
        channel = self.channel
        exchange = self._exchange
        if not channel or isinstance(self.step, (Done, Fail)):
            return
        self.step = Fail(OutcomeUnknown("the call was cancelled"))
        task = self.call.task
        if exchange:
            self.call.may_have_run = True
            self._finish(ctx)  # first, so that the tool does not go on without its answer
            for key in list(exchange.questions):
                channel.tell_briefly({"id": key, "result": {"action": "cancel"}}, ctx)
            if exchange.method == "tools/call" and self.call.follows:  # its task may have come this instant
                task = task_in(dig(exchange.outcome, "result"))
        if task and (live := self.connection.live_channel()):
            with contextlib.suppress(McpcError):
                live.request("tasks/cancel", {"taskId": task.get("taskId")}, ctx.in_background()._replace(timeout=1))


def ask_for_logs(channel: Channel, ctx: Context) -> None:
    """A legacy server is asked once. A modern one is asked in each request."""
    if not channel.is_modern and not channel.sends_logs and channel.offers("logging"):
        channel.sends_logs = True
        with contextlib.suppress(ServerError, Timeout):
            channel.request("logging/setLevel", {"level": "debug"}, ctx)


def stop_logs(channel: Channel | None) -> None:
    """Undo `ask_for_logs` as far as the protocol can, so that it costs later callers nothing."""
    if channel and channel.sends_logs:
        channel.sends_logs = False
        with contextlib.suppress(McpcError):
            channel.request("logging/setLevel", {"level": "info"}, Context(threading.Event(), 0.5))


# ==================================================================================================
# 14. Catalogs
# ==================================================================================================

# ---- What a server offers ------------------------------------------------------------------------

LEGACY_TTL = 300.0
_NAME_VERBS = "get list create update delete add remove set read write search find fetch retrieve manage run post put"
_NAME_VERBS += " patch take check handle close api"


class Subscription:
    """A standing request for notifications, which reach the connection's listeners."""

    def __init__(self, server: Server, ctx: Context, uris: Sequence[str] = (), lists: bool = False) -> None:
        channel = server.connect(ctx)
        self.channel = channel
        self.exchange: Exchange | None = None
        self._server = server
        self._ctx = ctx
        self._uris = uris
        self._subscribed: list[str] = []  # with a legacy server
        if uris and not channel.offers("resources", "subscribe"):
            raise server.connection.named(UsageError("it does not offer updates of resources"))
        if channel.is_modern:
            self._listen(lists)
            return
        channel.transport.listen()
        for uri in uris:
            server.fetch("resources/subscribe", {"uri": uri}, ctx)
            self._subscribed.append(uri)
            server.subscribers[uri] += 1

    def _listen(self, lists: bool) -> None:
        channel = self.channel
        wanted: Json = {}
        for kind in ("tools", "prompts", "resources"):
            if lists and channel.offers(kind, "listChanged"):
                wanted[f"{kind}ListChanged"] = True
        if self._uris:
            wanted["resourceSubscriptions"] = list(self._uris)
        if wanted:
            self.exchange = channel.send(channel.prepare("subscriptions/listen", {"notifications": wanted}, self._ctx))

    def confirm(self) -> Subscription:
        """Wait until a modern server has granted it."""
        try:
            self._require_grant()
        except BaseException as error:
            self.close()
            if isinstance(error, McpcError):
                self._server.connection.named(error)
            raise
        return self

    def _require_grant(self) -> None:
        exchange = self.exchange
        if not exchange:
            return
        end = time.monotonic() + self._ctx.silence
        while exchange.granted is None:
            if self.channel.poll(exchange, self._ctx, 0.01) is not None or time.monotonic() > end:
                raise ConnectionLost("it did not confirm the subscription")
        granted = as_list(exchange.granted.get("resourceSubscriptions"))
        for uri in self._uris:
            if uri not in granted:
                raise ServerError(f"it does not offer updates of {uri}")

    def await_grant(self, seconds: float) -> None:
        if exchange := self.exchange:
            wait_until(lambda: exchange.granted is not None or not self.is_live(), seconds)

    def is_live(self) -> bool:
        return self.channel.transport.is_up() and not (self.exchange and self.exchange.is_settled)

    def concerns(self, message: Json) -> bool:
        """Whether a notification is ours, and not that of another caller on the same channel."""
        owner = dig(message, "params", "_meta", META + "subscriptionId")
        if owner is not None:
            return self.exchange is not None and str(owner) == str(self.exchange.id)
        if message["method"] != "notifications/resources/updated":
            return True
        uri = as_text(dig(message, "params", "uri"))
        if self._uris:
            return uri.startswith(tuple(self._uris))
        of_others = tuple(prefix for prefix, users in self._server.subscribers.items() if users > 0)
        return not uri.startswith(of_others)

    def close(self) -> None:
        if self.exchange:
            self.channel.finish(self.exchange, self._ctx)
        while self._subscribed:
            uri = self._subscribed.pop()
            self._server.subscribers[uri] -= 1
            if not self._server.subscribers[uri]:
                with contextlib.suppress(McpcError):
                    self.channel.request("resources/unsubscribe", {"uri": uri}, Context(threading.Event(), 0.5))


class StandingSubscription:
    """A wish for notifications that outlasts any one subscription. A modern one can end while its channel lives."""

    def __init__(self, server: Server, uris: Sequence[str] = (), lists: bool = False) -> None:
        self.current: Subscription | None = None
        self._server = server
        self._uris = uris
        self._lists = lists
        self._lock = threading.RLock()

    def is_live_on(self, channel: Channel | None) -> bool:
        return bool(self.current and self.current.channel is channel and self.current.is_live())

    def renew(self, ctx: Context) -> Subscription:
        """The live subscription, made anew if need be. One for resources has been granted when this returns."""
        channel = self._server.connect(ctx)
        with self._lock:
            if not (self.current and self.is_live_on(channel)):
                self.close()
                if ctx.log:
                    ask_for_logs(channel, ctx)
                fresh = Subscription(self._server, ctx, self._uris, self._lists)
                self.current = fresh.confirm() if self._uris else fresh
            return self.current

    def close(self) -> None:
        with self._lock:
            ended = self.current
            self.current = None
        if ended:
            ended.close()


class Tools(collections.abc.Mapping[str, Tool]):
    """Tools by name. One from the cache stays JSON text until it is wanted, since a search wants five of many."""

    def __init__(self, entries: dict[str, Tool | str]) -> None:
        self.entries = entries

    def __getitem__(self, name: str) -> Tool:
        entry = self.entries[name]
        if isinstance(entry, str):
            entry = Tool(_WIRE_DECODER.decode(entry))
            self.entries[name] = entry
        return entry

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class Catalog:
    """A server's tools at one moment, with what the server says of itself."""

    def __init__(
        self,
        definitions: list[Json],
        ttl: float,
        fetched: float,
        warnings: Sequence[str] = (),
        about: Json | None = None,
    ) -> None:
        self.ttl = ttl
        self.fetched = fetched
        self.warnings = warnings
        self.about = about or {}  # serverInfo and instructions
        self.tools = Tools({tool.name: tool for tool in map(Tool, definitions)})
        self.index: Callable[[], Index] = functools.cache(lambda: index_tools(self.tools.values()))
        self._filtered: dict[tuple[str, Policy], Catalog] = {}

    @property
    def definitions(self) -> list[Json]:
        return [tool.definition for tool in self.tools.values()]

    def is_younger(self, seconds: float) -> bool:
        return 0 <= time.time() - self.fetched < seconds

    def only(self, names: Iterable[str]) -> Catalog:
        part = Catalog([], self.ttl, self.fetched, self.warnings, self.about)
        part.tools = Tools({name: self.tools.entries[name] for name in names})
        part.index = self.index
        return part

    def allowed_by(self, access: AccessPolicy, policy: Policy) -> Catalog:
        if not access.filters_tools(policy):
            return self
        key = access.flag, policy
        if key not in self._filtered:
            get_tool = self.tools.get if access.needs_definitions(policy) else lambda name: None  # decoding is slow
            self._filtered[key] = self.only(
                name for name in self.tools if access.offers_tool(policy, name, get_tool(name))
            )
        return self._filtered[key]

    @functools.cached_property
    def purpose(self) -> str:
        """What the server says that it is for, less the words that lead up to it."""
        info = as_dict(self.about.get("serverInfo"))
        instructions = re.sub(r"(?m)^\s*#.*$", "", as_text(self.about.get("instructions"))[:2000])  # less its headings
        sentence = first_sentence(as_text(info.get("description")) or instructions)
        if "instructions" in sentence or re.match(r"[-*•] ", sentence):  # it is about the text itself, or one detail
            sentence = ""
        lead = r"(?i)^.{0,40}?\b(?:server to|server for|provides|exposes|lets you|allows you to|as their) "
        return re.sub(lead, "", sentence) or as_text(info.get("title"))

    @functools.cached_property
    def topics(self) -> list[str]:
        """The words that most of its tools' names have, verbs aside."""
        verbs = set(terms(_NAME_VERBS))
        spelt: dict[str, str] = {}
        uses: collections.Counter[str] = collections.Counter()
        for name in self.tools:
            telling = [word for word in words_in(name) if len(word) > 2 and word not in _STOP_WORDS]
            words = {stem(word): word for word in telling if stem(word) not in verbs}
            spelt = {**words, **spelt}
            uses.update(words.keys())
        return [spelt[term] for term, _ in uses.most_common(10)]


class Server:
    """What one server offers: tools, resources and prompts. All its callers share it."""

    def __init__(self, spec: ServerSpec, reaper: Reaper | None = None, is_long_lived: bool = False) -> None:
        self.spec = spec
        self.connection = Connection(spec, reaper)
        self.on_catalog: Callable[[Catalog], object] = ignore
        self.is_long_lived = is_long_lived  # more calls are to come, so it pays to follow changes
        self.subscribers: collections.Counter[str] = collections.Counter()  # by URI, on a legacy server
        self._listed: tuple[Channel, Catalog] | None = None
        self.changes = StandingSubscription(self, lists=True)  # by which the server says that its lists have changed

    def fetch(self, method: str, params: Json, ctx: Context) -> Json:
        """The result of a request that brings no questions."""
        return Runner(self.connection, method, params, ctx).result(ctx)

    def connect(self, ctx: Context) -> Channel:
        runner = Runner(self.connection, CONNECT_ONLY, {}, ctx)
        runner.result(ctx)
        assert runner.channel
        return runner.channel

    def pages(self, method: str, key: str, ctx: Context) -> tuple[list[Json], float]:
        """Every item of a list, once each, and for how many seconds it stays good."""
        channel = self.connect(ctx)
        is_declared = not channel.info["capabilities"] or channel.offers(method.partition("/")[0])
        if not is_declared and channel.is_modern:
            return [], 0
        if not is_declared and method != "tools/list":  # gateways forget to declare tools
            return [], LEGACY_TTL
        return self._all_pages(method, key, ctx, channel, is_declared)

    def _all_pages(
        self, method: str, key: str, ctx: Context, channel: Channel, is_declared: bool
    ) -> tuple[list[Json], float]:
        items: dict[str, Json] = {}
        cursors: set[str] = set()
        params: Json = {}
        ttl = math.inf if channel.is_modern else LEGACY_TTL
        for _ in range(MAX_PAGES):
            page = self._page(method, params, ctx, is_declared)
            known = len(items)
            for item in dicts(page.get(key)):
                identity = resource_uri(item) or as_text(item.get("name")) or to_json(item)
                items.setdefault(identity, item)
            if channel.is_modern and (page or not params):
                ttl = min(ttl, as_number(page.get("ttlMs"), 0) / 1000)
            cursor = page.get("nextCursor")
            is_circling = digest(cursor) in cursors and len(items) == known
            if cursor is None or is_circling:
                return list(items.values()), ttl
            cursors.add(digest(cursor))
            params = {"cursor": cursor}
        raise self.connection.named(ServerError(f"{method} is over the limit of {MAX_PAGES} pages"))

    def _page(self, method: str, params: Json, ctx: Context, is_declared: bool) -> Json:
        try:
            return self.fetch(method, params, ctx)
        except (ServerError, HttpRefusal, HttpFailure) as error:
            is_not_offered = not params and (not is_declared or has_code(error, METHOD_NOT_FOUND))
            if is_not_offered or params.get("cursor") == "":  # Go writes "" where it means no cursor
                return {}
            raise

    def resources(self, ctx: Context) -> list[Json]:
        return self.pages("resources/list", "resources", ctx)[0]

    def templates(self, ctx: Context) -> list[Json]:
        return self.pages("resources/templates/list", "resourceTemplates", ctx)[0]

    def prompts(self, ctx: Context) -> list[Json]:
        return self.pages("prompts/list", "prompts", ctx)[0]

    def fetch_catalog(self, ctx: Context) -> Catalog:
        listed, ttl = self.pages("tools/list", "tools", ctx)
        channel = self.connect(ctx)
        usable = []
        warnings = []
        for definition in filter(is_for_models, listed):
            try:
                if channel.is_modern and self.spec.url:
                    header_parameters(definition.get("inputSchema"))
                usable.append(definition)
            except ValueError as error:
                warnings.append(f"left out the tool {definition['name']}: {error}")
        about: Json = {key: channel.info[key] for key in ("serverInfo", "instructions") if key in channel.info}
        catalog = Catalog(usable, ttl, time.time(), warnings, about)
        self._listed = channel, catalog
        self.on_catalog(catalog)
        return catalog

    def fetch_tool(self, tool: Tool, ctx: Context) -> Tool:
        """A tool as the server lists it now, if it still does."""
        return self.fetch_catalog(ctx).tools.get(tool.name, tool)

    def known_catalog(self) -> Catalog | None:
        """The tools as this connection last saw them, if nothing says that they have changed."""
        if not self._listed:
            return None
        channel, catalog = self._listed
        if channel is not self.connection.live_channel() or channel.tools_changed:
            return None
        if catalog.is_younger(catalog.ttl):
            return catalog
        subscription = self.changes.current
        if not (subscription and subscription.exchange):
            return None
        is_promised = dig(subscription.exchange.granted, "toolsListChanged") and self.changes.is_live_on(channel)
        if is_promised and catalog.is_younger(LEGACY_TTL):  # the promise stands in for `ttlMs`
            return catalog
        return None

    def forget_catalog(self) -> None:
        self._listed = None

    def status(self) -> Json:
        channel = self.connection.live_channel()
        status: Json = {"name": self.spec.name, "connected": bool(channel)}
        if channel:
            status["transport"] = channel.transport.kind
            status["era"] = "modern" if channel.is_modern else "legacy"
            if channel.transport.pid:
                status["pid"] = channel.transport.pid
            status.update(channel.info)
        return status


def is_for_models(definition: Json) -> bool:
    """A tool with a name, unless its server offers it only to the buttons of an app's own page."""
    audience = dig(definition, "_meta", "ui", "visibility")
    return bool(as_text(definition.get("name"))) and (not isinstance(audience, list) or "model" in audience)


def resource_uri(resource: Json) -> str:
    return as_text(resource.get("uri")) or as_text(resource.get("uriTemplate"))


# ---- The cache -----------------------------------------------------------------------------------


class Cache:
    """Small JSON files that can be lost at no harm. Where none can be written, memory serves.

    Each has one or two paths. It is written to the first, and read from the first that exists.
    """

    FORMAT = 2

    def __init__(self) -> None:
        self._held: dict[str, tuple[object, Any]] = {}

    def get(self, paths: Sequence[str], decode: Callable[[Json], T]) -> T | None:
        for path in paths:
            mark = stamp(path)
            held = self._held.get(path)
            if held and held[0] == mark:
                return held[1]  # type: ignore[no-any-return]
            if mark:
                return self._load(path, mark, decode)
        return None

    def _load(self, path: str, mark: object, decode: Callable[[Json], T]) -> T | None:
        try:
            with open(path, "rb") as file:
                stored = json.load(file, parse_float=exact_number)
            value = decode(stored) if stored["mcpc"] == self.FORMAT else None
        except (OSError, ValueError, LookupError, TypeError):
            return None
        self._hold(path, mark, value)
        return value

    def _hold(self, path: str, mark: object, value: object) -> None:
        if len(self._held) > 1000:
            self._held.clear()
        self._held[path] = mark, value

    def put(self, paths: Sequence[str], stored: Json, value: object) -> None:
        path = paths[0]
        with contextlib.suppress(OSError):
            if not os.path.exists(path):
                prune_directory(os.path.dirname(path))
            write_atomically(path, to_bytes(to_json({"mcpc": self.FORMAT, **stored})), durable=False)
        self._hold(path, stamp(path), value)

    def drop(self, paths: Sequence[str]) -> None:
        for path in paths:
            self._held.pop(path, None)
            remove_file(path)


def cache_paths(spec: ServerSpec, kind: str, key: str) -> list[str]:
    return [f"{folder}{os.sep}{kind}{os.sep}{key}.json" for folder in list_storage_directories(spec.environ, "cache")]


class Failure(NamedTuple):
    """Why a server's tools are not known."""

    message: str
    fix: str
    exit_code: int
    was_silent: bool  # so to ask again would take as long
    settings: str = ""  # a digest of those under which it failed

    def __str__(self) -> str:
        return str(McpcError(self.message, fix=self.fix))


class Listing:
    """What the cache knows of a server's tools: a catalog, or the failure to get one."""

    def __init__(self, catalog: Catalog, sources: FileSignatures | None = None, failure: Failure | None = None) -> None:
        self.catalog = catalog
        self.failure = failure
        self.sources = sources or {}  # of the program that gave it
        self.checksum = ""  # of its tools, once it is stored

    @classmethod
    def failed(cls, error: McpcError, sources: FileSignatures | None = None, settings: str = "") -> Listing:
        was_silent = isinstance(error, (StillStarting, Timeout))
        failure = Failure(error.message, error.fix, error.exit_code, was_silent, settings)
        return cls(Catalog([], 0, time.time()), sources, failure)

    @classmethod
    def decode(cls, stored: Json) -> Listing:
        catalog = Catalog([], *stored["catalog"])
        catalog.tools = Tools(dict(stored["tools"]))
        sources: FileSignatures = {path: tuple(mark) if mark else mark for path, mark in stored["sources"].items()}
        failure = Failure(*stored["failure"]) if stored["failure"] else None
        listing = cls(catalog, sources, failure)
        listing.checksum = stored["checksum"]
        return listing

    def was_silent(self) -> bool:
        return bool(self.failure and self.failure.was_silent)

    def encode(self) -> Json:
        catalog = self.catalog
        tools = {name: to_json(tool.definition) for name, tool in catalog.tools.items()}
        self.checksum = blake2b(to_bytes("".join(tools.values())), digest_size=16).hexdigest()
        return {
            "catalog": [catalog.ttl, catalog.fetched, catalog.warnings, catalog.about],
            "tools": tools,
            "checksum": self.checksum,
            "sources": self.sources,
            "failure": self.failure,
        }


class CatalogCache:
    """The one cache of tools. A list belongs to a definition, with its paths resolved, and to a login."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def key(self, spec: ServerSpec) -> str:
        if spec.url:
            return digest(spec.definition(), Authorizer(spec).identity())
        folder = spec.cwd if has_relative_paths(spec) else False
        return digest(spec.definition(), folder)

    def get(self, spec: ServerSpec) -> Listing | None:
        def decode(stored: Json) -> Listing:
            return self._with_stored_index(spec, Listing.decode(stored))

        listing = self._cache.get(cache_paths(spec, "tools", self.key(spec)), decode)
        if listing and not find_changed_path(listing.sources):
            return listing
        return None

    def _with_stored_index(self, spec: ServerSpec, listing: Listing) -> Listing:
        """The index is made by the first search, so that no call pays for it."""
        make = listing.catalog.index

        def index() -> Index:
            paths = cache_paths(spec, "indexes", digest(listing.checksum, __version__))
            found = self._cache.get(paths, lambda stored: dict(stored["index"]))
            if not found:
                found = make()
                self._cache.put(paths, {"index": found}, found)
            return found

        listing.catalog.index = functools.cache(index)
        return listing

    def put(self, spec: ServerSpec, listing: Listing) -> None:
        paths = cache_paths(spec, "tools", self.key(spec))
        stored = listing.encode()
        self._cache.put(paths, stored, self._with_stored_index(spec, listing))

    def drop(self, spec: ServerSpec) -> None:
        self._cache.drop(cache_paths(spec, "tools", self.key(spec)))


# ---- Search --------------------------------------------------------------------------------------

# The ranking is BM25F over a tool's name, title, summary, description and parameters.

# {"names": [tool name], "terms": {term: "TOOL:STRENGTH ..."}}, where TOOL is a place in the names and STRENGTH a
# percentage. A string loads several times faster than a list, and a search takes few of them apart.
Index = dict[str, "Any"]
ToolKey = tuple[str, str]  # server, tool name

_QUESTION = r"(?i)\W*(what|which|who|where|when|is|are)\b"
_LOOKING_VERBS = "list get show read status info describe"
_MAKING = r"(?i)(open|file|report|raise|submit|start|set up|book|schedule) (a|an|new)\b"
_STOP_WORDS = frozenset(
    "a about all an and any are as at be been by can do does for from has have how i in into is it "
    "its me my of on or our please s so some that the their them these this to up us want was we "
    "what which will with you your anything everything something one if there when where who why".split()
)
# Everyday words for what tools do and work on. A word may stand in several groups.
_SYNONYMS = (
    "delete remove erase drop forget discard destroy purge clear",
    "create make new add insert generate",
    "get read fetch retrieve show view display see print load open cat inspect dump",
    "list show enumerate browse ls",
    "search find query lookup look locate grep",
    "edit update modify change replace patch set alter",
    "write save store put overwrite record remember",
    "move rename relocate mv",
    "run execute evaluate exec invoke",
    "navigate go visit open goto browse",
    "click press tap hit push",
    "type fill enter input",
    "select choose pick",
    "close quit exit stop end kill",
    "wait sleep pause until",
    "send post submit",
    "upload attach",
    "convert translate transform",
    "compress zip gzip archive",
    "sum add plus total",
    "diff difference compare change",
    "switch checkout change",
    "reset undo unstage revert",
    "echo repeat",
    "directory folder dir",
    "image picture photo png",
    "screenshot capture picture",
    "snapshot content",
    "info information metadata detail stat size",
    "size big biggest large largest",
    "file disk",
    "log history",
    "page website site webpage tab url browser web",
    "time clock date",
    "current now",
    "relation relationship link connection connect",
    "observation fact note",
    "environment env",
    "dialog alert popup prompt",
    "multiple several many batch",
    "tree hierarchy recursive structure",
    "repository repo project",
    "javascript js script",
    "issue bug ticket",
    "resize bigger smaller dimension width height",
    "emulate simulate fake mock",
    "location geolocation place position coordinate",
    "hover mouse",
    "user person people member account",
    "comment reply respond",
    "message chat",
    "database db sql",
    "error failure exception crash",
    "start begin launch",
    "count number",
    "copy duplicate clone fork",
    "download fetch",
    "sync refresh update",
    "install deploy release publish",
    "restart reboot reload",
    "cancel abort stop",
    "enable activate toggle",
    "check verify validate test",
    "analyze analysis audit explain",
    "summary summarize overview",
    "status state health",
    "setting config configuration preference option",
    "permission access role",
    "docs documentation manual guide",
    "table column schema",
    "row record entry item",
    "task todo job",
    "event meeting appointment calendar",
    "email mail",
    "organization team workspace group",
    "user developer colleague author",
    "customer client contact",
    "payment charge invoice bill",
    "price cost",
    "label tag category",
    "place nearby business restaurant shop",
    "coordinate latitude longitude",
    "direction route",
    "elevation altitude height",
    "recent latest last newest",
    "audio sound speech voice",
    "secret password credential token",
)


@functools.lru_cache(maxsize=20_000)
def stem(word: str) -> str:
    word = re.sub(r"(?<=..)ie[sd]$", "y", word)  # copies, copied: copy
    word = re.sub(r"(?<=..[^su])s$", "", word)  # a plural, but not class or status
    word = re.sub(r"(?<=...)(ing|ed|ly)$|(?<=....[ts])ion$", "", word)  # listing: list; selection: select
    return re.sub(r"(?<=..)([^aeiouls])\1$|(?<=..)e$", r"\1", word)  # runn: run; create: creat


def words_in(text: str) -> list[str]:
    """In lower case, and split at humps too: parseHTMLTable is three words."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\WA-Z_\d]+|\d+", text)]


def terms(text: str) -> list[str]:
    return [stem(word) for word in words_in(text) if word not in _STOP_WORDS]


def joined_pairs(words: list[str]) -> list[str]:
    """Neighbours as one term, so that "key vault" meets "keyvault", and a phrase counts for more than its words."""
    pairs = zip(words, words[1:])
    return [stem(first + second) for first, second in pairs if not _STOP_WORDS.issuperset((first, second))]


def humped_terms(text: str) -> list[str]:
    """The words such as MySQL, whole."""
    return [stem(word.lower()) for word in re.findall(r"[^\W_]+", text) if len(words_in(word)) > 1]


@functools.cache
def synonyms() -> dict[str, list[str]]:
    related: dict[str, list[str]] = {}
    for group in map(terms, _SYNONYMS):
        for term in group:
            related.setdefault(term, []).extend(group)
    return related


def _count_terms(tool: Tool) -> dict[str, float]:
    """How often a tool has each term. A mention counts by its field, and for less where that is unusually long."""
    parameters = as_dict(as_dict(tool.definition.get("inputSchema")).get("properties"))
    notes = []
    for parameter in map(as_dict, parameters.values()):
        notes.append(as_text(parameter.get("description"))[:300])
        notes.extend(map(str, as_list(parameter.get("enum"))[:30]))
    fields = (  # text, weight, usual number of terms, whether it says what the tool is
        (tool.name, 3.0, 3, True),
        (as_text(tool.definition.get("title")), 1.0, 3, True),
        (tool.summary(200), 1.0, 8, True),
        (tool.description[:2000], 1.0, 30, False),
        (" ".join(parameters), 0.25, 8, False),
        (" ".join(notes), 0.25, 50, False),
    )
    counts: dict[str, float] = collections.defaultdict(float)
    for text, weight, usual_length, is_heading in fields:
        found = terms(text)
        mention = weight / (0.5 + 0.5 * len(found) / usual_length)
        if is_heading:
            found += joined_pairs(words_in(text))
        else:
            found += humped_terms(text)
        for term in found:
            counts[term] += mention
    return counts


def index_tools(tools: Iterable[Tool]) -> Index:
    """For each term, how strongly each tool bears it."""
    names: list[str] = []
    bearers = collections.defaultdict(list)
    for place, tool in enumerate(tools):
        names.append(tool.name)
        most = 70 if "deprecated" in tool.description.lower() else 100
        for term, mentions in _count_terms(tool).items():
            strength = math.ceil(most * mentions / (mentions + 2))
            bearers[term].append(f"{place}:{strength}")
    return {"names": names, "terms": {term: " ".join(entries) for term, entries in bearers.items()}}


def _bearers(term: str, indexes: Mapping[str, Index]) -> dict[ToolKey, int]:
    strengths = {}
    for server, index in indexes.items():
        names = index["names"]
        for entry in index["terms"].get(term, "").split():
            place, strength = entry.split(":")
            strengths[server, names[int(place)]] = int(strength)
        if term in _server_terms(server):
            for name in names:
                strengths[server, name] = max(strengths.get((server, name), 0), 50)
    return strengths


def _has_bearer(term: str, indexes: Mapping[str, Index]) -> bool:
    for server, index in indexes.items():
        if term in index["terms"] or (index["names"] and term in _server_terms(server)):
            return True
    return False


@functools.cache
def _server_terms(server: str) -> list[str]:
    return terms(server) + joined_pairs(words_in(server))


def _query_words(query: str, indexes: Mapping[str, Index]) -> list[str]:
    """A word stays whole if a tool has it so: MySQL is then the same as mysql, and does not find every SQL."""
    words = []
    for word in re.findall(r"[^\W_]+", query):
        if _has_bearer(stem(word.lower()), indexes):
            words.append(word.lower())
        else:
            words.extend(words_in(word))
    return words[:60]


def _readings(term: str, indexes: Mapping[str, Index]) -> dict[str, float]:
    """The terms that a word of the query may stand for, each with its likelihood."""
    others = synonyms().get(term, [])
    if not others and len(term) > 2 and not _has_bearer(term, indexes):
        others = _guesses(term, indexes)
    return {**dict.fromkeys(others, 0.7), term: 1.0}


def _guesses(term: str, indexes: Mapping[str, Index]) -> list[str]:
    """What a word that no tool has may be the start of, or a slip for."""
    import difflib

    known = {word for index in indexes.values() for word in index["terms"] if word[0] == term[0]}
    longer = [word for word in known if word.startswith(term)]
    alike = [word for word in known if abs(len(word) - len(term)) < 2]
    completions = sorted(longer, key=lambda word: (len(word), word))[:3]
    return completions + difflib.get_close_matches(term, alike, n=1, cutoff=0.8)


def _match(readings: Mapping[str, float], indexes: Mapping[str, Index]) -> dict[ToolKey, float]:
    """What one word of the query adds to each tool's score. It is as rare as the commonest of its readings."""
    best: dict[ToolKey, float] = {}
    commonest = 0
    for reading, likelihood in readings.items():
        bearers = _bearers(reading, indexes)
        commonest = max(commonest, len(bearers))
        for key, strength in bearers.items():
            best[key] = max(best.get(key, 0), likelihood * strength)
    total = sum(len(index["names"]) for index in indexes.values())
    rarity = math.log(1 + total / (commonest + 0.5))
    return {key: rarity * strength for key, strength in best.items()}


@functools.lru_cache(maxsize=20_000)
def _name_terms(name: str) -> frozenset[str]:
    return frozenset(terms(name))


def _fit_of_name(name: str, said: set[str], is_question: bool) -> float:
    """A name is better the more of it was said, and a question wants a tool that looks."""
    name_terms = _name_terms(name)
    fit = 1 + 0.3 * len(name_terms & said) / max(1, len(name_terms))
    if is_question and name_terms & _name_terms(_LOOKING_VERBS):
        fit *= 1.3
    return fit


def rank(query: str, indexes: Mapping[str, Index], allowed: Callable[[ToolKey], bool], limit: int) -> list[ToolKey]:
    """The tools that fit best, the best first."""
    words = _query_words(query, indexes)
    asked = dict.fromkeys(stem(word) for word in words if word not in _STOP_WORDS)
    wanted = [_readings(term, indexes) for term in asked]
    if wanted and re.match(_MAKING, query):
        wanted[0][stem("create")] = 0.9
    wanted += [{pair: 0.3} for pair in dict.fromkeys(joined_pairs(words))]

    scores: dict[ToolKey, float] = collections.defaultdict(float)
    for readings in wanted:
        for key, score in _match(readings, indexes).items():
            scores[key] += score
    scores = {key: score for key, score in scores.items() if allowed(key)}

    def best(how_many: int) -> list[ToolKey]:
        return sorted(scores, key=lambda key: (-scores[key], key))[:how_many]

    said = set().union(*wanted)
    is_question = bool(re.match(_QUESTION, query))
    for server, name in best(50):
        scores[server, name] *= _fit_of_name(name, said, is_question)
    for server, index in indexes.items():
        if query in index["names"] and allowed((server, query)):
            scores[server, query] = math.inf
    return best(limit)


def search(query: str, catalogs: Mapping[str, Catalog], limit: int = 5) -> list[tuple[str, Tool]]:
    indexes = {server: catalog.index() for server, catalog in catalogs.items()}
    found = rank(query, indexes, lambda key: key[1] in catalogs[key[0]].tools, limit)
    return [(server, catalogs[server].tools[name]) for server, name in found]


# ==================================================================================================
# 15. Sessions
# ==================================================================================================
# An instance is one process of a local server, or one session of a remote legacy server. Before each
# call, `decide_session_action` says what happens to each instance that could serve it. A `Lease` applies
# that for one command, the `Pool` counts references, and the `InstanceRegistry` tells other processes.

# ---- Comparing environments ----------------------------------------------------------------------

# The variables that shells, terminals, editors, language environments, harnesses and CI steps set for themselves.
_IGNORED_VARIABLES = r"""
    _|PWD|OLDPWD|SHLVL|PS[0-4]|R?PROMPT\w*|HIST[A-Z]+|LINES|COLUMNS|RANDOM|SECONDS|BASH_FUNC_.*|=.*|ZSH\w*
    |_*(HYPERFINE|COMP|STARSHIP|ATUIN|P9K|POSH|DIRENV)_\w+|__MISE_\w+|GPG_TTY
    |MAKE(LEVEL|FLAGS)|MFLAGS|PYTEST_CURRENT_TEST|SSH_(TTY|CLIENT|CONNECTION)|XDG_(SESSION_\w+|VTNR|SEAT\w*)

    |TERM|TERM_\w+|TERMINFO\w*|TERMCAP|WINDOW(ID)?|VTE_VERSION|WT_(SESSION|PROFILE_ID)|TMUX\w*|STY|ZELLIJ\w*
    |(ITERM|KITTY|WEZTERM|ALACRITTY|GHOSTTY|KONSOLE|GNOME_TERMINAL|TILIX|TERMINATOR|WARP|XTERM)_\w+
    |SHELL_SESSION_ID|WSL_INTEROP|__CF\w+|XPC_\w+|SECURITYSESSIONID|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID

    |(\w+_)?PAGER|LESS\w*|(\w+_)?EDITOR|VISUAL|NO_COLOR|FORCE_COLOR|CLICOLOR\w*|COLOR(TERM|FGBG)|LS_?COLORS
    |LANG|LC_\w+|TMPDIR|TMPPREFIX|TMP|TEMP|(GIT|SSH)_ASKPASS|GIT_TERMINAL_PROMPT|GH_PROMPT_DISABLED|GCM_INTERACTIVE
    |VSCODE_\w+|TERMINAL_EMULATOR|_*INTELLIJ_\w+|ZED_TERM|NVIM\w*|VIM(RUNTIME|_TERMINAL)?|INSIDE_EMACS

    |AI_AGENT|AGENT|AGENT_(SESSION_ID|THREAD_ID|TRANSCRIPTS|CONTEXT_OUT|DISPLAY_OUT)|TRACE(PARENT|STATE)
    |CLAUDECODE|CLAUDE_CODE_(?!USE_|CLIENT_)\w+|CLAUDE_(PID|EFFORT|TMPDIR|ENV_FILE|SESSION_ID|AGENT_SDK_VERSION)
    |CODEX_(?!HOME$)\w+|GEMINI_CLI(?!_HOME$)\w*|_*CURSOR_(?!CONFIG_DIR$|API_)\w+|COPILOT_(CLI|AGENT)\w*
    |OPENCODE(_(PID|CLIENT|SESSION_ID|RUN_ID|PROCESS_ROLE))?|AMP_(CURRENT_)?THREAD_ID|(CLINE|ROO)_ACTIVE
    |GOOSE_TERMINAL|KIRO_(SESSION_ID|CLI_\w+)|QWEN_CODE\w*|ANTIGRAVITY_(AGENT|CONVERSATION_ID)|GEMINI_SESSION_ID
    |(?i:NoDefaultCurrentDirectoryInExePath)|_ZO_DOCTOR

    |GITHUB_(ACTION|ACTION_(PATH|REF|REPOSITORY)|ENV|OUTPUT|PATH|STATE|STEP_SUMMARY)
    |MCPC_(?!INPUT_)\w+|PATH

    |VIRTUAL_ENV\w*|_OLD_VIRTUAL_\w+|(POETRY|PIPENV|HATCH_ENV|PEP582)_ACTIVE|UV|UV_RUN_RECURSION_DEPTH|MANPATH
    |CONDA_(PREFIX(_\d+)?|DEFAULT_ENV|PROMPT_MODIFIER|SHLVL|(PYTHON_)?EXE)|_CONDA_\w+|_CE_(M|CONDA)
    |(PY|NOD|RB)ENV_(VERSION|SHELL|DIR|ROOT|HOOK_PATH|VIRTUAL_ENV|VIRTUALENV_INIT)|(ASDF|MISE)_(\w+_VERSION|SHELL|DIR)
    |NVM_(BIN|INC|DIR|CD_FLAGS|RC_VERSION)|FNM_\w+|VOLTA_HOME|NODE_VIRTUAL_ENV
    |GEM_(HOME|PATH|ROOT)|MY_RUBY_HOME|RUBY_(VERSION|ROOT|ENGINE)|IRBRC|rvm_\w+
"""
# These look like credentials, but only let a harness or a terminal communicate with itself.
_INTERNAL_TOKENS = (
    "CLAUDE_CODE_MESSAGING_TOKEN STARSHIP_SESSION_KEY KITTY_PUBLIC_KEY VSCODE_GIT_IPC_AUTH_TOKEN "
    "GEMINI_CLI_IDE_AUTH_TOKEN COREPACK_ENABLE_AUTO_PIN"
).split()


class Difference(NamedTuple):
    """One setting in which a command differs from the command that started an instance."""

    description: str  # for messages, so it never holds the value
    value: object = None  # the command's


@functools.lru_cache(maxsize=1000)
def is_compared_variable(name: str, ignored: tuple[str, ...]) -> bool:
    """Return whether the inherited variable `name` counts. `ignored` is session.ignoreEnv."""
    if name in ignored or name in _INTERNAL_TOKENS:
        return False
    if is_secret_name(name):
        return True
    return not (re.fullmatch(_IGNORED_VARIABLES, name, re.VERBOSE) or matches_any(name, ignored))


def list_variable_differences(started: ServerSpec, current: ServerSpec, executable: str) -> list[Difference]:
    """Compare the variables that the entry names and, if it runs any command, those that it inherits."""
    differing = {name for name, _ in started.environ.items() ^ current.environ.items()}
    named = {name.upper() if WINDOWS else name for name, _ in (*started.variables, *current.variables)}
    names = {name for name in differing if name.removeprefix("ENT_") in named}
    differing -= {name.upper() if WINDOWS else name for name, _ in current.env}  # the entry overrides these
    if current.argv or current.has_commands():
        names.update(name for name in differing if is_compared_variable(name, current.policy.ignore_env))
    if f"{os.sep}shims{os.sep}" in executable:  # a version manager's shim selects the real executable by these
        names.update(name for name in differing if name.endswith("_VERSION") and "ENV_" in name)
    if current.url:
        names.update(differing.intersection(PROXY_VARIABLES))
    return [Difference(f"variable {name}", current.environ.get(name)) for name in sorted(names)]


def is_same_executable(first: str, second: str) -> bool:
    """Resolve links in the directory only: a virtual environment's `python` is a link to the base interpreter."""
    if first == second:
        return True
    first_directory, first_name = os.path.split(first)
    second_directory, second_name = os.path.split(second)
    return first_name == second_name and os.path.realpath(first_directory) == os.path.realpath(second_directory)


def list_process_differences(started: ServerSpec, current: ServerSpec, started_executable: str) -> list[Difference]:
    executable = resolve_executable(current)
    comparisons = (
        ("the working directory", current.cwd, current.cwd == started.cwd),
        ("the executable", executable, is_same_executable(executable, started_executable)),
        ("the umask", current.umask, current.umask == started.umask),
        ("a resource limit", tuple(current.limits), current.limits == started.limits),
    )
    return [Difference(description, value) for description, value, is_same in comparisons if not is_same]


def digest_connection_settings(spec: ServerSpec) -> str:
    """Return a digest of a remote server's certificate files and of the location of its OAuth credentials."""
    files = TlsFiles.of(spec)
    return digest(files, files.stamps(), user_folder(spec.environ, "data"))


def digest_environment(spec: ServerSpec) -> str:
    """Return a digest of the inherited settings that a user might change to fix a server that failed to start."""
    ignored = spec.policy.ignore_env
    variables = sorted(pair for pair in spec.environ.items() if is_compared_variable(pair[0], ignored))
    return digest(variables, resolve_executable(spec))


# ---- The decision --------------------------------------------------------------------------------


class SessionKey(NamedTuple):
    """Identifies the instances that can serve a command: entry, project and session name."""

    spec: ServerSpec
    lifetime: Lifetime
    name: str  # given by --session
    command_id: str = ""  # set if the instance is temporary, and so belongs to that one command

    @property
    def project(self) -> str:
        return self.spec.project

    @property
    def scope(self) -> tuple[str, ...]:
        return self.spec.name, self.spec.source, self.spec.project, self.name

    @property
    def is_shareable(self) -> bool:
        """Whether the session type lets an instance serve more than one command."""
        return self.lifetime is not Lifetime.STATELESS

    def format_command(self, action: str, *arguments: str) -> str:
        """Return the `mcpc session` command that applies `action` to this key's instances."""
        session = ("--session", self.name) if self.name else ()
        return shlex.join(("mcpc", "session", action, self.spec.name, *session, *arguments))


_LISTING_ID_PREFIX = "listing "


def generate_listing_id() -> str:
    """Return a `SessionKey.command_id` for an instance that serves one listing."""
    return _LISTING_ID_PREFIX + os.urandom(6).hex()


def build_session_key(spec: ServerSpec, lifetime: Lifetime, name: str, project: str, command_id: str) -> SessionKey:
    runs_in_project_root = spec.argv and spec.source and not spec.folder and not has_relative_paths(spec)
    spec = spec._replace(project=project, cwd=project if runs_in_project_root else spec.cwd)
    return SessionKey(spec, lifetime, name, command_id)


class Purpose(enum.Enum):
    """Why a command needs an instance."""

    CALL = enum.auto()  # to use the server's state
    LIST = enum.auto()  # to read definitions only: a temporary instance replaces a rejection
    JOIN = enum.auto()  # as LIST, but any running instance of the key will do
    ACCEPT = enum.auto()  # for `session start`, which accepts what would be rejected
    RESTART = enum.auto()  # for `session restart`: a separate instance replaces a rejection


class SessionRequest(NamedTuple):
    key: SessionKey
    caller_id: str  # from `Invocation.identify_caller`
    is_agent: bool
    purpose: Purpose = Purpose.CALL


class Condition(enum.Enum):
    """What a command finds when it compares an instance with what it would start itself."""

    CURRENT = "current"
    ENTRY_CHANGED = "entry changed"
    FILE_CHANGED = "file changed"  # a named or declared file, or the project directory
    SOURCE_CHANGED = "source changed"  # a file beside the script, which is a guess
    ENVIRONMENT_DIFFERS = "environment differs"
    REPLACED = "replaced"  # terminated because its entry or one of its files changed
    IDLE_TIMEOUT = "idle timeout"
    TERMINATED = "terminated"  # for any other reason
    HIDDEN = "hidden"  # it runs in a daemon that the command cannot reach


class InstanceStatus(NamedTuple):
    """All that the decision may know about one instance, from one caller's point of view."""

    condition: Condition
    is_stateful: bool  # it has served a write or, if it is persistent, any call
    is_persistent: bool
    is_remote: bool
    is_used_by_caller: bool  # while it was stateful
    is_needed_by_others: bool  # if stateful: protected for another agent; else: busy, or used by another caller
    reason: str = ""  # the condition's details, for messages


class SessionAction(enum.Enum):
    USE = enum.auto()
    START = enum.auto()  # leave the instance as it is, and use another
    START_AND_REPORT = enum.auto()
    RESTART = enum.auto()
    RESTART_AND_REPORT = enum.auto()
    REJECT = enum.auto()


def decide_session_action(instance: InstanceStatus, request: SessionRequest) -> SessionAction:
    """Return what happens to one instance before a call. It does no I/O."""
    if instance.condition is Condition.CURRENT:
        return SessionAction.USE
    if not instance.is_stateful:
        return _decide_without_state(instance)
    is_protected = instance.is_persistent or (request.is_agent and instance.is_used_by_caller)
    if instance.condition is Condition.ENTRY_CHANGED:
        return SessionAction.RESTART_AND_REPORT
    if instance.condition is Condition.FILE_CHANGED:
        return SessionAction.REJECT if instance.is_persistent else SessionAction.RESTART_AND_REPORT
    if instance.condition in (Condition.REPLACED, Condition.IDLE_TIMEOUT, Condition.TERMINATED):
        return _decide_after_termination(instance, request, is_protected)
    if is_protected:
        return SessionAction.REJECT
    if instance.condition is Condition.SOURCE_CHANGED and not instance.is_needed_by_others:
        return SessionAction.RESTART_AND_REPORT
    return SessionAction.START_AND_REPORT


def _decide_without_state(instance: InstanceStatus) -> SessionAction:
    if instance.condition in (Condition.ENTRY_CHANGED, Condition.FILE_CHANGED, Condition.SOURCE_CHANGED):
        return SessionAction.RESTART
    if instance.condition is Condition.ENVIRONMENT_DIFFERS and not instance.is_needed_by_others:
        return SessionAction.RESTART
    return SessionAction.START


def _decide_after_termination(instance: InstanceStatus, request: SessionRequest, is_protected: bool) -> SessionAction:
    is_expected = (
        instance.condition is Condition.REPLACED
        or (instance.condition is Condition.IDLE_TIMEOUT and not request.is_agent)  # a daily job must not fail
        or (instance.is_remote and not instance.is_persistent)  # servers expire sessions routinely
    )
    if is_protected and instance.is_used_by_caller and not is_expected:
        return SessionAction.REJECT
    return SessionAction.START_AND_REPORT


# ---- The registry --------------------------------------------------------------------------------

MAX_RECORDS = 100  # of one entry's terminated instances
_ANY_CALLER = "*"


class InstanceRecord(NamedTuple):
    """What other processes, and later daemons, can know about an instance."""

    id: str
    server: str
    session: str
    project: str
    pid: int | None  # none for a remote session
    started_at: float
    daemon_lock: str  # a lock file that its daemon holds until it exits; "" for a temporary instance
    is_persistent: bool
    state_users: list[str]  # the callers that have used it while it was stateful
    termination: str = ""  # the value of a `Condition`, once it is terminated
    reason: str = ""


class RegistryTable(NamedTuple):
    """The records of one entry. It is never modified."""

    records: Mapping[str, InstanceRecord] = types.MappingProxyType({})  # by id, oldest first
    acknowledgements: frozenset[str] = frozenset()  # "ID CALLER": that caller has been told about that instance
    pinned_projects: frozenset[str] = frozenset()  # where `session start` has made the entry persistent

    @classmethod
    def decode(cls, stored: Json) -> RegistryTable:
        records = {fields[0]: InstanceRecord(*fields) for fields in stored["records"]}
        return cls(records, frozenset(stored["acknowledgements"]), frozenset(stored["pinned"]))

    def encode(self) -> Json:
        return {
            "records": [list(record) for record in self.records.values()],
            "acknowledgements": sorted(self.acknowledgements),
            "pinned": sorted(self.pinned_projects),
        }

    def merge(self, other: RegistryTable) -> RegistryTable:
        records = {**self.records, **other.records}
        acknowledgements = self.acknowledgements | other.acknowledgements
        return RegistryTable(records, acknowledgements, self.pinned_projects | other.pinned_projects)

    def is_acknowledged(self, record: InstanceRecord, caller_id: str) -> bool:
        return f"{record.id} {caller_id}" in self.acknowledgements

    def is_settled(self, record: InstanceRecord) -> bool:
        """Return whether every caller that must be told about a terminated instance has been."""
        callers = (*record.state_users, _ANY_CALLER)
        return not record.state_users or all(self.is_acknowledged(record, caller_id) for caller_id in callers)


class InstanceRegistry:
    """The records of instances, in one file for each entry, so that sandboxed commands can read them.

    The records of temporary instances stay in memory until their command ends.
    """

    def __init__(self, env: Mapping[str, str], daemon_lock: str) -> None:
        self._env = env
        self._daemon_lock = daemon_lock
        self._cache = Cache()
        self._temporary_tables: dict[str, dict[str, RegistryTable]] = {}  # by command id and file name
        self._lock = threading.Lock()

    @functools.cached_property
    def _directories(self) -> list[str]:
        return list_storage_directories(self._env, "state")

    @staticmethod
    @functools.lru_cache(maxsize=1000)
    def _get_file_name(server: str, source: str) -> str:
        return f"{digest(server, source, get_host_name())}.json"

    def _read_file(self, directory: str, file_name: str) -> RegistryTable | None:
        return self._cache.get([f"{directory}{os.sep}instances{os.sep}{file_name}"], RegistryTable.decode)

    def _read_files(self, file_name: str) -> RegistryTable:
        tables = [table for directory in self._directories if (table := self._read_file(directory, file_name))]
        return functools.reduce(RegistryTable.merge, tables) if tables else RegistryTable()

    def read_entry(self, server: str, source: str) -> RegistryTable:
        return self._read_files(self._get_file_name(server, source))

    def read(self, key: SessionKey) -> RegistryTable:
        """Return the records that concern a command. One that asks for a stateless session sees only its own."""
        file_name = self._get_file_name(key.spec.name, key.spec.source)
        table = self._read_files(file_name) if key.is_shareable else RegistryTable()
        if not key.command_id:
            return table
        temporary = self._temporary_tables.setdefault(key.command_id, {}).get(file_name)
        return table.merge(temporary) if temporary else table

    def _update_file(self, file_name: str, update: Callable[[RegistryTable], RegistryTable]) -> None:
        directory = self._directories[0]
        with self._lock, contextlib.closing(FileLock(os.path.join(directory, "locks", "instances"))) as file_lock:
            with contextlib.suppress(OSError):  # nothing is writable, and the cache then keeps the table in memory
                file_lock.acquire(5)
            table = update(self._read_file(directory, file_name) or RegistryTable())
            table = self._prune(table, self._read_files(file_name).records)
            self._cache.put([os.path.join(directory, "instances", file_name)], table.encode(), table)

    def _prune(self, table: RegistryTable, known_ids: Iterable[str]) -> RegistryTable:
        terminated = [record for record in table.records.values() if not self.is_running(record)]
        dropped_ids = {record.id for record in terminated if table.is_settled(record)}
        dropped_ids.update(record.id for record in terminated[:-MAX_RECORDS])
        records = {record.id: record for record in table.records.values() if record.id not in dropped_ids}
        kept_ids = {*records, *known_ids} - dropped_ids
        acknowledgements = frozenset(text for text in table.acknowledgements if text.split()[0] in kept_ids)
        return RegistryTable(records, acknowledgements, table.pinned_projects)

    def _add(self, key: SessionKey, addition: RegistryTable, is_temporary: bool) -> None:
        file_name = self._get_file_name(key.spec.name, key.spec.source)
        if not is_temporary:
            return self._update_file(file_name, lambda table: table.merge(addition))
        with self._lock:
            tables = self._temporary_tables.get(key.command_id, {})  # none once the command has ended
            tables[file_name] = tables.get(file_name, RegistryTable()).merge(addition)

    def save(self, key: SessionKey, record: InstanceRecord) -> None:
        self._add(key, RegistryTable({record.id: record}), is_temporary=not record.daemon_lock)

    def acknowledge(self, key: SessionKey, record: InstanceRecord, *caller_ids: str) -> None:
        acknowledgements = frozenset(f"{record.id} {caller_id}" for caller_id in caller_ids)
        self._add(key, RegistryTable(acknowledgements=acknowledgements), is_temporary=not record.daemon_lock)

    def acknowledge_all_terminations(self, caller_id: str) -> None:
        """Record that `caller_id` has stopped the daemon, and so need not be told about its instances."""

        def acknowledge(table: RegistryTable) -> RegistryTable:
            ids = [record.id for record in table.records.values() if not self.is_running(record)]
            added = frozenset(f"{record_id} {each}" for record_id in ids for each in (caller_id, _ANY_CALLER))
            return table.merge(RegistryTable(acknowledgements=added))

        for file_name in self._list_file_names():
            if self._read_files(file_name).records:
                self._update_file(file_name, acknowledge)

    def set_pinned(self, key: SessionKey, is_pinned: bool) -> None:
        def update(table: RegistryTable) -> RegistryTable:
            projects = table.pinned_projects - {key.project}
            return table._replace(pinned_projects=projects | {key.project} if is_pinned else projects)

        if not key.name and is_pinned != self.is_pinned(key.spec, key.project):
            self._update_file(self._get_file_name(key.spec.name, key.spec.source), update)

    def is_pinned(self, spec: ServerSpec, project: str) -> bool:
        return project in self.read_entry(spec.name, spec.source).pinned_projects

    def forget_command(self, command_id: str) -> None:
        self._temporary_tables.pop(command_id, None)

    def is_running(self, record: InstanceRecord) -> bool:
        return not record.termination and (self.is_local(record) or is_held(record.daemon_lock))

    def is_local(self, record: InstanceRecord) -> bool:
        """Return whether the instance belongs to this process."""
        return record.daemon_lock in ("", self._daemon_lock)

    def is_hidden(self, record: InstanceRecord) -> bool:
        return not self.is_local(record) and self.is_running(record)

    def _list_file_names(self) -> set[str]:
        paths = [path for directory in self._directories for path in list_directory(f"{directory}{os.sep}instances")]
        return {os.path.basename(path) for path in paths if path.endswith(".json")}

    def list_hidden_records(self) -> list[InstanceRecord]:
        tables = map(self._read_files, sorted(self._list_file_names()))
        return [record for table in tables for record in table.records.values() if self.is_hidden(record)]

    def has_hidden_daemon(self) -> bool:
        locks = [path for directory in self._directories for path in list_directory(f"{directory}{os.sep}daemons")]
        return any(is_held(path) for path in locks if path != self._daemon_lock)


# ---- Instances -----------------------------------------------------------------------------------

IDLE_TIMEOUT = 600.0
STATEFUL_IDLE_TIMEOUT = 8 * 3600.0
MAX_USERS = 256  # remembered for one instance


def get_busy_timeout(timers: Timers, needs_user_action: bool) -> float:
    """Return how long to wait for a busy server; less if only a user's action can end the wait."""
    return timers.busy / 6 if needs_user_action else timers.busy


class ProcessState:
    """What mcpc knows about one process or one remote session. Its `Instance` modifies it, under its lock."""

    def __init__(self, channel: Channel | None = None) -> None:
        self.channel = channel
        self.id = os.urandom(6).hex()
        self.started_at = time.time()
        self.users: list[str] = []
        self.state_users: list[str] = []  # those that have used it while it was stateful
        self.browser_users: list[str] = []  # the agents that have written to it, the latest last
        self.is_termination_saved = False


def append_bounded(caller_ids: list[str], caller_id: str) -> list[str]:
    """Return a new list with `caller_id` last, so that other threads can read the old one without a lock."""
    others = [other for other in caller_ids if other != caller_id]
    return [*others, caller_id][-MAX_USERS:]


class Instance:
    """One server's connection in the pool, with the state of its current process. Any thread may use it."""

    def __init__(self, key: SessionKey, pool: Pool, creator_id: str) -> None:
        self.key = key  # of the latest command that it has served, whose policy applies
        self.spec = key.spec  # with which it was started
        self.creator_id = creator_id
        self.server = Server(self.spec, pool.reaper, is_long_lived=not key.command_id)
        self.connection = self.server.connection
        self.state = ProcessState()
        self.write_lock = WriteLock(self.spec)
        self.open_calls: list[Runner] = []  # only `CallStore` adds and removes them; others read a copy
        self.retirement: tuple[Condition, str] | None = None  # once it is to serve no further command
        self.is_terminated = threading.Event()
        self._pool = pool
        self._lock = threading.Lock()
        self._executable = resolve_executable(self.spec)
        self._connection_settings = digest_connection_settings(self.spec) if self.spec.url else ""
        self._accepted: dict[str, set[Difference]] = {}  # by caller
        self._attached_leases: set[Lease] = set()
        self._running_calls: set[Call] = set()
        self._replaced_channel: Channel | None = None  # the latest that was retired for a changed file
        self._route_paths = cache_paths(self.spec, "routes", self.spec.definition())
        self._cached_route = pool.cache.get(self._route_paths, self._decode_route)
        self.connection.route = self._cached_route
        self.connection.on_end = lambda reason: self._track_channel()
        self.connection.listeners.append(self._on_notification)
        if self.spec.argv:
            conflicts = ConflictResolver(self, pool)
            self.connection.before_start = conflicts.prepare_start
            self.connection.recover_from_start_failure = conflicts.recover_from_start_failure
        if self.spec.source:
            self.server.on_catalog = self._cache_catalog

    @staticmethod
    def _decode_route(stored: Json) -> Route | None:
        return Route(*stored["route"]) if time.time() - stored["at"] < DAY else None

    def _cache_catalog(self, catalog: Catalog) -> None:
        channel = self.connection.channel
        if channel and not (channel.tools_changed and self.state.users):
            snapshot = channel.transport.snapshot
            self._pool.catalogs.put(self.spec, Listing(catalog, snapshot.sources if snapshot else None))

    def _on_notification(self, message: Json) -> None:
        if message["method"] == "notifications/tools/list_changed" and self.state.users and self.spec.source:
            with contextlib.suppress(ConfigError):
                self._pool.catalogs.drop(self.spec)

    @property
    def display_name(self) -> str:
        return one_line(self.connection.redact(self.spec.name), 80)

    @property
    def label(self) -> str:
        session = f" (session '{self.key.name}')" if self.key.name else ""
        return f"server '{self.display_name}'{session}"

    @property
    def pid(self) -> int | None:
        channel = self.connection.channel
        return channel.transport.pid if channel else None

    @property
    def is_persistent(self) -> bool:
        return self.key.lifetime is Lifetime.PERSISTENT

    @property
    def is_stateful(self) -> bool:
        return bool(self.state.state_users)

    def is_protected_for_anyone(self) -> bool:
        return self.is_stateful and (self.is_persistent or any(map(is_agent_id, self.state.state_users)))

    def is_running(self) -> bool:
        return self.connection.state in (ConnectionState.OPEN, ConnectionState.STARTING)

    def is_busy(self) -> bool:
        """Return whether terminating it would interrupt a command, an open call or a cancelled request."""
        return self._pool.is_referenced(self) or bool(self.spec.argv and self.connection.abandoned())

    def attach(self, lease: Lease) -> None:
        self._attached_leases.add(lease)

    def detach(self, lease: Lease) -> None:
        self._attached_leases.discard(lease)

    def is_attached(self) -> bool:
        """Return whether a running command, such as a batch or a `watch`, will use it again."""
        return bool(self._attached_leases)

    def get_idle_timeout(self) -> float:
        return self.key.spec.policy.max_idle or (STATEFUL_IDLE_TIMEOUT if self.is_stateful else IDLE_TIMEOUT)

    def apply_key(self, key: SessionKey) -> None:
        """Take the policy and the session type of a command, neither of which needs a restart."""
        has_new_type = key.lifetime is not self.key.lifetime
        self.key = key
        if has_new_type:
            with self._lock:
                self._save_record()

    def refresh(self) -> Channel | None:
        """Notice an exit or a restart, and bring the registry up to date. Return the open channel."""
        self.connection.live_channel()
        return self._track_channel()

    def _track_channel(self) -> Channel | None:
        with self._lock:
            channel = self.connection.channel
            if (self.retirement or channel is not self.state.channel) and not self.state.is_termination_saved:
                self._save_record()
            if channel is not self.state.channel:
                self.state = ProcessState(channel)
                self._accepted = {}
                self._save_record()
            return channel

    def _get_termination(self) -> tuple[Condition, str] | None:
        channel = self.state.channel
        if channel is self.connection.channel or self.connection.closed:
            return self.retirement
        condition = Condition.REPLACED if channel is self._replaced_channel else Condition.TERMINATED
        return condition, self.connection.ended

    def _save_record(self) -> None:
        state = self.state
        daemon_lock = "" if self.key.command_id else self._pool.daemon_lock
        if not state.channel or not (daemon_lock or state.state_users):
            return
        identity = (state.id, self.display_name, self.key.name, self.key.project, state.channel.transport.pid)
        record = InstanceRecord(*identity, state.started_at, daemon_lock, self.is_persistent, state.state_users)
        if termination := self._get_termination():
            record = record._replace(termination=termination[0].value, reason=termination[1])
            state.is_termination_saved = True
        self._pool.registry.save(self.key, record)

    def record_start(self, previous_reason: str) -> None:
        """Record a completed handshake. `previous_reason` says why the connection's last channel ended."""
        self._track_channel()
        route = self.connection.route
        if route and route != self._cached_route:
            self._cached_route = route
            self._pool.cache.put(self._route_paths, {"route": route, "at": time.time()}, route)
        self._pool.log(f"restarted {self.label}: {previous_reason}" if previous_reason else f"started {self.label}")

    def can_hold_state(self, channel: Channel) -> bool:
        return self.key.spec.policy.keeps_state and channel.transport.can_hold_state()

    def record_use(self, channel: Channel, caller_id: str, is_write: bool) -> bool:
        """Record that `caller_id` uses `channel`. Return False if that is no longer the current channel."""
        with self._lock:
            state = self.state
            if channel is not state.channel:
                return False
            if caller_id not in state.users:
                state.users = append_bounded(state.users, caller_id)
            uses_state = is_write or state.state_users or self.is_persistent
            if uses_state and caller_id not in state.state_users and self.can_hold_state(channel):
                state.state_users = append_bounded(state.state_users, caller_id)
                self._save_record()
        return True

    def add_running_call(self, call: Call) -> None:
        self._running_calls.add(call)

    def remove_running_call(self, call: Call) -> None:
        self._running_calls.discard(call)

    def list_running_calls(self) -> list[Call]:
        return list(self._running_calls)

    def claim_browser(self, agent_id: str) -> None:
        with self._lock:
            self.state.browser_users = append_bounded(self.state.browser_users, agent_id)

    def _list_differences(self, spec: ServerSpec) -> list[Difference]:
        differences = list_variable_differences(self.spec, spec, self._executable)
        if spec.argv:
            return differences + list_process_differences(self.spec, spec, self._executable)
        settings = digest_connection_settings(spec)
        if settings != self._connection_settings:
            differences.append(Difference("a certificate file or the directory of OAuth credentials", settings))
        if not differences and spec.file_digest == self.spec.file_digest:
            if spec.definition() != self.spec.definition():
                differences.append(Difference("a header", spec.definition()))
        return differences

    def _find_change(self, request: SessionRequest) -> tuple[Condition, str]:
        spec = request.key.spec
        if spec.revision != self.spec.revision and spec.definition() != self.spec.definition():
            return Condition.ENTRY_CHANGED, "its entry was edited"
        accepted = self._accepted.get(request.caller_id, set())
        differences = self._list_differences(spec) if spec is not self.spec else []
        pending = [difference.description for difference in differences if difference not in accepted]
        channel = self.connection.channel
        snapshot = channel.transport.snapshot if channel else None
        if snapshot and (path := snapshot.find_changed_file(spec.policy.watch)):
            return Condition.FILE_CHANGED, describe_changed_file(path)
        if spec.file_digest != self.spec.file_digest and not pending and Difference(spec.file_digest) not in accepted:
            return Condition.FILE_CHANGED, "its envFile or a ${file:...} changed"
        if snapshot and (path := snapshot.find_changed_source(spec.policy.watch)):
            return Condition.SOURCE_CHANGED, describe_changed_file(path)
        if pending:
            shown = ", ".join(pending[:3]) + (f" and {len(pending) - 3} more" if len(pending) > 3 else "")
            return Condition.ENVIRONMENT_DIFFERS, f"{shown} {'differs' if len(pending) == 1 else 'differ'}"
        return Condition.CURRENT, ""

    def inspect(self, request: SessionRequest) -> InstanceStatus:
        """Compare the instance with what `request` would start. It reads the file system."""
        return self.get_status(request, *self._find_change(request))

    def get_status(self, request: SessionRequest, condition: Condition, reason: str) -> InstanceStatus:
        is_busy = self.is_busy()  # read first: an instance that is not busy cannot become stateful
        state = self.state
        state_users = state.state_users if request.key.spec.policy.keeps_state else []
        if state_users:
            is_needed = any(is_agent_id(user) and user != request.caller_id for user in state_users)
        else:
            is_needed = is_busy or any(user != request.caller_id for user in state.users)
        is_persistent = request.key.lifetime is Lifetime.PERSISTENT
        is_used = request.caller_id in state_users
        is_remote = bool(self.spec.url)
        return InstanceStatus(condition, bool(state_users), is_persistent, is_remote, is_used, is_needed, reason)

    def accept_differences(self, request: SessionRequest) -> None:
        spec = request.key.spec
        with self._lock:
            accepted = self._accepted.setdefault(request.caller_id, set())
            accepted.update(self._list_differences(spec), [Difference(spec.file_digest)])
        channel = self.connection.channel
        if channel and channel.transport.snapshot:
            channel.transport.snapshot.accept_changes()

    def replace_process(self, channel: Channel, reason: str) -> None:
        """Retire `channel` because a file changed. The next request starts a new process."""
        self._replaced_channel = channel
        self.connection.retire(channel, reason)
        self._track_channel()

    def retire(self, condition: Condition, reason: str) -> None:
        """Serve no further command. Only the pool calls this, under its lock."""
        self.retirement = self.retirement or (condition, reason)

    def terminate(self, wait: bool = True) -> None:
        """Close the connection of a retired instance. With `wait`, its processes have exited on return."""
        assert self.retirement
        try:
            reason = self.retirement[1] if self.refresh() else self.connection.ended or self.retirement[1]
            self.connection.close(reason, wait)
            self._pool.log(f"terminated {self.label}: {reason}")
        finally:
            self.is_terminated.set()

    def describe(self) -> Json:
        if self.refresh():
            state = "running"
        else:
            state = "starting" if self.is_running() else "ended"
        return {
            "server": self.display_name,
            "session": self.key.name or None,
            "type": self.key.lifetime.value,
            "state": state,
            "pid": self.pid,
            "project": self.key.project,
            "uptime": round(time.time() - self.state.started_at),
            "idle": round(self._pool.get_idle_seconds(self)),
        }


def is_agent_id(caller_id: str) -> bool:
    return caller_id.startswith(("agent ", "harness "))


def describe_changed_file(path: str) -> str:
    return f"{path} changed (session.watch selects the watched files)"


# ---- Busy instances ------------------------------------------------------------------------------


def describe_work(instance: Instance) -> tuple[str, str]:
    """Return what an instance is busy with, and a hint with the commands that would free it."""
    restart_command = instance.key.format_command("restart")
    for runner in list(instance.open_calls):
        call = runner.call
        work = f"call {call.id} ({call.label})"
        if isinstance(runner.step, Ask):
            return f"{work}, which waits for an answer", f"mcpc answer {call.id} ..., or mcpc cancel {call.id}"
        return work, f"mcpc wait {call.id}, or mcpc cancel {call.id}, or {restart_command}"
    for request in instance.connection.abandoned():
        work = f"{request.label}, which was cancelled {duration(time.monotonic() - request.at)} ago"
        return work, f"try again later, or stop that work: {restart_command}"
    return "another command", f"try again later, or stop it: {instance.key.format_command('stop')}"


def is_stuck(instance: Instance, timers: Timers) -> bool:
    """Return whether a hybrid instance has been unresponsive for `timers.stuck` since a cancellation."""
    if instance.key.lifetime is not Lifetime.HYBRID or instance.open_calls or instance.connection.is_busy():
        return False
    abandoned = instance.connection.abandoned()
    return bool(abandoned) and time.monotonic() - abandoned[-1].at > timers.stuck


def wait_until_responsive(instance: Instance, context: Context) -> None:
    """Return once the server can take a request. Only a health check or `is_stuck` terminates it."""
    connection = instance.connection
    has_health_check = instance.key.spec.policy.health_check
    if not (has_health_check or instance.open_calls or connection.abandoned()):
        return
    channel = connection.live_channel()
    if not channel:
        return
    if has_health_check and not instance.open_calls:
        if not channel.is_busy() and not connection.ping(channel, context, min(5, context.silence)):
            connection.retire(channel, "it did not respond to a health check")
        return
    is_eliciting = any(isinstance(runner.step, Ask) for runner in list(instance.open_calls))
    timeout = min(context.start_limit, get_busy_timeout(context.timers, needs_user_action=is_eliciting))
    if connection.ping(channel, context, min(2, timeout)):
        return
    if is_stuck(instance, context.timers):
        return connection.retire(channel, f"it was unresponsive since {describe_work(instance)[0]}")
    if timeout > 2:
        context.notice(f"waiting for {instance.label}, which is busy with {describe_work(instance)[0]}")
        if connection.ping(channel, context, timeout - 2):
            return
    work, hint = describe_work(instance)
    raise Unreachable(f"{instance.label} is busy with {work}; nothing was sent", fix=hint)


# ---- Conflicts between instances -----------------------------------------------------------------

_CONFLICT_TEXT = r"(?i)\bin use\b|EADDRINUSE|\block(ed|file)?\b|already running|SingletonLock"


class InstanceConflict(Unreachable):
    """A server failed to start while another instance, which cannot be terminated, is running."""


class ConflictResolver:
    """Frees the port, lock or database file that another instance may hold, for the start of one instance."""

    def __init__(self, instance: Instance, pool: Pool) -> None:
        self._instance = instance
        self._pool = pool

    def _list_named_files(self, spec: ServerSpec) -> set[str]:
        paths = [os.path.join(spec.cwd, path) for path in list_named_paths(spec)]
        return {os.path.realpath(path) for path in paths if os.path.isfile(path)}

    def _list_other_instances(self) -> list[Instance]:
        return [other for other in self._pool.list_instances() if other is not self._instance and other.spec.argv]

    def _list_instances_of_entry(self) -> list[Instance]:
        name = self._instance.spec.name
        return [other for other in self._list_other_instances() if other.spec.name == name]

    def _list_database_holders(self) -> list[Instance]:
        """Return the instances that name one of this entry's DuckDB files, and run or began to start earlier."""
        instances = self._pool.list_instances()
        earlier = list(itertools.takewhile(lambda other: other is not self._instance, instances))
        others = [other for other in self._list_other_instances() if other.connection.channel or other in earlier]
        if not others:
            return []
        files = self._list_named_files(self._instance.spec)
        databases = {path for path in files if detect_database_format(path) == "duckdb"}
        return [other for other in others if databases and databases & self._list_named_files(other.spec)]

    def _may_terminate(self, other: Instance) -> bool:
        is_listing = self._instance.key.command_id.startswith(_LISTING_ID_PREFIX)
        return not (other.is_stateful if is_listing else other.is_protected_for_anyone())

    def _terminate(self, other: Instance, reason: str) -> bool:
        """Terminate `other` and wait for its exit. Return False if it is busy or must stay."""

        def is_expendable(instance: Instance) -> bool:
            return self._may_terminate(instance) and not instance.is_busy()

        is_retired = self._pool.retire_if_idle(other, Condition.TERMINATED, reason, is_expendable)
        if is_retired:
            other.is_terminated.wait()
        return is_retired

    def prepare_start(self, context: Context) -> None:
        """Wait for the entry's terminating instances. Terminate an unprotected holder of its DuckDB file."""
        for other in self._list_instances_of_entry():
            if self._pool.is_terminating(other):
                other.is_terminated.wait()
        reason = f"an instance in {self._instance.key.project} needed its DuckDB file"
        deadline = time.monotonic() + context.timers.busy
        for other in self._list_database_holders():
            while self._may_terminate(other) and not self._terminate(other, reason) and time.monotonic() < deadline:
                context.sleep(0.02)

    def recover_from_start_failure(self, error: StartFailure) -> bool:
        """Return True after terminating other instances of the entry. Raise if one runs and must stay."""
        key = self._instance.key
        has_evidence = re.search(_CONFLICT_TEXT, error.message)
        reason = f"an instance in {key.project} failed to start while it was running"
        has_terminated = False
        for other in self._list_instances_of_entry():
            differs_only_in_environment = other.key.scope == key.scope
            if other.is_stateful and differs_only_in_environment and not has_evidence:
                continue  # the command's own variables are the likelier cause
            if other.connection.channel:
                has_terminated |= self._terminate(other, reason)
        if not has_terminated and (hint := self.describe_conflict()):
            raise InstanceConflict(error.message, fix=hint)
        return has_terminated

    def describe_conflict(self) -> str:
        """Return a hint that names another running instance and the command that stops it; "" if there is none."""
        spec = self._instance.spec
        others = [*self._list_database_holders(), *self._list_instances_of_entry()]
        running = [(other.spec.name, other.key.project, other.pid) for other in others]
        registry = self._pool.registry
        records = registry.read_entry(spec.name, spec.source).records.values()
        running += [(spec.name, record.project, record.pid) for record in records if registry.is_hidden(record)]
        for name, project, pid in filter(all, running):
            command = shlex.join(("mcpc", "session", "stop", name, "--pid", str(pid)))
            return f"another instance in {project} may hold a port or a lock; to stop it and lose its state: {command}"
        return ""


# ---- The pool ------------------------------------------------------------------------------------

MAX_INSTANCES = 32
MAX_INSTANCES_PER_KEY = 4


class InstanceUsage:
    """The pool's data on one instance, which it reads and writes under its lock."""

    def __init__(self) -> None:
        self.reference_count = 0
        self.last_used_at = time.time()
        self.is_terminating = False


class InstanceReference:
    """One count on an instance, until the end of a `with` block. While any is held, the instance is busy."""

    def __init__(self, instance: Instance, release: Callable[[Instance], None]) -> None:
        self.instance = instance
        self._release = release

    def __enter__(self) -> Instance:
        return self.instance

    def __exit__(self, *error: object) -> None:
        self._release(self.instance)


class Pool:
    """The instances of one process: the daemon, or a command without one. It does no I/O under its lock."""

    def __init__(self, env: Mapping[str, str], daemon_lock: str = "", log: Callable[..., object] = ignore) -> None:
        self.daemon_lock = daemon_lock  # a lock file that the daemon holds until it exits; "" outside a daemon
        self.log = log  # takes a line and, optionally, a traceback
        self.reaper = Reaper()
        self.cache = Cache()
        self.documents = Documents()
        self.catalogs = CatalogCache(self.cache)
        self.registry = InstanceRegistry(env, daemon_lock)
        self._env = env
        self._usage: dict[Instance, InstanceUsage] = {}  # oldest first
        self._selection_locks = [threading.Lock() for _ in range(64)]
        self._lock = threading.RLock()

    def list_instances(self) -> list[Instance]:
        """Return all instances, including those that are retired and have not exited yet."""
        with self._lock:
            return list(self._usage)

    def list_shared_instances(self) -> list[Instance]:
        """Return the instances that can serve later commands, less those that never started."""
        instances = [each for each in self.list_instances() if not (each.key.command_id or each.retirement)]
        return [instance for instance in instances if instance.is_running() or instance.connection.ended]

    def get_selection_lock(self, key: SessionKey) -> threading.Lock:
        """Return the lock under which a command inspects and selects the instances of `key`."""
        return self._selection_locks[hash(key.scope) % len(self._selection_locks)]

    def is_referenced(self, instance: Instance) -> bool:
        usage = self._usage.get(instance)
        return bool(usage and usage.reference_count)

    def is_terminating(self, instance: Instance) -> bool:
        usage = self._usage.get(instance)
        return not usage or usage.is_terminating

    def get_idle_seconds(self, instance: Instance) -> float:
        usage = self._usage.get(instance)
        return time.time() - usage.last_used_at if usage and not usage.reference_count else 0

    def create_instance(self, key: SessionKey, creator_id: str) -> InstanceReference:
        instance = Instance(key, self, creator_id)
        with self._lock:
            self._usage[instance] = InstanceUsage()
            reference = self.reference(instance)
            if not key.command_id:
                shared = [other for other in self._usage if not (other.key.command_id or other.retirement)]
                self._evict([other for other in shared if other.key.scope == key.scope], MAX_INSTANCES_PER_KEY)
                self._evict([other for other in shared if not other.retirement], MAX_INSTANCES)
        return reference

    def _evict(self, instances: list[Instance], limit: int) -> None:
        def rank(instance: Instance) -> tuple[object, ...]:
            has_state = (instance.is_protected_for_anyone(), instance.is_stateful)
            return *has_state, instance.is_attached(), instance.is_running(), self._usage[instance].last_used_at

        idle = sorted((instance for instance in instances if not instance.is_busy()), key=rank)
        for instance in idle[: max(0, len(instances) - limit)]:
            self.retire(instance, Condition.TERMINATED, f"the limit of {limit} instances was reached")

    def reference(self, instance: Instance) -> InstanceReference:
        with self._lock:
            if usage := self._usage.get(instance):
                usage.reference_count += 1
        return InstanceReference(instance, self._release)

    def try_reference(self, instance: Instance) -> InstanceReference | None:
        """Return a reference, unless the instance is retired."""
        with self._lock:
            return None if instance.retirement else self.reference(instance)

    def _release(self, instance: Instance) -> None:
        with self._lock:
            if usage := self._usage.get(instance):
                usage.reference_count -= 1
                usage.last_used_at = time.time()
                if instance.retirement and not usage.reference_count:
                    self._begin_termination(instance)

    def retire(self, instance: Instance, condition: Condition, reason: str, force: bool = False) -> None:
        """Terminate an instance in the background: once it has no reference or, with `force`, at once."""
        with self._lock:
            instance.retire(condition, reason)
            if force or not self.is_referenced(instance):
                self._begin_termination(instance)

    def retire_if_idle(
        self, instance: Instance, condition: Condition, reason: str, predicate: Callable[[Instance], object]
    ) -> bool:
        """Retire an instance if it has no reference and `predicate`, which runs under the lock, is true."""
        with self._lock:
            is_retired = not self.is_referenced(instance) and bool(predicate(instance))
            if is_retired:
                self.retire(instance, condition, reason)
        return is_retired

    def _begin_termination(self, instance: Instance) -> None:
        if not self.is_terminating(instance):
            self._usage[instance].is_terminating = True
            spawn(self._terminate, instance)

    def _terminate(self, instance: Instance) -> None:
        try:
            instance.terminate()
        finally:
            with self._lock:
                del self._usage[instance]

    def terminate(self, instances: Sequence[Instance], reason: str) -> None:
        """Terminate `instances`, even busy ones, and wait for their exit."""
        for instance in instances:
            self.retire(instance, Condition.TERMINATED, reason, force=True)
        for instance in instances:
            instance.is_terminated.wait()

    def retire_idle_instances(self, timers: Timers) -> None:
        def has_timed_out(instance: Instance) -> bool:
            if instance.key.command_id or instance.is_attached():
                return False
            if instance.connection.state is ConnectionState.STARTING:
                return False
            has_started = instance.connection.channel or instance.connection.ended
            if has_started and self.get_idle_seconds(instance) <= instance.get_idle_timeout():
                return False
            return not instance.is_busy() or is_stuck(instance, timers)

        for instance in self.list_instances():
            reason = f"it was idle for {duration(instance.get_idle_timeout())} (session.maxIdle)"
            self.retire_if_idle(instance, Condition.IDLE_TIMEOUT, reason, has_timed_out)

    def end_command(self, command_id: str) -> None:
        """Terminate a command's temporary instances, each once its detached calls have ended."""
        for instance in self.list_instances():
            if instance.key.command_id == command_id:
                self.retire(instance, Condition.REPLACED, "its command ended")
        self.registry.forget_command(command_id)

    def close(self, reason: str) -> None:
        """Terminate every instance. A command leaves the wait to the reaper, unless its sandbox ends with it."""
        instances = self.list_instances()
        if self.daemon_lock or (instances and ends_with_command(self._env)):
            self.terminate(instances, reason)
            self.reaper.close()
            return
        for instance in instances:
            instance.retire(Condition.TERMINATED, reason)
            instance.terminate(wait=False)
        wait_until(lambda: not any(instance.write_lock.holder for instance in instances), SIGTERM_DELAY)


class OrphanCollector:
    """Terminates the instances whose entry or project directory is gone. Only the daemon's main thread uses it."""

    INTERVAL = 1.0  # seconds between checks

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._checked_at = time.monotonic()
        self._suspects: set[Instance] = set()

    def _find_reason(self, spec: ServerSpec) -> str:
        if not os.path.isdir(spec.project):
            return f"its project directory {spec.project} was removed"
        if not spec.source or spec.source.startswith(("/dev/", "/proc/")):  # such as --config /dev/stdin
            return ""
        if not os.path.exists(spec.source):
            return f"{spec.source} was removed"
        with contextlib.suppress(ConfigError):  # a file in the middle of an edit removes nothing
            if os.path.isfile(spec.source) and not self._has_entry(spec):
                return "its entry was removed"
        return ""

    def _has_entry(self, spec: ServerSpec) -> bool:
        document = self._pool.documents.load(spec.source)
        entries = source_entries(Source(spec.source, spec.dialect, document), as_dict(document.data.get("projects")))
        return spec.name in document.data or any(entry.name == spec.name for entry in entries)

    def collect(self) -> None:
        """Terminate an instance on its second consecutive check, since editors and git remove files briefly."""
        if time.monotonic() < self._checked_at + self.INTERVAL:
            return
        self._checked_at = time.monotonic()
        reasons = {instance: self._find_reason(instance.spec) for instance in self._pool.list_shared_instances()}
        suspects = {instance for instance, reason in reasons.items() if reason}
        for instance in suspects & self._suspects:
            self._pool.retire(instance, Condition.REPLACED, reasons[instance])
        self._suspects = suspects


# ---- Serializing writes --------------------------------------------------------------------------

_NO_LOCK_HINT = "if writes can safely overlap, add --no-lock or set session.parallelWrites"


class CallCoordinator(CallHooks):
    """Keeps one call to a local server from losing a write: by the write lock, and by restarting a stale process."""

    def __init__(self, policy: Policy, write_lock: WriteLock, lock_timeout: float, is_write: bool) -> None:
        self._policy = policy
        self._write_lock = write_lock
        self._is_write = is_write
        self._lock_timeout = lock_timeout
        self._needs_lock = is_write and not policy.parallel_writes
        self._has_lock = False
        self._active_snapshot: FileSnapshot | None = None  # of the process that is running this write
        self._stale_snapshots: list[FileSnapshot] = []  # of the processes that this call has replaced
        self._ending = threading.Lock()

    def before_connect(self, runner: Runner, context: Context) -> None:
        if not self._needs_lock or self._has_lock or not runner.connection.spec.argv:
            return
        is_nested = self._write_lock.holder.get("thread") == threading.get_ident()  # in a progress callback
        if not is_nested:
            self._wait_for_lock(runner, context)
        if runner.call.id:
            self.on_detach(runner)

    def _wait_for_lock(self, runner: Runner, context: Context) -> None:
        started_at = waiting_since = time.monotonic()
        previous_holder = None
        timeout = 0.0
        while not self._write_lock.acquire(runner.call.label, timeout):
            timeout = TICK
            context.check()
            holder = self._write_lock.find_holder()
            if context.timeout and holder and holder is not previous_holder:  # -t bounds the wait for each holder
                waiting_since = time.monotonic()
            previous_holder = holder
            has_timed_out = time.monotonic() - waiting_since > self._lock_timeout
            if (has_timed_out or "call" in holder) and not runner.call.may_have_run:
                raise self._build_lock_error(runner.connection.spec, holder)
            if time.monotonic() - started_at > 2:
                self._report_wait()
        self._has_lock = True

    def _build_lock_error(self, spec: ServerSpec, holder: Json) -> McpcError:
        description = "another command"
        hint = "try again later"
        if call_id := holder.get("call"):
            description = f"call {call_id} ({holder['tool']})"
            hint = f"to let it finish: mcpc wait {call_id}\n  to cancel it: mcpc cancel {call_id}"
        message = f"server '{one_line(spec.name, 80)}' runs one write at a time, and {description} holds the write lock"
        return Unreachable(f"{message}; nothing was sent", fix=f"{hint}\n  {_NO_LOCK_HINT}")

    def _report_wait(self) -> None:
        """Tell the user that the call is waiting for the write lock."""

    def before_send(self, runner: Runner, channel: Channel, context: Context) -> bool:
        snapshot = channel.transport.snapshot
        if not snapshot or self._active_snapshot:
            return True
        if (self._is_write or not runner.call.may_have_run) and self._replace_if_stale(runner, channel, snapshot):
            return False
        self._begin_write(snapshot)
        return True

    def _replace_if_stale(self, runner: Runner, channel: Channel, snapshot: FileSnapshot) -> bool:
        if self._stale_snapshots and (self._has_lock or not snapshot.overlapped_write):
            snapshot.accept_repeated_startup_changes(self._stale_snapshots[-1])
        path = snapshot.find_changed_file(self._policy.watch)
        if not path or len(self._stale_snapshots) == 2:  # a file that never stops changing must not block the call
            return False
        self._stale_snapshots.append(snapshot)
        self._replace_process(runner, channel, describe_changed_file(path))
        return True

    def _replace_process(self, runner: Runner, channel: Channel, reason: str) -> None:
        runner.connection.retire(channel, reason)

    def _begin_write(self, snapshot: FileSnapshot) -> None:
        if self._is_write:
            snapshot.begin_write()
            self._active_snapshot = snapshot

    def before_reply(self, runner: Runner, response: Json) -> None:
        snapshot = runner.channel.transport.snapshot if runner.channel else None
        if not (snapshot and self._is_write):
            return
        if self._needs_lock:  # the holder may be queued behind this call in the server, so the wait is bounded
            self._has_lock = self._write_lock.acquire(runner.call.label, 2.5)
        if response.get("action") == "accept" and (path := snapshot.find_changed_file(self._policy.watch)):
            message = f"the call was cancelled, because {describe_changed_file(path)} while it waited for input"
            raise OutcomeUnknown(message, fix="repeat the call, which restarts the server with the new content")
        self._begin_write(snapshot)
        if runner.call.id:
            self.on_detach(runner)

    def on_detach(self, runner: Runner) -> None:
        if self._has_lock:
            self._write_lock.publish_detached_holder(runner.call.id)

    def on_suspend_or_end(self, runner: Runner, context: Context) -> None:
        if self._active_snapshot and runner.may_still_run():
            if self._has_lock:
                self._write_lock.mark_cancelled()
            spawn(self._end_cancelled_write, runner, context.timers.grace)
        else:
            self._end_write()

    def _end_cancelled_write(self, runner: Runner, timeout: float) -> None:
        """A server may ignore the cancellation, and save after all."""
        wait_until(lambda: not runner.may_still_run(), timeout)
        self._end_write()

    def _end_write(self) -> None:
        with self._ending:
            if self._active_snapshot:
                self._active_snapshot.end_write()
                self._active_snapshot = None
            if self._has_lock:
                self._has_lock = False
                self._write_lock.release()


# ---- Leases --------------------------------------------------------------------------------------


class Reporter(NamedTuple):
    """How a command receives the notices of the session rules."""

    report: Callable[[str], object] = ignore
    report_once: Callable[[str], object] = ignore
    config_arguments: tuple[str, ...] = ()  # the flags that a printed command must repeat to mean the same server
    is_restricted: bool = False


class Candidate(NamedTuple):
    """An instance of the pool, with the decision about it."""

    instance: Instance
    status: InstanceStatus
    action: SessionAction


class InstanceSelector:
    """Applies `decide_session_action` to the instances and the records of one key, for one request."""

    def __init__(self, pool: Pool, request: SessionRequest, reporter: Reporter) -> None:
        self._pool = pool
        self._registry = pool.registry
        self._request = request
        self._key = request.key
        self._reporter = reporter
        self._label = f"server '{one_line(mask(self._key.spec.name, self._key.spec.secrets), 80)}'"
        if self._key.name:
            self._label += f" (session '{self._key.name}')"

    def select(self) -> InstanceReference:
        """Return a reference to the instance that serves the request. Raise SessionRejected if none may."""
        with self._pool.get_selection_lock(self._key):
            while not (reference := self._try_select()):
                pass  # the daemon retired the chosen instance in the meantime
        return reference

    def _try_select(self) -> InstanceReference | None:
        instances = self._list_instances()
        purpose = self._request.purpose
        if purpose is Purpose.JOIN and (running := [instance for instance in instances if instance.is_running()]):
            return self._pool.try_reference(running[-1])
        if purpose is Purpose.CALL:
            self.reject_unavailable_state()
        candidates = [candidate for candidate in map(self._decide, instances) if candidate]
        own = [candidate for candidate in candidates if self._is_bound_to(candidate)]
        for candidate in sorted(own or candidates, key=self._rank, reverse=True):
            if candidate.action is SessionAction.USE or self._accept(candidate):
                candidate.instance.apply_key(self._key)
                return self._pool.try_reference(candidate.instance)
            if candidate.action is SessionAction.REJECT and purpose is not Purpose.RESTART:
                return self._reject(candidate.status)
        return self._start_instance(candidates)

    def _list_instances(self) -> list[Instance]:
        """Return the key's usable instances, after bringing their records up to date."""
        key = self._key
        usable = []
        for instance in self._pool.list_instances():
            if instance.key.scope != key.scope or instance.key.command_id not in ("", key.command_id):
                continue
            instance.refresh()
            if instance.key.command_id == key.command_id and not instance.retirement:
                usable.append(instance)
            elif not key.is_shareable and key.spec.source and key.spec.policy.lifetime is Lifetime.STATELESS:
                self._pool.retire(instance, Condition.REPLACED, "its entry became stateless")
        return usable

    def _decide(self, instance: Instance) -> Candidate | None:
        """Return the decision about an instance; None after retiring one that is outdated for every caller."""
        if not instance.is_running() and instance.key is not self._key:
            if self._pool.retire_if_idle(instance, Condition.TERMINATED, "it was not running", lambda _: True):
                return None  # a new one starts with the caller's current PATH
        channel = instance.connection.channel
        status = instance.inspect(self._request)
        action = decide_session_action(status, self._request)
        is_restart = action in (SessionAction.RESTART, SessionAction.RESTART_AND_REPORT)
        if not is_restart or status.condition is Condition.ENVIRONMENT_DIFFERS:
            return Candidate(instance, status, action)
        has_same_spec = status.condition is not Condition.ENTRY_CHANGED
        if channel and has_same_spec and instance.spec.file_digest == self._key.spec.file_digest:
            instance.replace_process(channel, status.reason)  # in place, for the commands that wait for its lock
            return self._decide(instance)
        self._pool.retire(instance, Condition.REPLACED, status.reason)
        instance.refresh()
        return None

    def _is_bound_to(self, candidate: Candidate) -> bool:
        """Return whether the caller may not leave the instance for another one."""
        return candidate.status.is_used_by_caller and (self._request.is_agent or candidate.status.is_persistent)

    def _rank(self, candidate: Candidate) -> tuple[bool, ...]:
        has_used = self._request.caller_id in candidate.instance.state.users
        return candidate.action is SessionAction.USE, has_used, candidate.status.is_stateful

    def _accept(self, candidate: Candidate) -> bool:
        is_own = candidate.action is SessionAction.REJECT or candidate.status.is_used_by_caller
        if self._request.purpose is not Purpose.ACCEPT or not is_own:
            return False
        candidate.instance.accept_differences(self._request)
        self._reporter.report(f"{self._label} keeps running as it was started, although {candidate.status.reason}")
        return True

    def _reject(self, status: InstanceStatus) -> InstanceReference:
        """Raise the rejection of a call. A listing gets a temporary instance instead."""
        if self._request.purpose is Purpose.CALL:
            raise self.build_difference_error(status)
        return self._pool.create_instance(self._key._replace(command_id=generate_listing_id()), self._request.caller_id)

    def _start_instance(self, candidates: list[Candidate]) -> InstanceReference:
        for instance, status, action in candidates:
            if action is SessionAction.RESTART:
                self._pool.retire(instance, Condition.REPLACED, status.reason)
        for _, status, action in candidates:
            if action is SessionAction.START_AND_REPORT:
                reason = f"{status.reason}; the other instance keeps its in-memory state"
                self._reporter.report(f"started a separate instance of {self._label}, because {reason}")
                break
        return self._pool.create_instance(self._key, self._request.caller_id)

    def _format_command(self, action: str) -> str:
        return self._key.format_command(action, *self._reporter.config_arguments)

    def build_difference_error(self, status: InstanceStatus) -> SessionRejected:
        message = f"{self._label} holds state, and {status.reason} since its instance started; nothing was sent"
        hints = []
        may_control = not self._key.command_id and (status.is_used_by_caller or not self._reporter.is_restricted)
        if may_control:
            where = " (with this command's environment)" if status.condition is Condition.ENVIRONMENT_DIFFERS else ""
            hints.append(f"to keep the state and ignore the change{where}: {self._format_command('start')}")
            hints.append(f"to lose the state and apply the change{where}: {self._format_command('restart')}")
        hints.append("for a separate instance, add --session NAME or --no-daemon")
        return SessionRejected(message, fix="\n  ".join(hints))

    def _list_unavailable(self, table: RegistryTable) -> Iterator[tuple[InstanceRecord, InstanceStatus]]:
        """Yield the key's terminated and hidden stateful instances that the caller has not acknowledged."""
        caller_id = self._request.caller_id
        for record in table.records.values():
            is_of_key = record.project == self._key.project and record.session == self._key.name
            if not (is_of_key and record.state_users) or table.is_acknowledged(record, caller_id):
                continue
            if record.termination:
                condition, reason = Condition(record.termination), record.reason
            elif self._registry.is_local(record):
                continue
            elif self._registry.is_running(record):
                condition, reason = Condition.HIDDEN, ""
            else:
                condition, reason = Condition.TERMINATED, "the daemon exited unexpectedly"
            is_used = caller_id in record.state_users
            yield record, InstanceStatus(condition, True, record.is_persistent, not record.pid, is_used, False, reason)

    def reject_unavailable_state(self) -> None:
        """Raise if an instance that is protected for the caller is hidden or, once, if it was terminated."""
        rejected = []
        for record, status in self._list_unavailable(self._registry.read(self._key)):
            if decide_session_action(status, self._request) is SessionAction.REJECT:
                if status.condition is Condition.HIDDEN:
                    raise self._build_hidden_error()
                rejected.append(status)
                self._registry.acknowledge(self._key, record, self._request.caller_id, _ANY_CALLER)
        if rejected:
            message = f"{self._label} was terminated and its in-memory state is lost: {rejected[-1].reason}"
            hint = "repeat the command to use a new instance, then restore the state that you need"
            if self._key.command_id and self._key.is_shareable:
                hint += "; in a sandbox that cannot write files, add --no-daemon"
            raise SessionRejected(f"{message}; nothing was sent", fix=hint)

    def _build_hidden_error(self) -> SessionRejected:
        message = f"{self._label} holds state in a daemon that this command cannot reach; nothing was sent"
        if self._key.command_id:
            hints = [PLAIN_COMMAND_HINT]
        else:
            hints = [
                "to reach it, use the same install of mcpc, sandbox and hard resource limits as before",
                f"to leave it for a new instance: {self._format_command('restart')}",
            ]
        hints.append("for a temporary instance without that state, add --no-daemon")
        return SessionRejected(message, fix="\n  ".join(hints))

    def acknowledge_unavailable_state(self) -> None:
        """Record that the caller has given up the key's terminated and hidden instances by its own command."""
        for record, status in self._list_unavailable(self._registry.read(self._key)):
            others = () if status.condition is Condition.HIDDEN else (_ANY_CALLER,)
            self._registry.acknowledge(self._key, record, self._request.caller_id, *others)

    def report_unavailable_state(self, instance: Instance) -> None:
        """Before a caller's first use of a process, report the state that it does not have."""
        caller_id = self._request.caller_id
        if caller_id in instance.state.users:
            return
        table = self._registry.read(self._key)
        reasons = []
        for record, status in self._list_unavailable(table):
            is_first_caller = not instance.state.users and not table.is_acknowledged(record, _ANY_CALLER)
            if status.condition is Condition.HIDDEN:
                self._reporter.report_once(self.describe_separate_state())
            elif status.is_used_by_caller or is_first_caller:
                reasons.append(status.reason)
                self._registry.acknowledge(self._key, record, caller_id, _ANY_CALLER)
        if reasons:
            self._reporter.report(f"{self._label} was restarted and its in-memory state is lost: {reasons[-1]}")
        if caller_id.startswith("agent "):  # other ids do not identify one agent across projects
            self._report_other_project(table)

    def describe_separate_state(self) -> str:
        if self._key.command_id:
            return f"{self._label} runs in a temporary instance, whose in-memory state is neither shared nor kept"
        return f"{self._label} runs in a separate instance; another daemon has one with in-memory state"

    def _report_other_project(self, table: RegistryTable) -> None:
        caller_id = self._request.caller_id
        topic = f"{caller_id} in {digest(self._key.project)}"
        for record in reversed(list(table.records.values())):
            is_elsewhere = record.project != self._key.project and record.session == self._key.name
            if is_elsewhere and caller_id in record.state_users and self._registry.is_running(record):
                if not table.is_acknowledged(record, topic):
                    self._registry.acknowledge(self._key, record, topic)
                    elsewhere = f"its instance in {record.project} keeps its in-memory state"
                    self._reporter.report(f"{self._label} has a separate instance for {self._key.project}; {elsewhere}")
                return


class Lease:
    """One command's use of one server. The threads of a parallel batch share it."""

    def __init__(self, pool: Pool, reporter: Reporter, repeats_rejection: bool) -> None:
        self.reporter = reporter
        self.instance: Instance | None = None  # the latest that it has used
        self._pool = pool
        self._repeats_rejection = repeats_rejection  # as in a batch, whose later lines depend on the earlier ones
        self._rejection: SessionRejected | None = None
        self._checked_request: SessionRequest | None = None
        self._checked_channel: Channel | None = None
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def acquire(self, request: SessionRequest) -> Iterator[Instance]:
        """Lend the instance that serves `request`. Raise SessionRejected if none may."""
        with self._lock:
            reference = self._reuse(request) or self._select(request)
        with reference as instance:
            try:
                yield instance
            finally:
                if instance.key.command_id != request.key.command_id:
                    self._pool.retire(instance, Condition.REPLACED, "its listing ended")

    def _reuse(self, request: SessionRequest) -> InstanceReference | None:
        """Skip the selection for a further call with the same key, as for each line of a batch."""
        if self._rejection:
            raise copy_error(self._rejection)
        checked = self._checked_request
        if not (self.instance and checked and checked.key is request.key and checked.purpose is request.purpose):
            return None
        if not self._checked_channel or self._checked_channel is not self.instance.connection.channel:
            return None
        return self._pool.try_reference(self.instance)

    def _select(self, request: SessionRequest) -> InstanceReference:
        selector = InstanceSelector(self._pool, request, self.reporter)
        with self.remember_rejection(), contextlib.ExitStack() as cleanup:
            reference = selector.select()
            instance = cleanup.enter_context(reference)
            channel = instance.connection.channel
            if request.purpose not in (Purpose.LIST, Purpose.JOIN):
                selector.report_unavailable_state(instance)
            cleanup.pop_all()
        instance.attach(self)
        if instance is not self.instance:
            self.close()
        self.instance = instance
        self._checked_request = request
        self._checked_channel = channel
        return reference

    def close(self) -> None:
        if self.instance:
            self.instance.detach(self)

    @contextlib.contextmanager
    def remember_rejection(self) -> Iterator[None]:
        try:
            yield
        except SessionRejected as error:
            if self._repeats_rejection:
                self._rejection = copy_error(error)
            raise

    def check_channel(self, request: SessionRequest, instance: Instance, channel: Channel) -> None:
        """Apply the rules again if the process was replaced after the instance was selected."""
        with self._lock:
            if self._rejection:
                raise copy_error(self._rejection)
            if channel is self._checked_channel:
                return
            instance.refresh()
            selector = InstanceSelector(self._pool, request, self.reporter)
            with self.remember_rejection():
                selector.reject_unavailable_state()
            selector.report_unavailable_state(instance)
            if instance is self.instance:
                self._checked_channel = channel

    def reject_difference(self, request: SessionRequest, status: InstanceStatus) -> NoReturn:
        with self.remember_rejection():
            raise InstanceSelector(self._pool, request, self.reporter).build_difference_error(status)

    def report_temporary_state(self, request: SessionRequest) -> None:
        selector = InstanceSelector(self._pool, request, self.reporter)
        self.reporter.report_once(selector.describe_separate_state())


class SessionCallCoordinator(CallCoordinator):
    """Also applies the session rules at the moment of sending, and records who uses the instance's state."""

    def __init__(
        self, lease: Lease, request: SessionRequest, instance: Instance, lock_timeout: float, is_write: bool
    ) -> None:
        super().__init__(request.key.spec.policy, instance.write_lock, lock_timeout, is_write)
        self._lease = lease
        self._request = request
        self._instance = instance

    def _report_wait(self) -> None:
        self._lease.reporter.report_once(f"waiting for another write to {self._instance.label}; {_NO_LOCK_HINT}")

    def before_send(self, runner: Runner, channel: Channel, context: Context) -> bool:
        if runner.call.may_have_run:
            return super().before_send(runner, channel, context)
        instance = self._instance
        request = self._request
        self._lease.check_channel(request, instance, channel)
        if instance.spec.is_browser and request.is_agent and not (request.key.command_id or request.key.name):
            self._check_browser(context)
        is_first_temporary_read = request.key.command_id and not (self._is_write or instance.state.users)
        if not is_first_temporary_read and not super().before_send(runner, channel, context):
            return False
        # A remote session may prove to have expired, so its write is recorded only once it has run.
        if not instance.record_use(channel, request.caller_id, self._is_write and bool(instance.spec.argv)):
            raise SessionExpired(instance.connection.ended or instance.connection.closed)
        instance.add_running_call(runner.call)
        return True

    def _replace_process(self, runner: Runner, channel: Channel, reason: str) -> None:
        status = self._instance.get_status(self._request, Condition.FILE_CHANGED, reason)
        if decide_session_action(status, self._request) is SessionAction.REJECT:
            self._lease.reject_difference(self._request, status)
        self._instance.replace_process(channel, reason)

    def _check_browser(self, context: Context) -> None:
        """Reject an agent's write to a browser that another agent has written to since its own last write."""
        instance = self._instance
        agent_id = self._request.caller_id
        users = instance.state.browser_users
        if users and users[-1] != agent_id:
            message = f"{instance.label} shows the page that another agent left"
            own_browser_hint = "for a browser of your own, add --session NAME"
            if self._is_write and agent_id in users:
                command = instance.key.format_command("start", *self._lease.reporter.config_arguments)
                raise UsageError(message, fix=f"{own_browser_hint}\n  to take this one back: {command}")
            context.notice(f"{message}; {own_browser_hint}")
        if self._is_write:
            instance.claim_browser(agent_id)

    def on_detach(self, runner: Runner) -> None:
        super().on_detach(runner)
        self._record_write(runner)

    def on_suspend_or_end(self, runner: Runner, context: Context) -> None:
        super().on_suspend_or_end(runner, context)
        if not isinstance(runner.step, Ask):
            self._instance.remove_running_call(runner.call)
        if runner.call.may_have_run:
            self._record_write(runner)

    def _record_write(self, runner: Runner) -> None:
        key = self._request.key
        if not (self._is_write and runner.channel):
            return
        if key.spec.url:
            self._instance.record_use(runner.channel, self._request.caller_id, is_write=True)
        if key.command_id and key.is_shareable and self._instance.can_hold_state(runner.channel):
            self._lease.report_temporary_state(self._request)


def find_enclosing_project(pool: Pool, name: str, source: str, invocation: Invocation) -> str:
    """Return the project of a directory outside any repository: the nearest one at or above it with an instance."""
    cwd = invocation.cwd
    projects = {instance.key.project for instance in pool.list_shared_instances() if instance.spec.name == name}
    table = pool.registry.read_entry(name, source)
    caller_id = invocation.identify_caller()
    for record in table.records.values():
        is_awaited = caller_id in record.state_users and not table.is_acknowledged(record, caller_id)
        if record.project not in projects and (is_awaited or pool.registry.is_hidden(record)):
            projects.add(record.project)
    enclosing = [project for project in projects if is_within(cwd, project) and can_be_project(project, invocation.env)]
    return max(enclosing, key=len, default=cwd)


# ---- Discovery -----------------------------------------------------------------------------------

LISTING_SECONDS = 60.0
_CONDITIONS_WITH_SAME_TOOLS = (Condition.CURRENT, Condition.ENVIRONMENT_DIFFERS)


def reference_instance_with_same_tools(pool: Pool, key: SessionKey) -> InstanceReference | None:
    """Return a running, current instance of the entry in any project, preferably in the key's."""
    if not key.spec.source:
        return None
    cache_key = pool.catalogs.key(key.spec)
    request = SessionRequest(key, "", is_agent=False, purpose=Purpose.LIST)
    for instance in sorted(pool.list_shared_instances(), key=lambda other: other.key.scope != key.scope):
        if instance.spec.name != key.spec.name or pool.catalogs.key(instance.spec) != cache_key:
            continue
        if instance.refresh() and instance.inspect(request).condition in _CONDITIONS_WITH_SAME_TOOLS:
            return pool.try_reference(instance)
    return None


@contextlib.contextmanager
def open_listing(
    pool: Pool, key: SessionKey, context: Context, timeout: float, shared_key: SessionKey | None = None
) -> Iterator[tuple[Server, Context]]:
    """Lend a running instance that fits `shared_key`, or else a temporary one for `key`, without prompts or notices."""
    reference = reference_instance_with_same_tools(pool, shared_key) if shared_key else None
    is_temporary = not reference
    if not reference:
        reference = pool.create_instance(SessionKey(key.spec, Lifetime.STATELESS, "", generate_listing_id()), "")
    try:
        with reference as instance:
            context = context._replace(login=None, notice=ignore, deadline=time.monotonic() + timeout)
            read_timeout = context.timeout or key.spec.policy.timeout
            yield instance.server, context._replace(timeout=read_timeout, started=instance.record_start)
    finally:
        if is_temporary and (pool.daemon_lock or key.spec.url):  # otherwise `Pool.close` does so without waiting
            pool.terminate([reference.instance], "its listing ended")


class Inquiry:
    """One server's being asked for its tools."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.listing: Listing | None = None
        self.is_over = threading.Event()


class Discovery:
    """Asks servers for their tools in the background: each once at a time, and sixteen at once."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._inquiries: dict[str, Inquiry] = {}
        self._room = threading.Semaphore(16)
        self._lock = threading.Lock()

    def ask(self, key: SessionKey, ctx: Context, shared_key: SessionKey) -> Inquiry:
        cache_key = self._pool.catalogs.key(key.spec)
        with self._lock:
            if cache_key not in self._inquiries:
                self._inquiries[cache_key] = Inquiry()
                spawn(self._inquire, cache_key, key, ctx.in_background(), shared_key)
            return self._inquiries[cache_key]

    def _inquire(self, cache_key: str, key: SessionKey, ctx: Context, shared_key: SessionKey) -> None:
        inquiry = self._inquiries[cache_key]
        spec = key.spec
        if self._pool.daemon_lock:
            seconds = max(ctx.timeout or 0, LISTING_SECONDS)
        else:
            seconds = ctx.timeout or LISTING_SECONDS
        has_room = self._room.acquire(timeout=ctx.timers.discovery / 2)  # stuck servers must not keep others out
        try:
            with open_listing(self._pool, key, ctx._replace(timeout=None), seconds, shared_key) as (server, own):
                inquiry.listing = Listing(server.fetch_catalog(own))
        except Exception as error:
            inquiry.listing = Listing.failed(as_error(error), read_source_signatures(spec), digest_environment(spec))
            if not isinstance(error, (InstanceConflict, ConfigError)):
                self._pool.catalogs.put(spec, inquiry.listing)
        finally:
            if has_room:
                self._room.release()
            with self._lock:
                del self._inquiries[cache_key]
            inquiry.is_over.set()


# ==================================================================================================
# 16. Broker
# ==================================================================================================

# ---- Open calls ----------------------------------------------------------------------------------
# A call that outlives its command is run by a thread of its own, which alone changes the `Runner`.
# Commands read `OpenCall.step`, and change it only under the call's lock. The store's lock guards
# its table, and is never taken while a call's is held.

MAX_OPEN_CALLS = 256
MAX_KEPT_RESULTS = 1000
MAX_KEPT_BYTES = 256 * MIB
_CALL_ID = r"c[0-9a-f]{7}"


class OpenCall:
    """A call that was left to the daemon. It is used as its `Runner` would be."""

    def __init__(self, runner: Runner, instance: Instance, ctx: Context, user: str, project: str) -> None:
        self.call = runner.call
        self.tool = runner.tool
        self.connection = runner.connection
        self.instance = instance
        self.user = user
        self.project = project
        self.step: Step = runner.step if isinstance(runner.step, Ask) else UNDER_WAY
        self.shown: Step = self.step  # the question that a user has seen, since only that can be answered
        self.used_answers: list[str] = []  # as they were typed
        self.is_raw = False  # its result is to be printed as JSON
        self.is_read = False
        self.is_cancelled = False
        self.began = time.time()
        self.ended = math.inf
        self.size = 0  # of its result
        self.keep_seconds = ctx.timers.result
        self._runner = runner
        timers = ctx.timers._replace(silence=DAY, longest=DAY)
        self._ctx = ctx.in_background()._replace(timers=timers)
        self._answers: queue.SimpleQueue[tuple[Json, Context]] = queue.SimpleQueue()
        self._changed = threading.Condition()

    def drive(self) -> Done | Fail:
        """Take the call to its end. This is its thread's work."""
        try:
            step = self._runner.step
            while True:
                if isinstance(step, Ask):
                    self._await_answer(step)
                step = self._runner.run(self._ctx)
                if isinstance(step, (Done, Fail)):
                    return step
                self.publish(step)
        except (Exception, Cancelled) as cause:
            with contextlib.suppress(Exception):
                self._runner.cancel(self._ctx)
            if isinstance(cause, Exception):
                self.is_cancelled = isinstance(cause, Timeout)
                error = as_error(cause)
            else:
                self.is_cancelled = True
                error = OutcomeUnknown("the call was cancelled")
            return fail(self.call, self.connection.named(error))

    def _await_answer(self, asked: Ask) -> None:
        end = time.monotonic() + self._ctx.timers.question
        while True:
            if given := next_in(self._answers):
                answer, answerer = given
                self._ctx = self._ctx._replace(timeout=answerer.timeout or self._ctx.timeout, trace=answerer.trace)
                return self._runner.reply(asked, answer, self._ctx)
            self._ctx.check()
            if self.connection.closed:
                raise ConnectionLost(f"the connection was closed: {self.connection.closed}")
            if self._runner.is_withdrawn() and self._claim(asked):
                return self._runner.reply(asked, {"action": "cancel"}, self._ctx)
            if time.monotonic() > end and self._claim(asked):
                waited = duration(self._ctx.timers.question)
                raise Timeout(f"the call was cancelled, since its question went unanswered for {waited}")

    def _claim(self, asked: Ask) -> bool:
        """Take the sole right to settle a question."""
        with self._changed:
            if self.step is not asked:
                return False
            self.step = UNDER_WAY
        return True

    def publish(self, step: Step) -> None:
        with self._changed:
            self.step = step
            if isinstance(step, (Done, Fail)):
                self.ended = time.time()
            self._changed.notify_all()

    @property
    def is_over(self) -> bool:
        return isinstance(self.step, (Done, Fail))

    @property
    def progress(self) -> Json:
        return self._runner.progress

    def run(self, ctx: Context, wait_limit: WaitLimit = NO_WAIT_LIMIT) -> Step:
        """Wait until the call asks or ends, or the wait limit does."""
        since = time.monotonic()
        progress = None
        while True:
            with self._changed:
                left = wait_limit.left(max(since, self._runner.heard_at))
                if isinstance(self.step, Wait) and left > 0:
                    self._changed.wait(min(TICK, left))
                step = self.step
            ctx.check()
            if not isinstance(step, Wait) or left <= 0:
                self.is_read |= isinstance(step, (Done, Fail))
                return Fail(copy_error(step.error)) if isinstance(step, Fail) else step
            if self.progress and self.progress is not progress:
                progress = self.progress
                ctx.progress(progress)

    def reply(self, asked: Ask, answer: Json, ctx: Context) -> None:
        if self._claim(asked):
            self._answers.put((answer, ctx.in_background()))
        else:
            ctx.notice("this answer was not used, since the question had just been settled")

    def cancel(self, ctx: Context) -> None:
        self._ctx.cancel.set()
        with self._changed:
            self._changed.wait_for(lambda: self.is_over, 10)

    def state(self) -> tuple[str, str]:
        """One word for it, and the detail."""
        step = self.step
        if isinstance(step, Ask):
            return "asking", as_text(step.question.params.get("message"))
        if isinstance(step, Fail):
            word = "cancelled" if self.is_cancelled else "failed"
            return word, step.error.message
        if isinstance(step, Done):
            word = "failed" if step.result.get("isError") else "done"
            detail = "" if self.is_read else "unread"
            return word, detail
        return "running", as_text(self.progress.get("message"))


class CallStore:
    """The daemon's open calls and their results, by id."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._calls: dict[str, OpenCall] = {}
        self.lost = 0  # results that were dropped unread
        self._dropped: dict[str, str] = {}  # why, for the latest few
        self._lock = threading.Lock()

    def calls(self) -> list[OpenCall]:
        with self._lock:
            return list(self._calls.values())

    def list_elicited_calls(self, key: SessionKey) -> list[OpenCall]:
        """Return a server's calls that have shown an elicitation request, and whose outcome nobody has read."""
        unread = [call for call in self.calls() if isinstance(call.shown, Ask) and not call.is_read]
        same_key = [call for call in unread if call.instance.key.scope == key.scope]
        return [call for call in same_key if call.instance.spec.definition() == key.spec.definition()]

    def has_room(self) -> bool:
        return sum(not call.is_over for call in self.calls()) < MAX_OPEN_CALLS

    def is_needed(self) -> bool:
        """Whether a call is open or a result unread, so that the daemon must stay."""
        return any(not call.is_read for call in self.calls())

    def keep(self, runner: Runner, instance: Instance, ctx: Context, user: str, project: str) -> OpenCall:
        """Take over a call from a command that holds a reference to its `instance`."""
        open_call = OpenCall(runner, instance, ctx, user, project)
        with self._lock:
            while not runner.call.id or runner.call.id in self._calls:
                runner.call.id = "c" + os.urandom(4).hex()[:7]
            self._calls[runner.call.id] = open_call
        instance.open_calls.append(runner)
        runner.hooks.on_detach(runner)
        spawn(self._drive, open_call, runner, self._pool.reference(instance))
        return open_call

    def _drive(self, open_call: OpenCall, runner: Runner, reference: InstanceReference) -> None:
        with reference as instance:
            outcome = open_call.drive()
            instance.open_calls.remove(runner)
        if isinstance(outcome, Fail) and isinstance(outcome.error, InternalError):
            self._pool.log("internal error", outcome.error.traceback)
        open_call.publish(outcome)
        open_call.size = sum(map(len, json_parts([runner.call.params, getattr(outcome, "result", None)], 8)))
        self.tidy()

    def knows(self, call_id: str) -> bool:
        return call_id in self._calls or call_id in self._dropped

    def find(self, call_id: str) -> OpenCall:
        with self._lock:
            if call_id in self._calls:
                return self._calls[call_id]
            why = self._dropped.get(call_id)
        raise missing_call(call_id, why)

    def tidy(self) -> None:
        """Drop old results, and beyond the bounds the oldest, those that were read first."""
        with self._lock:
            ended = [call for call in self._calls.values() if call.is_over]
            ended.sort(key=lambda call: (not call.is_read, call.ended))
            kept = len(ended)
            size = sum(call.size for call in ended)
            for call in ended:
                is_too_large = size > MAX_KEPT_BYTES and kept > 1  # the latest is kept, whatever its size
                if time.time() - call.ended > call.keep_seconds:
                    why = f"results are kept for {duration(call.keep_seconds)}"
                elif kept > MAX_KEPT_RESULTS or is_too_large:
                    why = f"at most {MAX_KEPT_RESULTS} results and {MAX_KEPT_BYTES // MIB} MiB are kept"
                else:
                    continue
                kept -= 1
                size -= call.size
                self._drop(call, why)

    def _drop(self, call: OpenCall, why: str) -> None:
        del self._calls[call.call.id]
        self._dropped[call.call.id] = why
        if len(self._dropped) > 10 * MAX_KEPT_RESULTS:
            del self._dropped[next(iter(self._dropped))]
        if not call.is_read:
            self.lost += 1
            self._pool.log(f"dropped the unread result of call {call.call.id}: {why}")


def missing_call(call_id: str, why_dropped: str | None = None) -> McpcError:
    if not re.fullmatch(_CALL_ID, call_id):
        return UsageError(f"{one_line(call_id, 40)!r} is not the id of a call", fix="mcpc calls")
    if why_dropped:
        error = OutcomeUnknown(f"the result of call {call_id} was dropped, since {why_dropped}")
    else:
        error = OutcomeUnknown(
            f"call {call_id} is not known here: its daemon has ended, or the id is wrong", fix="mcpc calls"
        )
    error.call_id = call_id
    return error


# ---- Relative paths ------------------------------------------------------------------------------

_PATH_KEY = r"(?i)(?<!json)(?<!json_)(?<!^x)(?<!pro)(path|file|file_?name|dir|directory|directorie|folder|cwd)s?$"
_FILE_WORD = r"(?i)(?<![a-z])(file|directory|folder|path)s?(?![a-z])"
_MAYBE_PATH_KEY = r"(?i)(source|destination|src|dest|dst|target|output|input|root|from|to)s?"


def relative_values(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text among a tool's arguments that could be a relative path, with its key."""
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from relative_values(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from relative_values(item, key)
    elif isinstance(value, str) and 0 < len(value) < 4096:
        is_anchored = re.match(r"[~$/\\]|[A-Za-z][\w+.-]*:", value)  # ~, $VAR, the root, a URL or a drive
        if not is_anchored and "\n" not in value and "\0" not in value:
            yield key, value


def is_path_parameter(tool: Tool, key: str) -> bool:
    """Return whether `key` is named like a path. `source` and the like count if the tool refers to files."""
    if re.fullmatch(_MAYBE_PATH_KEY, key):
        return bool(re.search(_FILE_WORD, f"{tool.name} {get_parameter_description(tool, key)}"))
    return bool(re.search(_PATH_KEY, key))


def get_parameter_description(tool: Tool, key: str) -> str:
    return as_text(tool.schema.annotation(tool.schema.parameters().get(key), "description"))


class RelativePath(NamedTuple):
    """An argument that names one file from the caller's directory, and another from the server's."""

    key: str
    value: str
    caller_path: str
    server_path: str

    def is_ambiguous(self, tool: Tool, is_write: bool) -> bool:
        if os.path.lexists(self.caller_path) or re.match(_EXPLICITLY_RELATIVE, self.value):
            return True
        if os.path.lexists(self.server_path):
            return is_write and tool.may_be_destructive
        return is_write

    def list_absolute_forms(self) -> list[str]:
        """Return the argument with each absolute path that exists or, if neither does, whose directory exists."""
        paths = [self.caller_path, self.server_path]
        offered = list(filter(os.path.lexists, paths))
        if self.caller_path not in offered:
            offered = [path for path in paths if os.path.isdir(os.path.dirname(path))]
        return [shlex.quote(f"{self.key}={path}") for path in offered]


def find_relative_paths(
    tool: Tool, arguments: Json, is_write: bool, caller_cwd: str, server_cwd: str
) -> Iterator[RelativePath]:
    is_path = functools.cache(functools.partial(is_path_parameter, tool))
    for key, value in dict.fromkeys(relative_values(arguments)):
        if not (is_write or is_path(key) or re.search(_FILE_WORD, get_parameter_description(tool, key))):
            continue
        paths = [os.path.join(directory, value) for directory in (caller_cwd, server_cwd)]
        if is_path(key) or any(map(os.path.isfile, paths)):
            caller_path, server_path = map(os.path.normpath, paths)
            if os.path.realpath(caller_path) != os.path.realpath(server_path):
                yield RelativePath(key, value, caller_path, server_path)


def check_relative_paths(tool: Tool, arguments: Json, is_write: bool, caller_cwd: str, server_cwd: str) -> bool:
    """Reject the arguments that could name the wrong file. Return whether any other relative path is sent."""
    paths = list(find_relative_paths(tool, arguments, is_write, caller_cwd, server_cwd))
    ambiguous = [path for path in paths if path.is_ambiguous(tool, is_write)]
    if not ambiguous:
        return bool(paths)
    listed = one_line(", ".join(f"{path.key}={one_line(path.value, 200)}" for path in ambiguous))
    hints = [f"write {' or '.join(forms)}" for path in ambiguous[:20] if (forms := path.list_absolute_forms())]
    hints.append("to send the arguments as typed, add --no-check")
    message = f"tool '{tool.name}' would resolve {listed} in {server_cwd}, not in the current directory"
    raise UsageError(message, fix="\n  ".join(hints))


def has_server_relative_paths(result: Json, caller_cwd: str, server_cwd: str) -> bool:
    """Return whether the start or the end of a result's text names a file relative to `server_cwd` alone."""
    for block in dicts(result.get("content"))[:10]:
        text = as_text(block.get("text"))
        sample = text if len(text) < 16_000 else f"{text[:8000]}\n{text[-8000:]}"
        tokens = re.findall(r"(?<![\w./\\:@~-])[\w.][\w./\\@-]*", sample)
        paths = [token.rstrip(".") for token in dict.fromkeys(tokens) if re.search(r"[/\\]\w|\.[A-Za-z]", token)]
        for path in paths[:100]:
            server_path = os.path.join(server_cwd, path)
            if os.path.exists(server_path) and stamp(server_path) != stamp(os.path.join(caller_cwd, path)):
                return True
    return False


# ---- The broker ----------------------------------------------------------------------------------


class Broker:
    """One caller's way to one server. Before a call it applies filters and checks; after it, masking.

    This one stays with each call until it ends. `CommandBroker` fills in the hooks at the end of the
    class, and so can leave a call to the daemon. `create_hooks` takes whether a call is a write.
    """

    def __init__(
        self,
        server: Server,
        spec: ServerSpec,
        ctx: Context,
        access: AccessPolicy,
        elicit: Callable[[Json], Json] | None = None,
        create_hooks: Callable[[bool], CallHooks] = lambda is_write: CallHooks(),
    ) -> None:
        self._access = access
        self._create_hooks = create_hooks
        self.server = server
        self.spec = spec
        self.ctx = ctx
        self.wait_limit = NO_WAIT_LIMIT  # with a tool call, before it is left to the daemon
        self.cancels = True  # whether an interruption cancels the call
        self._policy = spec.policy
        self._elicit = elicit

    def tools(self) -> Catalog:
        """The allowed tools, fresh from the server."""
        return self.server.fetch_catalog(self.ctx).allowed_by(self._access, self._policy)

    def find_tool(self, name: str, catalog: Catalog) -> Tool:
        self._access.check_tool(self.spec, name)
        return self._listed_tool(name, catalog)

    def _listed_tool(self, name: str, catalog: Catalog) -> Tool:
        try:
            tool = catalog.tools[name]
        except KeyError:
            known = catalog.allowed_by(self._access, self._policy).tools
            cause = f"{one_line(self.spec.name, 80)} has no tool {name!r}{suggest(name, known)}"
            raise UnknownName(cause, fix=self.spec.command("list-tools")) from None
        self._access.check_tool(self.spec, name, tool)
        return tool

    def _checked(self, name: str, catalog: Catalog, build: Callable[[Tool], Json], check: bool) -> tuple[Tool, Json]:
        if not check:
            tool = catalog.tools.get(name) or Tool({"name": name})
            self._access.check_tool(self.spec, name, tool)
            return tool, build(tool)
        tool = self._listed_tool(name, catalog)
        arguments = build(tool)
        tool.check(arguments)
        return tool, arguments

    def _checked_against_schema(self, name: str, build: Callable[[Tool], Json], check: bool) -> tuple[Tool, Json]:
        """A refusal stands only on a freshly fetched schema."""
        self._access.check_tool(self.spec, name)
        catalog = self.server.known_catalog()
        if catalog and name in catalog.tools:
            try:
                return self._checked(name, catalog, build, check)
            except UsageError:
                pass
        return self._checked(name, self._fresh_catalog(check), build, check)

    def _fresh_catalog(self, check: bool) -> Catalog:
        try:
            catalog = self.server.fetch_catalog(self.ctx)
        except ServerError:
            if check:
                raise
            catalog = Catalog([], 0, 0)
        except OutcomeUnknown as error:  # of the listing; the call has not been sent
            if isinstance(error, InternalError):
                raise error from None
            raise Unreachable(error.message, fix=error.fix) from None
        if self.server.is_long_lived and catalog.ttl < LEGACY_TTL:
            with contextlib.suppress(SessionExpired):
                self.server.changes.renew(self.ctx)
        return catalog

    def check_call(self, name: str, build: Callable[[Tool], Json], check: bool) -> tuple[Tool, Json]:
        """Return the tool and its arguments, after every check that has no side effect."""
        tool, arguments = self._checked_against_schema(name, build, check)
        self._access.check_tool(self.spec, name, tool, as_dict(arguments))
        return tool, arguments

    def start(self, name: str, build: Callable[[Tool], Json], check: bool = True, extra: Json | None = None) -> Runner:
        """A call of a tool, with the arguments that `build` makes for it. It must then be run or cancelled."""
        server = self.server
        tool, arguments = self.check_call(name, build, check)
        params = {"name": name, "arguments": arguments}
        if extra:
            params = {**extra, **params}
        hooks = self._create_hooks(self._policy.is_write(name, tool.is_read_only))
        runner = Runner(server.connection, "tools/call", params, self.ctx, tool, server.fetch_tool, hooks)
        if "task" in params:  # whoever asks for a task follows it
            runner.call.follows = False
        elif tool.needs_task:
            channel = server.connect(self.ctx)
            if not channel.is_modern and channel.offers("tasks", "requests", "tools", "call"):
                params["task"] = {}
        return runner

    def call(self, name: str, build: Callable[[Tool], Json], check: bool = True) -> Json:
        return self.wait(self.start(name, build, check))

    def start_request(self, method: str, params: Json) -> Runner:
        """As `start`, for any method."""
        self._access.check_method(method)
        if method != "tools/call":
            return Runner(self.server.connection, method, params, self.ctx, hooks=self._create_hooks(False))
        name = params.get("name")
        if not isinstance(name, str):
            raise UsageError("tools/call needs the tool's name as a string")
        if self._policy.rules and not isinstance(params.get("arguments", {}), (dict, type(None))):  # rules read them
            raise UsageError("tools/call needs its arguments as an object")
        return self.start(name, lambda tool: params.get("arguments", {}), check=False, extra=params)

    def request(self, method: str, params: Json) -> Json:
        return self.wait(self.start_request(method, params))

    def detach(self, runner: Runner) -> OpenCall:
        """Send a call and leave it to the daemon. If it cannot be sent, that is raised here."""
        step = runner.run(self.ctx, WaitLimit(until=0))
        if isinstance(step, Fail) and not runner.call.may_have_run:
            raise step.error
        self._note_run()
        open_call = self._keep(runner)
        if not open_call:
            runner.cancel(self.ctx)
            raise OutcomeUnknown("the daemon could not keep the call, so it was cancelled")
        return open_call

    def wait(self, pending: Runner | OpenCall) -> Json:
        """Take a call to its result. Questions go to `answer`."""
        call = pending.call
        may_be_left = call.method == "tools/call" or call.id
        wait_limit = self.wait_limit if may_be_left else NO_WAIT_LIMIT
        try:
            step = pending.run(self.ctx, wait_limit)
            while isinstance(step, Ask):
                self.answer(pending, step)
                step = pending.run(self.ctx, wait_limit)
            if isinstance(step, Wait):
                step = self._hand_off_running(pending)
        except BaseException as error:
            is_left_open = isinstance(error, McpcError) and error.call_id
            if self.cancels and not is_left_open:
                self.cancel(pending)
            raise
        finally:
            if call.may_have_run and not is_repeatable(call.method):
                self._note_run()
        if isinstance(step, Done):
            return self._finished(call, step.result)
        assert isinstance(step, Fail)
        if isinstance(step.error, ServerError):  # perhaps for a schema that has changed
            self.server.forget_catalog()
        step.error.call_id = call.id
        raise step.error

    def answer(self, pending: Runner | OpenCall, asked: Ask) -> None:
        """Settle a question, or else leave it open in the daemon and raise it."""
        was_shown = False
        if isinstance(pending, OpenCall):
            was_shown = pending.shown is asked
            pending.shown = asked
        try:
            answer = self._ask(asked.question.params, is_doubtful=asked.question.is_doubtful and not was_shown)
        except McpcError as error:
            if isinstance(error, Unanswered) and self._hand_off(pending):
                error.call_id = pending.call.id
            raise pending.connection.named(error) from None
        pending.reply(asked, answer, self.ctx)

    def cancel(self, pending: Runner | OpenCall) -> None:
        pending.cancel(self.ctx)

    def _hand_off(self, pending: Runner | OpenCall) -> bool:
        return isinstance(pending, OpenCall) or bool(self._keep(pending))

    def _hand_off_running(self, pending: Runner | OpenCall) -> Step:
        if not self._hand_off(pending):  # the daemon has too many
            self.wait_limit = NO_WAIT_LIMIT
            return Done(self.wait(pending))
        progress = truncate_keeping_urls(one_line(pending.connection.redact(progress_line(pending.progress))), 100)
        so_far = f" ({progress})" if progress else ""
        error = StillRunning(f"{pending.call.label} is still running{so_far}, as call {pending.call.id}")
        error.call_id = pending.call.id
        raise pending.connection.named(error)

    def _finished(self, call: Call, result: Json) -> Json:
        if call.method == "tools/list" and self._access.filters_tools(self._policy):
            tools = map(Tool, dicts(result.get("tools")))
            allowed = [tool.definition for tool in tools if self._access.offers_tool(self._policy, tool.name, tool)]
            return {**result, "tools": allowed}
        if result.get("isError"):
            return as_dict(mask_json(result, self.server.connection.redact))
        return result

    def _ask(self, params: Json, is_doubtful: bool) -> Json:
        """A hook that gives the answer to a question. A doubtful one may belong to a call that was cancelled."""
        if not self._elicit:
            cause = f"it asks: {one_line(as_text(params.get('message')))}"
            raise InputRequired(cause, fix="give the Client an elicit handler")
        answer = self._elicit(params)
        if dig(answer, "action") not in ("accept", "decline", "cancel"):
            fix = 'return {"action": "accept", "content": {...}}'
            raise InputRequired("the elicit handler gave no answer", fix=fix)
        return answer

    def _note_run(self) -> None:
        """A hook that is told when a tool may have run."""

    def _keep(self, runner: Runner) -> OpenCall | None:
        """A hook that leaves a call to the daemon, if it can."""
        return None


# ==================================================================================================
# 17. Library
# ==================================================================================================


def json_object(given: Mapping[str, Any] | None) -> Json:
    if given is not None and not hasattr(given, "keys"):
        raise UsageError(f"the arguments must be a dict, not {type(given).__name__}")
    return dict(given or {})


def check_type(parameter: str, value: object, *expected_types: type) -> None:
    if not isinstance(value, expected_types):
        type_names = " or ".join(expected_type.__name__ for expected_type in expected_types)
        raise UsageError(f"{parameter} must be {type_names}, not {type(value).__name__}")


def check_string_mapping(parameter: str, mapping: Mapping[str, str]) -> None:
    check_type(parameter, mapping, collections.abc.Mapping)
    for key, value in mapping.items():
        check_type(f"each key of {parameter}", key, str)
        check_type(f"{parameter}[{key!r}]", value, str)


def check_client_options(
    env: Mapping[str, str] | None, headers: Mapping[str, str] | None, timeout: float | None
) -> None:
    check_string_mapping("env", env or {})
    check_string_mapping("headers", headers or {})
    check_type("timeout", timeout or 0, int, float)


def convert_path(parameter: str, path: str) -> str:
    check_type(parameter, path, str, os.PathLike)
    return os.fsdecode(path)


def convert_paths(parameter: str, paths: Iterable[str]) -> tuple[str, ...]:
    check_type(parameter, paths, collections.abc.Iterable)
    return tuple(convert_path(f"{parameter}[{index}]", path) for index, path in enumerate(paths))


def close_connection(connection: Connection, reaper: Reaper | None, pid: int) -> None:
    """End what a client has started, unless this is a forked child and process `pid` owns it."""
    if pid == os.getpid():
        finish_renewals()
        connection.close()
        if reaper:
            reaper.close()


def close_collected_connection(connection: Connection, reaper: Reaper | None, pid: int) -> None:
    """Garbage collection can run on a thread that holds one of the connection's locks, so use another.

    It may hold a lock of `threading` too, so a raw thread starts the closing thread. If the raw thread closed
    the connection itself, `Thread.join` would register a dummy thread that is never removed.
    """

    def start_closing_thread() -> None:
        with contextlib.suppress(RuntimeError):  # the interpreter is finalizing, so the reaper stops the server
            spawn(close_connection, connection, reaper, pid)

    if threading.main_thread().is_alive():
        _thread.start_new_thread(start_closing_thread, ())
    else:  # the program is exiting
        close_connection(connection, reaper, pid)


class CallbackQueue:
    """Runs a client's callbacks in order and off the reader's thread, so that they may use the client.

    A callback may reference the client, so the connection must reach this queue only through `bind_weakly`.
    """

    def __init__(self, on_error: Callable[[Exception], object]) -> None:
        self._on_error = on_error
        self._pending: collections.deque[Callable[[], object]] = collections.deque()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def enqueue(self, callback: Callable[[Any], object], value: object) -> None:
        if callback is ignore:
            return
        with self._lock:
            self._pending.append(functools.partial(callback, with_plain_floats(value)))
            if len(self._pending) == 1:
                self._thread = spawn(self._run_pending)

    def _run_pending(self) -> None:
        while True:
            try:
                self._pending[0]()
            except Exception as error:
                with contextlib.suppress(Exception):
                    self._on_error(error)
            with self._lock:
                self._pending.popleft()
                if not self._pending:
                    return

    def join(self, timeout: float) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout)


def bind_weakly(method: Callable[[T], object]) -> Callable[[T], None]:
    """Return a callback that calls `method` while its object exists, without keeping that alive."""
    import weakref

    reference = weakref.WeakMethod(method)

    def call_method(value: T) -> None:
        if bound_method := reference():
            bound_method(value)

    return call_method


class LibraryCallCoordinator(CallCoordinator):
    """Warns when a restart for a changed file loses in-memory state, as a command reports it on stderr."""

    def _replace_process(self, runner: Runner, channel: Channel, reason: str) -> None:
        import warnings

        snapshot = channel.transport.snapshot
        if snapshot and snapshot.has_served_write and self._policy.keeps_state:
            message = f"server '{one_line(channel.spec.name, 80)}' is restarted and loses its in-memory state: {reason}"
            warnings.warn(runner.connection.redact(message), RuntimeWarning, stacklevel=1)
        super()._replace_process(runner, channel, reason)


class Client:
    """One MCP server, for use from Python. It connects on first use, and threads may share it.

        with Client(["python", "server.py"]) as client:
            result = client.call_tool("add", {"a": 1, "b": 2})

    Failures are raised as subclasses of `McpcError`; a tool's own failure is a result with
    `isError`. A call that may have run is never sent again. After a fork the child connects anew,
    and a server that is still running when the program ends is stopped.

    Which server:
        target: a URL, a configured server's name, or a command as a list of words.
        config: look the name up in this file alone. Default: MCPC_CONFIG, else the usual files.
        cwd: the folder in which a command runs and the project's config is looked for.
        env: variables on top of the process's own, for the server and for the config's ${VAR}.
        headers: more HTTP headers.
        transports: which of "http" and "sse" to try, in order. Default: both.
        protocol_version: "auto", "legacy", or a version such as "2025-06-18".

    Calls:
        timeout: the longest silence to wait through, in seconds; progress restarts it. Default:
            the entry's, else 600 for a tool call and 30 for any other request.
        elicit: gets the parameters of a server's question, and returns the answer, such as
            {"action": "accept", "content": {...}}. Without it a question raises `InputRequired`.
        parallel_writes: let calls that are not marked read-only overlap on a local server. Default: the
            entry's session.parallelWrites, else False.
        watch: globs of the files whose change restarts a local server; [] for none. Default: the entry's
            session.watch, else the paths that its command and variables name.

    Logging in (without any of these, a stored login is used and a missing one raises `LoginRequired`):
        login: open a browser if the server asks for a login.
        oauth: gets the URL to visit and returns the redirect URL, in place of a browser.
        callback_port: the port on 127.0.0.1 to which the browser comes back. Default: a free one.
        client_metadata: more fields for dynamic client registration.
        on_oauth_redirect: gets the URL to visit, in place of opening a browser.
        on_oauth_callback: gets the redirect URL.

    Callbacks:
        on_connected: gets `status()` after each connection is made.
        on_disconnected: gets the reason why a connection has ended.
        on_notification: gets each notification: changes of lists, the log, and what `subscribe` adds.
        on_progress: gets the parameters of each progress notification.
        on_error: gets each error before it is raised, and any that another callback raises.
    """

    def __init__(
        self,
        target: str | Sequence[str],
        *,
        timeout: float | None = None,
        config: str | None = None,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        transports: Sequence[str] | None = None,
        protocol_version: str | None = None,
        login: bool = False,
        callback_port: int | None = None,
        client_metadata: Json | None = None,
        oauth: Callable[[str], str] | None = None,
        elicit: Callable[[Json], Json] | None = None,
        parallel_writes: bool | None = None,
        watch: Sequence[str] | None = None,
        on_connected: Callable[[Json], object] = ignore,
        on_disconnected: Callable[[str], object] = ignore,
        on_notification: Callable[[Json], object] | None = None,
        on_error: Callable[[Exception], object] = ignore,
        on_progress: Callable[[Json], object] = ignore,
        on_oauth_redirect: Callable[[str], object] | None = None,
        on_oauth_callback: Callable[[str], object] = ignore,
    ) -> None:
        caller = Caller()
        check_client_options(env, headers, timeout)
        folder = os.path.abspath(convert_path("cwd", cwd or "."))
        environ = {**os.environ, **(env or {})}
        inv = Invocation([], folder, environ, caller=caller)
        spec = with_headers(self._resolve(target, config, inv), headers or {})
        spec = self._adjust(spec, transports, protocol_version, callback_port, client_metadata)
        if parallel_writes is not None:
            spec = spec._replace(policy=spec.policy._replace(parallel_writes=parallel_writes))
        if watch is not None:
            spec = spec._replace(policy=spec.policy._replace(watch=convert_paths("watch", watch)))
        ui = None
        if oauth:
            ui = LoginUi(threading.Lock(), on_oauth_redirect or ignore, oauth, on_oauth_callback)
        elif login or on_oauth_redirect:
            ui = LoginUi(threading.Lock(), on_oauth_redirect or caller.browse, None, on_oauth_callback)
        self._spec = spec
        self._ctx = Context(
            threading.Event(),
            timeout or spec.policy.timeout,
            timers=Timers.of(environ),
            log=ignore if on_notification else None,  # so that the server is asked for its log
            progress=bind_weakly(self._report_progress),
            login=ui,
            started=bind_weakly(self._started),
        )
        self._elicit = elicit and (lambda params: elicit(with_plain_floats(params)))
        self._on_connected = on_connected
        self._on_disconnected = on_disconnected
        self._on_notification = on_notification
        self._on_error = on_error
        self._on_progress = on_progress
        self._begin()

    def _begin(self, uris: Iterable[str] = ()) -> None:
        """Make all that belongs to one process. A forked child must share none of it with its parent."""
        import weakref

        reaper = None if hasattr(sys, "frozen") else Reaper()  # a frozen program has no Python to start
        self._own_server = Server(self._spec, reaper, is_long_lived=True)
        self._write_lock = WriteLock(self._spec)
        self._broker = self._create_broker(self._ctx)
        self._standing = {uri: StandingSubscription(self._own_server, [uri]) for uri in uris}
        if self._on_notification:
            self._standing[""] = self._own_server.changes  # the lists and the log
        self._callbacks = CallbackQueue(self._on_error)
        connection = self._own_server.connection
        connection.on_end = bind_weakly(self._enqueue_disconnection)
        if self._on_notification:
            connection.listeners.append(bind_weakly(self._enqueue_notification))
        self._pid = os.getpid()
        self._reaper = reaper
        self._finalizer = weakref.finalize(self, close_collected_connection, connection, reaper, self._pid)

    def _reconnect_after_fork(self) -> None:
        if self._pid != os.getpid() and not self._own_server.connection.closed:
            self._begin(filter(None, self._standing))

    @property
    def _server(self) -> Server:
        self._reconnect_after_fork()
        return self._own_server

    @staticmethod
    def _resolve(target: str | Sequence[str], config: str | None, inv: Invocation) -> ServerSpec:
        if not isinstance(target, str):
            return command_spec(convert_paths("target", target), inv)
        if "://" in target:
            return address_spec(target, inv)
        only = convert_path("config", config or inv.env.get("MCPC_CONFIG", ""))
        if only:
            only = inv.path(only)
        return Config(inv, Documents(), only).resolve(target)

    @staticmethod
    def _adjust(
        spec: ServerSpec, transports: Sequence[str] | None, version: str | None, port: int | None, metadata: Json | None
    ) -> ServerSpec:
        if transports and spec.url:
            check_type("transports", transports, collections.abc.Iterable)
            if not set(transports) <= {"http", "sse"}:
                raise UsageError('transports may hold "http" and "sse"')
            spec = spec._replace(transports=tuple(transports))
        if spec.oauth:
            encode_arguments(json_object(metadata))  # fail now, and not during a login
            uri = f"http://127.0.0.1:{port}/callback" if port else spec.oauth.redirect_uri
            spec = spec._replace(oauth=spec.oauth._replace(redirect_uri=uri, client_metadata=metadata))
        return spec._replace(version=check_version(version or spec.version))

    def _started(self, ended: str) -> None:
        self._renew()
        self._on_connected(self.status())

    def _report_progress(self, params: Json) -> None:
        self._on_progress(with_plain_floats(params))

    def _enqueue_disconnection(self, reason: str) -> None:
        self._callbacks.enqueue(self._on_disconnected, reason)

    def _enqueue_notification(self, message: Json) -> None:
        self._callbacks.enqueue(self._on_notification or ignore, message)

    def _renew(self) -> None:
        """Make the subscriptions that are missing."""
        channel = self._server.connect(self._ctx)
        for uri, standing in list(self._standing.items()):
            try:
                if not standing.is_live_on(channel):
                    standing.renew(self._ctx).await_grant(2)  # not insisted on, since the calls work without it
            except (ServerError, UsageError) as error:  # which must not fail every later call
                self._standing.pop(uri, None)
                self._on_error(error)

    def _use(self, action: Callable[..., T], *arguments: object) -> T:
        try:
            if self._standing:
                self._renew()
            result: T = with_plain_floats(action(*arguments))
            return result
        except McpcError as error:
            public_error = copy_error(error.without_secrets())
        if isinstance(public_error, ServerError):
            public_error.data = with_plain_floats(public_error.data)
        try:
            self._on_error(public_error)
            raise public_error  # outside the handler, so that the original is not its __context__
        finally:
            del public_error  # its traceback holds this frame, and so the client

    def _within(self, timeout: float | None = None) -> Broker:
        check_type("timeout", timeout or 0, int, float)
        self._reconnect_after_fork()
        return self._broker if timeout is None else self._create_broker(self._ctx._replace(timeout=timeout))

    def _create_broker(self, context: Context) -> Broker:
        lock_timeout = context.timeout or math.inf
        create_hooks = functools.partial(LibraryCallCoordinator, self._spec.policy, self._write_lock, lock_timeout)
        return Broker(self._own_server, self._spec, context, AccessPolicy(), self._elicit, create_hooks)

    def connect(self) -> Json:
        """Connect now rather than on first use. Gives `status()`."""
        self._use(self._server.connect, self._ctx)
        return self.status()

    def close(self) -> None:
        """End the session and stop the server's processes. The client cannot be used again."""
        self._server.connection.close()
        if self._finalizer.detach():
            close_connection(self._own_server.connection, self._reaper, self._pid)
        self._callbacks.join(5)

    def __enter__(self) -> Client:
        try:
            self.connect()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def status(self) -> Json:
        """`connected` and, if so, the transport, era, version and what the server says of itself."""
        return self._server.status()

    def list_tools(self) -> list[Json]:
        """The definitions of the tools, as the server gives them."""
        return self._use(lambda: self._within().tools().definitions)

    def tool(self, name: str) -> Json:
        """One tool's definition."""
        check_type("name", name, str)
        catalog = self._use(self._within().tools)
        return self._use(lambda: self._within().find_tool(name, catalog).definition)

    def call_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, *, check: bool = True, timeout: float | None = None
    ) -> Json:
        """The result object. Unless `check` is off, unfit arguments are refused unsent."""
        check_type("name", name, str)
        given = json_object(arguments)
        return self._use(self._within(timeout).call, name, lambda tool: given, check)

    def list_resources(self) -> list[Json]:
        """The resources, from every page."""
        return self._use(self._server.resources, self._ctx)

    def list_resource_templates(self) -> list[Json]:
        """The templates of resources, from every page."""
        return self._use(self._server.templates, self._ctx)

    def read_resource(self, uri: str) -> Json:
        """The result object, with `contents`."""
        return self.request("resources/read", {"uri": uri})

    def list_prompts(self) -> list[Json]:
        """The prompts, from every page."""
        return self._use(self._server.prompts, self._ctx)

    def get_prompt(self, name: str, arguments: Mapping[str, str] | None = None) -> Json:
        """The result object, with `messages`."""
        return self.request("prompts/get", {"name": name, "arguments": json_object(arguments)})

    def request(self, method: str, params: Mapping[str, Any] | None = None, *, timeout: float | None = None) -> Json:
        """Any protocol method."""
        check_type("method", method, str)
        return self._use(self._within(timeout).request, method, json_object(params))

    def subscribe(self, *uris: str) -> None:
        """Have updates of these resources reach `on_notification`, after a reconnection too."""
        for uri in uris:
            check_type("uri", uri, str)
            if uri not in self._standing:
                standing = StandingSubscription(self._server, [uri])
                self._use(standing.renew, self._ctx)
                self._standing[uri] = standing


# ==================================================================================================
# 18. Rendering
# ==================================================================================================

MAX_OVERVIEW = 3890  # bytes, which with the line of next steps makes 4,000
MAX_SEARCH = 2500
MAX_NOTES = 12_000  # on the parameters of one tool
_ENDINGS = {
    "image/png": ".png",
    "image/jpeg": ".jpg",
    "image/gif": ".gif",
    "image/webp": ".webp",
    "image/svg+xml": ".svg",
    "audio/wav": ".wav",
    "audio/mpeg": ".mp3",
    "audio/ogg": ".ogg",
    "video/mp4": ".mp4",
    "application/pdf": ".pdf",
    "application/json": ".json",
    "application/gzip": ".gz",
    "application/zip": ".zip",
    "text/plain": ".txt",
}


# ---- Results -------------------------------------------------------------------------------------


def json_output(value: object, for_terminal: bool = False) -> Iterator[str]:
    if for_terminal:  # where the escapes of `escape_controls` would not be JSON's
        text = indented_json(value)
        yield re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)
    elif is_small(value):
        yield to_json(value)
    else:
        yield from json_parts(value)
    yield "\n"


def decode_blob(encoded: object) -> bytes:
    text = re.sub(r"^data:[^,]{0,200};base64,", "", as_text(encoded))  # some servers send a data: URI
    text = text.translate(str.maketrans("-_", "+/", " \r\n"))
    if not re.fullmatch(r"[A-Za-z0-9+/]*={0,2}", text) or len(text.rstrip("=")) % 4 == 1:
        raise ServerError("the result holds binary data that is not base64; --json shows it")
    return binascii.a2b_base64(text + "==")


def list_blocks(content: object) -> list[Json]:
    """Return `content` as blocks. Some servers send one block or a bare string, in or in place of the array."""
    items = content if isinstance(content, list) else [content]
    return [
        item if isinstance(item, dict) else {"type": "text", "text": as_text(item) or to_json(item)}
        for item in items
        if item not in (None, "")
    ]


def blocks_of(result: Json) -> list[Json]:
    """The content of a call's result, or the parts of a resource."""
    return list_blocks(result.get("content")) + list_blocks(result.get("contents"))


def has_text(blocks: Iterable[Json]) -> bool:
    return any(block.get("type") == "text" and block.get("text") for block in blocks)


def body_of(block: Json) -> Json:
    """The resource that a block embeds, or else the block itself."""
    return as_dict(block.get("resource")) or block


def text_of(block: Json) -> str:
    return as_text(body_of(block).get("text"))


def blob_of(block: Json) -> str | None:
    body = body_of(block)
    encoded = body.get("blob", body.get("data"))
    return encoded if isinstance(encoded, str) else None


def without_blobs(value: object, saved: set[str]) -> object:
    if saved and isinstance(value, dict):
        return {key: without_blobs(x, saved) for key, x in value.items()}
    if saved and isinstance(value, list):
        return [without_blobs(x, saved) for x in value]
    return "(saved)" if isinstance(value, str) and value in saved else value


def block_parts(block: Json, save: Callable[[str, bytes], str], errors: list[McpcError]) -> Iterator[str]:
    """Yield one block of content, ending in a newline. One that cannot be decoded or saved adds to `errors`."""
    body = body_of(block)
    text = body.get("text")
    if isinstance(text, str):
        yield text
        if not text.endswith("\n"):
            yield "\n"
    elif (encoded := blob_of(block)) is not None:
        kind = one_line(as_text(body.get("mimeType")), 100) or "application/octet-stream"
        try:
            data = decode_blob(encoded)
            path = save(_ENDINGS.get(kind.partition(";")[0].lower(), ".bin"), data)
        except McpcError as error:
            errors.append(error)
            yield f"({kind}, not saved)\n"
        else:
            yield f"{path} ({kind}, {plural(len(data), 'byte')})\n"
    elif block.get("type") == "resource_link":
        yield from resource_lines([block])
    else:
        yield from json_output(block)


def result_parts(
    result: Json, save: Callable[[str, bytes], str], for_terminal: bool, errors: list[McpcError]
) -> Iterator[str]:
    """Yield the result of a call, a read or a prompt. Each block that cannot be shown adds to `errors`."""
    blocks = blocks_of(result)
    for block in blocks:
        yield from block_parts(block, save, errors)
    messages = list_blocks(result.get("messages"))
    for message in messages:
        if not message.keys() & {"role", "content"}:  # a bare string or block in place of a message
            yield from block_parts(message, save, errors)
            continue
        for block in list_blocks(message.get("content")) or [{"text": ""}]:
            yield bold(f"{one_line(as_text(message.get('role')))}: ")
            yield from block_parts(block, save, errors)
    if result.get("structuredContent") is not None:
        if not has_text(blocks):
            saved = set(filter(None, map(blob_of, blocks)))  # some servers repeat a blob here
            yield from json_output(without_blobs(result["structuredContent"], saved), for_terminal)
    elif not any(isinstance(result.get(key), list) for key in ("content", "contents", "messages")):
        other_keys = set(result) - {"_meta", "resultType", "isError"}
        if other_keys and not blocks and not messages:  # no known shape, so show all of it
            yield from json_output(result, for_terminal)


def is_text_of(text: str, value: object) -> bool:
    """Return whether `text` is the string `value`, or parses as JSON that equals `value`."""
    if isinstance(value, str) and text.strip() == value.strip():
        return True
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(text)
        return same_json(parsed, value)
    return False


def is_shown_by(blocks: list[Json], value: object) -> bool:
    """Return whether one block holds all of `value`, or the blocks hold one of its items each."""
    texts = [text_of(block) for block in blocks if text_of(block)]
    if same_json(value, blocks) or any(is_text_of(text, value) for text in texts):
        return True
    return isinstance(value, list) and len(value) == len(texts) and all(map(is_text_of, texts, value))


def find_hidden_structured_content(result: Json) -> object:
    """Return a result's `structuredContent`, unless its text provably holds the same data; then None."""
    blocks = blocks_of(result)
    structured = result.get("structuredContent")
    if structured is None or not has_text(blocks):
        return None  # with no text, it is printed as the result itself
    candidates = [structured]
    if isinstance(structured, dict) and len(structured) == 1:  # SDKs wrap what is not an object in one key
        [(key, value)] = structured.items()
        if key == "result" or isinstance(value, (str, list, dict)):
            candidates.insert(0, value)
    if structured == {} or any(is_shown_by(blocks, candidate) for candidate in candidates):
        return None
    return without_blobs(structured, set(filter(None, map(blob_of, blocks))))


def get_output_content(result: Json) -> object:
    """Return what -o writes: the blocks or messages, else the structured content, else a result of unknown shape."""
    keys = ("content", "contents", "messages")
    content = next(filter(None, map(result.get, keys)), None)
    is_empty = all(block.get("type") == "text" and not block.get("text") for block in list_blocks(content))
    if is_empty and result.get("structuredContent") is not None:
        return result["structuredContent"]
    if content:
        return content
    return result if result.keys() - {*keys, "_meta", "resultType", "isError", "structuredContent"} else []


# ---- The shape of a result that is cut -----------------------------------------------------------


def json_in_text(result: Json) -> object:
    """The array or object that makes up most of a result's text; None if there is none."""
    texts = [text_of(block) for block in blocks_of(result)]
    text = max(texts, key=len, default="")
    if re.match(r"\s*[\[{]", text) and 2 * len(text) > sum(map(len, texts)):
        with contextlib.suppress(ValueError, RecursionError):
            value = decode_json(text)
            check_depth(value)
            return value
    return None


def without_trimmings(value: object, depth: int = 3) -> object:
    """The start of a value, less the protocol's `_meta` and `icons`."""
    if depth and isinstance(value, dict):
        return {key: without_trimmings(x, depth - 1) for key, x in value.items() if key not in ("_meta", "icons")}
    if depth and isinstance(value, list):
        return [without_trimmings(x, depth - 1) for x in value[:1000]]
    return value


def shape_of(values: list[Any], depth: int, is_lone: bool = True) -> str:
    """What the values of one place have in common: keys, types and counts. A lone short value is shown."""
    objects = dicts(values)
    arrays = [x for x in values if isinstance(x, list)]
    plain = [x for x in values if not isinstance(x, (dict, list))]
    if is_lone and plain:
        return to_json(plain[0]) if len(as_text(plain[0])) <= 200 else f"str({len(plain[0])})"
    forms = list(dict.fromkeys(_TYPE_NAMES[kind_of(x)] for x in plain))
    if objects:
        forms.append(_shape_of_objects(objects, depth, is_lone))
    if arrays:
        forms.append(_shape_of_arrays(arrays, depth, is_lone))
    return "|".join(forms)


def _shape_of_arrays(arrays: list[list[Any]], depth: int, is_lone: bool) -> str:
    items = [item for array in arrays for item in array[:50]][:200]
    if not items:
        return "[]"
    size = f"{len(arrays[0])} × " if is_lone else ""
    if not depth:
        return f"[{size}…]"
    item_shape = shape_of(items, depth, is_lone and len(items) == 1)
    return f"[{size}{item_shape}]"


def _shape_of_objects(objects: list[Json], depth: int, is_lone: bool) -> str:
    keys = list(dict.fromkeys(key for each in objects for key in itertools.islice(each, 41)))
    members = []
    shown = keys[:40] if depth else []
    for key in shown:
        values = [each[key] for each in objects if key in each]
        mark = "?" if len(values) < len(objects) else ""
        members.append(f"{to_json(one_line(key, 40))}{mark}:{shape_of(values, depth - 1, is_lone)}")
    if len(members) < len(keys):
        members.append(f"…{max(len(keys), *map(len, objects))} keys")
    return f"{{{', '.join(members)}}}"


def bulk_of(value: object, depth: int = 4) -> tuple[int, str, str]:
    """The longest array or large object near the top: its length, its path for jq, and how to see its start."""
    if isinstance(value, list) and (len(value) != 1 or not depth):
        return len(value), "", "[:3]"
    found = [(0, "", "")]
    if isinstance(value, dict) and len(value) > 40:
        found = [(len(value), "", " | keys[:50]")]
    if not depth:
        return found[0]
    children = enumerate(value) if isinstance(value, list) else as_dict(value).items()
    for key, item in itertools.islice(children, 100):
        length, path, start = bulk_of(item, depth - 1)
        is_bare = re.fullmatch(r"(?![eE]\d)[A-Za-z_]\w*", str(key), re.ASCII)  # jq 1.6 takes .e5 for a number
        accessor = f".{key}" if is_bare else f"[{to_json(key)}]"
        found.append((length, accessor + path, start))
    return max(found, key=lambda each: each[0])


def shape_lines(value: object, size: int, path: str, jq_filter: str) -> str:
    """A value's shape in so many bytes, and a command that gets the start of its bulk from the saved file."""
    for depth in range(6, 0, -1):
        shape = shape_of([value], depth)
        if size_of(shape) <= size:
            break
    else:
        shape = clip(shape, size)
    length, bulk, start = bulk_of(value)
    step = f".{bulk.removeprefix('.')}{start}" if length else "map_values(tostring[:200])"
    if jq_filter:
        step = f"{jq_filter} | {step}"
    command = shlex.join(("jq", "-c", step, path))
    return f"Shape: {shape}\n{command}\n"


def json_lines(value: object, margin: str = "\n", is_item: bool = False) -> Iterator[str]:
    """JSON in lines that grep and head can use: a record in an array has one to itself."""
    is_wide = isinstance(value, (dict, list)) and len(value) >= 100
    compact = "" if is_wide else to_json(value)
    longest = 1000 if is_item else 100
    if not isinstance(value, (dict, list)) or 0 < len(compact) <= longest:
        yield compact
        return
    del compact
    opener, closer = "[]" if isinstance(value, list) else "{}"
    pairs = value.items() if isinstance(value, dict) else zip(itertools.repeat(None), value)
    for index, (key, item) in enumerate(pairs):
        lead = "," if index else opener
        label = "" if key is None else to_json(key) + ":"
        yield f"{lead}{margin} {label}"
        yield from json_lines(item, margin + " ", key is None or is_wide)
    yield margin + closer


# ---- Listings and reports ------------------------------------------------------------------------


def wrapped(text: str, columns: int, first: str = "", rest: str = "    ") -> str:
    import textwrap

    if not columns:
        return first + text
    return textwrap.fill(
        text,
        max(columns - 1, 30),
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
        break_long_words=False,
    )


def labelled(label: str, text: str, columns: int, rest: str = "    ") -> Iterator[str]:
    yield from (bold(label), wrapped(text, columns, f"{label} ", rest)[len(label) :].rstrip(), "\n")


def prose(text: str, columns: int) -> Iterator[str]:
    """A server's own paragraphs, with their lines folded to fit a terminal."""
    body = text.strip()
    lines = body.split("\n") if body else []
    return (wrapped(line, columns, "", "") + "\n" for line in lines)


def tool_lines(tool: Tool, columns: int, prefix: str = "", limit: int = 64, size: int = MAX_LINE) -> Iterator[str]:
    """A signature and a summary: one line in a pipe, and a laid-out entry on a terminal."""
    if not columns:
        yield f"{prefix}{tool.line(size - size_of(prefix), limit)}\n"
        return
    yield from signature_lines(prefix + tool.signature, columns)
    if limit and (summary := tool.summary(max(limit, columns - 4))):
        yield from (dim(f"  {summary}"), "\n")


def signature_lines(signature: str, columns: int) -> Iterator[str]:
    head, bracket, tail = wrapped(signature, columns).partition("(")
    yield from (bold(head), bracket + tail, "\n")


def search_lines(found: Sequence[tuple[str, Tool]], columns: int) -> Iterator[str]:
    """The results of a search within its budget. The room that short lines leave goes to the long ones."""
    prefixes = [f"{shlex.quote(one_line(server, 100))} " if server else "" for server, _ in found]
    needs = []
    for prefix, (_, tool) in zip(prefixes, found):
        line = prefix + tool.line(MAX_LINE - size_of(prefix), 80)
        needs.append(size_of(line))
    size = MAX_LINE
    while sum(min(need, size) + 1 for need in needs) > MAX_SEARCH:
        size -= 10
    for prefix, (_, tool) in zip(prefixes, found):
        yield from tool_lines(tool, columns, prefix, 80, size)


def overview_lines(catalogs: Mapping[str, Catalog], purposes: Mapping[str, str], columns: int) -> Iterator[str]:
    """Each server with its tools' names. Past the budget, the largest give a count and their topics instead."""
    labels = {}
    for name, catalog in catalogs.items():
        purpose = clip(one_line(purposes[name] or catalog.purpose, 56).rstrip("."), 70)
        is_news = set(words_in(purpose)) - {*words_in(name), "mcp", "server"}
        labels[name] = f"{one_line(name)} ({purpose}):" if is_news else f"{one_line(name)}:"
    lists = {name: " ".join(" ".join(x.tools).split()) or "(no tools)" for name, x in catalogs.items()}
    excess = sum(size_of(labels[name] + lists[name]) + 2 for name in catalogs) - MAX_OVERVIEW
    whole = dict(lists)
    for name in sorted(lists, key=lambda name: -len(lists[name])):
        if excess <= 0:
            break
        topics = [word for word in catalogs[name].topics if word not in name.lower()][:7]
        short = clip(f"{len(catalogs[name].tools)} tools: {', '.join(topics)}", 80)
        saved = size_of(lists[name]) - size_of(short)
        if saved > 0:
            lists[name] = short
            excess -= saved
    for name in sorted(lists, key=lambda name: len(whole[name])):  # the last cut may have left room
        cost = size_of(whole[name]) - size_of(lists[name])
        if excess + cost <= 0:
            lists[name] = whole[name]
            excess += cost
    for name in catalogs:
        yield from labelled(labels[name], lists[name], columns, "  ")


def resource_lines(resources: Iterable[Json], columns: int = 0) -> Iterator[str]:
    for resource in resources:
        yield bold(one_line(resource_uri(resource), CHUNK))
        kind = one_line(as_text(resource.get("mimeType")))
        about = one_line(as_text(resource.get("description")) or as_text(resource.get("name")), 100)
        yield f" ({kind})" if kind else ""
        if about:
            yield dim(f"\n  {one_line(about, max(columns - 4, 30))}") if columns else f" {about}"
        yield "\n"


def example_command(spec: ServerSpec, verb: str, tool: Tool) -> str:
    name = ["--", tool.name] if tool.name.startswith("-") else [tool.name]
    if spec.argv and not spec.source and verb == "prompt":
        name = [f"prompt/{tool.name}"]
    return example_line(tool.schema, lambda words: spec.command(verb, *name, *words))


def _parameter_notes(schema: Schema, node: object) -> str:
    """What a signature leaves out about one parameter."""
    notes = [one_line(as_text(schema.annotation(node, "description")), CHUNK)]
    limits = "minimum maximum exclusiveMinimum exclusiveMaximum minLength maxLength minItems maxItems pattern format"
    for name in limits.split():
        bound = schema.annotation(node, name)
        if name == "pattern" and len(as_text(bound)) > 60 and schema.annotation(node, "format"):
            continue  # the format says the same
        if bound is not None and abs(as_number(bound, 0)) < 2**53 - 1:  # JavaScript's largest integer means no bound
            notes.append(f"({name} {one_line(str(bound), 200)})")
    if len(schema.choices(node)) > SIGNATURE_CHOICES:
        notes.append(f"({Describer(schema).type(node).replace('|', ' | ')})")
    shown = to_json(schema.annotation(node, "default"))
    if len(shown) > MAX_INLINE_DEFAULT:
        notes.append(f"(default {shown})")
    return " ".join(filter(None, notes))


def _items_of(schema: Schema, node: object) -> object:
    return next((shape.item(0) for shape in schema.shapes(node) if "array" in shape.likely), None)


def _parameter_lines(
    schema: Schema, node: object, columns: int, seen: set[int], prefix: str = "", levels: int = 9
) -> Iterator[str]:
    """Notes on each key. An object that recurs or is shared is described once."""
    objects = {id(x.properties) for x in schema.shapes(node) if x.properties}
    if objects <= seen or not levels or len(seen) > 1000:
        return
    seen |= objects
    for key, child in schema.properties(node).items():
        if notes := _parameter_notes(schema, child):
            yield from labelled(f"  {one_line(prefix + key)}:", notes, columns)
        yield from _parameter_lines(schema, child, columns, seen, f"{prefix}{key}.", levels - 1)
        yield from _parameter_lines(schema, _items_of(schema, child), columns, seen, f"{prefix}{key}[].", levels - 1)


def find_parameter(tool: Tool, path: str) -> object:
    """The schema of a parameter, or of a key within one, as in edits.oldText."""
    schema = tool.schema
    node = tool.schema.root
    rest = path.replace("[]", "")
    while True:
        keys = schema.properties(node) or schema.properties(_items_of(schema, node))
        head = rest if rest in keys else rest.partition(".")[0]
        if head not in keys:
            raise UsageError(f"{tool.name} has no parameter {path!r}{suggest(head, keys)}", fix=tool.signature)
        if head == rest:
            return keys[head]
        node = keys[head]
        rest = rest[len(head) + 1 :]


def parameter_details(schema: Schema, path: str, node: object, columns: int) -> Iterator[str]:
    yield from labelled(f"{one_line(path)}:", Describer(schema, SIGNATURE_CHOICES, budget=3000).type(node), columns)
    yield from prose(_parameter_notes(schema, node), columns)
    seen: set[int] = set()
    yield from _parameter_lines(schema, node, columns, seen, f"{path}.")
    yield from _parameter_lines(schema, _items_of(schema, node), columns, seen, f"{path}[].")


def tool_details(tool: Tool, example: str, columns: int) -> Iterator[str]:
    yield from signature_lines(tool.whole_signature(), columns)
    yield from prose(tool.description, columns)
    notes = list(_parameter_lines(tool.schema, tool.schema.root, columns, set()))
    if sum(map(len, notes)) > MAX_NOTES:  # hosts cut what is much longer
        notes = list(_parameter_lines(tool.schema, tool.schema.root, columns, set(), levels=2))
        notes.append("For what lies deeper, add a parameter's name to this command, such as KEY or KEY.INNER.\n")
    yield from notes
    if output := as_dict(tool.definition.get("outputSchema")):
        yield from labelled("Returns:", Describer(Schema(output)).type(output), columns)
    yield from (bold("Example: "), example, "\n")


def server_title(server_info: object, limit: int = 2000) -> str:
    return one_line(" ".join(as_text(dig(server_info, key)) for key in ("name", "version")), limit)


def server_details(status: Json, columns: int) -> Iterator[str]:
    yield from (bold(server_title(status.get("serverInfo")) or one_line(status["name"])), "\n")
    yield f"Protocol: {status['protocolVersion']} ({status['era']}) over {status['transport']}\n"
    offers = []
    for name, parts in status["capabilities"].items():
        features = ", ".join(feature for feature, is_on in as_dict(parts).items() if is_on is not False)
        offers.append(one_line(f"{name}({features})".removesuffix("()")))
    yield wrapped(" ".join(offers) or "none", columns, "Capabilities: ") + "\n"
    if status.get("instructions"):
        yield from (bold("Instructions:\n"), *prose(status["instructions"], columns))


def survey_lines(spec: ServerSpec, survey: Json, columns: int, adapt_hint: Callable[[str], str] = str) -> Iterator[str]:
    """Tools, resources and prompts, each with a command to paste."""
    if survey["tools"]:
        yield bold("Tools\n")
    for tool in map(Tool, survey["tools"]):
        yield from tool_lines(tool, columns)
        yield adapt_hint(f"  {example_command(spec, 'call', tool)}\n")
    if survey["resources"]:
        yield bold("\nResources\n")
    for resource in survey["resources"]:
        yield from resource_lines([resource], columns)
        names = re.findall(r"\{\+?(\w+)(?:\*|:\d+)?\}", as_text(resource.get("uriTemplate")))  # {a} {+a} {a*} {a:3}
        placeholders = [f"{name}={name.upper()}" for name in names]
        command = spec.command("read", resource_uri(resource), *placeholders)
        yield adapt_hint(f"  {command}\n")
    if survey["prompts"]:
        yield bold("\nPrompts\n")
    for prompt in map(Tool.of_prompt, survey["prompts"]):
        yield from tool_lines(prompt, columns)
        yield adapt_hint(f"  {example_command(spec, 'prompt', prompt)}\n")


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() + "\n"


def trust_lines(config: Config, paths: Iterable[str]) -> Iterator[str]:
    """What the project's files would run or contact, as they have it."""
    for path in paths:
        if path not in config.project_files:
            yield bold(f"{path} gives values to a server's entry\n")
            continue
        yield bold(f"{path} defines:\n")
        entries = config.untrusted.get(path, [])
        for source in config.sources:
            if source.path == path:
                entries = source_entries(source, ())
        for entry in entries:
            shown = {key: value for key, value in as_dict(entry.raw).items() if key != "description"}
            yield f"  {one_line(entry.name)}: {json.dumps(shown, ensure_ascii=False, default=str)}\n"


def log_line(params: Json) -> str:
    data = params.get("data")
    source = " ".join(filter(None, (as_text(params.get("level")), as_text(params.get("logger")))))
    return one_line(f"[{source}] {as_text(data) or to_json(data)}", MIB)


def notification_line(message: Json) -> str:
    method = one_line(message["method"].removeprefix("notifications/"))
    params = bare_params(message)
    if method == "message":
        return f"message {log_line(params)}"
    detail = one_line(as_text(params.get("uri")), CHUNK)
    if params and not detail:
        detail = to_json(params)
    return f"{method} {detail}".rstrip()


def report_lines(report: Json) -> Iterator[str]:
    facts = [report["state"]]
    if "tools" in report:
        facts += [plural(report["tools"], "tool"), f"started in {report['startMs']} ms"]
        facts += [f"{report['era']} {report['protocolVersion']} over {report['transport']}"]
    yield from (bold(one_line(report["name"])), f": {', '.join(facts)}\n")
    for key in ("source", "program", "login"):
        if report.get(key):
            yield f"  {key}: {report[key]}\n"
    for path in report.get("shadows", ()):
        yield f"  shadows another definition in {path}\n"
    for problem in report["problems"]:
        yield red("  problem: " + problem.replace("\n", "\n  ") + "\n")


def error_object(error: McpcError) -> Json:
    found = {"exit": error.exit_code, "message": error.message, "fix": error.fix or None}
    found["code"] = getattr(error, "code", None)
    found["data"] = getattr(error, "data", None)
    found["call"] = error.call_id or None
    return {key: value for key, value in found.items() if value is not None}


# ==================================================================================================
# 19. Daemon
# ==================================================================================================
# The main thread keeps house and ends the daemon. One thread accepts callers. Each caller has two:
# one hears its frames and notices when it leaves, and one runs its command. `Daemon._state` guards
# `_ending` and the count of commands. The pool's lock and the store's may be taken while it is
# held, and never the reverse.

LOG_BYTES = 256 * 1024
STOPPED = "the daemon was stopped"
UPGRADED = "mcpc was upgraded"
# The verbs of a greeting, besides "ping".
_COMMAND_VERBS = (b"run", OPEN_CALLS_VERB)
_ENDING_VERBS = {b"stop": STOPPED, b"retire": UPGRADED}
# The daemon is handed this file ready compiled. Compiling it again would delay the first call and
# double the daemon's memory.
_OWN_CODE = sys._getframe().f_code
_LAUNCHER = """# mcpc's daemon
import marshal, sys
__file__, BUILD, DAEMON_FOLDER = sys.argv.pop(1), sys.argv.pop(1).encode(), sys.argv.pop(1)
exec(marshal.loads(sys.stdin.buffer.read()))
"""
# Hosts abort a command by killing its process tree, so the process that a command starts must not be the daemon.
_FORK_AND_EXIT = "import os\nif os.fork(): os._exit(0)\n"
_SPAWN_AND_EXIT = (
    "import subprocess, sys; subprocess.Popen(sys.argv[1:], stdin=sys.stdin, stdout=sys.stdout, stderr=sys.stderr)"
)


def daemon_folder(env: Mapping[str, str]) -> str | None:
    """The first of the daemon's folders that is ours alone and writable, made if need be."""
    if given := globals().get("DAEMON_FOLDER"):  # its starter's, which may depend on a folder and a terminal
        return str(given)
    for folder in daemon_folders(env):
        with contextlib.suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            if is_private(folder) and os.access(folder, os.W_OK):
                return folder
    return None


def remove_stale_files(folder: str, daemon_lock: str) -> None:
    """Remove the lock files of killed daemons, and the directories that have had no daemon for a week."""
    with contextlib.suppress(OSError):
        for entry in os.scandir(os.path.dirname(daemon_lock)):
            is_new = time.time() - entry.stat().st_mtime < 60  # and so perhaps not locked yet
            if entry.name.startswith("alive-") and not (is_new or is_held(entry.path)):
                remove_file(entry.path)
        for entry in os.scandir(os.path.dirname(folder)):
            is_old = re.fullmatch(r"run-[0-9a-f-]+", entry.name) and time.time() - entry.stat().st_mtime > 7 * DAY
            if is_old and is_private(entry.path) and not is_locked(entry.path):
                import shutil

                shutil.rmtree(entry.path)


def lift_limits() -> None:
    """Raise the daemon's soft limits, which were only its starter's. Each server gets its own caller's."""
    if sys.platform != "win32":
        import resource

        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        apply_limits([(resource.RLIMIT_NOFILE, (10240, most_files))])  # for macOS
        kept = (resource.RLIMIT_STACK, resource.RLIMIT_CORE)
        apply_limits([(kind, (hard, hard)) for kind, (_, hard) in resource_limits() if kind not in kept])


def resident_bytes() -> int:
    import mmap

    return int(read_proc("self/statm").split()[1]) * mmap.PAGESIZE


def new_secret() -> bytes:
    """For a greeting. Only Windows needs one: on Unix the socket's folder keeps other users out."""
    return os.urandom(16).hex().encode() if WINDOWS else b"-"


class CallerProxy:
    """Has the methods of a `Caller` that is in another process. Their arguments go by position."""

    def __init__(self, act: Callable[..., Any]) -> None:
        self._act = act

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._act, method)


class RemoteCaller:
    """The daemon's end of one link: makes the caller's `Caller` act, and hears it leave."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._tickets = itertools.count(1)
        self._waiting: dict[int, queue.SimpleQueue[tuple[str, Any]]] = {}
        self._is_gone = False
        *description, is_passed_on = link.receive()
        proxy: Any = CallerProxy(self._act)
        self.invocation = Invocation(*description, caller=proxy)
        self.invocation.is_passed_on = is_passed_on

    def _act(self, action: str, *arguments: object) -> Any:
        """Call a method of the caller's `Caller`. All but `write` are waited for."""
        if action == "write":
            self._ask(0, action, arguments)
            return None
        ticket = next(self._tickets)
        self._waiting[ticket] = queue.SimpleQueue()
        try:
            self._ask(ticket, action, arguments)
            return self._await_reply(ticket, outlasts_interrupt=action == "edit")
        finally:
            del self._waiting[ticket]

    def _ask(self, ticket: int, action: str, arguments: tuple[object, ...]) -> None:
        if not self.send(ticket, action, arguments):
            raise Cancelled

    def _await_reply(self, ticket: int, outlasts_interrupt: bool) -> Any:
        while True:
            if reply := next_in(self._waiting[ticket]):
                outcome, value = reply
                if outcome == "failed":
                    raise OSError(*value)
                return value
            is_interrupted = self.invocation.cancel.is_set() and not outlasts_interrupt
            if self._is_gone or is_interrupted:
                raise Cancelled

    def send(self, *frame: object) -> bool:
        with contextlib.suppress(OSError):
            self._link.send(*frame)
            return True
        return False

    def listen(self) -> None:
        """Take in the caller's frames until it leaves, which cancels its command."""
        try:
            while True:
                ticket, kind, value = self._link.receive()
                if kind == "interrupt":
                    self.invocation.cancel.set()
                elif kind == "complete":
                    self.send(0, "completions", self.invocation.complete(value))
                elif inbox := self._waiting.get(ticket):
                    inbox.put((kind, value))
        finally:
            self._is_gone = True
            self.invocation.cancel.set()


class Daemon:
    """Runs whole commands for callers, on one pool. The handler gives None to decline one."""

    def __init__(
        self, folder: str, env: Mapping[str, str], handler: Callable[[Invocation, Daemon], int | None]
    ) -> None:
        self.folder = folder
        self._timers = Timers.of(env)
        self._handler = handler
        state_directory = list_storage_directories(env, "state")[0]
        lock_directory = os.path.join(state_directory, "daemons") if is_writable(state_directory) else folder
        self._alive = FileLock(os.path.join(lock_directory, f"alive-{os.urandom(6).hex()}"))
        self.pool = Pool(env, self._alive.path, self.log)
        self._orphans = OrphanCollector(self.pool)
        self.calls = CallStore(self.pool)
        self.discovery = Discovery(self.pool)
        self.is_pinned = False  # by `daemon start`, so it does not leave when idle
        self.echo: Callable[[str], object] = ignore
        self.started = self._last_active = time.time()
        self.commands = 0
        self._active = 0
        self._address = os.path.join(folder, "socket")
        self._callers_secret = new_secret()
        self._own_secret = new_secret()
        self._confinement = confinement()
        self._memory = 0  # resident bytes, when it last gave memory back
        self._state = threading.Lock()
        self._logging = threading.Lock()
        self._ending = ""
        self._woken = threading.Event()

    def log(self, text: str, traceback: str = "") -> None:
        line = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {escape_controls(one_line(text, 500))}"
        if traceback:
            line += f"\n{traceback}"
        path = os.path.join(self.folder, "log")
        self.echo(line)
        with self._logging, contextlib.suppress(OSError):
            with open_private(path, "ab") as file:
                file.write(to_bytes(line + "\n"))
                is_full = file.tell() > LOG_BYTES
            if is_full:
                os.replace(path, path + ".old")

    def _log_crash(self, crash: threading.ExceptHookArgs) -> None:
        if isinstance(crash.exc_value, Exception):
            self.log("internal error", InternalError(crash.exc_value).traceback)

    def _listen(self) -> _socket.socket:
        listener = _socket.socket(SOCKET_FAMILY)
        remove_file(self._address)
        listener.bind(("127.0.0.1", 0) if WINDOWS else self._address)
        listener.listen(1024)
        if WINDOWS:
            port = b"%d" % listener.getsockname()[1]
            write_atomically(self._address, b" ".join((port, self._callers_secret, self._own_secret)), durable=False)
        return listener

    def run(self, when_ready: Callable[[], object] = ignore) -> bool:
        """Serve until told to stop or idle. False if another daemon has the lock."""
        lock = FileLock(os.path.join(self.folder, "lock"))
        if not lock.acquire(5):
            return False
        write_atomically(os.path.join(self.folder, "pid"), b"%d" % os.getpid(), durable=False)
        self._alive.acquire()
        spawn(remove_stale_files, self.folder, self._alive.path)
        lift_limits()
        listener = self._listen()
        ours = stamp(self._address)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_ending", STOPPED))
        threading.excepthook = self._log_crash
        self.log(f"daemon {__version__} started as process {os.getpid()}")
        spawn(self._accept, listener)
        spawn(when_ready)
        while not self._ending:
            self._woken.wait(0.25)
            self._do_housekeeping(ours)
        if self._is_reachable(ours):
            if self._ending == UPGRADED:
                self._retire(lock)
            remove_file(self._address)
        if self._ending == STOPPED:
            for instance in self.pool.list_instances():
                self.pool.registry.set_pinned(instance.key, False)
        finish_renewals()
        self.pool.close(self._ending)
        self._alive.close()
        remove_file(self._alive.path)
        self.log(f"daemon ended: {self._ending}")
        return True

    def _retire(self, lock: FileLock) -> None:
        """Let the new daemon in, and finish what is under way. `daemon stop` still finds this one."""
        address = self._address
        self._address = os.path.join(self.folder, f"old{os.getpid()}")
        with contextlib.suppress(OSError):
            os.replace(address, self._address)
        end = time.monotonic() + DAY
        while True:
            shared = self.pool.list_shared_instances()
            self.pool.terminate([each for each in shared if not (each.is_busy() or each.is_attached())], UPGRADED)
            lock.close()
            self.calls.tidy()
            if not self._is_working() or self._ending != UPGRADED or time.monotonic() > end:
                return
            time.sleep(TICK)

    def _is_reachable(self, ours: tuple[int, ...] | None) -> bool:
        current = stamp(self._address)
        return bool(current and ours and current[:3] == ours[:3])

    def _is_working(self) -> bool:
        return bool(self._active) or self.calls.is_needed()

    def _do_housekeeping(self, ours: tuple[int, ...] | None) -> None:
        self.pool.retire_idle_instances(self._timers)
        self._orphans.collect()
        self.pool.reaper.revive()
        self.calls.tidy()
        self._give_memory_back()
        with self._state:
            if self._is_working() or self.is_pinned or self.pool.list_instances():
                self._last_active = time.time()
            if not self._is_reachable(ours):
                self._ending = self._ending or "the daemon's folder was deleted"
            elif time.time() - self._last_active > self._timers.idle:
                self._ending = self._ending or "the daemon was idle"

    def _give_memory_back(self) -> None:
        """The C library keeps what a large result has used, unless it is asked not to."""
        if sys.platform != "linux" or self._active:
            return
        with contextlib.suppress(OSError, AttributeError, ImportError):  # only glibc has the function
            if resident_bytes() > self._memory + 48 * MIB:
                gc.collect()  # first, or the import would scatter its objects over the memory that is to go
                import ctypes

                ctypes.CDLL(None).malloc_trim(0)
                self._memory = resident_bytes() - 24 * MIB
            self._memory = min(self._memory, resident_bytes())

    def _accept(self, listener: _socket.socket) -> None:
        while True:
            try:
                spawn(self._serve, _socket.socket(fileno=listener._accept()[0]))  # type: ignore[attr-defined]
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(TICK)

    def _serve(self, sock: _socket.socket) -> None:
        link = Link(sock)
        with contextlib.closing(sock), contextlib.suppress(OSError, ValueError):
            sock.settimeout(60)
            secret, verb, build = bytes(link.receive_bytes(256)).split()
            if digest(secret) != digest(self._callers_secret):  # in a time that tells nothing of it
                return
            sock.settimeout(None)
            # An unlike daemon would act with rights that the caller lacks, or the reverse.
            if peer_confinement(sock) != self._confinement:
                return link.send_bytes(self._own_secret + b" unlike")
            is_admitted = self._admit(link, verb, build)
            if is_admitted and verb == b"stop":
                sock.recv(1)  # held open, so that its end tells the caller of our exit
            elif is_admitted and verb in _COMMAND_VERBS:
                self._serve_command(link)

    def _describe_running_calls(self) -> list[Json]:
        """Describe each detached call, and each tool call that a command is waiting for."""
        detached = [call for call in self.calls.calls() if not call.is_over]
        rows: list[Json] = [
            {"call": each.call.id, "server": each.instance.display_name, "tool": each.call.label} for each in detached
        ]
        for instance in self.pool.list_instances():
            labels = [call.label for call in instance.list_running_calls() if not call.id]
            rows += [{"call": None, "server": instance.display_name, "tool": label} for label in labels]
        return rows

    def _admit(self, link: Link, verb: bytes, build: bytes) -> bool:
        """Answer a greeting. The lock is held so that no caller is welcomed by a daemon that is leaving."""
        with self._state:
            still_serves = self._ending == UPGRADED and verb in (b"stop", OPEN_CALLS_VERB)
            if self._ending and not still_serves:
                return False
            if build != BUILD and verb not in (b"stop", b"retire", OPEN_CALLS_VERB):
                link.send_bytes(self._own_secret + b" other")
                return False
            link.send_bytes(self._own_secret + b" ready")
            if verb == b"stop":
                link.send_bytes(to_bytes(to_json(self._describe_running_calls())))
            if verb in _COMMAND_VERBS:
                self._active += 1
            elif verb in _ENDING_VERBS:
                self._ending = _ENDING_VERBS[verb]
                self._woken.set()
            return True

    def _serve_command(self, link: Link) -> None:
        command = None
        try:
            caller = RemoteCaller(link)
            command = spawn(self._command, caller)
            caller.listen()
        finally:
            if command:
                command.join()
            with self._state:
                self._active -= 1
                self._last_active = time.time()

    def _command(self, caller: RemoteCaller) -> None:
        code: int | None = OutcomeUnknown.exit_code
        try:
            self.commands += 1
            with contextlib.suppress(KeyboardInterrupt):
                code = self._handler(caller.invocation, self)
        finally:
            caller.send(0, "decline" if code is None else "exit", code)


# ---- Starting and stopping it, from a caller -----------------------------------------------------


def is_locked(folder: str) -> bool:
    return is_held(os.path.join(folder, "lock"))


def daemon_pid(folder: str) -> int | None:
    """The running daemon's process id, if it is certain. In another PID namespace the number is another's."""
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, "pid")) as file:
        pid = int(file.read())
        if pid > 0 and is_locked(folder) and has_open(pid, os.path.join(folder, "lock")):
            return pid
    return None


def has_open(pid: int, path: str) -> bool:
    if sys.platform != "linux":  # where there are no namespaces, and the lock is proof enough
        return True
    if has_foreign_proc():
        return False
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if os.path.samefile(f"/proc/{pid}/fd/{name}", path):
                return True
    return False


def kill_daemon(folder: str) -> None:
    if pid := daemon_pid(folder):
        with contextlib.suppress(OSError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        wait_until(lambda: not is_locked(folder), 2)


def list_daemon_directories(env: Mapping[str, str]) -> list[str]:
    """Return this process's daemon directories, then those of daemons that differ only in hard resource limits."""
    own = daemon_folders(env)
    directories = list(own)
    for directory in own:
        prefix = directory.rpartition("-")[0] + "-"
        siblings = list_directory(os.path.dirname(directory))
        directories += [path for path in sorted(siblings) if path.startswith(prefix) and path not in own]
    return directories


def daemon_addresses(env: Mapping[str, str]) -> list[str]:
    """Return the sockets of this install's daemons, including older builds that are finishing their calls."""
    paths = [path for directory in list_daemon_directories(env) for path in list_directory(directory)]
    return [path for path in paths if re.fullmatch(r"socket|old\d+", os.path.basename(path))]


def stop_daemon(env: Mapping[str, str]) -> tuple[bool, list[Json]]:
    """Stop this install's daemons, and wait for their exit. Return whether any ran, and the cancelled calls."""
    was_running = False
    cancelled_calls: list[Json] = []
    for address in daemon_addresses(env):
        state, link = greet_at(*os.path.split(address), b"stop")
        is_retired = not address.endswith("socket")
        was_running |= state in ("ready", "hung")
        if state == "absent" and is_retired:
            remove_file(address)
        elif state in ("ready", "hung"):
            has_exited = link and wait_for_daemon_exit(link, cancelled_calls)
            if not has_exited and not is_retired:
                kill_daemon(os.path.dirname(address))
    return was_running, cancelled_calls


def wait_for_daemon_exit(link: Link, cancelled_calls: list[Json]) -> bool:
    """Add the calls that a stopping daemon reports to `cancelled_calls`. Return whether it exits in time."""
    link.sock.settimeout(15 + DEFAULT_TIMEOUT)
    with contextlib.closing(link.sock), contextlib.suppress(_socket.timeout):
        with contextlib.suppress(ConnectionError):
            cancelled_calls += json.loads(link.receive_bytes())
            link.sock.recv(1)
        return True
    return False


@contextlib.contextmanager
def convert_daemon_timeout() -> Iterator[None]:
    """Raise `Unreachable` for a `DaemonTimeout`, which is not an `McpcError`."""
    try:
        yield
    except DaemonTimeout as error:
        raise Unreachable(f"{error}, and nothing was sent", fix="mcpc daemon restart") from None


def start_daemon(env: Mapping[str, str], budget: WaitBudget) -> Link | None:
    """Return a link to a daemon of this build, started if need be; None if there can be none.

    `budget` bounds the total wait for a running daemon and for another command that is starting one.
    """
    with contextlib.suppress(OSError):
        if sandbox_obstacle(env) or not (folder := daemon_folder(env)):
            return None
        with contextlib.closing(FileLock(os.path.join(folder, "start"))) as start_lock:
            start_time = time.monotonic()
            if not start_lock.acquire(min(90, max(budget.timeout, 2 * GREETING_SECONDS) - budget.elapsed)):
                raise Unreachable("another command is still starting the daemon; nothing was sent", fix="try again")
            budget.elapsed += time.monotonic() - start_time
            with convert_daemon_timeout():
                state, link = greet(env, budget=budget)
            if link or state == "unlike":
                return link
            evict_daemon(folder, state, env)
            return launch_daemon(folder, env)
    return None


def evict_daemon(folder: str, state: str, env: Mapping[str, str]) -> None:
    """Be rid of a daemon that cannot serve. One that is hung is so for the second time: the relay has waited once."""
    address = os.path.join(folder, "socket")
    if state == "other" and (link := greet(env, b"retire")[1]):
        link.sock.close()
    elif state == "hung":
        kill_daemon(folder)
    elif not wait_until(lambda: stamp(address) or not is_locked(folder), 2 * GREETING_SECONDS):
        if not is_using_cpu(folder):
            kill_daemon(folder)  # it is stuck on its way out


def launch_daemon(folder: str, env: Mapping[str, str]) -> Link | None:
    # OpenSSL would take these from the daemon's environment for every caller.
    own = {name: value for name, value in env.items() if not name.startswith("SSL_CERT_")}
    flags = "-IS" if sys.flags.no_site else "-I"
    arguments = [program_path(), BUILD.decode(), folder, "daemon", "_run"]
    if WINDOWS:
        argv = [sys.executable, "-IS", "-c", _SPAWN_AND_EXIT, sys.executable, flags, "-c", _LAUNCHER, *arguments]
    else:
        argv = [sys.executable, flags, "-c", _LAUNCHER.replace("\n", "\n" + _FORK_AND_EXIT, 1), *arguments]
    process = start_detached(argv, env=own, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert process.stdin and process.stdout
    output_reader = spawn(process.stdout.read)  # it ends when the daemon exits
    with open(process.stdin.fileno(), "wb", closefd=False) as stdin:
        stdin.write(marshal.dumps(_OWN_CODE))
    process.stdin.close()
    process.wait()
    end = time.monotonic() + 30
    while output_reader.is_alive() and time.monotonic() < end:
        state, link = greet(env)
        if link:
            return link
        if state == "unlike" and sys.platform != "win32":  # the system does not let it see its own starter
            os.killpg(process.pid, signal.SIGTERM)
        time.sleep(0.003)
    return None


# ==================================================================================================
# 20. Command server
# ==================================================================================================
# The main thread reads requests. Each `run_command` has a thread, which owns its `CommandRun` and
# that one's processes; the main thread may only set its `cancel`. `_writing` guards stdout.

MAX_OUTPUT = MIB  # of each of a command's two streams
_JOINERS = ("&&", "||", ";", "\n")
_REDIRECTS = {"<": "rb", ">": "wb", ">>": "ab"}


class Violation(UsageError):
    """A command breaks the rules, so none of it runs."""


class Stage(NamedTuple):
    """One program of a pipeline, with its redirects as (operator, path)."""

    words: list[str]
    redirects: list[tuple[str, str]]


class CommandRules:
    """What `mcpc serve` allows, and the reading of a command line against it."""

    def __init__(self, folder: str, env: Mapping[str, str]) -> None:
        def listed(name: str, default: str) -> list[str] | None:
            text = env.get(name, default)
            return None if text.strip().lower() == "all" else text.replace(",", " ").split()

        def number(name: str, default: str) -> float:
            with contextlib.suppress(ValueError):
                value = parse_finite(env.get(name) or default)
                if value > 0:
                    return value
            raise UsageError(f"{name} must be a number above zero")

        self.folder = os.path.realpath(folder)
        if not os.path.isdir(self.folder):
            raise UsageError(f"{folder} is not a folder")
        self.commands = listed("ALLOWED_COMMANDS", "ls,cat,pwd")
        self.flags = listed("ALLOWED_FLAGS", "-l,-a,--help")
        self.max_length = int(number("MAX_COMMAND_LENGTH", "1024"))
        self.timeout = number("COMMAND_TIMEOUT", "30")
        self.operators = env.get("ALLOW_SHELL_OPERATORS", "").strip().lower() in ("true", "1")
        # A file in the folder must not stand in for an allowed command, nor for one that it runs.
        entries = env.get("PATH", os.defpath).split(os.pathsep)
        search_path = os.pathsep.join(filter(self._is_safe_on_path, entries))
        self.env = {**env, "PATH": search_path or os.devnull, "PWD": self.folder}

    def _is_safe_on_path(self, entry: str) -> bool:
        if entry in ("/bin", "/usr/bin"):
            return True
        return os.path.isabs(entry) and not self._holds(entry)

    def describe(self) -> str:
        return (
            f"Folder: {self.folder}\n"
            f"Allowed commands: {'all' if self.commands is None else ', '.join(self.commands)}\n"
            f"Allowed flags: {'all' if self.flags is None else ', '.join(self.flags)}\n"
            f"Operators (&& || | ; > >> <): {'allowed' if self.operators else 'not allowed'}\n"
            f"Longest command: {self.max_length} characters\n"
            f"Timeout: {self.timeout:g} seconds\n"
            "There is no shell: variables, wildcards and ~ are plain text."
        )

    def _holds(self, path: str) -> bool:
        import errno
        import pathlib

        drive = os.path.splitdrive(os.path.normcase(path))[0]
        own_drive = os.path.splitdrive(os.path.normcase(self.folder))[0]
        if drive.startswith("\\\\") and drive != own_drive:  # to look at another machine's share is to log in there
            return False
        try:  # past the system's longest path, `realpath` leaves links unresolved and does not say so
            pathlib.Path(self.folder, path).resolve(strict=True)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                last_name = os.fsencode(os.path.basename(error.filename))
                if len(last_name) < 256:  # it fits a file name, so it is the path that is too long
                    return False
        except RuntimeError:  # a loop of links, which no program can follow either
            pass
        return is_within(os.path.realpath(os.path.join(self.folder, path)), self.folder)

    def parse(self, line: str) -> list[tuple[str, list[Stage]]]:
        """Each pipeline, with the operator before it. Raises unless every part is allowed."""
        if len(line) > self.max_length:
            raise Violation(f"the command is over the limit of {self.max_length} characters")
        if re.search("[\0\ud800-\udfff]", line):
            raise Violation("the command holds a NUL character or a lone surrogate")
        pipelines = self._split(line)
        for _, stages in pipelines:
            for stage in stages:
                self.approve(stage)
        return pipelines

    def _split(self, line: str) -> list[tuple[str, list[Stage]]]:
        unquoted = re.sub(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.""", "_", line)
        has_numbered_redirect = re.search(r"(^|\s)\d+[<>]", unquoted)
        tokens = scan_words(line.strip(), "&|;<>\n")
        pipelines = [(";", [Stage([], [])])]
        for token, is_operator in tokens:
            stages = pipelines[-1][1]
            if not is_operator:
                stages[-1].words.append(token)
                continue
            token = token.strip("\n") or "\n"
            if not self.operators:
                raise Violation(f"the operator {token!r} is not allowed (ALLOW_SHELL_OPERATORS=true allows it)")
            if token == "|":
                stages.append(Stage([], []))
            elif token in _JOINERS:
                pipelines.append((token, [Stage([], [])]))
            elif token not in _REDIRECTS or has_numbered_redirect:
                raise Violation("only && || ; | < > >> are supported, with no number before them")
            else:
                path, is_missing = next(tokens, ("", True))  # another operator is no file name either
                if is_missing:
                    raise Violation(f"{token} needs a file name")
                stages[-1].redirects.append((token, path))
        if len(pipelines) > 1 and pipelines[-1] == (";", [Stage([], [])]):  # the line ends with ;
            pipelines.pop()
        return pipelines

    def approve(self, stage: Stage) -> list[str]:
        """The words to run for a stage."""
        if not stage.words:
            raise Violation("a command is missing")
        name, *arguments = stage.words
        if self.commands is not None and name not in self.commands:
            raise Violation(f"the command {name!r} is not allowed")
        for _, path in stage.redirects:
            self._confine(path)
        words = [name]
        flags_ended = False
        for word in arguments:
            has_dash = word.startswith("-")
            if flags_ended and has_dash and os.path.lexists(os.path.join(self.folder, word)):
                word = os.path.join(".", word)  # a file, even to a program that ignores "--"
            elif has_dash and word not in ("-", "--"):
                self._allow_flag(word)
            flags_ended |= word == "--"
            self._confine_all(word)
            words.append(word)
        return words

    def _allow_flag(self, word: str) -> None:
        flags = self.flags
        if flags is None or word in flags:
            return
        if word.startswith("--"):
            is_allowed = word.partition("=")[0] in flags
        else:
            is_allowed = all(f"-{letter}" in flags for letter in word[1:])
        if not is_allowed:
            raise Violation(f"the flag {word!r} is not allowed")

    def _confine_all(self, word: str) -> None:
        """Check each part of a word that a program might take for a path."""
        prefixes = re.finditer(r"=@?|^@|(?i:^file:)", word)  # as in key=PATH, key=@PATH, @PATH and file:PATH
        starts = [0, *(prefix.end() for prefix in prefixes)]
        if cluster := re.match(r"-[A-Za-z0-9]+", word):  # any letter may be the one with a value
            starts += range(2, cluster.end() + 1)
        for start in starts:
            self._confine(word[start:])

    def _confine(self, path: str) -> None:
        if not self._holds(path):
            raise Violation(f"the path {path!r} is outside {self.folder}")


class CommandRun:
    """One call of `run_command`: its processes, its output and its clock."""

    def __init__(self, rules: CommandRules, reaper: Reaper) -> None:
        self.cancel = threading.Event()
        self._rules = rules
        self._reaper = reaper
        self._output = bytearray(), bytearray()
        self._end = time.monotonic() + rules.timeout

    def result(self, line: str) -> Json:
        try:
            status = self._run_all(self._rules.parse(line))
            outcome = "failed" if status else "completed"
            verdict = f"Command {outcome} with return code: {status}"
        except UsageError as error:
            kind = "Security violation" if isinstance(error, Violation) else "Invalid command"
            status = 1
            verdict = f"{kind}: {error.message}"
        except Timeout:
            status = 1
            verdict = f"Command timed out after {self._rules.timeout:g} seconds"
        texts = []
        for name, data in zip(("stdout", "stderr"), self._output):
            cut = f"\n[{name} was cut at {MAX_OUTPUT} bytes]" if len(data) > MAX_OUTPUT else ""
            texts.append(data[:MAX_OUTPUT].decode(errors="replace") + cut)
        return text_result(filter(None, (*texts, verdict)), status != 0)

    def _check_clock(self) -> None:
        if self.cancel.is_set() or time.monotonic() > self._end:
            raise Timeout("the command ran out of time or was cancelled")

    def _run_all(self, pipelines: list[tuple[str, list[Stage]]]) -> int:
        def collect(fd: int, data: bytearray) -> None:
            with open(fd, "rb", 0) as stream:
                while chunk := stream.read(CHUNK):
                    data += chunk[: MAX_OUTPUT + 1 - len(data)]

        pipes = os.pipe(), os.pipe()
        readers = [spawn(collect, pipe[0], data) for pipe, data in zip(pipes, self._output)]
        status = 0
        try:
            for joiner, stages in pipelines:
                is_skipped = (joiner == "&&" and status != 0) or (joiner == "||" and status == 0)
                if not is_skipped:
                    status = self._run_pipeline(stages, pipes[0][1], pipes[1][1])
        finally:
            for pipe in pipes:
                os.close(pipe[1])
            for reader in readers:
                reader.join(1)
        return status

    def _run_pipeline(self, stages: list[Stage], stdout: int, stderr: int) -> int:
        # Checked again now, because an earlier pipeline may have moved a link.
        approved = [self._rules.approve(stage) for stage in stages]
        trees: list[ProcessTree] = []
        last = None
        try:
            with contextlib.ExitStack() as handles:
                source = subprocess.DEVNULL
                for index, (stage, words) in enumerate(zip(stages, approved)):
                    onward = subprocess.DEVNULL
                    sink = stdout
                    if index + 1 < len(stages):
                        onward, sink = os.pipe()
                        handles.callback(os.close, onward)
                        handles.callback(os.close, sink)
                    last = self._start(stage, words, {"stdin": source, "stdout": sink, "stderr": stderr}, handles)
                    if isinstance(last, ProcessTree):
                        trees.append(last)
                    source = onward
            for tree in trees:
                while not wait_until(lambda: tree.process.poll() is not None, TICK):  # noqa: B023
                    self._check_clock()
        finally:
            for tree in trees:
                tree.stop()
        if isinstance(last, ProcessTree):
            return last.process.returncode
        return last or 0

    def _start(
        self, stage: Stage, words: list[str], streams: dict[str, int], handles: contextlib.ExitStack
    ) -> ProcessTree | int:
        """The started stage, or the status that a shell gives to one that cannot start."""
        self._check_clock()
        rules = self._rules
        subject = words[0]
        try:
            program = find_program(subject, rules.env, rules.folder)
            if not program:
                self._output[1].extend(to_bytes(f"{subject}: command not found\n"))
                return 127
            for operator, subject in stage.redirects:
                path = os.path.join(rules.folder, subject)
                if os.path.exists(path) and not os.path.isfile(path):  # opening a pipe could hang
                    raise OSError("not a regular file")
                file = handles.enter_context(open(path, _REDIRECTS[operator]))
                streams["stdin" if operator == "<" else "stdout"] = file.fileno()
            subject = words[0]
            argv = [program, *words[1:]]
            options = {}
            if not WINDOWS:
                argv = words
                options = {"executable": program}
            return ProcessTree(argv, rules.env, self._reaper, cwd=rules.folder, **streams, **options)
        except (OSError, ValueError) as error:
            self._output[1].extend(to_bytes(f"{subject}: {describe_failure(error)}\n"))
            return 1


class CommandServer:
    """The MCP side of `mcpc serve`: two tools, over stdio, in either era."""

    def __init__(self, rules: CommandRules, inv: Invocation) -> None:
        self._rules = rules
        self._inv = inv
        self._reaper = Reaper()
        self._running: dict[object, tuple[CommandRun, threading.Thread]] = {}
        self._writing = threading.Lock()
        command = {"type": "string", "description": "The command line, such as: ls -l"}
        self._tools = [
            {
                "name": "run_command",
                "description": f"Run an allowed command in one folder.\n\n{rules.describe()}",
                "inputSchema": {"type": "object", "properties": {"command": command}, "required": ["command"]},
            },
            {
                "name": "show_security_rules",
                "description": "Show the folder and the allowed commands and flags.",
                "inputSchema": {"type": "object", "properties": {}},
                "annotations": {"readOnlyHint": True},
            },
        ]

    def run(self) -> None:
        try:
            for line in read_lines(lambda: self._inv.caller.read()):
                is_blank = not line.strip()
                messages = []
                with contextlib.suppress(LimitError):
                    messages = decode_messages(line)
                if not messages and not is_blank:
                    self._send(error_reply(None, -32700, "not a JSON-RPC message"))
                for message in messages:
                    self._handle(message)
        except LimitError as error:
            raise UsageError(f"the client sent {error}") from None
        for _, thread in list(self._running.values()):  # a piped script still gets its answers
            thread.join()

    def _send(self, message: Json) -> None:
        with self._writing:
            self._inv.caller.write(1, encode_message(message), 0)

    def _handle(self, message: Json) -> None:
        method = message.get("method")
        params = as_dict(message.get("params"))
        key = message.get("id")
        version = dig(params, "_meta", META + "protocolVersion")

        def answer(result: Json) -> None:
            if version or method == "server/discover":
                result = {**result, "resultType": "complete", "_meta": {META + "serverInfo": CLIENT_INFO}}
                if method != "tools/call":
                    result.update(ttlMs=3_600_000, cacheScope="private")
            self._send({"jsonrpc": "2.0", "id": key, "result": result})

        if method == "notifications/cancelled":
            self._cancel(params.get("requestId"))
        elif key is None or not method:
            return
        elif version not in (None, MODERN):
            data = {"supported": [MODERN, *LEGACY], "requested": version}
            self._send(error_reply(key, UNSUPPORTED_VERSION, "unsupported protocol version", data))
        elif method == "server/discover":
            answer({"supportedVersions": [MODERN], "capabilities": {"tools": {}}})
        elif method == "initialize":
            agreed = params["protocolVersion"] if params.get("protocolVersion") in LEGACY else LEGACY[0]
            answer({"protocolVersion": agreed, "capabilities": {"tools": {}}, "serverInfo": CLIENT_INFO})
        elif method == "ping":
            answer({})
        elif method == "tools/list":
            answer({"tools": self._tools})
        elif method == "tools/call":
            self._call(key, params, answer)
        else:
            self._send(error_reply(key, METHOD_NOT_FOUND, f"unknown method {method}"))

    def _cancel(self, request_id: object) -> None:
        for key, (run, _) in list(self._running.items()):  # no lookup, since the id may be unhashable
            if key == request_id:
                run.cancel.set()

    def _call(self, key: object, params: Json, answer: Callable[[Json], None]) -> None:
        def finish() -> None:
            result = run.result(line)
            if not run.cancel.is_set():
                answer(result)
            self._running.pop(key, None)

        name = params.get("name")
        line = dig(params, "arguments", "command")
        if name == "show_security_rules":
            answer({"content": [{"type": "text", "text": self._rules.describe()}]})
        elif name != "run_command":
            self._send(error_reply(key, INVALID_PARAMS, f"unknown tool {name}"))
        elif not isinstance(line, str):
            answer(text_result(["Invalid command: the argument command must be a string"], True))
        else:
            run = CommandRun(self._rules, self._reaper)
            thread = threading.Thread(target=finish, daemon=True)
            self._running[key] = run, thread
            thread.start()


# ==================================================================================================
# 21. Command line
# ==================================================================================================

# ---- Flags ---------------------------------------------------------------------------------------


def positive(kind: Callable[[str], float], zero: float = 0) -> Callable[[str], float]:
    def number(text: str) -> float:
        with contextlib.suppress(ValueError):
            value = kind(text) or zero
            if 0 < value < 1e9:
                return value
        raise ValueError(f"needs a number above zero, not {text!r}")

    return number


class Options(types.SimpleNamespace):
    """The value of each flag of one command line, under the flag's `dest`."""


class Flag:
    """One flag. To add one, list it in FLAGS; its value is then `options.DEST`, and the help shows it.

    A flag of `call` belongs to `target` (`mcpc SERVER TOOL`) too, where `run_target` must refuse it for
    a prompt or a resource. --restricted and --read-only refuse it unless it is in
    _RESTRICTED_FLAGS. If it shapes a result, `output_flags` must pass it on to `wait`.
    """

    def __init__(
        self,
        names: str,
        value: str,
        help: str,
        commands: str = "",
        convert: Callable[[str], object] = str,
        repeats: bool = False,
    ) -> None:
        self.names = names
        self.help = help
        self.value = value  # what follows it, if anything does
        self.commands = commands  # those that take it; any, if none is named
        self.convert = convert
        self.repeats = repeats
        long_name = next(name for name in names.split() if name.startswith("--"))
        self.dest = long_name[2:].replace("-", "_")
        self.name = names.split()[-1]  # by which a message calls it

    def is_for(self, command: str) -> bool:
        return not self.commands or command in self.commands.split()

    def apply(self, options: Options, text: str | None) -> None:
        """Record one use of the flag, with what was given as its value."""
        name = "/".join(self.names.split())
        if self.value and text is None:
            raise UsageError(f"argument {name}: expected one argument", fix="mcpc --help")
        if not self.value and text is not None:
            raise UsageError(f"argument {name}: takes no value, not {text!r}", fix="mcpc --help")
        try:
            value = True if text is None else self.convert(text)
        except ValueError as error:
            raise UsageError(f"argument {name}: {error}", fix="mcpc --help") from None
        if self.repeats:
            earlier = getattr(options, self.dest) or ()
            setattr(options, self.dest, [*earlier, value])
        else:
            setattr(options, self.dest, value)


FLAGS = (
    Flag("--config", "FILE", "use this config file alone (MCPC_CONFIG)"),
    Flag("--json -r --raw", "", "print JSON"),
    Flag("--text --human", "", "print text, where JSON is the default"),
    Flag("-v --verbose", "", "descriptions, and the server's log messages"),
    Flag("-t --timeout", "SECONDS", "the longest silence; 0 is an hour", convert=positive(float, MAX_CALL_SECONDS)),
    Flag("-H --header", "'K: V'", "add an HTTP header", repeats=True),
    Flag("--refresh --clear-cache", "", "ask the servers, not the cache"),
    Flag("--no-daemon", "", "keep no server running afterwards (MCPC_NO_DAEMON)"),
    Flag("--session", "NAME", "use a named persistent session (MCPC_SESSION)"),
    Flag("--no-check", "", "send the arguments unchecked"),
    Flag("--no-lock", "", "let a write overlap other writes to a local server"),
    Flag("--answer", "KEY=VALUE", "answer the server's question; or accept, decline", repeats=True),
    Flag("--max-bytes", "N", "save a longer result, show its head (MCPC_MAX_BYTES)", convert=positive(int)),
    Flag("--output-dir", "DIR", "where to save images and files (MCPC_OUTPUT_DIR)"),
    Flag("--login", "", "log in if the server asks, even off a terminal"),
    Flag("--trace", "", "show the wire messages on stderr, secrets masked"),
    Flag("--restricted", "", "allow only the use of configured, trusted servers"),
    Flag("--read-only", "", "the same, and only tools that read"),
    Flag("--version", "", "print the version"),
    Flag("-h --help", "", "show help, for one command if it is named"),
    Flag("--search", "WORDS", "show only the best tools, as search does", "search list-tools"),
    Flag("--all", "", "show disabled servers too", "list-servers"),
    Flag("--detach", "", "print the call's id, and do not wait for it", "call target run request"),
    Flag("--parallel", "N", "make up to N calls at a time", "batch", positive(int)),
    Flag("--stop-on-error", "", "begin no call after one has failed", "batch"),
    Flag("--failures", "", "print only the failures, and then a count", "batch"),
    Flag("-f --file", "HOSTS", "the addresses, one a line; - is stdin", "scan"),
    Flag(
        "-o --output",
        "OUT.json",
        "write the records, or a call's content, to this file",
        "scan target call read prompt answer wait",
    ),
    Flag("-T --threads", "N", "visit N hosts at a time (10)", "scan", positive(int)),
    Flag("--no-browser", "", "paste the redirect URL, as over SSH", "login"),
    Flag("--client-id", "ID", "a client registered beforehand", "login"),
    Flag("--client-secret-env", "VAR", "the variable that holds its secret", "login"),
    Flag("--scope", "SCOPES", "what to ask for", "login", repeats=True),
    Flag("--redirect-uri", "URI", "where the browser comes back to", "login"),
    Flag("--client-metadata-url", "URL", "a hosted client metadata document", "login"),
    Flag("--issuer", "URL", "accept this issuer, although the server names another", "login"),
    Flag("--resource", "VALUE", "the resource to ask for; false sends none", "login"),
    Flag("--authorization-param", "K=V", "add to the address that the browser opens", "login", repeats=True),
    Flag("--no-revoke", "", "delete the tokens without revoking them", "logout"),
    Flag("-e --env", "K=V", "a variable for the server", "add", repeats=True),
    Flag("--set", "KEY=VALUE", "any other key of the entry, such as timeout=120", "add", repeats=True),
    Flag("--project", "", "edit this project's mcp_servers.json", "add remove"),
    Flag("--revoke", "", "take the trust back", "trust"),
    Flag("--pid", "PID", "stop the instance with this process id, in any project", "session", positive(int)),
    Flag("--foreground", "", "run the daemon in this process", "daemon"),
    Flag("--tail", "N", "show the last N lines of the log (50)", "daemon", positive(int)),
    Flag("--plain", "", "start by way of zipimport, as any zipapp does", "_pack"),
    Flag("--portable", "", "leave out the bytecode and this Python's path", "_pack"),
)
_FLAGS_BY_NAME = {name: flag for flag in FLAGS for name in flag.names.split()}
_DEFAULTS = {flag.dest: None if flag.value else False for flag in FLAGS}


def given_flags(options: Options) -> list[Flag]:
    values = vars(options)
    return [flag for flag in FLAGS if values[flag.dest]]


def fits_usage(usage: str, words: Sequence[str]) -> bool:
    parts = usage.split(" ") if usage else []
    is_open = usage.endswith(("...", "...]", "[ARGS]"))
    required = sum(part[0] != "[" for part in parts)
    return required <= len(words) and (is_open or len(words) <= len(parts))


def assignments(words: Iterable[str] | None, rule: str, fix: str = "") -> dict[str, str]:
    """The values of a repeated flag that takes NAME=value. The `rule` is the error for any other word."""
    values = {}
    for word in words or ():
        name, equals, value = word.partition("=")
        if not (name and equals):
            raise UsageError(rule, fix=fix)
        values[name] = value
    return values


def parse_line(argv: Sequence[str]) -> tuple[Options, list[str]]:
    """The flags and the words. After `--`, and after the program of `connect`, all are words."""
    options = Options(**_DEFAULTS)
    words: list[str] = []
    rest = iter(argv)
    for word in rest:
        if word == "--":
            words += rest
        elif word[:1] != "-" or word == "-":
            words.append(word)
            is_program_of_connect = words[0] == "connect" and len(words) == 2 and "://" not in word
            if is_program_of_connect:
                words += rest
        else:
            _take_flag(word, rest, options, words)
    return options, words


def _take_flag(word: str, rest: Iterator[str], options: Options, words: list[str]) -> None:
    """A flag with its value: as --name VALUE, --name=VALUE or -nVALUE. Letters without values can be joined."""
    name, equals, text = word.partition("=")
    if flag := _FLAGS_BY_NAME.get(name):
        if equals:
            return flag.apply(options, text)
        value = next(rest, None) if flag.value else None
        is_another_flag = value is not None and re.fullmatch(r"--?[A-Za-z-]\S*|--", value)
        return flag.apply(options, None if is_another_flag else value)
    flag = _FLAGS_BY_NAME.get(word[:2])
    if not flag:
        raise _unknown_flag(name, words)
    if flag.value:
        return flag.apply(options, word[2:])
    flag.apply(options, None)
    return _take_flag("-" + word[2:], rest, options, words)


def _unknown_flag(name: str, words: list[str]) -> UsageError:
    fix = f"a tool's argument is written {name.lstrip('-')}=VALUE"
    if words[:1] == ["add"]:
        fix = "put -- before the server's command"
    elif words[:1] == ["run"] and len(words) < 3:
        fix = 'quote the whole command: mcpc run "PROGRAM --ITS-FLAG" TOOL'
    return UsageError(f"unknown flag {name}{suggest(name, _FLAGS_BY_NAME)}", fix=fix)


def get_restriction_flag(options: Options) -> str:
    if options.read_only:
        return "--read-only"
    return "--restricted" if options.restricted else ""


# ---- Questions from servers ----------------------------------------------------------------------

REFUSALS = ("decline", "cancel")
_BOUNDS = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}


def field_notes(node: object) -> str:
    """What a form's field means, and what its choices stand for."""
    choices = dicts(dig(node, "oneOf")) + dicts(dig(node, "items", "anyOf"))
    titles = [(x.get("const"), x["title"]) for x in choices if "title" in x]
    titles += zip(as_list(dig(node, "enum")), as_list(dig(node, "enumNames")))
    notes = as_text(dig(node, "description")) or as_text(dig(node, "title"))
    if titles:
        legend = ", ".join(f"{value}: {title}" for value, title in titles)
        notes += f" ({legend})"
    default = to_json(dig(node, "default"))
    if len(default) > MAX_INLINE_DEFAULT:  # it will be sent, so it must be seen
        notes += f" (default {default})"
    return one_line(notes)


def field_problem(schema: Schema, key: str, value: Any) -> str:
    """Why an answer is unfit, or "". Bounds count, since a server that refuses it ends the whole call."""
    node = schema.parameters().get(key)
    lower, upper = _BOUNDS.get(kind_of(value), ("minimum", "maximum"))
    size = len(value) if isinstance(value, (str, list)) else as_number(value, math.nan)
    if size < as_number(dig(node, lower), -math.inf):
        return f"{key} has a {lower} of {dig(node, lower)}"
    if size > as_number(dig(node, upper), math.inf):
        return f"{key} has a {upper} of {dig(node, upper)}"
    return first_problem(schema, value, node, key)


def filled_form(schema: Schema, given: Sequence[Pair]) -> tuple[Json, str]:
    """A form's defaults with the given values over them, and what is wrong with it, if anything."""
    fields = schema.parameters()
    content = {key: dig(node, "default") for key, node in fields.items() if dig(node, "default") is not None}
    try:
        typed = type_arguments(schema, given)
    except UsageError as error:  # the call is under way, so this is no longer bad usage
        return content, error.message
    content.update(typed)
    problems = [field_problem(schema, key, x) if key in fields else f"unknown key {key}" for key, x in typed.items()]
    return content, first_problem(schema, content, schema.root) or max(problems, default="")


class Answer(NamedTuple):
    """One word that answers a question: a verdict, or the value of a field."""

    word: str
    pair: Pair | None  # none for a verdict
    tag: str = ""  # of the only question that it is for, if it is tied to one

    @classmethod
    def of(cls, word: str, inv: Invocation) -> Answer:
        tag = ""
        if tied := re.fullmatch(r"(?s)([0-9a-f]{8}):([^=].*)", word):
            tag, word = tied.groups()
        if word in ("accept", *REFUSALS):
            return cls(word, None, tag)
        return cls(word, parse_pairs([word], inv.read_text)[0], tag)


def question_tag(params: Json) -> str:
    return digest([params.get(key) for key in ("message", "requestedSchema", "url")])[:8]


class Answerer:
    """Answers the questions of one call, from `--answer` or from the terminal.

    Each answer is used once, so that a yes meant for one question never settles another.
    """

    def __init__(self, inv: Invocation, server: str, answers: Iterable[Answer], may_ask: bool) -> None:
        self._inv = inv
        self._server = server
        self._may_ask = may_ask
        self._answers = list(answers)
        self.direct: list[Answer] = []  # all for the next question, and for no other
        self.used: list[Answer] = []  # each tied to the question that it settled
        self._tag = ""  # of the open question
        self._taken: list[Answer] = []  # for it

    def __call__(self, params: Json) -> Json:
        self._tag = question_tag(params)
        self._taken = []
        question = one_line(as_text(params.get("message")))
        if params.get("mode") == "url":
            reply = self._visit(question, as_text(params.get("url")))
        else:
            reply = self._answer_form(question, Schema(params.get("requestedSchema")))
        self.used += [answer._replace(tag=self._tag) for answer in self._taken]
        return reply

    def forget_untied(self) -> None:
        """Keep only the answers that name their question."""
        self._answers = [answer for answer in self._answers if answer.tag]

    def _answer_form(self, question: str, schema: Schema) -> Json:
        verdict, given = self._take(schema)
        if verdict in REFUSALS:
            return {"action": verdict}
        content, problem = filled_form(schema, given)
        if verdict and not problem:
            return {"action": "accept", "content": content}
        fields = schema.parameters()
        if self._may_ask:
            fit = {k: x for k, x in content.items() if k in fields and not field_problem(schema, k, x)}
            return self._fill_in(question, schema, fit)
        needed = dict.fromkeys(schema.needed(schema.shapes(schema.root)[0]))
        lines = [f"it asks: {question}"]
        for key, node in fields.items():
            lines.append(f"{Describer(schema).member(key, node, key in needed)}  {field_notes(node)}".rstrip())
        if verdict:
            lines.append(problem)
        sample = [f"{key}=VALUE" for key in needed or list(fields)[:1]]
        raise Unanswered("\n  ".join(lines), sample or ["accept"], self._tag)

    def _take(self, schema: Schema) -> tuple[str, list[Pair]]:
        """The verdict on the open question, if one was given, and the values for its form."""
        self._taken = self.direct
        self.direct = []
        if not self._taken:
            usable = [answer for answer in self._answers if answer.tag in ("", self._tag)]
            verdicts = [answer for answer in usable if not answer.pair]
            self._taken = self._for_form(schema, usable) or verdicts[:1]
            for answer in self._taken:
                self._answers.remove(answer)
        if not self._taken:
            return "", []
        refusals = [answer.word for answer in self._taken if answer.word in REFUSALS]
        verdict = refusals[0] if refusals else "accept"
        return verdict, [answer.pair for answer in self._taken if answer.pair]

    def _for_form(self, schema: Schema, answers: list[Answer]) -> list[Answer]:
        """The answers that fill in this form. One that looks like a slip is taken too, to be refused."""
        fields = schema.parameters()
        # What follows a refusal is for the questions after the refused one.
        before_refusal = itertools.takewhile(lambda answer: answer.word not in REFUSALS, answers)
        keyed = [(answer.pair.key, answer) for answer in before_refusal if answer.pair]
        unfilled = set(fields) - {key for key, _ in keyed}
        taken = []
        seen = set()
        for key, answer in keyed:
            takes_many = any("array" in shape.likely for shape in schema.shapes(fields.get(key)))
            is_ours = key in fields or nearest(key, unfilled, 0.8)
            if is_ours and (takes_many or key not in seen):
                taken.append(answer)
                seen.add(key)
        return taken

    def _fill_in(self, question: str, schema: Schema, content: Json) -> Json:
        self._inv.write((bold(f"{self._server} asks: "), question, "\n"), 2)
        required = as_list(schema.root.get("required"))
        while True:
            for key, node in schema.parameters().items():
                if not self._ask_field(schema, key, node, key in required, content):
                    return {"action": "decline"}
            reply = ""
            while reply[:1] not in ("y", "n", "e"):
                shown = f"Send {to_json(content)}" if content else "Accept"
                reply = self._inv.ask(f"{shown}? [y]es, [n]o, [e]dit: ").lower()
            if reply[0] == "y":
                return {"action": "accept", "content": content}
            if reply[0] == "n":
                return {"action": "decline"}

    def _ask_field(self, schema: Schema, key: str, node: object, required: bool, content: Json) -> bool:
        """Put the user's value for one field in `content`. False if the user would rather decline."""
        about = field_notes(node)
        if about:
            self._inv.write((dim(f"  {about}\n"),), 2)
        is_flag = any("boolean" in shape.types for shape in schema.shapes(node))
        while True:
            held = "" if required else " (optional)"
            if key in content:
                held = f" [{to_json(content[key])}]"
            text = self._inv.ask(f"  {one_line(key)} ({Describer(schema).type(node)}){held}: ")
            try:
                if text:
                    words = {"y": "true", "yes": "true", "n": "false", "no": "false"} if is_flag else {}
                    value = type_arguments(schema, [Pair(key, words.get(text.lower(), text))])[key]
                    if problem := field_problem(schema, key, value):
                        raise UsageError(problem)
                    content[key] = value
            except UsageError as error:
                self._inv.write((red(f"  {error.message}\n"),), 2)
                continue
            if key in content or not required:
                return True
            if confirm(self._inv, "  It is required. Decline the whole question?"):
                return False

    def _visit(self, question: str, url: str) -> Json:
        # All in visible ASCII. The group is the host, which comes after any user@.
        host = re.match(r"(?i)https?://(?=[\x21-\x7e]+\Z)(?:[^/\\?#]*@)?([^/\\?#]+)", url)
        if not host:
            raise InputRequired(f"it asks for a visit to {one_line(url, 200)!r}, which is no web address")
        verdict, values = self._take(Schema({}))
        if verdict and not values:
            if verdict == "accept":
                self._inv.note(f"{self._server} asks you to visit {url}")
            return {"action": verdict}
        if not self._may_ask:
            raise Unanswered(f"it asks: {question}\n  {url}\n  Visit that address first.", ["accept"], self._tag)
        self._inv.write((bold(f"{self._server} asks: "), f"{question}\n  {url}\n"), 2)
        if not confirm(self._inv, f"Open this page of {host[1]} in the browser?"):
            return {"action": "decline"}
        self._inv.caller.browse(url)
        self._inv.ask("Press Enter when you are done there: ")
        return {"action": "accept"}


def confirm(inv: Invocation, question: str) -> bool:
    return inv.ask(f"{question} [y/N] ").lower() in ("y", "yes")


# ---- Arguments and results -----------------------------------------------------------------------

_JSON_START = r"\s*(\{|/[/*])"  # an object, or a comment before it


class Arguments:
    """The arguments of one call, from the line or from stdin. Each source is read once."""

    def __init__(self, cmd: CommandContext, words: Sequence[str], prefers_stdin: bool = False) -> None:
        self._inv = cmd.inv
        self._seconds = cmd.timers.stdin
        self._may_read = not cmd.at_prompt and not cmd.inv.terminals[0]
        self._prefers_stdin = prefers_stdin
        self._is_unchecked = cmd.options.no_check
        self._stdin_is_free = not cmd.at_prompt
        self._given: Json | list[Pair] | UsageError | None = None
        if list(words) == ["-"] and not cmd.at_prompt:
            self._given = self._parse_input(read_stdin(cmd.inv))
        elif words:
            try:
                self._given = self._parse(words)
            except UsageError as error:
                if not cmd.at_prompt:  # where the server is up, so its tool can be looked at first
                    raise
                self._given = error

    def _parse(self, words: Sequence[str]) -> Json | list[Pair]:
        for word in words:
            if not word.isascii() and re.search("[\udc80-\udcff]", word):  # how Python keeps undecodable bytes
                raise UsageError("an argument is not UTF-8 text")
        if not re.match(_JSON_START, words[0]):
            pairs = parse_pairs(words, self._text_of)
            self._catch_slips(words)
            return pairs
        if len(words) > 1:
            cause = "give one JSON object or key=value words, not both"
            raise UsageError(cause, fix="put the JSON in single quotes, so that it is one word")
        value = parse_json5(words[0], "arguments")
        if not isinstance(value, dict):
            raise UsageError("the arguments must be a JSON object")
        return value

    def _text_of(self, path: str) -> str:
        if path != "-":
            return self._inv.read_text(path)
        if not self._stdin_is_free:
            raise UsageError("key@=- cannot read stdin, which is already in use")
        self._stdin_is_free = False
        return to_text(read_stdin(self._inv), "stdin")

    def _catch_slips(self, words: Sequence[str]) -> None:
        """Other programs read stdin for key=- and a file for key=@FILE. Here both are plain text."""
        for key, _, text in (word.partition("=") for word in words):
            if key.endswith(("@", ":")):
                continue
            could_mean_stdin = text in ("-", "@-") and self._stdin_is_free and self._may_read
            if could_mean_stdin and self._peek() == "bytes":
                fix = f"{key}@=- reads stdin; {key}:='\"{text}\"' sends the text"
                raise UsageError(f"{key}={text} is plain text, yet stdin holds input", fix=fix)
            if text.startswith("@") and os.path.isfile(os.path.join(self._inv.cwd, text[1:])):
                self._inv.note(f"{key} is sent as the text {text}; {key}@={text[1:]} would send the file")

    def _parse_input(self, data: bytearray) -> Json | list[Pair]:
        self._stdin_is_free = False
        text = to_text(data, "stdin")
        if re.match(_JSON_START, text):
            return self._parse([text])
        words = split_words(text.replace("\r\n", "\n"), strict=True)
        return self._parse(words) if words else {}

    def _peek(self) -> str:
        return self._inv.caller.peek_input(self._seconds)

    def _from_stdin(self, tool: Tool) -> Json | list[Pair]:
        if not self._may_read:
            return {}
        fix = "give - to read the arguments from stdin, or {} for none"
        silence = UsageError(f"no arguments on the line, and stdin is silent: {tool.signature}", fix=fix)
        if tool.schema.needs_arguments():
            end = time.monotonic() + max(self._seconds, TICK)
            start = read_unless(self._inv, lambda: time.monotonic() > end)
            if start is None:
                raise silence
            return self._parse_input(read_stdin(self._inv, start))
        if not tool.schema.parameters():
            is_waiting = self._prefers_stdin and self._inv.caller.peek_input(0) == "bytes"
            return self._parse_input(read_stdin(self._inv)) if is_waiting else {}
        state = self._peek()
        if state == "bytes" and self._prefers_stdin:
            return self._parse_input(read_stdin(self._inv))
        if state == "bytes":  # it may be meant for the loop that runs this command
            raise UsageError("stdin holds input that may or may not be the arguments", fix=fix)
        if state == "silence" and (self._prefers_stdin or not tool.is_read_only):  # they may yet come
            raise silence
        if state == "silence":
            self._inv.note(f"stdin stayed silent, so {tool.name} gets no arguments; {fix}")
        return {}

    def __call__(self, tool: Tool) -> Json:
        if self._given is None:
            try:
                self._given = self._from_stdin(tool)
            except UsageError as error:
                self._given = error  # it stands, even if a fresh schema is tried
        if isinstance(self._given, UsageError):
            if self._may_read:
                raise self._given
            raise UsageError(self._given.message, fix=tool.signature)
        if isinstance(self._given, dict):
            return self._given
        pairs = self._given
        if self._is_unchecked:
            pairs = [pair._replace(is_meant_as_text=True) for pair in pairs]
        try:
            return type_arguments(tool.schema, pairs)
        except UsageError as error:
            raise UsageError(error.message, fix=error.fix or tool.signature) from None


def read_unless(inv: Invocation, gives_up: Callable[[], bool]) -> bytes | None:
    """The next chunk of stdin, or None once `gives_up` says so."""
    arrival: queue.SimpleQueue[bytes | OSError] = queue.SimpleQueue()

    def read() -> None:
        try:
            with contextlib.suppress(Cancelled):
                arrival.put(inv.caller.read())
        except OSError as error:
            arrival.put(error)

    if not gives_up():
        spawn(read)
    while not gives_up():
        chunk = next_in(arrival)
        if isinstance(chunk, OSError):
            raise chunk
        if chunk is not None:
            return chunk
        if inv.cancel.is_set():
            raise Cancelled
    return None


def read_stdin(inv: Invocation, start: bytes | None = None) -> bytearray:
    """All of stdin, whose `start` may have been read already."""
    data = bytearray()
    chunk = inv.caller.read() if start is None else start
    inv.has_read_stdin = bool(chunk)
    while chunk:
        data += chunk
        if len(data) > MAX_MESSAGE:
            raise UsageError(f"stdin is over the limit of {MAX_MESSAGE // MIB} MiB")
        chunk = inv.caller.read()
    return data


class Printer:
    """Prints results and listings in the form that the flags ask for."""

    def __init__(self, inv: Invocation, options: Options, access: AccessPolicy) -> None:
        self._inv = inv
        self._access = access
        self._options = options
        self.as_json = bool(options.json)
        self.is_raw = False  # the result is of any method, so only JSON can show it
        self.columns = (inv.columns or 80) if inv.terminals[1] else 0
        self._limit = options.max_bytes
        if not self._limit and (text := inv.env.get("MCPC_MAX_BYTES")):
            if not text.isdecimal():
                raise UsageError("MCPC_MAX_BYTES must be a whole number")
            self._limit = int(text)
        self._folder = options.output_dir or inv.env.get("MCPC_OUTPUT_DIR", "")

    def prepare(self) -> None:
        """Fail now, and not after the tool has run."""
        try:
            if self._folder:
                self._folder = self._access.resolve_path(self._inv.path(self._folder), is_write=True)
                self._inv.caller.make_folder(self._folder)
        except OSError as error:
            raise UsageError(f"cannot use {self._folder} for --output-dir: {error.strerror}") from None
        self._write_file(None)

    def _write_file(self, data: bytes | None) -> None:
        path = self._options.output
        if not path:
            return
        try:
            resolved_path = self._access.resolve_path(expand_home(path, self._inv.env), is_write=True)
            self._inv.caller.write_file(resolved_path, data)
        except OSError as error:
            kind = McpcError if data else UsageError  # with data, the work has been done
            raise kind(f"cannot write {path}: {error.strerror}") from None

    def write_output(self, value: object) -> None:
        """Write the file that -o names, if it is given."""
        if self._options.output:
            self._write_file(to_bytes(indented_json(value) + "\n"))

    def json(self, value: object) -> None:
        self._inv.write(json_output(value, self._inv.terminals[1]))

    def show(self, value: object, text: Iterable[str]) -> int:
        if self.as_json:
            self.json(value)
        else:
            self._inv.write(text)
        return 0

    def _save(self, suffix: str, data: bytes) -> str:
        try:
            return self._inv.caller.save(self._folder or temporary_folder(self._inv.env), suffix, data)
        except OSError as error:
            cause = f"the tool ran, but its result cannot be saved: {error.strerror}"
            raise McpcError(cause, fix="give --output-dir or MCPC_OUTPUT_DIR a folder with room") from None

    def _is_over(self, size: int) -> bool:
        """Whether a result is to be cut. The variable spares a file, where nobody would notice the cut."""
        if not self._limit or size <= self._limit:
            return False
        return bool(self._options.max_bytes) or not self._inv.caller.writes_to_file()

    def _save_json(self, value: object) -> str:
        return self._save(".json", to_bytes("".join(json_lines(value)) + "\n"))

    def _cut(self, size: int, head: bytes, path: str, value: object, value_path: str, jq_filter: str = "") -> str:
        """What is printed in place of a long result: its head, where the whole is, and the shape of its JSON."""
        self._inv.note(f"the result was cut; all {size} bytes are in {path}")
        shape = ""
        if isinstance(value, (dict, list)):
            shape = shape_lines(value, max(self._limit * 3 // 4, 300), value_path, jq_filter)
        shown = max(self._limit - size_of(shape), self._limit // 4)
        start = head[:shown].decode(errors="ignore")
        return f"{start}\n[cut at {shown} of {size} bytes; the whole is in {path} ]\n{shape}"

    def bounded(self, result: Json) -> Json:
        """The result or, past --max-bytes, one of the same shape that says where it is saved."""
        size = sum(map(size_of, json_parts(result))) if self._limit else 0
        if not self._is_over(size):
            return result
        path = self._save_json(result)
        value_path = path
        blocks = blocks_of(result)
        value = json_in_text(result)
        jq_filter = ""
        if value is not None:  # in the whole it is one string, on one line
            value_path = self._save_json(value)
        elif blocks or "structuredContent" in result:
            value = result.get("structuredContent")
            jq_filter = ".structuredContent"
        else:
            value = {key: item for key, item in result.items() if key != "_meta"}
            jq_filter = "del(._meta)"
        head = "\n".join(filter(None, map(text_of, blocks)))
        if not head:
            head = "".join(resource_lines(x for x in blocks if x.get("type") == "resource_link"))
        if not head and value is not None:
            head = to_json(without_trimmings(value))
        text = self._cut(size, to_bytes(head[: self._limit]), path, value, value_path, jq_filter)
        return text_result([text], bool(result.get("isError")))

    def bounded_text(self, parts: Iterable[str], result: Json) -> Iterable[str]:
        if not self._limit:
            return parts
        parts = list(parts)
        whole = b"".join(map(to_bytes, parts))
        head = whole
        if not self._is_over(len(whole)):
            return parts
        value = json_in_text({"content": [{"text": whole.decode()}]})
        if value is None:
            path = self._save(".txt", whole)
            value = json_in_text(result)  # one block among others
            value_path = "" if value is None else self._save_json(value)
            return [self._cut(len(whole), head, path, value, value_path)]
        has_lines = whole.count(b"\n") >= len(whole) // 1000
        path = self._save(".json", whole) if has_lines else self._save_json(value)
        if "_meta" in as_dict(value):
            head = to_bytes(to_json(without_trimmings(value)))
        return [self._cut(len(whole), head, path, value, path)]

    def text(self, result: Json, errors: list[McpcError]) -> Iterable[str]:
        parts = result_parts(result, self._save, self._inv.terminals[1], errors)
        if result.get("isError"):
            return self.bounded_text(list(parts) or ["the tool failed and gave no reason\n"], result)
        return self.bounded_text(parts, result)

    def result(self, result: Json) -> int:
        try:
            return self._print_result(result)
        finally:  # second, so that a file that cannot be written does not lose the result
            if not result.get("isError"):
                self.write_output(get_output_content(result))

    def _print_result(self, result: Json) -> int:
        inv = self._inv
        failed = bool(result.get("isError"))
        is_json_by_default = self.as_json and not failed  # as for `run`
        errors: list[McpcError] = []
        if self._options.json or self.is_raw or is_json_by_default:
            self.json(self.bounded(result))
        elif failed or not self._print_resource(result):
            inv.write(self.text(result, errors), 2 if failed else 1)
            data = find_hidden_structured_content(result)
            if data is not None:  # on stderr, so that $(...) and redirects keep their meaning
                inv.note("the result also has structured content; --json puts it on stdout:")
                inv.write(self.bounded_text(json_output(data, inv.terminals[2]), {}), 2)
        if errors:
            raise errors[0]
        return int(failed)

    def _print_resource(self, result: Json) -> bool:
        """A lone resource goes into a pipe or a file as its exact bytes. False if this is none."""
        contents = list_blocks(result.get("contents"))
        if len(contents) != 1 or self._inv.terminals[1]:
            return False
        if isinstance(contents[0].get("text"), str):
            self._inv.write(self.bounded_text([contents[0]["text"]], {}))
            return True
        if "blob" not in contents[0] or self._options.output_dir:
            return False
        data = decode_blob(contents[0]["blob"])
        if self._is_over(len(data)):
            self._inv.note("the result is past the limit of bytes, so it is saved and not printed")
            return False
        for start in range(0, len(data), MIB):
            self._inv.caller.write(1, data[start : start + MIB])
        return True


# ---- The context of a command --------------------------------------------------------------------


class CommandBroker(Broker):
    """A broker on one command's terms, for use in a `with` block.

    It can leave a call to the daemon. The error that says so gains the command with which to go on.
    """

    def __init__(
        self,
        cmd: CommandContext,
        instance: Instance,
        spec: ServerSpec,
        ctx: Context,
        create_hooks: Callable[[bool], CallHooks] = lambda is_write: CallHooks(),
    ) -> None:
        super().__init__(instance.server, spec, ctx, cmd.access, create_hooks=create_hooks)
        self.wait_limit = cmd.wait_limit(ctx)
        self.answerer: Answerer | None = None  # by default one for the command's --answer, made at the first question
        self.instance = instance
        self._cmd = cmd
        self._is_in_other_directory = bool(spec.argv) and cmd.inv.cwd != instance.spec.cwd

    def __enter__(self) -> CommandBroker:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, (Unanswered, StillRunning)):
            self._explain(error)
        elif isinstance(error, ServerError):
            error.fix = error.fix or self._find_conflict_hint(error.message)

    def _explain(self, error: Unanswered | StillRunning) -> None:
        cmd = self._cmd
        used = self.answerer.used if self.answerer else []
        if cmd.daemon and error.call_id:
            cmd.daemon.calls.find(error.call_id).used_answers += [answer.word for answer in used]
        explain_next_command(cmd, error, used)

    def _ask(self, params: Json, is_doubtful: bool) -> Json:
        if not self.answerer:
            self.answerer = self._cmd.answerer(self.spec, self._cmd.answers)
        if is_doubtful:
            self.answerer.forget_untied()
        return self.answerer(params)

    def check_call(self, name: str, build: Callable[[Tool], Json], check: bool) -> tuple[Tool, Json]:
        tool, arguments = super().check_call(name, build, check)
        if check and self._is_in_other_directory:
            is_write = self._policy.is_write(name, tool.is_read_only)
            if check_relative_paths(tool, arguments, is_write, self._cmd.inv.cwd, self.instance.spec.cwd):
                self._report_server_directory()
        return tool, arguments

    def _report_server_directory(self) -> None:
        self._cmd.note_once(f"relative paths of {self.instance.label} are relative to {self.instance.spec.cwd}")

    def _find_conflict_hint(self, error_text: str) -> str:
        if not (self.spec.argv and re.search(_CONFLICT_TEXT, error_text[:CHUNK])):
            return ""
        return ConflictResolver(self.instance, self._cmd.pool).describe_conflict()

    def _finished(self, call: Call, result: Json) -> Json:
        if self._is_in_other_directory and has_server_relative_paths(result, self._cmd.inv.cwd, self.instance.spec.cwd):
            self._report_server_directory()
        if result.get("isError") and (hint := self._find_conflict_hint("\n".join(map(text_of, blocks_of(result))))):
            self._cmd.note_once(hint)
        return super()._finished(call, result)

    def _note_run(self) -> None:
        self._cmd.inv.may_have_run = True

    def _keep(self, runner: Runner) -> OpenCall | None:
        cmd = self._cmd
        if not (cmd.daemon and cmd.daemon.calls.has_room()):
            return None
        project = list_project_directories(cmd.inv.cwd, cmd.inv.env)[-1]
        return cmd.daemon.calls.keep(runner, self.instance, self.ctx, cmd.user, project)


class CommandContext:
    """One command being carried out: its flags, its config, and its lease on each server.

    The threads of a parallel batch share it. `_lock` guards its keys and leases; nothing waits under it.
    """

    def __init__(
        self, inv: Invocation, options: Options, host: Daemon | Caller, pool: Pool, access: AccessPolicy
    ) -> None:
        self.inv = inv
        self.access = access
        self.options = options
        self.host = host
        self.pool = pool
        self.daemon = host if isinstance(host, Daemon) else None
        self.out = Printer(inv, options, access)
        self.timers = Timers.of(inv.env)
        self.user = inv.identify_caller()
        self.is_agent = is_agent_id(self.user)
        self.is_ci_job = inv.env.get("CI", "").lower() not in ("", "0", "false") and not self.is_agent
        self.id = os.urandom(6).hex()
        self.no_daemon = options.no_daemon or is_daemon_disabled(inv.env)
        self.session_name: str = options.session or inv.env.get("MCPC_SESSION", "")
        self.may_ask = inv.interactive
        self.at_prompt = False
        self.is_bulk = False  # many calls are to come, from stdin
        self._began = time.monotonic()
        self._config: Config | None = None
        self._answers: list[Answer] | None = None
        self._keys: dict[str, SessionKey] = {}
        self._leases: dict[str, Lease] = {}  # by target
        self._contexts: dict[str, tuple[Instance, SessionKey, Context]] = {}  # the latest, by target
        self._said: set[str] = set()
        self._is_over = False
        self.login_turn = threading.Lock()
        self._lock = threading.RLock()

    @property
    def config(self) -> Config:
        if self._config is None:
            only = self.options.config or self.inv.env.get("MCPC_CONFIG", "")
            self._config = Config(self.inv, self.pool.documents, only)
        return self._config

    @property
    def answers(self) -> list[Answer]:
        if self._answers is None:  # `cached_property` would hold one lock for all callers while a file is read
            self._answers = [Answer.of(word, self.inv) for word in self.options.answer or ()]
        return self._answers

    def local_caller(self) -> Caller:
        """For a command that does not run in the daemon."""
        assert not isinstance(self.host, Daemon)  # the installed relay has a `Caller` class of its own
        return self.host

    def reload(self) -> None:
        """Have the next use of a configured server see the files as they are then."""
        with self._lock:
            self._config = None
            self._keys = {k: x for k, x in self._keys.items() if not x.spec.source}

    def note_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.inv.note(text)

    def note_skipped(self) -> None:
        for path in self.config.untrusted:
            self.note_once(f"skipped {path}, which is not trusted; to use it: mcpc trust")
        for problem in self.config.problems:
            self.note_once(f"skipped {problem}")

    def note_shadowed(self, target: str) -> None:
        entry = self.config.entries[target]
        others = [x.source.path for x in self.config.shadowed.get(target, ())]
        if path := self.config.untrusted_file(target):
            others.append(f"the untrusted {path}")
        if others:
            self.note_once(f"took {target} from {entry.source.path}, not from {others[0]}")

    def project(self, target: str) -> str:
        if self.config.is_in_repository:
            return self.config.project
        entry = self.config.entries.get(target)
        return find_enclosing_project(self.pool, target, entry.source.path if entry else "", self.inv)

    def spec(self, target: str, commands: Iterable[str] = ()) -> ServerSpec:
        if self.may_ask and not self.access.is_restricted:
            self._offer_to_trust(target)
        spec = self.config.resolve(target, commands, self.project(target))
        self.access.check_server(spec)
        return with_headers(spec, self.headers()) if self.options.header else spec

    def _offer_to_trust(self, target: str) -> None:
        path = self.config.untrusted_file(target)
        if not path or target in self.config.entries:
            return
        checksums = self.config.list_files_to_trust([path])
        self.inv.write(trust_lines(self.config, checksums), 2)
        if confirm(self.inv, "Trust this file?"):
            self.config.trust.add(checksums)
            self.reload()

    def headers(self) -> dict[str, str]:
        parts = [header.partition(":") for header in self.options.header or ()]
        if not all(colon for _, colon, _ in parts):
            raise UsageError("a header is written -H 'Name: value'")
        return {name.strip(): value.strip() for name, _, value in parts}

    def make_key(self, spec: ServerSpec, lifetime: Lifetime | None = None) -> SessionKey:
        is_adhoc = lifetime is Lifetime.STATELESS and not spec.source  # so no config need be read
        project = self.inv.cwd if is_adhoc else self.project(spec.name)
        if self.no_daemon:
            lifetime = Lifetime.STATELESS
        elif not lifetime:
            is_chosen = self.session_name or self.pool.registry.is_pinned(spec, project)
            lifetime = Lifetime.PERSISTENT if is_chosen else spec.policy.lifetime
        session_name = self.session_name if lifetime is Lifetime.PERSISTENT else ""
        if self.options.no_lock:
            spec = spec._replace(policy=spec.policy._replace(parallel_writes=True))
        is_temporary = lifetime is Lifetime.STATELESS or not self.pool.daemon_lock
        return build_session_key(spec, lifetime, session_name, project, self.id if is_temporary else "")

    def session_key(self, target: str, commands: Iterable[str] = ()) -> SessionKey:
        with self._lock:
            if target not in self._keys:
                self._keys[target] = self.make_key(self.spec(target, commands))
            return self._keys[target]

    def adopt(self, spec: ServerSpec, lifetime: Lifetime = Lifetime.STATELESS) -> str:
        """Make a server known by a word, for this command."""
        self._keys[spec.name] = self.make_key(spec, lifetime)
        return spec.name

    def get_reporter(self) -> Reporter:
        config_arguments = ("--config", self.options.config) if self.options.config else ()
        return Reporter(self.inv.note, self.note_once, config_arguments, self.access.is_restricted)

    def _get_lease(self, target: str, key: SessionKey) -> Lease:
        with self._lock:
            if self._is_over:
                raise Cancelled
            if target not in self._leases:
                self._check_session(target, key)
                repeats_rejection = self.is_bulk and not (self.at_prompt and self.inv.terminals[0])
                self._leases[target] = Lease(self.pool, self.get_reporter(), repeats_rejection)
            return self._leases[target]

    def _check_session(self, target: str, key: SessionKey) -> None:
        if key.lifetime is Lifetime.PERSISTENT and not self.pool.daemon_lock:
            raise needs_daemon(self, f"{target} keeps state between calls", "--no-daemon makes a call with no state")
        if self.access.is_restricted and key.name:
            instances = [each for each in self.pool.list_shared_instances() if each.key.scope == key.scope]
            require_own_instances(self, instances)
        if key.spec.source:
            self.note_shadowed(target)

    def _get_context(self, target: str, instance: Instance, key: SessionKey) -> Context:
        cached = self._contexts.get(target)
        if not (cached and cached[0] is instance and cached[1] is key):
            cached = instance, key, self.context_for(instance, key.spec)
            self._contexts[target] = cached
        return cached[2]

    @contextlib.contextmanager
    def use(self, target: str, purpose: Purpose = Purpose.CALL) -> Iterator[CommandBroker]:
        """Lend a broker for the instance that the session rules select. Raise SessionRejected if none may serve."""
        key = self._keys.get(target) or self.session_key(target)
        request = SessionRequest(key, self.user, self.is_agent, purpose)
        lease = self._get_lease(target, key)
        with lease.acquire(request) as instance:
            context = self._get_context(target, instance, key)
            if self.is_bulk:
                instance.server.is_long_lived = True
            if self.options.refresh:
                instance.server.forget_catalog()
                self.pool.catalogs.drop(key.spec)
            if not instance.connection.channel:
                self.inv.status(f"connecting to {instance.label}…")
            wait_until_responsive(instance, context)
            create_hooks = functools.partial(SessionCallCoordinator, lease, request, instance, context.start_limit)
            with CommandBroker(self, instance, key.spec, context, create_hooks) as broker:
                yield broker

    def rejoin(self, call: OpenCall, answers: Iterable[Answer]) -> CommandBroker:
        """The way back to an open call, for a `with` block, with the answers for its questions."""
        instance = call.instance
        broker = CommandBroker(self, instance, instance.spec, self.context_for(instance, instance.spec))
        broker.answerer = self.answerer(instance.spec, answers)
        return broker

    def get_instance(self, target: str) -> Instance:
        """Return the instance that would serve a listing, without starting its server."""
        key = self.session_key(target)
        with self._get_lease(target, key).acquire(SessionRequest(key, self.user, self.is_agent, Purpose.LIST)) as found:
            return found

    def answerer(self, spec: ServerSpec, answers: Iterable[Answer]) -> Answerer:
        return Answerer(self.inv, spec.name[:80], answers, self.may_ask)

    def wait_limit(self, ctx: Context) -> WaitLimit:
        """How long this command stays with a tool call, before it leaves it to the daemon."""
        if ctx.timeout or not self.daemon or self.is_bulk or self.is_ci_job:
            return NO_WAIT_LIMIT
        if self._is_cut_off_by_harness():
            return WaitLimit(until=self._began + self.timers.wait)
        return NO_WAIT_LIMIT if self.inv.interactive else WaitLimit(silence=self.timers.wait)

    def context(self) -> Context:
        """The context for what concerns no one server."""
        inv = self.inv
        options = self.options
        return Context(
            inv.cancel,
            options.timeout,
            start_limit=self._start_limit(),
            timers=self.timers,
            trace=inv.trace if options.trace else None,
            progress=lambda params: inv.status(progress_line(params)),
            notice=inv.note,
            login=login_ui(self) if (options.login or self.may_ask) and not self.access.is_restricted else None,
        )

    def context_for(self, instance: Instance, spec: ServerSpec) -> Context:
        def started(previous_reason: str) -> None:
            instance.record_start(previous_reason)
            if instance.is_persistent:
                self.inv.note(f"started a new persistent instance of {instance.label}")
            elif previous_reason and self.options.verbose:
                self.inv.note(f"reconnected to {instance.label}: {previous_reason}")

        def log(params: Json) -> None:
            self.inv.note(instance.connection.redact(f"{instance.spec.name} {log_line(params)}"))

        timeout = self.options.timeout or spec.policy.timeout
        context = self.context()._replace(timeout=timeout, log=log if self.options.verbose else None, started=started)
        if self.is_ci_job and not timeout:  # the job has its own timeout, so the call gets as long as a detached one
            context = context._replace(timers=Timers.of(self.inv.env, Timers(silence=DAY, longest=DAY)))
        return context

    def _is_cut_off_by_harness(self) -> bool:
        """Whether a harness will kill this command after two minutes, and the daemon could go on without it."""
        return bool(self.daemon) and not self.is_bulk and self.is_agent

    def _start_limit(self) -> float:
        if self.options.timeout:
            return float(self.options.timeout)
        return max(self.timers.wait, 1) if self._is_cut_off_by_harness() else math.inf

    def catalog(self, target: str) -> Catalog:
        """One server's allowed tools: from the cache while they are good, else from the server."""
        spec = self.session_key(target).spec
        if spec.source and not self.options.refresh:
            self.note_shadowed(target)
            listing = self.pool.catalogs.get(spec)
            if listing and not listing.failure and listing.catalog.is_younger(listing.catalog.ttl):
                return listing.catalog.allowed_by(self.access, spec.policy)
        with self.use(target, Purpose.LIST) as broker:
            return broker.tools()

    def close(self) -> None:
        with self._lock:
            self._is_over = True  # a thread that is still at work must take no session
        for lease in self._leases.values():
            lease.close()
            if lease.instance and not (lease.instance.is_busy() or lease.instance.is_attached()):
                stop_logs(lease.instance.connection.channel)
        if self.pool.daemon_lock and self._leases:
            self.pool.end_command(self.id)
        self.inv.status("")


def require_own_instances(command_context: CommandContext, instances: Iterable[Instance]) -> None:
    """Under --restricted, reject an unnamed instance that the caller has not used, and another's named one."""
    caller_id = command_context.user
    for instance in instances:
        if instance.key.name:
            is_own = instance.creator_id in ("", caller_id)
            subject = f"{instance.label}, which another user started"
        else:
            is_own = caller_id in instance.state.users or not instance.is_running()
            subject = f"the instance of {instance.label}, which you have not used"
        command_context.access.check_ownership(
            is_own, subject, "for an instance of your own, choose a new --session NAME"
        )


def login_ui(cmd: CommandContext) -> LoginUi:
    inv = cmd.inv
    pastes = cmd.options.no_browser

    def show(url: str) -> None:
        inv.write((f"To log in, open this address:\n  {url}\n",), 2)
        if not pastes:
            inv.caller.browse(url)

    def paste(url: str) -> str:
        try:
            return inv.ask("The browser ends on a page that may not load. Paste its address: ")
        except InputRequired:
            raise LoginRequired("no address was pasted") from None

    return LoginUi(cmd.login_turn, show, paste if pastes else None)


def needs_daemon(cmd: CommandContext, need: str, alternative: str) -> McpcError:
    if cmd.no_daemon:
        return UsageError(f"{need}, which takes the daemon", fix="leave out --no-daemon and MCPC_NO_DAEMON")
    if obstacle := sandbox_obstacle(cmd.inv.env):
        hint = PLAIN_COMMAND_HINT if cmd.pool.registry.has_hidden_daemon() else SANDBOX_REMEDY
        return Unreachable(f"{need}, which takes the daemon, and {obstacle}", fix=f"{hint}; {alternative}")
    return Unreachable(f"{need}, which takes the daemon, and none can start", fix=f"see mcpc doctor; {alternative}")


def output_flags(cmd: CommandContext) -> list[str]:
    """The flags that a later command needs, to give a call's result as this one would have."""
    options = cmd.options
    flags = ["--json"] if options.json else []
    if options.max_bytes:
        flags += ["--max-bytes", str(options.max_bytes)]
    for flag, path in (("--output-dir", options.output_dir), ("-o", options.output)):
        if path:
            flags += [flag, cmd.inv.path(path)]
    return flags


def explain_next_command(cmd: CommandContext, error: Unanswered | StillRunning, used: Sequence[Answer]) -> None:
    flags = output_flags(cmd)
    if isinstance(error, StillRunning):
        error.fix = shlex.join(("mcpc", "wait", error.call_id, *flags))
    elif error.call_id:
        ways = (error.sample, ["decline"])
        error.fix = "\n  ".join(shlex.join(("mcpc", "answer", error.call_id, *words, *flags)) for words in ways)
    else:
        error.message += (
            "\n  With no daemon to keep it, the call was cancelled. A repeat runs the tool again from its start,"
            "\n  and uses these answers only if it asks the very same:"
        )
        tied = [f"{x.tag}:{x.word}" for x in used] + [f"{error.tag}:{word}" for word in error.sample]
        error.fix = f"{repeated_command(cmd, tied)}  # or {error.tag}:decline"


def repeated_command(cmd: CommandContext, answers: Sequence[str]) -> str:
    """This command line with other answers, or how to make it where it cannot be shown."""
    flags = [word for answer in answers for word in ("--answer", answer)]
    argv = cmd.inv.argv
    end = argv.index("--") if "--" in argv else len(argv)
    kept = []
    for previous, word in zip(["", *argv], argv[:end]):
        is_old_answer = previous == "--answer" or word.partition("=")[0] == "--answer"
        if not is_old_answer:
            kept.append(word)
    is_secret = cmd.options.header or any(re.search(r"://\S*[@?]", word) for word in argv)
    came_from_stdin = cmd.is_bulk or cmd.inv.has_read_stdin
    if came_from_stdin or is_secret or len(shlex.join(argv)) > 1000:
        return f"repeat the call with {shlex.join(flags)}"
    return shlex.join(("mcpc", *kept, *flags, *argv[end:]))


def show_traceback(inv: Invocation, error: McpcError, traces: bool, daemon: Daemon | None) -> None:
    if isinstance(error, InternalError):
        if daemon and not error.call_id:  # an open call's is in the log already
            daemon.log("internal error", error.traceback)
        if traces:
            inv.write((error.traceback, "\n"), 2)


def report(inv: Invocation, failure: Exception, as_json: bool, traces: bool, daemon: Daemon | None) -> int:
    """Print the error that ends a command. Only the relay, which cannot reach this, prints its own."""
    if isinstance(failure, OSError):
        failure = UsageError(f"{failure.filename or 'a system call failed'}: {describe_failure(failure)}")
    error = as_error(failure)
    if inv.may_have_run:
        error = after_running(error)
    show_traceback(inv, error, traces, daemon)
    error.fix = inv.adapt_hint(error.fix)
    if as_json:
        # In ASCII, since the escapes that `escape_controls` would write are not JSON's.
        line = to_json({"error": error_object(error)}, _encode_ascii)
        inv.write((line.replace("\x7f", "\\u007f"), "\n"), 2)
    else:
        caveat = "; the request may have run" if error.exit_code == OutcomeUnknown.exit_code else ""
        first, newline, rest = error.message.partition("\n")
        fix_line = f"\n  {error.fix}" if error.fix else ""
        inv.write((red("mcpc: "), first, caveat, newline, rest, fix_line, "\n"), 2)
    return error.exit_code


# ==================================================================================================
# 22. Commands
# ==================================================================================================

# ---- Commands about all servers ------------------------------------------------------------------

NEXT_STEPS = "Next: mcpc list-tools SERVER | search WORDS | call SERVER TOOL key=value\n"


def no_servers(cmd: CommandContext) -> int:
    """Say how to begin. A file that could not be read is an error, and not "no servers"."""
    config = cmd.config
    if config.problems:
        raise config.problems[0]
    cmd.note_skipped()
    found = [name for name, servers in importable(cmd).items() if servers["servers"]]
    lines = ["No server is enabled." if config.entries else "No servers are configured.", "To begin:"]
    if found:
        lines.append(f"  mcpc import {' '.join(found)}   use the servers of the apps found here")
    if config.entries:
        lines.append("  mcpc list-servers --all       see the disabled servers")
    lines += [
        "  mcpc add NAME -- COMMAND...   add a local server",
        "  mcpc add NAME URL             add a remote server",
        "  mcpc create-config            write a config with some well-known servers",
        "  mcpc --help                   all commands",
    ]
    return cmd.out.show({"servers": {}}, (line + "\n" for line in lines))


def build_listing_key(command_context: CommandContext, key: SessionKey) -> SessionKey:
    """Return the key under which a listing of all servers starts one: in an empty directory, for a user's own entry.

    `python -m`, `npx` and `uv run` load code from the working directory, which may be a stranger's clone.
    """
    invocation = command_context.inv
    starts_process = key.spec.argv or key.spec.has_commands()
    if not starts_process or command_context.config.may_run_project_code(key.spec.name):
        return key
    directory = os.path.join(list_storage_directories(invocation.env, "state")[0], "listing")
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
    except OSError:
        directory = os.path.abspath(os.sep)
    env = {**invocation.env, "PWD": directory}
    relocated = Invocation(
        [], directory, env, umask=invocation.umask, limits=invocation.limits, caller=invocation.caller
    )
    try:
        spec = command_context.config.spec(key.spec.name, directory, relocated)
    except ConfigError:
        raise build_project_code_error(key.spec) from None
    return key._replace(spec=spec._replace(project=directory))


def build_project_code_error(spec: ServerSpec) -> UsageError:
    message = f"{spec.name}: its entry needs the current directory, from which a listing of all servers runs no code"
    return UsageError(message, fix=spec.command("list-tools"))


def gather_listings(cmd: CommandContext) -> dict[str, Listing | None]:
    """Every enabled server's tools, from the cache or else from the server; None for one that is still starting."""
    if cmd.options.header:
        raise UsageError("-H would send the header to every server", fix="name one server")
    discovery = cmd.daemon.discovery if cmd.daemon else Discovery(cmd.pool)
    waits_for_all = not cmd.daemon or cmd.options.refresh or cmd.out.as_json
    listings: dict[str, Listing | None] = {}
    inquiries: dict[str, Inquiry] = {}
    relocated_specs: dict[str, ServerSpec] = {}  # of the entries that mean something else in an empty directory
    catalogs = cmd.pool.catalogs
    for name in cmd.config.enabled():
        try:
            key = cmd.session_key(name)
            cached = listings[name] = None if cmd.options.refresh else catalogs.get(key.spec)
            if is_current(cached, key.spec, cmd):
                continue
            listing_key = build_listing_key(cmd, key)
        except UsageError as error:
            listings[name] = Listing.failed(error)
            continue
        is_dependent = key.spec.argv and has_relative_paths(key.spec)
        if listing_key is not key and (is_dependent or listing_key.spec.definition() != key.spec.definition()):
            relocated_specs[name] = key.spec
            cached = listings[name] = None if cmd.options.refresh else catalogs.get(listing_key.spec)
            if is_current(cached, listing_key.spec, cmd):
                continue
        inquiry = discovery.ask(listing_key, cmd.context(), key)
        was_silent = cached and cached.was_silent()  # so to wait for it again would take as long
        if waits_for_all or not was_silent:
            inquiries[name] = inquiry
    await_inquiries(cmd, list(inquiries.values()), math.inf if waits_for_all else cmd.timers.discovery)
    for name, inquiry in inquiries.items():
        listings[name] = inquiry.listing or listings[name]
    for name, spec in relocated_specs.items():
        if (listing := listings[name]) and listing.failure:
            listings[name] = Listing.failed(build_project_code_error(spec))
    return listings


def await_inquiries(cmd: CommandContext, inquiries: Sequence[Inquiry], seconds: float) -> None:
    """Wait until each is over, or has been under way for so long."""
    if not inquiries:
        return
    cmd.inv.status(f"asking {plural(len(inquiries), 'server')}…")
    ctx = cmd.context()
    limit = math.inf
    if cmd.options.timeout and cmd.daemon:  # without a daemon, each inquiry has that limit itself
        limit = time.monotonic() + cmd.options.timeout
    for inquiry in inquiries:
        end = min(limit, inquiry.began + seconds)
        while True:
            pause = max(0, min(TICK, end - time.monotonic()))
            if inquiry.is_over.wait(pause) or time.monotonic() >= end:
                break
            ctx.check()


def is_current(listing: Listing | None, spec: ServerSpec, cmd: CommandContext) -> bool:
    if not listing:
        return False
    failure = listing.failure
    if not failure:
        return listing.catalog.is_younger(DAY)
    if failure.was_silent:  # with no daemon, the retry would hold up a command
        return listing.catalog.is_younger(cmd.timers.retry * (1 if cmd.daemon else 10))
    return listing.catalog.is_younger(cmd.timers.retry) and failure.settings == digest_environment(spec)


def failure_line(name: str, failure: Failure) -> str:
    """One short line. The cause is often the first thing that the server printed."""
    cause, *output = failure.message.split("\n  | ")
    is_own_fix = failure.exit_code != Unreachable.exit_code and failure.fix
    fix = failure.fix if is_own_fix else shlex.join(("mcpc", "list-tools", name))
    summary = ": ".join([cause, *output[:1]])
    return f"{truncate_keeping_urls(one_line(summary, CHUNK), 140)}; {one_line(fix, 120)}"


def show_listings(cmd: CommandContext, render: Callable[[dict[str, Catalog]], tuple[object, Iterable[str]]]) -> int:
    """Show what `render` makes of all servers' tools, as JSON and as text, and say which servers are missing."""
    listings = gather_listings(cmd)
    if not listings:
        return no_servers(cmd)
    cmd.note_skipped()
    catalogs = {}
    failures = {}
    starting = []
    for name, listing in listings.items():
        if not listing:
            starting.append(name)
        elif listing.failure:
            failures[name] = listing.failure
        else:
            catalogs[name] = listing.catalog.allowed_by(cmd.access, cmd.session_key(name).spec.policy)
    value, text = render(catalogs)
    if cmd.out.as_json and isinstance(value, dict):
        value = with_errors(value, failures, starting)
    else:
        note_missing(cmd, failures, starting)
    cmd.out.show(value, text if catalogs else ())
    if catalogs:
        return 0
    return next((failure.exit_code for failure in failures.values()), Unreachable.exit_code)


def with_errors(value: Json, failures: Mapping[str, Failure], starting: Sequence[str]) -> Json:
    errors = {name: str(failure) for name, failure in failures.items()}
    errors.update({name: f"{name}: still starting" for name in starting})
    return {**value, "meta": {"errors": errors}} if errors else value


def note_missing(cmd: CommandContext, failures: Mapping[str, Failure], starting: Sequence[str]) -> None:
    for name, failure in failures.items():
        cmd.inv.note(failure_line(name, failure))
    if starting:
        cmd.inv.note(f"still starting, so not included yet: {one_line(' '.join(starting))}")


def all_definitions(catalogs: dict[str, Catalog]) -> Json:
    return {"servers": {name: catalog.definitions for name, catalog in catalogs.items()}}


def run_overview(cmd: CommandContext) -> int:
    def lines(catalogs: dict[str, Catalog]) -> Iterator[str]:
        purposes = {name: cmd.session_key(name).spec.description for name in catalogs}
        if not cmd.options.verbose:
            yield from overview_lines(catalogs, purposes, cmd.out.columns)
        else:
            for name, catalog in catalogs.items():
                yield from labelled(f"{one_line(name)}:", one_line(purposes[name] or catalog.purpose), cmd.out.columns)
                for tool in catalog.tools.values():
                    yield wrapped(f"{one_line(tool.name)}: {tool.summary(160)}", cmd.out.columns, "  ") + "\n"
        yield dim(cmd.inv.adapt_hint(NEXT_STEPS))

    def render(catalogs: dict[str, Catalog]) -> tuple[object, Iterable[str]]:
        definitions = all_definitions(catalogs) if cmd.out.as_json else None
        return definitions, lines(catalogs)

    return show_listings(cmd, render)


def run_search(cmd: CommandContext, *words: str) -> int:
    def render(catalogs: dict[str, Catalog]) -> tuple[object, Iterable[str]]:
        found = search(" ".join(words), catalogs)
        if not found and catalogs:
            cmd.inv.note("no tool matches; try other words, or mcpc list-tools SERVER")
        return [{"server": name, **tool.definition} for name, tool in found], search_lines(found, cmd.out.columns)

    return show_listings(cmd, render)


def server_row(cmd: CommandContext, entry: Entry, is_trusted: bool) -> Json:
    row = {"name": entry.name, "transport": "?", "state": "enabled", "source": entry.source.path}
    try:
        fields = cmd.config.fields(entry)
        if "description" in fields:
            row["description"] = fields["description"]
        if not fields["enabled"]:
            row["state"] = "disabled"
        row["transport"] = transports_of(fields)[0]
        if not is_trusted:
            row["state"] = "untrusted"
        elif is_running_here(cmd, cmd.config.spec(entry.name)):
            row["state"] = "running"
    except ConfigError as error:
        if isinstance(error, Disabled) or row["state"] == "disabled":
            row["state"] = "disabled"
        else:
            row.update(state="error", error=error.message.removeprefix(f"{entry.name}: "))
    return row


def is_running_here(cmd: CommandContext, spec: ServerSpec) -> bool:
    here = (spec.name, spec.source, cmd.project(spec.name))
    return any(each.connection.channel and each.key.scope[:3] == here for each in cmd.pool.list_shared_instances())


def run_list_servers(cmd: CommandContext) -> int:
    config = cmd.config
    rows = [server_row(cmd, entry, True) for entry in config.entries.values()]
    if cmd.options.all:
        rows += [server_row(cmd, entry, False) for entry in config.untrusted_entries()]
    else:
        rows = [row for row in rows if row["state"] != "disabled"]
    if not rows and (config.problems or not cmd.out.as_json):
        return no_servers(cmd)
    cmd.note_skipped()
    cells = []
    for row in rows:
        description = row.get("description", "") if cmd.options.verbose else ""
        remark = row.get("error") or description
        cells.append([row["name"], row["transport"], row["state"], row["source"], remark])
    return cmd.out.show(rows, table(cells))


# ---- Making calls, and those that outlive their command ------------------------------------------


def call_tool(cmd: CommandContext, target: str, name: str, build: Callable[[Tool], Json]) -> Json:
    def is_same(call: OpenCall) -> bool:
        with contextlib.suppress(UsageError):
            return bool(call.tool and call.tool.name == name and build(call.tool) == call.call.params["arguments"])
        return False

    if earlier := find_repeated(cmd, target, is_same):
        return resume(cmd, earlier)
    with cmd.use(target) as broker:
        return broker.call(name, build, not cmd.options.no_check)


def send_request(cmd: CommandContext, target: str, method: str, params: Json) -> Json:
    def is_same(call: OpenCall) -> bool:
        return call.call.method == method and call.call.params == params

    if earlier := find_repeated(cmd, target, is_same):
        return resume(cmd, earlier)
    with cmd.use(target) as broker:
        return broker.request(method, params)


def find_repeated(cmd: CommandContext, target: str, is_same: Callable[[OpenCall], bool]) -> OpenCall | None:
    """The call whose question this command's --answer is for, if it repeats one."""
    if not (cmd.answers and cmd.daemon):  # which also refuses a bad --answer before anything is sent
        return None
    alike = list(filter(is_same, cmd.daemon.calls.list_elicited_calls(cmd.session_key(target))))
    own = [call for call in alike if call.user == cmd.user]
    if len(own) == 1:
        return own[0]
    could_be_own = [call for call in alike if "" in (call.user, cmd.user)]  # where either user is anyone
    unclear = own or could_be_own
    if unclear:
        ids = " ".join(call.call.id for call in unclear)
        cause = f"this call is open already as {ids}, and it is unclear which question --answer is for"
        raise UsageError(cause, fix="mcpc answer ID ..., or mcpc cancel ID; mcpc calls shows them")
    return None


def resume(cmd: CommandContext, call: OpenCall) -> Json:
    """Go on with an open call, with those of --answer that it has not used yet."""
    require_answerable(cmd, call)
    fresh = list(cmd.answers)
    for word in call.used_answers:
        repeats = [answer for answer in fresh if answer.word == word]
        if not repeats:
            cause = f"this call is open already as {call.call.id}, and has had other answers than these"
            raise UsageError(cause, fix=f"mcpc wait {call.call.id} shows its question, or mcpc cancel {call.call.id}")
        fresh.remove(repeats[0])
    if call.step is not call.shown and fresh:  # these were not written for a question that is yet to be seen
        cmd.inv.note(f"--answer was not used, since the question of call {call.call.id} is no longer open")
        fresh = []
    with cmd.rejoin(call, fresh) as broker:
        return broker.wait(call)


def detach(cmd: CommandContext, target: str, start: Callable[[Broker], Runner]) -> int:
    if not cmd.daemon:
        raise needs_daemon(cmd, "--detach leaves the call running", "without --detach the command waits for it")
    if cmd.answers:
        raise UsageError("--answer cannot go with --detach", fix="mcpc wait ID shows any question")
    if not cmd.daemon.calls.has_room():
        raise UsageError(f"{MAX_OPEN_CALLS} calls are open already", fix="mcpc calls, then mcpc cancel ID")
    with cmd.use(target) as broker:
        call = broker.detach(start(broker))
    call.is_raw = cmd.out.is_raw
    flags = [flag for flag in output_flags(cmd) if flag != "--json"]
    if flags:
        cmd.inv.note(f"for the result: {shlex.join(('mcpc', 'wait', call.call.id, *flags))}")
    if cmd.options.json:
        cmd.out.json({"call": call.call.id})
    else:
        cmd.inv.say(call.call.id)
    return 0


def require_answerable(cmd: CommandContext, call: OpenCall) -> None:
    """To answer a call is to make it go on, which --read-only allows only for a call that it could have made."""
    if cmd.options.read_only and not is_repeatable(call.call.method):
        tool = call.tool or Tool({"name": call.call.method})
        cmd.access.check_tool(cmd.session_key(call.instance.spec.name).spec, tool.name, tool)


def open_call(cmd: CommandContext, call_id: str) -> OpenCall:
    if not cmd.daemon:
        for address in daemon_addresses(cmd.inv.env):  # the call may be older than an upgrade
            with convert_daemon_timeout():
                link = greet_at(*os.path.split(address), OPEN_CALLS_VERB, cmd.local_caller().wait_budget)[1]
            if link:
                hand_over(cmd.local_caller(), link)
        raise missing_call(call_id)
    call = cmd.daemon.calls.find(call_id)
    is_own = (
        call.user == cmd.user and call.instance.spec.source and is_in_project(cmd.inv.cwd, call.project, cmd.inv.env)
    )
    cmd.access.check_ownership(is_own, f"call {call_id}, which is not your own call to a configured server")
    cmd.out.is_raw = call.is_raw or call.call.method not in _NAME_FIELDS
    return call


def run_wait(cmd: CommandContext, call_id: str) -> int:
    call = open_call(cmd, call_id)
    cmd.out.prepare()
    seconds = cmd.options.timeout or (math.inf if cmd.is_ci_job else cmd.timers.wait)
    cmd.may_ask = False  # since to leave a question on a terminal is to cancel it
    with cmd.rejoin(call, ()) as broker:
        broker.wait_limit = WaitLimit(until=time.monotonic() + seconds)
        broker.cancels = False
        result = broker.wait(call)
    return cmd.out.result(result)


def run_answer(cmd: CommandContext, call_id: str, *words: str) -> int:
    call = open_call(cmd, call_id)
    require_answerable(cmd, call)
    answerer = cmd.answerer(call.instance.spec, cmd.answers)
    given = [Answer.of(word, cmd.inv) for word in words]
    refuses = [answer.word in REFUSALS for answer in given]
    if any(refuses) and not all(refuses):
        raise UsageError("an answer either accepts or declines", fix=f"mcpc answer {call_id} decline")
    if not given and not cmd.may_ask and not cmd.answers:
        raise UsageError("the answer is missing", fix=f"mcpc answer {call_id} key=value...|accept|decline")
    cmd.out.prepare()
    step = call.step
    if not isinstance(step, (Ask, Fail)):
        error = UsageError(
            f"call {call_id} has no open question, so this answer was not used", fix=f"mcpc wait {call_id}"
        )
        error.call_id = call_id
        raise error
    if step is call.shown:
        answerer.direct = given
    elif isinstance(step, Ask):
        cmd.inv.note("this answer was not used, since the call has put a question that nobody has seen")
    with cmd.rejoin(call, ()) as broker:
        broker.answerer = answerer
        result = broker.wait(call)
    return cmd.out.result(result)


def run_cancel(cmd: CommandContext, call_id: str) -> int:
    call = open_call(cmd, call_id)
    was_open = not call.is_over
    call.cancel(cmd.context())
    is_cancelled = was_open and (call.is_cancelled or not call.is_over)
    call.is_read |= is_cancelled or isinstance(call.step, Fail)
    text = f"Cancelled call {call_id}.\n" if is_cancelled else f"Call {call_id} had ended: mcpc wait {call_id}\n"
    return cmd.out.show({"call": call_id, "cancelled": is_cancelled}, [cmd.inv.adapt_hint(text)])


def format_call_server(instance: Instance) -> str:
    return f"{instance.display_name} ({instance.key.name})" if instance.key.name else instance.display_name


def call_row(call: OpenCall) -> Json:
    state, detail = call.state()
    return {
        "call": call.call.id,
        "state": state,
        "server": format_call_server(call.instance),
        "tool": call.call.label,
        "age": round(time.time() - call.began),
        "detail": one_line(call.connection.redact(detail), 100),
    }


def show_empty_list(command_context: CommandContext, subject: str, text: str) -> int:
    """Print `text` for an empty list of `subject`, unless a daemon that cannot be reached may have some."""
    has_hidden_daemon = command_context.pool.registry.has_hidden_daemon()
    if not command_context.daemon and (has_hidden_daemon or sandbox_obstacle(command_context.inv.env)):
        hint = (
            "run the command outside any sandbox, with no pipe or redirect, and with the mcpc that started the daemon"
        )
        raise Unreachable(f"cannot list {subject}: this command cannot reach the daemon", fix=hint)
    if has_hidden_daemon:
        command_context.inv.note(f"another daemon is running, and its {subject} are not listed")
    return command_context.out.show([], [text, "\n"])


def run_calls(cmd: CommandContext) -> int:
    calls = []
    if cmd.daemon:
        calls = cmd.daemon.calls.calls()
        if lost := cmd.daemon.calls.lost:
            cmd.inv.note(f"dropped {plural(lost, 'unread result')}; mcpc daemon logs names them")
    calls = [call for call in calls if cmd.access.may_list(call.user == cmd.user)]
    rows = [call_row(call) for call in calls if is_in_project(cmd.inv.cwd, call.project, cmd.inv.env)]
    if not rows:
        return show_empty_list(cmd, "calls", "No calls.")
    cells = [[key.upper() for key in rows[0]]]
    for row in rows:
        shown = {**row, "age": duration(row["age"])}
        cells.append(list(shown.values()))
    return cmd.out.show(rows, table(cells))


# ---- Commands about one server -------------------------------------------------------------------


def listing_lines(cmd: CommandContext, catalog: Catalog, indent: str = "") -> Iterator[str]:
    for tool in catalog.tools.values():
        yield from tool_lines(tool, cmd.out.columns, indent, 0 if cmd.options.verbose else 64)
        if cmd.options.verbose and tool.description:
            yield wrapped(one_line(tool.description, CHUNK), cmd.out.columns, f"{indent}  ", "  ") + "\n"


def print_server_intro(cmd: CommandContext, target: str, catalog: Catalog) -> None:
    """What an agent should know before it reads a server's tools."""
    spec = cmd.session_key(target).spec
    if not catalog.tools:
        cmd.inv.note("the server lists no tools")
    if len(catalog.tools) > 80 and not cmd.at_prompt:
        cmd.inv.note(
            f"{len(catalog.tools)} tools; for the five best: {spec.command('list-tools', '--search', 'WORDS')}"
        )
    instructions = as_text(catalog.about.get("instructions"))
    if instructions and not cmd.at_prompt:
        start = one_line(instructions, 400)
        has_info_command = spec.source or spec.url
        rest = ""
        if start.endswith("…") and has_info_command:
            rest = f" (the rest: {spec.command('info')})"
        columns = cmd.out.columns - len("mcpc: ") if cmd.out.columns else 0
        cmd.inv.note(wrapped(f"{one_line(target, 80)} says: {start}{rest}", columns))


def run_list_tools(cmd: CommandContext, target: str = "") -> int:
    def all_lines(catalogs: dict[str, Catalog]) -> Iterator[str]:
        for name, catalog in catalogs.items():
            yield bold(f"{one_line(name)}:\n")
            yield from listing_lines(cmd, catalog, "" if cmd.out.columns else "  ")

    if not target:
        return show_listings(cmd, lambda catalogs: (all_definitions(catalogs), all_lines(catalogs)))
    catalog = cmd.catalog(target)
    for warning in catalog.warnings:
        cmd.inv.note(warning)
    if cmd.options.search:
        best = [tool for _, tool in search(cmd.options.search, {target: catalog})]
        if not best:
            cmd.inv.note("no tool matches")
        return cmd.out.show([x.definition for x in best], search_lines([("", x) for x in best], cmd.out.columns))
    if not cmd.out.as_json:
        print_server_intro(cmd, target, catalog)
    return cmd.out.show(catalog.definitions, listing_lines(cmd, catalog))


def run_info(cmd: CommandContext, target: str, name: str = "", parameter: str = "") -> int:
    if not name:
        with cmd.use(target, Purpose.LIST) as broker:
            broker.server.connect(broker.ctx)
            status = broker.server.status()
        return cmd.out.show(status, server_details(status, cmd.out.columns))
    tool = cmd.catalog(target).tools.get(name)
    if not tool:
        with cmd.use(target, Purpose.LIST) as broker:
            tool = broker.find_tool(name, broker.server.fetch_catalog(broker.ctx))
    if parameter:
        node = find_parameter(tool, parameter)
        return cmd.out.show(node, parameter_details(tool.schema, parameter, node, cmd.out.columns))
    if cmd.at_prompt:
        example = example_line(tool.schema, lambda words: shlex.join(("call", tool.name, *words)))
    else:
        example = cmd.inv.adapt_hint(example_command(cmd.session_key(target).spec, "call", tool))
    return cmd.out.show(tool.definition, tool_details(tool, example, cmd.out.columns))


def run_call(cmd: CommandContext, target: str, name: str, *words: str, prefers_stdin: bool = False) -> int:
    arguments = Arguments(cmd, words, prefers_stdin)
    cmd.out.prepare()
    if cmd.options.detach:
        return detach(cmd, target, lambda broker: broker.start(name, arguments, not cmd.options.no_check))
    return cmd.out.result(call_tool(cmd, target, name, arguments))


def run_list_resources(cmd: CommandContext, target: str) -> int:
    with cmd.use(target) as broker:
        resources = broker.server.resources(broker.ctx) + broker.server.templates(broker.ctx)
    return cmd.out.show(resources, resource_lines(resources, cmd.out.columns))


def run_read(cmd: CommandContext, target: str, uri: str, *words: str) -> int:
    if words or re.search(r"\{[?&/#.;]\w", uri):  # these parts of a template may be left out
        uri = fill_template(uri, Arguments(cmd, words)(Tool({"name": uri})))
    cmd.out.prepare()
    return cmd.out.result(send_request(cmd, target, "resources/read", {"uri": uri}))


def run_list_prompts(cmd: CommandContext, target: str) -> int:
    with cmd.use(target, Purpose.LIST) as broker:
        prompts = broker.server.prompts(broker.ctx)
    lines = (x for prompt in prompts for x in tool_lines(Tool.of_prompt(prompt), cmd.out.columns))
    return cmd.out.show(prompts, lines)


def run_prompt(cmd: CommandContext, target: str, name: str, *words: str) -> int:
    build = Arguments(cmd, words)
    cmd.out.prepare()
    with cmd.use(target) as broker:
        prompts = {prompt.name: prompt for prompt in map(Tool.of_prompt, broker.server.prompts(broker.ctx))}
    if name not in prompts and not cmd.options.no_check:
        cause = f"{target} has no prompt {name!r}{suggest(name, prompts)}"
        raise UnknownName(cause, fix=broker.spec.command("list-prompts"))
    prompt = prompts.get(name) or Tool({"name": name})
    arguments = build(prompt)
    if not cmd.options.no_check:
        prompt.check(arguments)
    return cmd.out.result(send_request(cmd, target, "prompts/get", {"name": name, "arguments": arguments}))


def run_request(cmd: CommandContext, target: str, method: str, *words: str) -> int:
    params = Arguments(cmd, words or ["{}"])(Tool({"name": method}))
    cmd.out.prepare()
    cmd.out.is_raw = True
    if cmd.options.detach:
        return detach(cmd, target, lambda broker: broker.start_request(method, params))
    return cmd.out.result(send_request(cmd, target, method, params))


def survey(broker: Broker) -> Json:
    """All that a server lists. No tool is called."""
    server = broker.server
    ctx = broker.ctx
    return {
        "server_info": server.connect(ctx).info["serverInfo"],
        "tools": broker.tools().definitions,
        "resources": server.resources(ctx) + server.templates(ctx),
        "prompts": server.prompts(ctx),
    }


def run_target(cmd: CommandContext, target: str, item: str = "", *words: str, prefers_stdin: bool = False) -> int:
    has_scheme = re.match(r"[A-Za-z][\w+.-]*:", item)
    could_be_other = item.startswith("prompt/") or has_scheme
    could_be_tool = item and "://" not in item
    if could_be_tool and (not could_be_other or item in cmd.catalog(target).tools):
        return run_call(cmd, target, item, *words, prefers_stdin=prefers_stdin)
    if cmd.options.detach:
        raise UsageError("--detach is for the call of a tool")
    if item.startswith("prompt/"):
        return run_prompt(cmd, target, item.removeprefix("prompt/"), *words)
    if item:
        return run_read(cmd, target, item, *words)
    with cmd.use(target) as broker:
        found = survey(broker)
    return cmd.out.show(found, survey_lines(broker.spec, found, cmd.out.columns, cmd.inv.adapt_hint))


def run_once(cmd: CommandContext, command: str, *words: str) -> int:
    cmd.out.as_json = not cmd.options.text
    with contextlib.suppress(ConfigError):  # `run time` and `run git` would start other programs
        if command in cmd.config.entries and cmd.config.spec(command).argv != (command,):
            cause = f"{command} is a configured server, and run takes a command line"
            verb = "call" if words else "list-tools"
            raise UsageError(cause, fix=shlex.join(("mcpc", verb, command, *words[:1])))
    is_address = re.match(r"[\w+]+://", command)
    spec = cmd.spec(command) if is_address else command_spec(split_command(command, cmd.inv), cmd.inv)
    target = cmd.adopt(spec)
    return run_target(cmd, target, *words, prefers_stdin=True) if words else run_list_tools(cmd, target)


# ---- Batches -------------------------------------------------------------------------------------

_BATCH_KEYS = {"id", "server", "tool", "arguments"}
_BATCH_FORM = 'write {"server": NAME, "tool": NAME, "arguments": {...}}'


def batch_call(request: Json, origin: str) -> tuple[str, str, Json]:
    """The server, the tool and the arguments that a line asks for."""
    if unknown := request.keys() - _BATCH_KEYS:
        raise UsageError(f"{origin}: unknown key {min(unknown)}", fix=_BATCH_FORM)
    target = as_text(request.get("server"))
    name = as_text(request.get("tool"))
    arguments = request.get("arguments") or {}
    if not (target and name and isinstance(arguments, dict)):
        raise UsageError(f"{origin}: not a call", fix=_BATCH_FORM)
    return target, name, arguments


def batch_line(cmd: CommandContext, line: bytes | bytearray, number: int) -> Json:
    """The reply to one line: its id, and a result or an error."""
    reply: Json = {}
    try:
        origin = f"line {number}"
        request = as_dict(parse_json5(to_text(line, origin), origin))
        if "id" in request:
            reply["id"] = request["id"]
        target, name, arguments = batch_call(request, origin)
        result = call_tool(cmd, target, name, lambda tool: arguments)
        is_printed = not cmd.options.failures or result.get("isError")
        if is_printed and not cmd.options.text:
            result = cmd.out.bounded(result)
        reply["result"] = result
    except McpcError as error:
        show_traceback(cmd.inv, error, cmd.options.trace, cmd.daemon)
        error.fix = cmd.inv.adapt_hint(error.fix)
        reply["error"] = error_object(error)
    return reply


def has_failed(reply: Json) -> bool:
    return bool("error" in reply or reply["result"].get("isError"))


class Batch:
    """One run of `mcpc batch`."""

    def __init__(self, cmd: CommandContext) -> None:
        self._cmd = cmd
        self._options = cmd.options
        self._calls = 0
        self._failures = 0
        self._printed = 0
        self._stopped_at = 0  # the line that failed, under --stop-on-error

    def run(self) -> int:
        cmd = self._cmd
        cmd.may_ask = False
        cmd.is_bulk = True
        cmd.inv.exit_if_closed = 1  # the lines that follow are not run
        cmd.out.prepare()
        try:
            fan_out(self._call, self._lines(), min(self._options.parallel or 1, 256), self._deliver)
        except LimitError as error:
            raise UsageError(f"stdin holds {error}") from None
        if self._stopped_at:
            cmd.inv.note(f"stopped, since line {self._stopped_at} failed; {plural(self._calls, 'call')} had begun")
        if self._options.failures:
            cmd.inv.note(f"{self._failures} of {plural(self._calls, 'call')} failed")
        return int(bool(self._failures))

    def _read(self) -> bytes:
        if self._options.stop_on_error:  # a failure must end it, however long stdin stays silent
            chunk = read_unless(self._cmd.inv, lambda: bool(self._stopped_at)) or b""
        else:
            chunk = self._cmd.inv.caller.read()
        self._cmd.reload()  # a program may keep this open for hours
        return chunk

    def _lines(self) -> Iterator[tuple[bytes | bytearray, int]]:
        for number, line in enumerate(read_lines(self._read), 1):
            if self._stopped_at:
                return
            if line and not line.isspace():
                yield line, number

    def _call(self, item: tuple[bytes | bytearray, int]) -> tuple[Json, int]:
        line, number = item
        reply = batch_line(self._cmd, line, number)
        if self._options.text and "result" in reply and (has_failed(reply) or not self._options.failures):
            reply = self._render_text(reply)
        if self._options.stop_on_error and has_failed(reply):
            self._stopped_at = self._stopped_at or number
        return reply, number

    def _render_text(self, reply: Json) -> Json:
        """Return `reply` with its "text" and, if a part of the result cannot be shown, an "error" for this line."""
        printer = self._cmd.out
        errors: list[McpcError] = []
        text = ""
        try:
            text = "".join(printer.text(reply["result"], errors))
            data = find_hidden_structured_content(reply["result"])
            if data is not None:
                text += "".join(printer.bounded_text(json_output(data), {}))
        except McpcError as error:
            errors.append(error)
        rendered = {**reply, "text": text}
        return {**rendered, "error": error_object(errors[0])} if errors else rendered

    def _deliver(self, item: tuple[Json, int]) -> None:
        reply, number = item
        self._calls += 1
        if has_failed(reply):
            self._failures += 1
        elif self._options.failures:
            return
        self._printed += 1
        if self._options.text:
            self._cmd.inv.write(self._text_lines(reply, number))
        elif self._options.failures or self._printed != number:  # or else its place says which line it answers
            self._cmd.inv.write(json_output({"line": number, **reply}))
        else:
            self._cmd.inv.write(json_output(reply))

    def _text_lines(self, reply: Json, number: int) -> Iterator[str]:
        """Each line of a reply's text, behind its id or else the number of its input line."""
        label = one_line(as_text(reply.get("id")) or to_json(reply.get("id", number)), 100)
        text = reply.get("text", "")
        if error := reply.get("error"):
            text += "\n".join(filter(None, (error["message"], error.get("fix"))))
            label += f" failed ({error['exit']})"
        elif has_failed(reply):
            label += " failed (1)"
        for line in text.removesuffix("\n").split("\n"):
            yield f"{label}: {line}\n"


def run_batch(cmd: CommandContext) -> int:
    return Batch(cmd).run()


# ---- Watching ------------------------------------------------------------------------------------


class Backlog:
    """Notifications that wait to be printed. Past its bounds the oldest are dropped, and counted."""

    def __init__(self) -> None:
        self.dropped = 0
        self._waiting: collections.deque[tuple[Json, int]] = collections.deque()
        self._size = 0
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, message: Json) -> None:
        size = 1000 + len(to_json(message))  # about what it takes in memory
        with self._changed:
            self._waiting.append((message, size))
            self._size += size
            while self._size > 16 * MIB and len(self._waiting) > 1:
                self._size -= self._waiting.popleft()[1]
                self.dropped += 1
            self._changed.notify()

    def take(self, seconds: float) -> Json | None:
        with self._changed:
            if not self._changed.wait_for(self.__len__, seconds):
                return None
            message, size = self._waiting.popleft()
            self._size -= size
            return message


def follow(
    cmd: CommandContext, target: str, uris: Sequence[str], inbox: Backlog, is_done: Callable[[int], bool]
) -> None:
    """Print notifications until `is_done`, which is told how many have come. Reconnects."""
    shown = 0
    pause = 0.25
    has_begun = False
    while not is_done(shown):
        began = time.monotonic()
        try:
            with contextlib.ExitStack() as stack:
                purpose = Purpose.JOIN if has_begun else Purpose.CALL
                with cmd.use(target, purpose) as broker:  # no longer, so that a watch keeps nobody waiting
                    stack.enter_context(broker.server.connection.listening(inbox.put))
                    standing = stack.enter_context(contextlib.closing(StandingSubscription(broker.server, uris, True)))
                    subscription = standing.renew(broker.ctx._replace(log=ignore)).confirm()
                is_mute = subscription.channel.is_modern and not subscription.exchange
                state = " again" if has_begun else ""
                if is_mute:
                    state += ", but it announces no changes"
                hint = "; Ctrl-C stops" if cmd.may_ask else ""
                cmd.inv.note(f"watching {broker.instance.display_name}{state}{hint}")
                has_begun = True
                shown = print_notifications(cmd, subscription, inbox, shown, is_done)
            if is_done(shown):
                return
            cause = broker.server.connection.redact(subscription.channel.transport.ended or "the subscription ended")
        except (Unreachable, OutcomeUnknown) as error:
            if not has_begun:
                raise
            cause = error.message.partition("\n")[0]
        pause = 0.5 if time.monotonic() - began > 30 else min(pause * 2, 30)
        cmd.inv.note(f"{cause}; reconnecting in {pause:g} s")
        jitter = 0.8 + os.urandom(1)[0] / 640  # from 0.8 to 1.2
        cmd.context().sleep(pause * jitter)


def print_notifications(
    cmd: CommandContext, subscription: Subscription, inbox: Backlog, shown: int, is_done: Callable[[int], bool]
) -> int:
    """Print them while the subscription lives. Gives how many have been shown in all."""
    ctx = cmd.context()
    silenced = ""
    dropped = inbox.dropped
    while (subscription.is_live() or len(inbox)) and not is_done(shown):
        ctx.check()
        before = silenced
        silenced = subscription.channel.transport.silenced
        if silenced != before:
            cmd.inv.note(silenced or "its event stream is back")
        if inbox.dropped > dropped:
            before_dropped = dropped
            dropped = inbox.dropped
            cmd.inv.note(f"dropped {plural(dropped - before_dropped, 'notification')} that were not read in time")
        message = inbox.take(TICK)
        if message and subscription.concerns(message):
            shown += 1
            cmd.inv.say(to_json(message) if cmd.out.as_json else notification_line(message))
    return shown


def run_watch(cmd: CommandContext, target: str, *uris: str) -> int:
    cmd.inv.exit_if_closed = 0
    follow(cmd, target, uris, Backlog(), lambda shown: False)
    return 0


# ---- Scans ---------------------------------------------------------------------------------------


def scan_host(cmd: CommandContext, host: str) -> tuple[Json, Iterable[str]]:
    """One host's record, and the same as text."""
    try:
        spec = address_spec(host, cmd.inv)
        host = spec.name
        key = cmd.make_key(with_headers(spec, cmd.headers()), Lifetime.STATELESS)
        with open_listing(cmd.pool, key, cmd.context(), cmd.options.timeout) as (server, ctx):
            found = survey(Broker(server, key.spec, ctx, cmd.access))
    except McpcError as error:
        cause = error.message.removeprefix(f"{host}: ")
        return {"host": host, "success": False, "error": cause}, (bold(host), " ", red(one_line(cause)), "\n")
    about = server_title(found["server_info"], 80)
    sizes = ", ".join(plural(len(found[f"{kind}s"]), kind) for kind in ("tool", "resource", "prompt"))
    text: Iterable[str] = (bold(host), f" {about}: {sizes}\n")
    if cmd.options.verbose or not cmd.options.output:
        text = itertools.chain(text, survey_lines(spec, found, cmd.out.columns), "\n")
    return {"host": host, "success": True, **found}, text


def hosts_to_scan(cmd: CommandContext, words: Sequence[str]) -> list[str]:
    inv = cmd.inv
    options = cmd.options
    for word in words:
        if not looks_like_address(word):
            raise UsageError(f"{word!r} is no address", fix="a scan lists URLs and host:port, and calls nothing")
    hosts = list(words)
    if options.file:
        data = read_stdin(inv) if options.file == "-" else inv.read_file(options.file, MAX_CONFIG)
        lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in to_text(data, options.file).splitlines())
        hosts += filter(None, lines)
        output = stamp(inv.path(options.output)) if options.output else None
        if output and output == stamp(inv.path(options.file)):
            raise UsageError("-o names the file of hosts, which it would overwrite")
    if not hosts:
        raise UsageError("there is no host to scan", fix="mcpc -f HOSTS, with one address a line")
    return hosts


def run_scan(cmd: CommandContext, *words: str) -> int:
    inv = cmd.inv
    options = cmd.options
    hosts = hosts_to_scan(cmd, words)
    cmd.out.prepare()
    options.timeout = options.timeout or 10.0
    records: dict[int, Json] = {}
    writing = threading.Lock()

    def show(text: Iterable[str] = ()) -> None:
        with writing:
            inv.write(() if cmd.out.as_json else text)
            inv.status(f"{len(records)}/{len(hosts)} hosts")

    def visit(index: int) -> Iterable[str]:
        records[index], text = scan_host(cmd, hosts[index])
        show()
        return text

    try:
        show()
        fan_out(visit, range(len(hosts)), min(options.threads or 10, 1000), show)
    finally:  # so that Ctrl-C keeps what has been found
        found = [record for _, record in sorted(records.copy().items())]
        cmd.out.write_output(found)
        cmd.out.show(found, ())
    return 0 if any(record["success"] for record in found) else Unreachable.exit_code


# ---- Logins --------------------------------------------------------------------------------------


def login_flags(options: Options) -> Iterator[str]:
    """The words that give this login's flags again."""
    for flag in given_flags(options):
        if flag.commands != "login" and flag.dest != "config":
            continue
        given = getattr(options, flag.dest)
        values = given if flag.repeats else [given]
        for value in values:
            yield flag.name
            if flag.value:
                yield value


def login_spec(cmd: CommandContext, target: str) -> ServerSpec:
    spec = cmd.spec(target)
    if not spec.url:
        raise UsageError(f"{target} is a local program, so it has no login", fix="give it its keys in env")
    if not spec.oauth:
        raise UsageError(f"{target} has an Authorization header or oauth turned off, so it has no login")
    secret = ""
    if variable := cmd.options.client_secret_env:
        secret = cmd.inv.env.get(variable, "")
        if not secret:
            raise UsageError(f"{variable} is not set", fix=f"export {variable}=...")
    oauth = with_login_flags(spec.oauth, cmd.options, secret)
    return spec._replace(oauth=oauth, secrets=(*spec.secrets, (secret, "***")))


def with_login_flags(settings: OAuthSettings, options: Options, secret: str) -> OAuthSettings:
    params = assignments(options.authorization_param, "a parameter is written --authorization-param NAME=value")
    checked_params(params)
    scopes = " ".join(options.scope or ()).replace(",", " ").split()
    to_remember = {"issuer": options.issuer, "resource": options.resource, "params": params}
    given = {
        "issuer": options.issuer,
        "resource": options.resource,
        "authorization_params": tuple({**dict(settings.authorization_params), **params}.items()),
        "to_remember": without_blanks(to_remember),
        "flags": tuple(login_flags(options)),
        "client_id": options.client_id,
        "client_secret": secret,
        "scopes": tuple(scopes),
        "redirect_uri": options.redirect_uri,
        "client_metadata_url": options.client_metadata_url,
    }
    return settings._replace(**without_blanks(given))


def run_login(cmd: CommandContext, target: str) -> int:
    instance = cmd.get_instance(cmd.adopt(login_spec(cmd, target)))
    server = instance.server
    connection = instance.connection
    spec = instance.spec
    ctx = cmd.context_for(instance, spec)._replace(login=login_ui(cmd))
    connection.auth.set_aside = True
    try:
        server.fetch_catalog(ctx)
        # It lists to anyone, but it may still publish a way to log in for its calls.
        challenge = Challenge(spec, server.connect(ctx).transport.url)
        challenge.is_assumed = True
    except Challenge as error:
        challenge = error
    connection.auth.set_aside = False
    try:
        connection.auth.log_in(challenge, connection.http, ctx)
    except McpcError as error:
        raise connection.named(error) from None
    try:
        server.fetch_catalog(ctx._replace(login=None))
    except Challenge as error:
        raise LoginRequired(f"{error.message}, even with the new one", fix=error.fix) from None
    return cmd.out.show({"server": spec.name, "loggedIn": True}, [f"Logged in to {spec.name}.\n"])


def run_logout(cmd: CommandContext, target: str) -> int:
    spec = cmd.spec(target)
    authorizer = Authorizer(spec)
    had_login = authorizer.log_out()
    context = cmd.context()._replace(timeout=cmd.options.timeout or 10)
    is_revoked = False
    failure: McpcError | None = None
    for login in authorizer.list_pending_revocations():
        try:
            is_revoked |= not cmd.options.no_revoke and authorizer.revoke(login, context)
        except McpcError as error:
            failure = error
            continue
        authorizer.discard_pending_revocation(login)
        had_login = True
    if failure:
        message = f"logged out of {spec.name}, but its tokens are still valid: revocation failed: {failure.message}"
        hint = f"to try again: {spec.command('logout')}\n  to give up: {spec.command('logout', '--no-revoke')}"
        raise (Unreachable if isinstance(failure, Unreachable) else McpcError)(message, fix=hint)
    text = f"Logged out of {spec.name}.\n" if had_login else f"There was no login for {spec.name}.\n"
    if is_revoked:
        text += "Its provider has revoked the login.\n"
    return cmd.out.show({"server": spec.name, "loggedIn": False, "revoked": is_revoked}, [text])


# ---- Editing the config --------------------------------------------------------------------------


def _npx(description: str, *arguments: str, **more: object) -> Json:
    return {"description": description, "command": "npx", "args": ["-y", *arguments], **more}


EXAMPLE_SERVERS: dict[str, Json] = {
    "chrome-devtools": _npx("Inspect and drive Chrome", "chrome-devtools-mcp@latest", "--isolated"),
    "playwright": _npx("Automate a browser", "@playwright/mcp@latest", "--isolated"),
    "context7": _npx(
        "Look up the docs of libraries", "@upstash/context7-mcp", env={"CONTEXT7_API_KEY": "${CONTEXT7_API_KEY:-}"}
    ),
    "sequential-thinking": _npx("Work through a problem in steps", "@modelcontextprotocol/server-sequential-thinking"),
    "deepwiki": {"description": "Ask about public repositories", "url": "https://mcp.deepwiki.com/mcp"},
    "brave-search": _npx(
        "Search the web. Set BRAVE_API_KEY, then enable it",
        "@brave/brave-search-mcp-server",
        env={"BRAVE_API_KEY": "${BRAVE_API_KEY}"},
        enabled=False,
    ),
    "time": {"description": "Tell and convert times", "command": "uvx", "args": ["mcp-server-time"]},
    "cipher": {
        "description": "Memory for coding agents. Install cipher, set a model's key, then enable it",
        "command": "cipher",
        "args": ["--mode", "mcp"],
        "env": {
            "MCP_SERVER_MODE": "aggregator",
            "OPENAI_API_KEY": "${OPENAI_API_KEY:-}",
            "ANTHROPIC_API_KEY": "${ANTHROPIC_API_KEY:-}",
        },
        "enabled": False,
    },
}


def own_file(cmd: CommandContext, given: str = "") -> tuple[str, bool]:
    """The file that an edit goes to, and whether it is a project's."""
    inv = cmd.inv
    if not given and not cmd.options.project:
        given = cmd.options.config or inv.env.get("MCPC_CONFIG", "")
    if given:
        path = os.path.normpath(inv.path(given))
    elif cmd.options.project:
        paths = [os.path.join(folder, "mcp_servers.json") for folder in list_project_directories(inv.cwd, inv.env)]
        path = next((path for path in paths if os.path.exists(path)), paths[-1])
    else:
        return user_config_path(inv), False
    data = cmd.pool.documents.load(path).data if os.path.isfile(path) else {}
    require_own(path, guess_dialect(path, data))
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name), name == "mcp_servers.json"


def run_create_config(cmd: CommandContext, given: str = "") -> int:
    path, is_project = own_file(cmd, given)
    with editing(cmd.inv, path, is_project) as file:
        if os.path.lexists(path):
            raise UsageError(f"{path} exists, and is never overwritten", fix="mcpc add NAME ..., or name another file")
        defined = Config(cmd.inv, cmd.pool.documents).entries
        servers = {name: entry for name, entry in EXAMPLE_SERVERS.items() if name not in defined}
        file.text = json.dumps({"mcpServers": servers}, indent=2) + "\n"
    lines = [
        f"Wrote {path} with: {' '.join(servers)}\n",
        "Edit it to taste. mcpc alone then starts each enabled one and lists its tools.\n",
    ]
    return cmd.out.show({"file": path, "servers": list(servers)}, lines)


def new_entry(cmd: CommandContext, words: Sequence[str]) -> Json:
    env = assignments(cmd.options.env, "a variable is written -e NAME=value", "-e 'NAME=${NAME}' passes on your own")
    headers = cmd.headers()
    if "--" in cmd.inv.argv:
        if headers:
            raise UsageError("-H is for a URL; a command takes -e NAME=value")
        entry: Json = {"command": words[0], "args": list(words[1:])}
        if env:
            entry["env"] = env
        return entry
    return url_entry(cmd, words, env, headers)


def url_entry(cmd: CommandContext, words: Sequence[str], env: Mapping[str, str], headers: dict[str, str]) -> Json:
    if len(words) > 1 or not (looks_like_address(words[0]) or words[0].startswith("$")):
        raise UsageError(f"{words[0]!r} is no URL", fix="put -- before a command: mcpc add NAME -- COMMAND...")
    if env:
        raise UsageError("-e is for a command; a URL takes -H 'Name: value'")
    if "$" not in words[0]:
        with_headers(address_spec(words[0], cmd.inv), headers)  # only to have both checked
    entry: Json = {"url": words[0]}
    if headers:
        entry["headers"] = headers
    return entry


def set_key(entry: Json, word: str) -> None:
    """Put one KEY=VALUE of --set in an entry, with the type that the key has."""
    key, equals, text = word.partition("=")
    field = _SPELLINGS.get(fold(key)) or _SPELLINGS.get(fold(f"session.{key}"))
    if not equals or field in (None, "unused", "command", "args", "url") or FIELDS[field][0] == "table":
        settable = [name for name, (kind, _) in FIELDS.items() if kind not in ("table", "unused")]
        raise UsageError(f"--set cannot set {key!r}{suggest(key, set(settable) - {key})}", fix="write --set KEY=VALUE")
    kind = FIELDS[field][0]
    *sections, last = field.split(".")
    holder = entry
    for section in sections:
        holder = holder.setdefault(section, {})
    if not isinstance(holder, dict):
        raise UsageError(f"--set {key} cannot go with --set {sections[0]}")
    if inner := as_dict(holder.get(last)):
        raise UsageError(f"--set {key} cannot go with --set {field}.{next(iter(inner))}")
    if kind == "list":
        if text.startswith("["):
            items = parse_json5(text, key)
        elif field == "roots":  # a path may hold commas and spaces
            items = [text]
        else:
            items = _field_value(kind, text, OWN)
        holder[last] = [*holder.get(last, []), *items]
    else:
        holder[last] = text
        with contextlib.suppress(UsageError):  # a value of the wrong kind is refused with the whole entry
            holder[last] = text if kind == "text" else parse_json5(text, key)


def defined_in(text: str, path: str) -> tuple[tuple[str, ...], Json]:
    """The key under which one of mcpc's own files holds its servers, if any, and the servers."""
    document = parse_document(to_bytes(text), path)
    servers = {x.name: x.raw for x in source_entries(Source(path, OWN, document), ())}
    is_bare = servers and "mcpServers" not in document.data
    section: tuple[str, ...] = () if is_bare else ("mcpServers",)
    return section, servers


def run_add(cmd: CommandContext, name: str, *words: str) -> int:
    looks_like_flag_or_url = name.startswith("-") or "://" in name
    if looks_like_flag_or_url or not (name.strip() and name.isprintable()):
        raise UsageError(f"{name!r} cannot be a server's name", fix="mcpc add NAME (URL | -- COMMAND...)")
    entry = new_entry(cmd, words)
    for word in cmd.options.set or ():
        set_key(entry, word)
    fields = read_fields(entry, OWN)[0]
    transports_of(fields)
    _lifetime(fields, False)
    check_version(fields.get("protocolVersion") or "auto")
    path, is_project = own_file(cmd)
    with editing(cmd.inv, path, is_project) as file:
        section, servers = defined_in(file.text, path)
        if name in servers:
            raise UsageError(f"{name} is already in {path}", fix=shlex.join(("mcpc", "remove", name)))
        file.text = edit_json5(file.text, path, (*section, name), entry)
    lines = [f"Added {name} to {path}\n", dim(f"Next: mcpc list-tools {shlex.quote(name)}\n")]
    return cmd.out.show({"file": path, "added": name}, lines)


def run_remove(cmd: CommandContext, name: str) -> int:
    path, is_project = own_file(cmd)
    if not cmd.options.project:
        skipped = (x for x in cmd.config.untrusted_entries() if x.name == name)
        entry = cmd.config.entries.get(name) or next(skipped, None)
        if entry:
            own = [x for x in (entry, *cmd.config.shadowed.get(name, ())) if x.source.dialect is OWN]
            source = own[0].source if own else entry.source
            fix = "edit it there"
            if source.dialect is not OWN:
                hide = to_json({name: {"enabled": False}})[1:-1]
                fix += f", or hide the server with {hide} in {user_config_path(cmd.inv)}"
            require_own(source.path, source.dialect, fix)
            path = source.path
            is_project = bool(source.folder)
    with editing(cmd.inv, path, is_project) as file:
        section, servers = defined_in(file.text, path)
        if name not in servers:
            raise UsageError(f"there is no {name} in {path}{suggest(name, servers)}", fix="mcpc list-servers --all")
        while name in defined_in(file.text, path)[1]:
            file.text = edit_json5(file.text, path, (*section, name), None)
    return cmd.out.show({"file": path, "removed": name}, [f"Removed {name} from {path}\n"])


def importable(cmd: CommandContext) -> dict[str, Json]:
    """For each app with a file here: its files, its servers, and what could not be read."""
    found = {}
    for name, app in APPS.items():
        config = Config(cmd.inv, cmd.pool.documents, app=app)
        files = [*(source.path for source in config.sources), *config.untrusted]
        if files or config.problems:
            servers = list(dict.fromkeys([*config.entries, *(x.name for x in config.untrusted_entries())]))
            found[name] = {"files": files, "servers": servers, "errors": [x.message for x in config.problems]}
    return found


def add_imports(inv: Invocation, names: Sequence[str]) -> None:
    for name in names:
        if name not in APPS:
            raise UsageError(f"unknown app {name}{suggest(name, APPS)}", fix=f"the apps are: {' '.join(APPS)}")
    path = user_config_path(inv)
    with editing(inv, path, is_project=False) as file:
        listed = listed_imports(parse_document(to_bytes(file.text), path).data)
        imports = list(dict.fromkeys([*listed, *names]))
        file.text = edit_json5(file.text, path, ("imports",), imports)


def import_lines(found: Mapping[str, Json]) -> Iterator[str]:
    if not found:
        yield f"Found no config of: {' '.join(APPS)}\n"
    waiting = []
    for name, app in found.items():
        mark = " (imported)" if app["imported"] else ""
        servers = one_line(" ".join(app["servers"])) or "no servers"
        yield bold(name)
        yield f"{mark}: {servers}\n"
        for line in app["files"] + app["errors"]:
            yield f"  {line}\n"
        if app["servers"] and not app["imported"]:
            waiting.append(name)
    if waiting:
        yield dim(f"Next: mcpc import {' '.join(waiting)}\n")


def run_import(cmd: CommandContext, *names: str) -> int:
    found = importable(cmd)
    if names:
        add_imports(cmd.inv, names)
        found = {name: found.get(name, {"files": [], "servers": [], "errors": []}) for name in names}
    config = Config(cmd.inv, cmd.pool.documents)
    for name, app in found.items():
        app["imported"] = name in config.imports
    lines = list(import_lines(found))
    if names:
        lines += [dim(f"{path} is a project's file; to use it: mcpc trust\n") for path in config.untrusted]
    return cmd.out.show(found, lines)


def run_trust(cmd: CommandContext) -> int:
    config = Config(cmd.inv, cmd.pool.documents)
    files = config.list_files_to_trust([*config.project_files, *(source.path for source in config.sources)])
    if cmd.options.revoke:  # also from the files that are now missing or invalid
        files.update(dict.fromkeys(config.trust.list_recorded_paths(config.folders), ""))
    if not files:
        if config.problems:
            raise config.problems[0]
        raise UsageError("there is no mcp_servers.json or .mcp.json here to trust")
    if cmd.options.revoke:
        lines: Iterable[str] = [f"No longer trusted: {path}\n" for path in files]
    else:
        lines = [*trust_lines(config, files), "Trusted, until a file changes. To undo it: mcpc trust --revoke\n"]
    if cmd.options.revoke:
        config.trust.revoke(files)
    else:
        config.trust.add(files)
    for problem in config.problems:
        cmd.inv.note(f"skipped {problem}")
    return cmd.out.show({"files": list(files), "trusted": not cmd.options.revoke}, lines)


# ---- Doctor --------------------------------------------------------------------------------------


def login_state(spec: ServerSpec) -> str:
    if not spec.oauth or spec.headers_helper:
        return "by header"
    return "yes" if Authorizer(spec).token() else "none"


def unexpanded_variables(spec: ServerSpec) -> list[str]:
    """What looks like a variable, but is not one in the syntax of its file's app, and so is passed on as text."""
    has_script = "-c" in spec.argv or "/c" in spec.argv  # whose shell expands its own
    argv = () if has_script else spec.argv
    settings = [value or "" for _, value in (*spec.env, *spec.headers)]
    values = [*argv, spec.url, *settings]
    texts = [value for value in values if value not in dict(spec.variables).values()]
    # ${NAME} or {env:NAME} anywhere; $NAME only as the whole value, or after "Bearer ".
    pattern = r"\$\{[A-Za-z_][^{}]*\}|\{env:\w+\}|(?:^|(?<=Bearer ))\$[A-Z_][A-Z0-9_]+$"
    marks = [mark for text in texts for mark in re.findall(pattern, text)]
    found = dict.fromkeys(mark for mark in marks if mark not in dict(spec.commands))
    return [f"{mark} is not expanded in this file, and reaches the server as it stands" for mark in found]


def key_problems(entry: Entry) -> list[str]:
    """Keys that mean nothing to mcpc. Other apps have keys of their own, so there only a likely slip counts."""
    dialect = entry.source.dialect
    _, unknown = read_fields(entry.raw, dialect)
    if dialect is not OWN:
        unknown = [key for key in unknown if nearest(key, FIELDS, 0.75)]
    return [f"unknown key {key}{suggest(key, FIELDS)}" for key in unknown]


def try_server(cmd: CommandContext, name: str, report: Json) -> None:
    """Start a copy of a server and list its tools. The report keeps what was learnt before any failure."""
    key = cmd.session_key(name)
    spec = key.spec
    if spec.argv:
        report["program"] = mask(resolve_executable(spec) or "not found", spec.secrets)
    else:
        report["login"] = login_state(spec)
    report["problems"] += unexpanded_variables(spec)
    began = time.monotonic()
    seconds = cmd.options.timeout or LISTING_SECONDS
    with open_listing(cmd.pool, key, cmd.context(), seconds) as (server, ctx):
        server.connect(ctx)
        report["startMs"] = round((time.monotonic() - began) * 1000)
        status = server.status()
        for fact in ("transport", "era", "protocolVersion"):
            report[fact] = status.get(fact)
        catalog = server.fetch_catalog(ctx)
    report["tools"] = len(catalog.allowed_by(cmd.access, spec.policy).tools)
    unmatched = list_unmatched_deny_rules(spec.policy, catalog.tools)
    report["problems"] += [f"the deny rule {rule} matches no tool or parameter" for rule in unmatched]
    report["problems"] += catalog.warnings


def diagnose(cmd: CommandContext, name: str) -> Json:
    """One server's report. `problems` is empty if all is well."""
    config = cmd.config
    entry = config.entries.get(name)
    report: Json = {"name": name, "source": None, "problems": []}
    try:
        if entry:
            report["source"] = entry.source.path
            report["problems"] += key_problems(entry)
            report["shadows"] = [other.source.path for other in config.shadowed.get(name, ())]
            if not config.is_enabled(name):
                return {**report, "state": "disabled"}
        try_server(cmd, name, report)
    except McpcError as error:
        report["problems"].append(str(error).removeprefix(f"{name}: "))
    return {**report, "state": "failed" if report["problems"] else "ok"}


def output_folder(inv: Invocation) -> str | None:
    given = inv.env.get("MCPC_OUTPUT_DIR")
    return inv.path(given) if given else temporary_folder(inv.env)


def storage_problems(inv: Invocation) -> list[str]:
    import shutil

    problems = []
    output = output_folder(inv)
    if not (output and is_writable(output)):
        problems.append("images and cut results have no folder to go to\n  set MCPC_OUTPUT_DIR to one that is writable")
    uses = {
        "logins": inv.folder("data"),
        "the cache": list_storage_directories(inv.env, "cache")[0],
        "saved files": output or inv.cwd,
    }
    for use, folder in uses.items():
        while not os.path.exists(folder) and os.path.dirname(folder) != folder:
            folder = os.path.dirname(folder)
        with contextlib.suppress(OSError):
            if is_writable(folder) and shutil.disk_usage(folder).free < 2 * CHUNK:
                problems.append(f"the disk of {folder} is full, so {use} cannot be stored\n  make room there")
    return problems


def sandbox_notes(inv: Invocation, daemon_state: str) -> list[str]:
    """What a sandbox or a read-only home changes. None of it is a fault."""
    notes = []
    if daemon_state != "ready" and (obstacle := sandbox_obstacle(inv.env)):
        effect = "Servers start anew for each command, and browsers, --detach and open questions cannot work"
        notes.append(f"there can be no daemon, since {obstacle}.\n  {effect}.\n  To change that, {SANDBOX_REMEDY}")
    if daemon_state == "unlike":
        notes.append("the daemon cannot see that this sandbox is like its own, so it does not serve it")
    if stalls_asyncio():
        notes.append("this sandbox blocks a socket that Python servers need, so they hang; allow it the network")
    if not is_writable(inv.folder("cache")):
        cache = list_storage_directories(inv.env, "cache")[0]
        where = f"in {cache}" if is_writable(cache) else "nowhere; set TMPDIR to a writable folder"
        notes.append(f"the home is read-only, so new lists of tools are kept {where}")
    if not is_writable(inv.folder("data")):
        notes.append("logins cannot be stored or renewed here; do that outside the sandbox")
    if notes and (output := output_folder(inv)):
        notes.append(f"saved files go to {output} (MCPC_OUTPUT_DIR)")
    return notes


def installation_problems(cmd: CommandContext, daemon_state: str) -> list[str]:
    inv = cmd.inv
    config = cmd.config
    problems = [str(problem) for problem in config.problems]
    problems += [f"skipped {path}, which is not trusted\n  mcpc trust" for path in config.untrusted]
    if daemon_state == "hung":
        problems.append("the daemon does not answer\n  mcpc daemon restart")
    elif not cmd.no_daemon and not sandbox_obstacle(inv.env) and not daemon_folder(inv.env):
        problems.append(f"the daemon has no folder of ours with mode 0700: {' or '.join(daemon_folders(inv.env))}")
    problems += storage_problems(inv)
    first = find_program("mcpc", inv.env, inv.cwd)
    if first and os.path.realpath(first) != os.path.realpath(program_path()):
        with contextlib.suppress(OSError), open(first, "rb") as file:
            # Ours, or a launcher of ours as pip or the Windows installer writes it.
            if not re.search(rb"mcpc: use any MCP|from mcpc import main|mcpc\.pyz", file.read(4 * MIB)):
                problems.append(f"another program called mcpc comes first on PATH: {first}")
    return problems


def run_doctor(cmd: CommandContext, name: str = "") -> int:
    cmd.may_ask = False
    if name and name not in cmd.config.entries:
        cmd.session_key(name)
    reports: list[Json] = []
    cmd.inv.status("examining…")
    names = [name] if name else list(cmd.config.entries)
    fan_out(lambda each: diagnose(cmd, each), names, 4, reports.append)
    state = greet(cmd.inv.env, b"ping")[0]
    daemon = {"ready": "running", "other": "running, of another build", "hung": "hung"}.get(state, "not running")
    problems = installation_problems(cmd, state)
    lines = [line for report in reports for line in report_lines(report)]
    if not reports and not problems:
        lines.append("No servers are configured.\n")
    notes = sandbox_notes(cmd.inv, state)
    lines += [bold("daemon"), f": {daemon}\n", *(f"note: {note}\n" for note in notes)]
    lines += [red(f"problem: {problem}\n") for problem in problems]
    findings: Json = {"servers": reports, "daemon": daemon, "problems": problems}
    if notes:
        findings["notes"] = notes
    cmd.out.show(findings, lines)
    return int(bool(problems) or any(report["problems"] for report in reports))


# ---- Sessions and the daemon ---------------------------------------------------------------------


def describe_hidden_instance(record: InstanceRecord) -> Json:
    return {
        "server": record.server,
        "session": record.session or None,
        "type": (Lifetime.PERSISTENT if record.is_persistent else Lifetime.HYBRID).value,
        "state": "unreachable",
        "pid": record.pid,
        "project": record.project,
        "uptime": round(time.time() - record.started_at),
        "idle": None,
    }


def show_session_rows(command_context: CommandContext, rows: list[Json], empty_text: str) -> int:
    if not rows:
        return show_empty_list(command_context, "sessions", empty_text)
    columns = ("server", "session", "type", "state", "pid", "idle", "project")
    cells = [[column.upper() for column in columns]]
    for row in rows:
        shown = {**row, "idle": None if row["idle"] is None else f"{row['idle']}s"}
        cells.append([shown[column] or "-" for column in columns])
    return command_context.out.show(rows, table(cells))


def list_session_rows(command_context: CommandContext) -> list[Json]:
    """Describe this daemon's instances, and those of the daemons that the command cannot reach."""
    pool = command_context.pool
    rows = [instance.describe() for instance in pool.list_shared_instances()]
    return rows + [describe_hidden_instance(record) for record in pool.registry.list_hidden_records()]


def list_sessions(command_context: CommandContext) -> int:
    rows = list_session_rows(command_context)
    if command_context.access.is_restricted:
        rows = [row for row in rows if row["project"] == command_context.project(row["server"])]
    return show_session_rows(command_context, rows, "No sessions.")


def find_instances(command_context: CommandContext, target: str) -> list[Instance]:
    """Return a server's instances in this project under the command's session name, or the one that --pid names."""
    instances = [each for each in command_context.pool.list_shared_instances() if each.spec.name == target]
    if command_context.options.pid:
        return [instance for instance in instances if instance.pid == command_context.options.pid]
    scope = (command_context.project(target), command_context.session_name)
    instances = [instance for instance in instances if instance.key.scope[2:] == scope]
    entry = command_context.config.entries.get(target)
    of_entry = [instance for instance in instances if entry and instance.spec.source == entry.source.path]
    return of_entry or instances  # the entry may have been removed


def list_hidden_rows(command_context: CommandContext, target: str) -> list[Json]:
    records = [each for each in command_context.pool.registry.list_hidden_records() if each.server == target]
    if command_context.options.pid:
        records = [record for record in records if record.pid == command_context.options.pid]
    else:
        scope = (command_context.project(target), command_context.session_name)
        records = [record for record in records if (record.project, record.session) == scope]
    return [describe_hidden_instance(record) for record in records]


def describe_missing_session(command_context: CommandContext, target: str) -> str:
    if command_context.options.pid:
        return f"{target} has no instance with process id {command_context.options.pid}."
    project = command_context.session_key(target).project  # an unknown name is an error
    keys = [each.key for each in command_context.pool.list_shared_instances() if each.spec.name == target]
    names = sorted(key.name for key in keys if key.name and key.project == project)
    if names and not command_context.session_name:
        return f"{target} has only named sessions here; add --session {' or '.join(names)}"
    return f"{target} has no session here."


def show_session(command_context: CommandContext, target: str) -> int:
    rows = [instance.describe() for instance in find_instances(command_context, target)]
    rows += list_hidden_rows(command_context, target)
    return show_session_rows(command_context, rows, "" if rows else describe_missing_session(command_context, target))


def clean_up_sessions(command_context: CommandContext) -> int:
    pool = command_context.pool
    ended = [
        each for each in pool.list_shared_instances() if not (each.refresh() or each.is_running() or each.is_busy())
    ]
    pool.terminate(ended, "it was not running")
    return command_context.out.show({"removed": len(ended)}, [f"Removed {plural(len(ended), 'dead session')}.\n"])


def require_daemon_for_session(command_context: CommandContext) -> None:
    if not command_context.daemon:
        raise needs_daemon(command_context, "a session keeps its server running", "a plain call needs none")


def start_instance(command_context: CommandContext, target: str, purpose: Purpose) -> Instance:
    """Start the instance that serves `purpose` unless it is running, and record the caller as its user."""
    with command_context.use(target, purpose) as broker:
        broker.tools()
        instance = broker.instance
        if channel := instance.refresh():
            instance.record_use(channel, command_context.user, is_write=False)
        if command_context.is_agent:
            instance.claim_browser(command_context.user)
        return instance


def make_persistent(command_context: CommandContext, target: str) -> Instance:
    require_daemon_for_session(command_context)
    if not command_context.session_key(target).is_shareable:
        command_context.adopt(command_context.spec(target), Lifetime.PERSISTENT)
    instance = start_instance(command_context, target, Purpose.ACCEPT)
    instance.apply_key(instance.key._replace(lifetime=Lifetime.PERSISTENT))
    if channel := instance.refresh():
        instance.record_use(channel, command_context.user, is_write=False)
    command_context.pool.registry.set_pinned(instance.key, True)
    return instance


def start_session(command_context: CommandContext, target: str) -> int:
    if not command_context.session_name:
        has_used = any(command_context.user in each.state.users for each in find_instances(command_context, target))
        subject = f"session start without --session NAME for server '{target}', which you have not used"
        command_context.access.check_ownership(has_used, subject)
    return show_session_rows(command_context, [make_persistent(command_context, target).describe()], "")


def acknowledge_lost_state(command_context: CommandContext, key: SessionKey) -> None:
    request = SessionRequest(key, command_context.user, command_context.is_agent)
    InstanceSelector(command_context.pool, request, Reporter()).acknowledge_unavailable_state()


def terminate_instances(command_context: CommandContext, instances: list[Instance], reason: str) -> list[Instance]:
    """Terminate those of `instances` that hold the caller's state, else those it has used, else all. Return them."""
    with_state = [instance for instance in instances if command_context.user in instance.state.state_users]
    used = [instance for instance in instances if command_context.user in instance.state.users]
    instances = with_state or used or instances
    require_own_instances(command_context, instances)
    command_context.pool.terminate(instances, reason)
    for instance in instances:
        acknowledge_lost_state(command_context, instance.key)
    return instances


def stop_session(command_context: CommandContext, target: str) -> int:
    instances = find_instances(command_context, target)
    if not instances and list_hidden_rows(command_context, target):
        hint = "run the command outside any sandbox, and with the mcpc that started the server"
        raise Unreachable(f"server '{target}' runs in a daemon that this command cannot reach", fix=hint)
    stopped = terminate_instances(command_context, instances, "it was stopped by mcpc session stop")
    keys = [instance.key for instance in stopped]
    if not (stopped or command_context.options.pid):
        keys = [command_context.session_key(target)]
        acknowledge_lost_state(command_context, keys[0])
    for key in keys:
        command_context.pool.registry.set_pinned(key, False)
    text = f"Stopped {target}." if stopped else describe_missing_session(command_context, target)
    return command_context.out.show({"server": target, "stopped": len(stopped)}, [text, "\n"])


def restart_session(command_context: CommandContext, target: str) -> int:
    require_daemon_for_session(command_context)
    key = command_context.session_key(target)
    request = SessionRequest(key, command_context.user, command_context.is_agent)
    statuses = {instance: instance.inspect(request) for instance in find_instances(command_context, target)}
    # Prefer the instances that a call would use or be rejected for. A script may have others, for other variables.
    selecting = (SessionAction.USE, SessionAction.REJECT)
    selected = [each for each, status in statuses.items() if decide_session_action(status, request) in selecting]
    terminate_instances(command_context, selected or list(statuses), "it was restarted by mcpc session restart")
    acknowledge_lost_state(command_context, key)
    instance = start_instance(command_context, target, Purpose.RESTART)
    rows = [instance.describe()] if key.is_shareable else []
    return show_session_rows(command_context, rows, f"{target} is stateless, so it has no session to restart.")


def auto_start(cmd: CommandContext) -> None:
    def start(name: str) -> None:
        with contextlib.suppress(ConfigError):
            if cmd.config.fields(cmd.config.entries[name]).get("session.autoStart"):
                try:
                    if cmd.session_key(name).is_shareable:
                        with cmd.use(name, Purpose.LIST) as broker:
                            broker.server.fetch_catalog(broker.ctx._replace(login=None))
                except McpcError as error:
                    cmd.inv.note(str(error))

    fan_out(start, cmd.config.enabled(), 8, ignore)
    cmd.close()


def daemon_status(cmd: CommandContext, daemon: Daemon) -> int:
    status = {
        "running": True,
        "pid": os.getpid(),
        "version": __version__,
        "uptime": round(time.time() - daemon.started),
        "sessions": len(daemon.pool.list_shared_instances()),
        "commands": daemon.commands,
        "folder": daemon.folder,
    }
    text = "The daemon is running: process {pid}, up {uptime} s, sessions: {sessions}.\n"
    return cmd.out.show(status, [text.format(**status)])


def daemon_logs(cmd: CommandContext) -> int:
    lines: list[str] = []
    for folder, name in itertools.product(reversed(list_daemon_directories(cmd.inv.env)), ("log.old", "log")):
        with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as file:
            if is_private(folder):
                lines += file.read().decode(errors="replace").splitlines()
    lines = lines[-(cmd.options.tail or 50) :]
    return cmd.out.show(lines, (line + "\n" for line in lines))


# ---- Serving commands ----------------------------------------------------------------------------


def run_serve(cmd: CommandContext, folder: str = "") -> int:
    inv = cmd.inv
    folder = folder or inv.env.get("ALLOWED_DIR", "")
    if not folder:
        raise UsageError("serve needs the folder that it may work in", fix="mcpc serve DIR, or set ALLOWED_DIR")
    rules = CommandRules(inv.path(folder), inv.env)
    inv.caller.enter(rules.folder)  # /proc/self/cwd must mean to us what it means to a command
    if inv.interactive:
        inv.note("waiting for an MCP client on stdin; to try it: mcpc connect mcpc serve DIR")
    CommandServer(rules, inv).run()
    return 0


# ==================================================================================================
# 23. Prompt
# ==================================================================================================

# The usage, the summary, and the ordinary command that does the work, if one does.
PROMPT_COMMANDS: dict[str, tuple[str, str, Callable[..., int] | None]] = {
    "list": ("", "the tools' signatures", run_list_tools),
    "tool-details": ("NAME", "all about one tool", run_info),
    "call": ("TOOL [ARGS]", "call a tool; the word call can be left out", run_call),
    "resources": ("", "resources and templates", run_list_resources),
    "read": ("URI [ARGS]", "read a resource; ARGS fill a template", run_read),
    "prompts": ("", "the server's prompts", run_list_prompts),
    "prompt": ("NAME [ARGS]", "get a prompt", run_prompt),
    "notifications": ("[INTERVAL] [COUNT]", "show notifications as they come", None),
    "status": ("", "the server and the connection", run_info),
    "help": ("[NAME]", "this list, or all about one tool", run_info),
    "quit": ("", "leave, as Ctrl-D does", None),
}
_ABOUT_A_TOOL = ("call", "tool-details", "help")
_PROMPT_ALIASES = {
    "/tools": "list",
    "/t": "list",
    "/h": "help",
    "/q": "quit",
    "exit": "quit",
    "/exit": "quit",
    "?": "help",
}


def split_prompt_line(line: str) -> list[str]:
    """Words as in a shell, except that a JSON object or array needs no quotes around it."""
    # A quoted string, to be passed over; or where JSON begins: { or [ after =, or { at the start of a word.
    pattern = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|(?P<json>(?<==)[{[]|(?<!\S)\{)""")
    reader = Json5Reader(line, "arguments")
    pieces = []
    done = 0
    at = 0
    while found := pattern.search(line, at):
        at = found.end()
        if found["json"]:
            try:
                at = reader.end_of_value(found.start())
            except UsageError:
                if line[found.start() - 1] != "=":
                    raise
                continue  # text that merely begins like JSON
            pieces += [line[done : found.start()], shlex.quote(line[found.start() : at])]
            done = at
    return split_words("".join(pieces) + line[done:], strict=True)


def argument_completions(tool: Tool, given: Sequence[str], word: str) -> list[str]:
    """The keys that are not given yet or, after a key and =, its values."""
    properties = tool.schema.parameters()
    key, equals, _ = word.partition("=")
    if equals:
        choices = tool.schema.choices(properties.get(key))
        return [f"{key}={as_text(choice) or to_json(choice)}" for choice in choices]
    used = {each.partition("=")[0] for each in given}
    return [f"{name}=" for name in properties if name not in used]


def tool_completions(
    tools: Mapping[str, Tool], given: Sequence[str], word: str, takes_arguments: bool
) -> Iterable[str]:
    """What may follow where a tool is expected, in a shell and at the prompt: its name, then its arguments."""
    if not given:
        return tools
    if takes_arguments and given[0] in tools:
        return argument_completions(tools[given[0]], given[1:], word)
    return []


class PromptCompleter:
    """What Tab offers at the prompt. It asks the server, and gives up within three seconds."""

    def __init__(self, cmd: CommandContext, target: str) -> None:
        self._cmd = cmd
        self._target = target

    def __call__(self, line: str) -> list[str]:
        *before, word = line.lstrip().split(" ")
        try:
            choices = self._choices([x for x in before if x], word)
        except (McpcError, KeyboardInterrupt):
            return []
        fitting = sorted({x for x in choices if x.startswith(word) and x.isprintable()})
        return [self._as_typed(choice) for choice in fitting]

    def _as_typed(self, choice: str) -> str:
        if choice.endswith(("=", "/")):  # more is to follow
            return choice
        return f"{shlex.quote(choice)} " if " " in choice else f"{choice} "

    def _choices(self, before: list[str], word: str) -> Iterable[str]:
        if not before and word.startswith("/"):
            return [f"/{name}" for name in (*PROMPT_COMMANDS, "tools")]
        server = self._cmd.get_instance(self._target).server
        ctx = Context(threading.Event(), 2, time.monotonic() + 3)
        if not server.connection.live_channel():
            return [] if before else PROMPT_COMMANDS
        command = before[0].removeprefix("/") if before else ""
        given = before[1:]
        if command == "read":
            return self._resource_choices(server, ctx, given, word)
        if command == "prompt":
            return self._prompt_choices(server, ctx, given, word)
        catalog = server.known_catalog() or server.fetch_catalog(ctx)
        tools = catalog.allowed_by(self._cmd.access, self._cmd.session_key(self._target).spec.policy).tools
        if not before:
            return [*PROMPT_COMMANDS, *tools]
        if command not in PROMPT_COMMANDS:  # the word call can be left out
            command = "call"
            given = before
        return tool_completions(tools, given, word, command == "call") if command in _ABOUT_A_TOOL else []

    def _resource_choices(self, server: Server, ctx: Context, given: list[str], word: str) -> Iterable[str]:
        if not given:
            return map(resource_uri, server.resources(ctx) + server.templates(ctx))
        if "=" in word:
            return self._server_choices(server, ctx, {"type": "ref/resource", "uri": given[0]}, given[1:], word)
        return [f"{name}=" for name in re.findall(r"[{,][+#./;?&]?(\w+)", given[0])]

    def _prompt_choices(self, server: Server, ctx: Context, given: list[str], word: str) -> Iterable[str]:
        if given and "=" in word:
            return self._server_choices(server, ctx, {"type": "ref/prompt", "name": given[0]}, given[1:], word)
        prompts = {prompt.name: prompt for prompt in map(Tool.of_prompt, server.prompts(ctx))}
        return tool_completions(prompts, given, word, takes_arguments=True)

    def _server_choices(self, server: Server, ctx: Context, reference: Json, given: list[str], word: str) -> list[str]:
        if not server.connect(ctx).offers("completions"):
            return []
        key, _, start = word.partition("=")
        known = dict(each.split("=", 1) for each in given if "=" in each)
        params = {"ref": reference, "argument": {"name": key, "value": start}, "context": {"arguments": known}}
        values = dig(server.fetch("completion/complete", params, ctx), "completion", "values")
        return [f"{key}={value}" for value in as_list(values)]


class NotificationStream:
    """The prompt's command `notifications [INTERVAL] [COUNT]`. With numbers, it has a demo server send some."""

    def __init__(self, cmd: CommandContext, target: str, words: list[str], is_typed: bool) -> None:
        if not all(word.isdecimal() for word in words):
            raise UsageError("usage: notifications [INTERVAL] [COUNT], both whole numbers")
        self._cmd = cmd
        self._target = target
        self._is_typed = is_typed
        self._numbers = dict(zip(("interval", "count"), map(int, words)))
        self._connection = cmd.get_instance(target).connection
        self._tool = cmd.catalog(target).tools.get("start-notification-stream") if words else None
        self._inbox = Backlog()
        self._wanted = math.inf
        self._caller: threading.Thread | None = None  # of that tool
        self._failure: BaseException | None = None
        self._heard = 0
        self._heard_at = time.monotonic()

    def run(self, earlier: Iterable[Json]) -> int:
        for message in earlier:  # without the mark of the subscription that brought it
            self._inbox.put({**message, "params": bare_params(message)})
        if self._numbers.get("count"):
            self._wanted = self._numbers["count"] + len(self._inbox)
        try:
            follow(self._cmd, self._target, (), self._inbox, self._is_done)
        except KeyboardInterrupt:
            self._cmd.inv.cancel.set()
            raise
        finally:
            if self._caller:
                self._caller.join(2)
        if self._failure:
            raise self._failure
        return 0

    def _call(self, tool: Tool) -> None:
        try:
            with self._cmd.use(self._target) as broker:
                broker.ctx = broker.ctx._replace(log=ignore)
                result = broker.call(tool.name, lambda tool: self._numbers, check=False)
            if result.get("isError"):
                self._cmd.out.result(result)
                raise ServerError("the stream did not start")
        except BaseException as error:
            self._failure = error

    def _is_done(self, shown: int) -> bool:
        if self._tool and not self._caller and self._inbox.put in self._connection.listeners:
            self._caller = spawn(self._call, self._tool)
        if shown != self._heard or (self._caller and self._caller.is_alive()):
            self._heard = shown
            self._heard_at = time.monotonic()
        pause = self._cmd.timers.stdin + self._numbers.get("interval", 0) / 1000
        has_run_dry = not self._is_typed and time.monotonic() - self._heard_at > pause  # a script has no Ctrl-C
        return bool(self._failure) or shown >= self._wanted or has_run_dry


class Prompt:
    """The interactive prompt. Each line runs one of the ordinary commands."""

    def __init__(self, cmd: CommandContext, target: str) -> None:
        self._cmd = cmd
        self._inv = cmd.inv
        self._target = target
        self._is_typed = cmd.inv.terminals[0] and cmd.inv.terminals[1]
        self._backlog: collections.deque[Json] = collections.deque(maxlen=100)
        self._listening = contextlib.ExitStack()
        cmd.at_prompt = True
        cmd.is_bulk = True
        cmd.inv.complete = PromptCompleter(cmd, target)

    def run(self) -> int:
        cmd = self._cmd
        inv = self._inv
        failures = 0
        has_run = False
        inv.exit_if_closed = 1  # the lines that follow are not run
        with self._listening:
            self._listen()
            with cmd.use(self._target, Purpose.LIST) as broker:
                about = server_title(broker.server.connect(broker.ctx).info["serverInfo"], 60)
            if self._is_typed:
                inv.write((bold(f"Connected to {about or self._target}"), "\n\n"))
                self._run_line("list")
                inv.write((dim("\nTOOL key=value calls a tool. Tab completes, help lists, Ctrl-D leaves."), "\n"))
            self._backlog.clear()
            for line in self._lines():
                code = self._run_line(line)
                if code is None:
                    break
                failures = failures or code
                has_run |= inv.may_have_run
        if has_run and failures in (2, 3, 4):  # which would say that nothing ran
            failures = 1
        return 0 if self._is_typed else failures

    def _listen(self) -> None:
        """Keep the notifications that come between lines, from whichever session is ours now."""
        connection = self._cmd.get_instance(self._target).connection
        if self._backlog.append not in connection.listeners:
            self._listening.enter_context(connection.listening(self._backlog.append))

    def _lines(self) -> Iterator[str]:
        inv = self._inv
        if not self._is_typed:
            yield from (x.decode("utf-8-sig", "surrogateescape") for x in read_lines(lambda: inv.caller.read()))
            return
        history = inv.folder("state", "history")
        if not os.path.exists(history):
            with contextlib.suppress(OSError):
                write_atomically(history, b"", durable=False)
        spec = self._cmd.session_key(self._target).spec
        label = ""
        if spec.source or not spec.argv:
            label = re.sub(r"^\w+://|[/?].*|[^\w.:-]", "", spec.name)  # less any scheme, path and odd characters
        prompt = f"{label[:24] or 'mcp'}> "
        while (line := inv.caller.edit(prompt, history)) is not None:
            yield line

    def _run_line(self, line: str) -> int | None:
        """The line's exit code, or None to leave."""
        self._inv.cancel.clear()
        self._inv.may_have_run = False
        self._cmd.reload()
        try:
            if not line.strip() or line.lstrip().startswith("#"):
                return 0
            first, *rest = split_prompt_line(line)
            name = _PROMPT_ALIASES.get(first) or first.removeprefix("/")
            if name not in PROMPT_COMMANDS:
                if first.startswith("/"):
                    raise UsageError(f"unknown command {first}{suggest(name, PROMPT_COMMANDS)}", fix="type help")
                name = "read" if "://" in first else "call"
                rest = [first, *rest]
            usage = PROMPT_COMMANDS[name][0]
            if not fits_usage(usage, rest):
                raise UsageError(f"usage: {name} {usage}")
            return None if name == "quit" else self._dispatch(name, rest)
        except KeyboardInterrupt:
            if not self._is_typed:
                raise
            self._inv.cancel.clear()
            self._inv.write(("\n",), 2)
            return INTERRUPTED_EXIT_CODE
        except Exception as error:
            if isinstance(error, UnknownName):
                error.fix = "list shows the tools, and help the commands"
            return report(self._inv, error, self._cmd.out.as_json, self._cmd.options.trace, self._cmd.daemon)
        finally:
            self._inv.status("")

    def _dispatch(self, name: str, words: list[str]) -> int:
        if name == "help" and set(words) <= set(PROMPT_COMMANDS):
            self._inv.write(table([(f"{x} {usage}", about) for x, (usage, about, _) in PROMPT_COMMANDS.items()]))
            self._inv.say("ARGS are key=value words or one JSON object. A leading / is optional.")
            return 0
        self._listen()
        run = PROMPT_COMMANDS[name][2]
        return run(self._cmd, self._target, *words) if run else self._notifications(words)

    def _notifications(self, words: list[str]) -> int:
        stream = NotificationStream(self._cmd, self._target, words, self._is_typed)
        try:
            return stream.run(list(self._backlog))
        finally:
            self._backlog.clear()


def connect_target(cmd: CommandContext, words: Sequence[str]) -> str:
    """The word by which the command knows the server that `connect` means."""
    inv = cmd.inv
    if words:
        word = words[0]
    else:
        word = inv.env.get("MCP_SERVER_URL") or "http://localhost:3000/mcp"
    is_named = word in cmd.config.entries or cmd.config.untrusted_file(word)
    if len(words) > 1:
        flag_follows_server = words[1].startswith("-") and (is_named or looks_like_address(word, or_domain=False))
        if flag_follows_server and not find_program(word, inv.env, inv.cwd):
            raise UsageError(
                "the flags of connect come before the server", fix=f"mcpc connect FLAGS {shlex.quote(word)}"
            )
        return cmd.adopt(command_spec(words, inv))
    if not is_named and not looks_like_address(word, or_domain=False):
        argv = split_command(word, inv)
        if argv and (len(argv) > 1 or find_program(expand_home(argv[0], inv.env), inv.env, inv.cwd)):
            return cmd.adopt(command_spec(argv, inv))
    cmd.session_key(word)
    return word


def run_connect(cmd: CommandContext, *words: str) -> int:
    return Prompt(cmd, connect_target(cmd, words)).run()


def attach_session(cmd: CommandContext, target: str) -> int:
    if not cmd.session_key(target).is_shareable:
        make_persistent(cmd, target)
    return Prompt(cmd, target).run()


# ==================================================================================================
# 24. Main
# ==================================================================================================

# ---- Help, skills and completion -----------------------------------------------------------------

_CALLING = """\
Signatures: key? is optional, a key with no type is a string, [ro] only reads, … is in info.
Arguments get their types from the schema, and are checked before sending:
  n=3 text='two words' tags=a tags=b opts.deep=1 items:='[{a:1}]' body@=FILE rows:=@FILE.json
For long text use body@=- with a heredoc. Or give one JSON object; {} is no arguments. Make paths absolute.
Output is the tool's text, and an image's saved path. --json prints the whole result.
--max-bytes N saves a long one and prints its head and shape.
Servers stay warm, and a browser keeps its page. --session NAME gives you your own.
Exit codes: 1 the tool failed. 2 bad usage, 3 unreachable, 4 login needed: nothing ran.
5 it may have run: check before you repeat it. After 6 or 7 the call is still open, so never repeat it:
6 it asks a question: put that to the user, then mcpc answer ID key=value|accept|decline
7 still running after 90 s: mcpc wait ID (or mcpc cancel ID)
--detach prints the ID at once. -t SECONDS cancels a call after that much silence.
`mcpc login` and `mcpc trust` are for the user to run, never you.
"""
AGENT_GUIDE = f"""\
mcpc calls MCP servers from the shell. Find a tool, then call it:
  mcpc search WORDS          the 5 best tools for a task, with signatures
  mcpc list-tools SERVER     all its signatures
  mcpc info SERVER TOOL      all about it; add a KEY for one parameter
  mcpc call SERVER TOOL key=value ...
{_CALLING}\
Also: list-resources SERVER, read SERVER URI, list-prompts SERVER, prompt SERVER NAME, calls,
batch (JSON lines of {{"server","tool","arguments"}} on stdin; --failures, --text).
"""
_GUARD_ADVICE = "Put {flag} first, with no pipe, heredoc or &&, which bring back the sandbox.\n"
_ARGUMENTS = """\
TARGET is a configured name, a URL or host:port.
ARGS is key=value words, one JSON object, or - to read either from stdin;
key:=JSON is raw JSON, key@=FILE a file's text, key:=@FILE its JSON; - is stdin.
"""
_EXAMPLES = """
Examples:
  mcpc add files -- npx -y @modelcontextprotocol/server-filesystem "$PWD"
  mcpc search read a text file
  mcpc call files read_text_file path=README.md head=5
  mcpc localhost:3000
  mcpc run "mcpc serve ." run_command command=ls --text

Exit codes: 0 done, 1 the server reported an error, 2 bad usage, 3 unreachable,
4 login needed, 5 outcome unknown, 6 input needed, 7 still running,
130 interrupted.
"""
_COMPLETION_SCRIPTS = {
    "bash": """\
_mcpc() {
    local line=${COMP_LINE:0:COMP_POINT} choice
    local word=${line##* }
    local stem=${word%"${word##*[=:]}"}  # bash replaces only what follows = or :
    COMPREPLY=()
    while IFS= read -r choice; do
        [[ $choice == *= ]] || choice+=' '
        COMPREPLY+=("${choice#"$stem"}")
    done < <("$1" _complete -- "$line" 2>/dev/null </dev/null)
    (( ${#COMPREPLY[@]} )) || compopt +o nospace 2>/dev/null
}
complete -o nospace -o default -F _mcpc mcpc
""",
    "zsh": """\
#compdef mcpc
_mcpc() {
    local -a choices
    choices=(${(f)"$($words[1] _complete -- "${words[1,CURRENT-1]} $PREFIX" 2>/dev/null </dev/null)"})
    (( $#choices )) || { compset -P 1 '*='; _files; return }
    compadd -S '' -- ${(M)choices:#*=}
    compadd -- ${choices:#*=}
}
if [[ $funcstack[1] == _mcpc ]]; then _mcpc "$@"; else compdef _mcpc mcpc; fi
""",
}


def guide(access: AccessPolicy, text: str = AGENT_GUIDE) -> str:
    if not access.is_restricted:
        return text
    text = access.add_flag_to_commands(text).replace("For long text use body@=- with a heredoc. ", "")
    return text + _GUARD_ADVICE.format(flag=access.flag)


def run_agent_help(cmd: CommandContext) -> int:
    """The guide and then the overview. A config that fails still leaves the agent the guide."""
    cmd.inv.write([guide(cmd.access), "\n"])
    cmd.out.as_json = False
    try:
        run_overview(cmd)
    except UsageError as error:
        cmd.inv.note(str(error))
    return 0


def skill_lines(name: str, description: str, body: Iterable[str]) -> Iterator[str]:
    """A SKILL.md, as the Agent Skills format has it. A JSON string is a YAML string too."""
    # Readers split at ---, and some refuse tags.
    description = re.sub(r"-{3,}|[<>\ufffe\uffff\ud800-\udfff]", " ", escape_controls(description))
    yield f"---\nname: {name}\ndescription: {_encode_plain(one_line(description, 1000))}\n---\n\n"
    yield from body


def fenced(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}text\n{text.rstrip()}\n{fence}\n"


def server_skill(cmd: CommandContext, target: str) -> tuple[str, str, list[str]]:
    spec = cmd.session_key(target).spec
    if not spec.source:
        raise UsageError("a skill is for a configured server", fix="mcpc add NAME URL")
    catalog = cmd.catalog(target)
    name_parts = re.findall(r"[a-z0-9]+", target.lower()) or [digest(target)[:8]]
    name = "-".join(["mcpc", *name_parts])[:64].rstrip("-")
    purpose = one_line(spec.description or catalog.purpose, 300).rstrip(".")
    covers = " ".join(catalog.tools)
    if len(covers) + len(purpose) > 850:
        covers = ", ".join(catalog.topics)
    sentence = f"{purpose}. " if purpose else ""
    description = f"Call the {target} MCP server from the shell. {sentence}Use it for: {covers}"
    size = max(250, min(MAX_LINE, 40_000 // max(1, len(catalog.tools))))
    signatures = "".join(tool.line(size, 120) + "\n" for tool in catalog.tools.values())
    usage = f"{spec.command('call')} TOOL key=value ...\n{spec.command('info')} TOOL [KEY]   # for more on a tool\n"
    paragraph = f"{purpose}.\n\n" if purpose else ""
    body = [f"# {one_line(target)}\n\n", paragraph, fenced(guide(cmd.access, usage + _CALLING))]
    body += ["\n## Tools\n\n", fenced(signatures)]
    if instructions := as_text(catalog.about.get("instructions")):
        body += ["\n## What the server says of itself\n\n", fenced(clip(instructions, 8000))]
    return name, description, body


def run_skill(cmd: CommandContext, target: str = "") -> int:
    name = "mcpc"
    description = "Find and call the tools of MCP servers from the shell. "
    description += "Use it when a task needs an outside service, a database or a browser."
    program = f"mcpc {cmd.access.flag}".rstrip()
    overview = f"`{program}` alone lists the servers and their tools.\n\n"
    body = ["# mcpc\n\n", overview, fenced(guide(cmd.access))]
    if target:
        name, description, body = server_skill(cmd, target)
    cmd.inv.write(map(escape_controls, skill_lines(name, description, body)))
    cmd.inv.note(f"save this as {name}/SKILL.md in a folder of skills")
    return 0


def flag_lines(command: str) -> Iterator[str]:
    if command:
        chosen = [flag for flag in FLAGS if command in flag.commands.split()]
    else:
        chosen = [flag for flag in FLAGS if not flag.commands]
    return table([(f"{', '.join(x.names.split())} {x.value}", x.help) for x in chosen])


def run_help(cmd: CommandContext, name: str = "") -> int:
    def synopsis(name: str) -> str:
        return " ".join(filter(None, ("mcpc", _NAMELESS.get(name, name), COMMANDS[name].usage)))

    name = COMMAND_WORDS.get(name, name)
    if name in COMMANDS and name not in ("overview", "help"):
        lines = [f"{synopsis(name)}\n  {COMMANDS[name].summary}\n\n", *(f"  {x}" for x in flag_lines(name))]
        if "ARGS" in COMMANDS[name].usage:
            lines.append(_ARGUMENTS)
        lines.append("mcpc --help lists the flags that every command takes.\n")
    else:
        lines = ["mcpc: use any MCP server from a shell\n\n"]
        for each, command in COMMANDS.items():
            if command.summary:
                shown = synopsis(each)
                about = wrapped(command.summary, 81, " " * 38, " " * 38)
                lines.append(f"  {shown}\n{about}\n" if len(shown) > 34 else f"  {shown:<36}{about.lstrip()}\n")
        lines += [bold("\nFlags, before or after the command:\n"), *(f"  {x}" for x in flag_lines(""))]
        lines += ["\n", _ARGUMENTS, _EXAMPLES]
    cmd.inv.write(lines)
    return 0


def flag_choices(command: str) -> list[str]:
    return [name for name, flag in _FLAGS_BY_NAME.items() if flag.is_for(command)]


def shell_choices(cmd: CommandContext, words: list[str], word: str) -> Iterable[str]:
    """What may come next on a command line, from the config and the cache alone."""
    if word.startswith("-"):
        return flag_choices(words[0] if words else "")
    if not words:
        return [*public(COMMAND_WORDS), *cmd.config.enabled()]
    name, given = named_command(words)
    command = COMMANDS[name]
    if name == "import":
        return APPS
    if command.actions and not given:
        return public(command.actions)
    takes_server = "TARGET" in command.usage or name in ("remove", "doctor", "session", "skill")
    server_position = 1 if command.actions else 0
    if takes_server and len(given) == server_position:
        return cmd.config.enabled()
    if name in ("call", "info", "target") and given[0] in cmd.config.entries:
        return tool_completions(cached_tools(cmd, given[0]), given[1:], word, name != "info")
    return []


def public(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("_")]


def cached_tools(cmd: CommandContext, target: str) -> Mapping[str, Tool]:
    spec = cmd.session_key(target).spec
    listing = cmd.pool.catalogs.get(spec)
    return listing.catalog.allowed_by(cmd.access, spec.policy).tools if listing else {}


def run_complete(cmd: CommandContext, line: str) -> int:
    cmd.may_ask = False
    before, _, word = line.rpartition(" ")
    with contextlib.suppress(UsageError):
        cmd.options, words = parse_line(split_words(before)[1:])
        cmd.session_name = cmd.options.session or cmd.session_name
        for choice in shell_choices(cmd, words, word):
            if choice.startswith(word) and re.fullmatch(r"[\w./:=@+,-]+", choice):  # safe unquoted
                cmd.inv.say(choice)
    return 0


def run_completion(cmd: CommandContext, shell: str) -> int:
    cmd.inv.write([_COMPLETION_SCRIPTS[shell]])
    return 0


def run_version(cmd: CommandContext) -> int:
    return cmd.out.show({"version": __version__}, [f"mcpc {__version__}\n"])


# ---- Packing -------------------------------------------------------------------------------------

# The installed file begins with a line that runs its second line, and that line runs bytecode straight from the file.
# It so avoids `runpy` and `zipimport`, and an upgrade cannot change the file under it. macOS splits at spaces.
_FIRST_LINE = "#!{python} -IScf=open(__import__('sys').argv[1],'rb');next(f);exec(next(f))\n"
_SECOND_LINE = (
    "import sys, marshal, _frozen_importlib_external as own; del sys.argv[0]; __file__ = sys.argv[0]; "
    "own.MAGIC_NUMBER == {magic!r} or __import__('os').execv(sys.executable, [sys.executable, '-IS', *sys.argv]); "
    "PROGRAM_FD = f.fileno(); exec(marshal.loads(f.read({relay_size})))\n"
)
# These follow the relay, for a command that the daemon has not taken. The archive is to hold mcpc.pyc at OFFSET.
_FROM_FILE = """
f.seek({offset})
module = sys.modules["mcpc"] = type(sys)("mcpc")
vars(module).update(__file__=__file__, BUILD=BUILD, INSTALL_ID=INSTALL_ID, _caller=_caller)
exec(marshal.loads(f.read({size})), vars(module))
f.close()
module.main()
"""
_FROM_ARCHIVE = """
try:
    import mcpc
except Exception:  # as when an upgrade has just replaced the archive
    _caller.restart_if_replaced()
    raise
mcpc.main(_caller)
"""


def stable_python() -> str:
    """This Python, outside any venv, by a path that survives its upgrade. Homebrew's real one names the version."""
    python = getattr(sys, "_base_executable", sys.executable)
    linked = re.sub(r"/Cellar/([^/]+)/[^/]+/", r"/opt/\1/", python)
    return linked if os.path.exists(linked) else python


def longest_first_line() -> int:
    """As much of it as the kernel is certain to read."""
    if sys.platform == "linux":
        release = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
        return 250 if release >= [5, 1] else 120
    return 250 if sys.platform == "darwin" else 120


def compiled(source: bytes, name: str) -> bytes:
    """Bytecode that does not import `__future__`, which alone would cost a twentieth of a start."""
    import __future__

    source = source.replace(b"\nfrom __future__ import annotations\n", b"\n\n", 1)
    return marshal.dumps(compile(source, name, "exec", __future__.annotations.compiler_flag, dont_inherit=True))


def zipped(head: bytes, members: Mapping[str, bytes]) -> bytes:
    import io
    import zipfile

    archive = io.BytesIO(head)
    with zipfile.ZipFile(archive, "a") as target:
        for name, content in members.items():
            info = zipfile.ZipInfo(name)
            info.create_system = 3  # the same bytes on every system
            target.writestr(info, content)
    return archive.getvalue()


def fast_head(first_line: str, relay_source: bytes, whole: bytes) -> bytes:
    """All that stands before the archive, whose first member is mcpc.pyc."""
    import importlib.util

    def head(offset: int) -> bytes:
        code = compiled(relay_source + _FROM_FILE.format(offset=offset, size=len(whole)).encode(), "__main__.py")
        second_line = _SECOND_LINE.format(magic=importlib.util.MAGIC_NUMBER, relay_size=len(code))
        return os.fsencode(first_line) + second_line.encode() + code

    size = len(head(1 << 30)) + 256  # the offset is part of what it is the size of
    zip_header = 30 + len("mcpc.pyc")
    pyc_header = 16
    return head(size + zip_header + pyc_header).ljust(size, b"\0")


def build_zipapp(source: bytes, is_portable: bool, is_plain: bool) -> bytes:
    """Its `__main__` is the relay alone, so a warm call loads nothing else."""
    import importlib.util

    relay_source = re.split(rb"# =+\n# 2\. ", source, maxsplit=1)[0]
    sources = {"mcpc": source, "__main__": relay_source + _FROM_ARCHIVE.encode()}
    members = {f"{name}.py": text for name, text in sources.items()}
    if is_portable:
        return zipped(b"#!/usr/bin/env python3\n", members)
    bytecode = {}
    for name, text in sources.items():  # the flag 1 says that the source need not be checked
        header = importlib.util.MAGIC_NUMBER + b"\1\0\0\0" + importlib.util.source_hash(text)
        bytecode[f"{name}.pyc"] = header + compiled(text, f"{name}.py")
    python = stable_python()
    first_line = _FIRST_LINE.format(python=python)
    has_space = re.search(r"\s", python)
    may_start_fast = sys.platform in ("linux", "darwin") and not (is_plain or has_space)
    if may_start_fast and len(os.fsencode(first_line)) <= longest_first_line():
        head = fast_head(first_line, relay_source, bytecode["mcpc.pyc"][16:])
    elif not has_space and len(os.fsencode(python)) < 110:
        head = os.fsencode(f"#!{python} -IS\n")
    else:
        head = os.fsencode(f'#!/bin/sh\nexec {shlex.quote(python)} -IS "$0" "$@"\n')
    return zipped(head, {**bytecode, **members})


def run_pack(cmd: CommandContext, destination: str) -> int:
    import zipfile

    path = program_path()
    with zipfile.ZipFile(path).open("mcpc.py") if zipfile.is_zipfile(path) else open(path, "rb") as file:
        source = file.read().replace(b"\r\n", b"\n")
    destination = os.path.join(cmd.inv.cwd, destination)
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    write_atomically(destination, build_zipapp(source, cmd.options.portable, cmd.options.plain), 0o755)
    return 0


# ---- Commands that need the others ---------------------------------------------------------------


def run_as_daemon(cmd: CommandContext) -> int:
    inv = cmd.inv
    folder = daemon_folder(inv.env)
    if not folder:
        raise Unreachable("the daemon has no folder that it can use", fix="mcpc doctor")
    if refuses_sockets(inv.env):
        raise Unreachable(f"the daemon cannot start, since {sandbox_obstacle(inv.env)}", fix=SANDBOX_REMEDY)
    daemon = Daemon(folder, inv.env, lambda invocation, host: execute(invocation, host, host.pool))
    if not cmd.options.foreground:
        return int(not daemon.run())
    daemon.is_pinned = True
    cmd.pool = daemon.pool
    daemon.echo = lambda line: cmd.out.show(line, (line, "\n"))
    if is_locked(folder) or not daemon.run(lambda: auto_start(cmd)):
        raise UsageError("a daemon is already running", fix="mcpc daemon stop")
    return 0


def stop_daemon_and_report(command_context: CommandContext) -> Json:
    was_running, cancelled_calls = stop_daemon(command_context.inv.env)
    if was_running:
        command_context.pool.registry.acknowledge_all_terminations(command_context.user)
    for call in cancelled_calls:
        subject = f"call {call['call']}" if call["call"] else "a running command's call"
        command_context.inv.note(f"cancelled {subject} of tool '{call['tool']}' on server '{call['server']}'")
    return {"running": False, "stopped": was_running, **without_blanks({"cancelled": cancelled_calls})}


def run_daemon(cmd: CommandContext, action: str) -> int:
    env = cmd.inv.env
    if cmd.daemon:  # the caller has passed it on
        if action != "status":
            cmd.daemon.is_pinned = True
            auto_start(cmd)
        return daemon_status(cmd, cmd.daemon)
    if action == "logs":
        return daemon_logs(cmd)
    if action == "status":
        return ask_daemon_for_status(cmd)
    if action in ("stop", "restart"):
        outcome = stop_daemon_and_report(cmd)
        if action == "stop":
            text = "Stopped the daemon.\n" if outcome["stopped"] else "The daemon is not running.\n"
            return cmd.out.show(outcome, [text])
    if action == "_run" or cmd.options.foreground:
        return run_as_daemon(cmd)
    link = greet(env)[1] or start_daemon(env, WaitBudget())
    if link:
        hand_over(cmd.local_caller(), link)
    if obstacle := sandbox_obstacle(env):
        raise Unreachable(f"the daemon cannot start, since {obstacle}", fix=SANDBOX_REMEDY)
    raise Unreachable("the daemon cannot start", fix="mcpc daemon start --foreground shows why")


def ask_daemon_for_status(cmd: CommandContext) -> int:
    for directory in list_daemon_directories(cmd.inv.env):
        state, link = greet_at(directory, "socket", b"run")
        if link:
            hand_over(cmd.local_caller(), link)
        if state in ("hung", "other"):
            break
    else:
        return cmd.out.show({"running": False}, ["The daemon is not running.\n"])
    trouble = "does not answer" if state == "hung" else "is of another build"
    text = f"The daemon is running but {trouble}. The next call replaces it.\n"
    pid = daemon_pid(directory)
    return cmd.out.show({"running": True, "pid": pid, "problem": trouble}, [text])


SESSION_ACTIONS: dict[str, Callable[..., int]] = {
    "list": list_sessions,
    "cleanup": clean_up_sessions,
    "status": show_session,
    "start": start_session,
    "stop": stop_session,
    "restart": restart_session,
    "attach": attach_session,
}


def run_session(cmd: CommandContext, action: str, *names: str) -> int:
    if cmd.options.pid and action != "stop":
        raise UsageError(f"--pid is not a flag of session {action}", fix="mcpc session stop SERVER --pid PID")
    return SESSION_ACTIONS[action](cmd, *names)


def run_add_and_warn(cmd: CommandContext, name: str, *words: str) -> int:
    code = run_add(cmd, name, *words)
    if name in COMMAND_WORDS:
        cmd.inv.note(f"{name} is also a command, so this server needs the long form: mcpc call {name} TOOL")
    return code


# ---- The table of commands, and main -------------------------------------------------------------


class RunsIn(enum.Enum):
    """The process in which a command runs."""

    CALLER = enum.auto()
    EITHER = enum.auto()  # the daemon, if one is running
    DAEMON = enum.auto()  # which is started for it, where one can be


def where_listing_runs(cmd: CommandContext, *words: str) -> RunsIn:
    """For a command about all servers."""
    with contextlib.suppress(UsageError):  # which the command itself reports
        if cmd.config.entries or cmd.session_name:
            return RunsIn.DAEMON
    return RunsIn.EITHER


def where_lookup_runs(cmd: CommandContext, target: str = "", *words: str) -> RunsIn:
    """For a command that only looks at one server, or at all."""
    if not target:
        return where_listing_runs(cmd)
    return RunsIn.DAEMON if cmd.session_key(target).is_shareable else RunsIn.CALLER


def where_call_runs(cmd: CommandContext, target: str, *words: str) -> RunsIn:
    """Whatever its server, since the call may have to wait in the daemon."""
    cmd.session_key(target)  # an unknown one is refused before a daemon is started
    return RunsIn.DAEMON


def where_target_runs(cmd: CommandContext, target: str, *words: str) -> RunsIn:
    return where_call_runs(cmd, target) if words else where_lookup_runs(cmd, target)


def where_open_call_runs(cmd: CommandContext, call_id: str, *words: str) -> RunsIn:
    """A daemon that does not know the id lets the caller ask those of older builds."""
    return RunsIn.CALLER if cmd.daemon and not cmd.daemon.calls.knows(call_id) else RunsIn.EITHER


def where_session_runs(cmd: CommandContext, action: str, *words: str) -> RunsIn:
    return RunsIn.DAEMON if action in ("start", "restart", "attach") else RunsIn.EITHER


def where_one_shot_runs(cmd: CommandContext, *words: str) -> RunsIn:
    return RunsIn.DAEMON if cmd.options.detach else RunsIn.CALLER


def where_prompt_runs(cmd: CommandContext, *words: str) -> RunsIn:
    return where_lookup_runs(cmd, connect_target(cmd, words))


def where_skill_runs(cmd: CommandContext, target: str = "") -> RunsIn:
    return where_lookup_runs(cmd, target) if target else RunsIn.EITHER


class Command(NamedTuple):
    run: Callable[..., int]  # takes the context and the words, and gives the exit code
    usage: str  # its words, which `fits_usage` counts
    summary: str  # for --help, which leaves out a command that has none
    runs_in: RunsIn | Callable[..., RunsIn]  # a function takes what `run` does
    actions: tuple[str, ...] = ()  # the choices for its first word


COMMANDS = {
    "overview": Command(run_overview, "", "every server with its tools' names", where_listing_runs),
    "search": Command(run_search, "WORDS...", "the five best tools, with signatures", where_listing_runs),
    "list-servers": Command(run_list_servers, "", "the configured servers; starts nothing", RunsIn.EITHER),
    "list-tools": Command(run_list_tools, "[TARGET]", "a signature and a summary for each tool", where_lookup_runs),
    "info": Command(
        run_info, "TARGET [TOOL [PARAMETER]]", "all about a server, a tool or a parameter", where_lookup_runs
    ),
    "call": Command(run_call, "TARGET TOOL [ARGS]", "call a tool", where_call_runs),
    "answer": Command(
        run_answer, "ID [ANSWER...]", "answer an open call: key=value..., accept, decline", where_open_call_runs
    ),
    "wait": Command(run_wait, "ID", "the result of a call that goes on", where_open_call_runs),
    "cancel": Command(run_cancel, "ID", "cancel an open call", where_open_call_runs),
    "calls": Command(run_calls, "", "this project's open calls and kept results", RunsIn.EITHER),
    "list-resources": Command(run_list_resources, "TARGET", "resources and templates", where_lookup_runs),
    "read": Command(run_read, "TARGET URI [ARGS]", "read a resource; ARGS fill a template", where_call_runs),
    "list-prompts": Command(run_list_prompts, "TARGET", "the server's prompts", where_lookup_runs),
    "prompt": Command(run_prompt, "TARGET NAME [ARGS]", "get a prompt", where_call_runs),
    "target": Command(
        run_target, "TARGET [TOOL|URI|prompt/NAME] [ARGS]", "all that it offers, or use one item", where_target_runs
    ),
    "run": Command(run_once, '"COMMAND" [TOOL] [ARGS]', "start, call once or list, stop; JSON", where_one_shot_runs),
    "connect": Command(run_connect, "[TARGET|COMMAND...]", "an interactive prompt", where_prompt_runs),
    "batch": Command(run_batch, "", "JSON lines in, JSON lines out", where_listing_runs),
    "watch": Command(run_watch, "TARGET [URI...]", "notifications, one a line", where_lookup_runs),
    "request": Command(run_request, "TARGET METHOD [ARGS]", "any other protocol method", where_call_runs),
    "scan": Command(run_scan, "[HOST...]", "list many servers at once", RunsIn.CALLER),
    "login": Command(run_login, "TARGET", "log in with OAuth", RunsIn.CALLER),
    "logout": Command(run_logout, "TARGET", "forget the login, and revoke it", RunsIn.CALLER),
    "create-config": Command(run_create_config, "[FILE]", "write a config with well-known servers", RunsIn.CALLER),
    "add": Command(run_add_and_warn, "NAME URL|COMMAND...", "add a server; put -- before a command", RunsIn.CALLER),
    "remove": Command(run_remove, "NAME", "remove a server", RunsIn.CALLER),
    "import": Command(run_import, "[APP...]", "use other apps' servers, or show them", RunsIn.CALLER),
    "trust": Command(run_trust, "", "allow this project's config files", RunsIn.CALLER),
    "doctor": Command(run_doctor, "[NAME]", "check the servers and the set-up", RunsIn.CALLER),
    "session": Command(
        run_session,
        "ACTION [SERVER]",
        "list, cleanup; status, start, stop, restart, attach SERVER",
        where_session_runs,
        tuple(SESSION_ACTIONS),
    ),
    "daemon": Command(
        run_daemon,
        "ACTION",
        "start, stop, status, restart, logs",
        RunsIn.CALLER,
        ("start", "stop", "status", "restart", "logs", "_run"),
    ),
    "serve": Command(run_serve, "[DIR]", "be a server that runs allowed commands", RunsIn.CALLER),
    "agent-help": Command(run_agent_help, "", "a short guide for agents, and the overview", where_listing_runs),
    "skill": Command(run_skill, "[NAME]", "a SKILL.md: the guide, or one server's tools", where_skill_runs),
    "completion": Command(run_completion, "bash|zsh", "a script for Tab completion", RunsIn.EITHER, ("bash", "zsh")),
    "version": Command(run_version, "", "print the version", RunsIn.EITHER),
    "help": Command(run_help, "[COMMAND]", "", RunsIn.EITHER),
    "_complete": Command(run_complete, "LINE", "", RunsIn.EITHER),
    "_pack": Command(run_pack, "FILE", "", RunsIn.CALLER),
}
# These are asked for by the shape of a line, and not by a word. Each has what --help shows in its name's place.
_NAMELESS = {"overview": "", "target": "", "scan": "-f HOSTS [-o OUT.json] [-T N]"}
COMMAND_WORDS = {**{name: name for name in COMMANDS if name not in _NAMELESS}, "call-tool": "call"}


def named_command(words: list[str]) -> tuple[str, list[str]]:
    if words and words[0] in COMMAND_WORDS:
        return COMMAND_WORDS[words[0]], words[1:]
    return "target", words


def choose_command(options: Options, words: list[str]) -> tuple[str, list[str]]:
    """The command that a line asks for, and its words."""
    name, rest = named_command(words)
    if options.version:
        return "version", []
    if options.help:
        return choose_help(options, words)
    if options.search and words in ([], ["list-tools"]):
        name = "search"
        rest = [options.search]
    elif options.search and name == "search":
        rest = [*rest, options.search]
    elif name == "target" and is_scan(options, words):
        name = "scan"
    elif not words:
        name = "overview"
    check_flags(name, options)
    check_words(name, rest, get_restriction_flag(options))
    return name, rest


def choose_help(options: Options, words: list[str]) -> tuple[str, list[str]]:
    name, rest = named_command(words)
    if name in ("call", "target") and len(rest) >= 2:  # it is about a tool
        return "info", rest[:2]
    if options.file:
        return "help", ["scan"]
    return "help", words[:1]


def is_scan(options: Options, words: list[str]) -> bool:
    """A file of hosts makes a scan, and so does -o with a lone target."""
    return bool(options.file or (options.output and len(words) == 1))


def check_flags(name: str, options: Options) -> None:
    for flag in given_flags(options):
        if not flag.is_for(name):
            owner = flag.commands.split()[0]
            raise UsageError(f"{flag.name} belongs to: mcpc {_NAMELESS.get(owner, owner)}")
    if options.json and options.text:
        raise UsageError("give --json or --text, not both")


def check_words(name: str, words: list[str], guard: str) -> None:
    command = COMMANDS[name]
    is_right = fits_usage(command.usage, words)
    if is_right and command.actions:
        is_right = words[0] in command.actions
    if is_right and name == "session":
        is_right = len(words) == (1 if words[0] in ("list", "cleanup") else 2)
    if not is_right:
        usage = " ".join(filter(None, ("usage: mcpc", guard, name, command.usage)))
        raise UsageError(usage, fix=command.summary if command.actions else f"mcpc {name} --help")


def where_command_runs(cmd: CommandContext, name: str, words: list[str]) -> RunsIn:
    if name == "target":
        cmd.session_key(words[0], COMMAND_WORDS)  # an unknown word may be a mistyped command
    if name == "daemon" and cmd.inv.is_passed_on:
        return RunsIn.EITHER
    if cmd.no_daemon:
        if name in ("answer", "wait", "cancel", "calls"):
            raise needs_daemon(cmd, f"{name} is for calls that were left open", "")
        return RunsIn.CALLER
    runs_in = COMMANDS[name].runs_in
    return runs_in if isinstance(runs_in, RunsIn) else runs_in(cmd, *words)


def restrict_invocation(invocation: Invocation, flag: str) -> AccessPolicy:
    access = AccessPolicy(flag, invocation.cwd, invocation.env)
    invocation.restrict(access.add_flag_to_commands, access.resolve_path)
    return access


def execute(inv: Invocation, host: Daemon | Caller, pool: Pool) -> int | None:
    """Carry out a command line. The daemon gets None for one that belongs in the caller."""
    as_json = bool(JSON_FLAGS.intersection(inv.argv))
    try:
        restrict_invocation(inv, next((word for word in inv.argv[:1] if word in ("--restricted", "--read-only")), ""))
        options, words = parse_line(inv.argv)
        as_json = options.json
        access = restrict_invocation(inv, get_restriction_flag(options))
        name, words = choose_command(options, words)
        if access.is_restricted:
            access.check_command(name, words, {flag.dest: flag.name for flag in given_flags(options)})
        with contextlib.closing(CommandContext(inv, options, host, pool, access)) as cmd:
            access.protect_files(lambda: list_env_files(cmd.config))
            runs_in = where_command_runs(cmd, name, words)
            if isinstance(host, Daemon):
                if runs_in is RunsIn.CALLER:
                    return None
            elif runs_in is RunsIn.DAEMON:
                host.restart_if_replaced()
                if link := start_daemon(inv.env, host.wait_budget):
                    hand_over(host, link)
            return COMMANDS[name].run(cmd, *words)
    except KeyboardInterrupt:
        inv.cancel.set()
        return INTERRUPTED_EXIT_CODE
    except Exception as error:
        return report(inv, error, as_json, "--trace" in inv.argv, host if isinstance(host, Daemon) else None)


def main(caller: Caller | None = None) -> NoReturn:
    """Run the command line of this process. `caller` is given if the daemon has been tried."""
    caller = caller or _caller
    if not caller:
        caller = Caller()
        hand_over(caller)
    pool = Pool(environment())
    code: int | None = INTERRUPTED_EXIT_CODE
    with contextlib.suppress(KeyboardInterrupt):
        try:
            inv = local_invocation(caller)
        except FileNotFoundError:
            caller.write(2, b"mcpc: the current folder no longer exists\n")
            exit_now(UsageError.exit_code)
        code = execute(inv, caller, pool)
        if inv.cancel.is_set():  # other threads are telling their servers
            wait_until(lambda: not any(x.connection.is_busy() for x in pool.list_instances()), 2)
        pool.close("its command ended")
    finish_renewals()
    exit_now(code or 0)


if __name__ == "__main__":
    main()
