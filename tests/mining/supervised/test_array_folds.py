"""Folds that are selected from arrays must give the same model and metrics as folds in a temporary table."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from dmql.mining.supervised import splitting
from dmql.mining.supervised.array_folds import ArrayFolds
from dmql.mining.supervised.splitting import SplitRows
from tests.mining.supervised.support import make_noisy_table, read_metrics
from tests.support import to_rows


@pytest.fixture
def array_splits(db, monkeypatch):
    """Register the table `t`, and return a list that receives each `ArrayFolds`."""
    table, splits, random = make_noisy_table(300, 5), [], np.random.default_rng(0)
    table = table.append_column("shop", pa.array([f"shop {index}" for index in random.geometric(0.3, 300)]))
    db.register("t", table.append_column("owner", pa.array(random.integers(120, size=300))))
    monkeypatch.setattr(splitting, "ArrayFolds", lambda *fields: splits.append(ArrayFolds(*fields)) or splits[-1])
    return splits


def run_statement(db, statement):
    result = db.execute(statement)
    return to_rows(result), read_metrics(result), result.notes


@pytest.mark.parametrize(
    "statement",
    [
        "classify t by label",
        "classify t by n > 3 using c45 with folds 3",
        "classify t by label per owner using cart",
        "classify t by side where x > 0 using option_tree",
        "classify (from t union all from t) by label",
        "classify t by label using logistic",
        "mine prediction from t analyze amount per owner",
        "mine prediction from t analyze amount using boosting with max_trees 5",
    ],
)
def test_array_folds_match_table_folds(db, monkeypatch, array_splits, statement):
    actual = run_statement(db, statement)
    monkeypatch.setattr(splitting, "can_index_rows", lambda *arguments: False)
    assert actual == run_statement(db, statement)
    assert len(array_splits) == 1


@pytest.mark.parametrize("statement", ["classify t by label", "mine prediction from t analyze amount"])
@pytest.mark.parametrize("selection", [slice(1, None), slice(None, None, -1)])
def test_arrays_of_other_rows_are_not_indexed(db, monkeypatch, array_splits, statement, selection):
    """The source can change between the scan for the arrays and the scan for the split."""
    expected, run = run_statement(db, statement), SplitRows.run

    def run_with_stale_data(operator, context):
        return run(replace(operator, data=replace(operator.data, targets=operator.data.targets[selection])), context)

    monkeypatch.setattr(SplitRows, "run", run_with_stale_data)
    assert run_statement(db, statement) == expected
    assert len(array_splits) == 1
