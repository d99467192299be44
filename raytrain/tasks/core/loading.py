"""The model that a job's task starts from. The driver checks it once and stores it, and each worker builds it."""

import copy
import re
import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from raytrain.config.data import RULES
from raytrain.config.job import Job
from raytrain.config.validation import validate
from raytrain.data.knowledge.base import Knowledge
from raytrain.data.samplers import derive_seed
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError
from raytrain.models import generation_config, hf, layers, padding, starting_model, t_fixup
from raytrain.models.architectures import OWN_TYPES, built_in_tokenizer, is_a_model_type
from raytrain.models.buffers import refuse_running_statistics
from raytrain.models.compact import require_bitsandbytes
from raytrain.models.frozen import PRECISIONS, matrices_of, stored_dtype
from raytrain.models.lora import add_adapters, is_in_body, refuse_unknown_parts
from raytrain.models.mapped import new_weights_on_disk
from raytrain.storage import Location
from raytrain.storage.cache import cached
from raytrain.storage.location import digest, file_digest
from raytrain.tasks import task_class
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.knowledge import knowledge_of, with_knowledge, with_stored_knowledge
from raytrain.tasks.core.task import Task, label_config
from raytrain.tasks.core.warm_start import WarmStart

DEFAULT_MAX_LENGTH = 512

_MAY_BE_NEW = re.compile(r"pooler|^own_head\.")
_NO_LABELS = label_config(["LABEL_0", "LABEL_1"]) | {"problem_type": None}


@dataclass(frozen=True)
class ModelSpec:
    """A model spec holds what is known of a job's model before any weights are read."""

    config: Any
    task: Task
    parameters: int
    warnings: list[str]
    stack: str | None = None
    """This names the list of layers within the base model, if the job keeps only some of them."""
    as_encoder: bool = False
    """This is true if the pretrained weights become the encoder of an encoder-decoder."""

    def upload(self, job: Job, storage: Location) -> tuple[Location, str | None]:
        """Call `upload_model` for this model."""
        task = self.task
        return upload_model(job, self.config, task.tokenizer, storage, self.stack, self.as_encoder, knowledge_of(task))


def resolve_model(job: Job) -> ModelSpec:
    """Check the job's model, tokenizer and options against each other, without reading any weights."""
    hf.quiet()
    cls = task_class(job.task)
    validate(cls.Options, job.options, f"The {job.task} task", prefix="options.")
    by_type = job.weights == "random" and is_a_model_type(job.model)
    if job.model in OWN_TYPES and not by_type:
        raise InputError(f"model: {job.model} is only an architecture. Set weights: random.")
    if by_type and not job.tokenizer and built_in_tokenizer(job.model) is None:
        raise InputError(f"model: {job.model} is only an architecture. Name a model or folder in `tokenizer` too.")
    tokenizer, warnings = starting_model.tokenizer_of(job)
    folder = None if by_type else hf.find_folder(job.model, weights=False)
    if job.weights == "pretrained":
        hf.refuse_pickled_weights(job.model)
    if folder and job.weights == "pretrained":
        hf.refuse_an_ensemble(folder, job.model)
    options = cls.Options.model_validate((capabilities.implied_options(cls, folder) if folder else {}) | job.options)

    def meta_model(config: Any) -> Any:
        return hf.meta_model(cls.head, capabilities.architecture(cls, copy.deepcopy(config), options, tokenizer))

    original = starting_model.config_of(job, folder, {})
    changes = starting_model.requested_changes(job, original)
    stack = None
    if job.layers:
        with_all_layers = starting_model.config_of(job, folder, changes)
        stack = layers.find_stack(meta_model(with_all_layers), job.layers)
        changes |= layers.config_changes(with_all_layers, job.layers)
    config = starting_model.config_of(
        job, folder, starting_model.changes_for_tokenizer(job, original, tokenizer) | changes
    )
    if job.init == "t-fixup":
        config = t_fixup.without_norms(config)
    if len(tokenizer) > config.vocab_size:
        raise InputError(f"The tokenizer has {len(tokenizer):,} tokens but the model has only {config.vocab_size:,}.")
    rules = job.data.rules or RULES
    if rules > 1 and padding.reads_the_last_token(cls.head, config):
        as_given = starting_model.config_of(job, folder, changes) if job.weights == "pretrained" else config
        config.pad_token_id = padding.agree_on_padding(tokenizer, as_given.pad_token_id)
        if job.config.get("pad_token_id", config.pad_token_id) != config.pad_token_id:
            warnings.append(f"config.pad_token_id is no special token, so {config.pad_token_id} is used in its place.")
    model = meta_model(config)
    if job.weights == "pretrained" and job.config:
        starting_model.refuse_new_shapes(model, meta_model(original))
    limit = hf.length_limit(model)
    usual = cls.properties.default_max_length
    max_length = job.data.max_length or min(usual, limit or usual)
    if limit and max_length > limit:
        raise InputError(f"data.max_length is {max_length}, but {job.model} reads at most {limit} tokens.")
    tokenizer.model_max_length = limit or max_length
    whole = capabilities.architecture(cls, config, options, tokenizer)
    task = with_knowledge(cls(Tokenizer(tokenizer, max_length), options, data_rules=rules), job, folder)
    with torch.device("meta"):
        _add_own_head(task, model)
    refuse_unknown_parts(model, job)
    if job.lora and job.lora.bits == 4:
        require_bitsandbytes()
    if job.trains:
        refuse_running_statistics(model)
    return ModelSpec(whole, task, model.num_parameters(), warnings, stack, as_encoder=whole is not config)


