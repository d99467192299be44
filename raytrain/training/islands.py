"""`train.islands`: DiLoCo (Douillard et al., 2023) over a fixed number of islands, whoever computes them.

A round is to the workers what a step is otherwise, and an island what a micro-batch is. Every island starts a round
from the same state, so no worker holds anything of its own, and a round that is interrupted is simply computed again.
"""

import dataclasses
import time

import torch

from raytrain.runs.events import Entry
from raytrain.training.engines.base import Update
from raytrain.training.engines.islands import IslandEngine
from raytrain.training.group import Alone, GroupMember, MembershipChanged
from raytrain.training.load_balancing import Stopwatch
from raytrain.training.loop import Trainer
from raytrain.training.progress import REPORTED_SPIKE
from raytrain.training.signals import StepSignals

_MEASURES = 4
"""An island notes of each step its summed loss, its targets, its gradient's norm and whether it was not finite."""
_ISLAND_COST = 1 << 20
"""The islands cost about the same, and only their share of the whole matters to the load balancer."""
_JUST_BEGUN_SECONDS = 5.0
"""A worker that must leave gives up a round that is no older. So a sweep pauses a trial where it has scored it."""


class IslandTrainer(Trainer):
    """The training loop with a round in the place of each step."""

    _engine: IslandEngine

    def _step(self, group: GroupMember) -> None:
        engine, islands = self._engine, self._train.islands
        assert islands
        done = self.state.progress.step
        steps = range(done + 1, min(done + islands.steps, self._total) + 1)
        began = time.time()
        engine.clock.restart()
        checksum = self._integrity.checksum(group)

        share = self._balancer.assign([_ISLAND_COST] * islands.count)[group.rank]
        measures = torch.zeros(len(steps), islands.count, _MEASURES, dtype=torch.float64)
        stopwatch = Stopwatch(engine.device)
        engine.begin_round()
        with stopwatch.timing(_ISLAND_COST * len(share)):
            for island in share:
                with engine.island(self.state.progress.updates):
                    self._train_island(island, islands.count, steps, measures[:, island], group, began)

        # One worker fills each island's measures, so the sum gathers them without rounding.
        now = time.monotonic()
        own_signals = self._own_signals(group, now, checksum, next_targets=[])
        summed = engine.exchange(group, torch.cat([own_signals, measures.flatten().to(engine.device)]))
        signals = StepSignals.unpack(summed[: len(own_signals)], group.size)
        self._integrity.raise_if_they_differ(signals.checksums)

        # The exchange has succeeded, so the round counts.
        engine.end_round()
        self._balancer.observe(signals.paces)
        self._last_step_at = now
        self._pace = stopwatch.seconds_per_token()
        measures = torch.tensor(summed[len(own_signals) :], dtype=torch.float64).view_as(measures)
        loss_scale = self._lowest_loss_scale(measures)
        entries = self._count_round(steps, measures, signals.seconds, began, group.size)
        self.state.progress = dataclasses.replace(self.state.progress, loss_scale=loss_scale)
        engine.optimizer.set_updates(self.state.progress.updates)
        engine.optimizer.freeze_for(steps.stop)
        self._report(entries, group)
        if signals.regroup:
            self._verifier.verify(group)
            raise MembershipChanged

    def _train_island(
        self, island: int, count: int, steps: range, measures: torch.Tensor, group: GroupMember, began: float
    ) -> None:
        """Make the round's steps on the island's part of each batch, and write their `measures`."""
        engine, progress = self._engine, self.state.progress
        alone = Alone()
        no_signals = torch.zeros(0, dtype=torch.float64, device=engine.device)
        for step, row in zip(steps, measures, strict=True):
            engine.clock.begin("data")
            group.check(urgent_only=time.time() - began > _JUST_BEGUN_SECONDS)
            batch = self._loader.make(step, island, count)
            if not batch.examples:  # an epoch's last batch may be shorter than the count of islands
                continue
            batch = batch.assigned([range(len(batch.costs))], targets=[])
            engine.optimizer.prepare(step, self._total, progress.updates)
            self._accumulate(batch, progress.loss_scale, alone, group)
            update = engine.update(alone, no_signals, accept=lambda loss, signals: True)
            progress = progress.after_step(update.finite, 0, engine.scales_loss)
            row.copy_(
                row.new_tensor([update.loss * update.targets, update.targets, update.grad_norm, not update.finite])
            )

    def _lowest_loss_scale(self, measures: torch.Tensor) -> float:
        """Return the lowest loss scale that an island came to. Overflows on several islands must not add up."""
        scales = []
        for overflows in measures[:, :, -1].T.unique(dim=0).tolist():
            progress = self.state.progress
            for overflowed in overflows:
                progress = progress.after_step(not overflowed, 0, self._engine.scales_loss)
            scales.append(progress.loss_scale)
        return min(scales)

    def _count_round(
        self, steps: range, measures: torch.Tensor, seconds: float, began: float, workers: int
    ) -> list[Entry]:
        """Count each step of a round, and return what to log. The round's time is spread evenly over its steps."""
        ended = time.time()
        parts = {part: round(total / len(steps), 4) for part, total in self._engine.clock.seconds().items()}
        entries: list[Entry] = []
        for number, (step, of_islands) in enumerate(zip(steps, measures, strict=True), start=1):
            loss, targets, norms, failures = of_islands.sum(dim=0).tolist()
            working = int(of_islands[:, 1].count_nonzero())
            update = Update(loss / targets, norms / working, not failures, targets, [])
            spike_above = self.state.progress.spike_above(REPORTED_SPIKE)
            metrics, events = self._count_step(
                self._loader.make(step), update, seconds / len(steps), spike_above, workers
            )
            moment = began + (ended - began) * number / len(steps)
            entries += [dataclasses.replace(metrics, time=moment, seconds=parts), *events]
        return entries
