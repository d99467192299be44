"""Models behind HTTP. Only `deployment` and `service` use Ray."""
