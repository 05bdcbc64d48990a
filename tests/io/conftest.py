import pytest

import dmql
from tests.support import join_notes, to_rows


class Loader:
    """Saves content as a file and loads it as `t`."""

    def __init__(self, db, directory):
        self.db, self.directory = db, directory

    def save_file(self, content, name="f.csv"):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def __call__(self, content, rest="", name="f.csv", layout=""):
        return self.load_file(self.save_file(content, name), rest, layout)

    def load_file(self, path, rest="", layout=""):
        self.notes = join_notes(self.db.execute(f"load {layout} :path as t {rest}", {"path": path}))
        self.types = {name: kind for name, kind, *_ in to_rows(self.db.execute("describe select * from t"))}
        return to_rows(self.db.execute("select * from t"))

    def load_column(self, cells, rest="", delimiter=","):
        """Return the loaded values of a column `x` with `cells`, beside a column of letters."""
        quoted = ['"' + cell.replace('"', '""') + '"' if delimiter in cell or '"' in cell else cell for cell in cells]
        return [x for _, x in self(f"key{delimiter}x\n" + "".join(f"k{delimiter}{cell}\n" for cell in quoted), rest)]

    def get_error(self, *arguments, **options):
        with pytest.raises(dmql.Error) as raised:
            self(*arguments, **options)
        return f"{raised.value.message}\n{raised.value.hint}"


@pytest.fixture(scope="module")
def shared_db():
    with dmql.connect() as connection:
        yield connection


@pytest.fixture
def load(shared_db, tmp_path):
    return Loader(shared_db, tmp_path)
