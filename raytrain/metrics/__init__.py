"""Scores that are computed from predictions and gold answers alone."""
