"""Implements `drill through`, which returns the source rows that one row of a result stands for."""
