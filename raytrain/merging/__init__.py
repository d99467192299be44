"""Merging several models that were fine-tuned from one base into one."""
