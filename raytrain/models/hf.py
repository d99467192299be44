"""Hugging Face folders: finding one, and loading it without running its code or unpickling its files."""

import fnmatch
import pkgutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from safetensors import SafetensorError, safe_open

from raytrain.config.paths import is_a_local_model, names_a_checkpoint
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError, RaytrainError, StorageError
from raytrain.models import compat, hub, versions
from raytrain.models.architectures import is_a_model_type
from raytrain.runs.layout import STAGES
from raytrain.storage import Location, locate

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
MEMBERS = "members"
"""An ensemble's folder is that of its first model, and has the others in this subfolder."""
ADAPTER = "adapter"
SUBFOLDERS = ("1_Pooling", "library", "reranker", "recognizer", MEMBERS, ADAPTER)
"""These are part of a model: how sentence-transformers pools, the models it was assembled with, and its adapter."""
INDEX_FILE = "vectors.safetensors"
"""This holds the vectors of the entries of a model's dictionary or graph."""
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
_MODEL_OF_CHECKPOINT = "raytrain.inference.checkpoint_model:model_of_checkpoint"
"""This function needs the run's task, which lies above this package, so it is imported only when it is called."""
_PICKLED_OR_FOREIGN_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack")
_MODELS_OF_HEAD = {
    "AutoModel": "MODEL_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForMultipleChoice": "MODEL_FOR_MULTIPLE_CHOICE_MAPPING",
    "AutoModelForPreTraining": "MODEL_FOR_PRETRAINING_MAPPING",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}


def quiet() -> None:
    """Turn off the loading reports and progress bars that would bury raytrain's own output."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Initializing zero-element tensors")  # in a MobileBERT with no bottleneck
    huggingface_hub.utils.disable_progress_bars()


def model_location(name: str) -> Location | None:
    """Return where a model is, given its folder, its run's, its job's or a named version. A hub name gives None."""
    if not ("://" in name or name.startswith(("/", ".", "~")) or is_a_local_model(name)):
        return None
    if named := versions.model_of(name):
        return named
    location = locate(name)
    if stages := (location / STAGES).read_json():
        return location / stages["stages"][-1] / "model"
    return location / "model" if (location / "model" / "config.json").is_file() else location


def find_folder(name: str, weights: bool) -> Path:
    """Return a model's folder on this machine, given a path, a bucket's address or a hub name."""
    if name.startswith("@"):
        raise InputError(f"{name} names a stage, and this job has no `stages`.")
    if location := model_location(name):
        if names_a_checkpoint(str(location)) and not (location / "config.json").is_file():
            return Path(pkgutil.resolve_name(_MODEL_OF_CHECKPOINT)(location))
        if not location.files():
            raise InputError(f"There is no model folder at {name}.")
        return location.fetch()
    return hub.download(name, [*_SMALL_FILES, *WEIGHT_FILES, INDEX_FILE] if weights else _SMALL_FILES)


def refuse_pickled_weights(name: str) -> None:
    """Raise `InputError` if a model has weights, but none as safetensors. No weights are downloaded for this.

    A folder with no weights at all passes, since it may stand in for that of a stage which is not trained yet.
    """
    folder = find_folder(name, weights=False)
    if model_location(name):
        files = [file.name for file in folder.iterdir()]
        has_weights = any(file.endswith(_PICKLED_OR_FOREIGN_WEIGHTS) for file in files)
    else:
        files = hub.files_of(name, folder) or []
        has_weights = bool(files)
    if has_weights and not any(fnmatch.filter(files, pattern) for pattern in WEIGHT_FILES):
        raise _no_safetensors(name)


def refuse_an_ensemble(folder: Path, name: str) -> None:
    if (folder / MEMBERS).is_dir():
        raise InputError(f"{name} is an ensemble, which has no one set of weights. It can answer, and it can teach.")


def weight_files(folder: Path, name: str) -> list[Path]:
    """Return a folder's safetensors files and their index, or raise `InputError` if it has none."""
    files = sorted(file for pattern in WEIGHT_FILES for file in folder.glob(pattern))
    if not files:
        raise _no_safetensors(name)
    return files


def _no_safetensors(name: str) -> InputError:
    on_the_hub = "" if model_location(name) else " The hub may have a converted copy, named as NAME@refs/pr/NUMBER."
    return InputError(
        f"{name} has no model.safetensors, and raytrain loads no pickled weights. "
        f"If you trust them, convert them with from_pretrained and save_pretrained.{on_the_hub}"
    )


def load_config(folder: Path, name: str, **changes: Any) -> Any:
    """Return a folder's config with these changes. `name` is what errors call the model."""
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json, so it is not a Hugging Face model.")
    try:
        stored, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    except OSError as error:
        raise InputError(f"Cannot read the config of {name}: {error}") from error
    if not (stored | changes).get("model_type"):
        raise InputError(
            f"The config.json of {name} has no model_type, as in some older models, so its architecture is unknown. "
            'Name it in the job, such as config.model_type=bert, or add "model_type": "bert" to a copy of the folder.'
        )
    if "id2label" in changes:  # or an older config's count of labels would overrule them
        stored.pop("num_labels", None)
    return make_config(**(stored | changes))


