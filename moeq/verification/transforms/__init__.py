"""Checkpoints that another tool smoothed or rotated, whose weights differ from the source's and compute the same."""
