"""Normalizes the whitespace, Unicode and formula guards in cell text."""

import re
import unicodedata

from dmql.common.sql import Expression, sql

_PADDING = " \t\n\r\f\v\0\xa0\u200b\ufeff\u2002\u2003\u2009\u202f\u3000"
_PADDING_CLASS = "[" + "".join(f"\\x{{{ord(character):x}}}" for character in _PADDING) + "]"
_FORMULA_GUARD = r"^'('*[-=+@\t\r])"
"""`export` prefixes an apostrophe to text that a spreadsheet would evaluate as a formula."""
_UNCOMMON_CHARACTER = (
    r"[^\x00-\x7f\x{a1}-\x{2ff}\x{388}-\x{482}\x{2010}-\x{2027}\x{20ac}\x{3041}-\x{3096}\x{30a1}-\x{30ff}"
    r"\x{4e00}-\x{9fff}\x{ac00}-\x{d7a3}]"
)
"""Matches any character outside the common letters and symbols that `normalize_cell` never changes."""
_NO_BREAK_SPACE = "[\xa0\u202f]"

NULL_MARKERS = frozenset(
    "na n/a n.a. n.a nan nat null (null) none nil missing <na> \\n ? - -- --- – — . .. ... … "
    "#n/a #na #div/0! #value! #ref! #name? #num! #null! : * ** *** n.d. n/d (na) (d) (x) [c] [x] [z]".split()
) | {f": {flag}" for flag in "bcdeuz"}
"""The lowercase strings that denote a missing value in a numeric, date or boolean column."""


def normalize_text(text: str) -> str:
    """Apply `normalize_cell` in Python, except that the formula guard is kept."""
    text = text.strip(_PADDING).replace("\r\n", "\n")
    return text if text.isascii() else unicodedata.normalize("NFC", re.sub(_NO_BREAK_SPACE, " ", text))


def strip_formula_guard(text: str) -> str:
    return re.sub(_FORMULA_GUARD, r"\1", text) if text.startswith("'") else text


def can_need_normalizing(cell: Expression) -> Expression:
    """Return a cheap SQL test that lets nearly every cell skip `normalize_cell`."""
    template = (
        "$cell < '(' or suffix($cell, ' ') or suffix($cell, chr(9)) or suffix($cell, chr(0)) "
        "or contains($cell, chr(10)) or (strlen($cell) <> length($cell) and regexp_matches($cell, $uncommon))"
    )
    return sql(template, cell=cell, uncommon=_UNCOMMON_CHARACTER)


def normalize_cell(cell: Expression, *, strip_guard: bool) -> Expression:
    """Return SQL that trims `cell` and normalizes spaces, newlines and Unicode (NFC); blank becomes NULL."""
    trimmed = sql("trim($cell, $padding || chr(0))", cell=cell, padding=_PADDING.replace("\0", ""))
    template = (
        "nfc_normalize(replace(replace(replace($text, chr(13) || chr(10), chr(10)), chr(160), ' '), chr(8239), ' '))"
    )
    text = sql(template, text=trimmed)
    if strip_guard:
        text = sql(r"regexp_replace($text, $guard, '\1')", text=text, guard=_FORMULA_GUARD)
    template = "case when $may_change then nullif($text, '') else $cell end"
    return sql(template, may_change=can_need_normalizing(cell), text=text, cell=cell)


def has_formula_guard(cell: Expression) -> Expression:
    return sql("regexp_matches(trim($cell), $guard)", cell=cell, guard=_FORMULA_GUARD)


def is_blank(cell: Expression) -> Expression:
    is_padding = sql("regexp_full_match($cell, $pattern)", cell=cell, pattern=f"{_PADDING_CLASS}*")
    template = "case when $cell is null then true when $cell >= '!' and $cell < '~' then false else $is_padding end"
    return sql(template, cell=cell, is_padding=is_padding)


def is_null_marker(text: Expression) -> Expression:
    template = "list_contains(string_split($markers, '|'), lower($text))"
    return sql(template, text=text, markers="|".join(sorted(NULL_MARKERS)))
