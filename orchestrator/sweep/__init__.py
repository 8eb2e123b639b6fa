"""Which trials to run, which to stop, and which of their differences are significant."""
