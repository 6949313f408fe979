collect_ignore = ["engines"]  # each needs its engine on the path, in a process of its own: see `make interop`
