"""From a transformers model to an ONNX file with fused attention."""

import dataclasses
import logging
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

from raytrain.errors import ExportError
from raytrain.inference.quantization import quantize
from raytrain.inference.trained import Trained
from raytrain.storage.local import lack_of_room, scratch_folder
from raytrain.tasks.base import Task


class _Logits(torch.nn.Module):
    def __init__(self, task: Task, model: Any, names: list[str]) -> None:
        super().__init__()
        self._task, self.model, self._names = task, model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self._task.forward(self.model, dict(zip(self._names, inputs, strict=True)))


def convert(trained: Trained, file: Path, int8: bool) -> int:
    """Returns how many layers had their attention fused. ONNX Runtime knows the pattern of BERT and its kin."""
    config, options = trained.config, FusionOptions("bert")
    options.use_multi_head_attention = True  # this leaves the projections as products that can be quantized
    options.enable_embed_layer_norm = not int8  # and this, the embeddings
    with scratch_folder() as folder:
        traced = folder / file.name
        logging.disable(logging.WARNING)  # it warns of each pattern that it does not find
        try:
            _trace(trained, traced)
            heads, width = getattr(config, "num_attention_heads", 0), getattr(config, "hidden_size", 0)
            fused = optimize_model(str(traced), "bert", heads, width, options, opt_level=0)
        except Exception as error:  # tracing runs the model's own code, which may fail in any way
            if lack_of_room(error):
                raise
            reason = (str(error) or type(error).__name__).splitlines()[0]
            raise ExportError(f"This {config.model_type} model cannot be converted to ONNX: {reason}") from error
        finally:
            logging.disable(logging.NOTSET)
    fused.topological_sort()
    if int8:
        quantize(fused.model)
    onnx.save(fused.model, file)
    return sum(node.op_type.endswith("Attention") for node in fused.model.graph.node)


def _trace(trained: Trained, file: Path) -> None:
    task, sample = trained.task, trained.task.sample(trained.description.reading)
    # Of two lengths, so that the trace takes the path with a mask.
    items = task.encode([dataclasses.replace(sample, text=text) for text in ("a b c d", "a")])
    inputs = task.inputs([item.examples[0] for item in items])
    model = _Logits(task, trained.torch_module("cpu", attn_implementation="eager"), list(inputs)).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        axes = {0: "batch", 1: "length"}
        per_token = model(*inputs.values()).ndim == 3
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            file,
            dynamo=False,  # the fusions match only the older exporter's graphs
            opset_version=17,
            input_names=list(inputs),
            output_names=["logits"],
            dynamic_axes=dict.fromkeys(inputs, axes) | {"logits": axes if per_token else {0: "batch"}},
        )
