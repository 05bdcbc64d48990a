"""Connects to Spark through a user's session or Spark Connect, without changing the session's settings."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import ROUND_DOWN, Context
from fractions import Fraction
from functools import cached_property
from threading import Event, Thread
from typing import Any
from urllib.parse import unquote
from uuid import uuid4

import pyarrow as pa
from pyspark.errors import AnalysisException
from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.common.sql import quote_spark_string
from dmql.connectors.connector import (
    MAX_DECIMAL_PRECISION,
    TIMESTAMPTZ,
    VARIANCE_TEMPLATES,
    RemoteColumn,
    RemoteTable,
    SqlDialect,
    TypeFamily,
)
from dmql.connectors.distributed_backend import DistributedBackend, PartitionEncoder, Partitions
from dmql.connectors.server import build_missing_driver_error
from dmql.connectors.spark.partitions import SparkPartitions, encode_frame
from dmql.errors import Error

DEFAULT_MAX_ROWS = 5_000_000
_MAX_ROWS_SETTING = "spark.dmql.maxRows"
_MAX_ROWS_OPTION = re.compile(r";max_rows=([^;]*)")
_EPOCH = "timestamp_ntz '1970-01-01 00:00:00'"
_MICROSECONDS = "cast(cast(cast({0} as interval second) as decimal(25, 6)) * 1000000 as bigint)"
_DAY_TIME_INTERVAL = (
    f"concat({_MICROSECONDS} div 86400000000, ' days ', {_MICROSECONDS} % 86400000000, ' microseconds')"
)
_TYPES = {
    "byte": ("TINYINT", "{}"),
    "short": ("SMALLINT", "{}"),
    "long": ("BIGINT", "{}"),
    # The cast goes through text so that 0.1 stays 0.1.
    "float": ("DOUBLE", "cast(cast({} as string) as double)"),
    **{name: (name.upper(), "{}") for name in ("integer", "double", "boolean", "date")},
    "timestamp": (TIMESTAMPTZ, "{}"),
    "time": ("TIME", "cast({} as string)"),
    "daytimeinterval": ("INTERVAL", _DAY_TIME_INTERVAL),
    "yearmonthinterval": ("INTERVAL", "(cast(cast({} as interval month) as int) || ' months')"),
    "timestamp_ntz": ("TIMESTAMP", "{}"),
    "binary": ("BLOB", "{}"),
    **dict.fromkeys(["array", "map", "struct", "variant"], ("VARCHAR", "to_json({})")),
}
_PLACEHOLDER = (RemoteColumn("unknown", ColumnType("VARCHAR")),)
"""Replaces a table's columns until it is used, because fetching them costs one call per table."""
_MAX_REASON_LENGTH = 400
_CANCEL_INTERVAL_SECONDS = 0.2


class _SparkDialect(SqlDialect):
    def quote_string(self, value: str) -> str:
        return quote_spark_string(value)


