"""Defines the options of the frequent pattern tasks and converts them to counts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

from dmql.common.text import format_count, format_percentage
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.itemsets.search_scheduler import PatternLimitError
from dmql.logical.options import BoundOptions, Option, make_integer_parser, parse_flag, parse_number, parse_proportion
from dmql.logical.patterns import NO_LIMIT
from dmql.logical.spec import MiningSpec

DEFAULT_TOP = 100
"""The number of patterns returned when no minimum support is given."""

_FEWER_PATTERNS_HINT = "use a higher `support`, `top N` with no support, a `max_length`, or `closed` patterns"
_RESULT_BYTES_PER_PATTERN, _SEARCH_BYTES_PER_PATTERN = 200, 50


def _parse_support(name: str, value: object) -> Fraction:
    """Parse a support, rejecting ambiguous values: `support 1` could mean 1%, 100% or one basket."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool) and value >= 1:
        is_fraction = value == 1 and not isinstance(value, int)
        if not is_fraction:
            fractions = f"`support {value}%` or `support {Decimal(str(value)) / 100}` for a fraction of baskets, or "
            hint = f"write {fractions if value <= 100 else ''}`count {value}` for a number of baskets"
            raise Error(f"`support {value}` is ambiguous", hint=hint)
    return parse_proportion(name, value)


_parse_limit = make_integer_parser(1, NO_LIMIT)
SUPPORT: Option[Fraction | None] = Option("support", _parse_support, None, "the minimum support, as a fraction")
COUNT: Option[int | None] = Option("count", make_integer_parser(1), None, "the minimum support, as a count")
MAX_LENGTH = Option("max_length", _parse_limit, NO_LIMIT, "the maximum number of items in a pattern")
MAX_PATTERNS = Option("max_patterns", _parse_limit, 20_000_000, "fail if there are more patterns than this")
CLOSED = Option("closed", parse_flag, False, "only patterns with no superpattern of equal support")
MAXIMAL = Option("maximal", parse_flag, False, "only patterns with no frequent superpattern")
CONFIDENCE = Option("confidence", parse_proportion, Fraction(1, 2), "the minimum of P(consequent | antecedent)")
LIFT = Option("lift", parse_number, Fraction(0), "the minimum ratio of confidence to the consequent's support")
MAX_CONSEQUENT = Option("max_consequent", _parse_limit, NO_LIMIT, "the maximum number of items in a consequent")
NONREDUNDANT = Option("nonredundant", parse_flag, False, "drop a rule if a more general one is as confident")
SIGNIFICANCE: Option[Fraction | None] = Option(
    "significance", parse_proportion, None, "the family-wise error rate of Fisher's exact test on the rules"
)


def has_support(spec: MiningSpec) -> bool:
    return SUPPORT in spec.options or COUNT in spec.options


def set_option[T](options: BoundOptions, option: Option[T], value: T) -> BoundOptions:
    """Return `options` with `value` as the default of `option`, which still counts as not given."""
    return replace(options, values={**options.values, (option.name, None): value})


def resolve_min_count(spec: MiningSpec, total: int) -> int:
    """Return the minimum count out of `total` that satisfies both the `support` and `count` options."""
    return to_min_count(spec.options[SUPPORT], spec.options[COUNT], total)


def to_min_count(support: Fraction | None, count: int | None, total: int) -> int:
    return max(1, count or 0, math.ceil((support or 0) * total))


def compute_result_limit(spec: MiningSpec, context: Context) -> int:
    """Return the maximum number of patterns in a result."""
    return context.thread_pool.limit_by_memory(spec.options[MAX_PATTERNS], _RESULT_BYTES_PER_PATTERN)


def compute_search_limit(spec: MiningSpec, context: Context) -> int:
    """Return the maximum number of intermediate patterns that a search may hold."""
    limit = max(spec.options[MAX_PATTERNS], MAX_PATTERNS.default)
    return context.thread_pool.limit_by_memory(limit, _SEARCH_BYTES_PER_PATTERN)


@contextmanager
def translate_limit_error(
    noun: str, spec: MiningSpec, context: Context, hint: str = _FEWER_PATTERNS_HINT
) -> Iterator[None]:
    try:
        yield
    except PatternLimitError:
        limit = compute_result_limit(spec, context)
        setting = "max_patterns" if limit == spec.options[MAX_PATTERNS] else "memory_limit"
        raise Error(f"there are more than {limit:,} {noun}", spec.span, f"{hint}; or raise `{setting}`") from None


def format_support(count: int, total: int, noun: str = "basket") -> str:
    """Return text such as `736 baskets (7.48%)`, rounded down so that the percentage works as a threshold."""
    return f"{format_count(count, noun)} ({format_percent_floor(Fraction(count, total))})"


def format_percent_floor(value: Fraction) -> str:
    """Format `value` as a percentage, rounded down to three significant digits."""
    scale = 10 ** (2 - math.floor(math.log10(value)))
    return format_percentage(math.floor(value * scale) / scale)
