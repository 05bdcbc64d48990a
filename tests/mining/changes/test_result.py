import pytest


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (20_000.12345, 21_234.56789, ["20,000", "21,235", "1,234"]),
        (10.12345, 11.98765, ["10.12", "11.99", "1.86"]),
        (0.123456, 0.135791, ["0.1235", "0.1358", "0.0123"]),
        (3, 7, ["3", "7", "4"]),
    ],
)
def test_values_are_shown_to_three_significant_digits_of_the_largest_difference(db, before, after, expected):
    db.execute(f"create table t as from (values (1, 'a', {before}), (2, 'a', {after})) as rows(version, shop, x)")
    db.execute("insert into t values (1, 'b', 1), (2, 'b', 1)")
    result = db.execute(
        "mine changes from t analyze sum(x) in relevance to shop for new where version = 2 versus old where version = 1"
    )
    line = next(line for line in repr(result).splitlines() if line.startswith("shop = 'a'"))
    assert line.split()[3:6] == expected
