"""Checkpoints as files: safetensors, side files, model families and the Hub."""
