"""Drives the page in headless Chromium, against the real server."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import run_cli
from tests.ui.server import ENDLESS_QUERY, UiServer, require_available

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ui_browser")]
# A first statement may wait for its kernels to compile.
TIMEOUT_MS = 120_000
MARKUP = "<img src=x onerror=window.injected=1>"
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser():
    require_available(path := shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, server):
    """Yield the page with an empty notebook. A script error or a policy violation fails the test."""
    server.call_endpoint("open_notebook", path=None, should_discard_draft=True)
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page, problems = context.new_page(), []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on(
            "request",
            lambda request: re.match(r"http://127\.0\.0\.1:|data:|blob:", request.url) or problems.append(request.url),
        )
        page.goto(server.url)
        yield page
    assert [problem for problem in problems if not problem.startswith("Failed to load resource")] == []


def get_editor(page, index=0):
    return page.get_by_label("Statements", exact=True).nth(index)


def run_statement(page, text):
    get_editor(page).fill(text)
    get_editor(page).press("Control+Enter")


def choose_menu_item(parent, menu, item):
    parent.get_by_role("button", name=menu).click()
    parent.get_by_role("menuitem", name=item, exact=True).click()


def get_grid_cell(page, row, column, cell_index=0):
    return page.locator(".cell").nth(cell_index).locator(f'.ag-row[row-index="{row}"] [col-id="{column}"]')


def test_the_token_leaves_the_address_bar_and_is_required(page, server):
    expect(page.get_by_role("heading", level=1)).to_be_visible()
    assert server.token not in page.url
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.get_by_role("alert")).to_contain_text("open the URL")


def test_completion_help_and_errors(page):
    get_editor(page).press_sequentially("mine assoc")
    expect(page.get_by_role("listbox")).to_contain_text("associations")
    page.wait_for_timeout(200)  # CodeMirror ignores keys just after the menu opens.
    page.keyboard.press("Tab")
    page.keyboard.press("F1")
    expect(page.get_by_role("complementary")).to_contain_text("max_consequent")
    run_statement(page, "select '😀', agee from customers")
    expect(page.get_by_role("alert")).to_contain_text("did you mean age")
    expect(page.locator(".cm-lintRange-error")).to_have_text("agee")


def test_sliders_and_filters_rewrite_the_statement(page):
    run_statement(page, "mine associations from sales with support 5% confidence 60%")
    expect(page.locator(".grid-footer")).to_contain_text("14 rows")
    page.locator("[name=confidence]").fill("80")
    expect(get_editor(page)).to_contain_text("confidence 80%")
    expect(page.locator(".grid-footer")).not_to_contain_text("14 rows")
    page.get_by_label("Filter by item").fill("diapers")
    page.keyboard.press("Tab")
    page.get_by_label("Side", exact=True).select_option("consequent")
    page.get_by_label("Filter by item").press("Enter")
    expect(page.locator(".grid-footer")).to_contain_text("1 row")
    page.get_by_role("button", name="Chart type").press("Enter")
    expect(page.get_by_role("menuitem", name="bar chart")).to_be_focused()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("img", name="Rule graph")).to_be_visible()
    expect(get_editor(page)).to_have_text(
        "mine associations from sales with support 5% confidence 80% such that 'diapers' in consequent display as graph"
    )


def test_cube_operations_make_a_script_that_the_command_line_runs(page, server):
    run_statement(page, "define cube shop [date, item]: revenue = sum(quantity * price) from sales; compute cube shop")
    page.get_by_role("group", name="item: department").get_by_role("button", name="drill down").click()
    choose_menu_item(page.get_by_role("group", name="item: category"), "slice", "dairy")
    expect(page.locator(".grid-footer")).to_contain_text("4 rows")
    page.get_by_role("group", name="date: year").get_by_role("button", name="pivot").click()
    expect(get_grid_cell(page, 0, 6)).to_have_text("8,567.60")
    page.keyboard.press("Control+s")
    page.get_by_role("dialog").get_by_role("button", name="Save").click()
    expect(page.locator(".file-name")).to_have_text("analysis.dmql")
    process = run_cli("--demo", "analysis.dmql", cwd=server.directory)
    assert process.returncode == 0 and process.stdout.splitlines()[-2].endswith("8567.6")


def test_a_tree_folds(page):
    run_statement(page, "classify loans by outcome")
    leaf = page.locator(".leaf-value").first
    expect(leaf).to_be_visible()
    page.locator(".tree summary").first.click()
    expect(leaf).to_be_hidden()
    page.get_by_role("tab", name="confusion").click()
    expect(page.get_by_role("img", name="agreement")).to_be_visible()
    page.get_by_role("tab", name="Plan").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("Physical plan")


def test_a_large_result_scrolls_sorts_filters_and_downloads(page):
    run_statement(page, "select range as n, 'item ' || range % 1000 as name from range(2000000)")
    expect(get_grid_cell(page, 0, 1)).to_have_text("item 0")
    get_grid_cell(page, 0, 0).hover()
    page.mouse.wheel(0, 10**9)
    expect(get_grid_cell(page, 1_999_999, 0)).to_have_text("1,999,999")
    page.get_by_label("name Filter Input").fill("item 999")
    expect(page.locator(".grid-footer")).to_contain_text("2,000 of 2,000,000 rows")
    for order in ("ascending", "descending"):
        page.locator('.ag-header-cell[col-id="0"] .ag-header-cell-label').click()
        expect(page.locator(f"[aria-sort={order}]")).to_be_visible()
    expect(get_grid_cell(page, 0, 0)).to_have_text("1,999,999")
    with page.expect_download() as download:
        choose_menu_item(page, "Download", ".csv")
    assert download.value.path().read_bytes().count(b"\n") == 2_000_001


def test_stop_cancels_the_statement_after_a_reload(page, server):
    run_statement(page, ENDLESS_QUERY)
    while not server.call_endpoint("get_notebook")["running_cell"]:
        page.wait_for_timeout(50)
    page.reload()
    expect(page.locator(".status")).to_contain_text(re.compile(r"\d"))
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("alert")).to_contain_text("cancelled")
    run_statement(page, "select 42")
    expect(get_grid_cell(page, 0, 0)).to_have_text("42")


def test_a_queued_cell_runs_the_text_that_was_submitted(page):
    routes = []
    page.route("**/run_cell", lambda route: routes.append(route), times=1)
    run_statement(page, "select 1")
    run_statement(page, "select 2")
    get_editor(page).fill("select 3")
    while not routes:
        page.wait_for_timeout(50)
    routes[0].continue_()
    expect(get_grid_cell(page, 0, 0)).to_have_text("2")


def test_the_form_builds_a_statement(page):
    page.locator("nav summary", has_text="customers").click()
    expect(page.locator("nav .column", has_text="income")).to_contain_text("7 missing")
    page.locator("nav").get_by_role("button", name="Mine…").click()
    page.get_by_label("mine", exact=True).select_option("clusters")
    page.get_by_label("into", exact=True).fill("3")
    page.get_by_role("dialog").get_by_role("button", name="Run").click()
    expect(get_editor(page)).to_have_text("mine clusters from customers into 3;")
    expect(page.locator(".grid-footer")).to_contain_text("3 rows")


def test_a_dropped_file_is_loaded_and_its_markup_stays_text(page):
    script = """content => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([content], "my data.csv"));
        return transfer;
    }"""
    transfer = page.evaluate_handle(script, f"{MARKUP},amount\n{MARKUP},3\nplain,1\n")
    get_editor(page).dispatch_event("drop", {"dataTransfer": transfer})
    expect(get_editor(page)).to_have_text("load 'my data.csv' as \"my data\";")
    page.locator("nav summary", has_text="my data").click()
    page.get_by_role("button", name="Rows").click()
    expect(get_grid_cell(page, 0, 0, 1)).to_have_text(MARKUP)
    page.locator(".canvas").hover(position={"x": 500, "y": 22})
    expect(page.locator(".chart-tip")).to_contain_text(MARKUP)
    assert page.evaluate("window.injected") is None and page.locator("main img, nav img").count() == 0


def test_text_and_results_survive_a_reload_and_text_survives_a_restart(page, server):
    run_statement(page, "select 7 as n")
    page.get_by_role("button", name="+ Cell").click()
    with page.expect_response(
        lambda response: "half a thought" in (response.request.post_data or "") and "update_cells" in response.url
    ):
        get_editor(page, 1).fill("-- half a thought")
    expect(get_grid_cell(page, 0, 0)).to_have_text("7")
    page.reload()
    expect(get_grid_cell(page, 0, 0)).to_have_text("7")
    restarted = UiServer(server.directory)
    try:
        page.goto(restarted.url)
        expect(get_editor(page, 1)).to_have_text("-- half a thought")
        expect(page.locator(".grid")).to_have_count(0)
    finally:
        restarted.stop()


def test_the_report_and_the_theme(page):
    run_statement(page, "-- Channels\nselect channel, count(*) as customers from customers group by all")
    expect(page.locator(".canvas")).to_be_visible()
    page.get_by_label("Switch theme").click()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.get_by_role("button", name="Report").click()
    page.get_by_label("Hide the statements").check()
    with page.expect_download() as download:
        page.get_by_role("dialog").get_by_role("button", name="Download").click()
    report = download.value.path().read_text()
    assert "<h2>Channels</h2>" in report and "<img" in report and "group by" not in report


def test_a_click_on_a_row_or_a_mark_drills_through(page):
    run_statement(page, "define cube channels [channel]: customers = count(*) from customers; compute cube channels")
    for row in (0, 1):
        count = get_grid_cell(page, row, 1).inner_text()
        get_grid_cell(page, row, 0).click()
        expect(get_editor(page, 1)).to_have_text(f"drill through row {row + 1};")
        expect(page.locator(".grid-footer").nth(1)).to_contain_text(f"{count} rows")
    page.locator(".canvas").first.click(position={"x": 200, "y": 22})
    expect(get_editor(page, 1)).to_have_text("drill through row 1;")
    expect(page.locator(".cell")).to_have_count(2)
