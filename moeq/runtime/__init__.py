"""FusedMoE: routing, the torch reference and the Triton kernels."""
