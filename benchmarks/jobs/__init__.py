"""The benchmark jobs, with one module per family."""
