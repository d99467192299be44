"""A start for back-translation (Lample et al., 2018): recovering a text from its word-by-word translation."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from raytrain.config.data import Data
from raytrain.data.knowledge.lexicon import Lexicon
from raytrain.data.records import Encoded, Example, Record
from raytrain.errors import InputError
from raytrain.tasks.back_translation import BackTranslation
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.knowledge import KnowledgeTask, Records

_DROPPED = 0.1
_SHUFFLE = 3
"""The furthest that a word may move."""


@dataclasses.dataclass(frozen=True)
class WordByWord(KnowledgeTask, BackTranslation):
    """Where back-translation has the model translate a text, this looks its words up.

    The example of such a record has that translation in `gloss`. Each step drops some of its words and shuffles the
    rest a little, since the other language has an order of its own.
    """

    Kind = Lexicon
    data_keys = ("dictionary",)
    properties = dataclasses.replace(
        BackTranslation.properties,
        generates_in_training=False,
        why_no_student="The word_by_word task cannot be distilled.",
    )

    def read_knowledge(self, data: Data, records: Records) -> Lexicon:
        if data.dictionary:
            return Lexicon.read(data, self.options.languages)
        if self.knowledge is None or set(self.knowledge.languages) != set(self.options.languages):
            raise InputError('This task needs data.dictionary: a bilingual word list, or a lexicon "@stage".')
        return self.knowledge

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        texts = [f" {self.knowledge.translate(each.text, each.extra)}" if each.answer == [] else "" for each in records]
        glosses = self.tokenizer.encode_truncated(texts, self.prompt_room)
        return [
            dataclasses.replace(item, examples=[item.examples[0] | {"gloss": gloss}])
            for item, (gloss, _) in zip(super().encode(records), glosses, strict=True)
        ]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        """An example's noise does not depend on the others of its micro-batch."""
        salt = int(rng.integers(1 << 62))
        turned = []
        for example in examples:
            if len(example["back"]):
                noisy = self._noisy(example["gloss"], np.random.default_rng([salt, *example["gloss"].tolist()]))
                example = self.turned_back(example, noisy)
            turned.append(example)
        return super().collate(turned, rng)

    def _noisy(self, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        words = np.cumsum(~self.tokenizer.continues_a_word[ids])
        places = np.arange(len(ids) + 1) + rng.uniform(0, _SHUFFLE + 1, len(ids) + 1)
        kept = (rng.random(len(places)) >= _DROPPED)[words]
        return ids[kept][np.argsort(places[words][kept], kind="stable")]
