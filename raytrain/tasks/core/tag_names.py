"""SenTScore as Farina et al. (2023) have it: a tag is its whole name, and is scored with the sentinel that follows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError
from raytrain.tasks.core.batch import IGNORE, pad

OUTSIDE, INSIDE = 0, 1
"""The numbers of `O`, and of the one `I` that continues an entity of any type. The types' own names follow."""


class TagNames:
    """Writes and scores the tags of one set of types. Numbered BIO tags are `O`, and then `B` and `I` for each type."""

    def __init__(self, tokenizer: Tokenizer, types: Sequence[str]) -> None:
        self._sentinels = tokenizer.sentinels
        self._start = tokenizer.pad_id
        self._spellings = tokenizer.encode(["O", "I", *types])
        if len({each.tobytes() for each in self._spellings if len(each)}) < len(self._spellings):
            raise InputError("Two entity types, or a type and O or I, have the same tokens. Set options.tags: tokens.")

    def target(self, tags: np.ndarray) -> np.ndarray:
        """Return `<0> tag <1> tag <2>` for a window's BIO tags. A type that the model lacks is written as O."""
        names = [OUTSIDE if tag <= 0 else INSIDE if tag % 2 == 0 else 2 + tag // 2 for tag in tags.tolist()]
        written = [np.append(self._spellings[name], self._sentinels[unit]) for unit, name in enumerate(names, 1)]
        return np.concatenate([self._sentinels[:1], *written])

    def decode(self, model: Any, inputs: dict[str, torch.Tensor], units: int, may_continue: bool) -> np.ndarray:
        """Tag one window greedily. Return a row for each unit: each name's log-probability, and then the best name."""
        count = len(self._spellings)
        states = model.get_encoder()(**inputs).last_hidden_state.expand(count, -1, -1)
        read = np.array([self._start, self._sentinels[0]])
        cache = None
        rows = np.zeros((units, count + 1), dtype=np.float32)
        for unit in range(units):
            written = [np.append(read, each) for each in self._spellings]
            following = [np.append(each, self._sentinels[unit + 1]) for each in self._spellings]
            labels = pad([np.append([IGNORE] * (len(read) - 1), each) for each in following], IGNORE).to(model.device)
            output = model(
                encoder_outputs=BaseModelOutput(last_hidden_state=states),
                decoder_input_ids=pad(written, self._start).to(model.device),
                cache=cache,
                use_cache=True,
            )
            losses = torch.nn.functional.cross_entropy(output.logits.float().mT, labels, reduction="none")
            scores = -losses.sum(dim=1).cpu().numpy()
            if not may_continue:
                scores[INSIDE] = scores.min() - 1
            best = int(scores.argmax())
            rows[unit] = [*scores, best]
            may_continue = best != OUTSIDE
            cache = output.cache
            own = cache.self_attention_cache
            own.reorder_cache(torch.full((count,), best, device=model.device))
            if padding := labels.shape[1] - len(written[best]):
                own.crop(-padding)
            read = self._sentinels[unit + 1 : unit + 2]
        return rows


def as_bio(rows: np.ndarray) -> np.ndarray:
    """Turn the rows of a whole text into those of BIO tags. `I` goes to the type that is open, if one is."""
    types = rows.shape[1] - 3
    converted = np.repeat(rows[:, :-1].min(axis=1, keepdims=True), 2 * types + 2, axis=1)
    converted[:, 0] = rows[:, OUTSIDE]
    converted[:, 1:-1:2] = rows[:, 2:-1]
    open_type = None
    for row, own in zip(converted, rows, strict=True):
        best = int(own[-1])
        if open_type is not None:
            row[2 + 2 * open_type] = own[INSIDE]
        if best != INSIDE:
            open_type = None if best == OUTSIDE else best - 2
        row[-1] = 0 if open_type is None else 1 + 2 * open_type + (best == INSIDE)
    return converted
