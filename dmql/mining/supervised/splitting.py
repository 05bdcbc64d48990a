"""Splits rows into training and test sets, by their values, target and seed; never by the features or the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from dmql.common.array_types import Int64s
from dmql.common.arrays import encode_column, to_arrow, to_numpy
from dmql.common.sql import Expression, sql, to_column, with_alias
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import BoundOptions
from dmql.logical.relations import Attribute, Relation, Where
from dmql.logical.spec import SEED, MiningSpec
from dmql.mining.supervised import fold_assignment
from dmql.mining.supervised.array_folds import ArrayFolds, can_index_rows
from dmql.mining.supervised.estimator import TrainingData, build_label_sql
from dmql.mining.supervised.fold_assignment import count_groups, encode_groups
from dmql.mining.supervised.inner_folds import GROUP, TIME_RANK
from dmql.mining.supervised.model import AnyModel
from dmql.mining.supervised.spec import FOLDS, HOLDOUT
from dmql.physical.operators import Operator
from dmql.preprocessing.input_schema import bind_input_schema, build_input_schema
from dmql.preprocessing.lineage import PreparationLineage
from dmql.preprocessing.transform import derive_scan
from dmql.statistics.column_profiles import is_identifier_name

_MIN_HOLDOUT_GROUPS = 100
_MAX_DOMAIN_VALUES = 100
_MIN_NOTED_DUPLICATES = 0.05


@dataclass(frozen=True)
class Split:
    folds: Sequence[tuple[Where, Where]]
    """The training rows and the test rows of each fold."""
    method: str
    """How the model is tested, as in `on 600 held-out rows`."""
    checksum: str
    """The result of `compute_checksum` for all rows."""
    dependent_rows: Relation | None
    """All rows, if they have groups or a time order, which the final fit must respect too."""
    arrays: ArrayFolds | None = None
    """If set, it replaces `folds` and `dependent_rows`."""


def compute_checksum(model: AnyModel, rows: Relation, context: Context) -> str:
    """Return a checksum of the raw `rows`, without the target, that is independent of their order."""
    (total,) = context.fetch_row(rows.build_select(sql("sum($row_hash)", row_hash=_build_row_hash(model, rows))))
    return f"{int(total) % 2**64:x}"


def find_entity_rows(
    spec: MiningSpec, model: AnyModel, lineage: PreparationLineage, context: Context
) -> Relation | None:
    """With `holdout 0`, return the `dependent_rows` that a split would have, if an identifier repeats."""
    keys = [column for column in _list_non_target_columns(model, lineage.rows) if is_identifier_name(column.name)]
    tests = [sql("count(distinct $key) < count($key)", key=key.sql) for key in keys]
    if not tests or not any(context.fetch_row(lineage.rows.build_select(*tests))):
        return None
    spec = replace(spec, options=BoundOptions({(SEED.name, None): spec.options[SEED]}))
    split = SplitRows(spec, model, lineage).run(replace(context, notes=[]))
    return split.dependent_rows if split else None


def _list_non_target_columns(model: AnyModel, rows: Relation) -> list[Attribute]:
    excluded = {name.lower() for name in (*(c.name for c in model.target.columns), *(f.name for f in model.related))}
    return [column for column in rows.attributes if column.key not in excluded]


def _build_row_hash(model: AnyModel, rows: Relation) -> Expression:
    """Hash all columns except the target's, independently of their order."""
    columns = [column.sql for column in sorted(_list_non_target_columns(model, rows), key=lambda column: column.key)]
    return sql("hash(hash($columns))", columns=columns or [sql("0")])


def _sort_hashes(hashes: NDArray[np.uint64], sort_keys: pa.ChunkedArray) -> Int64s:
    """Return the order of `hashes`, with ties in the order of `sort_keys`. Most tables have few ties."""
    order = hashes.argsort()
    is_repeated = np.diff(hashes.take(order)) == 0
    if len(tied := np.flatnonzero(np.append(is_repeated, False) | np.append(False, is_repeated))):
        rows = order[tied]
        order[tied] = rows[np.lexsort((encode_column(sort_keys.take(to_arrow(rows))).codes, hashes[rows]))]
    return order


