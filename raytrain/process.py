"""What a process of raytrain's own settles before it imports Ray or torch."""

import gc
import os
from pathlib import Path

DRILL_FOLDER = "RAYTRAIN_DRILL_FOLDER"
"""This variable is set on the nodes of a drill, and tells their workers where to look for orders to fail."""


def collect_less_often() -> None:
    """At Python's default of 700 objects, a sixth of the time that it takes to import torch goes on the collector."""
    gc.set_threshold(20_000)


def use_large_pages() -> None:
    """Each large tensor is fresh memory, and faulting that in 4 kB at a time can take a fifth of a step on a CPU."""
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():  # or torch would warn
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("local", "") else address
