"""When the workers compare their states and audit one another. `integrity.py` makes the comparisons."""

import random

from raytrain.data.samplers import derive_seed
from raytrain.training.data_loader import StepLoader
from raytrain.training.group import GroupMember
from raytrain.training.integrity import Integrity
from raytrain.training.state import State


class Verifier:
    """Makes the checks that are too slow for every step. Each raises `Diverged` on all workers if they disagree."""

    def __init__(self, state: State, integrity: Integrity, loader: StepLoader, audit_share: float) -> None:
        """`audit_share` is `cluster.audit`, the share of the steps that are audited."""
        self._state = state
        self._integrity = integrity
        self._loader = loader
        self._audit_share = audit_share
        self._verified_step: int | None = None

    def verify(self, group: GroupMember) -> None:
        """Compare the workers' whole states. With audits on, nothing is saved or scored that has not passed one."""
        state = self._state
        if not state.engine.has_replicas(group) or self._verified_step == state.progress.step:
            return
        self._integrity.compare_states(group, (tensor for named in state.tensors().values() for _, tensor in named))
        if self._audit_share:
            self._audit(group)
        self._verified_step = state.progress.step

    def forget(self) -> None:
        """Make the next `verify` compare the states, even if it has already done so at this step."""
        self._verified_step = None

    def audit_if_due(self, group: GroupMember) -> None:
        """Audit a share of the steps, which are drawn in the same way on every worker."""
        step = self._state.progress.step
        if not self._audit_share or not self._state.engine.has_replicas(group) or self._verified_step == step:
            return
        if random.Random(derive_seed("audit", step)).random() < self._audit_share:
            self._audit(group)

    def _audit(self, group: GroupMember) -> None:
        """Have every worker compute the gradient of one and the same micro-batch, and compare the results."""
        engine, progress = self._state.engine, self._state.progress
        batch = self._loader.make(max(progress.step, 1))
        micro_batch = batch.micro_batch(progress.step % len(batch.costs))
        group.check()
        with engine.dropout_seeded(derive_seed("audit", progress.step)):
            gradient = engine.gradient_of(micro_batch, progress.loss_scale)
        self._integrity.compare_gradients(group, gradient)
