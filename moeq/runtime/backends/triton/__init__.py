"""The Triton backend: grouped matmuls on packed weights, and the kernels around them."""
