"""Train transformers on Ray from one YAML file. Preemption changes the clock, not the model."""

import importlib
from typing import TYPE_CHECKING, Any

from raytrain.errors import ExportError, InputError, RaytrainError, Stopped, StorageError, TrainingError

if TYPE_CHECKING:
    from raytrain.api import check, doctor, index, load, run, serve, status, tune
    from raytrain.commands.check import Check
    from raytrain.commands.doctor import Diagnosis
    from raytrain.commands.index import Index
    from raytrain.config.job import Job
    from raytrain.config.section import Section
    from raytrain.data.records import BadRow, Column, Encoded, Record
    from raytrain.inference.model import Evaluation, Model
    from raytrain.report.comparison import Cell, Comparison, compare
    from raytrain.report.page import write_report
    from raytrain.runs.result import Result
    from raytrain.runs.status import Status
    from raytrain.sweep.results import SweepResult, Winner
    from raytrain.sweep.state import SweepStatus
    from raytrain.tasks.core.batch import Batch
    from raytrain.tasks.core.task import Scores, Task
    from raytrain.training.optim.base import Optimizer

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
    "Optimizer",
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
    "Check": "commands.check",
    "Diagnosis": "commands.doctor",
    "Index": "commands.index",
    "Result": "runs.result",
    **dict.fromkeys(("Cell", "Comparison", "compare"), "report.comparison"),
    "write_report": "report.page",
    "SweepStatus": "sweep.state",
    **dict.fromkeys(("SweepResult", "Winner"), "sweep.results"),
    **dict.fromkeys(("Scores", "Task"), "tasks.core.task"),
    "Batch": "tasks.core.batch",
    "Status": "runs.status",
    "Optimizer": "training.optim.base",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raytrain.{_HOMES[name]}"), name)
