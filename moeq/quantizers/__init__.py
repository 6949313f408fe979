"""The quantizers, which turn float weights into quantized tensors: RTN, scale search and GPTQ.

Nothing here knows a file or a model. Each method is written in plain torch, and the `_numba` and `_triton` files hold
its fused twins.
"""
