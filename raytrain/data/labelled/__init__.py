"""Splitting and tokenizing labelled records into shards."""
