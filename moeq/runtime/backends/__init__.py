"""The backends that run routed experts. `base.py` is their interface, and `table.py` lists them."""
