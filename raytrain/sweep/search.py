"""Which setting comes next. A search keeps no state, so a sweep that is resumed asks the same questions."""

import itertools
import json
import math
import warnings
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from raytrain.config.sweep import MAX_TRIALS, Dimension, Sweep
from raytrain.data.samplers import derive_seed
from raytrain.sweep.state import Setting, SweepState

_RANDOM_FIRST = 5
_DRAWS_FOR_A_NEW_ONE = 200


def cells_of(sweep: Sweep) -> list[dict[str, Any]]:
    options = itertools.product(*(dimension.options for dimension in sweep.grid.values()))
    return [dict(zip(sweep.grid, cell, strict=True)) for cell in options]


def next_values(sweep: Sweep, record: SweepState, variant: str) -> dict[str, Any] | None:
    """None when the budget of trials is spent. Each cell of the grid has a search of its own, and they take turns."""
    cells: dict[str, tuple[dict[str, Any], list[Setting]]] = {_key(cell): (cell, []) for cell in cells_of(sweep)}
    for setting in record.of(variant):
        if not setting.parent:
            cells[_key({name: setting.values[name] for name in sweep.grid})][1].append(setting)
    cell, earlier = min(cells.values(), key=lambda pair: len(pair[1]))
    if len(earlier) >= min((sweep.trials or MAX_TRIALS) // len(cells), _points(sweep)):
        return None
    taken = {_key(setting.values) for setting in earlier}
    for attempt in range(_DRAWS_FOR_A_NEW_ONE):
        history = earlier if sweep.search == "optuna" and not attempt else []
        drawn = _draw(sweep, record, history, derive_seed(sweep.search_seed, "search", len(earlier), attempt) % 2**32)
        if _key(values := {name: (cell | drawn)[name] for name in sweep.space}) not in taken:
            return values
    return None


def within(dimension: Dimension, value: float) -> float:
    """Three digits are as many as a search can tell apart, and as anyone wants to read."""
    assert dimension.bounds
    low, high = dimension.bounds
    if dimension.randint:
        return min(max(round(value), low), high)
    rounded = float(f"{value:.3g}") if dimension.loguniform else round(value, 2 - math.floor(math.log10(high - low)))
    return min(max(rounded, low), high)


def _points(sweep: Sweep) -> float:
    sizes = (
        each.randint[1] - each.randint[0] + 1 if each.randint else len(each.options) or math.inf
        for each in sweep.sampled.values()
    )
    return math.prod(sizes)


def _draw(sweep: Sweep, record: SweepState, history: list[Setting], seed: int) -> dict[str, Any]:
    """With no history, a TPE sampler draws at random."""
    space = {name: _distribution(dimension) for name, dimension in sweep.sampled.items()}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings(category=optuna.exceptions.ExperimentalWarning, action="ignore"):
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_FIRST, seed=seed, constant_liar=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for setting in history:
        params = {
            name: each.options.index(setting.values[name]) if each.options else setting.values[name]
            for name, each in sweep.sampled.items()
        }
        study.add_trial(create_trial(params=params, distributions=space, **_standing(record, setting)))
    drawn = study.ask(space).params
    return {
        name: each.options[drawn[name]] if each.options else within(each, drawn[name])
        for name, each in sweep.sampled.items()
    }


def _standing(record: SweepState, setting: Setting) -> dict[str, Any]:
    """A setting that failed counts as pruned at once, so that the search keeps away from it."""
    merit = record.goals[setting.variant].merit
    if setting.scores:
        return {"state": TrialState.COMPLETE, "value": merit(setting.score)}
    if not all(trial.over for trial in setting.trials):
        return {"state": TrialState.RUNNING}
    return {"state": TrialState.PRUNED, "intermediate_values": dict(enumerate(map(merit, setting.trials[0].rungs)))}


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.randint:
        return IntDistribution(*dimension.randint)
    if dimension.bounds:
        return FloatDistribution(*dimension.bounds, log=bool(dimension.loguniform))
    return CategoricalDistribution(range(len(dimension.options)))  # an option may be a list, which Optuna refuses


def _key(values: dict[str, Any]) -> str:
    return json.dumps(values, sort_keys=True)
