"""Completions from a model, and their metrics and rewards."""
