"""The one training loop.

What happens in a step depends on the data, the seed and the step's number, never on the workers. So any group can take
over from any other, and `MembershipChanged` may interrupt at any point: the state changes only after an
exchange has succeeded.
"""

import dataclasses
import math
import random
import time
from collections.abc import Callable
from typing import Any

import torch

from raytrain.config.train import Train
from raytrain.data.samplers import derive_seed
from raytrain.distillation.labelling import objective_of, training_examples
from raytrain.errors import TrainingError
from raytrain.models.buffers import BufferGuard
from raytrain.models.spec import build_model, open_task
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.grad_cache import GradCacheObjective
from raytrain.tasks.core.task import Objective, Scores
from raytrain.training.data_loader import StepBatch, StepLoader, phases_of
from raytrain.training.device import compute_dtype, dropout_seeded, set_up_process
from raytrain.training.engines.replicated import Engine, ReplicatedEngine, Update
from raytrain.training.evaluation import Evaluator
from raytrain.training.final_model import leave_outcomes, reported, save_final_model
from raytrain.training.flops import FlopCounter, peak_of
from raytrain.training.group import GroupMember, MembershipChanged
from raytrain.training.integrity import Integrity
from raytrain.training.load_balancing import LoadBalancer, Stopwatch
from raytrain.training.optim.param_groups import learning_rate
from raytrain.training.precision import with_settled_precision
from raytrain.training.progress import MAX_SKIPPED_IN_A_ROW, REPORTED_SPIKE
from raytrain.training.run_spec import RunSpec, total_steps
from raytrain.training.signals import StepSignals, pack_signals
from raytrain.training.state import State

MakeEngine = Callable[[Any, Objective, Train, torch.device], Engine]


