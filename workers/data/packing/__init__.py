"""From a step's examples to unpadded micro-batches."""
