"""Calling webhooks. A call waits in the storage until it has succeeded, so it outlives the scheduler that made it."""

import html
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

from raytrain.errors import InputError, RaytrainError
from raytrain.service.listing import find_listed
from raytrain.service.queue import Queue
from raytrain.service.records import Record
from raytrain.storage import Location
from raytrain.storage.retries import brief_retries

GIVE_UP_SECONDS = 24 * 3600
_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 300
_TIMEOUT_SECONDS = 10


class Call(Record):
    """One POST that has yet to succeed."""

    url: str | None
    """The run's own webhook, or None for the scheduler's, whose address is never stored."""
    body: dict[str, Any]


def checked_url(url: str) -> str:
    """Return the address of a webhook. The message for a bad one does not quote it, since it may hold a secret."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            parts.hostname.encode("idna")  # this refuses a name with an empty part
            return url
    raise InputError("A webhook is an address that starts with https:// or http://.")


class Outbox:
    """Stores calls, and makes them in a thread for the length of a block, so that a slow server delays no run."""

    def __init__(self, queue: Queue, url: str | None, say: Callable[[str], None]) -> None:
        self._folder = queue.folder / "outbox"
        self._url = url
        self._say = say
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._deliver, daemon=True, name="webhooks")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(_TIMEOUT_SECONDS)

    def post(self, id: str, event: str, run: Location, error: str | None, own_url: str | None) -> None:
        """Tell both webhooks of an event. An error's message is left out, since it may quote a user's data."""
        if not (own_url or self._url):
            return
        listed = find_listed(run)
        facts = ("kind", "owner", "step", "total_steps", "metric", "score", "worker_hours", "cost")
        body = {"id": id, "event": event, "name": run.name, "folder": str(run), "time": time.time(), "error": error}
        body |= {key: getattr(listed, key, None) for key in facts}
        # Slack and its like show `text`, and read angle brackets in it as links and mentions.
        body["text"] = html.escape(f"raytrain: {run.name} ({body['owner']}) has {event}.", quote=False)
        if self._url:
            Call(url=None, body=body).write(self._folder / f"{id}.json")
        if own_url and own_url != self._url:
            Call(url=own_url, body=body).write(self._folder / f"{id}-own.json")
        self._wake.set()

    def _deliver(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not self._closed:
            self._wake.clear()
            try:
                with brief_retries(_TIMEOUT_SECONDS):
                    names = [name for name in self._folder.files() if name.endswith(".json")]
                    left = [name for name in names if not self._is_done(self._folder / name)]
            except RaytrainError:
                left = ["the storage has failed"]
            self._wake.wait(pause if left else None)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if left else _FIRST_PAUSE_SECONDS

    def _is_done(self, file: Location) -> bool:
        """Make a call, and remove it unless it is worth trying again."""
        call = Call.read(file)
        url = call and (call.url or self._url)
        if call and url and (fault := _send(url, call.body)):
            reason, may_pass = fault
            if may_pass and time.time() - call.body["time"] < GIVE_UP_SECONDS:
                self._say(f"{call.body['name']}: the webhook at {urlsplit(url).hostname} {reason}. Trying again.")
                return False
            self._say(f"{call.body['name']}: the webhook at {urlsplit(url).hostname} {reason}. Giving up.")
        file.delete()
        return True


def _send(url: str, body: dict[str, Any]) -> tuple[str, bool] | None:
    """Return None on success, or else what went wrong and whether that may pass."""
    import requests

    try:
        with requests.post(url, json=body, timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True) as answer:
            status = answer.status_code
    except requests.RequestException as error:  # its message holds the address
        return f"did not answer ({type(error).__name__})", True
    except Exception as error:  # noqa: BLE001 - one bad address must not end the calls to all others
        return f"cannot be called ({type(error).__name__})", False
    return None if status < 300 else (f"answered {status}", status >= 500 or status in (408, 429))
