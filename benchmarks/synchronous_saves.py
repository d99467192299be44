"""The baseline for saves: a worker that imports this task waits for each one to be written."""

from typing import Any

from raytrain.tasks.mlm import MaskedLanguageModel
from raytrain.training.checkpoints import AsyncCheckpointer

__all__ = ["MaskedLanguageModel"]

_start = AsyncCheckpointer.start


def _start_and_wait(saver: AsyncCheckpointer, *arguments: Any) -> None:
    _start(saver, *arguments)
    saver.wait()


AsyncCheckpointer.start = _start_and_wait
