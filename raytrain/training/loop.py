"""The one training loop.

What happens in a step depends on the data, the seed and the step's number, never on the workers. So any group can take
over from any other. `MembershipChanged` may interrupt at any point, because the state changes only after an exchange
has succeeded.
"""

import dataclasses
import math
import time

import torch

from raytrain.data.samplers import derive_seed
from raytrain.errors import TrainingError
from raytrain.models.buffers import BufferGuard
from raytrain.runs import manifest
from raytrain.runs.events import Entry, Evaluated, LossSpike, StepMetrics
from raytrain.runs.layout import CHECKPOINTS
from raytrain.tasks.core.grad_cache import GradCacheObjective
from raytrain.tasks.core.loading import build_model, open_task
from raytrain.tasks.mlm import MaskedLanguageModel
from raytrain.training.data_loader import StepBatch, StepLoader, phases_of
from raytrain.training.device import compact_if_asked, compute_dtype, set_up_process
from raytrain.training.distill import objective_of, training_examples
from raytrain.training.engines.base import Engine, Update
from raytrain.training.engines.replicated import ReplicatedEngine
from raytrain.training.evaluation import Evaluator
from raytrain.training.finish import finish_run
from raytrain.training.flops import FlopCounter, peak_of
from raytrain.training.grad_cache import with_embedding_grads
from raytrain.training.group import Group, GroupMember, MembershipChanged, WorkerControl
from raytrain.training.integrity import Integrity
from raytrain.training.load_balancing import LoadBalancer, Stopwatch
from raytrain.training.optim.schedules import learning_rate
from raytrain.training.precision import with_settled_precision
from raytrain.training.progress import MAX_SKIPPED_IN_A_ROW, REPORTED_SPIKE
from raytrain.training.run_spec import RunSpec, total_steps
from raytrain.training.signals import StepSignals, pack_signals
from raytrain.training.state import State
from raytrain.training.verification import Verifier


