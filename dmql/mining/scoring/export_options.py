"""Declares the options of `export model` for a .sql file."""

from fractions import Fraction
from typing import Any

from dmql.errors import Error
from dmql.logical.options import BoundOptions, Option, make_choice_parser, parse_proportion, parse_text
from dmql.mining.scoring.sql_dialects import DIALECTS

DIALECT = Option("dialect", make_choice_parser(*DIALECTS), DIALECTS[0], "the database that will run the SQL")
SOURCE = Option[str | None]("source", parse_text, None, "the table that the SQL reads")
CLASS = Option[object]("class", lambda name, value: value, None, "the class whose probability the SQL gives")
THRESHOLD = Option[Fraction | None]("threshold", parse_proportion, None, "the minimum probability to predict a class")
SQL_OPTIONS: tuple[Option[Any], ...] = (DIALECT, SOURCE, CLASS, THRESHOLD)


def reject_class_options(options: BoundOptions) -> None:
    for option in (CLASS, THRESHOLD):
        if option in options:
            raise Error(
                f"`{option.name}` is for a classifier, and this model has no classes", options.spans[option.name]
            )
