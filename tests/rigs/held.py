"""A user's own tasks that a test can hold at a chosen point of a request, or make fail there."""

import json
import shutil
import threading
from collections import defaultdict

import numpy as np
import torch

from raytrain import InputError
from raytrain.tasks.classification import Classification

SECRET = "PRIVATE"
"""It stands for a text that an exception quotes."""

reached = defaultdict(threading.Event)
released = defaultdict(threading.Event)
"""By the name of a method. It waits on a text that starts with that name."""


class Panic(BaseException):
    """As an extension in Rust raises."""


def _raise(error):
    raise error


FAULTS = {
    "torch": lambda: torch.empty(1 << 60, dtype=torch.uint8),
    "numpy": lambda: np.empty(1 << 60, dtype=np.uint8),
    "card": lambda: _raise(torch.OutOfMemoryError(SECRET)),
    "bug": lambda: _raise(KeyError(SECRET)),
    "panic": lambda: _raise(Panic(SECRET)),
    "input": lambda: _raise(InputError("The text has no words.")),
}
"""What happens in a method on the text `method fault`."""


def _at(method, text):
    first, _, rest = text.partition(" ")
    if first == method and rest in FAULTS:
        FAULTS[rest]()
    elif first == method:
        reached[method].set()
        assert released[method].wait(60)


class Held(Classification):
    def parse(self, cells, labelled):
        _at("parse", cells["text"])
        return super().parse(cells, labelled)

    def encode(self, records):
        for record in records:
            _at("encode", record.text)
        return super().encode(records)

    def reply(self, item, outputs, parameters):
        _at("reply", item.record.text)
        return super().reply(item, outputs, parameters)


def held(model, folder):
    """A copy of a classifier as a `Held` one."""
    shutil.copytree(model, folder)
    description = json.loads((folder / "raytrain.json").read_text()) | {"task": f"{__name__}:Held"}
    (folder / "raytrain.json").write_text(json.dumps(description))
    return folder
