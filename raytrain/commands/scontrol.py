"""What Slurm knows of the job that this process is part of."""

import math
import os
import re
import subprocess
from dataclasses import dataclass

from raytrain.errors import RaytrainError

NOTICE_SECONDS = 120
"""How long before its time limit a job asks for SIGTERM. Slurm may send it up to a minute sooner."""
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class Allocation:
    state: str
    nodes: list[str]
    """Those that it still has. Slurm takes a node off the list once it has marked it as down."""
    batch_host: str
    """The node on which the batch script runs."""
    seconds_used: float
    seconds_allowed: float

    @property
    def is_near_its_limit(self) -> bool:
        return self.seconds_allowed - self.seconds_used <= NOTICE_SECONDS + 60


def allocation() -> Allocation | None:
    """None while Slurm's controller does not answer."""
    try:
        # The first line is left out: it holds the job's name, which may look like any field.
        job = _fields(_scontrol("show", "job", os.environ["SLURM_JOB_ID"]).partition("\n")[2])
        nodes = hostnames(job["NodeList"]) if job["NodeList"] else []
    except RaytrainError:
        return None
    used, allowed = (seconds_in(job[key]) if job[key][0].isdigit() else math.inf for key in ("RunTime", "TimeLimit"))
    return Allocation(job["JobState"], nodes, job.get("BatchHost", ""), used, allowed)


def hostnames(node_list: str) -> list[str]:
    return _scontrol("show", "hostnames", node_list).split()


def address_of(node: str) -> str:
    """A node's name in Slurm need not be a host name. This is what Slurm itself reaches it by."""
    return _fields(_scontrol("show", "node", node)).get("NodeAddr", node)


def requeue() -> None:
    _scontrol("requeue", os.environ["SLURM_JOB_ID"])


def seconds_in(time: str) -> int:
    """Slurm writes a time as M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    days, _, rest = time.rpartition("-")
    parts = rest.split(":")
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(int(part) * unit for part, unit in zip(parts, units, strict=False))


def _fields(text: str) -> dict[str, str]:
    """Where a key comes twice the first counts, as users' own text, such as paths, comes last."""
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))


def _scontrol(*arguments: str) -> str:
    command = ["scontrol", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RaytrainError(f"`{' '.join(command)}` failed: {error}") from error
    if done.returncode:
        raise RaytrainError(f"`{' '.join(command)}` failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout
