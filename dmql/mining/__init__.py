"""One package for each mining task."""
