"""Mines item-to-item recommendations from baskets."""
