"""Train transformers on Ray from one YAML file. Preemption changes the clock, not the model."""

import importlib
from typing import TYPE_CHECKING, Any

from raytrain.errors import ExportError, InputError, RaytrainError, Stopped, StorageError, TrainingError

if TYPE_CHECKING:
    from raytrain.api import check, doctor, index, load, result_grid, run, serve, status, tune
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
    from raytrain.tasks.core.capabilities import (
        CorpusTask,
        CustomArchitecture,
        CustomReplies,
        FisherLikelihoods,
        ModelFiles,
        OpenAIRoutes,
        OptionsFromData,
        PacksExamples,
        ReportsConfusions,
        SampleRecord,
        SettlesOutcomes,
    )
    from raytrain.tasks.core.distillation import DistillableTask
    from raytrain.tasks.core.task import Scores, Task, TaskProperties
    from raytrain.training.optim.base import Optimizer

__all__ = [
    "BadRow",
    "Batch",
    "Cell",
    "Check",
    "Column",
    "Comparison",
    "CorpusTask",
    "CustomArchitecture",
    "CustomReplies",
    "Diagnosis",
    "DistillableTask",
    "Encoded",
    "Evaluation",
    "ExportError",
    "FisherLikelihoods",
    "Index",
    "InputError",
    "Job",
    "Model",
    "ModelFiles",
    "OpenAIRoutes",
    "Optimizer",
    "OptionsFromData",
    "PacksExamples",
    "RaytrainError",
    "Record",
    "ReportsConfusions",
    "Result",
    "SampleRecord",
    "Scores",
    "Section",
    "SettlesOutcomes",
    "Status",
    "Stopped",
    "StorageError",
    "SweepResult",
    "SweepStatus",
    "Task",
    "TaskProperties",
    "TrainingError",
    "Winner",
    "check",
    "compare",
    "doctor",
    "index",
    "load",
    "result_grid",
    "run",
    "serve",
    "status",
    "tune",
    "write_report",
]

# Imported on first use: most of them bring torch, which takes seconds.
_HOMES = {
    **dict.fromkeys(("check", "doctor", "index", "load", "result_grid", "run", "serve", "status", "tune"), "api"),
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
    **dict.fromkeys(("Scores", "Task", "TaskProperties"), "tasks.core.task"),
    **dict.fromkeys(("CorpusTask", "CustomArchitecture", "CustomReplies", "ModelFiles"), "tasks.core.capabilities"),
    **dict.fromkeys(("FisherLikelihoods", "OpenAIRoutes", "OptionsFromData"), "tasks.core.capabilities"),
    **dict.fromkeys(("PacksExamples", "ReportsConfusions", "SampleRecord"), "tasks.core.capabilities"),
    "SettlesOutcomes": "tasks.core.capabilities",
    "DistillableTask": "tasks.core.distillation",
    "Batch": "tasks.core.batch",
    "Status": "runs.status",
    "Optimizer": "training.optim.base",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raytrain.{_HOMES[name]}"), name)
