"""Tiny models, and ways to drive and to check the workers. Needs neither Ray nor MLflow."""