def make_config(model_type: str = "", **values: Any) -> Any:
    """Return a config of this type, which never names code to fetch from the hub."""
    if not is_a_model_type(model_type):
        raise InputError(f"transformers does not know the model type {model_type!r}, and raytrain runs no remote code.")
    try:
        return transformers.AutoConfig.for_model(model_type, **compat.without_hub_kernels(values))
    except Exception as error:  # each config class validates in a way of its own
        raise InputError(f"config: {' '.join(str(error).split())}") from error


def load_tokenizer(folder: Path, name: str, **changes: Any) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **changes)
    except (OSError, ValueError) as error:
        if "config" not in changes and (folder / "config.json").is_file():
            load_config(folder, name)  # which may be the real cause
        raise InputError(f"Cannot load a tokenizer from {name}: {str(error).splitlines()[0]}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers makes when it finds no vocabulary
        raise InputError(f"{name} has no vocabulary. Name a model or folder that has one in `tokenizer`.")
    return tokenizer


def load_weights(
    head: str, folder: Path, config: Any, dtypes: Mapping[str, torch.dtype] | None = None, **settings: Any
) -> tuple[Any, list[str]]:
    """Return a model, and the names of the weights that the folder could not fill.

    The weights that `dtypes` names are read into those types, and all others into float32.
    """
    try:
        with compat.reading_weights_as(dtypes or {}):
            model, report = getattr(transformers, head).from_pretrained(
                folder,
                config=config,
                dtype=torch.float32,
                use_safetensors=True,
                use_kernels=False,  # or, on a GPU, transformers fetches code from the hub and runs it
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **settings,
            )
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load the weights in {folder}: {error}") from error
    fresh = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    if dtypes:
        _enforce_dtypes(model, dtypes, fresh)
    return model, fresh


def _enforce_dtypes(model: Any, dtypes: Mapping[str, torch.dtype], fresh: list[str]) -> None:
    """Round the weights that transformers should have rounded, and refuse a model in which it rounded others."""
    for name, parameter in model.named_parameters():
        if name in dtypes and name not in fresh:
            parameter.data = parameter.data.to(dtypes[name])
        elif name not in dtypes and parameter.dtype in dtypes.values():
            raise RaytrainError(
                f"transformers {transformers.__version__} read {name} as {parameter.dtype}, where raytrain asked for "
                "float32. Install the version of transformers that raytrain requires."
            )


def save_model(model: Any, folder: Path) -> None:
    """Write a model's config and weights as `save_pretrained` does."""
    try:
        with compat.saving_without_deepspeed():
            model.save_pretrained(folder)
    except SafetensorError as error:
        raise StorageError(f"Cannot write {folder}: {error}") from error


def tensors_under(folder: Path, prefix: str) -> dict[str, torch.Tensor]:
    """Return the stored tensors whose names start with `prefix`, each under the rest of its name."""
    found: dict[str, torch.Tensor] = {}
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as stored:
            names = [name for name in stored.keys() if name.startswith(prefix)]  # noqa: SIM118 - it is no mapping
            found |= {name.removeprefix(prefix): stored.get_tensor(name) for name in names}
    return found


def has_decoder(config: Any) -> bool:
    """Return whether this is an encoder-decoder."""
    return bool(getattr(config, "is_encoder_decoder", False))


def is_encoder(config: Any) -> bool:
    """Return whether this model sees the tokens on both sides of each, as one that can fill masks does."""
    return has_head("AutoModelForMaskedLM", config) and not getattr(config, "is_decoder", False)


def has_head(head: str, config: Any) -> bool:
    """Return whether transformers has a model of this auto class for this type of config."""
    return type(config) in getattr(transformers, _MODELS_OF_HEAD[head])


def refuse_an_encoder(config: Any) -> None:
    if is_encoder(config):
        raise InputError(
            f"A {config.model_type} model sees the tokens that it would have to predict. "
            "Use task: mlm, choose a decoder such as gpt2, or set config.is_decoder: true."
        )


def require_one_stack(config: Any) -> None:
    if has_decoder(config):
        raise InputError(f"This task needs a model with one stack of layers, and {config.model_type} has two.")


def require_an_encoder(config: Any) -> None:
    if not is_encoder(config) or has_decoder(config):
        raise InputError(f"This task needs an encoder such as BERT, not {config.model_type}.")


def require_a_mask(tokenizer: Tokenizer) -> None:
    if tokenizer.mask_id is None:
        raise InputError("This task needs a tokenizer with a mask token, and this one has none.")


def meta_model(head: str, config: Any) -> Any:
    """Return the model on torch's meta device, with no memory behind its tensors."""
    if head in _MODELS_OF_HEAD and not has_head(head, config):  # for any other head, transformers' own error follows
        raise InputError(
            f"transformers has no {head.removeprefix('AutoModelFor')} head for {config.model_type} models."
        )
    try:
        with torch.device("meta"):
            return getattr(transformers, head).from_config(config, trust_remote_code=False)
    except (ValueError, TypeError, AssertionError, RuntimeError, ZeroDivisionError, KeyError) as error:
        raise InputError(f"config: this {config.model_type} model cannot be built: {error}") from error


def length_limit(model: Any) -> int | None:
    """Return the most tokens that the model can read, if it has a limit. Tokenizers often claim 1e30."""
    model = model.encoder if model.config.model_type == "encoder-decoder" else model
    positions = getattr(model.config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)  # RoBERTa numbers positions from after this one
    return int(positions if reserved is None else positions - reserved - 1)
