"""The immutable nodes of a logical plan."""
