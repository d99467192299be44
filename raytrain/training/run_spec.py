"""What a worker is told about its run."""

import math
from dataclasses import dataclass

from raytrain.config.job import Job
from raytrain.data.prepared import Prepared
from raytrain.data.samplers import MixtureSampler, ShuffleSampler
from raytrain.distillation.teacher_spec import Teacher
from raytrain.storage import Location


@dataclass(frozen=True)
class RunSpec:
    """A job with its defaults filled in, and where its model and data are. It is small enough to send to every node."""

    job: Job
    model: Location
    data: Prepared
    run: Location
    teacher: Teacher | None = None


def sampler_of(job: Job, data: Prepared) -> ShuffleSampler | MixtureSampler:
    """Return the sampler of the training examples. With phases, its epoch is about as long as the first phase's."""
    examples = data.summary.splits["train"].examples
    batch_size = job.train.batch_size
    if data.summary.mixture:
        weights = [source.weight for source in job.data.mix.values()]
        return MixtureSampler(data.summary.mixture, weights, batch_size, job.train.seed)
    if job.train.phases:
        first = job.train.phases[0]
        examples = examples * (job.data.max_length or 1) // (first.max_length or 1)
        batch_size = first.batch_size or 1
    return ShuffleSampler(examples, batch_size, job.train.seed)


def total_steps(job: Job, data: Prepared) -> int:
    return job.train.steps or math.ceil(round((job.train.epochs or 0) * sampler_of(job, data).steps_per_epoch, 6))