class Trainer:
    def __init__(self, run_spec: RunSpec, device: torch.device, engine: MakeEngine = ReplicatedEngine) -> None:
        set_up_process(run_spec.job, device)
        job, folder = with_settled_precision(run_spec.job, run_spec.run, device), run_spec.model.fetch()
        run_spec = dataclasses.replace(run_spec, job=job)
        self._run_spec, self._train, self._saves = run_spec, job.train, job.checkpoint.interval
        self._task = open_task(job, folder).with_labels(run_spec.data.summary.label_counts)
        if terms := run_spec.data.terms():
            self._task = self._task.with_terms(terms)
        self._data, self._total = run_spec.data.open(), total_steps(job, run_spec.data)
        micro_batch = job.train.micro_batch or job.train.batch_size
        self._objective = objective = objective_of(run_spec, self._task)
        model = build_model(job, self._task, folder).train()
        self._arithmetic, self._peak_flops = FlopCounter.of(model), peak_of(device, job.cluster.gpus)
        self._engine = engine(model, objective, job.train, device)
        stretches = phases_of(run_spec, self._task, training_examples(run_spec, self._data))
        self._feed = StepLoader(objective, stretches, job.train.seed)
        self._evaluator = Evaluator(self._task, self._engine, self._data, 2 * micro_batch)
        self._integrity = Integrity(self._engine, job.train.exact, compute_dtype(job.train, device) != torch.float32)
        self._buffers, self._stopwatch = BufferGuard(model), Stopwatch(device)
        self.state = State(self._engine, run_spec.run, lambda: build_model(job, self._task, folder).state_dict())
        self._forget_the_last_group(workers=1)

    def join(self, group: GroupMember) -> None:
        """Call when all the workers of a new group hold the same state."""
        self._forget_the_last_group(group.size)
        self._integrity.join(group)

    def _forget_the_last_group(self, workers: int) -> None:
        self._balancer, self._clock = LoadBalancer(workers), time.monotonic()
        self._pace, self._verified_step = 0.0, -1
        self._next_targets: list[float] = []

    def run(self, group: GroupMember) -> None:
        """Train to the end, or raise `MembershipChanged` or `Diverged`."""
        state, train = self.state, self._train
        while True:
            if "dev" in self._data and state.progress.evaluation_due(train.eval_every or self._total, self._total):
                self._evaluate(group)
            if state.progress.step >= self._total or state.progress.out_of_patience(train.patience):
                return self._finish(group)
            if state.progress.save_due(self._saves):
                self.save(group)
            if self._audit_due():
                self._audit(group)
            self._step(group)

    def save(self, group: GroupMember) -> None:
        self._verify(group)
        self.state.save(group)

    def _step(self, group: GroupMember) -> None:
        state, engine, train = self.state, self._engine, self._train
        step, paces = state.progress.step + 1, self._balancer.paces()
        batch = self._feed.get(step, group.rank, paces)
        batch = batch.assigned(self._balancer.assign(batch.costs), self._next_targets)
        engine.rates.set_for(step, self._total, state.progress.updates)
        self._accumulate(batch, step, group)

        now, spike_above = time.monotonic(), state.progress.spike_above(train.skip_spikes or REPORTED_SPIKE)
        own = group.wants_change(), now - self._clock, self._integrity.checksum(group), self._pace
        packed = pack_signals(group.rank, group.size, *own, *self._feed.count_ahead(step + 1, group.rank, paces))

        def accept(loss: float, summed: list[float]) -> bool:
            agreed = self._integrity.agree(StepSignals.unpack(summed, group.size).checksums)
            return agreed and not (train.skip_spikes and loss > spike_above)

        update = engine.update(group, packed, accept)
        signals = StepSignals.unpack(update.signals, group.size)
        self._integrity.raise_if_they_differ(signals.checksums)
        self._balancer.observe(signals.paces)
        self._clock, self._next_targets = now, signals.next_targets
        self._pace = 0.0 if engine.sharded else self._stopwatch.seconds_per_token()  # shards move in step anyway
        self._conclude(batch, update, signals.seconds, update.finite and update.loss > spike_above, group)
        if signals.regroup:
            self._verify(group)  # before a newcomer copies this state, or a worker that could vouch for it leaves
            raise MembershipChanged

    def _accumulate(self, batch: StepBatch, step: int, group: GroupMember) -> None:
        """Compute this worker's share of the gradient."""
        engine = self._engine
        share, micro_batch = engine.begin(batch, group, self.state.progress.loss_scale), batch.micro_batch
        if isinstance(self._objective, GradCacheObjective):
            every = [*map(micro_batch, range(len(batch.costs)))]
            micro_batch = self._coupled(self._objective, every, share, step, group).__getitem__
        with self._stopwatch.timing(sum(batch.costs[number] for number, _ in share)):
            for number, weight in share:
                group.check()
                with dropout_seeded(derive_seed(self._train.seed, "dropout", step, number), engine.device):
                    engine.accumulate(micro_batch(number), weight)
        self._buffers.raise_if_changed()

    def _conclude(self, batch: StepBatch, update: Update, seconds: float, spike: bool, group: GroupMember) -> None:
        """Count a step whose exchange has succeeded, and report it."""
        state, usual_loss = self.state, self.state.progress.loss_mean
        skipped_spike = spike and bool(self._train.skip_spikes)
        state.progress = state.progress.after_step(update.finite, seconds, self._engine.scales_loss)
        if update.finite:
            state.progress = state.progress.after_loss(update.loss, spike, skipped_spike)
        step = state.progress.step
        line = {"step": step, "loss": update.loss, "time": time.time(), "workers": group.size}
        line |= {"lr": learning_rate(self._train, step, self._total), "grad_norm": update.grad_norm}
        line |= {"epoch": batch.epoch, "examples": batch.examples, "tokens": batch.tokens}
        if skipped_spike or not update.finite:
            line["skipped"] = True
        if self._peak_flops:
            flops = self._arithmetic.flops(batch.examples, batch.tokens, update.targets)
            line["ideal_seconds"] = flops / (self._peak_flops * group.size)
        group.report(line)
        if spike:
            group.report(
                {"event": "spike", "step": step, "loss": update.loss, "usual": usual_loss, "skipped": skipped_spike}
            )
        state.saver.raise_if_failed()
        if state.progress.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, self._total):
            raise TrainingError(
                f"The loss or its gradient was not finite in {state.progress.skipped_in_a_row} steps in a row, up to "
                f"step {step}. Lower train.lr, lengthen train.warmup, or scale a regression's targets down."
            )

    def _verify(self, group: GroupMember) -> None:
        """Compare the workers' whole states. With audits on, nothing is saved or scored that has not passed one."""
        if not self._has_copies(group) or self._verified_step == self.state.progress.step:
            return
        self._integrity.compare_states(group, (each for named in self.state.tensors().values() for _, each in named))
        if self._run_spec.job.cluster.audit:
            self._audit(group)
        self._verified_step = self.state.progress.step

    def _has_copies(self, group: GroupMember) -> bool:
        return group.size > 1 and not self._engine.sharded

    def _audit_due(self) -> bool:
        share, step = self._run_spec.job.cluster.audit, self.state.progress.step
        return (
            bool(share) and step != self._verified_step and random.Random(derive_seed("audit", step)).random() < share
        )

    def _audit(self, group: GroupMember) -> None:
        """Every worker computes one and the same micro-batch, which is then thrown away."""
        engine, progress = self._engine, self.state.progress
        if group.size == 1 or not isinstance(engine, ReplicatedEngine):
            return
        batch = self._feed.make(max(progress.step, 1))
        micro_batch = batch.micro_batch(progress.step % len(batch.costs))
        group.check()
        with dropout_seeded(derive_seed("audit", progress.step), engine.device):
            gradient = engine.gradient_of(micro_batch, progress.loss_scale)
        self._integrity.compare_gradients(group, gradient)

    def _coupled(
        self,
        objective: GradCacheObjective,
        batches: list[Batch],
        share: list[tuple[int, float]],
        step: int,
        group: GroupMember,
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
        group.all_reduce(vectors)
        return objective.with_pulls(vectors, batches)

    def _evaluate(self, group: GroupMember) -> None:
        state, metric = self.state, self._train.metric or self._task.metrics[0]
        step = state.progress.step
        outcomes, self._verified_step = self._evaluator.outcomes("dev", step, group), -1
        self._verify(group)  # afterwards, so that it vouches for the score as well
        scores = self._task.score(outcomes)
        # A model that outputs NaN still picks some label, and could score well by luck.
        value = scores.metrics[metric] if all(map(math.isfinite, scores.metrics.values())) else math.nan
        state.progress = state.progress.after_evaluation(
            value, metric in self._task.lower_is_better, dataclasses.asdict(scores), self._train.keep_best
        )
        best = state.progress.best_step == step
        if best and self._train.keep_best and step < self._total:
            state.remember_as_best(group)
        group.report({"event": "evaluated", "step": step, "metrics": scores.metrics, "best": best})

    def _finish(self, group: GroupMember) -> None:
        state = self.state
        self._verify(group)
        if state.progress.saved_step < state.progress.step:
            state.save(group)
        progress = state.progress
        step = (progress.best_step if self._train.keep_best else None) or progress.step
        scores = {"dev": Scores(**progress.dev)} if progress.dev else {}
        with state.final_weights(group, best=step < progress.step) as weights:
            held_out = [split for split in self._data if split != "train"]
            outcomes = {split: self._evaluator.outcomes(split, step, group) for split in held_out}
            if "test" in outcomes:
                scores["test"] = self._task.score(outcomes["test"])
            if self._has_copies(group):
                self._integrity.compare_states(group, weights.values())

            def write_the_model() -> str:
                folder = save_final_model(self._run_spec, self._task, weights, step, scores)
                leave_outcomes(self._run_spec, folder, self._task, outcomes)
                state.saver.wait()
                return folder

            folder = group.from_rank_zero(write_the_model)
        result: dict[str, Any] = {
            "steps": progress.step,
            "best_step": step,
            "stopped_early": progress.step < self._total,
            "steps_skipped": progress.skipped,
            **reported(scores, outcomes, self._task),
        }
        group.report({"event": "finished", "step": progress.step, "model": folder, "result": result})

    def warm_up(self) -> None:
        """One forward and backward pass that is thrown away, so that no group waits for this worker's first."""
        self._engine.accumulate(self._feed.make(1).micro_batch(0), 0.0)
