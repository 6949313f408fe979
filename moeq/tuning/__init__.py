"""The search for the Triton backend's tiles on the GPU at hand, behind `moeq tune`."""
