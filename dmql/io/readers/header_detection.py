"""Detects the header and the first data row of a file or sheet, and rejects baskets that are loaded as a table."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from operator import not_

from dmql.common.text import format_count
from dmql.errors import Error
from dmql.io.read_options import FileRequest, format_excerpt
from dmql.io.readers.decoding import get_file_suffix
from dmql.io.readers.records import (
    COMMENT_START,
    Record,
    find_footnotes,
    find_typed_columns,
    is_comment,
    is_text_value,
    is_typed_value,
)
from dmql.io.type_inference.date_formats import is_date
from dmql.io.type_inference.number_formats import is_number
from dmql.io.type_inference.string_cleaning import NULL_MARKERS

HEAD_RECORDS = 100
_MAX_COLUMNS = 50_000
_MAX_TITLE_ROWS = 50
_MAX_HEADER_ROWS = 3
_UNIT = re.compile(r"[(\[].{1,20}[)\]]|[^\d\s]{1,10}[23]?")
_YEAR = re.compile(r"(?:19|20)\d\d")
BASKETS_HINT = "if each line is a basket of items, use `load baskets`"
_MIN_DISTINCT_LENGTHS = 3
_MIN_KEY_ROWS = 20
_MIN_NUMBERED_COLUMNS = 6
_COMMON_NAME = re.compile(
    "(?:# )?(?:id|key|code|name|title|label|type|class|category|status|item|product|word|term|tag|text|description"
    "|note|value|field|column|attribute|variable|source|target|parent|child)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TableHeader:
    first_row: int
    """The number of records above the data."""
    names: tuple[str, ...]
    """One name per column; it is empty where the file has none."""
    notes: tuple[str, ...]


def detect_header(records: Sequence[Record], request: FileRequest) -> TableHeader:
    skip = request.options.skip
    nonempty = [index for index, record in enumerate(records) if any(record) and index >= (skip or 0)]
    if not nonempty:
        raise Error(f"{request.path} is empty" + (f" after its first {format_count(skip, 'row')}" if skip else ""))
    if (max_width := max(len(records[index]) for index in nonempty)) > _MAX_COLUMNS:
        message = f"{request.path} has {max_width:,} fields in a row, and a table has at most {_MAX_COLUMNS:,} columns"
        raise Error(message, hint="check its line endings and its `delimiter`, or transpose it")
    rows = _find_table_rows(records, nonempty, request)
    start = rows[0] if skip is not None else _find_table_start(records, rows, request)
    merged = _find_multirow_header(records, rows, start, request)
    if skip is None and not merged and start != rows[0] and request.options.header is not False:
        start = _choose_header_row(records, rows, start, request)
    first, body = records[start], [records[index] for index in rows if index > start]
    width, notes = _count_columns(first, body), list[str]()
    if merged:
        span, names = merged
        notes.append(f"joined {len(span)} header rows into names such as {format_excerpt(max(names, key=len))}")
    elif not _is_header(first, body, request, notes):
        span, names = range(start, start), [""] * width
    else:
        span, names = range(start, start + 1), list(first[:width])
        if body and skip is None and _is_units_row(body[0], body[1:]):
            notes.append(f"skipped the units below the header, {format_excerpt(' '.join(filter(None, body[0])))}")
            span = range(start, rows[rows.index(start) + 1] + 1)
    if titles := [records[index] for index in nonempty if index < span.start]:
        count, title = format_count(len(titles), "row"), format_excerpt(" ".join(filter(None, titles[0])))
        notes.insert(0, f"skipped {count} above the table, from {title}; `skip` sets how many")
    return TableHeader(span.stop, tuple(" ".join(name.split()) for name in names), tuple(notes))


def _choose_header_row(records: Sequence[Record], rows: Sequence[int], start: int, request: FileRequest) -> int:
    """Return `start`, or the row above it if that is no title but a header with an empty name, as in `name,,age`."""
    index = rows[rows.index(start) - 1]
    above, first, body = records[index], records[start], [records[row] for row in rows if row > start]
    cells = list(filter(None, above))
    has_inner_blank = len(above) == len(first) and not all(map(bool, list(dropwhile(not_, above))[: len(cells)]))
    if not has_inner_blank or not all(map(is_text_value, cells)) or _has_common_name(first) or ":" in cells[0]:
        return start
    if _has_common_name(above):
        return index
    named = [column for column in find_typed_columns(body, len(first)) if is_text_value(first[column])]
    if index + 1 < start or len(named) > 1:
        return start
    message = f"row {index + 1} of {request.path}, {_format_record(above)}, may be a title or the header"
    raise Error(message, hint=f"add `with skip {index}` if it is the header, else `with skip {start}`")


def _has_common_name(record: Record) -> bool:
    return any(map(_COMMON_NAME.fullmatch, record))


def _format_record(record: Record) -> str:
    return format_excerpt(",".join(record))


def _find_table_rows(records: Sequence[Record], nonempty: Sequence[int], request: FileRequest) -> list[int]:
    """Return the indexes in `nonempty` without comments and footnotes, which are no evidence for the header."""
    plain = [records[index] for index in nonempty if not records[index][0].startswith("#")]
    if not plain:
        return list(nonempty)
    width = _find_modal_length(plain)
    end = max(find_footnotes(records, width), nonempty[:2][-1] + 1)
    rows = [index for index in nonempty if index < end and not is_comment(records[index], plain[1:], width)]
    rows = list(dropwhile(lambda index: width > 1 and re.match(COMMENT_START, records[index][0]), rows))
    # A comment directly above the data, such as `# x,y`, is the header.
    above = [index for index in nonempty if rows and index < rows[0]][-1:]
    is_header = above and len(records[above[0]]) == width and _is_commented_header(records[above[0]], plain)
    if is_header and not request.columns and request.options.header is not False:
        rows = above + rows
    return sorted({*rows, nonempty[0]}) if request.options.skip is not None or not rows else rows


def _is_commented_header(comment: Record, records: Sequence[Record]) -> bool:
    first, *body = records
    if not all(comment):
        return False
    has_own_header = _has_common_name(first) or _has_typed_column_name(first, body)
    return _is_data(first, body) or (not has_own_header and _has_common_name(comment))


def _find_modal_length(records: Sequence[Record]) -> int:
    """Return the table's field count. Lengths are weighted, since a preamble may have more lines than the table."""
    lengths = Counter(map(len, records))
    modal = max(lengths, key=lambda length: (lengths[length], length > 1))
    repeated = [length for length, count in lengths.items() if count > 1 and length > 1]
    return max([modal, *repeated], key=lambda length: length * lengths[length]) if modal > 1 else modal


