"""Finds the TIMESTAMPTZ columns whose timezone affects the result of SQL. When in doubt, it reports too many."""

from collections import defaultdict
from collections.abc import Sequence

from sqlglot import exp

from dmql.backend.statement_analysis import extract_identifiers, try_parse_statement
from dmql.backend.timezones import TableTimezones

# These return an argument's instant unchanged.
_PASS_THROUGH = (
    *(exp.Paren, exp.Min, exp.Max, exp.AnyValue, exp.First, exp.Last),
    *(exp.Lag, exp.Lead, exp.FirstValue, exp.LastValue, exp.Window, exp.Filter, exp.Distinct, exp.ArgMin, exp.ArgMax),
)
_TIMEZONE_INDEPENDENT = (
    exp.Alias,
    exp.Select,
    exp.Ordered,
    exp.Group,
    exp.Count,
    exp.Is,
    exp.AtTimeZone,
    exp.TimeToUnix,
)


class TimezoneUsage:
    """Analyzes the SQL `texts` over `tables`. A text must follow those that define the aliases that it uses."""

    def __init__(self, texts: Sequence[str], tables: TableTimezones) -> None:
        self._tables = tables
        self.by_column: defaultdict[str, list[str]] = defaultdict(list)
        """The timezones of the columns and aliases that have each lowercase name."""
        self.required: dict[str, str] = {}
        """Maps each timezone in which a calendar operation must run to the name of its column."""
        for columns in tables.values():
            for name, timezone in columns.items():
                self.by_column[name].append(timezone)
        trees = [(text, try_parse_statement(text)) for text in texts]
        for text, tree in trees:
            if tree is None or isinstance(tree, exp.Command):
                self._require_columns(extract_identifiers(text))
            elif _has_unnamed_references(tree):
                self._require_columns(set(self.by_column))
            else:
                self._analyze_tree(tree)
        if trees and (tree := trees[-1][1]):
            self._resolve_projections(tree)

    def _require_columns(self, names: set[str]) -> None:
        self.required |= {timezone: name for name in sorted(names) for timezone in self.by_column.get(name, ())}

    def _analyze_tree(self, tree: exp.Expr) -> None:
        for table in tree.find_all(exp.Table):
            for name, timezone in self._tables.get(table.name.lower(), {}).items():
                self.by_column[f"{table.alias_or_name.lower()}.{name}"] = [timezone]
        values = [(column, _find_outermost_value(column)) for column in tree.find_all(exp.Column)]
        aliased = [(column, value.parent.alias) for column, value in values if isinstance(value.parent, exp.Alias)]
        # Each pass follows one level of renaming.
        for _ in aliased:
            additions = [(alias.lower(), tz) for column, alias in aliased for tz in self._resolve_column(column)]
            if not (additions := [(name, tz) for name, tz in additions if tz not in self.by_column.get(name, ())]):
                break
            for name, timezone in dict.fromkeys(additions):
                self.by_column[name].append(timezone)
        for column, value in values:
            if not isinstance(value.parent, _TIMEZONE_INDEPENDENT) and not self._compares_instants(value.parent):
                self.required |= dict.fromkeys(self._resolve_column(column), column.name)

        for operation in tree.find_all(exp.SetOperation):
            left, right = (self._list_outputs(branch) for branch in (operation.left, operation.right))
            if [timezone for timezone, _ in left] != [timezone for timezone, _ in right]:
                self.required |= dict(left + right)

    def _list_outputs(self, query: exp.Expr) -> list[tuple[str, str]]:
        """Return the timezone and the name of each TIMESTAMPTZ column that the first `select` of `query` returns."""
        outputs = []
        for projection in select.expressions if (select := query.find(exp.Select)) else ():
            if projection.is_star:
                tables = (self._tables.get(table.name.lower(), {}) for table in query.find_all(exp.Table))
                outputs += [(timezone, name) for columns in tables for name, timezone in columns.items()]
            for column in projection.find_all(exp.Column):
                if _find_outermost_value(column) is projection.unalias():
                    outputs += [(timezone, column.name) for timezone in self._resolve_column(column)]
        return outputs

    def _compares_instants(self, node: exp.Expr | None) -> bool:
        """Return whether `node` compares or subtracts only instants; a date or a string would need a timezone."""
        if not isinstance(node, exp.Predicate | exp.Sub):
            return False
        instants = [_find_outermost_value(col) for col in node.find_all(exp.Column) if self._resolve_column(col)]
        return all(any(operand is instant for instant in instants) for operand in node.iter_expressions())

    def _resolve_column(self, column: exp.Column) -> list[str]:
        """Return the timezones that `column` may have: that of a table in its own `from`, or else any of its name."""
        name, select = column.name.lower(), column.parent_select
        sources = [table for table in select.find_all(exp.Table) if table.parent_select is select] if select else []
        names = [table.name.lower() for table in sources if column.table.lower() in ("", table.alias_or_name.lower())]
        timezones = [self._tables[table][name] for table in names if name in self._tables.get(table, ())]
        return timezones or self.by_column.get(name, [])

    def _resolve_projections(self, tree: exp.Expr) -> None:
        """Narrow `by_column` to the columns that the outermost `select` returns."""
        outputs = defaultdict[str, list[str]](list)
        for projection in select.expressions if (select := tree.find(exp.Select)) else ():
            if isinstance(projection, exp.Star):
                return
            for column in projection.find_all(exp.Column):
                if column.is_star:
                    for key, timezones in self.by_column.items():
                        if key.startswith(f"{column.table.lower()}."):
                            outputs[key.partition(".")[2]] += timezones
                elif _find_outermost_value(column) is projection.unalias():
                    outputs[(projection.alias or column.name).lower()] += self._resolve_column(column)[:1]
        self.by_column |= {name: timezones for name, timezones in outputs.items() if timezones}


def _find_outermost_value(node: exp.Expr) -> exp.Expr:
    while isinstance(node.parent, _PASS_THROUGH):
        node = node.parent
    return node


def _has_unnamed_references(tree: exp.Expr) -> bool:
    """Return whether `tree` refers to columns by a pattern or a position, or renames them by position."""
    renamed = (alias.parent for alias in tree.find_all(exp.TableAlias) if alias.columns and alias.parent)
    is_renamed = any(
        isinstance(table.this, exp.Identifier) for source in renamed for table in source.find_all(exp.Table)
    )
    return is_renamed or tree.find(exp.Columns, exp.PositionalColumn) is not None
