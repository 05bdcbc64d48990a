"""Known results, reuse of cached cells, and navigation from descriptions."""

import pyarrow as pa
import pytest

import dmql
from tests.support import capture_error, join_notes, to_records, to_rows


@pytest.fixture
def shop(db):
    db.execute("""
        create table sales as from (values
            ('Washington', 'DC', date '2023-01-05', 'tea', 1), ('Seattle', 'Washington', date '2023-07-05', 'tea', 2),
            ('Salem', 'Oregon', date '2024-01-05', 'jam', 4), ('Salem', 'Ohio', date '2024-01-06', 'tea', 8)
        ) as t(city, state, sold, item, n);
        define hierarchy place on sales as city < state;
        define cube shop [place, sold]: n = sum(n), mean = avg(n) from sales
    """)
    return db


def sum_measure(result):
    return sum(row["n"] for row in to_records(result))


def reads_source(connection, operation):
    return "AggregateFacts" in repr(connection.execute(f"explain {operation}"))


def test_superstore(db, real_data):
    db.execute(f"""
        load '{real_data / "superstore.csv"}' as raw with encoding 'cp1252';
        create view superstore as select *, "Order Date" as order_date, "Order ID" as order_id from raw;
        define hierarchy place on superstore as city < state < "Country/Region";
        define cube shop [order_date, place, category]: dollars = sum(sales), orders = count(distinct order_id)
          from superstore
    """)
    assert to_rows(db.execute("compute cube shop; drop category; drop place"))[0][:2] == (
        2017,
        pytest.approx(484_247.4981),
    )
    assert to_rows(db.execute("drop order_date")) == [(pytest.approx(2_297_200.8603), 5_009)]
    assert len(db.execute("drill down on place to city")) == 604
    assert to_records(db.execute("roll up on place; roll up on place"))[0]["orders"] == 5_009
    assert repr(db.execute("add category; pivot category")).splitlines()[3].split()[-1] == "5,009"
    assert to_rows(db.execute("pivot category; slice category = 'Furniture'"))[0][2] == pytest.approx(741_999.7953)


def test_additive_measures_roll_up_from_the_last_cells(shop):
    shop.execute("compute cube shop; drill down on place, sold to month as fine; select * from fine; show cubes")
    for operation in ("roll up on place", "drop sold", "slice state = 'Ohio'", "dice sold = '2024-Q1'", "pivot place"):
        assert not reads_source(shop, operation)
    for operation in ("drill down on sold", "add item", "slice item = 'tea'"):
        assert reads_source(shop, operation)
    shop.execute("roll up on sold")
    assert not reads_source(shop, "drill down on sold")


def test_distinct_counts_rescan_the_source(shop):
    shop.execute("define cube kinds [place]: n = count(distinct item) from sales; compute cube kinds")
    assert reads_source(shop, "drop place")
    assert sum_measure(shop.execute("drop place")) == 2


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("insert into sales select * from sales", 30),
        ("with one as (select 1) update sales set n = 1", 4),
        ("delete from sales where n = 8 returning n", 7),
        ("create or replace table sales as from sales limit 1", 1),
        ("define cube shop [place, sold]: n = sum(2 * n) from sales", 30),
        ("begin; update sales set n = 0; compute cube shop; rollback", 15),
    ],
)
def test_a_source_change_invalidates_the_cached_cells(shop, change, expected):
    assert sum_measure(shop.execute(f"compute cube shop; {change}; drop sold")) == expected


