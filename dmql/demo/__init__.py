"""Generates the built-in demo database."""
