"""Known results from the textbook and from public data."""

import pandas as pd
import pytest

from tests.support import capture_error, join_notes, to_records, to_rows


@pytest.fixture
def school(db):
    """Graduates and undergraduates, with the textbook's counts of grades and genders."""
    frames = []
    for status, grades, male_count in (("graduate", (200, 80, 20), 140), ("undergraduate", (50, 250, 400), 360)):
        gpa = [name for name, size in zip(("excellent", "good", "fair"), grades, strict=True) for _ in range(size)]
        gender = ["male"] * male_count + ["female"] * (len(gpa) - male_count)
        frames.append(pd.DataFrame({"status": status, "gpa": gpa, "gender": gender}))
    db.register("students", pd.concat(frames))
    return db


@pytest.fixture
def shop(db):
    sizes = {("Europe", "TV"): 80, ("Europe", "computer"): 240, ("America", "TV"): 120, ("America", "computer"): 560}
    sales = [(*key, 2) for key, size in sizes.items() for _ in range(size)]
    db.register("sales", pd.DataFrame(sales, columns=["region", "item", "price"]))
    return db


@pytest.fixture
def telco(db, real_data):
    db.execute("load :path as telco", {"path": str(real_data / "telco_churn.csv")})
    return db


def test_gains(school):
    result = school.execute("mine relevance from students analyze status with relevance 0.1")
    assert result.columns[:5] == ["attribute", "gain", "gain_ratio", "gini", "relevant"]
    actual = [(row["attribute"], round(row["gain"], 6), row["relevant"]) for row in to_records(result)]
    assert actual == [("gpa", 0.321121, True), ("gender", 0.001375, False)]


@pytest.mark.parametrize("text", ["characterize students where status = 'graduate'", "compare students by status"])
def test_relevance_drops_gender(school, text):
    assert "gender" in school.execute(text).columns
    result = school.execute(f"{text} with relevance 0.1")
    assert "gender" not in result.columns
    assert "gpa (gain 0.3211)" in join_notes(result)
    assert "removed as irrelevant, with a gain under 0.1: gender (gain 0.0014)" in join_notes(result)


@pytest.mark.parametrize("where", ["", "where true"])
def test_relevance_needs_a_contrast(school, where):
    assert "compare" in capture_error(school, f"characterize students {where} with relevance 0.1").hint


@pytest.mark.parametrize(
    "text",
    [
        "compare sales by region",
        "mine comparison from sales for Europe where region = 'Europe' versus America where region = 'America'",
        "mine comparison from sales for Europe where region = 'Europe' versus America",
        "create view Europe as select item from sales where region = 'Europe';"
        "create view America as select price, item from sales where region = 'America'; compare Europe versus America",
    ],
)
def test_weights(shop, text):
    result = shop.execute(text)
    assert result.columns == ["class", "item", "count", "t_weight", "d_weight", "lift"]
    actual = {row[:2]: row[2:] for row in to_rows(result)}
    assert actual["Europe", "TV"] == pytest.approx((80, 0.25, 0.4, 1.25))
    assert actual["America", "computer"] == pytest.approx((560, 0.823529, 0.7, 0.7 / 0.68), abs=1e-6)


def test_noise_changes_no_denominator(shop):
    all_rows = to_rows(shop.execute("compare sales by region"))
    assert to_rows(shop.execute("compare sales by region with noise 25%")) == [row for row in all_rows if row[2] != 120]


def test_crosstab_has_totals(shop):
    rendered = repr(shop.execute("compare sales by region analyze sum(price) as paid display as crosstab"))
    lines = [line.split() for line in rendered.splitlines()]
    assert lines[2] == "TV 120 17.6% 60.0% 240 80 25.0% 40.0% 160 200 400".split()
    assert lines[4] == "total 680 100.0% 68.0% 1360 320 100.0% 32.0% 640 1,000 2000".split()


def test_crosstab_totals_count_hidden_rows(shop):
    lines = [line.split() for line in repr(shop.execute("characterize sales top 1 display as crosstab")).splitlines()]
    assert lines[2:5] == [
        ["America", "120", "560", "680"],
        ["(not", "shown)", "80", "240", "320"],
        ["total", "200", "800", "1,000"],
    ]


def test_rules(shop):
    assert "item = 'TV' => region = 'Europe'  [t: 25.0%, d: 40.0%]" in repr(
        shop.execute("compare sales by region display as rules")
    )
    assert repr(shop.execute("characterize sales where region = 'Europe' display as rules")).splitlines()[:3] == [
        "region = 'Europe' =>",
        "     item = 'computer'  [t: 75.0%]",
        "  or item = 'TV'  [t: 25.0%]",
    ]


def test_demo_graduates(demo):
    result = demo.execute("characterize graduates with attribute 3").to_pandas()
    assert list(result.columns) == ["major", "birth_place", "birth_date", "gpa", "count", "t_weight"]
    assert set(result.major) == {"Science", "Engineering", "Business"}
    assert set(result.birth_place) == {"Canada", "abroad"}
    assert set(result.birth_date) == {"21 to 25", "26 or older"}
    assert set(result.gpa) == {"fair", "good", "excellent"}
    assert not result.duplicated(list(result.columns[:4])).any()
    assert [(result["count"].sum(),)] == to_rows(demo.execute("select count(*) from graduates"))


def test_a_concept_does_not_match_substrings(school):
    assert school.execute("characterize students where status in 'graduate'").to_pandas()["count"].sum() == 300
    assert school.execute("characterize students where status in 'undergraduate'").to_pandas()["count"].sum() == 700


def test_telco_relevance(telco):
    result = telco.execute("mine relevance from telco analyze Churn")
    actual = {row["attribute"]: row for row in to_records(result)}
    assert next(iter(actual)) == "Contract"
    assert actual["Contract"]["gain"] == pytest.approx(0.142038, abs=1e-6)
    assert "identifiers: customerID" in join_notes(result)
    assert actual["TotalCharges"]["level"] == "ranges"


def test_telco_churners(telco):
    result = telco.execute("characterize telco where Churn = 'Yes'")
    assert "Contract" in result.columns
    assert "Churn" not in result.columns
    assert len(result) <= 30


def test_telco_with_no_options(telco):
    result = telco.execute("characterize telco").to_pandas()
    assert 10 <= len(result) <= 30
    assert result["count"].sum() == 7043
    # Six columns all repeat 'No internet service'; the table should not be made of them.
    assert "gender" not in result
    assert (result == "No internet service").any().sum() <= 1


def test_superstore_cities_are_identified_by_their_path(db, real_data):
    db.execute("load :path as store with encoding 'cp1252'", {"path": str(real_data / "superstore.csv")})
    db.execute("define hierarchy place on store as City < State < Region")
    result = db.execute("characterize store in relevance to City generalize City to City analyze sum(Sales) as paid")
    assert result.columns[:2] == ["City", "State"]
    assert len(result) == 604
    assert float(result.to_pandas()["paid"].sum()) == pytest.approx(2297200.8603)


def test_excluded_numeric_text_gets_a_cast_hint(db):
    amounts = "case when range = 0 then ' ' else (range + 0.5)::text end as amount"
    db.execute(f"create table t as select {amounts}, 'n' || range as name, range % 2 as kind from range(40)")
    text = join_notes(db.execute("mine relevance from t analyze kind"))
    assert "`try_cast(amount as double)`" in text
    assert "try_cast(name" not in text
