"""The model that a job starts from: checked once by the driver, stored, and built by each worker."""

import copy
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from raytrain.config.job import Job
from raytrain.config.validation import suggest, validate
from raytrain.data.batches import derive_seed
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError
from raytrain.storage import Location
from raytrain.storage.cache import cached
from raytrain.storage.location import digest, file_digest
from raytrain.tasks import layers, pretrained, task_class
from raytrain.tasks.base import Task

DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True)
class Blueprint:
    config: Any
    task: Task
    parameters: int
    warnings: list[str]
    stack: str | None = None
    """Where the layers are, if only some are kept."""


def draw_up(job: Job) -> Blueprint:
    """Everything about the model that can be known without its weights."""
    pretrained.quiet()
    cls = task_class(job.task)
    options = validate(cls.Options, job.options, f"The {job.task} task", prefix="options.")
    by_type = job.weights == "random" and job.model in transformers.CONFIG_MAPPING
    if by_type and not job.tokenizer:
        raise InputError(f"model: {job.model} is only an architecture. Name a model or folder in `tokenizer` too.")
    tokenizer, warnings = _tokenizer(job)
    folder = None if by_type else pretrained.find_folder(job.model, weights=False)

    def configured(**changes: Any) -> Any:
        if folder is None:
            return pretrained.make_config(job.model, **changes)
        return pretrained.load_config(folder, job.model, **changes)

    original = configured()
    for key in job.config:
        if not hasattr(original, key):
            raise InputError(
                f"config.{key} is not a setting of {original.model_type}.{suggest(key, original.to_dict())}"
            )
    changes = {original.attribute_map.get(key, key): value for key, value in job.config.items()}
    fitted = {"pad_token_id": tokenizer.pad_token_id} if getattr(original, "pad_token_id", None) is None else {}
    if job.weights == "random":
        fitted = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
        fitted["vocab_size"] = len(tokenizer)
    stack = None
    if job.layers:
        whole = configured(**changes)
        stack = layers.find_stack(pretrained.skeleton(cls.head, copy.deepcopy(whole)), job.layers)
        changes |= layers.config_changes(whole, job.layers)
    config = configured(**(fitted | changes))
    if len(tokenizer) > config.vocab_size:
        raise InputError(f"The tokenizer has {len(tokenizer):,} tokens but the model has only {config.vocab_size:,}.")
    model = pretrained.skeleton(cls.head, copy.deepcopy(config))
    if job.weights == "pretrained" and job.config:
        _refuse_new_shapes(model, pretrained.skeleton(cls.head, original))
    limit = pretrained.length_limit(model)
    max_length = job.data.max_length or min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)
    if limit and max_length > limit:
        raise InputError(f"data.max_length is {max_length}, but {job.model} reads at most {limit} tokens.")
    tokenizer.model_max_length = limit or max_length
    return Blueprint(config, cls(Tokenizer(tokenizer, max_length), options), model.num_parameters(), warnings, stack)


def stage(job: Job, blueprint: Blueprint, storage: Location) -> tuple[Location, str | None]:
    """Put the config, tokenizer and weights where every node can read them. Also returns the weights' hash."""
    files = []
    if job.weights == "pretrained":
        files = pretrained.weight_files(pretrained.find_folder(job.model, weights=True), job.model)
    weights = digest([file_digest(file) for file in files]) if files else None

    def build(folder: Path) -> None:
        blueprint.config.save_pretrained(folder)
        blueprint.task.tokenizer.save(folder)
        if files and job.layers and blueprint.stack:
            return layers.copy_layers(files, blueprint.stack, job.layers, folder)
        for file in files:
            shutil.copyfile(file, folder / file.name)

    key = digest([weights, job.layers, blueprint.config.to_json_string(), blueprint.task.tokenizer.fingerprint])
    return cached(storage, "models", key, build), weights


def open_task(job: Job, folder: Path) -> Task:
    """The task of a resolved job, with the tokenizer of its staged model."""
    pretrained.quiet()
    cls = task_class(job.task)
    tokenizer = Tokenizer(pretrained.load_tokenizer(folder, job.model), job.data.max_length or DEFAULT_MAX_LENGTH)
    return cls(tokenizer, cls.Options.model_validate(job.options))


def build_model(job: Job, task: Task, folder: Path) -> Any:
    """The model at step 0, which is the same on every worker."""
    config = pretrained.load_config(folder, job.model, **task.head_config())
    torch.manual_seed(derive_seed(job.train.seed, "weights"))
    if job.weights == "random":
        return getattr(transformers, task.head).from_config(config, dtype=torch.float32)
    model, fresh = pretrained.load_weights(task.head, folder, config)
    body = f"{model.base_model_prefix}."
    if lacking := [name for name in fresh if name.startswith(body) and "pooler" not in name]:
        raise InputError(
            f"The weights of {job.model} do not fit its config: {len(lacking)} lack, such as {lacking[0]}."
        )
    return model


def _tokenizer(job: Job) -> tuple[Any, list[str]]:
    name = job.tokenizer or job.model
    changes = {} if job.lowercase is None else {"do_lower_case": job.lowercase}
    tokenizer = pretrained.load_tokenizer(pretrained.find_folder(name, weights=False), name, **changes)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    normalizer = getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None)
    lowercases = normalizer is not None and normalizer.normalize_str("A").strip("\u2581") == "a"
    if job.lowercase is not None and lowercases != job.lowercase:
        raise InputError(f"`lowercase` has no effect on the tokenizer of {name}. Remove it.")
    warnings = []
    if lowercases and job.lowercase is None:
        cased = sum(token.isalpha() and token.istitle() for token in tokenizer.get_vocab())
        if cased > len(tokenizer) / 100:
            warnings.append(
                f"The vocabulary of {name} has {cased:,} capitalised words, but its tokenizer lower-cases all text. "
                "If the model is cased, set lowercase: false."
            )
    return tokenizer, warnings


def _refuse_new_shapes(changed: Any, original: Any) -> None:
    shapes = {name: parameter.shape for name, parameter in original.base_model.named_parameters()}
    for name, parameter in changed.base_model.named_parameters():
        if shapes.get(name) != parameter.shape:
            raise InputError(
                f"`config` changes the size of {name}, so pretrained weights do not fit. Set weights: random."
            )