class SparkConnector(DistributedBackend):
    product = "Spark"
    dialect = _SparkDialect(
        "spark",
        timestamp="cast({} as timestamp_ntz)",
        timestamptz="to_timestamp_ltz({})",
        local_time="cast({} as timestamp_ntz)",
        calendar_functions={exp.Hour: "hour({})", exp.Dayname: "date_format(cast({} as date), 'EEEE')"},
        feature_functions={
            # A cast to the session's local time would confuse the two instants of a repeated hour.
            "timezone": f"convert_timezone('UTC', {{}}, timestampadd(microsecond, unix_micros({{}}), {_EPOCH}))",
            "left": "left({}, {})",
            "floor": "floor({})",
            "integer_text": "cast({} as string)",
        },
        null_safe_eq="{} <=> {}",
        max_digits={TypeFamily.DECIMAL: MAX_DECIMAL_PRECISION},
        # A sum of BIGINTs would fail or overflow, whereas DuckDB widens it.
        integer_sum="sum(cast({} as decimal(20, 0)))",
        aggregates=VARIANCE_TEMPLATES,
    )

    def __init__(self, session: Any = None, url: str = "") -> None:
        """Use the user's `session`, or else open and own a session at `url`."""
        self._session, self._url = session, url
        self._tag = f"dmql-{uuid4().hex}"
        self._finished: Event | None = None
        """The completion event of the running call; None once cancellation has started."""
        self._persisted: list[Any] = []

    @contextmanager
    def _use_session(self) -> Iterator[Any]:
        """Yield the session, with this thread's jobs tagged so that `cancel_query` stops only those."""
        is_new = self._session is None
        try:
            session = self._session = self._session or _open_session(self._url)
            is_new = False
            add_tag, remove_tag, _ = _get_tag_methods(session)
            add_tag(self._tag)
            finished = self._finished = Event()
            try:
                yield session
            finally:
                self._finished = None
                finished.set()
                remove_tag(self._tag)
        except Error, MemoryError:
            raise
        # Py4J, gRPC and the JVM each have their own exceptions.
        except Exception as error:
            self.close()
            raise self._translate_error(error, is_new) from None

    def _translate_error(self, error: Exception, is_new: bool) -> Error:
        text = str(error.__cause__ if "RETRIES_EXCEEDED" in str(error) and error.__cause__ else error)
        for token in re.findall(r";token=([^;]+)", self._url):
            text = text.replace(token, "***").replace(unquote(token), "***")
        if missing := re.search(r"No module named '(dmql|numba|numpy|pyarrow)\b", text):
            advice = "install this version of dmql in the executors' Python, which PYSPARK_PYTHON names"
            return Error(f"Spark's executors cannot import `{missing[1]}`", hint=advice)
        details = re.search(r'details = "(.*)"', text)
        reason = details[1] if details else re.split(r"SQLSTATE:|\n\s*(?:at |JVM stacktrace)", text)[0]
        reason = " ".join(reason.split())
        reason = reason if len(reason) <= _MAX_REASON_LENGTH else f"…{reason[-_MAX_REASON_LENGTH:]}"
        if is_new:
            return Error(f"cannot connect to Spark: {reason}")
        hint = "if the connection was lost, run the statement again: it reconnects" if self._url else None
        return Error(f"Spark failed: {reason}", hint=hint)

    def _collect_frame(self, build_frame: Callable[[Any], Any]) -> pa.Table:
        with self._use_session() as session:
            return build_frame(session).toArrow()

    # Tables

    def list_tables(self) -> list[RemoteTable]:
        """List the tables. Temporary views have no schema and take precedence, as they do in Spark."""
        with self._use_session() as session:
            current = session.catalog.currentDatabase()
            tables: dict[tuple[str, str], bool] = {}
            for schema in ["global_temp", *(row[0] for row in session.sql("show databases").collect())]:
                with suppress(AnalysisException):
                    for namespace, name, _ in session.sql(f"show tables in {schema}").collect():
                        tables[namespace, name] = namespace in ("", current)
        tables |= {(current, name): False for schema, name in tables if schema == current and ("", name) in tables}
        return [
            RemoteTable(schema, name, is_visible, self._describe_table(schema, name) if is_visible else _PLACEHOLDER)
            for (schema, name), is_visible in sorted(tables.items())
        ]

    def fetch_utc_offsets(self, unix_times: range) -> Sequence[Sequence[Any]]:
        local_time = "cast(timestamp_seconds(id) as timestamp_ntz)"
        offset = f"timestampdiff(second, {_EPOCH}, {local_time}) - id"
        query = f"select id, {offset} from range({unix_times.start}, {unix_times.stop}, {unix_times.step}, 1)"
        with self._use_session() as session:
            return list(session.sql(query).collect())

    def _describe_table(self, schema: str, name: str) -> tuple[RemoteColumn, ...]:
        """Return the columns, or a placeholder on failure so that a broken view does not hide other tables."""
        with self._use_session() as session, suppress(AnalysisException):
            return _map_columns(session.table(self.format_table(RemoteTable(schema, name, True, ())))) or _PLACEHOLDER
        return _PLACEHOLDER

    def fetch_columns(self, table: RemoteTable) -> Sequence[RemoteColumn]:
        name = self.format_table(table)
        # The session's owner may change its timezone between statements.
        with self._use_session() as session:
            timezone_name = session.conf.get("spark.sql.session.timeZone")
        self.update_timezone(timezone_name)
        with self._use_session() as session:
            return _map_columns(session.table(name)) if session.catalog.tableExists(name) else ()

    # Rows

    @property
    def max_rows(self) -> int:
        option = _MAX_ROWS_OPTION.search(self._url)
        with self._use_session() as session:
            text = option[1] if option else session.conf.get(_MAX_ROWS_SETTING, str(DEFAULT_MAX_ROWS))
        if not text.isdecimal() or not 0 < int(text) < 2**31 - 1:
            raise Error(f"`{'max_rows' if option else _MAX_ROWS_SETTING}` must be a number of rows, not `{text}`")
        return int(text)

    def count_rows(self, query: str) -> int:
        with self._use_session() as session:
            return int(session.sql(query).count())

    def build_limit_error(self, row_count: int) -> Error:
        max_rows = self.max_rows
        return self._build_limit_error(f"{row_count:,} rows", max_rows, Fraction(max_rows, row_count))

    def _build_limit_error(self, rows: str, max_rows: int, fraction: Fraction) -> Error:
        # Suggest a round percentage, with a 10% margin for sampling variance.
        percent = Context(1, ROUND_DOWN).divide(90 * fraction.numerator, fraction.denominator)
        setting = "add `;max_rows=N` to the URL" if self._url else f"set {_MAX_ROWS_SETTING} in the session"
        hint = f"mine `with sample {percent:f}%`, or filter with `where`; to raise the limit, {setting}"
        return Error(f"this would collect {rows} from Spark, over the limit of {max_rows:,}", hint=hint)

    def fetch_batches(self, query: str, types: Sequence[ColumnType]) -> Iterator[pa.RecordBatch]:
        max_rows = self.max_rows
        rows = self._collect_frame(lambda session: session.sql(query).limit(max_rows + 1))
        if rows.num_rows > max_rows:
            raise self._build_limit_error("too many rows or groups", max_rows, Fraction(1, 9))
        yield from rows.combine_chunks().to_batches()

    def build_hash_query(self, query: str, names: Sequence[str], keys: Sequence[str], seed: int) -> str:
        # The hash skips NULLs, and duplicate rows must be sampled independently.
        hashed = [f"{name}, {name} is null" for name in keys or names]
        hashed += [] if keys else [f"row_number() over (partition by {', '.join(names)} order by 1)"]
        return f"select *, xxhash64({seed}, {', '.join(hashed)}) as row_hash from ({query}) as population"

    def build_sample_query(
        self, query: str, names: Sequence[str], keys: Sequence[str], fraction: Fraction, seed: int
    ) -> str:
        """Sample by hashing values, as local sampling does, so every query of a statement sees the same rows."""
        limit = min(int(fraction * 2**64), 2**64 - 1) - 2**63
        hash_query = self.build_hash_query(query, names, keys, seed)
        return f"select {', '.join(names)} from ({hash_query}) as hashed where row_hash <= {limit}"

    def build_unnest_query(self, query: str, name: str) -> str:
        return f"select explode(c1) as {self.dialect.quote_name(name)} from ({query}) as lists"

    # Executors

    @cached_property
    def core_count(self) -> int:
        """Spark splits a range into one partition per core. Spark Connect exposes the count in no other way."""
        return self.count_rows("select distinct spark_partition_id() from range(100000)")

    def encode_partitions(
        self, query: str, keys: Sequence[str], row_count: int, encoder: PartitionEncoder
    ) -> Partitions:
        cores = self.core_count
        frame = self._persist_frame(lambda session: encode_frame(session.sql(query), keys, row_count, cores, encoder))
        return SparkPartitions(frame, cores, self._collect_frame, self._persist_frame)

    def _persist_frame(self, build_frame: Callable[[Any], Any]) -> Any:
        with self._use_session() as session:
            self._persisted.append(frame := build_frame(session).persist())
        return frame

    def cancel_query(self) -> None:
        finished, session, self._finished = self._finished, self._session, None

        def retry_cancel(finished: Event) -> None:
            """Cancel repeatedly, because Spark may still be planning and one query is often several jobs."""
            with suppress(Exception):
                while not finished.is_set():
                    _get_tag_methods(session)[2](self._tag)
                    finished.wait(_CANCEL_INTERVAL_SECONDS)

        if finished:
            Thread(target=retry_cancel, args=[finished], name="dmql cancel", daemon=True).start()

    def finish_statement(self) -> None:
        while self._persisted:
            with suppress(Exception):
                self._persisted.pop().unpersist()

    def close(self) -> None:
        self.finish_statement()
        if self._url and self._session is not None:
            session, self._session = self._session, None
            _release_session(session)


