"""Weights & Biases, through its own client."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raytrain.config.trackers import WandbSettings
from raytrain.runs.tracking.tracker import Connection, MetricsRow, TrackedRun, Tracker

_CLIENT_SETTINGS = {
    # By default the client uploads what is printed, the command line with any secret on it, and the state of git.
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "x_disable_stats": True,  # they would be the driver's, which does not train
    "silent": True,
    "finish_timeout_raises": True,
}
_PASSED_TO_INIT = {"entity", "job_type", "notes", "tags", "mode", "dir", "force"}
_PASSED_TO_INIT |= {"config_exclude_keys", "config_include_keys"}

_setup_lock = threading.Lock()  # a sweep's trials share one client


class WandbTracker(Tracker):
    """A run in Weights & Biases, whose steps are raytrain's.

    W&B takes a step only once. So a step waits here until it is evaluated, a later one comes or the run finishes.
    """

    settings: WandbSettings

    def __init__(self, settings: WandbSettings, run: TrackedRun) -> None:
        super().__init__(settings, run)
        self.patience = settings.upload_timeout + 5
        self._project = settings.project or os.environ.get("WANDB_PROJECT") or run.experiment
        self._wandb_run: Any = None
        self._next_step = 0
        self._waiting_row: MetricsRow | None = None

    @property
    def destination(self) -> object:
        settings = self.settings
        server = (settings.settings or {}).get("base_url") or os.environ.get("WANDB_BASE_URL")
        entity = settings.entity or os.environ.get("WANDB_ENTITY")
        return [server, entity, self._project, settings.mode or os.environ.get("WANDB_MODE")]

    def connect(self, key: str, run_id: str | None) -> Connection:
        """An offline run cannot be continued. It starts at step 0, so that its new folder gets the whole history."""
        if self._wandb_run is None:
            with _setup_lock:
                self._wandb_run = self._init(key)
        self._next_step = self._wandb_run.step
        self._waiting_row = None
        return Connection(key, max(self._next_step - 1, 0))

    def log(self, rows: Sequence[MetricsRow]) -> None:
        for row in rows:
            if self._waiting_row and self._waiting_row.step < row.step:
                self._commit(self._waiting_row)
            self._waiting_row = row
            if row.evaluated:
                self._commit(row)

    def end(self, state: str, final: Mapping[str, float]) -> None:
        """W&B has no state for a run that was stopped, so that one ends as preempted."""
        if state == "finished" and self._waiting_row:
            self._commit(self._waiting_row)
        self._wandb_run.summary.update(self._included(final) | {"state": state})
        if state == "stopped":
            self._wandb_run.mark_preempting()
        self._wandb_run.finish(exit_code=0 if state == "finished" else 1)

    def _commit(self, row: MetricsRow) -> None:
        if row.step >= self._next_step:
            self._wandb_run.log(self._included(row.values), step=row.step, commit=True)
            self._next_step = row.step + 1

    def _included(self, values: Mapping[str, Any]) -> dict[str, Any]:
        folders = tuple(f"{name}/" for name in self.settings.excludes)
        return {key: value for key, value in values.items() if not f"{key}/".startswith(folders)}

    def _init(self, key: str) -> Any:
        import wandb

        settings = self.settings
        client_settings = _CLIENT_SETTINGS | {"finish_timeout": settings.upload_timeout} | (settings.settings or {})
        client_settings["stop_fn"] = lambda: None  # or the tracker could interrupt the driver
        if api_key := self._api_key():
            client_settings["api_key"] = api_key
        elif "api_key" not in client_settings:
            self._require_login()
        given = {name: value for name, value in settings if name in _PASSED_TO_INIT and value}
        return wandb.init(
            id=key,
            resume="allow",
            reinit="create_new",
            project=self._project,
            name=settings.name or self.run.name,
            group=settings.group or os.environ.get("WANDB_RUN_GROUP") or self.run.group,
            config=self._included(self.run.params) | (settings.config or {}),
            allow_val_change=True,
            settings=wandb.Settings(**client_settings),
            **given,
        )

    def _api_key(self) -> str | None:
        if self.settings.api_key_file:
            return Path(self.settings.api_key_file).expanduser().read_text().partition("\n")[0].strip()
        return self.settings.api_key.get_secret_value() if self.settings.api_key else None

    def _require_login(self) -> None:
        """Without a key, `wandb.init` would ask for one on the terminal, from behind the live view."""
        import wandb

        overrides = self.settings.settings or {}
        mode = self.settings.mode or overrides.get("mode") or wandb.setup().settings.mode
        if mode in ("online", "shared") and not wandb.login(host=overrides.get("base_url"), prompt=False, verify=False):
            raise PermissionError("there is no API key; set WANDB_API_KEY, or run `wandb login`")
