"""A run's result as tables, charts and a page."""
