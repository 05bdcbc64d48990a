"""Cluster analysis."""