def _find_multirow_header(
    records: Sequence[Record], rows: Sequence[int], start: int, request: FileRequest
) -> tuple[range, list[str]] | None:
    """Return the adjacent rows around `start` that form one header, and its names."""
    options = request.options
    if options.header is False or (options.skip is not None if options.header else request.columns):
        return None
    for height in range(_MAX_HEADER_ROWS, 1, -1):
        for top in range(start - height + 1, start + 1):
            span, body = range(top, top + height), [records[index] for index in rows if index >= top + height]
            if body and set(span) <= set(rows) and (names := _join_header_rows([records[i] for i in span], body)):
                # pandas writes the name of the row index on a row of its own.
                if not names[0] and span.stop in rows and body[0][0] and _is_caption(body[0]):
                    return range(top, span.stop + 1), [body[0][0], *names[1:]]
                return span, names
    return None


def _join_header_rows(header: Sequence[Record], body: Sequence[Record]) -> list[str] | None:
    """Prefix the last row's names with the group labels above them, if the names are incomplete without these."""
    *groups, last = header
    parts: list[list[str]] = [[] for _ in last]
    for row in groups:
        labels, label, parents = list[str](), "", [tuple(part) for part in parts]
        for index, cell in enumerate([*row, *[""] * len(last)][: len(last)]):
            label = cell or (label if last[index] and parents[index] == parents[index - 1] else "")
            labels.append(label)
            parts[index] += [label] if label else []
        spanning = {label for label, following in pairwise(labels) if label and label == following}
        if not spanning or not any(row[1:]) or not _are_names(row, body):
            return None
    names = ["_".join(dict.fromkeys(filter(None, [*part, cell]))) for part, cell in zip(parts, last, strict=True)]
    if _has_duplicates(names) or not _are_names(last, body):
        return None
    if not _has_typed_column_name(last, body):
        is_header = len(spanning) > 1 and _has_duplicates(last) and not any(_score_text_cells(last, body))
        return names if is_header else None
    has_one_corner = len({row[0] for row in header} - {""}) < 2
    is_incomplete = len(spanning) > 1 or not all(last) or any(map(is_typed_value, last)) or last[0] == groups[0][0]
    return names if _has_duplicates(last) or (has_one_corner and is_incomplete) else None


