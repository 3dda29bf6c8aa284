"""The structure of mcpc.py: its sections, its imports, and its access to process-global state."""

import ast
import importlib.util
import re
import sys
import sysconfig

import pytest
from harness import SOURCE

SOURCE_TEXT = SOURCE.read_text(encoding="utf-8")
SECTION_HEADERS = [
    (SOURCE_TEXT.count("\n", 0, match.start()) + 1, match[1])
    for match in re.finditer(r"(?m)^# =+\n# \d+\. (.+)\n# =+$", SOURCE_TEXT)
]


@pytest.fixture(scope="module")
def source_tree():
    return ast.parse(SOURCE_TEXT, feature_version=(3, 9))


def get_section_number(node):
    return sum(line_number < node.lineno for line_number, _ in SECTION_HEADERS)


def test_module_docstring_lists_sections_in_order(source_tree):
    assert re.findall(r"(?m)^ ?\d+\. (.+?)  ", ast.get_docstring(source_tree)) == [name for _, name in SECTION_HEADERS]
    assert len(SECTION_HEADERS) == 31


def test_section_references_only_earlier_sections(source_tree):
    sections_by_name = {}
    for node in source_tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            sections_by_name[node.name] = get_section_number(node)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            for target in getattr(node, "targets", None) or [node.target]:
                sections_by_name[target.id] = get_section_number(node)
    forward_references = []
    for statement in source_tree.body:
        nodes = list(ast.walk(statement))
        local_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
        local_names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        local_names |= {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
        references = [node for node in nodes if isinstance(node, ast.Name) and node.id not in local_names]
        section_number = get_section_number(statement)
        forward_references += [
            (node.id, node.lineno) for node in references if sections_by_name.get(node.id, 0) > section_number
        ]
    assert len(sections_by_name) > 200
    assert forward_references == []


def test_every_import_is_from_the_standard_library(source_tree):
    nodes = list(ast.walk(source_tree))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    # The excluded modules exist only on Windows, or only in Python versions after the oldest supported one.
    modules = {name.partition(".")[0] for name in modules} - {"msvcrt", "_winapi", "winreg", "tomllib"}
    if hasattr(sys, "stdlib_module_names"):
        assert modules <= sys.stdlib_module_names
    else:
        for name in modules - set(sys.builtin_module_names):
            origin = importlib.util.find_spec(name).origin
            assert origin.startswith(sysconfig.get_path("stdlib"))
            assert "site-packages" not in origin


def test_only_relay_and_library_access_process_state(source_tree):
    process_attributes = {
        "os.environ",
        "os.getenv",
        "os.getcwd",
        "os.chdir",
        "sys.stdin",
        "sys.stdout",
        "sys.stderr",
        "sys.argv",
    }
    readers = {
        getattr(statement, "name", statement.lineno)
        for statement in source_tree.body
        if get_section_number(statement) > 1
        for node in ast.walk(statement)
        if isinstance(node, ast.Attribute) and ast.unparse(node) in process_attributes
    }
    assert readers == {"Client"}


def test_functions_and_classes_are_within_line_limits(source_tree):
    max_lines = {ast.FunctionDef: 60, ast.ClassDef: 300}
    oversized_names = [
        node.name
        for node in ast.walk(source_tree)
        if type(node) in max_lines and node.end_lineno - node.lineno >= max_lines[type(node)]
    ]
    assert oversized_names == []
