"""Summarization and translation, with an encoder-decoder such as T5 or BART, or an encoder and a fresh decoder."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from pydantic import Field, PositiveInt

from raytrain.config.section import Section
from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.metrics import text as text_metrics
from raytrain.models import hf
from raytrain.tasks.core.batch import IGNORE, Batch, pad
from raytrain.tasks.core.generation import MAX_NEW_TOKENS, Generated, Generation, GenerationOptions

_BLEU_SCORING = "corpus BLEU by sacreBLEU, against all references"


class Seq2SeqOptions(GenerationOptions):
    num_beams: int = Field(default=4, ge=1, le=16)
    decoder_layers: PositiveInt | None = None
    """Of a fresh decoder. By default as many as the encoder has."""


class SequenceToSequence(Generation):
    Options: ClassVar[type[Section]] = Seq2SeqOptions
    head = "AutoModelForSeq2SeqLM"
    metrics: ClassVar[tuple[str, ...]] = (*text_metrics.ROUGE, "bleu", "exact_match", "loss")
    scoring = f"{text_metrics.ROUGE_SCORING}; {_BLEU_SCORING}"
    text_names = ("text", "source", "document", "article", "input")
    answer_names = ("target", "summary", "references", "output", "label")

    @classmethod
    def architecture(cls, config: Any, options: Any, tokenizer: Any) -> Any:
        return with_a_decoder(config, options.decoder_layers, tokenizer)

    def check(self, config: Any) -> None:
        if self.options.max_new_tokens >= (limit := _decoder_limit(config)):
            raise InputError(f"options.max_new_tokens must be under {limit}, which is what this decoder reads.")

    @property
    def prompt_room(self) -> int:
        return self.tokenizer.max_content_length()

    def target(self, prompt: str, text: str) -> np.ndarray:
        most, end = self.options.max_new_tokens, self.tokenizer.end_id
        ((ids, _),) = self.tokenizer.first_ids([text], most)
        framed = self.tokenizer.add_special_tokens(ids)["input_ids"]
        if self.rules > 1 and framed[-1] != end:  # not every tokenizer closes a text
            framed = np.append(framed, np.int32(end))
        return framed[:most]

    def longest_row(self, config: Any) -> int:
        return _decoder_limit(config)

    def batch(self, examples: Sequence[Example], targets: Sequence[np.ndarray]) -> Batch:
        return to_write(self.inputs(examples), targets, self.tokenizer.pad_id)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return super().logits(model, started(model, batch))

    def write(self, model: Any, examples: Sequence[Example]) -> list[Generated]:
        most = min(self.asked.max_new_tokens, _decoder_limit(model.config) - 1)
        found = self.generate(model, Batch(self.inputs(examples)).to(model.device).inputs, most, start=1)
        # BART is made to write an end where the room runs out.
        room = most - (model.generation_config.forced_eos_token_id is not None)
        return [Generated(self.tokenizer.text(ids).strip(), len(ids) + ended, len(ids) < room) for ids, ended in found]


class Summarization(SequenceToSequence):
    metrics = (*text_metrics.ROUGE, "loss")
    scoring = text_metrics.ROUGE_SCORING
    reply_key = "summary_text"
    writes_prose = True


class Translation(SequenceToSequence):
    metrics = ("bleu", "loss")
    scoring = _BLEU_SCORING
    reply_key = "translation_text"
    writes_prose = True


def to_write(inputs: dict[str, torch.Tensor], targets: Sequence[np.ndarray], pad_id: int) -> Batch:
    """The decoder reads each target one token late. Its first token is for `started` to fill in."""
    labels = pad(targets, IGNORE)
    known = labels != IGNORE
    answers = {"labels": labels[known], "positions": known.flatten().nonzero()[:, 0], "counts": known.sum(dim=1)}
    return Batch(inputs | {"decoder_input_ids": pad(targets, pad_id).roll(1, dims=1)}, answers, int(known.sum()))


def started(model: Any, batch: Batch) -> Batch:
    read = batch.inputs["decoder_input_ids"].clone()
    read[:, 0] = model.config.decoder_start_token_id
    return Batch(batch.inputs | {"decoder_input_ids": read}, batch.answers)


def with_a_decoder(config: Any, layers: int | None, tokenizer: Any) -> Any:
    """An encoder gets a fresh one."""
    if hasattr(tokenizer, "src_lang"):
        raise InputError(f"A {config.model_type} model needs language codes, which raytrain does not give it.")
    if hf.has_decoder(config):
        if layers:
            raise InputError("options.decoder_layers is for a model that has no decoder, and this one has.")
        return with_decoder_start(config, tokenizer.pad_token_id)
    if not hf.is_encoder(config):
        raise InputError(f"A {config.model_type} model has no encoder. Use task: completion, or one such as T5.")
    decoder = transformers.BertConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=4 * config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        num_hidden_layers=layers or config.num_hidden_layers,
        max_position_embeddings=MAX_NEW_TOKENS + 1,
        pad_token_id=tokenizer.pad_token_id,
    )
    whole = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(config, decoder)
    whole.update({"vocab_size": config.vocab_size, "pad_token_id": tokenizer.pad_token_id})
    whole.update({"eos_token_id": tokenizer.sep_token_id, "decoder_start_token_id": tokenizer.cls_token_id})
    return whole


def with_decoder_start(config: Any, token: int) -> Any:
    """A config that was made from a model type alone has none."""
    if getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = token
    return config


def _decoder_limit(config: Any) -> int:
    return int(getattr(getattr(config, "decoder", config), "max_position_embeddings", MAX_NEW_TOKENS + 1))
