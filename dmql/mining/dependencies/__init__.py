"""Implements `mine dependencies`, the discovery of functional dependencies."""
