"""What a worker holds: the model, the optimizer, the best weights so far and the progress."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from raytrain.storage import Location
from raytrain.training.checkpoints import AsyncCheckpointer, Named, Snapshot, read_newest
from raytrain.training.engines.replicated import MOMENTS, Engine, Tensors
from raytrain.training.group import Group, GroupMember
from raytrain.training.host_memory import HostMemory
from raytrain.training.progress import Progress

_FIRST_LOSS_SCALE = 2.0**14
_BYTES_PER_PARAMETER = 20
"""A save copies the weights, two moments and the best weights, which are on the host already."""


class State:
    def __init__(self, engine: Engine, run: Location, first_weights: Callable[[], Tensors]) -> None:
        """`first_weights` builds the weights of step 0 again."""
        learning = (each for each in engine.model.parameters() if each.requires_grad)
        self._memory = HostMemory(_BYTES_PER_PARAMETER * sum(getattr(p, "ds_numel", p.numel()) for p in learning))
        self.engine, self.saver, self._run = engine, AsyncCheckpointer(run, self._memory), run
        self.progress = self._first_progress = Progress(loss_scale=_FIRST_LOSS_SCALE if engine.scales_loss else 1.0)
        self._first_weights, self._torn = first_weights, False
        self._best: dict[str, torch.Tensor] = {}

    def tensors(self) -> dict[str, Named]:
        kinds: dict[str, Named] = {kind: self.engine.tensors(kind) for kind in ("weights", *MOMENTS)}
        return kinds | ({"best": sorted(self._best.items())} if self._best else {})

    def restore(self, group: GroupMember) -> dict[str, Any]:
        """Load the newest whole checkpoint, unless this worker is further on. Returns the event to report."""
        with group.busy_with("storage"):
            snapshot, damaged = read_newest(self._run)
            if snapshot and (self._torn or snapshot.progress.step >= self.progress.step):
                self._load(snapshot, with_best=self._keeps_best(group))
            elif self._torn:
                self._start_again()
        return {"event": "resumed", "step": self.progress.step, "damaged": damaged}

    @contextmanager
    def receiving(self, progress: Progress, in_place: bool) -> Iterator[Callable[[str, str, torch.Tensor], None]]:
        """Take another worker's state, a tensor at a time. The block is given a function to call with each.

        Unless `in_place`, nothing is loaded until the block ends, so this worker keeps its own state if that fails.
        """
        own = {kind: dict(self.engine.tensors(kind)) for kind in ("weights", *MOMENTS)}
        staged: dict[str, dict[str, torch.Tensor]] = {}

        def take(kind: str, name: str, tensor: torch.Tensor) -> None:
            if in_place and kind in own:
                self._torn = True
                own[kind][name].copy_(tensor)
            else:
                staged.setdefault(kind, {})[name] = self._memory.copy_of(tensor)

        yield take
        self._best = staged.pop("best", {})
        for kind, tensors in staged.items():
            self.engine.load(kind, tensors)
        self._adopt(progress)

    def save(self, group: GroupMember) -> None:
        """Start a checkpoint, which rank 0 writes in the background."""
        self.progress = self.progress.after_save()
        with group.busy_with("storage"):
            if group.rank == 0:
                self.saver.start(self.progress, self.tensors(), group.submit)
            elif self.engine.sharded:
                for named in self.tensors().values():
                    for _ in named:  # rank 0 needs this worker's part of each
                        pass

    def remember_as_best(self, group: Group) -> None:
        for name, tensor in self.engine.tensors("weights"):
            if name in self._best:
                self._best[name].copy_(tensor)
            elif self._keeps_best(group):
                self._best[name] = self._memory.copy_of(tensor)

    @contextmanager
    def final_weights(self, group: Group, best: bool) -> Iterator[Tensors]:
        """Put the best weights into the model, if they are wanted, and give rank 0 those that are in it then."""
        if self.engine.sharded:  # such a group ends with the run, so the last weights are not needed again
            if best:
                self.engine.load("weights", _FromRankZero(self._best, group, self.engine.device))
            else:
                self.remember_as_best(group)
            yield self._best
            return
        if best:
            self._swap_with_best()
        try:
            yield dict(self.engine.tensors("weights"))
        finally:
            if best:
                self._swap_with_best()

    def _keeps_best(self, group: Group) -> bool:
        """Any worker with a whole state may be the last one left. Shards are lost together, so one copy will do."""
        return group.rank == 0 or not self.engine.sharded

    def _swap_with_best(self) -> None:
        for name, tensor in self.engine.tensors("weights") if self._best else ():
            last = tensor.to("cpu", copy=True)
            tensor.copy_(self._best[name])
            self._best[name].copy_(last)

    def _load(self, snapshot: Snapshot, with_best: bool) -> None:
        for kind in ("weights", *MOMENTS):
            self.engine.load(kind, snapshot.tensors[kind])
        best = snapshot.tensors.get("best", {}) if with_best else {}
        self._best = {name: self._memory.copy_of(tensor) for name, tensor in best.items()}
        self._adopt(snapshot.progress)

    def _start_again(self) -> None:
        """A transfer broke off and left part of another worker's state here, and there is no checkpoint to load."""
        self.engine.load("weights", self._first_weights())
        for kind in MOMENTS:
            for _, tensor in self.engine.tensors(kind):
                tensor.zero_()
        self._best = {}
        self._adopt(self._first_progress)

    def _adopt(self, progress: Progress) -> None:
        self.engine.set_updates(progress.updates)
        self.progress, self._torn = progress, False
        if not self.engine.scales_loss:  # it may have been saved on an older card
            self.progress = dataclasses.replace(progress, loss_scale=1.0)


class _FromRankZero(Mapping[str, torch.Tensor]):
    """Rank 0's tensors. Every worker must ask for the same ones in the same order, and each is sent then."""

    def __init__(self, tensors: Tensors, group: Group, device: torch.device) -> None:
        self._tensors, self._group, self._device = tensors, group, device
        self._shapes = group.all_gather_object({name: list(tensor.shape) for name, tensor in tensors.items()})[0]

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = torch.zeros(self._shapes[name], device=self._device)
        if self._group.rank == 0:
            tensor.copy_(self._tensors[name])
        self._group.all_reduce(tensor)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
