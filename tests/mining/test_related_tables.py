"""Checks `across tables` against correlated subqueries, which share no code with its grouped joins."""

import json
import re
from datetime import date, timedelta
from random import Random
from statistics import fmean

import pyarrow as pa
import pytest

import dmql
from dmql.common.sql import to_column
from dmql.preprocessing.related import search
from dmql.preprocessing.related.joins import join_features
from tests.support import capture_error, join_notes, to_records, to_rows

SCHEMA = """
define relationship "order" (customer_id) references customers (id);
define relationship lines (order_id) references "order" (id);
define relationship lines (product_id) references products (id);
define relationship customers (region_id) references regions (id);
"""


def build_tables():
    """A customer churns who has an order that is both late and by phone. The other columns are noise."""
    rng, orders, lines, customers = Random(0), [], [], []
    for customer in range(120):
        own = [
            {
                "id": len(orders) + index,
                "customer_id": customer,
                "day": date(2024, 1, 1) + timedelta(rng.randrange(60)),
                "group": rng.choice(["phone", "web", "it's", None]),
                "is_late": rng.random() < 0.5,
                "amount": rng.choice([rng.randrange(9999) / 100] * 8 + [None, float("nan"), float("inf")]),
            }
            for index in range(rng.randrange(7))
        ]
        orders += own
        lines += [{"order_id": order["id"], "product_id": rng.randrange(6)} for order in own for _ in range(2)]
        customers.append(
            {
                "id": customer,
                "region_id": rng.choice([0, 1, 2, None]),
                "day": date(2024, 1, 20) + timedelta(rng.randrange(30)),
                "churn": any(order["group"] == "phone" and order["is_late"] for order in own),
                "score": 10 * len(own) + rng.gauss(0, 9),
            }
        )
    products = [{"id": index, "price": 1.5 * index} for index in range(6)]
    regions = [{"id": index, "zone": "ab"[index % 2], "is_urban": index > 0} for index in range(3)]
    tables = {"customers": customers, "order": orders, "lines": lines, "products": products, "regions": regions}
    return {name: pa.Table.from_pylist(rows) for name, rows in tables.items()}


def create_shop(connection, step=1):
    for name, rows in build_tables().items():
        connection.register("frame", rows.take(list(range(len(rows)))[::step]))
        connection.execute(f'create table "{name}" as from frame')
    connection.execute(SCHEMA)
    return connection


@pytest.fixture
def shop(db):
    return create_shop(db)


@pytest.fixture
def selected(monkeypatch):
    """Records the selections of each search: that for all rows, then one for each fold."""
    calls, execute = [], search.SearchRelatedFeatures.execute
    monkeypatch.setattr(
        search.SearchRelatedFeatures, "execute", lambda *arguments: calls.append(execute(*arguments)) or calls[-1]
    )
    return calls


def count_rows(connection, table, condition):
    return to_rows(connection.execute(f"select count(*) from {table} where {condition}"))[0][0]


def check_counts(connection, statement, table):
    """Check that each rule of `statement`, pasted after `where`, selects as many rows as it counted."""
    rows = to_rows(result := connection.execute(statement))
    assert any("select" in row[0] for row in rows)
    for row in rows:
        assert count_rows(connection, table, row[0]) == row[result.columns.index("count")], row[0]
    return result


def test_finds_the_pair_of_tests_that_one_row_must_meet(shop):
    result = check_counts(shop, "classify customers by churn across tables", "customers")
    expected = (
        """exists (select * from "order" where customer_id = customers.id and "group" = 'phone' and is_late = true)"""
    )
    assert {row[0] for row in to_rows(result)} == {expected, f"not {expected}"}
    assert "accuracy 100.0%" in result.notes[0]
    assert "`excluding 'order.group', 'order.is_late'`" in join_notes(result)


def test_finds_the_fraction_of_rows_that_meet_a_test(db):
    """No count separates the classes, since the number of related rows varies. Some rows have none."""
    db.execute(
        "create table p as select range as id, range % 2 as y from range(120);"
        "create table c as select id as pid, if(range % 5 < 2 + y, 'web', 'phone') as channel "
        "from p, range(50) where range < 5 * (id // 2 % 10); define relationship c (pid) references p (id)"
    )
    result = check_counts(db, "classify p by y across tables", "p")
    assert all("avg(if(channel = " in row[0] for row in to_rows(result))
    db.execute("classify p by y where id in (select pid from c) across tables as m")
    assert dict(to_rows(db.execute("from m.metrics")))["accuracy"] == 1


