"""The commands that find a model's mistakes and get more labels. Each imports what it needs when it is called."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raytrain.cli.arguments import AsJson, DataFile, ModelName, ReadingKeys, UseKeys, print_json

if TYPE_CHECKING:
    from raytrain.auditing.findings import Audit

app = typer.Typer()

_GROUPS_SHOWN = 15
_STRATEGIES = "clusters, margin, uncertainty or random."

Pool = Annotated[str, typer.Argument(metavar="POOL", help="A file, glob or folder, in any format that jobs read.")]
Keep = Annotated[list[str] | None, typer.Option(help="A column to carry through, such as an id. Repeatable.")]


@app.command()
def audit(
    model: ModelName,
    file: DataFile,
    overrides: UseKeys = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="A file for all records, the likeliest wrong label first.")
    ] = None,
    errors: Annotated[str | None, typer.Option(help="A file for the model's errors, the most confident first.")] = None,
    report: Annotated[str | None, typer.Option(help="An .html page with all the findings, and their text.")] = None,
    by: Annotated[list[str] | None, typer.Option(help="A column to give the scores by. Repeatable.")] = None,
    precision: Annotated[float, typer.Option(help="The precision to find a threshold for.")] = 0.95,
    keep: Keep = None,
    seen: Annotated[
        bool | None,
        typer.Option("--seen/--unseen", help="Whether the model learnt from the file; by default, found out."),
    ] = None,
    retrain: Annotated[bool, typer.Option("--retrain", help="Judge its training data by training it again.")] = False,
    folds: Annotated[int | None, typer.Option(help="For cross-validation; by default 5, or 3 to retrain.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find wrong labels, confident errors and weak groups, and a threshold for a wanted precision."""
    from raytrain.auditing import audit as auditing
    from raytrain.cli.terminal import print_line

    found = auditing.audit(
        model,
        file,
        output,
        overrides or (),
        errors=errors,
        report=report,
        by=by or (),
        keep=keep or (),
        precision=precision,
        seen=seen,
        retrain=retrain,
        folds=folds,
        note=_note,
    )
    if as_json:
        print_json(found)
        return
    _show_audit(found)
    for name in filter(None, (output, errors, report)):
        print_line(f"Wrote {name}")
    if not (output or errors or report):
        print_line("To see the records themselves, add -o findings.jsonl or --report audit.html.")


@app.command()
def suggest(
    model: ModelName,
    pool: Pool,
    output: Annotated[
        str, typer.Option("--output", "-o", help="A .jsonl, .csv, .tsv, .parquet or .json file.", show_default=False)
    ],
    overrides: UseKeys = None,
    count: Annotated[int, typer.Option(help="How many texts to choose.")] = 100,
    strategy: Annotated[str, typer.Option(help=_STRATEGIES)] = "clusters",
    exclude: Annotated[list[str] | None, typer.Option(help="A file of texts to leave out. Repeatable.")] = None,
    keep: Keep = None,
    seed: Annotated[int, typer.Option(help="For the random draw and the clusters.")] = 0,
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, help="By default one, or all that the cluster at RAY_ADDRESS has.")
    ] = None,
) -> None:
    """Choose the texts of a pool that are most worth labelling next."""
    from raytrain.cli.terminal import print_line
    from raytrain.labelling import suggest as suggesting
    from raytrain.wording import counted

    found = suggesting.suggest(
        model,
        pool,
        output,
        count,
        overrides or (),
        strategy=strategy,
        exclude=exclude or (),
        keep=keep or (),
        seed=seed,
        workers=workers,
        note=_note,
    )
    for text in found.warnings:
        _warn(text)
    left_out = f" It has {found.left_out:,} that are blank or already labelled." if found.left_out else ""
    print_line(f"Wrote {counted(found.chosen, 'text')} to {output}, from a pool of {found.pool:,}.{left_out}")


@app.command()
def label(
    pool: Pool,
    overrides: ReadingKeys = None,
    task: Annotated[
        str | None, typer.Option(help="classification, multi_label, ner, spans or question_answering.")
    ] = None,
    labels: Annotated[str, typer.Option(help="The labels, with commas between them.", show_default=False)] = "",
    labels_from: Annotated[Path | None, typer.Option(help="A file with a label on each line, or a .json list.")] = None,
    guidelines: Annotated[Path | None, typer.Option(help="A text file to show beside each text.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A trained model, for the labels and the first suggestions.")
    ] = None,
    encoder: Annotated[
        str | None, typer.Option(help="The model for frozen vectors; by default all-MiniLM-L6-v2.")
    ] = None,
    strategy: Annotated[str | None, typer.Option(help=f"{_STRATEGIES} By default clusters.")] = None,
    test: Annotated[int | None, typer.Option(help="Texts to draw at random as a test set; by default 200.")] = None,
    overlap: Annotated[float | None, typer.Option(help="The share that two people label; by default 0.1.")] = None,
    keep: Keep = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="For the random draws; by default 0.")] = None,
    name: Annotated[str | None, typer.Option(help="The project's name; by default the pool's.")] = None,
    storage: Annotated[str | None, typer.Option(help="By default $RAYTRAIN_STORAGE, or else ~/raytrain-runs.")] = None,
    host: Annotated[
        str, typer.Option(help="The interface. Any but loopback needs RAYTRAIN_CONSOLE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8701,
    serve: Annotated[bool, typer.Option(help="With --no-serve, leave the page to `raytrain console`.")] = True,
) -> None:
    """Serve a page on which experts label texts, mark entities, judge pairs or review an audit's findings."""
    from raytrain.cli.terminal import print_line
    from raytrain.console.server import run_console, token_for
    from raytrain.service.listing import storage_at

    location = storage_at(storage)
    token_for(host)
    from raytrain.labelling.creation import Request, labels_in_file, open_project
    from raytrain.labelling.project import read_settings

    named = labels.split(",") + (labels_in_file(labels_from) if labels_from else [])
    request = Request(
        pool, overrides or (), name, task, named, guidelines, model, encoder, strategy, test, overlap, keep or (), seed
    )
    folder = open_project(location, request, _note, _warn)
    settings = read_settings(folder)
    assert settings
    keys = f"data.train={folder / 'train'}" + (f" data.test={folder / 'test'}" if settings.test else "")
    if settings.has_pairs:
        keys += " data.text_pair=text_pair"
    print_line(f"The answers train as they are, with task={settings.task} {keys}")
    if serve:
        run_console(location, host, port, None, None, print_line, folder.name)


def _show_audit(found: "Audit") -> None:
    from raytrain.auditing import page
    from raytrain.cli.terminal import console, print_line, table

    def show(rows: list[list[str]]) -> None:
        console().print()
        console().print(table(rows[0], rows[1:]))

    for line in page.overview(found):
        print_line(line)
    for column, groups in found.groups.items():
        show(page.group_table(found, column, _GROUPS_SHOWN))
        if len(groups) > _GROUPS_SHOWN:
            print_line(f"These are the {_GROUPS_SHOWN} of {len(groups):,} with most disputes. --json has them all.")
    if found.calibration:
        show(page.calibration_table(found.calibration))
        print_line(f"The expected calibration error is {found.calibration.error:.3f}.")
        print_line(page.threshold_in_words(found))
    for text in found.warnings:
        _warn(text)


def _note(text: str) -> None:
    from raytrain.cli.terminal import console, plain

    console(stderr=True).print(plain(text, "dim"), soft_wrap=True)


def _warn(text: str) -> None:
    from raytrain.cli.terminal import console, warning

    console(stderr=True).print(warning(text), soft_wrap=True)
