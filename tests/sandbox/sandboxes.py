"""Runners that execute mcpc inside a sandbox or a Linux namespace."""

import contextlib
import copy
import shutil
import subprocess

from harness import kill_process_group


def wrap_command(cli, *argv_prefix):
    """Return a copy of `cli` that prepends `argv_prefix` to each command."""
    wrapped_cli = copy.copy(cli)
    wrapped_cli.mcpc_command = [*map(str, argv_prefix), *cli.mcpc_command]
    return wrapped_cli


def build_shell_entry(cli, **entry_keys):
    """Return an entry for `mcpc serve`, which runs cat, touch and ls in the project and writes no file itself."""
    env = {"ALLOWED_COMMANDS": "cat,touch,ls", "ALLOWED_FLAGS": "all"}
    return {"command": cli.mcpc_command[0], "args": cli.build_argv("serve", ".")[1:], "env": env, **entry_keys}


def get_daemon_status(cli):
    return cli("daemon", "status", "--json").parse_json()


@contextlib.contextmanager
def create_namespaces(cli, *unshare_flags, setup_command="true"):
    """Yield a copy of `cli` that runs in new namespaces, which last until the block ends, like a container's.

    The copy has `root`, the host path of its root directory, and `run_command(*argv)`, which returns stdout.
    """
    script = f"{setup_command} && echo ready && exec sleep 600"
    unshare_process = subprocess.Popen(
        ["unshare", "--fork", *unshare_flags, "sh", "-c", script],
        stdout=subprocess.PIPE,
        cwd=cli.cwd,
        start_new_session=True,
    )
    try:
        assert unshare_process.stdout.readline() == b"ready\n"
        pid = int(subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(unshare_process.pid)]))
        nsenter_flags = ["--mount" if flag == "--mount-proc" else flag for flag in unshare_flags]
        argv_prefix = [shutil.which("nsenter"), "--target", str(pid), *nsenter_flags, f"--wdns={cli.cwd}"]
        sandboxed_cli = wrap_command(cli, *argv_prefix)
        sandboxed_cli.root = f"/proc/{pid}/root"
        sandboxed_cli.run_command = lambda *argv: subprocess.check_output([*argv_prefix, *argv], text=True)
        try:
            yield sandboxed_cli
        finally:
            daemon_directory = get_daemon_status(sandboxed_cli).get("folder")
            sandboxed_cli("daemon", "stop")
            if daemon_directory:
                shutil.rmtree(daemon_directory, ignore_errors=True)
    finally:
        kill_process_group(unshare_process)
        unshare_process.stdout.close()


def wrap_in_bubblewrap(cli, *writable_directories):
    """Return a copy of `cli` that runs each command in a new sandbox with a read-only root and network access."""
    bind_arguments = [argument for path in writable_directories for argument in ("--bind", path, path)]
    sandbox_flags = ["--ro-bind", "/", "/", "--dev", "/dev", "--unshare-pid", "--proc", "/proc", "--die-with-parent"]
    return wrap_command(cli, shutil.which("bwrap"), *sandbox_flags, *bind_arguments, "--")


def build_read_only_mount_command(directory):
    return f"mount --bind {directory} {directory} && mount -o remount,bind,ro {directory}"
