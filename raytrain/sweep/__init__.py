"""Sweeps: many runs of one job, with different values. Only the subpackages use Ray."""
