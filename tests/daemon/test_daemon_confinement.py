"""The daemon rejects a caller with another security label or other capabilities, and a sandbox is probed by `bind`."""

import _socket
import errno
import os
import re
import socket
import sys
import tempfile
import threading
import types
from pathlib import Path

import pytest

import mcpc as library

LABEL_PATHS = ["attr/current", "attr/apparmor/current"]
CAPABILITY_SETS = ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"]


@pytest.fixture
def short_home():
    """A home directory that is short enough for a socket path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory)


def perform_handshake(home):
    """Return the response of an in-process daemon to a handshake from this process."""
    daemon = library.Daemon(str(home), {"HOME": str(home)}, library.do_nothing)
    caller_socket, daemon_socket = socket.socketpair()
    thread = threading.Thread(target=daemon._serve_connection, args=[daemon_socket])
    thread.start()
    with caller_socket:
        caller_socket.settimeout(20)
        framed_socket = library.FramedSocket(caller_socket)
        framed_socket.send_bytes(b"- ping " + library.BUILD)
        response = framed_socket.receive_bytes()
    thread.join()
    return response.split()[1].decode()


def patch_proc(monkeypatch, process, path, transform):
    """Pass /proc/`process`/`path` through `transform`. The daemon reads itself as "self" and its caller by pid."""
    read_proc = library.read_proc_file

    def read_patched_proc(requested_path):
        if requested_path == f"{process}/{path}":
            return transform(read_proc(requested_path) if path == "status" else b"")
        return read_proc(requested_path)

    monkeypatch.setattr(library, "read_proc_file", read_patched_proc)


def patch_bind(monkeypatch, is_denied):
    """Make `bind` fail with EPERM for each address that `is_denied`, as macOS's sandbox does."""

    class SandboxedSocket(socket.socket):
        def bind(self, address):
            if is_denied(address):
                raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
            super().bind(address)

    monkeypatch.setattr(library, "_socket", types.SimpleNamespace(**{**vars(_socket), "socket": SandboxedSocket}))


if sys.platform == "linux":

    @pytest.mark.parametrize("path", LABEL_PATHS)
    @pytest.mark.parametrize(
        ("daemon_label", "caller_label", "expected_response"),
        [
            (b"unconfined\n", b"agent (enforce)\n", "unlike"),
            (b"agent (enforce)\n", b"unconfined\n", "unlike"),
            (b"u:r:container_t:s0:c1,c2\0", b"u:r:container_t:s0:c1,c3\0", "unlike"),
            (b"agent (enforce)\n", b"agent (enforce)\n", "ready"),
        ],
    )
    def test_daemon_compares_security_labels(
        short_home, monkeypatch, path, daemon_label, caller_label, expected_response
    ):
        patch_proc(monkeypatch, "self", path, lambda content: daemon_label)
        patch_proc(monkeypatch, os.getpid(), path, lambda content: caller_label)
        assert perform_handshake(short_home) == expected_response

    @pytest.mark.parametrize("name", CAPABILITY_SETS)
    def test_daemon_compares_capabilities(short_home, monkeypatch, name):
        def toggle_first_capability(status):
            pattern = rb"(?<=%b:\t)\w+" % name.encode()
            return re.sub(pattern, lambda match: b"%016x" % (int(match[0], 16) ^ 1), status)

        assert perform_handshake(short_home) == "ready"
        patch_proc(monkeypatch, os.getpid(), "status", toggle_first_capability)
        assert perform_handshake(short_home) == "unlike"

    @pytest.mark.parametrize("path", LABEL_PATHS)
    def test_each_security_label_has_its_own_daemon_directory(short_home, monkeypatch, path):
        env = {"HOME": str(short_home)}
        unconfined_directories = library.list_daemon_directory_candidates(env)
        patch_proc(monkeypatch, "self", path, lambda content: b"agent (enforce)\n")
        assert set(library.list_daemon_directory_candidates(env)).isdisjoint(unconfined_directories)


def test_probe_binds_socket_and_removes_it(short_home, monkeypatch):
    addresses = []
    patch_bind(monkeypatch, addresses.append)
    assert not library.is_unix_socket_denied({"HOME": str(short_home), "TMPDIR": str(short_home)})
    assert len(addresses) == 1
    assert not os.path.lexists(addresses[0])


@pytest.mark.parametrize("temporary_name", ["tmp", "t" * 100], ids=["short_tmpdir", "long_tmpdir"])
def test_probe_detects_denied_bind(short_home, monkeypatch, temporary_name):
    patch_bind(monkeypatch, lambda address: True)
    assert library.is_unix_socket_denied({"HOME": str(short_home), "TMPDIR": str(short_home / temporary_name)})


@pytest.mark.parametrize("is_first_start", [True, False])
def test_probe_accepts_sandbox_that_allows_sockets_only_in_state_directory(short_home, monkeypatch, is_first_start):
    env = {"HOME": str(short_home), "TMPDIR": str(short_home / "tmp")}
    if not is_first_start:
        library.ensure_daemon_directory(env)
    patch_bind(monkeypatch, lambda address: not address.startswith(str(short_home / ".local" / "state" / "mcpc")))
    assert not library.is_unix_socket_denied(env)
