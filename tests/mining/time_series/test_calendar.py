import sqlite3
from contextlib import closing
from datetime import date

import numpy as np
import pandas as pd
import pytest

from dmql.mining.time_series.calendar_inference import infer_native_calendar, infer_open_slots
from tests.mining.synthetic_data import mine_frame
from tests.support import capture_error, join_notes, to_rows

SUM = "mine trends from t analyze sum(x) over time"
MONTHS = pd.period_range("2019-01", periods=48, freq="M")


def make_frame(times, values):
    return pd.DataFrame({"time": times, "x": values})


def make_noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def make_load_frame(start, frequency="h", days=28, timezone="Europe/Berlin"):
    """Return readings whose daily cycle follows the local clock."""
    times = pd.date_range(start, pd.Timestamp(start) + pd.Timedelta(days=days), freq=frequency, tz=timezone)[:-1]
    return make_frame(times, 100 + 40 * ((times.hour >= 8) & (times.hour < 18)) + make_noise(len(times)))


def list_unusual(result):
    actual = result.to_pandas()
    return list(actual["period"][actual["unusual"]])


@pytest.mark.parametrize("pattern", [int, float, "%Y%m", "%Y-%m", "%b-%y", "%b %Y", "%m/%Y", "%B %Y", "%YM%m", "%y-%b"])
@pytest.mark.parametrize("source", ["frame", "csv"])
def test_month_labels(db, tmp_path, pattern, source):
    labels = MONTHS.strftime(pattern) if isinstance(pattern, str) else MONTHS.strftime("%Y%m").astype(pattern)
    frame = make_frame(labels, np.arange(48) + 100)[::-1]
    if source == "csv":
        frame.to_csv(tmp_path / "t.csv", index=False)
        result = db.execute(f"mine trends from '{tmp_path / 't.csv'}' analyze sum(x) over time")
    else:
        result = mine_frame(db, frame, SUM)
    assert [row[:2] for row in to_rows(result)] == list(zip(map(str, MONTHS), range(100, 148), strict=True))


@pytest.mark.parametrize("pattern", ["%Y-Q%q", "%YQ%q", "Q%q %Y", "%qQ%y", "%Y%q"])
def test_quarter_labels(db, pattern):
    quarters = pd.period_range("1998Q3", periods=12, freq="Q")
    result = mine_frame(db, make_frame(quarters.strftime(pattern), 1), SUM)
    assert [row[0] for row in to_rows(result)] == list(quarters.strftime("%Y-Q%q"))


@pytest.mark.parametrize(("pattern", "frequency"), [("%Y%m%d", "D"), ("%G%V", "W-MON"), ("%Y%m%d", "2W-SUN")])
def test_day_and_week_codes(db, pattern, frequency):
    times = pd.date_range("2020-12-01", periods=48, freq=frequency)
    result = mine_frame(db, make_frame(times.strftime(pattern).astype(int), 1), SUM)
    assert [row[:2] for row in to_rows(result)] == [(day, 1) for day in times.date]


def test_two_digit_years_stay_consecutive(db):
    months = pd.period_range("1960-01", "1975-12", freq="M")
    result = mine_frame(db, make_frame(months.strftime("%b-%y"), 1), SUM)
    assert [row[0] for row in to_rows(result)] == list(map(str, months))


def test_labels_are_generalized_and_spellings_merge(db):
    frame = make_frame(["Jan-19", "JAN-19 ", "Feb-19", "Apr-19", "", None], [1, 2, 6, 4, 9, 9])
    result = mine_frame(db, frame, "mine trends from t analyze avg(x) over time generalize time to quarter")
    assert [row[:2] for row in to_rows(result)] == [("2019-Q1", 3), ("2019-Q2", 4)]
    assert "excluded 2 rows" in join_notes(result)


@pytest.mark.parametrize("labels", [MONTHS.strftime("%Y%m").astype(int), MONTHS.strftime("%b %Y")])
def test_labels_in_a_connected_database(db, tmp_path, labels):
    with closing(sqlite3.connect(tmp_path / "s.sqlite")) as connection:
        make_frame(labels, 1).to_sql("t", connection, index=False)
    db.execute(f"connect '{tmp_path / 's.sqlite'}' as s")
    result = db.execute("mine trends from s.t analyze sum(x) over time generalize time to year")
    assert [row[:2] for row in to_rows(result)] == [(year, 12) for year in range(2019, 2023)]


