"""Preparing a sweep's runs on the driver, which is the only process that has to see the data and the models."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from raytrain.config.job import Job
from raytrain.config.stages import with_models
from raytrain.errors import InputError
from raytrain.models import pins
from raytrain.pipeline import defaults, stored_run
from raytrain.pipeline import fingerprint as fingerprints
from raytrain.pipeline.multi_stage import plans_of
from raytrain.pipeline.plan import make_plan, materialize, plan_for
from raytrain.pipeline.stages.base import Plan
from raytrain.runs.layout import JOB, RESULT
from raytrain.storage import Location
from raytrain.storage.location import digest
from raytrain.sweep.schedulers import rung_steps
from raytrain.sweep.state import TRIALS, Metric, Setting, SweepState, Trial
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.tasks.core import capabilities
from raytrain.training.run_spec import RunSpec

STOP_FILES = ".halts"
"""The folder, in a sweep's, for the files that ask its runs to stop."""


@dataclass(frozen=True)
class TrialSpec:
    """A run for an actor to execute: a trial, or an earlier stage that trials share."""

    run_spec: RunSpec
    inputs: dict[str, Any]
    stop_file: Location
    """The run saves and stops once there is a file here."""
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    """A trial's values and its seed. A shared stage has none."""
    scheduled: bool = False
    """Whether a scheduler may stop it at any evaluation."""

    @property
    def name(self) -> str:
        return self.run_spec.job.name


