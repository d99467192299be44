"""Warnings for a user's task whose members would have no effect."""

from raytrain.tasks.core import capabilities
from raytrain.tasks.core.distillation import DistillableTask
from raytrain.tasks.core.generation import Generation
from raytrain.tasks.core.overrides import has_built_in_logits, is_overridden
from raytrain.tasks.core.task import Task

_MEMBERS_OF_CAPABILITIES: dict[type, tuple[str, ...]] = {
    capabilities.OptionsFromData: ("settled_options",),
    capabilities.CustomArchitecture: ("architecture",),
    capabilities.ModelFiles: ("implied_options", "save", "in_folder"),
    capabilities.SampleRecord: ("sample",),
    capabilities.SettlesOutcomes: ("settle",),
    capabilities.ReportsConfusions: ("confusions",),
    capabilities.FisherLikelihoods: ("likelihoods",),
    capabilities.CustomReplies: ("Parameters", "reply"),
    capabilities.OpenAIRoutes: ("for_route",),
    DistillableTask: ("blank_answer", "distillation", "soft_losses", "rows_in", "rows_of"),
}
_PROPERTIES = ("scoring", "uses_pooler")


def unused_hooks(task: Task, distilling: bool) -> list[str]:
    """Return a warning for each member of a user's task that raytrain would pass over."""
    return _unused_loss_methods(task, distilling) + _undeclared_members(task)


def _unused_loss_methods(task: Task, distilling: bool) -> list[str]:
    name = type(task).__name__
    own = [method for method in ("logits", "row_losses") if is_overridden(task, method)]
    warnings = []
    if own and not is_overridden(task, "loss") and not has_built_in_logits(task):
        warnings.append(f"{name}.{own[0]} is never called, since this task's loss is not one of logits in rows.")
    elif own and task.data_rules == 1:
        warnings.append(
            f"Under data.rules: 1, {name}.logits does not change predictions, and a task that predicts tokens "
            f"trains without {name}.row_losses."
        )
    if distilling and is_overridden(task, "loss") and not isinstance(task, Generation):
        warnings.append(f"A student learns through `logits` and `row_losses`, so {name}.loss is never called.")
    return warnings


def _undeclared_members(task: Task) -> list[str]:
    name = type(task).__name__
    warnings = []
    for capability, members in _MEMBERS_OF_CAPABILITIES.items():
        own = [member for member in members if is_overridden(task, member)]
        if own and not isinstance(task, capability):
            warnings.append(f"raytrain uses {name}.{own[0]} only if {name} subclasses raytrain.{capability.__name__}.")
    for member in _PROPERTIES:
        if is_overridden(task, member):
            warnings.append(f"{name}.{member} has no effect. Set `properties` to a raytrain.TaskProperties with it.")
    return warnings
