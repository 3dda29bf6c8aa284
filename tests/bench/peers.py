"""A repeated `echo` call to server-everything over stdio: mcpc compared with other clients."""

from bench.entries import ECHO_CALL, ECHO_OUTPUT, EVERYTHING_ENTRY
from bench.peer_clients import ApifyMcpc, Mcpdo, Mcporter
from bench.timing import build_command_case, create_runner, measure_medians, print_table


def measure_local_calls():
    with (
        create_runner() as cli,
        Mcporter.open(EVERYTHING_ENTRY) as mcporter,
        Mcporter.open({**EVERYTHING_ENTRY, "lifecycle": "keep-alive"}) as keep_alive_mcporter,
        ApifyMcpc.open(EVERYTHING_ENTRY) as apify,
        Mcpdo.open(EVERYTHING_ENTRY) as mcpdo,
    ):
        cli.configure(everything=EVERYTHING_ENTRY)
        apify.connect()
        mcpdo.connect()
        cases = {
            "mcpc": build_command_case(cli, cli.build_argv(*ECHO_CALL), ECHO_OUTPUT),
            f"{Mcporter.get_label()}, default": mcporter.call_echo,
            f"{Mcporter.get_label()}, keep-alive": keep_alive_mcporter.call_echo,
            f"{ApifyMcpc.get_label()}, session": apify.call_echo,
            f"{Mcpdo.get_label()}, session": mcpdo.call_echo,
        }
        durations = measure_medians(cases, 7)
    rows = [(name, duration, duration / durations["mcpc"]) for name, duration in durations.items()]
    print_table("Other clients", ("Client", "ms", "Ratio"), rows)
