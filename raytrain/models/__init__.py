"""Finding, building, changing and saving transformers models."""
