"""No task ignores a clause or an option that it accepts: each changes the result or the physical plan, or fails."""

from datetime import date, timedelta
from random import Random

import pyarrow as pa
import pytest

import dmql
from dmql.logical.spec import SAMPLE, SEED
from dmql.mining.registry import KINDS, find_task
from dmql.task import COMMON_CLAUSES
from tests.support import to_rows

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("kind", KINDS)]

# The clauses that each kind needs, by keyword. A probe replaces the one with its keyword.
BASKETS = {"of": "of item", "per": "per basket", "support": "with count 4", "max_length": "with max_length 2"}
CLASSES = {"analyze": "analyze label"}
BASELINES = {
    "associations": BASKETS | {"confidence": "with confidence 10%", "max_length": "with max_length 3"},
    "itemsets": BASKETS,
    "recommendations": {"of": "of item", "per": "per basket"},
    "sequences": BASKETS | {"over": "over day"},
    "characteristics": {},
    "comparison": {"by": "by label"},
    "relevance": CLASSES,
    "statistics": {},
    "profile": {},
    "correlations": {},
    "dependencies": {},
    "classification": CLASSES | {"per": "per basket", "in relevance to": "in relevance to x, item, day, basket % 2"},
    "prediction": {"analyze": "analyze least(y, 200)", "per": "per basket"},
    "clusters": {},
    "outliers": {},
    "trends": {"analyze": "analyze sum(y)", "over": "over day", "per": "per label"},
    "forecast": {"analyze": "analyze sum(y)", "over": "over day", "per": "per label"},
    "changes": {
        "analyze": "analyze sum(y)",
        "in relevance to": "in relevance to item",
        "generalize": "generalize day to year",
    },
    # Over all rows, `label` explains `y` so well that it hides the other attributes.
    "subgroups": {"analyze": "analyze y", "where": "where label = 'low'"},
    "terms": {"in relevance to": "in relevance to item"},
    "topics": {"in relevance to": "in relevance to item, label"},
    "reducts": CLASSES,
    "approximations": CLASSES,
}
CLAUSE_PROBES = {
    "where": ["where x > 30"],
    "group by": ["group by region"],
    "having": ["group by region having min(region) = 'north'"],
    "such that": ["such that false"],
    "top": ["top 1"],
    "in relevance to": [
        "in relevance to region, x",
        "in relevance to * except (x)",
        "in relevance to *, basket % 2 as z",
    ],
    "analyze": ["analyze x", "analyze sum(x)", "analyze label, x"],
    "by": ["by region"],
    "versus": ["for a where x > 50 versus b where x < 20"],
    "of": ["of region", "of item label region"],
    "label": ["of item label region"],
    "per": ["per region", "per row"],
    "per row": ["per row"],
    "over": ["over x"],
    "into": ["into 7"],
    "generalize": ["generalize item", "generalize day to month"],
    "across levels": ["across levels"],
    "across tables": ["across tables"],
    "matching": ["matching 'a' ^ *"],
    "excluding": ["excluding 'a'"],
    "set": ["set x = 5"],
}
# These are not passed to a task, or have tests of their own.
OTHER_CLAUSES = {"as", "from", "with", "order by", "display as"}
# ID3 never prunes, so this option states what it does anyway.
IMPLIED_OPTIONS = {("using id3", "unpruned")}
OPTION_VALUES = ["", "1", "2", "90%", "3%", "40", "'none'", "'single'"]


@pytest.fixture(scope="module")
def connection():
    rng, rows = Random(0), []
    for index in range(300):
        x, item = rng.randrange(100), rng.choice("abcdef")
        day, region = date(2022, 1, 1) + timedelta(3 * index), rng.choice(["north", "south"])
        y = x + 60 * (item < "c") + 40 * (index % 2) + rng.gauss(0, 9) + 400 * (index % 97 == 0)
        label = "high" if y + rng.gauss(0, 20) > 90 else "low"
        rows.append({"basket": index % 60, "day": day, "item": item, "region": region, "x": x, "y": y, "label": label})
    with dmql.connect() as database:
        database.register("t", pa.Table.from_pylist(rows))
        database.execute("define hierarchy kind for item as {'a', 'b', 'c'} < 'first', {'d', 'e', 'f'} < 'second'")
        yield database


def capture_outcome(connection, kind, clauses):
    """Return the physical plan with the result or the execution error, or None if the statement is rejected."""
    statement = f"mine {kind} from t {' '.join(clauses.values())}"
    try:
        plan = "\n".join(line for (line,) in to_rows(connection.execute(f"explain {statement}")))
    except dmql.Error:
        return None
    try:
        result = connection.execute(statement)
    except dmql.Error as error:
        return plan.partition("Physical plan")[2], error.message
    return plan.partition("Physical plan")[2], result.columns, repr(to_rows(result)), result.notes


def iter_baselines(connection, kind):
    """Yield the options of each method, with the clauses that select it and their outcome."""
    task = find_task(kind)
    for index, (method, options) in enumerate(task.methods.items() or [(None, ())]):
        clauses = BASELINES[kind] | ({"using": f"using {method}"} if method else {})
        outcome = capture_outcome(connection, kind, clauses)
        assert len(outcome) > 2, (clauses, outcome)
        yield (*options, *(() if index else task.task_options)), clauses, outcome


def test_every_accepted_clause_has_an_effect(connection, kind):
    keywords = sorted((COMMON_CLAUSES | find_task(kind).clauses) - OTHER_CLAUSES)
    probes = [(keyword, text) for keyword in keywords for text in CLAUSE_PROBES[keyword]]
    probes.append((SAMPLE.name, f"with sample 50% {SEED.name} 1"))
    ignored = [
        (clauses.get("using"), text)
        for _, clauses, baseline in iter_baselines(connection, kind)
        for keyword, text in probes
        if capture_outcome(connection, kind, clauses | {keyword: text}) == baseline
    ]
    assert not ignored, str(ignored)


def test_every_accepted_option_has_an_effect(connection, kind):
    ignored = []
    for options, clauses, baseline in iter_baselines(connection, kind):
        for name in (option.name for option in options if (clauses.get("using"), option.name) not in IMPLIED_OPTIONS):
            probes = (clauses | {"support" if name == "count" else name: f"with {name} {v}"} for v in OPTION_VALUES)
            outcomes = filter(None, (capture_outcome(connection, kind, probe) for probe in probes))
            if next(outcomes, None) == baseline and all(outcome == baseline for outcome in outcomes):
                ignored.append((clauses.get("using"), name))
    assert not ignored, str(ignored)


def test_an_attribute_cannot_be_generalized_twice(connection, kind):
    clauses = BASELINES[kind] | {"generalize": "generalize day to year, day to month"}
    assert capture_outcome(connection, kind, clauses) is None
