"""The interactive prompt on a pseudo-terminal, against server-everything and servers on the official SDKs."""

import re
import shlex
from urllib.parse import urlsplit

import pytest
from harness import SERVERS, find_free_port, run_server
from interop.real_servers import INSTALL_DIRECTORY, MODERN_BIN, NODE, build_node_entry, run_everything_server
from servers.notifying_setup import get_entry_argv
from terminal import Terminal

EVERYTHING_ENTRY = build_node_entry("mcp-server-everything")
TYPESCRIPT_EXAMPLE_SERVER = (
    INSTALL_DIRECTORY / "node_modules/@modelcontextprotocol/sdk/dist/esm/examples/server/simpleStreamableHttp.js"
)
CTRL_C = "\x03"
CTRL_D = "\x04"
CTRL_U = "\x15"


class InteractivePrompt(Terminal):
    def __init__(self, cli, *arguments, label="everything", **options):
        cli.configure(everything=EVERYTHING_ENTRY)
        super().__init__(cli, *arguments, **options)
        self._prompt_pattern = f"(?s)(.*?){re.escape(label)}> "
        self.banner = self.read_until_prompt()

    def read_until_prompt(self):
        return self.expect(self._prompt_pattern)[1]

    def enter_line(self, keys):
        """Type `keys` and Enter. Return the output between the echoed line and the next prompt."""
        self.type(keys + "\n")
        return self.read_until_prompt().partition("\n")[2]

    def list_completions(self, keys):
        """Return the sorted candidates that a double Tab lists after `keys`, and discard the line."""
        self.type(keys + "\t\t")
        candidates = self.read_until_prompt().partition("\n")[2].split()
        self.enter_line(CTRL_U)
        return sorted(candidates)

    def exit_prompt(self, keys=CTRL_D):
        self.type(keys)
        assert self.finish() == 0


@pytest.fixture(scope="module")
def port():
    with run_everything_server("streamableHttp") as url:
        yield urlsplit(url).port


def test_each_prompt_command_prints_expected_output(cli):
    prompt = InteractivePrompt(cli, "connect", "everything")
    assert "Connected to mcp-servers/everything" in prompt.banner
    assert "\nget-sum(a:num, b:num) [ro]\n  Returns the sum of two numbers\n" in prompt.banner
    for line, expected_output in {
        "echo message='two words'": "Echo: two words\n",
        'echo {"message": "it\'s JSON"}': "Echo: it's JSON\n",
        "call get-sum a=1 b=2": "is 3.",
        "get-sum a=1": "missing required key 'b'\nhint: usage: get-sum(a:num, b:num)",
        "list": "get-tiny-image()",
        "tool-details get-sum": "  a: First number\n",
        "resources": "demo://resource/dynamic/text/{resourceId}",
        "read demo://resource/dynamic/text/{resourceId} resourceId=2": "Resource 2:",
        "read demo://nothing": "not found",
        "prompts": "args-prompt(city, state?)",
        "prompt args-prompt city=Oslo": "user: What's weather in Oslo?",
        "status": "(legacy) over stdio",
        "help": "notifications [INTERVAL] [COUNT]",
    }.items():
        assert expected_output in prompt.enter_line(line)
        if line.split()[0] not in ("echo", "get-sum"):
            assert expected_output in prompt.enter_line("/" + line)
    assert "Resource 3:" in prompt.enter_line("demo://resource/dynamic/text/3")
    prompt.exit_prompt("quit\n")


def test_tab_completes_commands_tools_resources_and_prompts(cli):
    prompt = InteractivePrompt(cli, "connect", "everything")
    for keys, expected_candidates in {
        "prompt": ["prompt", "prompts"],
        "/re": ["/read", "/resources", "/restart"],
        "tool-details toggle-s": ["toggle-simulated-logging", "toggle-subscriber-updates"],
        "call get-sum ": ["a=", "b="],
        "get-annotated-message messageType=": ["messageType=debug", "messageType=error", "messageType=success"],
        "prompt completable-prompt department=S": ["department=Sales", "department=Support"],
    }.items():
        assert prompt.list_completions(keys) == expected_candidates
    assert prompt.enter_line("get-su\ta=1 \t2") == "The sum of 1 and 2 is 3.\n"
    assert "temperature" in prompt.enter_line("get-str\t\tN\t")  # New York, which needs quotes
    assert "Architecture" in prompt.enter_line("read d\ts\tar\t")
    assert prompt.enter_line("read demo://resource/dynamic/t\t\t7\t").startswith("Resource 7:")
    assert "promote Eve to the head of the Sales" in prompt.enter_line("prompt comp\td\tSa\t\tE\t")
    prompt.exit_prompt()


def assert_usable_after_interrupt(prompt):
    prompt.type(CTRL_C)
    prompt.read_until_prompt()
    assert prompt.enter_line("echo message=after") == "Echo: after\n"
    prompt.exit_prompt()


