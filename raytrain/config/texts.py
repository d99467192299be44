"""The sections of a job file for stages that work on a corpus, and train no model."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from raytrain.config.section import Section, Strings


class Vocabulary(Section):
    kind: Literal["wordpiece", "bpe", "unigram", "extend"]
    size: int = Field(ge=1, le=1_000_000)
    """Tokens in all or, to extend a vocabulary, words to add."""
    megabytes: float = Field(default=200, gt=0)
    """How much of the corpus to learn from."""


class Topics(Section):
    seeds: Strings = Field(min_length=1)
    """Words that name the topics to keep."""
    count: int = Field(default=20, ge=2, le=1000)
    min_share: float = Field(default=0.5, gt=0, le=1)
    """How much of a document those topics must make up."""
    documents: PositiveInt = 20_000
    """How many the topics are fitted on."""


class Corpus(Section):
    deduplicate: bool = True
    min_words: NonNegativeInt = 1
    max_words: PositiveInt | None = None
    topics: Topics | None = None
    tldr: bool = False
    """Whether to keep only posts that have a TL;DR, as pairs of a text and its summary."""

    @model_validator(mode="after")
    def _some_length_passes(self) -> Self:
        if self.max_words and self.max_words < self.min_words:
            raise ValueError("max_words is less than min_words")
        return self
