"""MLflow, through its own client."""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.config.trackers import MlflowSettings
from raytrain.runs.tracking.tracker import Connection, MetricsRow, TrackedRun, Tracker

KEY_TAG = "raytrain.key"

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_TOKEN_VARIABLE = "MLFLOW_TRACKING_TOKEN"
_LONGEST_KEY = 250
_LONGEST_VALUE = 6000

_setup_locks: dict[str | None, threading.Lock] = defaultdict(threading.Lock)
"""By tracking URI. A sweep's trials would otherwise race to create the experiment, or the tables of a new database."""
_replaced_token: dict[str, str] = {}
"""What the environment held before a job's own token was put there."""


class MlflowTracker(Tracker):
    """A run in MLflow. It keeps the last step of each metric, and that is what decides which points are sent."""

    settings: MlflowSettings

    def __init__(self, settings: MlflowSettings, run: TrackedRun) -> None:
        super().__init__(settings, run)
        self._uri = settings.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._experiment_id = None if settings.experiment_name else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment = settings.experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or run.experiment
        self._client: Any = None
        self._run_id = ""
        self._last_steps: dict[str, int] = {}
        _use_token(settings.tracking_token.get_secret_value() if settings.tracking_token else None)
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # that URL may hold a password

    @property
    def destination(self) -> object:
        return [self._uri, self._experiment_id or self._experiment]

    def connect(self, key: str, run_id: str | None) -> Connection:
        with _setup_locks[self._uri]:
            from mlflow import MlflowClient

            self._client = MlflowClient(self._uri)
            experiment_id = self._experiment_id or self._find_or_create_experiment()
        run = self._find_run(experiment_id, key, run_id) or self._create_run(experiment_id, key)
        self._run_id = run.info.run_id
        if run.info.status != "RUNNING":
            self._client.update_run(self._run_id, status="RUNNING")
        self._log_settings(run.data.params)
        # `run.data.metrics` has only the values, and a metric's whole history may be millions of points.
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        train_steps = [step for name, step in self._last_steps.items() if name.startswith("train/")]
        return Connection(self._run_id, max(train_steps, default=0))

    def log(self, rows: Sequence[MetricsRow]) -> None:
        from mlflow.entities import Metric

        points = [
            Metric(_valid_key(name), value, round(row.time * 1000), row.step)
            for row in rows
            for name, value in row.values.items()
            if row.step > self._last_steps.get(_valid_key(name), -1)
        ]
        self._client.log_batch(self._run_id, metrics=points, synchronous=True)
        self._last_steps |= {point.key: point.step for point in points}

    def end(self, state: str, final: Mapping[str, float]) -> None:
        self.log([MetricsRow(int(final.get("final/steps", 0)), time.time(), dict(final), evaluated=True)])
        self._client.set_terminated(self._run_id, _STATUSES[state])

    def _find_or_create_experiment(self) -> str:
        experiment = self._client.get_experiment_by_name(self._experiment)
        return str(experiment.experiment_id if experiment else self._client.create_experiment(self._experiment))

    def _find_run(self, experiment_id: str, key: str, run_id: str | None) -> Any:
        """Return the run with this key in this experiment, unless there is none or it has been deleted."""
        from mlflow.exceptions import MlflowException

        if run_id:
            try:
                run = self._client.get_run(run_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
            else:
                if run.info.experiment_id == experiment_id and run.info.lifecycle_stage == "active":
                    return run
        found = self._client.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{key}'", max_results=1)
        return self._client.get_run(found[0].info.run_id) if found else None

    def _create_run(self, experiment_id: str, key: str) -> Any:
        tags = {KEY_TAG: key, "trial_name": self.run.name}  # the second is the tag that Ray's own callback sets
        if self.run.group:
            tags["raytrain.group"] = self.run.group
        return self._client.create_run(experiment_id, tags=tags, run_name=self.run.name)

    def _log_settings(self, logged: Mapping[str, str]) -> None:
        """MLflow refuses to change a param, so one that has changed on a resume keeps its first value."""
        from mlflow.entities import Param, RunTag

        params = {_valid_key(key): str(value)[:_LONGEST_VALUE] for key, value in self.run.params.items()}
        self._client.log_batch(
            self._run_id,
            params=[Param(key, value) for key, value in params.items() if key not in logged],
            tags=[RunTag(key, str(value)) for key, value in (self.settings.tags or {}).items()],
            synchronous=True,
        )


def _valid_key(key: str) -> str:
    """Replace the characters that MLflow refuses in a name, such as the one in `recall@10`."""
    return re.sub(r"[^\w./ -]", "_", key.replace("@", "_at_"))[:_LONGEST_KEY]


def _use_token(token: str | None) -> None:
    """MLflow's client takes a token only from the environment. A later job must not send it to another server."""
    if token:
        _replaced_token.setdefault(_TOKEN_VARIABLE, os.environ.get(_TOKEN_VARIABLE, ""))
        os.environ[_TOKEN_VARIABLE] = token
    elif _replaced_token:
        os.environ[_TOKEN_VARIABLE] = _replaced_token.pop(_TOKEN_VARIABLE)
