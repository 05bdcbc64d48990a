from tests.support import join_notes, to_records

CHANGED = "the source has changed"


def iter_drills(connection, statement, parameters=None, limit=6):
    """Yield up to `limit` evenly spaced rows of the result of `statement`, each with its source rows."""
    records = to_records(connection.execute(statement, parameters))
    assert records, "the statement found nothing to drill through"
    for index in range(0, len(records), -(-len(records) // limit)):
        result = connection.execute(f"drill through row {index + 1}")
        assert CHANGED not in join_notes(result)
        yield records[index], to_records(result)


def to_ids(rows):
    return sorted(row["id"] for row in rows)
