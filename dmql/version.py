"""Holds the version outside `dmql/__init__.py`, so that any layer can import it."""

VERSION = "0.2.0"
