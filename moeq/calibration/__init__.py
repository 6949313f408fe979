"""Calibration: what a model's experts see on real text, and the choices made from it."""
