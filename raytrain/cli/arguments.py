"""The arguments that several commands share, and the output of `--json`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A YAML job file.", show_default=False)]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model's folder, a run, a checkpoint, a named version or a hub name.")
]
DataFile = Annotated[str, typer.Argument(metavar="FILE", help="A file, glob or folder, in any format that jobs read.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Job keys to change, such as train.lr=1e-4.")
]
ReadingKeys = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="How to read the data, such as data.text=sentence.")
]
UseKeys = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.text=sentence, options.num_beams=1 or task=prompted."),
]
Shots = Annotated[int, typer.Option(min=0, help="How many answered records to put before each prompt.")]
ShotsFrom = Annotated[str | None, typer.Option(help="The file that they come from.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="Its folder, its file, or its name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(found: Any) -> None:
    """Print a dataclass, or a list of them."""
    from raytrain.storage.location import without_nan

    value = list(map(dataclasses.asdict, found)) if isinstance(found, list) else dataclasses.asdict(found)
    print(json.dumps(without_nan(value), indent=2))
