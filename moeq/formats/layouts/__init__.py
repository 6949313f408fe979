"""Invertible pad, permute and pack steps."""
