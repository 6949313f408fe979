"""FusedMoE beside other MoE kernels on one GPU. docs/kernel-speed.md has the method and the results."""
