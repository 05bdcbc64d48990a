"""Checks `across tables` on the keys, times and kinds of source that real databases have."""

import sqlite3
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

import dmql
from tests.mining.test_related_tables import check_counts
from tests.support import capture_error, join_notes, to_records, to_rows

SPEND = "(select sum(amount) from orders where customer_id = customers.id)"


@pytest.fixture
def shop(db):
    db.execute(
        "create table customers as select range as id, date '2024-02-01' as cutoff from range(40);"
        "create table orders as select range as id, range % 40 as customer_id, range % 40 + range % 3 as amount,"
        " ['web', 'phone'][1 + range % 2] as channel, date '2024-01-01' + range::int // 2 as day from range(100);"
        "create table lines as select range % 100 as order_id, range % 7 as quantity from range(200);"
        "define relationship orders (customer_id) references customers (id);"
        "define relationship lines (order_id) references orders (id)"
    )
    return db


def explain_search(connection, statement):
    """Return the searched paths with their columns, as `explain` prints them, and the notes."""
    result = connection.execute(f"explain mine relevance {statement} across tables")
    plan = "\n".join(row[0] for row in to_rows(result))
    return plan[plan.index("JoinRelatedAndMine") :], join_notes(result)


@pytest.mark.parametrize(
    ("setup", "source"),
    [
        (f"create view totals as select *, {SPEND} as spend from customers", "totals"),
        (f"create view totals (id, spend) as select id, {SPEND} from customers", "totals"),
        (
            f"create table totals as select *, {SPEND} as spend from customers;"
            "define relationship orders (customer_id) references totals (id)",
            "totals",
        ),
        (
            "create view sums as select customer_id as id, sum(amount) as total from orders group by 1",
            "(select id, total as spend from customers join sums using (id))",
        ),
        (
            "",
            "(with sums (id, spend) as (select customer_id, sum(amount) from orders group by 1),"
            " joined as (from customers join sums using (id)) from joined)",
        ),
    ],
)
def test_target_is_traced_through_named_queries(shop, setup, source):
    shop.execute(f"{setup}; select 1")
    paths, notes = explain_search(shop, f"from {source} analyze spend")
    assert "orders (channel)" in paths
    assert "excluded orders.amount" in notes


def test_loaded_source_is_traced_without_a_parser_warning(shop, tmp_path, caplog):
    shop.execute(f"export customers to '{tmp_path}/c.csv'; load '{tmp_path}/c.csv' as loaded")
    shop.execute("define relationship orders (customer_id) references loaded (id)")
    assert "orders (amount, channel)" in explain_search(shop, "from loaded analyze cutoff")[0]
    assert not caplog.records


def test_rules_of_a_view_refer_to_the_view(shop):
    shop.execute("create view labelled as select id, id > 20 as is_large from customers")
    check_counts(shop, "mine subgroups from labelled analyze is_large across tables", "labelled")


def test_filter_of_the_aggregated_rows_is_part_of_the_target(shop):
    counts = "select customer_id as id, count(*) as n from orders where channel = 'web' group by 1"
    assert "orders (amount)" in explain_search(shop, f"from customers join ({counts}) using (id) analyze n")[0]


@pytest.mark.parametrize(
    "target",
    [
        "id in (select customer_id from orders where day >= cutoff)",
        "(select max(day) from orders where customer_id = customers.id) >= cutoff",
        "exists (from orders where customer_id = customers.id and day >= cutoff)",
        "(select count(*) from orders where customer_id = customers.id and day >= cutoff)",
    ],
)
def test_counted_table_is_searched_only_before_the_cutoff(shop, target):
    paths, notes = explain_search(shop, f"from customers analyze {target}")
    assert "orders (" not in paths
    assert "lines (" not in paths
    assert "did not search orders" in notes
    assert "orders (amount, channel)" in explain_search(shop, f"from customers analyze {target} over cutoff")[0]


def test_earlier_values_of_the_target_column_are_searched(shop):
    assert "orders (amount, channel)" in explain_search(shop, f"from customers analyze {SPEND} over cutoff")[0]


@pytest.mark.parametrize(
    "source",
    [
        "select c.*, o.customer_id, o.amount from orders o join customers c on c.id = o.customer_id",
        "select customer_id as id, customer_id, amount from orders",
    ],
)
def test_key_of_another_table_is_not_taken_for_the_first_table_key(shop, source):
    error = capture_error(shop, f"mine relevance from ({source}) analyze amount across tables")
    assert "no column orders.id" in error.message