def test_prompt_supports_line_editing_history_progress_and_interrupt(cli):
    prompt = InteractivePrompt(cli, "connect", "everything")
    assert prompt.enter_line("cho message=ac\x1b[Db\x01e") == "Echo: abc\n"  # Left, then Ctrl-A
    assert prompt.enter_line("\x1b[A") == "Echo: abc\n"  # Up
    prompt.type("trigger-long-running-operation duration=600 steps=6000\n")
    prompt.expect(r"\d+/6000")
    assert_usable_after_interrupt(prompt)


def test_interrupt_during_elicitation_returns_to_prompt(cli):
    prompt = InteractivePrompt(cli, "connect", "everything")
    prompt.type("trigger-elicitation-request\n")
    prompt.expect(r"(?s)everything requests input: .*name \(.*\): ")
    prompt.type("Ada\n")
    prompt.expect(r"\): ")
    assert_usable_after_interrupt(prompt)


def test_notifications_command_runs_until_interrupt(cli):
    prompt = InteractivePrompt(cli, "connect", "everything")
    prompt.enter_line("toggle-simulated-logging")
    prompt.type("notifications\n")
    prompt.expect(r"message \[\w+\] \w+.level.message")
    assert_usable_after_interrupt(prompt)


def test_notifications_with_count_streams_from_typescript_sdk_example(cli_without_daemon):
    port = find_free_port()
    with run_server([NODE, TYPESCRIPT_EXAMPLE_SERVER], port, env={"MCP_PORT": str(port)}):
        prompt = InteractivePrompt(cli_without_daemon, "connect", f"127.0.0.1:{port}", label=f"127.0.0.1:{port}")
        assert re.findall(r"Periodic notification #(\d)", prompt.enter_line("notifications 10 3")) == ["1", "2", "3"]
        prompt.exit_prompt()


def test_notifications_with_count_streams_from_modern_server(cli_without_daemon):
    server_argv = [MODERN_BIN / "python", SERVERS / "notifying_sdk.py"]
    prompt = InteractivePrompt(cli_without_daemon, "connect", *server_argv, label="mcp")
    assert prompt.enter_line("grow name=added_tool") == "grown\n"
    assert prompt.enter_line("add\t") == "added_tool\n"
    notification_lines = prompt.enter_line("notifications 10 2").splitlines()[1:]
    assert notification_lines == ["tools/list_changed", "message [info] tick 1", "message [info] tick 2"]
    prompt.exit_prompt()


@pytest.mark.parametrize("target_form", ["url", "host:port", "variable", "argv", "command_string"])
def test_connect_accepts_each_target_form(cli, port, target_form):
    url = f"http://127.0.0.1:{port}/mcp"
    server_argv = [*get_entry_argv(EVERYTHING_ENTRY), "stdio"]
    arguments = {
        "url": [url],
        "host:port": [f"127.0.0.1:{port}"],
        "variable": [],
        "argv": ["-t", 40, server_argv[0], "--no-warnings", *server_argv[1:]],
        "command_string": [shlex.join(server_argv)],
    }[target_form]
    if cli.use_daemon:
        cli("daemon", "start")
    is_stdio = target_form in ("argv", "command_string")
    label = "mcp" if is_stdio else f"127.0.0.1:{port}"
    env = {"MCP_SERVER_URL": url if target_form == "variable" else None}
    prompt = InteractivePrompt(cli, "connect", *arguments, label=label, env=env)
    assert prompt.enter_line("ec\tm\thi") == "Echo: hi\n"
    assert ("over stdio" if is_stdio else "over http") in prompt.enter_line("status")
    prompt.exit_prompt()


def test_session_attach_shares_instance_and_keeps_it_running(cli_with_daemon):
    (cli_with_daemon.cwd / ".git").mkdir()  # makes the project root independent of the parent directories
    cli_with_daemon.configure(everything=EVERYTHING_ENTRY)
    cli_with_daemon("session", "start", "everything")
    assert "Started" in cli_with_daemon("call", "everything", "toggle-subscriber-updates").stdout
    prompt = InteractivePrompt(cli_with_daemon, "session", "attach", "everything")
    assert "Stopped" in prompt.enter_line("toggle-su\t")
    assert "Started" in prompt.enter_line("toggle-su\t")
    prompt.exit_prompt()
    assert "Stopped" in cli_with_daemon("call", "everything", "toggle-subscriber-updates").stdout


def test_help_and_listings_fit_80_columns(cli_with_daemon):
    prompt = InteractivePrompt(cli_with_daemon, "connect", "everything")
    outputs = [prompt.banner, *map(prompt.enter_line, ["help", "resources", "prompts", "status", "help get-env"])]
    prompt.exit_prompt()
    for command_line in ("--help", "", "-v", "list-tools everything -v", "info everything trigger-url-elicitation"):
        terminal = Terminal(cli_with_daemon, *command_line.split())
        assert terminal.finish() == 0
        outputs.append(terminal.text)
    assert all(outputs)
    output_lines = [line for output in outputs for line in output.splitlines() if not line.startswith("Example: ")]
    assert [line for line in output_lines if len(line) > 80] == []
