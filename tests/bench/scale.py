"""Every command at a typical size and at ten times that size, with and without the daemon."""

import contextlib
import functools
import json
import subprocess
from typing import Callable, NamedTuple, Optional

from bench.entries import SCALABLE_SERVER_ARGV, build_scalable_entry
from bench.timing import (
    PYTHON,
    build_command_case,
    create_runner,
    measure_medians,
    open_client,
    print_table,
    write_file,
)
from harness import SOURCE, find_free_port, run_server
from servers.oauth_mock import enable_device_flow, run_protected_server
from servers.oauth_user import fetch_redirect_url, get_token_path, start_pending_login

SCALE_FACTORS = (1, 10)
MODES = ("daemon", "no_daemon")
ROUND_COUNT = 3
ECHO_CALL = ("call", "s", "echo", "text=hi")


class Case(NamedTuple):
    """The timed function of each mode that applies, and an untimed `setup` that precedes each run."""

    daemon: Optional[Callable] = None
    no_daemon: Optional[Callable] = None
    setup: Optional[Callable] = None


def build_call_case(cli):
    return Case(
        daemon=build_command_case(cli, cli.build_argv(*ECHO_CALL)),
        no_daemon=build_command_case(cli, cli.build_argv("--no-daemon", *ECHO_CALL)),
    )


