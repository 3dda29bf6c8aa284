"""The recipes of docs/ci.md and docs/administration.md, run as an arbitrary uid on a read-only root."""

import contextlib
import json
import os
import re
import shutil

from harness import ROOT, SOURCE
from sandbox.machines import ARBITRARY_UID, SETPRIV_ARGV, SYSTEM_PYTHON, create_machine, get_host_path, read_json_lines
from sandbox.sandboxes import wrap_command

SYSTEM_DIRECTORIES = ("/etc", "/opt", "/srv", "/usr/local", "/var/log")
NODE_DIRECTORY = os.path.dirname(shutil.which("node") or "/usr/bin/node")
IMAGE_ENV = {"PATH": f"/usr/local/bin:/usr/bin:/bin:{NODE_DIRECTORY}", "MCPC_PYTHON": SYSTEM_PYTHON}
CONTAINER_ENV = {**IMAGE_ENV, "HOME": None, "TMPDIR": None}


def read_recipe_blocks(page_name):
    """Return the text of each fenced block in the section "Recipe" of the page."""
    page = (ROOT / "docs" / page_name).read_text()
    section = page.partition("\n## Recipe\n")[2].partition("\n## ")[0]
    return re.findall(r"(?ms)^```\w+\n(.*?)^```", section)


@contextlib.contextmanager
def create_image(cli):
    """Yield a copy of `cli` in a namespace that has the release and the server at the paths that the recipes name."""
    cli.home.parent.chmod(0o755)
    with create_machine(cli, SYSTEM_DIRECTORIES) as image_cli:
        image_cli.run_command("mkdir", "-p", "/opt/mcpc-release", "/opt/mcp/node_modules")
        image_cli.run_command("cp", SOURCE, ROOT / "install.sh", "/opt/mcpc-release")
        image_cli.run_command("mount", "--bind", "-r", ROOT / ".interop" / "node_modules", "/opt/mcp/node_modules")
        yield image_cli


def run_script(image_cli, script, *argv_prefix, env=IMAGE_ENV, **options):
    """Run the shell `script` in the namespace of `image_cli`, under `argv_prefix`, and return the result."""
    shell_cli = wrap_command(image_cli)
    shell_cli.mcpc_command[-1:] = [*argv_prefix, "sh", "-c"]
    return shell_cli(script, env=env, **options)


def run_in_container(image_cli, script, *bwrap_flags, **options):
    """Run `script` as `ARBITRARY_UID`, without a home, on a read-only root with a writable /tmp."""
    bwrap_argv = [shutil.which("bwrap"), "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    bwrap_argv += ["--perms", "1777", "--tmpfs", "/tmp", "--unshare-pid", "--as-pid-1"]
    bwrap_argv += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", *bwrap_flags]
    return run_script(image_cli, script, *bwrap_argv, *SETPRIV_ARGV, env=CONTAINER_ENV, **options)


def test_ci_recipe_passes_until_tool_differs_from_lock_file(host_cli):
    install_script, config_text, lock_script, job_script = read_recipe_blocks("ci.md")
    (host_cli.cwd / "mcp_servers.json").write_text(config_text)
    (host_cli.cwd / "README.md").write_text("text of the readme\n")
    lock_path = host_cli.cwd / "mcpc.lock"
    with create_image(host_cli) as image_cli:
        run_script(image_cli, install_script)
        run_script(image_cli, lock_script)
        result = run_in_container(image_cli, job_script)
        assert "No change in 1 server." in result.stdout
        assert "text of the readme" in result.stdout
        assert "[FILE] mcpc.lock" in result.stdout
        assert "Stopped the daemon." in result.stdout

        lock = json.loads(lock_path.read_text())
        lock["servers"]["files"]["tools"]["read_text_file"]["description"] = "an earlier description"
        lock_path.write_text(json.dumps(lock))
        result = run_in_container(image_cli, job_script, exit_code=1)
        assert 'files: tool "read_text_file" changed' in result.stdout
        assert "text of the readme" not in result.stdout


def test_administration_recipe_allows_reads_and_records_denied_write(host_cli):
    config_text, setup_script, user_script = read_recipe_blocks("administration.md")
    (host_cli.cwd / "machine.json").write_text(config_text)
    with create_image(host_cli) as image_cli:
        run_script(image_cli, setup_script)
        get_host_path(image_cli, "/srv/shared/handbook.txt").touch()
        result = run_in_container(image_cli, user_script, "--bind", "/var/log/mcpc", "/var/log/mcpc", exit_code=2)
        events = read_json_lines(get_host_path(image_cli, "/var/log/mcpc/audit.jsonl"))
    assert "[FILE] handbook.txt" in result.stdout
    assert "the machine policy's denyTools" in result.stderr
    assert [event["event"] for event in events] == ["call", "outcome", "denied"]
    assert [event["tool"] for event in events] == ["list_directory", "list_directory", "write_file"]
    assert {event["user"] for event in events} == {str(ARBITRARY_UID)}
    audit_section = (ROOT / "docs" / "administration.md").read_text().partition("\n## The audit log\n")[2]
    assert [field for event in events for field in event if f"`{field}`" not in audit_section] == []
