"""The scheduler's side of its agent: keeping one running on the cluster, and reading what it reports."""

import uuid
from collections.abc import Callable

from raytrain.cluster.jobs_api import UNDER_WAY, JobsApi
from raytrain.service import cluster_view
from raytrain.service.cluster_view import ClusterView
from raytrain.service.queue import Queue

_SILENT_SECONDS = 90
_ASK_RAY_SECONDS = 2
_RETRY_SECONDS = 10


class AgentJob:
    """The agent's Ray job. One that an earlier scheduler started is kept."""

    def __init__(self, queue: Queue, jobs: JobsApi, job: str) -> None:
        self.job = job
        self.trouble = ""
        self._queue = queue
        self._jobs = jobs
        self._is_running = False
        self._last_time = 0.0
        self._heard_at: float | None = None
        self._ask_at = float("-inf")

    def keep_alive(self, now: float, announce: Callable[[str], None]) -> None:
        """Start an agent if there is none. `announce` publishes its id, without which it would end at once."""
        if now < self._ask_at:
            return
        was_running = self._is_running
        self._is_running = False
        status = self._jobs.status(self.job) if self.job else None
        is_silent = was_running and self._heard_at is not None and now - self._heard_at > _SILENT_SECONDS
        self._ask_at = now + _ASK_RAY_SECONDS
        if status in UNDER_WAY and not is_silent:
            self._is_running = True
            return
        if status in ("FAILED", "SUCCEEDED") and self._heard_at is None and was_running:
            last_words = self._jobs.last_words(self.job).rpartition("\n")[2]
            self.trouble = f"The scheduler's agent ended on the head without a report. {last_words}"
            self._ask_at = now + _RETRY_SECONDS
            return
        self.job = f"raytrain-agent-{uuid.uuid4().hex[:8]}"
        self._heard_at = None
        announce(self.job)
        self._jobs.start(self.job, "raytrain.service.agent", [str(self._queue.storage), self.job], {})
        self._is_running = True

    def view(self, now: float) -> ClusterView | None:
        view = ClusterView.read(self._queue.folder / cluster_view.FILE) if self._is_running else None
        if view is None or view.agent != self.job:
            return None
        if view.time != self._last_time:
            self._last_time = view.time
            self._heard_at = now
        self.trouble = ""
        return view
