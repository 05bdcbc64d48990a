"""Concept hierarchies, cubes and crosstabs."""
