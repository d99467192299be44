"""A trained model's folder, opened as far as its task before any weights are read."""

import copy
import functools
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raytrain.config.data import RULES, ReadOptions
from raytrain.config.validation import validate
from raytrain.data.records import BadRow, Record
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError
from raytrain.inference.batching import BATCH_SIZE, outputs_for
from raytrain.inference.ensemble import Ensemble
from raytrain.inference.metadata import ONNX_FILE, ModelMetadata, load_metadata
from raytrain.kernels.attention import avoid_cudnn_attention
from raytrain.kernels.sequences import allow_sequences
from raytrain.models import generation_config, hf, padding
from raytrain.models.frozen import matrices_of, stored_dtype
from raytrain.runs.layout import PROVENANCE
from raytrain.storage import locate
from raytrain.storage.location import digest, file_digest
from raytrain.tasks import task_class
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.knowledge import IndexedTask
from raytrain.tasks.core.loading import DEFAULT_MAX_LENGTH, load_model
from raytrain.tasks.core.parts import AssembledTask, Part
from raytrain.tasks.core.task import Task
from raytrain.tasks.passage_search import PassageSearch

_LARGE_MODEL = 1_000_000_000

Input = str | tuple[str, str] | list[str] | Mapping[str, Any]


@dataclass(frozen=True)
class SavedModel:
    """A saved model is a local folder with its config, metadata and task. `module` reads its weights."""

    name: str
    folder: Path
    config: Any
    metadata: ModelMetadata
    task: Task

    @classmethod
    def find(cls, name: str, overrides: Mapping[str, Any] | None = None) -> "SavedModel":
        """Open a model given its folder, its run, a bucket's address or a hub name, downloading it if need be."""
        hf.quiet()
        return cls.open(hf.find_folder(name, weights=True), name, overrides)

    @classmethod
    def open(cls, folder: Path, name: str, overrides: Mapping[str, Any] | None = None) -> "SavedModel":
        """Open a local folder. `overrides` may change `task`, `options.*` and `data.max_length`."""
        hf.quiet()
        config = hf.load_config(folder, name)
        metadata = load_metadata(folder, config, overrides or {})
        task_type = task_class(metadata.task)
        limit = hf.length_limit(hf.meta_model(task_type.head, copy.deepcopy(config)))
        if limit and (metadata.max_length or 0) > limit:
            raise InputError(f"data.max_length is {metadata.max_length}, but {name} reads at most {limit} tokens.")
        max_length = metadata.max_length or limit or DEFAULT_MAX_LENGTH
        tokenizer = Tokenizer(hf.load_tokenizer(folder, name), max_length)
        options = validate(task_type.Options, metadata.options, name, prefix="options.")
        task = task_type(tokenizer, options, data_rules=metadata.reading.rules or RULES)
        if padding.reads_the_last_token(task_type.head, config):
            padding.follow_the_config(tokenizer, config)
        elif getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_id
        if overrides and isinstance(task, IndexedTask | PassageSearch):
            _refuse_other_pooling(metadata, load_metadata(folder, config, {}), name)
        if isinstance(task, AssembledTask):
            task = task.with_parts(folder, cls.part_in)
        return cls(name, folder, config, metadata, capabilities.in_folder(task, folder, config))

    @classmethod
    def part_in(cls, folder: Path) -> Part:
        """Load one of the models that another was assembled with. It runs on the CPU."""
        model = cls.open(folder, str(folder))
        return Part(model.task, functools.partial(outputs_for, model.task, model.module("cpu"), batch_size=BATCH_SIZE))

    @property
    def warnings(self) -> list[str]:
        """Return what a model of the first release does wrongly, and goes on doing because it was trained so."""
        if self.task.data_rules > 1:
            return []
        of_padding = padding.faults_of_the_first_rules(self.task.head, self.task.tokenizer, self.config)
        faults = capabilities.faults_of_the_first_rules(self.task) + of_padding
        return [f"{self.name} was trained by the first release. {fault}" for fault in faults]

    @property
    def outputs(self) -> Sequence[str]:
        """Return the names of the head's outputs. A language model's outputs are its vocabulary, and have no names."""
        return self.task.output_names

    @property
    def weight_files(self) -> list[Path]:
        return hf.weight_files(self.folder, self.name)

    def provenance(self) -> dict[str, Any]:
        return locate(self.folder / PROVENANCE).read_json() or {}

    def weights_digest(self) -> str:
        return digest([file_digest(file) for file in self._every_members_weight_files()])

    def _every_members_weight_files(self) -> list[Path]:
        return [file for folder in (self.folder, *self.other_members) for file in hf.weight_files(folder, self.name)]

    @property
    def other_members(self) -> list[Path]:
        """Return the folders of an ensemble's models after the first. Any other model has none."""
        return sorted((self.folder / hf.MEMBERS).glob("*"))

    def refuse_an_ensemble(self) -> None:
        hf.refuse_an_ensemble(self.folder, self.name)

    @property
    def running_files(self) -> list[Path]:
        """Return the files of the weights that answer, which for an export is the ONNX file."""
        return [self.folder / ONNX_FILE] if self.metadata.onnx else self._every_members_weight_files()

    def meta_model(self) -> Any:
        return hf.meta_model(self.task.head, copy.deepcopy(self.config))

    def copy_to(self, folder: Path) -> None:
        """Copy the files that it takes to open the model again, and no others."""
        self.config.save_pretrained(folder)
        if (self.folder / generation_config.FILE).is_file():
            shutil.copyfile(self.folder / generation_config.FILE, folder / generation_config.FILE)
        capabilities.save(self.task, folder, self.config)
        self.metadata.write(folder)
        for file in self.weight_files:
            shutil.copyfile(file, folder / file.name)
        if self.metadata.onnx:
            shutil.copyfile(self.folder / ONNX_FILE, folder / ONNX_FILE)
        for member in self.other_members:
            shutil.copytree(member, folder / hf.MEMBERS / member.name)

    def module(self, device: str | None = None, threads: int | None = None) -> Any:
        """Load an export on ONNX Runtime, and any other model on PyTorch, by default on a GPU if there is one."""
        if self.metadata.onnx:
            from raytrain.inference.onnx.module import OnnxModule

            return OnnxModule(self.folder / ONNX_FILE, self.task.tokenizer, threads)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if self.other_members:
            others = [SavedModel.open(member, self.name).torch_module(device) for member in self.other_members]
            return Ensemble(self.task, [self._own_module(device), *others])
        return self.torch_module(device)

    def torch_module(self, device: Any, **settings: Any) -> Any:
        """Load the PyTorch model in evaluation mode. `settings` are for `from_pretrained`."""
        self.refuse_an_ensemble()
        return self._own_module(device, **settings)

    def _own_module(self, device: Any, **settings: Any) -> Any:
        hf.weight_files(self.folder, self.name)  # raises if they are missing or pickled
        dtype = self._dtype_on(torch.device(device))
        if dtype != torch.float32:
            settings["dtypes"] = dict.fromkeys(matrices_of(self.meta_model()), dtype)
        module, fresh = load_model(self.task, self.folder, copy.deepcopy(self.config), **settings)
        if fresh:
            task = self.metadata.task
            raise InputError(f"{self.name} is not trained for {task}: it has no weights for {fresh[0]}.")
        if padding.reads_the_last_token(self.task.head, self.config):
            padding.accept_any_padding(module)
        if torch.device(device).type == "cuda":
            avoid_cudnn_attention()
        allow_sequences(module)
        if dtype != torch.float32:
            for parameter in module.parameters():  # the buffers of rotary positions must keep their precision
                parameter.data = parameter.data.to(dtype)
        return module.to(device).eval()

    def _dtype_on(self, device: torch.device) -> torch.dtype:
        """A large model that writes stays in its files' own type on a card. Any other runs in float32."""
        if device.type != "cuda" or self.task.head != "AutoModelForCausalLM":
            return torch.float32
        return stored_dtype(self.folder) if self.meta_model().num_parameters() > _LARGE_MODEL else torch.float32

    def record(self, number: int, item: Input) -> Record:
        """Parse one input. Errors call it by its `number`.

        Named cells may go by the columns that the model was trained on, or by the task's usual ones.
        """
        reading = self.metadata.reading
        usual = ReadOptions(text_pair="text_pair" if reading.text_pair else None)
        trained_columns = self.task.columns(reading, labelled=False)
        usual_columns = self.task.columns(usual, labelled=False)
        try:
            for columns in (trained_columns, usual_columns):
                needed = [role for role, column in columns.items() if column.required]
                if isinstance(item, Mapping):
                    cells = {role: column.or_named(role).find(item) for role, column in columns.items()}
                else:
                    parts = item if isinstance(item, tuple) else (item,)
                    cells = dict(zip(columns, parts, strict=False)) if len(parts) <= len(columns) else {}
                if all(cells.get(role) is not None for role in needed):
                    return self.task.parse(cells, labelled=False)
            takes = " and ".join(column.names[0] for column in trained_columns.values() if column.required)
            raise BadRow(f"this model takes {takes}")
        except BadRow as reason:
            raise InputError(f"Input {number}: {reason}.") from None


def _refuse_other_pooling(wanted: ModelMetadata, stored: ModelMetadata, name: str) -> None:
    if wanted.options.get("pooling", "mean") != stored.options.get("pooling", "mean"):
        raise InputError(f"options.pooling cannot be changed, since {name} holds vectors that were made with its own.")
