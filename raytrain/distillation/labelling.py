"""The teacher's part in a run: labelling the training texts once, block by block, or answering at every step."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from raytrain.config.job import Job
from raytrain.data.executor import Executor
from raytrain.data.labelled.shards import Shard, Shards, ShardWriter
from raytrain.data.records import Encoded, Example
from raytrain.errors import Stopped, TrainingError
from raytrain.inference.batching import outputs_for
from raytrain.inference.saved_model import SavedModel
from raytrain.models.frozen import PRECISIONS, round_frozen_matrices
from raytrain.models.spec import open_task
from raytrain.runs.events import Labelled
from raytrain.runs.writer import RunWriter
from raytrain.tasks.core.task import Objective, Task
from raytrain.training.device import set_up_process, speed_up_on_cpu, tune_passes
from raytrain.training.run_spec import RunSpec

_MOST_BLOCKS = 256
_LEAST_CHUNKS_IN_A_BLOCK = 8


def objective_of(run_spec: RunSpec, task: Task) -> Objective:
    teacher, settings = run_spec.teacher, run_spec.job.distill
    if teacher is None or settings is None:
        return task
    if teacher.labelled:
        return task.distillation(settings)
    module = SavedModel.open(teacher.model.fetch(), settings.teacher).torch_module("cpu").requires_grad_(False)
    job = run_spec.job
    if not job.train.zero:  # which has no autocast
        round_frozen_matrices(module, PRECISIONS.get(job.train.precision, torch.float32))
    tune_passes(module, _device_of(job))
    return task.distillation(settings).learning_from(teacher.columns, module)


def _device_of(job: Job) -> torch.device:
    return torch.device("cuda:0" if job.cluster.gpus and torch.cuda.is_available() else "cpu")


def training_examples(run_spec: RunSpec, data: dict[str, Shards]) -> Shards | None:
    """None for a corpus."""
    if run_spec.teacher is None or (labelled := run_spec.teacher.labelled) is None:
        return data.get("train")
    blocks = range(len(_blocks(data["train"].chunks)))
    shards = [Shard(**(labelled / f"{block}.json").read_json()) for block in blocks]
    return Shards(labelled.fetch(), shards)


def label_texts(run_spec: RunSpec, run_writer: RunWriter, stopping: Callable[[], bool], spread: Executor) -> None:
    """A block that is in storage is never done again, by this run or by another with the same teacher and data."""
    if run_spec.teacher is None or (labelled := run_spec.teacher.labelled) is None:
        return
    total = len(_blocks(sum(shard.chunks for shard in run_spec.data.summary.splits["train"].shards)))
    stored = set(labelled.files())
    left = [block for block in range(total) if f"{block}.json" not in stored]
    if not left:
        return
    done = total - len(left)
    run_writer.update("labelling", 0, f"{done} of {total} blocks")
    with closing(spread(lambda: _Labeller(run_spec), left)) as blocks:
        for block in blocks:
            done += block is not None
            run_writer.update("labelling", 0, f"{done} of {total} blocks")
            if stopping():
                raise Stopped
    run_writer.record(Labelled(blocks=len(left), reused=total - len(left)))


def _blocks(chunks: int) -> list[range]:
    size = max(_LEAST_CHUNKS_IN_A_BLOCK, math.ceil(chunks / _MOST_BLOCKS))
    return [range(start, min(start + size, chunks)) for start in range(0, chunks, size)]


class _Labeller:
    def __init__(self, run_spec: RunSpec) -> None:
        job, teacher = run_spec.job, run_spec.teacher
        assert job.distill and teacher and teacher.labelled
        device = _device_of(job)
        set_up_process(job, device)
        self._teacher = SavedModel.open(teacher.model.fetch(), job.distill.teacher)
        self._module = self._teacher.torch_module(device)
        speed_up_on_cpu(self._module)
        student = open_task(job, run_spec.model.fetch()).with_labels(run_spec.data.summary.label_counts)
        self._student = student.distillation(job.distill).learning_from(teacher.columns)
        self._train, self._target = run_spec.data.open()["train"], teacher.labelled

    def __call__(self, block: int) -> int:
        with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
            with closing(ShardWriter(Path(folder), str(block), most_bytes=math.inf)) as writer:
                for chunk in _blocks(self._train.chunks)[block]:
                    writer.add(list(self._labelled(self._train.chunk(chunk))))
            (shard,) = writer.shards
            (self._target / shard.file).upload(Path(folder, shard.file))
        (self._target / f"{block}.json").write_json(vars(shard))
        return block

    def _labelled(self, items: list[Encoded]) -> Iterator[Example]:
        task = self._teacher.task
        asked = task.encode([self._student.question(item.record) for item in items])
        for item, question, outputs in zip(items, asked, outputs_for(task, self._module, asked, 32), strict=True):
            lessons = self._student.lessons(item, task, question, outputs)
            for example, lesson in zip(item.examples, lessons, strict=True):
                if not np.isfinite(lesson).all():
                    raise TrainingError(f"The teacher {self._teacher.name} gives outputs that are not finite.")
                yield example | {"soft": lesson}
