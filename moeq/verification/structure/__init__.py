"""The checks of what is in a checkpoint's files: shapes, copied tensors, side files and stored values."""
