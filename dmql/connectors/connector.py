"""Defines the connector interface: a remote database's tables, its SQL dialect and its rows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import pyarrow as pa
from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.connectors.server_timezone import identify_timezone

BATCH_ROWS = 50_000
MAX_DECIMAL_PRECISION = 38
TIMESTAMPTZ = "TIMESTAMP WITH TIME ZONE"
VARIANCE_TEMPLATES: Mapping[type[exp.Expr], str] = {
    exp.VariancePop: "var_pop({})",
    exp.Variance: "var_samp({})",
    exp.StddevPop: "stddev_pop({})",
    exp.StddevSamp: "stddev_samp({})",
}


class TypeFamily(Enum):
    """Classifies how a value behaves at the source."""

    INTEGER = auto()
    DECIMAL = auto()
    FLOAT = auto()
    TEXT = auto()
    DATE = auto()
    TIMESTAMP = auto()
    TIMESTAMPTZ = auto()
    BOOLEAN = auto()
    NULL = auto()
    OPAQUE = auto()
    """The value can be fetched, but only DuckDB may compare it."""


@dataclass(frozen=True)
class IndexKey:
    """A stored column, which compares as its template does, except that text follows the column's collation."""

    sql: str = ""
    is_approximate: bool = False
    """If true, the stored value differs from the template's by a rounding error or a UTC offset."""
    domain: str = ""
    """The type and collation of text. The source may reject a comparison across domains."""
    literal_template: str = "{}"
    literal_pattern: str = ".*"
    """Matches all the text that the column can hold. The source may reject any other literal."""


EXACT_KEY, APPROXIMATE_KEY = IndexKey(), IndexKey(is_approximate=True)


@dataclass(frozen=True)
class RemoteColumn:
    name: str
    type: ColumnType
    template: str = "{}"
    """SQL around the column name that yields values that compare and group as in DuckDB."""
    index_key: IndexKey | None = None
    """Set if `template` hides the column from its indexes. Its `sql` is filled in for each query."""
    is_opaque: bool = False
    note: str | None = None
    max_digits: int | None = None
    """For integers, a bound that is tighter than the type's."""
    labels: tuple[str, ...] = ()
    """For an enum, its values in the source's order."""
    is_address: bool = False
    """Whether the values are IP addresses as text."""

    @property
    def digits(self) -> tuple[int, int]:
        return (self.max_digits, 0) if self.max_digits else get_digits(self.type)

    @property
    def family(self) -> TypeFamily:
        if self.labels:
            return TypeFamily.TEXT
        return TypeFamily.OPAQUE if self.is_opaque else get_type_family(self.type)


def get_digits(column_type: ColumnType) -> tuple[int, int]:
    """Return the maximum digit counts of an exact number, before and after the decimal point."""
    if match := re.fullmatch(r"DECIMAL\((\d+),(\d+)\)", column_type.name):
        return int(match[1]) - int(match[2]), int(match[2])
    return {"TINYINT": 3, "SMALLINT": 5, "INTEGER": 10}.get(column_type.name, 20), 0


def get_type_family(column_type: ColumnType) -> TypeFamily:
    if column_type.name == TIMESTAMPTZ:
        return TypeFamily.TIMESTAMPTZ
    if column_type.is_integer:
        return TypeFamily.INTEGER
    if column_type.name.startswith("DECIMAL") and column_type.is_number:
        return TypeFamily.DECIMAL
    if column_type.name in ("DATE", "TIMESTAMP", "BOOLEAN"):
        return TypeFamily[column_type.name]
    return {"DOUBLE": TypeFamily.FLOAT, "VARCHAR": TypeFamily.TEXT}.get(column_type.name, TypeFamily.OPAQUE)


@dataclass(frozen=True)
class RemoteTable:
    schema: str
    name: str
    is_visible: bool
    """Whether the source resolves the unqualified `name` to this table."""
    columns: tuple[RemoteColumn, ...]
    """The declared columns. `Connector.fetch_columns` is authoritative."""
    query: str | None = None
    """The SQL of a derived table, in the source's dialect; None for a real table."""


