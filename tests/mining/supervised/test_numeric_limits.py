import pytest

from tests.robustness.edge_case_tables import SETUP
from tests.support import capture_error


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("prepare zoo as clean fill vast with mean", "vast has values too large"),
        ("prepare zoo as clean normalize vast", "vast has values too large"),
        ("prepare zoo as clean normalize minute using zscore", "too small"),
        ("mine prediction from zoo in relevance to word, day analyze vast", "too large to sum"),
        ("mine prediction from zoo in relevance to vast analyze real using linear", "too large to sum"),
        ("mine subgroups from zoo in relevance to small, day analyze minute", "too small to square"),
        ("mine subgroups from zoo in relevance to wide, day analyze vast", "too large to square"),
        ("mine prediction from zoo in relevance to bits analyze minute using neural", "too small to square"),
        ("mine trends from zoo analyze count(money) over huge", "too large for a period index"),
    ],
)
def test_overflow_and_underflow_are_rejected(db, statement, message):
    db.execute(SETUP)
    assert message in capture_error(db, statement).message
