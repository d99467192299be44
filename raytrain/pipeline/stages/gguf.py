"""The gguf stage, which exports a model that writes, and keeps the file only if llama.cpp agrees with the original."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field, PositiveInt

from raytrain.config.stage_kinds import ModelStageSection
from raytrain.data.preparation.labelled import records_of
from raytrain.data.records import Encoded, Record
from raytrain.errors import ExportError, InputError
from raytrain.pipeline.stages.base import Stage, StageContext, StageResult

if TYPE_CHECKING:
    from raytrain.inference.llama_cpp import LlamaServer
    from raytrain.inference.saved_model import SavedModel
    from raytrain.tasks.completion import Completion

_TOKENS_OF_A_RECORD = 64
_TEXTS_TOKENIZED = 1000


class Gguf(ModelStageSection):
    """The `gguf` section: a model to convert, and how much of its loss on dev that may cost."""

    output = "gguf"
    job_keys = ("model", "data")

    int8: bool = True
    max_drop: float = Field(default=0.02, ge=0)
    """How far the mean loss of a token may move."""
    tokens: PositiveInt = 2000
    """How many of dev's tokens are compared."""


class GgufStage(Stage[Gguf]):
    """Leaves one file, which holds the weights, the tokenizer and the chat template."""

    Options = Gguf
    state = "exporting"

    def check(self) -> str:
        from raytrain.inference import gguf_file, llama_cpp
        from raytrain.inference.saved_model import SavedModel

        source = SavedModel.find(self.job.model)
        gguf_file.refuse_what_cannot_be_written(source.config, _writing_task(source))
        if not (self.job.data.dev or self.job.data.split.dev):
            raise InputError("An export is judged on dev data. Set data.dev or data.split.dev.")
        gguf_file.import_gguf()
        llama_cpp.require_the_server()
        return "It will write a GGUF file, and compare it with the original on dev."

    def run(self, context: StageContext) -> StageResult:
        import torch

        from raytrain.inference import gguf_file, llama_cpp

        source = context.open_model()
        task = _writing_task(source)
        model = source.torch_module("cpu")
        records = list(itertools.islice(records_of(self.job.data, source.task, ["dev"]), _TEXTS_TOKENIZED))
        threads = self.job.cluster.threads or torch.get_num_threads()
        with context.writing_output() as folder:
            context.progress("converting to GGUF")
            file = folder / gguf_file.FILE
            gguf_file.write(model, task, file, self.options.int8)
            context.progress("comparing on dev")
            with llama_cpp.running(file, task.tokenizer.max_length + 1, threads, context.progress) as server:
                _refuse_other_tokens(server, task, records, context)
                rows = (_row_of(source.task.encode([record])[0]) for record in records)
                compared = _losses(model, server, rows, context.progress)
                pairs = list(itertools.islice(compared, self.options.tokens))
            if not pairs:
                raise ExportError("The export is refused: llama.cpp scored none of dev's tokens.")
            before, after = map(statistics.fmean, zip(*pairs, strict=True))
            if not abs(after - before) <= self.options.max_drop:
                advice = " Set gguf.int8: false to keep 16 bits." if self.options.int8 else ""
                raise ExportError(
                    f"The export is refused: the loss on dev is {before:.4f} before it and {after:.4f} after, and "
                    f"gguf.max_drop is {self.options.max_drop:g}.{advice}"
                )
            megabytes = round(file.stat().st_size / 1e6)
        report = {"tokens compared": len(pairs), "loss of the original": before, "loss in llama.cpp": after}
        report["mean difference for a token"] = statistics.fmean(abs(first - second) for first, second in pairs)
        return StageResult(f"{gguf_file.FILE}, of {megabytes:,} MB", report=report)


def _writing_task(source: "SavedModel") -> "Completion":
    from raytrain.tasks.completion import Completion
    from raytrain.tasks.core import capabilities

    task = source.task if isinstance(source.task, Completion) else capabilities.for_route(source.task, "completions")
    if not isinstance(task, Completion):
        raise InputError(f"GGUF is for causal models that write, and {source.name} is for {source.metadata.task}.")
    return task


def _refuse_other_tokens(
    server: "LlamaServer", task: "Completion", records: list[Record], context: StageContext
) -> None:
    """llama.cpp composes no accents, so a few texts may differ although the vocabulary is right."""
    texts = [record.text for record in records]
    ours = task.tokenizer.encode(texts)
    differing = sum(server.tokens_of(text) != ids.tolist() for text, ids in zip(texts, ours, strict=True))
    said = f"llama.cpp gives other tokens for {differing:,} of {len(texts):,} dev texts."
    if differing > 0.02 * len(texts):
        raise ExportError(f"The export is refused: {said}")
    if differing:
        context.warn(said)


def _row_of(item: Encoded) -> tuple[list[int], list[int]]:
    """Return a record's first row of tokens, with the places of those that the model is to predict."""
    example = item.examples[0]
    ids = example["input_ids"]
    if "learnt" in example:
        end = example["lengths"][0] if "lengths" in example else len(ids)
        return ids[:end].tolist(), np.flatnonzero(example["learnt"][:end]).tolist()
    if "ends" in example:
        whole = np.append(ids, example["labels"][: example["ends"][0]])
        return whole.tolist(), list(range(len(ids), len(whole)))
    return ids.tolist(), list(range(1, len(ids)))


def _losses(
    model: Any, server: "LlamaServer", rows: Iterator[tuple[list[int], Sequence[int]]], progress: Callable[[], None]
) -> Iterator[tuple[float, float]]:
    """Yield the loss of each token under the original, and under the export."""
    import torch

    from raytrain.tasks.core.token_logits import logits_at

    for ids, places in rows:
        places = places[:_TOKENS_OF_A_RECORD]
        if not places:
            continue
        with torch.no_grad():
            logits = logits_at(model, {"input_ids": torch.tensor([ids[: places[-1]]])}, torch.tensor(places) - 1)
        for place, row in zip(places, logits.log_softmax(dim=1), strict=True):
            progress()
            if (theirs := server.logprob(ids[:place], ids[place])) is not None:
                yield -float(row[ids[place]]), -theirs