class TrialPlanner:
    """Turns a trial into the runs that it needs, and refuses a sweep whose trials cannot be ranked together."""

    def __init__(self, jobs: TrialJobs, state: SweepState, warn: Callable[[str], None]) -> None:
        self._jobs = jobs
        self._state = state
        self._warn = warn
        self._stages: dict[str, TrialSpec] = {}
        self._warned: set[str] = set()
        self._rounds_vary = any(key.endswith(("train.islands", "train.islands.steps")) for key in jobs.sweep.space)
        trials = jobs.folder / TRIALS
        self._stored_runs = [file.partition("/")[0] for file in trials.files() if file.endswith(f"/{JOB}")]
        self._commits = {
            model: commit
            for name in self._stored_runs
            for model, commit in stored_run.commits_in(trials / name).items()
        }
        self._has_the_first_rules = any(stored_run.has_the_first_rules(trials / name) for name in self._stored_runs)

    def _chain(self, variant: str, values: dict[str, Any], seed: int) -> list[Job]:
        """Return a trial's stages. If the first release began the sweep, all get its rules, so as to be comparable."""
        chain = self._jobs.chain(variant, values, seed)
        if not self._has_the_first_rules:
            return chain
        return [job.with_values("data", rules=job.data.rules or 1) for job in chain]

    def check(self) -> None:
        """Plan a sample of the settings, and store each variant's metric in the state.

        A variant is refused only if none can be planned. Otherwise a bad option fails just its own trials.
        """
        problems: dict[str, InputError] = {}
        planned = set()
        scales: dict[str, str | None] = {}  # not kept: a vocabulary that is yet to be learnt has a stand-in here
        for variant, values in self._jobs.probes():
            chain = self._chain(variant, values, self._jobs.sweep.seeds[0])
            sources = (variant, _sources_key(chain))
            if sources not in planned:
                planned.add(sources)
                try:
                    with self._pinning_models():
                        plans = [plan for plan, _ in plans_of(chain)]
                    if not self._rounds_vary:
                        self._check_rounds(plans[-1])
                except InputError as error:
                    problems.setdefault(variant, error)
                else:
                    self._check_rankable(variant, plans, scales)
        for variant, problem in problems.items():
            if variant not in self._state.goals:
                raise InputError(f"Variant {variant}: {problem}" if variant else str(problem))

    def refuse_changes(self) -> None:
        """Refuse the sweep if a trial that has begun is no longer what the files describe.

        One trial is checked for each combination of variant, models, data and named options.
        """
        checked = set()
        named = [name for name, each in self._jobs.sweep.space.items() if each.has_names]
        for setting, trial in self._state.trials():
            if trial.status == "failed" or not (trial.step or trial.has_ended):
                continue
            chain = self._chain(setting.variant, setting.values, trial.seed)
            kind = setting.variant, _sources_key(chain), *(setting.values[name] for name in named)
            if kind not in checked:
                checked.add(kind)
                spec = self.next_run(setting, trial)
                if spec.name != trial.name:
                    raise InputError(
                        f"An earlier stage of {trial.name} has changed, or its folder is gone. "
                        "Undo the change, or give the sweep another name (name=...)."
                    )
                if longer := fingerprints.refuse_another_job(spec.run_spec, spec.inputs):
                    raise InputError(
                        f"{trial.name} began with {longer.steps_before:,} steps and would now have {longer.steps:,}. "
                        "A sweep cannot be made longer. Undo the change, or give it another name (name=...)."
                    )

    def next_run(self, setting: Setting, trial: Trial) -> TrialSpec:
        """Return the run of the first of the trial's stages that has yet to be done."""
        with self._pinning_models():
            return self._next_run(setting, trial)

    def _next_run(self, setting: Setting, trial: Trial) -> TrialSpec:
        *earlier, last = self._chain(setting.variant, setting.values, trial.seed)
        models: dict[str, str] = {}
        for job in earlier:
            spec = self._shared_stage(with_models(job, models))
            if not (spec.run_spec.run / RESULT).is_file():
                return spec
            models[str(job.stage)] = str(spec.run_spec.run / job.output)
        plan = make_plan(with_models(last, models), run=self._jobs.folder / TRIALS / trial.name)
        scheduler = self._jobs.sweep.scheduler
        self._check_rankable(setting.variant, [plan], self._state.scales)
        self._check_rounds(plan)
        if scheduler and not last.train.eval_every:
            every = rung_steps(scheduler, plan.steps)[0]
            plan = dataclasses.replace(plan, job=plan.job.with_values("train", eval_every=every))
        spec = self._spec(trial.name, *materialize(plan))
        scheduled = bool(scheduler) and trial is setting.trials[0]
        return dataclasses.replace(spec, values=setting.values | {"seed": trial.seed}, scheduled=scheduled)

    def _check_rounds(self, plan: Plan) -> None:
        """Refuse islands whose rounds keep the scheduler from comparing trials. They are scored only between rounds."""
        sweep, round_steps = self._jobs.sweep, plan.job.train.round_steps
        if not sweep.scheduler:
            return
        first_rung = rung_steps(sweep.scheduler, plan.steps)[0]
        first_score = math.ceil(first_rung / round_steps) * round_steps
        if first_score != first_rung and (self._rounds_vary or first_score >= plan.steps):
            raise InputError(
                f"The scheduler compares trials at step {first_rung:,}, but one with rounds of {round_steps:,} steps "
                f"is not scored until step {min(first_score, plan.steps):,}. Choose a train.islands.steps that divides "
                f"{first_rung:,}, or set scheduler=null."
            )

    def _shared_stage(self, job: Job) -> TrialSpec:
        key = job.model_dump_json()
        if key not in self._stages:
            self._stages[key] = self._begun_stage(job) or self._plan_stage(job)
        return self._stages[key]

    def _plan_stage(self, job: Job, run: Location | None = None) -> TrialSpec:
        run_spec, inputs = materialize(plan_for(job, run=run))
        return self._spec(f"shared-{job.stage}-{fingerprints.fingerprint(run_spec.job, inputs)[:10]}", run_spec, inputs)

    def _begun_stage(self, job: Job) -> TrialSpec | None:
        """Find a shared stage that began under other defaults. Its name comes from its keys, defaults included."""
        specs: dict[str, TrialSpec] = {}
        for name in self._stored_runs:
            run = self._jobs.folder / TRIALS / name
            if name.startswith(f"shared-{job.stage}-") and (then := defaults.as_settled_in(run, job)) != job:
                key = then.model_dump_json()
                if key not in specs:
                    specs[key] = self._plan_stage(job, run)
                if specs[key].name == name:
                    return specs[key]
        return None

    @contextmanager
    def _pinning_models(self) -> Iterator[None]:
        """Make every trial start from the same commit of a model on the hub, however long the sweep takes."""
        with pins.pinned(self._commits) as used:
            yield
        self._commits = used | self._commits

    def _spec(self, name: str, run_spec: RunSpec, inputs: dict[str, Any]) -> TrialSpec:
        job = run_spec.job.model_copy(update={"name": name, "stage": None})
        folder = self._jobs.folder
        in_sweep = dataclasses.replace(run_spec, job=job, run=folder / TRIALS / name)
        return TrialSpec(in_sweep, inputs, folder / STOP_FILES / name)

    def _check_rankable(self, variant: str, plans: list[Plan], scales: dict[str, str | None]) -> None:
        """Refuse a trial whose score cannot be ranked with its variant's others, whose scale is in `scales`."""
        plan = plans[-1]
        where = f"Variant {variant}: " if variant else ""
        if plan.task is None:
            raise InputError(f"{where}A {plan.job.kind} has no score. Set `stage` to one that trains.")
        metric = str(plan.job.train.metric)
        if not plan.has_dev:
            raise InputError(f"{where}A sweep chooses on dev data, never on test. Set data.dev or data.split.dev.")
        if not plan.job.trains and self._jobs.sweep.scheduler:
            raise InputError(
                f"{where}A scheduler cannot stop an export or a merge early. Set `stage` to one that trains."
            )
        task = plan.task
        known = self._state.goals.setdefault(variant, Metric(metric, metric in task.lower_is_better))
        if known.metric != metric:
            raise InputError(f"{where}Trials that are scored by {known.metric} and by {metric} cannot be ranked.")
        to_learn = [each.tokenizer_key for each in plans if each.tokenizer_key]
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


def _sources_key(chain: list[Job]) -> str:
    """Return a key for what planning these stages reads from outside the job: their models and data."""
    return "".join(job.model_dump_json(exclude={"train"}) for job in chain)
