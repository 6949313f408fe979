"""The Triton kernels, and the device functions that they share.

A *slot* is one of a token's top-k choices, numbered token * top_k + rank. A *row* is a slot's place once the slots are
sorted by expert. In a matmul, M counts rows, N output channels and K input columns. Upper-case names are compile-time
constants, and CAPS is the GPU's `DeviceCaps`.
"""
