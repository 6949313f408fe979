"""The Triton backend. `experts.py` launches the kernels; `reference.py`, one level up, says what they compute."""
