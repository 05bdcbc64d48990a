"""Keeps unsaved notebooks in the user's state directory, so that they survive a reload or a restart."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from threading import Lock

import msgspec

from dmql.common.atomic_write import write_atomically
from dmql.common.state_directory import get_state_directory
from dmql.errors import Error, redact_passwords
from dmql.ui.cell_text import join_cells, split_cells
from dmql.ui.notebook_files import ConflictError, NotebookDirectory, compute_digest


class NotebookCell(msgspec.Struct, frozen=True):
    id: str
    text: str


class Notebook(msgspec.Struct, frozen=True):
    path: str | None
    """Relative to the starting directory; None until the notebook is first saved."""
    cells: tuple[NotebookCell, ...]
    digest: str | None = None
    """That of the file's text when it was opened or last saved."""
    is_modified: bool = False
    revision: int = 0
    """Increases with each change, so that a second browser tab cannot overwrite newer text."""


@dataclass
class DraftStore:
    directory: NotebookDirectory
    notebook: Notebook = field(default_factory=lambda: Notebook(None, ()))
    """The open notebook."""
    _saved_texts: list[str] = field(default_factory=list)
    """The cells of its file, as opened or last saved. Typing never reads the file, which may have become unreadable."""
    _lock: Lock = field(default_factory=Lock)

    def open_notebook(self, path: str | None) -> Notebook:
        """Open the draft of `path` if it has one, or else its file. No statement runs."""
        if path is not None:
            path = self._normalize_path(path)
        text = None
        if (draft_path := self._get_draft_path(path)).exists():
            notebook = msgspec.json.decode(draft_path.read_bytes(), type=Notebook)
            with suppress(Error):
                text = self.directory.read_text(path) if path else None
        else:
            text = self.directory.read_text(path) if path else None
            cells = tuple(NotebookCell(token_hex(8), cell) for cell in split_cells(text or ""))
            notebook = Notebook(path, cells, None if text is None else compute_digest(text))
        with self._lock:
            self._saved_texts = split_cells(text or "")
            return self._set_notebook(notebook)

    def refresh_notebook(self) -> Notebook:
        """Open the file again if another program has changed it, and the notebook has no unsaved text."""
        notebook = self.notebook
        with suppress(Error):
            text = self.directory.read_text(notebook.path) if notebook.path and not notebook.is_modified else None
            if text is not None and compute_digest(text) != notebook.digest:
                return self.open_notebook(notebook.path)
        return notebook

    def list_draft_paths(self) -> list[str | None]:
        drafts = self._get_draft_path(None).parent.glob("*.json")
        return [msgspec.json.decode(draft.read_bytes(), type=Notebook).path for draft in drafts]

    def update_cells(self, cells: tuple[NotebookCell, ...], revision: int) -> Notebook:
        with self._lock:
            self._check_revision(revision)
            is_modified = join_cells(cell.text for cell in cells) != join_cells(self._saved_texts)
            notebook = self._set_notebook(msgspec.structs.replace(self.notebook, cells=cells, is_modified=is_modified))
            if is_modified:
                self._write_draft(notebook)
            else:
                self.discard_draft(notebook.path)
            return notebook

    def save_notebook(self, path: str, revision: int, *, overwrite: bool) -> Notebook:
        with self._lock:
            self._check_revision(revision)
            previous, text = self.notebook, join_cells(cell.text for cell in self.notebook.cells)
            path = self._normalize_path(path)
            digest = previous.digest if path == previous.path else None
            if path != previous.path and not overwrite and self._get_draft_path(path).exists():
                raise ConflictError(f"{path} has unsaved changes")
            self.directory.write_text(path, text, digest, overwrite=overwrite)
            self.discard_draft(previous.path)
            self.discard_draft(path)
            self._saved_texts = [cell.text for cell in previous.cells]
            return self._set_notebook(Notebook(path, previous.cells, compute_digest(text)))

    def discard_draft(self, path: str | None) -> None:
        self._get_draft_path(path).unlink(missing_ok=True)

    def _normalize_path(self, path: str) -> str:
        return self.directory.resolve_script(path).relative_to(self.directory.root).as_posix()

    def _check_revision(self, revision: int) -> None:
        if revision != self.notebook.revision:
            raise ConflictError("another tab has changed the notebook", hint="copy any text that you need, and reload")

    def _set_notebook(self, notebook: Notebook) -> Notebook:
        self.notebook = msgspec.structs.replace(notebook, revision=self.notebook.revision + 1)
        return self.notebook

    def _write_draft(self, notebook: Notebook) -> None:
        # A password reaches the disk only through a save.
        cells = (
            cell if cell.text in self._saved_texts else NotebookCell(cell.id, redact_passwords(cell.text))
            for cell in notebook.cells
        )
        path = self._get_draft_path(notebook.path)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with write_atomically(path, overwrite=True) as temp_path:
            temp_path.write_bytes(msgspec.json.encode(msgspec.structs.replace(notebook, cells=tuple(cells))))

    def _get_draft_path(self, path: str | None) -> Path:
        directory = get_state_directory() / "drafts" / compute_digest(str(self.directory.root))[:16]
        return directory / f"{compute_digest(path or '')[:16]}.json"
