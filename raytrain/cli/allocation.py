"""What the batch script of `raytrain slurm` runs on the nodes of its allocation."""

import os
import secrets
import signal
import socket
import sys
import time

from raytrain.errors import Stopped
from raytrain.pipeline.slurm import RESUMABLE
from raytrain.pipeline.stopping import StopSignal

_HEAD_START_SECONDS = 600
_HEAD_GONE_SECONDS = 10


def address() -> None:
    alone = os.environ["SLURM_JOB_NUM_NODES"] == "1"
    host = "127.0.0.1" if alone else socket.gethostbyname(os.environ["SLURMD_NODENAME"])
    with socket.create_server((host, 0)) as probe:
        print(f"{host}:{probe.getsockname()[1]}")


def token() -> None:
    print(secrets.token_hex(32))


def head(*arguments: str) -> None:
    from raytrain.cli.app import main
    from raytrain.cluster.local import LocalCluster

    os.environ["RAY_ADDRESS"] = os.environ["RAYTRAIN_HEAD"]
    try:
        with StopSignal().handled(at_once=True), LocalCluster(*_allotted(), address=os.environ["RAY_ADDRESS"]):
            main(["run", *arguments], stopped_status=RESUMABLE)
    except Stopped:
        sys.exit(RESUMABLE)


def node() -> None:
    """Lend this node to the head for as long as that answers. The notice is for the driver, which needs the node."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    from raytrain.cluster.local import LocalCluster

    if _answers(_HEAD_START_SECONDS):
        with LocalCluster(*_allotted(), address=os.environ["RAYTRAIN_HEAD"], head=False):
            while _answers(_HEAD_GONE_SECONDS):
                time.sleep(1)


def _allotted() -> tuple[int, int]:
    """Left to count for itself, Ray would find the whole host's CPUs and GPUs."""
    return int(os.environ["SLURM_CPUS_PER_TASK"]), int(os.environ.get("SLURM_GPUS_ON_NODE", 0))


def _answers(within: float) -> bool:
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


if __name__ == "__main__":
    roles = {role.__name__: role for role in (address, token, head, node)}
    roles[sys.argv[1]](*sys.argv[2:])
