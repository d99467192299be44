"""Choosing the next setting. The search keeps no state of its own, so a resumed sweep draws the same settings."""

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

_STARTUP_TRIALS = 5
_MOST_DRAWS = 200


def cells_of(sweep: Sweep) -> list[dict[str, Any]]:
    """Return each combination of the options of the sweep's `grid` keys."""
    options = itertools.product(*(dimension.options for dimension in sweep.grid.values()))
    return [dict(zip(sweep.grid, cell, strict=True)) for cell in options]


def next_values(sweep: Sweep, state: SweepState, variant: str) -> dict[str, Any] | None:
    """Return the values of a variant's next setting, or None once its budget of trials is spent.

    Each cell of the grid has a search of its own, and they take turns.
    """
    cells = cells_of(sweep)
    settings_in: dict[str, list[Setting]] = {_key(cell): [] for cell in cells}
    for setting in state.settings_of(variant):
        if not setting.parent:
            settings_in[_key({name: setting.values[name] for name in sweep.grid})].append(setting)
    cell = min(cells, key=lambda cell: len(settings_in[_key(cell)]))
    earlier = settings_in[_key(cell)]
    if len(earlier) >= min((sweep.trials or MAX_TRIALS) // len(cells), _count_settings(sweep)):
        return None
    taken = {_key(setting.values) for setting in earlier}
    for attempt in range(_MOST_DRAWS):
        history = earlier if sweep.search == "optuna" and not attempt else []
        drawn = _draw(sweep, state, history, derive_seed(sweep.search_seed, "search", len(earlier), attempt) % 2**32)
        values = {name: (cell | drawn)[name] for name in sweep.space}
        if _key(values) not in taken:
            return values
    return None


def round_and_clip(dimension: Dimension, value: float) -> float:
    """Bring a value into its range with three digits, as many as a search can tell apart or anyone wants to read."""
    assert dimension.bounds
    low, high = dimension.bounds
    if dimension.randint:
        return min(max(round(value), low), high)
    rounded = float(f"{value:.3g}") if dimension.loguniform else round(value, 2 - math.floor(math.log10(high - low)))
    return min(max(rounded, low), high)


def _count_settings(sweep: Sweep) -> float:
    """Return how many different settings one cell of the grid can have."""
    count: float = 1
    for dimension in sweep.sampled.values():
        if dimension.randint:
            low, high = dimension.randint
            count *= high - low + 1
        elif dimension.options:
            count *= len(dimension.options)
        else:
            return math.inf
    return count


def _draw(sweep: Sweep, state: SweepState, history: list[Setting], seed: int) -> dict[str, Any]:
    """Draw a value for each key that is not a grid. With no history, a TPE sampler draws at random."""
    space = {name: _distribution(dimension) for name, dimension in sweep.sampled.items()}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings(category=optuna.exceptions.ExperimentalWarning, action="ignore"):
        sampler = optuna.samplers.TPESampler(n_startup_trials=_STARTUP_TRIALS, seed=seed, constant_liar=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for setting in history:
        params = {
            name: each.options.index(setting.values[name]) if each.options else setting.values[name]
            for name, each in sweep.sampled.items()
        }
        study.add_trial(create_trial(params=params, distributions=space, **_outcome(state, setting)))
    drawn = study.ask(space).params
    return {
        name: each.options[drawn[name]] if each.options else round_and_clip(each, drawn[name])
        for name, each in sweep.sampled.items()
    }


def _outcome(state: SweepState, setting: Setting) -> dict[str, Any]:
    """Return a setting's outcome as Optuna takes it. A failure counts as pruned, so that the search avoids it."""
    signed = state.goals[setting.variant].signed
    if setting.scores:
        return {"state": TrialState.COMPLETE, "value": signed(setting.score)}
    if not all(trial.has_ended for trial in setting.trials):
        return {"state": TrialState.RUNNING}
    return {"state": TrialState.PRUNED, "intermediate_values": dict(enumerate(map(signed, setting.trials[0].rungs)))}


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.randint:
        return IntDistribution(*dimension.randint)
    if dimension.bounds:
        return FloatDistribution(*dimension.bounds, log=bool(dimension.loguniform))
    return CategoricalDistribution(range(len(dimension.options)))  # an option may be a list, which Optuna refuses


def _key(values: dict[str, Any]) -> str:
    return json.dumps(values, sort_keys=True)
