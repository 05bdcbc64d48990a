"""Detects whether replacing a loaded table or a result would lose modifications.

dmql records its own writes as they happen. A checksum reveals those of other clients of a workspace.
"""

import os
from hashlib import sha256

import msgspec

from dmql.backend.database import Database
from dmql.backend.engine import MEMORY
from dmql.catalog.catalog import Definition
from dmql.common.sql import to_sql, to_table_ref
from dmql.errors import Script, redact_passwords


class TrackedTable(Definition, frozen=True, kw_only=True):
    """A table that a statement can recreate. A rerun script reapplies its own modifications."""

    script_key: str | None = msgspec.field(default=None, name="script")
    """Identifies the script that created the table; None once another script modifies it."""
    is_modified: bool = msgspec.field(default=False, name="is_changed")
    checksum: str | None = None
    """The checksum after that script's last write. None in memory, where there is no other client."""

    def list_table_paths(self, database: Database) -> list[tuple[str, str]]:
        """Return the schema and name of each table that a replacement would drop."""
        return [("main", self.name)]


def hash_script(script: Script) -> str:
    """Return a key for `script`. A file is identified by its path, so editing it keeps the key."""
    identity = os.path.realpath(script.path) if script.path else redact_passwords(script.text)
    return sha256(identity.encode(errors="replace")).hexdigest()


def compute_checksum(database: Database, table: TrackedTable) -> str | None:
    """Return a checksum of the column names, types and rows of `table`, in any row order."""
    if database.name == MEMORY:
        return None
    aggregates = "any_value(typeof(dmql_row)), sum(hash(hash(dmql_row)))"
    references = (to_sql(to_table_ref(database.name, *path)) for path in table.list_table_paths(database))
    summaries = [database.fetch_row(f"select {aggregates} from {reference} dmql_row") for reference in references]
    return sha256(repr(summaries).encode()).hexdigest()


def describe_modification(database: Database, table: TrackedTable, script: Script | None, verb: str) -> str | None:
    """Return why `script` must not replace `table`, or None. `verb` is how it was created, such as "loaded"."""
    if table.is_modified and (script is None or table.script_key != hash_script(script)):
        return f"has been modified since it was {verb}"
    if table.checksum == compute_checksum(database, table):
        return None
    if table.checksum is None:
        return f"has no checksum, and may have been modified since it was {verb}"
    return f"has been modified by another client since it was {verb}"
