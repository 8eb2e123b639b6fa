"""Loads a model and its tokenizer, attaches adapters, and computes logprobs and completions."""
