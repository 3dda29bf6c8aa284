"""Each cell of the table in docs/sessions.md, through the real command."""

import os
import signal

import pytest
from harness import is_running, wait_until
from sessions.helpers import (
    assert_one_warning,
    build_agent_env,
    call_read,
    call_write,
    expect_rejection,
    write_server_script,
)

# For each change, a substring of the resulting warning or error.
REASON_KEYWORDS = {
    "entry": "entry",
    "file": "rules.yaml",
    "source": "helper.py",
    "variable": "AWS_PROFILE",
    "termination": "signal 9",
}
STATEFUL_ROLES = ("agent", "persistent", "script")


class Scenario:
    """A running instance, and a caller in `role`: a "reader", an "agent", or a "script" ("persistent" or not)."""

    def __init__(self, cli, server, role):
        self._cli = cli
        self.env = build_agent_env("a") if role in ("reader", "agent") else {}
        script = write_server_script(cli.cwd / "app" / "server.py")
        self._paths = {"file": cli.cwd / "rules.yaml", "source": cli.cwd / "app" / "helper.py"}
        for path in self._paths.values():
            path.touch()
        session = {"type": "persistent" if role == "persistent" else "hybrid"}
        self._entry = {**server.entry, "args": ["-IS", script, "legacy", self._paths["file"]], "session": session}
        cli.configure(s=self._entry)
        state = call_read(cli, env=self.env) if role == "reader" else call_write(cli, "note=first", env=self.env)
        self.pid = state["pid"]

    def apply_change(self, change):
        if change == "entry":
            self._cli.configure(s={**self._entry, "args": [*self._entry["args"], "edited"]})
        elif change == "variable":
            self.env = {**self.env, "AWS_PROFILE": "production"}
        elif change == "termination":
            os.kill(self.pid, signal.SIGKILL)
            wait_until(lambda: self._cli("session", "status", "s", "--json").parse_json()[0]["state"] == "ended")
        else:
            self._paths[change].write_text("# edited\n")


def test_instance_without_state_is_restarted_without_report(cli_with_daemon, server):
    scenario = Scenario(cli_with_daemon, server, "reader")
    for change in REASON_KEYWORDS:
        scenario.apply_change(change)
        state = call_read(cli_with_daemon, env=scenario.env)
        assert state["pid"] != scenario.pid, change
        assert state["stderr"] == "", change
        assert not is_running(scenario.pid), change
        scenario.pid = state["pid"]


@pytest.mark.parametrize(
    "change, role",
    [
        *(("entry", role) for role in STATEFUL_ROLES),
        ("file", "agent"),
        ("file", "script"),
        ("source", "script"),
        ("termination", "script"),
    ],
)
def test_restart_is_reported_once(cli_with_daemon, server, change, role):
    scenario = Scenario(cli_with_daemon, server, role)
    scenario.apply_change(change)
    state = call_write(cli_with_daemon, env=scenario.env)
    [warning] = [line for line in state["stderr"].splitlines() if "persistent" not in line.split()]
    assert_one_warning(warning, "'s'", "restarted", REASON_KEYWORDS[change])
    assert state["notes"] == []
    assert not is_running(scenario.pid)
    assert call_write(cli_with_daemon, env=scenario.env) == {**state, "stderr": ""}


@pytest.mark.parametrize(
    "change, role",
    [
        ("file", "persistent"),
        ("source", "agent"),
        ("source", "persistent"),
        ("variable", "agent"),
        ("variable", "persistent"),
    ],
)
def test_protected_instance_rejects_calls_until_session_start(cli_with_daemon, server, change, role):
    scenario = Scenario(cli_with_daemon, server, role)
    scenario.apply_change(change)
    for kind in ("session_changed", None):  # as JSON, then as text
        stderr = expect_rejection(cli_with_daemon, server, kind=kind, env=scenario.env).stderr
        assert REASON_KEYWORDS[change] in stderr
        assert "production" not in stderr
    assert server.list_pids() == [scenario.pid]
    cli_with_daemon("session", "start", "s", env=scenario.env)
    state = call_write(cli_with_daemon, env=scenario.env)
    assert state["notes"] == ["first"]
    assert state["stderr"] == ""


@pytest.mark.parametrize("role", ["agent", "persistent"])
def test_terminated_protected_instance_rejects_one_call(cli_with_daemon, server, role):
    scenario = Scenario(cli_with_daemon, server, role)
    scenario.apply_change("termination")
    rejection = expect_rejection(cli_with_daemon, server, kind="session_lost", env=scenario.env)
    assert REASON_KEYWORDS["termination"] in rejection.message
    assert call_write(cli_with_daemon, env=scenario.env)["notes"] == []
    assert call_write(cli_with_daemon, env=scenario.env)["stderr"] == ""


def test_terminated_persistent_instance_accepts_new_caller(cli_with_daemon, server):
    Scenario(cli_with_daemon, server, "persistent").apply_change("termination")
    assert call_write(cli_with_daemon, env=build_agent_env("new"))["notes"] == []


@pytest.mark.parametrize("change, role", [("variable", "script"), ("variable", "agent"), ("source", "agent")])
def test_unprotected_caller_gets_separate_instance_with_warning(cli_with_daemon, server, change, role):
    scenario = Scenario(cli_with_daemon, server, role)
    scenario.apply_change(change)
    script_env = {**scenario.env, **build_agent_env(None)}
    state = call_write(cli_with_daemon, env=script_env)
    assert_one_warning(state["stderr"], "separate", REASON_KEYWORDS[change])
    assert state["notes"] == []
    assert call_write(cli_with_daemon, env=script_env) == {**state, "stderr": ""}
    assert is_running(scenario.pid)


def test_changed_variable_does_not_restart_other_callers_instance(cli_with_daemon, server):
    scenario = Scenario(cli_with_daemon, server, "reader")
    state = call_read(cli_with_daemon, env=build_agent_env("b", AWS_PROFILE="production"))
    assert state["env"]["AWS_PROFILE"] == "production"
    assert state["stderr"] == ""
    assert call_read(cli_with_daemon, env=scenario.env)["pid"] == scenario.pid


def test_hidden_instance_without_state_causes_no_warning(cli_with_daemon, cli_without_daemon_access, server):
    scenario = Scenario(cli_with_daemon, server, "reader")
    state = call_read(cli_without_daemon_access, env=scenario.env)
    assert state["pid"] != scenario.pid
    assert state["stderr"] == ""
    wait_until(lambda: not is_running(state["pid"]))


@pytest.mark.parametrize("role, kind", [("agent", "session_hidden"), ("persistent", "daemon_unavailable")])
def test_hidden_protected_instance_rejects_every_call(cli_with_daemon, cli_without_daemon_access, server, role, kind):
    scenario = Scenario(cli_with_daemon, server, role)
    for _ in range(2):
        expect_rejection(cli_without_daemon_access, server, kind=kind, env=scenario.env)
    assert call_write(cli_without_daemon_access, "--no-daemon", env=scenario.env)["notes"] == []
    assert call_write(cli_with_daemon, env=scenario.env)["notes"] == ["first"]


def test_hidden_stateful_instance_causes_temporary_instance_warning(cli_with_daemon, cli_without_daemon_access, server):
    Scenario(cli_with_daemon, server, "script")
    for call_tool in (call_read, call_write):
        state = call_tool(cli_without_daemon_access)
        assert_one_warning(state["stderr"], "temporary")
        assert state["notes"] == []
    assert call_write(cli_with_daemon)["notes"] == ["first"]
