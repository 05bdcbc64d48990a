"""Executes each kind of statement."""
