"""Binds `mine classification` and `mine prediction`: the target, the candidate features and the `set` values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from dmql.common.sql import Expression, SqlValue, to_literal
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, make_integer_parser, parse_proportion
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute, find_attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import report_excluded, select_scalar_attributes
from dmql.preprocessing.input_schema import build_input_schema, extract_column_names
from dmql.preprocessing.related.paths import CLAUSE as ACROSS_TABLES
from dmql.preprocessing.related.paths import RelatedTables, bind_related_tables
from dmql.preprocessing.text_features import find_tokenized_columns, to_term_list

MAX_ATTRIBUTES = 1_000

HOLDOUT = Option("holdout", parse_proportion, Fraction(3, 10), "the fraction of rows in the test set; 0 for no test")
FOLDS = Option("folds", make_integer_parser(2, 1000), 10, "the number of cross-validation folds")


@dataclass(frozen=True)
class MineModel(MiningNode):
    """Emits the table of a model that predicts `target` or, with `settings`, its prediction for those values."""

    target: Attribute
    features: tuple[Attribute, ...]
    """The candidates, before generalization. Training excludes identifiers and high-cardinality attributes."""
    settings: Mapping[str, Expression]
    has_classes: bool = field(repr=False)
    key: tuple[Attribute, ...]
    time: Attribute | None
    """`key` and `time` are those of `per` and `over`, which define the validation split."""
    related: RelatedTables | None = None


def bind_model(spec: MiningSpec, context: Context, *, has_classes: bool) -> MineModel:
    if not spec.analyze:
        raise Error("the statement does not say what to predict", spec.span, "add `analyze ATTRIBUTE`")
    target, *others = spec.analyze
    if others:
        raise Error("a model has one target attribute", others[0].span, "mine a model for each")
    if target.type.is_nested:
        raise Error(f"{target.name} has a nested type, so it cannot be the target", target.span)
    if FOLDS in spec.options and HOLDOUT in spec.options:
        raise Error("`folds` and `holdout` are mutually exclusive", spec.options.spans[FOLDS.name], "keep one")
    _check_split_clauses(spec, target)
    features = select_features(spec, target, context)
    # Reject, before training, an attribute that cannot be computed for a new row.
    build_input_schema([*features, target], spec.rows, context)
    settings = _bind_settings(spec, features)
    if settings and ACROSS_TABLES in spec.clauses:
        raise Error("the values of `set` have no related rows", spec.clauses[ACROSS_TABLES], "use `predict`")
    related = bind_related_tables(spec, target, context)
    return MineModel(spec.rows, spec, target, features, settings, has_classes, spec.per, spec.over, related)


def _check_split_clauses(spec: MiningSpec, target: Attribute) -> None:
    if {"per", "per row"} <= spec.clauses.keys():
        raise Error("`per` and `per row` are mutually exclusive", spec.clauses["per row"], "keep one")
    for clause in ("per", "per row") if ACROSS_TABLES in spec.clauses else ("per", "per row", "over"):
        if clause in spec.clauses and not spec.options[HOLDOUT]:
            raise Error(f"`{clause}` defines the test set, and `holdout 0` has none", spec.clauses[clause], "keep one")
    if (time := spec.over) and not (time.type.is_date or time.type.is_number):
        raise Error(f"`over` needs a date or a number, and {time.name} is neither", time.span, "convert it with `cast`")
    for attribute in (*spec.per, *filter(None, [time])):
        if attribute.sql == target.sql:
            raise Error(f"{target.name} is the target, so it cannot also define the split", attribute.span)


def select_features(spec: MiningSpec, target: Attribute, context: Context) -> tuple[Attribute, ...]:
    """Return the attributes that `spec` allows as features, without reading their values."""
    calls = find_tokenized_columns(spec.attributes, spec.rows)
    features = [*select_scalar_attributes(spec, context, [target, *calls]), *map(to_term_list, calls.values())]
    features = [feature for feature in features if feature.sql != target.sql]
    columns = extract_column_names([target.sql])
    leaked = [feature.name for feature in features if feature.key in columns and not spec.is_explicit(feature)]
    report_excluded(leaked, f"since {target.name} is computed from them", context)
    features = [feature for feature in features if feature.name not in leaked]
    split_columns = extract_column_names(attribute.sql for attribute in (*spec.per, *filter(None, [spec.over])))
    if not spec.settings:
        features = [feature for feature in features if feature.key not in split_columns or spec.is_explicit(feature)]
    else:
        assigned = {find_attribute(features, name.text, name.span).key for name, _ in spec.settings}
        unset = [feature.name for feature in features if feature.key not in assigned and spec.has_attribute_list]
        report_excluded(unset, "since `set` gives them no value", context)
        features = [feature for feature in features if feature.key in assigned]
    if len(features) > MAX_ATTRIBUTES:
        message = f"there are {len(features):,} attributes, and a model takes at most {MAX_ATTRIBUTES:,}"
        raise Error(message, hint="choose some with `in relevance to`")
    return tuple(features)


def _bind_settings(spec: MiningSpec, features: Sequence[Attribute]) -> dict[str, Expression]:
    values = {}
    for name, constant in spec.settings:
        attribute = find_attribute(features, name.text, name.span)
        if attribute.name in values:
            raise Error(f"`{attribute.name}` is set twice", name.span, "keep one")
        if not isinstance(constant.value, SqlValue):
            raise Error(f"`{attribute.name}` needs one number or text", constant.span)
        values[attribute.name] = to_literal(constant.value)
    return values
