"""Faster ways to the same numbers. They change how a model computes, and never its weights or their names."""
