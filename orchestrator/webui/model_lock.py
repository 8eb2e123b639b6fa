"""Lets one thread of the server build or use a model at a time."""

import threading

# While they build a model, even one without weights, PEFT and transformers patch PyTorch for all threads.
MODEL_LOCK = threading.Lock()
