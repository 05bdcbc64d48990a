"""Creates the tables, views and hierarchies of the demo database."""

from datetime import timedelta
from random import Random

import pyarrow as pa

from dmql.backend.database import Database
from dmql.catalog.catalog import Definition
from dmql.catalog.hierarchies import GroupHierarchy, Hierarchy, Range, SchemaHierarchy
from dmql.common.sql import sql, to_literal, to_sql
from dmql.demo import generators
from dmql.demo.reviews import generate_reviews

NAME = "demo"
_SCHEMA = (NAME, "main")
_SEED = 1996
_STATUSES = {"graduate": generators.GRADUATE, "undergraduate": generators.UNDERGRADUATE}


def create_demo(database: Database) -> None:
    tables = {
        "sales": generators.generate_sales(Random(_SEED)),
        "items": generators.generate_items(),
        "customers": generators.generate_customers(Random(_SEED)),
        "loans": generators.generate_loans(Random(_SEED)),
        "applicants": generators.generate_applicants(Random(_SEED + 1)),
        "students": generators.generate_students(Random(_SEED)),
        "majors": generators.generate_majors(),
        "places": generators.generate_cities(),
        "reviews": generate_reviews(Random(_SEED)),
    }
    database.attach_memory(NAME)
    for name, rows in tables.items():
        database.store_table((*_SCHEMA, name), pa.Table.from_pylist(rows))
    for concept, statuses in _STATUSES.items():
        query = sql("select * from demo.main.students where status in ($names)", names=list(map(to_literal, statuses)))
        database.fetch_table(f"create view demo.main.{concept}s as {to_sql(query)}")


def build_demo_definitions() -> list[Definition]:
    statuses = tuple((status, concept) for concept, members in _STATUSES.items() for status in members)
    grades = (Range(None, 3.0, "fair"), Range(3.0, 3.5, "good"), Range(3.5, None, "excellent"))
    ages = (
        Range(None, _get_birth_date_cutoff(26), "26 or older"),
        Range(_get_birth_date_cutoff(26), _get_birth_date_cutoff(21), "21 to 25"),
        Range(_get_birth_date_cutoff(21), None, "under 21"),
    )
    return [
        Hierarchy("aisle", "item", SchemaHierarchy((*_SCHEMA, "items"), ("item", "category", "department"))),
        Hierarchy("field", "major", SchemaHierarchy((*_SCHEMA, "majors"), ("major", "field"))),
        Hierarchy("place", "birth_place", SchemaHierarchy((*_SCHEMA, "places"), ("birth_place", "country", "origin"))),
        Hierarchy("standing", "status", GroupHierarchy((), (statuses,))),
        Hierarchy("grade", "gpa", GroupHierarchy(grades, ((),))),
        Hierarchy("age", "birth_date", GroupHierarchy(ages, ((),))),
    ]


def _get_birth_date_cutoff(age: int) -> str:
    """Return the earliest birth date of a student who is younger than `age`."""
    today = generators.REFERENCE_DATE
    return (today.replace(year=today.year - age) + timedelta(1)).isoformat()
