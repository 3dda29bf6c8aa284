"""Assertions on the errors that mcpc reports for a faulty server."""


def assert_short_json_error(result, *expected_substrings):
    """Assert that `result`, a run with `kind=`, printed only a short error that contains `expected_substrings`."""
    assert result.stdout == "", result
    assert result.stderr.count("\n") == 1, result
    error_text = f"{result.message}\n{result.hint}".rstrip()
    assert len(error_text) < 450, result
    assert len(error_text.splitlines()) <= 4, result
    for substring in expected_substrings:
        assert substring in error_text, result
