"""The Tune experiment that users see: its files in the sweep's folder, and the calls to their Tune callbacks.

It has one Tune trial for each trial of the sweep, however often that is paused, restarted or resumed, and one result
for each evaluation. Heartbeats and shared stages are left out. raytrain never reads these files back.
"""

import copy
import csv
import io
import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray.tune.experiment import Trial as TuneTrial

from raytrain.cluster.compat.tune import ERROR_FILE, STATE_FILE, TrialSnapshot, TuneTrialFactory, state_file
from raytrain.storage import Location
from raytrain.storage.location import without_nan
from raytrain.storage.retries import in_parallel
from raytrain.sweep.experiment.analysis import THREADS, TUNE, TrialHistory, read_histories
from raytrain.sweep.experiment.callbacks import TuneCallbacks
from raytrain.sweep.experiment.filesystem import filesystem_and_path
from raytrain.sweep.hyperparameters import write_hyperparameters
from raytrain.sweep.state import SweepState
from raytrain.sweep.trial_runner import TrialReport

_PARAMS, _RESULTS, _PROGRESS = "params.json", "result.json", "progress.csv"
_OWN_FILES = (_PARAMS, _RESULTS, _PROGRESS, ERROR_FILE)

# The state file lists every trial. A small one is written at each change, and a larger one the less often.
_SMALL_STATE_BYTES = 500_000
_STATE_BYTES_PER_SECOND = 200_000


@dataclass
class _Entry:
    """One trial of the experiment."""

    history: TrialHistory
    snapshot: TrialSnapshot
    tune_trial: TuneTrial
    ended: bool
    """Whether callbacks have been told of its end, or it had ended before this command."""
    started: bool = False
    """Whether callbacks have been told of its start during this command."""
    dispatched: bool = False
    """Whether the pool has it. A trial that was just pruned or paused runs on until it has saved."""
    running: bool = False
    """Whether the pool has it, and its actor is alive."""
    serialized: str = ""
    checksums: dict[str, int] = field(default_factory=dict)
    """The hash of each of its files as last written."""

    @property
    def status(self) -> str:
        return str(TuneTrial.RUNNING) if self.running else self.history.tune_status


