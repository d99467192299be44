"""What a worker holds: the model, the optimizer, the best weights so far and the progress."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from raytrain.storage import Location
from raytrain.training.checkpoints import Named, Saver, Snapshot, read_newest
from raytrain.training.engine import MOMENTS, Engine
from raytrain.training.group import Group
from raytrain.training.progress import Progress

_FIRST_LOSS_SCALE = 2.0**14


class State:
    def __init__(self, engine: Engine, run: Location) -> None:
        self.engine, self.saver, self._run = engine, Saver(run), run
        self.progress = Progress(loss_scale=_FIRST_LOSS_SCALE if engine.scales_loss else 1.0)
        self._best: dict[str, torch.Tensor] = {}

    def tensors(self) -> dict[str, Named]:
        kinds: dict[str, Named] = {kind: self.engine.tensors(kind) for kind in ("weights", *MOMENTS)}
        return kinds | ({"best": self._best.items()} if self._best else {})

    def load(self, snapshot: Snapshot) -> None:
        for kind in ("weights", *MOMENTS):
            self.engine.load(kind, snapshot.tensors[kind])
        self.engine.set_updates(snapshot.progress.updates)
        self._best = {name: tensor.clone() for name, tensor in snapshot.tensors.get("best", {}).items()}
        self.progress = snapshot.progress
        if not self.engine.scales_loss:  # it may have been saved on an older card
            self.progress = dataclasses.replace(self.progress, loss_scale=1.0)

    def restore(self) -> dict[str, Any]:
        """Load the newest whole checkpoint, unless this worker is further on. Returns the event to report."""
        snapshot, damaged = read_newest(self._run)
        if snapshot and snapshot.progress.step >= self.progress.step:
            self.load(snapshot)
        return {"event": "resumed", "step": self.progress.step, "damaged": damaged}

    def save(self, group: Group) -> None:
        self.progress = self.progress.after_save()
        self.write(group)

    def write(self, group: Group) -> None:
        """Start a checkpoint, which rank 0 writes in the background."""
        if group.rank == 0:
            self.saver.start(self.progress, self.tensors(), group.submit)
        elif self.engine.sharded:
            for named in self.tensors().values():
                for _ in named:  # rank 0 needs this worker's part of each
                    pass

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.engine.tensors("weights")}

    def remember_as_best(self) -> None:
        self._best = self.weights()

    @contextmanager
    def best_weights(self, wanted: bool) -> Iterator[dict[str, torch.Tensor]]:
        """Put the best weights into the model for a while, if there are any and they are wanted."""
        last = self.weights()
        if not (wanted and self._best):
            yield last
            return
        self.engine.load("weights", self._best)
        try:
            yield self._best
        finally:
            self.engine.load("weights", last)
