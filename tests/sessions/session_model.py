"""An executable model of docs/sessions.md for local servers. It does not import mcpc, and does no I/O.

Each `check_` method takes the observed result of one command, asserts that the rules allow it, and updates the model.
"""

import collections
import dataclasses
import enum
import itertools
from typing import NamedTuple, Optional

IDLE_TIMEOUT = 600
STATEFUL_IDLE_TIMEOUT = 8 * 3600
MAX_INSTANCES_PER_KEY = 4
SCRIPT = "script"  # every other caller is an agent


class Report(enum.Enum):
    """A line on stderr that the decision table requires. The value is a substring of that line."""

    STATE_LOST = "was restarted and its in-memory state is lost"
    SEPARATE_INSTANCE = "started a separate instance"
    TEMPORARY_INSTANCE = "runs in a temporary instance"
    PERSISTENT_START = "started a new persistent instance"


class Rejection(enum.Enum):
    """A reason for exit 3. The value is the error's `kind`."""

    DIFFERENCE = "session_changed"
    TERMINATED = "session_lost"
    HIDDEN = "session_hidden"
    NO_DAEMON = "daemon_unavailable"


class Termination(enum.Enum):
    REPLACED = enum.auto()  # because its entry, its store or its source changed
    IDLE_TIMEOUT = enum.auto()
    OTHER = enum.auto()


class Call(NamedTuple):
    caller: str
    entry: str
    project: str
    tenant: Optional[str]  # the value of TENANT, a variable that mcpc compares
    item: Optional[str] = None  # set for a write
    is_sandboxed: bool = False


class Result(NamedTuple):
    rejection: Optional[Rejection]
    reports: frozenset
    response: dict  # the mock's description of its process; for a session command, only "pid" is used


@dataclasses.dataclass
class Entry:
    has_store: bool
    is_persistent: bool
    revision: int = 0
    source_version: int = 0
    store_version: int = 0
    store_items: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Instance:
    pid: int
    tenant: Optional[str]
    revision: int
    source_version: int
    store_version: int
    items: list
    is_persistent: bool = False  # the session type of its latest command
    idle_seconds: int = 0
    last_use_index: int = 0
    users: set = dataclasses.field(default_factory=set)
    state_users: set = dataclasses.field(default_factory=set)  # not empty if it is stateful
    accepted_tenants: set = dataclasses.field(default_factory=set)  # of (caller, tenant)


@dataclasses.dataclass
class StateLoss:
    """The termination of a stateful instance."""

    termination: Termination
    was_persistent: bool
    unnotified_users: set
    is_reported: bool = False  # to any caller


@dataclasses.dataclass
class Session:
    """The state of one entry in one project."""

    instances: list = dataclasses.field(default_factory=list)
    state_losses: list = dataclasses.field(default_factory=list)
    is_pinned: bool = False  # by `session start`


class Selection(NamedTuple):
    """How a call relates to the running instances of its session."""

    outdated_instances: list  # the call terminates these even if it is rejected
    usable_instances: list
    blocking_instances: list  # protected for the caller, and different from what the call would start


