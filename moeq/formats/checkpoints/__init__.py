"""The checkpoint formats: one file for each convention of storing quantized experts. `registry` lists them."""
