"""One answer for a text of any length: the model reads each window by itself, and their outputs are pooled.

Pooling has no weights, so the model stays a plain classifier that exports and loads like any other.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from raytrain.data.records import Example
from raytrain.data.tokenizer import Tokenizer
from raytrain.tasks.core.batch import bundle, pad, unbundle
from raytrain.tasks.core.windows import windows

Pooling = Literal["mean", "smooth_max"]

_CHARACTERS_AT_A_TIME = 100_000


def in_windows(tokenizer: Tokenizer, texts: list[str], overlap: float) -> tuple[list[Example], int, bool]:
    """Return the windows of a text or a pair, the number of tokens in it, and whether any were cut.

    In a pair the longer text is windowed, and the other is repeated in at most half of each window. A window's
    `passage` has the number of that text, and the characters at which the window starts and ends.
    """
    ids, spans = zip(*(_ids_and_spans(tokenizer, text) for text in texts), strict=True)
    room = tokenizer.max_content_length(pair=len(texts) == 2)
    longer = int(np.argmax([len(each) for each in ids]))
    parts = [each[: room // 2] for each in ids]
    repeated = sum(len(part) for number, part in enumerate(parts) if number != longer)
    room -= repeated
    examples: list[Example] = []
    for window in windows(len(ids[longer]), room, int(room * overlap)):
        parts[longer] = ids[longer][window.start : window.end]
        covered = spans[longer][window.start : window.end]
        passage = [longer, covered[0, 0], covered[-1, 1]] if len(covered) else [longer, 0, 0]
        marks: Example = {"passage": np.array(passage, dtype=np.int32)}
        marks["opens"] = np.array([not examples], dtype=np.int8)
        examples.append(tokenizer.add_special_tokens(*parts) | marks)
    tokens = sum(map(len, ids))
    return examples, tokens, tokens > len(ids[longer]) + repeated


def _ids_and_spans(tokenizer: Tokenizer, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Tokenize a chunk at a time, since the tokenizer holds hundreds of bytes for each token."""
    ids, spans = [], []
    for start, end in _chunks(text):
        ((own_ids, own_spans),) = tokenizer.encode_with_offsets([text[start:end]])
        ids.append(own_ids)
        spans.append(own_spans + start)
    return np.concatenate(ids), np.concatenate(spans)


def _chunks(text: str) -> Iterator[tuple[int, int]]:
    start = 0
    while len(text) - start > _CHARACTERS_AT_A_TIME:
        end = text.rfind(" ", start + 1, start + _CHARACTERS_AT_A_TIME)
        end = end if end > 0 else start + _CHARACTERS_AT_A_TIME
        yield start, end
        start = end
    yield start, len(text)


def by_text(examples: Sequence[Example]) -> list[Example]:
    """Bundle the windows of each text, so that they stay in one micro-batch. Other values are the first window's."""
    starts = [number for number, example in enumerate(examples) if example["opens"][0]]
    return [
        examples[start] | _bundled(examples[start:end]) for start, end in itertools.pairwise([*starts, len(examples)])
    ]


def sample_windows(text: Example, most: int, rng: np.random.Generator) -> Example:
    """Keep no more than `most` windows of a text from `by_text`, drawn at random."""
    if len(text["lengths"]) <= most:
        return text
    parts = unbundle(text)
    return text | _bundled([parts[number] for number in np.sort(rng.choice(len(parts), most, replace=False))])


def _bundled(parts: Sequence[Example]) -> Example:
    return bundle([{name: part[name] for name in ("input_ids", "token_type_ids") if name in part} for part in parts])


def rows_by_text(texts: Sequence[Example]) -> torch.Tensor:
    """Return, for each text, the rows of the batch that are its windows, padded with -1."""
    counts = [len(text["lengths"]) for text in texts]
    return pad(np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1]), -1)


def pool(logits: torch.Tensor, rows: torch.Tensor, pooling: Pooling) -> torch.Tensor:
    """Pool a row for each window into one for each text. Neither kind grows with the number of windows."""
    gathered = logits[rows.clamp(min=0)]
    absent = (rows < 0)[:, :, None]
    counts = (~absent).sum(dim=1)
    if pooling == "mean":
        return gathered.masked_fill(absent, 0).sum(dim=1) / counts
    return gathered.masked_fill(absent, -math.inf).logsumexp(dim=1) - counts.log()


def deciding_window(logits: np.ndarray, output: int, pooling: Pooling) -> int:
    """Return the window that did most to make this output what it is."""
    own = logits[:, output]
    return int((np.abs(own - own.mean()) if pooling == "mean" else own).argmax())


def in_passes(
    forward: Callable[[dict[str, torch.Tensor]], torch.Tensor], inputs: Mapping[str, torch.Tensor], most_rows: int
) -> torch.Tensor:
    """Run `forward` on a few rows at a time, so that only one pass's activations are ever held.

    Each earlier pass is computed again, with the same dropout, for its gradient.
    """
    starts = range(0, len(inputs["input_ids"]), most_rows)
    passes = [{name: values[start : start + most_rows] for name, values in inputs.items()} for start in starts]
    if not torch.is_grad_enabled():
        return torch.cat([forward(each) for each in passes])
    earlier = [checkpoint(forward, each, use_reentrant=False) for each in passes[:-1]]
    return torch.cat([*earlier, forward(passes[-1])])
