"""mcpc's JMESPath agrees with PyPI's `jmespath` on generated expressions and data."""

import collections
import json
import random
import re

import jmespath
import pytest
from jmespath import functions, parser, visitor

import mcpc

KEYS = ["a", "b", "c", "é x"]
SCALARS = [None, True, False, 0, 1, -2, 7, 1.5, -0.25, "", "a", "ab", "é😀", "12", "-1.5", "it's `"]
SIGNATURES = {name: entry["signature"] for name, entry in sorted(functions.Functions.FUNCTION_TABLE.items())}
TOKENS = [*". * [ ] [] [? { } ( ) , : | || && & ! == < @ a 0 -1 - = ' \" ` # abs".split(), ""]


# The three subclasses override the library only where it deviates from the specification.
class ReferenceParser(parser.Parser):
    def parse(self, expression):
        return self._do_parse(expression)  # bypasses the cache that all parsers share

    def _token_led_dot(self, left):
        # The library ends the projection of `a.*.b.c` after `b`, but not that of `*.b.c`.
        if self._current_token() == "star":
            self._advance()
            return jmespath.ast.value_projection(left, self._parse_projection_rhs(self.BINDING_POWER["star"]))
        return super()._token_led_dot(left)

    def _token_led_lbracket(self, left):
        # The library does not project a slice that follows an index, as in `a[0][1:].b`.
        if self._current_token() in ("number", "colon"):
            return self._project_if_slice(left, self._parse_index_expression())
        return super()._token_led_lbracket(left)

    def _token_led_lparen(self, left):
        # The library accepts `(f)(a)`, `f(a b)` and `f(a,)`.
        if left["type"] != "field" or self._lookahead(-2) != "unquoted_identifier":
            self._error_led_token(self._lookahead_token(-1))
        arguments = []
        while self._current_token() != "rparen":
            if arguments:
                self._match("comma")
            arguments.append(self._expression())
        self._advance()
        return jmespath.ast.function_expression(left["value"], arguments)

    def _match_multiple_tokens(self, token_types):
        # The library, which calls this for each key of a hash, accepts `{a: a b: b}`.
        if self._lookahead(-1) not in ("lbrace", "comma"):
            self._error_led_token(self._lookahead_token(0))
        super()._match_multiple_tokens(token_types)

    def _parse_slice_expression(self):
        # The library accepts `[:1 2]`.
        start = self._index
        node = super()._parse_slice_expression()
        if "number number" in " ".join(token["type"] for token in self._tokens[start : self._index]):
            self._error_led_token(self._tokens[start])
        return node


class ReferenceFunctions(functions.Functions):
    def call_function(self, name, arguments):
        if name == "merge" and not all(isinstance(argument, dict) for argument in arguments):
            raise TypeError("merge() requires objects")  # the library checks only the first argument
        if name == "contains" and isinstance(arguments[0], list):  # the library has 1 == true
            return any(is_same_value(item, arguments[1]) for item in arguments[0])
        if name == "contains" and isinstance(arguments[0], str) and not isinstance(arguments[1], str):
            return False  # the library raises Python's TypeError
        if name == "to_string" and not isinstance(arguments[0], str):  # escaping is unspecified
            return json.dumps(arguments[0], separators=(",", ":"), ensure_ascii=False)
        return super().call_function(name, arguments)


class ReferenceInterpreter(visitor.TreeInterpreter):
    def visit_comparator(self, node, value):
        left, right = (self.visit(child, value) for child in node["children"])
        if node["value"] in ("eq", "ne"):  # the library has [1] == [true]
            return is_same_value(left, right) == (node["value"] == "eq")
        if isinstance(left, str) != isinstance(right, str):  # the library raises Python's TypeError for 1 < 'a'
            return None
        return super().visit_comparator(node, value)


def tag_booleans(value):
    if isinstance(value, list):
        return [tag_booleans(item) for item in value]
    if isinstance(value, dict):
        return {key: tag_booleans(item) for key, item in value.items()}
    return (value,) if isinstance(value, bool) else value


def is_same_value(left, right):
    return tag_booleans(left) == tag_booleans(right)


def has_static_error(node, is_reference_allowed=False):
    """Return whether the syntax tree has an error that mcpc reports when parsing, and the library later or never."""
    if node["type"] == "slice":
        return node["children"][2] == 0
    if node["type"] == "expref" and not is_reference_allowed:
        return True
    if node["type"] != "function_expression":
        return any(has_static_error(child) for child in node["children"])
    signature = SIGNATURES.get(node["value"])
    if signature and signature[-1].get("variadic"):
        signature = signature[:1] * max(1, len(node["children"]))
    if not signature or len(signature) != len(node["children"]):
        return True
    return any(
        (child["type"] == "expref") != ("expref" in parameter["types"]) or has_static_error(child, True)
        for child, parameter in zip(node["children"], signature)
    )


