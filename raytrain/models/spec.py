"""The model that a job starts from: checked once by the driver, stored, and built by each worker."""

import copy
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from raytrain.config.data import RULES
from raytrain.config.job import Job
from raytrain.config.validation import suggest, validate
from raytrain.data.samplers import derive_seed
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError
from raytrain.models import generation_config, hf, layers, padding, t_fixup
from raytrain.models.buffers import refuse_running_statistics
from raytrain.models.frozen import PRECISIONS, matrices_of
from raytrain.models.lora import add_adapters, is_in_body, refuse_unknown_parts
from raytrain.models.warm_start import WarmStart
from raytrain.storage import Location
from raytrain.storage.cache import cached
from raytrain.storage.location import digest, file_digest
from raytrain.tasks import task_class
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.task import Task, label_config

DEFAULT_MAX_LENGTH = 512

_MAY_BE_NEW = re.compile(r"pooler|^own_head\.")
_NO_LABELS = label_config(["LABEL_0", "LABEL_1"]) | {"problem_type": None}


@dataclass(frozen=True)
class ModelSpec:
    config: Any
    task: Task
    parameters: int
    warnings: list[str]
    stack: str | None = None
    """Where the layers are, if only some are kept."""
    grafted: bool = False
    """Whether the pretrained weights become the encoder of an encoder-decoder."""


def resolve_model(job: Job) -> ModelSpec:
    """Everything about the model that can be known without its weights."""
    hf.quiet()
    cls = task_class(job.task)
    validate(cls.Options, job.options, f"The {job.task} task", prefix="options.")
    by_type = job.weights == "random" and job.model in transformers.CONFIG_MAPPING
    if by_type and not job.tokenizer:
        raise InputError(f"model: {job.model} is only an architecture. Name a model or folder in `tokenizer` too.")
    tokenizer, warnings = tokenizer_of(job)
    folder = None if by_type else hf.find_folder(job.model, weights=False)
    if job.weights == "pretrained":
        hf.refuse_pickled_weights(job.model)
    options = cls.Options.model_validate((capabilities.implied_options(cls, folder) if folder else {}) | job.options)

    def skeleton(config: Any) -> Any:
        return hf.meta_model(cls.head, capabilities.architecture(cls, copy.deepcopy(config), options, tokenizer))

    def configured(**changes: Any) -> Any:
        if folder is None:
            return hf.make_config(**({"model_type": job.model} | changes))
        return hf.load_config(folder, job.model, **(named_type(job) | changes))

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
        stack = layers.find_stack(skeleton(whole), job.layers)
        changes |= layers.config_changes(whole, job.layers)
    config = configured(**(fitted | changes))
    if job.init == "t-fixup":
        config = t_fixup.without_norms(config)
    if len(tokenizer) > config.vocab_size:
        raise InputError(f"The tokenizer has {len(tokenizer):,} tokens but the model has only {config.vocab_size:,}.")
    rules = job.data.rules or RULES
    if rules > 1 and padding.reads_the_last_token(cls.head, config):
        named = configured(**changes).pad_token_id if job.weights == "pretrained" else config.pad_token_id
        config.pad_token_id = padding.agree_on_padding(tokenizer, named)
        if job.config.get("pad_token_id", config.pad_token_id) != config.pad_token_id:
            warnings.append(f"config.pad_token_id is no special token, so {config.pad_token_id} is used in its place.")
    model = skeleton(config)
    if job.weights == "pretrained" and job.config:
        _refuse_new_shapes(model, skeleton(original))
    limit = hf.length_limit(model)
    max_length = job.data.max_length or min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)
    if limit and max_length > limit:
        raise InputError(f"data.max_length is {max_length}, but {job.model} reads at most {limit} tokens.")
    tokenizer.model_max_length = limit or max_length
    task = cls(Tokenizer(tokenizer, max_length), options, rules=rules)
    whole = capabilities.architecture(cls, config, options, tokenizer)
    with torch.device("meta"):
        _add_own_head(task, model)
    refuse_unknown_parts(model, job)
    if job.trains:
        refuse_running_statistics(model)
    return ModelSpec(whole, task, model.num_parameters(), warnings, stack, grafted=whole is not config)


def named_type(job: Job) -> dict[str, Any]:
    """The job's `config.model_type`, if it has one. Without it, some older models cannot be opened at all."""
    return {key: value for key, value in job.config.items() if key == "model_type"}


