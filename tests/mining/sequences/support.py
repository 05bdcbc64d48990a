import re

import pyarrow as pa

import dmql
from tests.support import to_rows

SCHEMA = pa.schema({"sequence": pa.int64(), "position": pa.int64(), "item": pa.string()})


def build_event_table(triples):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, triple, strict=True)) for triple in triples], SCHEMA)


def parse_events(text):
    """Return the event table of text such as `a(bc)d; ab`."""
    return build_event_table(
        (sequence, position, item)
        for sequence, events in enumerate(text.split(";"))
        for position, event in enumerate(re.findall(r"\(\w+\)|\w", events))
        for item in event.strip("()")
    )


def format_pattern(pattern):
    return "".join(str(event[0]) if len(event) == 1 else f"({''.join(map(str, event))})" for event in pattern)


def to_pattern_counts(result):
    return {format_pattern(pattern): count for pattern, count, *_ in to_rows(result)}


def mine_pattern_counts(text, clauses):
    return to_pattern_counts(dmql.query(f"mine sequences from t {clauses}", t=parse_events(text)))
