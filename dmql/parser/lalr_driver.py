"""Parses tokens with the LALR tables of grammar/dmql.lark, backtracking to classify ambiguous tokens.

The tables are cached on disk, since Lark takes 0.3 s to build them.
"""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

lazy from lark import Lark
lazy from lark.parsers.lalr_analysis import Shift

from dmql.parser.lexer import Token
from dmql.parser.sql_fragment_scanner import FragmentScanner

END = "$END"
type Stack = tuple[int, ...]

_STACK_CACHE_SIZE = 4096
_GRAMMAR_PATH = Path(str(files("dmql.grammar") / "dmql.lark"))


class Production(NamedTuple):
    origin: str
    name: str
    """The alias, if there is one. A rule whose name starts with `_` is inlined into its parent."""
    length: int
    children: list[int | None]
    """The indices of the symbols that the tree retains. None marks an absent optional symbol."""
    inlines_single_child: bool


class LalrTables(NamedTuple):
    states: list[dict[str, int]]
    """For each state and symbol: the state to shift to, or `~n` to reduce by rule n."""
    start: int
    final: int
    rules: list[Production]
    terminals: dict[str, str]
    """The terminal name of each keyword and symbol, by its literal text."""


class TerminalMatch(NamedTuple):
    """The tokens in the range [`start`, `end`), matched as one terminal."""

    terminal: str
    start: int
    end: int


class _ParsePath(NamedTuple):
    """A linked list of matched terminals, last first."""

    symbol: TerminalMatch
    previous: _ParsePath | None


@dataclass(frozen=True)
class ParseFailure:
    """The furthest token index that any parse reached, with the parser stacks at that index."""

    index: int
    stacks: frozenset[Stack]
    symbols: list[TerminalMatch]
    """The terminals of the first parse that reached `index`."""


type ParseOutcome = list[TerminalMatch] | ParseFailure


@dataclass
class ParseTree:
    """A parse tree node: a rule, its children and its character range."""

    rule: str
    children: list[ParseTree | Token | None]
    start: int
    end: int


class Grammar:
    def __init__(self, tables: LalrTables) -> None:
        self._states, self._rules, self._final = tables.states, tables.rules, tables.final
        self.start: Stack = (tables.start,)
        self.terminals = tables.terminals
        self.literals = {name: text for text, name in self.terminals.items()}
        self.get_accepted = lru_cache(_STACK_CACHE_SIZE)(self._compute_accepted)
        self.verbs = self.get_accepted(self.start)

    def match_terminals(self, tokens: Sequence[Token], *, allow_prefix: bool = False) -> ParseOutcome:
        """Return the first valid parse of `tokens`, preferring a keyword to a name and a name to SQL."""
        return self._search_parses(tokens, allow_prefix, allow_end=True)

    def parse_prefix(self, tokens: Sequence[Token]) -> ParseFailure:
        """Try every parse of `tokens` as the start of a statement, and return how far they get."""
        frontier = self._search_parses(tokens, allow_prefix=False, allow_end=False)
        assert isinstance(frontier, ParseFailure)
        return frontier

    def iter_phrases(self, stack: Stack) -> Iterator[str]:
        """Yield each keyword that may come next, with the keywords that must follow it, as in `group by`."""
        for first in self.get_accepted(stack) & self.terminals.keys():
            words, after = [first], self.shift_terminal(stack, self.terminals[first])
            while len(choices := self.get_accepted(after)) == 1 and (word := min(choices)).islower():
                words.append(word)
                after = self.shift_terminal(after, self.terminals[word])
            yield " ".join(words)

    def build_tree(self, tokens: Sequence[Token], symbols: Sequence[TerminalMatch]) -> ParseTree:
        stack = list(self.start)
        parts: list[ParseTree | Token] = []
        for terminal, start, end in (*symbols, TerminalMatch(END, 0, 1)):
            while (action := self._states[stack[-1]][terminal]) < 0:
                rule = self._rules[~action]
                base = len(parts) - rule.length
                parts[base:] = [_reduce_rule(rule, parts[base:], parts[-1].end)]
                stack[base + 1 :] = [self._states[stack[base]][rule.origin]]
                if terminal == END and stack[-1] == self._final:
                    assert isinstance(parts[0], ParseTree)
                    return parts[0]
            stack.append(action)
            parts.append(tokens[start]._replace(end=tokens[end - 1].end) if terminal == "SQL" else tokens[start])
        raise AssertionError("`symbols` is not a complete parse")

    def _search_parses(self, tokens: Sequence[Token], allow_prefix: bool, allow_end: bool) -> ParseOutcome:
        """Search depth-first, in linear time: each (index, stack) is visited once, and there are few stacks."""
        scanner = FragmentScanner(tokens)
        visited: set[tuple[int, Stack]] = set()
        furthest, first = 0, None
        pending: list[tuple[int, Stack, _ParsePath | None]] = [(0, self.start, None)]
        while pending:
            index, stack, path = pending.pop()
            if (index, stack) in visited:
                continue
            visited.add((index, stack))
            if index > furthest:
                furthest, first = index, path
            steps = list(self._iter_transitions(tokens, index, stack, scanner)) if index < len(tokens) else []
            can_stop = index == len(tokens) or (allow_prefix and not steps and tokens[index].kind == "WORD")
            if allow_end and can_stop and END in self.get_accepted(stack):
                return _collect_symbols(path)
            pending += [(symbol.end, after, _ParsePath(symbol, path)) for symbol, after in reversed(steps)]
        stacks = frozenset(stack for index, stack in visited if index == furthest)
        return ParseFailure(furthest, stacks, _collect_symbols(first))

    def _iter_transitions(
        self, tokens: Sequence[Token], index: int, stack: Stack, scanner: FragmentScanner
    ) -> Iterator[tuple[TerminalMatch, Stack]]:
        token = tokens[index]
        for terminal in (self.terminals.get(token.key, ""), token.kind):
            if after := self.shift_terminal(stack, terminal):
                yield TerminalMatch(terminal, index, index + 1), after
        after = self.shift_terminal(stack, "SQL")
        if after and (end := scanner.find_end(index, self.get_accepted(after))) > index:
            yield TerminalMatch("SQL", index, end), after

    def shift_terminal(self, stack: Stack, terminal: str) -> Stack:
        """Return the stack after shifting `terminal`, or an empty stack if it is not accepted."""
        while (action := self._states[stack[-1]].get(terminal)) is not None:
            if action >= 0:
                return (*stack, action)
            rule = self._rules[~action]
            stack = stack[: len(stack) - rule.length]
            stack = (*stack, self._states[stack[-1]][rule.origin])
            if terminal == END and stack[-1] == self._final:
                return stack
        return ()

    def _compute_accepted(self, stack: Stack) -> frozenset[str]:
        """Return the acceptable terminals: keywords and symbols by literal text, others (such as SQL) by name."""
        names = (name for name in self._states[stack[-1]] if name.isupper() and self.shift_terminal(stack, name))
        return frozenset(self.literals.get(name, name) for name in names)


