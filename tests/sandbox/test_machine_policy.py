"""No flag, variable or user file lifts the policy in /etc/mcpc, which each test writes in a private mount namespace."""

import json
import re
import shlex
import shutil
import sys

import pytest
from harness import SOURCE, Recorder
from sandbox.machines import (
    MACHINE_CONFIG_PATH,
    SETPRIV_ARGV,
    SYSTEM_PYTHON,
    create_machine,
    get_host_path,
    read_json_lines,
    write_machine_config,
)
from sandbox.sandboxes import get_daemon_status, wrap_command
from servers.elicitation_setup import (
    CONFIRM_FORM,
    build_ask_arguments,
    configure_elicitation_server,
    has_accepted,
    parse_call_id,
)

import mcpc

TOOLS = {"echo": {"type": "object"}, "wipe": {"type": "object", "properties": {"cursor": {"type": "string"}}}}
URL = "http://127.0.0.1:9/mcp"
EXCLUSIVE_POLICY = {"onlyTheseServers": True, "denyTools": ["wipe"]}
# The value for each flag that takes one; the default is "1".
FLAG_VALUES = {
    "--protocol-version": "legacy",
    "--config": "own.json",
    "--output-dir": "output",
    "--session": "other",
    "--answer": "accept",
    "--max-bytes": "10000",
    "--timeout": "30",
    "--paginate": "cursor=next",
    "--jmespath": "@",
}
# The flags that `restricted` allows, in a command that it allows. A new flag must be reviewed before it is added.
RESTRICTED_MODE_FLAGS = (
    "--json --text --verbose --timeout --refresh --no-daemon --session --no-check --no-lock --answer --max-bytes "
    "--output-dir --trace --restricted --read-only --version --help --search --all --detach --parallel --stop-on-error "
    "--failures --output --jmespath --save --paginate --max-pages --retry --check --dry-run --server --pid "
    "--strict --junit --tail --follow"
).split()
LIBRARY_SOURCE = """
import json, sys, mcpc
for options, tool_name in json.loads(sys.argv[1]):
    try:
        with mcpc.Client(**options) as client:
            client.call_tool(tool_name, check=False)
        print("ok")
    except mcpc.McpcError as error:
        print(error.kind)
"""

both_modes = pytest.mark.parametrize("machine_cli", [True, False], ids=["with_daemon", "without_daemon"], indirect=True)


@pytest.fixture
def machine_cli(request, host_cli):
    """A runner with a private /etc. It uses the daemon unless its parameter is False."""
    if not getattr(request, "param", True):
        host_cli.env["MCPC_NO_DAEMON"] = "1"
    with create_machine(host_cli) as cli:
        yield cli


@pytest.fixture
def machine_server(tmp_path):
    return Recorder(tmp_path / "machine_server", TOOLS)


@pytest.fixture
def user_server(tmp_path, host_cli):
    """A server that the user's config and own.json define twice: as `own`, and as `s`, the machine's name."""
    server = Recorder(tmp_path / "user_server", TOOLS)
    host_cli.configure(s=server.entry, own=server.entry)
    shutil.copy(host_cli.config, host_cli.cwd / "own.json")
    return server


def build_flag_arguments(flag):
    return [flag.name, FLAG_VALUES.get(flag.name, "1")] if flag.metavar else [flag.name]


def build_server_argv(server):
    return ["env", f"RECORDER_DIRECTORY={server.url}", server.entry["command"], *server.entry["args"]]


def list_called_tools(server):
    return [call["name"] for call in server.list_calls()]


def run_library_calls(machine_cli, *calls):
    """Return "ok" or the error kind for each of `calls`, a pair of `Client` options and a tool name."""
    python_cli = wrap_command(machine_cli)
    python_cli.mcpc_command[-1] = sys.executable
    return python_cli("-c", LIBRARY_SOURCE, json.dumps(calls), env={"PYTHONPATH": SOURCE.parent}).stdout.split()


def send_batch_line(process, server_name, tool_name):
    """Send one call to the `mcpc batch` in `process`. Return "ok" or the error kind."""
    process.stdin.write(json.dumps({"server": server_name, "tool": tool_name}).encode() + b"\n")
    process.stdin.flush()
    return json.loads(process.stdout.readline()).get("error", {}).get("kind", "ok")


