"""Optimizers, parameter groups and learning-rate schedules. `registry.py` shows how to add an optimizer."""
