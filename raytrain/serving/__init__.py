"""Models behind HTTP. Only `deployment` and `running` know of Ray."""
