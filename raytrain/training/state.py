"""What a worker holds: the model, the optimizer, the best weights so far and the progress."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file

from raytrain.errors import InputError
from raytrain.runs.events import Resumed
from raytrain.storage import Location
from raytrain.storage.local import as_storage_error
from raytrain.storage.location import node_cache
from raytrain.training.checkpoints import AsyncCheckpointer, NamedTensors, Snapshot, read_newest
from raytrain.training.engines.base import Engine, Tensors
from raytrain.training.group import Group, GroupMember
from raytrain.training.host_memory import HostMemory
from raytrain.training.progress import Progress
from raytrain.training.shards import ReplicaFiles

_FIRST_LOSS_SCALE = 2.0**14


class State:
    """A worker's whole state, with the ways to save it, restore it and take it from another worker.

    Its tensors come in kinds: `weights`, each name that the optimizer declares, and `best` once there are best weights.
    """

    def __init__(self, engine: Engine, run: Location, first_weights: Callable[[], Tensors]) -> None:
        """`first_weights` builds the weights of step 0 again."""
        self.engine = engine
        self._run = run
        self._memory = HostMemory(_bytes_on_the_host(engine), on_disk=engine.shard_count > 1)
        self._replica = ReplicaFiles(engine.whole_weights) if engine.shard_count > 1 else None
        self.saver = AsyncCheckpointer(run, self._memory, self._replica)
        self._first_weights = first_weights
        self._first_progress = Progress(loss_scale=_FIRST_LOSS_SCALE if engine.scales_loss else 1.0)
        self.progress = self._first_progress
        self._half_received = False
        """Whether a transfer has overwritten some of the tensors and not yet all."""
        self._best: dict[str, torch.Tensor] = {}

    def tensors(self) -> dict[str, NamedTensors]:
        """Return every tensor of the state, by kind."""
        kinds: dict[str, NamedTensors] = {kind: self.engine.tensors(kind) for kind in self.engine.layout}
        if self._best:
            kinds["best"] = sorted(self._best.items())
        return kinds

    def restore(self, group: GroupMember) -> Resumed:
        """Load the newest whole checkpoint, unless this worker is further on, and return the event to report."""
        with group.busy_with("storage"):
            if self._replica:
                self.saver.wait()  # the two would use the replica's group at once
            snapshot, damaged = read_newest(self._run, self._replica)
            if snapshot and (self._half_received or snapshot.progress.step >= self.progress.step):
                self._load(snapshot, with_best=self._keeps_best(group))
            elif self._half_received:
                self._start_again()
        return Resumed(step=self.progress.step, damaged=damaged)

    @contextmanager
    def receiving(self, progress: Progress, in_place: bool) -> Iterator[Callable[[str, str, torch.Tensor], None]]:
        """Take another worker's state, a tensor at a time. The block is given a function to call with each.

        Unless `in_place`, nothing is loaded until the block ends, so this worker keeps its own state if that fails.
        """
        own = {kind: dict(self.engine.tensors(kind)) for kind in self.engine.layout}
        staged: dict[str, dict[str, torch.Tensor]] = {}

        def take(kind: str, name: str, tensor: torch.Tensor) -> None:
            if in_place and kind in own:
                self._half_received = True
                own[kind][name].copy_(tensor)
            else:
                staged.setdefault(kind, {})[name] = self._memory.copy_of(tensor)

        yield take
        self._best = staged.pop("best", {})
        for kind, tensors in staged.items():
            self.engine.load(kind, tensors)
        self._adopt(progress)

    def save(self, group: GroupMember) -> None:
        """Start a checkpoint, which rank 0 writes in the background, with the rest of its replica if it has shards."""
        self.progress = self.progress.after_save()
        with group.busy_with("storage"):
            if group.rank < self.engine.shard_count:
                self.saver.start(self.progress, self.tensors(), group.submit)
            elif self.engine.sharded:
                for named in self.tensors().values():
                    for _ in named:  # rank 0 needs this worker's part of each
                        pass

    def remember_as_best(self, group: Group) -> None:
        """Copy the present weights to the host, as the best so far."""
        for name, tensor in self.engine.tensors("weights"):
            if name in self._best:
                self._best[name].copy_(tensor)
            elif self._keeps_best(group):
                self._best[name] = self._memory.copy_of(tensor)

    @contextmanager
    def final_weights(self, group: Group, best: bool) -> Iterator[Tensors]:
        """Put the best weights into the model, if they are wanted, and give rank 0 those that are in it then."""
        if self.engine.sharded:  # such a group ends with the run, so the last weights are not needed again
            if best:
                self.engine.load("weights", _FromRankZero(self._best, group, self.engine.device))
            else:
                self.remember_as_best(group)
            yield self._best
            return
        if best:
            self._swap_with_best()
        try:
            yield dict(self.engine.tensors("weights"))
        finally:
            if best:
                self._swap_with_best()

    def put_together(self, weights: Tensors, group: GroupMember) -> Tensors:
        """Give rank 0 the whole of what `final_weights` gave. Those of a sharded replica are mapped from a file."""
        if not self._replica or group.rank >= self.engine.shard_count:
            return weights
        with group.busy_with("storage"):
            self.saver.wait()
            with self._replica.sharing(_folder_in_the_cache) as folder:
                self._replica.write(folder / "weights.safetensors", weights)
                return load_file(folder / "weights.safetensors")

    def _keeps_best(self, group: Group) -> bool:
        """Any worker with a whole state may be the last one left. Shards are lost together, so one copy will do."""
        return group.rank == 0 or not self.engine.sharded

    def _swap_with_best(self) -> None:
        if not self._best:
            return
        for name, tensor in self.engine.tensors("weights"):
            last = tensor.to("cpu", copy=True)
            tensor.copy_(self._best[name])
            self._best[name].copy_(last)

    def _load(self, snapshot: Snapshot, with_best: bool) -> None:
        own = {kind: self._own_parts(tensors) for kind, tensors in snapshot.tensors.items()}
        snapshot = Snapshot(snapshot.progress, own)
        self._check_optimizer_state(snapshot)
        for kind in self.engine.layout:
            self.engine.load(kind, snapshot.tensors[kind])
        best = snapshot.tensors.get("best", {}) if with_best else {}
        self._best = {name: self._memory.copy_of(tensor) for name, tensor in best.items()}
        self._adopt(snapshot.progress)

    def _own_parts(self, tensors: Tensors) -> Tensors:
        return {name: self.engine.own_part(tensor) for name, tensor in tensors.items()}

    def _check_optimizer_state(self, snapshot: Snapshot) -> None:
        """Refuse a checkpoint that was written before a user changed the state that their optimizer declares."""
        layout = self.engine.layout
        kinds = sorted({*layout, *snapshot.tensors} - {"weights", "best"})
        changed = [kind for kind in kinds if _shapes(layout.get(kind, {})) != _shapes(snapshot.tensors.get(kind, {}))]
        if changed:
            raise InputError(
                f"The checkpoint of step {snapshot.progress.step} in {self._run} does not have the state that "
                f"train.optimizer now declares. They differ in {', '.join(changed)}. "
                "Undo the change to the optimizer, or give the job another name."
            )

    def _start_again(self) -> None:
        """Go back to step 0, since a transfer broke off halfway and there is no checkpoint to load."""
        self.engine.load("weights", self._own_parts(self._first_weights()))
        self.engine.reset_optimizer()
        self._best = {}
        self._adopt(self._first_progress)

    def _adopt(self, progress: Progress) -> None:
        self.engine.optimizer.set_updates(progress.updates)
        self.progress = progress
        self._half_received = False
        if not self.engine.scales_loss:  # it may have been saved on an older card
            self.progress = dataclasses.replace(progress, loss_scale=1.0)


@contextmanager
def _folder_in_the_cache() -> Iterator[Path]:
    """The system's own temporary folder may be in memory."""
    with as_storage_error("write", node_cache()):
        node_cache().mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="state-", dir=node_cache())
    with folder:
        yield Path(folder.name)


def _bytes_on_the_host(engine: Engine) -> int:
    """A save copies all that the engine holds, and the best weights, which are on the host already."""
    sizes = {kind: sum(tensor.nbytes for tensor in tensors.values()) for kind, tensors in engine.layout.items()}
    return sum(sizes.values()) + 2 * sizes["weights"]


def _shapes(tensors: Tensors) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


class _FromRankZero(Mapping[str, torch.Tensor]):
    """Rank 0's tensors. Every worker must ask for the same ones in the same order, and each is sent then."""

    def __init__(self, tensors: Tensors, group: Group, device: torch.device) -> None:
        self._tensors = tensors
        self._group = group
        self._device = device
        self._shapes = group.all_gather_object({name: list(tensor.shape) for name, tensor in tensors.items()})[0]

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = torch.zeros(self._shapes[name], device=self._device)
        if self._group.rank == 0:
            tensor.copy_(self._tensors[name])
        self._group.all_reduce(tensor)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
