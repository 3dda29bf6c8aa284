"""Common commands on real servers, and the slower ways to run mcpc, relative to the interpreter's startup."""

import shutil
import subprocess

from bench.entries import (
    BENCH_DIRECTORY,
    ECHO_CALL,
    ECHO_OUTPUT,
    EVERYTHING_ARGV,
    EVERYTHING_ENTRY,
    configure_core_servers,
)
from bench.timing import EMPTY_INTERPRETER_ARGV, PYTHON, build_command_case, create_runner, measure_medians, print_table
from harness import ROOT, SOURCE, is_running, wait_until


def install_with_pip(directory):
    source_directory = directory / "source"
    source_directory.mkdir()
    for name in ("mcpc.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source_directory)
    subprocess.run([PYTHON, "-m", "venv", directory / "venv"], check=True)
    subprocess.run([directory / "venv" / "bin" / "pip", "install", "-qq", source_directory], check=True)
    return str(directory / "venv" / "bin" / "mcpc")


def build_rows(durations):
    """Return a row for each of `durations`, relative to its entry "interpreter"."""
    interpreter_duration = durations.pop("interpreter")
    return [(name, duration, duration / interpreter_duration) for name, duration in durations.items()]


def measure_warm_commands():
    with create_runner() as cli, create_runner() as pip_cli, create_runner() as script_cli:
        configure_core_servers(cli)
        pip_cli.mcpc_command = [install_with_pip(pip_cli.tmp)]
        pip_cli.configure(everything=EVERYTHING_ENTRY)
        script_cli.mcpc_command = [PYTHON, str(SOURCE)]
        script_cli.configure(everything=EVERYTHING_ENTRY)
        cases = {
            "interpreter": build_command_case(cli, EMPTY_INTERPRETER_ARGV),
            "`list-tools`": build_command_case(cli, cli.build_argv("list-tools", "everything"), b"echo("),
            "`search`": build_command_case(cli, cli.build_argv("search", "read a text file"), b"read_text_file"),
            "Overview": build_command_case(cli, cli.build_argv(), b"convert_time"),
            "`call`, pip install": build_command_case(pip_cli, pip_cli.build_argv(*ECHO_CALL), ECHO_OUTPUT),
        }
        script_cases = {
            "interpreter": cases["interpreter"],
            "`call`, `python3 mcpc.py`": build_command_case(script_cli, script_cli.build_argv(*ECHO_CALL), ECHO_OUTPUT),
        }
        return build_rows(measure_medians(cases, 50)) + build_rows(measure_medians(script_cases, 5))


def measure_first_calls():
    """Return the rows of calls that start their server, minus the time of a minimal client that does the same."""
    with create_runner() as cli:

        def stop_daemon():
            status = cli("daemon", "status", "--json", exit_code=None).parse_json()
            if status.get("pid"):
                cli.stop_daemon()
                wait_until(lambda: not is_running(status["pid"]))

        cli.configure(everything=EVERYTHING_ENTRY)
        minimal_argv = [PYTHON, "-IS", str(BENCH_DIRECTORY / "minimal_client.py"), *EVERYTHING_ARGV]
        overhead_cases = {
            "Overhead without daemon": build_command_case(cli, cli.build_argv(*ECHO_CALL, "--no-daemon"), ECHO_OUTPUT),
            "Overhead of starting it": build_command_case(cli, cli.build_argv(*ECHO_CALL), ECHO_OUTPUT),
        }
        cases = {
            "interpreter": build_command_case(cli, EMPTY_INTERPRETER_ARGV),
            "minimal": build_command_case(cli, minimal_argv, ECHO_OUTPUT),
            **overhead_cases,
        }
        durations = measure_medians(cases, 11, {"interpreter": stop_daemon})  # once per round
    minimal_duration = durations.pop("minimal")
    for name in overhead_cases:
        durations[name] -= minimal_duration
    return build_rows(durations)


def measure_commands():
    print_table("Commands", ("Command", "ms", "Interpreter starts"), measure_warm_commands() + measure_first_calls())