@pytest.mark.parametrize(
    ("labels", "clause", "message"),
    [
        ([*MONTHS.strftime("%Y%m").astype(int), 201913], "", "'201913' is not one"),
        ([*MONTHS.strftime("%b-%y"), "Total"], "", "'Total' is not one"),
        (pd.date_range("2019-01-01", periods=90).strftime("%b-%d"), "", "a day or a year"),
        (MONTHS.strftime("%Y-%m"), "generalize time to week", "cannot be divided"),
        ([1, 2, 3], "generalize time to year", "needs dates or period codes"),
        ([1.5, 2], "", "has '1.5'"),
    ],
)
def test_invalid_labels_are_rejected(db, labels, clause, message):
    db.register("t", make_frame(labels, 1))
    assert message in str(capture_error(db, f"{SUM} {clause}"))


@pytest.mark.parametrize("integers", [range(200001, 200040), range(199990, 200100), range(20001, 20005), range(-3, 9)])
def test_consecutive_integers_are_not_codes(db, integers):
    assert [row[0] for row in to_rows(mine_frame(db, make_frame(integers, 1), SUM))] == list(integers)


@pytest.mark.parametrize("frequency", ["2W-FRI", "W-SUN", "4W-SAT", "10D", "B", "D", "6h", "15min", "30s"])
def test_the_period_is_the_step_of_the_data(db, frequency):
    times = pd.date_range("2023-01-06 00:30", periods=40, freq=frequency)
    result = mine_frame(db, make_frame(times, 5000 + 10 * np.arange(40)), SUM)
    actual = result.to_pandas()
    assert list(actual["period"]) == list(times if frequency[-1].islower() else times.normalize())
    np.testing.assert_allclose(actual["trend"], 5000 + 10 * np.arange(40))


@pytest.mark.parametrize("frequency", ["2W-FRI", "W-SUN", "B", "15min", "h", "ME", "2MS", "QE", "YE"])
def test_periods_after_the_last_agree_with_pandas(frequency):
    times = pd.date_range("2023-03-01", periods=900 if frequency in ("h", "B") else 60, freq=frequency, unit="s")
    timezone = "Europe/Berlin" if frequency == "h" else None
    times = times.tz_localize("UTC").tz_convert(timezone) if timezone else times
    calendar = infer_native_calendar(times.asi8[:40], timezone)
    calendar = infer_open_slots(calendar, calendar.locate_slots(times.asi8[:40]))
    expected = {
        "ME": lambda: times.strftime("%Y-%m"),
        "2MS": lambda: times.strftime("%Y-%m"),
        "QE": lambda: times.to_period("Q").strftime("%Y-Q%q"),
        "YE": lambda: times.year,
        "h": lambda: times,
        "15min": lambda: times,
    }.get(frequency, lambda: times.date)()
    assert calendar.build_labels(calendar.list_slots(len(times))).to_pylist() == list(expected)


@pytest.mark.parametrize("clause", ["", "generalize time to week"])
def test_weeks_keep_their_own_weekday(db, clause):
    sundays = list(pd.date_range("2023-01-01", periods=30, freq="W-SUN").date)
    dates = [date(2023, 4, 10) if day == date(2023, 4, 9) and not clause else day for day in sundays]
    result = mine_frame(db, make_frame(dates, 1), f"{SUM} {clause}")
    assert [row[:2] for row in to_rows(result)] == [(day, 1) for day in sundays]


def test_jittered_readings_have_one_period_each(db):
    times = pd.date_range("2023-01-01", periods=500, freq="15min")
    result = mine_frame(db, make_frame(times + pd.to_timedelta(3 * make_noise(500), "s"), 1), SUM)
    assert [row[:2] for row in to_rows(result)] == [(time, 1) for time in times]


def test_semimonthly_rows_are_summed_by_month(db):
    result = mine_frame(db, make_frame(pd.date_range("2023-01-01", periods=36, freq="SMS"), 1), SUM)
    assert [row[1] for row in to_rows(result)] == [2] * 18


def test_business_days_have_a_five_day_season(db):
    times = pd.bdate_range("2023-01-02", periods=120)
    result = mine_frame(db, make_frame(times.date, 100 + 20 * (times.day_of_week == 4) + make_noise(120)), SUM)
    assert (len(result), list_unusual(result)) == (120, [])
    assert "weekly season" in join_notes(result)
    assert "omits Saturdays, Sundays" in join_notes(result)


def test_opening_hours_have_a_daily_season(db):
    times = pd.date_range("2023-01-02 09:00", periods=160, freq="bh")
    result = mine_frame(db, make_frame(times, 100 + 20 * (times.hour == 12) + make_noise(160)), SUM)
    assert ([row[0] for row in to_rows(result)], list_unusual(result)) == (list(times), [])
    assert "daily season" in join_notes(result)


