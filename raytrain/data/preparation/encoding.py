"""Tokenizing the records of one split, and writing them as shards."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raytrain.config.data import Data, ReadOptions
from raytrain.data.io.reading import ReadReport, encode_in_background, in_chunks
from raytrain.data.prepared import SplitSummary, describe_lengths
from raytrain.data.records import Encoded, Encoder, Record, Student, packed
from raytrain.data.shards import ShardWriter
from raytrain.data.splits import SPLITS
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError

# Each is the most records and the most characters in a chunk. Workers share out dev and test by whole chunks.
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
    """The paths of the unlabelled texts, which the teacher will label."""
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
    distill_data: DistillData | None = None,
) -> SplitSummary:
    """Write one split's shards into `folder`. `passages` are stored after the records, and not counted among them."""
    is_train = name == "train"
    with_records = not is_train or bool(distill_data and distill_data.with_records)
    marks_gold = is_train and distill_data and isinstance(task, Student) and task.blank_answer is not None
    encode = functools.partial(_encode_with_gold, task) if marks_gold else task.encode
    chunks = in_chunks(records, *(EVALUATION_CHUNK if with_records else TRAIN_CHUNK))
    labels: Counter[str] = Counter()
    lengths: Counter[int] = Counter()
    warnings: Counter[str] = Counter()
    truncated = windowed = 0
    with closing(ShardWriter(folder, name)) as writer:
        for encoded in encode_in_background(encode, chunks):
            answered = (item.record for item in encoded if item.record.answer is not None)
            labels.update(label for record in answered for label in task.labels_in(record))
            lengths.update(item.tokens for item in encoded)
            truncated += sum(item.truncated for item in encoded)
            windowed += sum(len(item.examples) > 1 for item in encoded)
            warnings.update(warning for item in encoded for warning in _warnings_for(item, task.tokenizer))
            if with_records and is_train:
                items = [dataclasses.replace(item, examples=packed(task, item.examples)) for item in encoded]
                writer.add_with_records(items)
            elif with_records:
                writer.add_with_records(encoded)
            else:
                writer.add(packed(task, [example for item in encoded for example in item.examples]))
        for encoded in encode_in_background(encode, in_chunks(passages, *EVALUATION_CHUNK)):
            writer.add_with_records(encoded)
    return SplitSummary(
        records=lengths.total(),
        examples=sum(shard.examples for shard in writer.shards),
        shards=writer.shards,
        labels=dict(labels),
        lengths=describe_lengths(lengths),
        truncated=truncated,
        windowed=windowed,
        cautions=dict(warnings),
        also_in_train=also_in_train,
        content=writer.content.hexdigest()[:24],
    )


def _warnings_for(item: Encoded, tokenizer: Tokenizer) -> Iterator[str]:
    record = item.record
    # An example with `ends` is of a task that generates text. Its `labels` are tokens, and its answer is texts.
    generative = [example for example in item.examples if "ends" in example]
    if item.caution:
        yield item.caution
    if any(tokenizer.has_unknowns(example["labels"]) for example in generative):
        yield UNKNOWN_IN_TARGET
    if any(tokenizer.has_unknowns(example["input_ids"]) for example in item.examples):
        yield UNKNOWN_IN_TEXT
    texts = [record.text, record.pair or ""]
    if generative and record.answer:
        texts.extend(record.answer)
    if any(map(tokenizer.contains_special_token, texts)):
        yield SPECIAL_IN_TEXT


def _encode_with_gold(task: Encoder, records: Sequence[Record]) -> list[Encoded]:
    """Encode unlabelled texts with a blank answer, so that all examples have one shape. `gold` tells them apart."""
    assert isinstance(task, Student)
    filled = [dataclasses.replace(each, answer=task.blank_answer) if each.answer is None else each for each in records]
    encoded = []
    for record, item in zip(records, task.encode(filled), strict=True):
        gold = {"gold": np.array([record.answer is not None], dtype=np.int8)}
        encoded.append(dataclasses.replace(item, record=record, examples=[each | gold for each in item.examples]))
    return encoded


def refuse_empty_splits(data: Data, sizes: Counter[str], report: ReadReport) -> None:
    """Raise an `InputError` if the job asks for a split that has no records."""
    for name in SPLITS:
        if not sizes[name] and getattr(data, name):
            reason = f" Its rows are bad:{report.listing()}" if report.bad_count else ""
            reason += "".join(f"\n{finding}" for finding in report.findings)
            advice = "" if name == "train" else f" Remove it, or cut {name} from train with data.split."
            raise InputError(f"data.{name} ({', '.join(getattr(data, name))}) has no records.{advice}{reason}")
        if not sizes[name] and getattr(data.split, name):
            raise InputError(
                f"data.split.{name} comes out empty: train has too few distinct records or groups to share. "
                "If a file is one long document, set data.unit to line or paragraph."
            )
