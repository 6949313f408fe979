"""`moeq compare`: several checkpoints side by side, each measured against its own source as `verify` would."""
