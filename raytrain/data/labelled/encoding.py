"""One split, from its records to its shards."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raytrain.config.data import Data, ReadOptions
from raytrain.data.io.reading import ReadReport, ahead, in_chunks
from raytrain.data.labelled.shards import ShardWriter
from raytrain.data.labelled.splits import SPLITS
from raytrain.data.prepared import SplitSummary, describe_lengths
from raytrain.data.records import Encoded, Encoder, Record, Student, packed
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError

# Records and characters in a chunk. A chunk of dev or test is also the unit of work that workers share out.
TRAIN_CHUNK = (4096, 1_000_000)
EVALUATION_CHUNK = (128, 100_000)

UNKNOWN_IN_TEXT = "have characters that the tokenizer lacks, which the model reads as its unknown token"
UNKNOWN_IN_TARGET = (
    "have a target with characters that the tokenizer lacks, so the model can never write it; "
    "choose a model whose tokenizer has them"
)
SPECIAL_IN_TEXT = (
    "spell out one of the tokenizer's special tokens, which is read as plain text; "
    "only those in a task's options.template are tokens"
)


@dataclass(frozen=True)
class DistillData:
    """What distillation adds to the training data."""

    pool: tuple[str, ...]
    reading: ReadOptions
    with_records: bool
    """Whether training examples keep their records, for a teacher to read."""


def write_split(
    name: str,
    records: Iterable[Record],
    passages: Iterable[Record],
    task: Encoder,
    folder: Path,
    also_in_train: int,
    lessons: DistillData | None = None,
) -> SplitSummary:
    """`passages` are stored behind the records, and not counted among them."""
    with_records = name != "train" or bool(lessons and lessons.with_records)
    taught = name == "train" and lessons and isinstance(task, Student) and task.blank_answer is not None
    encode = functools.partial(_encode_with_gold, task) if taught else task.encode
    labels: Counter[str] = Counter()
    lengths: Counter[int] = Counter()
    cautions: Counter[str] = Counter()
    truncated = windowed = 0
    with closing(ShardWriter(folder, name)) as writer:
        for encoded in ahead(encode, in_chunks(records, *(EVALUATION_CHUNK if with_records else TRAIN_CHUNK))):
            answered = (item.record for item in encoded if item.record.answer is not None)
            labels.update(label for record in answered for label in task.labels_in(record))
            lengths.update(item.tokens for item in encoded)
            truncated += sum(item.truncated for item in encoded)
            windowed += sum(len(item.examples) > 1 for item in encoded)
            cautions.update(caution for item in encoded for caution in _cautions(item, task.tokenizer))
            if with_records and name == "train":
                writer.add_with_records(
                    [dataclasses.replace(each, examples=packed(task, each.examples)) for each in encoded]
                )
            elif with_records:
                writer.add_with_records(encoded)
            else:
                writer.add(packed(task, [example for item in encoded for example in item.examples]))
        for encoded in ahead(encode, in_chunks(passages, *EVALUATION_CHUNK)):
            writer.add_with_records(encoded)
    counts = truncated, windowed, dict(cautions), also_in_train
    content = writer.content.hexdigest()[:24]
    examples = sum(shard.examples for shard in writer.shards)
    return SplitSummary(
        lengths.total(), examples, writer.shards, dict(labels), describe_lengths(lengths), *counts, content
    )


def _cautions(item: Encoded, tokenizer: Tokenizer) -> Iterator[str]:
    """An example with `ends` is of a task that writes, whose `labels` are tokens and whose answer is texts."""
    record, writes = item.record, [example for example in item.examples if "ends" in example]
    if item.caution:
        yield item.caution
    if any(tokenizer.has_unknowns(example["labels"]) for example in writes):
        yield UNKNOWN_IN_TARGET
    if any(tokenizer.has_unknowns(example["input_ids"]) for example in item.examples):
        yield UNKNOWN_IN_TEXT
    texts = [record.text, record.pair or "", *(record.answer if writes and record.answer else ())]
    if any(map(tokenizer.spells_a_special_token, texts)):
        yield SPECIAL_IN_TEXT


def _encode_with_gold(task: Encoder, records: Sequence[Record]) -> list[Encoded]:
    """A text of the pool gets a blank answer, so that all examples have one shape. `gold` tells them apart."""
    assert isinstance(task, Student)
    filled = [dataclasses.replace(each, answer=task.blank_answer) if each.answer is None else each for each in records]
    encoded = []
    for record, item in zip(records, task.encode(filled), strict=True):
        gold = {"gold": np.array([record.answer is not None], dtype=np.int8)}
        encoded.append(dataclasses.replace(item, record=record, examples=[each | gold for each in item.examples]))
    return encoded


def refuse_empty_splits(data: Data, sizes: Counter[str], leftovers: ReadReport) -> None:
    for name in SPLITS:
        if not sizes[name] and getattr(data, name):
            reason = f" Its rows are bad:{leftovers.listing()}" if leftovers.bad_count else ""
            reason += "".join(f"\n{finding}" for finding in leftovers.findings)
            advice = "" if name == "train" else f" Remove it, or cut {name} from train with data.split."
            raise InputError(f"data.{name} ({', '.join(getattr(data, name))}) has no records.{advice}{reason}")
        if not sizes[name] and getattr(data.split, name):
            raise InputError(
                f"data.split.{name} comes out empty: train has too few distinct records or groups to share. "
                "If a file is one long document, set data.unit to line or paragraph."
            )
