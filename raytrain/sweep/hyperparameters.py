"""A trial's values, for TensorBoard's table of hyperparameters."""

import json
from typing import Any

from tensorboardX.summary import hparams

from raytrain.runs import tensorboard
from raytrain.storage import Location

_HPARAMS = "events.out.tfevents.0000000000.hparams"  # TensorBoard reads a folder's files in the order of their names


def label_for_tensorboard(run: Location, values: dict[str, Any], metric: str) -> None:
    plain = {
        key: value if isinstance(value, bool | int | float | str) else json.dumps(value)
        for key, value in values.items()
    }
    summaries = hparams(plain, {f"dev/{metric}": 0})[1:]  # with no list of its own, TensorBoard pools all
    records = [tensorboard.header(), *(tensorboard.record(summary=summary) for summary in summaries)]
    (run / tensorboard.FOLDER / _HPARAMS).write(b"".join(records))
