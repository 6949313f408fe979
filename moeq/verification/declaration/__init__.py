"""The check that an engine would take the tensors for what they are, going by the quantization config."""
