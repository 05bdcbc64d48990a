"""Parses script text to an AST, and computes completions."""
