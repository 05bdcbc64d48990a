"""A condition in a result is valid SQL even if its column is named like a keyword."""

import duckdb
import pytest

from dmql.common.sql import quote_identifier
from tests.support import to_rows


def test_every_keyword_is_quoted_where_duckdb_needs_it():
    with duckdb.connect() as connection:
        for (word,) in connection.sql("select keyword_name from duckdb_keywords()").fetchall():
            query = f'select 1 from (select 7 as "{word}") where {quote_identifier(word)} >= 7'
            assert connection.sql(query).fetchall() == [(1,)], word


@pytest.mark.parametrize("statement", ["mine subgroups from t analyze y", "classify t by y with holdout 0"])
def test_a_condition_on_a_keyword_selects_its_rows(db, statement):
    db.execute('create table t as select n % 20 as "select", n % 20 > 12 as y from range(200) r(n)')
    row = db.execute(statement).to_arrow().to_pylist()[0]
    condition, count = row.get("description") or row["rule"], row.get("size") or row["count"]
    assert to_rows(db.execute(f"select count(*) from t where {condition}")) == [(count,)]
