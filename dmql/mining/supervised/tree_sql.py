"""Compiles a decision tree to SQL.

The heavy path, through each node's largest child, is one flat CASE, and only the smaller children nest. Nesting is
therefore logarithmic in the node count at any tree depth, which is within every database's limit.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

from msgspec.structs import replace
from sqlglot import exp

from dmql.common.sql import Expression, sql
from dmql.mining.scoring import query_builder
from dmql.mining.scoring.query_builder import ScoringQueryBuilder, build_case, build_is_null, to_double, to_integer
from dmql.mining.supervised.estimator import ModelSchema
from dmql.mining.supervised.rule_conditions import Condition, build_condition_sql, intersect_conditions
from dmql.mining.supervised.tree_predictor import TreeStructure

type _PathConditions = dict[str, tuple[Condition, float]]
"""Maps each attribute to its condition, and to the fraction of a row that takes the path if it is missing."""


class TreeSqlCompiler:
    def __init__(self, tree: TreeStructure, builder: ScoringQueryBuilder, schema: ModelSchema) -> None:
        self._children, self._counts = tree.children, tree.counts
        self._conditions, self._get_attribute = tree.conditions, tree.get_split_attribute
        self._builder, self._schema = builder, schema
        node_count = len(tree.children)
        nodes = [node for node in range(node_count) if self._children[node] and self._has_unrouted_nulls(node)]
        self.null_terminals = {node: node_count + i for i, node in enumerate(nodes)}
        """Maps each node that has no branch for a missing value to a terminal index after those of the nodes."""
        self._sizes = [1] * node_count
        self._has_null_terminal = [node in self.null_terminals for node in range(node_count)]
        for node in reversed(range(node_count)):
            for child in self._children[node]:
                self._sizes[node] += self._sizes[child]
                self._has_null_terminal[node] |= self._has_null_terminal[child]

    def build_outputs(
        self, values: Sequence[Sequence[float]], distributes_missing: bool
    ) -> tuple[Expression, list[Expression]]:
        """Return the index of the terminal that a row reaches, and an output for each list of node `values`."""
        builder = self._builder
        (terminal,) = builder.add_stage([self._build_traversal(0, to_integer)])
        if not (distributes_missing and self.null_terminals):
            nodes = [*range(len(self._children)), *self.null_terminals]
            return terminal, [builder.build_lookup(terminal, [row[node] for node in nodes]) for row in values]
        is_null_terminal = exp.GTE(this=terminal.copy(), expression=to_integer(len(self._children)))
        if len(values) == 2:
            blend = build_case([(is_null_terminal.copy(), self._build_blend(0, values[0]))], to_double(0))
            (first,) = builder.add_stage([blend])
            blends = [first, sql("abs(1e0 - $first)", first=first)]
        else:
            blends = [self._build_blend(0, row) for row in values]
        return terminal, [
            build_case([(is_null_terminal.copy(), blend)], builder.build_lookup(terminal, row))
            for blend, row in zip(blends, values, strict=True)
        ]

    def _has_unrouted_nulls(self, node: int) -> bool:
        has_branch = any(self._conditions[child].includes_missing for child in self._children[node])
        return not has_branch and self._builder.is_nullable(self._get_attribute(node))

    def _build_edge_test(self, child: int) -> Expression:
        return build_condition_sql(self._conditions[child], self._builder)

    def _get_largest_child(self, node: int) -> int:
        return max(self._children[node], key=self._sizes.__getitem__)

    def _build_traversal(self, node: int, result: Callable[[int], Expression]) -> Expression:
        """Return `result` for the leaf that a row reaches, or for the node that has no branch for it."""
        builder, cases = self._builder, []
        while self._children[node]:
            name, largest = self._get_attribute(node), self._get_largest_child(node)
            for child in self._children[node]:
                if child != largest:
                    cases.append((self._build_edge_test(child), self._build_traversal(child, result)))
            if node in self.null_terminals:
                cases.append((build_is_null(builder.get_column(name)), result(self.null_terminals[node])))
            if self._schema.is_categorical(name):
                cases.append((_build_negation(self._build_edge_test(largest)), result(node)))
            node = largest
        return build_case(cases, result(node))

    def _build_blend(self, node: int, values: Sequence[float]) -> Expression:
        """Return the sum, over the leaves that fractions of a row reach, of the fraction times the leaf value."""
        path = [node]
        while self._has_null_terminal[path[-1]] and values[self._get_largest_child(path[-1])]:
            path.append(self._get_largest_child(path[-1]))
        return _sum_terms(self._build_path_terms(path, {}, values))

    def _build_path_terms(
        self, path: Sequence[int], conditions: _PathConditions, values: Sequence[float]
    ) -> list[Expression]:
        """Nest the second half of `path` under one test of the first half, so that few tests are repeated."""
        if len(path) == 1:
            terms = self._build_branch_terms(path[0], values)
            return [self._build_term(conditions, _sum_terms(terms))] if conditions and terms else terms
        first, second = path[: len(path) // 2], path[len(path) // 2 :]
        terms, extended = self._build_path_terms(first, conditions, values), conditions
        for node, child in pairwise([*first, second[0]]):
            extended = self._extend_path(extended, node, child)
        # SQLite's parser allows little nesting before version 3.46, so repeat the tests instead.
        if self._builder.dialect == "sqlite":
            return terms + self._build_path_terms(second, extended, values)
        return [*terms, self._build_term(extended, _sum_terms(self._build_path_terms(second, {}, values)))]

    def _build_branch_terms(self, node: int, values: Sequence[float]) -> list[Expression]:
        """Return the terms for all children but the largest; for all, if no row is distributed below `node`."""
        if not self._has_null_terminal[node]:
            return [self._build_traversal(node, lambda terminal: to_double(values[terminal]))]
        builder, name, largest = self._builder, self._get_attribute(node), self._get_largest_child(node)
        children = [child for child in self._children[node] if child != largest and values[child]]
        inner = [child for child in children if self._children[child] and node in self.null_terminals]
        direct = [child for child in children if child not in inner]
        cases = [(self._build_edge_test(child), self._build_blend(child, values)) for child in direct]
        if direct and node in self.null_terminals:
            blended = sum(self._compute_fraction(node, child) * values[child] for child in direct)
            cases.append((build_is_null(builder.get_column(name)), to_double(blended)))
        if self._schema.is_categorical(name):
            seen = tuple(value for child in self._children[node] for value in self._conditions[child].values or ())
            is_seen = build_condition_sql(Condition(name, values=seen), builder)
            cases.append((_build_negation(is_seen), to_double(values[node])))
        terms = [self._build_term(self._extend_path({}, node, i), self._build_blend(i, values)) for i in inner]
        return [build_case(cases, to_double(0)), *terms] if cases else terms

    def _compute_fraction(self, node: int, child: int) -> float:
        return self._counts[child] / sum(self._counts[sibling] for sibling in self._children[node])

    def _extend_path(self, path: _PathConditions, node: int, child: int) -> _PathConditions:
        condition = replace(self._conditions[child], includes_missing=True)
        ancestor, fraction = path.get(condition.attribute, (condition, 1.0))
        fraction *= self._compute_fraction(node, child)
        return path | {condition.attribute: (intersect_conditions(ancestor, condition), fraction)}

    def _build_term(self, path: _PathConditions, value: Expression) -> Expression:
        builder = self._builder
        factors = [
            build_case([(build_is_null(builder.get_column(name)), to_double(fraction))], to_double(1))
            for name, (_, fraction) in path.items()
            if builder.is_nullable(name)
        ]
        tests = [build_condition_sql(condition, builder) for condition, _ in path.values()]
        product = query_builder.build_product([*factors, value])
        return build_case([(exp.and_(*tests, copy=False, wrap=False), product)], to_double(0))


def _sum_terms(terms: Sequence[Expression]) -> Expression:
    return terms[0] if len(terms) == 1 else query_builder.build_sum(terms)


def _build_negation(test: Expression) -> Expression:
    return exp.Not(this=exp.Paren(this=test))
