"""The chart specification and its builders."""
