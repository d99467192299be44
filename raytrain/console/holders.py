"""The chart of who has held the cluster over time."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import plotly.graph_objects as go

from raytrain.report.figures import GREY, PALETTE, escaped, styled
from raytrain.service.usage import OUTSIDE, SAMPLE_SECONDS, Sample

_SPANS = 300
_LEAST_SECONDS = 60
_OTHERS = "other owners"


def holders_chart(samples: Sequence[Sample], now: float) -> go.Figure | None:
    """Stack each owner's mean holding in each short span, under the size of the cluster."""
    samples = [sample for sample in samples if sample.unit == samples[-1].unit]
    if not samples:
        return None
    start = min(samples[0].time, now - _LEAST_SECONDS)
    width = (now - start) / _SPANS
    size = [0.0] * _SPANS
    held: dict[str, list[float]] = defaultdict(lambda: [0.0] * _SPANS)
    for sample, following in zip(samples, [*(each.time for each in samples[1:]), now], strict=True):
        end = min(following, sample.time + 1.5 * SAMPLE_SECONDS)  # nothing is known of a time with no scheduler
        begins, ends = (sample.time - start) / width, (end - start) / width
        by_owner: dict[str, float] = defaultdict(float)
        for _, owner, amount in sample.held:
            by_owner[owner] += amount
        for span in range(int(begins), min(int(ends) + 1, _SPANS)):
            share = min(ends, span + 1) - max(begins, span)
            size[span] += share * sample.total
            for owner, amount in by_owner.items():
                held[owner][span] += share * amount

    times = [round(1000 * (start + span * width)) for span in range(_SPANS)]
    figure = go.Figure()
    colours = itertools.cycle(PALETTE)
    for owner, amounts in _leading(held).items():
        colour = GREY if owner in (OUTSIDE, _OTHERS) else next(colours)
        style = {"stackgroup": "owners", "line": {"width": 0, "shape": "hv", "color": colour}, "fillcolor": colour}
        figure.add_scatter(x=times, y=_rounded(amounts), name=escaped(owner), **style)
    outline = {"color": "#3e4c59", "width": 1.2, "dash": "dot", "shape": "hv"}
    figure.add_scatter(x=times, y=_rounded(size), name="the cluster", mode="lines", line=outline)
    figure.update_xaxes(type="date").update_yaxes(title_text=samples[-1].unit, rangemode="tozero")
    return styled(figure, 230, legend=True).update_layout(hovermode="x unified", legend_traceorder="normal")


def _leading(held: dict[str, list[float]]) -> dict[str, list[float]]:
    """Keep as many owners as there are colours, in the order of their names, and add up the rest."""
    heaviest = dict(Counter({owner: sum(amounts) for owner, amounts in held.items()}).most_common(len(PALETTE)))
    leading = {owner: held[owner] for owner in sorted(heaviest)}
    if rest := [amounts for owner, amounts in held.items() if owner not in heaviest]:
        leading[_OTHERS] = [sum(amounts) for amounts in zip(*rest, strict=True)]
    return leading


def _rounded(amounts: list[float]) -> list[float]:
    return [round(amount, 2) for amount in amounts]
