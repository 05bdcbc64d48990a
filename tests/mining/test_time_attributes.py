"""Tasks read TIME and INTERVAL attributes as hours. The same table with a numeric column is the oracle."""

import pytest

STATEMENTS = [
    "mine statistics from {} in relevance to t",
    "summarize {} analyze t group by label",
    "characterize {} in relevance to t",
    "compare {} for a where label = 'am' versus b where label = 'pm' in relevance to t",
    "mine relevance from {} analyze label",
    "mine classification as m from {0} analyze label; evaluate m from {0}",
    "mine prediction as m from {0} analyze t in relevance to x, label; evaluate m from {0}",
    "mine clusters from {} in relevance to t, x into 2",
    "mine outliers from {} where id < 9 or id = 95 in relevance to t",
    "mine associations from {} in relevance to t, label per row with support 5%",
    "mine trends from {} analyze avg(t) as value over day",
    "mine subgroups from {} analyze label in relevance to t",
    "mine reducts from {} analyze label in relevance to t, x",
    "mine approximations from {} analyze label in relevance to t",
]


@pytest.mark.slow
@pytest.mark.parametrize("statement", STATEMENTS)
def test_times_are_mined_as_hours(db, statement):
    columns = (
        "i as id, date '2024-01-01' + (i % 25)::int as day, (i % 7)::double as x, if(i % 96 < 48, 'am', 'pm') as label"
    )
    values = {"numbers": "i % 96 / 4", "times": "time '00:00' + {}", "durations": "{}"}
    results = []
    for name, value in values.items():
        time = value.format("to_minutes(i % 96 * 15)")
        db.execute(f"create table {name} as select {time} as t, {columns} from range(300) r(i)")
        results.append(
            db.execute(statement.format(name)).to_pandas().drop(columns="t" if "outliers" in statement else [])
        )
    expected, *actual = (
        frame.map(lambda value: str(round(value, 6) if isinstance(value, float) else value)).to_dict("list")
        for frame in results
    )
    assert len(results[0]) and actual == [expected, expected]


def test_model_trained_on_text_accepts_times(db):
    db.execute(
        "create table shifts as select ['8:30', '5:00 PM'][i % 2 + 1] as start, i % 2 as label from range(100) r(i)"
    )
    db.execute("mine classification as m from shifts analyze label")
    result = db.execute("predict m from (values (time '08:30'), (time '17:00')) v(start)")
    assert list(map(int, result.to_pandas()["prediction"])) == [0, 1]
