"""`ray start --block`, in a session of its own that ends when its standard input closes.

The process that started it holds the other end, so the node goes when that process does, even by SIGKILL.
"""

import os
import shutil
import sys
import threading
from contextlib import suppress

import psutil


def processes_of(keeper: int) -> list[psutil.Process]:
    """A node's processes. Its keeper leads their session, which an orphan does not leave."""
    found = []
    for process in psutil.process_iter():
        with suppress(ProcessLookupError, PermissionError, psutil.Error):
            if os.getsid(process.pid) == keeper and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill_node(keeper: int) -> None:
    while doomed := [process for process in processes_of(keeper) if process.pid != os.getpid()]:
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _outlive_nobody(scratch: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    kill_node(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_outlive_nobody, args=[sys.argv.pop(1)], daemon=True).start()

    from ray.scripts.scripts import main

    from raytrain.cluster.compat.core import allow_joining_on_loopback

    if "--head" not in sys.argv:
        allow_joining_on_loopback()
    main()
