"""Results and model files of every mining kind and method, saved by a release, keep their rows and predictions."""

import gzip
import json
from pathlib import Path

import pytest

import dmql
from dmql.mining.registry import KINDS, find_task
from tests.catalog.make_results_fixture import fetch_records
from tests.support import to_rows

FIXTURE_DIRECTORIES = sorted(Path(__file__).parent.glob("results_*"))
MODEL_PATHS = sorted(path for directory in FIXTURE_DIRECTORIES for path in directory.glob("*.json.gz"))


def decompress_file(path, output_directory):
    output_path = output_directory / path.stem
    output_path.write_bytes(gzip.decompress(path.read_bytes()))
    return output_path


def open_workspace(fixture_directory, output_directory):
    return dmql.connect(workspace=decompress_file(fixture_directory / "work.duckdb.gz", output_directory))


def read_expected_rows(fixture_directory):
    return json.loads((fixture_directory / "expected.json").read_text(encoding="utf-8"))


def assert_query_returns(connection, query, expected_rows):
    """A result may gain columns."""
    for row, expected_row in zip(fetch_records(connection, query), expected_rows, strict=True):
        for name, value in expected_row.items():
            assert row[name] == (pytest.approx(value, nan_ok=True) if isinstance(value, float) else value), query


@pytest.mark.parametrize("fixture_directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name)
def test_workspace_keeps_rows_and_predictions(fixture_directory, tmp_path):
    with open_workspace(fixture_directory, tmp_path) as connection:
        for query, expected_rows in read_expected_rows(fixture_directory).items():
            assert_query_returns(connection, query, expected_rows)


@pytest.mark.parametrize("model_path", MODEL_PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_model_file_keeps_rows_and_predictions(model_path, db, tmp_path):
    name, expected_rows = model_path.name.removesuffix(".json.gz"), read_expected_rows(model_path.parent)
    with open_workspace(model_path.parent, tmp_path) as connection:
        for table, *_ in to_rows(
            connection.execute(
                "select table_name from duckdb_tables() where table_name in ('new_people', 'carts', 'people', 'teams')"
            )
        ):
            db.register(table, connection.execute(f"from {table}").to_arrow())
    db.execute(f"load model :path as {name}", {"path": decompress_file(model_path, tmp_path)})
    (prediction,) = (query for query in expected_rows if query.startswith(f"predict {name} "))
    for query in (f"from {name}", prediction):
        assert_query_returns(db, query, expected_rows[query])


def test_fixtures_cover_every_kind_and_model_method(tmp_path):
    saved_results = []
    for fixture_directory in FIXTURE_DIRECTORIES:
        with open_workspace(fixture_directory, tmp_path) as connection:
            definitions = connection.execute("select definition from dmql_catalog.definitions where kind = 'result'")
            saved_results += [json.loads(definition) for (definition,) in to_rows(definitions)]
    assert set(KINDS) <= {result["task"] for result in saved_results}

    tasks = [find_task(kind) for kind in KINDS]
    expected_names = {f"{task.kind}_{method}" for task in tasks if task.model_format for method in task.methods}
    assert expected_names <= {result["name"] for result in saved_results}
    model_names = {result["name"] for result in saved_results if result["model"]} & expected_names
    assert {f"{name}.json.gz" for name in model_names} <= {path.name for path in MODEL_PATHS}
