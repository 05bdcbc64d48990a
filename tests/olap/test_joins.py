"""Cubes over joins: a measure counts each row of its own table once, and levels are identified by path."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from tests.support import capture_error, join_notes, to_rows

JOIN = "from orders o join lines l on l.order_id = o.id"


@pytest.fixture
def shop(db):
    db.execute("""
        create table orders as from (values (1, 'north', 10), (2, 'south', 20)) t(id, region, freight);
        create table lines as
            from (values (1, 'tea', 1), (1, 'tea', 1), (1, 'jam', 3), (2, 'tea', 4), (2, 'jam', 5))
            t(order_id, product, quantity);
        create table payments as from (values (1, 7), (1, 7), (2, 9)) t(order_id, amount)
    """)
    return db


def test_freight_is_counted_once_per_order(shop):
    measures = "sum(freight), avg(freight), count(o.id), count(*), sum(quantity), sum(quantity * freight)"
    result = shop.execute(f"define cube c [product]: {measures} {JOIN}; compute cube c")
    assert to_rows(result) == [("jam", 30, 15, 2, 2, 8, 130), ("tea", 30, 15, 2, 3, 6, 100)]
    assert "sum(freight) counts each row of o once" in join_notes(result)
    assert to_rows(shop.execute("drop product")) == [(30, 15, 2, 5, 14, 230)]


@pytest.mark.parametrize(
    "source",
    [
        "from orders, lines where order_id = id",
        "from lines right join (from orders) on order_id = id",
        "from orders join (select order_id as id, product from lines) using (id)",
        "from orders, unnest(['a', 'b']) tags(product)",
        "from (orders join lines on order_id = id)",
        "from ((orders o join lines l on l.order_id = o.id))",
        "from ((from orders) join lines on order_id = id)",
        "from (orders join lines on order_id = id) join payments using (order_id)",
        "from payments p join (orders join lines l on l.order_id = id) on p.order_id = id",
        "from payments p join orders join lines l on l.order_id = id on p.order_id = id",
        "from main.orders join main.lines on main.orders.id = order_id",
        "from orders o join lines on o.rowid + 1 = order_id",
        'from Orders "ORD" join Lines L on oRd.id = l.order_id',
    ],
)
def test_every_form_of_join(shop, source):
    shop.execute(f"define cube c [product]: sum(freight), sum(freight) filter (where region = 'north') {source}")
    assert to_rows(shop.execute("compute cube c; drop product")) == [(30, 10)]


@pytest.mark.parametrize("source", ["staff m join staff E on e.boss = M.id", "(staff m join staff e on e.boss = m.id)"])
def test_a_self_join_counts_each_alias_separately(db, source):
    db.execute("create table staff as from (values (1, null, 100), (2, 1, 10), (3, 1, 20)) t(id, boss, pay)")
    result = db.execute(f"define cube c [m.id]: sum(M.pay), sum(e.pay), count(*) from {source}; compute cube c")
    assert to_rows(result) == [(1, 100, 30, 2)]


def test_two_fact_tables_keep_their_equal_rows(shop):
    source = f"{JOIN} join payments p on p.order_id = o.id"
    shop.execute(f"define cube c [region]: sum(amount), sum(quantity), sum(freight) {source}")
    assert to_rows(shop.execute("compute cube c")) == [("north", 14, 5, 10), ("south", 9, 9, 20)]
    assert "ambiguous" in capture_error(shop, f"define cube d [region]: count(*) {source}; compute cube d").message


def test_an_aggregate_that_cannot_be_deduplicated_is_an_error(shop):
    statement = f"define cube c [product]: corr(freight, o.id) {JOIN}; compute cube c"
    assert "repeats the rows of o" in capture_error(shop, statement).message


@pytest.mark.parametrize(
    "source",
    [
        f"(select * {JOIN})",
        "(orders o join lines l on l.order_id = o.id) j",
        "joined",
        "main.joined j",
        "nested",
        "renamed",
        "archive.joined",
        "(from joined) join payments using (order_id)",
        f"(with j as (select * {JOIN}), k as (from j) from k)",
        f"(with orders as (select * {JOIN}) from orders)",
        "(with orders as (select 1) from joined)",
        f"(select l.*, o.* exclude (freight), o.freight / 2 as half, half * 2 as freight {JOIN})",
        f"(select * replace (freight + 0 as freight) {JOIN} order by 6 limit 9)",
        f"(select * {JOIN}) j(a, b, freight, c, product)",
        "(select * from orders join (select order_id as id, product from lines) using (id))",
        "(select * from orders o join (select order_id as id, product from lines) l on l.id = o.id)",
        "(select freight, ['a', 'b'] as tags, unnest(tags) as product from orders)",
        "(select product, costs.* from (select product, {'freight': freight} as costs from joined))",
        f"(select product, (select max(freight) from orders x where x.id = o.id) as freight {JOIN})",
    ],
)
def test_a_join_inside_a_view_or_subquery(shop, source):
    shop.execute(f"""
        create view joined as select * {JOIN};
        create view nested as select product, freight from joined where quantity > 0;
        create view renamed (product, freight) as select l.product, o.freight + 0 {JOIN};
        create schema archive;
        create table archive.shipments as from orders;
        create view archive.joined as from shipments join lines on order_id = id;
        define cube c [product]: sum(freight), avg(freight) from {source}
    """)
    assert to_rows(shop.execute("compute cube c; drop product")) == [(30, 15)]


def test_a_computed_column_of_a_view_belongs_to_the_tables_that_it_reads(shop):
    columns = "product, 2 * freight as doubled, quantity * freight as cost, 1 as one, max(freight) over () as highest"
    shop.execute(f"create view v as select {columns} {JOIN}")
    result = shop.execute("""
        define cube c [product]: sum(doubled), sum(cost), sum(one), sum(highest), count(*) from v;
        compute cube c; drop product
    """)
    assert to_rows(result) == [(60, 230, 5, 100, 5)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"(with j as materialized (select * {JOIN}) from j)", 70),
        ("copied", 70),
        (f"(select product, max(freight) as freight {JOIN} group by 1)", 40),
    ],
)
def test_a_materialized_or_grouped_join_is_one_table(shop, source, expected):
    shop.execute(f"create table copied as select * {JOIN}; define cube c [product]: sum(freight) from {source}")
    assert to_rows(shop.execute("compute cube c; drop product")) == [(expected,)]


def test_a_view_over_connected_tables(db, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "shop.sqlite")) as connection:
        connection.executescript("""
            create table orders (id integer, freight integer); insert into orders values (1, 10), (2, 20);
            create table lines (order_id integer, product text); insert into lines values (1, 'a'), (1, 'b'), (2, 'a');
        """)
    db.execute("connect :path as s; create view v as from s.orders join s.lines on order_id = id", {"path": str(path)})
    result = db.execute("define cube c [product]: sum(freight) from v; compute cube c; drop product")
    assert to_rows(result) == [(30,)]


@pytest.mark.parametrize("prefix", ["", "from orders union all"])
def test_explain_does_not_read_a_join(shop, prefix):
    shop.session.timeout = 30
    shop.execute(f"create view v as {prefix} select o.* from range(100000000000), orders o")
    assert "Physical plan" in repr(shop.execute("explain mine trends from v analyze sum(freight) over id"))


def test_a_using_column_alone_is_ambiguous(shop):
    source = "from orders join (select order_id as id, product from lines) using (id)"
    assert "ambiguous" in capture_error(shop, f"define cube c [product]: count(id) {source}; compute cube c").message
    shop.execute(f"define cube c [product]: sum(case when id = 1 then freight end) {source}; compute cube c")
    assert to_rows(shop.execute("drop product")) == [(10,)]


@pytest.mark.parametrize("source", [JOIN, "from joined"])
def test_mining_measures_count_each_row_once(shop, source):
    shop.execute(f"create view joined as select * {JOIN}")
    trend = shop.execute(f"mine trends {source} analyze sum(freight) over case id when 1 then 1 else 2 end")
    assert trend.to_pandas()["value"].tolist() == [10, 20]
    description = shop.execute(f"mine characteristics {source} in relevance to region analyze sum(freight) as total")
    assert sorted(description.to_pandas()["total"]) == [10, 20]
    assert shop.execute("drop region").to_pandas()["total"].tolist() == [30]
    classes = "for tea where product = 'tea' versus jam where product = 'jam'"
    comparison = shop.execute(
        f"mine comparison {classes} {source} in relevance to region analyze sum(freight) as total"
    )
    assert sorted(comparison.to_pandas()["total"]) == [10, 10, 20, 20]


def test_a_period_with_no_joined_rows_sums_to_zero(shop):
    shop.execute("insert into orders values (4, 'east', 5); insert into lines values (4, 'tea', 1)")
    trend = shop.execute(f"mine trends {JOIN} analyze sum(freight) over id")
    assert trend.to_pandas()["value"].tolist() == [10, 20, 0, 5]


def test_classes_from_different_joins_are_an_error(shop):
    shop.execute(f"create view a as select * {JOIN}; create view b as from a where id = 1")
    assert "different sources" in capture_error(shop, "compare a versus b analyze sum(freight)").message


@pytest.mark.parametrize("seed", range(3))
def test_measures_equal_pandas_on_deduplicated_rows(db, seed):
    random = np.random.default_rng(seed)
    orders = pd.DataFrame({"id": range(40), "freight": random.choice([1.0, 2.5, 7, np.nan], 40)})
    lines = pd.DataFrame({"order_id": random.integers(40, size=200), "product": random.choice(list("abcd"), 200)})
    db.register("orders", orders)
    db.register("lines", lines)
    measures = "sum(freight), avg(freight), count(freight), median(freight), stddev(freight)"
    measures += ", quantile_cont(freight, 0.2)"
    actual = to_rows(db.execute(f"define cube c [product]: {measures} {JOIN}; compute cube c"))
    groups = lines.drop_duplicates().merge(orders, left_on="order_id", right_on="id").groupby("product")["freight"]
    expected = groups.agg(["sum", "mean", "count", "median", "std", lambda values: values.quantile(0.2)])
    assert np.array([row[1:] for row in actual], float) == pytest.approx(expected.to_numpy())
    total = orders[orders["id"].isin(lines["order_id"])]["freight"].sum()
    assert to_rows(db.execute("drop product"))[0][0] == pytest.approx(total)


@pytest.fixture
def music(db):
    db.execute("""
        create table artist as from (values (1, 'Abba'), (2, 'Blur')) t(artist_id, name);
        create table track as from (values (1, 'x', 1), (2, 'y', 1), (3, 'x', 2)) t(track_id, name, artist_id);
        create table plays as from (values (1, 'radio', 1), (2, 'web', 2), (3, 'web', 4)) t(track_id, medium, n);
    """)
    return db


def test_levels_with_one_name_stay_distinct(music):
    music.execute("""
        define dimension track as (track_id, name, artist (artist_id, name));
        define cube c [track, medium]: sum(n) from plays;
        compute cube c; insert into plays values (3, 'web', 8)
    """)
    assert to_rows(music.execute("drop medium")) == [("Abba", 3), ("Blur", 12)]
    assert "artist.name" in capture_error(music, "drill down on track to name").hint
    assert len(music.execute("drill down on track to track.name")) == 3
    assert len(music.execute("roll up on track to artist.name")) == 2
    assert to_rows(music.execute("slice artist.name = 'Blur'")) == [("Blur", 12)]


@pytest.mark.parametrize(("dimension", "name"), [("a.name", "a.name"), ("a.name as medium", "medium")])
def test_a_qualified_column_is_a_dimension(music, dimension, name):
    source = "plays join track using (track_id) join artist a using (artist_id)"
    result = music.execute(f"define cube c [{dimension}]: sum(n) from {source}; compute cube c")
    assert (result.columns[0], to_rows(result)) == (name, [("Abba", 3), ("Blur", 4)])
    assert to_rows(music.execute(f"slice {name} = 'Blur'; drop {name}")) == [(4,)]


@pytest.mark.slow
def test_chinook(db, real_data):
    db.execute("connect :path as chinook; use database chinook", {"path": str(real_data / "chinook.sqlite")})
    db.execute("""
        define dimension Track as (TrackId, Name, Album (AlbumId, Title, Artist (ArtistId, Name)));
        define cube sold [Track, InvoiceDate]: sum(Quantity), sum(Total)
            from InvoiceLine join Invoice using (InvoiceId);
        compute cube sold
    """)
    assert len(db.execute("drop InvoiceDate")) == 165
    assert len(db.execute("drill down on Track; roll up on Track")) == 165
    assert to_rows(db.execute("roll up on Track")) == [(2240, pytest.approx(2328.6))]
    source = "InvoiceLine join Track using (TrackId) join Genre g using (GenreId)"
    assert len(db.execute(f"define cube c [g.Name as genre]: count(*) from {source}; compute cube c")) == 24
