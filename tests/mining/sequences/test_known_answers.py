import time

import pyarrow as pa
import pytest

import dmql
from tests.mining.sequences.support import format_pattern, mine_pattern_counts, parse_events, to_pattern_counts
from tests.support import capture_error, join_notes, to_records, to_rows

AGRAWAL_AND_SRIKANT = (
    "30 -1 90 -1 -2\n10 20 -1 30 -1 40 60 70 -1 -2\n30 50 70 -1 -2\n30 -1 40 70 -1 90 -1 -2\n90 -1 -2\n"
)
PREFIXSPAN = "a(abc)(ac)d(cf); (ad)c(bc)(ae); (ef)(ab)(df)cb; eg(af)cbc"


def build_duplicate_sequences(events):
    return pa.table({"steps": [events, events]})


def test_agrawal_and_srikant_from_a_file(db, tmp_path):
    (tmp_path / "s.txt").write_text(AGRAWAL_AND_SRIKANT)
    db.execute(f"load sequences '{tmp_path / 's.txt'}' as s")
    complete, closed, maximal = (
        db.execute(f"mine sequences from s with count 2 {x}") for x in ("", "closed", "maximal")
    )
    assert (len(complete), len(closed)) == (9, 5)
    assert to_records(maximal) == [
        {"sequence": [[30], [90]], "count": 2, "support": 0.4, "confidence": 0.5},
        {"sequence": [[30], [40, 70]], "count": 2, "support": 0.4, "confidence": 0.5},
    ]
    assert complete.notes[0] == "sequences inferred as `of item per sequence over position`"


@pytest.mark.parametrize(("family", "row_count"), [("", 53), ("closed", 17), ("maximal", 10)])
def test_the_prefixspan_example(family, row_count):
    assert len(mine_pattern_counts(PREFIXSPAN, f"with count 2 {family}")) == row_count


def test_max_gap_considers_later_occurrences():
    assert mine_pattern_counts("axab; axb", "with count 1")["ab"] == 2
    assert mine_pattern_counts("axab; axb", "with count 1 max_gap 1")["ab"] == 1


def test_an_item_beyond_max_gap_can_extend_a_longer_prefix():
    assert mine_pattern_counts("abc; abc", "with count 2 max_gap 1").keys() == {"a", "b", "c", "ab", "bc", "abc"}


def test_a_support_exactly_on_a_count():
    assert mine_pattern_counts(";".join(["ab"] * 7 + ["c"] * 93), "with support 7%")["ab"] == 7


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count", "row_count"), [("LEVIATHAN", 59, 167_189), ("SIGN", 146, 9_718)])
def test_public_sequences(db, real_data, name, count, row_count):
    db.execute(f"load sequences '{real_data / name}.txt.gz' as s")
    complete = db.execute(f"mine sequences from s with count {count}").to_arrow()
    assert complete.num_rows == row_count
    assert db.execute("mine sequences from s top 5000").to_arrow().equals(complete.slice(0, 5000))
    # A span that excludes nothing takes the general path, which must agree with the specialized one.
    for family in ("", "closed"):
        specialized, general = (
            f"mine sequences from s with count {2 * count} {family} {x}" for x in ("", "max_span 1000")
        )
        assert db.execute(specialized).to_arrow().equals(db.execute(general).to_arrow())


@pytest.mark.parametrize("width", [1, 4, 40])
def test_two_equal_sequences_of_forty_items(db, width):
    events = [list(range(first, first + width)) for first in range(0, 40, width)]
    db.register("t", build_duplicate_sequences(events))
    error = capture_error(db, "mine sequences from t with count 2 max_patterns 100000")
    assert "more than 100,000" in error.message
    assert "closed" in error.hint
    for clauses in ("with count 2 closed max_patterns 1", "with count 2 maximal", "with closed"):
        assert [row[:2] for row in to_rows(db.execute(f"mine sequences from t {clauses}"))] == [(events, 2)]
    most_frequent = to_rows(db.execute("mine sequences from t"))
    assert [sum(map(len, row[0])) for row in most_frequent] == [1] * 40 + [2] * 60


def test_max_patterns_is_inclusive(db):
    db.register("t", parse_events(PREFIXSPAN))
    assert len(db.execute("mine sequences from t with count 2 max_patterns 53")) == 53
    assert "more than 52" in capture_error(db, "mine sequences from t with count 2 max_patterns 52").message
    assert "more than 16" in capture_error(db, "mine sequences from t with count 2 closed max_patterns 16").message


def test_a_very_long_pattern(db):
    db.register("t", build_duplicate_sequences([7] * 3_000))
    assert to_rows(db.execute("mine sequences from t with count 2 maximal")) == [([[7]] * 3_000, 2, 1, 1)]


def test_long_unsorted_sequences(db):
    db.execute("create table t as select n % 2 as session, n // 2 as step, n // 2 as page from range(600) t(n)")
    actual = db.execute("mine sequences from (from t order by hash(session, step)) with count 2 closed")
    assert [row[0] for row in to_rows(actual)] == [[[page] for page in range(300)]]


def test_top_by_another_measure_is_the_best_of_the_full_result(db):
    db.register("t", parse_events(PREFIXSPAN))
    complete = to_rows(db.execute("mine sequences from t with count 2"))
    best = sorted((row for row in complete if row[3]), key=lambda row: -row[3])[:5]
    assert to_rows(db.execute("mine sequences from t with count 2 top 5 by confidence")) == best
    assert (
        to_rows(db.execute("mine sequences from t with count 2 top 5 order by count"))
        == [row for row in complete if row[1] == 2][:5]
    )
    assert "needs a minimum support" in capture_error(db, "mine sequences from t top 5 by confidence").message
    assert "needs a minimum support" in capture_error(db, "mine sequences from t with maximal").message


def test_an_empty_result_reports_the_most_frequent_item(db):
    db.register("t", parse_events("ab; ac; d"))
    result = db.execute("mine sequences from t with support 90%")
    assert (result.columns, to_pattern_counts(result)) == (["sequence", "count", "support", "confidence"], {})
    assert "the most frequent, a, is in 2 sequences (66.6%)" in join_notes(result)


def test_a_saved_result_is_a_source_of_sequences(db):
    db.register("t", parse_events(PREFIXSPAN))
    db.execute("mine sequences as found from t with count 2 maximal")
    remined = to_rows(db.execute("mine sequences from found with count 1"))
    assert {format_pattern(row[0]) for row in remined} == mine_pattern_counts(PREFIXSPAN, "with count 2").keys()


@pytest.mark.slow
def test_timeout_cancels_a_long_search():
    with dmql.connect() as warmup:
        warmup.register("t", build_duplicate_sequences([1, 2]))
        warmup.execute("mine sequences from t")
    with dmql.connect(timeout=1) as db:
        db.register("t", pa.table({"steps": [list(range(40))] * 20_000}))
        assert (
            "`timeout` (1 s)" in capture_error(db, "mine sequences from t with count 2 max_patterns 2000000000").message
        )
        started = time.monotonic()
        assert len(db.execute("select 1")) == 1
        assert time.monotonic() - started < 1
