"""Every use of a private part of Ray Tune. `pyproject.toml` holds Ray to one minor version for their sake.

Tune's own list of trials lasts for one `Tuner.fit`, and only its pickles can bring it back. A sweep resumes from JSON,
so it builds the `Trial` objects of its experiment here, from plain data. Nothing here loads a pickle.
"""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import pandas
from pyarrow.fs import FileSystem, LocalFileSystem
from ray.train._internal.session import _TrainingResult
from ray.train._internal.storage import StorageContext
from ray.tune import Checkpoint, ExperimentAnalysis, PlacementGroupFactory, ResultGrid
from ray.tune.execution import tune_controller
from ray.tune.experiment import Trial
from ray.tune.utils.object_cache import _ObjectCache

from raytrain.storage.local import scratch_folder

STATE_FILE = "experiment_state-sweep.json"
"""`ExperimentAnalysis` opens the last name that matches `experiment_state-*.json`."""
ERROR_FILE = "error.txt"


@dataclass(frozen=True)
class TrialSnapshot:
    """All that Tune knows of one trial at one moment. Paths are relative to the experiment's folder."""

    name: str
    folder: str
    config: dict[str, Any]
    status: str
    """One of the constants of Tune's `Trial`, such as `TERMINATED`."""
    results: list[dict[str, Any]]
    checkpoint: str | None
    checkpoint_metrics: dict[str, Any]


class TuneTrialFactory:
    """Builds the Tune trials of the experiment at `path` in `filesystem`. It neither reads nor writes that folder.

    Callbacks keep their own files under `local_folder`, which they find through `trial.local_path`.
    """

    def __init__(self, filesystem: FileSystem, path: str, local_folder: Path | None = None) -> None:
        self._filesystem = filesystem
        self._path = PurePosixPath(path)
        self._local_folder = local_folder
        with scratch_folder() as scratch:  # the constructor writes a file, to see whether it can
            self._storage = StorageContext(str(scratch), self._path.name, storage_filesystem=LocalFileSystem())
        self._storage.storage_fs_path = str(self._path.parent)

    def make(self, snapshot: TrialSnapshot) -> Trial:
        trial = self._build(_LocalTrial if self._local_folder else Trial, snapshot, self._filesystem)
        if self._local_folder:
            trial.local_folder = self._local_folder
        return trial

    def update(self, trial: Trial, snapshot: TrialSnapshot) -> None:
        """Bring a trial up to date in place, since callbacks use the object itself as a key."""
        start_time = trial.run_metadata.start_time
        trial.run_metadata = self.make(snapshot).run_metadata
        trial.run_metadata.start_time = start_time
        trial.set_status(snapshot.status)

    def serialize(self, snapshot: TrialSnapshot) -> str:
        """Return a trial's entry for `state_file`.

        Tune pickles the file system into it, and swaps that for the reader's own. So the local one stands in, and no
        credential is stored.
        """
        return json.dumps(self._build(Trial, snapshot, LocalFileSystem()).get_json_state())

    def result_grid(self, snapshots: list[TrialSnapshot], metric: str | None, mode: str | None) -> ResultGrid:
        results = {snapshot.name: snapshot.results for snapshot in snapshots}
        trials = [self.make(snapshot) for snapshot in snapshots]
        analysis = _AnalysisInMemory(
            results,
            str(self._path / STATE_FILE),
            storage_filesystem=self._filesystem,
            trials=trials,
            default_metric=metric,
            default_mode=mode,
        )
        return ResultGrid(analysis)

    def _build(self, kind: type[Trial], snapshot: TrialSnapshot, filesystem: FileSystem) -> Trial:
        config = copy.deepcopy(snapshot.config)
        trial = kind(
            "raytrain",
            config=config,
            evaluated_params=config,
            trial_id=snapshot.name,
            storage=self._storage,  # the trial takes a copy
            stub=True,
            _setup_default_resource=False,
        )
        trial.storage.storage_filesystem = filesystem
        trial.storage.trial_dir_name = snapshot.folder
        trial.relative_logdir = snapshot.folder
        trial.custom_trial_name = snapshot.name
        trial.placement_group_factory = PlacementGroupFactory([{"CPU": 1}])  # a trial without one cannot be loaded
        trial.run_metadata.last_result = {"config": config}  # `Result.config` looks for it here
        for result in snapshot.results:
            trial.update_last_result(result | {"config": config})
        if snapshot.checkpoint:
            checkpoint = Checkpoint(str(self._path / snapshot.checkpoint), filesystem)
            trial.on_checkpoint(_TrainingResult(checkpoint, snapshot.checkpoint_metrics | {"config": config}))
        if snapshot.status == Trial.ERROR:
            trial.run_metadata.error_filename = ERROR_FILE
        trial.set_status(snapshot.status)
        return trial


def state_file(entries: list[str]) -> bytes:
    """Return the content of `STATE_FILE`, from what `TuneTrialFactory.serialize` gave for each trial."""
    return f'{{"trial_data": [{", ".join(entries)}]}}'.encode()


class _LocalTrial(Trial):
    """A trial whose local files go to a folder of our choice, where Tune's would go to Ray's temporary one."""

    local_folder: Path

    @property
    def local_experiment_path(self) -> str:
        return str(self.local_folder)

    @property
    def local_path(self) -> str:
        return str(self.local_folder / self.relative_logdir)


class _AnalysisInMemory(ExperimentAnalysis):
    """An analysis that is given its trials and their results, and so reads no file of Tune's."""

    def __init__(self, results: dict[str, list[dict[str, Any]]], *arguments: Any, **options: Any) -> None:
        self._results = results
        super().__init__(*arguments, **options)

    def _load_trials(self) -> list[Trial]:
        return []  # Tune calls this if it is given no trials, and would load the pickles of the state file

    def _fetch_trial_dataframe(self, trial: Trial) -> pandas.DataFrame:
        return pandas.json_normalize(self._results[trial.trial_id], sep="/")


@contextmanager
def keeping_an_idle_actor_only_while(allowed: Callable[[], bool]) -> Iterator[None]:
    """Let a `Tuner` that starts in this block keep an actor for its next trial only while `allowed` says so.

    Tune otherwise holds one idle actor, with its CPU and its GPU, until the search ends.
    """

    class Cache(_ObjectCache):
        _may_keep_one = property(lambda self: allowed(), lambda self, value: None)

    tune_controller._ObjectCache = Cache
    try:
        yield
    finally:
        tune_controller._ObjectCache = _ObjectCache
