"""FusedMoE across the ranks of a torch.distributed group. docs/parallel.md describes it."""