def test_rare_values_are_not_negated(db, selected):
    """`city <> 'v0' and city <> 'v1'` would only memorize the two outliers."""
    db.execute(
        "create table p as select range as id, if(range < 2, 100, 0) as y from range(25);"
        "create table c as select range % 25 as pid, 'v' || pid as city from range(100);"
        "define relationship c (pid) references p (id); mine relevance from p analyze y across tables"
    )
    assert {test.comparison for feature in selected[0][0] for test in feature.tests} == {"="}


def test_one_cutoff_for_all_rows_is_validated_without_an_order(shop):
    shop.execute("update customers set day = '2024-02-01'")
    result = check_counts(shop, "classify customers by churn across tables over day", "customers")
    assert "held-out rows" in result.notes[0]


@pytest.mark.parametrize(
    ("statement", "table"),
    [
        ("mine prediction from customers in relevance to region_id analyze score", "customers"),
        ("mine subgroups from customers c analyze score with max_joins 3 top 15", "customers c"),
        ("mine subgroups from customers analyze churn over day", "customers"),
        ("mine subgroups from lines in relevance to order_id analyze is_large top 4", "lines"),
        ('mine subgroups from "order" in relevance to day analyze is_late', '"order"'),
    ],
)
def test_pasted_rules_and_drill_through_select_the_counted_rows(shop, statement, table):
    shop.execute("alter table lines add is_large boolean; update lines set is_large = product_id > 2")
    result = check_counts(shop, f"{statement} across tables", table)
    assert len(shop.execute("drill through row 1")) == to_records(result)[0]["count"]


@pytest.mark.slow
@pytest.mark.parametrize("clauses", ["", "over day"])
def test_every_feature_equals_its_subquery_in_each_row(shop, selected, monkeypatch, clauses):
    """A product that a customer ordered twice counts once, and a NaN or an infinity not at all."""

    def select_varied_features(shortlist, statistics):
        features = sorted((candidate.feature for candidate in shortlist), key=lambda f: f.function)
        return [f for f in features if not f.tests] + [f for f in features if f.tests][::20]

    monkeypatch.setattr(search, "_select_features", select_varied_features)

    def check_join(rows, features, context):
        result = join_features(rows, features, context)
        expected = f"select {', '.join(feature.name for feature in features)} from customers order by id"
        columns = [to_column(name) for name in ("id", *(feature.name for feature in features))]
        actual = {row[0]: row[1:] for row in context.fetch_rows(result.build_select(*columns))}
        assert [actual[key] for key in sorted(actual)] == context.database.fetch_rows(expected)
        return result

    monkeypatch.setattr("dmql.mining.related_tables.join_features", check_join)
    shop.execute(f"mine relevance from customers analyze score across tables {clauses} with max_joins 3")
    assert {"count", "fraction", "sum", "avg", "min", "max", "value"} <= {f.function for f in selected[0][0]}
    assert any("products" in feature.name and feature.function == "sum" for feature in selected[0][0])


def test_over_counts_only_earlier_rows(shop, selected):
    shop.execute("alter table customers alter day type timestamp; update customers set day = day + interval 9 hour")
    statement = "mine relevance from customers analyze churn across tables over day"
    expected = to_rows(shop.execute(statement))
    shop.execute("""insert into "order" select 1000 + id, id, day::date, 'phone', true, 1 from customers where churn""")
    assert to_rows(shop.execute(statement))[0] == pytest.approx(expected[0])
    assert all("day < customers.day::date" in f.name or "regions" in f.name for f in selected[-1][0])
    shop.execute("""alter table "order" drop day""")
    assert "did not search order, which has no time column" in join_notes(shop.execute(statement))


def test_folds_do_not_choose_conditions_on_test_rows(db, selected):
    """With thousands of conditions and random labels, a choice on all rows would test well above chance."""
    db.execute(
        "create table p as select range as id, hash(range, 1) % 2 as y from range(60);"
        "create table c as select range % 60 as pid, "
        + ", ".join(f"'v' || hash(hash(range, {index})) % 8 as x{index}" for index in range(6))
        + " from range(600); define relationship c (pid) references p (id)"
    )
    db.execute("classify p by y across tables as m with folds 5")
    assert dict(to_rows(db.execute("from m.metrics")))["accuracy"] < 0.65
    assert len({selection[0] for selection in selected[0] if selection}) > 1


