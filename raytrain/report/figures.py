"""The charts of a report. Plotly reads tags in any text, so users' text is escaped on its way in."""

import html
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from raytrain.report.history import MARKS, History
from raytrain.report.runs import shown
from raytrain.sweep.state import Setting

BLUE = "#2563a8"
ORANGE = "#d9822b"
RED = "#c23030"
GREY = "#9aa5b1"
GREEN = "#2b8a57"
PALETTE = (BLUE, ORANGE, GREEN, "#8a56b8", RED, "#1f9aa8", "#a6761d", "#d4589b")
_LABELS = 20
_COLOURS = {"best": ORANGE, "finished": BLUE, "running": GREEN, "failed": RED}


def progress(history: History, metric: str) -> go.Figure:
    """Plot the loss, the dev score and the workers by step, with a line through all three at each preemption."""
    dev = history.dev
    workers = history.workers
    titles = ["training loss", f"dev {metric}", "workers"] if dev else ["training loss", "workers"]
    figure = make_subplots(
        len(titles), shared_xaxes=True, vertical_spacing=0.04, row_heights=[3] * (len(titles) - 1) + [1]
    )
    name = "loss" if history.width == 1 else f"loss, mean of {history.width:,} steps"
    if history.is_sampled:
        name = f"loss, mean of a sample from each {history.width:,} steps"
    style: dict[str, Any] = {"name": name, "line": {"color": BLUE, "width": 1.2}}
    figure.add_scatter(x=list(history.loss), y=list(history.loss.values()), **style)
    if dev:
        style = {"mode": "lines+markers", "line_color": ORANGE, "row": 2, "col": 1}
        figure.add_scatter(x=list(dev), y=list(dev.values()), name=f"dev {escaped(metric)}", **style)
    if dev and history.best:
        step, score = history.best
        style = {"mode": "markers", "marker": {"symbol": "star", "size": 14, "color": GREEN}, "row": 2, "col": 1}
        figure.add_scatter(x=[step], y=[score], name="best step", **style)
    style = {"mode": "lines", "line": {"shape": "hv", "color": GREY}, "fill": "tozeroy", "row": len(titles), "col": 1}
    figure.add_scatter(x=list(workers), y=list(workers.values()), name="workers", **style)
    if marks := history.marks:
        style = {"mode": "markers", "marker": {"symbol": "x", "color": RED}, "row": len(titles), "col": 1}
        steps = [step for step, _ in marks]
        texts = [MARKS[kind] for _, kind in marks]
        figure.add_scatter(x=steps, y=[0] * len(marks), text=texts, name="preemption or resume", **style)
        line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": RED, "width": 1, "dash": "dot"}}
        figure.update_layout(shapes=[line | {"x0": step, "x1": step} for step in steps[:200]])
    for row, title in enumerate(titles, start=1):
        figure.update_yaxes(title_text=escaped(title), row=row)
    figure.update_yaxes(
        tickvals=sorted({0, min(workers.values(), default=0), max(workers.values(), default=0)}), row=len(titles)
    )
    figure.update_xaxes(title_text="step", row=len(titles))
    return styled(figure, 470, legend=True)


def step_time(seconds: dict[str, float]) -> go.Figure:
    """Plot the parts of a mean step as one bar."""
    figure = go.Figure()
    whole = sum(seconds.values())
    for (part, spent), colour in zip(seconds.items(), itertools.cycle(PALETTE)):
        name = f"{escaped(part)} {spent / whole:.0%}"
        figure.add_bar(x=[1000 * spent], y=[""], orientation="h", name=name, marker_color=colour)
    figure.update_layout(barmode="stack", legend_traceorder="normal")
    figure.update_xaxes(title_text="milliseconds")
    return styled(figure, 150, legend=True)


def confusions(counted: list[list[Any]]) -> go.Figure:
    """Plot the confusions among the labels that take part in the most mistakes. A colour is a share of its row."""
    counts = {
        ("(none)" if gold is None else gold, "(none)" if given is None else given): n for gold, given, n in counted
    }
    mistakes = Counter[str]()
    totals = Counter[str]()
    for (gold, given), count in counts.items():
        wrong = 0 if gold == given else count
        mistakes[gold] += wrong
        mistakes[given] += wrong
        totals[gold] += count
    labels = sorted(label for label, _ in mistakes.most_common(_LABELS))
    grid = [[counts.get((gold, given), 0) for given in labels] for gold in labels]
    shares = [[count / max(totals[gold], 1) for count in row] for gold, row in zip(labels, grid, strict=True)]
    names = list(map(escaped, labels))
    texts = [[str(count or "") for count in row] for row in grid]
    hover = "%{y} taken for %{x}: %{text}<extra></extra>"
    style = {"texttemplate": "%{text}", "hovertemplate": hover, "colorscale": ["white", BLUE], "showscale": False}
    figure = go.Figure(go.Heatmap(x=names, y=names, z=shares, text=texts, zmin=0, zmax=1, xgap=1, ygap=1, **style))
    figure.update_xaxes(title_text="given", type="category", showgrid=False, dtick=1)
    figure.update_yaxes(title_text="gold", type="category", autorange="reversed", showgrid=False, dtick=1)
    return styled(figure, 220 + 26 * len(labels))


