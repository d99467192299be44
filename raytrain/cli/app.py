"""The commands. Each imports what it needs when it is called, so that `--help` answers at once."""

import functools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from raytrain.cli import assembling, deploy, labelling, models, queue
from raytrain.cli.arguments import (
    AsJson,
    DataFile,
    JobFile,
    ModelName,
    Overrides,
    ReadingKeys,
    RunName,
    Shots,
    ShotsFrom,
    UseKeys,
    print_json,
)
from raytrain.errors import InputError, RaytrainError, Stopped
from raytrain.pipeline.signals import StopSignal
from raytrain.process import collect_less_often

app = typer.Typer(
    help="Train transformers on Ray from one YAML file. Preemption changes the clock, not the model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(assembling.app)
app.add_typer(labelling.app)
app.add_typer(models.app)
app.add_typer(queue.app)
app.add_typer(deploy.app)


@app.command()
def run(job: JobFile, overrides: Overrides = None) -> None:
    """Run a job, or resume it."""
    with StopSignal().handled(at_once=True):
        from raytrain.cli import tables
        from raytrain.cli.live import ConsoleCallback, live_console
        from raytrain.config.stages import jobs_from
        from raytrain.pipeline.multi_stage import run_jobs

        parsed = jobs_from(job, overrides or ())
        with live_console(ConsoleCallback) as callback:
            result = run_jobs(parsed, callback)
    tables.show_result(result)


@app.command()
def check(job: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Check a job file and its data, with no cluster."""
    from raytrain.config.stages import jobs_from

    parsed = jobs_from(job, overrides or ())  # a mistake in the file should not wait for torch to load
    from raytrain.cli import tables
    from raytrain.cli.terminal import console, plain
    from raytrain.commands.check import check_jobs
    from raytrain.data.preparation.corpus import PrepareOptions

    prepare_options = PrepareOptions(note=lambda text: console(stderr=True).print(plain(text)))
    _show(check_jobs(parsed, prepare_options), tables.show_check, as_json)


@app.command()
def doctor(
    job: Annotated[str | None, typer.Argument(metavar="JOB", help="A YAML job file; by default none.")] = None,
    overrides: Overrides = None,
    timeout: Annotated[float, typer.Option(min=1, max=3600, help="Seconds to wait for each answer of a node.")] = 45,
    as_json: AsJson = False,
) -> None:
    """Check the cluster: versions, GPUs, storage, the network and the head's memory."""
    from raytrain.cli.doctor import show_conclusion, show_finding
    from raytrain.commands.doctor import examine

    keys = overrides or []
    if job and "=" in job and not os.path.isfile(job):  # noqa: PTH113 - Path's raises for a long value
        keys = [job, *keys]
        job = None
    with StopSignal().handled(at_once=True):
        found = examine(job, keys, timeout) if as_json else examine(job, keys, timeout, show_finding)
    _show(found, show_conclusion, as_json)
    if not found.complete:
        sys.stdout.flush()
        os._exit(1)  # Ray's handler at exit would wait for the head too
    raise typer.Exit(0 if found.passed else 1)


@app.command()
def status(run: RunName, as_json: AsJson = False) -> None:
    """Show where a run or a sweep stands, from storage alone."""
    from raytrain import api
    from raytrain.cli import sweeps, tables
    from raytrain.report.runs import find_run
    from raytrain.runs.status import Status
    from raytrain.sweep.state import SweepState

    found = api.status(run)
    if as_json:
        print_json(found)
    elif isinstance(found, Status):
        tables.show_status(found)
    elif state := SweepState.read(find_run(run)):
        sweeps.show_sweep(state)


@app.command()
def tune(
    sweep: Annotated[Path, typer.Argument(metavar="SWEEP", help="A YAML sweep file.", show_default=False)],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys of the sweep, or of its job.")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Run the trials that failed again.")] = False,
) -> None:
    """Run a sweep on Ray Tune, or resume it."""
    from raytrain.cli import sweeps
    from raytrain.cli.live import live_console
    from raytrain.sweep.runner import run_sweep
    from raytrain.sweep.state import SweepState
    from raytrain.sweep.trial_jobs import TrialJobs

    trial_jobs = TrialJobs(sweep, overrides or ())
    with live_console(sweeps.ConsoleSweepCallback) as callback:
        result = run_sweep(trial_jobs, callback, retry=retry)
    if state := SweepState.read(trial_jobs.folder):
        sweeps.show_sweep(state)
    sweeps.show_winners(result)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, jobs with stages, or sweeps.")],
    rows: Annotated[list[str] | None, typer.Option(help="A key. Repeatable. By default those that differ.")] = None,
    columns: Annotated[list[str] | None, typer.Option(help="A key. Repeatable.")] = None,
    metric: Annotated[str | None, typer.Option(help="By default the one that chose each model.")] = None,
    split: Annotated[str | None, typer.Option(help="dev or test. By default test, if all have it.")] = None,
    baseline: Annotated[str | None, typer.Option(help="The row that the others are judged against.")] = None,
    csv: Annotated[str | None, typer.Option(help="Also write the cells to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Put results side by side, and say which differences are more than noise."""
    from raytrain.cli.comparisons import show_comparison
    from raytrain.report import comparison
    from raytrain.storage import locate

    found = comparison.compare(
        runs, rows=rows or (), columns=columns or (), metric=metric, split=split, baseline=baseline
    )
    _show(found, show_comparison, as_json)
    if csv:
        locate(csv).write(found.csv().encode())


@app.command()
def report(
    run: RunName,
    output: Annotated[str | None, typer.Option("--output", "-o", help="By default report.html in the run.")] = None,
) -> None:
    """Write one HTML page, which works offline, for a run or a sweep."""
    from raytrain.cli.terminal import print_line
    from raytrain.report import page

    print_line(f"Wrote {page.write_report(run, output)}")


@app.command()
def evaluate(
    model: ModelName,
    file: DataFile,
    overrides: UseKeys = None,
    shots: Shots = 0,
    shots_from: ShotsFrom = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on labelled data."""
    from raytrain import api
    from raytrain.cli import tables
    from raytrain.inference.files import split_overrides

    use, reading = split_overrides(overrides or ())
    found = api.load(model, overrides=use).evaluate(file, reading, shots, shots_from)
    _show(found, tables.show_evaluation, as_json)


@app.command()
def predict(
    model: ModelName,
    file: DataFile,
    overrides: UseKeys = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="A .jsonl, .csv, .tsv, .parquet or .json file; by default, print."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="jsonl, csv, tsv, parquet or label-studio; by default what the name says.")
    ] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Give every label's probability.")] = False,
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to carry through, such as an id. Repeatable.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, help="By default one, or all that the cluster at RAY_ADDRESS has.")
    ] = None,
    from_name: Annotated[str, typer.Option(help="For Label Studio, the name of the project's control.")] = "label",
    to_name: Annotated[str, typer.Option(help="For Label Studio, the name of the project's text.")] = "text",
    shots: Shots = 0,
    shots_from: ShotsFrom = None,
) -> None:
    """Write a prediction for each record of a file, in order."""
    from raytrain.cli.terminal import print_data, print_line
    from raytrain.inference.output import Output
    from raytrain.wording import counted

    target = Output.named(output or None, format, file, model, from_name, to_name)
    from raytrain.commands.predict import answers_for

    entries = answers_for(
        model, file, overrides or (), keep or (), workers, probabilities, target.entry, shots, shots_from
    )
    if output:
        print_line(f"Wrote {counted(target.write(entries), 'prediction')} to {output}")
    else:
        print_data(target.lines(entries))


@app.command()
def statistics(
    model: ModelName,
    output: Annotated[str, typer.Option("--output", "-o", help="A .safetensors file.", show_default=False)],
    overrides: ReadingKeys = None,
    data: Annotated[str | None, typer.Option(help="Labelled data; by default what the model was trained on.")] = None,
    method: Annotated[str, typer.Option(help="regmean or fisher.")] = "regmean",
    examples: Annotated[int, typer.Option(min=1, help="The most to go through.")] = 1000,
) -> None:
    """Compute what a merge needs to know of a model's data, so that it can be done without that data."""
    from raytrain.cli.terminal import print_line
    from raytrain.commands.statistics import write_statistics

    count = write_statistics(model, data, overrides or (), method, examples, output)
    print_line(f"Wrote {output}, from {count:,} examples")


@app.command()
def serve(
    models: Annotated[list[str], typer.Argument(metavar="NAME=MODEL...", help="Each answers at /models/NAME.")],
    host: Annotated[
        str, typer.Option(help="The interface. Before you open it up, set RAYTRAIN_SERVE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    replicas: Annotated[int, typer.Option(help="Processes, each of which holds every model.")] = 1,
    max_replicas: Annotated[int | None, typer.Option(help="Grow to this many under load.")] = None,
    threads: Annotated[int | None, typer.Option(help="For each replica; by default its share of the cores.")] = None,
    max_body: Annotated[int | None, typer.Option(help="Bytes in a request; by default 1,048,576.")] = None,
    max_inputs: Annotated[int | None, typer.Option(help="Texts in a request; by default 256.")] = None,
    max_queue: Annotated[int | None, typer.Option(help="Requests that a replica holds; by default 256.")] = None,
    max_written: Annotated[
        int | None, typer.Option(help="A request's inputs x beams x new tokens; by default 131,072.")
    ] = None,
    cache_megabytes: Annotated[
        int | None, typer.Option(help="Room for the texts that are being written; by default 4,096.")
    ] = None,
    upload_timeout: Annotated[float | None, typer.Option(help="Seconds for a body to arrive; by default 30.")] = None,
    long_texts: Annotated[str | None, typer.Option(help="cut, the default, or refuse.")] = None,
    watch: Annotated[float | None, typer.Option(help="Seconds between looks for a new version; by default 5.")] = None,
    ask: Annotated[str | None, typer.Option(help="Send this text to each model, show the reply, and stop.")] = None,
) -> None:
    """Put models behind HTTP, in the Hugging Face inference format."""
    from raytrain.cli.serve import run_service

    settings = {
        "host": host,
        "port": port,
        "replicas": [replicas, max_replicas or replicas],
        "threads": threads,
        "max_body": max_body,
        "max_inputs": max_inputs,
        "max_queue": max_queue,
        "max_written": max_written,
        "cache_megabytes": cache_megabytes,
        "upload_timeout": upload_timeout,
        "long_texts": long_texts,
        "watch": watch,
    }
    run_service(models, {key: value for key, value in settings.items() if value is not None}, ask)


@app.command()
def drill(
    job: JobFile,
    overrides: Overrides = None,
    nodes: Annotated[int, typer.Option(min=2, max=16, help="Local Ray nodes, with one worker each.")] = 2,
    faults: Annotated[str, typer.Option(help="Any of kill,freeze,hang,slow,corrupt; or all.")] = "kill",
    kills: Annotated[int, typer.Option("--count", "--kills", min=1, help="The most faults to cause.")] = 3,
    every: Annotated[float, typer.Option(min=0, help="Seconds between faults, on average.")] = 30,
) -> None:
    """Kill nodes and spoil workers under a job, and compare its weights with those of an undisturbed run."""
    from raytrain.cli import tables
    from raytrain.cli.live import ConsoleCallback, live_console
    from raytrain.commands.drill import kinds_from, run_drill
    from raytrain.config.loading import job_from

    parsed = job_from(job, overrides or ())
    with live_console(functools.partial(ConsoleCallback, brief=True)) as callback:
        outcome = run_drill(parsed, callback, nodes, kills, every, kinds_from(faults))
    tables.show_drill(outcome)
    if not outcome.same_weights:
        raise typer.Exit(1)


def _show(found: Any, show: Callable[[Any], None], as_json: bool) -> None:
    if as_json:
        print_json(found)
    else:
        show(found)


def main(arguments: list[str] | None = None, stopped_status: int = 1) -> None:
    """Run a command, and exit with its status. A run that was asked to stop exits with `stopped_status`."""
    collect_less_often()
    try:
        app(arguments, prog_name="raytrain")
    except RaytrainError as error:
        from raytrain.cli.terminal import show_error

        show_error(error)
        if isinstance(error, Stopped):
            sys.exit(stopped_status)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception:  # noqa: BLE001 - Ray replaces the hook that would print it
        traceback.print_exc()
        sys.exit(1)
