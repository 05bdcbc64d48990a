"""Checks that each source's foreign keys are read, and that it groups the related rows itself."""

import re

import pytest

import dmql
from tests.support import to_rows

STATEMENTS = [
    "create table owner (a integer, b integer, label integer, primary key (a, b))",
    "create table pet (owner_b integer, owner_a integer, kind varchar(9), weight double precision, "
    "foreign key (owner_a, owner_b) references owner (a, b))",
    "insert into owner values " + ", ".join(f"({i // 5}, {i % 5}, {int(i % 3 == 0)})" for i in range(30)),
    "insert into pet values "
    + ", ".join(f"({i % 5}, {i % 30 // 5}, '{'cat' if i % 3 or i < 30 else 'dog'}', {i % 7 / 4})" for i in range(600)),
]


def test_source_declares_keys_and_groups_related_rows(server, db):
    if server.kind in ("spark", "pgbouncer"):
        pytest.skip("Spark has no foreign keys, and PgBouncer shares its tables with PostgreSQL")
    server.execute(*STATEMENTS)
    try:
        with dmql.connect() as remote:
            remote.execute("connect :address as shop; use database shop", {"address": server.address})
            expected = [("pet (owner_a, owner_b) references owner (a, b)", "source")]
            assert to_rows(remote.execute("show relationships")) == expected
            db.execute("; ".join(STATEMENTS))
            statement = "mine subgroups from owner analyze label across tables"
            rows = to_rows(remote.execute(statement))
            assert rows == to_rows(db.execute(statement))
            assert "kind = 'dog'" in rows[0][0]
            assert to_rows(remote.execute(f"select count(*) from owner where {rows[0][0]}")) == [(10,)]
            plan = "\n".join(line for (line,) in to_rows(remote.execute(f"explain analyze {statement}")))
            assert server.kind == "duckdb" or re.search(r"from \S*pet\S* as t1\s+\| group by", plan)
    finally:
        server.execute("drop table pet", "drop table owner")
