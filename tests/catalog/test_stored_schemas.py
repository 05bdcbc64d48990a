"""msgspec derives JSON keys and tags from Python names, so a rename must not change the stored formats."""

import json

import duckdb
import msgspec
import pytest

import dmql
from tests.catalog.stored_schemas import SNAPSHOT_PATH, build_snapshot, find_struct_types


def test_stored_schemas_match_the_snapshot():
    """A new `msgspec.Struct` fails too. Pin a renamed field with `msgspec.field(name=…)`, and a class with `tag=…`."""
    assert build_snapshot(find_struct_types()) == json.loads(SNAPSHOT_PATH.read_text(encoding="utf-8"))


def build_example_snapshot(class_name="Original", field=("description", int, 1), tag="step", docstring=None):
    inner_type = msgspec.defstruct(class_name, [field], tag=tag, namespace={"__doc__": docstring})
    return build_snapshot([msgspec.defstruct(f"Outer{class_name}", [("steps", tuple[inner_type, ...])])])


def test_snapshot_ignores_python_names_and_docstrings():
    pinned_field = ("renamed", int, msgspec.field(default=1, name="description"))
    assert build_example_snapshot("Renamed", pinned_field, docstring="New text.") == build_example_snapshot()


@pytest.mark.parametrize(
    "change",
    [
        {"field": ("renamed", int, 1)},
        {"field": ("description", float, 1)},
        {"field": ("description", int, 2)},
        {"field": ("description", int)},
        {"tag": "renamed"},
    ],
    ids=["key", "type", "default", "required", "tag"],
)
def test_snapshot_detects_format_changes(change):
    assert build_example_snapshot(**change) != build_example_snapshot()


def test_new_files_keep_their_format_identifiers(tmp_path):
    workspace_path, model_path = tmp_path / "work.duckdb", tmp_path / "model.json"
    with dmql.connect("demo", workspace=workspace_path) as connection:
        connection.execute("mine associations as rules from sales top 1")
        connection.execute("mine classification as Risk from loans analyze outcome using bayes")
        connection.execute("export model Risk to :path", {"path": model_path})

    model_file = json.loads(model_path.read_text(encoding="utf-8"))
    assert model_file.pop("model")["method"] == "bayes"
    assert model_file == {"format": "dmql model", "version": 1, "task": "classification"}

    with duckdb.connect(workspace_path, read_only=True) as database:
        marker = database.sql("from dmql_catalog.format")
        assert marker.columns == ["version", "written_by"]
        assert marker.fetchall()[0][0] == 1
        definitions = database.sql("from dmql_catalog.definitions where kind = 'result' order by key")
        assert definitions.columns == ["kind", "key", "definition", "statement", "created"]
        saved_results = {key: json.loads(definition) for _, key, definition, *_ in definitions.fetchall()}
        comments = database.sql("select comment from duckdb_tables() where schema_name = 'main'").fetchall()
    assert list(saved_results) == ["risk", "rules"]
    assert json.loads(saved_results["rules"]["model"])["version"] == 1
    assert comments == [("a dmql result",)] * 2
