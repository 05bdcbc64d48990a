"""Sequential pattern mining."""
