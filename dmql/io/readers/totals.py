"""Removes totals and subtotals: rows that are labeled as such, or unlabeled, and equal the sum of adjacent rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from sqlglot import exp

from dmql.backend.database import Database
from dmql.common.sql import Expression, sql, to_column, with_alias
from dmql.common.text import format_count
from dmql.errors import Error
from dmql.io.read_options import FileRequest, format_excerpt, join_names
from dmql.io.readers.records import KEEP_ROWS_HINT, is_text_value
from dmql.io.type_inference.fields import RawField
from dmql.io.type_inference.number_formats import COMMA, POINT, is_number
from dmql.io.type_inference.string_cleaning import is_blank, normalize_text

_EDGE_ROWS = 50
"""The table is scanned only if this many rows at its start or end include a candidate."""
_MAX_COLUMNS, _LABEL_COLUMNS = 24, 4
_MAX_CANDIDATES = 100_000
_MAX_BOUNDARIES = 100
_MIN_UNLABELED_DIGITS = 3
_WORD = (
    "(?:(?:grand|overall|sub)[- ]?)?(?:totals?|sum|totale|totaal)|(?:gesamt|zwischen)?summe|(?:ins)?gesamt"
    "|итого|[合小总]计"
)
_LABEL = rf"(?i)\s*(?:(?:.*[ (-])?(?:{_WORD})(?:[ :)*].*)?|all)\s*"
_PLAIN_LABEL = re.compile(rf"(?:{_WORD}|all):?", re.IGNORECASE)
_QUALIFIED = "*"
_PARTIAL = " "
"""The label of a row that lacks only its innermost key, as SQL's ROLLUP writes a subtotal."""
_AMOUNT = r"\s*(?:\pL{2,3} )?\PL*(?: \pL{2,3})?\s*"


@dataclass(frozen=True)
class _Candidate:
    rowid: int
    label: str
    position: int
    """The number of rows up to and including this one."""
    values: Sequence[float | None]
    """Each numeric column's value under each decimal mark."""
    sums: Sequence[float]
    """The sums of `values` over the rows up to and including this one."""

    @property
    def label_class(self) -> str:
        """Labels such as `north Total` and `Colgate Total` form one class."""
        return self.label.lower() if not self.has_label or _PLAIN_LABEL.fullmatch(self.label) else _QUALIFIED

    @property
    def has_label(self) -> bool:
        return self.label not in ("", _PARTIAL)


def remove_totals(database: Database, rows: Expression, fields: Sequence[RawField], request: FileRequest) -> list[str]:
    """Delete the totals from the temporary table `rows`, and return notes."""
    fields = fields[:_MAX_COLUMNS]
    if len(fields) < 2 or not (edge := _fetch_edge_rows(database, rows, fields)):
        return []
    suspects = [row for row in edge if any(re.fullmatch(_LABEL, cell) for cell in row[:_LABEL_COLUMNS])]
    suspects += [row for row in (edge[0], edge[-1]) if not row[0] and not any(map(is_text_value, row))]
    numeric = [index for index in range(len(fields)) if any(is_number(row[index]) for row in suspects)]
    measures = [fields[index] for index in numeric if not _is_row_number(edge[:_EDGE_ROWS], index)]
    if not measures:
        return []
    candidates, end = _fetch_candidates(database, rows, fields, measures)
    totals = _select_totals(candidates, end) if len(candidates) < _MAX_CANDIDATES else []
    notes = []
    if totals:
        _check_evidence(totals, request)
        rowids = ",".join(str(total.rowid) for total in totals)
        database.delete_rows(rows, sql("rowid in (select unnest(string_split($ids, ','))::bigint)", ids=rowids))
        count = format_count(len(totals), "row")
        notes.append(f"skipped {count} with the sum of other rows: {_format_labels(totals)}; {KEEP_ROWS_HINT}")
    if kept := [
        row
        for row in candidates
        if row.position in (1, end.position - 1) and row.label != _PARTIAL and row not in totals
    ]:
        notes.append(f"kept {_format_labels(kept)} as data, since such rows do not all sum two or more adjacent rows")
    return notes


