"""`decide_session_action`, for every combination of its inputs, against the table of docs/sessions.md."""

import collections
import itertools

import pytest

from mcpc import InstanceCondition, InstanceStatus, SessionAction, SessionRequest, decide_session_action

INPUT_NAMES = ("is_stateful", "is_persistent", "is_agent", "is_used_by_caller", "is_needed_by_others", "is_remote")
CELL_VALUES = {"yes": (True,), "no": (False,), "-": (False, True)}

# "-" matches both values. Trailing comments name the column of the documented table.
# A separate or a temporary instance is a START.
DECISION_TABLE = """
# condition          stateful persistent agent used needed remote action
CURRENT              -        -          -     -    -      -      USE

# The entry was edited.
ENTRY_CHANGED        no       -          -     -    -      -      RESTART
ENTRY_CHANGED        yes      -          -     -    -      -      RESTART_AND_REPORT

# A watched file or the project directory changed.
FILE_CHANGED         no       -          -     -    -      -      RESTART
FILE_CHANGED         yes      yes        -     -    -      -      REJECT
FILE_CHANGED         yes      no         -     -    -      -      RESTART_AND_REPORT

# A source beside the script changed.
SOURCE_CHANGED       no       -          -     -    -      -      RESTART
SOURCE_CHANGED       yes      yes        -     -    -      -      REJECT              # protected
SOURCE_CHANGED       yes      no         yes   yes  -      -      REJECT              # protected
SOURCE_CHANGED       yes      no         yes   no   no     -      RESTART_AND_REPORT  # anyone else
SOURCE_CHANGED       yes      no         no    -    no     -      RESTART_AND_REPORT  # anyone else
SOURCE_CHANGED       yes      no         yes   no   yes    -      START_AND_REPORT    # anyone else
SOURCE_CHANGED       yes      no         no    -    yes    -      START_AND_REPORT    # anyone else

# A variable, the executable, the working directory, the umask or a limit differs.
ENVIRONMENT_DIFFERS  no       -          -     -    no     -      RESTART
ENVIRONMENT_DIFFERS  no       -          -     -    yes    -      START
ENVIRONMENT_DIFFERS  yes      yes        -     -    -      -      REJECT              # protected
ENVIRONMENT_DIFFERS  yes      no         yes   yes  -      -      REJECT              # protected
ENVIRONMENT_DIFFERS  yes      no         yes   no   -      -      START_AND_REPORT    # anyone else
ENVIRONMENT_DIFFERS  yes      no         no    -    -      -      START_AND_REPORT    # anyone else

# The instance was terminated. A remote session is replaced and reported, unless it is persistent.
TERMINATED           no       -          -     -    -      -      START
TERMINATED           yes      yes        -     yes  -      -      REJECT              # protected
TERMINATED           yes      yes        -     no   -      -      START_AND_REPORT    # protected, but not used
TERMINATED           yes      no         yes   yes  -      no     REJECT              # protected
TERMINATED           yes      no         yes   yes  -      yes    START_AND_REPORT    # protected, but remote
TERMINATED           yes      no         yes   no   -      -      START_AND_REPORT    # anyone else
TERMINATED           yes      no         no    -    -      -      START_AND_REPORT    # anyone else

# The instance was terminated by an idle timeout, which rejects only agents.
IDLE_TIMEOUT         no       -          -     -    -      -      START
IDLE_TIMEOUT         yes      yes        yes   yes  -      -      REJECT              # protected
IDLE_TIMEOUT         yes      no         yes   yes  -      no     REJECT              # protected
IDLE_TIMEOUT         yes      no         yes   yes  -      yes    START_AND_REPORT    # protected, but remote
IDLE_TIMEOUT         yes      -          yes   no   -      -      START_AND_REPORT
IDLE_TIMEOUT         yes      -          no    -    -      -      START_AND_REPORT

# The instance was terminated because its entry or a file changed, which invariant 1 exempts from exit 3.
REPLACED             no       -          -     -    -      -      START
REPLACED             yes      -          -     -    -      -      START_AND_REPORT

# The instance runs in a daemon that the command cannot reach.
HIDDEN               no       -          -     -    -      -      START
HIDDEN               yes      yes        -     -    -      -      REJECT              # protected
HIDDEN               yes      no         yes   yes  -      -      REJECT              # protected
HIDDEN               yes      no         yes   no   -      -      START_AND_REPORT    # anyone else
HIDDEN               yes      no         no    -    -      -      START_AND_REPORT    # anyone else
"""
ROWS = [cells for line in DECISION_TABLE.splitlines() if (cells := line.partition("#")[0].split())]


def expand_row(row):
    """Return each combination that `row` matches, as its condition and the values of INPUT_NAMES."""
    condition_name, *cells, _ = row
    return list(itertools.product([InstanceCondition[condition_name]], *(CELL_VALUES[cell] for cell in cells)))


def test_table_has_a_column_for_each_boolean_input():
    boolean_fields = set(InstanceStatus._fields) - {"condition", "reason"}
    assert set(INPUT_NAMES) == boolean_fields | {"is_agent"}


def test_table_covers_each_combination_exactly_once():
    combinations = itertools.product(InstanceCondition, *[(False, True)] * len(INPUT_NAMES))
    coverage_counts = collections.Counter(combination for row in ROWS for combination in expand_row(row))
    assert coverage_counts == collections.Counter(combinations)


@pytest.mark.parametrize("row", ROWS, ids=" ".join)
def test_action_matches_table(row):
    for condition, *input_values in expand_row(row):
        inputs = dict(zip(INPUT_NAMES, input_values))
        request = SessionRequest(key=None, caller_id="caller", is_agent=inputs.pop("is_agent"))
        status = InstanceStatus(condition, **inputs)
        assert decide_session_action(status, request) is SessionAction[row[-1]], (status, request)
