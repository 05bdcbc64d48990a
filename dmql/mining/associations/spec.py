"""Binds `mine itemsets` and `mine associations` to their logical nodes."""

from dataclasses import replace

from sqlglot import exp

from dmql.common.text import format_count, format_percentage
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.patterns import ItemBounds, MineItemsets, MineRules, PatternFamily, PatternSearch, TopK
from dmql.logical.spec import MiningSpec, ResultClauses
from dmql.mining.associations import thresholds
from dmql.mining.associations.input_layout import resolve_basket_layout, resolve_groups, unnest_generalized_items
from dmql.mining.associations.thresholds import CONFIDENCE, MAX_CONSEQUENT, SIGNIFICANCE, has_support
from dmql.mining.associations.utility_spec import (
    bind_utility_search,
    build_layout_error,
    count_consequent_items,
    resolve_utility_measure,
)
from dmql.optimizer.pushdown_top_k import find_ranking_measure


def bind_itemsets(spec: MiningSpec, context: Context) -> MineItemsets:
    if len(spec.matching) == 2:
        hint = "write one side, as in `matching 'milk' ^ *`, or `mine associations`"
        raise Error("an itemset has no `=>`", spec.clauses["matching"], hint)
    family = resolve_family(spec)
    search = replace(_bind_basket_search(MineItemsets, spec, context), family=family)
    if by_utility := bind_utility_search(search, context):
        return by_utility
    if family != "frequent" and spec.across_levels:
        _require_support(spec, f"`{family}` across levels", family)
        search = replace(search, is_exhaustive=True)
    if has_support(spec):
        return search
    search, count = bind_top_k(search, ("count", "support"))
    report_top_k(search, format_count(count, "most frequent itemset"), context)
    return search


def bind_rules(spec: MiningSpec, context: Context) -> MineRules:
    options, search = spec.options, _bind_basket_search(MineRules, spec, context)
    if has_support(spec) and CONFIDENCE not in options:
        context.add_note(f"minimum confidence defaults to {format_percentage(float(options[CONFIDENCE]))}")
    if by_utility := bind_utility_search(search, context):
        return by_utility
    if SIGNIFICANCE in options:
        _require_support(spec, "`significance`", "significance")
        search = replace(search, is_exhaustive=True)
    if not has_support(spec):
        return _bind_top_k_rules(search, context)
    bounds = {"consequent": ItemBounds(max_length=options[MAX_CONSEQUENT])} if MAX_CONSEQUENT in options else {}
    return replace(search, item_bounds=bounds)


def _bind_top_k_rules(search: MineRules, context: Context) -> MineRules:
    spec, (search, count) = search.spec, bind_top_k(search, ("leverage",))
    if count_consequent_items(search) > 1:
        _require_support(spec, "a consequent of several items", "max_consequent")
    rules = format_count(count, "nonredundant rule")
    report_top_k(search, f"{rules} with the highest leverage and a one-item consequent", context)
    return replace(search, item_bounds={"consequent": ItemBounds(max_length=1)})


def _bind_basket_search[N: PatternSearch](node_type: type[N], spec: MiningSpec, context: Context) -> N:
    if spec.method == "apriori":
        _require_support(spec, "`using apriori`", "using")
    spec, rows, predicate = resolve_utility_measure(resolve_groups(spec)), spec.rows, spec.result_clauses.such_that
    layout = resolve_basket_layout(spec, context)
    if spec.analyze and (not layout.item or layout.item.type.is_list):
        raise build_layout_error(spec)
    spec, layout = unnest_generalized_items(spec, layout, context)
    names = [placeholder.name for placeholder in predicate.sql.find_all(exp.Placeholder)] if predicate else []
    return node_type(
        rows,
        spec,
        layout=layout,
        groups=spec.group_by,
        excluding=spec.excluding,
        matching=" ".join(spec.clauses["matching"].text[len("matching") :].split()) if spec.matching else "",
        has_level_supports=bool(spec.options.levels),
        is_exhaustive=spec.method == "apriori",
        parameters={name: context.get_parameter(name, spec.span) for name in names},
    )


def resolve_family(spec: MiningSpec) -> PatternFamily:
    if spec.options[thresholds.MAXIMAL]:
        _require_support(spec, "`maximal`", "maximal")
        return "maximal"
    return "closed" if spec.options[thresholds.CLOSED] else "frequent"


def bind_top_k[N: PatternSearch](search: N, measures: tuple[str, ...]) -> tuple[N, int]:
    """Define the answer of a search with no minimum support: the top N by `measures` that satisfy `such that`."""
    clauses = search.spec.result_clauses
    if search.groups:  # The clauses apply to the rows of all groups, and may read `passes` and `p_value`.
        clauses = ResultClauses(top=max(clauses.top or 0, thresholds.DEFAULT_TOP))
    if clauses.top_by and find_ranking_measure(clauses.top_by, search) not in measures:
        _require_support(search.spec, f"`top N by {clauses.top_by.span.text}`", "top")
    top_k = TopK(clauses.top or thresholds.DEFAULT_TOP, measures[0])
    return replace(search, predicate=clauses.such_that, top_k=top_k, raises_support=True), top_k.count


def report_top_k(search: PatternSearch, patterns: str, context: Context) -> None:
    context.add_note(f"no minimum support given, so {'in each group ' if search.groups else ''}the {patterns}")


def _require_support(spec: MiningSpec, feature: str, clause: str) -> None:
    if not has_support(spec):
        span = spec.clauses.get(clause) or spec.options.spans.get(clause) or spec.span
        raise Error(f"{feature} needs a minimum support", span, "add `with support 1%` or `with count 20`")
