"""Locates `A in B` without a parenthesized list in SQL text, where DuckDB would test a text `B` for a substring."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dmql.errors import Script
from dmql.parser.lexer import OPEN_BRACKETS, OPERATOR_KEYWORDS, Token, scan_tokens
from dmql.parser.sql_fragment_scanner import compute_next_indices

_CANDIDATE = re.compile(r"\bin\b(?!\s*\()", re.IGNORECASE)
_OPERATORS = frozenset("|| | :: . -> ->> + - * / % ^ & $ collate interval".split())
_POSTFIX_KEYWORDS = frozenset({"in", "not", "collate", "over", "filter", "within", "at"})


class InPredicate(NamedTuple):
    start: int
    end: int
    left: str
    right: str
    is_negated: bool
    keyword_start: int


def iter_in_predicates(text: str) -> Iterator[InPredicate]:
    if not _CANDIDATE.search(text):
        return
    tokens = list(scan_tokens(Script(text)))
    next_indices = compute_next_indices(tokens)
    previous_indices = {end: start for start, end in reversed(list(enumerate(next_indices)))}
    for index, token in enumerate(tokens[:-1]):
        if token.key != "in" or not index or tokens[index + 1].key == "(":
            continue
        is_negated = tokens[index - 1].key == "not"
        first = left_end = index - is_negated
        while first and _continues_leftward(tokens, first):
            first = previous_indices[first]
        last = next_indices[index + 1]
        while last < len(tokens) and _continues_rightward(tokens, last):
            last = next_indices[last]
        if first < left_end and not _is_other_syntax([before.key for before in tokens[max(first - 3, 0) : first]]):
            start, end = tokens[first].start, tokens[last - 1].end
            left, right = text[start : tokens[left_end - 1].end], text[tokens[index + 1].start : end]
            yield InPredicate(start, end, left, right, is_negated, token.start)


def _continues_leftward(tokens: Sequence[Token], index: int) -> bool:
    """Return whether the token before `index` belongs to the same operand."""
    before, token = tokens[index - 1], tokens[index]
    if before.key in _OPERATORS:
        return True
    # `select distinct on (a) b in c` has two adjacent operands, whereas `sum(a) over w in c` has one.
    is_adjacent = before.key == ")" and token.kind != "SYMBOL" and token.key not in _POSTFIX_KEYWORDS
    # The lexer takes any word after `as` for a name, even in `create view v as select`.
    is_keyword = before.key in OPERATOR_KEYWORDS | {"for"} and tokens[index - 2].key != "."
    return before.ends_operand and not is_keyword and not is_adjacent


def _continues_rightward(tokens: Sequence[Token], index: int) -> bool:
    return tokens[index].key in _OPERATORS | OPEN_BRACKETS or tokens[index - 1].key in _OPERATORS


def _is_other_syntax(preceding: list[str]) -> bool:
    """Match `position(a in b)`, and `for a in b` or `for a, i in b` in a list comprehension or a pivot."""
    return preceding[-2:] == ["position", "("] or preceding[-1:] == ["for"] or preceding[::2] == ["for", ","]
