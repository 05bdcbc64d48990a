"""Holds the amounts of `analyze sum(…)` as fixed-point integers, whose sums do not depend on their order."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Int64s
from dmql.common.arrays import to_arrow, to_floats
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.itemsets.basket_amounts import Postings, build_postings
from dmql.kernels.itemsets.baskets import Baskets
from dmql.logical.relations import Attribute

_MAX_TOTAL = 2**52
_MAX_DIGITS = 300


@dataclass(frozen=True)
class BasketUtility:
    name: str
    baskets: Baskets
    amounts: Int64s
    """The amount of each of `baskets.items`, multiplied by `scale`."""
    total: int
    """The scaled total of all baskets, including the rows with no item or an excluded one."""
    scale: Fraction
    is_integer: bool

    @cached_property
    def postings(self) -> Postings:
        return build_postings(self.baskets, self.amounts)

    @property
    def formats(self) -> dict[str, str]:
        if self.is_integer:
            return {self.name: ","}
        return {self.name: ",.2f"} if 1 <= abs(self.total) / self.scale < _MAX_TOTAL else {}

    def build_column(self, utilities: Int64s) -> pa.Array:
        return to_arrow(utilities // int(self.scale) if self.is_integer else utilities / float(self.scale))

    def format_amount(self, utility: int) -> str:
        return format(self.build_column(np.array([utility]))[0].as_py(), self.formats.get(self.name, "g"))


def to_fixed_point(column: pa.ChunkedArray, measure: Attribute, context: Context) -> tuple[Int64s, Fraction]:
    """Return the amounts times the highest power of ten that keeps every sum exact as a float, and that power."""
    values = to_floats(column)
    if missing_count := int(np.count_nonzero(is_missing := ~np.isfinite(values))):
        context.add_note(f"{measure.name} is NULL or not finite in {format_count(missing_count, 'row')}, which add 0")
        values[is_missing] = 0
    with np.errstate(over="ignore"):
        magnitude = float(np.abs(values).sum())
    if math.isinf(magnitude):
        raise Error(
            f"the total of `{measure.name}` overflows a float", measure.span, "divide the amounts by a constant"
        )
    scale = Fraction(10) ** min(math.floor(math.log10(_MAX_TOTAL) - math.log10(magnitude or 1)), _MAX_DIGITS)
    return np.rint(values * float(scale)).astype(np.int64), scale
