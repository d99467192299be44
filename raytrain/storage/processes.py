"""Which process left something in storage, and whether it is known to have died."""

import os
import socket
from typing import Any

import psutil


def this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "pids": pid_space()}


def pid_space() -> list[Any]:
    """Equal for two processes only if they can see each other's ids. Containers may share a host name."""
    try:
        return [socket.gethostname(), round(psutil.boot_time()), os.stat("/proc/self/ns/pid").st_ino]  # noqa: PTH116
    except FileNotFoundError:
        return [socket.gethostname(), round(psutil.boot_time())]


def is_alive(process: dict[str, Any]) -> bool | None:
    """None means that it cannot be seen from here."""
    return bool(psutil.pid_exists(process["pid"])) if process.get("pids") == pid_space() else None