def upload_model(
    job: Job,
    config: Any,
    tokenizer: Tokenizer,
    storage: Location,
    stack: str | None = None,
    as_encoder: bool = False,
    knowledge: Knowledge | None = None,
) -> tuple[Location, str | None]:
    """Put the config, tokenizer and weights where every node can read them. Return that place and the weights' hash.

    The last three arguments come from the job's `ModelSpec`.
    """
    files = []
    if job.weights == "pretrained":
        files = hf.weight_files(hf.find_folder(job.model, weights=True), job.model)
    weights = digest([file_digest(file) for file in files]) if files else None
    eos_ids = []
    if job.trains and task_class(job.task).head in ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM"):
        start = files[0].parent if files and not as_encoder else None
        eos_ids = generation_config.eos_ids_after_training(start, tokenizer, job.data.rules or RULES)

    def build(folder: Path) -> None:
        config.save_pretrained(folder)
        if eos_ids:
            generation_config.write_initial(folder, config, eos_ids)
        tokenizer.save(folder)
        if knowledge:
            knowledge.save(folder)
        if files and job.layers and stack:
            layers.copy_layers(files, stack, job.layers, folder)
        elif files and as_encoder:
            layers.copy_as_encoder(files[0].parent, config, folder)
        else:
            for file in files:
                shutil.copyfile(file, folder / file.name)

    side = tokenizer.pretrained.padding_side
    key = [weights, job.layers, config.to_json_string(), tokenizer.fingerprint, side, eos_ids]
    if job.trains and task_class(job.task).properties.reads_conversations:
        key.append(tokenizer.pretrained.chat_template)
    return cached(storage, "models", digest([*key, knowledge.digest] if knowledge else key), build), weights


def open_task(job: Job, folder: Path) -> Task:
    """Return the task of a resolved job, with the tokenizer in the folder that `upload_model` made."""
    hf.quiet()
    cls = task_class(job.task)
    tokenizer = Tokenizer(hf.load_tokenizer(folder, job.model), job.data.max_length or DEFAULT_MAX_LENGTH)
    task = cls(tokenizer, cls.Options.model_validate(job.options), data_rules=job.data.rules or RULES)
    return with_stored_knowledge(task, folder)


