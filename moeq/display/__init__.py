"""The commands' results as text for people."""
