"""Train transformers on Ray from one YAML file. Preemption changes the clock, not the model."""

import importlib
from typing import TYPE_CHECKING, Any

from raytrain.errors import ExportError, InputError, RaytrainError, Stopped, StorageError, TrainingError

if TYPE_CHECKING:
    from raytrain.api import check, index, load, run, serve, status, tune
    from raytrain.config.job import Job
    from raytrain.inference.model import Evaluation, Model
    from raytrain.pipeline.checking import Check
    from raytrain.pipeline.results import Result
    from raytrain.report.comparing import Comparison, compare
    from raytrain.report.page import write_report
    from raytrain.sweep.results import SweepResult
    from raytrain.tasks.base import Task
    from raytrain.training.status import Status

__all__ = [
    "Check",
    "Comparison",
    "Evaluation",
    "ExportError",
    "InputError",
    "Job",
    "Model",
    "RaytrainError",
    "Result",
    "Status",
    "Stopped",
    "StorageError",
    "SweepResult",
    "Task",
    "TrainingError",
    "check",
    "compare",
    "index",
    "load",
    "run",
    "serve",
    "status",
    "tune",
    "write_report",
]

# Imported on first use: most of them bring torch, which takes seconds.
_HOMES = {
    **dict.fromkeys(("check", "index", "load", "run", "serve", "status", "tune"), "api"),
    **dict.fromkeys(("Comparison", "compare"), "report.comparing"),
    **dict.fromkeys(("Evaluation", "Model"), "inference.model"),
    "Check": "pipeline.checking",
    "Job": "config.job",
    "Result": "pipeline.results",
    "Status": "training.status",
    "SweepResult": "sweep.results",
    "Task": "tasks.base",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raytrain.{_HOMES[name]}"), name)
