"""Defines the options and the logical nodes of characterization, comparison and attribute relevance."""

from dataclasses import dataclass
from fractions import Fraction

from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, make_integer_parser, parse_number, parse_proportion
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.characterization.classes import BoundClasses, bind_classes_by, bind_compared_classes, bind_target_class
from dmql.mining.characterization.frequent_values import add_frequent_level, is_flat_category
from dmql.olap.dimensions import NavigationNode, NavigationState
from dmql.olap.hierarchy_levels import find_hierarchies
from dmql.olap.hierarchy_resolution import AttributeHierarchy, build_automatic_hierarchies, select_covering_hierarchy
from dmql.olap.partial_aggregates import MeasurePlan, decompose_measures

WEIGHTS = ("t_weight", "d_weight", "lift")
_DEFAULT_MIN_GAIN = Fraction(1, 100)


def _parse_min_gain(name: str, value: object) -> Fraction:
    return _DEFAULT_MIN_GAIN if value is None else parse_number(name, value)


ATTRIBUTE = Option("attribute", make_integer_parser(1), 8, "the maximum number of distinct values per attribute")
RELATION = Option("relation", make_integer_parser(1), 30, "the maximum number of rows per class")
NOISE = Option("noise", parse_proportion, Fraction(0), "hide rows with a smaller t_weight")
RELEVANCE = Option("relevance", _parse_min_gain, _DEFAULT_MIN_GAIN, "the minimum information gain, in bits")


@dataclass(frozen=True)
class MineRelevance(MiningNode):
    """Emits the information that each attribute has about the class."""

    classes: BoundClasses
    attributes: tuple[Attribute, ...]
    attribute_threshold: int
    min_gain: Fraction


@dataclass(frozen=True)
class MineDescription(MiningNode):
    """Emits the generalized relation of one class, or of each class of a comparison."""

    classes: BoundClasses
    is_comparison: bool
    attributes: tuple[Attribute, ...]
    """The candidates, from which induction selects."""
    measures: MeasurePlan
    attribute_threshold: int
    relation_threshold: int
    min_gain: Fraction | None


@dataclass(frozen=True)
class DescribeAtLevels(NavigationNode):
    """Emits the generalized relation of `description` at the levels of `axes`, without induction."""

    description: MineDescription


def _check_scalar_attributes(spec: MiningSpec) -> None:
    for attribute in spec.attributes:
        if attribute.type.is_nested and spec.is_explicit(attribute):
            message = f"`{attribute.name}` is a list or struct, and an attribute needs one value per row"
            raise Error(message, attribute.span, "`unnest` it in the source query, or name one of its elements")


def bind_relevance(spec: MiningSpec, context: Context) -> MineRelevance:
    _check_scalar_attributes(spec)
    if len(targets := [*spec.analyze, *filter(None, [spec.by])]) != 1:
        span = spec.clauses.get("analyze", spec.span)
        raise Error("relevance needs exactly one attribute as the target", span, "name it with `analyze ATTRIBUTE`")
    classes, options = bind_classes_by(targets[0], spec, context), spec.options
    return MineRelevance(classes.rows, spec, classes, classes.attributes, options[ATTRIBUTE], options[RELEVANCE])


def bind_description(spec: MiningSpec, context: Context) -> MineDescription:
    _check_scalar_attributes(spec)
    is_comparison, options = spec.kind == "comparison", spec.options
    classes = bind_compared_classes(spec, context) if is_comparison else bind_target_class(spec, context)
    used = {"class", "count", *WEIGHTS}
    for measure in spec.analyze:
        if measure.key in used:
            raise Error(f"the result already has a column `{measure.name}`", measure.span, "rename it with `as`")
        used.add(measure.key)
    measures = decompose_measures(spec.analyze, spec.scan, context)
    thresholds = options[ATTRIBUTE], options[RELATION], options[RELEVANCE] if RELEVANCE in options else None
    return MineDescription(classes.rows, spec, classes, is_comparison, classes.attributes, measures, *thresholds)


class DescriptionNavigator:
    def resolve_hierarchy(self, node: MineDescription, attribute: Attribute, context: Context) -> AttributeHierarchy:
        # The union of several tables may have widened the attribute's type.
        attribute = next((other for other in node.attributes if other.key == attribute.key), attribute)
        definitions = find_hierarchies(attribute, node.input, context)
        covering = select_covering_hierarchy(attribute, definitions, node.input, context)
        hierarchy = covering or build_automatic_hierarchies([attribute], node.input, context)[0]
        is_listed = node.spec.has_attribute_list and attribute in node.attributes
        if is_listed and attribute.key not in node.spec.generalize and is_flat_category(hierarchy):
            return add_frequent_level(hierarchy, node.attribute_threshold, node.input, context) or hierarchy
        return hierarchy

    def bind_state(self, node: MineDescription, state: NavigationState) -> DescribeAtLevels:
        return DescribeAtLevels(node.input, state.axes, state.slices, state.pivot_axis, node)