def _check_evidence(totals: Sequence[_Candidate], request: FileRequest) -> None:
    """Reject unlabeled totals with so few significant digits that they may equal their sums by coincidence."""
    digits = "".join(re.sub(r"\D", "", f"{value or 0:f}").strip("0") for row in totals for value in row.values[::2])
    if len(digits) < _MIN_UNLABELED_DIGITS and not any(row.has_label for row in totals):
        message = f"row {totals[0].position} of the data in {request.path} has no label and equals a sum of other rows"
        raise Error(message, hint="if it is data, `load` it `with keep_all_rows`; if it is a total, label it `Total`")


def _is_row_number(rows: Sequence[Sequence[str]], index: int) -> bool:
    """Test for an identifier or rank, in which 3 is the sum of the rows beside it by coincidence."""
    cells, numbers = [row[index] for row in rows], [str(number) for number in range(len(rows) + 1)]
    is_sequence = cells in (numbers[:-1], numbers[1:], numbers[:0:-1])
    return is_sequence and (index == 0 or len(rows) > 3)


def _format_labels(rows: Sequence[_Candidate]) -> str:
    return join_names(
        dict.fromkeys(format_excerpt(row.label) if row.has_label else "a row with no label" for row in rows)
    )


def _fetch_edge_rows(database: Database, rows: Expression, fields: Sequence[RawField]) -> list[list[str]]:
    (last,) = database.fetch_row(sql("select max(rowid) from $rows", rows=rows))
    # DuckDB prunes row groups by a range of rowid, but not by a disjunction.
    template = (
        "select cells from (select rowid as id, [$cells] as cells from $rows where rowid < $count union all "
        "select rowid, [$cells] from $rows where rowid >= $start) order by id"
    )
    start = max(_EDGE_ROWS, (last or 0) - _EDGE_ROWS + 1)
    query = sql(template, cells=[field.cell for field in fields], rows=rows, count=_EDGE_ROWS, start=start)
    return [[normalize_text(cell or "") for cell in cells] for (cells,) in database.fetch_rows(query)]


def _fetch_candidates(
    database: Database, rows: Expression, fields: Sequence[RawField], measures: Sequence[RawField]
) -> tuple[list[_Candidate], _Candidate]:
    """Return the rows that may be totals, and a sentinel below the last row."""
    template = "case when regexp_full_match($cell, $pattern) then trim($cell) end"
    labels = [sql(template, cell=field.cell, pattern=_LABEL) for field in fields[:_LABEL_COLUMNS]]
    texts = [field.cell for field in fields if not any(field is measure for measure in measures)]
    is_unlabeled = is_blank(sql("concat($cells)", cells=[fields[0].cell, *texts]))
    keys = fields[: max(1, next(index for index, field in enumerate(fields) if field is measures[0]))]
    template = "case when $is_unlabeled then '' when $lacks_key then $partial end"
    labels.append(sql(template, is_unlabeled=is_unlabeled, lacks_key=is_blank(keys[-1].cell), partial=_PARTIAL))
    label = exp.Coalesce(this=labels[0], expressions=labels[1:])
    amounts = [_parse_amount(field, mark) for field in measures for mark in (POINT, COMMA)]
    values = [with_alias(amount, f"amount_{index}") for index, amount in enumerate(amounts)]
    columns = [to_column(value.alias) for value in values]
    template = "coalesce(sum($value) over (order by id rows unbounded preceding), 0)"
    sums = [sql(template, value=column) for column in columns]
    template = (
        "select id, label, row_number() over (order by id) as position, [$columns], [$sums] "
        "from (select rowid as id, $label as label, $values from $rows) "
        "qualify label is not null or id = max(id) over () order by id desc limit $limit"
    )
    query = sql(template, columns=columns, sums=sums, label=label, values=values, rows=rows, limit=_MAX_CANDIDATES + 1)
    fetched = database.fetch_rows(query)
    _, _, row_count, _, column_sums = fetched[0]
    end = _Candidate(-1, "", row_count + 1, [None] * len(values), column_sums)
    return [_Candidate(*row) for row in reversed(fetched) if row[1] is not None], end


