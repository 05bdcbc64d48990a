"""A zero-copy scan of a frame must give the same rows as reading it through the database."""

import pandas as pd
import pytest

from tests.support import to_records

FRAME = pd.DataFrame(
    {"x": [1.0, 2.0, float("inf"), 50.0, None], "X": [5, 6, 7, 8, 9], "c": ["a", "a", None, "b", "b"], "f": [True] * 5}
)


def test_a_frame_is_not_copied_through_the_database(db):
    db.register("t", FRAME.drop(columns="X"))
    assert "FrameScan" in repr(db.execute("explain cluster t"))
    assert "SELECT" in repr(db.execute("explain cluster t where f"))


@pytest.mark.parametrize("frame", [FRAME, FRAME.drop(columns="X"), FRAME.astype({"c": "category"})])
def test_a_frame_and_a_table_of_it_give_the_same_members(db, frame):
    db.register("t", frame)
    direct = db.execute("cluster t into 2")["members"].to_arrow()
    assert direct.equals(db.execute("create table u as from t; cluster u into 2")["members"].to_arrow())


@pytest.mark.parametrize(
    ("before", "source"),
    [
        ("create or replace temp view t as from other", "t"),
        ("drop view t; create table t as from other", "t"),
        ("select 1", "(select * replace (x + 10 as x) from t)"),
        ("select 1", "(with t as (from other) select * from t)"),
        ("select 1", "(from other as t)"),
    ],
)
def test_shadowed_frame_name_reads_the_current_relation(db, before, source):
    db.register("t", pd.DataFrame({"x": [1.0, 3.0]}))
    db.register("other", pd.DataFrame({"x": [11.0, 13.0]}))
    assert to_records(db.execute(f"{before}; cluster {source} into 1"))[0]["x"] == 12
