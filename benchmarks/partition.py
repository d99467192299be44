"""A head and two hosts, with cuts between them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from benchmarks.network import Host, ip, start_again_in_isolation, two_hosts
from benchmarks.rig import ENDLESS, Observed, clauses_job, same_as_undisturbed, scratch
from raytrain.commands.drill import stalls_after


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
        start_again_in_isolation()
    keys = {"train.exact": True, "cluster.workers": [1, 2], "checkpoint.every": "10s"}
    with scratch() as storage:
        run = Observed(clauses_job(data, storage, "cut", ENDLESS | keys))
        with two_hosts() as hosts:
            cuts = run.run_through(lambda: scenario(run, hosts))
        for name, stall in zip(cuts, stalls_after(list(cuts.values()), f"{storage}/cut"), strict=True):
            print(f"{name}: stall {stall:.1f} s", flush=True)
        print(f"{run.latest.steps_redone} of {run.latest.step:,} steps redone", flush=True)
        print(f"The same bytes as undisturbed: {same_as_undisturbed(run)}")


if __name__ == "__main__":
    typer.run(main)
