"""The public FusedMoE, and the building of its layer from a checkpoint or from a caller's tensors."""
