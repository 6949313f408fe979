"""The backends that run routed experts. `base.py` is their interface, and `registry.py` lists them."""
