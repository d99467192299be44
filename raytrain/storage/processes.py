"""Identifying the process that left something in storage, to tell later whether it has died."""

import os
import socket
from typing import Any

import psutil


def this_process() -> dict[str, Any]:
    """Return a description of this process that can be stored, and later given to `is_alive`."""
    return {"host": socket.gethostname(), "pid": os.getpid(), "pids": pid_space()}


def pid_space() -> list[Any]:
    """Return a value that two processes share only if they see each other's ids. Containers may share a host name."""
    try:
        return [socket.gethostname(), round(psutil.boot_time()), os.stat("/proc/self/ns/pid").st_ino]  # noqa: PTH116
    except FileNotFoundError:
        return [socket.gethostname(), round(psutil.boot_time())]


def is_alive(process: dict[str, Any]) -> bool | None:
    """Return whether a process is running, or None if it cannot be seen from here."""
    return bool(psutil.pid_exists(process["pid"])) if process.get("pids") == pid_space() else None
