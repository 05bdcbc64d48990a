"""Generates valid statements over a table that has every column type and its boundary values."""

from pathlib import Path

from lark import Lark

from dmql.logical.spec import SAMPLE, SEED
from dmql.mining.registry import KINDS, find_task

COLUMNS = {
    "small": "i % 5",
    "wide": "(i * 37) % 101",
    "tiny": "(i % 3 * 127 - 127)::tinyint",
    "extreme": "case i % 4 when 0 then -9223372036854775808 when 1 then 9223372036854775807 else i end::bigint",
    "unsigned": "(18446744073709551615 - i % 12)::ubigint",
    "huge": "(i % 15)::hugeint * 10000000000000000000000000000000000000",
    "real": "sin(i) * 100",
    "single": "(i / 7)::float",
    "vast": "(i % 21 - 10) * 1.7e307::double",
    "minute": "(i % 20) * 1e-320::double",
    "close": "1 + (i % 20) * 2.3e-16::double",
    "endless": "case i % 9 when 0 then 'inf' when 1 then '-inf' when 2 then 'nan' else i::double end",
    "money": "(i * 1.37)::decimal(9, 2)",
    "precise": "(i % 13 * 1234567890123456.7890123)::decimal(38, 18)",
    "word": "['a', 'b', 'c'][i % 3 + 1]",
    "odd": "['', ' ', 'it''s', 'a\"b', '$x$', '%{}', chr(10), chr(0), null, 'NULL'][i % 10 + 1]",
    "flag": "i % 3 = 0",
    "level": "['low', 'high'][i % 2 + 1]::enum('low', 'high', 'unused')",
    "day": "date '2020-01-01' + (i * 9)::integer",
    "distant": "[date 'infinity', '-infinity', '0044-03-15 (BC)', '12000-1-1', '9999-12-31', '0001-01-01'][i % 6 + 1]",
    "moment": "timestamp '2020-03-28' + to_hours(i * 5)",
    "zoned": "timestamptz '2020-03-28 00:00+02' + to_hours(i * 50)",
    "nanos": "(timestamp '2020-03-28' + to_hours(i * 30))::timestamp_ns",
    "clock": "time '00:00' + to_minutes(i % 12 * 70)",
    "span": "to_days(i::integer % 11)",
    "bytes": "['\\xFF'::blob, 'a', ''][i % 3 + 1]",
    "tag": "md5((i % 4)::text)::uuid",
    "list": "[i % 3, i % 4, null]",
    "pair": "{'a': i % 2, 'when': date 'infinity'}",
    "mapped": "map {'k': i % 2}",
    "document": "('[' || i % 3 || ']')::json",
    "bits": "(i % 3)::integer::bit",
    "same": "7",
    "absent": "null::double",
    "latitude": "[90, -90, 0, 51.5, 51.6, null][i % 6 + 1]::double",
    "longitude": "[180, -180, 0, 179.99, 0.1][i % 5 + 1]::double",
    "body": "'the parcel ' || i || ' was ' || ['very late', 'in good order', 'très bien', '很好', ''][i % 5 + 1]",
    "rare": "case when i = 3 then 'x' end",
}
SETUP = """
    create table zoo as select {} from range(60) as numbers(i);
    create table relatives as select wide % 50 as parent, * exclude (wide) from zoo;
    define relationship relatives (parent) references zoo (wide)
""".format(", ".join(f'{value} as "{name}"' for name, value in COLUMNS.items()))
DISPLAY_TYPES = [
    " ".join(symbol.name.lower() for symbol in rule.expansion)
    for rule in Lark.open(Path(__file__).parents[2] / "grammar" / "dmql.lark", parser="lalr").rules
    if rule.origin.name == "display_type"
]
_ITERATION_OPTIONS = ("restarts", "iterations", "max_trees")
"""A large value of one of these is valid, and slow."""
_ORDINARY_COLUMNS = ("small", "wide", "real", "word", "day")
_OPTION_VALUES = (
    "",
    "0",
    "1",
    "2",
    "3",
    "7",
    "1000",
    "4000000000",
    "0.5",
    "1e-30",
    "0%",
    "10%",
    "100%",
    "'log'",
    "[1, 2]",
    "'7 days'",
    "'100 km'",
)
_LEVELS = ("", "", " to month", " to year", " to all")


def _sample_column(random):
    return random.choice(_ORDINARY_COLUMNS if random.random() < 0.4 else list(COLUMNS))


def _sample_columns(random):
    return ", ".join(dict.fromkeys(_sample_column(random) for _ in range(random.randint(1, 3))))


def _sample_measure(random):
    number = random.choice(list(COLUMNS)[: list(COLUMNS).index("word")])
    return random.choice(
        [f"sum({number})", f"avg({number})", f"max({_sample_column(random)})", f"count({_sample_column(random)})"]
    )


def _sample_source(random):
    return random.choice(["zoo"] * 6 + [f"(from zoo limit {row_count})" for row_count in (0, 1, 2, 5)])


