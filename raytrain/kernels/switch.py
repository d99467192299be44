"""The environment variable that turns raytrain's kernels off, so that transformers and torch compute everything."""

import os

from raytrain.errors import InputError

VARIABLE = "RAYTRAIN_KERNELS"


def kernels_are_on() -> bool:
    value = os.environ.get(VARIABLE) or "on"
    if value.lower() not in ("on", "off"):
        raise InputError(f"{VARIABLE} is {value!r}. Set it to on or off.")
    return value.lower() == "on"


def set_kernels(on: bool) -> None:
    """Turn the kernels on or off for the models that this process prepares from now on."""
    os.environ[VARIABLE] = "on" if on else "off"