@pytest.mark.parametrize(
    ("setup", "statement", "forbidden"),
    [
        ("", "from customers analyze churn with max_joins 4", "from customers"),
        (
            'create table copy as from customers; define relationship "order" (customer_id) references copy (id)',
            "from copy analyze churn",
            "from customers",
        ),
        ("", "from customers analyze region_id = 1", "regions"),
        ("alter table regions add churn int; update regions set churn = id", "from customers analyze churn", "churn"),
        (
            "",
            """from customers analyze (select max(amount) from "order" where customer_id = customers.id) > 80""",
            "amount",
        ),
        (
            "",
            'from (select *, (select count(*) from "order" where customer_id = c.id) n from customers c) analyze n',
            'count(*) from "order"',
        ),
        ("", "from customers analyze churn excluding 'order.GROUP', 'regions'", '"group"|regions'),
    ],
)
def test_search_does_not_reach_the_target(shop, selected, setup, statement, forbidden):
    shop.execute(f"{setup}; mine relevance {statement} across tables")
    assert selected[0][0]
    assert not [f.name for f in selected[0][0] if any(part in f.name for part in forbidden.split("|"))]


@pytest.mark.parametrize("method", ["tree", "bayes", "logistic"])
def test_saved_model_scores_new_rows_of_another_table(tmp_path, method):
    workspace, path = tmp_path / "w.duckdb", str(tmp_path / "m.json")
    with dmql.connect(workspace=workspace) as connection:
        create_shop(connection).execute(f"classify customers by churn across tables as m using {method}")
        assert "training rows" in join_notes(connection.execute("evaluate m from customers"))
        expected = {
            row["id"] + 500: row["probability"] for row in to_records(connection.execute("predict m from customers"))
        }
        connection.execute("export model m to :path", {"path": path})
    with dmql.connect(workspace=workspace) as connection:
        connection.execute(
            "create table fresh as select * exclude (churn) replace (id + 500 as id) from customers order by 1 desc;"
            'update "order" set customer_id = customer_id + 500; load model :path as loaded',
            {"path": path},
        )
        actual = to_records(connection.execute("predict m from fresh"))
        assert actual == to_records(connection.execute("predict loaded from fresh"))
        assert list(actual[0]) == ["id", "region_id", "day", "score", "prediction", "probability", "reason"]
        assert {row["id"]: row["probability"] for row in actual} == expected
        assert len(set(expected.values())) > 1


def test_model_refuses_what_it_cannot_compute(shop, tmp_path):
    shop.execute("classify customers by churn across tables as m")
    for suffix in ("sql", "pmml"):
        assert "only as .json" in capture_error(shop, f"export model m to '{tmp_path}/m.{suffix}'").message
    assert "by the column id" in capture_error(shop, "predict m from (select score from customers)").message
    shop.execute(f"""export model m to '{tmp_path}/m.json'; export "order" to '{tmp_path}/order.csv'""")
    content = json.loads((tmp_path / "m.json").read_text())
    content["model"]["related"][0]["path"]["steps"][0]["table"] = [f"{tmp_path}/order.csv"]
    (tmp_path / "m.json").write_text(json.dumps(content))
    assert (
        "does not exist"
        in capture_error(shop, f"load model '{tmp_path}/m.json' as e; predict e from customers").message
    )
    shop.execute('alter table "order" drop is_late')
    assert "has no column is_late" in capture_error(shop, "predict m from customers").message


def test_prepared_view_keeps_its_steps(shop):
    shop.execute(
        'prepare customers as ready normalize score; define relationship "order" (customer_id) references ready (id)'
    )
    shop.execute("classify ready by churn across tables as m using logistic")
    raw, prepared = (to_records(shop.execute(f"predict m from {table}")) for table in ("customers", "ready"))
    assert {row["id"]: row["probability"] for row in raw} == {row["id"]: row["probability"] for row in prepared}


def test_result_is_independent_of_row_order_and_threads(shop):
    statement = "mine subgroups from customers analyze score across tables"
    with dmql.connect(threads=1) as connection:
        actual = to_rows(create_shop(connection, step=-1).execute(statement))
    assert [row[:2] for row in actual] == [row[:2] for row in to_rows(shop.execute(statement))]


