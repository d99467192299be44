"""The folder of a run: its layout, lease, logs, events, status, checkpoints and result. Nothing here imports torch."""
