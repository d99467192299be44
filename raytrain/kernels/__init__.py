"""Faster ways to compute a model's passes. They never change its weights or their names.

`switch` turns them all off. `compat` has what they need of transformers beyond its public interface.
"""
