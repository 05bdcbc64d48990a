"""Converts text fields to typed columns."""
