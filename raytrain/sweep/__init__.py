"""Sweeps: many runs of one job, with different values. Only the subpackage `tune` uses Ray."""
