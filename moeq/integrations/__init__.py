"""moeq's checkpoints inside other programs."""
