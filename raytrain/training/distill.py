"""What a teacher changes in a run: the objective, the training examples, and a labelling pass before the first step."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing

import torch

from raytrain.config.job import Job
from raytrain.data.executor import Executor
from raytrain.data.records import Encoded, Example
from raytrain.data.shards import Shards
from raytrain.distillation.labelling import (
    Label,
    Labeller,
    by_a_teacher,
    by_the_reference,
    chunks_by_block,
    missing_blocks,
    open_labelled,
)
from raytrain.distillation.teacher_spec import Teacher
from raytrain.errors import Stopped
from raytrain.inference.saved_model import SavedModel
from raytrain.kernels.sequences import allow_sequences
from raytrain.models.frozen import PRECISIONS, round_frozen_matrices
from raytrain.models.mapped import run_from_files
from raytrain.runs.events import Labelled
from raytrain.runs.writer import RunWriter
from raytrain.tasks.core.capabilities import ScoredByReference
from raytrain.tasks.core.distillation import distillation_for
from raytrain.tasks.core.loading import build_model, open_task
from raytrain.tasks.core.task import Objective, Task
from raytrain.training.device import (
    compact_if_asked,
    compute_dtype,
    place_model,
    set_up_process,
    speed_up_on_cpu,
    tune_passes,
)
from raytrain.training.precision import with_settled_precision
from raytrain.training.run_spec import RunSpec


def objective_of(run_spec: RunSpec, task: Task) -> Objective:
    """Return what the run minimises: the task's own loss, or its distillation loss if the run has a teacher."""
    teacher, settings = run_spec.teacher, run_spec.job.distill
    if teacher is None or settings is None:
        return task
    if teacher.labelled:
        return distillation_for(task, settings)
    module = SavedModel.open(teacher.model.fetch(), settings.teacher).torch_module("cpu").requires_grad_(False)
    job = run_spec.job
    if not job.train.zero:  # ZeRO has no autocast
        round_frozen_matrices(module, PRECISIONS.get(job.train.precision, torch.float32))
    tune_passes(module, _device_of(job))
    return distillation_for(task, settings).learning_from(teacher.columns, module)


def training_examples(run_spec: RunSpec, data: dict[str, Shards]) -> Shards | None:
    """Return the examples to train on, with the teacher's labels if it stored any. A corpus has none."""
    if run_spec.teacher is None or run_spec.teacher.labelled is None:
        return data.get("train")
    return open_labelled(run_spec.teacher.labelled, len(chunks_by_block(data["train"].chunks)))


def label_texts(run_spec: RunSpec, run_writer: RunWriter, stopping: Callable[[], bool], executor: Executor) -> None:
    """Have the teacher label the training examples, if the run has one that does.

    A block that is in storage is never labelled again, by this run or by another with the same teacher and data.
    """
    if run_spec.teacher is None or run_spec.teacher.labelled is None:
        return
    total = len(chunks_by_block(sum(shard.chunks for shard in run_spec.data.summary.splits["train"].shards)))
    left = missing_blocks(run_spec.teacher.labelled, total)
    if not left:
        return
    done = total - len(left)
    run_writer.update("labelling", 0, f"{done} of {total} blocks")
    with closing(executor(lambda: _open_labeller(run_spec), left)) as blocks:
        for block in blocks:
            if block is not None:
                done += 1
            run_writer.update("labelling", 0, f"{done} of {total} blocks")
            if stopping():
                raise Stopped
    run_writer.record(Labelled(blocks=len(left), reused=total - len(left)))


def _open_labeller(run_spec: RunSpec) -> Labeller:
    job, teacher = run_spec.job, run_spec.teacher
    assert teacher and teacher.labelled
    device = _device_of(job)
    set_up_process(job, device)
    student = open_task(job, run_spec.model.fetch()).with_labels(run_spec.data.summary.label_counts)
    label = _teachers_labels(job, teacher, student, device) if job.distill else _references(run_spec, student, device)
    return Labeller(label, run_spec.data.open()["train"], teacher.labelled)


def _teachers_labels(job: Job, teacher: Teacher, student: Task, device: torch.device) -> Label:
    assert job.distill
    saved = SavedModel.open(teacher.model.fetch(), job.distill.teacher)
    if saved.other_members:
        module = saved.module(str(device))
    else:
        module = saved.torch_module(device)
        speed_up_on_cpu(module)
    objective = distillation_for(student, job.distill).learning_from(teacher.columns)
    return functools.partial(by_a_teacher, saved, module, objective)


def _references(run_spec: RunSpec, task: Task, device: torch.device) -> Label:
    """The reference is the model of step 0, rounded as it will be in training. A sharded one is read layer by layer."""
    assert isinstance(task, ScoredByReference)
    job = with_settled_precision(run_spec.job, run_spec.run, device)
    model = build_model(job, task, run_spec.model.fetch()).eval()
    dtype = compute_dtype(job.train, device)
    if job.train.shard:
        run_from_files(model, device, dtype)
    else:
        compact_if_asked(model, job, device)
        place_model(model, job.train, device)
    allow_sequences(model)

    def label(items: list[Encoded]) -> Iterator[Example]:
        with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return by_the_reference(task, model, items)

    return label


def _device_of(job: Job) -> torch.device:
    return torch.device("cuda:0" if job.cluster.gpus and torch.cuda.is_available() else "cpu")
