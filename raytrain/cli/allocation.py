"""What the batch script of `raytrain slurm` runs on the nodes of its allocation.

Users keep their scripts, so a role keeps its name and its arguments. Nothing slow is imported until a role has decided
what SIGTERM does.
"""

import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import TextIO

from raytrain.commands import scontrol
from raytrain.errors import RaytrainError, Stopped
from raytrain.pipeline.signals import RESUMABLE, StopSignal
from raytrain.process import allotted_by_slurm, collect_less_often

_HEAD_GONE_SECONDS = 10
_COUNT_NODES_SECONDS = 30


def address() -> None:
    """Print a free port, on the address by which the other nodes reach this one."""
    host = "127.0.0.1"
    if os.environ["SLURM_JOB_NUM_NODES"] != "1":
        nodes = scontrol.hostnames(os.environ["SLURM_JOB_NODELIST"])
        host = _own_address_towards(next(node for node in nodes if node != os.environ["SLURMD_NODENAME"]))
    with socket.create_server((host, 0)) as probe:
        print(f"{host}:{probe.getsockname()[1]}")


def token() -> None:
    """Print a new token for the allocation's Ray cluster."""
    print(secrets.token_hex(32))


def head(*arguments: str) -> None:
    """Start Ray's head and run the job on it."""
    # An exception that is raised into the import of a compiled library can abort the process.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(_status_after_a_stop(advanced=False)))
    collect_less_often()
    import raytrain.pipeline.stages.train  # noqa: F401
    from raytrain.cli.app import main
    from raytrain.cluster.local.cluster import LocalCluster

    os.environ["RAY_ADDRESS"] = os.environ["RAYTRAIN_HEAD"]
    stop = StopSignal()
    progress_before = _progress(arguments)
    job_output = os.fdopen(os.dup(sys.stderr.fileno()), "w")  # a run points stderr itself at its ray.log
    threading.Thread(target=_stop_when_too_small, args=[stop, job_output], daemon=True).start()
    try:
        with stop.handled(at_once=True), LocalCluster(*allotted_by_slurm(), address=os.environ["RAY_ADDRESS"]):
            main(["run", *arguments], stopped_status=RESUMABLE)
    except Stopped:
        status = RESUMABLE
    except SystemExit as ending:
        status = int(ending.code or 0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if status == RESUMABLE:
        status = _status_after_a_stop(advanced=_progress(arguments) != progress_before)
    sys.exit(status)


def scheduler(*arguments: str) -> None:
    """Run the queue on the allocation's nodes. A queue never finishes, so every orderly end asks for a requeue."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(RESUMABLE))
    from raytrain.cli.app import main

    stop = StopSignal()
    threading.Thread(target=_stop_when_too_small, args=[stop, sys.stderr], daemon=True).start()
    try:
        with stop.shared():
            main(["scheduler", *arguments], stopped_status=RESUMABLE)
    except SystemExit as ending:
        sys.exit(ending.code or RESUMABLE)


def node() -> None:
    """Lend this node to the head, and requeue the job if the head's node is lost, since the script is lost with it."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the notice is for the driver, which needs this node to save
    while True:
        job = scontrol.allocation()
        if _is_ending(job):
            return
        try:
            if job and job.state == "RUNNING" and job.batch_host not in job.nodes:
                scontrol.requeue()
                return
            if _head_answers(_HEAD_GONE_SECONDS):
                _serve_the_head()
        except RaytrainError as error:
            _print_error(f"{os.environ['SLURMD_NODENAME']}: {error}")
            time.sleep(_HEAD_GONE_SECONDS)


def requeue() -> None:
    """Put the job back in the queue, unless it has been cancelled or is there already."""
    if not _is_ending(scontrol.allocation()):
        scontrol.requeue()


def _own_address_towards(node: str) -> str:
    """A host often resolves its own name to a loopback address, so the routing table is asked instead."""
    other = scontrol.address_of(node)
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((other, 1))  # this sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise RaytrainError(
            f"Cannot find an IPv4 route to the node {node}, whose NodeAddr in Slurm is {other}: {error.strerror}. "
            "Ask the site's administrators to correct it, or submit with --nodes=1."
        ) from None


def _progress(arguments: Sequence[str]) -> object:
    """Return a value that changes when the run has saved more. A mistake in the job is left for the run to report."""
    from raytrain.config.stages import as_list, jobs_from
    from raytrain.runs.status import read_status
    from raytrain.storage import locate

    try:
        job = as_list(jobs_from(arguments[0], arguments[1:]))[0]
        status = read_status(locate(job.storage) / job.name)
    except RaytrainError:
        return 0, 0
    return list(status.stages.values()).count("finished"), status.checkpoint_step


def _status_after_a_stop(advanced: bool) -> int:
    """Return the exit status of a run that was told to stop. `advanced` says whether it has saved any progress."""
    job = scontrol.allocation()
    if _is_ending(job):
        return 1
    if job and job.is_near_its_limit and not advanced:
        _print_error(
            f"Error: The time limit of {job.seconds_allowed / 60:.0f} min is too short: the notice to stop came after "
            f"{job.seconds_used:.0f} s, before the run had saved a step. It is not requeued, as that would happen "
            "again. Submit it with a longer --time; what it has prepared is kept."
        )
        return 2
    return RESUMABLE


def _is_ending(job: scontrol.Allocation | None) -> bool:
    """Return whether the job was cancelled or requeued by Slurm. `scontrol requeue` would revive a cancelled one."""
    return job is not None and job.state == "COMPLETING"


def _stop_when_too_small(stop: StopSignal, job_output: TextIO) -> None:
    """An allocation never grows, so with too few nodes the run would wait until the time limit."""
    least = int(os.environ.get("RAYTRAIN_LEAST_NODES", 1))
    while least > 1:
        time.sleep(_COUNT_NODES_SECONDS)
        job = scontrol.allocation()
        if job and len(job.nodes) < least:
            message = f"The run needs {least} nodes and has {len(job.nodes)} left. It saves and goes back in the queue."
            print(message, file=job_output, flush=True)
            stop.send()
            return


def _serve_the_head() -> None:
    from raytrain.cluster.local.cluster import LocalCluster

    with LocalCluster(*allotted_by_slurm(), address=os.environ["RAYTRAIN_HEAD"], head=False):
        while _head_answers(_HEAD_GONE_SECONDS):
            time.sleep(1)


def _head_answers(within: float) -> bool:
    host, _, port = os.environ["RAYTRAIN_HEAD"].rpartition(":")
    deadline = time.monotonic() + within
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, int(port)), timeout=5).close()
        except OSError:
            time.sleep(0.5)
        else:
            return True
    return False


def _print_error(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    roles = {role.__name__: role for role in (address, token, head, scheduler, node, requeue)}
    try:
        roles[sys.argv[1]](*sys.argv[2:])
    except RaytrainError as failure:
        sys.exit(f"Error: {failure}")
