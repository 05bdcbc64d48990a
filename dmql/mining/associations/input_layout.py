"""Determines the basket keys and the item column from the statement, or infers them from column names."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress, product

from dmql.backend.columns import ColumnType
from dmql.common.arrays import combine_codes, encode_column
from dmql.common.sql import Expression, quote_identifier, sql, to_column, with_alias
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.patterns import ROW_NUMBER, BasketLayout
from dmql.logical.relations import Attribute, Relation, Scan
from dmql.logical.spec import SAMPLE, MiningSpec
from dmql.mining.associations.layout_evidence import PREFIX_ROWS, split_delimited_items
from dmql.physical.backend_selection import sample_rows_by
from dmql.preprocessing.transform import project_attributes
from dmql.statistics.column_profiles import is_identifier_name, split_name

_BASKET_WORDS = frozenset({"basket", "transaction", "trans", "txn", "tid", "order", "invoice", "receipt", "cart"})
_ITEM_WORDS = frozenset({"item", "product", "article", "sku"})
PERSON_WORDS = frozenset({"customer", "cust", "client", "user", "visitor", "patient", "student", "member", "account"})
KEY_SUFFIXES = frozenset({"id", "no", "nr", "num", "number", "key", "code"})
_ITEM_SUFFIXES = KEY_SUFFIXES | {"name", "description", "desc", "title", "label"}
_MAX_SUGGESTIONS = 6


def resolve_groups(spec: MiningSpec) -> MiningSpec:
    """Keep `group_by` only if it names groups of baskets, whose keys are then not attributes to mine."""
    if spec.per and "per row" in spec.clauses:
        raise Error("`per` is given twice", spec.clauses["per row"], "keep one")
    if {key.sql for key in spec.group_by} == {key.sql for key in spec.per}:
        return replace(spec, group_by=())
    keys = {key.key for key in spec.group_by}
    return replace(spec, attributes=tuple(attribute for attribute in spec.attributes if attribute.key not in keys))


def resolve_basket_layout(spec: MiningSpec, context: Context) -> BasketLayout:
    if spec.per and spec.item:
        return BasketLayout(spec.per, spec.item)
    if "per row" in spec.clauses:
        return BasketLayout((), spec.item and (_find_delimited_column([spec.item], spec, context) or spec.item))
    layout = _infer_layout(spec, spec.per, context)
    context.notes.insert(0, f"baskets inferred as `{layout}`")
    return layout


def _find_delimited_column(columns: Sequence[Attribute], spec: MiningSpec, context: Context) -> Attribute | None:
    """Return, as lists, the only one of `columns` that could hold a basket, if its cells are delimited items."""
    texts = [column for column in columns if column.type.is_text and not spec.label]
    named = filter_by_name(texts, _ITEM_WORDS, _ITEM_SUFFIXES)
    keys = filter_by_name(texts, _BASKET_WORDS | PERSON_WORDS, KEY_SUFFIXES)
    candidates = named or [text for text in texts if text not in keys and not is_identifier_name(text.name)] or texts
    return split_delimited_items(candidates[0], spec.scan, context) if len(candidates) == 1 else None


def _infer_layout(spec: MiningSpec, keys: tuple[Attribute, ...], context: Context) -> BasketLayout:
    columns = [spec.item] if spec.item else spec.attributes
    lists = [column for column in columns if column.type.is_list]
    candidates = [keys] if keys else [] if lists else _find_repeating_keys(spec, context)
    if not (candidates or lists) and (spec.item or not spec.has_attribute_list or len(columns) == 1):
        lists = list(filter(None, [_find_delimited_column(columns, spec, context)]))
    if lists and not keys:
        layouts, message = [BasketLayout((), column) for column in lists], "several columns hold lists"
    else:
        message = "the basket and item columns are ambiguous"
        layouts = [
            BasketLayout(candidate, item)
            for candidate in candidates or _find_fallback_keys(spec)
            for item in ([spec.item] if spec.item else _find_item_candidates(spec, candidate, context))
        ]
    if not layouts and keys:
        raise Error("the baskets have no item column", spec.span, "name it with `of ITEM`")
    if len(layouts) > 1:
        raise _build_ambiguity_error(spec, layouts, message)
    return layouts[0] if layouts else BasketLayout()


def _find_repeating_keys(spec: MiningSpec, context: Context) -> list[tuple[Attribute, ...]]:
    """Return the repeating keys named like a basket or, if no column is, a customer's visits."""
    columns = _list_key_columns(spec)
    candidates = [(key,) for key in find_basket_columns(columns)] or _find_visit_keys(columns, spec)
    return [keys for keys in candidates if _has_duplicates(keys, spec.scan, context)]


