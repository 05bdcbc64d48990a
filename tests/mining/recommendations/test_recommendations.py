"""`mine recommendations` and its `predict`, and the evaluation and export of both models over baskets."""

import json
import sqlite3
from contextlib import closing
from random import Random

import numpy as np
import pyarrow as pa
import pytest

import dmql
from dmql.mining.recommendations import training
from tests.mining.associations.support import build_long_table
from tests.oracles import recommendations as oracle
from tests.rendering.support import can_be_drawn
from tests.support import capture_error, join_notes, to_rows

KINDS = pytest.mark.parametrize("kind", ["recommendations", "associations"])


def generate_baskets(seed, item_count=12):
    rng = Random(seed)
    return [set(rng.choices(range(1, item_count), k=rng.randrange(6))) for _ in range(25)]


def to_metrics(result):
    return dict(to_rows(result))


@pytest.mark.parametrize(
    ("seed", "top", "scorer"), [(0, None, "balanced"), (1, 1, "similarity"), (2, 8, "popularity"), (3, 99, "balanced")]
)
def test_scores_and_predictions_match_their_definitions(db, monkeypatch, seed, top, scorer):
    monkeypatch.setattr(training, "_select_scorer", lambda hits: scorer)
    baskets, new_baskets = generate_baskets(seed), generate_baskets(seed + 9, 15)
    db.register("t", build_long_table(baskets))
    db.register("new_baskets", build_long_table(new_baskets))
    scores = {(item, other): score for item, other, score in to_rows(db.execute("mine recommendations as r from t"))}
    assert scores == pytest.approx(oracle.compute_scores(baskets, scorer), abs=1e-6)
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    expected = [
        (number, *row)
        for number, basket in enumerate(new_baskets)
        for row in oracle.recommend_items(scores, oracle.list_best_sellers(baskets), basket, top or 5)
    ]
    assert to_rows(db.execute("predict r from new_baskets" + f" top {top}" * bool(top))) == expected


@pytest.mark.parametrize(("gained", "lost", "expected"), [(0, 0, "balanced"), (5, 4, "balanced"), (9, 2, "similarity")])
def test_a_scorer_must_beat_the_default_by_a_standard_error(gained, lost, expected):
    default = np.array([False] * gained + [True] * lost, bool)
    assert training._select_scorer({"balanced": default, "similarity": ~default}) == expected


def test_the_holdout_does_not_depend_on_row_order():
    lines = build_long_table([basket for seed in range(8) for basket in generate_baskets(seed)])
    lines = lines.set_column(0, "basket", lines["basket"].cast(pa.string()))
    shuffled = lines.take(Random(0).sample(range(len(lines)), len(lines)))
    first, second = (dmql.query("mine recommendations from t", t=rows) for rows in (lines, shuffled))
    assert (to_rows(first), join_notes(first)) == (to_rows(second), join_notes(second))


def test_held_out_baskets_are_not_trained_on(db):
    db.register("t", build_long_table([(2 * number, 2 * number + 1) for number in range(50)]))
    db.execute("mine recommendations as r from t")
    assert to_metrics(db.execute("select * from r.metrics")) == {"hit_rate": 0, "baseline": 0, "baskets": 10}


@KINDS
def test_evaluate_counts_the_hits_of_the_model_and_of_the_best_sellers(db, kind):
    """Each result is the same whichever item is hidden."""
    db.register("t", build_long_table(["ab"] * 9 + ["cd"] * 3 + ["e"]))
    db.register("later", build_long_table(["ab", "cd", "cd", "xy", "a"]))
    db.execute(f"mine {kind} as r from t")
    result = db.execute("evaluate r from later top 1")
    assert to_metrics(result) == {"hit_rate": 0.75, "baseline": 0.25, "baskets": 4}
    assert can_be_drawn(result)
    assert to_metrics(db.execute("evaluate r from later"))["baseline"] == 0.75
    assert "no basket has two items" in capture_error(db, "evaluate r from later where basket = 4").message


