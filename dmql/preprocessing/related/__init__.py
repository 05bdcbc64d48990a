"""Derives attributes from related tables, for `across tables`."""