def _get_tag_methods(session: Any) -> tuple[Callable[[str], Any], ...]:
    """Return the add, remove and cancel methods. Classic session tags cancel only from their own thread."""
    if context := vars(session).get("_sc"):
        return context.addJobTag, context.removeJobTag, context.cancelJobsWithTag
    return session.addTag, session.removeTag, session.interruptTag


def _open_session(url: str) -> Any:
    """Open a session without the builder, which would make it the process's default session."""
    try:
        from pyspark.sql.connect.client.retries import DefaultPolicy
        from pyspark.sql.connect.session import SparkSession
    except ImportError:
        raise build_missing_driver_error("pyspark[connect]", "spark") from None
    url = _MAX_ROWS_OPTION.sub("", f"sc{url[2:]}")
    session = SparkSession(url)
    # By default the client retries an unreachable server for ten minutes.
    session.client.set_retry_policies([DefaultPolicy(max_retries=3)])
    try:
        session.conf.get(_MAX_ROWS_SETTING, None)
    except BaseException:
        _release_session(session)
        raise
    return session


def _release_session(session: Any) -> None:
    """Close `session` without `stop`, which would clear process-wide state that a user's session may need."""
    session.client.set_retry_policies([])
    with suppress(Exception):
        session.client.release_session()
    with suppress(Exception):
        session.client.close()