def _has_duplicates(names: Record) -> bool:
    return len(set(names) - {""}) < sum(map(bool, names))


def _are_names(record: Record, body: Sequence[Record]) -> bool:
    """Test that the only numbers or dates in `record` are periods that name columns."""
    values = list(filter(is_typed_value, record))
    return all(_YEAR.fullmatch(cell) or is_date(cell) for cell in values) and not (values and _is_data(record, body))


def _score_text_cells(first: Record, body: Sequence[Record]) -> list[int]:
    """Return the evidence that each cell of `first` is a value of its column: 0 for none, 1 if weak, 2 if strong."""
    rows, weights = [row for row in body if len(first) == 1 or list(row) != list(first)], []
    for index, cell in enumerate(first):
        values = [row[index] for row in rows if index < len(row) and row[index]]
        # A column's name can be one of its values, as in a word list or a data dictionary.
        is_key = len(set(values)) == len(values) >= _MIN_KEY_ROWS
        if not values or not is_text_value(cell) or _COMMON_NAME.fullmatch(cell):
            weights.append(0)
        elif (pattern := _to_pattern(cell)) != cell and all(_to_pattern(value) == pattern for value in values):
            weights.append(2)
        else:
            weights.append(0 if is_key else min(2, values.count(cell) + (values[0] == cell)))
    return weights


def _to_pattern(cell: str) -> str:
    """Return what the codes of one series, such as `t1` and `t20`, or all email addresses have in common."""
    return "@" if re.fullmatch(r"\S+@\S+", cell) else re.sub(r"\d+", "#", cell)


def take_first_records[T](records: Iterable[T], request: FileRequest, is_nonempty: Callable[[T], object]) -> list[T]:
    """Return enough `records` for header detection; empty records do not count toward the limit."""
    head, remaining = [], HEAD_RECORDS + (request.options.skip or 0)
    for record in records:
        head.append(record)
        remaining -= bool(is_nonempty(record))
        if not remaining:
            break
    return head


def _is_units_row(record: Record, body: Sequence[Record]) -> bool:
    """Test for short words above numeric or date columns and blanks elsewhere. A dash means no unit."""
    units = {index: cell for index, cell in enumerate(record) if cell.strip("-–—")}
    are_units = all(_UNIT.fullmatch(cell) and not is_typed_value(cell) for cell in units.values())
    if len(body) < 2 or not units or not are_units:
        return False
    is_distinctive = len(record) > 2 or len(set(units.values())) > 1 or all(cell[0] in "([" for cell in units.values())
    has_markers = any(cell.lower() in NULL_MARKERS for cell in units.values())
    return is_distinctive and not has_markers and units.keys() <= find_typed_columns(body, len(record)).keys()


