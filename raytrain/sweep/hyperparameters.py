"""A trial's config, for the HParams tab of TensorBoard."""

import json
from typing import Any

from tensorboardX.summary import hparams

from raytrain.runs import tensorboard
from raytrain.storage import Location

_HPARAMS = "events.out.tfevents.0000000000.hparams"  # TensorBoard reads a folder's files in the order of their names


def write_hyperparameters(run: Location, config: dict[str, Any], metric: str) -> None:
    """Write the config beside the run's curves. Tune's logger would wait for the trial's end, which a kill prevents."""
    plain = {
        key: value if isinstance(value, bool | int | float | str) else json.dumps(value)
        for key, value in config.items()
    }
    # With no list of the experiment's own keys and metrics, TensorBoard pools those of all trials.
    _experiment, *summaries = hparams(plain, {f"dev/{metric}": 0})
    records = [tensorboard.header(), *(tensorboard.record(summary=summary) for summary in summaries)]
    (run / tensorboard.FOLDER / _HPARAMS).write(b"".join(records))
