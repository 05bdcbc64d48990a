"""Defines the bins of a numeric attribute, their labels and their SQL."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_EVEN, Decimal
from itertools import pairwise, product

from sqlglot import exp

from dmql.common.sql import Expression, SqlValue, copy_tree, sql, to_literal
from dmql.logical.relations import Attribute

_MAX_FIXED_POINT_EXPONENT = 15


@dataclass(frozen=True)
class CutPoint:
    literal: Expression
    is_after: bool = False
    """Whether a value equal to `literal` belongs to the lower bin."""

    @classmethod
    def from_decimal(cls, value: Decimal, is_after: bool) -> CutPoint:
        text = format(value, "e" if abs(value.adjusted()) > _MAX_FIXED_POINT_EXPONENT else "f")
        return cls(exp.Literal(this=text, is_string=False), is_after)


@dataclass(frozen=True)
class Bins:
    """Each bin includes its lower edge and excludes its upper edge; the last bin includes both."""

    edges: tuple[Decimal, ...]
    mode: Decimal | None = None
    """A frequent value that gets a bin of its own."""
    is_scientific: bool = False
    """Whether round edges of extreme magnitude are written with an exponent."""

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(label for label, _, _ in self._iter_bins())

    @property
    def cuts(self) -> list[CutPoint]:
        bounds = list(self._iter_bins())[:-1]
        return [CutPoint(exp.Literal.number(self._format_edge(bound)), is_after) for _, bound, is_after in bounds]

    def count_nonempty(self, sorted_values: Sequence[Decimal]) -> int:
        bounds = list(self._iter_bins())[:-1]
        offsets = {(bisect_right if is_after else bisect_left)(sorted_values, bound) for _, bound, is_after in bounds}
        return len((offsets | {len(sorted_values)}) - {0})

    def _iter_bins(self) -> Iterator[tuple[str, Decimal, bool]]:
        """Yield each bin's label, its upper bound, and whether it includes that bound."""
        mode = self.mode
        for low, high in pairwise(self.edges):
            start = self._format_edge(low)
            if mode is not None and low <= mode and (mode < high or high == self.edges[-1]):
                if low < mode:
                    yield f"{start}..<{self._format_edge(mode)}", mode, False
                yield self._format_edge(mode), mode, True
                start = f"{self._format_edge(mode)}<"
                if mode == high:
                    return
            yield start if low == high else f"{start}..{self._format_edge(high)}", high, False

    def _format_edge(self, edge: Decimal) -> str:
        edge = edge.normalize()
        is_extreme = abs(edge.adjusted()) > _MAX_FIXED_POINT_EXPONENT and len(edge.as_tuple().digits) < 10
        return f"{edge:e}" if self.is_scientific and is_extreme else f"{edge + 0:f}"


def build_bin_case(
    attribute: Attribute, cuts: Sequence[CutPoint], outputs: Sequence[SqlValue] = (), value: Expression | None = None
) -> Expression:
    """Return SQL for the element of `outputs` for each row's bin, or for the bin index if `outputs` is empty.

    `value` replaces `attribute` in the comparisons. The first and the last bin are unbounded.
    """
    value = value or attribute.sql
    operand = value if isinstance(value, exp.Column | exp.Case | exp.Cast) else exp.paren(value)
    *results, last = map(to_literal, outputs or range(len(cuts) + 1))
    branches = [exp.If(this=build_missing_predicate(attribute), true=exp.null())]
    for cut, result in zip(cuts, results, strict=True):  # SQL templates are too slow for this many branches.
        test = (exp.LTE if cut.is_after else exp.LT)(this=copy_tree(operand), expression=copy_tree(cut.literal))
        branches.append(exp.If(this=test, true=result))
    return exp.Case(ifs=branches, default=last)


def build_missing_predicate(attribute: Attribute) -> Expression:
    """Test whether `attribute.value` is NULL. Later CASE branches can use the faster raw attribute."""
    return sql("$x is null or not isfinite($x)" if attribute.type.is_float else "$x is null", x=attribute.sql)


def find_roundest_number(
    target: Decimal,
    exponents: range,
    is_allowed: Callable[[Decimal], bool],
    *,
    half_units: bool = False,
    roundings: Sequence[str] = (ROUND_HALF_EVEN,),
    default: Decimal | None = None,
) -> Decimal:
    """Round `target` to the first power of ten in `exponents` that gives an allowed number.

    With `half_units`, each power is followed by its half. If none is allowed, return `default`, else `target`.
    """
    for exponent, divisor, rounding in product(exponents, (1, 2) if half_units else (1,), roundings):
        if is_allowed(rounded := round_to_unit(target, Decimal(1).scaleb(exponent) / divisor, rounding)):
            return rounded
    return target if default is None else default


def round_to_unit(value: Decimal, unit: Decimal, rounding: str) -> Decimal:
    return (value / unit).to_integral_value(rounding) * unit