class SessionModel:
    def __init__(self, entries):
        self.entries = entries
        self.sessions = collections.defaultdict(Session)  # by entry name and project
        self.counts = collections.Counter()
        self._use_indexes = itertools.count()

    def list_pids(self):
        return [instance.pid for session in self.sessions.values() for instance in session.instances]

    def get_session(self, call):
        return self.sessions[call.entry, call.project]

    def is_persistent(self, call):
        return self.entries[call.entry].is_persistent or self.get_session(call).is_pinned

    # ---- The decision table ----

    def _is_protected(self, instance, call):
        is_agent_user = call.caller != SCRIPT and call.caller in instance.state_users
        return is_agent_user or bool(instance.state_users and self.is_persistent(call))

    def _is_outdated(self, instance, call):
        entry = self.entries[call.entry]
        if instance.revision != entry.revision:
            return True
        if instance.store_version != entry.store_version:
            return not (instance.state_users and self.is_persistent(call))
        if instance.source_version != entry.source_version:
            return not (self._is_protected(instance, call) or instance.state_users - {SCRIPT})
        return False

    def _is_current(self, instance, call):
        entry = self.entries[call.entry]
        if (instance.store_version, instance.source_version) != (entry.store_version, entry.source_version):
            return False
        return instance.tenant == call.tenant or (call.caller, call.tenant) in instance.accepted_tenants

    def select_instances(self, call):
        instances = self.get_session(call).instances
        outdated_instances = [instance for instance in instances if self._is_outdated(instance, call)]
        remaining_instances = [instance for instance in instances if instance not in outdated_instances]
        protected_instances = [instance for instance in remaining_instances if self._is_protected(instance, call)]
        own_instances = [instance for instance in protected_instances if call.caller in instance.state_users]
        usable_instances = [
            instance for instance in own_instances or remaining_instances if self._is_current(instance, call)
        ]
        return Selection(
            outdated_instances, usable_instances, [] if usable_instances else own_instances or protected_instances
        )

    def _list_rejecting_losses(self, call):
        is_agent = call.caller != SCRIPT
        return [
            state_loss
            for state_loss in self.get_session(call).state_losses
            if call.caller in state_loss.unnotified_users
            and state_loss.termination is not Termination.REPLACED
            and (is_agent or (state_loss.was_persistent and state_loss.termination is not Termination.IDLE_TIMEOUT))
        ]

    def predict_rejection(self, call):
        if call.is_sandboxed:
            if self.is_persistent(call):
                return Rejection.NO_DAEMON
            for instance in self.get_session(call).instances:
                if self._is_protected(instance, call) or (instance.is_persistent and instance.state_users):
                    return Rejection.HIDDEN
        if self._list_rejecting_losses(call):
            return Rejection.TERMINATED
        if not call.is_sandboxed and self.select_instances(call).blocking_instances:
            return Rejection.DIFFERENCE
        return None

    # ---- State transitions ----

    def _terminate(self, session, instances, termination):
        for instance in list(instances):
            session.instances.remove(instance)
            if instance.state_users:
                session.state_losses.append(StateLoss(termination, instance.is_persistent, set(instance.state_users)))

    def _restart(self, session, instances):
        self.counts["restarts"] += len(instances)
        self._terminate(session, instances, Termination.REPLACED)

    def _acknowledge_losses(self, call, state_losses):
        for state_loss in state_losses:
            state_loss.unnotified_users.discard(call.caller)
            state_loss.is_reported = True
        session = self.get_session(call)
        session.state_losses = [
            state_loss
            for state_loss in session.state_losses
            if state_loss.unnotified_users or not state_loss.is_reported
        ]

    def _create_instance(self, call, pid):
        self.counts["starts"] += 1
        entry = self.entries[call.entry]
        return Instance(pid, call.tenant, entry.revision, entry.source_version, entry.store_version, entry.store_items)

    def _start_shared_instance(self, call, pid):
        session = self.get_session(call)
        unshared_instances = [
            instance for instance in session.instances if not instance.state_users and instance.users <= {call.caller}
        ]
        self._restart(session, unshared_instances)
        if len(session.instances) == MAX_INSTANCES_PER_KEY:
            self._terminate(session, [min(session.instances, key=rank_for_eviction)], Termination.OTHER)
        session.instances.append(self._create_instance(call, pid))
        return session.instances[-1]

    def _record_use(self, instance, call):
        instance.is_persistent = self.is_persistent(call)
        instance.idle_seconds = 0
        instance.last_use_index = next(self._use_indexes)
        instance.users.add(call.caller)
        if call.item or instance.state_users or instance.is_persistent:
            instance.state_users.add(call.caller)
        if call.item:
            instance.items = [*instance.items, call.item]
            if self.entries[call.entry].has_store:
                self.replace_store(call.entry, instance.items)
                instance.store_version = self.entries[call.entry].store_version

    def replace_store(self, entry_name, items):
        self.entries[entry_name].store_items = items
        self.entries[entry_name].store_version += 1

    def kill_servers(self, pids):
        for session in self.sessions.values():
            killed_instances = [instance for instance in session.instances if instance.pid in pids]
            self._terminate(session, killed_instances, Termination.OTHER)

    def advance_clock(self, seconds):
        for session in self.sessions.values():
            for instance in list(session.instances):
                instance.idle_seconds += seconds
                if instance.idle_seconds > (STATEFUL_IDLE_TIMEOUT if instance.state_users else IDLE_TIMEOUT):
                    self._terminate(session, [instance], Termination.IDLE_TIMEOUT)

    def stop_session(self, call):
        session = self.get_session(call)
        own_instances = [instance for instance in session.instances if call.caller in instance.state_users]
        used_instances = [instance for instance in session.instances if call.caller in instance.users]
        self._terminate(session, own_instances or used_instances or session.instances, Termination.OTHER)
        self._acknowledge_losses(call, session.state_losses)
        session.is_pinned = False

    # ---- Checks ----

    def _check_serving_instance(self, call, pid):
        """Return the instance `pid` that served `call`, and the reports that its selection requires."""
        session = self.get_session(call)
        running_pids = self.list_pids()
        has_stateful_instance = any(instance.state_users for instance in session.instances)
        if call.is_sandboxed:
            assert pid not in running_pids, "a sandboxed command reached an instance of the daemon"
            is_reported = has_stateful_instance or call.item
            return self._create_instance(call, pid), {Report.TEMPORARY_INSTANCE} if is_reported else set()
        selection = self.select_instances(call)
        self._restart(session, selection.outdated_instances)
        if selection.usable_instances:
            usable_instances = {instance.pid: instance for instance in selection.usable_instances}
            assert pid in usable_instances, (
                f"invariants 1, 2 and 5: process {pid} served the call; expected one of {usable_instances}"
            )
            return usable_instances[pid], set()
        assert pid not in running_pids, f"invariant 2: process {pid} is stale, or has other variables"
        reports = {Report.PERSISTENT_START} if self.is_persistent(call) else set()
        if any(instance.state_users for instance in session.instances):
            reports.add(Report.SEPARATE_INSTANCE)
        return self._start_shared_instance(call, pid), reports

    def _report_losses(self, call, instance):
        """Return the expected reports of state loss: to each user of that state, and to the next first caller."""
        if call.caller in instance.users:
            return set()
        state_losses = [
            state_loss
            for state_loss in self.get_session(call).state_losses
            if call.caller in state_loss.unnotified_users or not (state_loss.is_reported or instance.users)
        ]
        self._acknowledge_losses(call, state_losses)
        return {Report.STATE_LOST} if state_losses else set()

    def _check_outcome(self, call, result):
        """Check all of `result` but its reports. Return the expected reports."""
        expected_rejection = self.predict_rejection(call)
        invariant = 1 if expected_rejection else 5
        assert result.rejection is expected_rejection, f"invariant {invariant}: wrong rejection of {call}"
        self.counts["calls"] += 1
        self.counts["reports"] += len(result.reports)
        if result.rejection:
            self.counts["rejections"] += 1
            self.counts[f"rejections: {result.rejection.name.lower()}"] += 1
            if result.rejection is Rejection.TERMINATED:
                self._acknowledge_losses(call, self._list_rejecting_losses(call))
            elif result.rejection is Rejection.DIFFERENCE:
                self._restart(self.get_session(call), self.select_instances(call).outdated_instances)
            return set()
        instance, expected_reports = self._check_serving_instance(call, result.response["pid"])
        expected_reports |= self._report_losses(call, instance)
        self._record_use(instance, call)
        assert result.response["revision"] == self.entries[call.entry].revision, "invariant 2: stale entry"
        assert result.response["tenant"] == instance.tenant, "invariant 2: wrong variable"
        assert result.response["cwd"] == call.project, "invariant 2: wrong working directory"
        assert result.response["items"] == instance.items, "invariants 1 and 4: wrong items"
        self.counts.update(f"reports: {report.name.lower()}" for report in result.reports)
        return expected_reports

    def check_call(self, call, result):
        expected_reports = self._check_outcome(call, result)
        assert result.reports == expected_reports, f"wrong reports for {call}"

    def check_parallel_writes(self, calls, results):
        """Check the writes in the order in which they ran. Which caller reports a loss depends on timing."""
        assert [result.rejection for result in results] == [None] * len(calls), "invariant 5: rejected write"
        expected_reports = set()
        for call, result in sorted(zip(calls, results), key=lambda pair: len(pair[1].response["items"])):
            expected_reports |= self._check_outcome(call, result)
        is_loss_reported = any(Report.STATE_LOST in result.reports for result in results)
        assert is_loss_reported == (Report.STATE_LOST in expected_reports), "wrong report of a loss"

    def check_session_start(self, call, result):
        """Check `session start` after the rejection of `call`. It also accepts a changed store, and so its loss."""
        blocking_instances = {instance.pid: instance for instance in self.select_instances(call).blocking_instances}
        assert result.rejection is None
        assert result.response["pid"] in blocking_instances, "session start did not keep the instance"
        instance = blocking_instances[result.response["pid"]]
        instance.accepted_tenants.add((call.caller, call.tenant))
        instance.store_version = self.entries[call.entry].store_version
        instance.source_version = self.entries[call.entry].source_version
        self.get_session(call).is_pinned = True
        expected_reports = self._report_losses(call, instance)
        assert result.reports == expected_reports
        self._record_use(instance, call._replace(item=None))

    def check_session_restart(self, call, result, running_pids):
        """Check `session restart` after the rejection of `call`. It stops only the instances that caused it."""
        session = self.get_session(call)
        assert result.rejection is None
        stopped_instances = [
            instance for instance in self.select_instances(call).blocking_instances if instance.pid not in running_pids
        ]
        assert stopped_instances, "session restart stopped none of the instances that caused the rejection"
        self._terminate(session, stopped_instances, Termination.OTHER)
        self._acknowledge_losses(call, session.state_losses)
        instance, expected_reports = self._check_serving_instance(call, result.response["pid"])
        assert result.reports - {Report.SEPARATE_INSTANCE} == expected_reports - {Report.SEPARATE_INSTANCE}
        self._record_use(instance, call._replace(item=None))

    def check_processes(self, running_pids):
        expected_pids = set(self.list_pids())
        assert expected_pids - running_pids == set(), "invariants 3 and 5: an instance was terminated needlessly"
        assert running_pids - expected_pids == set(), "an instance runs that the rules terminate or never start"

    def check_store(self, entry_name, items):
        assert items == self.entries[entry_name].store_items, f"invariant 4: wrong items in the store of {entry_name}"


def rank_for_eviction(instance):
    is_protected = bool(instance.state_users if instance.is_persistent else instance.state_users - {SCRIPT})
    return is_protected, bool(instance.state_users), instance.last_use_index
