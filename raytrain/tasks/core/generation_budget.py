"""How many rows a model generates for at a time. Its memory grows with rows times beams times tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.data.records import Example

TOKENS_ON_A_CPU = 16_384
TOKENS_ON_A_GPU = 65_536
_MIN_TOKENS = 64
"""Each beam also has scores over the whole vocabulary, however short it is."""
_ROWS_THAT_PAY = 256
_LEAST_FILLED = 0.75
"""A row joins a batch only if no more than the rest of it would be padding."""


def within_budget(model: Any, examples: Sequence[Example], beams: int, new_tokens: int) -> Iterator[list[Example]]:
    """Yield the examples in order, in groups. One that is over the budget by itself goes alone."""
    rows = _rows(model, max(len(example["input_ids"]) for example in examples), beams, new_tokens)
    for start in range(0, len(examples), rows):
        yield list(examples[start : start + rows])


def fuller_batches(model: Any, examples: Sequence[Example], least: int, beams: int, new_tokens: int) -> list[list[int]]:
    """Return the places of the examples in batches, longest first. Those of a CPU grow while they fit its budget.

    Each token reads all the weights, which a CPU does no faster for a few rows than for dozens.
    """
    lengths = [len(example["input_ids"]) for example in examples]
    batches: list[list[int]] = []
    for place in sorted(range(len(examples)), key=lambda place: -lengths[place]):
        last = batches[-1] if batches else []
        longest = lengths[last[0]] if last else 0
        fits = len(last) < min(_rows(model, longest, beams, new_tokens), _ROWS_THAT_PAY // beams)
        is_alike = lengths[place] + new_tokens >= _LEAST_FILLED * (longest + new_tokens)
        if last and (len(last) < least or (model.device.type == "cpu" and fits and is_alike)):
            last.append(place)
        else:
            batches.append([place])
    return batches


def _rows(model: Any, longest: int, beams: int, new_tokens: int) -> int:
    budget = TOKENS_ON_A_CPU if model.device.type == "cpu" else TOKENS_ON_A_GPU
    return max(budget // (beams * max(longest + new_tokens, _MIN_TOKENS)), 1)
