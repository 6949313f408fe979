"""Plan from headers, run, resume."""
