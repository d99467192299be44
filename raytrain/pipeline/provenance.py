"""The record of where a model came from: its parents, its data, its job and the versions of the libraries."""

import importlib.metadata
import platform
from typing import Any

from raytrain.config.job import Job
from raytrain.pipeline.stages.base import stage_for
from raytrain.pipeline.stored_run import Inputs
from raytrain.training.run_spec import RunSpec

_LIBRARIES = ("raytrain", "torch", "transformers", "tokenizers", "ray", "deepspeed", "onnxruntime")


def provenance_of(job: Job, run_spec: RunSpec, inputs: Inputs) -> dict[str, Any]:
    """Return the content of `provenance.json`, which `result.json` also holds."""
    return {
        "parents": stage_for(job).parents(run_spec, inputs),
        "inputs": inputs,
        "files": run_spec.data.files,
        "job": job.model_dump(mode="json"),
        "versions": _library_versions(),
    }


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        for installed in importlib.metadata.distributions(name=name):
            versions.setdefault(name, installed.version)
    return versions
