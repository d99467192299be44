"""What the commands other than `run`, `tune` and `serve` do. `cli` parses their arguments and prints their results."""
