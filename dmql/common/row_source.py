"""Describes the source rows that each row of a result stands for, as data that `drill through` turns into a query.

A named result stores these types as JSON, so their tags and fields are part of the workspace format.
"""

from collections.abc import Iterator

from msgspec import Struct, structs

from dmql.common.sql import Expression

FILE_PATH_KEY = "file_path"
"""The key, in the `meta` of a scratch table's identifier, of the file that the table was read from."""


class KeySelector(Struct, frozen=True, tag="key"):
    """Selects the rows in which `value` equals the result's `column`. NULL equals NULL."""

    column: str
    value: Expression


class ConditionSelector(Struct, frozen=True, tag="condition"):
    """Selects the rows that satisfy the SQL condition in the result's `column`."""

    column: str
    operands: dict[str, Expression] = {}
    """The value that each attribute name in the condition stands for. Other names are columns."""
    exact_times: dict[str, dict[str, str]] = {}
    """By attribute name, the exact value of each timestamp that the condition rounds to the second."""


class PeriodSelector(Struct, frozen=True, tag="period"):
    """Selects the rows whose `time` is in the period that the result's `column` labels."""

    column: str
    time: Expression
    months: int
    seconds: int
    """A period lasts `months` or, if that is 0, `seconds`."""
    offset: int
    """From the start that the label denotes to the first instant of the period, in the same unit."""
    is_absolute: bool
    """Whether the periods divide elapsed time instead of local time."""


class ItemValue(Struct, frozen=True):
    """Each item is `prefix` followed by `value`, or by an element of it."""

    value: Expression
    prefix: str = ""
    is_list: bool = False


class SequenceOrder(Struct, frozen=True):
    """The order of a sequence's events, and the limits on a match. A duration is in seconds if times are temporal."""

    time: Expression | None
    """If None, each row is a sequence, ordered as its list is."""
    min_distance: int = 1
    max_distance: int | None = None
    """These bound the number of events from one matched event to the next."""
    min_gap: float | None = None
    max_gap: float | None = None
    max_span: float | None = None


class PatternSelector(Struct, frozen=True, tag="pattern"):
    """Selects all rows of the baskets that hold the items in the result's `columns`."""

    columns: tuple[str, ...]
    keys: tuple[Expression, ...]
    """If there are none, each row is a basket."""
    items: tuple[ItemValue, ...]
    order: SequenceOrder | None = None
    """Set if the pattern is a sequence."""


type Selector = KeySelector | ConditionSelector | PeriodSelector | PatternSelector


class RecordedMeasure(Struct, frozen=True):
    """An aggregate of the selected rows that equals the sum of the result's `columns`, unless the source changed."""

    columns: tuple[str, ...] = ("count",)
    aggregate: Expression | None = None
    """If None, the number of rows, or of baskets for a pattern."""


class RowSource(Struct, frozen=True):
    """A result row stands for the rows of the query `rows` that pass all `selectors`."""

    rows: Expression
    selectors: tuple[Selector, ...]
    measures: tuple[RecordedMeasure, ...] = (RecordedMeasure(),)
    member_table: str | None = None
    """A side table to select from, if no condition can: it has all of `rows`, and a last column for the selector."""
    is_single_row: bool = False
    """Whether a result row is one source row, even if that has duplicates."""
    note: str = ""
    timezone: str | None = None
    """The session timezone of the statement that made the result."""


def iter_instances[T](root: object, target_type: type[T]) -> Iterator[T]:
    """Yield each instance of `target_type` within the structs, tuples and dictionaries of `root`."""
    pending = [root]
    for value in pending:
        if isinstance(value, target_type):
            yield value
        elif isinstance(value, Struct):
            pending += structs.astuple(value)
        elif isinstance(value, tuple | list | dict):
            pending += value.values() if isinstance(value, dict) else value
