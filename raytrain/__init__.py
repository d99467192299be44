"""Train transformers on Ray from one YAML file. Preemption changes the clock, not the model."""

import importlib
from typing import TYPE_CHECKING, Any

from raytrain.errors import ExportError, InputError, RaytrainError, Stopped, StorageError, TrainingError

if TYPE_CHECKING:
    from raytrain.api import (
        check,
        doctor,
        index,
        link,
        list_runs,
        load,
        logs,
        result_grid,
        resume,
        run,
        serve,
        set_priority,
        status,
        stop,
        submit,
        tune,
        usage,
    )
    from raytrain.auditing.audit import audit
    from raytrain.auditing.findings import Audit
    from raytrain.commands.check import Check
    from raytrain.commands.doctor import Diagnosis
    from raytrain.commands.index import Index
    from raytrain.commands.promote import promote, rollback, versions
    from raytrain.config.job import Job
    from raytrain.config.section import Section
    from raytrain.data.records import BadRow, Column, Encoded, Record
    from raytrain.inference.model import Evaluation, Model
    from raytrain.labelling.suggest import Suggestions, suggest
    from raytrain.models.versions import Version
    from raytrain.report.comparison import Cell, Comparison, compare
    from raytrain.report.page import write_report
    from raytrain.runs.callbacks import Callback
    from raytrain.runs.events import Event, StepMetrics
    from raytrain.runs.result import Result
    from raytrain.runs.status import Status
    from raytrain.service.listing import ListedRun
    from raytrain.service.submit import Submitted
    from raytrain.service.usage import OwnerUsage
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
    "Audit",
    "BadRow",
    "Batch",
    "Callback",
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
    "Event",
    "ExportError",
    "FisherLikelihoods",
    "Index",
    "InputError",
    "Job",
    "ListedRun",
    "Model",
    "ModelFiles",
    "OpenAIRoutes",
    "Optimizer",
    "OptionsFromData",
    "OwnerUsage",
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
    "StepMetrics",
    "Stopped",
    "StorageError",
    "Submitted",
    "Suggestions",
    "SweepResult",
    "SweepStatus",
    "Task",
    "TaskProperties",
    "TrainingError",
    "Version",
    "Winner",
    "audit",
    "check",
    "compare",
    "doctor",
    "index",
    "link",
    "list_runs",
    "load",
    "logs",
    "promote",
    "result_grid",
    "resume",
    "rollback",
    "run",
    "serve",
    "set_priority",
    "status",
    "stop",
    "submit",
    "suggest",
    "tune",
    "usage",
    "versions",
    "write_report",
]

# These are imported on first use, because most of them bring in torch, which takes seconds.
_NAMES_BY_MODULE = {
    "api": (
        "check",
        "doctor",
        "index",
        "link",
        "load",
        "result_grid",
        "run",
        "serve",
        "status",
        "tune",
        "list_runs",
        "logs",
        "resume",
        "set_priority",
        "stop",
        "submit",
        "usage",
    ),
    "auditing.audit": ("audit",),
    "auditing.findings": ("Audit",),
    "commands.check": ("Check",),
    "commands.doctor": ("Diagnosis",),
    "commands.index": ("Index",),
    "commands.promote": ("promote", "rollback", "versions"),
    "config.job": ("Job",),
    "config.section": ("Section",),
    "data.records": ("BadRow", "Column", "Encoded", "Record"),
    "inference.model": ("Evaluation", "Model"),
    "labelling.suggest": ("Suggestions", "suggest"),
    "models.versions": ("Version",),
    "report.comparison": ("Cell", "Comparison", "compare"),
    "report.page": ("write_report",),
    "runs.callbacks": ("Callback",),
    "runs.events": ("Event", "StepMetrics"),
    "runs.result": ("Result",),
    "runs.status": ("Status",),
    "service.listing": ("ListedRun",),
    "service.submit": ("Submitted",),
    "service.usage": ("OwnerUsage",),
    "sweep.results": ("SweepResult", "Winner"),
    "sweep.state": ("SweepStatus",),
    "tasks.core.batch": ("Batch",),
    "tasks.core.capabilities": (
        "CorpusTask",
        "CustomArchitecture",
        "CustomReplies",
        "FisherLikelihoods",
        "ModelFiles",
        "OpenAIRoutes",
        "OptionsFromData",
        "PacksExamples",
        "ReportsConfusions",
        "SampleRecord",
        "SettlesOutcomes",
    ),
    "tasks.core.distillation": ("DistillableTask",),
    "tasks.core.task": ("Scores", "Task", "TaskProperties"),
    "training.optim.base": ("Optimizer",),
}


def __getattr__(name: str) -> Any:
    if name == "list":  # it is not in `__all__`, or `import *` would hide the built-in
        name = "list_runs"
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"raytrain.{module}"), name)
    raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
