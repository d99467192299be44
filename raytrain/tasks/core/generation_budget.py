"""How many rows a model generates for at a time. Its memory grows with rows times beams times tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.data.records import Example

TOKENS_ON_A_CPU = 16_384
TOKENS_ON_A_GPU = 65_536
_MIN_TOKENS = 64
"""Each beam also has scores over the whole vocabulary, however short it is."""


def within_budget(model: Any, examples: Sequence[Example], beams: int, new_tokens: int) -> Iterator[list[Example]]:
    """Yield the examples in order, in groups. One that is over the budget by itself goes alone."""
    budget = TOKENS_ON_A_CPU if model.device.type == "cpu" else TOKENS_ON_A_GPU
    longest = max(len(example["input_ids"]) for example in examples)
    rows = max(budget // (beams * max(longest + new_tokens, _MIN_TOKENS)), 1)
    for start in range(0, len(examples), rows):
        yield list(examples[start : start + rows])
