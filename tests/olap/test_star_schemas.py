"""Star, snowflake and shared dimensions, defined as the textbook defines them."""

import re

import pytest

from tests.support import capture_error, join_notes, to_records, to_rows

TABLES = """
    create table city as from (values (1, 'Paris', 'France'), (2, 'Paris', 'USA')) t(city_key, city, country);
    create table location as from (values (10, 'a', 1), (11, 'b', 1), (12, 'c', 2)) t(location_key, street, city_key);
    create table item as from (values (1, 'tv', 'Sony', 5), (2, 'pc', 'Sony', 7)) t(id, name, brand, price);
    create table sales as
        from (values (1, 1, 10, 1), (2, 2, 11, 2), (3, 1, 12, 4), (4, 2, 99, 8)) t(id, item_id, location_key, price);
    create table shipping as from (values (10, 12, 1), (12, 12, 2)) t(from_location, to_location_key, cost)
"""
SNOWFLAKE = """
    define cube sales [item, location]:
        dollars = sum(price), list = sum(item.price)
    define dimension item as (id, name, price, brand)
    define dimension location as [location_key, street, city(city_key, city, country)]
"""


@pytest.fixture
def warehouse(db):
    db.execute(TABLES)
    db.execute(SNOWFLAKE)
    return db


def test_every_fact_counts_once_even_without_a_dimension_row(warehouse):
    assert to_rows(warehouse.execute("compute cube sales")) == [
        ("Sony", "France", 3, 12),
        ("Sony", "USA", 4, 5),
        ("Sony", None, 8, 7),
    ]
    assert to_records(warehouse.execute("drop item; drill down on location; slice location.city = 'Paris'")) == [
        {"country": "France", "city": "Paris", "dollars": 3, "list": 12},
        {"country": "USA", "city": "Paris", "dollars": 4, "list": 5},
    ]


def test_one_column_of_a_dimension_table_can_be_added_alone(warehouse):
    result = warehouse.execute("compute cube sales; drop item; drop location; add name")
    assert to_rows(result) == [("pc", 10, 7), ("tv", 5, 5)]


def test_shared_dimensions(warehouse):
    warehouse.execute("""
        define cube shipping [from_location, to_location]: cost = sum(cost)
        define dimension from_location as location in cube sales
        define dimension to_location as location in cube sales
    """)
    assert to_records(warehouse.execute("compute cube shipping")) == [
        {"from_location.country": "France", "to_location.country": "USA", "cost": 1},
        {"from_location.country": "USA", "to_location.country": "USA", "cost": 2},
    ]
    assert to_rows(warehouse.execute("slice from_location.country = to_location.country")) == [("USA", "USA", 2)]
    assert "each have a level" in capture_error(warehouse, "slice country = 'USA'").message


def test_dimensions_may_be_defined_after_the_cube(db):
    assert "define dimension`: location" in join_notes(db.execute(f"{TABLES}; define cube sales [location]: count(*)"))
    assert "define dimension location" in capture_error(db, "compute cube sales").hint


def test_a_duplicate_key_is_rejected(warehouse):
    error = capture_error(warehouse, "compute cube sales; insert into city values (1, 'Lyon', 'France'); drop item")
    assert "`city_key` is not a unique key of city: the value 1 is duplicated" in error.message


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("define dimension places as (a)", "there is no table `places`"),
        ("define dimension item as (id, brnd)", "there is no column `brnd`"),
        ("define dimension item as (id, city(city_key))", "no column of item refers to the dimension `city`"),
        ("define dimension a as city in cube sales", "there is no dimension in the cube `sales` called `city`"),
        ("define cube c [id, ID]: count(*) from sales", "`ID` is listed twice"),
        ("define cube c [id]: sum(price * :n) from sales", "cannot have parameters"),
        ("drop dimension item; compute cube sales", "there is no column, hierarchy or dimension `item`"),
    ],
)
def test_invalid_definitions(warehouse, statement, message):
    assert message in capture_error(warehouse, statement).message


def test_a_cube_named_as_its_table_is_described_by_kind(warehouse):
    assert to_rows(warehouse.execute("describe sales"))[0][0] == "id"
    assert ("location", "dimension", "location_key < street < city < country") in to_rows(
        warehouse.execute("describe cube sales")
    )


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["sum(price)", "avg(item.price)", "count(distinct id)", "median(price)"])
@pytest.mark.parametrize("condition", ["price > 1", "country is distinct from 'USA'"])
def test_joining_late_or_early_agrees_with_sql(warehouse, measure, condition):
    warehouse.execute(f"define cube c [location, item]: {measure} from sales where {condition}")
    measure, condition = (re.sub(r"(?<![.\w])(price|id)", r"sales.\1", text) for text in (measure, condition))
    expected = warehouse.execute(f"""
        select country, city, {measure} from sales left join item on item_id = item.id
        left join location using (location_key) left join city using (city_key)
        where {condition} group by all order by all
    """)
    assert to_rows(warehouse.execute("compute cube c; drill down on location; drop item")) == to_rows(expected)
