"""FusedMoE beside other MoE kernels on one GPU. docs/fused-moe.md has the method and the results."""
