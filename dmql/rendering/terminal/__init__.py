"""Renders results and charts as terminal text."""
