"""The one training loop.

What happens in a step depends on the data, the seed and the step's number, never on the workers. So any group can take
over from any other, and `Regroup` may interrupt at any point: the state changes only after an exchange has succeeded.
"""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import torch

from raytrain.config.train import Train
from raytrain.data.batches import derive_seed
from raytrain.errors import TrainingError
from raytrain.tasks.base import Objective, Scores
from raytrain.tasks.batch import Batch
from raytrain.tasks.blueprint import build_model, open_task
from raytrain.tasks.coupled import Coupled
from raytrain.training.device import dropout_seeded, set_up_process
from raytrain.training.engine import Engine, ReplicatedEngine
from raytrain.training.evaluation import Evaluator
from raytrain.training.export import export, leave_outcomes, reported
from raytrain.training.feed import Feed, stretches_of
from raytrain.training.group import Group, Regroup
from raytrain.training.progress import MAX_SKIPPED_IN_A_ROW
from raytrain.training.rates import learning_rate
from raytrain.training.state import State
from raytrain.training.teaching import objective_of, training_examples
from raytrain.training.utilisation import Arithmetic, peak_of
from raytrain.training.workload import Workload, total_steps

MakeEngine = Callable[[Any, Objective, Train, torch.device], Engine]


class Trainer:
    def __init__(self, workload: Workload, device: torch.device, engine: MakeEngine = ReplicatedEngine) -> None:
        job, folder = workload.job, workload.model.fetch()
        set_up_process(job, device)
        self._workload, self._train, self._saves = workload, job.train, job.checkpoint.interval
        self._task = open_task(job, folder).with_labels(workload.data.summary.label_counts)
        if terms := workload.data.terms():
            self._task = self._task.with_terms(terms)
        self._data, self._total = workload.data.open(), total_steps(job, workload.data)
        micro_batch = job.train.micro_batch or job.train.batch_size
        self._objective = objective = objective_of(workload, self._task)
        model = build_model(job, self._task, folder).train()
        self._arithmetic, self._peak_flops = Arithmetic.of(model), peak_of(device, job.cluster.gpus)
        self._engine = engine(model, objective, job.train, device)
        stretches = stretches_of(workload, self._task, training_examples(workload, self._data))
        self._feed = Feed(objective, stretches, job.train.seed)
        self._evaluator = Evaluator(self._task, self._engine, self._data, 2 * micro_batch)
        self._clock = time.monotonic()
        self.state = State(self._engine, workload.run)

    def run(self, group: Group) -> None:
        """Train to the end, or raise `Regroup`."""
        state, train = self.state, self._train
        self._clock = time.monotonic()
        while True:
            if "dev" in self._data and state.progress.evaluation_due(train.eval_every or self._total, self._total):
                self._evaluate(group)
            if state.progress.step >= self._total or state.progress.out_of_patience(train.patience):
                return self._finish(group)
            if state.progress.save_due(self._saves):
                state.save(group)
            self._step(group)

    def _step(self, group: Group) -> None:
        state, engine, train = self.state, self._engine, self._train
        step = state.progress.step + 1
        batch = self._feed.get(step, group.rank, group.size)
        engine.rates.set_for(step, self._total, state.progress.updates)
        share, micro_batch = engine.begin(batch, group, state.progress.loss_scale), batch.micro_batch
        if isinstance(self._objective, Coupled):
            every = [*map(micro_batch, range(len(batch.costs)))]
            micro_batch = self._coupled(self._objective, every, share, step, group).__getitem__
        for number, weight in share:
            group.check()
            with dropout_seeded(derive_seed(train.seed, "dropout", step, number), engine.device):
                engine.accumulate(micro_batch(number), weight)

        # Two numbers ride on the gradient, so that all workers agree on them without a round trip of their own:
        # whether anyone has heard of a change in the group, and how much time has passed.
        now, lr = time.monotonic(), learning_rate(train, step, self._total)
        update = engine.update(group, riders=[group.wants_change(), (now - self._clock) * (group.rank == 0)])
        change, seconds = update.riders
        self._clock = now
        state.progress = state.progress.after_step(update.applied, seconds, engine.scales_loss)

        line = {"step": step, "loss": update.loss, "time": time.time(), "workers": group.size, "lr": lr}
        line |= {"grad_norm": update.grad_norm, "epoch": batch.epoch}
        line |= {"examples": batch.examples, "tokens": batch.tokens} | ({} if update.applied else {"skipped": True})
        if self._peak_flops:
            flops = self._arithmetic.flops(batch.examples, batch.tokens, update.targets)
            line["ideal_seconds"] = flops / (self._peak_flops * group.size)
        group.report(line)
        state.saver.raise_if_failed()
        if state.progress.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, self._total):
            raise TrainingError(
                f"The loss or its gradient was not finite in {state.progress.skipped_in_a_row} steps in a row, up to "
                f"step {step}. Lower train.lr, lengthen train.warmup, or scale a regression's targets down."
            )
        if change:
            raise Regroup

    def _coupled(
        self, objective: Coupled, batches: list[Batch], share: list[tuple[int, float]], step: int, group: Group
    ) -> list[Batch]:
        """One worker fills each row and the others leave it 0, so the sum gathers them without rounding."""
        engine, sizes = self._engine, [len(batch.answers["keys"]) for batch in batches]
        vectors = torch.zeros(sum(sizes), engine.model.config.hidden_size, device=engine.device)
        for number, weight in share:
            group.check()
            seed = derive_seed(self._train.seed, "dropout", step, number)
            with dropout_seeded(seed, engine.device), torch.no_grad(), engine.autocast():
                found = objective.vectors(engine.model, batches[number].to(engine.device))
                vectors.split(sizes)[number].add_(found, alpha=weight)
        group.sum(vectors)
        return objective.with_pulls(vectors, batches)

    def _evaluate(self, group: Group) -> None:
        state, metric = self.state, self._train.metric or self._task.metrics[0]
        step = state.progress.step
        scores = self._task.score(self._evaluator.outcomes("dev", step, group))
        # A model that outputs NaN still picks some label, and could score well by luck.
        value = scores.metrics[metric] if all(map(math.isfinite, scores.metrics.values())) else math.nan
        state.progress = state.progress.after_evaluation(
            value, metric in self._task.lower_is_better, dataclasses.asdict(scores), self._train.keep_best
        )
        best = state.progress.best_step == step
        if best and self._train.keep_best and step < self._total:
            state.remember_as_best()
        group.report({"event": "evaluated", "step": step, "metrics": scores.metrics, "best": best})

    def _finish(self, group: Group) -> None:
        state = self.state
        if state.progress.saved_step < state.progress.step:
            state.save(group)
        progress = state.progress
        step = (progress.best_step if self._train.keep_best else None) or progress.step
        scores = {"dev": Scores(**progress.dev)} if progress.dev else {}
        with state.best_weights(wanted=step < progress.step) as weights:
            held_out = [split for split in self._data if split != "train"]
            outcomes = {split: self._evaluator.outcomes(split, step, group) for split in held_out}
            if "test" in outcomes:
                scores["test"] = self._task.score(outcomes["test"])
            folder = export(self._workload, self._task, weights, step, scores) if group.rank == 0 else None
            if folder:
                leave_outcomes(self._workload, folder, self._task, outcomes)
        state.saver.wait()
        result: dict[str, Any] = {
            "steps": progress.step,
            "best_step": step,
            "stopped_early": progress.step < self._total,
            "steps_skipped": progress.skipped,
            **reported(scores, outcomes, self._task),
        }
        group.report({"event": "finished", "step": progress.step, "model": group.gather(folder)[0], "result": result})

    def warm_up(self) -> None:
        """One forward and backward pass that is thrown away, so that no group waits for this worker's first."""
        self._engine.accumulate(self._feed.make(1).micro_batch(0), 0.0)