def _collect_symbols(path: _ParsePath | None) -> list[TerminalMatch]:
    symbols = []
    while path:
        symbols.append(path.symbol)
        path = path.previous
    return symbols[::-1]


def _reduce_rule(rule: Production, parts: Sequence[ParseTree | Token], position: int) -> ParseTree | Token:
    children: list[ParseTree | Token | None] = []
    for part in (None if index is None else parts[index] for index in rule.children):
        if not isinstance(part, ParseTree) or not part.rule.startswith("_"):
            children.append(part)
        elif children:
            children += part.children
        else:
            # A list grows by one element per reduction, so copying it would take quadratic time.
            children = part.children
    if rule.inlines_single_child and len(children) == 1 and children[0] is not None:
        return children[0]
    return ParseTree(rule.name, children, parts[0].start if parts else position, position)


@cache
def get_grammar() -> Grammar:
    return Grammar(load_lalr_tables())


def load_lalr_tables() -> LalrTables:
    """Load the tables from `__pycache__` or the user's cache; on a miss, build them and cache if possible."""
    text = _GRAMMAR_PATH.read_text(encoding="utf-8")
    version = zlib.crc32(text.encode() + Path(__file__).read_bytes())
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dmql")
    paths = [_GRAMMAR_PATH.with_name("__pycache__") / "lalr_tables.json", user_cache / "lalr_tables.json"]
    for path in paths:
        with suppress(OSError, ValueError, TypeError):
            saved_version, (states, start, final, rules, terminals) = json.loads(path.read_bytes())
            if saved_version == version:
                return LalrTables(states, start, final, [Production(*fields) for fields in rules], terminals)
    tables = build_lalr_tables(text)
    for path in paths:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps([version, tables]), encoding="utf-8")
            break
    return tables


def build_lalr_tables(text: str) -> LalrTables:
    parser = Lark(text, parser="lalr", lexer="basic")
    tables = parser.parse_interactive("").parser_state.parse_conf
    rule_indices = {rule: index for index, rule in enumerate(parser.rules)}
    states = [
        {str(symbol): target if action is Shift else ~rule_indices[target] for symbol, (action, target) in row.items()}
        for _, row in sorted(tables.states.items())
    ]
    terminals = {terminal.pattern.value: terminal.name for terminal in parser.terminals}
    return LalrTables(states, tables.start_state, tables.end_state, list(map(_convert_rule, parser.rules)), terminals)


def _convert_rule(rule: Any) -> Production:
    symbols = iter(enumerate(rule.expansion))
    children: list[int | None] = []
    for is_absent in rule.options.empty_indices or [False] * len(rule.expansion):
        if is_absent:
            children.append(None)
            continue
        index, symbol = next(symbols)
        if rule.options.keep_all_tokens or not (symbol.is_term and symbol.filter_out):
            children.append(index)
    origin, inlines_single_child = str(rule.origin.name), rule.options.expand1 and not rule.alias
    return Production(origin, str(rule.alias or origin), len(rule.expansion), children, inlines_single_child)
