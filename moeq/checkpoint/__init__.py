"""Checkpoints as files, in a folder or on the Hub: safetensors shards, side files and moeq's own records."""
