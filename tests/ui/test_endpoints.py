"""Checks what the page's requests return, without a browser."""

import io

import msgspec
import pandas as pd
import pytest

from dmql.backend.columns import Column, ColumnType
from dmql.errors import Error, Script
from dmql.mining.registry import KINDS, find_task
from dmql.parser.parser import parse_script
from dmql.session import CatalogSnapshot, Session
from dmql.ui.cell_runner import CellRunner
from dmql.ui.declarations import describe_catalog
from dmql.ui.drafts import DraftStore, NotebookCell
from dmql.ui.endpoints import Endpoints
from dmql.ui.grid_pages import GridQuery
from dmql.ui.notebook_files import NotebookDirectory
from dmql.ui.statement_edits import AppendStatement, ClearFilter, FilterItem, SetDisplay, SetOption, edit_statement

CUBE = "define cube shop [date, item]: revenue = sum(quantity * price) from sales; compute cube shop"


@pytest.fixture
def endpoints(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    session = Session()
    session.use_source("demo")
    yield Endpoints(CellRunner(session, {}), DraftStore(NotebookDirectory(tmp_path)), tmp_path)
    session.close()


def get_output_id(endpoints, index=0, cell="a"):
    return endpoints.runner.runs[cell].outputs[index].id


def apply_edit(endpoints, index, edit):
    text, edited_index = endpoints.edit_statement("a", endpoints.runner.runs["a"].text, index, edit)
    return endpoints.run_cell("a", text, [], edited_index)


@pytest.mark.parametrize(
    ("clauses", "edit", "expected"),
    [
        ("with support 5% -- why\n top 3", SetOption("support", "2%"), "with support 2% -- why\n top 3"),
        ("with count 9", SetOption("support", "2%"), "with support 2%"),
        ("with support threshold = 5% top 3", SetOption("lift", "2"), "with support threshold = 5% lift 2 top 3"),
        ("top 3", SetOption("lift", "2"), "top 3 with lift 2"),
        ("top 3", FilterItem("it's", "consequent"), "top 3 such that 'it''s' in consequent"),
        (
            "such that lift > 2 or count > 9 top 3",
            FilterItem("a"),
            "such that (lift > 2 or count > 9) and ('a' in antecedent or 'a' in consequent) top 3",
        ),
        ("such that lift > 2 top 3", ClearFilter(), "top 3"),
        ("display as bar chart top 3", SetDisplay("graph"), "display as graph top 3"),
    ],
)
def test_an_edit_changes_only_its_clause(clauses, edit, expected):
    template = "select 1; -- first\nmine associations from sales {}; -- second"
    _, statement = parse_script(Script(template.format(clauses)))
    assert edit_statement(template.format(clauses), statement, edit) == template.format(expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_has_a_form_a_chart_a_plan_and_pages(endpoints, kind):
    (output,) = endpoints.run_cell("a", find_task(kind).example, []).outputs
    assert kind in [form.kind for form in endpoints.get_task_forms()]
    assert endpoints.get_plan(output.id)[0] == "Logical plan"
    assert endpoints.list_chart_types(output.id)[-1] == "table"
    for table in output.tables:
        page = endpoints.get_rows(output.id, table.name, GridQuery(((0, "desc"),)), 0, 100)
        assert page.row_count == table.row_count and len(page.cells) == len(table.columns)
        assert msgspec.json.encode(endpoints.get_chart(output.id, table.name))


def test_the_grid_sorts_and_filters_as_pandas_does(endpoints):
    endpoints.run_cell("a", "select item, price, quantity from sales", [])
    rows = endpoints.runner.get_output(get_output_id(endpoints)).table.data.to_pandas()
    selected = rows[rows.item.str.contains("sa") & (rows.quantity >= 2)]
    expected = selected.sort_values(["price", "item"], ascending=[False, True], kind="stable")
    page = endpoints.get_rows(
        get_output_id(endpoints), "", GridQuery(((1, "desc"), (0, "asc")), ((0, "SA"), (2, ">= 2"))), 50, 150
    )
    assert page.row_count == len(expected) > 150
    assert page.row_numbers == list(expected.index[50:150] + 1) and page.cells[0] == list(expected.item[50:150])


def test_the_grid_sorts_and_filters_every_type(endpoints):
    columns = "[n], {a: n}, n > 1, n::decimal, n * interval 1 day, date '2020-01-01' + n::int, null, n::varchar::blob"
    endpoints.run_cell("a", f"select {columns}, n::hugeint, time '01:00' from range(3) t(n)", [])
    for index in range(10):
        assert endpoints.get_rows(get_output_id(endpoints), "", GridQuery(((index, "desc"),)), 0, 9).row_count == 3
        assert (
            endpoints.get_rows(
                get_output_id(endpoints), "", GridQuery(filters=((index, "no such text"),)), 0, 9
            ).row_count
            == 0
        )


def test_a_download_has_every_row(endpoints):
    endpoints.run_cell("a", "select range as n from range(25000)", [])
    endpoints.run_cell("b", "select 1", ["a"])
    content = endpoints.export_table(get_output_id(endpoints), "", ".csv").read_bytes()
    assert list(pd.read_csv(io.BytesIO(content)).n) == list(range(25_000))


def test_a_cell_continues_from_the_cell_above_whatever_ran_since(endpoints):
    endpoints.run_cell("a", CUBE, [])
    for _ in range(2):
        (output,) = endpoints.run_cell("b", "drill down on item", ["a"]).outputs
        assert output.notes == ["shop by date (year), item (category)"]
        endpoints.run_cell("c", "characterize graduates", ["a", "b"])


@pytest.mark.parametrize("statement", [CUBE, "characterize graduates in relevance to gpa, major"])
def test_every_offered_operation_runs(endpoints, statement):
    run = endpoints.run_cell("a", statement, [])
    axes = run.outputs[-1].controls.axes
    operations = [text for axis in axes for text in (*axis.operations.values(), axis.slices[0][1])]
    assert len(operations) >= 6
    for operation in operations:
        text = edit_statement(statement, None, AppendStatement(operation))
        assert endpoints.run_cell("a", text, [], len(run.outputs)).error is None


def test_an_appended_statement_does_not_rerun_the_others(endpoints):
    text = "create table t as select 1 as n; insert into t values (2);"
    endpoints.run_cell("a", text, [])
    run = endpoints.run_cell("a", f"{text}\nselect count(*) from t; select nope", [], 2)
    assert endpoints.get_rows(get_output_id(endpoints, 2), "", GridQuery(), 0, 9).cells == [["2"]]
    assert run.text[run.error.start : run.error.end] == "nope"


@pytest.mark.parametrize("form", ["bar chart", "scatter plot", "graph"])
def test_a_mark_resolves_to_its_rule(endpoints, form):
    endpoints.run_cell("a", f"mine associations from sales with support 5% display as {form}", [])
    chart = endpoints.get_chart(get_output_id(endpoints), "")
    group = (chart["series"][0] if "series" in chart else chart)["mark_group"]
    assert [endpoints.find_mark_row(get_output_id(endpoints), "", group, mark) for mark in (0, 7, 10**6)] == [
        1,
        8,
        None,
    ]


def test_a_mark_of_a_cube_resolves_to_its_cell(endpoints):
    endpoints.run_cell("a", CUBE, [])
    line = endpoints.get_chart(get_output_id(endpoints, 1), "")["series"][1]
    row_number = endpoints.find_mark_row(get_output_id(endpoints, 1), "", line["mark_group"], 2)
    row = endpoints.runner.get_output(get_output_id(endpoints, 1)).table.data.to_pylist()[row_number - 1]
    assert (row["department"], row["revenue"]) == (line["name"], line["values"][2])


def test_a_report_needs_current_results(endpoints):
    cells = NotebookCell("a", "-- Sales"), NotebookCell("b", "-- Total\nselect 484247.4981::double as total")
    endpoints.update_cells(cells, 0)
    with pytest.raises(Error, match="cell 2 has no current result"):
        endpoints.export_report(True)
    endpoints.run_cell("b", cells[1].text, ["a"])
    page = endpoints.export_report(True).read_text()
    assert "<h1>Sales</h1>" in page and "484,247.50" in page and "select" not in page


def test_a_report_has_cells_without_semicolons(endpoints):
    texts = "use database demo", CUBE.partition(";")[0], "compute cube shop -- all", "select 'last row'"
    endpoints.update_cells(tuple(NotebookCell(str(index), text) for index, text in enumerate(texts)), 0)
    for index, text in enumerate(texts):
        endpoints.run_cell(str(index), text, list(map(str, range(index))))
    page = endpoints.export_report(True).read_text()
    assert page.index("pantry") < page.index("last row")


@pytest.mark.parametrize("write", ["insert into log values (1)", "with t as (select 1) insert into log from t"])
def test_a_control_repeats_no_side_effect(endpoints, write):
    text = f"create table log (n int); mine associations from sales with support 5%; select 1; {write}"
    endpoints.run_cell("a", text, [])
    run = apply_edit(endpoints, 1, SetOption("support", "8%"))
    assert run.is_partial and len(run.outputs) == 3 and run.outputs[1].controls.sliders[0].value == 0.08
    with pytest.raises(Error, match="out of date"):
        endpoints.run_cell("a", f"{write}; {run.text}", [], 1)
    assert endpoints.run_cell("b", "from log", []).outputs[0].tables[0].row_count == 1
    endpoints.update_cells((NotebookCell("a", run.text),), 0)
    with pytest.raises(Error, match="cell 1 has no current result"):
        endpoints.export_report(False)


def test_a_plan_executes_nothing(endpoints):
    endpoints.run_cell("a", "create sequence s; select nextval('s'); create table t as select 1", [])
    assert endpoints.get_plan(get_output_id(endpoints, 1))
    with pytest.raises(Error, match="no plan"):
        endpoints.get_plan(get_output_id(endpoints, 2))
    endpoints.run_cell("a", "select nextval('s')", [])
    assert endpoints.get_rows(get_output_id(endpoints), "", GridQuery(), 0, 1).cells == [["2"]]


def test_a_new_chart_type_executes_nothing(endpoints):
    endpoints.run_cell("a", "create table t as from sales; mine associations from t with support 5%; drop table t", [])
    for form, expected_type in (("graph", "GraphChart"), ("scatter plot", "ScatterPlot")):
        run = apply_edit(endpoints, 1, SetDisplay(form))
        assert run.error is None and run.text.endswith(f"5% display as {form}; drop table t")
        assert endpoints.get_chart(run.outputs[1].id, "")["type"] == expected_type
        assert endpoints.runner.find_state(["a"]).last_result.display == form


def test_a_replaced_result_cannot_be_read_or_edited(endpoints):
    (old,) = endpoints.run_cell("a", "select 1", []).outputs
    endpoints.run_cell("a", "select 2", [])
    with pytest.raises(Error, match="out of date"):
        endpoints.get_rows(old.id, "", GridQuery(), 0, 1)
    with pytest.raises(Error, match="out of date"):
        endpoints.edit_statement("a", "select 1", 0, AppendStatement("select 3"))


def test_a_click_never_drills_into_another_result_of_the_same_name(endpoints):
    text = f"{CUBE} as cells; drill down on item as cells"
    _, first, second = endpoints.run_cell("a", text, []).outputs
    assert endpoints.build_drill_statement("a", text, 2, second.id, 3) == "drill through cells row 3;"
    with pytest.raises(Error, match="has replaced this result"):
        endpoints.build_drill_statement("a", text, 1, first.id, 3)
    endpoints.run_cell("b", "compute cube shop as cells", [])
    assert endpoints.build_drill_statement("a", text, 2, second.id, 3) == "drill through row 3;"


def test_a_point_of_a_grouped_scatter_plot_resolves_to_its_cell(endpoints):
    cube = "define cube shop [date, item]: revenue = sum(price), n = count(*) from sales"
    output = endpoints.run_cell("a", f"{cube}; compute cube shop display as scatter plot", []).outputs[1]
    points = endpoints.get_chart(output.id, "")["series"][1]
    row_number = endpoints.find_mark_row(output.id, "", points["mark_group"], 1)
    assert endpoints.runner.get_output(output.id).table.data["n"][row_number - 1].as_py() == points["ys"][1]


@pytest.mark.parametrize("option", ["count 30", "support :s"])
def test_every_row_meets_the_value_of_a_slider(endpoints, option):
    endpoints.runner.parameters = {"s": 0.005}
    (output,) = endpoints.run_cell("a", f"mine itemsets from sales with {option}", []).outputs
    supports = endpoints.runner.get_output(output.id).table.data["support"].to_pylist()
    assert 0 < output.controls.sliders[0].value <= min(supports)


def test_a_large_table_is_profiled_only_on_request(endpoints):
    endpoints.run_cell("a", "create view endless as from range(1e15::bigint); create view t as from range(200001)", [])
    assert endpoints.describe_table("endless") is None
    assert endpoints.describe_table("t", is_unlimited=True)["max"] == ["200000"]


def test_the_catalog_lists_thousands_of_tables_without_searching_them(monkeypatch):
    snapshot = CatalogSnapshot({(f"t{index}",): [Column("n", ColumnType("INTEGER"))] for index in range(5_000)})
    monkeypatch.delattr(CatalogSnapshot, "get_columns")
    assert [len(entry.columns) for entry in describe_catalog(snapshot)["Tables"]] == [1] * 5_000


def test_a_mark_of_a_facet_resolves_to_the_row_of_that_facet(endpoints):
    (output,) = endpoints.run_cell("a", "summarize customers group by channel display as bar chart", []).outputs
    rows = endpoints.runner.get_output(output.id).table.data.to_pylist()
    for facet in endpoints.get_chart(output.id, "")["charts"]:
        row = rows[endpoints.find_mark_row(output.id, "", facet["series"][0]["mark_group"], 1) - 1]
        assert (row["attribute"], row["channel"]) == (facet["title"], facet["labels"][1])


def test_a_report_rejects_a_drill_through_of_a_replaced_result(endpoints):
    endpoints.run_cell("a", CUBE, [])
    endpoints.run_cell("b", "drill through row 1", ["a"])
    run = apply_edit(endpoints, 1, AppendStatement("drill down on item"))
    endpoints.update_cells((NotebookCell("a", run.text), NotebookCell("b", "drill through row 1")), 0)
    with pytest.raises(Error, match="cell 2 has no current result"):
        endpoints.export_report(True)
    endpoints.run_cell("b", "drill through row 1", ["a"])
    assert "for row 1" in endpoints.export_report(True).read_text()
