"""Characterization, comparison and attribute relevance."""
