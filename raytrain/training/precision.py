"""What `train.precision: auto` comes to on a GPU. It is one choice for the whole run, whatever cards join later."""

import torch

from raytrain.config.job import Job
from raytrain.storage import Location
from raytrain.training.device import compute_dtype

PRECISION = "precision.txt"

_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def with_settled_precision(job: Job, run: Location, device: torch.device) -> Job:
    """Return the job with the run's precision in place of `auto`.

    The first worker to load stores what suits its card, and the others follow it, after a resume too.
    """
    if job.train.precision != "auto" or device.type != "cuda":
        return job
    file = run / PRECISION
    own = _NAMES[compute_dtype(job.train, device)]
    if not file.create(own.encode()) and _stored(file) is None:  # a power cut can leave it empty
        file.write(own.encode())
    return job.with_values("train", precision=_stored(file))


def _stored(file: Location) -> str | None:
    content = file.read()
    return next((name for name in _NAMES.values() if content == name.encode()), None)
