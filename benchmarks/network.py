"""A head and hosts in network namespaces of their own, joined by a bridge. Nothing is routed to the outside."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.rig import wait_until
from raytrain.cluster.connection import attached
from raytrain.cluster.local.cluster import LocalCluster

HEAD = "10.77.0.1:6379"
_NODE = f"""
import sys
from raytrain.cluster.local.cluster import LocalCluster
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
        self.inside = ("nsenter", f"--target={holder.pid}", "--net")
        ip(f"link add {self.port} type veth peer name eth0 netns {holder.pid}", f"link set {self.port} master hub up")
        ip("link set lo up", f"addr add 10.77.0.{number}/24 dev eth0", "link set eth0 up", inside=self.inside)
        self.start_ray()

    def start_ray(self) -> None:
        self._stack.enter_context(subprocess.Popen([*self.inside, sys.executable, "-c", _NODE], stdin=subprocess.PIPE))

    def limit(self, rate: str, burst: str = "512kb") -> None:
        """What it may send, such as 1gbit. The `burst` must be small beside what an exchange sends."""
        bucket = f"qdisc replace dev eth0 root tbf rate {rate} burst {burst} latency 50ms"
        subprocess.run([*self.inside, "tc", *bucket.split()], check=True)


def start_again_in_isolation() -> None:
    """With the same arguments, and --isolated."""
    os.environ.update(HF_HUB_OFFLINE="1", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.execvp("unshare", ["unshare", "--net", "--map-root-user", *sys.orig_argv, "--isolated"])


@contextmanager
def two_hosts() -> Iterator[list[Host]]:
    """Each is a Ray node with one CPU, and this process is the driver."""
    ip("link set lo up", "link add hub type bridge", "addr add 10.77.0.1/24 dev hub", "link set hub up")
    with LocalCluster(cpus=0, address=HEAD), attached(HEAD), ExitStack() as stack:
        yield [Host(number, stack) for number in (2, 3)]
