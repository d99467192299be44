"""What the console shows of runs beyond the report's sections: settings, events, and several runs side by side."""

import itertools
import json
import time
from collections.abc import Sequence
from typing import Any

from raytrain.report import figures
from raytrain.report.history import history_of
from raytrain.report.runs import StoredRun, read_run, runs_in, shown
from raytrain.report.sections import Block, PageSection
from raytrain.runs.jsonl import backwards
from raytrain.runs.layout import JOB, STAGES, STATUS
from raytrain.runs.logs import EVENTS
from raytrain.runs.status import read_status, stages_in
from raytrain.service.submission import read_submission
from raytrain.storage import Location
from raytrain.storage.growing import GrowingFile
from raytrain.sweep.state import TRIALS, SweepState

_EVENTS = 100


def settings_of(folder: Location) -> dict[str, str]:
    """Return the text of each file that says what the run is, by a title for it."""
    found = {}
    if submission := read_submission(folder):
        definition = submission.definition
        found["As submitted"] = definition.file.keys
        found |= {f"Its job, {path.rpartition('/')[2]}": tree.keys for path, tree in definition.job_files.items()}
    sweep = SweepState.read(folder)
    if sweep and not submission:
        found["The search"] = "\n".join(f"{key}: {json.dumps(value)}" for key, value in sweep.definition.items())
    for stage in stages_in(folder) or [""]:
        if job := (folder / stage / JOB).read():
            title = f"Stage {stage}, with its defaults" if stage else "With its defaults"
            found["The winner's job" if sweep else title] = job.decode(errors="replace")
    return found


def event_rows(folder: Location) -> list[list[str]]:
    """Return the time, the step, the kind and the details of a run's latest events, with the newest first."""
    rows = []
    for stage in reversed(stages_in(folder) or [""]):
        for _, line in itertools.islice(backwards(GrowingFile(folder / stage / EVENTS), quietly=True), _EVENTS):
            moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line.pop("time", 0)))
            head = [moment, f"{stage} {line.pop('step'):,}".strip(), str(line.pop("event", ""))]
            details = line.pop("metrics", {}) | {key: value for key, value in line.items() if key != "totals"}
            rows.append([*head, ", ".join(f"{key}: {shown(value)}" for key, value in details.items() if value)])
    return rows[:_EVENTS]


def side_by_side(folders: Sequence[Location]) -> list[PageSection]:
    """Compare runs. A sweep stands for its best trial, and a job with stages for each of those."""
    runs = [run for folder in folders for run in _compared_in(folder)]
    if not runs:
        return [PageSection("", ["None of these runs has begun."])]
    histories = {run.name: history_of(run.folder, str(run.job.train.metric), quick=True) for run in runs}
    blocks = [Block("Scores", table=_scores(runs))]
    if any(histories.values()):
        losses = {name: history.loss if history else {} for name, history in histories.items()}
        blocks.append(Block("Training loss", figures.overlaid(losses, "loss"), narrow=True))
    for metric in dict.fromkeys(run.job.train.metric for run in runs):
        judged = {run.name for run in runs if run.job.train.metric == metric}
        scores = {name: history.dev if history and name in judged else {} for name, history in histories.items()}
        if any(scores.values()):
            blocks.append(Block(f"Dev {metric}", figures.overlaid(scores, f"dev {metric}"), narrow=True))
    keys = dict.fromkeys(key for run in runs for key in run.keys if key not in ("name", "storage"))
    rows = ([key, *(shown(run.keys.get(key)) for run in runs)] for key in keys)
    differing = [row for row in rows if len(set(row[1:])) > 1]
    blocks.append(Block("Settings that differ", table=[["", *(run.name for run in runs)], *differing]))
    return [PageSection("", [], blocks)]


def _compared_in(folder: Location) -> list[StoredRun]:
    if sweep := SweepState.read(folder):
        leaders = [board[0] for variant in sweep.goals if (board := sweep.leaderboard(variant))]
        names = [sweep.best_trial(setting).name for setting in leaders]
        return [run for name in names if (run := read_run(f"{folder.name}/{name}", folder / TRIALS / name))]
    return runs_in(folder) if (folder / JOB).is_file() or (folder / STAGES).is_file() else []


def _scores(runs: Sequence[StoredRun]) -> list[list[Any]]:
    """A run that has not finished has only its latest dev scores."""
    columns = []
    for run in runs:
        column: dict[str, Any] = {}
        status = read_status(run.folder) if (run.folder / STATUS).is_file() else None
        metrics = run.result.metrics if run.result else {"dev": status.dev if status else {}}
        column |= {f"{split} {name}": value for split, scores in metrics.items() for name, value in scores.items()}
        if run.result and run.result.steps:
            column["best step"] = f"{run.result.best_step:,}"
        if status:
            column |= {"steps": f"{status.step:,}", "preemptions": status.preemptions, "state": status.state}
        columns.append(column)
    names = sorted(
        {name: None for column in columns for name in column},
        key=lambda name: (not name.startswith("dev "), not name.startswith("test ")),
    )
    return [
        ["", *(run.name for run in runs)],
        *([name, *(column.get(name, "") for column in columns)] for name in names),
    ]
