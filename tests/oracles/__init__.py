"""Slow and obvious answers, which share no code with the engine."""
