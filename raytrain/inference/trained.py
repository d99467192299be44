"""A trained model's folder, opened as far as its task before any weights are read."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raytrain.config.validation import validate
from raytrain.data.records import BadRow, Record
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError
from raytrain.inference.folder import ONNX_FILE, Description, describe
from raytrain.storage.location import digest, file_digest
from raytrain.tasks import pretrained, task_class
from raytrain.tasks.base import Task
from raytrain.tasks.blueprint import DEFAULT_MAX_LENGTH

Input = str | tuple[str, str] | list[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Trained:
    name: str
    folder: Path
    config: Any
    description: Description
    task: Task

    @classmethod
    def find(cls, name: str) -> "Trained":
        return cls.open(pretrained.find_folder(name, weights=True), name)

    @classmethod
    def open(cls, folder: Path, name: str) -> "Trained":
        pretrained.quiet()
        config = pretrained.load_config(folder, name)
        description = describe(folder, config)
        kind = task_class(description.task)
        limit = pretrained.length_limit(pretrained.skeleton(kind.head, copy.deepcopy(config))) or DEFAULT_MAX_LENGTH
        tokenizer = Tokenizer(pretrained.load_tokenizer(folder, name), description.max_length or limit)
        task = kind(tokenizer, validate(kind.Options, description.options, name, prefix="options."))
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_id
        trained = cls(name, folder, config, description, task)
        return dataclasses.replace(trained, task=task.with_outputs(trained.outputs)) if trained.outputs else trained

    @property
    def outputs(self) -> Sequence[str]:
        """What its head calls each output. A language model's are its vocabulary, and have no names."""
        return [self.config.id2label[index] for index in range(self.config.num_labels) if self.task.head_config()]

    @property
    def weight_files(self) -> list[Path]:
        return pretrained.weight_files(self.folder, self.name)

    def weights_digest(self) -> str:
        return digest([file_digest(file) for file in self.weight_files])

    @property
    def running_files(self) -> list[Path]:
        """The weights that answer."""
        return [self.folder / ONNX_FILE] if self.description.onnx else self.weight_files

    def module(self, device: str | None = None, threads: int | None = None) -> Any:
        """An export on ONNX Runtime, and any other model on PyTorch: on a GPU, by default, if there is one."""
        if self.description.onnx:
            from raytrain.inference.onnx_module import OnnxModule

            return OnnxModule(self.folder / ONNX_FILE, self.task.tokenizer, threads)
        return self.torch_module(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def torch_module(self, device: Any, **settings: Any) -> Any:
        """In evaluation mode. `settings` are for `from_pretrained`."""
        pretrained.weight_files(self.folder, self.name)
        module, fresh = pretrained.load_weights(self.task.head, self.folder, copy.deepcopy(self.config), **settings)
        if fresh:
            task = self.description.task
            raise InputError(f"{self.name} is not trained for {task}: it has no weights for {fresh[0]}.")
        return module.to(device).eval()

    def record(self, number: int, item: Input) -> Record:
        columns = self.task.columns(self.description.reading, labelled=False)
        if isinstance(item, Mapping):
            cells = {role: column.or_named(role).find(item) for role, column in columns.items()}
        else:
            parts = item if isinstance(item, tuple) else (item,)
            cells = dict(zip(columns, parts, strict=False)) if len(parts) == len(columns) else {}
        try:
            if not cells or None in cells.values():
                raise BadRow(f"this model takes {' and '.join(column.names[0] for column in columns.values())}")
            return self.task.parse(cells, labelled=False)
        except BadRow as reason:
            raise InputError(f"Input {number}: {reason}.") from None
