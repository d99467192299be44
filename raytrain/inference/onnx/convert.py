"""Converting a transformers model to an ONNX file with fused attention."""

import dataclasses
import logging
import warnings
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

from raytrain.config.data import ReadOptions
from raytrain.errors import ExportError
from raytrain.inference.onnx.module import OnnxModule
from raytrain.inference.onnx.quantize import quantize
from raytrain.storage.local import disk_full_reason, scratch_folder
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.task import Task, prediction_forward

_LENGTHS_TRIED = ((1, 18, 19), (600,))
"""A converted model is checked on these batches. Each number is the length of a text in words."""


class _Logits(torch.nn.Module):
    """This module computes a task's logits from positional inputs, which is the form that tracing needs."""

    def __init__(self, task: Task, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self._task = task
        self._names = names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return prediction_forward(self._task, self.model, dict(zip(self._names, inputs, strict=True)))


def convert(task: Task, model: Any, reading: ReadOptions, file: Path, int8: bool, tolerance: float = 1e-2) -> int:
    """Write the model to an ONNX file, and return how many of its layers had their attention fused.

    ONNX Runtime knows the pattern of attention in BERT and its kin, and only in a `model` with eager attention. In
    float32 the file must give the model's outputs, to within `tolerance` of the largest.
    """
    config = model.config
    options = FusionOptions("bert")
    options.use_multi_head_attention = True  # this leaves the projections as products that can be quantized
    options.enable_embed_layer_norm = not int8  # and this, the embeddings
    with scratch_folder() as folder:
        traced = folder / file.name
        logging.disable(logging.WARNING)  # it warns of each pattern that it does not find
        try:
            _trace(task, model, reading, traced)
            heads = getattr(config, "num_attention_heads", 0)
            width = getattr(config, "hidden_size", 0) if heads else 0
            fused = optimize_model(str(traced), "bert", heads, width, options, opt_level=0)
            fused.topological_sort()
            onnx.save(fused.model, traced)
            _check_outputs(task, model, reading, traced, tolerance)
        except Exception as error:  # tracing runs the model's own code, which may fail in any way
            if disk_full_reason(error):
                raise
            reason = (str(error) or type(error).__name__).splitlines()[0]
            raise ExportError(f"This {config.model_type} model cannot be converted to ONNX: {reason}") from error
        finally:
            logging.disable(logging.NOTSET)
    if int8:
        quantize(fused.model)
    onnx.save(fused.model, file)
    return sum(node.op_type.endswith("Attention") for node in fused.model.graph.node)


def _sample_inputs(task: Task, reading: ReadOptions, *texts: str) -> dict[str, torch.Tensor]:
    sample = capabilities.sample(task, reading)
    records = [dataclasses.replace(sample, text=text) for text in texts]
    return task.inputs([item.examples[0] for item in task.encode(records)])


def _trace(task: Task, model: Any, reading: ReadOptions, file: Path) -> None:
    inputs = _sample_inputs(
        task, reading, "a b c d", "a"
    )  # of two lengths, so that the trace takes the path with a mask
    traced = _Logits(task, model, list(inputs)).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        axes = {0: "batch", 1: "length"}
        per_token = traced(*inputs.values()).ndim == 3
        torch.onnx.export(
            traced,
            tuple(inputs.values()),
            file,
            dynamo=False,  # the fusions match only the older exporter's graphs
            opset_version=17,
            input_names=list(inputs),
            output_names=["logits"],
            dynamic_axes=dict.fromkeys(inputs, axes) | {"logits": axes if per_token else {0: "batch"}},
        )


def _check_outputs(task: Task, model: Any, reading: ReadOptions, file: Path, tolerance: float) -> None:
    """Compare the file with the model. A trace records one path through the code, and other sizes may need another."""
    converted = OnnxModule(file, task.tokenizer)
    for lengths in _LENGTHS_TRIED:
        inputs = _sample_inputs(task, reading, *(" ".join(islice(cycle("abcdefg"), length)) for length in lengths))
        with torch.no_grad():
            expected = _Logits(task, model, list(inputs))(*inputs.values())
        errors = (converted(**inputs).logits - expected).abs()
        if errors.ndim == 3:
            errors = errors[inputs["attention_mask"].bool()]
        if not errors.max() <= tolerance * expected.abs().max().clamp(min=1):
            raise ExportError("its answers would differ from PyTorch's.")
