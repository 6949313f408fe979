"""The Triton kernels. `backends/triton.py` calls them, and `backends/reference.py` says what they compute."""
