"""A T5 tagger, after SenTScore (Farina et al., 2023).

It reads `<0> word <1> word` and writes `<0> tag <1> tag`. Nothing is generated freely: a beam search chooses among the
tags that may follow, so its output is always valid, and each tag of each word has a score for a student to learn. By
default a tag is one token, and the loss is over the tags. `core/tag_names.py` has the paper's own, slower form.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from raytrain.data.records import Encoded, Example
from raytrain.errors import InputError
from raytrain.tasks.core.batch import IGNORE, Batch, pad
from raytrain.tasks.core.capabilities import CustomArchitecture
from raytrain.tasks.core.generation_budget import within_budget
from raytrain.tasks.core.tag_names import TagNames, as_bio
from raytrain.tasks.core.token_logits import logits_at
from raytrain.tasks.ner import EntityRecognition, TagOptions
from raytrain.tasks.seq2seq import with_decoder_start


class SentScoreOptions(TagOptions):
    """The options of a tagger, how a tag is written, and the width of the beam search."""

    tags: Literal["tokens", "names"] = "tokens"
    num_beams: int = Field(default=1, ge=1, le=16)

    @model_validator(mode="after")
    def _names_are_chosen_greedily(self) -> Self:
        if self.tags == "names" and self.num_beams > 1:
            raise ValueError("with tags: names, num_beams must be 1")
        return self


class SentScore(EntityRecognition, CustomArchitecture):
    """Tags entities with T5's decoder.

    An output has a row for each unit: the logit of each tag, given the best tags before it, and then the best tag.
    """

    Options = SentScoreOptions
    options: SentScoreOptions
    properties = dataclasses.replace(
        EntityRecognition.properties,
        why_no_student="A sentscore model can teach, but not be taught. Give the student task: ner.",
    )
    head = "AutoModelForSeq2SeqLM"

    @classmethod
    def architecture(cls, config: Any, options: SentScoreOptions, tokenizer: Any) -> Any:
        return with_decoder_start(config, tokenizer.pad_token_id)

    def in_windows(self, ids: np.ndarray, firsts: np.ndarray, gold: np.ndarray) -> list[Example]:
        """Cut a text into windows that do not overlap, and have no more units than there are sentinels."""
        closing = int(self.options.tags == "names")  # whether a sentinel also follows the last word
        room = self.tokenizer.max_content_length() - closing
        used = 0
        runs: list[list[np.ndarray]] = [[]]
        for own in np.split(ids, firsts)[1:]:
            if runs[-1] and (len(runs[-1]) == len(self._sentinels) - closing or used + 1 + len(own) > room):
                runs.append([])
                used = 0
            runs[-1].append(np.concatenate([self._sentinels[len(runs[-1]), None], own[: room - 1]]))
            used += len(runs[-1][-1])
        return [
            self.tokenizer.add_special_tokens(np.concatenate([ids[:0], *run, self._sentinels[len(run) :][:closing]]))
            | {"tags": tags, "opens": np.array([number == 0], dtype=np.int8)}
            for number, (run, tags) in enumerate(zip(runs, np.split(gold, np.cumsum([*map(len, runs)])), strict=False))
        ]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        if self.options.tags == "tokens":
            return self._batch(examples, [example["tags"] for example in examples])
        targets = [self._names.target(example["tags"]) for example in examples]
        return self._decoder_batch(examples, [np.append(self.tokenizer.pad_id, each[:-1]) for each in targets], targets)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        logits = logits_at(model, batch.inputs, batch.answers["positions"])
        return logits[:, self._tokens] if self.options.tags == "tokens" else logits

    def infer(self, model: Any, examples: Sequence[Example]) -> list[np.ndarray]:
        if self.options.tags == "names":
            alone = [(Batch(self.inputs([each])).to(model.device).inputs, each) for each in examples]
            return [
                self._names.decode(model, inputs, len(each["tags"]), not each["opens"][0]) for inputs, each in alone
            ]
        groups = within_budget(model, examples, self.options.num_beams, 2 * max(len(each["tags"]) for each in examples))
        return [rows for group in groups for rows in self._infer(model, group)]

    def _infer(self, model: Any, examples: Sequence[Example]) -> list[np.ndarray]:
        counts = [len(example["tags"]) for example in examples]
        paths = [path[:count] for path, count in zip(self._search(model, examples), counts, strict=True)]
        logits = self.logits(model, self._batch(examples, paths).to(model.device)).cpu().split(counts)
        return [
            np.column_stack([rows.numpy(), path]).astype(np.float32) for rows, path in zip(logits, paths, strict=True)
        ]

    def rows_of(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return self._rows(outputs)[:, :-1]

    def best_tags(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return self._rows(outputs)[:, -1].astype(int)

    def _rows(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(outputs) if self.options.tags == "tokens" else as_bio(np.concatenate(outputs))

    def _batch(self, examples: Sequence[Example], tags: Sequence[np.ndarray]) -> Batch:
        """The decoder reads its start, then sentinels and tags in turn. A sentinel's label is the tag after it."""
        read = []
        labels = []
        for own in tags:
            pairs = np.column_stack([self._sentinels[: len(own)], self._tokens[own]])
            read.append(np.append(self.tokenizer.pad_id, pairs))
            labels.append(np.append(IGNORE, np.column_stack([own, np.full(len(own), IGNORE)])))
        return self._decoder_batch(examples, read, labels)

    def _decoder_batch(self, examples: Sequence[Example], read: list[np.ndarray], labels: list[np.ndarray]) -> Batch:
        padded = pad(labels, IGNORE)
        answers = {"labels": padded, "positions": (padded != IGNORE).flatten().nonzero()[:, 0]}
        inputs = self.inputs(examples) | {"decoder_input_ids": pad(read, self.tokenizer.pad_id)}
        return Batch(inputs, answers, len(answers["positions"]))

    def _search(self, model: Any, examples: Sequence[Example]) -> np.ndarray:
        """Return the best tags for each example. Past its last unit they are O, which costs nothing."""
        device = model.device
        beams = self.options.num_beams
        counts = torch.tensor([len(each["tags"]) for each in examples], device=device).repeat_interleave(beams)
        opens = torch.tensor([bool(each["opens"][0]) for each in examples], device=device).repeat_interleave(beams)
        tokens = torch.from_numpy(self._tokens).to(device)
        legal = self._legal.to(device)

        def constrained(generated: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            unit, is_tag = divmod(generated.shape[1] - 1, 2)
            allowed = torch.full_like(scores, -torch.inf)
            if not is_tag:
                allowed[:, self._sentinels[unit]] = 0
                return allowed
            # A window that does not open its text may start inside an entity.
            follows = legal[(generated[:, -2, None] == tokens).int().argmax(dim=1)] | (~opens[:, None] & (unit == 0))
            logs = scores[:, tokens].log_softmax(dim=1).masked_fill(~follows, -torch.inf)
            allowed[:, tokens] = logs.masked_fill((counts <= unit)[:, None], -torch.inf)
            allowed[counts <= unit, tokens[0]] = 0
            return allowed

        generated = model.generate(
            **Batch(self.inputs(examples)).to(device).inputs,
            logits_processor=[constrained],
            max_new_tokens=2 * max(int(counts.max()), 1),
            num_beams=beams,
            do_sample=False,
            eos_token_id=self.tokenizer.end_id,  # never a tag, which one in the model's config might be
            decoder_start_token_id=self.tokenizer.pad_id,
        )
        return np.asarray((generated[:, 2::2, None] == tokens).int().argmax(dim=2).cpu().numpy())

    @functools.cached_property
    def _names(self) -> TagNames:
        return TagNames(self.tokenizer, [tag[2:] for tag in self.tags[1::2]])

    @functools.cached_property
    def _legal(self) -> torch.Tensor:
        """Whether a column's tag may follow a row's."""
        return torch.tensor([[b[0] != "I" or a[2:] == b[2:] for b in self.tags] for a in self.tags])

    @functools.cached_property
    def _sentinels(self) -> np.ndarray:
        if not len(self.tokenizer.sentinels):
            raise InputError("The sentscore task needs a T5 model: this tokenizer has no <extra_id_0>.")
        return self.tokenizer.sentinels

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        """For each tag, a token that the model may already tie to its type (`Person`, `person`), or else a rare one."""
        words = [tag[2:].lower() if tag[0] == "I" else tag[2:].title() or tag for tag in self.tags]
        taken = {*self.tokenizer.special_ids.tolist(), *self._sentinels.tolist()}
        tokens = []
        for own in self.tokenizer.encode(words):
            offered = itertools.chain(own.tolist(), reversed(range(self.tokenizer.size)))
            tokens.append(next(token for token in offered if token not in taken))
            taken.add(tokens[-1])
        return np.array(tokens)
