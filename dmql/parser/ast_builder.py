"""Converts a parse tree to AST nodes, with one callback per grammar rule."""

from decimal import Decimal
from typing import Any

from dmql.common.literals import Name
from dmql.errors import Error, Script, Span
from dmql.parser import nodes
from dmql.parser.desugar import Clause, build_mine_statement, merge_clauses
from dmql.parser.lalr_driver import ParseTree
from dmql.parser.lexer import Token, unquote_text
from dmql.parser.nodes import Sql, Value

KIND_BY_VERB = {
    "characterize": "characteristics",
    "compare": "comparison",
    "summarize": "statistics",
    "classify": "classification",
    "cluster": "clusters",
    "forecast": "forecast",
    "profile": "profile",
    "characteristic": "characteristics",
    "discriminant": "comparison",
    "classification": "classification",
    "association": "associations",
}
KIND_ALIASES = {"regression": "prediction"}
_MAX_EXPONENT = 308

# Maps each rule to its clause keyword. The field that is named after the rule takes the rule's only child.
_SINGLE_CLAUSES = {
    **{rule: rule for rule in ("where", "having", "analyze", "by", "per", "over", "into")},
    "group_by": "group by",
    "such_that": "such that",
    "order_by": "order by",
    "source": "from",
    "attributes": "in relevance to",
    "method": "using",
    "display": "display as",
    "requested_class": "for",
}
# Likewise, but the field takes all the rule's children.
_LIST_CLAUSES = {"generalize": "generalize", "excluding": "excluding", "settings": "set"}
# Rules whose children are the fields of a node, in order.
_STATEMENTS = {
    "use_database": nodes.UseDatabase,
    "load_model": nodes.LoadModel,
    "connect": nodes.Connect,
    "define_cube": nodes.DefineCube,
    "export": nodes.Export,
    "export_model": nodes.ExportModel,
    "drop": nodes.Drop,
    "define_hierarchy": nodes.DefineHierarchy,
}
_NAVIGATION = {"roll_up", "drill_down", "slice", "dice", "pivot", "add_dimension", "drop_dimension"}
_PARTS = {
    "column": nodes.ColumnDefinition,
    "shared_dimension": nodes.SharedDimension,
    "nested_dimension": nodes.DimensionDefinition,
    "move": nodes.Move,
    "cube_dimension": nodes.CubeDimension,
    "named_sql": nodes.NamedSql,
    "generalization": nodes.GeneralizeTarget,
    "attribute_term": nodes.AttributeTerm,
}
_LISTS = {"name_list", "sql_list", "named_sql_list", "column_list", "measures", "dimension_columns", "moves"}
_TUPLES = _LISTS | {"metarule_side", "classic_condition", "clustering", "cube_dimensions"}
_KEYWORDS = {"layout", "definition_kind", "mining_verb", "rule_kind", "level_measure", "sign"}
_WRAPPERS = {"clause", "to_level", "item_term", "argument"}


