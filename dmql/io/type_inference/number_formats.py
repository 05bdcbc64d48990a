"""Detects number formats in text, with patterns that mean the same in Python and in DuckDB."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from dmql.io.type_inference.value_formats import ValueFormat

POINT, COMMA = ".", ","
_MAX_INT64 = 2**63 - 1

_CURRENCY = re.compile(r"(?:US|R|A|C|HK|NZ)?[$€£¥₹₩₽₺₪฿]|\b(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|kr|zł|Kč|Rs)(?= |$)")
_NUMBER_LIKE = re.compile(r"(?:[^\w]{0,3}|[^\W\d]{1,3}[ .$])\d[\d.,' ]*(?:[eE]\d+|[-+)%€$]| [^\W\d]{1,3})?")
_INFINITY = "[-+]?(?:[iI]nf(?:inity)?|INF)"

_FLAG = r" [bdefpru]{1,2}| ?[(\[][bdefpru][)\]]| ?[*†]{1,3}"
"""A statistical flag, such as `p` for provisional, or a footnote symbol."""
_FLAG_SUFFIX = re.compile(rf"(?<=[\d%])(?:{_FLAG})$")
_LABEL_LIKE = re.compile(r"\d{1,2}(?: [a-z]{1,2})?")

_INTEGER_FAST_TEST = "cast($value as text) = $cell"
# A cast alone would accept 007, 1_000 and 1E5 as numbers, and round a 20-digit identifier.
_FLOAT_FAST_TEST = (
    "(($cell >= '1' and $cell < ':') or prefix($cell, '0{mark}') or $cell = '0' or ($cell >= '-1' and $cell < '-:') "
    "or prefix($cell, '-0{mark}')) and not contains($cell, '_') and not contains($cell, 'E') "
    "and abs(try_cast($value as double)) < 1e15"
)


def detect_number_formats(
    samples: Sequence[str], marks: Sequence[str], *, is_declared: bool = False
) -> list[ValueFormat]:
    """Return, for each decimal mark in `marks`, the simplest format that parses all `samples`.

    If `is_declared` (as numeric), codes such as 007 are numbers too, and the value is the number as text.
    """
    candidates = [_detect_format(samples, mark, is_declared) for mark in marks]
    formats = [candidate for candidate in candidates if candidate]
    if not formats and _has_flags(samples):
        unflagged = [_FLAG_SUFFIX.sub("", sample) for sample in samples]
        formats = [_allow_flags(fmt) for mark in marks if (fmt := _detect_format(unflagged, mark, is_declared))]
    return formats[:1] if formats and not formats[0].convention else formats


def _has_flags(samples: Sequence[str]) -> bool:
    """A suffix on every value is a unit, and a letter after small integers is part of a label such as seat `12 b`."""
    is_partial = 0 < sum(bool(_FLAG_SUFFIX.search(sample)) for sample in samples) < len(samples)
    return is_partial and not all(map(_LABEL_LIKE.fullmatch, samples))


def _allow_flags(plain: ValueFormat) -> ValueFormat:
    value = plain.value.replace("$cell", f"regexp_replace($cell, '(?:{_FLAG})$', '')")
    note = "removed the flags after numbers, as in `120 p` or `120*`" + (f", and {plain.note}" if plain.note else "")
    pattern = f"(?:{plain.pattern})(?:{_FLAG})?"
    return replace(plain, value=value, fast_test=None, pattern=pattern, note=note, is_reversible=False)


def format_round_trip(value: float) -> str:
    """Return text that parses back to `value`, without a fractional part if it is an integer."""
    return str(int(value)) if value.is_integer() and abs(value) < 1e15 else repr(value)


def is_number(text: str) -> bool:
    return bool(detect_number_formats([text], (POINT, COMMA), is_declared=True))


def is_number_like(text: str) -> bool:
    """Return whether a user might expect `text` to be a number, as with `007` or `5 kg`."""
    return bool(_NUMBER_LIKE.fullmatch(text))


def _detect_format(samples: Sequence[str], mark: str, is_declared: bool) -> ValueFormat | None:
    convention = mark if any(POINT in sample or COMMA in sample for sample in samples) else None
    note = "read with a decimal comma" if convention == COMMA else None
    text = "$cell" if mark == POINT else "replace($cell, ',', '.')"
    if not is_declared and _match_all(pattern := _build_integer_pattern(convention), samples):
        if any(abs(int(sample.partition(mark)[0])) > _MAX_INT64 for sample in samples):
            return None
        if convention:
            return ValueFormat("BIGINT", f"try_cast({text} as BIGINT)", None, pattern, convention=convention, note=note)
        return ValueFormat("BIGINT", "try_cast($cell as BIGINT)", _INTEGER_FAST_TEST, pattern, is_reversible=True)
    if _match_all(pattern := _build_float_pattern(mark, is_declared), samples):
        fast_test = _FLOAT_FAST_TEST.format(mark=mark) + ("" if mark == POINT else " and not contains($cell, '.')")
        type_name = "VARCHAR" if is_declared else "DOUBLE"
        value = f"try_cast({text} as {type_name})"
        return ValueFormat(type_name, value, fast_test, pattern, convention=convention, note=note)
    return _detect_accounting_format(samples, mark, convention, is_declared)


def _detect_accounting_format(
    samples: Sequence[str], mark: str, convention: str | None, is_declared: bool
) -> ValueFormat | None:
    """Detect thousands separators, one consistent currency or percent sign, and accounting negatives."""
    currency = next((match[0] for sample in samples if (match := _CURRENCY.search(sample))), None)
    unit = "%" if any("%" in sample for sample in samples) else currency
    is_integer = not is_declared and unit != "%" and not any(mark in sample for sample in samples)
    pattern = _build_accounting_pattern(mark, unit, is_integer, is_declared)
    if not _match_all(pattern, samples):
        return None
    digits = f"replace(regexp_replace($cell, '[^0-9{mark}]', '', 'g'), ',', '.')"
    text = f"case when regexp_matches($cell, '[-−–(]') then '-' else '' end || {digits}"
    if unit and unit != "%":
        text = f"case when regexp_matches($cell, '[0-9]') then {text} else '0' end"
    if unit == "%":
        text, note = f"{text} || 'e-2'", "percentages read as fractions"
    else:
        note = f"read as numbers{f' in {unit}' if unit else ''}, written like 1{_swap_mark(mark)}234{mark}5"
    type_name = "VARCHAR" if is_declared else "BIGINT" if is_integer else "DOUBLE"
    return ValueFormat(type_name, f"try_cast({text} as {type_name})", None, pattern, convention=convention, note=note)


def _match_all(pattern: str, samples: Sequence[str]) -> bool:
    return all(map(re.compile(pattern, re.ASCII).fullmatch, samples))


def _swap_mark(mark: str) -> str:
    return COMMA if mark == POINT else POINT


@cache
def _build_integer_pattern(mark: str | None) -> str:
    """Also accept 12.0 if there is a `mark`, as written by programs that store integers as floats."""
    return r"-?(?:0|[1-9]\d{0,18})" + (f"(?:[{mark}]0)?" if mark else "")


@cache
def _build_float_pattern(mark: str, is_declared: bool) -> str:
    """Exclude codes unless `is_declared`: 007, 1E5, +4930123456, and more digits than a float holds."""
    if is_declared:
        return rf"[-+]?(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:[eE][-+]?\d+)?|{_INFINITY}"
    integer = r"(?:0|[1-9]\d*)"
    return (
        rf"-?(?:0|[1-9]\d{{0,14}})|[-+]?{integer}?[{mark}]\d+(?:[eE][-+]?\d{{1,3}})?"
        rf"|[-+]?[1-9](?:e[-+]?|E[-+])\d{{1,3}}|[-+]?0[eE][-+]0+|\+(?:0|[1-9]\d{{0,5}})|{_INFINITY}"
    )


@cache
def _build_accounting_pattern(mark: str, unit: str | None, is_integer: bool, is_declared: bool) -> str:
    groups = [rf"[1-9]\d{{0,2}}(?:[{separator}]\d{{3}}){{1,4}}" for separator in (_swap_mark(mark), " ", "'’")]
    lakhs = [r"[1-9]\d?(?:,\d\d){1,5},\d{3}"] if mark == POINT else []
    integer = "(?:" + "|".join([r"\d+" if is_declared else r"0|[1-9]\d{0,14}", *groups, *lakhs]) + ")"
    fraction = rf"{integer}?[{mark}]\d+"
    digits = integer if is_integer else f"(?:{integer}|{fraction})"
    sign = re.escape(unit or "")
    if unit == "%":
        return rf"[-−–+]?{digits} ?%|\({digits} ?%\)|0"
    amount = f"(?:(?:{sign} *)?{digits}|{digits} *{sign})" if unit else digits
    forms = [f"[-−–]?{amount}", rf"\({amount}\)", r"\+(?:0|[1-9]\d{0,5})"]
    # Among integers `2-` is a school grade; among decimals it is a debit.
    forms += [] if is_integer else [f"{digits}-", rf"\+{fraction}"]
    forms += [rf"{sign} *(?:[-−–]{digits}|\({digits}\))", rf"\+{sign}{digits}"] if unit else []
    # A spreadsheet's accounting format writes zero as a dash beside the currency sign.
    forms += [f"{sign} *[-–]|[-–] *{sign}"] if unit else []
    return "|".join(forms)
