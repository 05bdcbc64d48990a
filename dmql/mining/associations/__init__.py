"""Frequent itemsets, association rules and recommendations."""
