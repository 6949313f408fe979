"""The checks that run no model: shapes, copied tensors, side files and stored values."""
