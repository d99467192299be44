"""Training in this process, with no cluster."""

import queue
from collections.abc import Callable

import torch

from raytrain.data.executor import map_serially
from raytrain.errors import Stopped
from raytrain.runs.events import Entry
from raytrain.runs.manifest import PendingCheckpoint
from raytrain.runs.writer import RunWriter
from raytrain.training.distill import label_texts
from raytrain.training.group import Alone, GroupMember, MembershipChanged
from raytrain.training.loop import Trainer
from raytrain.training.run_spec import RunSpec


class LocalGroup(Alone, GroupMember):
    """A group of one worker, which writes straight to the run's folder."""

    def __init__(self, run_writer: RunWriter, stopping: Callable[[], bool] = lambda: False) -> None:
        self._run_writer = run_writer
        self._stopping = stopping
        self._drafts: queue.SimpleQueue[PendingCheckpoint] = queue.SimpleQueue()

    def check(self, urgent_only: bool = True) -> None:
        if not urgent_only and self._stopping():
            raise MembershipChanged

    def wants_change(self) -> bool:
        return self._stopping()

    def report(self, entry: Entry) -> None:
        self.publish()
        self._run_writer.record(entry)
        self._run_writer.update("training", 1)

    def submit(self, draft: PendingCheckpoint) -> None:
        self._drafts.put(draft)

    def publish(self) -> None:
        """Write the manifests of the checkpoints that the saving thread has finished."""
        while not self._drafts.empty():
            self._run_writer.publish(self._drafts.get())


def train_locally(
    run_spec: RunSpec,
    run_writer: RunWriter,
    stopping: Callable[[], bool],
    make_trainer: Callable[[RunSpec, torch.device], Trainer],
) -> None:
    """Train until the run has its finished model, or save and raise `Stopped`."""
    label_texts(run_spec, run_writer, stopping, map_serially)
    on_gpu = run_spec.job.cluster.gpus != 0 and torch.cuda.is_available()
    trainer = make_trainer(run_spec, torch.device("cuda:0" if on_gpu else "cpu"))
    group = LocalGroup(run_writer, stopping)
    group.report(trainer.state.restore(group))
    trainer.join(group)
    try:
        trainer.run(group)
    except MembershipChanged:
        trainer.state.save(group)
        trainer.state.saver.wait()
        group.publish()
        raise Stopped from None
