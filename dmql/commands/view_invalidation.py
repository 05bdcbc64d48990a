"""Keeps the catalog consistent across statements, and invalidates and refits prepared views.

A view is marked stale before its rows change, so a crash never leaves an outdated view marked valid. It is refitted
only before a statement reads it, so a series of inserts costs one refit. A volatile view, whose rows can change
externally, is refitted on every read. Any view of a workspace is refitted on its first read, since another client may
have written to the file.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, filterfalse

from dmql.backend.engine import MEMORY
from dmql.backend.statement_analysis import extract_identifiers, extract_table_names, find_write_targets
from dmql.catalog.catalog import Catalog, Definition
from dmql.catalog.cubes import Cube, DimensionTable
from dmql.catalog.hierarchies import Hierarchy, RuleHierarchy, SchemaHierarchy
from dmql.catalog.preparation import PreparedView
from dmql.catalog.tables import collect_dependencies, invalidate_prepared_views
from dmql.context import Context
from dmql.errors import Error
from dmql.parser import nodes
lazy from dmql.preprocessing.prepared_views import refit_view

_NON_READING_STATEMENTS = (
    nodes.Load | nodes.LoadModel | nodes.ExportModel | nodes.Show | nodes.Drop | nodes.UseDatabase | nodes.Connect
)


@contextmanager
def maintain_views(statement: nodes.Statement, context: Context) -> Iterator[None]:
    catalog = context.catalog
    kind = _get_sql_type(statement, context)
    try:
        with ExitStack() as scope:
            if kind != "TRANSACTION" and catalog.list_definitions(PreparedView):
                if kind != "DROP" and not isinstance(statement, _NON_READING_STATEMENTS):
                    _refit_views(statement, context, scope)
                invalidate_prepared_views(catalog, _find_write_targets(statement))
            yield
        if isinstance(statement, nodes.UseDatabase | nodes.Connect) and catalog.list_definitions(PreparedView):
            attached = (table for table in context.database.list_tables() if table.database != context.database.name)
            invalidate_prepared_views(catalog, {table.name.lower() for table in attached})
    except BaseException:
        catalog.invalidate_cache()
        raise
    if kind == "TRANSACTION":
        catalog.invalidate_cache()


def _get_sql_type(statement: nodes.Statement, context: Context) -> str | None:
    if isinstance(statement, nodes.PlainSql):
        with suppress(Error):
            return context.database.parse_statement_type(statement.sql.text)
    return None


def _find_write_targets(statement: nodes.Statement) -> set[str]:
    if isinstance(statement, nodes.PlainSql):
        return find_write_targets(statement.sql.text)
    name = getattr(statement, "name", None)
    return {name.key} if isinstance(name, nodes.Name) else set()


def _may_be_outdated(view: PreparedView, catalog: Catalog) -> bool:
    is_unverified = catalog.database.name != MEMORY and view.name.lower() not in catalog.verified_views
    return view.is_stale or view.is_volatile or is_unverified


def _refit_views(statement: nodes.Statement, context: Context, scope: ExitStack) -> None:
    catalog = context.catalog
    if not (outdated := [view for view in catalog.list_definitions(PreparedView) if _may_be_outdated(view, catalog)]):
        return
    text = statement.source.text if isinstance(statement, nodes.Prepare) else statement.span.text
    referenced = collect_dependencies(catalog, extract_identifiers(text))
    reachable = referenced | _find_indirect_reads(statement, outdated, referenced, catalog)
    outdated = [view for view in outdated if view.name.lower() in reachable]
    if any(view.is_volatile for view in outdated) and not context.database.federation:
        # `now()` is constant within a transaction, so the statement reads the values that were fitted.
        scope.enter_context(context.database.begin_transaction())
    # A view has more dependencies than any view that it reads, so this is a topological order.
    if len(outdated) > 1:
        outdated.sort(key=lambda view: len(collect_dependencies(catalog, [view.name.lower()])))
    for view in outdated:
        try:
            refit_view(view, context)
        except Error:
            # A broken view must not fail SQL that merely has a column or alias with the same name.
            read = extract_table_names(statement.sql.text) if isinstance(statement, nodes.PlainSql) else referenced
            if view.name.lower() in collect_dependencies(catalog, read):
                raise


def _find_indirect_reads(
    statement: nodes.Statement, outdated: list[PreparedView], referenced: set[str], catalog: Catalog
) -> set[str]:
    """Return the views that `statement` may read through a cube, a hierarchy or the last result.

    A stale view is refitted only once, so it is always included.
    """
    if isinstance(statement, nodes.PlainSql):
        return set()
    query = statement.statement if isinstance(statement, nodes.Explain) else statement
    is_olap = isinstance(query, nodes.Navigate | nodes.DrillThrough)
    reachable = {view.name.lower() for view in outdated if view.is_stale or is_olap}
    definitions: list[Definition] = [*filterfalse(catalog.is_built_in, catalog.list_definitions(Hierarchy))]
    if any(cube.name.lower() in referenced for cube in catalog.list_definitions(Cube)):
        definitions += [*catalog.list_definitions(Cube), *catalog.list_definitions(DimensionTable)]
    if len(reachable) == len(outdated) or not definitions:
        return reachable
    return reachable | collect_dependencies(catalog, chain.from_iterable(map(_iter_table_names, definitions)))


def _iter_table_names(definition: Definition | str) -> Iterator[str]:
    """Yield the lowercase names by which `definition` may refer to a table."""
    match definition:
        case Hierarchy(spec=SchemaHierarchy(table=path)):
            yield from map(str.lower, path)
        case Hierarchy(spec=RuleHierarchy(cases=cases)):
            yield from extract_identifiers("\n".join(condition for _, condition in cases))
        case Cube(source=source, where=where, measures=measures):
            yield from extract_identifiers("\n".join([source, where or "", *(measure.sql for measure in measures)]))
            yield from map(str.lower, definition.dimensions)
        case DimensionTable(table=table, columns=columns):
            yield from (table.lower(), *chain.from_iterable(map(_iter_table_names, columns)))