def upload_model(
    job: Job, config: Any, tokenizer: Tokenizer, storage: Location, stack: str | None = None, grafted: bool = False
) -> tuple[Location, str | None]:
    """Put the config, tokenizer and weights where every node can read them. Also returns the weights' hash.

    `stack` and `grafted` are a `ModelSpec`'s.
    """
    files = []
    if job.weights == "pretrained":
        files = hf.weight_files(hf.find_folder(job.model, weights=True), job.model)
    weights = digest([file_digest(file) for file in files]) if files else None
    ends = []
    if job.task and task_class(job.task).head in ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM"):
        start = files[0].parent if files and not grafted else None
        ends = generation_config.ends_after_training(start, tokenizer, job.data.rules or RULES)

    def build(folder: Path) -> None:
        config.save_pretrained(folder)
        if ends:
            generation_config.stage(folder, config, ends)
        tokenizer.save(folder)
        if files and job.layers and stack:
            return layers.copy_layers(files, stack, job.layers, folder)
        if files and grafted:
            return layers.copy_as_encoder(files[0].parent, config, folder)
        for file in files:
            shutil.copyfile(file, folder / file.name)

    side = tokenizer.pretrained.padding_side
    key = digest([weights, job.layers, config.to_json_string(), tokenizer.fingerprint, side, ends])
    return cached(storage, "models", key, build), weights


def open_task(job: Job, folder: Path) -> Task:
    """The task of a resolved job, with the tokenizer of its staged model."""
    hf.quiet()
    cls = task_class(job.task)
    tokenizer = Tokenizer(hf.load_tokenizer(folder, job.model), job.data.max_length or DEFAULT_MAX_LENGTH)
    return cls(tokenizer, cls.Options.model_validate(job.options), rules=job.data.rules or RULES)


def build_model(job: Job, task: Task, folder: Path, frozen: torch.dtype | None = None) -> Any:
    """The model at step 0, which is the same on every worker.

    The matrices that LoRA freezes are read straight into `frozen`, which by default is the job's precision.
    """
    start = hf.load_config(folder, job.model)
    config = hf.load_config(folder, job.model, **head_changes(task, start))
    torch.manual_seed(derive_seed(job.train.seed, "weights"))
    if job.weights == "random":
        model, fresh = getattr(transformers, task.head).from_config(config, dtype=torch.float32), list[str]()
        if job.init == "t-fixup":
            t_fixup.initialise(model.encoder if hf.has_decoder(config) else model.base_model)
        _add_own_head(task, model)
    else:
        frozen = frozen or PRECISIONS.get(job.train.precision, torch.float32)
        names = _frozen_matrices(task, config) if job.lora and frozen != torch.float32 else []
        model, fresh = load_model(task, folder, config, dtypes=dict.fromkeys(names, frozen))
        if task.rules > 1:
            WarmStart.of(job, task, start).fill(model, task, folder)
    body = f"{model.base_model_prefix}." if model.base_model is not model else "encoder." * hf.has_decoder(config)
    if lacking := [name for name in fresh if name.startswith(body) and not _MAY_BE_NEW.search(name)]:
        raise InputError(
            f"The weights of {job.model} do not fit its config: {len(lacking)} lack, such as {lacking[0]}."
        )
    if job.lora:
        add_adapters(model, job.lora, fresh)
    for name, parameter in model.named_parameters():
        if "pooler" in name and not task.properties.uses_pooler:
            parameter.requires_grad_(False)
    return model


def random_model(task: Task, config: Any, **settings: Any) -> Any:
    model = getattr(transformers, task.head).from_config(config, dtype=torch.float32, **settings)
    _add_own_head(task, model)
    return model


def head_changes(task: Task, start: Any) -> dict[str, Any]:
    """The task's changes to the config. Labels of another head go, or they would set the size of one for answers."""
    if task.rules == 1 or "id2label" in task.head_config() or start.id2label == _NO_LABELS["id2label"]:
        return task.head_config()
    return _NO_LABELS | task.head_config()


def _frozen_matrices(task: Task, config: Any) -> list[str]:
    with torch.random.fork_rng([]):
        model = hf.meta_model(task.head, copy.deepcopy(config))
    return [name for name in matrices_of(model) if is_in_body(model, name)]


def load_model(task: Task, folder: Path, config: Any, **settings: Any) -> tuple[Any, list[str]]:
    """A float32 model, and the names of the parameters that the folder could not fill."""
    model, fresh = hf.load_weights(task.head, folder, config, **settings)
    if (head := _add_own_head(task, model)) is not None:
        stored = hf.tensors_under(folder, "own_head.")
        if {name: each.shape for name, each in stored.items()} == {n: v.shape for n, v in head.state_dict().items()}:
            head.load_state_dict(stored)
        else:
            fresh += [f"own_head.{name}" for name, _ in head.named_parameters()]
    return model, [name for name in fresh if task.properties.uses_pooler or "pooler" not in name]


def _add_own_head(task: Task, model: Any) -> torch.nn.Module | None:
    if (head := task.own_head(model.config)) is not None:
        model.own_head = head
    return head


def tokenizer_of(job: Job) -> tuple[Any, list[str]]:
    name = job.tokenizer or job.model
    changes: dict[str, Any] = {} if job.lowercase is None else {"do_lower_case": job.lowercase}
    folder = hf.find_folder(name, weights=False)
    if named_type(job) and not job.tokenizer:
        changes["config"] = hf.load_config(folder, name, **named_type(job))
    tokenizer = hf.load_tokenizer(folder, name, **changes)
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
