"""How a driver, however it was started, can be seen and stopped through the storage.

For as long as its command lasts, it keeps a file in `<storage>/.queue/drivers`. That shows it to `raytrain list`
while it holds no lease, as when it prepares its data. It also watches for the file that `raytrain stop` leaves.
"""

import json
import math
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from raytrain.errors import StorageError
from raytrain.pipeline.signals import StopSignal
from raytrain.process import current_owner
from raytrain.runs.layout import QUEUE, STOP
from raytrain.runs.status import SILENT_AFTER_SECONDS
from raytrain.storage import Location
from raytrain.storage.location import parse_json
from raytrain.storage.processes import is_alive, this_process
from raytrain.storage.retries import brief_retries, in_parallel

_RENEW_SECONDS = 15
_ABANDONED_SECONDS = 24 * 3600


class Presence(NamedTuple):
    """A driver that is alive."""

    kind: str
    """`run` or `sweep`."""
    owner: str
    started: float


def drivers_in(storage: Location) -> dict[str, Presence]:
    """Return the live driver of each run that has one, by the run's name."""

    def read(name: str) -> tuple[str, Presence] | None:
        file = storage / QUEUE / "drivers" / name
        with suppress(StorageError, KeyError, TypeError):  # it may be damaged, or closed to this user
            found = parse_json(file.read())
            silence = time.time() - found["time"]
            if is_alive(found) is False or silence > _ABANDONED_SECONDS:
                file.delete()
            elif silence < SILENT_AFTER_SECONDS:
                return found["name"], Presence(found["kind"], found["owner"], found["started"])
        return None

    return dict(filter(None, in_parallel(read, (storage / QUEUE / "drivers").files(), threads=16)))


def request_stop(folder: Location, by: str | None = None) -> None:
    (folder / STOP).write_json({"time": time.time(), "by": by or current_owner()})


def stop_is_requested(folder: Location) -> bool:
    return (folder / STOP).is_file()


def withdraw_stop(folder: Location) -> None:
    """Remove the request, which stands until someone asks for the run again."""
    if stop_is_requested(folder):  # a finished run may be on storage that cannot be written
        (folder / STOP).delete()


@contextmanager
def present_in_storage(folder: Location, kind: str, overrule_stop: bool) -> Iterator[None]:
    """Show that this process drives the run in a folder, and have the work in the block stop once it is asked to."""
    if overrule_stop:
        withdraw_stop(folder)
    file = folder.parent / QUEUE / "drivers" / f"{uuid.uuid4().hex}.json"
    keys = {"name": folder.name, "kind": kind, "owner": current_owner(), "started": time.time()} | this_process()
    stop = StopSignal()
    over = threading.Event()

    def watch() -> None:
        """Every failure is passed over here, since the run reports an outage itself."""
        renewed_at = float("-inf")
        while not over.wait(0.25 if folder.path else 1):
            with brief_retries(), suppress(StorageError, OSError):
                if not stop.received() and stop_is_requested(folder):
                    stop.interrupt()
                if time.monotonic() - renewed_at > _RENEW_SECONDS:
                    renewed_at = time.monotonic()
                    file.write(json.dumps(keys | {"time": time.time()}).encode())
        if math.isfinite(renewed_at):
            with brief_retries(), suppress(StorageError):
                file.delete()

    watcher = threading.Thread(target=watch, daemon=True, name="presence")
    watcher.start()
    try:
        with stop.shared():
            yield
    finally:
        over.set()
        watcher.join(timeout=2)
