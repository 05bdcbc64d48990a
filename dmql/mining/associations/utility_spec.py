"""Binds `analyze sum(…)` and `with utility`, and decides whether they define the search."""

from dataclasses import dataclass, replace
from fractions import Fraction

from sqlglot import exp

from dmql.common.aggregates import is_decomposable, split_filter
from dmql.common.literals import Percentage
from dmql.common.sql import make_case
from dmql.common.text import format_percentage
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, parse_number, parse_proportion
from dmql.logical.patterns import ItemBounds, MineItemsets, MineRules, PatternSearch, TopK
from dmql.logical.spec import MiningSpec
from dmql.mining.associations import thresholds
from dmql.mining.associations.constraints import list_term_values
from dmql.mining.associations.result import CODE_COLUMNS
from dmql.mining.associations.thresholds import MAX_CONSEQUENT, MAX_LENGTH, has_support, set_option
from dmql.optimizer.pushdown_items import derive_item_bounds
from dmql.optimizer.pushdown_top_k import find_ranking_measure

STANDARD_COLUMNS = frozenset(
    {*MineItemsets.ITEM_COLUMNS, *MineRules.ITEM_COLUMNS, *MineRules.MEASURES, *CODE_COLUMNS.values()}
    | {"passes", "p_value"}
)
"""The result columns that the utility cannot be named like."""
DEFAULT_MAX_LENGTH = 3
"""Applies if the statement defines no answer. Without it, subsets of a few large baskets fill the top."""
_SYNTAX_HINT = "write `analyze sum(quantity * price) as revenue`"


@dataclass(frozen=True)
class MinUtility:
    value: Fraction
    is_share: bool
    """Whether `value` is a fraction of the total over all baskets, rather than an amount."""

    def __str__(self) -> str:
        return format_percentage(float(self.value)) if self.is_share else f"{float(self.value):.15g}"


def _parse_min_utility(name: str, raw: object) -> MinUtility:
    is_share = isinstance(raw, Percentage) or (isinstance(raw, str) and raw.endswith("%"))
    if not (value := (parse_proportion if is_share else parse_number)(name, raw)):
        raise Error(f"`{name}` must be above 0", hint=f"write a share, as in `{name} 2%`, or an amount")
    return MinUtility(value, is_share)


UTILITY: Option[MinUtility | None] = Option(
    "utility", _parse_min_utility, None, "the minimum of `analyze sum(…)`: an amount, or a percentage of the total"
)


def resolve_utility_measure(spec: MiningSpec) -> MiningSpec:
    """Return `spec` with `analyze` holding the amount of each row, under the name of the result column."""
    if not spec.analyze:
        if UTILITY in spec.options:
            raise Error("`utility` needs a measure to sum", spec.options.spans[UTILITY.name], _SYNTAX_HINT)
        return spec
    measure = spec.analyze[-1]
    function, condition = split_filter(measure.sql)
    is_sum = isinstance(function, exp.Sum) and is_decomposable(measure.sql) and measure.type.is_number
    if len(spec.analyze) > 1 or not is_sum:
        raise Error(f"`mine {spec.kind}` can analyze only one sum of numbers", measure.span, _SYNTAX_HINT)
    is_unnamed = measure.span and measure.name == " ".join(measure.span.text.split())
    if (name := UTILITY.name if is_unnamed else measure.name).lower() in STANDARD_COLUMNS:
        raise Error(f"the result has another column named `{name}`", measure.span, "choose another name after `as`")
    amount = make_case([(condition, function.this)]) if condition else function.this.copy()
    return replace(spec, analyze=(replace(measure, name=name, sql=amount),))


def build_layout_error(spec: MiningSpec) -> Error:
    hint = "it needs a row for each item, as in `of product per invoice`, and no other attributes or levels"
    return Error("`analyze` cannot attribute a row's amount to one item", spec.analyze[0].span, hint)


def bind_utility_search[N: PatternSearch](search: N, context: Context) -> N | None:
    """Return `search` as a search by utility, or None if it is by support and the utility is only a column."""
    spec, clauses = search.spec, search.spec.result_clauses
    if not spec.analyze:
        return None
    search, has_minimum = replace(search, utility=spec.analyze[0].key), UTILITY in spec.options
    is_top_by_utility = clauses.top_by and find_ranking_measure(clauses.top_by, search) == search.utility
    if not (has_minimum or is_top_by_utility or not (clauses.top_by or has_support(spec))):
        return None
    if feature := _find_unsupported_feature(search):
        if has_support(spec) and not has_minimum:
            return None
        hint = f"give a `support` and no `utility`, and filter with `such that {search.utility} >= …`"
        raise Error(f"a search by utility cannot take {feature}", spec.analyze[0].span, hint)
    if not (has_minimum or clauses.top or clauses.such_that or spec.matching or MAX_LENGTH in spec.options):
        search = replace(search, spec=replace(spec, options=set_option(spec.options, MAX_LENGTH, DEFAULT_MAX_LENGTH)))
        context.add_note(f"`max_length` defaults to {DEFAULT_MAX_LENGTH}, since there is no `top` or `utility`")
    if has_minimum and not (is_top_by_utility or (clauses.top and not (clauses.top_by or clauses.order_by))):
        return search
    if search.groups:  # The clauses apply to the rows of all groups.
        top_k = TopK(max(clauses.top or 0, thresholds.DEFAULT_TOP), search.utility)
        return search if has_minimum else replace(search, top_k=top_k)
    top_k = TopK(clauses.top or thresholds.DEFAULT_TOP, search.utility)
    return replace(search, predicate=clauses.such_that, top_k=top_k)


def _find_unsupported_feature(search: PatternSearch) -> str | None:
    options = search.spec.options
    features = {
        f"`{search.family}`": search.family != "frequent",
        "`using apriori`": search.spec.method == "apriori",
        "`nonredundant`": options[thresholds.NONREDUNDANT],
        "`significance`": thresholds.SIGNIFICANCE in options,
        "a support for each level": search.has_level_supports,
        "a consequent of several items": isinstance(search, MineRules) and count_consequent_items(search) > 1,
    }
    return next((feature for feature, is_present in features.items() if is_present), None)


def count_consequent_items(search: MineRules) -> int:
    """Return the consequent length that `max_consequent`, `matching` or `such that` asks for."""
    spec, predicate = search.spec, search.spec.result_clauses.such_that
    bounds = derive_item_bounds(search, predicate) if predicate and not search.groups else {}
    matched_count = sum(len(list_term_values(term)) for side in spec.matching[1:] for term in side)
    requested_count = spec.options[MAX_CONSEQUENT] if MAX_CONSEQUENT in spec.options else 1
    return max(bounds.get("consequent", ItemBounds()).min_length, matched_count, requested_count)
