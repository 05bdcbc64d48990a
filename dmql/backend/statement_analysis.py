"""Determines what a SQL statement reads and writes from its text. When in doubt, it reports too much."""

import re
from functools import lru_cache
from itertools import chain, pairwise

import sqlglot
from sqlglot import exp

from dmql.errors import Error, Script
from dmql.parser.lexer import Token, scan_tokens, unquote_text

_READ_ONLY = re.compile(r"\s*(select|from|describe|explain \(format json\))\s", re.IGNORECASE)
_SIMPLE_WRITE = re.compile(r"\s*(create|drop|insert|update|delete|comment)\s", re.IGNORECASE)
_TIMEZONE_SETTING = re.compile(r"""\s*(set|reset)\s+(\w+\s+)?"?time\s*zone\b""", re.IGNORECASE)
_WRITE_KEYWORDS = frozenset("insert update delete merge truncate alter create copy drop rename".split())
_WRITE_KEYWORD = re.compile(rf"\b(?:{'|'.join(_WRITE_KEYWORDS)})\b", re.IGNORECASE)
_TARGET_PREFIXES = frozenset(
    "or replace ignore into from only to local global temp temporary unlogged recursive table view macro function "
    "if not exists .".split()
)
"""The tokens that may stand between a write keyword and its target. Most are not reserved, so may be the target."""
_END = Token("SYMBOL", ";", 0, 0, False, ";")


def is_read_only(text: str) -> bool:
    return bool(_READ_ONLY.match(text))


def is_simple_write(text: str) -> bool:
    """Return whether `text` is a write that controls no transaction and replaces only tables that it names."""
    return bool(_SIMPLE_WRITE.match(text)) and ";" not in text


def parse_timezone_command(text: str) -> str | None:
    """Return `set` or `reset` if `text` changes the time zone."""
    match = _TIMEZONE_SETTING.match(text)
    return match[1].lower() if match else None


def find_write_targets(text: str, *, include_qualifiers: bool = False) -> set[str]:
    """Return the lowercase unqualified names of the tables, views and macros that `text` may change."""
    if is_read_only(text) or not (keywords := list(_WRITE_KEYWORD.finditer(text))):
        return set()
    targets, expects_target = set(), False
    try:
        for token, following in pairwise(chain(scan_tokens(Script(text)), [_END])):
            if expects_target and token.kind == "ESCAPED":
                return _split_words(text)
            # `copy t to …` only reads, and `rename a to b` names a column.
            if expects_target and following.key != "to" and (include_qualifiers or following.key != "."):
                targets.add(_get_name(token))
            is_prefix = token.key in _TARGET_PREFIXES or following.key == "."
            expects_target = token.key in _WRITE_KEYWORDS or (expects_target and is_prefix)
            # The rest only reads, and generated queries are long.
            if not expects_target and token.start > keywords[-1].start():
                break
    except Error:
        return _split_words(text)
    return targets


def extract_identifiers(text: str) -> set[str]:
    """Return, in lowercase, every token of `text` that could name a table."""
    try:
        return {_get_name(token) for token in scan_tokens(Script(text)) if token.kind in ("WORD", "QUOTED")}
    except Error:
        return _split_words(text)


@lru_cache
def extract_table_names(text: str) -> frozenset[str]:
    """Return the tables and macros that `text` reads, or all identifiers if it cannot be parsed."""
    tree = try_parse_statement(text)
    if tree is None or isinstance(tree, exp.Command):
        return frozenset(extract_identifiers(text))
    query = tree.expression if isinstance(tree, exp.Create) else tree
    return frozenset(node.name.lower() for node in (query.find_all(exp.Table, exp.Anonymous) if query else ()))


def try_parse_statement(text: str) -> exp.Expr | None:
    try:
        return sqlglot.parse_one(text, read="duckdb")
    except sqlglot.errors.SqlglotError, RecursionError:
        return None


def _get_name(token: Token) -> str:
    return (unquote_text(token.text) if token.kind in ("QUOTED", "STRING") else token.text).lower()


def _split_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
