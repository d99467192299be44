"""The faults of a drill that have to be caused from inside a worker. No other run loads this."""

import os
import random
import threading
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


def obey_the_drill(folder: Path) -> None:
    """Before each update, look for a file named after this process, and do what it says."""
    order = folder / str(os.getpid())

    def look(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not order.exists():
            return
        fault = order.read_text()
        order.unlink()
        if fault == "hang":
            threading.Event().wait()
        else:
            _flip_a_bit([each for group in optimizer.param_groups for each in group["params"] if each.ndim > 1])

    register_optimizer_step_pre_hook(look)


def _flip_a_bit(parameters: list[torch.Tensor]) -> None:
    """It is a bit in the mantissa of a matrix's largest value, high enough that the update cannot round it away."""
    values = random.choice(parameters).detach().view(-1)
    values.view(torch.int32)[values.abs().argmax()] ^= 1 << random.randrange(8, 23)
