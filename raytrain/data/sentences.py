"""Finding a text's sentences. The rules are few, so a user who has sentences already should give them as a list."""

from itertools import pairwise

import regex

from raytrain.config.data import RULES

_BREAK = regex.compile(
    r"""(?<=[.!?]["'\u201d\u2019)\]]?)
        (?: [^\S\n]*\n
          | (?<!\b(?:\p{Lu}|Mr|Mrs|Ms|Dr|Prof|St|No|Inc|Ltd|Co|Fig|al|vs?|e\.g|i\.e)\.) \s+ (?=["'\u201c(\[]?\p{Lu}) )
      | (?<=[\u3002\uff01\uff1f])
      | \n[^\S\n]*\n""",
    regex.VERBOSE,
)
_BREAK_IN_ANY_SCRIPT = regex.compile(
    _BREAK.pattern
    + r"""
      | (?<=[.!?]["'\u201d\u2019)\]]?) (?<!\b\p{L}\.) \s+ (?=["'\u201c(\[]?\p{Lo})  # a letter that has no capital
      | (?<=[\u0589\u061f\u06d4\u0964\u0965\u104b\u1362\u17d4]) \s+  # other scripts' own stops""",
    regex.VERBOSE,
)


def sentence_spans(text: str, rules: int = RULES) -> list[tuple[int, int]]:
    """Return the start and the end of each sentence.

    One ends at a blank line, or at a stop that comes before a capital, a script without capitals or a line's end.
    """
    breaks = _BREAK_IN_ANY_SCRIPT if rules > 1 else _BREAK
    cuts = [0, *(match.end() for match in breaks.finditer(text)), len(text)]
    sentences = [(start, text[start:end]) for start, end in pairwise(cuts)]
    return [
        (start + len(sentence) - len(sentence.lstrip()), start + len(sentence.rstrip()))
        for start, sentence in sentences
        if sentence.strip()
    ]
