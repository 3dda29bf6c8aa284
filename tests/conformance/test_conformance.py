"""The official client conformance suite, with one test for each scenario."""

import fcntl
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from interop.real_servers import INSTALL_DIRECTORY, NODE, NODE_BIN

ADAPTER_PATH = Path(__file__).with_name("adapter.py")
REQUIREMENTS_DIRECTORY = INSTALL_DIRECTORY / "node_modules" / "@modelcontextprotocol" / "conformance" / "requirements"
OLDEST_REVISION = "2025-03-26"
LEGACY_REVISION = "2025-11-25"
MODERN_REVISION = "2026-07-28"
SUITE_FLAGS_BY_REVISION = {
    LEGACY_REVISION: ["--requirements", LEGACY_REVISION],
    MODERN_REVISION: ["--requirements", MODERN_REVISION],
    OLDEST_REVISION: ["--suite", "backcompat"],
}
OPTIONAL_SCENARIOS = [
    "auth/client-credentials-basic",
    "auth/client-credentials-jwt",
    "auth/enterprise-managed-authorization",
    "auth/wif-jwt-bearer",
    "json-schema-2020-12-preservation",
]
UNSCORED_SCENARIOS = [
    (OLDEST_REVISION, "auth/2025-03-26-oauth-metadata-backcompat"),
    (OLDEST_REVISION, "auth/2025-03-26-oauth-endpoint-fallback"),
    *((revision, name) for revision in (LEGACY_REVISION, MODERN_REVISION) for name in OPTIONAL_SCENARIOS),
]
# The scenarios in which the client must abort, with the error's kind and a keyword of its message.
EXPECTED_ERRORS = {
    "auth/scope-retry-limit": ("login_required", "new access token"),
    "auth/resource-mismatch": ("login_failed", "another resource"),
    "auth/metadata-issuer-mismatch": ("login_failed", "another issuer"),
    **dict.fromkeys(
        ("auth/iss-supported-missing", "auth/iss-wrong-issuer", "auth/iss-unexpected", "auth/iss-normalized"),
        ("login_failed", "'iss'"),
    ),
}
# These scenarios skip the checks of any step that the client omits.
MIN_PASSED_CHECKS = {"http-standard-headers": 10, "request-metadata": 6}


def list_scored_scenarios(revision):
    requirements = (REQUIREMENTS_DIRECTORY / f"{revision}.yaml").read_text()
    client_section = re.search(r"(?ms)^client:\n(.*?)^\w", requirements)[1]
    return re.findall(r"(?m)^  - (\S+)", client_section)


SCORED_SCENARIOS = [
    (revision, name) for revision in (LEGACY_REVISION, MODERN_REVISION) for name in list_scored_scenarios(revision)
]


def run_suite(mcpc_command, output_directory, suite_flags):
    output_directory.mkdir()
    adapter_command = shlex.join([sys.executable, "-IS", str(ADAPTER_PATH)])
    argv = [NODE, NODE_BIN / "conformance", "client", "--command", adapter_command, *suite_flags]
    argv += ["--timeout", "500000", "-o", output_directory]
    env = {**os.environ, "ADAPTER_COMMAND": json.dumps(mcpc_command), "ADAPTER_DIRECTORY": str(output_directory)}
    env["ADAPTER_NODE"] = str(NODE)
    with open(output_directory / "log", "w") as log_file:
        # The exit code is ignored, because it includes the extensions that mcpc does not implement.
        subprocess.run(argv, env=env, stdout=log_file, stderr=log_file, timeout=560)


def read_result(output_directory, scenario):
    """Return the checks of `scenario`, and the adapter's record of each command."""
    [scenario_directory] = output_directory.glob(f"{scenario}-????-??-??T*")
    assert (scenario_directory / "stderr.txt").read_text() == ""
    commands = [json.loads(line) for line in (scenario_directory / "stdout.txt").read_text().splitlines()]
    return json.loads((scenario_directory / "checks.json").read_text()), commands


def list_failed_checks(checks):
    return [check for check in checks if check["status"] in ("FAILURE", "WARNING")]


@pytest.fixture(scope="session")
def get_output_directory(mcpc_command, tmp_path_factory):
    """A function that returns the suite's output directory for a revision. All workers share one run of each."""
    shared_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared_directory = shared_directory.parent

    def run_suite_once(revision):
        output_directory = shared_directory / f"conformance-{revision}"
        with open(shared_directory / f"conformance-{revision}.lock", "w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not output_directory.exists():
                run_suite(mcpc_command, output_directory, SUITE_FLAGS_BY_REVISION[revision])
        return output_directory

    return run_suite_once


def test_requirement_files_list_expected_scenario_counts():
    assert len(list_scored_scenarios(LEGACY_REVISION)) == 18
    assert len(list_scored_scenarios(MODERN_REVISION)) == 32


@pytest.mark.parametrize("revision, scenario", SCORED_SCENARIOS + UNSCORED_SCENARIOS)
def test_conformance_scenario_passes(get_output_directory, mcpc_command, tmp_path, revision, scenario):
    checks, commands = read_result(get_output_directory(revision), scenario)
    for attempt in range(5):  # this check has a tolerance of 200 ms, which a loaded machine can exceed
        if {check["id"] for check in list_failed_checks(checks)} != {"client-sse-retry-timing"}:
            break
        run_suite(mcpc_command, tmp_path / str(attempt), ["--scenario", scenario])
        checks, commands = read_result(tmp_path / str(attempt), scenario)
    assert list_failed_checks(checks) == [], commands
    # In some scenarios, a client that does nothing fails no check.
    passed_check_ids = [check["id"] for check in checks if check["status"] == "SUCCESS"]
    assert len(passed_check_ids) >= MIN_PASSED_CHECKS.get(scenario, 1), commands
    assert {command["exit_code"] for command in commands} == {4 if scenario in EXPECTED_ERRORS else 0}, commands
    if scenario in EXPECTED_ERRORS:
        expected_kind, expected_keyword = EXPECTED_ERRORS[scenario]
        error = json.loads(commands[-1]["stderr"].splitlines()[-1])["error"]
        assert error["kind"] == expected_kind
        assert expected_keyword in error["message"]
    elif scenario.startswith("auth/"):
        assert "valid-bearer-token" in passed_check_ids


@pytest.mark.parametrize("name", ["no-prefetch", "verify-digest", "verify-size", "verify-frontmatter"])
def test_skills_scenario_passes(mcpc_command, tmp_path, name):
    scenario = f"sep-2640-client-{name}"
    run_suite(mcpc_command, tmp_path / "output", ["--scenario", scenario, "--spec-version", "2026-07-28", "--force"])
    checks, commands = read_result(tmp_path / "output", scenario)
    assert [check["status"] for check in checks] == ["SUCCESS"], commands
    if name == "no-prefetch":
        assert [command["exit_code"] for command in commands] == [0]
    else:
        assert json.loads(commands[-1]["stderr"])["error"]["kind"] == "skill_verification_failed"
