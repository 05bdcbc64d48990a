"""Help pages: their examples run, and the results fit 80 columns."""

from pathlib import Path

import pytest

import dmql
from dmql.cli.key_bindings import get_wait_reason
from dmql.cli.meta_commands import COMMANDS
from dmql.help_pages import CLAUSES, TOPICS, list_topics, render_help
from dmql.mining.registry import KINDS, find_task
from dmql.rendering.terminal.result_renderer import render_preview
from dmql.rendering.terminal.screen import Screen
from dmql.task import COMMON_CLAUSES

SCREEN = Screen(80, preview_rows=15)


def render_page(topic):
    return render_help(topic, SCREEN, [])


def list_examples(topic):
    lines = render_page(topic)
    return [line.strip() for line in lines[lines.index("Examples, after `use database demo`") + 1 :]]


@pytest.mark.slow
@pytest.mark.parametrize("topic", [*KINDS, *TOPICS])
def test_examples_run_as_printed_and_fit_80_columns(demo, topic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = []
    for example in list_examples(topic):
        assert get_wait_reason(example, is_final=False, is_table=lambda name: False) is None
        results.append(demo.execute(example))
    tabular_results = [result for result in results if result.columns]
    assert tabular_results and all(tabular_results)
    assert max(len(line) for result in tabular_results for line in render_preview(result._presentation, SCREEN)) <= 80
    if topic in KINDS:
        assert set(find_task(topic).measures) <= set(results[0].columns)


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_lists_what_its_task_declares(kind):
    task, text = find_task(kind), "\n".join(render_page(kind))
    assert [name for name in (*task.methods, *(option.name for option in task.options)) if name not in text] == []
    assert task.clauses - COMMON_CLAUSES - {"label"} <= CLAUSES.keys()


@pytest.mark.parametrize(("topic", "option"), [("prepare", "seed"), ("load", "delimiter"), ("export", "overwrite")])
def test_a_statement_page_lists_its_options(topic, option):
    assert option in [line.split()[0] for line in render_page(topic) if line]


def test_the_overview_fits_one_screen_and_names_every_topic():
    lines = render_page("")
    assert len(lines) < 24 and max(map(len, lines)) <= 80
    assert [topic for topic in list_topics() if topic not in " ".join(lines)] == []


def test_aliases_resolve_to_their_page():
    assert render_page("mine associations") == render_page("confidence") == render_page("Associations")
    assert render_page("drill down") == render_page("cubes") != render_page("cluster")
    with pytest.raises(dmql.Error, match="did you mean `outliers`"):
        render_page("outlyers")


def test_every_command_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "repl.md").read_text(encoding="utf-8")
    assert [word for command in COMMANDS for word in command.aliases if f"`{word}" not in manual] == []
