"""Contribution analysis: where the change of a measure comes from."""
