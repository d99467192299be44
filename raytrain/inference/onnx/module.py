"""An ONNX file that answers like a transformers model."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime
import torch

from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError


class OnnxModule:
    """An ONNX Runtime session that is called like a transformers model.

    Each row is padded to a width that follows from its own length, and is run only with rows of that width. Other
    padding would change the order of float sums, and int8 rounding would make such a difference a visible one.
    """

    device = torch.device("cpu")

    def __init__(self, file: Path, tokenizer: Tokenizer, threads: int | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or torch.get_num_threads()
        options.log_severity_level = 4  # a failure is raised, and its message may quote an input
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads must leave the cores
        try:
            self._session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no base class of their own
            raise InputError(f"Cannot load {file}: {error}") from error
        self._padding = {each.name: 0 for each in self._session.get_inputs()} | {"input_ids": tokenizer.pad_id}
        self._max_length = tokenizer.max_length

    def __call__(self, **inputs: torch.Tensor) -> Any:
        arrays = {name: inputs[name].numpy() for name in self._padding}
        lengths = arrays["attention_mask"].sum(1).tolist()
        widths = np.array([min(width_for(length), self._max_length) for length in lengths])
        given_width = arrays["input_ids"].shape[1]
        logits = None
        for width in np.unique(widths).tolist():
            rows = np.flatnonzero(widths == width)
            shared = min(width, given_width)
            feed = {name: np.full((len(rows), width), value, dtype=np.int64) for name, value in self._padding.items()}
            for name, values in arrays.items():
                feed[name][:, :shared] = values[rows, :shared]
            (found,) = self._session.run(None, feed)
            per_token = found.ndim == 3
            if logits is None:
                positions = (len(widths), given_width) if per_token else (len(widths),)
                logits = np.zeros((*positions, found.shape[-1]), dtype=np.float32)
            if per_token:
                logits[rows, :shared] = found[:, :shared]
            else:
                logits[rows] = found
        return SimpleNamespace(logits=torch.from_numpy(logits))


def width_for(length: int) -> int:
    """Round a length up by at most 3 tokens or an eighth, whichever is more."""
    step = max(4, 1 << max(length.bit_length() - 4, 0))
    return (length + step - 1) // step * step
