"""The client that the conformance suite starts. It runs each scenario's steps with the mcpc command.

The suite passes the server's URL as the last argument, and the scenario in MCP_CONFORMANCE_*.
ADAPTER_COMMAND is mcpc's argv prefix as a JSON array. Temporary homes are created in ADAPTER_DIRECTORY.
ADAPTER_NODE is the Node.js executable that signs client assertions.
The adapter prints one JSON line for each command that it runs.
"""

import fcntl
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from harness import SERVERS, CliRunner

SCENARIO_CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
UNSUPPORTED_SCENARIOS = ("auth/dpop", "auth/dpop-nonce")
GRANTS_BY_SCENARIO = {
    "auth/client-credentials-basic": "client_credentials",
    "auth/client-credentials-jwt": "client_credentials",
    "auth/enterprise-managed-authorization": "enterprise",
    "auth/wif-jwt-bearer": "jwt_bearer",
}
OAUTH_KEYS_BY_CONTEXT_KEY = {
    "client_id": "clientId",
    "client_secret": "clientSecret",
    "idp_client_id": "idpClientId",
    "idp_id_token": "assertion",
    "idp_token_endpoint": "idpTokenUrl",
    "valid_jwt": "assertion",
}


def build_oauth_settings(scenario):
    settings = {"clientMetadataUrl": "https://conformance-test.local/client-metadata.json"}
    for context_key, oauth_key in OAUTH_KEYS_BY_CONTEXT_KEY.items():
        if context_key in SCENARIO_CONTEXT:
            settings[oauth_key] = SCENARIO_CONTEXT[context_key]
    if scenario in GRANTS_BY_SCENARIO:
        settings["grant"] = GRANTS_BY_SCENARIO[scenario]
    if "private_key_pem" in SCENARIO_CONTEXT:
        signer_command = shlex.join([os.environ["ADAPTER_NODE"], str(SERVERS / "oauth_signer.mjs")])
        settings["clientAssertion"] = f"${{cmd:{signer_command}}}"
    return settings


def run_scenario(scenario, run_command):
    """`run_command` takes a command name and the arguments that follow the server name."""

    def list_items(command_name):
        return run_command(command_name, "--json").parse_json()

    if scenario.startswith("auth/"):
        run_command("call", "test-tool", "--login", "--json")
    elif scenario in ("initialize", "request-metadata", "json-schema-ref-no-deref"):
        run_command("list-tools")
    elif scenario == "tools_call":
        run_command("call", "add_numbers", "a=5", "b=3")
    elif scenario == "elicitation-sep1034-client-defaults":
        run_command("call", "test_client_elicitation_defaults", "--answer", "accept")
    elif scenario == "sse-retry":
        run_command("call", "test_reconnection")
    elif scenario == "sep-2322-client-request-state":
        for name in ("echo_state", "unrelated", "no_state", "no_result_type"):
            run_command("call", f"test_mrtr_{name}", "--answer", "confirmed=true")
    elif scenario == "http-standard-headers":
        run_command("call", "test_headers")
        run_command("read", list_items("list-resources")[0]["uri"])
        run_command("prompt", "test_prompt")
    elif scenario == "http-custom-headers":
        for call in SCENARIO_CONTEXT["toolCalls"]:  # one call deliberately violates its schema
            run_command("call", call["name"], json.dumps(call["arguments"]), "--no-check")
    elif scenario == "http-invalid-tool-headers":
        for tool in list_items("list-tools"):
            run_command("call", tool["name"], '{"region": "us-west1"}', "--no-check")
    elif scenario == "json-schema-2020-12-preservation":
        schema = run_command("info", "json_schema_2020_12_tool", "--json").parse_json()["inputSchema"]
        run_command("call", "json_schema_echo", f"schema:={json.dumps(schema)}")
    elif scenario == "sep-2640-client-no-prefetch":
        run_command("list-skills")
    elif scenario.startswith("sep-2640-client-verify-"):
        name = list_items("list-skills")[0]["frontmatter"]["name"]
        if run_command("read-skill", name, "--json").exit_code == 0:  # the suite observes a load by this second read
            run_command("read-skill", name, "references/FORMS.md")
    else:
        sys.exit(f"unknown scenario {scenario!r}")


def main(url, scenario, directory):
    mcpc_command = json.loads(os.environ["ADAPTER_COMMAND"])
    cli = CliRunner(mcpc_command, Path(tempfile.mkdtemp(dir=directory)), use_daemon=False)
    cli.env["BROWSER"] = shlex.join([sys.executable, "-IS", str(SERVERS / "oauth_browser.py"), "%s"])
    cli.env["CLIENT_KEY"] = SCENARIO_CONTEXT.get("private_key_pem")
    cli.configure(suite={"url": url, "oauth": build_oauth_settings(scenario)})

    def run_command(command_name, *arguments):
        result = cli(command_name, "suite", *arguments, exit_code=None)
        record = {"arguments": [command_name, *arguments], "exit_code": result.exit_code, "stderr": result.stderr}
        print(json.dumps(record), flush=True)
        return result

    # The suite starts all scenarios of a set at once. The lock serializes them, since its servers share one thread.
    with open(directory / "scenario.lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        run_scenario(scenario, run_command)


if __name__ == "__main__" and os.environ["MCP_CONFORMANCE_SCENARIO"] not in UNSUPPORTED_SCENARIOS:
    main(sys.argv[-1], os.environ["MCP_CONFORMANCE_SCENARIO"], Path(os.environ["ADAPTER_DIRECTORY"]))
