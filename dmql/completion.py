"""Completes the word at a position in a statement, from the grammar and the catalog."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, takewhile
from typing import Any, NamedTuple

from dmql.catalog.snapshot import CatalogSnapshot
from dmql.common.sql import quote_identifier, to_identifier, to_sql
from dmql.demo.database import NAME as DEMO
from dmql.errors import Error, Script
from dmql.logical.options import ChoiceParser, Option, parse_flag
from dmql.mining.registry import KINDS, find_task
from dmql.olap.hierarchy_resolution import DATE_LEVELS
from dmql.parser import sql_keywords
from dmql.parser.ast_builder import KIND_ALIASES, KIND_BY_VERB
from dmql.parser.completion import Continuation, compute_continuation
from dmql.parser.lexer import IncompleteStatementError, Token, scan_tokens, unquote_text
from dmql.task import COMMON_CLAUSES, Task
lazy from dmql.commands.export import OPTIONS as EXPORT_OPTIONS
lazy from dmql.commands.load import OPTIONS as LOAD_OPTIONS
lazy from dmql.commands.models import OPTIONS as MODEL_OPTIONS
lazy from dmql.commands.prepare import METHODS as PREPARE_METHODS
lazy from dmql.commands.prepare import OPTIONS as PREPARE_OPTIONS

_NAME = r'(?:[^\W\d]\w*|"(?:[^"]|"")*")'
_QUALIFIER = re.compile(rf"(?:{_NAME}\.)*\Z")
_MAX_NAME_LENGTH, _MAX_COMPLETIONS = 300, 500
_BEFORE_TABLE = frozenset({"from", "join", "versus", "vs"})
_BEFORE_TABLE_IN_SQL = frozenset({"into", "update", "table", "view", "truncate"})
_TABLE_VERBS = frozenset(
    "characterize compare summarize classify cluster forecast profile prepare describe export".split()
)
_NAVIGATION_VERBS = frozenset("roll drill generalize slice dice pivot add".split())
_DEFINITION_KINDS = frozenset({"hierarchy", "cube", "model", "result", "dimension"})
_RESULT_CLAUSES = ("such that", "order by", "top")
_NOT_BEFORE_LEVEL = frozenset({"relevance", "related", "according", "contrast"})
_REPEATABLE = frozenset({"with", "generalize", "excluding"})
_VERB_PHRASES = {"roll": "roll up on", "drill": "drill down on"}


class Suggestion(NamedTuple):
    text: str
    description: str = ""
    is_name: bool = False
    """Whether `text` is an identifier, which may need quoting."""
    is_rare: bool = False
    """Whether to suggest it only for a non-empty prefix that no likelier suggestion matches."""


class TextCompletion(NamedTuple):
    text: str
    replaced_length: int
    """The number of characters before the cursor that `text` replaces."""
    description: str


def complete_text(before: str, after: str, snapshot: CatalogSnapshot) -> list[TextCompletion]:
    """Return the completions, best first, at the cursor between `before` and `after`."""
    with suppress(Error):
        start = _find_word_start(before)
        if start is not None and (dotted := _QUALIFIER.search(before, max(start - _MAX_NAME_LENGTH, 0), start)):
            qualifier = [unquote_text(part) if part[0] == '"' else part for part in re.findall(_NAME, dotted[0])]
            tokens = list(scan_tokens(Script(before[: dotted.start()])))
            first = max((index + 1 for index, token in enumerate(tokens) if token.key == ";"), default=0)
            cursor = _CursorContext(tokens[first:], after, snapshot)
            suggestions = cursor.suggest_members(qualifier) if qualifier else cursor.suggest_unqualified()
            return list(_match_suggestions(before[start:], suggestions))
    return []


def _find_word_start(text: str) -> int | None:
    """Return where the last word or unclosed quote starts, or None in a comment, number or parameter."""
    try:
        tokens = list(scan_tokens(Script(text)))
    except IncompleteStatementError as unclosed:
        return unclosed.span.start if unclosed.span and unclosed.span.text in ("'", '"') else None
    end = tokens[-1].end if tokens else 0
    if "--" in text[end:].rpartition("\n")[2]:
        return None
    if end < len(text) or not tokens or tokens[-1].kind == "SYMBOL":
        return len(text)
    return tokens[-1].start if tokens[-1].kind == "WORD" else None


def _match_suggestions(word: str, candidates: Iterable[Suggestion]) -> Iterator[TextCompletion]:
    """Yield prefix matches of `word`, then names with a later part that matches: `date` finds `birth_date`."""
    is_quoted, prefix = word.startswith('"'), word.removeprefix('"').lower()
    eligible = [candidate for candidate in candidates if candidate.is_name or not is_quoted]
    prefixed = [candidate for candidate in eligible if candidate.text.lower().startswith((prefix, f"'{prefix}"))]
    matches = [candidate for candidate in prefixed if not candidate.is_rare] or (prefixed if prefix else [])
    if len(prefix) > 1:
        matches += [name for name in eligible if name.is_name and f" {prefix}" in name.text.lower().replace("_", " ")]
    seen = set()
    for match in matches[:_MAX_COMPLETIONS]:
        text = match.text.upper() if word.isupper() and not match.is_name else match.text
        if match.is_name:
            text = to_sql(to_identifier(text)) if is_quoted else quote_identifier(text)
        if text not in seen:
            seen.add(text)
            yield TextCompletion(text, len(word), match.description)


def _suggest_words(words: Iterable[str], description: str = "", *, is_rare: bool = False) -> Iterator[Suggestion]:
    return (Suggestion(word, description, is_rare=is_rare) for word in words)


def _suggest_names(names: Iterable[str], description: str) -> Iterator[Suggestion]:
    return (Suggestion(name, description, is_name=True) for name in names)


@cache
def _get_clause_phrases() -> frozenset[str]:
    return compute_continuation("mine x").keywords


def _normalize_token(token: Token) -> str:
    return (unquote_text(token.text) if token.kind == "QUOTED" else token.text).lower()


@dataclass(frozen=True)
class _CursorContext:
    tokens: Sequence[Token]
    after: str
    catalog: CatalogSnapshot

    @cached_property
    def keys(self) -> list[str]:
        """The statement's token keys before the cursor, excluding a leading `explain` or `use` line."""
        keys = [token.key for token in self.tokens]
        if keys[:1] == ["use"] and "mine" in keys[2:]:
            return keys[keys.index("mine", 2) :]
        return keys[2 if keys[1:2] == ["analyze"] else 1 :] if keys[:1] == ["explain"] else keys

    @cached_property
    def task(self) -> Task | None:
        verb, subject = [*self.keys, "", ""][:2]
        kind = (
            KIND_ALIASES.get(subject, subject)
            if verb == "mine"
            else KIND_BY_VERB.get(subject if verb == "find" else verb)
        )
        return find_task(kind) if kind in KINDS else None

    @cached_property
    def expected(self) -> Continuation:
        """What may follow. Any word parses as an option, so options are dropped once a clause follows them."""
        clause_starts = {phrase.split()[0] for phrase in _get_clause_phrases()} if self.task else set()
        retained: list[Token] = []
        start = None
        for token in self.tokens:
            if start is not None and token.key in clause_starts and (token.key != "for" or token is self.tokens[-1]):
                retained, start = retained[:start], None
            start = len(retained) if token.key == "with" else start
            retained.append(token)
        return compute_continuation(" ".join(token.text for token in retained))

    @cached_property
    def words(self) -> list[str]:
        """The words of the whole statement, including those after the cursor, as `select` precedes `from`."""
        tokens = list(self.tokens)
        with suppress(Error):
            for token in takewhile(lambda token: token.key != ";", scan_tokens(Script(self.after))):
                tokens.append(token)
        return list(map(_normalize_token, tokens))

    def suggest_unqualified(self) -> Iterator[Suggestion]:
        if not self.keys:
            return self._suggest_verbs()
        if self.keys == ["mine"]:
            return (Suggestion(kind, find_task(kind).summary) for kind in KINDS)
        if not self.expected.clause:
            return self._suggest_in_sql() if self.expected.accepts_sql else iter(())
        if "support" in self.expected.keywords or self._find_pending_option():
            return self._suggest_options()
        return chain(self._suggest_operands(), self._suggest_keywords())

    def suggest_members(self, qualifier: Sequence[str]) -> Iterator[Suggestion]:
        """Suggest what follows a dot: a table's columns, a result's side tables or a database's tables."""
        prefix = tuple(map(str.lower, qualifier))
        if self.keys[-1:] and self.keys[-1] not in _BEFORE_TABLE | _TABLE_VERBS:
            yield from self._suggest_columns(self._resolve_alias(prefix))
        for path in self.catalog.tables:
            if len(path) > len(prefix) and tuple(map(str.lower, path[: len(prefix)])) == prefix:
                yield Suggestion(path[len(prefix)], "table", is_name=True)

    # Keywords

    def _suggest_verbs(self) -> Iterator[Suggestion]:
        verbs = sorted(self.expected.keywords, key=lambda verb: (verb != "mine", verb))
        yield from _suggest_words(_VERB_PHRASES.get(verb, verb) for verb in verbs)
        yield from _suggest_words(["drill through"] if "drill" in verbs else [])
        yield from _suggest_words([*sql_keywords.STATEMENT_STARTS, *([] if self.tokens else ["help"])])

    def _suggest_keywords(self) -> Iterator[Suggestion]:
        allowed = self.expected.keywords - {"true", "false", "threshold", "the"}
        if self.task and "such that" in allowed:
            allowed = (allowed - _get_clause_phrases()) | self._find_unused_clauses(self.task)
        yield from _suggest_words(sorted(allowed))
        if self.expected.accepts_sql and self.expected.can_end:
            yield from _suggest_words(sql_keywords.WITHIN_EXPRESSION, is_rare=True)

    def _find_unused_clauses(self, task: Task) -> set[str]:
        clauses = {*COMMON_CLAUSES, *task.clauses} - {"label"}
        clauses |= {"using"} if task.methods else set()
        clauses |= {"for"} if "versus" in clauses else set()
        clauses -= {*self.expected.operands, *([] if self.keys[0] in ("mine", "find") else ["from"])} - _REPEATABLE
        clauses |= {"by"} if self.expected.clause == "top" or self.keys[:-1] == ["classify"] else set()
        return clauses - ({"as"} if self.keys[0] == "mine" and len(self.keys) > 2 else set())

    @cached_property
    def _declared_options(self) -> Sequence[Option[Any]]:
        if self.task:
            return self.task.options
        if self.keys[0] == "export":
            return MODEL_OPTIONS if self.keys[1:2] == ["model"] else EXPORT_OPTIONS
        return LOAD_OPTIONS if self.keys[0] == "load" else PREPARE_OPTIONS if self.keys[0] == "prepare" else ()

    def _find_pending_option(self) -> Option[Any] | None:
        words = [key for key in self.keys if key not in ("threshold", "=")]
        if "with" not in words or "true" not in self.expected.keywords:
            return None
        options = (option for option in self._declared_options if option.parser is not parse_flag)
        return next((option for option in options if option.name == words[-1]), None)

    def _suggest_options(self) -> Iterator[Suggestion]:
        if option := self._find_pending_option():
            if isinstance(option.parser, ChoiceParser):
                yield from _suggest_words(map(repr, option.parser.choices))
            return
        used = self.keys[self.keys.index("with") :]
        for declared in self._declared_options:
            if declared.name not in used or (declared.per_level and "for" in used):
                yield Suggestion(declared.name, declared.description)
        yield from (keyword for keyword in self._suggest_keywords() if keyword.text not in ("support", "count", "and"))

    # Names

    def _suggest_operands(self) -> Iterator[Suggestion]:
        verb, last, clause = self.keys[0], self.keys[-1], self.expected.clause
        is_keyword = clause.endswith(last) and bool(last)
        if not (self.expected.accepts_name or self.expected.accepts_sql) or (is_keyword and last == "as"):
            return
        if is_keyword and (defined := self._suggest_existing(verb, last)) is not None:
            yield from defined
        elif is_keyword and (last == "using" or (verb, last) == ("prepare", "with")):
            yield from self._suggest_methods()
        elif is_keyword and self._is_level_expected(last):
            yield from self._suggest_levels()
        elif self._is_table_expected(verb, last):
            yield from self._suggest_tables()
            yield from self._suggest_definitions("cube") if verb != "export" else ()
            yield from self._suggest_definitions("hierarchy") if verb == "describe" else ()
        elif is_keyword or not self.tokens[-1].ends_operand:
            yield from self._suggest_attributes(verb)

    def _suggest_existing(self, verb: str, last: str) -> Iterable[Suggestion] | None:
        """Suggest existing objects of the kind that `last` introduces, or return None if it introduces none."""
        if last in ("use", "database", "warehouse"):
            return _suggest_names(dict.fromkeys([*self.catalog.databases, DEMO]), "database")
        if (verb, last) == ("drill", "through"):
            return self._suggest_definitions("result")
        if last in ("predict", "evaluate"):
            return self._suggest_definitions("model")
        if last in _DEFINITION_KINDS and verb not in _NAVIGATION_VERBS and not self.task:
            return () if verb in ("define", "load") and len(self.keys) == 2 else self._suggest_definitions(last)
        return None

    def _suggest_definitions(self, kind: str) -> Iterator[Suggestion]:
        catalog = self.catalog
        if kind in ("model", "result"):
            results = (saved for saved in catalog.results if saved.model or kind == "result")
            return (Suggestion(saved.name, saved.task, is_name=True) for saved in results)
        if kind == "hierarchy":
            return (Suggestion(entry.name, " < ".join(entry.level_names), True) for entry in catalog.hierarchies)
        definitions = catalog.cubes if kind == "cube" else catalog.dimensions
        return _suggest_names((definition.name for definition in definitions), kind)

    def _suggest_methods(self) -> Iterator[Suggestion]:
        if self.keys[0] != "prepare":
            return _suggest_words(self.task.methods if self.task else (), "method")
        methods = (PREPARE_METHODS[key] for key in reversed(self.keys) if key in PREPARE_METHODS)
        return _suggest_words(next(methods, ()), "method")

    def _is_level_expected(self, last: str) -> bool:
        if last == "for":
            return "with" in self.keys and bool(self.task and "across levels" in self.task.clauses)
        return last in ("to", "the") and self.keys[-2] not in _NOT_BEFORE_LEVEL

    def _suggest_levels(self) -> Iterator[Suggestion]:
        subject = next(_normalize_token(token) for token in reversed(self.tokens) if token.key not in ("to", "the"))
        is_any = subject in ("for", "up", "down", "on", "generalize")
        for hierarchy in self.catalog.hierarchies:
            if is_any or subject in map(str.lower, (hierarchy.name, hierarchy.attribute, *hierarchy.level_names)):
                yield from _suggest_names(hierarchy.level_names, f"level of {hierarchy.name}")
        columns = chain.from_iterable(self.catalog.tables.values())
        date_columns = (column.name.lower() for column in columns if column.type.is_date)
        if is_any or subject in DATE_LEVELS or subject in date_columns:
            yield from _suggest_words(DATE_LEVELS, "level")
        for table in self.catalog.dimensions:
            if is_any or subject == table.name.lower():
                levels = (name for name in table.columns if isinstance(name, str))
                yield from _suggest_names(levels, f"level of {table.name}")

    def _is_table_expected(self, verb: str, last: str) -> bool:
        if last in _BEFORE_TABLE or (len(self.keys) == 1 and verb in _TABLE_VERBS):
            return True
        if verb in ("define", "drop") and last in ("relationship", "references"):
            return True
        is_source = self.expected.clause == "from" or self.expected.clause in _TABLE_VERBS
        return (verb, last) in (("load", "like"), ("define", "on")) or (last == "," and is_source)

    def _suggest_tables(self) -> Iterator[Suggestion]:
        results = {result.name.lower() for result in self.catalog.results}
        for path in sorted(self.catalog.tables):
            if len(path) == 1:
                yield Suggestion(path[0], "result" if path[0].lower() in results else "table", is_name=True)
        yield from (Suggestion(name, "database", is_name=True, is_rare=True) for name in self.catalog.databases)

    def _suggest_attributes(self, verb: str) -> Iterator[Suggestion]:
        clause = self.expected.clause
        if verb in _NAVIGATION_VERBS or verb == "drop":
            yield from _suggest_names(self.catalog.last_columns, "in the last result")
            yield from _suggest_names((name for cube in self.catalog.cubes for name in cube.dimensions), "dimension")
            for hierarchy in self.catalog.hierarchies:
                yield from _suggest_names(hierarchy.level_names, "level")
            return
        if not self.expected.accepts_sql and clause.endswith(("top", "into", "excluding", "load", "connect")):
            return
        if self.task and (clause in _RESULT_CLAUSES or self.keys[-3:-2] == ["top"]):
            yield from _suggest_words(self.task.measures, "of the result")
        yield from self._suggest_in_expression()

    def _suggest_in_expression(self) -> Iterator[Suggestion]:
        tables = [path for path in self.catalog.tables if self._is_referenced(path)]
        for path in tables:
            yield from self._suggest_columns(path)
        for cube in self.catalog.cubes:
            if cube.name.lower() in self.words:
                measures = (measure.name for measure in cube.measures)
                yield from _suggest_names([*cube.dimensions, *measures], f"of {cube.name}")
        if not tables:
            for path in self.catalog.tables:
                yield from (column._replace(is_rare=True) for column in self._suggest_columns(path) if len(path) == 1)
        if self.expected.accepts_sql:
            yield from _suggest_words(sql_keywords.BEFORE_OPERAND, is_rare=True)
            yield from _suggest_words(self.catalog.functions, "function", is_rare=True)

    def _is_referenced(self, path: Sequence[str]) -> bool:
        words, pattern = self.words, [part for name in path for part in (name.lower(), ".")][:-1]
        return any(
            words[start : start + len(pattern)] == pattern and words[start - 1 : start] != ["."]
            for start, word in enumerate(words)
            if word == pattern[0]
        )

    def _resolve_alias(self, path: tuple[str, ...]) -> tuple[str, ...]:
        words = [word for word in self.words if word != "as"]
        for index, word in enumerate(words[1:]):
            if (word,) == path:
                dotted = (words[index - 2], words[index]) if index > 1 and words[index - 1] == "." else (words[index],)
                if self.catalog.get_columns(*dotted):
                    return dotted
        return path

    def _suggest_columns(self, path: Sequence[str]) -> Iterator[Suggestion]:
        for column in self.catalog.get_columns(*path):
            yield Suggestion(column.name, f"{column.type.name.lower()}, in {path[-1]}", is_name=True)

    def _suggest_in_sql(self) -> Iterator[Suggestion]:
        last = self.keys[-1]
        clause_starts = sql_keywords.SQL_KEYWORDS - {"as"} | {"("}
        clause = next((key for key in reversed(self.keys) if key in clause_starts), "")
        is_new = self.keys[0] == "create" and last in ("table", "view")
        if last in _BEFORE_TABLE | _BEFORE_TABLE_IN_SQL or (last == "," and clause == "from"):
            return iter(()) if is_new else self._suggest_tables()
        if self.keys in (["create"], ["alter"]):
            return _suggest_words(["table", "view"])
        if self.keys in (["insert"], ["delete"]) or last in ("group", "order", "partition"):
            return _suggest_words([{"insert": "into", "delete": "from"}.get(last, "by")])
        if self.tokens[-1].ends_operand or (last == "*" and not self.tokens[-2:][0].ends_operand):
            return _suggest_words(sql_keywords.AFTER_OPERAND)
        if last == "as":
            return _suggest_words(["select"] if self.keys[0] == "create" else [])
        return self._suggest_in_expression()
