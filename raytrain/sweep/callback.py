"""The interface through which a terminal, or a program, follows a sweep."""

from raytrain.runs.callbacks import Callback
from raytrain.runs.status import Status
from raytrain.sweep.state import SweepState


class SweepCallback(Callback):
    """A run's callback, with two more hooks for a sweep. This one only logs warnings."""

    def links(self, dashboard: str | None, tensorboard: str) -> None:
        """Receive the address of Ray's dashboard and the folder for TensorBoard, once the cluster is up."""

    def trials(self, state: SweepState, running: dict[str, Status]) -> None:
        """Receive the sweep's state, and the status of each run that is under way. This is called very often."""
