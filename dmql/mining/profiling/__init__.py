"""Implements `profile`, which lists data quality findings."""