def _find_table_start(records: Sequence[Record], nonempty: Sequence[int], request: FileRequest) -> int:
    """Skip title rows, which have fewer cells than the header. A row that could be data is never skipped."""
    modal_length = _find_modal_length([records[index] for index in nonempty])
    body = [records[index] for index in nonempty if len(records[index]) == modal_length]
    column_count = sum(any(cells) for cells in zip(*body, strict=True))
    candidates = nonempty[:_MAX_TITLE_ROWS]
    if request.options.header is False or (request.columns and not request.options.header):
        return next((index for index in candidates if not len(records[index]) == 1 < modal_length), nonempty[0])
    start = nonempty[0]
    for position, index in enumerate(candidates[1:], 1):
        record, above = records[index], [records[i] for i in candidates[:position]]
        max_cells = max(1 if _is_property(row) else _count_cells(row) for row in above)
        below = [records[i] for i in nonempty[position + 1 :]]
        has_gap = index - candidates[position - 1] > 1
        if max_cells >= column_count:
            # Key-value pairs are as wide as a table of two columns; only an empty row separates them from its header.
            if column_count != 2 or any(is_number(cell) for row in above for cell in row):
                break
            is_header = all(map(is_text_value, record[:2])) and _has_typed_column_name(record, below)
            if has_gap and is_header and index + 1 in nonempty:
                return index
            continue
        if _count_cells(record) <= max_cells or len(record) < modal_length - 1:
            continue
        only_captions = all(len(row) == 1 or (column_count > 2 and _is_caption(row)) for row in above)
        has_evidence = has_gap or _has_typed_column_name(record, below) or _is_sparse(above, column_count)
        if only_captions or (has_evidence and _are_names(record, below)):
            start = index
    return start


def _count_cells(record: Record) -> int:
    """Count non-empty cells, plus an empty first cell in an otherwise full row (an unnamed row index)."""
    return sum(map(bool, record)) + (len(record) > 1 and not record[0] and all(record[1:]))


def _is_property(record: Record) -> bool:
    return record[0].endswith(":") and _count_cells(record) == 2 and not record[1].endswith(":")


def _is_caption(record: Record) -> bool:
    cells = [cell for cell in record if cell]
    return len(cells) == 1 and not is_typed_value(cells[0])


def _is_sparse(records: Sequence[Record], column_count: int) -> bool:
    return all(2 * _count_cells(record) <= column_count for record in records)


def _has_typed_column_name(record: Record, body: Sequence[Record]) -> bool:
    names = (record[index] for index in find_typed_columns(body, len(record)))
    return any(name and name.lower() not in NULL_MARKERS for name in names)


def _count_columns(first: Record, body: Sequence[Record]) -> int:
    """Count the columns. Trailing empty cells form a column only if every record has them."""
    if all(len(record) >= len(first) for record in body if len(record) > 1):
        return len(first)
    return max(index + 1 for record in (first, *body) for index, cell in enumerate(record[: len(first)]) if cell)


def _is_header(first: Record, body: Sequence[Record], request: FileRequest, notes: list[str]) -> bool:
    if request.options.header is not None:
        return request.options.header
    cells, known_names = {cell.lower() for cell in first}, {column.name.lower() for column in request.like.columns}
    if request.columns:
        matches_list = {entry.name.lower() for entry in request.columns} <= cells
        notes += ["read the first row as a header, since it has the names in the column list"] * matches_list
        return matches_list
    is_typed = _is_data(first, body)
    if cells == known_names or (not is_typed and (cells & known_names or _has_typed_column_name(first, body))):
        return True
    weights = _score_text_cells(first, body)
    if is_typed:
        is_ambiguous = _may_name_pivot_columns(first) and not any(weights) and not known_names
    elif any(weights):
        is_ambiguous = sum(weights) < 2 or _has_common_name(first)
    else:
        is_assumed = body and not _has_common_name(first)
        notes += ["read the first row as names; `with no_header` reads it as data"] if is_assumed else []
        return True
    if is_ambiguous:
        reason = "its numbers may name columns" if is_typed else "one of its cells resembles the values below it"
        message = f"the first row of {request.path}, {_format_record(first)}, may be names or data: {reason}"
        raise Error(message, hint="`load` it `with header` or `with no_header`")
    reason = "it has numbers or dates" if is_typed else "its values resemble those below"
    notes.append(f"read the first row as data, since {reason}; `with header` reads it as names")
    return False


