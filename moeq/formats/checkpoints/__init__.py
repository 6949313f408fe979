"""On-disk conventions for quantized experts. `table` lists them."""
