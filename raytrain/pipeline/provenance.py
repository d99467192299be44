"""The record of where a model came from: its parents, its data, its job and the versions of the libraries."""

import importlib.metadata
import platform
from typing import Any

from raytrain.config.job import Job
from raytrain.training.run_spec import RunSpec

_LIBRARIES = ("raytrain", "torch", "transformers", "tokenizers", "ray", "deepspeed", "onnxruntime")


def provenance_of(job: Job, run_spec: RunSpec, inputs: dict[str, Any]) -> dict[str, Any]:
    parents: dict[str, Any] = {"model": {"source": job.model, "weights": inputs["weights"]}}
    if job.distill and (teacher := run_spec.teacher):
        parents["teacher"] = {"source": job.distill.teacher, "weights": teacher.weights, "columns": teacher.columns}
    if job.merge:
        parents = {
            "models": [{"source": name} | each for name, each in zip(job.merge.models, inputs["merged"], strict=True)]
        }
    return {
        "parents": parents,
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
