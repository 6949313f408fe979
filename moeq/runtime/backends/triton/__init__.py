"""The Triton backend: grouped matmuls on packed weights, and the kernels around them.

`backend.py` is the entry point, and `launch.py` puts a call together from the kernels in `kernels/`. As in the engines,
w13 is the gate and up projections together, and w2 is the down projection.
"""
