"""A head and two hosts, each in a network namespace, with cuts between them. Nothing is routed to the outside."""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import typer

from benchmarks.rig import ENDLESS, Observed, clauses_job, same_as_undisturbed, scratch, wait_until
from raytrain.cluster.connection import attached
from raytrain.cluster.local import LocalCluster
from raytrain.pipeline.drill import stalls_after

HEAD = "10.77.0.1:6379"
_NODE = f"""
import sys
from raytrain.cluster.local import LocalCluster
with LocalCluster(1, address="{HEAD}", head=False):
    sys.stdin.read()
"""


def ip(*commands: str, inside: tuple[str, ...] = ()) -> None:
    for command in commands:
        subprocess.run([*inside, "ip", *command.split()], check=True)


class Host:
    """Its processes end when their standard input closes."""

    def __init__(self, number: int, stack: ExitStack) -> None:
        self.port, self._stack = f"host{number}", stack
        holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
        wait_until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        self._inside = ("nsenter", f"--target={holder.pid}", "--net")
        ip(f"link add {self.port} type veth peer name eth0 netns {holder.pid}", f"link set {self.port} master hub up")
        ip("link set lo up", f"addr add 10.77.0.{number}/24 dev eth0", "link set eth0 up", inside=self._inside)
        self.start_ray()

    def start_ray(self) -> None:
        self._stack.enter_context(subprocess.Popen([*self._inside, sys.executable, "-c", _NODE], stdin=subprocess.PIPE))


@contextmanager
def cut_off(host: Host) -> Iterator[None]:
    """Packets vanish, with no reset and no error."""
    ip(f"link set {host.port} nomaster")
    yield
    ip(f"link set {host.port} master hub")


@contextmanager
def cut_between(hosts: list[Host]) -> Iterator[None]:
    """Both still reach the head."""
    ip(*(f"link set {host.port} type bridge_slave isolated on" for host in hosts))
    yield
    ip(*(f"link set {host.port} type bridge_slave isolated off" for host in hosts))


def scenario(run: Observed, hosts: list[Host]) -> dict[str, float]:
    """The instant of each cut. After each, both hosts must come to train together again."""
    cuts = {}
    run.wait_for_steps(2)
    cuts["a host cut off until the other has gone on"] = time.time()
    with cut_off(hosts[0]):
        run.wait_for_steps(1)
    run.wait_for_steps(2)
    cuts["a host cut off until Ray has given it up"] = time.time()
    with cut_off(hosts[1]):
        time.sleep(75)
    hosts[1].start_ray()
    run.wait_for_steps(2)
    cuts["the hosts cut from each other only"] = time.time()
    with cut_between(hosts):
        run.wait_for_steps(1)
    run.wait_for_steps(2)
    return cuts


def main(data: Path, isolated: bool = typer.Option(False, hidden=True)) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote. Needs Linux, `ip`, and BERT-Tiny in the hub's cache."""
    if not isolated:
        os.environ.update(HF_HUB_OFFLINE="1", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        unshare = ["unshare", "--net", "--map-root-user"]
        os.execvp("unshare", [*unshare, sys.executable, "-m", "benchmarks.partition", str(data), "--isolated"])
    ip("link set lo up", "link add hub type bridge", "addr add 10.77.0.1/24 dev hub", "link set hub up")
    keys = {"train.exact": True, "cluster.workers": [1, 2], "checkpoint.every": "10s"}
    with scratch() as storage:
        run = Observed(clauses_job(data, storage, "cut", ENDLESS | keys))
        with LocalCluster(cpus=0, address=HEAD), attached(HEAD), ExitStack() as stack:
            hosts = [Host(number, stack) for number in (2, 3)]
            cuts = run.run_through(lambda: scenario(run, hosts))
        for name, stall in zip(cuts, stalls_after(list(cuts.values()), f"{storage}/cut"), strict=True):
            print(f"{name}: stall {stall:.1f} s", flush=True)
        print(f"{run.latest.steps_redone} of {run.latest.step:,} steps redone", flush=True)
        print(f"The same bytes as undisturbed: {same_as_undisturbed(run)}")


if __name__ == "__main__":
    typer.run(main)
