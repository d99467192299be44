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
    """A Slurm job's state, nodes and time, as `scontrol` reports them."""

    state: str
    nodes: list[str]
    """The nodes that it still has. Slurm takes a node off the list once it has marked it as down."""
    batch_host: str
    """The node on which the batch script runs."""
    seconds_used: float
    seconds_allowed: float

    @property
    def is_near_its_limit(self) -> bool:
        return self.seconds_allowed - self.seconds_used <= NOTICE_SECONDS + 60


def allocation() -> Allocation | None:
    """Return this job's allocation, or None while Slurm's controller does not answer."""
    try:
        # The first line is left out: it holds the job's name, which may look like any field.
        job = _fields(_scontrol("show", "job", os.environ["SLURM_JOB_ID"]).partition("\n")[2])
        nodes = hostnames(job["NodeList"]) if job["NodeList"] else []
    except RaytrainError:
        return None
    used = _seconds_or_unlimited(job["RunTime"])
    allowed = _seconds_or_unlimited(job["TimeLimit"])
    return Allocation(job["JobState"], nodes, job.get("BatchHost", ""), used, allowed)


def hostnames(node_list: str) -> list[str]:
    """Expand a list of nodes such as `gpu[01-03]`."""
    return _scontrol("show", "hostnames", node_list).split()


def address_of(node: str) -> str:
    """Return the address at which Slurm itself reaches a node, whose name need not be a host name."""
    return _fields(_scontrol("show", "node", node)).get("NodeAddr", node)


def requeue() -> None:
    _scontrol("requeue", os.environ["SLURM_JOB_ID"])


def seconds_in(time: str) -> int:
    """Parse a time, which Slurm writes as M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    days, _, rest = time.rpartition("-")
    parts = rest.split(":")
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(int(part) * unit for part, unit in zip(parts, units, strict=False))


def _seconds_or_unlimited(time: str) -> float:
    return seconds_in(time) if time[0].isdigit() else math.inf


def _fields(text: str) -> dict[str, str]:
    """Parse `key=value` pairs. The first of a repeated key counts, since users' own text, such as paths, is last."""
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
