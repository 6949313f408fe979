"""`moeq plan`: what to run for a model and some GPUs, from the model's headers alone."""
