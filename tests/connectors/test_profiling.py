"""`profile`, correlations and dependencies on connected databases."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dmql
from dmql.mining.profiling import operators
from tests.mining.profiling.test_profile import build_dirty_frame


@pytest.mark.parametrize("kind", ["profile", "correlations", "dependencies"])
def test_the_result_equals_the_local_one(remote, local, kind):
    statement = f"mine {kind} from Traps"
    pd.testing.assert_frame_equal(remote.execute(statement).to_pandas(), local.execute(statement).to_pandas())


def test_profile_transfers_only_a_prefix_and_aggregates(server, monkeypatch):
    frame = build_dirty_frame()[["age", "pulse", "x", "y", "city", "state"]]
    server.store("dirty", pa.Table.from_pandas(frame))
    monkeypatch.setattr(operators, "PREFIX_ROW_COUNT", 200)
    with dmql.connect() as connection:
        connection.execute("connect :address as shop; use database shop", {"address": server.address})
        actual = connection.execute("profile dirty").to_pandas()
        plan = repr(connection.execute("explain analyze profile dirty"))
    pd.testing.assert_frame_equal(actual, dmql.query("profile t", t=frame).to_pandas())
    counts = re.findall(r"From shop.*\[([\d,]+) row", plan)
    assert counts or "(local)" in plan
    assert all(int(count.replace(",", "")) <= 200 for count in counts)


def test_the_first_rows_of_a_sorted_table_hide_no_finding(server, monkeypatch):
    random = np.random.default_rng(0)
    x = np.sort(random.uniform(10, 20, 3_000))
    late = np.where(x > 12, x + random.normal(size=3_000) / 2, np.nan)
    level = np.append(x[:-30] + random.normal(size=2_970) / 100, [999] * 30)
    frame = pd.DataFrame({"x": x, "y": x + random.normal(size=3_000), "late": late, "level": level})
    expected = dmql.query("profile t", t=frame).to_pandas()
    assert list(expected["finding"]) == ["placeholder", "missing", "correlation"]
    server.store("ascending", pa.Table.from_pandas(frame))
    monkeypatch.setattr(operators, "PREFIX_ROW_COUNT", 200)
    monkeypatch.setattr(operators, "_LOCAL_PREFIX_ROWS", 200)
    with dmql.connect() as connection:
        connection.execute("connect :address as shop; use database shop", {"address": server.address})
        pd.testing.assert_frame_equal(connection.execute("profile ascending").to_pandas(), expected)
    pd.testing.assert_frame_equal(dmql.query("profile t", t=frame).to_pandas(), expected)
