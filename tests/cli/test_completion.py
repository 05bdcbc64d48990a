import pytest
from hypothesis import given
from hypothesis import strategies as st
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

import dmql
from dmql.cli.completer import StatementCompleter
from dmql.cli.console import Console
from dmql.cli.preload import Preloader
from dmql.errors import Script
from tests.cli.test_input import TEXTBOOK


def execute_script(console, text):
    list(console.session.run_script(Script(text)))


@pytest.fixture(scope="module")
def console():
    console = Console()
    execute_script(
        console,
        """use database demo;
        create table "my orders" as select 1 as "unit price", 2 as "order", 3 as "left";
        define cube shop [date, item]: revenue = sum(price) from sales;
        mine reducts as cores from students in relevance to gender, major analyze status;
        mine classification as risk from loans in relevance to housing analyze outcome using bayes;
        compute cube shop""",
    )
    yield console
    console.close()


@pytest.fixture(scope="module")
def complete(console):
    completer = StatementCompleter(console, Preloader(console, None))

    def complete(text):
        """Complete at the `|` in `text`, or else at its end."""
        before, _, after = text.partition("|")
        document = Document(before + after, len(before))
        return [
            completion.text
            for completion in completer.get_completions(document, CompleteEvent(completion_requested=True))
        ]

    return complete


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mi", ["mine"]),
        ("MI", ["MINE"]),
        ("select 1; explain char", ["characterize"]),
        ("mine cl", ["classification", "clusters"]),
        ("mine itemsets from sa", ["sales"]),
        ("mine itemsets from sales with max", ["max_length", "max_patterns", "maximal"]),
        ("mine itemsets from sales with max_length 2, max", ["max_patterns", "maximal"]),
        ("mine itemsets from sales with support 5% cl", ["closed"]),
        ("mine itemsets from sales with support ", []),
        ("mine itemsets from sales using ", ["eclat", "apriori"]),
        ("mine itemsets from sales of it", ["item"]),
        ("mine itemsets from sales per or", ["order_id"]),
        ("mine itemsets from sales generalize item to ", ["item", "category", "department"]),
        ("mine itemsets from sales across levels with support 5% for dep", ["department"]),
        ("mine associations from sales such that lev", ["leverage"]),
        ("mine associations from sales top 5 by convi", ["conviction"]),
        ("mine trends from sales generalize date to ", ["day", "month", "quarter", "year"]),
        ("cluster customers with scale ", ["'zscore'", "'none'", "'log'"]),
        ("cluster customers with scale 'l", ["'log'"]),
        ("classify loans by outc", ["outcome"]),
        ("classify loans by outcome ov", ["over"]),
        ("classify loans by outcome per pur", ["purpose"]),
        ("mine prediction from loans analyze amount over loan", ["loan_id"]),
        ("use database demo\nmine characteristics in relevance to gender, gp| from students", ["gpa"]),
        ("characterize students in relevance to place", ["birth_place"]),
        ("characterize students display as cr", ["crosstab"]),
        ("use hierarchy gr", ["grade"]),
        ("use database ", ["demo"]),
        ("compute cube ", ["shop"]),
        ("drill down on item to cat", ["category"]),
        ("pivot dep", ["department"]),
        ("predict ", ["risk"]),
        ("drill through ri", ["risk"]),
        ("drill th", ["through"]),
        ("drop result ", ["cores", "risk"]),
        ("select * from risk.", ["confusion", "effects", "importance", "metrics", "thresholds"]),
        ("select * from demo.stu", ["students"]),
        ("select s.pr| from sales s", ["price"]),
        ("select s.pr| from demo.sales as s", ["price"]),
        ("select * from sales where quanti", ["quantity"]),
        ("select * from sales where quantil", ["quantile", "quantile_cont", "quantile_disc"]),
        ("mine itemsets from sales with support 5% closed using ", ["eclat", "apriori"]),
        ("mine itemsets from sales with support 5% display ", ["as"]),
        ("select * from sales gr", ["group by"]),
        ("select * from my", ['"my orders"']),
        ('select * from "my o', ['"my orders"']),
        ('summarize "my orders" analyze |', ['"unit price"', '"order"', '"left"']),
        ("load 'x.csv' as x with del", ["delimiter"]),
        ("export model risk to 'x.sql' with di", ["dialect"]),
        ("prepare sales as s bin price into 3 using ", ["width", "frequency"]),
        ("select 1 -- sal", []),
        ("select 'sal", []),
        ("help assoc", ["associations"]),
        ("\\d stu", ["students"]),
        (".ta", [".tables"]),
        ("\\timing o", ["on", "off"]),
    ],
)
def test_completions_match_expected(complete, text, expected):
    assert complete(text) == expected


def test_only_unused_clauses_of_the_task_are_suggested(complete):
    clauses = set(complete("mine clusters from customers where age > 3 "))
    assert {"into", "using", "with", "in relevance to", "such that"} <= clauses
    assert not {"from", "where", "matching", "analyze", "age"} & clauses


def test_file_paths_are_completed(complete, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "orders").mkdir()
    (tmp_path / "orders" / "may's.csv").touch()
    assert (complete("load 'ord"), complete("load 'orders/m"), complete("\\i orders/m")) == (
        ["ers/"],
        ["ay''s.csv'"],
        ["ay's.csv"],
    )


def test_completion_does_not_affect_an_open_transaction(console, complete):
    execute_script(console, "begin; create table pending (a int)")
    assert complete("from pend") == ["pending"]
    with pytest.raises(dmql.Error):
        execute_script(console, "insert into pending values ('x')")
    assert complete("from sal") == ["sales"]
    execute_script(console, "rollback")
    assert complete("from pend") == []


@given(st.sampled_from(TEXTBOOK.split(";")), st.sampled_from(["", " ", ".", "(", '"']))
def test_completion_succeeds_at_every_position(complete, statement, suffix):
    for end in [index for index, character in enumerate(statement) if character == " "][::3]:
        assert all(complete(f"{statement[:end]}{suffix}|{statement[end:]}"))
