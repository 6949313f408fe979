"""The operations that depend on what runs the kernels: an NVIDIA GPU, or Triton's interpreter.

Kernels import from `intrinsics.py`, which turns on whether there is PTX, and from `numerics.py`, which turns on whether
the interpreter runs them. The two conditions are separate: a chip without PTX needs none of the interpreter's help.
"""
