"""A corrupt model file is rejected by `load model`, or else it scores and exports without an internal error.

`DMQL_FUZZ_ROUNDS=5000` runs more iterations.
"""

import json
import os
import re
from functools import reduce
from operator import getitem
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import pytest
import sqlglot

import dmql
from dmql.backend.error_translation import SqlError
from dmql.mining.registry import KINDS, find_task
from dmql.mining.scoring.sql_dialects import DIALECTS
from tests.robustness.mutators import mutate_bytes, mutate_json
from tests.support import capture_error

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROUNDS = int(os.environ.get("DMQL_FUZZ_ROUNDS", "100"))

SETUP = """
    create table visits as select i as id, i % 40 as shop_id, sin(i) * 50 as x, nullif(i % 7, 0) as n,
        i % 5 = 0 as flag, ['a', 'b', 'c'][i % 3 + 1] as word, timestamp '2024-01-01' + to_hours(i * 5) as seen,
        if(x + i % 3 * 30 + hour(seen) + i % 11 > 50, 'yes', 'no') as outcome, x * (i % 3) + i % 11 as amount,
        ['low', 'middle', 'high'][(x // 34 + 2)::integer] as level, 40 + i % 2 * 9 + sin(i) as latitude,
        170 + cos(i) as longitude, 'the parcel number ' || i || if(outcome = 'yes', ' came late', ' was good') as body
    from range(160) as numbers(i);
    create table shops as select shop_id, avg(amount) > 5 as is_busy from visits group by all order by all;
    define relationship visits (shop_id) references shops (shop_id);
    create table carts as select id // 4 as cart, chr((97 + hash(id) % 6)::integer) as item, id % 5 as code from visits;
    prepare visits as prepared fill n with median bin x into 3 normalize amount smooth latitude into 3;
    define hierarchy letters for item as {'a', 'b'} < 'first', {'c', 'd'} < 'second'
"""
_INPUT_MISMATCH = re.compile(r"there is no column `x`|can't be cast to the destination type VARCHAR\[\]")
_INPUTS = "in relevance to x, n, flag, word, seen, x / n as ratio"
_OPTIONS = {"forest": "max_trees 2", "boosting": "max_trees 2", "auto": "max_trees 2", "neural": "hidden 2"}
MODELS = {
    **{
        f"{kind}-{method}": (
            f"mine {kind} as m from visits analyze {target} {_INPUTS} using {method} "
            f"with holdout 25% {_OPTIONS.get(method, '')}",
            "visits",
        )
        for kind, target in (("classification", "outcome"), ("prediction", "amount"))
        for method in find_task(kind).methods
    },
    "multiclass": ("classify visits as m by level in relevance to x, word using boosting with max_trees 3", "visits"),
    "prepared": ("classify prepared as m by outcome in relevance to x, n, amount, latitude using logistic", "visits"),
    "text-bayes": ("classify visits as m by outcome in relevance to body, x using bayes", "visits"),
    "text-tree": ("classify visits as m by outcome in relevance to body using tree", "visits"),
    "related": ("classify shops as m by is_busy across tables with holdout 0", "shops"),
    "kmeans": ("cluster visits as m into 2 in relevance to x, n, word, flag, seen", "visits"),
    "coordinates": ("cluster visits as m into 2 in relevance to latitude, longitude", "visits"),
    "rules": ("mine associations as m from carts of item per cart with support 20% top 5", "carts"),
    "rules-levels": ("mine associations as m from carts of item per cart across levels top 5", "carts"),
    "rules-rows": (
        "mine associations as m from visits per row in relevance to x, word, outcome top 5",
        "(select x, word from visits)",
    ),
    "recommendations": ("mine recommendations as m from carts of item per cart", "carts"),
    "recommendations-codes": ("mine recommendations as m from carts of code per cart", "carts"),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def connection():
    with dmql.connect() as connection:
        connection.execute(SETUP)
        yield connection


def export_model(connection, name):
    connection.execute(f"{MODELS[name][0]}; export model m to 'm.json' with overwrite")
    return Path("m.json").read_text(encoding="utf-8")


def try_execute(connection, statement):
    """Return whether `statement` succeeds. DuckDB may only find that a valid model does not match the rows."""
    try:
        repr(connection.execute(statement))
    except dmql.Error as error:
        if isinstance(error, SqlError) and not _INPUT_MISMATCH.search(error.message):
            raise
        return False
    return True


def check_model_file(connection, content, table, dialect):
    """Return whether `content` loads. If it does, use the model in every way."""
    Path("d.json").write_bytes(content)
    if not try_execute(connection, "load model 'd.json' as d"):
        return False
    for statement in (
        f"predict d from {table}",
        f"predict d from {table} with contributions",
        f"evaluate d from {table}",
    ):
        try_execute(connection, statement)
    if try_execute(connection, "export model d to 'd.pmml' with overwrite"):
        ElementTree.parse("d.pmml")
    if try_execute(connection, f"export model d to 'd.sql' with overwrite dialect '{dialect}'"):
        tokens = sqlglot.tokenize(Path("d.sql").read_text(encoding="utf-8"), dialect)
        assert "injected" not in [token.text for token in tokens]
    connection.execute("export model d to 'd.json' with overwrite; load model 'd.json' as d")
    return True


def corrupt_model(text, random):
    return mutate_bytes(text.encode(), random) if random.random() < 0.1 else mutate_json(text, random).encode()


def test_every_kind_with_a_model_format_is_fuzzed():
    verbs = {"cluster": "clusters", "classify": "classification"}
    kinds = {verbs.get(statement.split()[0], statement.split()[1]) for statement, _ in MODELS.values()}
    assert kinds == {kind for kind in KINDS if find_task(kind).model_format}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_corrupt_model_file(connection, name):
    text, table = export_model(connection, name), MODELS[name][1]
    assert len(connection.execute(f"load model 'm.json' as d; predict d from {table}"))
    for seed in range(ROUNDS // 50):
        random = Random(f"{name} {seed}")
        check_model_file(connection, corrupt_model(text, random), table, random.choice(DIALECTS))


@pytest.mark.parametrize(
    ("name", "path", "value", "expected"),
    [
        ("classification-tree", ("estimate", "confusion", 0, 0), 10**30, "a number is out of range"),
        ("classification-tree", ("parameters", "nodes", -1, "count"), 1e308, "a number is out of range"),
        ("classification-rough", ("parameters", "class_counts", 0), 10**400, "inconsistent"),
        ("text-bayes", ("parameters", "likelihoods", -1, "concentration"), 1e308, "a number is out of range"),
        ("prepared", ("intake", "steps", 0, "value"), 10**400, "inconsistent"),
        ("related", ("related", 0, "digits"), 2**40, "`digits` is out of range"),
        ("related", ("related", 0, "path", "steps", 0, "columns", 0), "", "is empty"),
        ("kmeans", ("prototypes", 0, "number"), 7, "the number of no cluster"),
        ("coordinates", ("locations", 0, "longitude"), 0, "locations do not match"),
        ("rules", ("schema", "keys"), [{"name": "cart", "sql": "cart", "reads": ["cart"]}] * 2, "inconsistent"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_field_is_rejected_at_load(connection, name, path, value, expected):
    document = json.loads(export_model(connection, name))
    reduce(getitem, path[:-1], document["model"])[path[-1]] = value
    Path("d.json").write_text(json.dumps(document))
    message = capture_error(connection, "load model 'd.json' as d").message
    assert "d.json is corrupt" in message and expected in message
