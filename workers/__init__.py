"""What a worker process needs to train. Internal: the public names are in `orchestrator`."""