@pytest.mark.parametrize(
    "change",
    [
        'delete from "order"',
        "delete from customers where id > 0",
        'update "order" set amount = null, "group" = null, customer_id = null',
        'update "order" set amount = 0; update customers set score = 1',
        'update "order" set amount = amount * 1e305',
    ],
)
def test_degenerate_tables_are_mined(shop, change):
    shop.execute(change)
    for kind in ("prediction", "relevance"):
        assert "searched" in join_notes(shop.execute(f"mine {kind} from customers analyze score across tables"))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("classify (select 1 as a, 2 as b) by a across tables", "starts with a table"),
        ("classify frame by zone across tables", "has no relationship"),
        ("classify customers by churn with max_joins 1", "needs `across tables`"),
        ("mine subgroups from customers analyze churn over day", "needs `across tables`"),
        ("classify customers by churn across tables set score = 1", "no related rows"),
        ("classify customers by churn across tables over day + 1", "takes a column"),
        ("classify customers by churn across tables excluding 'orders'", "orders"),
        ("classify (select churn, score from customers) by churn across tables", "no column"),
        ("classify customers by churn where false across tables", "no rows"),
    ],
)
def test_invalid_statement_is_rejected(shop, statement, message):
    assert message in capture_error(shop, statement).message


def test_large_search_is_refused_before_any_scan(db):
    columns = ", ".join(f"range + {index} as x{index}" for index in range(501))
    db.execute("create table p (id int primary key, y int); create table c (pid int references p)")
    db.execute(f"create table wide as select 1 as pid, {columns} from range(1)")
    db.execute("define relationship wide (pid) references p (id)")
    assert "at most 500" in capture_error(db, "explain classify p by y across tables").message
    db.execute("; ".join(f"create table c{index} (pid int references p)" for index in range(50)))
    assert "at most 50 join paths" in capture_error(db, "explain classify p by y across tables").message


def test_trains(db, real_data):
    db.execute(f"load '{real_data}/trains.csv' as trains; load '{real_data}/trains_cars.csv' as cars")
    db.execute("define relationship cars (tid) references trains (id)")
    result = check_counts(db, "classify trains by direction across tables as m", "trains")
    # A pair of tests on `position` and `load_shape` has the same accuracy, and a higher penalty.
    expected = "exists (select * from cars where tid = trains.id and len = 'short' and roof <> 'none')"
    assert (expected, "east", 8) in [row[:3] for row in to_rows(result)]
    assert sum(row["direction"] == row["prediction"] for row in to_records(db.execute("predict m from trains"))) >= 18


@pytest.mark.slow
def test_mutagenesis_accuracy(db, real_data):
    for name in ("molecule", "atom", "bond"):
        db.execute(f"load '{real_data}/mutagenesis_{name}.csv' as {name}")
    db.execute(
        "define relationship atom (molecule_id) references molecule (molecule_id);"
        "define relationship bond (atom1_id) references atom (atom_id);"
        "define relationship bond (atom2_id) references atom (atom_id)"
    )
    hidden = "in relevance to * except (ind1, inda, logp, lumo)"
    statement = f"classify molecule by mutagenic {hidden} across tables"
    check_counts(db, f"{statement} with holdout 0", "molecule")
    # With 188 rows, the choice of folds changes the accuracy of one tree by several points.
    accuracies = []
    for seed in range(10):
        db.execute(f"{statement} as m with folds 10 seed {seed}")
        accuracies.append(dict(to_rows(db.execute("from m.metrics")))["accuracy"])
    assert accuracies[0] >= 0.85, "0 is the default seed"
    assert fmean(accuracies) >= 0.85
    db.execute(f"{statement} as m using forest with folds 10")
    assert dict(to_rows(db.execute("from m.metrics")))["accuracy"] >= 0.85


@pytest.mark.slow
def test_chinook_high_spenders_buy_long_tracks(real_data):
    with dmql.connect() as connection:
        connection.execute(f"connect '{real_data}/chinook.sqlite' as shop; use database shop")
        spend = "(select sum(Total) from Invoice where CustomerId = Customer.CustomerId)"
        statement = f"mine subgroups from Customer analyze {spend} across tables with max_joins 3"
        result = check_counts(connection, statement, "Customer")
    assert "avg(Milliseconds)" in to_rows(result)[0][0]
    assert not [row[0] for row in to_rows(result) if re.search(r"Total|UnitPrice", row[0])]
