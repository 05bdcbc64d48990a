"""One suite on every source, against DuckDB's answers on the same rows."""

from decimal import Decimal
from random import Random

import pytest

from tests.support import to_rows

QUERIES = [
    "select * from traps",
    'select "Item Name", count(*), count(n), sum(n), avg(n), min(x), max(day), sum(price), avg(price) from traps group by 1',
    'select count(distinct "Item Name"), min("Item Name"), max("Item Name"), count(distinct price), median(x) from traps',
    "select \"Item Name\" as name, count(distinct n) from traps where \"Item Name\" in ('milk', 'it''s', 'a\\b') group by name",
    "select count(*) from traps where \"Item Name\" < 'a' or \"Item Name\" like '%\\%%' or \"Item Name\" = 'milk '",
    "select count(*), sum(n), avg(x), count(distinct n) from traps where n > 1e15",
    "select n, count(*) from traps where n > 1e15 group by all",
    "select n / 3 as third, n // 3 as whole, n % 3 as rest, x / n as ratio, count(*) from traps group by all",
    "select year(day), strftime(moment, '%Y-%m'), date_trunc('quarter', moment), count(*) from traps group by all",
    "select count(*) from traps where day >= '2020-02-29' and moment < date '2021-01-01' + interval 3 day",
    "select count(*) from traps where day < moment and x = 0.1 or price between 0.1 and 2.5",
    'select "is%new", count(*) filter (where x > 0), count_if(n > 1), sum(x) filter (where ln(abs(x)) > 0) from traps group by 1',
    'select count(*) from traps where "is%new" is not true and n is distinct from 1 and not (x is null)',
    "select case when x < 0 then 'low' when x < 1 then 'Low' end as band, sum(price * n) from traps group by band",
    "select n, day, grouping(n), count(*), count(distinct x) from traps group by cube (n, day)",
    "select n, var_pop(x), stddev_samp(price), quantile_disc(x, 0.25) from traps group by n",
    "select var_pop(price), avg(x), count(case when isfinite(day) then 1 end) from traps",
    "select n, var_pop(x), entropy(n), mad(n) from traps group by n",
    "select n, count(*) / sum(count(*)) over () as share from traps group by n having max(x) > 1 order by share, n",
    "select n + 1 as n, count(distinct x) as x from traps group by traps.n order by x, n",
    'select distinct lower("Item Name") from traps',
    'select kind, count(*), sum(n) from traps join kinds using ("Item Name") group by kind',
    'select k.kind, t.n, k."Item Name" from traps t left join kinds k on k."Item Name" = t."Item Name" and t.n > 0',
    "select c, count(*) from traps left join (select \"Item Name\", coalesce(kind, '?') as c from kinds where kind <> 'small') "
    'using ("Item Name") group by c',
    'select kind, count(n) from traps right join kinds using ("Item Name") where n is null or n > 0 group by kind',
    'select * from traps join kinds using ("Item Name")',
    "select a.n, b.n, count(*) from traps a, traps b where a.day = b.day and a.x < b.x group by all",
    "select word, count(*), avg(x) from traps join (values (1, 'one'), (1, 'uno'), (2, 'two')) v(n, word) using (n) group by 1",
    "select word, count(*), count(x) from (values (1, 'one'), (99, 'none')) v(n, word) left join traps using (n) group by 1",
    'select (select kind from kinds k where k."Item Name" = t."Item Name") as kind, count(*) from traps t group by 1',
    'select count(*) from traps where "Item Name" in (select "Item Name" from kinds where kind = \'capital\')',
    "with traps as (select n from traps where n > 0), kinds as (select 1 as one) select count(*) from traps, kinds",
    "select n from traps where x > 1 union all select count(*) from kinds",
    "select count(*) from (select * from (select * from traps) t where ln(abs(t.x)) > 0) u where u.n > 0",
    "select sum(m) from (select n * 2 as m, row_number() over () from traps)",
    "select count(*) from (select distinct * from traps)",
    "select count(*) from (select * from traps limit 7)",
    "select min(columns('^[nx]$')) from traps",
    "select t from kinds t",
    "pivot kinds on kind using count(*)",
    "select cast(log2(abs(x)) * 512 as bigint), min(x), count(*) from traps group by 1",
    "select count(*) from traps where n = :n and day > :day",
]
STATEMENTS = [
    'mine itemsets from traps of "Item Name" per "order" with count 6',
    'mine associations from traps join kinds using ("Item Name") of kind per "order" with count 2',
    "mine associations from sales where price > 1 with support 3% confidence 40%",
    "mine itemsets from sales with support 5% sample 50%",
    "mine sequences from sales of item per customer_id over date with count 25",
    "characterize students where status <> 'freshman'",
    'characterize traps in relevance to "Item Name", moment, x analyze sum(n) with attribute 12 relation 500',
    "define hierarchy field for major on majors as major < field; compare students by gender generalize major",
    "mine relevance from students analyze status",
    "summarize customers group by channel",
    "mine subgroups from students analyze gender = 'F'",
    "classify students by gender using bayes with holdout 0",
    "classify customers by channel using c45 with holdout 0 max_depth 3",
    "classify customers as m by channel using auto with holdout 0 max_trees 5; predict m from customers top 20",
    "mine regression from customers analyze age with holdout 0 max_leaves 4",
    "mine outliers from customers",
    "mine terms from reviews in relevance to body analyze rating > 3",
    'mine terms from traps in relevance to "Item Name" with stop_words',
    "mine classification as m from reviews analyze rating > 3; predict m from reviews",
    "mine trends from sales analyze sum(quantity) over date generalize date to month",
    "mine changes from sales analyze avg(price) in relevance to item generalize date to year",
    "mine forecast from sales analyze sum(quantity) over date generalize date to month",
    "define cube c [date, item]: sum(quantity), count(distinct order_id) from sales; compute cube c; drill down on date",
    "prepare customers as clean fill income with median bin age into 4; characterize clean",
    "create view big as select * from traps where n > 1; create table copied as from big; from copied",
]


