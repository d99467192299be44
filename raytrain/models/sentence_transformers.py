"""The files by which sentence-transformers knows a model."""

import json
from pathlib import Path
from typing import Any

from raytrain.errors import InputError

_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_POOLING = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token"}


def is_model_folder(folder: Path) -> bool:
    """Return whether this folder holds a sentence-transformers model."""
    return (folder / "modules.json").is_file()


def max_length_of(folder: Path, config: Any) -> int | None:
    """Return the length at which sentence-transformers cuts texts, if that is under the model's own limit."""
    length = _read(folder / "sentence_bert_config.json").get("max_seq_length")
    if not length:  # newer versions keep it with the tokenizer
        length = _read(folder / "tokenizer_config.json").get("model_max_length")
    if is_model_folder(folder) and length and length < getattr(config, "max_position_embeddings", 0):
        return int(length)
    return None


def pooling_of(folder: Path) -> str:
    """Return `mean` or `cls`, or raise `InputError` for a model that raytrain cannot run."""
    for module in _read(folder / "modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind not in _MODULES:
            raise InputError(f"This sentence-transformers model has a {kind} module, which raytrain does not run.")
    stored = _read(folder / "1_Pooling" / "config.json")
    chosen = [key for key, value in stored.items() if key.startswith("pooling_mode_") and value]
    for name, key in _POOLING.items():
        if chosen == [key] or stored.get("pooling_mode") in (name, [name]):
            return name
    raise InputError("This sentence-transformers model pools by neither the mean nor the first token.")


def write(folder: Path, pooling: str, width: int, max_length: int) -> None:
    """Write the files with which sentence-transformers loads the model in this folder."""
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(_MODULES.items())
    ]
    modes = {key: name == pooling for name, key in _POOLING.items()}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
        "1_Pooling/config.json": {"word_embedding_dimension": width, **modes},
    }.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}") from None
