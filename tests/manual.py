"""Reads the pages of the manual: README.md and docs/*.md."""

import re
import textwrap

from harness import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
CODE_BLOCK_PATTERN = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


def read_page(name):
    return PAGES[name].read_text(encoding="utf-8")


def list_code_blocks(name):
    """Return (language, text) for each fenced code block of the page `name`."""
    return [(language, textwrap.dedent(text)) for language, text in CODE_BLOCK_PATTERN.findall(read_page(name))]