def _may_name_pivot_columns(record: Record) -> bool:
    """Test for labels followed by ascending integers, such as the terms in `grade,36,60`."""
    numbers = list(dropwhile(is_text_value, record))
    are_integers = 1 < len(numbers) < len(record) and all(map(str.isdecimal, numbers))
    return are_integers and all(int(left) < int(right) for left, right in pairwise(numbers))


def _is_data(first: Record, body: Sequence[Record]) -> bool:
    """Test whether `first` has numbers or dates wherever `body` does. Years, dates and 0, 1, 2… can be names."""
    if not any(map(is_typed_value, first)) or _has_numbered_columns(first):
        return False
    columns = find_typed_columns(body, len(first))
    pairs = [(first[i], cells) for i, cells in columns.items() if first[i].lower() not in {"", *NULL_MARKERS}]
    has_year_names = all(_YEAR.fullmatch(name) for name, _ in pairs)
    if has_year_names and not all(any(map(_YEAR.fullmatch, cells)) for _, cells in pairs):
        return False
    return bool(pairs) and all(is_typed_value(name) and is_date(name) == is_date(cells[0]) for name, cells in pairs)


def _has_numbered_columns(record: Record) -> bool:
    """Test for pandas' default names, or a pivot table's labels followed by months or hours."""
    numbers = list(dropwhile(lambda cell: not is_typed_value(cell), record))
    sequence = [str(number) for number in range(len(numbers) + 1)]
    if len(numbers) == len(record):
        return len(numbers) > 2 and numbers == sequence[:-1]
    return len(numbers) >= _MIN_NUMBERED_COLUMNS and numbers in (sequence[:-1], sequence[1:])


def validate_table_layout(records: Sequence[Record], header: TableHeader, request: FileRequest) -> None:
    """Reject the basket files that would parse as a table. Most others fail on unequal field counts."""
    options, path = request.options, request.path
    body = [record for record in records[header.first_row :] if any(record)]
    if not body or request.columns or options.header is not None or options.delimiter:
        return
    if all(len(record) == 1 for record in body):
        words = [record[0].split() for record in body]
        if all(line[-1] == "-2" for line in words):
            raise Error(f"{path} contains sequences, not a table", hint="use `load sequences`")
        are_numbers = all(word.isdigit() or is_number(word) for line in words for word in line[:2])
        may_be_spaced = get_file_suffix(path) == ".dat" or (are_numbers and get_file_suffix(path) != ".csv")
        if may_be_spaced and 2 * sum(len(line) > 1 for line in words) > len(words):
            hint = f"{BASKETS_HINT}; if it is a table, set `delimiter ' '`"
            raise Error(f"the values in {path} are separated by spaces", hint=hint)
    first = header.names if any(header.names) else body[0]
    if _is_basket_layout([record for record in records if any(record)], first, body):
        reason = "its lines differ in length, and the first has items that others have too"
        hint = "use `load baskets`; if it is a table, add `with header` or `with no_header`"
        raise Error(f"{path} looks like baskets: {reason}", hint=hint)


def _is_basket_layout(records: Sequence[Record], first: Record, body: Sequence[Record]) -> bool:
    """Test for baskets, which a spreadsheet may have padded with empty cells to equal length."""
    counts = [sum(map(bool, record)) for record in records]
    is_left_aligned = all(all(record[:count]) for record, count in zip(records, counts, strict=True))
    if len(set(counts)) < _MIN_DISTINCT_LENGTHS or not is_left_aligned:
        return False
    if len(set(map(len, records))) >= _MIN_DISTINCT_LENGTHS and 2 * max(map(counts.count, counts)) <= len(counts):
        return True
    names = set(filter(None, first))
    values = {cell for record in body if list(record) != list(first) for cell in record}
    return not any(map(is_typed_value, names)) and 3 * len(names & values) > len(names)
