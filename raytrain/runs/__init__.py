"""The folder of a run (lease, logs, status, checkpoints and result) and its callbacks. Nothing here imports torch."""
