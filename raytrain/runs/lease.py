"""The lease, which lets only one driver at a time write to a run.

A holder creates `lease/<n>` and rewrites it every few seconds. A contender never compares clocks: it watches the
highest file, is refused if that changes, and otherwise creates `<n + 1>`, which only one contender can do.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Self

from raytrain.errors import InputError, StorageError
from raytrain.storage.location import Location, parse_json
from raytrain.storage.notices import warn
from raytrain.storage.processes import is_alive, this_process
from raytrain.storage.retries import brief_retries, retrying_while

EXPIRY_SECONDS = 15.0
_RELEASED = b'{"released": true}'


class LeaseHeld(InputError):
    """Another driver has the run."""


class Lease:
    """Holds a run for the length of a `with` block. Entering raises `LeaseHeld` if a live driver has the run."""

    def __init__(
        self, run: Location, expiry: float = EXPIRY_SECONDS, on_wait: Callable[[str], None] = lambda message: None
    ) -> None:
        self._run = run
        self._folder = run / "lease"
        self._expiry = expiry
        self._on_wait = on_wait
        self._holder = {"id": uuid.uuid4().hex} | this_process()
        self._number = 0
        self._renewed = 0.0
        self._lost = False
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True, name="lease")

    def __enter__(self) -> Self:
        last = _highest(self._folder)
        if last:
            self._wait_for_expiry(self._folder / str(last))
        self._number = last + 1
        if not (self._folder / str(self._number)).create(self._content()):
            raise LeaseHeld(f"Another driver has just started {self._run}. Let it run, or choose another name.")
        self._renewed = time.monotonic()
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join(self._expiry / 3)
        file = self._folder / str(self._number)
        try:
            with brief_retries():
                file.write(_RELEASED)
        except StorageError:
            if file.path:  # a full disk has room to write over the old bytes
                with suppress(OSError), file.path.open("r+b") as stream:  # or else the lease expires by itself
                    stream.write(_RELEASED)
                    stream.truncate()

    def check(self) -> None:
        """Raise if another driver has taken over, as it may while this one is frozen. Call this before writing."""
        if not self._lost and time.monotonic() - self._renewed > self._expiry / 2:
            self._renew()
        if self._lost:
            raise LeaseHeld(f"Another driver took over {self._run} while this one was unresponsive.")

    def guarding_retries(self) -> AbstractContextManager[None]:
        """A write may be retried for longer than the lease lasts, so in this block each retry is checked too."""

        def still_held() -> bool:
            self.check()
            return True

        return retrying_while(still_held)

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._expiry / 7) and not self._lost:
            with brief_retries(self._expiry / 7), suppress(StorageError):  # `check` reports it if it lasts
                self._renew()

    def _renew(self) -> None:
        began = time.monotonic()
        (self._folder / str(self._number)).write(self._content())
        self._lost = _highest(self._folder) > self._number
        self._renewed = began

    def _content(self) -> bytes:
        return json.dumps(self._holder | {"time": time.time()}).encode()

    def _wait_for_expiry(self, file: Location) -> None:
        first = file.read()
        holder = parse_json(first) or {}
        if first == _RELEASED or is_alive(holder) is False:
            return
        if first and not holder:
            warn(f"{file} is damaged, so it does not say which driver had the run.")
        who = f"process {holder['pid']} on {holder['host']}" if "pid" in holder else "an unknown process"
        self._on_wait(f"Waiting up to {self._expiry:.0f} s to see whether the last driver ({who}) is alive")
        deadline = time.monotonic() + self._expiry
        while time.monotonic() < deadline:
            time.sleep(self._expiry / 30)
            content = file.read()
            if content == _RELEASED:
                return
            if content != first:
                raise LeaseHeld(f"{self._run} is being run by {who}. Stop that driver, or choose another name.")


def seconds_since_renewal(run: Location) -> float | None:
    """Return the age of the lease, or None if no driver holds the run.

    This compares two machines' clocks, so no decision may rest on it.
    """
    holder = parse_json((run / "lease" / str(_highest(run / "lease"))).read()) or {}
    if "time" not in holder or is_alive(holder) is False:
        return None
    return time.time() - float(holder["time"])


def _highest(folder: Location) -> int:
    return max((int(name) for name in folder.files() if name.isdigit()), default=0)
