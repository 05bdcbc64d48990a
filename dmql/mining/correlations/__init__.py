"""Implements `mine correlations`."""
