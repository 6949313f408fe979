"""The aiter backend, which hands the stored bytes of the targets `rocm` and `rocm-mi300` to AMD's AITER kernels."""
