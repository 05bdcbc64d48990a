"""Kernels for frequent itemsets and association rules."""
