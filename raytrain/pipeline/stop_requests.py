"""`raytrain stop` leaves a file in a run's folder, and the run's driver, however it was started, watches for it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raytrain.errors import StorageError
from raytrain.pipeline.signals import StopSignal
from raytrain.process import current_owner
from raytrain.runs.layout import STOP
from raytrain.storage import Location
from raytrain.storage.retries import brief_retries


def request_stop(folder: Location, by: str | None = None) -> None:
    (folder / STOP).write_json({"time": time.time(), "by": by or current_owner()})


def stop_is_requested(folder: Location) -> bool:
    return (folder / STOP).is_file()


def withdraw_stop(folder: Location) -> None:
    """Remove the request, which stands until someone asks for the run again."""
    if stop_is_requested(folder):  # a finished run may be on storage that cannot be written
        (folder / STOP).delete()


@contextmanager
def heeding_stop_requests(folder: Location, overrule_earlier: bool) -> Iterator[None]:
    """Have the work in the block save and stop once there is a request in the folder."""
    if overrule_earlier:
        withdraw_stop(folder)
    stop = StopSignal()
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.25 if folder.path else 2):
            with brief_retries(), suppress(StorageError):  # the run reports an outage itself
                if stop_is_requested(folder):
                    stop.send()
                    return

    threading.Thread(target=watch, daemon=True, name="stop-requests").start()
    try:
        with stop.shared():
            yield
    finally:
        over.set()
