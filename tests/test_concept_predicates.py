"""`A in 'text'` matches a concept or else that exact value, in every statement."""

import duckdb
import pytest

from tests.support import to_rows


@pytest.fixture
def students(db):
    db.execute(
        "create table u as from (values (0, 'graduate'), (1, 'undergraduate'), (2, 'MSc'), (3, 'grad'), (4, null)) "
        "v(id, status); alter table u add goal text default 'undergraduate'"
    )
    return db


def fetch_ids(connection, statement, parameters=None):
    return sorted(row[0] for row in to_rows(connection.execute(statement, parameters)))


@pytest.mark.parametrize(
    "condition",
    [
        "status in 'undergraduate'",
        "u.status IN/* comment */'undergraduate'",
        "status in :value",
        "status in goal",
        "status in $$undergraduate$$",
        "status in lower('UNDERGRADUATE')",
        "status in list_value('undergraduate')[1]",
        "trim(status) || '' in 'undergraduate'",
        "case when id < 9 then status end in goal::text",
        "not status not in 'undergraduate'",
        "id in (select id from u as v where v.status in v.goal)",
        "exists (select 1 from range(1) where status in goal)",
        "len(list_filter([goal], lambda x: status in x)) = 1",
    ],
)
def test_text_is_never_searched_for_a_substring(students, condition):
    parameters = {"value": "undergraduate"} if ":value" in condition else None
    assert fetch_ids(students, f"select id from u where {condition}", parameters) == [1]
    mined = students.execute(f"mine itemsets from u where {condition} of id per row", parameters)
    assert [row[0] for row in to_rows(mined)] == [[1]]


@pytest.mark.parametrize("has_hierarchy", [False, True])
@pytest.mark.parametrize(
    "script",
    [
        "delete from u where status not in 'graduate' or status is null; from u",
        "update u set id = id + 10 where status in 'graduate'; select id - 10 from u where id >= 10",
        "create table t (id int); insert into t select id from u where status in 'graduate'; from t",
        "create table t as from u where status in 'graduate'; from t",
        "create view v as from u where status in 'graduate'; from v",
        "create macro m(status, x) as status in x; from u where m(status, 'graduate')",
        "create macro m(x) as table from u where status in x; from m('graduate')",
        "with c as (from u where status in 'graduate'), d as (from c where status in 'grad' || 'uate') from d",
        "select a.id from u a join u b on a.id = b.id and b.status in 'graduate'",
        "select distinct on (id) id from u qualify first(status) over (partition by id) in 'MSc' and false "
        "or status in 'graduate'",
    ],
)
def test_every_plain_statement_matches_the_concept_or_the_value(students, script, has_hierarchy):
    if has_hierarchy:
        students.execute("define hierarchy degree for status as {'MSc', 'PhD'} < 'graduate'")
    assert fetch_ids(students, script) == ([0, 2] if has_hierarchy else [0])


def test_delete_keeps_the_rows_whose_value_is_a_substring(students):
    students.execute("delete from u where status in 'undergraduate'")
    assert fetch_ids(students, "from u") == [0, 2, 3, 4]


@pytest.mark.parametrize(
    "query",
    [
        "select 'milk' in items, 'mil' not in items from (select ['milk'] as items)",
        "select 2 in [1, 2], 'a' in map {'a': 1}, 'a' in string_split('a,b', ',')",
        "select position('b' in 'abc'), [x || 'y' for x in ['a']], [i for x, i in ['a']], ' in ''b'''",
    ],
)
def test_other_uses_of_in_reach_duckdb_as_typed(db, query):
    assert db.execute(query).to_arrow().to_pydict() == duckdb.connect().sql(query).to_arrow_table().to_pydict()


@pytest.mark.parametrize(
    "script",
    [
        "create view v as select status in 'graduate' from u where id = 3; from v",
        "create macro m(x) as not x not in 'graduate'; select m('grad')",
        "prepare q as select 'grad' in $1; execute q('graduate')",
    ],
)
def test_a_predicate_can_start_the_body_of_a_definition(students, script):
    assert to_rows(students.execute(script)) == [(False,)]


def test_a_selected_predicate_is_named_as_typed(students):
    assert list(students.execute("select status in 'MSc' from u").columns) == ["status in 'MSc'"]


def test_a_macro_tests_a_list_argument_for_membership(db):
    db.execute("create macro has(x, y) as x in y")
    assert to_rows(db.execute("select has('a', ['a', 'b']), has('a', 'ab'), has('a', 'a')")) == [(True, False, True)]


@pytest.mark.parametrize(
    ("table", "concept", "expected"),
    [
        ("sales s", "s.date in '2024-Q1'", "s.date between '2024-01-01' and '2024-03-31'"),
        ("sales s join items using (item)", "s.item in 'dairy'", "category = 'dairy'"),
        ("sales", "item not in 'dairy'", "item not in (select item from items where category = 'dairy')"),
    ],
)
def test_plain_sql_has_calendar_and_lookup_concepts(demo, table, concept, expected):
    actual_count, expected_count = (
        to_rows(demo.execute(f"select count(*) from {table} where {condition}"))[0][0]
        for condition in (concept, expected)
    )
    assert actual_count == expected_count > 0


def test_such_that_matches_exact_values(students):
    result = students.execute("summarize u group by status analyze id such that status in 'undergraduate'")
    assert [row[0] for row in to_rows(result)] == ["undergraduate"]
    result = students.execute("summarize u group by status, goal analyze id such that status in goal")
    assert [row[0] for row in to_rows(result)] == ["undergraduate"]


@pytest.mark.parametrize("concept", ["'undergraduate'", "lower('UNDERGRADUATE')"])
def test_a_slice_matches_exact_values(students, concept):
    students.execute("define cube c [status]: n = count(*) from u; compute cube c")
    assert students.execute(f"slice status in {concept}").to_arrow()["n"].to_pylist() == [1]
