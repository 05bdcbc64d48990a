"""Rounds numbers into narrow buckets for grouping; values in one bucket differ by under 0.2%."""

from dmql.common.sql import Expression, sql

DROPPED_BITS = 43


def round_to_bucket(number: Expression) -> Expression:
    """Round `number` to ten significant bits with Veltkamp's split, which is faster than a logarithm."""
    template = "$x * $factor - ($x * $factor - $x)"
    return sql(template, x=sql("cast($x as double)", x=number), factor=2**DROPPED_BITS + 1)
