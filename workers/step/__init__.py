"""One optimizer step, with gradient accumulation over micro-batches."""
