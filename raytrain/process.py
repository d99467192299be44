"""The settings and surroundings of a raytrain process, for use before it imports Ray or torch."""

import gc
import getpass
import ipaddress
import os
import socket
import sys
from collections import deque
from pathlib import Path

DRILL_FOLDER = "RAYTRAIN_DRILL_FOLDER"
"""This variable is set on the nodes of a drill. It names the folder where workers look for faults to inject."""

MODULES = "RAYTRAIN_MODULES"
"""This variable is set in the driver of a submitted job. It has the address of the job's own modules."""
TIME_TO_SAVE = {"RAY_JOB_STOP_WAIT_TIME_S": "120"}  # by default `ray job stop` kills a driver 3 s after SIGTERM

_latest_ports: deque[int] = deque(maxlen=200)


def collect_less_often() -> None:
    """Raise the garbage collector's threshold. At the default of 700, it takes a sixth of torch's import time."""
    gc.set_threshold(20_000)


def use_large_pages() -> None:
    """Have torch allocate huge pages.

    Each large tensor is fresh memory, and faulting that in 4 kB at a time can take a fifth of a step on a CPU.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():  # or torch would warn
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def point_output_at(targets: dict[int, int]) -> None:
    """Make each of this process's file descriptors that is a key write where its value does."""
    sys.stdout.flush()
    sys.stderr.flush()
    for stream, target in targets.items():
        os.dup2(target, stream)


def point_output_at_file(log: Path) -> None:
    """Append whatever this process prints from now on, from any library, to a file."""
    with log.open("ab") as stream:
        point_output_at(dict.fromkeys((1, 2), stream.fileno()))


def cluster_address() -> str | None:
    """Return the address of the Ray cluster that `RAY_ADDRESS` names, or None if a local one is to be started."""
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("local", "") else address


def return_to_own_home() -> None:
    """Go back to the user's home, where the caches are. A local cluster gives its processes a home of its own."""
    if home := os.environ.get("RAYTRAIN_HOME"):
        os.environ["HOME"] = home


def allotted_by_slurm() -> tuple[int, int]:
    """Return this job's CPUs and GPUs on this node. Left to count for itself, Ray would find the whole host's."""
    cpus = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or "1"
    return int(cpus), int(os.environ.get("SLURM_GPUS_ON_NODE", 0))


def default_storage() -> str:
    """Return the storage of a job, or of a command, that names none."""
    return os.environ.get("RAYTRAIN_STORAGE") or "~/raytrain-runs"


def current_owner() -> str:
    """Return the name under which this process's runs are listed."""
    try:
        return os.environ.get("RAYTRAIN_OWNER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"user-{os.getuid()}"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def free_port() -> int:
    """Return a port on loopback that nothing listens on at present.

    The system may offer a port again before its caller has taken it, so none of the latest ones is returned twice.
    """
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = int(probe.getsockname()[1])
        if port not in _latest_ports:
            set_port_aside(port)
            return port


def set_port_aside(port: int) -> None:
    """Keep `free_port` from returning a port that was chosen elsewhere, and that nothing listens on yet."""
    _latest_ports.append(port)
