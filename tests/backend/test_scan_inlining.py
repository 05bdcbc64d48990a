"""Inlining `(select * from t) as x` changes no result."""

import duckdb
import pytest
import sqlglot

from dmql.common.sql import to_sql


@pytest.mark.parametrize(
    ("text", "is_inlined"),
    [
        ("select x.a from (select * from t) as x", True),
        ("select c from (select * from main.t) as x(c)", True),
        ("select * from u left join (select * from t) as x on x.a = u.a", True),
        ("with t as (select 9 as a) select * from (select * from t) as x", True),
        ("select (select * from u) as x from t", False),
        ("select * from u, lateral (select * from t) as x", False),
        ("select * from (select * exclude (b) from t) as x", False),
        ("select * from (select distinct * from t) as x", False),
        ("select * from (select * from t as y(c, d)) as x", False),
        ("select * from (select * from t, u) as x", False),
    ],
)
def test_inlined_query_has_the_same_rows(text, is_inlined):
    tree = sqlglot.parse_one(text, read="duckdb")
    inlined = to_sql(tree, inlines_scans=True)
    assert (inlined != to_sql(tree)) == is_inlined
    with duckdb.connect() as connection:
        connection.execute("create table t as from (values (1, 2), (1, 2), (3, 4)) v(a, b)")
        connection.execute("create table u as select 1 as a")
        assert sorted(connection.execute(inlined).fetchall()) == sorted(connection.execute(text).fetchall())
