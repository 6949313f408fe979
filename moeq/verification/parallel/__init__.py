"""The check of `--tp` and `--ep`: each layer on several local ranks, against the same layer in one process."""
