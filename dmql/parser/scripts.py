"""Reads script files."""

from pathlib import Path

from dmql.errors import Error, Script

SCRIPT_SUFFIXES = frozenset({".dmql", ".sql"})


def read_script(path: Path, encoding: str = "utf-8") -> Script:
    try:
        return Script(path.read_text(encoding).removeprefix("\ufeff"), str(path))
    except UnicodeError:
        raise Error(f"{path} is not {encoding} text", hint="save it as UTF-8, or pass `--encoding`") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
