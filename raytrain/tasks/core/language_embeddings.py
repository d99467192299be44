"""A learnt vector for each language, which is added to every token's embedding, as in XLM and MASS."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.tasks.core.capabilities import ModelFiles

_CONFIG_KEY = "embedded_languages"
_INIT_STD = 0.02


class LanguageEmbeddings(ModelFiles):
    """An encoder-decoder's task with `options.languages` and `options.language_embeddings`.

    With the latter, an example has in `languages` the number of the language that is read, and of the one to write.
    """

    @classmethod
    def implied_options(cls, folder: Path) -> dict[str, Any]:
        config = folder / "config.json"
        has_them = config.is_file() and json.loads(config.read_bytes()).get(_CONFIG_KEY)
        return {"language_embeddings": True} if has_them else {}

    @property
    def embedded_languages(self) -> list[str]:
        """The languages in the order of their vectors. A user's subclass may have options of another class."""
        return sorted(self.options.languages) if getattr(self.options, "language_embeddings", False) else []

    def check(self, config: Any) -> None:
        super().check(config)
        stored = getattr(config, _CONFIG_KEY, None)
        if stored and stored != self.embedded_languages:
            raise InputError(
                f"This model has embeddings for the languages {' and '.join(stored)}. Name just those in "
                "options.languages, and leave options.language_embeddings out."
            )

    def head_config(self) -> dict[str, Any]:
        return {_CONFIG_KEY: self.embedded_languages} if self.embedded_languages else {}

    def own_head(self, config: Any) -> torch.nn.Module | None:
        if not self.embedded_languages:
            return None
        vectors = torch.nn.Embedding(len(self.embedded_languages), getattr(config, "encoder", config).hidden_size)
        torch.nn.init.normal_(vectors.weight, std=_INIT_STD)
        return vectors

    def with_languages(self, example: Example, read: str, written: str) -> Example:
        if not self.embedded_languages:
            return example
        return example | {"languages": np.array([*map(self.embedded_languages.index, (read, written))], dtype=np.int32)}

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        inputs = super().inputs(examples)
        if "languages" in examples[0]:
            inputs["languages"] = torch.from_numpy(np.stack([each["languages"] for each in examples])).long()
        return inputs


@contextmanager
def adding_languages(model: Any, inputs: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Have the model add the vectors of these inputs' languages, if they have any. Yield the other inputs."""
    rest = dict(inputs)
    languages = rest.pop("languages", None)
    if languages is None:
        yield rest
        return
    read, written = model.own_head(languages).unbind(dim=1)
    thread = threading.get_ident()

    def adding(stack: Any, vectors: torch.Tensor) -> Any:
        def add(_module: Any, _ids: Any, embedded: torch.Tensor) -> torch.Tensor:
            if threading.get_ident() != thread:  # a server lets other requests run between two tokens
                return embedded
            beams = len(embedded) // len(vectors)
            return embedded + vectors.repeat_interleave(beams, dim=0)[:, None].to(embedded.dtype)

        return stack.get_input_embeddings().register_forward_hook(add)

    with adding(model.get_encoder(), read), adding(model.get_decoder(), written):
        yield rest
