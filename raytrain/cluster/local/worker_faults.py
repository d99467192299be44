"""The faults of a drill that have to be caused from inside a worker. No other run loads this."""

import os
import random
import threading
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


def install_fault_hook(folder: Path) -> None:
    """Before each update, look for a file named after this process, and cause the fault that it names."""
    request = folder / str(os.getpid())

    def before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not request.exists():
            return
        fault = request.read_text()
        request.unlink()
        if fault == "hang":
            threading.Event().wait()
        else:
            _flip_a_bit([each for group in optimizer.param_groups for each in group["params"] if each.ndim > 1])

    register_optimizer_step_pre_hook(before_update)


def _flip_a_bit(parameters: list[torch.Tensor]) -> None:
    """Flip a bit in the mantissa of a matrix's largest value, high enough that the update cannot round it away."""
    values = random.choice(parameters).detach().view(-1)
    values.view(torch.int32)[values.abs().argmax()] ^= 1 << random.randrange(8, 23)
