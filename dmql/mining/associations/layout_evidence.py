"""Recognizes baskets by their values: several items in one text cell, or a column of quantities for each item."""

from collections import defaultdict
from collections.abc import Sequence

from dmql.backend.columns import ColumnType
from dmql.common.sql import sql
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.statistics.column_profiles import ColumnProfile

PREFIX_ROWS = 2_000
_DELIMITERS = "|;,"
_SPLIT_SQL = "list_filter(regexp_split_to_array(trim(cast($cell as text)), $pattern), lambda item: item <> '')"
_MAX_PRESENT_FRACTION = 2 / 3


def split_delimited_items(column: Attribute, rows: Relation, context: Context) -> Attribute | None:
    """Return the text `column` as lists if the cells in a prefix of `rows` hold delimited items, else None."""
    query = rows.build_query("select $cell from $rows limit $limit", cell=column.sql, limit=PREFIX_ROWS)
    cells = {cell for (cell,) in context.fetch_rows(query) if cell}
    for delimiter in _DELIMITERS:
        if _is_item_delimiter(delimiter, [cell.split(delimiter) for cell in cells]):
            context.add_note(f"the items of {column.name} are separated by `{delimiter}`")
            items = sql(_SPLIT_SQL, cell=column.sql, pattern=rf"\s*[{delimiter}]\s*")
            return Attribute(column.name, items, ColumnType("VARCHAR[]"), column.span)
    return None


def _is_item_delimiter(delimiter: str, cells: list[list[str]]) -> bool:
    """In `Paris, France` a part has a fixed index and cells have one length. An item recurs without either."""
    contexts = defaultdict(set)
    for parts in cells:
        for index, part in enumerate(parts):
            contexts[part.strip()].add((index, len(parts)))
    split_count = sum(len(parts) > 1 for parts in cells)
    varying_count = sum(any(len(contexts[part.strip()]) > 1 for part in parts) for parts in cells)
    # Names rarely contain `|`, so it needs no further evidence.
    return 10 * split_count > len(cells) and (delimiter == "|" or 2 * varying_count > len(cells))


def find_quantity_columns(profiles: Sequence[ColumnProfile], rows: Relation, context: Context) -> list[Attribute]:
    """Return the columns of an order-by-product table: most of `profiles`, never negative, and often 0 or NULL."""
    numbers = [profile for profile in profiles if profile.attribute.type.is_number and (profile.minimum or 0) >= 0]
    sparse = [profile for profile in numbers if not profile.minimum or profile.non_null_count < profile.row_count]
    highest = max((profile.maximum or 0 for profile in sparse), default=0)
    if highest <= 1 or len(sparse) < 2 or 2 * len(sparse) <= len(profiles):
        return []
    # A product that is in every order has quantities on the same scale as the others.
    columns = [profile.attribute for profile in numbers if (profile.maximum or 0) <= highest]
    counts = [sql("count(nullif($quantity, 0))", quantity=column.value) for column in columns]
    present_count = sum(context.fetch_row(rows.build_select(*counts)))
    return columns if present_count <= _MAX_PRESENT_FRACTION * len(columns) * profiles[0].row_count else []