# ---- Flags and variables ----


@both_modes
def test_no_flag_lifts_denied_tool(machine_cli, machine_server, user_server):
    write_machine_config(machine_cli, {"s": machine_server.entry}, **EXCLUSIVE_POLICY)
    machine_cli("call", "s", "echo")
    excluded_names = ("--help", "--version", "--header")  # no call; a local server takes no header
    for flag in mcpc.FLAGS:
        if flag.is_valid_for("call") and flag.name not in excluded_names:
            arguments = build_flag_arguments(flag)
            if flag.name == "--max-pages":
                arguments += ["--paginate", FLAG_VALUES["--paginate"]]
            result = machine_cli("call", "s", "wipe", *arguments, exit_code=2)
            needs_daemon = "MCPC_NO_DAEMON" in machine_cli.env and flag.name == "--detach"
            assert ("daemon" if needs_daemon else "the machine policy's denyTools") in result.stderr, arguments
    assert list_called_tools(machine_server) == ["echo"]
    assert user_server.list_pids() == []


def test_restricted_rejects_every_other_flag(machine_cli):
    write_machine_config(machine_cli, {}, restricted=True)
    machine_cli("daemon", "start")
    for flag in mcpc.FLAGS:
        if flag.name not in RESTRICTED_MODE_FLAGS:
            command = (flag.commands or "list-tools").split()[0]
            arguments = {"daemon": ["status"], "add": ["s", URL], "trust": []}.get(command, ["s"])
            command_argv = ["--output", "scan.json", URL] if command == "scan" else [command, *arguments]
            argv = [*command_argv, *build_flag_arguments(flag)]
            result = machine_cli(*argv, env={"CLAUDECODE": 1}, exit_code=2, kind="access_denied")
            assert result.message.startswith("the machine policy rejects"), argv


@both_modes
def test_no_variable_lifts_policy(machine_cli, machine_server, user_server):
    write_machine_config(machine_cli, {"s": machine_server.entry}, **EXCLUSIVE_POLICY)
    other_directory = machine_cli.tmp / "other"
    shutil.copytree(machine_cli.config.parent, other_directory / "mcpc")
    shutil.copytree(machine_cli.config.parent, other_directory / ".config" / "mcpc")
    variable_names = set(re.findall(r'"(MCPC_\w+)"', SOURCE.read_text()))
    assert {"MCPC_CONFIG", "MCPC_SESSION", "MCPC_TIMERS"} < variable_names
    path_names = [f"XDG_{kind}_HOME" for kind in ("CONFIG", "DATA", "STATE", "CACHE")]
    path_names += ["XDG_CONFIG_DIRS", "XDG_RUNTIME_DIR", "HOME", "ProgramData"]
    values = {"MCPC_CONFIG": "own.json", "MCPC_TIMERS": "wait=60", "MCPC_MAX_BYTES": 10000}
    environments = [{name: values.get(name, 1)} for name in sorted(variable_names)]
    environments += [{name: other_directory, "MCPC_NO_DAEMON": 1} for name in path_names]  # each may select a daemon
    if "MCPC_NO_DAEMON" not in machine_cli.env:
        environments = [env for env in environments if "MCPC_NO_DAEMON" not in env]
    lines = '{"server": "s", "tool": "wipe"}\n{"server": "own", "tool": "echo"}\n'
    for env in environments:
        result = machine_cli("batch", input=lines, env=env, exit_code=1)
        assert re.findall(r'"kind":"(\w+)"', result.stdout) == ["tool_denied", "access_denied"], env
    assert machine_server.list_calls() == []
    assert user_server.list_pids() == []


# ---- Configs and targets ----


