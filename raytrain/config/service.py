"""Every setting of a service: the options of `raytrain serve`, and the `args` of a Ray Serve config."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator

from raytrain.config.job import as_bounds
from raytrain.config.section import Section
from raytrain.config.validation import validate

TOKEN_VARIABLE = "RAYTRAIN_SERVE_TOKEN"


class Service(Section):
    """The models to serve, where to listen, and the limits on requests."""

    models: dict[str, str] = Field(min_length=1)
    """For each name, a model folder, a run folder, an s3:// path or a hub name."""
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    replicas: tuple[int, int] = (1, 1)
    """A number, or [min, max]. Each replica holds every model."""
    cpus: float = Field(default=1, ge=0)
    """CPUs that each replica reserves."""
    gpus: float | None = Field(default=None, ge=0, le=1)
    """GPUs for each replica. By default 1 if the cluster has a GPU, or a share of this machine's."""
    threads: PositiveInt | None = None
    max_body: PositiveInt = 1 << 20
    """The most bytes in a request."""
    max_inputs: PositiveInt = 256
    """The most texts in a request."""
    max_queue: PositiveInt = 256
    """The most requests that a replica holds at once."""
    max_written: PositiveInt = 1 << 17
    """The limit on a request's inputs, times its beams, times its new tokens."""
    cache_megabytes: PositiveInt = 4096
    """The room in each replica for the keys and values of texts that are written a token at a time."""
    upload_timeout: float = Field(default=30, gt=0)
    """Seconds in which a request's body must arrive."""
    long_texts: Literal["cut", "refuse"] = "cut"
    """What becomes of a text that is longer than its model reads."""
    watch: float = Field(default=5, ge=0)
    """Seconds between looks for a new version of each model; 0 for never."""

    @field_validator("replicas", mode="before")
    @classmethod
    def _number_or_range(cls, value: Any) -> Any:
        return as_bounds(value)

    @field_validator("models")
    @classmethod
    def _names_fit_a_url(cls, models: dict[str, str]) -> dict[str, str]:
        for name, source in models.items():
            if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
                raise ValueError(f"{name!r:.70} is not a name: use up to 64 ASCII letters, digits and _.-")
            if not source:
                raise ValueError(f"{name} has no model")
        return models


def service_from(keys: Mapping[str, Any]) -> Service:
    """Validate a service's keys. Local paths become absolute, since a replica has its own working folder and home."""
    service = validate(Service, dict(keys), "The service")

    def anchored(source: str) -> str:
        is_path = source.startswith((".", "~")) or Path(source).is_dir()
        return str(Path(source).expanduser().absolute()) if is_path else source

    return service.model_copy(update={"models": {name: anchored(each) for name, each in service.models.items()}})