class Trainer:
    """One worker's part in a run. It outlives the groups that it trains with: `join` each, then `run`."""

    def __init__(self, run_spec: RunSpec, device: torch.device, engine: type[Engine] = ReplicatedEngine) -> None:
        set_up_process(run_spec.job, device)
        job = with_settled_precision(run_spec.job, run_spec.run, device)
        self._run_spec = run_spec = dataclasses.replace(run_spec, job=job)
        self._train = job.train
        self.round_steps = job.train.round_steps
        self._total = total_steps(job, run_spec.data)

        folder = run_spec.model.fetch()
        self._task = open_task(job, folder).with_labels(run_spec.data.summary.label_counts)
        if terms := run_spec.data.terms():
            assert isinstance(self._task, MaskedLanguageModel)
            self._task = self._task.with_terms(terms)
        self._objective = objective_of(run_spec, self._task)
        model = build_model(job, self._task, folder).train()
        self._flop_counter = FlopCounter.of(model)
        compact_if_asked(model, job, device)
        self._peak_flops = peak_of(device, job.cluster.gpus)
        self._engine = engine(model, self._objective, job.train, device)
        self.state = State(self._engine, run_spec.run, lambda: build_model(job, self._task, folder).state_dict())

        self._data = run_spec.data.open()
        phases = phases_of(run_spec, self._task, training_examples(run_spec, self._data))
        self._loader = StepLoader(self._objective, phases, job.train.seed)
        micro_batch = job.train.micro_batch or job.train.batch_size
        self._evaluator = Evaluator(self._task, self._engine, self._data, 2 * micro_batch)

        self._integrity = Integrity(self._engine, job.train.exact, compute_dtype(job.train, device) != torch.float32)
        self._verifier = Verifier(self.state, self._integrity, self._loader, job.cluster.audit)
        self._buffers = BufferGuard(model)
        self._stopwatch = Stopwatch(device)
        self._reset_for_group(workers=1)

    def _reset_for_group(self, workers: int) -> None:
        """Forget what was measured or agreed with the last group."""
        self._balancer = LoadBalancer(workers)
        self._last_step_at = time.monotonic()
        self._pace = 0.0
        self._next_targets: list[float] = []
        self._verifier.forget()

    def warm_up(self) -> None:
        """Make one forward and backward pass and throw it away, so that no group waits for this worker's first."""
        self._engine.accumulate(self._loader.make(1).micro_batch(0), 0.0)

    def join(self, group: GroupMember) -> None:
        """Get ready to train with a new group. Call it once all the group's workers hold the same state."""
        self._reset_for_group(group.size)
        self._integrity.join(group)
        # An audit may come before the first step, and a newcomer must have frozen the same layers as the others.
        self._engine.optimizer.freeze_for(self.state.progress.step + 1)

    def run(self, group: GroupMember) -> None:
        """Train to the end, or raise `MembershipChanged` or `Diverged`."""
        state, train = self.state, self._train
        eval_every = train.eval_every or self._total
        while True:
            if "dev" in self._data and state.progress.evaluation_due(eval_every, self._total, self.round_steps):
                self._evaluate(group)
            if state.progress.step >= self._total or state.progress.out_of_patience(train.patience):
                break
            if state.progress.step == train.last_step_before_cooldown(self._total):
                self._save_before_cooldown(group)
            elif state.progress.save_due(self._run_spec.job.checkpoint.interval, self.round_steps):
                self.save(group)
            self._verifier.audit_if_due(group)
            self._step(group)
        if state.progress.saved_step < state.progress.step:
            self.save(group)
        else:
            self._verifier.verify(group)
        finish_run(self._run_spec, self._task, state, self._evaluator, self._integrity, group)

    def save(self, group: GroupMember) -> None:
        """Start a checkpoint, once the workers have shown that they hold the same state."""
        self._verifier.verify(group)
        self.state.save(group)

    def _save_before_cooldown(self, group: GroupMember) -> None:
        """Save the state that a longer run would go on from. All wait, so that a lost writer's work is done again."""
        saved = group.from_rank_zero(lambda: manifest.newest_step(self._run_spec.run / CHECKPOINTS))
        if saved < self.state.progress.step:
            self.save(group)
            group.from_rank_zero(self.state.saver.wait)

    def _step(self, group: GroupMember) -> None:
        progress, engine, train = self.state.progress, self._engine, self._train
        step = progress.step + 1
        engine.clock.restart()

        # Every worker works out the same batch, and the same share of its micro-batches for each of them.
        paces = self._balancer.paces()
        batch = self._loader.get(step, group.rank, paces)
        batch = batch.assigned(self._balancer.assign(batch.costs), self._next_targets)

        engine.optimizer.prepare(step, self._total, progress.updates)
        self._accumulate(batch, progress.loss_scale, group, group)

        # One exchange sums the gradients, and with them the few signals that the workers must agree on.
        engine.clock.begin("data")
        now = time.monotonic()
        next_targets = self._loader.count_ahead(step + 1, group.rank, paces)
        own_signals = self._own_signals(group, now, self._integrity.checksum(group), next_targets)
        spike_above = progress.spike_above(train.skip_spikes or REPORTED_SPIKE)

        def accept(loss: float, summed: list[float]) -> bool:
            agreed = self._integrity.agree(StepSignals.unpack(summed, group.size).checksums)
            return agreed and not (train.skip_spikes and loss > spike_above)

        update = engine.update(group, own_signals, accept)
        signals = StepSignals.unpack(update.signals, group.size)
        self._integrity.raise_if_they_differ(signals.checksums)

        # The exchange has succeeded, so the step counts.
        self._balancer.observe(signals.paces)
        self._last_step_at = now
        self._next_targets = signals.next_targets
        # Workers that hold shards move in step, so their own times say nothing.
        self._pace = 0.0 if engine.sharded or engine.lockstep > 1 else self._stopwatch.seconds_per_token()
        metrics, events = self._count_step(batch, update, signals.seconds, spike_above, group.size)
        self._report([metrics, *events], group)
        if signals.regroup:
            # This comes before a newcomer copies the state, or a worker that could vouch for it leaves.
            self._verifier.verify(group)
            raise MembershipChanged

    def _own_signals(
        self, group: GroupMember, now: float, checksum: torch.Tensor, next_targets: list[float]
    ) -> torch.Tensor:
        return pack_signals(
            group.rank,
            group.size,
            regroup=group.wants_change(),
            seconds=now - self._last_step_at,
            checksum=checksum,
            pace=self._pace,
            next_targets=next_targets,
        )

    def _accumulate(self, batch: StepBatch, loss_scale: float, group: Group, worker: WorkerControl) -> None:
        """Compute this worker's share of the gradient."""
        engine = self._engine
        share = engine.begin(batch, group, loss_scale)
        seeds = {number: derive_seed(self._train.seed, "dropout", *batch.key, number) for number, _ in share}
        if isinstance(self._objective, GradCacheObjective):
            engine.clock.begin("forward")
            batch = with_embedding_grads(batch, share, seeds, self._objective, engine, group, worker)
        with self._stopwatch.timing(sum(batch.costs[number] for number, _ in share)):
            for number, weight in share:
                engine.clock.begin("data")
                worker.check()
                with engine.dropout_seeded(seeds[number]):
                    engine.accumulate(batch.micro_batch(number), weight)
        self._buffers.raise_if_changed()

    def _count_step(
        self, batch: StepBatch, update: Update, seconds: float, spike_above: float, workers: int
    ) -> tuple[StepMetrics, list[Entry]]:
        """Count a step whose exchange has succeeded, and return its measurements and its events."""
        state = self.state
        spike = update.finite and update.loss > spike_above
        usual_loss = state.progress.loss_mean
        skipped_spike = spike and bool(self._train.skip_spikes)
        state.progress = state.progress.after_step(update.finite, seconds, self._engine.scales_loss)
        if update.finite:
            state.progress = state.progress.after_loss(update.loss, spike, skipped_spike)
        step = state.progress.step
        ideal_seconds = None
        if self._peak_flops:
            flops = self._flop_counter.flops(batch.examples, batch.tokens, update.targets)
            ideal_seconds = flops / (self._peak_flops * workers)
        metrics = StepMetrics(
            step=step,
            loss=update.loss,
            time=time.time(),
            workers=workers,
            lr=learning_rate(self._train, step, self._total),
            grad_norm=update.grad_norm,
            epoch=batch.epoch,
            examples=batch.examples,
            tokens=batch.tokens,
            skipped=skipped_spike or not update.finite,
            ideal_seconds=ideal_seconds,
            seconds=self._engine.clock.seconds(),
        )
        if spike:
            return metrics, [LossSpike(step=step, loss=update.loss, usual=usual_loss, skipped=skipped_spike)]
        return metrics, []

    def _report(self, entries: list[Entry], group: GroupMember) -> None:
        """Report the steps that have been counted, and raise if the run cannot go on."""
        state = self.state
        group.report_together(entries)
        state.saver.raise_if_failed()
        if state.progress.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, self._total):
            raise TrainingError(
                f"The loss or its gradient was not finite in {state.progress.skipped_in_a_row} steps in a row, up to "
                f"step {state.progress.step}. Lower train.lr, lengthen train.warmup, or scale a regression's "
                "targets down."
            )

    def _evaluate(self, group: GroupMember) -> None:
        """Score the dev split, and keep the weights if they are the best so far."""
        state = self.state
        step = state.progress.step
        metric = self._train.metric or self._task.metrics[0]
        outcomes = self._evaluator.outcomes("dev", step, group)
        self._verifier.forget()
        self._verifier.verify(group)  # afterwards, so that it vouches for the score as well
        scores = self._task.score(outcomes)
        # A model that outputs NaN still picks some label, and could score well by luck.
        value = scores.metrics[metric] if all(map(math.isfinite, scores.metrics.values())) else math.nan
        state.progress = state.progress.after_evaluation(
            value, metric in self._task.lower_is_better, dataclasses.asdict(scores), self._train.keep_best
        )
        best = state.progress.best_step == step
        if best and self._train.keep_best and step < self._total:
            state.remember_as_best(group)
        group.report(Evaluated(step=step, metrics=scores.metrics, best=best))