@KINDS
def test_the_default_beats_the_best_sellers(demo, kind):
    demo.execute(f"mine {kind} as r from sales where order_id % 4 > 0")
    metrics = to_metrics(demo.execute("evaluate r from sales where order_id % 4 = 0"))
    assert metrics["hit_rate"] > metrics["baseline"] + 0.1


@KINDS
def test_labels_and_a_reopened_workspace(tmp_path, kind):
    lines = pa.table({"basket": [1, 1, 2], "code": [7, 8, 9], "name": ["tea", "cup", "jam"]})
    with dmql.connect(workspace=tmp_path / "shop.dmqlw") as db:
        db.register("t", lines)
        db.execute(f"mine {kind} as r from t of code label name per basket")
    with dmql.connect(workspace=tmp_path / "shop.dmqlw") as db:
        rows = to_rows(db.execute("predict r from (select 7 as code) top 2"))
    assert [(row[1], row[3]) for row in rows] == [("cup", "tea => cup"), ("jam", "best seller")]


@KINDS
@pytest.mark.parametrize("layout", ["of item per basket", "of item label 'it''s ' || item per basket"])
def test_exported_models_predict_the_same(db, tmp_path, kind, layout):
    new_baskets = build_long_table(generate_baskets(1, 15))
    db.register("t", build_long_table(generate_baskets(0)))
    db.register("carts", new_baskets)
    db.execute(f"mine {kind} as r from t {layout} top 30")
    db.execute("export model r to :path", {"path": tmp_path / "r.json"})
    db.execute("load model :path as loaded", {"path": tmp_path / "r.json"})
    for statement in ("predict {} from carts top 3", "evaluate {} from carts"):
        assert to_rows(db.execute(statement.format("loaded"))) == to_rows(db.execute(statement.format("r")))
    expected = sorted((basket, str(item), *rest) for basket, item, *rest in to_rows(db.execute("predict r from carts")))
    for dialect in ("duckdb", "sqlite"):
        path = tmp_path / f"{dialect}.sql"
        db.execute(f"export model r to :path with source 'carts' dialect '{dialect}'", {"path": path})
    assert sorted(to_rows(db.execute((tmp_path / "duckdb.sql").read_text()))) == expected != []
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table carts(basket, item)")
        connection.executemany("insert into carts values (:basket, :item)", new_baskets.to_pylist())
        assert sorted(connection.execute((tmp_path / "sqlite.sql").read_text())) == expected


@KINDS
def test_load_does_not_replace_other_rows_of_the_same_layout(demo, tmp_path, kind):
    parameters = {"path": tmp_path / "r.json"}
    demo.execute(f"mine {kind} as r from sales top 2")
    demo.execute("export model r to :path", parameters)
    demo.execute(f"mine {kind} as r from sales top 3")
    with pytest.raises(dmql.Error, match="does not replace"):
        demo.execute("load model :path as r", parameters)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda model: model.update(item_type="INTEGER"), "corrupt"),
        (lambda model: model.update(item_type="no such; type"), "corrupt"),
        (lambda model: model["schema"].update(items=[]), "corrupt"),
        (lambda model: model["schema"]["items"][0].update(sql="(select max(item) from sales)"), "from one row"),
    ],
)
def test_a_corrupt_model_file_is_rejected(demo, tmp_path, corrupt, message):
    path = tmp_path / "r.json"
    demo.execute("mine recommendations as r from sales top 2")
    demo.execute("export model r to :path", {"path": path})
    content = json.loads(path.read_text())
    corrupt(content["model"])
    path.write_text(json.dumps(content))
    with pytest.raises(dmql.Error, match=message):
        demo.execute("load model :path as loaded", {"path": path})


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("mine recommendations from customers per row", "not attributes"),
        ("mine recommendations from sales per order_id group by year(date)", "cannot compare groups"),
        ("mine recommendations as r from sales; predict r from sales for 'beer'", "do not take `for`"),
        ("mine associations as r from sales across levels top 1; evaluate r from sales", "no item can be hidden"),
    ],
)
def test_errors(demo, statements, message):
    assert message in capture_error(demo, statements).message
