"""The supervisor of a local node, which runs `ray start --block` and kills the node when its standard input closes.

The process that started it holds the other end of that pipe, so the node ends when that process does, even by SIGKILL.
"""

import os
import shutil
import sys
import threading
from contextlib import suppress

import psutil


def processes_of(supervisor: int) -> list[psutil.Process]:
    """Return a node's processes, given its supervisor's pid. They are its session, which an orphan does not leave."""
    found = []
    for process in psutil.process_iter():
        with suppress(ProcessLookupError, PermissionError, psutil.Error):
            if os.getsid(process.pid) == supervisor and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill_node(supervisor: int) -> None:
    """Kill the processes of a node, apart from the caller, until none is left."""
    while alive := [process for process in processes_of(supervisor) if process.pid != os.getpid()]:
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _exit_with_parent(scratch: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    kill_node(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=[sys.argv.pop(1)], daemon=True).start()

    from ray.scripts.scripts import main

    from raytrain.cluster.compat.core import allow_joining_on_loopback

    if "--head" not in sys.argv:
        allow_joining_on_loopback()
    main()
