"""Scores rows with a fitted model, in DuckDB, on Spark or as exported SQL."""
