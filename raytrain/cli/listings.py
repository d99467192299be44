"""What the queue's commands print."""

import shlex
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len

from raytrain.cli import tables
from raytrain.cli.terminal import console, print_line, print_plainly, warning
from raytrain.service.listing import NO_SCHEDULER, ListedRun
from raytrain.service.logs import describe_run
from raytrain.wording import ago, number

if TYPE_CHECKING:
    from raytrain.service.submit import Submitted
    from raytrain.service.usage import OwnerUsage


def show_submitted(submitted: "Submitted") -> None:
    if submitted.check:
        tables.show_check(submitted.check)
    for text in submitted.warnings:
        console().print(warning(text), soft_wrap=True)
    name = submitted.name
    if submitted.outcome == "checked":
        print_line(f"{name} can be submitted.", "bold")
    elif submitted.outcome == "already finished":
        print_line(f"{name} has already finished, so it was not queued.", "bold")
    else:
        print_line(f"{name} is {submitted.outcome}, for {submitted.owner} with priority {submitted.priority}.", "bold")
        print_line(f"Follow it with: raytrain logs -f {shlex.quote(submitted.folder)}")
        if not submitted.has_a_scheduler:
            storage = shlex.quote(submitted.folder.rpartition("/")[0])
            print_line(f"No scheduler is running on this storage. Start one with: raytrain scheduler {storage}")


def show_run(run: ListedRun) -> None:
    print_line(describe_run(run), "bold")
    if run.message == NO_SCHEDULER:
        print_line("Start one with `raytrain scheduler`.")


def show_runs(runs: Sequence[ListedRun], storage: str) -> None:
    if not runs:
        print_line(f"There are no runs to list in {storage}.")
        return
    has_costs = any(run.cost is not None for run in runs)
    headings = ["name", "state", "owner", "priority", "progress", "workers", "dev", "worker-hours", "cost", "updated"]
    rows = [headings, *map(_row, runs)]
    if not has_costs:
        rows = [row[:-2] + row[-1:] for row in rows]
    _print_columns(rows, left=3)
    notes = [f"{run.name}: {run.message}" for run in runs if run.message and run.state != "stopped"]
    if notes:
        print_plainly("\n".join(["", *notes]))


def show_usage(owners: Sequence["OwnerUsage"]) -> None:
    rows = [["owner", "runs", "workers now", "worker-hours", "cost"]]
    for each in owners:
        figures = [f"{each.runs:,}", str(each.workers), f"{each.worker_hours:,.2f}", _cost(each.cost)]
        rows.append([each.owner or "(unknown)", *figures])
    _print_columns(rows if any(each.cost is not None for each in owners) else [row[:-1] for row in rows], left=1)


def _row(run: ListedRun) -> list[str]:
    return [
        run.name,
        f"{run.state} (#{run.position})" if run.position else run.state,
        run.owner,
        "" if run.priority is None else str(run.priority),
        run.progress_in_words,
        str(run.workers or ""),
        f"{run.metric} {number(run.score)}" if run.score is not None else "",
        f"{run.worker_hours:,.2f}",
        _cost(run.cost),
        ago(run.updated, time.time()),
    ]


def _cost(cost: float | None) -> str:
    return "" if cost is None else f"{cost:,.2f}"


def _print_columns(rows: list[list[str]], left: int) -> None:
    """Print one line for each row, with the first `left` columns flush left. rich takes seconds over 1,000 rows."""
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + gap if at < left else gap + cell for at, (cell, gap) in enumerate(zip(row, gaps, strict=True))]
        print_plainly("  ".join(cells).rstrip())
