"""Structural rules that import-linter's package contracts cannot express."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of each source module, by dotted name."""
    paths = sorted((ROOT / "dmql").rglob("*.py"))
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths)
    return {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in zip(names, paths, strict=True)}


def iter_imported_modules(tree, modules):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in submodules)


def test_modules_have_no_import_cycle_even_through_deferred_imports(modules):
    graph = {name: set(iter_imported_modules(tree, modules)) & modules.keys() for name, tree in modules.items()}
    del graph["dmql"]  # The package's lazy re-exports depend on everything.
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()  # A cycle raises CycleError.


def test_public_class_names_are_unique(modules):
    modules_by_class = defaultdict(list)
    for name, tree in modules.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                modules_by_class[node.name].append(name)
    assert {name: paths for name, paths in modules_by_class.items() if len(paths) > 1} == {}
