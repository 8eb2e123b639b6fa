"""The processes that train: a Ray Train worker, or the caller's own."""
