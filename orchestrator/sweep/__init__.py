"""Which trials to run, which to stop, and the record of both."""
