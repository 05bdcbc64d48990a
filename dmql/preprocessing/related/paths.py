"""Binds `across tables`: finds the join paths from the mined table, and the columns that are safe to search."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice

from sqlglot import exp

from dmql.backend.foreign_keys import ForeignKey, TablePath
from dmql.catalog.relationships import TableResolver, fold_path, list_foreign_keys
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, attach_span, make_name_error
from dmql.logical.options import Option, make_integer_parser
from dmql.logical.relations import Attribute, Relation
from dmql.logical.spec import MiningSpec
from dmql.preprocessing.feature_matrix import is_numeric
from dmql.preprocessing.related.features import JoinPath, JoinStep
from dmql.preprocessing.related.joins import scan_table
from dmql.preprocessing.related.path_builder import Link, PathBuilder
from dmql.preprocessing.related.root_table import RootTable, find_root_table
from dmql.preprocessing.related.source_queries import SourceQueries
from dmql.preprocessing.related.target_usage import TargetUsage, trace_target
from dmql.statistics.column_profiles import is_identifier_name

CLAUSE = "across tables"
CLAUSES = frozenset({CLAUSE, "excluding"})
_MAX_PATH_LENGTH = 4
MAX_JOINS = Option(
    "max_joins", make_integer_parser(1, _MAX_PATH_LENGTH), 2, "the most relationships that `across tables` chains"
)
MAX_PATHS, MAX_COLUMNS = 50, 500
SIZE_HINT = "lower `max_joins`, or omit tables with `excluding 'TABLE'`"


@dataclass(frozen=True)
class SearchedPath:
    path: JoinPath
    is_to_one: bool
    """Whether every step goes to the referenced table."""
    table: Relation = field(repr=False)
    columns: tuple[Attribute, ...]
    target_columns: tuple[Attribute, ...] = field(repr=False)
    """The columns of `table` that the target is computed from."""
    is_counted_by_target: bool = field(repr=False)

    def __str__(self) -> str:
        return f"{self.path} ({', '.join(map(str, self.columns))})"


@dataclass(frozen=True)
class RelatedTables:
    alias: str
    """The name by which rules refer to the mined rows."""
    paths: tuple[SearchedPath, ...]

    def __str__(self) -> str:
        return "; ".join(map(str, self.paths))

    @property
    def anchor_columns(self) -> list[str]:
        return list({name.lower(): name for entry in self.paths for name in entry.path.anchor_columns}.values())


@dataclass(frozen=True)
class _Edge:
    source: TablePath
    step: JoinStep
    is_to_one: bool

    def is_reverse_of(self, previous: _Edge) -> bool:
        """Return whether this leaves by the foreign key of entry, to the same entity in a copy or a view."""
        is_same_key = fold_path(self.step.source_columns) == fold_path(previous.step.columns)
        return is_same_key and self.is_to_one and not previous.is_to_one


def bind_related_tables(spec: MiningSpec, target: Attribute, context: Context) -> RelatedTables | None:
    """Return what `across tables` searches, or None without that clause. This reads only schemas."""
    if CLAUSE not in spec.clauses:
        spans = {**spec.clauses, **spec.options.spans}
        for keyword in spans.keys() & {"excluding", MAX_JOINS.name}:
            raise Error(f"`{keyword}` needs `across tables`", spans[keyword])
        return None
    if (time := spec.over) and not (isinstance(time.sql, exp.Column) and is_numeric(time)):
        message = "with `across tables`, `over` takes a column of dates or numbers"
        raise Error(message, time.span, "compute it in the source")
    with attach_span(spec.clauses[CLAUSE]):
        return _bind_paths(spec, target, context)


def _bind_paths(spec: MiningSpec, target: Attribute, context: Context) -> RelatedTables:
    resolver, max_joins = TableResolver(context.catalog), spec.options[MAX_JOINS]
    edges = [edge for key in list_foreign_keys(context.catalog, resolver) for edge in _list_edges(key)]
    queries, tables = SourceQueries(context.catalog, resolver), {e.source for e in edges if e.source != e.step.table}
    root = find_root_table(spec.scan.source, tables, queries, context)
    excluded = _bind_exclusions(spec, {edge.source for edge in edges}, context)
    usage = trace_target(target, spec.scan.source, queries)
    key_columns = {(edge.source, name.lower()) for edge in edges for name in edge.step.source_columns}
    edges = [edge for edge in edges if (edge.step.table, None) not in excluded]
    chains = list(islice(_iter_chains(edges, (root.path,), (), max_joins), MAX_PATHS + 1))
    if len(chains) > MAX_PATHS:
        raise Error(f"`across tables` follows at most {MAX_PATHS} join paths, and there are more", hint=SIZE_HINT)
    get_table = cache(partial(scan_table, context=context))
    builder = PathBuilder(spec.rows, spec.over, excluded, context)
    paths: dict[tuple[_Edge, ...], SearchedPath] = {}
    for chain in chains:
        first, last = chain[0].step, chain[-1].step.table
        links = [Link(edge.step, edge.is_to_one, get_table(edge.step.table)) for edge in chain]
        _check_key_columns(first, root, spec.rows)
        if usage.own_names.intersection(fold_path(first.source_columns)):
            context.add_note(f"did not follow {', '.join(first.source_columns)}, since the target is computed from it")
        # A path that starts with an omitted one is omitted too.
        elif (len(chain) == 1 or chain[:-1] in paths) and (path := builder.build_path(links)):
            columns = [
                column
                for column in get_table(last).attributes
                if column.type.is_number or column.type.is_text or column.type.is_boolean
                if (last, column.key) not in key_columns | excluded and not is_identifier_name(column.name)
                if column.name != path.steps[-1].time
            ]
            if searched := _select_columns(path, links, columns, usage, context):
                paths[chain] = searched
    if (column_count := sum(len(entry.columns) for entry in paths.values())) > MAX_COLUMNS:
        message = f"the join paths reach {column_count:,} columns, and `across tables` searches at most {MAX_COLUMNS}"
        raise Error(message, hint=SIZE_HINT)
    _report_unreached_tables(edges, root.path, list(paths), max_joins, context)
    return RelatedTables(root.alias, tuple(paths.values()))


def _check_key_columns(step: JoinStep, root: RootTable, rows: Relation) -> None:
    """Raise unless `rows` have the columns of `root` from which `step` starts."""
    for name in step.source_columns:
        if not (rows.get_attribute(name) and root.is_selected(name)):
            column, table = f"{root.path[-1]}.{name}", step.table[-1]
            hint = f"paths start at the source's first table: select its {name} once, or add `excluding '{table}'`"
            raise Error(f"the rows have no column {column}, which relates them to {'.'.join(step.table)}", hint=hint)


def _select_columns(
    path: JoinPath, links: Sequence[Link], columns: Sequence[Attribute], usage: TargetUsage, context: Context
) -> SearchedPath | None:
    """Return `path` with those of `columns` that do not leak the target, or None if any feature of it would."""
    last, leaked, is_counted = links[-1], tuple[Attribute, ...](), False
    # Rows that are earlier than the time of `over` are known at prediction time, whatever the target reads.
    if last.is_to_one or not path.time:
        names = usage.names if last.step.table in usage.tables else usage.own_names
        leaked = tuple(column for column in columns if column.key in names)
    if not path.time:
        counted = [link for link in links if not link.is_to_one and usage.depends_on_rows(link.step.table, link.table)]
        if (is_counted := bool(counted)) and counted[0] is last and not leaked:
            note = f"did not search {last.table.scan.text}, since the target depends on which rows it has"
            context.add_note(f"{note}; `over TIME` searches the earlier ones")
            return None
    for column in leaked:
        context.add_note(f"excluded {last.step.table[-1]}.{column.name}, which the target reads or is named after")
    usable, is_to_one = tuple(c for c in columns if c not in leaked), all(link.is_to_one for link in links)
    return SearchedPath(path, is_to_one, last.table, usable, leaked, is_counted)


def _report_unreached_tables(
    edges: Sequence[_Edge], root: TablePath, paths: Sequence[tuple[_Edge, ...]], max_joins: int, context: Context
) -> None:
    """Name the tables that one more join would add to `paths`."""
    reached, names = {chain[-1].step.table for chain in paths}, dict[str, None]()
    for chain in (chain for chain in paths if len(chain) == max_joins < _MAX_PATH_LENGTH):
        visited = (root, *(edge.step.table for edge in chain))
        tables = (longer[-1].step.table for longer in _iter_chains(edges, visited, chain, max_joins + 1))
        names |= {table[-1]: None for table in tables if table not in reached}
    if names:
        hint = f"`with max_joins {max_joins + 1}` searches {'them' if len(names) > 1 else 'it'}"
        context.add_note(f"beyond the limit of {format_count(max_joins, 'join')}: {', '.join(names)}; {hint}")


def _list_edges(key: ForeignKey) -> list[_Edge]:
    return [
        _Edge(key.referenced_table, JoinStep(key.referenced_columns, key.table, key.columns), is_to_one=False),
        _Edge(key.table, JoinStep(key.columns, key.referenced_table, key.referenced_columns), is_to_one=True),
    ]


def _iter_chains(
    edges: Sequence[_Edge], visited: tuple[TablePath, ...], chain: tuple[_Edge, ...], max_length: int
) -> Iterator[tuple[_Edge, ...]]:
    """Yield the extensions of `chain` that enter no table twice, since a return to the first would read the target."""
    for edge in edges if len(chain) < max_length else ():
        is_new = edge.step.table not in visited and not (chain and edge.is_reverse_of(chain[-1]))
        if edge.source == visited[-1] and is_new:
            yield (*chain, edge)
            yield from _iter_chains(edges, (*visited, edge.step.table), (*chain, edge), max_length)


def _bind_exclusions(spec: MiningSpec, tables: set[TablePath], context: Context) -> set[tuple[TablePath, str | None]]:
    """Return each table of `excluding` with None, and each of its columns as a table and a lowercase name."""
    choices: dict[str, list[tuple[TablePath, str | None]]] = {}
    for table in sorted(tables) if spec.excluding else ():
        for prefix in (table[-1], ".".join(table)):
            choices.setdefault(prefix.lower(), []).append((table, None))
            for column in scan_table(table, context).attributes:
                choices.setdefault(f"{prefix}.{column.name}".lower(), []).append((table, column.key))
    for constant in spec.excluding:
        if str(constant.value).lower() not in choices:
            raise make_name_error("related table or column", str(constant.value), choices, constant.span)
    return {choice for constant in spec.excluding for choice in choices[str(constant.value).lower()]}
