"""`list-servers -v` and `--json` show the command or URL of each entry, with secrets masked."""

import json
import shlex

import pytest
from harness import find_free_port

SECRET = "s3cr3t-Value-4711"


@pytest.fixture
def origin():
    """A loopback origin with no listener. `list-servers` does not connect to it."""
    return f"http://127.0.0.1:{find_free_port()}"


def assert_endpoint(cli, key, expected, *flags):
    """Assert that the only entry has `expected` under `key` in JSON and in text, and that SECRET is not printed."""
    json_result = cli("list-servers", "--json", *flags)
    [row] = json_result.parse_json()
    assert row[key] == expected
    assert row.keys() & {"command", "url"} == {key}
    text_result = cli("list-servers", "-v", *flags)
    assert expected in text_result.stdout
    for result in (json_result, text_result):
        assert SECRET not in result.stdout + result.stderr


def test_command_is_shown_without_starting_server(cli, recorder):
    cli.configure(s=recorder.entry)
    assert_endpoint(cli, "command", shlex.join([recorder.entry["command"], *recorder.entry["args"]]))
    assert recorder.list_pids() == []


def test_server_url_is_listed(cli, origin):
    url = f"{origin}/mcp?region=north&page=2"
    cli.configure(s={"url": url, "headers": {"Authorization": f"Bearer {SECRET}"}})
    assert_endpoint(cli, "url", url)


def test_default_listing_omits_command_and_url(cli_without_daemon, origin):
    cli_without_daemon.configure(local={"command": "example-server"}, remote={"url": f"{origin}/mcp"})
    stdout = cli_without_daemon("list-servers").stdout
    assert [line.split()[0] for line in stdout.splitlines()] == ["local", "remote"]
    assert "example-server" not in stdout
    assert origin not in stdout


@pytest.mark.parametrize(
    "template",
    [
        "--token SECRET --port 8080",
        "--api-key=SECRET",
        "-e GITHUB_TOKEN=SECRET image",
        "--env=API_KEY=SECRET",
        "--header 'Authorization: SECRET'",
        '--config \'{"apiKey": "SECRET", "region": "north"}\'',
        "-c 'example-server --password SECRET'",
    ],
)
def test_secret_argument_is_masked(cli_without_daemon, template):
    cli_without_daemon.configure(
        s={"command": "example-server", "args": shlex.split(template.replace("SECRET", SECRET))}
    )
    expected_arguments = shlex.split(template.replace("SECRET", "***"))
    assert_endpoint(cli_without_daemon, "command", shlex.join(["example-server", *expected_arguments]))


def test_password_in_url_argument_is_masked(cli_without_daemon, origin):
    database_url = origin.replace("http://", f"postgres://admin:{SECRET}@") + "/orders"
    cli_without_daemon.configure(s={"command": "example-server", "args": [database_url]})
    assert_endpoint(cli_without_daemon, "command", shlex.join(["example-server", database_url.replace(SECRET, "***")]))


def test_secret_url_parameter_is_masked(cli, origin):
    cli.configure(s={"url": f"{origin}/mcp?api_key={SECRET}&region=north"})
    assert_endpoint(cli, "url", f"{origin}/mcp?api_key=***&region=north")


def test_secret_of_disabled_entry_is_masked(cli_without_daemon):
    entry = {"command": "example-server", "args": [SECRET], "env": {"API_TOKEN": SECRET}, "enabled": False}
    cli_without_daemon.configure(s=entry)
    assert_endpoint(cli_without_daemon, "command", "example-server '***'", "--all")


def test_secret_of_untrusted_entry_is_masked(cli_without_daemon):
    entry = {"command": "example-server", "args": ["--token", SECRET]}
    (cli_without_daemon.cwd / "mcp_servers.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    assert_endpoint(cli_without_daemon, "command", "example-server --token '***'", "--all")


def test_variable_is_shown_unexpanded(cli):
    cli.env["API_TOKEN"] = SECRET
    cli.configure(s={"command": "example-server", "args": ["--token", "${API_TOKEN}"]})
    assert_endpoint(cli, "command", "example-server --token '${API_TOKEN}'")


@pytest.mark.parametrize(
    "arguments",
    [
        "-y @modelcontextprotocol/server-filesystem@1.2.3 /srv/data",
        "--port 8080 --log-level=debug",
        "run -i --rm -e GITHUB_TOKEN -e REGION=north example/image:latest",
        "--no-auth --verbose",
        "--name 'two tokens'",
        '--config \'{"region": "north"}\'',
    ],
)
def test_ordinary_arguments_are_not_masked(cli_without_daemon, arguments):
    cli_without_daemon.configure(s={"command": "example-server", "args": shlex.split(arguments)})
    assert_endpoint(cli_without_daemon, "command", f"example-server {arguments}")


def test_secret_commands_are_not_run(cli, recorder, origin):
    marker_file = cli.tmp / "executed"
    script = cli.tmp / "print_secret"
    script.write_text(f"#!/bin/sh\ntouch {shlex.quote(str(marker_file))}\necho {SECRET}\n")
    script.chmod(0o755)
    reference = f"${{cmd:{script}}}"
    cli.configure(
        local={**recorder.entry, "env": {**recorder.entry["env"], "API_TOKEN": reference}},
        header={"url": f"{origin}/mcp", "headers": {"Authorization": f"Bearer {reference}"}},
        helper={"url": f"{origin}/mcp", "headersHelper": str(script)},
    )
    for flag in ("-v", "--json"):
        stdout = cli("list-servers", flag).stdout
        assert stdout.count("enabled") == 3
        assert stdout.count(f"{origin}/mcp") == 2
        assert SECRET not in stdout
    assert not marker_file.exists()
    cli("call", "local", "echo", "{}")
    assert marker_file.exists()  # confirms that the marker detects an execution