class Workload:
    """Builds the servers, files and cases of one `scale_factor`. Each `build_*_cases` returns cases by row name."""

    def __init__(self, stack, scale_factor):
        self.stack = stack
        self.scale_factor = scale_factor
        self.cli = stack.enter_context(create_runner())
        port = find_free_port()
        stack.enter_context(run_server([*SCALABLE_SERVER_ARGV, "web", 10, 10, port], port))
        self.address = f"127.0.0.1:{port}"
        self.entry = build_scalable_entry("s", 100 * scale_factor)
        self.cli.configure(
            s=self.entry,
            paged=build_scalable_entry("paged", 100 * scale_factor, 2),
            skills=build_scalable_entry("skills", 20 * scale_factor),
            verbose=build_scalable_entry("verbose", 200 * scale_factor),
            web={"url": self.address},
        )

    def write_config(self, directory_name, entries, **top_level_keys):
        """Write a config file in its own directory, and return the flags that select it."""
        text = json.dumps({"mcpServers": entries, **top_level_keys})
        return "--config", write_file(self.cli, f"{directory_name}/servers.json", text)

    def write_repeated_text(self, name, text, count):
        return write_file(self.cli, name, text * count * self.scale_factor)

    def build_case(self, *arguments, modes=MODES, stdin_path=None, setup=None):
        argv_by_mode = {
            "daemon": self.cli.build_argv(*arguments),
            "no_daemon": self.cli.build_argv("--no-daemon", *arguments),
        }
        functions = {mode: build_command_case(self.cli, argv_by_mode[mode], stdin_path=stdin_path) for mode in modes}
        return Case(**functions, setup=setup)

    def build_discovery_cases(self):
        entries = {f"s{index}": build_scalable_entry(f"s{index}", 100) for index in range(5 * self.scale_factor)}
        config_flags = self.write_config("many", entries)
        hosts_path = self.write_repeated_text("hosts", f"{self.address}\n", 5)
        return {
            "Overview, 5 servers": self.build_case(*config_flags),
            "`search`, 5 servers": self.build_case("search", "find", "custmer", "invoices", *config_flags),
            "`list-servers -v`, 5": self.build_case("list-servers", "-v", *config_flags),
            "`agent-help`, 5 servers": self.build_case("agent-help", *config_flags),
            "`doctor`, 5 servers": self.build_case("doctor", *config_flags, modes=["daemon"]),
            "`-f`, 5 hosts": self.build_case("-f", hosts_path, "--json", modes=["no_daemon"]),
            "`search --server`": self.build_case("search", "find", "custmer", "invoices", "--server", "s"),
            "`list-tools`": self.build_case("list-tools", "s"),
            "`--refresh`, 50 pages": self.build_case("list-tools", "paged", "--refresh"),
            "`info`": self.build_case("info", "s", "echo"),
            "`TARGET`": self.build_case("s"),
            "`list-resources`": self.build_case("list-resources", "s"),
            "`list-prompts`": self.build_case("list-prompts", "s"),
            "`list-skills`, 20": self.build_case("list-skills", "skills"),
            "`read-skill`": self.build_case("read-skill", "skills", "refund-1"),
            "`skill`": self.build_case("skill", "s"),
            "Completion": self.build_case("_complete", "--", "mcpc call s "),
        }

    def build_call_cases(self):
        audit_flags = self.write_config("audited", {"s": self.entry}, auditLog=str(self.cli.tmp / "audit.jsonl"))
        headers = "".join(f"X-Header-{index}: value-{index}\n" for index in range(5 * self.scale_factor))
        headers_path = write_file(self.cli, "headers", headers)
        return {
            "`read`": self.build_case("read", "s", "note://1"),
            "`prompt`": self.build_case("prompt", "s", "prompt1"),
            "`call`": self.build_case(*ECHO_CALL),
            "`--retry --no-lock`": self.build_case(*ECHO_CALL, "--retry", 2, "--no-lock"),
            "`--dry-run`": self.build_case(*ECHO_CALL, "--dry-run"),
            "`call`, audited": self.build_case(*ECHO_CALL, *audit_flags),
            "`-H @FILE`, 5 headers": self.build_case("call", "web", "echo", "text=hi", "-H", f"@{headers_path}"),
        }

    def build_lock_cases(self):
        config_flags = self.write_config("locked", {"s": self.entry})
        self.cli("lock", *config_flags)
        return {
            "`call`, locked": self.build_case(*ECHO_CALL, *config_flags),
            "`lock`": self.build_case("lock", *config_flags),
            "`lock --check`": self.build_case("lock", "--check", *config_flags),
        }

    def build_data_cases(self):
        size = 1_000_000 * self.scale_factor
        text_path = self.write_repeated_text("text", "x", 1_000_000)
        rows_path = write_file(self.cli, "rows", json.dumps(list(range(10_000 * self.scale_factor))))
        objects_call = ("call", "s", "list_rows", f"objects={size // 10}")
        objects_path = write_file(self.cli, "objects.json", self.cli(*objects_call).stdout)
        query = "rows[?score > `900`].id"
        pagination_flags = ("--paginate", "cursor=nextCursor", "--max-pages", 500, "-q", "resources")
        return {
            "`key@=`, 1 MB": self.build_case("call", "s", "echo", f"text@={text_path}"),
            "`key@base64=`, 1 MB": self.build_case("call", "s", "echo", f"text@base64={text_path}"),
            "`key:=@`, 10,000 items": self.build_case("call", "s", "echo", f"rows:=@{rows_path}"),
            "`--save`, 1 MB": self.build_case("call", "s", "echo", f"size={size}", "--save", self.cli.tmp / "x.txt"),
            "`--trace`, 100 kB": self.build_case(*objects_call, "--trace"),
            "`--strict`, 100 kB": self.build_case(*objects_call, "--strict"),
            "`-q`, 100 kB": self.build_case(*objects_call, "-q", query),
            "`jmespath`, 100 kB": self.build_case("jmespath", query, objects_path),
            "`request --paginate`, 50 pages": self.build_case("request", "paged", "resources/list", *pagination_flags),
        }

    def build_bulk_cases(self):
        call = {"server": "s", "tool": "echo", "arguments": {"text": "hi"}}
        batch_path = self.write_repeated_text("batch", f"{json.dumps(call)}\n", 100)
        assertion_line = json.dumps({**call, "expect": "@ == 'hi'"})
        assertions_path = self.write_repeated_text("assertions", f"{assertion_line}\n", 100)
        lines_path = self.write_repeated_text("lines", "echo text=hi\n", 100)
        client = self.stack.enter_context(open_client(self.cli, "s"))
        call_indexes = range(100 * self.scale_factor)
        return {
            "`batch`, 100 calls": self.build_case("batch", batch_path),
            "`--junit`, 100 `expect`": self.build_case("batch", assertions_path, "--junit", self.cli.tmp / "junit.xml"),
            "`connect`, 100 calls": self.build_case("connect", "s", stdin_path=lines_path),
            "Library, 100 calls": Case(no_daemon=lambda: [client.call_tool("echo") for _ in call_indexes]),
        }

    def build_debugging_cases(self):
        self.cli("call", "verbose", "echo", "text=hi")

        def follow_log():
            with self.cli.start("logs", "verbose", "--follow", "--tail", 200 * self.scale_factor) as process:
                assert all(process.stdout.readline() for _ in range(200 * self.scale_factor))
                process.kill()

        instance_flags = ("--protocol-version", "legacy", "-e", "LEVEL=debug")
        return {
            "`lint`": self.build_case("lint", "s"),
            "`lint -e --protocol-version`": self.build_case("lint", "s", *instance_flags),
            "`logs`, 200 lines": self.build_case("logs", "verbose", "--tail", 200 * self.scale_factor),
            "`--follow`, 200 lines": Case(daemon=follow_log),
        }

    def build_daemon_cases(self):
        arguments = ("call", "s", "echo", f"size={100_000 * self.scale_factor}")
        pending_call_ids = []

        def start_elicitation():
            result = self.cli(*arguments, "elicit=true", "--json", exit_code=6)
            pending_call_ids.append(json.loads(result.stderr)["error"]["call"])

        def answer_elicitation():
            self.cli("answer", pending_call_ids.pop(), "accept")

        pids = []

        def start_instance():
            self.cli("session", "restart", "s")
            rows = self.cli("session", "list", "--json").parse_json()
            pids.extend(row["pid"] for row in rows if row["server"] == "s")

        def stop_instance():
            self.cli("session", "stop", "s", "--pid", pids.pop())

        detached_call_id = self.cli(*arguments, "--detach").stdout.strip()
        return {
            "`wait`, 100 kB": self.build_case("wait", detached_call_id, modes=["daemon"]),
            "`answer`, 100 kB": Case(daemon=answer_elicitation, setup=start_elicitation),
            "`session list`": self.build_case("session", "list"),
            "`session restart`": self.build_case("session", "restart", "s", modes=["daemon"]),
            "`session stop --pid`": Case(daemon=stop_instance, setup=start_instance),
        }

    def build_policy_cases(self):
        """These use a build whose machine config is in a temporary directory."""
        deny_globs = [f"s/unused{index}_*" for index in range(20 * self.scale_factor)]
        config = {"mcpServers": {"s": self.entry}, "policy": {"restricted": True, "denyTools": deny_globs}}
        source = SOURCE.read_text().replace("= get_machine_config_directory()", f"= {str(self.cli.cwd / 'etc')!r}")
        executable_path = self.cli.tmp / "mcpc"
        subprocess.run([PYTHON, write_file(self.cli, "mcpc.py", source), "_pack", executable_path], check=True)
        write_file(self.cli, "etc/mcp_servers.json", json.dumps(config))
        cli = self.stack.enter_context(create_runner([str(executable_path)]))
        return {"`call`, 20 policy rules": build_call_case(cli)}

    def build_login_cases(self):
        cli = self.stack.enter_context(create_runner())
        server = self.stack.enter_context(run_protected_server())
        enable_device_flow(server.provider)
        cli.configure(work={"url": server.url})
        cli("login", "work", "--device")
        document = json.loads(get_token_path(cli).read_text())
        [(key, credentials)] = document["entries"].items()
        document["entries"] = {f"{key}{index}": credentials for index in range(20 * self.scale_factor)}
        get_token_path(cli).write_text(json.dumps(document))

        def complete_login():
            cli("login", "--callback", fetch_redirect_url(start_pending_login(cli, "work")))

        return {
            "`login --device`, 20 logins": Case(no_daemon=lambda: cli("login", "work", "--device")),
            "`--no-browser`, `--callback`": Case(no_daemon=complete_login),
        }

    def build_config_cases(self):
        """These commands always run in the client process."""
        entries = {f"s{index}": build_scalable_entry("s", 2) for index in range(20 * self.scale_factor)}
        text = json.dumps({"mcpServers": entries}, indent=2)
        reset_config = functools.partial(write_file, self.cli, "mcp_servers.json", text)
        build_case = functools.partial(self.build_case, modes=["no_daemon"], setup=reset_config)
        return {
            "`add`, 20 servers": build_case("add", "new", "--project", "--", "true"),
            "`remove`, 20 servers": build_case("remove", "s1", "--project"),
            "`trust`, 20 servers": build_case("trust"),
        }

    def build_import_cases(self):
        cli = self.stack.enter_context(create_runner())
        history = [{"display": "x" * 200}] * 50
        projects = {f"/projects/{index}": {"history": history} for index in range(100 * self.scale_factor)}
        app_config = {"projects": projects, "mcpServers": {"s": build_scalable_entry("s", 2)}}
        (cli.home / ".claude.json").write_text(json.dumps(app_config))
        return {
            "`import`, 1 MB": Case(no_daemon=build_command_case(cli, cli.build_argv("import", "claude-code"))),
            "`call`, imported": build_call_case(cli),
        }


