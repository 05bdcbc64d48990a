"""Column profiles, quantiles and impurity measures.

Only `profile_prefix` and `has_at_most_rows` are bounded, so only they may read rows while binding or planning.
Every other function that takes `rows` scans them, and belongs in an operator's `execute`.
"""