@dataclass(frozen=True)
class _RowSignatures:
    """What a split depends on, for each row, in an order that does not depend on the source's."""

    row_ids: Int64s
    targets: NDArray[Any]
    """Class indices, or the values for regression."""
    hashes: NDArray[np.uint64]
    """Of all columns except the target's."""
    times: Int64s
    """Dense ranks from 0, or -1 for a row with no time."""
    keys: dict[str, Int64s]
    """The groups of `per` or, without it, those of each identifier column."""

    def matches_rows(self, data: TrainingData, class_count: int) -> bool:
        """Return whether the ids index `data`, which an earlier scan read from a source that may have changed."""
        if len(self.row_ids) != len(data.targets):
            return False
        targets = data.targets[self.row_ids - 1]
        if not class_count:
            return np.array_equal(targets, self.targets)
        codes = np.zeros(class_count, np.int64)
        codes[targets] = self.targets
        return np.array_equal(codes[targets], self.targets)


@dataclass(frozen=True)
class SplitRows(Operator[Split | None]):
    """Materializes the raw columns that `model` reads, and splits their rows. Emits None for a single row."""

    spec: MiningSpec = field(repr=False)
    model: AnyModel = field(repr=False)
    lineage: PreparationLineage = field(repr=False)
    data: TrainingData | None = field(default=None, repr=False)
    """The attributes of `model` for all rows. If the folds can be selected from it, nothing is materialized."""

    def execute(self, context: Context) -> Split | None:
        spec, rows = self.spec, self.lineage.rows
        data = self.data if self.data and can_index_rows(spec, self.model, self.lineage, context) else None
        required = {column.name.lower() for column in (*self.model.input_schema.columns, *self.model.target.columns)}
        attributes = [attribute for attribute in rows.attributes if attribute.key in required]
        table, signatures = self._scan_rows(attributes, context, is_materialized=not data)
        if data and not signatures.matches_rows(data, len(self.model.classes)):
            return replace(self, data=None).execute(context)
        key, groups = self._group_rows(signatures, context)
        fold_count, holdout = self._choose_scheme(key, groups)
        if not fold_count:
            return None
        if spec.over:
            columns, conditions, method = self._split_by_time(signatures, key, groups, fold_count, holdout, context)
            ranks = fold_assignment.shuffle_groups(groups, np.zeros_like(groups), spec.options[SEED])
        else:
            strata = signatures.targets if self.model.classes else np.zeros_like(groups)
            ranks = fold_assignment.shuffle_groups(groups, strata, spec.options[SEED])
            columns = {"dmql_fold": (folds := fold_assignment.assign_stratified_folds(ranks, fold_count, holdout))}
            conditions = [(sql("dmql_fold <> $k", k=k), sql("dmql_fold = $k", k=k)) for k in range(fold_count)]
            held_out = format_count(int(np.count_nonzero(folds == 0)), "held-out row")
            method = f"on {held_out}" if holdout else f"by {fold_count}-fold cross-validation"
        method, checksum = f"{method}, split per {key}" if key else method, f"{int(signatures.hashes.sum()):x}"
        structure = {GROUP: groups} if count_groups(groups) < len(groups) else {}
        structure |= {TIME_RANK: signatures.times} if spec.over else {}
        columns |= {attribute.name: values for attribute, values in structure.items()}
        # Estimators can depend on row order, so the rows of a fold are in a reproducible one.
        columns |= {"dmql_row": signatures.row_ids, "dmql_rank": ranks * len(ranks) + np.arange(len(ranks))}
        if data:
            order = np.sort(columns["dmql_rank"]) % len(ranks)
            row_groups = groups[order] if structure else None
            arrays = ArrayFolds(data, signatures.row_ids[order] - 1, row_groups, folds[order], fold_count)
            return Split((), method, checksum, None, arrays)
        view = context.database.register_temp_view(pa.table({name: to_arrow(array) for name, array in columns.items()}))
        selected = [*(attribute.sql for attribute in attributes), *map(to_column, columns)]
        template = "select $selected from $table join $view using (dmql_row) order by dmql_rank"
        table = context.database.create_temp_table(sql(template, selected=selected, table=table, view=view))
        rows = derive_scan(rows, sql("select * from $table", table=table), [*attributes, *structure])
        pairs = [(Where(rows, is_training), Where(rows, is_test)) for is_training, is_test in conditions]
        return Split(pairs, method, checksum, rows if structure else None)

    def _scan_rows(
        self, attributes: Sequence[Attribute], context: Context, *, is_materialized: bool
    ) -> tuple[Expression, _RowSignatures]:
        """Scan the source once. Return a table or a subquery, with `attributes` and the row id `dmql_row` from 1."""
        spec, model, rows = self.spec, self.model, self.lineage.rows
        (target,) = bind_input_schema(model.target, rows, context)
        row_hash, columns = _build_row_hash(model, rows), _list_non_target_columns(model, rows)
        keys: dict[str, Sequence[Attribute]] = {c.name: [c] for c in columns if is_identifier_name(c.name)}
        if spec.per:
            keys = {", ".join(map(str, spec.per)): self._apply_steps(spec.per, context)}
        time = sql("0")
        if spec.over:
            template = "case when $time is null then -1 else dense_rank() over (order by $time nulls last) - 1 end"
            time = sql(template, time=self._apply_steps([spec.over], context)[0].value)
        label = sql("hash($value)", value=target.value) if model.classes else build_label_sql(target, ())
        # A window would limit the scan to one thread, and the subquery's rows are numbered by their order.
        values = [sql("row_number() over ()" if is_materialized else "0"), label, row_hash, time]
        for key in keys.values():
            # A NULL key identifies no entity, so its rows are grouped only with their duplicates.
            template = "case when $has_key then hash($key) else $row_hash end"
            has_key = exp.or_(*(sql("$value is not null", value=column.value) for column in key))
            values.append(sql(template, has_key=has_key, key=[column.value for column in key], row_hash=row_hash))
        names = ["dmql_row", "dmql_target", "dmql_hash", "dmql_time", *(f"dmql_key_{i}" for i in range(len(keys)))]
        values = list(map(with_alias, values, names, strict=True))
        query = rows.build_select(*(attribute.sql for attribute in attributes), *values)
        table: Expression = exp.Subquery(this=query)
        if is_materialized:
            table = context.database.create_temp_table(query, context.parameters)
        tie_breakers = [to_column(column.name) for column in model.target.columns] or [sql("dmql_target")]
        arguments = [argument for column in tie_breakers for argument in (column, sql("'asc nulls last'"))]
        template = "select $names, create_sort_key($arguments) from $table"
        query = sql(template, names=list(map(to_column, names)), arguments=arguments, table=table)
        *fetched, sort_keys = context.fetch_table(query).columns
        arrays = list(map(to_numpy, fetched))
        order = _sort_hashes(arrays[names.index("dmql_hash")], sort_keys)
        row_ids, targets, hashes, times, *key_hashes = (array.take(order) for array in arrays)
        row_ids = row_ids if is_materialized else order + 1
        targets = encode_groups(targets) if model.classes else targets
        groups = dict(zip(keys, map(encode_groups, key_hashes), strict=True))
        return table, _RowSignatures(row_ids, targets, hashes, times, groups)

    def _apply_steps(self, attributes: Sequence[Attribute], context: Context) -> Sequence[Attribute]:
        """Express `attributes`, which may be those of a prepared view, over its raw rows."""
        rows, steps = self.lineage.rows, self.lineage.steps
        if not steps:
            return attributes
        return bind_input_schema(build_input_schema(attributes, rows, context, steps), rows, context)

    def _group_rows(self, signatures: _RowSignatures, context: Context) -> tuple[str | None, Int64s]:
        """Return the key's name, if there is one, and each row's group. A group is never divided."""
        keys, targets, is_per_row = signatures.keys, signatures.targets, "per row" in self.spec.clauses
        if self.spec.per:
            return next(iter(keys.items()))
        if not is_per_row and (key := fold_assignment.infer_key(keys, targets, has_classes=bool(self.model.classes))):
            context.add_note(
                f"{key} repeats and nearly determines {self.model.schema.target}, so validation keeps its rows "
                "together; `per` names another key, and `per row` none"
            )
            return key, keys[key]
        # With a unique identifier, adding or removing other source columns does not change the split.
        if (unique := next((ids for ids in keys.values() if count_groups(ids) == len(ids)), None)) is not None:
            return None, unique
        is_repeated = signatures.hashes[1:] == signatures.hashes[:-1]
        groups = np.cumsum(np.concatenate([[False], ~is_repeated]))
        if is_per_row or self.spec.over or not (is_repeated & (targets[1:] == targets[:-1])).any():
            return None, np.arange(len(groups))
        # Rows that are equal by chance are independent observations, and new rows will equal them too.
        if fold_assignment.has_conflicting_targets(groups, targets) or self._has_small_domain(groups, context):
            return None, np.arange(len(groups))
        groups = fold_assignment.split_frequent_groups(groups)
        if (duplicate_count := len(groups) - count_groups(groups)) > _MIN_NOTED_DUPLICATES * len(groups):
            duplicates = format_count(duplicate_count, "duplicate row")
            context.add_note(f"validation keeps equal rows together ({duplicates}); `per row` splits them")
        return None, groups

    def _has_small_domain(self, groups: Int64s, context: Context) -> bool:
        """Return whether the rows repeat because they cover most combinations of a few values per column."""
        group_count, columns = count_groups(groups), _list_non_target_columns(self.model, self.lineage.rows)
        if group_count > min(len(groups) // 2, _MAX_DOMAIN_VALUES ** len(columns)):
            return False
        counts = [sql("count(distinct hash($value))", value=column.sql) for column in columns]
        cardinalities = context.fetch_row(self.lineage.rows.build_select(sql("1"), *counts))
        return max(cardinalities) <= _MAX_DOMAIN_VALUES and math.prod(cardinalities) < 2 * group_count

    def _choose_scheme(self, key: str | None, groups: Int64s) -> tuple[int, Fraction | None]:
        """Return the number of folds, which is 0 if there are too few rows, and the fraction of a holdout."""
        spec, options, group_count = self.spec, self.spec.options, count_groups(groups)
        units = format_count(group_count, "row" if group_count == len(groups) else "distinct row")
        units = f"{format_count(group_count, 'value')} of {key}" if key else units
        if spec.per and group_count < 2:
            raise Error(f"`per` needs at least 2 key values to split, but the source has {units}", spec.clauses["per"])
        if FOLDS in options:
            if options[FOLDS] > group_count:
                raise Error(f"`folds` is {options[FOLDS]}, but the source has {units}", options.spans[FOLDS.name])
            return options[FOLDS], None
        if HOLDOUT not in options and not spec.over and group_count < _MIN_HOLDOUT_GROUPS:
            return min(options[FOLDS], group_count) if group_count > 1 else 0, None
        holdout = options[HOLDOUT].limit_denominator(10**6)
        if holdout == 1 or not (spec.over or int(group_count * holdout)):
            purpose = "testing" if holdout < 1 else "training"
            raise Error(f"`holdout` leaves none of the {units} for {purpose}", options.spans[HOLDOUT.name])
        return 1, holdout

    def _split_by_time(
        self,
        signatures: _RowSignatures,
        key: str | None,
        groups: Int64s,
        fold_count: int,
        holdout: Fraction | None,
        context: Context,
    ) -> tuple[dict[str, Int64s], list[tuple[Expression, Expression]], str]:
        """Test each period after training on the earlier ones. Return the added columns, conditions and method.

        Groups form cohorts by their earliest time. A fold trains on the earlier cohorts and tests on the others.
        """
        time, span, has_time = self.spec.over, self.spec.clauses["over"], signatures.times >= 0
        if (times := signatures.times[has_time]).max(initial=0) == 0:
            raise Error(f"`over` needs at least 2 distinct values of {time} to split", span)
        if missing_count := len(has_time) - len(times):
            context.add_note(f"validation excludes {format_count(missing_count, 'row')} with no {time}")
        entities, seed = groups if key else None, self.spec.options[SEED]
        periods, cohorts = fold_assignment.assign_cohorts(signatures.times, entities, fold_count, holdout, seed)
        conditions, test_count = [], 0
        for k in range(1, fold_count + 1):
            is_earlier, is_test = fold_assignment.select_forward_fold(periods, cohorts, k)
            if is_test.any() and is_earlier.any():
                is_training = sql("dmql_period between 0 and $k - 1 and dmql_cohort < $k", k=k)
                conditions.append((is_training, sql("dmql_period = $k and dmql_cohort >= $k", k=k)))
                test_count += int(np.count_nonzero(is_test))
        if not conditions:
            message = f"no split by {time} has different values of {key} in its training and test sets"
            raise Error(message, span, "remove `over`, or use `per row`")
        method = f"on the latest {format_count(test_count, 'row')} by {time}"
        method = method if holdout else f"by {len(conditions)}-fold forward validation over {time}"
        return {"dmql_period": periods, "dmql_cohort": cohorts}, conditions, method
