"""The checks of a written checkpoint, and their report."""
