"""The state that an optimizer declares, and the check that it keeps no other.

State that raytrain does not know of would be lost in a resume, and missing on a worker that joins. The run would go on,
and end with another model.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from raytrain.errors import InputError
from raytrain.training.optim.base import STEP, Optimizer

_RESERVED_NAMES = ("weights", "best")
"""A checkpoint has files of its own with these names."""
_TORCH_FLAGS = ("_need_device_dtype_check_for_fused", "_warned_capturable_if_run_uncaptured")
"""torch's optimizers set these attributes in a step, to check or warn only once. No update depends on them."""


class DeclaredState:
    """The tensors that an `Optimizer` declares, placed in the torch optimizer that it has built."""

    def __init__(self, optimizer: Optimizer, torch_optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._torch_optimizer = torch_optimizer
        self._name = type(optimizer).__name__
        self.tensors: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
        """The state of each parameter. These stay the same objects for the whole run."""

    def allocate(self, parameters: Iterable[torch.Tensor]) -> None:
        """Make the state of these parameters, in place of any that the torch optimizer has made for itself."""
        self._torch_optimizer.state.clear()
        for parameter in parameters:
            state = {}
            for key, value in self._optimizer.initial_state(parameter.detach()).items():
                self._check_entry(key, value)
                # A copy of its own cannot share memory with the parameter or with another entry.
                state[key] = value.clone(memory_format=torch.contiguous_format)
            self.tensors[parameter] = state
            self._torch_optimizer.state[parameter] = _Entries(self._name, state)

    def reset(self) -> None:
        """Put the state back to what it is before the first update."""
        for parameter, state in self.tensors.items():
            for key, value in self._optimizer.initial_state(parameter.detach()).items():
                state[key].copy_(value)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Raise `InputError` if the step in the block leaves state that was not declared. It waits for no card."""
        before = self._settings()
        yield
        after = self._settings()
        for key in before | after:
            if before.get(key) != after.get(key):
                raise _undeclared(self._name, f"changes {key} in a step")
        for parameter, entries in self._torch_optimizer.state.items():
            if parameter not in self.tensors:
                raise _undeclared(self._name, "keeps state that belongs to no parameter")
            declared = self.tensors[parameter]
            if entries.keys() != declared.keys():
                key = min(entries.keys() ^ declared.keys(), key=str)
                raise _undeclared(self._name, f"{'removes' if key in declared else 'keeps'} the state {key!r}")
            for key, tensor in declared.items():
                if entries[key] is not tensor:  # the step has assigned a new tensor, and not changed ours in place
                    entries[key] = self._copy_back(key, entries[key], tensor)

    def _check_entry(self, key: Any, value: Any) -> None:
        where = f"{self._name}.initial_state"
        if not isinstance(key, str) or not re.fullmatch("[A-Za-z0-9_]+", key) or key.lower() in _RESERVED_NAMES:
            raise InputError(
                f"{where} has the key {key!r}. Each key names a file of a checkpoint, so it must be made of letters, "
                f"digits and underscores, and be neither {' nor '.join(_RESERVED_NAMES)}."
            )
        if not isinstance(value, torch.Tensor):
            raise InputError(f"{where} must give tensors, and {key!r} is of type {type(value).__name__}.")
        if key == STEP and value.ndim:
            raise InputError(f"{where} must give a scalar for {STEP!r}, which counts the updates.")

    def _copy_back(self, key: str, value: Any, declared: torch.Tensor) -> torch.Tensor:
        if not isinstance(value, torch.Tensor) or (value.shape, value.dtype) != (declared.shape, declared.dtype):
            raise _undeclared(self._name, f"changes the shape or type of the state {key!r}")
        return declared.copy_(value.detach())

    def _settings(self) -> dict[str, Any]:
        """Return a summary of the other places in which a torch optimizer could keep something from step to step."""
        optimizer = self._torch_optimizer
        names = [name for name in vars(optimizer) if name not in ("state", "param_groups", *_TORCH_FLAGS)]
        settings = {f"its attribute {name}": _summary(getattr(optimizer, name)) for name in names}
        for number, group in enumerate(optimizer.param_groups):
            for key, value in group.items():
                if key != "params":
                    settings[f"param_groups[{number}][{key!r}]"] = _summary(value)
        return settings


class _Entries(dict[str, torch.Tensor]):
    """A parameter's state as the torch optimizer sees it. Reading a key that was not declared gives a clear error."""

    def __init__(self, optimizer: str, state: Mapping[str, torch.Tensor]) -> None:
        super().__init__(state)
        self._optimizer = optimizer

    def __missing__(self, key: str) -> NoReturn:
        raise _undeclared(self._optimizer, f"reads the state {key!r}")


def _summary(value: Any) -> Any:
    """Return something that compares unequal once the value has changed, without reading any tensor's numbers."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        return id(value), value._version
    if isinstance(value, torch.optim.Optimizer):
        return _summary(value.state)
    if isinstance(value, Mapping):
        return [_summary(each) for each in value.values()]
    if isinstance(value, list | tuple | set | deque):
        return [_summary(each) for each in value]
    return id(value)


def _undeclared(optimizer: str, what: str) -> InputError:
    return InputError(
        f"The optimizer {optimizer} {what}, which its initial_state does not declare, so a resumed run would differ. "
        "Keep all that lasts from step to step as tensors in state[parameter], and return each from initial_state."
    )
