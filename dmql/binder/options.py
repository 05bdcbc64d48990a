"""Binds the options and the literal values of a statement."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dmql.common.literals import Constant, Name
from dmql.context import Context
from dmql.errors import Error, Span, attach_span, make_name_error
from dmql.logical.options import BoundOptions, Option, OptionParser, parse_flag
from dmql.parser import nodes


def bind_options(
    specified: Iterable[nodes.OptionAssignment], declared: Iterable[Option[Any]], context: Context
) -> BoundOptions:
    by_name = {option.name: option for option in declared}
    values: dict[tuple[str, str | None], object] = {}
    spans, levels = {}, []
    for assignment in _separate_thresholds(specified, by_name):
        name = assignment.name
        if name.key not in by_name:
            raise make_name_error("option", name.text, by_name, name.span)
        if assignment.level and not by_name[name.key].per_level:
            raise Error(f"`{name.key}` cannot be set per level here", assignment.level.span)
        key = (name.key, assignment.level.key if assignment.level else None)
        if key in values:
            raise Error(f"`{name.key}` is given twice", name.span, "keep one")
        with attach_span(assignment.value.span if assignment.value else name.span):
            raw = resolve_value(assignment.value, context) if assignment.value else None
            values[key] = by_name[name.key].parser(name.key, raw)
        spans[name.key] = name.span
        levels += [assignment.level] if assignment.level else []
    return BoundOptions(values, spans, tuple(levels))


def _separate_thresholds(
    specified: Iterable[nodes.OptionAssignment], declared: Mapping[str, Option[Any]]
) -> Iterator[nodes.OptionAssignment]:
    """The grammar skips `threshold` after any option name. After a flag, it is the option of that name."""
    for assignment in specified:
        name, value, option = assignment.name, assignment.value, declared.get(assignment.name.key)
        if value and option and option.parser is parse_flag and "threshold" in declared:
            gap = Span(value.span.script, name.span.end, value.span.start)
            if (offset := gap.text.lower().find("threshold")) >= 0:
                yield nodes.OptionAssignment(name)
                yield nodes.OptionAssignment(Name("threshold", gap.slice_range(offset, len("threshold"))), value)
                continue
        yield assignment


def parse_clause_value[T](parser: OptionParser[T], name: str, value: nodes.Value, context: Context) -> T:
    """Validate the value of a clause, such as `top 5`, with an option parser."""
    with attach_span(value.span):
        return parser(name, resolve_value(value, context))


def bind_constant(value: nodes.Value, context: Context) -> Constant:
    return Constant(resolve_value(value, context), value.span)


def resolve_value(value: nodes.Value, context: Context) -> object:
    """Return the Python value of a literal or a parameter."""
    if isinstance(value.content, nodes.Parameter):
        return context.get_parameter(value.content.name, value.span)
    if isinstance(value.content, tuple):
        return [resolve_value(element, context) for element in value.content]
    return value.content