@dataclass(frozen=True)
class SqlDialect:
    """The source's syntax for the constructs that are pushed down. Each template takes SQL in its `{}`."""

    name: str
    """The sqlglot dialect name, used for quoting."""
    text: str = "{}"
    double: str = "cast({} as double)"
    double_literal: str = "cast({} as double)"
    date: str = "cast({} as date)"
    timestamp: str = "cast({} as timestamp)"
    timestamptz: str = "cast({} as timestamptz)"
    utc_suffix: str = "+00:00"
    local_time: str = "cast({} as timestamp)"
    """Converts an instant to the source's session timezone."""
    null_safe_eq: str = "{} is not distinct from {}"
    date_part: str = "extract({part} from {})"
    calendar_functions: Mapping[type[exp.Expr], str] = field(default_factory=dict)
    """`hour` and `dayname`, for a source that scores models, which derive them from timestamps."""
    feature_functions: Mapping[str, str] = field(default_factory=dict)
    """For such a source, the other parts of derived features: `timezone`, `left`, `floor` and `integer_text`."""
    integer_sum: str = "sum({})"
    max_digits: Mapping[TypeFamily, int] = field(default_factory=dict)
    """For each family of exact numbers, the precision past which the source silently rounds a result."""
    fold_name: Callable[[str], str] | None = None
    """How the source reads an unquoted table name; None if names ignore case, as in DuckDB."""
    aggregates: Mapping[type[exp.Expr], str] = field(default_factory=dict)
    """The supported aggregates of one DOUBLE, other than count, sum, min and max."""

    def quote_name(self, *path: str) -> str:
        return ".".join(exp.to_identifier(name, quoted=True).sql(self.name) for name in path)

    def quote_string(self, value: str) -> str:
        return exp.Literal.string(value).sql(self.name)


class Connector(ABC):
    """A read-only connection that opens lazily and reopens after it is lost."""

    product: str
    dialect: SqlDialect
    timezone: str | None = None
    """The source's session timezone, if it has one and it was identified. `fetch_columns` sets it."""
    timezone_name: str | None = None
    """The source's own name for `timezone`."""

    @abstractmethod
    def list_tables(self) -> list[RemoteTable]: ...

    @abstractmethod
    def fetch_columns(self, table: RemoteTable) -> Sequence[RemoteColumn]:
        """Return the current columns of `table`."""

    def fetch_foreign_key_columns(self) -> Sequence[Sequence[Any]]:
        """Return a row for each column of each foreign key.

        A row has the schema, table and constraint, the referenced schema and table, the column's position, its name,
        and the name of the referenced column.
        """
        return ()

    def infer_column(self, column: RemoteColumn, table: RemoteTable) -> RemoteColumn:
        """Return `column` typed by its values, where its declared type is insufficient. This may scan `table`."""
        return column

    @abstractmethod
    def fetch_batches(self, query: str, types: Sequence[ColumnType]) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `query` in any form that DuckDB can cast to `types`."""

    @abstractmethod
    def cancel_query(self) -> None:
        """Cancel the running query, on the server too. This is thread-safe."""

    @abstractmethod
    def finish_statement(self) -> None:
        """Release the snapshot that one statement's queries share. This never raises."""

    @abstractmethod
    def close(self) -> None: ...

    def fetch_utc_offsets(self, unix_times: range) -> Sequence[Sequence[Any]]:
        """Return each of `unix_times` with its UTC offset in the session timezone, in seconds."""
        return ()

    def update_timezone(self, name: str) -> None:
        if name != self.timezone_name:
            self.timezone, self.timezone_name = identify_timezone(name, self.fetch_utc_offsets), name

    def include_schema(self, schema: str) -> bool:
        """Make `list_tables` include `schema`, and return whether it was omitted until now."""
        return False

    def format_grouping_table(self, table: RemoteTable, columns: Sequence[RemoteColumn]) -> str:
        """Return the SQL for `table` in a query that groups it by expressions."""
        return self.format_table(table)

    def format_table(self, table: RemoteTable) -> str:
        return f"({table.query})" if table.query else self.dialect.quote_name(*filter(None, (table.schema, table.name)))
