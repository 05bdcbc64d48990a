"""Rough sets: reducts, approximations and decision rules."""
