"""Public files, against Python's own readers and known figures."""

import csv
import gzip
from collections import Counter

import pytest

from tests.support import capture_error, join_notes, to_rows

ADULT = (
    "(age, workclass, weight, education, years, marital, occupation, relationship, race, sex, gain, loss, hours, "
    "country, income) with missing '?'"
)


@pytest.fixture
def data(db, real_data, monkeypatch):
    monkeypatch.chdir(real_data)
    return db


def describe_shape(db, name="t"):
    """Return the row count, and a letter for each column's type."""
    letters = {"BIGINT": "i", "DOUBLE": "f", "VARCHAR": "t", "DATE": "d", "TIMESTAMP": "s"}
    types = "".join(letters[row[1]] for row in to_rows(db.execute(f"describe select * from {name}")))
    return to_rows(db.execute(f"select count(*) from {name}"))[0][0], types


@pytest.mark.parametrize(
    ("name", "count", "types"),
    [
        ("groceries_hierarchy.csv", 169, "ttt"),
        ("iris.csv", 150, "fffft"),
        ("mall_customers.csv", 200, "ttiii"),
        ("online_retail_2010-12.csv", 42_481, "tttisfit"),
        ("telco_churn.csv", 7_043, "ttitti" + "t" * 12 + "fft"),
        ("winequality-white.csv", 4_898, "f" * 11 + "i"),
    ],
)
def test_tables(data, name, count, types):
    data.execute(f"load '{name}' as t")
    assert describe_shape(data) == (count, types)
    readers = [{"i": float, "f": float}.get(letter, str) for letter in types]
    with open(name, newline="", encoding="utf-8") as file:
        expected = [[cell.strip() or None for cell in record] for record in csv.reader(file)][1:]

    def normalize_rows(records):
        return [[cell if cell is None else read(cell) for read, cell in zip(readers, r, strict=True)] for r in records]

    assert normalize_rows(to_rows(data.execute("select * from t"))) == normalize_rows(expected)


@pytest.mark.parametrize(
    ("name", "count", "types"),
    [
        ("breast-cancer", 286, "t" * 10),
        ("contact-lenses", 24, "t" * 5),
        ("cpu", 209, "i" * 7),
        ("diabetes", 768, "iiiiiffit"),
        ("labor", 57, "iffftitiitit" + "t" * 5),
        ("soybean", 683, "t" * 36),
        ("vote", 435, "t" * 17),
        ("weather.nominal", 14, "t" * 5),
        ("weather.numeric", 14, "tiitt"),
    ],
)
def test_arff(data, name, count, types):
    data.execute(f"load '{name}.arff' as t")
    assert describe_shape(data) == (count, types)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["groceries.csv", "chess.dat.gz", "mushroom.dat.gz", "retail.dat.gz", "T10I4D100K.dat.gz"]
)
def test_baskets(data, name):
    is_spaced = name.endswith(".gz")
    with (gzip.open if is_spaced else open)(name, "rt") as file:
        baskets = [line.split() if is_spaced else [item.strip() for item in line.split(",")] for line in file]
    data.execute(f"load baskets '{name}' as t")
    assert describe_shape(data) == (sum(map(len, baskets)), "ii" if is_spaced else "it")
    assert [size for (size,) in to_rows(data.execute("select count(*) from t group by basket order by basket"))] == [
        len(basket) for basket in baskets
    ]
    counts = dict(to_rows(data.execute("select cast(item as text), count(*) from t group by all")))
    assert counts == Counter(item for basket in baskets for item in basket)
    assert "`load baskets`" in capture_error(data, f"load '{name}' as t").hint


@pytest.mark.parametrize("name", ["SIGN.txt.gz", "LEVIATHAN.txt.gz"])
def test_sequences(data, name):
    with gzip.open(name, "rt") as file:
        events = [(number, line.removesuffix("-2\n").split("-1")) for number, line in enumerate(file, 1)]
    expected = [(n, at, int(item)) for n, line in events for at, event in enumerate(line, 1) for item in event.split()]
    assert to_rows(data.execute(f"load sequences '{name}' as t; select * from t")) == expected


def test_adult(data):
    data.execute(f"load 'adult.data' as adult {ADULT}; load 'adult.test' as test like adult")
    assert describe_shape(data, "adult") == (32_561, "ititittttt" + "iiitt")
    assert describe_shape(data, "test") == (16_281, describe_shape(data, "adult")[1])
    missing = "select count(*) filter (workclass is null), min(income) from "
    assert to_rows(data.execute(missing + "adult")) == [(1_836, "<=50K")]
    assert to_rows(data.execute(missing + "test")) == [(963, "<=50K.")]


def test_telco_churn(data):
    assert "TotalCharges (11)" in join_notes(data.execute("load 'telco_churn.csv' as t"))
    totals = data.execute("select count(*) - count(TotalCharges), avg((Churn = 'Yes')::int) from t")
    assert to_rows(totals) == [(11, pytest.approx(0.265370, abs=1e-6))]


def test_superstore(data):
    assert "`encoding`" in capture_error(data, "load 'superstore.csv' as t").hint
    data.execute("load 'superstore.csv' as t with encoding 'cp1252'")
    assert describe_shape(data) == (9_994, "itddtttttttitttttfiff")
    (totals,) = to_rows(
        data.execute(
            """select sum(Sales), sum(Sales) filter (year("Order Date") = 2017),
                      sum(Sales) filter (Category = 'Furniture'), count(distinct "Order ID"),
                      count(distinct (State, City)), count(distinct City) from t"""
        )
    )
    assert totals == pytest.approx((2_297_200.8603, 484_247.4981, 741_999.7953, 5_009, 604, 531), abs=1e-4, rel=0)