def evaluate_with_reference(expression, data):
    try:
        tree = ReferenceParser().parse(expression).parsed
    except jmespath.exceptions.JMESPathError:
        return "invalid_query", None
    if has_static_error(tree):
        return "invalid_query", None
    interpreter = ReferenceInterpreter(jmespath.Options(custom_functions=ReferenceFunctions()))
    try:
        value = interpreter.visit(tree, data)
    except (jmespath.exceptions.JMESPathTypeError, TypeError):  # max_by() raises TypeError for keys of mixed types
        return "query_failed", None
    return "null" if value is None else "value", tag_booleans(value)


def evaluate_with_mcpc(expression, data):
    try:
        value = mcpc.compile_query(expression).evaluate(data)
    except mcpc.McpcError as error:
        return error.kind, None
    return "null" if value is None else "value", tag_booleans(value)


def generate_value(rng, depth):
    category = rng.choice(["scalar", "array", "numbers", "strings", "rows", "object", "object"]) if depth else "scalar"
    length = rng.randrange(4)
    if category == "array":
        return [generate_value(rng, depth - 1) for _ in range(length)]
    if category in ("numbers", "strings"):
        return rng.choices(SCALARS[3:9] if category == "numbers" else SCALARS[9:], k=length)
    if category == "rows":
        return [{"a": rng.randrange(3), "b": generate_value(rng, depth - 1), "c": rng.choice("xy")} for _ in range(3)]
    if category == "object":
        return {key: generate_value(rng, depth - 1) for key in KEYS if rng.random() < 0.9}
    return rng.choice(SCALARS)


def generate_function_call(rng, depth):
    name = rng.choice(list(SIGNATURES))
    parameters = SIGNATURES[name] * (rng.randint(1, 3) if SIGNATURES[name][-1].get("variadic") else 1)
    arguments = ["&" * ("expref" in item["types"]) + generate_expression(rng, depth) for item in parameters]
    return f"{name}({', '.join(arguments)})"


def generate_expression(rng, depth):
    key = rng.choice(["a", "b", "c", '"a"', '"\\u00e9 x"'])
    if depth <= 0 or rng.random() < 0.15:
        if rng.random() < 0.8:
            return rng.choice([key, key, "@"])
        literal = "`" + json.dumps(generate_value(rng, 1)).replace("`", "\\`") + "`"
        return rng.choice([literal, literal, "'a'", "'it\\'s `'"])
    if rng.random() < 0.25:
        return generate_function_call(rng, rng.randrange(depth))
    left, right = generate_expression(rng, depth - 1), generate_expression(rng, depth - 2)
    start, stop, step = (rng.choice(["", "", -5, -1, 1, 2]) for _ in range(3))
    subscript = rng.choice(["[]", "[*]", f"[{rng.randint(-3, 3)}]", f"[{start}:{stop}:{step}]", f"[?{right}]"])
    operator = rng.choice("| | || && == != < <= > >=".split())
    multiselect = rng.choice([f"[{key}, {right}]", f"{{a: {right}, {key}: @}}"])
    forms = [f"{left}.{key}", f"{left}.*", left + subscript, f"{left}{subscript}.{key}", subscript, f"*.{key}"]
    forms += [f"{left} {operator} {right}"] * 3 + [f"!{left}", f"({left})", multiselect, f"{left}.{multiselect}"]
    return rng.choice([*forms, f"{left}.{generate_function_call(rng, 0)}"])


def mutate_expression(rng, expression):
    tokens = re.findall(r"\w+|\W", expression)
    index = rng.randrange(len(tokens) + 1)
    tokens[index : index + rng.randrange(2)] = [rng.choice(TOKENS)]
    return "".join(tokens)


@pytest.mark.filterwarnings("error::PendingDeprecationWarning")
@pytest.mark.parametrize("is_mutated", [False, True], ids=["valid", "mutated"])
def test_outcomes_agree_with_the_reference(is_mutated):
    rng = random.Random(1)
    documents = [generate_value(rng, 3) for _ in range(200)]
    outcome_counts = collections.Counter()
    for _ in range(3000):
        expression = generate_expression(rng, rng.randint(1, 4))
        expression = mutate_expression(rng, expression) if is_mutated else expression
        data = rng.choice(documents)
        try:
            expected = evaluate_with_reference(expression, data)
        except PendingDeprecationWarning:  # the library reads a literal that is invalid JSON as a string
            continue
        assert evaluate_with_mcpc(expression, data) == expected, (expression, data)
        outcome_counts[expected[0]] += 1
    assert outcome_counts["invalid_query" if is_mutated else "value"] > 900
    assert outcome_counts["query_failed"] > 50
