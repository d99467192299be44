"""Finding files, and reading their rows as records."""
