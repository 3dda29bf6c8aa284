"""The overview that mcpc prints when it has no command."""

import re

import pytest
from harness import Recorder

from mcpc import Catalog, render_overview

NOUNS = "invoice customer refund payout dispute coupon".split()
LARGE_CATALOG = {f"{verb}_{noun}_{number}": {} for verb in ("get", "list") for noun in NOUNS for number in range(30)}


def test_overview_summarizes_large_server_and_lists_small_server(cli_without_daemon, tmp_path):
    large_server = Recorder(tmp_path / "large", LARGE_CATALOG)
    small_server = Recorder(tmp_path / "small")
    cli_without_daemon.configure(pay={**large_server.entry, "description": "Card payments."}, small=small_server.entry)
    large_server_line, small_server_line, _ = cli_without_daemon().stdout.splitlines()
    assert large_server_line == f"pay (Card payments): 360 tools: {', '.join(NOUNS)}"
    assert small_server_line == "small: echo"
    for arguments in (["-v"], ["--json"], ["list-tools"], ["list-tools", "pay"]):
        assert set(LARGE_CATALOG) <= set(re.findall(r"\w+", cli_without_daemon(*arguments).stdout))


@pytest.mark.parametrize(
    "server_info, instructions, label",
    [
        ({"description": "Tracks parcels. And more."}, "Be brief.", "post (Tracks parcels)"),
        ({}, "# Post\n\nThis server provides parcel tracking. Call it often.", "post (parcel tracking)"),
        ({"title": "Parcel tracker"}, "These instructions are for models.", "post (Parcel tracker)"),
        ({"title": "Post MCP Server"}, "", "post"),
    ],
)
def test_description_falls_back_to_server_metadata(server_info, instructions, label):
    metadata = {"serverInfo": server_info, "instructions": instructions}
    catalog = Catalog([{"name": "track"}], 0, 0, server_metadata=metadata)
    assert "".join(render_overview({"post": catalog}, {"post": ""}, 0)) == f"{label}: track\n"