@pytest.mark.parametrize("frequency", ["h", "30min"])
def test_weekends_have_their_own_hours(db, frequency):
    times = pd.date_range("2023-01-02", "2023-02-06", freq=frequency)
    is_peak = np.where(times.day_of_week < 5, times.hour == 8, times.hour == 14)
    result = mine_frame(db, make_frame(times, 100 + 40 * is_peak + make_noise(len(times))), SUM)
    assert list_unusual(result) == []
    assert to_rows(result["summary"])[0][3] == "daily and weekly"


def test_a_run_of_absent_weeks_is_missing(db):
    values = 100 + 30 * np.sin(np.arange(156) * 2 * np.pi / 52.18) + make_noise(156)
    frame = make_frame(pd.date_range("2020-01-06", periods=156, freq="7D").date, values).drop(index=range(70, 79))
    result = mine_frame(db, frame, SUM)
    assert list(np.flatnonzero(result.to_pandas()["value"].isna())) == list(range(70, 79))
    assert list_unusual(result) == []
    assert "yearly season" in join_notes(result)
    assert "9 weeks without rows counted as missing" in join_notes(result)


def test_weeks_beside_an_outage_are_partial(db):
    frame = make_frame(pd.date_range("2023-01-02", periods=420).date, 100 + make_noise(420)).drop(index=range(143, 186))
    result = mine_frame(db, frame, f"{SUM} generalize time to week")
    assert list_unusual(result) == []
    assert "never unusual: 2023-05-22 and 2023-07-03" in join_notes(result)


def test_days_that_lack_readings_are_partial_or_missing(db):
    frame = make_load_frame("2023-01-02", days=40, timezone=None).drop(index=[*range(245, 255), *range(480, 504)])
    result = mine_frame(db, frame, f"{SUM} generalize time to day")
    assert (list_unusual(result), to_rows(result)[20][1]) == ([], None)
    assert "never unusual: 2023-01-12" in join_notes(result)


@pytest.mark.parametrize("start", ["2023-03-13", "2023-10-16"])
def test_a_csv_with_offsets_follows_its_clock_change(db, tmp_path, start):
    frame = make_load_frame(start)
    frame.to_csv(tmp_path / "t.csv", index=False)
    result = db.execute(f"mine trends from '{tmp_path / 't.csv'}' analyze sum(x) over time")
    assert (len(result), list_unusual(result)) == (len(frame), [])


@pytest.mark.slow
def test_days_absent_from_bikeshare_are_missing(db, real_data):
    path = real_data / "bikeshare.csv"
    expected = pd.read_csv(path, parse_dates=["datetime"]).resample("D", on="datetime")["count"].sum(min_count=1)
    result = db.execute(f"""mine trends from '{path}' analyze sum("count") generalize datetime to day""")
    np.testing.assert_array_equal(result.to_pandas()["value"].astype(float), expected)


def test_empty_periods_of_rare_or_discontinued_events_are_zeros(db):
    rng, days = np.random.default_rng(0), pd.date_range("2023-01-01", periods=150)
    rates = {"rare": np.full(150, 0.7), "steady": np.full(150, 20), "stopped": 20 * (np.arange(150) < 100)}
    counts = {name: rng.poisson(rate) for name, rate in rates.items()}
    frame = pd.concat([make_frame(days.repeat(count), 1).assign(item=name) for name, count in counts.items()])
    actual = mine_frame(db, frame, f"{SUM} per item").to_pandas()
    assert list(actual["value"]) == list(np.concatenate(list(counts.values())))


def test_an_absent_period_is_missing_if_zeros_are_recorded(db):
    frame = make_frame(pd.date_range("2023-01-01", periods=60).date, np.arange(60) % 5).drop(index=33)
    assert to_rows(mine_frame(db, frame, SUM))[33][1] is None


@pytest.mark.parametrize("start", ["2023-03-13", "2023-10-16", "2040-03-12"])
@pytest.mark.parametrize("frequency", ["h", "15min"])
@pytest.mark.parametrize("clause", ["", "generalize time to hour", "generalize time to day"])
@pytest.mark.parametrize("is_naive", [False, True])
def test_a_clock_change_is_not_an_anomaly(db, start, frequency, clause, is_naive):
    frame = make_load_frame(start, frequency)
    result = mine_frame(
        db, frame.assign(time=frame["time"].dt.tz_localize(None)) if is_naive else frame, f"{SUM} {clause}"
    )
    assert list_unusual(result) == []
    assert result.to_pandas()["value"].sum() == pytest.approx(frame["x"].sum())


