"""A transformers model run one layer at a time, and the text that it reads."""
