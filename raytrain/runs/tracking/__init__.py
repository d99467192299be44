"""Experiment trackers: MLflow and Weights & Biases.

A tracker is never fed by the training loop. A background thread (`sync.py`) asks it which steps it has, and sends it
the rest from the run's own logs (`history.py`). Following a live run, resuming after a kill, catching up after an
outage and filling in a finished run are therefore one and the same thing.

To add a tracker, subclass `Tracker`, list it in `callback.TRACKERS`, and put its settings in `config/trackers.py`.
"""
