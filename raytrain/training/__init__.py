"""The one training loop and its parts. Nothing here knows about Ray.

Start at `loop.py`. It takes batches from `data_loader.py`, computes updates with one of the `engines` and an optimizer
from `optim`, keeps what it has learnt in `state.py` and saves that through `checkpoints.py`. It sees the other workers
only as the `Group` of `group.py`.
"""
