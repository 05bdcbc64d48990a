"""Statements generated from the grammar, and mutations of valid ones, give a result or a `dmql.Error`."""

import os
from random import Random

import pytest

import dmql
from dmql.errors import Script
from dmql.mining.registry import KINDS, find_task
from dmql.parser.lalr_driver import END, get_grammar
from dmql.parser.lexer import scan_tokens
from dmql.parser.nodes import Connect, PlainSql
from dmql.parser.parser import parse_script
from tests.test_docs import PAGES, extract_blocks

ROUNDS = int(os.environ.get("DMQL_FUZZ_ROUNDS", "100"))

SETUP = """
    define hierarchy level for gpa as ..3 < 'low', 3.. < 'high'; use hierarchy grade for gpa;
    define cube shop [date, item]: revenue = sum(price), orders = count(distinct order_id) from sales;
    define cube roll [major, gpa]: count(*), avg(gpa) from students
"""
INITIAL_STATEMENTS = ("compute cube shop", "compute cube roll", "characterize graduates in relevance to major, gpa")
NAVIGATION_STATEMENTS = (
    "drill down on date to month, item",
    "roll up on major to all as rolled display as crosstab",
    "slice date = 2024",
    "dice category in ('dairy', 'meat') and quantity > :n",
    "slice gpa = \"good\" or field <> 'Science'",
    "pivot item",
    "pivot gpa",
    "add quantity",
    "add status",
    "drop major",
    "generalize dimension gpa to the grade level",
    "explain analyze drill down on major",
)
SEED_STATEMENTS = (
    "define hierarchy h for major as {'Physics', 'Biology'} < 'a', {'a'} < 'b'",
    "define hierarchy h for gpa on students as level1: {a, b} < level0: all level2: {2, ..., 3} < level1: a",
    "define hierarchy h on students as 'low' if gpa < 3, 'high' if gpa >= 3",
    "define hierarchy h for gpa on students as {g(1), ..., g(3)} := cluster(default, gpa, 3) < all(gpa)",
    "define dimension items as (item, category, department)",
    "define cube star [items, quantity]: sum(price) / count(*) as mean from sales where price > $1",
    "compute cube star",
    "characterize shop in relevance to department, date",
    "compare graduates versus undergraduates in relevance to major, gpa display as crosstab",
    'find discriminant rules for a where status in "graduate" in contrast to b related to gpa, count(*)% from students',
    "prepare students as clean fill gpa with median bin gpa into 3",
    "export majors to 'a.csv' with overwrite",
    "load 'a.csv' as a (major text, field) with header",
    "describe shop",
    "select count(*) from sales where item = 'milk'",
)
TASKS = list(map(find_task, KINDS))
METHODS = sorted({method for task in TASKS for method in task.methods})
OPTION_NAMES = sorted({option.name for task in TASKS for option in (*task.options, *task.scoring_options)})
NAMES = (
    "sales students graduates items shop roll major gpa item date price status month field grade count all h".split()
)
TOKENS_BY_TERMINAL = {
    "WORD": [*NAMES, *KINDS, *METHODS, *OPTION_NAMES],
    "QUOTED": ['"gpa"', '"a b"', '""', "“graduate”"],
    "STRING": ["'milk'", "''", "'a.csv'", "'2024-01'", "'7 days'", "'100 km'"],
    "NUMBER": ["0", "1", "3", "0.5", "$20", "1e30", "99999999999999999999"],
    "PARAMETER": [":n", ":text", ":absent"],
    "SQL": [*NAMES, "gpa > 3", "sum(price)", "count%", "null", "1", "[gpa]", "(select 1)", "*", "a.b", "gpa / 0"],
}
EXAMPLE_PAGES = {page.stem: page for page in PAGES if extract_blocks(page, "sql")}
PARAMETERS = {"n": 2, "text": "a'b"}


def list_help_examples():
    return [example for task in TASKS for example in (task.example, *task.extra_examples)]


def list_manual_statements(page):
    """Return the examples of `page`, which run in order on the demo database, in the working directory."""
    return [node for block in extract_blocks(page, "sql") for node in parse_script(Script(block))]


def generate_statement(random):
    """Return a random derivation. `connect` is excluded, since it could access resources outside the test directory."""
    grammar, tokens = get_grammar(), []
    stack = grammar.start
    while len(tokens) < 25:
        choices = sorted(grammar.get_accepted(stack) - {"connect"})
        choice = END if END in choices and random.random() < 0.3 else random.choice(choices)
        if choice == END:
            break
        stack = grammar.shift_terminal(stack, grammar.terminals.get(choice, choice))
        tokens.append(random.choice(TOKENS_BY_TERMINAL.get(choice, [choice])))
    return " ".join(tokens)


def mutate_statement(random, statements, donors=None):
    tokens, donor = (
        [token.text for token in scan_tokens(Script(random.choice(texts)))]
        for texts in (statements, donors or statements)
    )
    index = random.randrange(len(tokens))
    replacement = random.choice(
        [
            [],
            [tokens[index]],
            [tokens[index]] * 2,
            [random.choice(tokens)],
            [random.choice(random.choice(list(TOKENS_BY_TERMINAL.values())))],
            [random.choice(NAMES)],
            [tokens[index], *donor[random.randrange(len(donor)) :]],
        ]
    )
    return " ".join([*tokens[:index], *replacement, *tokens[index + 1 :]])


def try_execute(connection, statement):
    try:
        repr(connection.execute(statement, PARAMETERS))
    except dmql.Error as error:
        assert error.span, f"error without a span in: {statement}"
        assert "INTERNAL" not in str(error), statement
        return False
    except Exception as exception:
        raise AssertionError(f"unhandled exception in: {statement}") from exception
    return True


@pytest.fixture
def connection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dmql.connect("demo") as connection:
        connection.execute(SETUP)
        yield connection


@pytest.mark.slow
def test_statements_generated_from_the_grammar(connection):
    random = Random(1)
    assert any([try_execute(connection, generate_statement(random)) for _ in range(3 * ROUNDS)])  # noqa: C419


@pytest.mark.slow
def test_mutated_statements(connection):
    random, statements = Random(2), [*SEED_STATEMENTS, *list_help_examples()]
    assert any([try_execute(connection, mutate_statement(random, statements)) for _ in range(ROUNDS)])  # noqa: C419


@pytest.mark.slow
@pytest.mark.parametrize("page", Random(4).sample(list(EXAMPLE_PAGES), min(ROUNDS // 50, len(EXAMPLE_PAGES))))
def test_mutated_examples_of_the_manual(demo, tmp_path, monkeypatch, page):
    """Each example runs after its mutations, so that those of the next find the tables and models that they name."""
    monkeypatch.chdir(tmp_path)
    random, successes = Random(page), 0
    for node in list_manual_statements(EXAMPLE_PAGES[page]):
        for _ in range(0 if isinstance(node, PlainSql | Connect) else 3 + ROUNDS // 500):
            try_execute(demo, mutate_statement(random, [node.span.text], list_help_examples()))
        successes += try_execute(demo, node.span.text)
    assert successes


@pytest.mark.slow
def test_mutated_navigation(connection):
    random, successes = Random(3), 0
    for iteration in range(ROUNDS):
        if iteration % 10 == 0:
            try_execute(connection, random.choice(INITIAL_STATEMENTS))
        successes += try_execute(
            connection,
            mutate_statement(random, NAVIGATION_STATEMENTS) if iteration % 2 else random.choice(NAVIGATION_STATEMENTS),
        )
    assert successes > ROUNDS // 10
