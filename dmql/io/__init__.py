"""Reads and writes data files."""
