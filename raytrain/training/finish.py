"""What follows the last step: scoring the final weights, writing the model and reporting the result."""

from raytrain.runs.events import OutputReady
from raytrain.runs.result import RunSummary
from raytrain.tasks.core.task import Scores, Task
from raytrain.training.evaluation import Evaluator
from raytrain.training.final_model import leave_outcomes, reported, save_final_model
from raytrain.training.group import GroupMember
from raytrain.training.integrity import Integrity
from raytrain.training.run_spec import RunSpec, total_steps
from raytrain.training.state import State


def finish_run(
    run_spec: RunSpec, task: Task, state: State, evaluator: Evaluator, integrity: Integrity, group: GroupMember
) -> None:
    """Finish with the best weights under `train.keep_best`, and otherwise with the last. Every worker calls this."""
    progress = state.progress
    step = progress.step
    if run_spec.job.train.keep_best and progress.best_step:
        step = progress.best_step
    scores = {"dev": Scores(**progress.dev)} if progress.dev else {}
    with state.final_weights(group, best=step < progress.step) as weights:
        outcomes = {split: evaluator.outcomes(split, step, group) for split in evaluator.held_out_splits}
        task = evaluator.task_at(step, group)
        if "test" in outcomes:
            scores["test"] = task.score(outcomes["test"])
        if state.engine.has_replicas(group):
            integrity.compare_states(group, weights.values())
        whole = state.put_together(weights, group)

        def write_the_model() -> str:
            folder = save_final_model(run_spec, task, whole, step, scores)
            leave_outcomes(run_spec, folder, task, outcomes)
            state.saver.wait()
            return folder

        folder = group.from_rank_zero(write_the_model)
    summary = RunSummary(
        steps=progress.step,
        best_step=step,
        stopped_early=progress.step < total_steps(run_spec.job, run_spec.data),
        steps_skipped=progress.skipped,
        scores=reported(scores, outcomes, task),
    )
    group.report(OutputReady(step=progress.step, draft=folder, summary=summary))