def trade_off(comparison: dict[str, dict[str, Any]]) -> go.Figure:
    """Plot the score of an export, and of the models that it came from, against their latency."""
    rows = list(comparison.values())
    first = rows[0]
    texts = [f"{escaped(role)}, {row['megabytes']:,.0f} MB" for role, row in comparison.items()]
    style = {
        "mode": "markers+text",
        "textposition": "top center",
        "cliponaxis": False,
        "marker": {"size": 12, "color": BLUE},
    }
    figure = go.Figure(
        go.Scatter(x=[row["latency_ms"] for row in rows], y=[row["score"] for row in rows], text=texts, **style)
    )
    figure.update_xaxes(title_text="milliseconds for one text", type="log", dtick="D2", minorloglabels="complete")
    figure.update_yaxes(title_text=escaped(f"{first['split']} {first['metric']}"))
    return styled(figure, 320)


def curves(trials: Sequence[tuple[str, str, dict[int, float | None]]], metric: str, best: Sequence[str]) -> go.Figure:
    """Plot the dev curves of a sweep's trials, each given as its name, its status and its scores by step."""
    figure = go.Figure()
    seen = set()
    for name, status, dev in sorted(trials, key=lambda trial: trial[0] in best):
        group = "best" if name in best else status
        figure.add_scatter(
            x=list(dev),
            y=list(dev.values()),
            name=group,
            legendgroup=group,
            showlegend=group not in seen,
            mode="lines+markers",
            marker_size=5,
            line={"color": _COLOURS.get(group, GREY), "width": 2.5 if name in best else 1.2},
            hovertemplate=f"{name}: %{{y:.4f}}<extra></extra>",
        )
        seen.add(group)
    figure.update_xaxes(title_text="step").update_yaxes(title_text=f"dev {escaped(metric)}")
    return styled(figure, 340, legend=True)


def overlaid(curves: Mapping[str, Mapping[int, float | None]], title: str) -> go.Figure:
    """Plot one curve for each of several runs, by step. A run has the same colour in each such chart."""
    figure = go.Figure()
    for (name, curve), colour in zip(curves.items(), itertools.cycle(PALETTE), strict=False):
        style = {"mode": "lines+markers" if len(curve) < 50 else "lines", "line": {"color": colour, "width": 1.5}}
        figure.add_scatter(x=list(curve), y=list(curve.values()), name=escaped(name), **style)
    figure.update_xaxes(title_text="step").update_yaxes(title_text=escaped(title))
    return styled(figure, 340, legend=True)


def effect(name: str, settings: Sequence[Setting], metric: str, numeric: bool, log: bool) -> go.Figure:
    """Plot dev scores against one parameter. A pruned trial's is from where it stopped, so it is drawn hollow."""
    figure = go.Figure()
    for status, marker in {"pruned": {"color": GREY, "symbol": "circle-open"}, "finished": {"color": BLUE}}.items():
        points = [(each.values[name], trial) for each in settings for trial in each.trials if trial.status == status]
        figure.add_scatter(
            x=[value if numeric else escaped(shown(value)) for value, _ in points],
            y=[trial.dev for _, trial in points],
            text=[trial.name for _, trial in points],
            name=status,
            mode="markers",
            marker=marker | {"size": 9, "opacity": 0.8},
        )
    figure.update_xaxes(title_text=escaped(name), type="linear" if numeric else "category")
    values = [each.values[name] for each in settings]
    if not numeric and all(isinstance(value, int | float) for value in values):  # or the best would come first
        figure.update_xaxes(categoryorder="array", categoryarray=[shown(value) for value in sorted(set(values))])
    if log:
        figure.update_xaxes(type="log", tickformat="~g", nticks=5)
    figure.update_yaxes(title_text=f"dev {escaped(metric)}")
    return styled(figure, 270)


def topic_sizes(topics: Sequence[Mapping[str, Any]]) -> go.Figure:
    """Plot a bar for each topic, under its first words."""
    names = [escaped(f"{each['topic']}: {' '.join(each['words'][:4])}") for each in topics]
    figure = go.Figure(go.Bar(x=[each["documents"] for each in topics], y=names, orientation="h", marker_color=BLUE))
    figure.update_xaxes(title_text="documents").update_yaxes(autorange="reversed", type="category")
    return styled(figure, 90 + 22 * len(topics))


def styled(figure: go.Figure, height: int, legend: bool = False) -> go.Figure:
    axes = {"gridcolor": "#e8ecf0", "zeroline": False, "automargin": True, "title_standoff": 12}
    return (
        figure.update_xaxes(**axes)
        .update_yaxes(**axes)
        .update_layout(
            template="none",
            height=height,
            margin={"l": 60, "r": 20, "t": 30, "b": 45},
            font={"family": "system-ui, sans-serif", "size": 12},
            showlegend=legend,
            legend={"orientation": "h", "y": 1, "yanchor": "bottom"},
        )
    )


def escaped(text: str) -> str:
    return html.escape(text, quote=False)
