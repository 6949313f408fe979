"""The operations that depend on what runs the kernels: which GPU, or Triton's interpreter.

`intrinsics.py` and `hopper.py` turn on the `DeviceCaps` that a kernel is given as CAPS. `numerics.py` turns on whether
the interpreter runs it. The two conditions are separate: a chip without PTX needs none of the interpreter's help.
"""
