"""Matplotlib figures and image export."""

import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from matplotlib.figure import Figure

import dmql
from tests.rendering.support import MARKUP_TEXT, HtmlPage, find_layout_errors, list_svg_texts
from tests.support import capture_error, join_notes


@pytest.fixture(autouse=True)
def _chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def demo():
    with dmql.connect("demo") as connection:
        yield connection


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    [
        "mine associations from sales with support 8% confidence 60%",
        "mine associations from sales",
        "mine associations from sales top 12 display as graph",
        "compare graduates versus undergraduates in relevance to gpa display as pie chart",
        "summarize customers by channel in relevance to age, spend",
        "classify loans by outcome with unpruned holdout 0",
        "cluster customers into 4 using hierarchical",
        "cluster customers into 4 display as crosstab",
        "mine trends from sales analyze sum(quantity * price) over date generalize date to month",
        "select repeat('Wide words ', 30) || n as name, (n - 2) * 1e9 as size from range(4) as t (n)",
    ],
)
def test_no_text_overlaps_or_is_clipped(demo, statement):
    figure = demo.execute(statement).plot()
    assert isinstance(figure, Figure)
    assert find_layout_errors(figure) == []


def test_the_layout_check_detects_clipping_and_overlap():
    figure = Figure()
    for x, text in ((0.5, "one"), (0.51, "two"), (0.99, "three")):
        figure.text(x, 0.5, text)
    assert find_layout_errors(figure) == ["three", ("one", "two")]


def test_bars_are_as_long_as_their_values(db):
    (axes,) = db.execute("select * from (values ('a', 3), ('b', -1)) as t (name, size)").plot().axes
    assert [bar.get_width() for bar in axes.patches] == [3, -1]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a", "b"]


@pytest.mark.parametrize("form", ["bar", "pie", "line", "graph"])
def test_names_and_values_are_escaped(db, form):
    query = """select :text || n as "$a$", '_$1 to $2' as b, n + 1 as "$\\c$" from range(2) as t (n)"""
    db.execute(f"{query}; export to 'x.svg' with chart :form", {"text": MARKUP_TEXT[:18], "form": form})
    text = " ".join(list_svg_texts(Path("x.svg").read_bytes()))
    assert "<script>$x^2$ & \\f" in text
    assert "$\\c$" in text


@pytest.mark.slow
def test_a_saved_result_has_the_same_charts():
    statements = {
        "risk": "classify loans as risk by outcome",
        "groups": "cluster customers as groups into 3 display as pie chart",
    }
    with dmql.connect("demo", workspace="w.duckdb") as db:
        for name, statement in statements.items():
            db.execute(f"{statement}; export to '{name}.svg'")
    with dmql.connect(workspace="w.duckdb") as db:
        for name in statements:
            db.execute(f"export {name} to 'again.svg' with overwrite")
            assert Path("again.svg").read_bytes() == Path(f"{name}.svg").read_bytes()
        db.execute("export risk.metrics to 'metrics.svg'; update risk set rule = 'edited'; export risk to 'edited.svg'")
    assert "accuracy" in list_svg_texts(Path("metrics.svg").read_bytes())
    assert "Decision tree for outcome" not in list_svg_texts(Path("edited.svg").read_bytes())


def test_png_and_its_note_on_fonts(db):
    result = db.execute("select '\U00010000' || n as name, n from range(3) as t (n); export to 'x.PNG'")
    assert Path("x.PNG").read_bytes().startswith(b"\x89PNG")
    assert "no installed font" in join_notes(result)


def test_rejected_exports_leave_no_file(db):
    db.execute("select 'a' as name, -1 as size")
    error = capture_error(db, "export to 'x.png' with chart 'pie'")
    assert "negative" in error.message
    assert "bar chart" in error.hint
    assert "cannot contain a chart" in capture_error(db, "export to 'x.csv' with chart 'bar'").message
    assert "limited to 500,000 cells" in capture_error(db, "select * from range(500001); export to 'x.html'").message
    assert list(Path().iterdir()) == []
    with pytest.raises(dmql.Error, match="has no chart"):
        db.execute("create table t (a int)").plot()


def test_a_page_has_every_row(db):
    db.execute("select :text || n as name, n from range(120) as t (n); export to 'x.html'", {"text": "<b>"})
    page = HtmlPage(Path("x.html").read_text())
    assert page.list_texts("td")[::2] == [f"<b>{n}" for n in range(120)]
    assert "<b>119" in page.list_image_texts()[0]


def test_rc_params_are_unchanged(db):
    before = dict(matplotlib.rcParams)
    db.execute("select 'a' as name, 1 as size").plot()
    assert dict(matplotlib.rcParams) == before


@pytest.mark.slow
def test_matplotlib_is_imported_lazily_and_pyplot_never():
    program = """
import sys, dmql
result = dmql.connect("demo").execute("mine relevance from students analyze status display as bar chart")
assert "█" in repr(result) and "matplotlib" not in sys.modules
assert result.plot()._repr_png_()[0] and "matplotlib.pyplot" not in sys.modules
"""
    root = Path(dmql.__file__).parent.parent
    process = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("columns", "form"),
    [
        ("'k' || n as name, 0 as size", "bar"),
        ("'k' || n as name, -n - 1 as size", "bar"),
        ("'' as name, 1 as size", "pie"),
        ("5 as x, 5 as y", "scatter"),
        ("1e-200 as x", "box"),
        ("n + 2020 as year, nullif(n % 2, 0) as size", "line"),
        ("n % 2 as a, n // 2 as b, 0.0 as size", "crosstab"),
        ("'a' as a, 'b' || n as b, 0 as size", "graph"),
    ],
)
def test_constant_and_missing_values_are_rendered(db, columns, form):
    assert find_layout_errors(db.execute(f"select {columns} from range(4) as t (n)").plot(form)) == []
