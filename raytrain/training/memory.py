"""An estimate of the most memory that a worker will need, from its model's shapes alone."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch

from raytrain.config.job import Job
from raytrain.kernels.cross_entropy import LOGITS_AT_A_TIME
from raytrain.models import hf
from raytrain.models.frozen import matrices_of
from raytrain.models.lora import add_adapters
from raytrain.models.mapped import blocks_of
from raytrain.tasks.core.capabilities import ScoredByReference
from raytrain.tasks.core.task import Task
from raytrain.training.optim.registry import optimizer_class

PROCESS_BYTES = 0.45e9
"""Python, torch, transformers and Ray in a worker, without the libraries' files, which a node's workers share."""
_CUDA_BYTES = 0.8e9
"""CUDA's own on the card. It takes about twice as much on the host."""
_NF4_BYTES = 0.516
_SLACK = 1.25
"""An allocator holds on to more than the tensors that are alive, of those that come and go."""
_WRITING_HEADS = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM")


@dataclass(frozen=True)
class Memory:
    """Bytes for one worker, by what they hold. With no card, all is on the host."""

    card: dict[str, int]
    host: dict[str, int]


@dataclass(frozen=True)
class _Shapes:
    """Counts of values in a model."""

    learning: int
    optimizer_bytes: int
    frozen_matrices: int
    frozen_others: int
    not_mapped: int
    """Those outside the linear layers, which even a sharded worker loads whole: embeddings, and a model's experts."""
    largest_block: int
    outside_the_blocks: int
    activations: int
    """What a block keeps of one token for its backward pass."""
    width: int
    blocks: int
    vocabulary: int


def estimate(job: Job, task: Task, config: Any, tokens: int, on_gpus: bool) -> Memory:
    """Return what a worker needs for the job, whose largest micro-batch has this many tokens."""
    train = job.train
    shapes = _shapes_of(job, task, config)
    half = train.is_in_16_bits(on_gpus)
    size = 2 if half else 4
    matrix_size = {4: _NF4_BYTES, 16: 2, None: size}[job.lora.bits if job.lora else None]
    weights = 4 * (shapes.learning + shapes.frozen_others) + matrix_size * shapes.frozen_matrices
    gradients = (12 if train.exact and not train.islands else 4) * shapes.learning
    parts = {"weights": weights, "gradients": gradients, "optimizer": shapes.optimizer_bytes}
    if train.islands:  # the outer momentum, and a round's start and sums of the weights and the second moments
        parts["islands"] = (4 + 2 * (4 + (8 if train.exact else 4))) * shapes.learning

    shards = job.cluster.replica if train.shard else job.cluster.least_workers
    divided = parts if train.shard else ["optimizer", "gradients", "weights"][: train.zero]
    parts |= {name: parts[name] / shards for name in divided}
    if train.shard or train.zero == 3:  # two blocks are gathered at a time, and one has its whole gradient twice
        learns = 0 if job.lora else 8
        gathered = (2 * size + learns) * shapes.largest_block + (size + learns) * shapes.outside_the_blocks
        parts["gathered layers"] = _SLACK * gathered
    elif not job.lora:  # autograd makes each gradient before it is added, and autocast a copy of each matrix
        parts["gradients"] += 4 * shapes.outside_the_blocks + (2 * shapes.learning if half else 0)
    parts["activations"] = _SLACK * _activations(job, task, shapes, tokens, size, on_gpus)

    state = (8 if train.islands else 4) * shapes.learning + shapes.optimizer_bytes
    host: dict[str, float] = {"libraries": PROCESS_BYTES}
    if not train.shard:  # a sharded worker keeps these copies in files
        host["copies to save"] = state + 8 * shapes.learning * train.keep_best
    loading = 4 * (shapes.not_mapped if train.shard else shapes.learning + shapes.frozen_others)
    if not on_gpus:
        if train.shard:
            host["loading"] = max(loading - sum(parts.values()), 0)
        return Memory({}, _rounded(parts | host))
    for name in {"none": [], "optimizer": ["optimizer"], "all": ["optimizer", "weights"]}[train.offload]:
        host[name] = parts.pop(name)
    host["loading"] = loading
    return Memory(_rounded(parts | {"libraries": _CUDA_BYTES}), _rounded(host | {"CUDA": 2 * _CUDA_BYTES}))


def _activations(job: Job, task: Task, shapes: _Shapes, tokens: int, size: int, on_gpus: bool) -> float:
    kept = shapes.activations * size
    if job.train.activation_checkpointing:
        total = tokens * (4 * shapes.width * shapes.blocks + 2 * kept)
    else:
        total = tokens * kept * shapes.blocks
    if task.head in _WRITING_HEADS or task.head == "AutoModelForMaskedLM":
        logits = tokens * shapes.vocabulary
        is_chunked = not isinstance(task, ScoredByReference)
        total += 8 * min(logits, LOGITS_AT_A_TIME["cuda" if on_gpus else "cpu"]) if is_chunked else 12 * logits
    return total


def trained_meta_model(job: Job, task: Task, config: Any) -> Any:
    """Return the model as the job trains it, with its adapters and with no weights."""
    model = hf.meta_model(task.head, copy.deepcopy(config)).float()  # whatever type its files have
    if job.lora:
        with torch.device("meta"):
            add_adapters(model, job.lora, ())
    return model


def _shapes_of(job: Job, task: Task, config: Any) -> _Shapes:
    model = trained_meta_model(job, task, config)
    blocks = blocks_of(model) or [model]
    # Each product's input and output are kept, about, and so are those of the norms and the activation function.
    widths = sum(sum(matrix.shape) for name, matrix in matrices_of(blocks[0]).items() if ".lora_" not in name)
    learning = {name: each for name, each in model.named_parameters() if each.requires_grad}
    optimizer = optimizer_class(job.train)(job.train)
    states = [
        optimizer.optimizer_for(model, name, each)(job.train).initial_state(each) for name, each in learning.items()
    ]
    frozen = sum(each.numel() for each in model.parameters() if not each.requires_grad)
    head = getattr(model.get_output_embeddings(), "weight", None)
    matrices = sum(each.numel() for each in matrices_of(model).values() if not each.requires_grad and each is not head)
    sizes = [sum(each.numel() for each in block.parameters()) for block in blocks]
    return _Shapes(
        learning=sum(each.numel() for each in learning.values()),
        optimizer_bytes=sum(tensor.nbytes for state in states for tensor in state.values()),
        frozen_matrices=matrices,
        frozen_others=frozen - matrices,
        not_mapped=model.num_parameters() - sum(each.numel() for each in matrices_of(model).values()),
        largest_block=max(sizes),
        outside_the_blocks=max(model.num_parameters() - sum(sizes), 0),
        activations=widths,
        width=getattr(config, "hidden_size", 768),
        blocks=len(blocks),
        vocabulary=config.vocab_size,
    )


def _rounded(parts: dict[str, float]) -> dict[str, int]:
    return {name: math.ceil(value) for name, value in parts.items() if value}
