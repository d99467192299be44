"""The pages on which experts label texts, and the routes that `static/label.js` calls."""

import dataclasses
import json
import threading
from typing import Annotated, Any

import plotly.graph_objects as go
from fastapi import APIRouter, Body, HTTPException
from fastapi.responses import JSONResponse, Response

from raytrain.console.site import Site
from raytrain.errors import InputError
from raytrain.labelling.desk import Card, Desk
from raytrain.labelling.progress import Point
from raytrain.labelling.project import SETTINGS, Project, read_settings
from raytrain.report.figures import BLUE, styled
from raytrain.runs.layout import LABELS
from raytrain.storage.location import FileVersion

Annotator = Annotated[str, Body(embed=True)]
ItemNumber = Annotated[int, Body()]


def labelling_routes(site: Site) -> APIRouter:
    routes = APIRouter()
    desks: dict[str, tuple[FileVersion, Desk]] = {}
    lock = threading.Lock()

    def desk_of(name: str) -> Desk:
        """A project is opened at its first visit, and again when its settings have changed."""
        folder = site.folder(LABELS, name)
        version = (folder / SETTINGS).version()
        if version is None or site.project not in (None, name):
            raise HTTPException(404, f"There is no labelling project named {name}.")
        with lock:
            if name not in desks or desks[name][0] != version:
                desks[name] = version, Desk(Project(folder))
            return desks[name][1]

    @routes.get("/label")
    def all_projects() -> Response:
        projects = {}
        for name in [site.project] if site.project else (site.storage / LABELS).folders():
            try:
                if settings := read_settings(site.storage / LABELS / name):
                    projects[name] = f"review, {settings.task}" if settings.is_review else settings.task
            except InputError:
                projects[name] = "damaged"
        return site.page("projects.html", projects=projects)

    @routes.get("/label/{name}")
    def one_project(name: str) -> Response:
        settings = desk_of(name).project.settings
        for_the_script = {"name": name} | settings.model_dump(include={"task", "labels", "is_review"})
        return site.page("label.html", name=name, settings=settings, project=for_the_script)

    @routes.post("/api/label/{name}/next")
    def next_text(name: str, annotator: Annotator) -> Response:
        return _as_json(desk_of(name).next_for(annotator))

    @routes.post("/api/label/{name}/answer")
    def answer(name: str, annotator: Annotator, item: ItemNumber, value: Annotated[Any, Body()] = None) -> Response:
        if value is None:
            raise InputError("An answer needs a value.")
        return _as_json(desk_of(name).answer(annotator, item, value))

    @routes.post("/api/label/{name}/skip")
    def skip(name: str, annotator: Annotator, item: ItemNumber) -> Response:
        return _as_json(desk_of(name).answer(annotator, item, None))

    @routes.post("/api/label/{name}/undo")
    def undo(name: str, annotator: Annotator, item: ItemNumber) -> Response:
        return _as_json(desk_of(name).undo(annotator, item))

    @routes.get("/api/label/{name}/progress")
    def progress(name: str) -> Response:
        desk = desk_of(name)
        found = desk.progress()
        metric = "accuracy" if desk.project.settings.task in ("classification", "question_answering") else "F1"
        figure = json.loads(_curve(found.curve, metric).to_json()) if found.curve else None
        return JSONResponse(dataclasses.asdict(found) | {"figure": figure})

    return routes


def _as_json(card: Card) -> Response:
    return JSONResponse(dataclasses.asdict(card))


def _curve(points: list[Point], metric: str) -> go.Figure:
    labels = [point.labels for point in points]
    band = [point.high for point in points] + [point.low for point in reversed(points)]
    style = {"fill": "toself", "fillcolor": "#e5eefa", "mode": "none", "hoverinfo": "skip"}
    figure = go.Figure(go.Scatter(x=labels + labels[::-1], y=band, **style))
    figure.add_scatter(x=labels, y=[point.score for point in points], mode="lines+markers", line_color=BLUE, name="")
    figure.update_xaxes(title_text="training labels", rangemode="tozero")
    figure.update_yaxes(title_text=f"test {metric} of the light head", tickformat=".0%")
    return styled(figure, 260).update_layout(margin={"t": 10})
