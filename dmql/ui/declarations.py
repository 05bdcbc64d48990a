"""Describes the catalog and the language for the page, so that it has no knowledge of any task."""

from typing import Any

from msgspec import Struct

from dmql.common.sql import quote_identifier, to_literal, to_sql
from dmql.connectors.connection_url import is_database_address
from dmql.help_pages import CLAUSES, describe_option
from dmql.logical.options import ChoiceParser, Option, parse_flag, parse_text
from dmql.mining.registry import KINDS, find_task
from dmql.parser.lalr_driver import get_grammar
from dmql.session import CatalogSnapshot, get_file_stem
from dmql.task import Task

_RESULT_CLAUSES = ("where", "such that", "top", "order by")


class ColumnEntry(Struct):
    name: str
    sql: str
    type: str


class CatalogEntry(Struct):
    name: str
    sql: str
    """The name as it is written in a statement."""
    detail: str
    actions: dict[str, str]
    """Statements by label."""
    columns: list[ColumnEntry] = []


class FormField(Struct):
    """A clause or an option. Its value, if any, follows `keyword` in the statement."""

    keyword: str
    placeholder: str
    description: str
    is_flag: bool = False
    is_text: bool = False
    choices: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    """The methods that take this option, or empty for all."""


class TaskForm(Struct):
    kind: str
    summary: str
    example: str
    clauses: list[FormField]
    methods: list[str]
    options: list[FormField]


def is_demo_in_use(snapshot: CatalogSnapshot) -> bool:
    columns = snapshot.get_columns("demo", "sales")
    return bool(columns) and columns is snapshot.get_columns("sales")


def describe_catalog(snapshot: CatalogSnapshot) -> dict[str, list[CatalogEntry]]:
    def quote_path(*path: str) -> str:
        return ".".join(map(quote_identifier, path))

    def describe_table(path: tuple[str, ...], detail: str, actions: dict[str, str]) -> CatalogEntry:
        name, columns = quote_path(*path), snapshot.tables.get(path) or snapshot.get_columns(*path)
        entries = [ColumnEntry(column.name, quote_path(column.name), column.type.name) for column in columns]
        return CatalogEntry(
            ".".join(path), name, detail, {"Rows": f"select * from {name} limit 1000"} | actions, entries
        )

    result_names = {result.name.lower() for result in snapshot.results}
    # A table of the default database is listed under its qualified name too, with the same columns.
    shortest_paths = {
        id(columns): path for path, columns in sorted(snapshot.tables.items(), key=lambda entry: -len(entry[0]))
    }
    paths = sorted(
        (path for path in shortest_paths.values() if path[0].lower() not in result_names),
        key=lambda path: (len(path), path),
    )
    return {
        "Tables": [describe_table(path, "", {"Profile": f"profile {quote_path(*path)}"}) for path in paths],
        "Results": [
            describe_table(
                (result.name,),
                result.task,
                {side: f"select * from {quote_path(result.name, side)}" for side in result.side_tables},
            )
            for result in snapshot.results
        ],
        "Hierarchies": [
            CatalogEntry(
                entry.name,
                name := quote_path(entry.name),
                f"for {entry.attribute}",
                {"Levels": f"describe hierarchy {name}"},
            )
            for entry in snapshot.hierarchies
        ],
        "Cubes": [
            CatalogEntry(
                cube.name,
                name := quote_path(cube.name),
                ", ".join(cube.dimensions),
                {"Compute": f"compute cube {name}", "Describe": f"describe cube {name}"},
            )
            for cube in snapshot.cubes
        ],
    }


def build_load_statement(file_name: str) -> str:
    """Return the statement that makes a dropped file available under the name of its stem."""
    path, name = to_sql(to_literal(file_name)), quote_identifier(get_file_stem(file_name))
    return f"{'connect' if is_database_address(file_name) else 'load'} {path} as {name};"


def list_keywords() -> list[str]:
    return sorted({word for word in get_grammar().terminals if word.isalpha()} | {*KINDS, "confidence"})


def list_task_forms() -> list[TaskForm]:
    return [_describe_task(find_task(kind)) for kind in KINDS]


def _describe_task(task: Task) -> TaskForm:
    keywords = [keyword for keyword in CLAUSES if keyword in task.clauses and keyword not in _RESULT_CLAUSES]
    clauses = []
    for keyword in (*keywords, *_RESULT_CLAUSES):
        usage, description = CLAUSES[keyword]
        clauses.append(FormField(keyword, usage.removeprefix(keyword).strip(), description, is_flag=usage == keyword))
    options = [_describe_option(option, task) for option in task.options]
    return TaskForm(task.kind, task.summary, task.example, clauses, list(task.methods), options)


def _describe_option(option: Option[Any], task: Task) -> FormField:
    choices = option.parser.choices if isinstance(option.parser, ChoiceParser) else ()
    methods = tuple(method for method, options in task.methods.items() if option in options)
    is_text = bool(choices) or option.parser is parse_text
    return FormField(
        option.name, "", describe_option(option)[1], option.parser is parse_flag, is_text, choices, methods
    )
