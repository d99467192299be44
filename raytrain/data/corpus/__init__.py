"""Partitioning, cleaning and tokenizing the corpus of a language model."""
