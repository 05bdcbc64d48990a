"""Identifies a model's training rows, so that `evaluate` can report a test on them."""

from hashlib import blake2b

from msgspec import Struct
from sqlglot import exp

from dmql.common.sql import to_sql
from dmql.context import Context
from dmql.logical.relations import Relation, Sample, Where


class TrainingProvenance(Struct, frozen=True):
    queries: tuple[str, ...] = ()
    """The result of `digest_queries` for the training rows."""
    checksum: str | None = None
    """A checksum of their raw values, if validation computed one."""


def digest_queries(rows: Relation, context: Context) -> tuple[str, ...]:
    """Return a digest of the query of `rows`, then one for each relation that it filters or samples."""
    query, values = rows.to_query(), {name.lower(): value for name, value in context.parameters.items()}
    arguments = [values.get(placeholder.name.lower()) for placeholder in query.find_all(exp.Placeholder)]
    digest = blake2b(repr((to_sql(query).lower(), arguments)).encode(), digest_size=8).hexdigest()
    return digest, *(digest_queries(rows.input, context) if isinstance(rows, Where | Sample) else ())


def has_common_rows(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Return whether one of two results of `digest_queries` selects a subset of the other's rows."""
    return bool(first and second) and (first[0] in second or second[0] in first)
