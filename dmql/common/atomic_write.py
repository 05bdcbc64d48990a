"""Writes files atomically."""

import atexit
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from dmql.errors import Error

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def write_atomically(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield an empty temporary file with the directory and suffix of `path`; rename it to `path` on success."""
    try:
        # If `path` is a symbolic link, replace its target.
        target = Path(os.path.realpath(path))
        _validate_target(path, target, overwrite)
        temp_path = target.with_name(f".dmql-{secrets.token_hex(6)}{path.suffix[:16]}")
        # After Ctrl-C, the process exits without waiting for a library that is still writing.
        cleanup = atexit.register(partial(_remove_temp_file, temp_path))
        try:
            temp_path.touch(exist_ok=False)
            if target.exists():
                shutil.copymode(target, temp_path)
            yield temp_path
            with temp_path.open("rb+") as file:
                os.fsync(file.fileno())
            _commit_file(temp_path, target, overwrite)
        finally:
            cleanup()
            atexit.unregister(cleanup)
    except FileExistsError:
        raise Error(f"{path} already exists", hint="add `with overwrite` to replace it") from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        hint = "nothing was changed; free disk space, or use another path" if error.errno in _DISK_FULL_ERRNOS else None
        raise Error(f"cannot write {path}: {reason}", hint=hint) from None


def _remove_temp_file(temp_path: Path) -> None:
    with suppress(OSError):
        temp_path.unlink()


def _validate_target(path: Path, target: Path, overwrite: bool) -> None:
    if not target.parent.is_dir():
        raise Error(f"there is no directory `{path.parent}`", hint="create it, or use another path")
    if target.exists():
        if not target.is_file():
            raise Error(f"{path} is not a file", hint="specify a file path")
        if not overwrite:
            raise FileExistsError
        if not os.access(target, os.W_OK):
            raise Error(f"{path} is read-only")


def _commit_file(temp_path: Path, target: Path, overwrite: bool) -> None:
    """Move `temp_path` to `target`. A hard link, unlike a rename, fails if another process created `target`."""
    if not overwrite:
        try:
            os.link(temp_path, target)
            return
        except OSError:
            # Some file systems do not support hard links.
            if target.exists():
                raise FileExistsError from None
    temp_path.replace(target)
