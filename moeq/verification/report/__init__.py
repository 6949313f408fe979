"""The HTML page that `verify --report` writes."""
