"""Checks that a notebook is a plain script, and that no text is lost."""

import stat

import pytest

from dmql.errors import Error
from dmql.ui.cell_text import join_cells, split_cells
from dmql.ui.drafts import DraftStore, NotebookCell
from dmql.ui.notebook_files import ConflictError, NotebookDirectory
from tests.ui.server import ROOT


@pytest.fixture
def start_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def start_store(path=None):
        store = DraftStore(NotebookDirectory(tmp_path))
        store.open_notebook(path)
        return store

    return start_store


def type_cells(store, *texts):
    return store.update_cells(
        tuple(NotebookCell(str(index), text) for index, text in enumerate(texts)), store.notebook.revision
    )


def list_texts(store):
    return [cell.text for cell in store.notebook.cells]


@pytest.mark.parametrize(
    "cells",
    [
        ["-- Title", "-- Why\nselect 1;  -- one\nselect 2;", "select 'a\n\nb;'\n\nfrom t;"],
        ["/* a\n\nb */\nselect 1;", "select 'unclosed\n\nselect 2;"],
    ],
)
def test_cells_survive_a_round_trip(cells):
    assert split_cells(join_cells(cells)) == cells


def test_a_semicolon_is_added_before_a_trailing_comment():
    assert join_cells(["select 1 -- one", "", "select 2"]) == "select 1; -- one\n\nselect 2;\n"


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.dmql")), ids=lambda path: path.stem)
def test_saving_an_example_adds_at_most_a_final_semicolon(path):
    assert join_cells(split_cells(path.read_text())) == path.read_text().rstrip(";\n") + ";\n"


def test_unsaved_text_survives_a_restart_until_it_is_saved(start_store, tmp_path):
    type_cells(start_store(), "select 1", "mine assoc")
    store = start_store()
    assert list_texts(store) == ["select 1", "mine assoc"] and store.notebook.is_modified
    store.save_notebook("a.dmql", store.notebook.revision, overwrite=False)
    assert (tmp_path / "a.dmql").read_text() == "select 1;\n\nmine assoc;\n"
    assert list_texts(start_store()) == [] and not start_store("a.dmql").notebook.is_modified


def test_opening_another_notebook_keeps_the_draft(start_store, tmp_path):
    (tmp_path / "a.dmql").write_text("select 1;\n")
    type_cells(store := start_store("a.dmql"), "select 2;")
    store.open_notebook(None)
    assert store.list_draft_paths() == ["a.dmql"]
    assert store.open_notebook("a.dmql").cells[0].text == "select 2;"


def test_a_draft_is_private_and_has_no_password(start_store, tmp_path):
    type_cells(start_store(), "connect 'postgresql://ann:secret@localhost/shop' as shop")
    (draft,) = (tmp_path / "state").rglob("*.json")
    assert "secret" not in draft.read_text() and stat.S_IMODE(draft.parent.stat().st_mode) == 0o700


def test_saving_does_not_overwrite_unseen_text(start_store, tmp_path):
    for name in ("a.dmql", "b.dmql"):
        (tmp_path / name).write_text("select 1;\n")
    type_cells(store := start_store("a.dmql"), "select 2")
    (tmp_path / "a.dmql").write_text("select 3;\n")
    for name, message in (("a.dmql", "has changed"), ("b.dmql", "already exists")):
        with pytest.raises(ConflictError, match=message):
            store.save_notebook(name, store.notebook.revision, overwrite=False)
    with pytest.raises(ConflictError, match="another tab"):
        store.update_cells((), store.notebook.revision - 1)
    assert (tmp_path / "a.dmql").read_text() == "select 3;\n"


def test_a_script_with_a_bom_and_crlf_opens_unmodified(start_store, tmp_path):
    (tmp_path / "a.dmql").write_bytes(b"\xef\xbb\xbfselect 1;\r\n\r\nselect 2;\r\n")
    store = start_store("a.dmql")
    assert list_texts(store) == ["select 1;", "select 2;"] and not type_cells(store, *list_texts(store)).is_modified


def test_a_reload_shows_a_changed_file_unless_there_is_unsaved_text(start_store, tmp_path):
    (path := tmp_path / "a.dmql").write_text("select 1;\n")
    store = start_store("a.dmql")
    path.write_text("select 2;\n")
    assert store.refresh_notebook().cells[0].text == "select 2;"
    type_cells(store, "select 3")
    path.write_text("select 4;\n")
    assert store.refresh_notebook().cells[0].text == "select 3"


def test_text_is_kept_when_the_file_becomes_unreadable(start_store, tmp_path):
    (path := tmp_path / "a.dmql").write_text("select 1;\n")
    store = start_store("a.dmql")
    path.write_text("select 2;", "utf-16")
    type_cells(store, "select 3")
    store = start_store("a.dmql")
    assert list_texts(store) == ["select 3"]
    with pytest.raises(ConflictError, match="has changed"):
        store.save_notebook("a.dmql", store.notebook.revision, overwrite=False)


def test_save_as_asks_before_it_replaces_a_draft(start_store):
    type_cells(start_store("a.dmql"), "select 1")
    type_cells(store := start_store(), "select 2")
    with pytest.raises(ConflictError, match="unsaved changes"):
        store.save_notebook("a.dmql", store.notebook.revision, overwrite=False)
    store.save_notebook("a.dmql", store.notebook.revision, overwrite=True)
    assert list_texts(start_store("a.dmql")) == ["select 2;"]


def test_a_notebook_uses_the_encoding_of_the_command_line(tmp_path):
    directory = NotebookDirectory(tmp_path, "cp1252")
    directory.write_text("a.dmql", "select 'é';", None, overwrite=False)
    with pytest.raises(Error, match="cannot be saved"):
        directory.write_text("a.dmql", "select '語';", None, overwrite=True)
    assert (tmp_path / "a.dmql").read_bytes() == b"select '\xe9';" and directory.read_text("a.dmql") == "select 'é';"
