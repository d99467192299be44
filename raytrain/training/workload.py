"""What a worker is told about its run."""

import math
from dataclasses import dataclass

from raytrain.config.job import Job
from raytrain.data.batches import Order
from raytrain.data.prepared import Prepared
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
class Workload:
    """A job with its defaults filled in, and where its model and data wait. Small enough to send to every node."""

    job: Job
    model: Location
    data: Prepared
    run: Location
    teacher: Teacher | None = None


def order_of(job: Job, data: Prepared) -> Order:
    return Order(data.summary.splits["train"].examples, job.train.batch_size, job.train.seed)


def total_steps(job: Job, data: Prepared) -> int:
    return job.train.steps or math.ceil(round((job.train.epochs or 0) * order_of(job, data).steps_per_epoch, 6))
