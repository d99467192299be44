"""The keys that a job may leave to its plan. A run that has begun keeps the values that it began with."""

import math
from typing import Any

from raytrain.config.job import Job
from raytrain.pipeline import identity
from raytrain.storage import Location

EPOCHS = 3
MICRO_BATCHES = 4

# Tokens x layers x width in one forward pass. In float32 that is about 5 GB of activations.
_ACTIVATION_CELLS = 80_000_000


def micro_batch_for(job: Job, batch_size: int, max_length: int, config: Any) -> int:
    """Never a function of the cluster, since it decides which examples share a dropout seed."""
    cells = max_length * getattr(config, "num_hidden_layers", 12) * getattr(config, "hidden_size", 768)
    fits = 1 << max(_ACTIVATION_CELLS // cells, 1).bit_length() - 1
    return min(math.ceil(batch_size / MICRO_BATCHES), fits)


def left_open(job: Job) -> list[str]:
    """The keys that the plan will settle."""
    keys = [f"train.{key}" for key in ("micro_batch", "eval_every", "metric") if getattr(job.train, key) is None]
    if not (job.train.epochs or job.train.steps):
        keys.append("train.epochs")
    if job.data.max_length is None:
        keys.append("data.max_length")
    return keys


def as_settled_in(run: Location, job: Job) -> Job:
    """The job with the values that the run in this folder was given for the keys that both left open."""
    if not job.trains or (stored := identity.stored_run(run)) is None:
        return job
    before, inputs = stored
    if before.task != job.task:
        return job  # it will be refused, and should not be blamed for a value that it never had
    # The first release did not note which keys were open. Only this default has changed since.
    keys = set(left_open(job)) & set(inputs.get(identity.DEFAULTS, ["train.micro_batch"]))
    if before.model != job.model:
        keys.discard("data.max_length")  # another model may not read that many
    for section, _, name in (key.partition(".") for key in keys):
        job = job.with_values(section, **{name: getattr(getattr(before, section), name)})
    if "train.micro_batch" in keys and len(job.train.phases) == len(before.train.phases):
        phases = (
            phase.model_copy(update={"micro_batch": phase.micro_batch or then.micro_batch})
            for phase, then in zip(job.train.phases, before.train.phases, strict=True)
        )
        job = job.with_values("train", phases=tuple(phases))
    return job
