"""The code that lets other programs, such as transformers, load and run moeq's checkpoints."""
