"""Rewrites logical plans so that mining does less work for the same answer."""
