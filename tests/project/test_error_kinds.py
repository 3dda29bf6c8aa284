"""The manual lists exactly the error kinds that the source uses."""

import ast
import re

import pytest
from harness import SOURCE
from manual import read_page

import mcpc

# The rows that have a kind, a cause and a fix.
DOCUMENTED_KINDS = re.findall(r"(?m)^\| `(\w+)` \| [^|\n]+ \| [^|\n]+ \|$", read_page("troubleshooting.md"))


@pytest.fixture(scope="module")
def source_nodes():
    return list(ast.walk(ast.parse(SOURCE.read_text(encoding="utf-8"))))


def collect_strings(nodes):
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def test_each_kind_in_source_is_documented(source_nodes):
    classes = [value for value in vars(mcpc).values() if isinstance(value, type) and issubclass(value, mcpc.McpcError)]
    kind_arguments = [node.value for node in source_nodes if isinstance(node, ast.keyword) and node.arg == "kind"]
    kinds = collect_strings(kind_arguments) | {error_class.kind for error_class in classes}
    assert len(kinds) > 40
    assert kinds - set(DOCUMENTED_KINDS) == set()


def test_each_documented_kind_occurs_in_source(source_nodes):
    assert len(DOCUMENTED_KINDS) == len(set(DOCUMENTED_KINDS))
    assert set(DOCUMENTED_KINDS) - collect_strings(source_nodes) == set()
