"""Compares the default run and the default search with a grid, with TPE and with the first release."""
