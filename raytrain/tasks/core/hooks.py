"""Warnings for a user's task whose methods would have no effect."""

from raytrain.tasks.core.task import Task, is_overridden


def unused_hooks(task: Task, distilling: bool) -> list[str]:
    name, own = type(task).__name__, [each for each in ("logits", "row_losses") if is_overridden(task, each)]
    warnings = []
    built_in = [cls for cls in type(task).__mro__ if cls is not Task and cls.__module__.startswith("raytrain.")]
    if own and not is_overridden(task, "loss") and not any("logits" in vars(cls) for cls in built_in):
        warnings.append(f"{name}.{own[0]} is never called, since this task's loss is not one of logits in rows.")
    elif own and task.rules == 1:
        warnings.append(
            f"Under data.rules: 1, {name}.logits does not change predictions, and a task that predicts tokens "
            f"trains without {name}.row_losses."
        )
    if distilling and is_overridden(task, "loss") and task.learns_from_rows:
        warnings.append(f"A student learns through `logits` and `row_losses`, so {name}.loss is never called.")
    return warnings
