"""A user's own Tune callbacks: finding them, checking them, and calling them."""

import os
import pkgutil
from collections.abc import Iterable, Sequence
from typing import Any

from ray import tune
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback

from raytrain.errors import InputError, TrainingError

CALLBACKS_VARIABLE = "RAY_TUNE_CALLBACKS"
"""Tune's own variable for callbacks that every experiment gets, as `package.module.Class` with commas between them."""

_BUILT_IN_LOGGERS = (CSVLoggerCallback, JsonLoggerCallback)


class TuneCallbacks:
    """The callbacks that a sweep file names, those that a program gives, and those that Tune's variable names.

    A callback that raises is not called again. The first such error is kept in `error`, so that the trials can save
    before the sweep stops with it.
    """

    def __init__(self, paths: Sequence[str] = (), given: Iterable[Any] = ()) -> None:
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise InputError("callbacks: expected a list of ray.tune.Callback objects.")
        from_environment = os.environ.get(CALLBACKS_VARIABLE, "").replace(",", " ").split()
        callbacks = [*map(_load, paths), *given, *map(_load, from_environment)]
        # A sweep always writes the files of these two.
        self._callbacks = [callback for callback in callbacks if type(callback) not in _BUILT_IN_LOGGERS]
        for callback in self._callbacks:
            _check(callback)
        self.error: TrainingError | None = None

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def call(self, hook: str, **arguments: Any) -> None:
        """Call the method named `hook` of each callback, with keywords alone as Tune does."""
        for callback in list(self._callbacks):
            try:
                getattr(callback, hook)(**arguments)
            except Exception as error:  # noqa: BLE001 - it is the user's code, and is raised once the trials have saved
                self._callbacks.remove(callback)
                if self.error is None:
                    self.error = TrainingError(
                        f"The callback {type(callback).__name__} failed in {hook}: {error!r}\n"
                        "Mend it or leave it out, and repeat the command to resume the sweep."
                    )
                    self.error.__cause__ = error


def _load(path: str) -> tune.Callback:
    """Return the callback that an import path names. A class is called with no arguments."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import the callback {path}: {error}. Is its folder on PYTHONPATH?") from error
    if isinstance(found, tune.Callback):
        return found
    if not (isinstance(found, type) and issubclass(found, tune.Callback)):
        raise InputError(f"callbacks: {path} is neither a subclass nor an instance of ray.tune.Callback.")
    try:
        return found()
    except TypeError as error:
        raise InputError(f"callbacks: {path}: {error}. To give it arguments, name an instance of it.") from error


def _check(callback: Any) -> None:
    if not isinstance(callback, tune.Callback):
        name = f"the class {callback.__name__}" if isinstance(callback, type) else f"a {type(callback).__name__}"
        raise InputError(f"callbacks: expected an instance of ray.tune.Callback, and got {name}.")
    if isinstance(callback, _BUILT_IN_LOGGERS):
        raise InputError(
            f"callbacks: {type(callback).__name__} would write over a trial's result.json or progress.csv. "
            "Derive it from ray.tune.logger.LoggerCallback, and give its file another name."
        )