def build_model(job: Job, task: Task, folder: Path, frozen: torch.dtype | None = None) -> Any:
    """Return the model at step 0, which is the same on every worker.

    The matrices that LoRA freezes are read straight into the type `frozen`, which by default is the job's precision.
    Under `train.shard` all the matrices stay in files, in the type that they have there.
    """
    start = hf.load_config(folder, job.model)
    config = hf.load_config(folder, job.model, **head_changes(task, start))
    torch.manual_seed(derive_seed(job.train.seed, "weights"))
    if job.weights == "random":
        with new_weights_on_disk() if job.train.shard else nullcontext():
            model = getattr(transformers, task.head).from_config(config, dtype=torch.float32)
        fresh: list[str] = []
        if job.init == "t-fixup":
            t_fixup.initialise(model.encoder if hf.has_decoder(config) else model.base_model)
        _add_own_head(task, model)
    else:
        if job.train.shard or (job.lora and job.lora.bits):
            frozen = stored_dtype(folder)
        frozen = frozen or PRECISIONS.get(job.train.precision, torch.float32)
        names = _frozen_matrices(task, config) if (job.lora or job.train.shard) and frozen != torch.float32 else []
        model, fresh = load_model(task, folder, config, dtypes=dict.fromkeys(names, frozen))
        if task.data_rules > 1:
            WarmStart.of(job, task, start).fill(model, task, folder)
    body = _pretrained_prefix(model)
    if missing := [name for name in fresh if name.startswith(body) and not _MAY_BE_NEW.search(name)]:
        raise InputError(
            f"The weights of {job.model} do not fit its config: {len(missing)} lack, such as {missing[0]}."
        )
    if job.lora:
        add_adapters(model, job.lora, fresh)
    if hasattr(model, "frozen_modules") and job.weights == "pretrained" and not job.lora:
        for module in model.frozen_modules():
            module.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "pooler" in name and not task.properties.uses_pooler:
            parameter.requires_grad_(False)
    return model


def _pretrained_prefix(model: Any) -> str:
    """Return how the names of the parameters begin that a pretrained model's folder must hold."""
    if model.base_model is not model:
        return f"{model.base_model_prefix}."
    return "encoder." if hf.has_decoder(model.config) else ""


def random_model(task: Task, config: Any, **settings: Any) -> Any:
    """Return the task's model with random weights. `settings` are for `from_config`."""
    model = getattr(transformers, task.head).from_config(config, dtype=torch.float32, **settings)
    _add_own_head(task, model)
    return model


def head_changes(task: Task, start: Any) -> dict[str, Any]:
    """Return the task's changes to the starting model's config.

    A task with no labels of its own drops the stored ones, or they would set the size of a head such as that for
    answers.
    """
    if task.data_rules == 1 or "id2label" in task.head_config() or start.id2label == _NO_LABELS["id2label"]:
        return task.head_config()
    return _NO_LABELS | task.head_config()


def _frozen_matrices(task: Task, config: Any) -> list[str]:
    with torch.random.fork_rng([]):
        model = hf.meta_model(task.head, copy.deepcopy(config))
    return [name for name in matrices_of(model) if is_in_body(model, name)]


def load_model(task: Task, folder: Path, config: Any, **settings: Any) -> tuple[Any, list[str]]:
    """Return the task's model from a folder, and the names of the parameters that the folder could not fill.

    `settings` are for `hf.load_weights`.
    """
    model, fresh = hf.load_weights(task.head, folder, config, **settings)
    head = _add_own_head(task, model)
    if head is not None:
        stored = hf.tensors_under(folder, "own_head.")
        if {name: each.shape for name, each in stored.items()} == {n: v.shape for n, v in head.state_dict().items()}:
            head.load_state_dict(stored)
        else:
            if hasattr(head, "take_over"):
                head.take_over(stored)  # type: ignore[operator]
            fresh += [f"own_head.{name}" for name, _ in head.named_parameters()]
    return model, [name for name in fresh if task.properties.uses_pooler or "pooler" not in name]


def _add_own_head(task: Task, model: Any) -> torch.nn.Module | None:
    if (head := task.own_head(model.config)) is not None:
        model.own_head = head
    return head