@pytest.mark.parametrize("timezone", ["Europe/Berlin", "America/New_York", "Asia/Kolkata", "Australia/Adelaide"])
@pytest.mark.parametrize("clause", ["", "generalize time to hour"])
def test_each_elapsed_hour_is_a_period(db, timezone, clause):
    frame = make_load_frame("2023-09-25", days=45, timezone=timezone)
    frame.loc[700, "x"] += 30
    result = mine_frame(db, frame, f"{SUM} {clause}")
    assert list(result.to_pandas()["period"]) == list(frame["time"])
    assert list_unusual(result) == [frame["time"][700]]


@pytest.mark.parametrize("end", ["2020-12-31", "2023-12-31"])
def test_the_length_of_february_is_not_an_anomaly(db, end):
    times = pd.date_range("2020-01-01", end)
    result = mine_frame(db, make_frame(times.date, 100 + make_noise(len(times))), f"{SUM} generalize time to month")
    assert list_unusual(result) == []


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (["2020-01-05", "2020-01-22"], "day"),
        (["2020-01-05", "2020-01-09", "2020-01-14"], "week"),
        (["2017-03-05", "2018-04-09", "2019-02-14", "2020-03-01"], "year"),
    ],
)
def test_a_few_irregular_times_have_no_step(db, times, unit):
    assert f"by {unit};" in join_notes(mine_frame(db, make_frame(pd.to_datetime(times), 1), SUM))


@pytest.mark.parametrize(
    ("timezone", "start"),
    [
        ("America/Santiago", "2024-08-26"),
        ("America/Santiago", "2024-03-25"),
        ("America/Havana", "2024-02-26"),
        ("America/Havana", "2024-10-21"),
        ("Asia/Beirut", "2024-03-18"),
    ],
)
def test_a_clock_change_at_midnight_is_not_an_anomaly(db, timezone, start):
    frame = make_load_frame(start, timezone=timezone)
    assert list_unusual(mine_frame(db, frame, f"{SUM} generalize time to day")) == []


def test_an_anomaly_on_the_day_of_a_clock_change_is_found(db):
    frame = make_load_frame("2023-03-13")
    frame.loc[frame["time"].dt.day == 26, "x"] /= 2
    assert list_unusual(mine_frame(db, frame, f"{SUM} generalize time to day")) == [pd.Timestamp("2023-03-26")]


@pytest.mark.parametrize(
    ("frequency", "peaks", "count"),
    [("D", "MS", 1096), ("D", "ME", 1096), ("D", "SMS", 730), ("D", "MS", 150), ("B", "BME", 500)],
)
def test_a_peak_in_each_month_is_a_season(db, frequency, peaks, count):
    times = pd.date_range("2021-01-01", periods=count, freq=frequency)
    values = 100 + 30 * times.isin(pd.date_range(times[0], times[-1], freq=peaks)) + make_noise(count)
    values[100] += 15
    result = mine_frame(db, make_frame(times.date, values), SUM)
    assert list_unusual(result) == [times[100]]
    assert to_rows(result["summary"])[0][3] == "monthly"


@pytest.mark.slow
def test_small_counts_have_few_anomalies(db):
    counts = np.random.default_rng(0).poisson(8, (200, 60))
    counts[0, 30] = 30
    times = pd.date_range("2021-01-01", periods=60)
    frame = make_frame(np.tile(times, 200), counts.ravel()).assign(shop=np.arange(200).repeat(60))
    outlier_counts = mine_frame(db, frame, f"{SUM} per shop")["summary"].to_pandas()["unusual"]
    assert outlier_counts[0] == 1
    assert (outlier_counts[1:] > 0).sum() <= 5


@pytest.mark.slow
@pytest.mark.parametrize(("frequency", "count"), [("D", 100), ("D", 400), ("B", 150), ("2W", 80), ("15min", 300)])
def test_noise_has_few_seasons_and_anomalies(db, frequency, count):
    times = pd.date_range("2021-01-01", periods=count, freq=frequency)
    frame = make_frame(np.tile(times, 100), 100 + make_noise(100 * count)).assign(shop=np.arange(100).repeat(count))
    summary = mine_frame(db, frame, f"{SUM} per shop")["summary"].to_pandas()
    # At a rate of 1%, over 4 of 100 has probability 0.003.
    assert summary["season"].notna().sum() <= 2
    assert (summary["unusual"] > 0).sum() <= 4
