"""Random sequences of OLAP operations agree with pandas after each operation."""

import math
from datetime import date

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dmql
from tests.support import to_records

LOCATIONS = [
    ("Springfield", "Ohio", "US"),
    ("Springfield", "Utah", "US"),
    ("Ohio", "Utah", "US"),
    ("Perth", None, "AU"),
]
DAYS = [date(2023, 1, 31), date(2023, 2, 1), date(2023, 11, 5), date(2024, 2, 29), None]
GROUPS = {"tea": "drink", "milk": "drink", "jam": "food", "nail": "other"}
FACTS = st.lists(
    st.tuples(
        st.sampled_from(LOCATIONS),
        st.sampled_from(DAYS),
        st.sampled_from([*GROUPS, None]),
        st.sampled_from([-65, -1, 0, 2, 63, 64, 2**62]),
        st.none() | st.integers(-5, 20),
    ),
    min_size=1,
    max_size=25,
)
# By dimension, lowest level first: the pandas group keys.
LEVELS = {
    "place": {"city": ["country", "state", "city"], "state": ["country", "state"], "country": ["country"]},
    "sold": {"day": ["sold"], "month": ["month"], "quarter": ["quarter"], "year": ["year"]},
    "kind": {"item": ["item"], "kind": ["kind"]},
}
SLICES = {
    "state = 'Utah'": lambda rows: rows["state"] == "Utah",
    "year = 2023": lambda rows: rows["year"] == 2023,
    "sold >= '2023-02'": lambda rows: rows["month"].fillna("") >= "2023-02",
    "kind.kind in ('drink', 'other')": lambda rows: rows["kind"].isin(["drink", "other"]),
    "buyer < 4 or city = 'Perth'": lambda rows: (rows["buyer"] < 4) | (rows["city"] == "Perth"),
}
ADDITIVE = {
    "sum(n)": lambda rows: rows["n"].sum(min_count=1),
    "avg(n)": lambda rows: rows["n"].mean(),
    "count(*)": len,
    "max(n) - min(n)": lambda rows: rows["n"].max() - rows["n"].min(),
    "avg(n) filter (where buyer > 1)": lambda rows: rows["n"][rows["buyer"] > 1].mean(),
}
DISTINCT = {"count(distinct buyer)": lambda rows: rows["buyer"].nunique()}
MEDIAN = {"median(n)": lambda rows: rows["n"].median()}
STEPS = st.lists(
    st.sampled_from([(name, level) for name, levels in LEVELS.items() for level in (*levels, "all")])
    | st.sampled_from(list(SLICES)),
    min_size=2,
    max_size=6,
)
SCHEMA = pa.schema(
    dict.fromkeys(["city", "state", "country"], pa.string())
    | {"sold": pa.date32(), "item": pa.string(), "buyer": pa.int64(), "n": pa.int64()}
)


def add_level_columns(facts):
    rows = facts.to_pandas()
    days = facts["sold"].to_pylist()
    rows["month"] = pd.Series([day and f"{day:%Y-%m}" for day in days], dtype=object)
    rows["quarter"] = [day and f"{day.year}-Q{(day.month + 2) // 3}" for day in days]
    rows["year"] = [day and day.year for day in days]
    rows["kind"] = rows["item"].map(GROUPS)
    return rows


def normalize_value(value):
    if pd.isna(value):
        return None
    return round(float(value), 9) if pd.api.types.is_number(value) else value


def aggregate_rows(rows, axes, measures):
    keys = [key for name, level in axes.items() for key in LEVELS[name][level]]
    groups = rows.groupby(keys, dropna=False) if keys else [((), rows)]
    return sorted(
        (tuple(map(normalize_value, (*key, *(measure(group) for measure in measures)))) for key, group in groups),
        key=repr,
    )


def apply_step(step, axes):
    """Return the statement for `step`, and apply the step to `axes`."""
    name, level = step
    order = [*LEVELS[name], "all"]
    verb = "roll up" if name in axes and order.index(level) >= order.index(axes[name]) else "drill down"
    axes[name] = level
    if level == "all":
        del axes[name]
    return f"{verb} on {name} to {level}"


@pytest.fixture(scope="module")
def connection():
    with dmql.connect() as connection:
        yield connection


@pytest.mark.parametrize("measures", [ADDITIVE, ADDITIVE | DISTINCT, DISTINCT | MEDIAN], ids=["sums", "bits", "median"])
@settings(max_examples=10)
@given(FACTS, STEPS)
def test_every_step_agrees_with_pandas(connection, measures, facts, steps):
    facts = pa.Table.from_pylist(
        [dict(zip(SCHEMA.names, (*location, *rest), strict=True)) for location, *rest in facts], SCHEMA
    )
    connection.register("facts", facts)
    result = connection.execute(
        "define hierarchy place on facts as city < state < country;"
        "define hierarchy kind for item as {'tea', 'milk'} < 'drink', {'jam'} < 'food';"
        f"define cube c [place, sold, kind]: {', '.join(measures)} from facts; compute cube c"
    )
    rows, axes = add_level_columns(facts), {"place": "country", "sold": "year", "kind": "kind"}
    for step in [None, *steps]:
        if isinstance(step, str):
            rows, result = rows[SLICES[step](rows)], connection.execute(f"dice {step}")
        elif step:
            result = connection.execute(apply_step(step, axes))
        actual = [tuple(map(normalize_value, row.values())) for row in to_records(result)]
        assert sorted(actual, key=repr) == aggregate_rows(rows, axes, measures.values())


@settings(max_examples=8)
@given(FACTS)
def test_pivot_agrees_with_pandas(connection, facts):
    rows = pd.DataFrame([(item or "none", f"b{buyer}", n or 0) for _, _, item, buyer, n in facts], columns=list("abn"))
    connection.register("pairs", rows)
    result = connection.execute("define cube p [a, b]: sum(n) from pairs; compute cube p; pivot b").to_pandas()
    expected = rows.pivot_table("n", "a", "b", "sum")
    assert [list(result["a"]), list(result.columns[1:])] == [list(expected.index), list(expected.columns)]
    assert (
        result.iloc[:, 1:].astype(float).fillna(math.inf).values.tolist() == expected.fillna(math.inf).values.tolist()
    )
