"""Defines the options and the logical node of `mine statistics`."""

from dataclasses import dataclass, field, replace

from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, parse_flag
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import select_scalar_attributes
from dmql.statistics.column_profiles import ColumnProfile, is_identifier_name, profile_prefix

UNBIASED = Option("unbiased", parse_flag, False, "the sample variance, which divides by n - 1")
INTERPOLATE = Option("interpolate", parse_flag, False, "linearly interpolated quartiles instead of the nearest rank")


@dataclass(frozen=True)
class MineStatistics(MiningNode):
    """Emits one row of descriptive statistics for each group and attribute."""

    attributes: tuple[Attribute, ...]
    group_by: tuple[Attribute, ...]
    identifier_candidates: tuple[ColumnProfile, ...] = field(repr=False)
    """The prefix profiles of the `attributes` that are excluded if their complete profiles show identifiers."""


def bind_statistics(spec: MiningSpec, context: Context) -> MineStatistics:
    keys = {key.key: key for key in (*spec.group_by, spec.by) if key}
    for clause in spec.generalize.values():
        if clause.attribute.key not in keys:
            raise Error("here `generalize` applies to groups", clause.span, f"add `group by {clause.attribute.name}`")
    listed = spec.attributes if spec.has_attribute_list or not spec.analyze else ()
    requested = tuple({attribute.key: attribute for attribute in (*listed, *spec.analyze)}.values())
    attributes = select_scalar_attributes(replace(spec, attributes=requested), context, exclude=keys.values())
    inferred = [] if spec.analyze or spec.has_attribute_list else attributes
    profiled = [attribute for attribute in inferred if is_identifier_name(attribute.name) or not attribute.type.is_date]
    candidates = tuple(filter(_is_identifier_candidate, profile_prefix(profiled, spec.rows, context)))
    return MineStatistics(spec.rows, spec, tuple(attributes), tuple(keys.values()), candidates)


def _is_identifier_candidate(prefix: ColumnProfile) -> bool:
    """Return whether `prefix` justifies profiling all rows to test for an identifier."""
    is_high_cardinality = not prefix.attribute.type.is_number and 4 * prefix.distinct_count >= prefix.non_null_count
    return prefix.is_identifier or prefix.may_be_identifier or is_high_cardinality
