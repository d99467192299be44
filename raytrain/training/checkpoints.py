"""Writing and reading checkpoints.

A checkpoint is a folder with `progress.json` and one safetensors file for each kind of tensor. The tensors are whole,
so it knows nothing of workers or sharding. `raytrain.runs.manifest` decides when a folder counts as a checkpoint.
"""

import dataclasses
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from raytrain.errors import StorageError
from raytrain.runs import manifest
from raytrain.runs.layout import STATUS
from raytrain.storage import Location
from raytrain.storage.location import file_digest
from raytrain.training.host_memory import HostMemory
from raytrain.training.progress import Progress
from raytrain.training.shards import ReplicaFiles

_PROGRESS = "progress.json"

NamedTensors = Iterable[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class Snapshot:
    """The content of a checkpoint."""

    progress: Progress
    tensors: Mapping[str, Mapping[str, torch.Tensor]]
    """The first key is the kind: `weights`, `best` or a name that the optimizer declares. The second is a parameter."""


class AsyncCheckpointer:
    """Writes checkpoints in the background, one at a time.

    Training stands still only while the state is copied into host memory, which is reused from save to save.
    """

    def __init__(self, run: Location, memory: HostMemory, replica: ReplicaFiles | None = None) -> None:
        """With a `replica`, each of its workers starts every save, and writes its own rows."""
        self._replica = replica
        self._checkpoints = run / "checkpoints"
        self._memory = memory
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._copies: dict[str, dict[str, torch.Tensor]] = {}

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def raise_if_failed(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that is under way."""
        if not self.busy:
            self.wait()

    def start(
        self,
        progress: Progress,
        tensors: Mapping[str, NamedTensors],
        done: Callable[[manifest.PendingCheckpoint], None],
    ) -> None:
        """Copy the state and start to write it. The writing thread calls `done` once all files are stored."""
        began = time.monotonic()
        self.wait()
        for kind, named in tensors.items():
            copies = self._copies.setdefault(kind, {})
            for name, tensor in named:
                if name not in copies:
                    copies[name] = self._memory.empty_like(tensor)
                copies[name].copy_(tensor)
        snapshot = Snapshot(progress, {kind: self._copies[kind] for kind in tensors})
        held = time.monotonic() - began

        def save() -> None:
            if written := write(self._checkpoints, snapshot, self._replica):
                done(dataclasses.replace(written, held_seconds=held))

        self._writing = self._pool.submit(save)

    def wait(self) -> None:
        """Wait for the write that is under way, and raise its error if it fails."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def write(
    checkpoints: Location, snapshot: Snapshot, replica: ReplicaFiles | None = None
) -> manifest.PendingCheckpoint | None:
    """Write a new folder of `checkpoints`. It becomes a checkpoint when the driver adds its manifest.

    Of the workers of a `replica`, all but the first get None.
    """
    began = time.monotonic()
    step = snapshot.progress.step
    target = checkpoints / manifest.new_folder(step)
    with replica.sharing(target.writing) if replica else target.writing() as folder:
        for kind, tensors in snapshot.tensors.items():
            (replica.write if replica else _write_file)(folder / f"{kind}.safetensors", tensors)
        if replica and not replica.is_first:
            return None
        (folder / _PROGRESS).write_text(json.dumps(dataclasses.asdict(snapshot.progress), indent=2))
        files = {file.name: file_digest(file) for file in sorted(folder.iterdir())}
    return manifest.PendingCheckpoint(target.name, step, files, time.monotonic() - began)


def _write_file(file: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    try:
        save_file(dict(tensors), file)
    except SafetensorError as error:
        raise StorageError(f"Cannot write {file.parent}: {error}") from error


def read_newest(run: Location, replica: ReplicaFiles | None = None) -> tuple[Snapshot | None, dict[str, Any]]:
    """Return the newest checkpoint that is whole, and the folders that were passed over, with the reason for each.

    Its tensors are mapped from their files. Of the workers of a `replica`, only the first fetches and verifies those.
    """
    with replica.sharing(lambda: _newest(run)) if replica else _newest(run) as (folder, files, damaged):
        if folder is None:
            return None, damaged
        progress = Progress(**json.loads((folder / _PROGRESS).read_bytes()))
        kinds = [file.removesuffix(".safetensors") for file in files if file != _PROGRESS]
        return Snapshot(progress, {kind: load_file(folder / f"{kind}.safetensors") for kind in kinds}), damaged


@contextmanager
def _newest(run: Location) -> Iterator[tuple[Path | None, list[str], dict[str, Any]]]:
    """Yield a local folder with the newest whole checkpoint, its files, and the damaged ones."""
    checkpoints = run / "checkpoints"
    folders = manifest.list_checkpoints(checkpoints)
    damaged = {}
    for name in folders:
        with (checkpoints / name).reading() as folder:
            try:
                files = manifest.verify(folder)
            except manifest.Damaged as reason:
                damaged[name] = str(reason)
                continue
            yield folder, list(files), damaged
            return
    if any(folders.values()) or ((run / STATUS).read_json() or {}).get("checkpoint_step"):
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in damaged.items())
        raise StorageError(
            f"This run has saved before, but no checkpoint in {checkpoints} is whole.{reasons}\n"
            f"Put one back from a backup, or delete {run} to start again from step 0."
        )
    yield None, [], damaged
