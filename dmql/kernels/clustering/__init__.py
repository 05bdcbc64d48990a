"""Kernels for k-means and DBSCAN."""
