"""Physical operators, the physical planner and `explain`."""
