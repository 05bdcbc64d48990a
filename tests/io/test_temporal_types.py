"""Files keep their centuries, local times, times of day, durations and periods. pandas and Python are the oracles."""

from datetime import date, datetime, time, timedelta

import openpyxl
import pandas as pd
import pytest

import dmql
from dmql.io.type_inference.date_refinement import select_last_year


def load_frame(db, path):
    return db.execute(f"load '{path}' as t; select * from t").to_pandas()


def load_column(db, tmp_path, cells):
    (path := tmp_path / "data.csv").write_text(
        "id,value\n" + "".join(f'{i},"{cell}"\n' for i, cell in enumerate(cells))
    )
    return load_frame(db, path)["value"].tolist()


@pytest.mark.parametrize(
    ("cells", "years"),
    [
        (["1/31/65"], [1965]),
        (["1/31/65", "2/13/20", "12/25/99"], [1965, 2020, 1999]),
        (["31-Jan-65 08:30", "31-Jan-2065 08:30"], [1965, 2065]),
    ],
)
def test_two_digit_birth_years_are_in_the_past(db, tmp_path, cells, years):
    assert [value.year for value in load_column(db, tmp_path, cells)] == years


@pytest.mark.parametrize(
    ("years", "expected"),
    [([65], 2027), ([40, 85], 2027), (range(30, 100), 2027), ([26, 30], 2030), (range(20, 56), 2055)],
)
def test_only_years_that_continue_from_today_are_in_the_future(years, expected):
    assert select_last_year(years, 2027) == expected


def test_iso_timestamps_among_other_dates(db, tmp_path):
    values = load_column(db, tmp_path, ["01/02/1965", "01/13/1965"] * 300 + ["1975-02-23T02:58:41.530Z"])
    assert (values[0], values[-1]) == (datetime(1965, 1, 2), datetime(1975, 2, 23, 2, 58, 41, 530_000))


def test_earthquake_dates(db, real_data):
    query = f"select count(Date), min(Date)::date from '{real_data / 'earthquakes.csv'}'"
    assert [column[0].as_py() for column in db.execute(query).to_arrow()] == [23_412, date(1965, 1, 2)]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Europe/London", "Asia/Kolkata", "Australia/Lord_Howe"])
def test_utc_offsets_keep_local_times(db, tmp_path, zone):
    times = pd.date_range("2024-03-01", "2024-04-10", freq="h", tz=zone)
    assert [value.isoformat() for value in load_column(db, tmp_path, times)] == [value.isoformat() for value in times]
    assert db.execute("select hour(value) from t").to_arrow()[0].to_pylist() == times.hour.tolist()


def test_offsets_of_no_timezone_become_utc(db, tmp_path):
    values = load_column(db, tmp_path, ["2024-01-01 12:00+02:00", "2024-01-01 11:00-07:00"])
    assert values == [datetime(2024, 1, 1, 10), datetime(2024, 1, 1, 18)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["9:05", "23:59:01.5"], [time(9, 5), time(23, 59, 1, 500_000)]),
        (["12:05 AM", "8:30:15pm"], [time(0, 5), time(20, 30, 15)]),
        (["01:00:00"] * 400 + ["25:30:00"], [timedelta(hours=1)] * 400 + [timedelta(hours=25.5)]),
        (["-1 days +23:00:00", "2 days, 0:00:01", "-0:30:00"], [timedelta(seconds=s) for s in (-3600, 172_801, -1800)]),
        (["1:50", "1:10"], ["1:50", "1:10"]),
        (["45:10", "12:30"], ["45:10", "12:30"]),
    ],
)
def test_times_and_durations_in_text(db, tmp_path, cells, expected):
    assert load_column(db, tmp_path, cells) == expected


def test_times_and_durations_in_a_workbook(db, tmp_path):
    rows = [
        (time(8, 30), timedelta(minutes=90), timedelta(hours=50)),
        (time(17), timedelta(seconds=5), timedelta(hours=1)),
    ]
    book = openpyxl.Workbook()
    for row in [("start", "short", "long"), *rows]:
        book.active.append(row)
    book.save(path := tmp_path / "data.xlsx")
    assert list(load_frame(db, path).itertuples(index=False, name=None)) == rows


@pytest.mark.parametrize("suffix", ["parquet", "csv", "json", "xlsx"])
def test_times_and_durations_round_trip(db, tmp_path, suffix):
    frame = pd.DataFrame({"start": [time(8, 30), time(0), None], "took": pd.to_timedelta(["50h", "-1.5s", None])})
    db.register("source", frame.assign(id=range(3)))
    db.execute(f"export source to '{(path := tmp_path / f'data.{suffix}')}'")
    pd.testing.assert_frame_equal(load_frame(db, path)[["start", "took"]], frame, check_dtype=False)


def test_pandas_types_in_parquet(db, tmp_path):
    frequencies = ["M", "2M", "Q", "Q-MAR", "Y", "Y-JUN", "W", "W-WED", "D", "h", "min"]
    periods = {name: pd.PeriodIndex(["1965-02-03", None, "2024-07-09 10:11"], freq=name) for name in frequencies}
    durations = {unit: pd.to_timedelta(["1h", None, "-3 days"]).as_unit(unit) for unit in ("s", "ms", "us", "ns")}
    pd.DataFrame(periods | durations).to_parquet(path := tmp_path / "data.parquet")
    durations = {name: values.as_unit("us") for name, values in durations.items()}
    expected = pd.DataFrame({name: values.start_time for name, values in periods.items()} | durations)
    pd.testing.assert_frame_equal(load_frame(db, path), expected, check_dtype=False)


def test_partitioned_parquet_directory(db, tmp_path):
    times = pd.date_range("2024-01-31 20:00", periods=3, tz="America/New_York")
    frame = pd.DataFrame({"paid": times, "year": [2023, 2024, 2024], "code": ["007", "0 8", None]})
    frame.to_parquet(path := tmp_path / "run=1" / "sales", partition_cols=["year", "code"])
    (path / "_SUCCESS").touch()
    loaded = load_frame(db, path).sort_values("paid", ignore_index=True)
    pd.testing.assert_frame_equal(loaded, frame, check_dtype=False, check_like=True)
    assert loaded["paid"][0].hour == 20


def test_directory_without_parquet_files_is_an_error(db, tmp_path):
    with pytest.raises(dmql.Error, match="no Parquet files"):
        load_frame(db, tmp_path)