class TuneExperiment:
    """Keeps Tune's files and the user's Tune callbacks in step with a sweep's state.

    Files are written before callbacks are called. `may_write` raises if this driver has lost the sweep to another. On
    an object store, `scratch` holds the files that callbacks write until they are uploaded.
    """

    def __init__(
        self,
        state: SweepState,
        folder: Location,
        callbacks: TuneCallbacks,
        scratch: Path,
        may_write: Callable[[], None],
    ) -> None:
        self.callbacks = callbacks
        self._state = state
        self._folder = folder
        self._may_write = may_write
        self._factory = TuneTrialFactory(*filesystem_and_path(folder), local_folder=folder.path or scratch)
        self._entries: dict[str, _Entry] = {}
        self._tune_trials: list[TuneTrial] = []
        self._iteration = 0
        self._state_changed = True
        self._next_state_write = -math.inf
        self._add_new_trials()
        for entry in self._entries.values():
            entry.ended = entry.history.trial.has_ended
        self.flush()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the callbacks up, and end them afterwards. Enter this once the cluster is up, since they may use Ray."""
        count = len(self._entries)
        self.callbacks.call("setup", stop=None, num_samples=count, total_num_samples=count)
        try:
            yield
        finally:
            self.callbacks.call("on_experiment_end", trials=self._tune_trials)
        for entry in self._entries.values():
            self._upload_callback_files(entry)

    def on_dispatch(self, name: str) -> None:
        """Prepare the folders of a trial that is about to be given to an actor."""
        if entry := self._entries.get(name):
            entry.dispatched = True
            history = entry.history
            write_hyperparameters(history.run, history.config, history.metric)
            (self._folder / TUNE / name / ERROR_FILE).delete()  # left by an earlier failure, if it is being retried

    def on_report(self, report: TrialReport) -> None:
        """Take in a report that the controller has acted on."""
        if entry := self._entries.get(report.name):
            self._follow(entry, report)
        self.update()

    def on_actor_lost(self, name: str) -> None:
        entry = self._entries.get(name)
        if entry and entry.running:
            entry.history.reload()  # its last reports may have been lost with it
            self._store(entry)
            self._call("on_trial_recover", entry)
            entry.running = False

    def update(self) -> None:
        """Catch up with the controller, which draws, fails and prunes trials even when they do not report."""
        self._add_new_trials()
        for entry in self._entries.values():
            if entry.status != entry.snapshot.status:
                self._store(entry)
            if entry.history.trial.has_ended and not entry.dispatched and not entry.ended:
                self._end(entry)
        self._write_state_if_due()

    def tick(self) -> None:
        """Count one turn of the pool's loop."""
        self.callbacks.call("on_step_begin", iteration=self._iteration, trials=self._tune_trials)
        self._write_state_if_due()
        self._iteration += 1
        self.callbacks.call("on_step_end", iteration=self._iteration, trials=self._tune_trials)

    def flush(self) -> None:
        """Write the state file now, if it is behind."""
        if not self._state_changed:
            return
        content = state_file([entry.serialized for entry in self._entries.values()])
        self._may_write()
        (self._folder / STATE_FILE).write(content)
        self._state_changed = False
        if len(content) > _SMALL_STATE_BYTES:
            self._next_state_write = time.monotonic() + len(content) / _STATE_BYTES_PER_SECOND

    def _follow(self, entry: _Entry, report: TrialReport) -> None:
        history = entry.history
        if not entry.running:
            entry.running = True
            self._store(entry)
            self._start(entry)
            if entry.snapshot.checkpoint:
                self._call("on_trial_restore", entry)

        old_checkpoint = entry.snapshot.checkpoint
        evaluated = False
        if report.ending:
            history.reload()
        elif report.dev is not None:
            history.add_evaluation(report.step, report.dev)
            evaluated = True
        saved = report.status is not None and report.status.checkpoint_step > history.checkpoint_step
        if saved:
            history.find_checkpoint()
        if not (report.ending or evaluated or saved):
            return  # it is only a heartbeat

        self._store(entry)
        results = entry.snapshot.results
        if evaluated or (results and results[-1]["done"]):
            self._call("on_trial_result", entry, result=copy.deepcopy(results[-1]))
        if entry.snapshot.checkpoint not in (None, old_checkpoint):
            self._call("on_checkpoint", entry, checkpoint=entry.tune_trial.checkpoint)
            self._call("on_trial_save", entry)
        if report.ending:
            entry.dispatched = False
            entry.running = False

    def _start(self, entry: _Entry) -> None:
        if self.callbacks and not entry.started:
            self._download_callback_files(entry)
        entry.started = True
        self._call("on_trial_start", entry)

    def _end(self, entry: _Entry) -> None:
        if not entry.started:  # Ray's loggers fail on the end of a trial whose start they have not seen
            self._start(entry)
        entry.ended = True
        self._call("on_trial_error" if entry.history.trial.status == "failed" else "on_trial_complete", entry)
        self._upload_callback_files(entry)

    def _call(self, hook: str, entry: _Entry, **arguments: Any) -> None:
        if self.callbacks:
            self._write_state_if_due()
        self.callbacks.call(
            hook, iteration=self._iteration, trials=self._tune_trials, trial=entry.tune_trial, **arguments
        )

    def _add_new_trials(self) -> None:
        new = [(setting, trial) for setting, trial in self._state.trials() if trial.name not in self._entries]
        if not new:
            return
        for history in read_histories(self._folder, self._state, new):
            snapshot = history.snapshot(history.tune_status)
            self._entries[snapshot.name] = _Entry(history, snapshot, self._factory.make(snapshot), ended=False)
        self._may_write()
        in_parallel(self._write_files, [self._entries[trial.name] for _, trial in new], threads=THREADS)
        # A new seed takes its place beside the others of its setting.
        self._entries = {trial.name: self._entries[trial.name] for _, trial in self._state.trials()}
        self._tune_trials = [entry.tune_trial for entry in self._entries.values()]

    def _store(self, entry: _Entry) -> None:
        entry.snapshot = entry.history.snapshot(entry.status)
        self._factory.update(entry.tune_trial, entry.snapshot)
        self._may_write()
        self._write_files(entry)

    def _write_files(self, entry: _Entry) -> None:
        """Write those of a trial's files that have changed. Each is replaced whole, so a kill leaves no half line."""
        for name, text in _files_of(entry.snapshot, entry.history.trial.error).items():
            if entry.checksums.get(name) != hash(text):
                (self._folder / entry.snapshot.folder / name).write(text.encode())
                entry.checksums[name] = hash(text)
        entry.serialized = self._factory.serialize(entry.snapshot)
        self._state_changed = True

    def _write_state_if_due(self) -> None:
        if time.monotonic() >= self._next_state_write:
            self.flush()

    def _download_callback_files(self, entry: _Entry) -> None:
        """Fetch what callbacks wrote for a trial during earlier commands, so that they can append to it."""
        if self._folder.path:
            return
        stored = self._folder / entry.snapshot.folder
        local = Path(entry.tune_trial.local_path)
        local.mkdir(parents=True, exist_ok=True)
        for name in stored.files():
            if name not in _OWN_FILES:
                (local / name).parent.mkdir(parents=True, exist_ok=True)
                (local / name).write_bytes((stored / name).read() or b"")

    def _upload_callback_files(self, entry: _Entry) -> None:
        if self._folder.path or not entry.started:
            return
        local = Path(entry.tune_trial.local_path)
        for file in local.rglob("*"):
            name = file.relative_to(local).as_posix()
            if file.is_file() and name not in _OWN_FILES:
                self._may_write()
                (self._folder / entry.snapshot.folder / name).upload(file)


def _files_of(snapshot: TrialSnapshot, error: str | None) -> dict[str, str]:
    """Return the text of each file that Tune's default loggers would write for a trial, less their pickle."""
    results = without_nan(snapshot.results)
    files = {
        _PARAMS: json.dumps(snapshot.config, indent=2, sort_keys=True),
        _RESULTS: "".join(json.dumps(result) + "\n" for result in results),
        _PROGRESS: _as_csv(results),
    }
    if error:
        files[ERROR_FILE] = error
    return files


def _as_csv(results: list[dict[str, Any]]) -> str:
    if not results:
        return ""
    columns = list(dict.fromkeys(key for result in results for key in result if key != "config"))
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(results)
    return text.getvalue()
