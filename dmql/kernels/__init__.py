"""Provides the Numba-compiled algorithms, which take and return NumPy arrays."""
