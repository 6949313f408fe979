"""moeq."""
