"""Library errors can be pickled and contain no credentials, and a value that is not JSON raises `UsageError`."""

import copy
import datetime
import decimal
import inspect
import pickle
from pathlib import Path

import pytest
from servers.canned import CannedServer
from servers.hosts import Hosts
from servers.notifying_setup import build_notifying_entry, get_entry_argv

import mcpc as library
from mcpc import Client, McpcError, UsageError

ENVIRONMENT_VALUE = "environment-value-7f3a"
TOKEN = "token-value-91c2d84b"
ERROR_CLASSES = [value for value in vars(library).values() if inspect.isclass(value) and issubclass(value, McpcError)]
NON_JSON_VALUES = [Path("/a"), datetime.date(2026, 1, 2), decimal.Decimal("1.5"), b"a", {1}, float("nan"), object()]
PARAMETER_SCHEMAS = {
    "string": {"type": "string", "format": "date", "minLength": 1},
    "number": {"type": "number", "minimum": 0},
    "enum": {"enum": ["a", "b"]},
    "const": {"const": "a"},
    "union": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "array": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    "object": {"type": "object", "additionalProperties": False},
    "header": {"type": "string", "x-mcp-header": "Region"},
    "untyped": {},
}
pytestmark = pytest.mark.usefixtures("cli_environment")


@pytest.fixture
def server():
    with CannedServer() as running_server:
        running_server.description["capabilities"]["resources"] = {"subscribe": True}
        schema = {"type": "object", "properties": PARAMETER_SCHEMAS}
        running_server.set_items("tools/list", {"name": "t", "inputSchema": schema})
        yield running_server


def create_error(error_class):
    """Call the constructor of `error_class` with a sample value for each required parameter."""
    invocation = library.Invocation([], "/", {"VARIABLE": ENVIRONMENT_VALUE}, client_io=library.ClientProcessIO())
    spec = library.build_url_spec("http://127.0.0.1:1/mcp", invocation)
    samples = {
        "spec": spec,
        "token": TOKEN,
        "exception": ValueError("cause"),
        "status": 503,
        "code": -32000,
        "data": [1],
    }
    parameters = inspect.signature(error_class).parameters.values()
    names = [
        parameter.name for parameter in parameters if parameter.default is parameter.empty or parameter.name in samples
    ]
    return error_class(**{name: samples.get(name, name) for name in names})


def assert_no_credentials(error):
    serialized_error = pickle.dumps(error) + repr((error, vars(error), error.__cause__, error.__context__)).encode()
    assert ENVIRONMENT_VALUE.encode() not in serialized_error
    assert TOKEN.encode() not in serialized_error


def test_every_error_class_survives_pickle_and_copy():
    assert len(ERROR_CLASSES) > 20
    for error in map(create_error, ERROR_CLASSES):
        public_classes = [base_class for base_class in type(error).__mro__ if base_class.__name__ in library.__all__]
        for restored_error in (pickle.loads(pickle.dumps(error)), copy.copy(error), copy.deepcopy(error)):
            assert isinstance(restored_error, public_classes[0])
            assert str(restored_error) == str(error)
            assert restored_error.args == error.args
            assert restored_error.exit_code == error.exit_code
            assert restored_error.kind == error.kind
            assert vars(restored_error).items() <= vars(error).items()
            assert_no_credentials(restored_error)


def test_pickled_server_error_keeps_code_and_data():
    restored_error = pickle.loads(pickle.dumps(library.ServerError("message", -32000, {"retry": [1.5]})))
    assert restored_error.code == -32000
    assert restored_error.data == {"retry": [1.5]}


@pytest.mark.parametrize("headers", [{}, {"Authorization": f"Bearer {TOKEN}"}], ids=["anonymous", "bearer"])
def test_login_error_contains_no_credentials(headers):
    errors = []
    with Hosts(["401"]) as (host,), pytest.raises(library.LoginRequired) as error_info:
        Client(host.address, headers=headers, env={"A": ENVIRONMENT_VALUE}, on_error=errors.append).connect()
    assert errors == [error_info.value]
    assert_no_credentials(error_info.value)


