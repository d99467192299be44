"""The keys that a job may leave to its plan. A run that has begun keeps the values that it began with."""

import math

import torch

from raytrain.config.job import Cluster, Job
from raytrain.pipeline.stored_run import DEFAULTS, read_record_unless_damaged
from raytrain.process import cluster_address
from raytrain.storage import Location
from raytrain.tasks.core.loading import ModelSpec

EPOCHS = 3

_MICRO_BATCHES = 4
_MICRO_BATCHES_ON_GPUS = 8
_ACTIVATION_BYTES = 5e9
_BYTES_IN_A_CELL = 62.5
"""The bytes of float32 activations for each token, layer and unit of width."""
_BUSY_CELLS = 2048 * 768
"""Tokens times width in a pass. With fewer, a GPU spends most of its time waiting for kernels to be launched."""


def micro_batch_for(job: Job, model_spec: ModelSpec, batch_size: int, max_length: int, usual_length: int) -> int:
    """Return the default micro-batch.

    It decides which examples share a dropout seed, so it never depends on the number of workers.
    """
    cluster = job.cluster
    width = getattr(model_spec.config, "hidden_size", 768)
    on_gpus = is_meant_for_gpus(cluster)
    size = math.ceil(batch_size / _MICRO_BATCHES)
    if on_gpus:
        size = max(math.ceil(batch_size / _MICRO_BATCHES_ON_GPUS), _BUSY_CELLS // (usual_length * width))
    # The workers of a replica come and go together, so each should have as many passes as the others.
    passes = math.ceil(math.ceil(batch_size / size) / cluster.replica) * cluster.replica
    return min(math.ceil(batch_size / passes), _most_that_fit(job, model_spec, max_length * width, on_gpus))


def is_meant_for_gpus(cluster: Cluster) -> bool:
    """Return whether to choose a micro-batch for GPUs.

    A plan is made before any cluster is joined, so `auto` counts only on a machine with a single card. With several
    cards, fewer passes in a step could leave some of them idle.
    """
    if cluster.gpus == "auto" and cluster.backend != "nccl":
        return not cluster_address() and torch.cuda.device_count() == 1
    return bool(cluster.gpus)


def _most_that_fit(job: Job, model_spec: ModelSpec, cells_in_a_layer: int, on_gpus: bool) -> int:
    """Return the largest power of two of examples whose activations fit in memory."""
    room = _ACTIVATION_BYTES
    needed = cells_in_a_layer * getattr(model_spec.config, "num_hidden_layers", 12) * _BYTES_IN_A_CELL
    if job.train.is_in_16_bits(on_gpus):
        needed /= 2
    if on_gpus:
        room = min(max(room, 1.25 * model_spec.parameters), 4 * room)  # only a large card holds a large model
    examples = max(int(room // needed), 1)
    return 2 ** (examples.bit_length() - 1)


def left_open(job: Job) -> list[str]:
    """Return the keys that the job leaves for its plan to settle."""
    keys = [f"train.{key}" for key in ("micro_batch", "eval_every", "metric") if getattr(job.train, key) is None]
    if not (job.train.epochs or job.train.steps):
        keys.append("train.epochs")
    if job.data.max_length is None:
        keys.append("data.max_length")
    return keys


def as_settled_in(run: Location, job: Job) -> Job:
    """Return the job with the values that the run in this folder was given for the keys that both left open."""
    record = read_record_unless_damaged(run) if job.trains else None
    if record is None:
        return job
    before, inputs = record
    if before.task != job.task:
        return job  # it will be refused, and should not be blamed for a value that it never had
    # The first release did not note which keys were open. Only this default has changed since.
    keys = set(left_open(job)) & set(inputs.get(DEFAULTS, ["train.micro_batch"]))
    if before.model != job.model:
        keys.discard("data.max_length")  # another model may not read that many
    for key in keys:
        section, name = key.split(".")
        job = job.with_values(section, **{name: getattr(getattr(before, section), name)})
    if "train.micro_batch" in keys and len(job.train.phases) == len(before.train.phases):
        phases = (
            phase.model_copy(update={"micro_batch": phase.micro_batch or then.micro_batch})
            for phase, then in zip(job.train.phases, before.train.phases, strict=True)
        )
        job = job.with_values("train", phases=tuple(phases))
    return job
