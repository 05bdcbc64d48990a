import pytest

from tests.support import to_records


@pytest.mark.parametrize(
    ("code", "tea_code"),
    [
        ("n::double", "1"),
        ("n / 2", "0.5"),
        ("n::decimal(4, 1)", "1"),
        ("timestamp '2024-01-01' + to_days(n)", "'2024-01-02 00:00:00'"),
        ("timestamptz '2024-01-01' + to_hours(n)", "'tea'"),
        ("to_days(n)", "'1 day'"),
        ("n::bit", "'tea'"),
        ("n::text", "'1'"),
    ],
)
def test_codes_of_any_type_get_their_labels(db, code, tea_code):
    db.execute(
        f"create table t as select basket, {code} as code, ['tea', 'milk'][n] as name "
        "from (values (1, 1), (1, 2), (2, 1), (2, 2), (3, 1)) as lines(basket, n)"
    )
    rules = to_records(db.execute("mine associations as m from t of code label name per basket with count 2"))
    assert sorted(rule["antecedent"] + rule["consequent"] for rule in rules) == [["milk", "tea"], ["tea", "milk"]]
    assert len(db.execute("drill through m row 1")) == 4
    assert [row["item"] for row in to_records(db.execute("predict m from t where basket = 3"))] == ["milk"]
    statement = "mine itemsets from t of code label name per basket {} with count 1"
    assert [row["items"] for row in to_records(db.execute(statement.format("")))] == [
        ["tea"],
        ["milk"],
        ["milk", "tea"],
    ]
    assert [row["items"] for row in to_records(db.execute(statement.format(f"excluding {tea_code}")))] == [["milk"]]


@pytest.mark.parametrize(
    ("item", "text"),
    [("to_days(n)", "1 day"), ("timestamp '2024-01-01' + to_days(n)", "2024-01-02 00:00:00"), ("n = 1", "true")],
)
def test_an_item_is_named_by_its_sql_text(db, item, text):
    db.execute(f"create table t as select basket, {item} as item from (values (1, 1), (1, 2), (2, 1)) r(basket, n)")
    result = db.execute(f"mine itemsets from t of item per basket excluding '{text}' with count 1")
    assert [row["count"] for row in to_records(result)] == [1]
