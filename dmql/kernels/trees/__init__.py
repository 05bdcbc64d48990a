"""Kernels for decision and regression trees."""
