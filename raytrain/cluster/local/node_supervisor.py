"""The supervisor of a local node, which runs `ray start --block` and kills the node when its standard input closes.

The process that started it holds the other end of that pipe, so the node ends when that process does, even by SIGKILL.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from raytrain.cluster.local import fork_client, fork_server

FORK_WORKERS = "RAYTRAIN_FORK_WORKERS"
"""If this variable is `off`, each of a node's workers is a new Python process."""


@dataclass(frozen=True)
class NodeSettings:
    """The supervisor's first argument, as JSON. The others are those of `ray`."""

    scratch: str
    """The cluster's folder, which is deleted with the node."""
    folder: str
    """The node's own folder."""
    needs_torch: bool
    """Whether workers or submitted jobs may run on it."""
    may_have_a_dashboard: bool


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


def _start_fork_server(node: NodeSettings) -> None:
    """Its socket listens from now on, so a worker that is asked for early waits for the server's imports."""
    os.environ[fork_client.SOCKET] = address = str(Path(node.folder, "fork"))
    os.environ[fork_client.SCRIPT] = fork_client.__file__
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        # A worker's title is written over the command line, so that is made long enough for one.
        command = [sys.executable, "-m", fork_server.__name__, str(listener.fileno()), address.ljust(200)]
        if node.needs_torch:
            command.append(fork_server.WITH_TORCH)
        subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.DEVNULL)


def _run_node(node: NodeSettings, ray_arguments: list[str]) -> None:
    threading.Thread(target=_exit_with_parent, args=[node.scratch], daemon=True).start()
    forks = fork_server.is_safe_here() and os.environ.get(FORK_WORKERS, "").lower() != "off"
    if forks:
        _start_fork_server(node)

    from ray.scripts.scripts import main

    from raytrain.cluster.compat import core as ray_compat

    if forks:
        os.environ[fork_client.USUAL_SCRIPT] = ray_compat.replace_setup_worker(fork_client.__file__)
    ray_compat.leave_out_the_client_server()
    if not node.may_have_a_dashboard:
        ray_compat.leave_out_the_dashboard()
    if "--head" not in ray_arguments:
        ray_compat.allow_joining_on_loopback()
    sys.argv[1:] = ray_arguments
    main()


if __name__ == "__main__":
    _run_node(NodeSettings(**json.loads(sys.argv[1])), sys.argv[2:])
