"""How text is generated: the options of a job, and the parameters of an HTTP request."""

from typing import Annotated, Any, Literal

from pydantic import Field

from raytrain.config.section import Fraction, Section, Strings
from raytrain.tasks.core.references import Lists
from raytrain.tasks.core.shots import ShotOptions
from raytrain.tasks.core.templates import Template

MAX_NEW_TOKENS = 1024
_MIN_TEMPERATURE = 1e-4
"""At this temperature or below, nothing is sampled."""


class Decoding(Section):
    """How text is generated, under the names that transformers uses."""

    max_new_tokens: int = Field(default=64, ge=1, le=MAX_NEW_TOKENS)
    min_new_tokens: int = Field(default=0, ge=0, le=MAX_NEW_TOKENS)
    num_beams: int = Field(default=1, ge=1, le=16)
    length_penalty: float = Field(default=1, ge=-10, le=10)
    repetition_penalty: float = Field(default=1, ge=0.1, le=10)
    no_repeat_ngram_size: int = Field(default=0, ge=0, le=16)
    stop: Annotated[Strings, Field(max_length=8)] = ()
    """The text ends before the first of these."""


class GenerationOptions(Decoding, ShotOptions):
    """The options of a task that generates text."""

    template: Template = "{text}"
    bleu_tokenizer: Literal["13a", "intl", "zh", "char"] | None = None
    """By default this is 13a, with each character as a word in scripts that are written without spaces."""
    bleu_lowercase: bool = False
    list_targets: Lists = None
    """How to read a target that spells a list of texts."""
    label_smoothing: Fraction = 0
    """The share of each target's probability that training spreads over the whole vocabulary."""


class GenerationParameters(Decoding):
    """What an HTTP request may set. What it leaves out is as in the model's options."""

    temperature: float = Field(default=0, ge=0, le=2)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: int = Field(default=0, ge=0)
    seed: int | None = Field(default=None, ge=0, lt=1 << 63)
    details: bool = False

    def generate_kwargs(self) -> dict[str, Any]:
        """Return the arguments for transformers' `generate`."""
        names = set(Decoding.model_fields) - {"stop"}
        if self.num_beams == 1:
            names.remove("length_penalty")
        kwargs = self.model_dump(include=names) | {"do_sample": False}
        if self.temperature > _MIN_TEMPERATURE:
            kwargs |= {"do_sample": True, "temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return kwargs
