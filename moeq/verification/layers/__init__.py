"""The comparison of each quantized expert and linear with the source's, on random tokens."""
