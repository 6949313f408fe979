"""A checkpoint's MoE block, loaded as a FusedMoE."""