def _find_visit_keys(columns: list[Attribute], spec: MiningSpec) -> list[tuple[Attribute, ...]]:
    """Return each pair of a customer and a date, or the customer if there is no date, beside an item column."""
    people = filter_by_name(columns, PERSON_WORDS, KEY_SUFFIXES)
    dates = [column for column in columns if column.type.is_date or split_name(column.name)[-1:] in (["date"], ["day"])]
    others = [column for column in columns if column not in (*people, *dates)]
    if not (spec.item or filter_by_name(others, _ITEM_WORDS, _ITEM_SUFFIXES) or (dates and len(others) == 1)):
        return []
    return list(product(people, dates) if dates else product(people))


def _find_fallback_keys(spec: MiningSpec) -> list[tuple[Attribute, ...]]:
    """Return the possible keys for `of ITEM` when none is known to repeat."""
    if not spec.item:
        return []
    named = find_basket_columns(columns := _list_key_columns(spec))
    if not named and len(columns) != 1:
        layouts = [BasketLayout((key,), spec.item) for key in columns]
        raise _build_ambiguity_error(spec, layouts, "no column is named like a basket key")
    return [(key,) for key in named or columns]


def _list_key_columns(spec: MiningSpec) -> list[Attribute]:
    return [column for column in spec.scan.attributes if column != spec.item] if spec.item else list(spec.attributes)


def _find_item_candidates(spec: MiningSpec, keys: tuple[Attribute, ...], context: Context) -> list[Attribute]:
    """Return the columns that could hold the items of the baskets identified by `keys`."""
    others = [attribute for attribute in spec.attributes if attribute.key not in {key.key for key in keys}]
    if len(others) > 1 and spec.has_attribute_list:
        # The user listed all of them, so those that are constant within a basket are attributes of the basket.
        others = _find_varying_columns(others, keys, spec.scan, context) or others
    candidates = find_item_columns(others)
    return (len(candidates) > 1 and _find_varying_columns(candidates, keys, spec.scan, context)) or candidates


def find_basket_columns(attributes: Sequence[Attribute]) -> list[Attribute]:
    """Match basket keys by name. A numeric `total_orders` is a count, as is `orders` if there is no item column."""
    has_items = bool(filter_by_name(attributes, _ITEM_WORDS, _ITEM_SUFFIXES))

    def is_count(attribute: Attribute) -> bool:
        *before, last = split_name(attribute.name.rpartition(".")[2] or attribute.name)
        return attribute.type.is_number and last[:-1] in _BASKET_WORDS and bool(before or not has_items)

    return [column for column in filter_by_name(attributes, _BASKET_WORDS, KEY_SUFFIXES) if not is_count(column)]


def find_item_columns(others: list[Attribute]) -> list[Attribute]:
    """Return the columns named like items, or else the text and list columns, or else all of `others`."""
    likely = filter_by_name(others, _ITEM_WORDS, _ITEM_SUFFIXES)
    return likely or [other for other in others if other.type.is_text or other.type.is_list] or others


def _find_varying_columns(
    columns: list[Attribute], keys: tuple[Attribute, ...], scan: Scan, context: Context
) -> list[Attribute]:
    """Return the `columns` that vary within some basket. No prefix of `scan` can prove that one does not."""
    tests = {f"test_{index}": sql("min($item) <> max($item)", item=column.sql) for index, column in enumerate(columns)}
    query = scan.build_query(
        "select $overall from (select $tests from $rows group by $keys)",
        overall=[sql("bool_or($test)", test=to_column(name)) for name in tests],
        tests=[with_alias(test, name) for name, test in tests.items()],
        keys=[key.sql for key in keys],
    )
    return list(compress(columns, context.fetch_row(query)))


def filter_by_name(attributes: Iterable[Attribute], nouns: frozenset[str], suffixes: frozenset[str]) -> list[Attribute]:
    return [attribute for attribute in attributes if _is_named_like(attribute, nouns, suffixes)]


def _is_named_like(attribute: Attribute, nouns: frozenset[str], suffixes: frozenset[str]) -> bool:
    """Match names such as `order`, `OrderID` and `sales_order_no`, but not `order_date` or `item_price`."""
    words = split_name(attribute.name.rpartition(".")[2] or attribute.name)
    variants = {noun + plural + suffix for noun in nouns for plural in ("", "s") for suffix in ("", *suffixes)}
    return not attribute.type.is_date and any("".join(words[-length:]) in variants for length in (1, 2))