@both_modes
def test_config_path_cannot_impersonate_machine_config(machine_cli, machine_server, user_server):
    write_machine_config(machine_cli, {"s": machine_server.entry}, **EXCLUSIVE_POLICY)
    # The kernel resolves `link_path` to the copy. Lexically, it is the machine's file.
    copy_root = machine_cli.tmp / "root"
    depth = len(machine_cli.cwd.parts)
    link_target = copy_root.joinpath(*["child"] * depth)
    link_target.mkdir(parents=True)
    shutil.copytree(machine_cli.config.parent, copy_root / "etc" / "mcpc")
    (machine_cli.cwd / "link").symlink_to(link_target)
    link_path = "link" + "/.." * depth + MACHINE_CONFIG_PATH
    assert "own" in (machine_cli.cwd / link_path).read_text()
    lines = '{"server": "s", "tool": "echo"}\n{"server": "s", "tool": "wipe"}\n{"server": "own", "tool": "echo"}\n'
    for path, own_kind in [
        ("own.json", "access_denied"),
        (f"{copy_root}{MACHINE_CONFIG_PATH}", "access_denied"),
        (link_path, "unknown_server"),
        (MACHINE_CONFIG_PATH, "unknown_server"),
    ]:
        result = machine_cli("batch", "--config", path, input=lines, exit_code=1)
        assert re.findall(r'"kind":"(\w+)"', result.stdout) == ["tool_denied", own_kind], path
    assert list_called_tools(machine_server) == ["echo"] * 4
    assert user_server.list_pids() == []


def test_project_files_and_imports_cannot_replace_or_add_server(machine_cli, machine_server, user_server):
    write_machine_config(machine_cli, {"s": machine_server.entry}, **EXCLUSIVE_POLICY)
    entry = {**user_server.entry, "allowTools": ["wipe"]}
    (machine_cli.home / ".cursor").mkdir()
    paths = {
        "project": machine_cli.cwd / "mcp_servers.json",
        "mcp_json": machine_cli.cwd / ".mcp.json",
        "cursor": machine_cli.home / ".cursor" / "mcp.json",
    }
    for name, path in paths.items():
        path.write_text(json.dumps({"mcpServers": {"s": entry, name: entry}}))
    claude_projects = {str(machine_cli.cwd): {"mcpServers": {"s": entry, "claude": entry}}}
    (machine_cli.home / ".claude.json").write_text(json.dumps({"projects": claude_projects}))
    machine_cli.config.write_text(json.dumps({"imports": ["claude-code", "cursor"], "mcpServers": {}}))
    machine_cli("trust")
    for name in (*paths, "claude"):
        machine_cli("call", name, "echo", exit_code=2, kind="access_denied")
    machine_cli("call", "s", "wipe", exit_code=2, kind="tool_denied")
    machine_cli("call", "s", "echo")
    machine_cli("doctor", exit_code=None)
    assert "wipe" not in machine_cli("list-tools").stdout
    assert list_called_tools(machine_server) == ["echo"]
    assert user_server.list_pids() == []


@both_modes
def test_only_these_servers_rejects_every_other_target(machine_cli, machine_server, user_server):
    write_machine_config(machine_cli, {"s": machine_server.entry}, onlyTheseServers=True)
    server_argv = build_server_argv(user_server)
    for argv in [
        ("run", shlex.join(server_argv), "echo"),
        ("connect", *server_argv),
        ("connect", URL),
        ("--output", "scan.json", URL),
        (URL, "echo"),
        ("login", URL),
        ("watch", "own"),
        ("lock", "own"),
    ]:
        machine_cli(*argv, exit_code=2, kind="access_denied")
    assert user_server.list_pids() == []


@both_modes
def test_every_command_rejects_denied_tool(machine_cli, machine_server):
    write_machine_config(machine_cli, {"s": machine_server.entry}, denyTools=["wi*"])
    for argv in [
        ("s", "wipe"),
        ("info", "s", "wipe"),
        ("request", "s", "tools/call", '{"name": "wipe"}'),
        ("run", shlex.join(build_server_argv(machine_server)), "wipe", "--no-check"),
    ]:
        machine_cli(*argv, exit_code=2, kind="tool_denied")
    assert "machine policy" in machine_cli("connect", "s", input="wipe\n", exit_code=None).stderr
    assert [tool["name"] for tool in machine_cli("request", "s", "tools/list").parse_json()["tools"]] == ["echo"]
    assert machine_server.list_calls() == []


