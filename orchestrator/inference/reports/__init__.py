"""What each command that uses a model finds. `to_dict()` is what its `--json` prints."""
