"""Trains and tests models on rows that stay on a cluster."""
