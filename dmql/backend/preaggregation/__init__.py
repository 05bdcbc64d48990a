"""Aggregates a large data frame in a kernel before DuckDB groups it."""