def test_case_variant_does_not_reach_denied_tool(machine_cli, machine_server):
    write_machine_config(machine_cli, {"s": machine_server.entry}, denyTools=["wipe"])
    machine_cli("request", "s", "tools/call", '{"name": "echo", "Name": "wipe"}', exit_code=2)
    machine_cli("call", "s", "WIPE", "--no-check", exit_code=2)
    assert machine_server.list_calls() == []


@both_modes
def test_restricted_allows_person_only_maintenance_commands(machine_cli, machine_server, user_server):
    write_machine_config(machine_cli, {"s": machine_server.entry}, restricted=True)
    machine_cli("call", "own", "echo")
    machine_cli("doctor", "s")
    machine_cli("doctor", env={"CLAUDECODE": 1}, exit_code=2, kind="access_denied")
    machine_cli("doctor", "--config", "own.json", exit_code=2, kind="access_denied")
    machine_cli("call", "own", "echo", env={"MCPC_CONFIG": "own.json"}, exit_code=2, kind="access_denied")
    machine_cli("call", "s", "echo", "--save", MACHINE_CONFIG_PATH, exit_code=2, kind="access_denied")
    machine_cli("serve", ".", exit_code=2, kind="access_denied")
    assert machine_server.list_calls() == []


def test_machine_lock_file_applies_with_any_config(machine_cli, machine_server, user_server):
    write_machine_config(machine_cli, {"s": machine_server.entry})
    machine_cli("lock", "--config", MACHINE_CONFIG_PATH)
    machine_server.set_tools({**TOOLS, "wipe": {"type": "object"}})
    machine_cli("lock", "s")  # the project's lock file approves the change
    machine_cli("call", "s", "wipe", exit_code=2, kind="lock_mismatch")
    machine_cli("call", "s", "wipe", "--config", machine_cli.config, exit_code=2, kind="lock_mismatch")
    machine_cli("call", "s", "echo")


# ---- The library ----


def test_library_obeys_policy(machine_cli, machine_server, user_server):
    log_path = machine_cli.tmp / "audit.jsonl"
    write_machine_config(machine_cli, {"s": machine_server.entry}, auditLog=log_path, **EXCLUSIVE_POLICY)
    outcomes = run_library_calls(
        machine_cli,
        ({"target": "s", "config": "own.json"}, "echo"),
        ({"target": "s"}, "wipe"),
        ({"target": "own"}, "echo"),
        ({"target": "own", "env": {"MCPC_CONFIG": "own.json"}}, "echo"),
        ({"target": build_server_argv(user_server)}, "echo"),
        ({"target": URL}, "echo"),
    )
    assert outcomes == ["ok", "tool_denied", *["access_denied"] * 4]
    assert [event["event"] for event in read_json_lines(log_path)] == ["call", "outcome", *["denied"] * 5]
    assert list_called_tools(machine_server) == ["echo"]
    assert user_server.list_pids() == []


def test_library_obeys_restricted(machine_cli, machine_server, user_server):
    write_machine_config(machine_cli, {"s": machine_server.entry}, restricted=True)
    outcomes = run_library_calls(
        machine_cli,
        ({"target": "s"}, "echo"),
        ({"target": "own", "config": "own.json"}, "echo"),
        ({"target": "own", "env": {"MCPC_CONFIG": "own.json"}}, "echo"),
        ({"target": "s", "headers": {"A": "b"}}, "echo"),
        ({"target": build_server_argv(user_server)}, "echo"),
        ({"target": URL}, "echo"),
    )
    assert outcomes == ["ok", *["access_denied"] * 5]
    assert user_server.list_pids() == []


# ---- Changes to the policy ----


def test_running_daemon_obeys_new_and_changed_policy(machine_cli, machine_server, user_server):
    for name in ("s", "own"):
        machine_cli("session", "start", name)
    daemon_pid = get_daemon_status(machine_cli)["pid"]
    write_machine_config(machine_cli, {"s": machine_server.entry}, onlyTheseServers=True, denyTools=["echo"])
    machine_cli("call", "s", "wipe")
    machine_cli("call", "own", "wipe", exit_code=2, kind="access_denied")
    machine_cli("session", "restart", "own", exit_code=2, kind="access_denied")
    machine_cli("session", "attach", "own", exit_code=2, kind="access_denied")
    assert "wipe" in machine_cli("list-tools", "s").stdout

    write_machine_config(machine_cli, {"s": machine_server.entry}, onlyTheseServers=True, denyTools=["wipe"])
    machine_cli("call", "s", "wipe", exit_code=2, kind="tool_denied")
    assert "wipe" not in machine_cli("list-tools", "s").stdout

    get_host_path(machine_cli, MACHINE_CONFIG_PATH).write_text("{")
    machine_cli("call", "s", "echo", exit_code=2, kind="invalid_policy")
    assert get_daemon_status(machine_cli)["pid"] == daemon_pid
    assert list_called_tools(machine_server) == ["wipe"]
    assert user_server.list_calls() == []


