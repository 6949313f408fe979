"""What a quantized tensor is, and how it lies in bytes, in memory and on disk. Only `casts` imports torch."""
