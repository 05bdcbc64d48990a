"""Discretization: `bins` has the labels and the SQL, and `cut_points` has the strategies."""
