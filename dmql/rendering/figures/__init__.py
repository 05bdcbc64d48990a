"""Renders charts with matplotlib."""