def test_note_names_the_tables_beyond_max_joins(shop):
    statement = "from customers analyze cutoff"
    expected = "beyond the limit of 1 join: lines; `with max_joins 2` searches it"
    assert expected in explain_search(shop, f"{statement} with max_joins 1")[1]
    assert "beyond" not in explain_search(shop, statement)[1]
    assert "beyond" not in explain_search(shop, f"{statement} excluding 'lines' with max_joins 1")[1]


@pytest.mark.parametrize(
    ("column", "offset", "is_counted"),
    [("closed", -1, True), ("closed", 0, False), ("closed", 5, False), ("opened", 0, True), ("opened", 5, False)],
)
def test_referenced_row_counts_only_if_it_is_earlier(db, column, offset, is_counted):
    db.execute(
        "create table tickets as select range as case_id, date '2024-01-01' + range::int as opened, range % 2 as y "
        f"from range(40); create table cases as select case_id as id, opened + {offset} as {column}, y as refund "
        "from tickets; define relationship tickets (case_id) references cases (id)"
    )
    statement = "mine subgroups from tickets analyze y across tables over opened"
    assert any("refund" in row[0] for row in to_rows(db.execute(statement))) == is_counted
    if is_counted:
        check_counts(db, statement, "tickets")


def test_calendar_table_is_not_limited_by_its_key(shop):
    shop.execute(
        "create table calendar as select distinct day as date, isodow(day) > 5 as is_weekend from orders;"
        "define relationship orders (day) references calendar (date)"
    )
    assert "rows of calendar" not in explain_search(shop, "from orders analyze amount over day")[1]


def test_excluding_selects_the_next_time_column(shop):
    shop.execute("alter table orders add shipped date; alter table customers add y int")
    statement = "from customers analyze y over cutoff"
    assert "`excluding 'orders.day'` uses shipped instead" in explain_search(shop, statement)[1]
    assert "with shipped before cutoff" in explain_search(shop, f"{statement} excluding 'orders.day'")[1]


@pytest.mark.parametrize("timezone", ["Asia/Tokyo", "America/Los_Angeles"])
@pytest.mark.parametrize("table", ["events", "renamed"])
def test_related_times_are_compared_in_their_own_timezone(db, tmp_path, timezone, table):
    """Only a row with y = 1 has an event before local midnight. In any other timezone, all rows or none have."""
    times = [
        datetime(2024, 3, 1, 0, 1, tzinfo=ZoneInfo(timezone)),
        datetime(2024, 2, 29, 23, 59, tzinfo=ZoneInfo(timezone)),
    ]
    db.register("events", pa.table({"pid": range(40), "happened": times * 20}))
    db.execute(
        "create table p as select range as id, date '2024-03-01' as cutoff, range % 2 as y from range(40);"
        "create view renamed as select pid, happened as logged from events;"
        f"define relationship {table} (pid) references p (id)"
    )
    check_counts(db, "classify p by y across tables over cutoff as m", "p")
    db.execute(f"export model m to '{tmp_path}/m.json'; load model '{tmp_path}/m.json' as saved; set timezone = 'UTC'")
    assert [row["prediction"] for row in to_records(db.execute("predict saved from p"))] == [0, 1] * 20


def test_composite_and_text_keys_of_sqlite(tmp_path):
    """`orders.customer` is text, with leading zeros and values that are no number. `lines` has a composite key."""
    with closing(sqlite3.connect(path := tmp_path / "shop.sqlite")) as source, source:
        source.executescript(
            "create table customers (id integer primary key, y int);"
            "create table orders (shop int, code text, customer text references customers, primary key (shop, code));"
            "create table lines (shop int, code text, quantity int, foreign key (shop, code) references orders);"
            "insert into orders values (9, 'x', 'n/a'), (9, 'y', ''); insert into lines values (0, null, 9)"
        )
        for key in range(40):
            source.execute("insert into customers values (?, ?)", (key, key % 2))
            source.execute("insert into orders values (?, ?, ?)", (key % 5, f"c{key // 5}", f"{key:03}"))
            source.execute("insert into lines values (?, ?, ?)", (key % 5, f"c{key // 5}", key % 2))
    with dmql.connect(str(path)) as connection:
        for table, target, expected in (("customers", "y", 20), ("lines", "quantity = 1", 20)):
            result = check_counts(connection, f"mine subgroups from {table} analyze {target} across tables", table)
            assert to_records(result)[0]["count"] == len(connection.execute("drill through row 1")) == expected
