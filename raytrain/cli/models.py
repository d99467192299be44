"""The commands for named versions. Each imports what it needs when it is called."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from raytrain.cli.arguments import AsJson, ModelName, print_json

if TYPE_CHECKING:
    from raytrain.models.versions import Version

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="An address such as STORAGE/models/clauses/production.")]
Note = Annotated[str, typer.Option(help="Why, for the history.")]


@app.command()
def promote(model: ModelName, name: Name, note: Note = "") -> None:
    """Point a name at a model. A service of that name follows it."""
    from raytrain.commands import promote

    _show_change(name, promote.promote(model, name, note))


@app.command()
def rollback(
    name: Name,
    to: Annotated[int | None, typer.Option(help="A version; by default the model before the present one.")] = None,
    note: Note = "",
) -> None:
    """Point a name at an earlier model."""
    from raytrain.commands import promote

    _show_change(name, promote.rollback(name, to, note))


@app.command()
def versions(name: Name, as_json: AsJson = False) -> None:
    """Show the history of a name."""
    from raytrain.cli.terminal import console, table
    from raytrain.commands import promote

    history = promote.versions(name)
    if as_json:
        print_json(history)
        return
    headings = ["version", "when", "by", "model", "score", "note"]
    console().print(table(headings, (_row(each, each is history[-1]) for each in reversed(history))))


def _show_change(name: str, version: "Version") -> None:
    from raytrain.cli.terminal import print_line
    from raytrain.storage import locate

    restored = f", which restores version {version.restores}" if version.restores else ""
    print_line(f"{locate(name)} is now at version {version.number}{restored}: {version.source}")


def _row(version: "Version", is_present: bool) -> list[str]:
    from raytrain.wording import number

    score = ""
    for split, metrics in version.metrics.items():  # the last is test, if there is one
        for metric, value in list(metrics.items())[:1]:
            score = f"{split} {metric} {number(value)}"
    notes = [f"back to {version.restores}" if version.restores else "", version.note]
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(version.time))
    first = f"{version.number} (present)" if is_present else str(version.number)
    return [first, when, version.owner, version.source, score, "; ".join(filter(None, notes))]
