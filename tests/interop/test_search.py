"""The quality of `mcpc search` on the tools of real servers."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import SOURCE


class SearchEvaluation(NamedTuple):
    hit_rate: float  # the fraction of phrases with an expected tool in the first three results
    missed_phrases: list
    max_output_bytes: int


def load_phrases(section):
    """Return the expected tools of each phrase in `section` of search_phrases.txt."""
    phrases_text = Path(__file__).with_name("search_phrases.txt").read_text()
    section_lines = phrases_text.partition(f"\n[{section}]\n")[2].partition("\n[")[0].splitlines()
    return {phrase: set(tools.split()) for phrase, tools in (line.split(" -> ") for line in section_lines if line)}


def evaluate_search(cli, section):
    known_tools = {f"{server}/{tool['name']}" for server, tools in cli.tools.items() for tool in tools}
    expected_tools_by_phrase = load_phrases(section)
    missed_phrases = []
    max_output_bytes = 0
    for phrase, expected_tools in expected_tools_by_phrase.items():
        assert expected_tools <= known_tools
        result = cli("search", *phrase.split())
        max_output_bytes = max(max_output_bytes, len(result.stdout_bytes))
        top_tools = {line.partition("(")[0].replace(" ", "/") for line in result.stdout.splitlines()[:3]}
        if not expected_tools & top_tools:
            missed_phrases.append(phrase)
    return SearchEvaluation(1 - len(missed_phrases) / len(expected_tools_by_phrase), missed_phrases, max_output_bytes)


def test_search_meets_hit_rate_and_output_size_on_core_servers(core_cli):
    evaluation = evaluate_search(core_cli, "tuning")
    assert evaluation.hit_rate >= 0.9, evaluation.missed_phrases
    assert evaluation.max_output_bytes <= 1200


@pytest.mark.parametrize("fixture_name, section", [("devtools_cli", "tuning-2"), ("services_cli", "tuning-3")])
def test_search_meets_hit_rate_on_other_tuning_sets(request, fixture_name, section):
    evaluation = evaluate_search(request.getfixturevalue(fixture_name), section)
    assert evaluation.hit_rate >= 0.9, evaluation.missed_phrases


def test_search_meets_hit_rate_on_held_out_set(held_out_cli):
    # The threshold detects overfitting. It is just under the measured rate, which is less than 0.9.
    # A failure must not print the missed phrases, so that nobody tunes the ranking to them.
    hit_rate = evaluate_search(held_out_cli, "held-out").hit_rate
    assert hit_rate >= 0.84


@pytest.mark.parametrize("phrase", ["file", "create a new issue", "serch the repositry for users"])
def test_result_order_is_independent_of_hash_seed(services_cli, phrase):
    """Runs the source file, because the zipapp's -I ignores PYTHONHASHSEED. GitHub and GitLab share tool names."""
    argv = [sys.executable, SOURCE, "--no-daemon", "search", *phrase.split()]
    options = {"cwd": services_cli.cwd, "stdin": subprocess.DEVNULL, "text": True, "timeout": 180}
    outputs = {
        subprocess.check_output(argv, env={**services_cli.env, "PYTHONHASHSEED": seed}, **options) for seed in "0123"
    }
    assert len(outputs) == 1
    assert len(outputs.pop().splitlines()) >= 3
