"""Declares the `mine itemsets` and `mine associations` tasks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_numpy
from dmql.common.text import format_count
from dmql.logical.patterns import MineItemsets, MineRules
from dmql.mining.associations import thresholds
from dmql.mining.associations.charts import ITEMSET_CHARTS, RULE_CHARTS
from dmql.mining.associations.operators import plan_itemsets, plan_rules
from dmql.mining.associations.result import format_rules
from dmql.mining.associations.rule_export import RULE_FORMAT, build_rule_query, restore_rules
from dmql.mining.associations.rule_scoring import plan_rule_scoring
from dmql.mining.associations.shared_items import SHARED_ITEMS_VIEW, abbreviate_shared_items
from dmql.mining.associations.spec import bind_itemsets, bind_rules
from dmql.mining.associations.thresholds import CONFIDENCE, LIFT, MAX_CONSEQUENT, NONREDUNDANT, SIGNIFICANCE
from dmql.mining.associations.utility_spec import UTILITY
from dmql.task import ModelFormat, Task

_MIN_RELIABLE_COUNT = 10
_SUPPORT_OPTIONS = (replace(thresholds.SUPPORT, per_level=True), replace(thresholds.COUNT, per_level=True))
_OPTIONS = (*_SUPPORT_OPTIONS, UTILITY, thresholds.MAX_LENGTH, thresholds.MAX_PATTERNS)
_CLAUSES = frozenset(
    {"of", "per", "per row", "group by", "in relevance to", "generalize", "across levels", "matching", "excluding"}
) | {"analyze"}
_METHODS = {"eclat": (), "apriori": ()}


def _warn_about_low_counts(rules: pa.Table) -> Iterator[str]:
    rules = rules.filter(rules["passes"]) if "passes" in rules.column_names else rules
    if rare_count := int(np.count_nonzero(to_numpy(rules["count"]) < _MIN_RELIABLE_COUNT)):
        rare_rules = format_count(rare_count, "rule has", "rules have")
        yield f"{rare_rules} a support count under {_MIN_RELIABLE_COUNT}, and may be due to chance"


ITEMSETS_TASK = Task(
    "itemsets",
    summary="frequent itemsets: items that often occur in one basket",
    example="mine itemsets from sales with support 8%",
    measures=MineItemsets.MEASURES,
    list_columns=MineItemsets.ITEM_COLUMNS,
    extra_examples=(
        "mine itemsets from sales of item per order_id with count 100 maximal",
        "mine itemsets from sales analyze sum(quantity * price) as revenue top 5 by revenue",
    ),
    bind=bind_itemsets,
    plan=plan_itemsets,
    clauses=_CLAUSES,
    task_options=(*_OPTIONS, thresholds.CLOSED, thresholds.MAXIMAL),
    methods=_METHODS,
    has_measure_list=True,
    views={SHARED_ITEMS_VIEW: abbreviate_shared_items},
    charts=ITEMSET_CHARTS,
)
ASSOCIATIONS_TASK = Task(
    "associations",
    summary="association rules, for market basket analysis",
    example="mine associations from sales with support 5% confidence 60%",
    measures=MineRules.MEASURES,
    list_columns=MineRules.ITEM_COLUMNS,
    extra_examples=(
        "mine associations from sales matching * => 'pasta' with support 2% top 5",
        "mine associations from sales generalize item to category top 5",
    ),
    bind=bind_rules,
    plan=plan_rules,
    clauses=_CLAUSES,
    task_options=(*_OPTIONS, CONFIDENCE, LIFT, MAX_CONSEQUENT, NONREDUNDANT, SIGNIFICANCE),
    methods=_METHODS,
    has_measure_list=True,
    build_notes=_warn_about_low_counts,
    score=plan_rule_scoring,
    is_top_per_basket=True,
    model_format=ModelFormat(restore_rules, build_rule_query, RULE_FORMAT.serialize),
    views={"rules": format_rules, SHARED_ITEMS_VIEW: abbreviate_shared_items},
    charts=RULE_CHARTS,
)