class AstBuilder:
    def __init__(self, script: Script, fragments: dict[int, Sql]) -> None:
        self._script = script
        self._fragments = fragments

    def build_node(self, tree: ParseTree) -> Any:
        rule, span = tree.rule, Span(self._script, tree.start, tree.end)
        children: list[Any] = [self.build_node(part) if isinstance(part, ParseTree) else part for part in tree.children]
        if rule in _SINGLE_CLAUSES:
            return Clause(_SINGLE_CLAUSES[rule], span, {rule: children[0]})
        if rule in _LIST_CLAUSES:
            return Clause(_LIST_CLAUSES[rule], span, {rule: tuple(children)})
        if rule in _STATEMENTS:
            return _STATEMENTS[rule](*children, span=span)
        if rule in _NAVIGATION:
            return self._build_navigation(span, rule.removesuffix("_dimension").replace("_", " "), *children)
        if rule in _PARTS:
            return _PARTS[rule](*children)
        if rule in _TUPLES:
            return tuple(children)
        if rule in _KEYWORDS:
            return children[0].key
        if rule in _WRAPPERS:
            return children[0]
        return getattr(self, f"_{rule}")(span, *children)

    # Statements

    def _explain(self, span: Span, statement: nodes.Statement) -> nodes.Explain:
        return nodes.Explain(statement, analyze=False, span=span)

    def _explain_analyze(self, span: Span, statement: nodes.Statement) -> nodes.Explain:
        return nodes.Explain(statement, analyze=True, span=span)

    def _use_hierarchy(self, span: Span, *choices: tuple[Name, Name | None]) -> nodes.UseHierarchy:
        return nodes.UseHierarchy(choices, span=span)

    def _hierarchy_binding(self, span: Span, name: Name, attribute: nodes.TableName | None) -> tuple[Name, Name | None]:
        return name, _strip_qualifier(attribute) if attribute else None

    def _describe(self, span: Span, kind: str | None, table: nodes.TableName) -> nodes.Describe:
        return nodes.Describe(table, kind, span=span)

    def _load(self, span: Span, *parts: Any) -> nodes.Load:
        layout, path, name, columns, like, options = parts
        return nodes.Load(layout, path, name, columns or (), like, options, span=span)

    def _show(self, span: Span, _verb: Token, subject: Token) -> nodes.Show:
        return nodes.Show(subject.key, span=span)

    def _table_key(self, span: Span, table: nodes.TableName, columns: tuple[Name, ...]) -> nodes.TableKey:
        return nodes.TableKey(table, columns)

    def _define_relationship(self, span: Span, key: nodes.TableKey, referenced: nodes.TableKey) -> nodes.Statement:
        return nodes.DefineRelationship(key, referenced, span=span)

    def _drop_relationship(self, span: Span, key: nodes.TableKey) -> nodes.DropRelationship:
        return nodes.DropRelationship(key, span=span)

    def _prepare(self, span: Span, source: Sql, name: Name, *rest: Any) -> nodes.Prepare:
        return nodes.Prepare(source, name, rest[:-1], rest[-1], span=span)

    def _mine(self, span: Span, kind: Token, *clauses: Clause | None) -> nodes.Mine:
        name = self._to_name(kind)
        return build_mine_statement(
            Name(KIND_ALIASES.get(name.key, name.text), name.span), span, [*filter(None, clauses)]
        )

    def _find(self, span: Span, kind: str, *clauses: Clause) -> nodes.Mine:
        return build_mine_statement(Name(KIND_BY_VERB[kind], span.slice_range(0, len("find"))), span, clauses)

    def _mine_shorthand(self, span: Span, verb: str, source: Sql, *clauses: Clause) -> nodes.Mine:
        desugared = [Clause("from", source.span, {"source": source})]
        for clause in clauses:
            is_target = verb == "classify" and clause.keyword == "by"
            target = {"analyze": (nodes.NamedSql(clause.fields["by"]),)} if is_target else None
            desugared.append(Clause("analyze", clause.span, target) if target else clause)
        return build_mine_statement(Name(KIND_BY_VERB[verb], span.slice_range(0, len(verb))), span, desugared)

    def _predict(self, span: Span, model: Name, source: Sql, *clauses: Clause) -> nodes.Score:
        return nodes.Score("predict", model, source, span=span, **merge_clauses(clauses))

    def _evaluate(self, span: Span, model: Name, source: Sql, *clauses: Clause) -> nodes.Score:
        return nodes.Score("evaluate", model, source, span=span, **merge_clauses(clauses))

    # Steps of `prepare`

    def _deduplicate(self, span: Span) -> nodes.PreparationClause:
        return nodes.PreparationClause("deduplicate", span)

    def _fill(self, span: Span, column: Name, fill_value: Value | Name) -> nodes.PreparationClause:
        if isinstance(fill_value, Name):
            return nodes.PreparationClause("fill", span, (column,), method=fill_value)
        return nodes.PreparationClause("fill", span, (column,), fill_value)

    def _discard_missing(self, span: Span, columns: tuple[Name, ...] | None) -> nodes.PreparationClause:
        return nodes.PreparationClause("discard missing", span, columns or ())

    def _bin(self, span: Span, column: Name, bins: Value, method: Name | None) -> nodes.PreparationClause:
        return nodes.PreparationClause("bin", span, (column,), bins, method)

    def _smooth(self, span: Span, column: Name, bins: Value, method: Name | None) -> nodes.PreparationClause:
        return nodes.PreparationClause("smooth", span, (column,), bins, method)

    def _normalize(self, span: Span, column: Name, method: Name | None) -> nodes.PreparationClause:
        return nodes.PreparationClause("normalize", span, (column,), method=method)

    def _sample(self, span: Span, size: Value, seed: Value | None) -> nodes.PreparationClause:
        return nodes.PreparationClause("sample", span, value=size, seed=seed)

    # Hierarchies

    def _column_chain(self, span: Span, *columns: Name) -> nodes.ColumnChain:
        return nodes.ColumnChain(columns)

    def _memberships(self, span: Span, *members: nodes.Group | nodes.RangeMembership) -> nodes.Memberships:
        """Drop the textbook's explicit root `all`, which every dmql hierarchy has implicitly."""
        below_root = tuple(member for member in members if not _is_root_concept(member.parent))
        return nodes.Memberships(below_root or members)

    def _group(self, span: Span, _level: Name | None, *parts: Any) -> nodes.Group:
        *members, level, parent = parts
        return nodes.Group(tuple(members), parent, level)

    def _range(self, span: Span, *parts: Any) -> nodes.RangeMembership:
        low, high, level, parent = parts
        return nodes.RangeMembership(low, high, parent, level)

    def _classic_range(self, span: Span, _level: Name | None, *parts: Any) -> nodes.RangeMembership:
        return self._range(span, *parts)

    def _labelled_condition(self, span: Span, label: Value, condition: Sql) -> tuple[Any, ...]:
        return None, label, condition

    def _labelled_conditions(self, span: Span, *cases: tuple[Any, ...]) -> nodes.LabelledConditions:
        for _level, _label, *ancestors, _condition in cases:
            if ancestors and not _is_root_concept(ancestors[-1]):
                raise Error("the parent of a concept with a condition must be `all`", ancestors[-1].span)
        return nodes.LabelledConditions(tuple((label, condition) for _, label, *_, condition in cases), cases[0][0])

    def _clustered(self, span: Span, first: Name, _last: Name, clustering: Any, *_: Token) -> nodes.Clustered:
        return nodes.Clustered(first, *clustering)

    def _category(self, span: Span, label: Token, _number: Token) -> Name:
        return self._to_name(label)

    def _level(self, span: Span, label: Token) -> Name:
        return self._to_name(label)

    def _concept(self, span: Span, *words: Token) -> Value:
        return Value("-".join(word.text for word in words), span)

    # Cubes

    def _named_measure(self, span: Span, name: Name, aggregate: Sql) -> nodes.NamedSql:
        return nodes.NamedSql(aggregate, name)

    def _define_dimension(self, span: Span, name: Name, body: Any) -> nodes.DefineDimension:
        return nodes.DefineDimension(nodes.DimensionDefinition(name, body), span=span)

    def _output_clauses(self, span: Span, *clauses: Clause) -> dict[str, Any]:
        return {field: value for field, value in merge_clauses(clauses).items() if field != "clauses"}

    def _compute_cube(self, span: Span, cube: Name, output: dict[str, Any]) -> nodes.ComputeCube:
        return nodes.ComputeCube(cube, span=span, **output)

    def _drill_through(self, span: Span, result: Name | None, row: nodes.Value, output: Any) -> nodes.DrillThrough:
        return nodes.DrillThrough(result, row, span=span, **output)

    def _move_to_level(self, span: Span, level: Name) -> nodes.Move:
        return nodes.Move(level, level)

    def _build_navigation(self, span: Span, operation: str, subject: Any, output: Any) -> nodes.Navigate:
        if isinstance(subject, Sql):
            return nodes.Navigate(operation, condition=subject, span=span, **output)
        moves = (nodes.Move(subject),) if isinstance(subject, Name) else subject
        return nodes.Navigate(operation, moves, span=span, **output)

    # Clauses

    def _result_name(self, span: Span, name: Name) -> Clause:
        return Clause("as", span, {"name": name})

    def _with_options(self, span: Span, *options: nodes.OptionAssignment) -> Clause:
        return Clause("with", span, {"options": options})

    def _all_attributes(self, span: Span, excluded: tuple[Name, ...] | None, added: Any) -> Clause:
        fields = {"has_star": True, "except_names": excluded or (), "attributes": added or ()}
        return Clause("in relevance to", span, fields)

    def _target_class(self, span: Span, name: Name) -> Clause:
        return Clause("for", span, {"classes": (nodes.ComparedClass(name),)})

    def _contrast(self, span: Span, source: Sql) -> Clause:
        return Clause("versus", span, {"classes": (nodes.ComparedClass(source=source),)})

    def _classes(self, span: Span, *parts: Any) -> Clause:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return Clause("for", span, {"classes": tuple(nodes.ComparedClass(name, where=where) for name, where in pairs)})

    def _named_generalization(self, span: Span, dimension: Name, level: Name) -> nodes.GeneralizeTarget:
        text = dimension.text if dimension.text.isidentifier() else '"' + dimension.text.replace('"', '""') + '"'
        return nodes.GeneralizeTarget(Sql(text, dimension.span), level)

    def _setting(self, span: Span, attribute: nodes.TableName, value: Value) -> tuple[Name, Value]:
        return _strip_qualifier(attribute), value

    def _item(self, span: Span, item: Sql, label: Sql | None) -> Clause:
        return Clause("of", span, {"item": item, "label": label})

    def _per_row(self, span: Span) -> Clause:
        return Clause("per row", span, {"per_row": True})

    def _across_tables(self, span: Span) -> Clause:
        return Clause("across tables", span, {})

    def _across_levels(self, span: Span) -> Clause:
        return Clause("across levels", span, {"across_levels": True})

    def _matching(self, span: Span, *sides: Any) -> Clause:
        return Clause("matching", span, {"matching": nodes.Matching(*sides)})

    def _top(self, span: Span, size: Value, measure: Sql | None = None) -> Clause:
        return Clause("top", span, {"top": size} | ({"top_by": measure} if measure else {}))

    def _display_type(self, span: Span, *words: Token) -> Name:
        return Name(" ".join(word.key for word in words), span)

    def _any_term(self, span: Span) -> nodes.AnyTerm:
        return nodes.AnyTerm(span)

    def _predicate_term(self, span: Span, predicate: Name, *arguments: Name | Value) -> nodes.PredicateTerm:
        return nodes.PredicateTerm(predicate, arguments)

    def _variable(self, span: Span, name: Name, _table: Name | None) -> Name | Value:
        return name if name.span.text == name.text else Value(name.text, name.span)

    # Options, values and names

    def _options(self, span: Span, *clauses: Clause) -> tuple[nodes.OptionAssignment, ...]:
        return tuple(option for clause in clauses for option in clause.fields["options"])

    def _option(self, span: Span, name: Token, value: Value | None) -> nodes.OptionAssignment:
        return nodes.OptionAssignment(self._to_name(name), value)

    def _level_option(self, span: Span, measure: str, value: Value, level: Name) -> nodes.OptionAssignment:
        return nodes.OptionAssignment(Name(measure, span.slice_range(0, len(measure))), value, level)

    def _string(self, span: Span, token: Token) -> Value:
        return Value(unquote_text(token.text), span)

    def _number(self, span: Span, sign: str | None, digits: Token) -> Value:
        number = _parse_decimal(span, sign, digits.text)
        return Value(int(number) if digits.text.lstrip("$").replace("_", "").isdigit() else number, span)

    def _percentage(self, span: Span, sign: str | None, digits: Token) -> Value:
        return Value(nodes.Percentage(_parse_decimal(span, sign, digits.text)), span)

    def _boolean(self, span: Span, word: Token) -> Value:
        return Value(word.key == "true", span)

    def _parameter(self, span: Span, token: Token) -> Value:
        return Value(nodes.Parameter(token.text[1:]), span)

    def _values(self, span: Span, *values: Value) -> Value:
        return Value(values, span)

    def _name(self, span: Span, token: Token) -> Name:
        name = unquote_text(token.text) if token.kind == "QUOTED" else token.text
        if not name:
            raise Error("a name cannot be empty", span)
        return Name(name, span)

    def _to_name(self, token: Token) -> Name:
        return Name(token.text, Span(self._script, token.start, token.end))

    def _dotted_name(self, span: Span, *path: Name) -> Name:
        return Name(".".join(name.text for name in path), span)

    def _table(self, span: Span, *path: Name) -> nodes.TableName:
        return nodes.TableName(tuple(name.text for name in path), span)

    def _sql(self, span: Span, _token: Token) -> Sql:
        return self._fragments[span.start]


def _strip_qualifier(reference: nodes.TableName) -> Name:
    """Return the last part of `reference`: `age` for `C.age`."""
    return Name(reference.path[-1], reference.span)


def _is_root_concept(concept: Value) -> bool:
    return concept.span.text.lower() in ("all", "any")


def _parse_decimal(span: Span, sign: str | None, digits: str) -> Decimal:
    digits = digits.removeprefix("$")
    exponent = digits.lower().partition("e")[2]
    if len(digits) > _MAX_EXPONENT or abs(int(exponent or 0)) > _MAX_EXPONENT:
        raise Error("number is out of range", span)
    return Decimal(f"{sign or ''}{digits}")
