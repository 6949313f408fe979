"""The version of moeq."""

__version__ = "0.2.0"
