"""Finding a bilingual word list in texts that are no translations of each other.

Two words mean the same if the words around them do (Rapp, 1999). That is solved by self-learning, as Artetxe et al.
(2018) do with word vectors. The first pairs are the names, numbers and marks that both languages spell alike.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse
from sklearn.preprocessing import normalize

from raytrain.data.knowledge.lexicon import WORD
from raytrain.data.records import fold
from raytrain.errors import InputError

_FEWEST_OCCURRENCES = 3
_CONTEXT_WORDS = 1500
_REACH = 24
_WEIGHTS = (0.6, 0.2, 0.2)
"""How much a word's company counts: all that is within reach, the word after it, and the word before."""
_ROUNDS = [100] * 5 + [200] * 5 + [400] * 5 + [800] * 5 + [_CONTEXT_WORDS] * 3
"""How many of the commonest words are paired in each round."""
_NEIGHBOURS = 5
_FREQUENCY_WEIGHT = 0.04
_SPELLING_WEIGHT = 0.1


class Contexts:
    """The commonest words of one language, with each one's pointwise mutual information with the words around it."""

    def __init__(self, texts: Sequence[str], most_words: int) -> None:
        spellings = Counter(word for text in texts for word in WORD.findall(text))
        counts: Counter[str] = Counter()
        usual: dict[str, str] = {}
        for spelling, count in spellings.most_common():
            counts[fold(spelling)] += count
            usual.setdefault(fold(spelling), spelling)
        self.words = [word for word, count in counts.most_common(most_words) if count >= _FEWEST_OCCURRENCES]
        self.spellings = [usual[word] for word in self.words]
        self.log_frequencies = np.log([counts[word] / len(texts) for word in self.words], dtype=np.float32)

        numbers = {word: number for number, word in enumerate(self.words)}
        number_of = {spelling: numbers.get(fold(spelling), -1) for spelling in spellings}
        rows = [np.array([number_of[word] for word in WORD.findall(text)], dtype=np.int32) for text in texts]
        ids = np.concatenate(rows)
        owners = np.repeat(np.arange(len(rows)), [*map(len, rows)])

        def followers(distance: int) -> scipy.sparse.csr_array:
            first, second = ids[:-distance], ids[distance:]
            counted = (owners[:-distance] == owners[distance:]) & (first >= 0) & (second >= 0)
            places = (first[counted], second[counted])
            return scipy.sparse.csr_array((np.ones(counted.sum(), np.float32), places), shape=(len(numbers),) * 2)

        after = near = followers(1)
        for distance in range(2, _REACH + 1):
            near = near + followers(distance)
        self.tables = [_smoothed_pmi(each[:, :_CONTEXT_WORDS].toarray()) for each in (near + near.T, after, after.T)]


def induce(first: Contexts, second: Contexts, progress: Callable[[], None]) -> list[tuple[str, str]]:
    """Return the best translation of each word of either language, with the surest pairs first."""
    gaps = np.abs(first.log_frequencies[:, None] - second.log_frequencies)
    alike = np.zeros(gaps.shape, dtype=bool)
    numbers = {word: number for number, word in enumerate(second.words)}
    for row, word in enumerate(first.words):
        if word in numbers:
            alike[row, numbers[word]] = True
    rows, columns = np.nonzero((alike & (gaps < 1))[:_CONTEXT_WORDS, :_CONTEXT_WORDS])
    if not len(rows):
        raise InputError("The two languages share no common name, number or mark, so no word list can be found.")

    def scores(count: int | None) -> np.ndarray:
        similar = sum(
            weight * normalize(own[:count, rows]) @ normalize(other[:count, columns]).T
            for weight, own, other in zip(_WEIGHTS, first.tables, second.tables, strict=True)
        )
        return (
            _csls(np.asarray(similar))
            - _FREQUENCY_WEIGHT * gaps[:count, :count]
            + _SPELLING_WEIGHT * alike[:count, :count]
        )

    for count in _ROUNDS:
        progress()
        found = scores(count)
        best = found.argmax(axis=1)
        rows = np.flatnonzero(found.argmax(axis=0)[best] == np.arange(len(best)))
        columns = best[rows]
    found = scores(None)
    pairs = {*enumerate(found.argmax(axis=1).tolist())}
    pairs |= {(row, column) for column, row in enumerate(found.argmax(axis=0).tolist())}
    ranked = sorted(pairs, key=lambda pair: (-found[pair], pair))
    return [(first.spellings[row], second.spellings[column]) for row, column in ranked]


def _smoothed_pmi(counts: np.ndarray) -> np.ndarray:
    expected = counts.sum(axis=1, keepdims=True) * counts.sum(axis=0) / max(counts.sum(), 1)
    return np.asarray(np.log((counts + 0.5) / (expected + 0.5)))


def _csls(similar: np.ndarray) -> np.ndarray:
    """Mark down the words that are near to very many others (Conneau et al., 2018)."""
    count = min(_NEIGHBOURS, *similar.shape)
    rows = np.partition(similar, -count, axis=1)[:, -count:].mean(axis=1, keepdims=True)
    columns = np.partition(similar, -count, axis=0)[-count:].mean(axis=0)
    return np.asarray(2 * similar - rows - columns)
