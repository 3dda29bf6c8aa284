"""Splitting of a command line into tokens by shell rules."""

import random
import shlex
import subprocess

import pytest
from schemas.schema_builders import (
    generate_text,
)

from mcpc import UsageError, split_shell_tokens


def quote_randomly(rng, text):
    double_quoted_text = "".join("\\" + char if char in '\\"$`' else char for char in text)
    escaped_text = "".join("'\n'" if char == "\n" else "\\" + char for char in text)
    return rng.choice([shlex.quote(text), f'"{double_quoted_text}"', escaped_text or "''"])


def test_tokens_match_those_of_posix_shell():
    rng = random.Random(3)
    separators = ["", "", " ", " \t ", "\\\n", " \\\n "]
    line = (
        "".join(quote_randomly(rng, generate_text(rng)) + rng.choice(separators) for _ in range(1500))
        + ' "a\\b" "c\\\nd"'
    )
    shell_result = subprocess.run(["sh"], input=f"printf '%s\\0' {line}".encode(), capture_output=True, check=True)
    assert split_shell_tokens(line) == shell_result.stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize("line", ["a='b", 'a="b', 'a="b\\"', "a=b\\"])
def test_unclosed_quote_is_rejected(line):
    with pytest.raises(UsageError, match="unclosed quote") as error_info:
        split_shell_tokens(line)
    assert error_info.value.kind == "invalid_usage"
