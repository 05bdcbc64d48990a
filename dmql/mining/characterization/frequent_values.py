"""Generalizes a named attribute that has no hierarchy: its most frequent values stay, and the rest become `other`."""

from dataclasses import replace

from dmql.catalog.hierarchies import OTHER
from dmql.common.sql import sql, to_literal
from dmql.context import Context
from dmql.logical.relations import Relation
from dmql.olap.hierarchy_resolution import AttributeHierarchy
from dmql.olap.levels import Level

FREQUENT_LEVEL = "frequent values"


def is_flat_category(hierarchy: AttributeHierarchy) -> bool:
    return len(hierarchy.levels) == 1 and not hierarchy.attribute.type.is_number


def add_frequent_level(
    hierarchy: AttributeHierarchy, max_values: int, rows: Relation, context: Context
) -> AttributeHierarchy | None:
    """Add a level of `max_values` members, unless there are no more values than that. Return None for an identifier."""
    text = sql("cast($value as varchar)", value=hierarchy.attribute.value)
    query = rows.build_query(
        "select $text, count(*) over (), cast(sum(count(*)) over () as bigint) from $rows where $text is not null "
        "group by 1 order by count(*) desc, 1 limit $limit",
        text=text,
        limit=max(max_values - 1, 1),
    )
    values, distinct_counts, row_counts = (column.to_pylist() for column in context.fetch_table(query).columns)
    if not values or distinct_counts[0] <= max_values:
        return hierarchy
    if 2 * distinct_counts[0] > row_counts[0]:
        return None
    template = "case when $text in ($values) then $text when $text is not null then $other end"
    member = sql(template, text=text, values=list(map(to_literal, values)), other=OTHER)
    level = Level((FREQUENT_LEVEL,), member, labels=tuple(dict.fromkeys([*values, OTHER])))
    return replace(hierarchy, levels=(*hierarchy.levels, level))
