"""Train transformers on Ray from one YAML file. Preemption changes the clock, not the model."""

import importlib
from typing import TYPE_CHECKING, Any

from raytrain.errors import ExportError, InputError, RaytrainError, Stopped, StorageError, TrainingError

if TYPE_CHECKING:
    from raytrain.api import check, doctor, index, load, run, serve, status, tune
    from raytrain.config.job import Job
    from raytrain.config.section import Section
    from raytrain.data.records import BadRow, Column, Encoded, Record
    from raytrain.inference.model import Evaluation, Model
    from raytrain.pipeline.checking import Check
    from raytrain.pipeline.doctor import Diagnosis
    from raytrain.pipeline.indexing import Index
    from raytrain.pipeline.results import Result
    from raytrain.report.comparing import Cell, Comparison, compare
    from raytrain.report.page import write_report
    from raytrain.sweep.record import SweepStatus
    from raytrain.sweep.results import SweepResult, Winner
    from raytrain.tasks.base import Scores, Task
    from raytrain.tasks.batch import Batch
    from raytrain.training.status import Status

__all__ = [
    "BadRow",
    "Batch",
    "Cell",
    "Check",
    "Column",
    "Comparison",
    "Diagnosis",
    "Encoded",
    "Evaluation",
    "ExportError",
    "Index",
    "InputError",
    "Job",
    "Model",
    "RaytrainError",
    "Record",
    "Result",
    "Scores",
    "Section",
    "Status",
    "Stopped",
    "StorageError",
    "SweepResult",
    "SweepStatus",
    "Task",
    "TrainingError",
    "Winner",
    "check",
    "compare",
    "doctor",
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
    **dict.fromkeys(("check", "doctor", "index", "load", "run", "serve", "status", "tune"), "api"),
    "Job": "config.job",
    "Section": "config.section",
    **dict.fromkeys(("BadRow", "Column", "Encoded", "Record"), "data.records"),
    **dict.fromkeys(("Evaluation", "Model"), "inference.model"),
    "Check": "pipeline.checking",
    "Diagnosis": "pipeline.doctor",
    "Index": "pipeline.indexing",
    "Result": "pipeline.results",
    **dict.fromkeys(("Cell", "Comparison", "compare"), "report.comparing"),
    "write_report": "report.page",
    "SweepStatus": "sweep.record",
    **dict.fromkeys(("SweepResult", "Winner"), "sweep.results"),
    **dict.fromkeys(("Scores", "Task"), "tasks.base"),
    "Batch": "tasks.batch",
    "Status": "training.status",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raytrain.{_HOMES[name]}"), name)
