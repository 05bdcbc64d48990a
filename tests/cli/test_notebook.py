"""The magics, in a real IPython shell; and a result as HTML."""

import pandas as pd
import polars as pl
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

import dmql
from tests.rendering.support import HtmlPage
from tests.support import to_rows


@pytest.fixture
def shell(tmp_path):
    settings = Config({"HistoryManager": {"enabled": False}})
    instance = InteractiveShell.instance(ipython_dir=str(tmp_path), config=settings)
    instance.run_cell("%load_ext dmql").raise_error()
    yield instance
    instance.cleanup()
    InteractiveShell.clear_instance()


def run_cell(shell, cell):
    execution = shell.run_cell(cell)
    execution.raise_error()
    return execution.result


def test_frames_are_tables_and_variables_are_parameters(shell):
    frame = pd.DataFrame({"x": [1, 2, 3]})
    shell.push({"Sales": frame, "other": pl.DataFrame({"x": [2]}), "least": frame["x"].min()})
    cell = "%dmql select sum(x) from sales where x > :least and x not in (from other)"
    assert to_rows(run_cell(shell, cell)) == [(3,)]
    frame.loc[2, "x"] = 30
    assert to_rows(run_cell(shell, cell)) == [(30,)]


def test_result_variables_can_be_queried_as_tables(shell):
    assert run_cell(shell, "%%dmql first <<\ncreate table t as select 1 << 2 as x;\nselect * from t") is None
    run_cell(shell, "second = %dmql select x + 1 as y from first")
    assert to_rows(run_cell(shell, "%%dmql\nselect * from t, second")) == [(4, 5)]
    assert to_rows(run_cell(shell, "%dmql").execute("from t")) == [(4,)]


def test_a_variable_never_shadows_a_stored_table(shell, capsys):
    shell.push({"t": pd.DataFrame({"x": [1]})})
    assert to_rows(run_cell(shell, "%dmql create table t as select 2 as x; from t")) == [(2,)]
    assert to_rows(run_cell(shell, "%dmql from t")) == [(2,)]
    assert "the variable `t` is not used" in capsys.readouterr().err


def test_a_result_may_take_the_name_of_its_variable(shell):
    run_cell(shell, "%dmql use database demo")
    run_cell(shell, "gains = %dmql mine relevance from students analyze status")
    for _ in range(2):
        run_cell(shell, "gains = %dmql mine relevance as gains from students analyze gender")
    assert to_rows(run_cell(shell, "%dmql from gains")) == to_rows(shell.user_ns["gains"])


def test_dollars_and_braces_are_not_expanded(shell):
    shell.push({"x": 1})
    assert to_rows(run_cell(shell, "%dmql select '$x {x}'")) == [("$x {x}",)]


def test_on_selects_another_connection(shell, demo):
    shell.push({"db": demo})
    assert to_rows(run_cell(shell, "%%dmql --on db\nselect count(*) from customers")) == [(400,)]
    assert "not a connection" in str(shell.run_cell("%dmql --on nothing select 1").error_in_exec)


def test_earlier_results_show_and_an_error_has_no_traceback(shell):
    with capture_output() as captured:
        error = shell.run_cell("%%dmql\nselect 42 as answer;\nsummarize nowhere").error_in_exec
    assert isinstance(error, dmql.Error)
    assert error.line == 2
    assert ["42" in output.data["text/plain"] for output in captured.outputs] == [True]
    assert "error: there is no table `nowhere`" in captured.stdout
    assert "Traceback" not in captured.stdout


def test_a_result_renders_as_html(demo):
    page = HtmlPage(
        demo.execute("select '<b>$1</b> $2' as \"a&b\", n, null as nothing from range(60) as t (n)")._repr_html_()
    )
    assert page.list_texts("th") == ["a&b", "n", "nothing"]
    assert page.list_texts("td")[:3] == ["<b>$1</b> $2", "0", "NULL"]
    assert page.list_texts("p") == ["the first 50 of 60 rows; the table scrolls"]
    assert page.list_image_texts() == []
    result = demo.execute("mine relevance from students analyze status display as bar chart")
    page = HtmlPage(result._repr_html_())
    assert "birth_date" in page.list_image_texts()[0]
    assert page.list_texts("li") == result.notes
    assert "=" in HtmlPage(demo.execute("characterize graduates display as rules")._repr_html_()).list_texts("pre")[0]