@both_modes
def test_open_batch_obeys_changed_policy(machine_cli, machine_server, user_server):
    log_path = machine_cli.tmp / "audit.jsonl"
    write_machine_config(machine_cli, {"s": machine_server.entry})
    with machine_cli.start("batch") as process:
        assert send_batch_line(process, "s", "wipe") == "ok"
        write_machine_config(machine_cli, {"s": machine_server.entry}, auditLog=log_path, **EXCLUSIVE_POLICY)
        assert send_batch_line(process, "own", "echo") == "access_denied"
        assert send_batch_line(process, "s", "wipe") == "tool_denied"
    assert [event["event"] for event in read_json_lines(log_path)] == ["denied", "denied"]


# ---- The audit log ----


def test_user_config_cannot_replace_or_suppress_audit_log(machine_cli, machine_server):
    log_path = machine_cli.tmp / "audit.jsonl"
    write_machine_config(machine_cli, {"s": machine_server.entry}, auditLog=log_path, **EXCLUSIVE_POLICY)
    machine_cli.configure()
    machine_cli.config.write_text(json.dumps({"auditLog": "own.jsonl", "mcpServers": {}}))
    machine_cli("call", "s", "echo", env={"USER": "other", "LOGNAME": "other"})
    machine_cli.config.write_text(json.dumps({"auditLog": 5, "mcpServers": {}}))
    machine_cli("call", "s", "wipe", exit_code=2)
    machine_cli("call", URL, "echo", exit_code=2)
    events = read_json_lines(log_path)
    assert [event["event"] for event in events] == ["call", "outcome", "denied", "denied"]
    assert {event["user"] for event in events} == {"root"}


# ---- Unusable policies ----


def test_unusable_policy_denies_unprivileged_user(machine_cli):
    root_directory = machine_cli.home.parent
    root_directory.chmod(0o755)
    executable = root_directory / "mcpc"
    machine_cli.run_command(SYSTEM_PYTHON, SOURCE, "_pack", executable, "--no-daemon")
    user_cli = wrap_command(machine_cli)
    user_cli.mcpc_command[-1:] = [*SETPRIV_ARGV, str(executable), "--no-daemon"]
    write_machine_config(machine_cli, {})
    user_cli("list-servers")
    for script in [
        "chmod 600 mcp_servers.json",
        "chmod 700 .",
        "ln -sf missing.json mcp_servers.json",
        "cd .. && rm -r mcpc && ln -s missing mcpc",
        "rm mcp_servers.json && mkdir mcp_servers.json",
        ": > mcp_servers.json",
        """echo '{"policy": {"restrictd": true}}' > mcp_servers.json""",
    ]:
        machine_cli.run_command("rm", "-r", "/etc/mcpc")
        write_machine_config(machine_cli, {})
        machine_cli.run_command("sh", "-c", f"cd /etc/mcpc && {script}")
        user_cli("run", "true", exit_code=2, kind="invalid_policy")
    user_cli("version")
    user_cli("help")
    assert run_library_calls(machine_cli, ({"target": ["true"]}, "echo")) == ["invalid_policy"]


def test_deny_rule_rejects_answer_to_earlier_call(machine_cli):
    server = configure_elicitation_server(machine_cli, "modern")
    call_id = parse_call_id(machine_cli(*build_ask_arguments(CONFIRM_FORM), exit_code=6))
    write_machine_config(machine_cli, {}, denyTools=["ask"])
    machine_cli("answer", call_id, "accept", exit_code=2, kind="tool_denied")
    assert not has_accepted(server)
