"""Expansion of resource URI templates (RFC 6570)."""

import pytest
from servers.faulty_peers import FaultyHttp

from mcpc import UsageError, expand_uri_template

TEMPLATE_VARIABLES = {"word": "hé/llo", "list": ["a b", "c"], "map": {"k": "1,2", "l": 3}, "none": []}


@pytest.mark.parametrize(
    "template, variables, expected_uri",
    [
        ("x://{a}/{b}", {"a": "1/2 é", "b": 3}, "x://1%2F2%20%C3%A9/3"),
        ("x://{+path}", {"path": "a/b c"}, "x://a/b%20c"),
        ("x://y{/a,b}{?q,r,s}", {"a": "1", "q": "&", "s": "2"}, "x://y/1?q=%26&s=2"),
        ("x://y{?q}", {}, "x://y"),
    ],
)
def test_arguments_are_substituted_into_template(template, variables, expected_uri):
    assert expand_uri_template(template, variables) == expected_uri


@pytest.mark.parametrize(
    "variables, expected_text",
    [({}, "requires the variable 'name'"), ({"name": "a", "nme": "b"}, "'nme' (did you mean name?)")],
)
def test_missing_or_unknown_variable_is_rejected(variables, expected_text):
    with pytest.raises(UsageError) as error_info:
        expand_uri_template("x://{name}", variables)
    assert error_info.value.kind == "invalid_arguments"
    assert expected_text in error_info.value.message


@pytest.mark.parametrize(
    ("template", "expected_uri"),
    [
        ("{word:2}/{word}", "h%C3%A9/h%C3%A9%2Fllo"),
        ("{+word:3}", "h%C3%A9/"),
        ("{?word:1}", "?word=h"),
        ("{list}", "a%20b,c"),
        ("{/list*}", "/a%20b/c"),
        ("{.list*}", ".a%20b.c"),
        ("{?list}", "?list=a%20b,c"),
        ("{?list*}", "?list=a%20b&list=c"),
        ("{;list*}", ";list=a%20b;list=c"),
        ("{map}", "k,1%2C2,l,3"),
        ("{?none,map*}", "?k=1%2C2&l=3"),
        ("x{/none*}", "x"),
    ],
)
def test_lists_maps_and_prefixes_are_expanded(template, expected_uri):
    variables = {name: value for name, value in TEMPLATE_VARIABLES.items() if name in template}
    assert expand_uri_template(template, variables) == expected_uri


@pytest.mark.parametrize(
    ("template", "value", "expected_uri"),
    [
        ("file:///{+p}", "50%.txt", "file:///50%25.txt"),
        ("file:///{+p}", "a%20b%2", "file:///a%20b%252"),
        ("x{#p}", "%zz%2f", "x#%25zz%2f"),
        ("{p}", "a%20b", "a%2520b"),
    ],
)
def test_only_reserved_expansion_preserves_percent_encoded_triplets(template, value, expected_uri):
    assert expand_uri_template(template, {"p": value}) == expected_uri


def test_null_value_is_undefined():
    assert expand_uri_template("x{?a,b,c}", {"a": None, "b": 0, "c": ""}) == "x?b=0&c="
    with pytest.raises(UsageError, match="requires the variable 'a'"):
        expand_uri_template("x/{a}", {"a": None})


def test_optional_expressions_are_omitted_without_arguments(cli_without_daemon):
    with FaultyHttp() as server:
        server.set_fault(
            "resources/read", lambda request: request.reply(200, request.build_response(result={"contents": []}))
        )
        cli_without_daemon("read", server.url, "db://t{/part}{?limit}")
    assert [request.message["params"]["uri"] for request in server.list_received("resources/read")] == ["db://t"]


@pytest.mark.parametrize("arguments", [["tag=a", "tag=b"], ['tag:=["a", "b"]'], ["{tag: ['a', 'b']}"]], ids=str)
def test_list_value_can_be_passed_on_command_line(cli_without_daemon, arguments):
    with FaultyHttp() as server:
        server.set_fault(
            "resources/read", lambda request: request.reply(200, request.build_response(result={"contents": []}))
        )
        cli_without_daemon("read", server.url, "x://all{?tag*}", *arguments)
    assert [request.message["params"]["uri"] for request in server.list_received("resources/read")] == [
        "x://all?tag=a&tag=b"
    ]
