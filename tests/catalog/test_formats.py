"""A workspace of every format opens, whole, and returns the rows that it returned when it was saved."""

import gzip
import json
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest

import dmql
from dmql import catalog
from dmql.catalog.catalog import Definition
from dmql.catalog.modifications import TrackedTable
from dmql.catalog.workspace import FORMAT_VERSION
from tests.catalog.make_fixture import fetch_records, write_sources
from tests.support import to_rows

FIXTURE_DIRECTORY = Path(__file__).parent
VERSIONS = sorted(
    {*map(str, range(1, FORMAT_VERSION + 1)), *(path.stem[7:] for path in FIXTURE_DIRECTORY.glob("format_*.json"))}
)


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def old_workspace(version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sources()
    Path("old.duckdb").write_bytes(gzip.decompress((FIXTURE_DIRECTORY / f"format_{version}.duckdb.gz").read_bytes()))
    with dmql.connect(workspace="old.duckdb") as db:
        yield db


def test_query_results_are_unchanged(old_workspace, version):
    """A result may gain columns."""
    for query, expected in json.loads((FIXTURE_DIRECTORY / f"format_{version}.json").read_text()).items():
        for row, expected_row in zip(fetch_records(old_workspace, query), expected, strict=True):
            for name, value in expected_row.items():
                assert row[name] == (pytest.approx(value) if isinstance(value, float) else value), query


def test_every_kind_and_field_is_still_read(old_workspace, version):
    for module in pkgutil.iter_modules(catalog.__path__):
        import_module(f"dmql.catalog.{module.name}")
    kinds = {
        kind.KIND: kind for kind in {*Definition.__subclasses__(), *TrackedTable.__subclasses__()} - {TrackedTable}
    }
    saved = to_rows(old_workspace.execute("select kind, definition from dmql_catalog.definitions"))
    for kind, text in saved:
        assert old_workspace.session._catalog.find_definition(kinds[kind], json.loads(text)["name"])
        assert json.loads(text).keys() <= set(kinds[kind].__struct_encode_fields__)
    assert version != VERSIONS[-1] or {kind for kind, _ in saved} == kinds.keys()
