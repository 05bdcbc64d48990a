"""Attributes with many values: they do not rank high by chance, and are not dropped when listed."""

import numpy as np
import pandas as pd
import pytest

from tests.oracles.descriptions import compute_relevance
from tests.oracles.trees import compute_gain_factor
from tests.support import capture_error, join_notes, to_records


def register_zip_table(db, seed, zip_count=400):
    """`y` depends on `x` alone, and `area` on `zip` alone."""
    random = np.random.default_rng(seed)
    x, codes = random.integers(100, size=2000), random.integers(zip_count, size=2000)
    y = random.random(2000) < np.where(x >= 50, 0.58 if seed else 0.65, 0.42 if seed else 0.35)
    area = np.where(random.random(2000) < 0.6, codes % 3, random.integers(3, size=2000))
    db.register("t", frame := pd.DataFrame({"x": x, "zip": [f"z{code}" for code in codes], "y": y, "area": area}))
    return frame


@pytest.mark.parametrize(("seed", "zip_count"), [(0, 400), (1, 400), (2, 60), (3, 800)])
def test_noise_is_not_relevant(db, seed, zip_count):
    register_zip_table(db, seed, zip_count)
    first, second = to_records(db.execute("mine relevance from t analyze y in relevance to zip, x"))
    assert (first["attribute"], first["relevant"]) == ("x", True)
    assert (second["gain"], second["gain_ratio"], second["gini"], second["relevant"]) == (0, 0, 0, False)
    for options in ("relation 10", "relation 5000 relevance"):
        result = db.execute(f"compare t by y in relevance to * except (area) with attribute 1000 {options}")
        assert "zip" not in result.columns


def test_noise_does_not_displace_a_predictive_attribute_in_compare(db):
    register_zip_table(db, 1)
    result = db.execute("compare (select zip, x >= 50 as high, y from t) by y with attribute 500 relation 400")
    assert result.columns[:3] == ["class", "high", "count"]


def test_the_validated_gain_matches_the_oracle(db):
    frame = register_zip_table(db, 0)
    row = to_records(db.execute("mine relevance from t analyze area"))[0]
    factor = compute_gain_factor(frame["zip"].to_numpy(str), np.eye(3)[frame["area"]])
    assert (row["attribute"], row["relevant"]) == ("zip", True)
    expected = [factor * value for value in compute_relevance(frame["zip"], frame["area"])]
    assert [row["gain"], row["gain_ratio"], row["gini"]] == pytest.approx(expected)


def test_a_small_table_keeps_the_textbook_gain_of_an_identifier(db):
    source = "(select 'd' || i as day, i < 9 as play from range(14) r(i))"
    (row,) = to_records(db.execute(f"mine relevance from {source} analyze play in relevance to day"))
    assert row["gain"] == pytest.approx(0.940, abs=1e-3)


@pytest.fixture
def shop(db):
    db.execute(
        "create table t as select case when i % 50 > 0 then 'k' || floor(sqrt(i))::int end as kind, 'n' || i as name, "
        "i % 2 as side, 'c' || i % 7 as colour, date '2000-01-01' + 20 * i::int as day, day + 1 as next_day, "
        "[i] as tags from range(289) r(i)"
    )
    return db


@pytest.mark.parametrize("statement", ["characterize t", "compare t by side"])
def test_a_listed_attribute_keeps_its_most_frequent_values(shop, statement):
    kinds = shop.execute("select kind from t").to_pandas()["kind"]
    expected = kinds.where(kinds.isin(kinds.value_counts().index[:7]) | kinds.isna(), "other").fillna("null")
    result = shop.execute(f"{statement} in relevance to kind, name")
    actual = result.to_pandas().fillna("null").groupby("kind")["count"].sum()
    assert actual.to_dict() == expected.value_counts().to_dict()
    assert "removed as identifiers, with mostly unique values: name" in join_notes(result)
    assert shop.execute("drill down on kind").to_pandas()["kind"].nunique() == 16


def test_no_threshold_removes_a_listed_attribute(shop):
    result = shop.execute("characterize t in relevance to kind, colour, side, day, next_day with relation 5")
    assert result.columns[:-2] == ["kind", "colour", "side", "day", "next_day"]
    assert "over 8 values at every level: day (year), next_day (year)" in join_notes(result)


@pytest.mark.parametrize("statement", ["characterize t", "compare t by side", "mine relevance from t analyze side"])
def test_a_listed_nested_attribute_is_rejected(shop, statement):
    assert "`tags`" in capture_error(shop, f"{statement} in relevance to kind, tags").message


def test_superstore_sub_categories(db, real_data):
    db.execute("load :path as t with encoding 'cp1252'", {"path": real_data / "superstore.csv"})
    rows = db.execute('compare t by Region in relevance to "Sub-Category"').to_pandas()
    counts = rows.groupby("Sub-Category")["count"].sum()
    assert (len(counts), counts["Binders"], counts["other"], counts.sum()) == (8, 1523, 2838, 9994)
