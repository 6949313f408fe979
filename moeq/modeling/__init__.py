"""A transformers model run one decoder layer at a time, and the text that it reads."""
