"""Generates random steps, and applies each to both the `SessionDriver` and the `SessionModel`."""

import concurrent.futures
import json
import os
import re
import shlex

from sessions.session_model import SCRIPT, Call, Entry, Rejection, Report, Result, SessionModel

CALLERS = {"claude": {"CLAUDE_CODE_SESSION_ID": "1"}, "codex": {"CODEX_THREAD_ID": "2"}, SCRIPT: {}}
TENANTS = (None, "red", "blue")
IGNORED_VARIABLES = ("TERM", "SHLVL", "OLDPWD", "VIRTUAL_ENV", "GITHUB_OUTPUT", "CONDA_PREFIX")
# No sum of these is within 100 s below an idle timeout, so the real duration of a scenario has no effect.
CLOCK_INCREMENTS = (350, 350, 10500, 31500)
# Lines on stderr that the model does not predict.
UNMODELED_NOTICES = ("has a separate instance for", "keeps its original settings")
LOCK_NOTICES = ("warning: waiting for another write", "hint: if writes can safely overlap")


def parse_error(output):
    """Return the JSON error object on the last line of `output.stderr`."""
    return json.loads(output.stderr.splitlines()[-1])["error"]


def parse_response(output):
    """Return the only row of a session command, or the JSON text in a tool's result."""
    parsed_output = json.loads(output.stdout)
    return parsed_output[0] if isinstance(parsed_output, list) else json.loads(parsed_output["content"][0]["text"])


def parse_result(output, allowed_notices=UNMODELED_NOTICES):
    assert output.exit_code in (0, 3), output
    if output.exit_code == 3:
        assert output.stdout == ""
        return Result(Rejection(parse_error(output)["kind"]), frozenset(), {})
    known_texts = [*allowed_notices, *(report.value for report in Report)]
    unknown_lines = [line for line in output.stderr.splitlines() if not any(text in line for text in known_texts)]
    assert unknown_lines == []
    reports = frozenset(report for report in Report if report.value in output.stderr)
    return Result(None, reports, parse_response(output))


