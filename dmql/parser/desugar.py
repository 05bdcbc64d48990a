"""Merges clauses, in any order, into a statement, and desugars the textbook's syntax."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dmql.common.literals import Name
from dmql.errors import Error, Script, Span
from dmql.parser.lexer import scan_tokens, unquote_text
from dmql.parser.nodes import ComparedClass, Mine, Sql

_REPEATABLE = frozenset({"with", "generalize", "excluding"})
_COUNT_MEASURES = frozenset({"count%", "count(*)", "count(*)%"})
_CLASSES_HINT = "write `for A where … versus B where …`"
_BASKET_KINDS = frozenset({"associations", "itemsets", "sequences"})


@dataclass(frozen=True)
class Clause:
    keyword: str
    span: Span
    fields: dict[str, Any]


def merge_clauses(clauses: Iterable[Clause]) -> dict[str, Any]:
    """Return the statement fields that `clauses` define."""
    spans: dict[str, Span] = {}
    fields: dict[str, Any] = {}
    repeated: dict[str, list[Any]] = {}
    for clause in clauses:
        if clause.keyword in _REPEATABLE:
            for name, values in clause.fields.items():
                repeated.setdefault(name, []).extend(values)
        elif clause.keyword in spans:
            raise Error(f"duplicate `{clause.keyword}` clause", clause.span, "remove one, or merge the two")
        spans.setdefault(clause.keyword, clause.span)
        fields |= clause.fields
    return fields | {name: tuple(items) for name, items in repeated.items()} | {"clauses": spans}


def build_mine_statement(kind: Name, span: Span, clauses: Sequence[Clause]) -> Mine:
    statement = Mine(kind, span=span, **merge_clauses(_merge_class_clauses(clauses)))
    for desugar in (_desugar_single_class, _drop_count_measures, _desugar_group_by):
        statement = desugar(statement)
    return statement


def _merge_class_clauses(clauses: Sequence[Clause]) -> list[Clause]:
    """Merge `for` and every `versus` into one clause, attaching to each class its own `where`."""
    indices = [index for index, clause in enumerate(clauses) if clause.keyword in ("for", "versus")]
    if not indices:
        return list(clauses)
    first = clauses[indices[0]]
    if misplaced := [clauses[index] for index in indices[1:] if clauses[index].keyword == "for"]:
        raise Error("`for` is allowed only before the first class", misplaced[0].span, _CLASSES_HINT)
    is_named = first.keyword == "for"
    source = next((index for index, clause in enumerate(clauses) if clause.keyword == "from"), None)
    if not is_named and source is None:
        raise Error("`versus` needs a target class", first.span, _CLASSES_HINT)
    classes: list[ComparedClass] = []
    consumed = set(indices)
    for index in indices if is_named or source is None else [source, *indices]:
        clause, following = clauses[index], [other.keyword for other in clauses[index + 1 : index + 3]]
        *preceding, last = clause.fields.get("classes") or [ComparedClass(source=clause.fields["source"])]
        if is_named and last.source:
            last = ComparedClass(_parse_class_name(last.source))
        # In `a versus b where …`, the condition applies to both classes unless `a` has its own.
        has_own_where = is_named or following == ["where", "versus"] or any(earlier.where for earlier in classes)
        if following[:1] == ["where"] and has_own_where and not last.where:
            last = replace(last, where=clauses[index + 1].fields["where"])
            consumed.add(index + 1)
        classes += [*preceding, last]
    others = [clause for index, clause in enumerate(clauses) if index not in consumed]
    return [*others, Clause("versus", first.span, {"classes": tuple(classes)})]


def _parse_class_name(fragment: Sql) -> Name:
    token, *rest = scan_tokens(Script(fragment.text))
    if rest or token.kind not in ("WORD", "QUOTED", "STRING"):
        raise Error("expected a class name after `versus`", fragment.span, "write `versus NAME where …`")
    return Name(token.text if token.kind == "WORD" else unquote_text(token.text), fragment.span)


def _desugar_single_class(statement: Mine) -> Mine:
    """Outside a comparison, rewrite `for NAME` as the result name and its condition as a row filter."""
    if len(statement.classes) != 1 or statement.kind.key == "comparison":
        return statement
    (compared_class,) = statement.classes
    clauses = {keyword: span for keyword, span in statement.clauses.items() if keyword != "versus"}
    statement = replace(statement, classes=(), clauses=clauses)
    if compared_class.where is None:
        return replace(statement, name=statement.name or compared_class.name)
    if statement.group_by and not statement.having:
        return replace(statement, having=compared_class.where)
    if statement.where is None:
        return replace(statement, where=compared_class.where)
    return replace(statement, where=Sql(f"({statement.where.text}) and ({compared_class.where.text})", statement.span))


def is_count_measure(measure: Sql) -> bool:
    """Return whether `measure` is one of the textbook's count measures, such as `count(*)%`."""
    return "".join(measure.text.lower().split()) in _COUNT_MEASURES


def _drop_count_measures(statement: Mine) -> Mine:
    """Remove count measures, as in `related to gpa, count(*)%`, since every result includes them."""
    attributes = (attribute for attribute in statement.attributes if not is_count_measure(attribute.sql))
    return replace(statement, attributes=tuple(attributes))


def _desugar_group_by(statement: Mine) -> Mine:
    """Rewrite `group by T.id` as `per T.id` in pattern mining statements."""
    if statement.kind.key not in _BASKET_KINDS or not statement.group_by or statement.per or statement.per_row:
        return statement
    clauses = {**statement.clauses, "per": statement.clauses["group by"]}
    if statement.having:
        return replace(statement, per=statement.group_by, clauses=clauses)
    del clauses["group by"]
    return replace(statement, per=statement.group_by, group_by=(), clauses=clauses)
