"""Arguments in, Rich output out."""