def _map_columns(frame: Any) -> tuple[RemoteColumn, ...]:
    columns = []
    for field in frame.schema.fields:
        type_name, template = _map_type(field.dataType)
        # Spark pads a CHAR, and any literal compared with it, but reports its type only in the metadata.
        if field.metadata.get("__CHAR_VARCHAR_TYPE_STRING", field.dataType.typeName()).startswith("char"):
            type_name, template = "VARCHAR", "(rtrim({}) collate UTF8_BINARY)"
        if field.dataType.typeName() == "array":
            element_type, element = _map_type(field.dataType.elementType)
            template = "{}" if element == "{}" else f"transform({{}}, element -> {element.format('element')})"
            type_name = f"{element_type}[]"
        columns.append(RemoteColumn(field.name, ColumnType(type_name), template))
    return tuple(columns)


def _map_type(spark_type: Any) -> tuple[str, str]:
    """Return the DuckDB type name for `spark_type` and the SQL template that reads it."""
    if spark_type.typeName() == "decimal":
        return f"DECIMAL({spark_type.precision},{spark_type.scale})", "{}"
    if spark_type.typeName() == "string":
        return "VARCHAR", "{}" if spark_type.isUTF8BinaryCollation() else "({} collate UTF8_BINARY)"
    return _TYPES.get(spark_type.typeName(), ("VARCHAR", "cast({} as string)"))
