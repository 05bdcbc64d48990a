"""Computes what may follow a partial statement."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby

from dmql.errors import Error, Script
from dmql.parser.lalr_driver import END, TerminalMatch, get_grammar
from dmql.parser.lexer import CLOSE_BRACKETS, OPEN_BRACKETS, Token, scan_tokens
from dmql.parser.parser import MAX_TOKENS


@dataclass(frozen=True)
class Continuation:
    keywords: frozenset[str] = frozenset()
    """Keywords and phrases, such as `where` and `in relevance to`."""
    accepts_name: bool = False
    accepts_sql: bool = False
    """Whether SQL may start or continue here. For a plain SQL statement, nothing else is known."""
    can_end: bool = False
    clause: str = ""
    """The last keywords parsed, such as `from` or `compute cube`, which determine the valid names."""
    operands: Mapping[str, str] = field(default_factory=dict)
    """The first name or SQL after each clause's keywords: `{"mine": "associations", "from": "sales"}`."""


def compute_continuation(text: str) -> Continuation:
    """Return what may follow `text`, which excludes the word being typed. In a quote or comment, nothing may."""
    tokens: list[Token] = []
    try:
        for token in scan_tokens(Script(text)):
            tokens.append(token)
            if token.key == ";":
                tokens.clear()
    except Error:
        return Continuation()
    grammar = get_grammar()
    while len(tokens) <= MAX_TOKENS and (frontier := grammar.parse_prefix(tokens)).index < len(tokens):
        parsed = grammar.match_terminals(tokens, allow_prefix=True) if tokens[0].key == "use" else None
        if not isinstance(parsed, list):
            return Continuation(accepts_sql=frontier.index <= 1, can_end=frontier.index <= 1)
        tokens = tokens[parsed[-1].end :]
    if len(tokens) > MAX_TOKENS:
        return Continuation()
    clause, operands = _extract_clauses(text, tokens, frontier.symbols)
    last = frontier.symbols[-1] if tokens else None
    is_in_sql = last is not None and last.terminal == "SQL"
    if last and is_in_sql and not _is_complete_sql(tokens[last.start :]):
        return Continuation(accepts_sql=True, clause=clause, operands=operands)
    accepted = frozenset().union(*map(grammar.get_accepted, frontier.stacks))
    # After `drop result` a name is expected, although `result` could be a dimension before `display as`.
    preferred = reduce(grammar.shift_terminal, (symbol.terminal for symbol in frontier.symbols), grammar.start)
    stacks = frontier.stacks if not preferred or any(grammar.iter_phrases(preferred)) or is_in_sql else ()
    keywords = frozenset(word for stack in stacks for word in grammar.iter_phrases(stack) if word[0].isalpha())
    accepts_sql = is_in_sql or "SQL" in accepted or not tokens
    return Continuation(keywords, "WORD" in accepted, accepts_sql, END in accepted, clause, operands)


def _is_complete_sql(sql: Sequence[Token]) -> bool:
    depth = sum((token.key in OPEN_BRACKETS) - (token.key in CLOSE_BRACKETS) for token in sql)
    return sql[-1].ends_operand and depth <= 0


def _extract_clauses(text: str, tokens: list[Token], symbols: list[TerminalMatch]) -> tuple[str, dict[str, str]]:
    literals = get_grammar().literals
    clause = ""
    operands: dict[str, str] = {}
    for is_keyword, run in groupby(symbols, lambda symbol: literals.get(symbol.terminal, "").isalpha()):
        group = list(run)
        if is_keyword:
            clause = " ".join(literals[symbol.terminal] for symbol in group)
        else:
            operands.setdefault(clause, text[tokens[group[0].start].start : tokens[group[0].end - 1].end])
    return clause, operands
