"""One live driver for each run.

A holder creates `lease/<n>` and rewrites it every few seconds. A contender never compares clocks: it watches the
highest file, is refused if that changes, and otherwise creates `<n + 1>`, which only one contender can do.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import psutil

from raytrain.errors import InputError, StorageError
from raytrain.storage.location import Location

EXPIRY_SECONDS = 15.0
_RELEASED = b'{"released": true}'


class Lease:
    def __init__(
        self, run: Location, expiry: float = EXPIRY_SECONDS, on_wait: Callable[[str], None] = lambda message: None
    ) -> None:
        self._run, self._folder, self._expiry, self._on_wait = run, run / "lease", expiry, on_wait
        self._holder = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid(), "pids": _pid_space()}
        self._number = 0
        self._renewed = 0.0
        self._lost = False
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep, daemon=True, name="lease")

    def __enter__(self) -> Self:
        last = self._highest()
        if last:
            self._outwait(self._folder / str(last))
        self._number = last + 1
        if not (self._folder / str(self._number)).create(self._content()):
            raise InputError(f"Another driver has just started {self._run}. Let it run, or choose another name.")
        self._renewed = time.monotonic()
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(StorageError):  # the lease then expires by itself
            (self._folder / str(self._number)).write(_RELEASED)

    def check(self) -> None:
        """Call before writing. Raises if another driver has taken over, as it may while this one is frozen."""
        if not self._lost and time.monotonic() - self._renewed > self._expiry / 2:
            self._renew()
        if self._lost:
            raise InputError(f"Another driver took over {self._run} while this one was unresponsive.")

    def _keep(self) -> None:
        while not self._released.wait(self._expiry / 7) and not self._lost:
            with suppress(StorageError):  # `check` reports it if it lasts
                self._renew()

    def _renew(self) -> None:
        began = time.monotonic()
        (self._folder / str(self._number)).write(self._content())
        self._lost = self._highest() > self._number
        self._renewed = began

    def _content(self) -> bytes:
        return json.dumps(self._holder | {"time": time.time()}).encode()

    def _highest(self) -> int:
        return max((int(name) for name in self._folder.files() if name.isdigit()), default=0)

    def _outwait(self, file: Location) -> None:
        first = file.read()
        holder = json.loads(first) if first else {}
        if first == _RELEASED or _died_here(holder):
            return
        who = f"process {holder.get('pid')} on {holder.get('host')}"
        self._on_wait(f"Waiting up to {self._expiry:.0f} s to see whether the last driver ({who}) is alive")
        deadline = time.monotonic() + self._expiry
        while time.monotonic() < deadline:
            time.sleep(self._expiry / 30)
            if (content := file.read()) == _RELEASED:
                return
            if content != first:
                raise InputError(f"{self._run} is being run by {who}. Stop that driver, or choose another name.")


def _pid_space() -> list[Any]:
    """Equal for two processes only if they can see each other's ids. Containers may share a host name."""
    try:
        return [socket.gethostname(), round(psutil.boot_time()), os.stat("/proc/self/ns/pid").st_ino]  # noqa: PTH116
    except FileNotFoundError:
        return [socket.gethostname(), round(psutil.boot_time())]


def _died_here(holder: dict[str, Any]) -> bool:
    return holder.get("pids") == _pid_space() and not psutil.pid_exists(holder["pid"])
