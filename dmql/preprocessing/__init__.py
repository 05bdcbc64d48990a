"""Discretization, scaling, encoding, imputation and feature matrices."""
