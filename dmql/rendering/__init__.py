"""Renders results as terminal text, HTML and figures."""