def test_a_changed_frame_or_file_invalidates_the_cached_cells(db, tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text("a,n\nx,1\n")
    db.register("frame", pa.table({"a": ["x"], "n": [1]}))
    for number, source in enumerate([f"'{path}'", f"read_csv('{path}')", "frame"], 2):
        db.execute(f"define cube c [a]: n = sum(n) from {source}; compute cube c")
        path.write_text(f"a,n\nx,{number}\n")
        if source == "frame":
            db.register("frame", pa.table({"a": ["x"], "n": [number]}))
        assert sum_measure(db.execute("drop a")) == number


def test_a_result_that_replaces_its_own_source_is_not_reused(shop):
    shop.execute("compute cube shop as r; define cube twice [state]: n = sum(2 * n) from r; compute cube twice as r")
    assert sum_measure(shop.execute("drop state")) == 60


def test_a_dimension_resolves_to_the_level_that_has_the_member(shop):
    assert sum_measure(shop.execute("compute cube shop; slice place = 'Washington'")) == 2
    assert sum_measure(shop.execute("compute cube shop; drill down on place; slice place = 'Washington'")) == 1
    assert sum_measure(shop.execute("compute cube shop; slice place = 'Salem'")) == 12
    assert sum_measure(shop.execute('compute cube shop; slice for sold = "2023-Q3"')) == 2
    assert sum_measure(shop.execute("compute cube shop; dice sold between '2023-07-01' and '2024-01-05'")) == 6
    assert "no rows match the slices" in join_notes(shop.execute("slice place = 'Atlantis'"))


def test_each_slice_keeps_its_own_parameters(shop):
    shop.execute("compute cube shop; dice state <> :s", {"s": "Ohio"})
    shop.execute("dice place <> :s", {"s": "DC"})
    assert sum_measure(shop.execute("add item")) == 6


def test_a_failed_or_explained_operation_leaves_the_state_unchanged(shop):
    before = to_rows(shop.execute("compute cube shop"))
    capture_error(shop, "roll up on sold, nothing")
    capture_error(shop, "roll up on sold display as rules")
    shop.execute("explain analyze drop place")
    assert to_rows(shop.execute("slice true")) == before


def test_pivoted_members_with_equal_names_are_disambiguated(shop):
    result = shop.execute("define cube c [place]: sum(n) from sales; compute cube c; drill down to city; pivot place")
    assert to_records(result) == [{"Washington": 1, "Salem (Ohio)": 8, "Salem (Oregon)": 4, "Seattle": 2}]


def test_too_many_pivot_columns_are_rejected(db):
    db.execute("define cube c [a]: count(*) from (select 'm' || range as a from range(501)); compute cube c")
    assert "at most 500" in capture_error(db, "pivot a").message


def test_enum_order_and_window_measures_survive_merging(db):
    db.execute("""
        create type size as enum ('small', 'large');
        create table c (size size, a text, n int);
        insert into c values ('large', 'x', 1), ('small', 'x', 2), ('small', 'y', 5);
        define cube c [size, a]: least = min(size), share = sum(n) / sum(sum(n)) over ();
        define cube d [size, a]: least = min(size) from c
    """)
    assert to_rows(db.execute("compute cube c; drop a")) == [("small", "small", 7 / 8), ("large", "large", 1 / 8)]
    assert to_rows(db.execute("compute cube d; drop size")) == [("x", "small"), ("y", "small")]


def test_a_cube_is_a_source(shop):
    result = shop.execute("summarize shop s join (select 'Salem' as city) using (city) in relevance to s.n")
    assert (to_records(result)[0]["count"], to_records(result)[0]["mean"]) == (2, 6)


def test_descriptions_are_counted_again_at_each_level(demo):
    query = "select major, count(*) from graduates where gpa >= 3.5 and gender = :g group by all"
    demo.execute("characterize graduates where gender = :g in relevance to major, gpa with attribute 3", {"g": "F"})
    result = demo.execute("drill down on major; slice gpa = :g; drop gpa", {"g": "excellent"})
    assert {row[:2] for row in to_rows(result)} == set(to_rows(demo.execute(query, {"g": "F"})))
    assert sum(row["t_weight"] for row in to_records(result)) == pytest.approx(1)


def test_a_slice_does_not_need_the_parameters_of_the_description(shop):
    shop.execute("characterize sales where item = :item in relevance to n", {"item": "tea"})
    assert [row[:2] for row in to_rows(shop.execute("slice n > 2"))] == [(8, 1)]
    assert "`:item` has no value" in capture_error(shop, "slice city = :item").message


def test_comparisons_keep_their_classes(demo):
    demo.execute("compare graduates versus undergraduates in relevance to major, gender")
    result = to_records(demo.execute("roll up on major to all; dice status in ('MBA', 'senior'); drop gender"))
    expected = to_rows(demo.execute("select count_if(status = 'MBA'), count_if(status = 'senior') from students"))[0]
    assert [(row["class"], row["count"]) for row in result] == [
        ("graduates", expected[0]),
        ("undergraduates", expected[1]),
    ]


def test_other_results_cannot_be_navigated(shop):
    assert "needs a cube" in capture_error(shop, "compute cube shop; summarize sales; drop place").message


@pytest.mark.parametrize("measure", ["count(*)", "count(distinct name)"])
def test_scanned_and_merged_ranges_agree(demo, measure):
    demo.execute(f"define cube c [score]: {measure} from (select name, gpa * 25 as score from students)")
    top = to_rows(demo.execute("compute cube c"))
    assert len(demo.execute("drill down on score")) > len(top) > 1
    assert to_rows(demo.execute("roll up on score")) == top
    assert sum(count for _, count in top) == 1_200


def test_members_of_different_levels_are_rejected(shop):
    assert (
        "Ohio at state, Seattle at city"
        in capture_error(shop, "compute cube shop; dice place in ('Ohio', 'Seattle')").message
    )
    assert sum_measure(shop.execute("dice place = 'Ohio' or place = 'Seattle'")) == 10
    assert "not a condition" in capture_error(shop, "slice *").message


def test_a_workspace_persists_cubes_and_dimensions(tmp_path):
    with dmql.connect(workspace=tmp_path / "shop.dmqldb") as first:
        before = to_rows(
            first.execute("""
                create table land as select 1 as land_key, 'Peru' as country;
                create table store as select 7 as k, 1 as land_key;
                create table sales as select 7 as k, 5 as n;
                define dimension store as (k, land(land_key, country));
                define cube sales [store]: sum(n) where n > 0;
                compute cube sales
            """)
        )
    with dmql.connect(workspace=tmp_path / "shop.dmqldb") as second:
        assert to_rows(second.execute("compute cube sales")) == before == [("Peru", 5)]


def test_pivot_restores_a_dropped_dimension(shop):
    result = shop.execute("define cube c [item]: sum(n) from sales; compute cube c; drop item; pivot item")
    assert to_records(result) == [{"jam": 4, "tea": 11}]


@pytest.mark.parametrize("operation", ["drop sold", "add item", "pivot sold"])
def test_every_operation_accepts_as_and_display_as(shop, operation):
    plain = to_rows(shop.execute(f"compute cube shop; {operation}"))
    assert "█" in repr(shop.execute(f"compute cube shop; {operation} as saved display as bar chart"))
    assert to_rows(shop.execute("select * from saved")) == plain


def test_a_slice_on_any_aggregate_gets_the_same_error(shop):
    known, unknown = (capture_error(shop, f"compute cube shop; slice {name}(1) > 1") for name in ("sum", "product"))
    assert known.hint == unknown.hint and "WHERE" not in unknown.message
