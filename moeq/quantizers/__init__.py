"""Weights in, quantized tensors out. Nothing here knows a file or a model."""
