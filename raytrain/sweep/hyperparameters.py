"""A trial's values, for TensorBoard's table of hyperparameters."""

import json
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from tensorboardX import FileWriter
from tensorboardX.summary import hparams

from raytrain.storage import Location

_HPARAMS = "events.out.tfevents.0000000000.hparams"  # TensorBoard reads a folder's files in the order of their names


def label_for_tensorboard(run: Location, values: dict[str, Any], metric: str) -> None:
    plain = {
        key: value if isinstance(value, bool | int | float | str) else json.dumps(value)
        for key, value in values.items()
    }
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        with closing(FileWriter(scratch)) as board:
            for summary in hparams(plain, {f"dev/{metric}": 0})[1:]:  # with no list of its own, TensorBoard pools all
                board.add_summary(summary)
        (run / "tensorboard" / _HPARAMS).upload(next(Path(scratch).iterdir()))
