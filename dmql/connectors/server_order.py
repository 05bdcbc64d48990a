"""Makes a query order enums and IP addresses as their server does, where DuckDB would compare their text."""

from collections.abc import Collection, Sequence

from sqlglot import exp

from dmql.backend.database import Parameters
from dmql.common.sql import Expression, sql
from dmql.connectors.connector import RemoteColumn

_ORDER_COMPARISONS = (exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Between)
_BITS = (
    "array_to_string(list_transform(list_filter(string_split($text, ':'), lambda dmql_part: dmql_part <> ''), "
    "lambda dmql_part: case when contains(dmql_part, '.') then array_to_string(list_transform("
    "string_split(dmql_part, '.'), lambda dmql_octet: lpad(bin(dmql_octet::integer), 8, '0')), '') "
    "else lpad(bin(('0x' || dmql_part)::integer), 16, '0') end), '')"
)


def apply_server_order(tree: Expression, columns: Sequence[RemoteColumn], parameters: Parameters) -> None:
    """Rewrite `tree`, which reads the remote `columns`, in place."""
    if labels := {label for column in columns for label in column.labels}:
        _cast_enum_labels(tree, labels, parameters)
    if names := {column.name.lower() for column in columns if column.is_address}:
        _use_address_keys(tree, names)


def _cast_enum_labels(tree: Expression, labels: Collection[str], parameters: Parameters) -> None:
    """Give a label the type of the operand that it is compared with, which changes nothing unless that is an enum."""
    values = {name.lower(): value for name, value in parameters.items() if isinstance(value, str)}

    def is_label(node: Expression) -> bool:
        text = values.get(node.name.lower()) if isinstance(node, exp.Placeholder) else node.is_string and node.name
        return text in labels

    for comparison in list(tree.find_all(*_ORDER_COMPARISONS)):
        operands = list(comparison.iter_expressions())
        if typed := next((operand for operand in operands if operand.find(exp.Column)), None):
            for label in filter(is_label, operands):
                label.replace(sql("cast_to_type($label, $typed)", label=label, typed=typed))


def _use_address_keys(tree: Expression, names: set[str]) -> None:
    """An address is text with no type of its own, so it is recognized by the name of its column or of an alias."""

    def is_address(node: Expression) -> bool:
        node = node.unalias()
        return is_address(node.this) if isinstance(node, exp.Min | exp.Max) else _get_column_name(node) in names

    for alias in reversed(list(tree.find_all(exp.Alias))):
        if is_address(alias):
            names.add(alias.alias.lower())
        elif alias.alias.lower() in names:
            names.remove(alias.alias.lower())
    for comparison in list(tree.find_all(*_ORDER_COMPARISONS)):
        if any(map(is_address, operands := list(comparison.iter_expressions()))):
            for operand in operands:
                operand.replace(_build_address_key(operand))
    for term in list(tree.find_all(exp.Ordered)):
        key, query = term.this, term.parent and term.parent.parent
        if key.is_int and isinstance(query, exp.Select) and not query.is_star:
            key = query.expressions[int(key.name) - 1].unalias()
        if is_address(key) and not isinstance(query, exp.SetOperation):
            term.set("this", _build_address_key(key))
    for extremum in list(tree.find_all(exp.Min, exp.Max)):
        if is_address(extremum) and not extremum.expressions:
            template = "arg_min($value, $key)" if isinstance(extremum, exp.Min) else "arg_max($value, $key)"
            extremum.replace(sql(template, value=extremum.this, key=_build_address_key(extremum.this)))


def _get_column_name(node: Expression) -> str | None:
    return node.name.lower() if isinstance(node, exp.Column) else None


def _build_address_key(address: Expression) -> Expression:
    """Return text that sorts by IP version, then by the bits of the network, then by those of the whole address."""
    host = sql("split_part($address, '/', 1)", address=address)
    head, tail = (sql(_BITS, text=sql("split_part($host, '::', $part)", host=host, part=part)) for part in (1, 2))
    length = sql("case when contains($address, ':') then 128 else 32 end", address=address)
    template = "rpad(coalesce($head, ''), $length - length($tail)::integer, '0') || $tail"
    bits = sql(template, head=head, length=length, tail=sql("coalesce($tail, '')", tail=tail))
    prefix_length = sql("coalesce(try_cast(split_part($address, '/', 2) as integer), 128)", address=address)
    template = "case when $address is not null then ($length // 32) || left($bits, $prefix_length) || ' ' || $bits end"
    return sql(template, address=address, length=length, bits=bits, prefix_length=prefix_length)