def _parse_amount(field: RawField, mark: str) -> Expression:
    """Parse a cell leniently, since a total's label prevents type inference until the total is removed."""
    template = (
        "case when regexp_full_match($cell, $amount) then try_cast(replace(regexp_replace($cell, $other, '', 'g'), "
        "',', '.') as double) * case when regexp_matches($cell, '[-−(]') then -1 else 1 end end"
    )
    guess = field.speculation
    amount = sql(template, cell=guess.unparsed if guess else field.cell, amount=_AMOUNT, other=f"[^0-9{mark}]")
    if not guess:
        return amount
    return sql("coalesce($amount, try_cast(cast($value as text) as double))", amount=amount, value=guess.value)


def _select_totals(candidates: Sequence[_Candidate], end: _Candidate) -> list[_Candidate]:
    """Return the totals. A label class with any row that is not a sum is a category, such as a brand named Total."""
    start = _Candidate(-1, "", 0, end.values, [0.0] * len(end.sums))
    # An inconclusive match, such as the total of a single row, counts only in a table that has a conclusive one.
    for min_rows in (1, 2):
        remaining = list(candidates)
        while remaining:
            matches: dict[int, bool] = {}
            for ordered in ([start, *remaining], [end, *reversed(remaining)]):
                _match_sums(ordered, matches, min_rows)
            if not (failed := {row.label_class for row in remaining if row.rowid not in matches}):
                if any(matches.values()):
                    return remaining
                break
            # These classes are the most likely to be data, and may hide the sum of another.
            failed = failed & {_QUALIFIED, _PARTIAL} or failed
            remaining = [row for row in remaining if row.label_class not in failed]
    return []


def _match_sums(ordered: Sequence[_Candidate], matches: dict[int, bool], min_rows: int) -> None:
    """Add to `matches` each row that sums the data since an earlier one in `ordered`, and whether it is conclusive."""
    origin, *candidates = ordered
    is_forward = not origin.position
    removed_count, removed = 0, [0.0] * len(origin.sums)
    boundaries = [(0, removed)]
    for row in candidates:
        own = [value or 0.0 for value in row.values]
        count = abs(row.position - origin.position) - 1 - removed_count
        triples = zip(row.sums, own, origin.sums, strict=True)
        gross = [running - value if is_forward else overall - running for running, value, overall in triples]
        sums = _subtract_vectors(gross, removed)
        for index in [] if row.rowid in matches else [*range(len(boundaries))[::-1][:_MAX_BOUNDARIES], 0]:
            span = count - boundaries[index][0]
            if span >= min_rows and _is_sum(row, _subtract_vectors(sums, boundaries[index][1]), span):
                amount_count = span * sum(map(bool, row.values[::2]))
                matches[row.rowid] = span > 1 and amount_count >= (2 if row.has_label else 3)
                del boundaries[index + 1 :]
                break
        if row.rowid in matches:
            removed_count, removed = removed_count + 1, [a + b for a, b in zip(removed, own, strict=True)]
            boundaries.append((count, sums))
        else:
            boundaries.append((count + 1, [a + b for a, b in zip(sums, own, strict=True)]))


def _subtract_vectors(left: Sequence[float], right: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(left, right, strict=True)]


def _is_sum(row: _Candidate, sums: Sequence[float], row_count: int) -> bool:
    """Compare `row` with `sums`. The weaker its label, the more columns must match; the others may be averages."""
    matches = []
    for column in batched(zip(row.values, sums, strict=True), 2, strict=True):
        pairs = [(value, total) for value, total in column if value is not None]
        if pairs and (any(value for value, _ in pairs) or not any(row.values)):
            matches.append(any(_is_rounded(value, total, row_count, row.has_label) for value, total in pairs))
    min_fraction = 1 / 3 if row.label_class == _QUALIFIED else 0 if row.has_label else 1
    return any(matches) and sum(matches) >= min_fraction * len(matches)


def _is_rounded(value: float, total: float, row_count: int, has_label: bool) -> bool:
    """Test whether `value` equals `total`, given that it and each of the rows summed may have been rounded."""
    unit = next((10.0**-digits for digits in range(-6, 9) if round(value, digits) == value), 1e-9)
    tolerance = min(min(unit, 1) * (row_count + 1) / 2, (0.05 if has_label else 0.01) * abs(value))
    if has_label:
        tolerance = max(tolerance, min(unit / 2, (0.01 if unit > 1 else 0.1) * abs(value)))
    return abs(value - total) <= tolerance + 1e-6
