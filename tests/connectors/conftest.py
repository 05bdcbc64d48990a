from contextlib import ExitStack
from datetime import date, datetime, timedelta
from decimal import Decimal
from random import Random

import pyarrow as pa
import pytest

import dmql
from tests.connectors.servers import STARTERS

WORDS = ["milk", "Milk", "milk ", "mílk", "Z", "", "it's", "a\\b", "50%", '12" pan', "🥛", None]


def build_edge_case_table():
    """Return values and names on which databases disagree."""
    random, size = Random(8), 300

    def draw_values(values, kind=None):
        return pa.array([random.choice([*values, None]) for _ in range(size)], kind)

    timestamps = [datetime(2020, 1, 1) + timedelta(days=day, seconds=day * 777) for day in range(0, 900, 37)]
    return pa.table(
        {
            "order": draw_values(range(40)),
            "Item Name": draw_values(WORDS),
            "n": draw_values([-7, -1, 0, 1, 2, 3, 10, 2**40]),
            "x": draw_values([0.1, 0.25, -2.5, 1e-7, 3.0, 1e12]),
            "price": draw_values([Decimal(text) for text in ("0.10", "2.50", "19.99", "-3.00")], pa.decimal128(10, 2)),
            "day": draw_values([date(2019, 12, 31), date(2020, 2, 29), date(2020, 3, 1), date(2021, 7, 4)]),
            "moment": draw_values(timestamps),
            "is%new": draw_values([True, False]),
        }
    )


@pytest.fixture(scope="session")
def tables():
    with dmql.connect("demo") as demo:
        names = {"sales": "where order_id % 4 = 0", "students": "", "customers": "", "items": "", "majors": ""}
        names["reviews"] = "order by all limit 300"
        demo_tables = {name: demo.execute(f"select * from {name} {where}").to_arrow() for name, where in names.items()}
    kinds = pa.table({"Item Name": ["milk", "Milk", "Z", "unused"], "kind": ["small", "capital", "capital", "none"]})
    return demo_tables | {"Traps": build_edge_case_table(), "kinds": kinds}


@pytest.fixture(scope="session")
def start(tables, tmp_path_factory):
    """Yields a function that returns the running database of a kind, with the tables in it."""
    started = {}
    with ExitStack() as running:

        def start_server(kind):
            if kind not in started:
                new = running.enter_context(STARTERS[kind](tmp_path_factory.mktemp(kind)))
                for name, rows in tables.items():
                    new.store(name, rows)
                started[kind] = new
            return started[kind]

        yield start_server


@pytest.fixture(params=list(STARTERS))
def server(request, start):
    return start(request.param)


@pytest.fixture
def remote(server):
    with dmql.connect() as connection:
        connection.execute("connect :address as shop; use database shop", {"address": server.address})
        yield connection


@pytest.fixture
def local(db, tables):
    for name, rows in tables.items():
        db.register(name, rows)
    return db
