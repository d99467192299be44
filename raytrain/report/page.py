"""One HTML page for a run, a job with stages or a sweep, finished or not. It loads nothing from anywhere."""

import os
from pathlib import Path

from plotly.offline import get_plotlyjs

from raytrain.report.runs import find_run
from raytrain.report.sections import PageSection, sections_of, templates
from raytrain.storage import Location, locate


def write_report(run: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> str:
    """Write the page and return where. By default that is the run's folder or, for one in S3, the working folder."""
    folder = find_run(run)
    default: Location = folder / "report.html" if folder.path else locate(Path(f"{folder.name}.html"))
    target = locate(output) if output else default
    target.write(render(folder.name, sections_of(folder)).encode())
    return str(target)


def render(title: str, parts: list[PageSection]) -> str:
    return templates().get_template("report.html").render(name=title, parts=parts, plotly=get_plotlyjs())
