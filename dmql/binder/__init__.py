"""Resolves the names, types and options of an AST, and builds its logical plan."""
