"""The commands that print what Slurm or Kubernetes is to run."""

from typing import Annotated

import typer

from raytrain.cli.arguments import JobFile, Overrides
from raytrain.cli.queue import Caps, Price, Stall, Storage, policy_from

app = typer.Typer()
kubernetes = typer.Typer(help="Print KubeRay manifests.", no_args_is_help=True)
app.add_typer(kubernetes, name="kubernetes")

Partition = Annotated[str | None, typer.Option(help="The partition to submit to.")]
TimeLimit = Annotated[str, typer.Option(help="The limit of one allocation. The job requeues itself.")]
Image = Annotated[str, typer.Option(help="An image that was built from the Dockerfile.", show_default=False)]
Name = Annotated[str, typer.Option(help="The name of what is made.")]
Memory = Annotated[str, typer.Option(help="The memory of each worker pod.")]
Spot = Annotated[bool, typer.Option(help="Whether worker pods go on spot nodes.")]
Secret = Annotated[str | None, typer.Option(help="A Secret of environment variables, such as the storage's keys.")]
Account = Annotated[str | None, typer.Option("--service-account", help="The service account of every pod.")]
Volume = Annotated[str | None, typer.Option(metavar="CLAIM:PATH", help="A shared volume to mount in every pod.")]


@app.command()
def slurm(
    job: JobFile,
    overrides: Overrides = None,
    partition: Partition = None,
    time: TimeLimit = "12:00:00",
    per_node: Annotated[int | None, typer.Option(min=1, help="Workers on a node; by default cluster.replica.")] = None,
) -> None:
    """Print a requeue-safe batch script for a preemptible Slurm partition."""
    from raytrain.commands.slurm import batch_script

    print(batch_script(job, overrides or (), partition, time, per_node), end="")


@app.command()
def slurm_scheduler(
    storage: Storage = None,
    nodes: Annotated[str, typer.Option(help="A number of nodes, or a range such as 2-8.")] = "1",
    cpus: Annotated[int, typer.Option(min=1, help="CPUs on each node.")] = 1,
    gpus: Annotated[int, typer.Option(min=0, help="GPUs on each node.")] = 1,
    partition: Partition = None,
    time: TimeLimit = "12:00:00",
    caps: Caps = None,
    price: Price = None,
    stall: Stall = "10m",
) -> None:
    """Print a batch script that runs a storage's queue in a Slurm allocation, and requeues itself."""
    from raytrain.commands.slurm import scheduler_script
    from raytrain.service.listing import storage_at

    arguments = [str(storage_at(storage)), *_scheduler_options(caps or [], price, stall)]
    print(scheduler_script(arguments, partition, time, nodes, cpus, gpus), end="")


@kubernetes.command("cluster")
def kubernetes_cluster(
    storage: Annotated[str, typer.Argument(metavar="STORAGE", help="A bucket, or a folder on the --volume.")],
    image: Image,
    name: Name = "raytrain",
    pods: Annotated[int, typer.Option(min=1, help="The most worker pods.")] = 8,
    cpus: Annotated[int, typer.Option(min=1, help="CPUs of each worker pod.")] = 3,
    gpus: Annotated[int, typer.Option(min=0, help="GPUs of each worker pod.")] = 1,
    head_memory: Annotated[str, typer.Option(help="The head holds a driver for each run.")] = "14Gi",
    memory: Memory = "12Gi",
    spot: Spot = True,
    secret: Secret = None,
    account: Account = None,
    volume: Volume = None,
    caps: Caps = None,
    price: Price = None,
    stall: Stall = "10m",
) -> None:
    """A RayCluster that scales from zero, with two schedulers and the console."""
    from raytrain.commands.kubernetes import Pods, cluster_manifests

    options = _scheduler_options(caps or [], price, stall)
    settings = Pods(image, memory, spot, secret, account, volume, head_memory)
    print(cluster_manifests(name, storage, options, settings, pods, cpus, gpus), end="")


@kubernetes.command("job")
def kubernetes_job(
    job: JobFile,
    image: Image,
    overrides: Overrides = None,
    memory: Memory = "12Gi",
    spot: Spot = True,
    secret: Secret = None,
    account: Account = None,
    volume: Volume = None,
) -> None:
    """A RayJob that runs one job on a cluster of its own, and resumes it if that is lost."""
    from raytrain.commands.kubernetes import Pods, job_manifests

    print(job_manifests(job, overrides or (), Pods(image, memory, spot, secret, account, volume)), end="")


@kubernetes.command("service")
def kubernetes_service(
    models: Annotated[list[str], typer.Argument(metavar="NAME=MODEL...", help="Each answers at /models/NAME.")],
    image: Image,
    name: Name = "raytrain-models",
    replicas: Annotated[int, typer.Option(min=1, help="Pods, each of which holds every model.")] = 2,
    max_replicas: Annotated[int | None, typer.Option(min=1, help="Grow to this many under load.")] = None,
    cpus: Annotated[int, typer.Option(min=1, help="CPUs of each.")] = 2,
    gpus: Annotated[int, typer.Option(min=0, max=1, help="GPUs of each.")] = 0,
    memory: Memory = "8Gi",
    spot: Spot = False,
    secret: Secret = None,
    account: Account = None,
    volume: Volume = None,
) -> None:
    """A RayService that serves models."""
    from raytrain.cli.serve import models_by_name
    from raytrain.commands.kubernetes import Pods, service_manifests

    keys = {
        "models": models_by_name(models),
        "replicas": [replicas, max_replicas or replicas],
        "cpus": cpus,
        "gpus": gpus,
    }
    print(service_manifests(name, keys, Pods(image, memory, spot, secret, account, volume)), end="")


def _scheduler_options(caps: list[str], price: float | None, stall: str) -> list[str]:
    """Check the scheduler's options now, and return them as its command takes them."""
    policy_from(caps, price, None, stall)
    options = [*(f"--cap={cap}" for cap in caps), f"--stall={stall}"]
    return options if price is None else [*options, f"--price={price}"]
