"""Helpers that run statements and read their results."""

import os
import subprocess
import sys

import pytest

import dmql


def to_records(result):
    return result.to_arrow().to_pylist()


def to_rows(result):
    return [tuple(record.values()) for record in to_records(result)]


def join_notes(result):
    return "\n".join(result.notes)


def capture_error(connection, statement, parameters=None):
    with pytest.raises(dmql.Error) as raised:
        connection.execute(statement, parameters)
    return raised.value


def run_cli(*arguments, stdin="", cwd=None, **environment):
    """Run the command line in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "dmql", *map(str, arguments)],
        input=stdin,
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
