"""Random tables against pandas, with the limits both as they are and so low that every table counts as large."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import dmql
from dmql.mining.characterization import count_cache, induction, level_selection
from dmql.olap import hierarchy_levels
from dmql.statistics import column_profiles
from tests.oracles import descriptions as oracle
from tests.support import to_records

FIELDS = {"physics": "science", "biology": "science", "cs": "engineering", "civil": "engineering", "law": "arts"}
FACULTIES = {"science": "stem", "engineering": "stem", "arts": "arts"}
COUNTRIES = {"paris": "france", "lyon": "france", "rome": "italy", "oslo": "norway", "lima": "peru"}
CONTINENTS = {"france": "europe", "italy": "europe", "norway": "europe", "peru": "america"}
NAMES = ["major", "city", "gpa", "day", "colour"]
SEEDS = range(12)


@pytest.fixture(scope="module")
def school():
    locations = pd.DataFrame(
        [(*pair, CONTINENTS[pair[1]]) for pair in COUNTRIES.items()], columns=["city", "country", "part"]
    )
    with dmql.connect() as db:
        db.register("locations", locations)
        db.execute(
            "define hierarchy place for city on locations as city < country < part;"
            "define hierarchy field for major as {'physics', 'biology'} < 'science', {'cs', 'civil'} < 'engineering',"
            "  {'law'} < 'arts', {'science', 'engineering'} < 'stem';"
            "define hierarchy grade for gpa as ..3.0 < 'fair', 3.0..3.5 < 'good', 3.5.. < 'excellent'"
        )
        yield db


@pytest.fixture(params=["small", "large"])
def limits(request, monkeypatch):
    if request.param == "large":
        lower_limits(monkeypatch)


def lower_limits(monkeypatch):
    for module in (column_profiles, level_selection, count_cache):
        monkeypatch.setattr(module, "PREFIX_ROW_COUNT", 8)
    for module in (count_cache, induction):
        monkeypatch.setattr(module, "MAX_FAST_GROUPS", 10)
    monkeypatch.setattr(count_cache, "MAX_GROUPS", 25)
    monkeypatch.setattr(hierarchy_levels, "_MAX_INLINED_ROWS", 0)


def register_students(db, seed):
    """Register random rows as `t`, sorted by one column so that their prefix is unrepresentative."""
    random = np.random.default_rng(seed)
    row_count = int(random.integers(25, 90))

    def sample_values(values, missing=0.1):
        values = pd.Series(random.choice(np.array(values, object), row_count))
        return values.where(random.random(row_count) > missing * (seed % 2))

    frame = pd.DataFrame(
        {
            "major": sample_values([*FIELDS, *FIELDS, "music"]).astype("str"),
            "city": sample_values([*COUNTRIES, *COUNTRIES, "atlantis"]).astype("str"),
            "gpa": sample_values([2.0, 2.9, 3.0, 3.2, 3.5, 3.7, 4.0]).astype(float),
            "day": pd.to_datetime(
                sample_values(["2020-01-05", "2020-01-09", "2020-02-01", "2020-05-01", "2021-01-01"])
            ),
            "colour": sample_values(list("abcd")).astype("str"),
            "kind": sample_values(["x", "y", "z"], missing=0).astype("str"),
            "amount": random.integers(0, 50, row_count),
        }
    )
    frame = frame.sort_values(NAMES[seed % len(NAMES)], ignore_index=True)
    db.register("t", frame)
    return frame


def build_hierarchies(frame):
    def map_to_parents(values, mapping):
        return values.map(lambda value: mapping.get(value, "other"), na_action="ignore")

    field, country, day = map_to_parents(frame.major, FIELDS), map_to_parents(frame.city, COUNTRIES), frame.day
    grade = pd.cut(frame.gpa, [0, 3, 3.5, 9], right=False, labels=["fair", "good", "excellent"]).astype(object)
    quarter = day.map(lambda date: f"{date.year}-Q{date.quarter}", na_action="ignore")
    return {
        "major": [frame.major, field, map_to_parents(field, FACULTIES)],
        "city": [frame.city, country, map_to_parents(country, CONTINENTS)],
        "gpa": [frame.gpa, grade],
        "day": [day, day.dt.strftime("%Y-%m"), quarter, day.dt.strftime("%Y")],
        "colour": [frame.colour],
    }


def index_measures(result, names, columns):
    def get_key(row):
        return row.get("class", ""), *(oracle.NULL if row[name] is None else str(row[name]) for name in names)

    actual = {get_key(row): tuple(row[name] for name in columns) for row in to_records(result)}
    assert len(actual) == len(result)
    return actual


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert actual[key] == pytest.approx(values)


@pytest.mark.parametrize("seed", SEEDS)
def test_characterize(school, limits, seed):
    frame, threshold = register_students(school, seed), 2 + seed % 5
    frame = frame[frame.kind != "z"] if seed % 3 else frame
    result = school.execute(
        f"characterize t {'where kind <> :z' if seed % 3 else ''} in relevance to {', '.join(NAMES)} "
        f"analyze sum(amount) as total, avg(amount) as mean with attribute {threshold} relation 1000",
        {"z": "z"},
    )
    rows = oracle.generalize_attributes(build_hierarchies(frame), threshold)
    assert result.columns[:-4] == list(rows.columns)
    expected = oracle.compute_weights(rows, [""] * len(frame), frame.amount)
    actual = index_measures(result, rows.columns, ["count", "t_weight", "total", "mean"])
    assert_close(actual, {key: (*values[:2], *values[4:]) for key, values in expected.items()})


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_compare_meets_the_relation_threshold_at_some_levels(school, limits, seed):
    frame, threshold = register_students(school, seed), 2 + 2 * seed
    classes = (
        "by kind"
        if seed % 2
        else " ".join(
            f"{word} {kind} where kind = '{kind}'"
            for word, kind in zip(("for", "versus", "versus"), "xyz", strict=True)
        )
    )
    # `fsum` has no partial aggregate, so it takes the non-additive path.
    result = school.execute(
        f"compare t {classes} in relevance to * except (amount) "
        f"analyze {'sum' if seed % 3 else 'fsum'}(amount) as total, avg(amount) as mean with relation {threshold}"
    )
    names = [name for name in NAMES if name in result.columns]
    actual = index_measures(result, names, ["count", "t_weight", "d_weight", "lift", "total", "mean"])
    assert result.to_pandas()["class"].value_counts().max() <= threshold
    candidates = [
        [
            text
            for text in map(oracle.to_text, build_hierarchies(frame)[name])
            if set(text) == {key[1 + index] for key in actual}
        ]
        for index, name in enumerate(names)
    ]
    levels = next(product(*candidates))
    assert_close(
        actual, oracle.compute_weights(pd.DataFrame(dict(zip(names, levels, strict=True))), frame.kind, frame.amount)
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_relevance(school, limits, seed):
    frame, threshold = register_students(school, seed), 2 + seed % 5
    result = school.execute(
        f"mine relevance from t analyze kind in relevance to * except (amount) with attribute {threshold}"
    )
    expected = {}
    for name, levels in build_hierarchies(frame).items():
        level = next((column for column in levels if column.nunique() <= threshold), levels[-1])
        expected[name] = oracle.compute_relevance(oracle.to_text(level), frame.kind)
    assert_close(
        {row["attribute"]: (row["gain"], row["gain_ratio"], row["gini"]) for row in to_records(result)}, expected
    )
    assert result.to_pandas()["gain"].is_monotonic_decreasing


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("text", ["characterize t", "characterize t where kind = 'x'", "compare t by kind"])
def test_the_choice_of_levels_does_not_depend_on_how_the_rows_are_counted(school, monkeypatch, text, seed):
    register_students(school, seed)
    text += f" with relation {4 + 5 * seed}"
    single_query = school.execute(text)
    lower_limits(monkeypatch)
    in_blocks = school.execute(text)
    assert to_records(in_blocks) == to_records(single_query)
    assert in_blocks.notes == single_query.notes
