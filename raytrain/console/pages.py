"""The console's pages. Each is whole as it is served, and `static/console.js` keeps it up to date."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import Response

from raytrain.console.holders import holders_chart
from raytrain.console.run_details import event_rows, settings_of, side_by_side
from raytrain.console.site import Site, tone_of
from raytrain.errors import InputError
from raytrain.report.sections import PageSection, sections_of
from raytrain.runs.layout import JOB, STAGES, SWEEP
from raytrain.service.attempts import last_attempt
from raytrain.service.listing import ListedRun
from raytrain.service.logs import LogReader, ray_output_tail
from raytrain.service.usage import SAMPLE_SECONDS, samples_since, usage_by_owner
from raytrain.storage import Location
from raytrain.sweep.state import TRIALS, SweepState

_ROWS = 100
_LOG_LINES = 200
_MOST_COMPARED = 8
_TONES = ("running", "waiting", "finished", "stopped", "failed")
_SPANS = {"hour": 3600, "day": 24 * 3600, "week": 7 * 24 * 3600}
_SORT_KEYS: dict[str, Callable[[ListedRun], Any]] = {
    "name": lambda run: run.name.casefold(),
    "state": lambda run: (_TONES.index(tone_of(run)), run.state),
    "owner": lambda run: run.owner.casefold(),
    "priority": lambda run: run.priority,
    "progress": lambda run: run.progress,
    "workers": lambda run: run.workers,
    "score": lambda run: run.score,
    "hours": lambda run: run.worker_hours,
    "updated": lambda run: run.updated,
}


def page_routes(site: Site) -> APIRouter:
    routes = APIRouter()

    @routes.get("/")
    def all_runs(
        request: Request,
        q: str = "",
        state: str = "",
        owner: str = "",
        sort: str = "",
        span: str = "day",
        page: Annotated[int, Query(ge=1)] = 1,
    ) -> Response:
        lister = site.lister()
        runs = site.runs(lister)
        matching = [run for run in runs if q.strip().casefold() in run.name.casefold() and owner in ("", run.owner)]
        chosen = _sorted([run for run in matching if state in ("", tone_of(run))], sort)
        samples = list(samples_since(site.queue, time.time() - _SPANS.get(span, _SPANS["day"])))
        is_current = lister.has_a_scheduler and samples and time.time() - samples[-1].time < 3 * SAMPLE_SECONDS

        def link(**changes: object) -> str:
            keys = dict(request.query_params) | {"page": ""} | changes
            return "/?" + urlencode({key: value for key, value in keys.items() if value})

        return site.page(
            "runs.html",
            lister=lister,
            total=len(runs),
            rows=chosen[(page - 1) * _ROWS : page * _ROWS],
            matching=len(matching),
            counts={tone: Counter(map(tone_of, matching))[tone] for tone in _TONES},
            page=page,
            pages=-(-len(chosen) // _ROWS),
            owners=sorted({run.owner for run in runs if run.owner}),
            usage=usage_by_owner(runs),
            now=samples[-1] if is_current else None,
            holders=holders_chart(samples, time.time()),
            spans=_SPANS,
            link=link,
            query={"q": q, "state": state, "owner": owner, "sort": sort, "span": span},
        )

    @routes.get("/runs/{name}")
    def one_run(name: str) -> Response:
        lister = site.lister()
        run = site.run(name, lister)
        folder = site.folder(name)
        sweep = SweepState.read(folder) if run.kind == "sweep" else None
        trials = [trial for _, trial in sweep.trials() if trial.step or trial.status != "pending"] if sweep else []
        attempt = last_attempt(folder)
        return site.page("run.html", lister=lister, run=run, attempt=attempt, trials=trials, **_details(folder))

    @routes.get("/runs/{name}/trials/{trial}")
    def one_trial(name: str, trial: str) -> Response:
        lister = site.lister()
        folder = site.folder(name, TRIALS, trial)
        if not (folder / JOB).is_file():
            raise HTTPException(404, f"{name} has no trial {trial} that has begun.")
        return site.page("trial.html", lister=lister, sweep=name, trial=trial, **_details(folder))

    @routes.get("/compare")
    def compare(run: Annotated[list[str] | None, Query()] = None) -> Response:
        lister = site.lister()
        names = list(dict.fromkeys(run or ()))
        if len(names) > _MOST_COMPARED:
            raise InputError(f"Choose at most {_MOST_COMPARED} runs. `raytrain compare` takes any number.")
        runs = [site.run(name, lister) for name in names]
        parts = side_by_side([site.folder(name) for name in names]) if len(names) > 1 else []
        return site.page("compare.html", lister=lister, runs=runs, parts=parts)

    @routes.get("/submit")
    def submit() -> Response:
        return site.page("submit.html", lister=site.lister())

    return routes


def _sorted(runs: list[ListedRun], sort: str) -> list[ListedRun]:
    """Sort by a column, in reverse if its name follows a minus sign. Runs with no value there come last."""
    key = _SORT_KEYS.get(sort.removeprefix("-"))
    if key is None:
        return runs
    known = sorted((run for run in runs if key(run) is not None), key=key, reverse=sort.startswith("-"))
    return known + [run for run in runs if key(run) is None]


def _details(folder: Location) -> dict[str, Any]:
    """Return the parts of a run's page. If its files are damaged, the log is shown all the same."""
    has_begun = any((folder / name).is_file() for name in (JOB, STAGES, SWEEP))
    try:
        parts = sections_of(folder, quick=True) if has_begun else []
    except InputError as error:
        parts = [PageSection("", [str(error)])]
    return {
        "parts": parts,
        "settings": settings_of(folder),
        "events": event_rows(folder),
        "log": LogReader(folder).new_lines(_LOG_LINES),
        "ray_log": ray_output_tail(folder),
    }
