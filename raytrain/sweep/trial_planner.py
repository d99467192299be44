"""Making a trial ready on the driver, which alone has to see the data and the models."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from raytrain.config.job import Job
from raytrain.config.stages import with_models
from raytrain.errors import InputError
from raytrain.models import hub
from raytrain.pipeline import defaults
from raytrain.pipeline import fingerprint as fingerprints
from raytrain.pipeline.multi_stage import plans_of
from raytrain.pipeline.plan import Plan, make_plan, plan_for
from raytrain.pipeline.stages.materialize import materialize
from raytrain.pipeline.stages.text_plan import TextPlan
from raytrain.runs.layout import JOB, RESULT
from raytrain.storage import Location
from raytrain.storage.location import digest
from raytrain.sweep.schedulers import rung_steps
from raytrain.sweep.state import TRIALS, Metric, Setting, SweepState, Trial
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.tasks.core import capabilities
from raytrain.training.run_spec import RunSpec

HALTS = ".halts"


@dataclass(frozen=True)
class TrialSpec:
    """A run for an actor to do: a trial, or an earlier stage that trials share."""

    run_spec: RunSpec
    inputs: dict[str, Any]
    halt: Location
    """The run saves and stops once there is a file here."""
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    raced: bool = False
    """Whether the driver may halt it on any evaluation."""

    @property
    def name(self) -> str:
        return self.run_spec.job.name


class TrialPlanner:
    def __init__(self, recipes: TrialJobs, record: SweepState, warn: Callable[[str], None]) -> None:
        self._recipes, self._record, self._warn = recipes, record, warn
        self._stages: dict[str, TrialSpec] = {}
        self._warned: set[str] = set()
        trials = recipes.folder / TRIALS
        self._stored_runs = [file.partition("/")[0] for file in trials.files() if file.endswith(f"/{JOB}")]
        self._commits = {
            model: commit
            for name in self._stored_runs
            for model, commit in fingerprints.commits_in(trials / name).items()
        }
        self._has_the_first_rules = any(fingerprints.has_the_first_rules(trials / name) for name in self._stored_runs)

    def _chain(self, variant: str, values: dict[str, Any], seed: int) -> list[Job]:
        """A sweep that the first release began gives its later trials the same rules, so that all can be ranked."""
        chain = self._recipes.chain(variant, values, seed)
        if not self._has_the_first_rules:
            return chain
        return [job.with_values("data", rules=job.data.rules or 1) for job in chain]

    def check(self) -> None:
        """Set each variant's goal. One option that cannot be planned fails only its own trials."""
        problems: dict[str, InputError] = {}
        planned = set()
        foreseen: dict[str, str | None] = {}  # not kept: a vocabulary that is yet to be learnt has a stand-in here
        for variant, values in self._recipes.probes():
            chain = self._chain(variant, values, self._recipes.sweep.seeds[0])
            if (ingredients := (variant, _ingredients(chain))) not in planned:
                planned.add(ingredients)
                try:
                    with self._with_the_same_models():
                        plans = [plan for plan, _ in plans_of(chain)]
                except InputError as error:
                    problems.setdefault(variant, error)
                else:
                    self._admit(variant, plans, foreseen)
        for variant, problem in problems.items():
            if variant not in self._record.goals:
                raise InputError(f"Variant {variant}: {problem}" if variant else str(problem))

    def refuse_changes(self) -> None:
        """A trial that has begun must still be what the files say. One is asked for each model, dataset and name."""
        asked, named = set(), [name for name, each in self._recipes.sweep.space.items() if each.has_names]
        for setting, trial in self._record.trials():
            if trial.status == "failed" or not (trial.step or trial.over):
                continue
            chain = self._chain(setting.variant, setting.values, trial.seed)
            kind = setting.variant, _ingredients(chain), *(setting.values[name] for name in named)
            if kind not in asked:
                asked.add(kind)
                order = self.next_for(setting, trial)
                if order.name != trial.name:
                    raise InputError(
                        f"An earlier stage of {trial.name} has changed, or its folder is gone. "
                        "Undo the change, or give the sweep another name (name=...)."
                    )
                fingerprints.refuse_another_job(order.run_spec.run, order.run_spec.job, order.inputs)

    def next_for(self, setting: Setting, trial: Trial) -> TrialSpec:
        """The first of the trial's stages that has yet to be done."""
        with self._with_the_same_models():
            return self._next_for(setting, trial)

    def _next_for(self, setting: Setting, trial: Trial) -> TrialSpec:
        *earlier, last = self._chain(setting.variant, setting.values, trial.seed)
        models: dict[str, str] = {}
        for job in earlier:
            order = self._shared(with_models(job, models))
            if not (order.run_spec.run / RESULT).is_file():
                return order
            models[str(job.stage)] = str(order.run_spec.run / job.output)
        plan = make_plan(with_models(last, models), run=self._recipes.folder / TRIALS / trial.name)
        scheduler = self._recipes.sweep.scheduler
        self._admit(setting.variant, [plan], self._record.scales)
        if scheduler and not last.train.eval_every:
            every = rung_steps(scheduler, plan.steps)[0]
            plan = dataclasses.replace(plan, job=plan.job.with_values("train", eval_every=every))
        order = self._order(trial.name, *materialize(plan))
        raced = bool(scheduler) and trial is setting.trials[0]
        return dataclasses.replace(order, values=setting.values | {"seed": trial.seed}, raced=raced)

    def _shared(self, job: Job) -> TrialSpec:
        if (key := job.model_dump_json()) not in self._stages:
            self._stages[key] = self._begun(job) or self._stage(job)
        return self._stages[key]

    def _stage(self, job: Job, run: Location | None = None) -> TrialSpec:
        run_spec, inputs = materialize(plan_for(job, run=run))
        return self._order(
            f"shared-{job.stage}-{fingerprints.fingerprint(run_spec.job, inputs)[:10]}", run_spec, inputs
        )

    def _begun(self, job: Job) -> TrialSpec | None:
        """A stage is named by its settled keys, so one that began under other defaults has to be looked for."""
        orders: dict[str, TrialSpec] = {}
        for name in self._stored_runs:
            run = self._recipes.folder / TRIALS / name
            if name.startswith(f"shared-{job.stage}-") and (then := defaults.as_settled_in(run, job)) != job:
                if (key := then.model_dump_json()) not in orders:
                    orders[key] = self._stage(job, run)
                if orders[key].name == name:
                    return orders[key]
        return None

    @contextmanager
    def _with_the_same_models(self) -> Iterator[None]:
        """Every trial starts from the same commit of a model on the hub, however long the sweep takes."""
        with hub.pinned(self._commits) as used:
            yield
        self._commits = used | self._commits

    def _order(self, name: str, run_spec: RunSpec, inputs: dict[str, Any]) -> TrialSpec:
        job, folder = run_spec.job.model_copy(update={"name": name, "stage": None}), self._recipes.folder
        return TrialSpec(
            dataclasses.replace(run_spec, job=job, run=folder / TRIALS / name), inputs, folder / HALTS / name
        )

    def _admit(self, variant: str, plans: list[Plan | TextPlan], scales: dict[str, str | None]) -> None:
        """`scales` has what each variant's scores were on so far."""
        plan, where = plans[-1], f"Variant {variant}: " * bool(variant)
        if isinstance(plan, TextPlan):
            raise InputError(f"{where}A {plan.job.chore} has no score. Set `stage` to one that trains.")
        metric = str(plan.job.train.metric)
        if "dev" not in plan.data.summary.splits and not plan.job.merge:
            raise InputError(f"{where}A sweep chooses on dev data, never on test. Set data.dev or data.split.dev.")
        if not plan.job.trains and self._recipes.sweep.scheduler:
            raise InputError(
                f"{where}A scheduler cannot stop an export or a merge early. Set `stage` to one that trains."
            )
        task = plan.model_spec.task
        known = self._record.goals.setdefault(variant, Metric(metric, metric in task.lower_is_better))
        if known.metric != metric:
            raise InputError(f"{where}Trials that are scored by {known.metric} and by {metric} cannot be ranked.")
        to_learn = [each.job.model_dump_json(include={"vocabulary", "data"}) for each in plans if each.job.vocabulary]
        scale = capabilities.scale(task)
        scale = scale and digest([scale, to_learn])
        if scales.setdefault(variant, scale) != scale:
            raise InputError(
                f"{where}Language-model losses cannot be ranked across tokenizers or rates of masking. "
                "Make each a variant, or score a later stage that fine-tunes the model."
            )
        for warning in (text for each in plans for text in each.warnings if text not in self._warned):
            self._warned.add(warning)
            self._warn(warning)


def _ingredients(chain: list[Job]) -> str:
    """What a plan reads from outside the job."""
    return "".join(job.model_dump_json(exclude={"train"}) for job in chain)
