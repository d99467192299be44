"""Training in this process, with no cluster."""

import queue
from collections.abc import Callable
from typing import Any

import torch

from raytrain.data.spreading import one_by_one
from raytrain.errors import Stopped
from raytrain.training.group import Group, Regroup
from raytrain.training.journal import Journal
from raytrain.training.loop import Trainer
from raytrain.training.manifest import Draft
from raytrain.training.teaching import label_texts
from raytrain.training.workload import Workload


class Solo(Group):
    """A group of one that writes straight to the journal."""

    rank, size = 0, 1

    def __init__(self, journal: Journal, stopping: Callable[[], bool] = lambda: False) -> None:
        self._journal, self._stopping = journal, stopping
        self._drafts: queue.SimpleQueue[Draft] = queue.SimpleQueue()

    def sum(self, tensor: torch.Tensor) -> None:
        pass

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def check(self, urgent_only: bool = True) -> None:
        if not urgent_only and self._stopping():
            raise Regroup

    def wants_change(self) -> bool:
        return self._stopping()

    def report(self, line: dict[str, Any]) -> None:
        self.publish()
        self._journal.record(line)
        self._journal.update("training", 1)

    def submit(self, draft: Draft) -> None:
        self._drafts.put(draft)

    def publish(self) -> None:
        while not self._drafts.empty():
            self._journal.publish(self._drafts.get())


def train_here(workload: Workload, journal: Journal, stopping: Callable[[], bool]) -> None:
    """Train until the journal has the finished model, or save and raise `Stopped`."""
    label_texts(workload, journal, stopping, one_by_one)
    on_gpu = workload.job.cluster.gpus != 0 and torch.cuda.is_available()
    trainer, group = Trainer(workload, torch.device("cuda:0" if on_gpu else "cpu")), Solo(journal, stopping)
    group.report(trainer.state.restore(group))
    trainer.join(group)
    try:
        trainer.run(group)
    except Regroup:
        trainer.state.save(group)
        trainer.state.saver.wait()
        group.publish()
        raise Stopped from None
