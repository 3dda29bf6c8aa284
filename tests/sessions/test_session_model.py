"""Random sequences of commands and events, checked against a model of docs/sessions.md after every step.

MCPC_TEST_STEPS sets the number of steps. They are divided into scenarios, whose seeds count up from MCPC_TEST_SEED,
so a failure is reproduced by the seed that it prints. `pytest -s` shows the counts.
"""

import collections
import contextlib
import os
import random
import shutil

import pytest

pytest.register_assert_rewrite("sessions.session_model", "sessions.session_scenario")

from sessions.session_driver import SessionDriver  # noqa: E402
from sessions.session_scenario import Scenario  # noqa: E402

FIRST_SEED = int(os.environ.get("MCPC_TEST_SEED", 1))
STEP_COUNT = int(os.environ.get("MCPC_TEST_STEPS", 1000))
STEPS_PER_SCENARIO = 500


def run_scenario(seed, step_count, directory, monkeypatch):
    """Return the model's counts of steps, calls and outcomes."""
    with contextlib.closing(SessionDriver(directory, monkeypatch)) as driver:
        scenario = Scenario(driver, random.Random(seed))
        try:
            for _ in range(step_count):
                scenario.run_step()
        except Exception:
            print(*scenario.history, sep="\n")
            print(f"to reproduce: MCPC_TEST_SEED={seed} MCPC_TEST_STEPS={scenario.model.counts['steps'] + 1}")
            raise
    shutil.rmtree(directory)
    return scenario.model.counts


def test_random_steps_preserve_session_invariants(tmp_path, monkeypatch):
    event_counts = collections.Counter()
    for seed, first_step in enumerate(range(0, STEP_COUNT, STEPS_PER_SCENARIO), FIRST_SEED):
        step_count = min(STEPS_PER_SCENARIO, STEP_COUNT - first_step)
        event_counts += run_scenario(seed, step_count, tmp_path.resolve() / str(seed), monkeypatch)
    print(*(f"{name}: {count}" for name, count in sorted(event_counts.items())), sep="\n")
    assert event_counts["steps"] == STEP_COUNT