CASE_BUILDERS = (
    Workload.build_discovery_cases,
    Workload.build_call_cases,
    Workload.build_lock_cases,
    Workload.build_data_cases,
    Workload.build_bulk_cases,
    Workload.build_debugging_cases,
    Workload.build_daemon_cases,
    Workload.build_policy_cases,
    Workload.build_login_cases,
    Workload.build_config_cases,
    Workload.build_import_cases,
)


def measure_cell(cases, mode):
    """Return the milliseconds of `mode` in `cases`, one for each scale factor, as a cell such as "20→35"."""
    functions = {index: getattr(case, mode) for index, case in enumerate(cases)}
    if not functions[0]:
        return ""
    setups = {index: case.setup for index, case in enumerate(cases) if case.setup}
    return "→".join(f"{duration:,.0f}" for duration in measure_medians(functions, ROUND_COUNT, setups).values())


def generate_rows(workloads):
    for build_cases in CASE_BUILDERS:
        case_maps = [build_cases(workload) for workload in workloads]
        for name in case_maps[0]:
            cases = [case_map[name] for case_map in case_maps]
            yield name, *(measure_cell(cases, mode) for mode in MODES)


def measure_every_command():
    with contextlib.ExitStack() as stack:
        workloads = [Workload(stack, scale_factor) for scale_factor in SCALE_FACTORS]
        print_table("Two sizes", ("Command", "Daemon, ms", "No daemon, ms"), generate_rows(workloads))
