"""The optimizers that `train.optimizer` can name. An optimizer is one file in this folder and one line below.

The file has a subclass of `Optimizer` (see `base.py`) with two methods. This is the whole of `sgd.py`:

    from typing import Any

    import torch

    from raytrain.training.optim.base import Optimizer


    class SGD(Optimizer):
        shardable = True  # each value is updated by itself, so train.zero may cut the tensors up

        def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
            return torch.optim.SGD(groups, momentum=self.train.betas[0])

        def initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"momentum_buffer": torch.zeros_like(parameter)}

Its line in `BUILT_IN` would be `"sgd": "raytrain.training.optim.sgd:SGD"`. With no line, a job names the class by its
import path, as in `train.optimizer: sgd:SGD` for a file beside the job file.

No other code needs to change. Checkpoints, the copy that a joining worker gets and the comparison of workers all follow
from `initial_state`. A step that changes anything besides the weights and that state stops the run with an error, since
a resume would lose it. A step must not draw random numbers either, or the workers' copies would differ.

- To wrap another of torch's optimizers, copy the state from its `_init_group` method.
- To write the update yourself, follow `lamb.py`.
- To update some parameters in another way, override `optimizer_for`, as `muon.py` does.

`tests/training/optimizers/` has other optimizers written in this way, and `tests/training/test_optimizers.py`
holds each of those, and each optimizer in `BUILT_IN`, to the same bytes after a stop and a change of workers.
"""

import importlib

from raytrain.config.train import Train
from raytrain.config.validation import suggest
from raytrain.errors import InputError
from raytrain.training.optim.base import Optimizer

BUILT_IN = {
    "adamw": "raytrain.training.optim.adamw:AdamW",
    "lamb": "raytrain.training.optim.lamb:Lamb",
    "muon": "raytrain.training.optim.muon:Muon",
}


def optimizer_class(train: Train) -> type[Optimizer]:
    """Return the class that `train.optimizer` names, or raise `InputError` if it cannot serve this job."""
    name = train.optimizer
    module, colon, attribute = BUILT_IN.get(name, name).partition(":")
    if not colon:
        raise InputError(
            f"train.optimizer: unknown optimizer {name!r}.{suggest(name, BUILT_IN)} "
            f"Choose from {', '.join(BUILT_IN)}, or name your own as package.module:Class."
        )
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(f"Cannot import the optimizer {name}: {error}. Is its folder on PYTHONPATH?") from error
    if found is None:
        raise InputError(f"train.optimizer: the module {module} has no {attribute!r}.")
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise InputError(
            f"train.optimizer: {name} is not a subclass of raytrain.Optimizer. A torch optimizer needs a small one "
            "around it, with the methods build and initial_state, so that raytrain knows what to save."
        )
    if found.__abstractmethods__:
        raise InputError(f"train.optimizer: {name} must define {' and '.join(sorted(found.__abstractmethods__))}.")
    if (train.zero or train.shard) and not found.shardable:
        key = "train.zero" if train.zero else "train.shard"
        raise not_shardable(name, "needs each tensor whole (its class does not set `shardable`)", key)
    if train.islands:
        second_moments_of(found)
    return found


def second_moments_of(optimizer: type[Optimizer]) -> tuple[str, ...]:
    if optimizer.second_moments is None:
        raise InputError(
            f"train.islands must know which of {optimizer.__name__}'s state averages squared gradients. Set "
            "`second_moments` in its class to those keys, or to () if there are none."
        )
    return optimizer.second_moments


def not_shardable(name: str, reason: str, key: str = "train.zero") -> InputError:
    """Return the error for an optimizer that cannot be used with the sharding that this key asks for."""
    return InputError(
        f"train.optimizer: {name} {reason}, so it cannot be used with {key}, which cuts tensors into shards. "
        f"Use adamw, or remove {key}."
    )
