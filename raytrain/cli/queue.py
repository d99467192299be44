"""The commands of the shared queue. Each imports what it needs when it is called."""

import math
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raytrain.cli.arguments import AsJson, RunName, print_json
from raytrain.errors import InputError, RaytrainError

if TYPE_CHECKING:
    from raytrain.service.scheduler import Policy

app = typer.Typer()

_STOP_SECONDS = 180

Storage = Annotated[
    str | None,
    typer.Argument(
        metavar="[STORAGE]", help="A folder or a bucket; by default $RAYTRAIN_STORAGE, or else ~/raytrain-runs."
    ),
]
Price = Annotated[float | None, typer.Option(min=0, help="The cost of one worker for one hour.")]
Priority = Annotated[int | None, typer.Option(help="Higher goes first; by default 0.", show_default=False)]
Stall = Annotated[str, typer.Option(help="How long a run may make no step before it counts as stalled.")]
Caps = Annotated[
    list[str] | None,
    typer.Option("--cap", metavar="[OWNER=]N", help="The most workers of that owner, or of each. Repeatable."),
]


@app.command()
def submit(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A job file or a sweep file.", show_default=False)],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys to change, such as storage=s3://b/runs.")
    ] = None,
    priority: Priority = None,
    owner: Annotated[str | None, typer.Option(help="By default $RAYTRAIN_OWNER, or else your login name.")] = None,
    webhook: Annotated[str | None, typer.Option(help="A URL to call when it finishes, fails or stalls.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check a job or a sweep, and put it in its storage's queue."""
    from raytrain import api
    from raytrain.cli.listings import show_submitted

    with redirect_stdout(sys.stderr):  # a user's own module may print
        submitted = api.submit(file, overrides or (), priority, owner, webhook, dry_run)
    if as_json:
        print_json(submitted)
    else:
        show_submitted(submitted)


@app.command("list")
def list_runs(
    storage: Storage = None,
    owner: Annotated[str | None, typer.Option(help="Only this owner's.")] = None,
    active: Annotated[bool, typer.Option("--active", help="Only those that run or wait.")] = False,
    price: Price = None,
    as_json: AsJson = False,
) -> None:
    """List every run and sweep in a storage, and say why any of them waits."""
    from raytrain.cli.listings import show_runs
    from raytrain.service import listing

    location = listing.storage_at(storage)
    runs = listing.list_runs(location, checked_price(price))
    runs = [run for run in runs if owner in (None, run.owner) and (run.is_active or not active)]
    if as_json:
        print_json(runs)
    else:
        show_runs(runs, str(location))


@app.command()
def usage(storage: Storage = None, price: Price = None, as_json: AsJson = False) -> None:
    """Show each owner's worker-hours, and their cost if a price is known."""
    from raytrain import api
    from raytrain.cli.listings import show_usage

    owners = api.usage(storage, checked_price(price))
    if as_json:
        print_json(owners)
    else:
        show_usage(owners)


@app.command()
def stop(run: RunName, wait: Annotated[bool, typer.Option(help="Wait until it has saved and stopped.")] = True) -> None:
    """Have a run or a sweep save and stop, however it was started."""
    from raytrain import api
    from raytrain.cli.listings import show_run

    listed = api.stop(run, _STOP_SECONDS if wait else 0)
    show_run(listed)
    if wait and listed.is_active:
        raise RaytrainError(
            f"It has not stopped after {_STOP_SECONDS} s. The request stands, and it stops once it can."
        )


@app.command()
def resume(run: RunName, priority: Priority = None) -> None:
    """Put a run or a sweep that has stopped or failed back in the queue."""
    from raytrain import api
    from raytrain.cli.listings import show_run

    show_run(api.resume(run, priority))


@app.command(context_settings={"ignore_unknown_options": True})  # so that -1 is a number
def priority(run: RunName, priority: Annotated[int, typer.Argument(metavar="N", help="Higher goes first.")]) -> None:
    """Change the priority of a run or a sweep that was submitted."""
    from raytrain import api
    from raytrain.cli.terminal import print_line

    listed = api.set_priority(run, priority)
    print_line(f"{listed.name} has priority {listed.priority}.")


@app.command()
def logs(
    run: RunName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run has ended.")] = False,
    last: Annotated[int | None, typer.Option("--last", "-n", min=1, help="Begin with only this many lines.")] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Show what Ray and the workers printed instead.")] = False,
) -> None:
    """Show what has happened to a run or a sweep."""
    from raytrain import api
    from raytrain.cli.terminal import print_plainly

    for line in api.logs(run, follow, last, ray):
        print_plainly(line)


@app.command()
def scheduler(
    storage: Storage = None,
    slots: Annotated[
        int | None, typer.Option(min=1, max=1024, help="CPUs of the cluster that it starts; by default the cores.")
    ] = None,
    caps: Caps = None,
    price: Price = None,
    webhook: Annotated[
        str | None,
        typer.Option(envvar="RAYTRAIN_WEBHOOK", help="A URL to call when any run finishes, fails or stalls."),
    ] = None,
    stall: Stall = "10m",
) -> None:
    """Run a storage's queue, on the cluster at RAY_ADDRESS or on one that it starts."""
    policy = policy_from(caps or [], price, webhook, stall)
    from raytrain.service.daemon import embedded_cluster, run_scheduler
    from raytrain.service.listing import storage_at

    run_scheduler(storage_at(storage), policy, embedded_cluster(slots), say)


@app.command()
def console(
    storage: Storage = None,
    host: Annotated[
        str, typer.Option(help="The interface. Any but loopback needs RAYTRAIN_CONSOLE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8700,
    dashboard: Annotated[
        str | None, typer.Option(help="Ray's dashboard as a browser reaches it; by default as the scheduler does.")
    ] = None,
    price: Price = None,
) -> None:
    """Serve the web console of a storage."""
    from raytrain.cli.terminal import print_line
    from raytrain.console.server import run_console
    from raytrain.service.listing import storage_at

    run_console(storage_at(storage), host, port, dashboard, checked_price(price), print_line)


def policy_from(caps: list[str], price: float | None, webhook: str | None, stall: str) -> "Policy":
    from raytrain.config.job import Interval
    from raytrain.service.allocator import EVERYONE
    from raytrain.service.scheduler import Policy
    from raytrain.service.webhooks import checked_url

    most = {}
    for cap in caps:
        owner, _, workers = cap.rpartition("=")
        if not workers.strip().isdecimal():
            raise InputError(f"--cap {cap}: write a number of workers, as in --cap 8 or --cap legal=16.")
        most[owner.strip() or EVERYONE] = int(workers)
    try:
        seconds = Interval.parse(stall).seconds
    except ValueError:
        seconds = 0
    if not seconds:
        raise InputError(f"--stall {stall}: write a duration, such as 90s, 10m or 2h.")
    return Policy(most, checked_price(price), checked_url(webhook) if webhook else None, seconds)


def checked_price(price: float | None) -> float | None:
    if price is not None and not math.isfinite(price):
        raise InputError("--price must be a finite number.")
    return price


def say(text: str) -> None:
    from raytrain.cli.terminal import print_plainly

    with suppress(OSError):  # a closed pipe or a full disk under its log must not end the scheduler
        print_plainly(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}")
