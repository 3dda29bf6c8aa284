"""`mcpc serve` compared with cli-mcp-server."""

from bench.minimal_client import MinimalClient
from bench.timing import MCPC_COMMAND, create_runner, measure_medians, print_table
from interop.real_servers import LEGACY_BIN

ARGV_BY_SERVER = {"`mcpc serve`": [*MCPC_COMMAND, "serve"], "cli-mcp-server": [str(LEGACY_BIN / "cli-mcp-server")]}


def measure_command_servers():
    with create_runner() as cli:
        env = {**cli.env, "ALLOWED_DIR": str(cli.cwd)}
        (cli.cwd / "note.txt").write_text("hello")

        def call_tool(client):
            assert client.call_tool("run_command", {"command": "cat note.txt"})["content"][0]["text"] == "hello"

        startup_durations = measure_medians(
            {name: lambda argv=argv: MinimalClient(argv, env).close() for name, argv in ARGV_BY_SERVER.items()}, 5
        )
        clients = {name: MinimalClient(argv, env) for name, argv in ARGV_BY_SERVER.items()}
        call_durations = measure_medians(
            {name: lambda client=client: call_tool(client) for name, client in clients.items()}, 200
        )
        for client in clients.values():
            client.close()
    rows = [(name, startup_durations[name], call_durations[name]) for name in ARGV_BY_SERVER]
    print_table("Command server", ("Server", "Startup, ms", "Call, ms"), rows)
