import pytest

from dmql.parser.completion import Continuation, compute_continuation


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        ("define ", {"cube", "dimension", "hierarchy", "relationship"}),
        ("select 1; compute ", {"cube"}),
        ("use demo\nmine x from t group ", {"by"}),
        ("mine x from t display as bar ", {"chart"}),
        ("mine x from t where a = ", set()),
        ("mine x from t where (a ", set()),
    ],
)
def test_expected_keywords(text, keywords):
    assert compute_continuation(text).keywords == keywords


def test_statements_start_with_a_verb_or_sql():
    continuation = compute_continuation("")
    assert {"mine", "compute cube", "roll"} <= continuation.keywords
    assert continuation.accepts_sql


def test_clauses_follow_a_complete_sql_fragment():
    continuation = compute_continuation("mine associations from sales s where a > 1 ")
    assert {"group by", "such that", "display as", "with"} <= continuation.keywords
    assert (continuation.accepts_sql, continuation.can_end, continuation.clause) == (True, True, "where")
    assert continuation.operands == {"mine": "associations", "from": "sales s", "where": "a > 1"}


@pytest.mark.parametrize(
    ("text", "clause", "accepts_name", "accepts_sql"),
    [
        ("mine ", "mine", True, False),
        ("compute cube ", "compute cube", True, False),
        ("mine x from ", "from", False, True),
        ("characterize t with ", "with", True, False),
        ("characterize t in relevance to a, ", "in relevance to", False, True),
    ],
)
def test_current_clause_and_accepted_operands(text, clause, accepts_name, accepts_sql):
    continuation = compute_continuation(text)
    assert (continuation.clause, continuation.accepts_name, continuation.accepts_sql) == (
        clause,
        accepts_name,
        accepts_sql,
    )


def test_plain_sql_and_invalid_input():
    assert compute_continuation("select a from ").accepts_sql
    assert compute_continuation("mine x from 'a") == compute_continuation("mine x top top top ") == Continuation()
