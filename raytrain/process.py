"""What a process of raytrain's own settles before it imports Ray or torch."""

import gc
import os


def collect_less_often() -> None:
    """At Python's default of 700 objects, a sixth of the time that it takes to import torch goes on the collector."""
    gc.set_threshold(20_000)


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("local", "") else address