class Scenario:
    """One random sequence of steps, from an empty home."""

    def __init__(self, driver, generator):
        self._driver = driver
        self._random = generator
        self.history = []
        self.model = SessionModel(
            {
                "memory": Entry(has_store=False, is_persistent=False),
                "store": Entry(has_store=True, is_persistent=False),
                "persistent-memory": Entry(has_store=False, is_persistent=True),
                "persistent-store": Entry(has_store=True, is_persistent=True),
            }
        )
        self._store_names = [name for name, entry in self.model.entries.items() if entry.has_store]
        self._projects = dict.fromkeys(CALLERS, driver.projects[0])
        self._tenants = dict.fromkeys(CALLERS)
        self._subdirectories = dict.fromkeys(CALLERS, "")
        self._ignored_variables = {caller: {} for caller in CALLERS}
        self._entry_name = "memory"  # consecutive steps mostly concern one entry, so that their effects interact
        self._item_count = 0
        for name in self.model.entries:
            driver.install_mock(name)
        for name in self._store_names:
            driver.write_store(name, [])
        driver.write_config(self.model.entries)

    def run_step(self):
        step_weights = {
            self._read: 400,
            self._write: 280,
            self._write_in_parallel: 10,
            self._call_in_sandbox: 25,
            self._change_subdirectory: 50,
            self._change_project: 25,
            self._change_ignored_variable: 60,
            self._change_tenant: 45,
            self._edit_entry: 6,
            self._edit_store: 8,
            self._edit_source: 6,
            self._advance_clock: 5,
            self._kill_server: 8,
            self._kill_daemon: 1,
            self._stop_session: 12,
        }
        if self._random.random() < 0.04:
            self._entry_name = self._random.choices(list(self.model.entries), (4, 3, 1, 1))[0]
        (step,) = self._random.choices(list(step_weights), list(step_weights.values()))
        caller = self._random.choice(list(CALLERS))
        self.history.append(f"{step.__name__.lstrip('_')}: {caller}, {self._entry_name}")
        step(caller)
        self.model.counts["steps"] += 1
        self._check_state()

    def _check_state(self):
        self.model.check_processes(self._driver.list_running_pids())
        for name in self._store_names:
            self.model.check_store(name, self._driver.read_store(name))

    # ---- Commands ----

    def _generate_item(self):
        self._item_count += 1
        return f"item{self._item_count}"

    def _build_call(self, caller, is_write=False, is_sandboxed=False):
        item = self._generate_item() if is_write else None
        return Call(caller, self._entry_name, self._projects[caller], self._tenants[caller], item, is_sandboxed)

    def _run_command(self, call, argv):
        cwd = os.path.normpath(os.path.join(call.project, self._subdirectories[call.caller]))
        variables = {**CALLERS[call.caller], **self._ignored_variables[call.caller]}
        if call.tenant:
            variables["TENANT"] = call.tenant
        output = self._driver.run_command(argv, cwd, variables, call.is_sandboxed)
        summary = re.sub(r'\\"items\\": \[.*?\], ', "", output.stdout).strip()
        context = f"{call.caller} in {os.path.basename(call.project)}, TENANT={call.tenant}"
        command = ("sandboxed: " if call.is_sandboxed else "") + shlex.join(argv)
        self.history.append(f"  {context}: {command}\n    exit {output.exit_code} {summary} {output.stderr.strip()}")
        return output

    def _run_call(self, call, *arguments):
        tool_arguments = ["append", f"item={call.item}"] if call.item else ["read"]
        return self._run_command(call, ["call", call.entry, *tool_arguments, *arguments, "--json"])

    def _check_call(self, call):
        output = self._run_call(call)
        result = parse_result(output)
        self.model.check_call(call, result)
        if result.rejection is Rejection.DIFFERENCE and self._random.random() < 0.5:
            self._check_state()
            self._resolve_rejection(call, parse_error(output)["fix"])

    def _resolve_rejection(self, call, hint):
        """Run one of the two commands in `hint`. The repeated call must then succeed."""
        commands = dict(re.findall(r"(?m): mcpc (?=session (\w+))(.+)$", hint))
        assert list(commands) == ["start", "restart"]
        action = self._random.choice(list(commands))
        result = parse_result(self._run_command(call, [*shlex.split(commands[action]), "--json"]))
        if action == "start":
            self.model.check_session_start(call, result)
        else:
            self.model.check_session_restart(call, result, self._driver.list_running_pids())
        self.model.counts[f"session {action}"] += 1
        self._check_state()
        result = parse_result(self._run_call(call))
        assert result.rejection is None
        self.model.check_call(call, result)

    def _read(self, caller):
        self._check_call(self._build_call(caller))

    def _write(self, caller):
        self._check_call(self._build_call(caller, is_write=True))

    def _call_in_sandbox(self, caller):
        self._check_call(self._build_call(caller, is_write=self._random.random() < 0.5, is_sandboxed=True))

    def _is_order_independent(self, call, other_calls):
        """Return whether `call` succeeds, and leaves the same instances, in any order with `other_calls`."""
        model = self.model
        if model.predict_rejection(call):
            return False
        instances = model.get_session(call).instances
        if len(instances) > 1 or any(instance.tenant != call.tenant for instance in instances):
            return False
        if call.is_sandboxed and any(call.caller in instance.state_users for instance in instances):
            return False
        for other_call in other_calls:
            is_same_instance = other_call.project == call.project and not (other_call.is_sandboxed or call.is_sandboxed)
            if not is_same_instance and (model.is_persistent(call) or model.is_persistent(other_call)):
                return False
        return True

    def _write_in_parallel(self, first_caller):
        calls = []
        for caller in CALLERS:
            call = self._build_call(caller, is_write=True, is_sandboxed=self._random.random() < 0.2)
            call = call._replace(tenant=self._tenants[first_caller])
            if self._is_order_independent(call, calls):
                calls.append(call)
        if len(calls) < 2:
            return self._write(first_caller)
        with concurrent.futures.ThreadPoolExecutor(len(calls)) as executor:
            outputs = list(executor.map(lambda call: self._run_call(call, "delay=0.005"), calls))
        results = [parse_result(output, (*UNMODELED_NOTICES, *LOCK_NOTICES)) for output in outputs]
        self.model.check_parallel_writes(calls, results)
        self.model.counts["parallel writes"] += len(calls)

    def _stop_session(self, caller):
        call = self._build_call(caller)
        output = self._run_command(call, ["session", "stop", call.entry])
        assert output.exit_code == 0, output
        self.model.stop_session(call)

    # ---- Changes between commands ----

    def _change_subdirectory(self, caller):
        self._subdirectories[caller] = "" if self._subdirectories[caller] else "sub"

    def _change_project(self, caller):
        self._projects[caller] = self._random.choices(self._driver.projects, (5, 1))[0]

    def _change_ignored_variable(self, caller):
        self._ignored_variables[caller][self._random.choice(IGNORED_VARIABLES)] = str(self._random.randrange(3))

    def _change_tenant(self, caller):
        self._tenants[caller] = self._random.choices(TENANTS, (6, 2, 1))[0]

    def _edit_entry(self, caller):
        self.model.entries[self._entry_name].revision += 1
        self._driver.write_config(self.model.entries)

    def _edit_store(self, caller):
        name = self._entry_name if self._entry_name in self._store_names else self._random.choice(self._store_names)
        items = [*self.model.entries[name].store_items, self._generate_item()]
        self._driver.write_store(name, items)
        self.model.replace_store(name, items)

    def _edit_source(self, caller):
        self._driver.edit_source(self._entry_name)
        self.model.entries[self._entry_name].source_version += 1

    def _advance_clock(self, caller):
        seconds = self._random.choice(CLOCK_INCREMENTS)
        self.history.append(f"  {seconds} s")
        self._driver.advance_clock(seconds)
        self.model.advance_clock(seconds)

    def _kill_server(self, caller):
        if instances := self.model.get_session(self._build_call(caller)).instances:
            pid = self._random.choice(instances).pid
            self.history.append(f"  process {pid}")
            self._driver.kill_server(pid)
            self.model.kill_servers([pid])

    def _kill_daemon(self, caller):
        self._driver.kill_daemon()
        self.model.kill_servers(self.model.list_pids())
