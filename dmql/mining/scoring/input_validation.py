"""Checks the rows to score for missing values and unseen categories."""

from collections.abc import Mapping, Sequence

import numpy as np
from sqlglot import exp

from dmql.common.sql import sql, to_literal
from dmql.common.text import format_count
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.mining.scoring.query_builder import Label, quote_label
from dmql.mining.scoring.sql_dialects import build_value_sql
from dmql.preprocessing.encoding import count_categories, format_categories
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature
from dmql.preprocessing.transform import derive_scan


def validate_inputs(
    attributes: Sequence[Attribute], categories: Mapping[str, Sequence[str]], rows: Relation, context: Context
) -> set[str]:
    """Add notes on missing and unseen values, and return the names of the attributes that are never NULL."""
    values = {attribute.name: build_value_sql(attribute) for attribute in attributes}
    arrays = {name: exp.Array(expressions=list(map(to_literal, seen))) for name, seen in categories.items()}
    is_unseen = {name: sql("not list_contains($seen, $x)", seen=seen, x=values[name]) for name, seen in arrays.items()}
    # Other databases cannot convert a date to a number, so they would transfer every distinct date.
    counts = [
        sql("count(*) - count(case when isfinite($date) then 1 end)", date=attribute.sql)
        if attribute.type.is_date
        else sql("count(*) - count($value)", value=values[attribute.name])
        for attribute in attributes
    ]
    counts += [sql("count(case when $test then 1 end)", test=test) for test in is_unseen.values()]
    totals = context.fetch_row(rows.build_select(*counts)) if counts else ()
    missing = dict(zip(values, totals, strict=False))
    for (name, test), count in zip(is_unseen.items(), totals[len(values) :], strict=True):
        if count:
            template = "select $value from $rows where $test group by 1 order by count(*) desc, 1 limit 6"
            unseen = context.fetch_rows(rows.build_query(template, value=values[name], test=test))
            _report_unseen_values(name, count, [value for (value,) in unseen], context)
    _report_missing_values(missing, context)
    return {name for name, count in missing.items() if not count}


def validate_features(features: Sequence[Feature], categories: Mapping[str, Sequence[str]], context: Context) -> None:
    """Add the notes of `validate_inputs` for rows that are in memory."""
    for feature in features:
        if isinstance(feature, CategoricalFeature) and (name := feature.attribute.name) in categories:
            texts, seen = format_categories(feature), set(categories[name])
            if unseen := [code for code, text in enumerate(texts) if text not in seen]:
                counts = count_categories(feature)
                most_frequent = [texts[code] for code in sorted(unseen, key=lambda code: -counts[code])[:6]]
                _report_unseen_values(name, int(counts[unseen].sum()), most_frequent, context)
    missing = {feature.attribute.name: int(np.count_nonzero(feature.compute_missing_mask())) for feature in features}
    _report_missing_values(missing, context)


def _report_unseen_values(name: str, count: int, most_frequent: Sequence[str], context: Context) -> None:
    rows, values = format_count(count, "row"), format_label_list(most_frequent, 5)
    note = f"{name} has values unseen in training, in {rows}: {values}; they are ignored as evidence"
    context.add_column_note(f"{name} in {rows}", note, "values unseen in training are ignored as evidence")


def _report_missing_values(counts: Mapping[str, int], context: Context) -> None:
    if entries := [f"{name} in {format_count(count, 'row')}" for name, count in counts.items() if count]:
        context.add_note(f"scored with missing values: {', '.join(entries)}")


def is_random(rows: Relation) -> bool:
    return rows.to_query().find(exp.TableSample, exp.Rand) is not None


def materialize_random_rows(rows: Relation, context: Context) -> Relation:
    """Materialize `rows` if its query is random, since a model reads the rows several times."""
    if not is_random(rows):
        return rows
    table = context.database.create_temp_table(rows.to_query(), context.parameters)
    return derive_scan(rows, sql("select * from $table", table=table), rows.attributes)


def format_label_list(labels: Sequence[Label], limit: int = 20) -> str:
    return ", ".join(map(quote_label, labels[:limit])) + (", …" if len(labels) > limit else "")
