"""The tokenizer and the config that a job starts from, with the job's changes to them."""

from pathlib import Path
from typing import Any

from raytrain.config.job import Job
from raytrain.config.validation import suggest
from raytrain.errors import InputError
from raytrain.models import hf
from raytrain.models.architectures import built_in_tokenizer


def named_type(job: Job) -> dict[str, Any]:
    """Return the job's `config.model_type` as a change to a config. Some older models cannot be opened without it."""
    return {key: value for key, value in job.config.items() if key == "model_type"}


def config_of(job: Job, folder: Path | None, changes: dict[str, Any]) -> Any:
    """Return the config in the starting model's folder with these changes. With no folder, `job.model` is a type."""
    if folder is None:
        return hf.make_config(**({"model_type": job.model} | changes))
    return hf.load_config(folder, job.model, **(named_type(job) | changes))


def requested_changes(job: Job, original: Any) -> dict[str, Any]:
    """Check the job's `config` keys, and return them under the names that this type of model stores them by."""
    for key in job.config:
        if not hasattr(original, key):
            raise InputError(
                f"config.{key} is not a setting of {original.model_type}.{suggest(key, original.to_dict())}"
            )
    return {original.attribute_map.get(key, key): value for key, value in job.config.items()}


def changes_for_tokenizer(job: Job, original: Any, tokenizer: Any) -> dict[str, Any]:
    """Return the changes that fit a config to the tokenizer. A pretrained model takes only a pad token it lacks."""
    if job.weights == "random":
        ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
        if hasattr(original, "spellings"):
            ids["spellings"] = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        return ids | {"vocab_size": len(tokenizer)}
    if getattr(original, "pad_token_id", None) is None:
        return {"pad_token_id": tokenizer.pad_token_id}
    return {}


def tokenizer_of(job: Job) -> tuple[Any, list[str]]:
    """Return the job's transformers tokenizer, and any warnings about it."""
    name = job.tokenizer or job.model
    if (built_in := built_in_tokenizer(name)) is not None:
        return built_in, []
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


def refuse_new_shapes(changed: Any, original: Any) -> None:
    """Raise `InputError` if the job's `config` gives a pretrained weight another shape. The models may be meta ones."""
    shapes = {name: parameter.shape for name, parameter in original.base_model.named_parameters()}
    for name, parameter in changed.base_model.named_parameters():
        if shapes.get(name) != parameter.shape:
            raise InputError(
                f"`config` changes the size of {name}, so pretrained weights do not fit. Set weights: random."
            )
