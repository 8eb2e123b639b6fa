"""Quantized bases: those that `model.quantization` makes, and those that are stored so."""