def _has_duplicates(keys: tuple[Attribute, ...], scan: Scan, context: Context) -> bool:
    """Test the unfiltered source, so that `where` cannot change the layout. The first rows usually suffice."""
    values = [key.sql for key in keys]
    if not any(key.type.is_nested for key in keys):
        query = scan.build_query("select $keys from $rows limit $limit", keys=values, limit=PREFIX_ROWS)
        rows = context.database.project_frame(query) or context.fetch_table(query)
        codes, distinct = combine_codes(list(map(encode_column, rows.columns)))
        if len(distinct) < (codes >= 0).sum():
            return True
    key = values[0] if len(values) == 1 else sql("row($keys)", keys=values)
    query = scan.build_query("select count($key) > count(distinct $key) or count(*) = 0 from $rows", key=key)
    return bool(context.fetch_row(query)[0])


def _suggest_label_clause(layouts: list[BasketLayout]) -> list[str]:
    """Suggest `of CODE label NAME` if one candidate item column is named like a code and another like a name."""
    items = [(layout.item, layout.keys) for layout in layouts if layout.item and split_name(layout.item.name)]
    codes = [(item, keys) for item, keys in items if split_name(item.name)[-1] in KEY_SUFFIXES]
    names = [item for item, _ in items if split_name(item.name)[-1] in _ITEM_SUFFIXES - KEY_SUFFIXES]
    if not (codes and names):
        return []
    (code, keys), name = codes[0], names[0]
    return [f"of {quote_identifier(code.name)} label {quote_identifier(name.name)} {BasketLayout(keys)}"]


def _build_ambiguity_error(spec: MiningSpec, layouts: list[BasketLayout], message: str) -> Error:
    others = [] if spec.label else _suggest_label_clause(layouts)
    others += [] if spec.item or spec.per else [str(BasketLayout())]
    return Error(message, spec.clauses["from"], format_layout_hint(spec, layouts, others) or "add `per BASKET`")


def format_layout_hint(spec: MiningSpec, layouts: Sequence[object], others: Sequence[str] = ()) -> str:
    """Return a hint with the complete statement for each of the first few `layouts` and for each of `others`."""
    text = spec.span.text
    for clause in spec.clauses.keys() & {"of", "per", "per row", "over"}:
        text = text.replace(spec.clauses[clause].text, "")
    label = f" label {spec.label.span.text} per " if spec.label and spec.label.span else " per "
    suggestions = [*(str(layout).replace(" per ", label, 1) for layout in layouts[:_MAX_SUGGESTIONS]), *others]
    statements = "".join(f"\n  {' '.join(text.split())} {suffix}" for suffix in suggestions)
    return statements and f"use one of:{statements}"


def pad_empty_list(items: Expression) -> Expression:
    return sql("case when len($items) > 0 then $items else [null] end", items=items)


def unnest_items(rows: Relation, item: Attribute) -> Scan:
    """Return one row per item, with the added column ROW_NUMBER. An empty list yields one row with a NULL item."""
    element = sql("unnest($items)", items=pad_empty_list(item.sql))
    scalar = Attribute(item.name, element, ColumnType(item.type.name.rpartition("[")[0]))
    row_number = Attribute(ROW_NUMBER, sql("row_number() over ()"), ColumnType("BIGINT"))
    columns = [scalar if column.key == item.key else column for column in rows.attributes]
    return project_attributes(rows, [*columns, row_number])


def unnest_generalized_items(
    spec: MiningSpec, layout: BasketLayout, context: Context
) -> tuple[MiningSpec, BasketLayout]:
    """Unnest the item column if it is a list that must be generalized; otherwise return the arguments unchanged."""
    item = layout.item
    if not item or not item.type.is_list or not (item.key in spec.generalize or spec.across_levels):
        return spec, layout
    if not spec.scan.get_attribute(item.name):
        return spec, layout
    scan = unnest_items(sample_rows_by(spec, layout.keys, context), item)
    scalar = scan.get_attribute(item.name) or item
    generalize = {
        key: replace(entry, attribute=scalar) if key == item.key else entry for key, entry in spec.generalize.items()
    }
    attributes = tuple(scalar if attribute.key == item.key else attribute for attribute in spec.attributes)
    # `scan` is already sampled and filtered.
    values = {key: value for key, value in spec.options.values.items() if key != (SAMPLE.name, None)}
    options = replace(spec.options, values=values)
    spec = replace(spec, scan=scan, source=scan, rows=scan, condition=None, options=options)
    layout = BasketLayout(layout.keys or scan.attributes[-1:], scalar)
    return replace(spec, attributes=attributes, generalize=generalize), layout
