"""What quantized experts are, in memory and on disk. Only `codecs` imports torch."""
