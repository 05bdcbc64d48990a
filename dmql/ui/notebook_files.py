"""Opens and saves notebooks, and stores uploads, inside the directory in which the server started."""

import filecmp
import hashlib
import os
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from dmql.common.atomic_write import write_atomically
from dmql.errors import Error
from dmql.parser.scripts import SCRIPT_SUFFIXES, read_script

_MAX_LISTED_FILES, _MAX_LISTED_DIRECTORIES = 200, 2_000


class ConflictError(Error):
    """The operation would overwrite text that this page has not seen."""


@dataclass(frozen=True)
class NotebookDirectory:
    root: Path
    """An absolute path without symbolic links."""
    encoding: str = "utf-8"
    """That of `--encoding`, in which the command line reads scripts too."""

    def resolve_script(self, name: str) -> Path:
        if "\0" in name or not (path := (self.root / name).resolve()).is_relative_to(self.root):
            raise Error(f"{name} is outside {self.root}", hint="start `dmql ui` in a directory that contains it")
        if path.suffix.lower() not in SCRIPT_SUFFIXES:
            raise Error(f"{name} is not a script", hint="a notebook's name ends in .dmql")
        return path

    def list_scripts(self) -> list[str]:
        names = []
        for directory, subdirectories, files in islice(self.root.walk(), _MAX_LISTED_DIRECTORIES):
            subdirectories[:] = sorted(name for name in subdirectories if name[0] != "." and name != "node_modules")
            paths = (directory / name for name in sorted(files) if Path(name).suffix.lower() in SCRIPT_SUFFIXES)
            names += [path.relative_to(self.root).as_posix() for path in paths]
        return names[:_MAX_LISTED_FILES]

    def read_text(self, name: str) -> str | None:
        """Return the text of the script `name`, or None if there is no such file."""
        path = self.resolve_script(name)
        return read_script(path, self.encoding).text if path.exists() else None

    def write_text(self, name: str, text: str, expected_digest: str | None, *, overwrite: bool) -> None:
        """`expected_digest` is that of the file when it was opened, or None for a new file."""
        try:
            is_conflict = bool(existing := self.read_text(name)) and compute_digest(existing or "") != expected_digest
        except Error:
            is_conflict = self.resolve_script(name).exists()
        if is_conflict and not overwrite:
            raise ConflictError(f"{name} {'has changed since it was opened' if expected_digest else 'already exists'}")
        try:
            with write_atomically(self.resolve_script(name), overwrite=True) as temp_path:
                temp_path.write_text(text, encoding=self.encoding)
        except UnicodeEncodeError as error:
            message = f"{text[error.start]!r} cannot be saved in the `--encoding` {self.encoding}"
            raise Error(message, hint="use `load … with encoding` for data files, and restart without it") from None

    def store_upload(self, upload: Path, name: str) -> str:
        """Give the file `upload` the `name`, numbered if a file with other content has it, and return that name."""
        if name != Path(name).name or not name.isprintable() or name[:1] in ("", ".", "~"):
            raise Error(f"{name!r} is not a valid file name", hint="rename the file")
        stem, dot, suffixes = name.partition(".")
        names = (f"{stem}_{number}{dot}{suffixes}" for number in count(2))
        while os.path.lexists(path := self.root / name):
            if path.is_file() and filecmp.cmp(path, upload, shallow=False):
                return name
            name = next(names)
        with write_atomically(path, overwrite=False) as temp_path:
            upload.copy(temp_path)
        return name


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
