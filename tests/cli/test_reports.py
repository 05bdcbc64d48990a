"""`--report`."""

from pathlib import Path

import pytest

from dmql.cli.main import main
from tests.rendering.support import MARKUP_TEXT, HtmlPage

SCRIPT = """-- Our shop
-- Sales, and what goes together.
use database demo;  -- not for the page

-- Who buys how?
-- Counted <i>now</i>.
select channel, count(*) as customers from customers where age > :age group by all order by all;

/* This is a sentence that
   runs on. */
mine relevance from students analyze status display as table;
show tables;
"""


@pytest.fixture(autouse=True)
def _chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_report(*arguments, status=0):
    assert main([*arguments, "--report", "out.html"]) == status
    return HtmlPage(Path("out.html").read_text(encoding="utf-8"))


def test_a_script_becomes_a_page(capsys):
    Path("shop.dmql").write_text(SCRIPT)
    page = run_report("shop.dmql", "-p", "age=30", "-p", "unused=1")
    assert page.list_texts("h1") == page.list_texts("title") == ["Our shop"]
    assert page.list_texts("h2") == ["Who buys how?"]
    about, *paragraphs = page.list_texts("p")
    assert about.startswith("shop.dmql · age = 30 · 20")
    assert paragraphs[:3] == [
        "Sales, and what goes together.",
        "Counted <i>now</i>.",
        "This is a sentence that runs on.",
    ]
    assert [text.split()[0] for text in page.list_texts("pre")] == ["use", "select", "mine", "show"]
    assert any("rows read" in text for text in page.list_texts("li"))
    (image_texts,) = page.list_image_texts()
    assert {"app", "delivery", "store", *page.list_texts("td")[1:6:2]} <= set(image_texts)
    assert not [element for element in page.elements if element["tag"] in ("script", "link") or "href" in element]
    captured = capsys.readouterr()
    assert "delivery" in captured.out
    assert "wrote the report to out.html" in captured.err


def test_names_and_values_are_escaped():
    page = run_report("-c", 'select :text as "</th><script>"', "-p", f"text={MARKUP_TEXT}")
    assert page.list_texts("th") == ["</th><script>"]
    assert page.list_texts("td") == [MARKUP_TEXT.replace("\x1b", "\\x1b")]
    assert page.list_texts("script") == []


def test_passwords_are_masked():
    url = "postgresql://me:hunter2@host/db"
    statements = f"-- at {url}\nselect length('{url}'), length(:db_password); select * from nowhere where a = '{url}'"
    run_report("-c", statements, "-p", "db_password=hunter2", status=1)
    assert "hunter2" not in Path("out.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("failing", ["select * from nowhere", "mine from"])
def test_a_failure_midway_is_on_the_page(failing):
    page = run_report("-c", f"select 41 + 1 as answer; {failing}; select 'later'", status=1)
    assert page.list_texts("td") == ["42"]
    assert "incomplete" in page.list_texts("header")[0]
    assert failing in page.list_texts("pre")[-1]


def test_a_run_without_results_preserves_the_existing_report(monkeypatch):
    expected = run_report("-c", "select 'earlier'").list_texts("pre")
    assert run_report("-c", "select * from nowhere", status=1).list_texts("pre") == expected == ["select 'earlier'"]

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("dmql.report.select_chart", raise_interrupt)
    assert run_report("-c", "select 1", status=130).list_texts("pre") == expected == ["select 'earlier'"]
    assert [path.name for path in Path().iterdir()] == ["out.html"]


def test_an_invalid_path_is_rejected_before_any_statement(capsys):
    assert main(["-c", "select 'ran'", "--report", "nowhere/out.html"]) == 1
    assert "ran" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main(["--report", "script.dmql"])


def test_a_wide_table_is_split_and_constant_bar_charts_are_omitted():
    names = [f"a_rather_long_name_{number}" for number in range(12)]
    page = run_report("-c", f"select n, {', '.join(f'7 as {name}' for name in names)} from range(3) as t (n)")
    assert [text for text in page.list_texts("th") if text != "n"] == names
    assert page.list_texts("th").count("n") == len(page.list_texts("table")) == 3
    assert run_report("-c", "select 'k' || n as name, 1 as size from range(3) as t (n)").list_image_texts() == []


def test_comments_are_markdown_without_html_or_images():
    Path("notes.dmql").write_text("""-- # Findings

-- ## Method
-- We use **count(*)** and count(*), as `count(*)` does:
-- - first
-- - [second](https://example.com/a) [bad](javascript:alert(1)) ![picture](https://example.com/b.png) <script>
--
-- | name | meaning |
-- |------|---------|
-- | n    | rows    |
select 1 as n;
""")
    page = run_report("notes.dmql")
    assert (page.list_texts("h1"), page.list_texts("h2")) == (["Findings"], ["Method"])
    assert page.list_texts("strong") == page.list_texts("code") == ["count(*)"]
    assert page.list_texts("li")[0] == "first" and page.list_texts("td")[:2] == ["n", "rows"]
    text = Path("out.html").read_text()
    assert "<img" not in text and "<script" not in text and 'href="javascript' not in text and "<em>" not in text


def test_hide_code_omits_statements_and_loader_notes():
    Path("sales.csv").write_text("region,amount\nnorth,1\nsouth,3\n")
    statements = "load 'sales.csv' as sales;\n-- Totals\nselect sum(amount) as total from sales"
    page = run_report("-c", statements, "--hide-code")
    assert page.list_texts("pre") == page.list_texts("li") == []
    assert (page.list_texts("h2"), page.list_texts("td")) == (["Totals"], ["4"])


def test_amounts_have_separators_but_years_and_codes_have_none():
    rows = "(2019, 10024, 12345, 484247.4981::double, 0.12345::double), (2020, 90210, 7, 0.0012, 0.5)"
    page = run_report("-c", f"from (values {rows}) t(period, zip, orders, sales, rate)")
    assert page.list_texts("td")[:4] == ["2019", "10024", "12,345", "484,247.50"]
    assert page.list_texts("td")[8:] == ["0.0012", "0.5000"]
