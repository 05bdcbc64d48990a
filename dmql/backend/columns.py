"""Defines a column's name and type as DuckDB reports them."""

from dataclasses import dataclass

_SIGNED_TYPES = frozenset({"TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT"})


@dataclass(frozen=True)
class ColumnType:
    name: str

    @property
    def is_list(self) -> bool:
        return self.name.endswith("]")

    @property
    def is_nested(self) -> bool:
        return self.is_list or self.name.startswith(("STRUCT", "MAP", "UNION", "TUPLE", "VARIANT", "BLOB"))

    @property
    def is_integer(self) -> bool:
        return self.name.removeprefix("U") in _SIGNED_TYPES

    @property
    def is_float(self) -> bool:
        return self.name in ("FLOAT", "DOUBLE")

    @property
    def is_number(self) -> bool:
        return self.is_integer or self.is_float or (self.name.startswith("DECIMAL") and not self.is_list)

    @property
    def is_date(self) -> bool:
        """True for DATE and for every TIMESTAMP type."""
        return self.name.startswith(("DATE", "TIMESTAMP")) and not self.is_list

    @property
    def is_text(self) -> bool:
        return self.name == "VARCHAR" or (self.name.startswith("ENUM") and not self.is_list)

    @property
    def is_boolean(self) -> bool:
        return self.name == "BOOLEAN"


TERM_LIST = ColumnType("TERM[]")
"""Marks a feature that dmql derived with `terms()`. DuckDB has no such type, so no column of a source has it."""


@dataclass(frozen=True)
class Column:
    name: str
    type: ColumnType