def normalize_value(value):
    """SQLite has no decimals, and sums of floats depend on their order."""
    if isinstance(value, list | tuple):
        return tuple(map(normalize_value, value))
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    return f"{float(value) + 0:.8e}" if is_number else repr(value)


def assert_same(statement, remote, local):
    parameters = {"n": 1, "day": "2020-01-01"}
    expected, actual = (connection.execute(statement, parameters) for connection in (local, remote))
    assert actual.columns == expected.columns, statement
    assert sorted(map(normalize_value, to_rows(actual))) == sorted(map(normalize_value, to_rows(expected))), statement
    return expected


@pytest.mark.slow
def test_sql(remote, local, subtests):
    for query in QUERIES:
        with subtests.test(query):
            assert_same(query, remote, local)


@pytest.mark.parametrize("statement", STATEMENTS, ids=lambda text: text[:40])
def test_statement(statement, server, remote, local):
    if server.kind == "spark":
        # It draws its own sample, which test_spark.py checks.
        statement = statement.replace(" sample 50%", " sample 100%")
    assert len(assert_same(statement, remote, local))


@pytest.mark.parametrize(
    "statement",
    [
        "classify customers by channel using bayes",
        "classify customers by channel per age using bayes with folds 2",
        "classify customers by channel over customer_id using bayes",
        'classify traps by "is%new" in relevance to x, price per "Item Name" over moment using bayes',
    ],
    ids=["inferred", "per", "over", "both"],
)
def test_validation_splits_match_local_ones(statement, remote, local):
    expected, actual = (db.execute(f"{statement} as tested") for db in (local, remote))
    assert actual.notes == expected.notes
    assert len(assert_same("from tested.confusion", remote, local))


def test_in_text_matches_a_concept_or_else_the_exact_value(remote, local, tables):
    def count_rows(table, condition):
        return to_rows(remote.execute(f"select count(*) from {table} where {condition}"))[0][0]

    names, statuses = tables["Traps"]["Item Name"].to_pylist(), tables["students"]["status"].to_pylist()
    assert count_rows("traps", "\"Item Name\" in 'milk '") == names.count("milk ")
    assert count_rows("traps", "\"Item Name\" not in 'milk'") == len(names) - names.count("milk") - names.count(None)
    for db in (remote, local):
        db.execute("define hierarchy stage for status on students as {freshman, sophomore} < early")
    assert count_rows("students", "status in 'early'") == statuses.count("freshman") + statuses.count("sophomore")
    assert len(assert_same("characterize students where status in 'early' in relevance to gender", remote, local))


def test_random_grouped_queries(remote, local):
    choose = Random(5).choice

    def generate_number():
        return choose(
            ["n", "x", "2", "0.25", "(x + n)", "(n - 1)", "(x / 4)", "abs(n)", "coalesce(n, -1)", "month(day)"]
        )

    def generate_text():
        return choose(
            [
                '"Item Name"',
                "'milk'",
                "'Z'",
                'upper("Item Name")',
                f"case when {generate_number()} > 1 then 'a' else 'A' end",
            ]
        )

    def generate_condition():
        operand = choose([generate_number, generate_text])
        comparison = f"{operand()} {choose(['=', '<>', '<', '>=', 'is not distinct from'])} {operand()}"
        return choose(
            [comparison, f"not ({comparison})", f"{operand()} is null", f"{operand()} not in ({operand()}, null)"]
        )

    def generate_aggregate():
        call = choose(
            ["count(*)", "count(distinct {})", "count({})", "min({})", "max({})", "sum(abs({}))", "median({})"]
        )
        return call.format(generate_number()) + choose(["", "", f" filter (where {generate_condition()})"])

    for _ in range(40):
        keys = choose([[], [generate_text()], [generate_condition()], [generate_number(), "day"]])
        where = choose(
            [
                "",
                f"where {generate_condition()}",
                f"where ({generate_condition()} or {generate_condition()}) and {generate_condition()}",
            ]
        )
        selected = ", ".join([*keys, generate_aggregate(), generate_aggregate()])
        assert_same(f"select {selected} from traps {where} group by all", remote, local)


def test_groceries(server, db, real_data):
    db.execute("load baskets :path as groceries", {"path": real_data / "groceries.csv"})
    server.store("groceries", db.execute("from groceries").to_arrow())
    db.execute("connect :address as shop", {"address": server.address})
    assert len(db.execute("mine itemsets from shop.groceries with support 0.6%")) == 747
    assert len(db.execute("mine associations from shop.groceries with support 0.6% confidence 25%")) == 467
