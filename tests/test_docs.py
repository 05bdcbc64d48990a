"""Every example in the manual runs, and every option is in it."""

import re
import shlex
from pathlib import Path
from types import ModuleType

import pytest

from dmql.cli.main import build_argument_parser
from dmql.mining import registry
from dmql.mining.registry import KINDS, find_task
from tests.support import run_cli, to_rows

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def extract_blocks(page, language):
    """Return the code blocks of `language`. Blocks fenced as `sql no-run` need a file or a server."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def parametrize_pages(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if extract_blocks(page, language)], ids=lambda p: p.stem
    )


@pytest.mark.slow
@parametrize_pages("sql")
def test_statements_run(page, demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = [demo.execute(block) for block in extract_blocks(page, "sql")]
    assert any(len(result) or result.notes for result in results)


@parametrize_pages("python")
def test_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in extract_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    assert "dmql" in names or "COMPLETENESS_TASK" in names


def test_the_task_that_the_manual_adds_works(demo, monkeypatch):
    module = ModuleType("dmql.mining.completeness")
    exec(extract_blocks(ROOT / "docs" / "architecture.md", "python")[0], vars(module))
    monkeypatch.setitem(registry._TASK_LOADERS, "completeness", lambda: module.COMPLETENESS_TASK)
    ((fraction,),) = to_rows(demo.execute("select count(income) / count(*) from loans"))
    assert to_rows(demo.execute(f"{module.COMPLETENESS_TASK.example} such that attribute = 'income'")) == [
        ("income", fraction, False)
    ]


@pytest.mark.slow
@parametrize_pages("sh")
def test_commands_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for line in "".join(extract_blocks(page, "sh")).splitlines():
        if line.startswith("dmql "):
            process = run_cli(*shlex.split(line, comments=True)[1:], cwd=tmp_path)
            assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("kind", KINDS)
def test_options_and_methods_are_documented(kind):
    task = find_task(kind)
    names = [kind, *task.methods, *(option.name for option in task.options)]
    assert [name for name in names if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", MANUAL)] == []


def test_flags_are_documented():
    flags = re.findall(r"--[a-z]+", build_argument_parser().format_usage())
    assert [flag for flag in flags if f"`{flag}" not in MANUAL] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\(([^):#]+)[#)]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_name_headings_that_exist(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / (target or page.name)).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
