"""The web console. It reads and writes only the storage, so it needs no cluster."""
