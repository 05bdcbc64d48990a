"""Tokenizes a script, following SQL's rules for strings, identifiers and comments."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dmql.errors import Error, Script, Span

_TOKEN = re.compile(
    r"""
      (?P<SPACE>     [\s\ufeff]+ | --[^\n]* )
    | (?P<COMMENT>   /\* )
    | (?P<ESCAPED>   [eE]'(?:[^'\\]|\\.|'')*+' | \$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$ )
    | (?P<STRING>    '(?:[^']|'')*+' | \u2018[^\u2018\u2019\n]*\u2019 )
    | (?P<QUOTED>    "(?:[^"]|"")*+" | [“”„][^“”„"\n]*[“”"] )
    | (?P<NUMBER>    (?:\$?[0-9]+(?:_[0-9]+)*(?:\.[0-9]+)? | \.[0-9]+) (?:[eE][-+]?[0-9]+)? )
    | (?P<WORD>      [^\W\d][\w$]* (?:\#(?!\w))? )
    | (?P<UNCLOSED>  ['"] | \$(?:[^\W\d]\w*)?\$ )
    | (?P<SYMBOL>    \.\.\. | \.[ ]\.[ ]\. | \.\. | :: | := | => | ->> | -> | <= | >= | <> | != | . )
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_DELIMITER = re.compile(r"/\*|\*/")
_PARAMETER = re.compile(r":[^\W\d]\w*")

# After one of these words, SQL still needs an operand.
OPERATOR_KEYWORDS = frozenset(
    """all and any as between by case collate distinct else escape exists from glob having ilike in interval is
    join like limit not offset on or qualify returning select set similar some then to using values when
    where""".split()
)
# Maps the textbook's typeset symbols to their ASCII equivalents.
SYMBOL_ALIASES = {
    "≥": ">=",
    "≤": "<=",
    "≠": "<>",
    "∧": "and",
    "\N{LOGICAL OR}": "or",
    "∈": "in",
    "⇒": "=>",
    "→": "=>",
    "…": "...",
    ". . .": "...",
    "\N{MINUS SIGN}": "-",
}
OPEN_BRACKETS = frozenset("([{")
CLOSE_BRACKETS = frozenset(")]}")


class IncompleteStatementError(Error):
    """The input ends in the middle of a statement, so more input may make it valid."""


class Token(NamedTuple):
    kind: str
    """WORD, QUOTED, STRING, ESCAPED, NUMBER, PARAMETER or SYMBOL."""
    text: str
    start: int
    end: int
    ends_operand: bool
    """Whether a SQL expression can end after this token."""
    key: str
    """The normalized text by which the grammar matches a keyword or symbol."""


def scan_tokens(script: Script) -> Iterator[Token]:
    """Yield the tokens of `script`, skipping whitespace and comments."""
    text, position = script.text, 0
    previous: list[Token] = []
    brackets: list[str] = []
    while match := _TOKEN.match(text, position):
        kind, position = str(match.lastgroup), match.end()
        if kind == "UNCLOSED":
            span = Span(script, match.start(), position)
            raise IncompleteStatementError("unclosed quote", span, f"close it with {match[0]}")
        if kind == "COMMENT":
            position = _find_comment_end(script, match.start())
        elif kind != "SPACE":
            name = _PARAMETER.match(text, match.start())
            if name and _is_parameter_start(match.start(), previous, brackets):
                kind, position = "PARAMETER", name.end()
            elif match[0] in OPEN_BRACKETS:
                brackets.append(match[0])
            elif match[0] in CLOSE_BRACKETS:
                del brackets[-1:]
            lexeme = text[match.start() : position]
            key = SYMBOL_ALIASES.get(lexeme, lexeme.lower()) if kind in ("WORD", "SYMBOL") else ""
            token = Token(kind, lexeme, match.start(), position, _is_operand_end(kind, lexeme, previous), key)
            previous = [*previous[-3:], token]
            yield token


def unquote_text(text: str) -> str:
    """Return the content of a STRING or QUOTED token."""
    return text[1:-1].replace(text[0] * 2, text[0])


def _find_comment_end(script: Script, start: int) -> int:
    depth = 0
    for delimiter in _COMMENT_DELIMITER.finditer(script.text, start):
        depth += 1 if delimiter[0] == "/*" else -1
        if not depth:
            return delimiter.end()
    raise IncompleteStatementError("unclosed comment", Span(script, start, start + 2), "close it with */")


def _is_parameter_start(colon: int, previous: list[Token], brackets: list[str]) -> bool:
    """Distinguish the parameters in `x = :a` and `top :a` from the colons in `x[1:a]`, `x[:a]` and `{'k':a}`."""
    if not previous:
        return True
    last = previous[-1]
    if last.key == "[" and len(previous) > 1:
        return not (previous[-2].ends_operand and previous[-2].end == last.start)
    if not last.ends_operand:
        return True
    return last.kind == "WORD" and last.end < colon and brackets[-1:] not in (["["], ["{"])


def _is_operand_end(kind: str, text: str, previous: list[Token]) -> bool:
    keys = [token.key for token in previous]
    if kind == "WORD":
        return text.lower() not in OPERATOR_KEYWORDS or keys[-1:] in (["."], ["as"])
    if text == "%":
        is_sample_size = keys[-2:-1] in (["sample"], ["tablesample"])
        return is_sample_size or keys[-1:] == ["count"] or keys == ["count", "(", "*", ")"]
    return kind != "SYMBOL" or text in CLOSE_BRACKETS