@pytest.mark.parametrize(
    ("target", "expected_kind"),
    [
        (["./absent"], "executable_not_found"),
        (["sh", "-c", 'echo "$API_TOKEN" >&2'], "start_failed"),
        ("absent", "unknown_server"),
        ("undefined_variable", "missing_variable"),
        ("disabled", "server_disabled"),
    ],
    ids=["no_executable", "token_on_stderr", "unknown_name", "undefined_variable", "disabled"],
)
def test_startup_error_contains_no_credentials(cli_without_daemon, target, expected_kind):
    cli_without_daemon.configure(
        undefined_variable={"command": "${UNDEFINED}"}, disabled=build_notifying_entry(disabled=True)
    )
    with pytest.raises(McpcError) as error_info:
        Client(target, env={"A": ENVIRONMENT_VALUE, "API_TOKEN": TOKEN}).connect()
    assert error_info.value.kind == expected_kind
    assert_no_credentials(error_info.value)


@pytest.mark.parametrize("should_validate", [True, False])
def test_non_json_tool_argument_raises_usage_error_at_any_depth(server, should_validate):
    with Client(server.url) as client:
        for value in NON_JSON_VALUES:
            for name in [*PARAMETER_SCHEMAS, "undeclared"]:
                for argument in (value, [value, value], (value,), {"key": [{"key": value}]}):
                    with pytest.raises(UsageError) as error_info:
                        client.call_tool("t", {name: argument}, check=should_validate)
                    assert error_info.value.kind == "invalid_arguments"
        assert server.list_requests("tools/call") == []
        assert client.call_tool("t", {"string": "2026-01-02"}, check=should_validate) == {"content": []}


@pytest.mark.parametrize("should_validate", [True, False])
def test_non_json_key_or_circular_argument_raises_usage_error(server, should_validate):
    circular_dict = {}
    circular_dict["untyped"] = circular_dict
    with Client(server.url) as client:
        for key in NON_JSON_VALUES[:2]:
            for arguments in ({key: 1}, {"object": {key: 1}}, {"untyped": [{key: 1}]}, circular_dict):
                with pytest.raises(UsageError) as error_info:
                    client.call_tool("t", arguments, check=should_validate)
                assert error_info.value.kind == "invalid_arguments"
    assert server.list_requests("tools/call") == []


@pytest.mark.parametrize(
    "send_request",
    [
        lambda client, value: client.read_resource(value),
        lambda client, value: client.get_prompt(value),
        lambda client, value: client.get_prompt("p", {"a": value}),
        lambda client, value: client.request("tools/call", {"name": "t", "arguments": {"header": value}}),
        lambda client, value: client.request("custom", {"_meta": {"a": value}}),
        lambda client, value: client.subscribe(value),
        lambda client, value: client.call_tool(value),
        lambda client, value: client.call_tool("t", value),
        lambda client, value: client.tool(value),
    ],
    ids="uri prompt_name prompt_argument request metadata subscription tool_name arguments definition".split(),
)
def test_path_or_date_in_other_parameters_raises_usage_error(server, send_request):
    with Client(server.url) as client:
        for value in NON_JSON_VALUES[:2]:
            with pytest.raises(UsageError):
                send_request(client, value)


def test_non_json_argument_keeps_local_server_and_releases_write_lock():
    with Client(get_entry_argv(build_notifying_entry()), timeout=20) as client:
        pid = client.status()["pid"]
        with pytest.raises(UsageError) as error_info:
            client.call_tool("notify", {"params": {"path": Path("/a")}}, check=False)
        assert error_info.value.kind == "invalid_arguments"
        client.call_tool("status")
        assert client.status()["pid"] == pid


def test_date_in_elicitation_response_raises_mcpc_error(server):
    schema = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}}
    request = {"method": "elicitation/create", "params": {"mode": "form", "message": "?", "requestedSchema": schema}}
    server.results["tools/call"] = {"resultType": "input_required", "inputRequests": {"q": request}}
    response = {"action": "accept", "content": {"day": datetime.date(2026, 1, 2)}}
    with Client(server.url, elicit=lambda request: response) as client, pytest.raises(McpcError):
        client.call_tool("t")
    assert len(server.list_requests("tools/call")) == 1


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (Path("/bin/true"), {}),
        (["true", datetime.date(2026, 1, 2)], {}),
        (["true"], {"env": {"DAY": datetime.date(2026, 1, 2)}}),
        (["true"], {"env": {"DATA": Path("/a")}}),
        ("http://{address}", {"headers": {"X-Day": datetime.date(2026, 1, 2)}}),
    ],
    ids=["path_target", "date_in_argv", "date_in_env", "path_in_env", "date_in_headers"],
)
def test_path_or_date_in_constructor_raises_usage_error(target, options):
    with Hosts(["refused"]) as (host,), pytest.raises(UsageError) as error_info:
        Client(target.format(address=host.address) if isinstance(target, str) else target, **options).connect()
    assert error_info.value.kind == "invalid_usage"
