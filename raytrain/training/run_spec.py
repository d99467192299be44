"""What a worker is told about its run."""

import math
from dataclasses import dataclass

from raytrain.config.job import Job
from raytrain.data.prepared import Prepared
from raytrain.data.samplers import ShuffleSampler
from raytrain.storage import Location


@dataclass(frozen=True)
class Teacher:
    model: Location
    weights: str
    """Their hash."""
    columns: list[int]
    """For each of its outputs, the student's that it teaches, or -1. Empty for a language model."""
    labelled: Location | None
    """Where the training examples go once it has labelled them. None if it is asked at each step."""


@dataclass(frozen=True)
class RunSpec:
    """A job with its defaults filled in, and where its model and data wait. Small enough to send to every node."""

    job: Job
    model: Location
    data: Prepared
    run: Location
    teacher: Teacher | None = None


def sampler_of(job: Job, data: Prepared) -> ShuffleSampler:
    """With phases, it has an epoch of about as many steps as the first one's."""
    examples, batch_size = data.summary.splits["train"].examples, job.train.batch_size
    for first in job.train.phases[:1]:
        examples, batch_size = examples * (job.data.max_length or 1) // (first.max_length or 1), first.batch_size or 1
    return ShuffleSampler(examples, batch_size, job.train.seed)


def total_steps(job: Job, data: Prepared) -> int:
    return job.train.steps or math.ceil(round((job.train.epochs or 0) * sampler_of(job, data).steps_per_epoch, 6))