CLAUSE_TEMPLATES = {
    "across levels": ["across levels"],
    "across tables": ["across tables"],
    "analyze": ["analyze {a}", "analyze {measure}", "analyze {a} is null"],
    "by": ["by {a}"],
    "excluding": ["excluding 'a'", "excluding '{a}'"],
    "generalize": ["generalize {b}{level}"],
    "group by": ["group by {c}"],
    "in relevance to": ["in relevance to {columns}"] * 4
    + [
        "in relevance to {a}, latitude, longitude",
        "in relevance to body, {a}",
        "in relevance to {a}, real / small as q",
    ],
    "into": ["into 1", "into 2", "into 3"],
    "label": [""],  # It is a part of `of`.
    "matching": ["matching * => 'a'", "matching {a} ^ * => {b}"],
    "of": ["of {a}", "of {a} label {c}", "of terms(body)"],
    "over": ["over day", "over {c}"],
    "per": ["per {b}"],
    "per row": ["per row"],
    "set": ["set {a} = 1"],
    "versus": ["for first where small < 2 versus second where {a} is not null"],
}
"""The spellings of each clause that a task can declare."""
_REQUIRED_CLAUSES = {
    "sequences": ["of", "per", "over"],
    "comparison": ["in relevance to", "by"],
    "recommendations": ["of", "per"],
    **{kind: ["analyze", "over"] for kind in ("trends", "forecast")},
}


def _generate_clauses(random, task):
    """Yield the clauses that `task` requires, and occasionally each of its others."""
    names = list(_REQUIRED_CLAUSES.get(task.kind, ["in relevance to"]))
    if "of" in task.clauses and "of" not in names and random.random() < 0.5:
        names = ["of", "per"]
    if task.kind == "changes":
        names += ["analyze", random.choice(["over", "versus"])]
    elif task.kind in ("clusters", "topics"):
        names += ["into"] * (random.random() < 0.7)
    elif " analyze " in task.example:
        names.append("analyze")
    names += [name for name in sorted(task.clauses) if random.random() < 0.1]
    values = {name: _sample_column(random) for name in "abc"}
    values |= {"columns": _sample_columns(random), "measure": _sample_measure(random), "level": random.choice(_LEVELS)}
    has_measure = task.has_measure_list or "of" in task.clauses or task.kind in ("trends", "forecast", "changes")
    for name in dict.fromkeys(names):
        templates = CLAUSE_TEMPLATES[name]
        if name == "analyze" and random.random() < 0.8:
            templates = [templates[has_measure]]
        yield random.choice(templates).format(**values)
    if "of" in task.clauses and any(option.name == "max_length" for option in task.options):
        yield "with max_length 3"


def _sample_option(random, options):
    option = random.choice([option for option in options if option.name not in _ITERATION_OPTIONS])
    choices = list(map(repr, getattr(option.parser, "choices", ())))
    return f"with {option.name} {random.choice(choices or _OPTION_VALUES)}"


def _generate_uses(random, task):
    """Yield statements that read the result `mined`."""
    yield f"drill through mined row {random.randint(1, 2)}"
    yield f"export mined to 'mined.{random.choice(['csv', 'json', 'parquet', 'md', 'xlsx'])}' with overwrite"
    if task.score:
        clauses = ["", "", "top 2", "for 'a'", "such that true order by 1"]
        clauses += [_sample_option(random, task.scoring_options)] * 3 if task.scoring_options else []
        yield f"{random.choice(['predict', 'evaluate'])} mined from {_sample_source(random)} {random.choice(clauses)}"
    if task.model_format:
        yield f"export model mined to 'm.{random.choice(['sql', 'pmml'])}' with overwrite"
        yield "export model mined to 'm.json' with overwrite; load model 'm.json' as loaded"


def generate_mining(random):
    task = find_task(random.choice([*KINDS, *["classification", "prediction"] * 2]))
    method = random.choice(list(task.methods)) if task.methods else None
    options = [*task.task_options, *task.methods.get(method, ()), SAMPLE, SEED]
    optional_clauses = [
        _sample_option(random, options),
        f"top {random.choice([1, 3])}",
        f"display as {random.choice(DISPLAY_TYPES)}",
    ]
    clauses = [*_generate_clauses(random, task), *(clause for clause in optional_clauses if random.random() < 0.25)]
    clauses += [f"using {method}"] if method else []
    yield f"mine {task.kind} as mined from {_sample_source(random)} {' '.join(clauses)}"
    yield from _generate_uses(random, task)


def generate_preparation(random):
    a = _sample_column(random)
    steps = [
        "deduplicate",
        f"fill {a} with {random.choice(['mean', 'median', 'mode', '0', chr(39) * 2])}",
        f"discard missing {a}",
        f"{random.choice(['bin', 'smooth'])} {a} into 3 using {random.choice(['width', 'frequency'])}",
        f"normalize {a}{random.choice(['', ' using zscore'])}",
        "sample 50%",
    ]
    yield f"prepare {_sample_source(random)} as clean {' '.join(random.sample(steps, random.randint(1, 2)))}"
    yield "from clean"
    yield f"classify clean by word in relevance to {a}"


def generate_navigation(random):
    a, b, c = (_sample_column(random) for _ in range(3))
    yield random.choice(
        [
            f"define cube c [{a}, {b}]: count(*), {_sample_measure(random)} from zoo; compute cube c",
            f"characterize zoo in relevance to {a}, {b}",
            f"define hierarchy h on zoo as {a} < {b}; characterize zoo in relevance to {a} generalize {a}",
            f"define hierarchy h for {a} as ..3 < 'low', 3.. < 'high'; compare zoo by word in relevance to {a}",
        ]
    )
    steps = [f"drill down on {a}", f"roll up on {b}", f"pivot {a}", f"add {c}", f"drop {b}", f"slice {a} is not null"]
    yield from random.sample(steps, 3)


def generate_export(random):
    yield f"create or replace view v as select {_sample_columns(random)} from {_sample_source(random)}; from v"
    yield "describe v"
    yield f"export v to 'v.{random.choice(['csv', 'json', 'parquet', 'md', 'xlsx'])}' with overwrite"


def generate_script(random):
    """Return statements that depend on the first."""
    return list(
        random.choice([generate_mining] * 7 + [generate_preparation, generate_navigation, generate_export])(random)
    )
