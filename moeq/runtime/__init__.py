"""The MoE layer, its router, its backends and its dispatch among ranks, all on tensors in memory."""
