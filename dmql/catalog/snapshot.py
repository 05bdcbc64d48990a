"""Reads an immutable snapshot of the catalog, for completion and other front-end features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dmql.backend.columns import Column, ColumnType
from dmql.backend.database import INTERNAL_PREFIX
from dmql.catalog.catalog import Catalog
from dmql.catalog.cubes import Cube, DimensionTable
from dmql.catalog.hierarchies import Hierarchy
from dmql.catalog.results import SavedResult

_COLUMNS_SQL = """select database_name, schema_name, table_name, column_name, data_type from duckdb_columns()
    where not internal order by 1, 2, 3, column_index"""
_FUNCTIONS_SQL = r"""select distinct function_name from duckdb_functions()
    where regexp_full_match(function_name, '[a-z]\w*')"""


@dataclass(frozen=True)
class CatalogSnapshot:
    tables: Mapping[tuple[str, ...], Sequence[Column]] = field(default_factory=dict)
    """Columns by each path that resolves to a table: `("sales",)`, `("demo", "sales")`, `("risk", "metrics")`."""
    databases: Sequence[str] = ()
    hierarchies: Sequence[Hierarchy] = ()
    cubes: Sequence[Cube] = ()
    dimensions: Sequence[DimensionTable] = ()
    results: Sequence[SavedResult] = ()
    last_columns: Sequence[str] = ()
    functions: Sequence[str] = ()
    revision: object = None

    def get_columns(self, *path: str) -> Sequence[Column]:
        key = tuple(map(str.lower, path))
        return next((columns for name, columns in self.tables.items() if tuple(map(str.lower, name)) == key), ())


def read_snapshot(catalog: Catalog, last_columns: Sequence[str], previous: CatalogSnapshot | None) -> CatalogSnapshot:
    """Read the catalog, unless it is unchanged since `previous`. No rows are read and no remote source is queried."""
    database, previous = catalog.database, previous or CatalogSnapshot()
    revision = database.revision
    if revision == previous.revision:
        return replace(previous, last_columns=last_columns)
    with database.enter_statement():
        tables, databases = _read_tables(catalog), [name for name in database.list_databases() if name != database.name]
        hierarchies, cubes = catalog.list_definitions(Hierarchy), catalog.list_definitions(Cube)
        definitions = hierarchies, cubes, catalog.list_definitions(DimensionTable)
        results = catalog.list_definitions(SavedResult)
        functions = previous.functions or sorted(name for (name,) in database.fetch_rows(_FUNCTIONS_SQL))
    return CatalogSnapshot(tables, databases, *definitions, results, last_columns, functions, revision)


def _read_tables(catalog: Catalog) -> dict[tuple[str, ...], list[Column]]:
    stored: dict[tuple[str, str, str], list[Column]] = {}
    for database, schema, table, column, type_name in catalog.database.fetch_rows(_COLUMNS_SQL):
        if not schema.startswith(INTERNAL_PREFIX) and not table.startswith(f"{INTERNAL_PREFIX}scratch"):
            stored.setdefault((database, schema, table), []).append(Column(column, ColumnType(type_name)))
    tables: dict[tuple[str, ...], list[Column]] = {}
    for (database, schema, table), columns in stored.items():
        path = (table,) if schema == "main" else (schema, table)
        tables[path if database in (catalog.database.name, "temp") else (database, *path)] = columns
        if database == catalog.current_database:
            tables.setdefault(path, columns)
    return tables
