"""A summary made of a document's own sentences, after BERTSUM (Liu, 2019).

Each sentence has a first token of its own, from which a head tells whether it belongs. A document that is longer than
the model reads is taken in runs of whole sentences, where BERTSUM would cut it.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from scipy.special import expit
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from raytrain.config.data import ReadOptions
from raytrain.config.section import Section
from raytrain.data.records import Column, Encoded, Example, Record, as_text
from raytrain.data.sentences import sentence_spans
from raytrain.metrics import text as text_metrics
from raytrain.models import hf
from raytrain.tasks.core.batch import Batch, pad
from raytrain.tasks.core.capabilities import CustomReplies, SampleRecord
from raytrain.tasks.core.references import READ_AS_REFERENCES, references_in, unpacked
from raytrain.tasks.core.task import Scores, TaskProperties

Words = Callable[[str], list[str]]


class ExtractOptions(Section):
    """The head that scores sentences, and how they are chosen."""

    head: Literal["linear", "transformer", "lstm"] = "linear"
    sentences: PositiveInt = 3
    block_trigrams: bool = True
    """Whether to pass over a sentence that shares three words in a row with one already taken."""


class ExtractOutcome(NamedTuple):
    """The outcome of one document. It is stored as a list."""

    rouge: list[float]
    loss: float
    sentences: int
    """The number of sentences that the loss is summed over."""


class SentenceHead(nn.Module):
    """Scores each sentence from its first token's state, perhaps after layers that run across sentences."""

    def __init__(self, kind: str, width: int, heads: int) -> None:
        super().__init__()
        depth = 2 if kind == "transformer" else 0
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, activation="gelu", batch_first=True)
            for _ in range(depth)
        )
        self.lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True) if kind == "lstm" else None
        self.output = nn.Linear(width, 1)

    def forward(self, states: torch.Tensor, present: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Return a logit for each sentence that is present. `positions` are their flat indices."""
        if self.layers:
            places = torch.arange(states.shape[1], device=states.device)
            width = states.shape[2]
            angles = places[:, None] / 10_000 ** (torch.arange(0, width, 2, device=states.device) / width)
            states = states + torch.cat([angles.sin(), angles.cos()], dim=1).to(states.dtype)
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=~present)
        if self.lstm:
            packed = pack_padded_sequence(states, present.sum(dim=1).cpu(), batch_first=True, enforce_sorted=False)
            with torch.autocast(states.device.type, enabled=False):  # not every CPU has an LSTM in 16 bits
                packed = self.lstm(packed.to(self.output.weight.dtype))[0]
            states = pad_packed_sequence(packed, batch_first=True)[0]
        logits: torch.Tensor = self.output(states.flatten(0, 1)[positions])[:, 0].float()
        return logits


class ExtractiveSummarization(CustomReplies, SampleRecord):
    """Picks sentences. A record's `extra` is its sentences' spans, and its `answer` the reference summaries."""

    Options = ExtractOptions
    options: ExtractOptions
    lone_reply_in_list = True
    head = "AutoModel"
    metrics = (*text_metrics.ROUGE, "loss")
    properties = TaskProperties(scoring=text_metrics.ROUGE_SCORING, uses_pooler=False)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = {"text": Column.named("data.text", reading.text, "text", "source", "document", "article")}
        if labelled:
            columns["answer"] = Column.named("data.target", reading.target or reading.label, "target", "summary")
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        given = unpacked(cells["text"], "references", self.data_rules)
        text = as_text(given, required=labelled)
        spans = sentence_spans(text, self.data_rules)
        if isinstance(given, list):
            ends = itertools.accumulate(len(each) + 1 for each in given)
            spans = [(end - len(each) - 1, end - 1) for each, end in zip(given, ends, strict=True) if each.strip()]
        answer = mended = None
        if labelled:
            target = unpacked(cells["answer"], "references", self.data_rules)
            answer = references_in(target)
            mended = None if target is cells["answer"] else READ_AS_REFERENCES
        return Record(text, answer=answer, extra=[list(span) for span in spans] or [[0, 0]], mended=mended)

    def sample(self, reading: ReadOptions) -> Record:
        return self.parse({"text": "a b"}, labelled=False)

    def check(self, config: Any) -> None:
        hf.require_an_encoder(config)

    def own_head(self, config: Any) -> nn.Module:
        return SentenceHead(self.options.head, config.hidden_size, config.num_attention_heads)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        return [self._encode(record) for record in records]

    def _encode(self, record: Record) -> Encoded:
        sentences = _sentences(record)
        room = self.tokenizer.max_content_length()
        tokenized = self.tokenizer.encode_truncated(sentences, room)
        framed = [self.tokenizer.add_special_tokens(ids)["input_ids"] for ids, _ in tokenized]
        words = text_metrics.words if self.data_rules > 1 else _words_by_the_first_rules
        best = oracle(sentences, record.answer, self.options.sentences, words) if record.answer else []
        runs: list[list[int]] = [[]]
        run_length = 0
        for number, ids in enumerate(framed):
            if run_length + len(ids) > self.tokenizer.max_length:
                runs.append([])
                run_length = 0
            runs[-1].append(number)
            run_length += len(ids)
        examples = []
        for run in runs:
            lengths = np.array([len(framed[n]) for n in run], dtype=np.int32)
            example = {"input_ids": np.concatenate([framed[n] for n in run]), "at": lengths.cumsum() - lengths}
            if self.tokenizer.has_segments:
                example["token_type_ids"] = np.repeat(np.arange(len(run)) % 2, lengths).astype(np.int8)
            examples.append(example | {"labels": np.isin(run, best).astype(np.float32)})
        unseen = self.data_rules == 1 and text_metrics.unseen_by_the_first_rules(record.answer or (), self.metrics)
        truncated = any(length > room for _, length in tokenized)
        return Encoded(record, examples, sum(map(len, framed)), truncated, text_metrics.UNSEEN if unseen else None)

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        labels = torch.from_numpy(np.concatenate([example["labels"] for example in examples]))
        at = pad([example["at"] for example in examples], -1)
        answers = {"labels": labels, "at": at, "positions": (at >= 0).flatten().nonzero()[:, 0]}
        return Batch(self.inputs(examples), answers, len(labels))

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        states = model(**batch.inputs).last_hidden_state
        at = batch.answers["at"]
        sentences = states.take_along_dim(at.clamp(min=0)[:, :, None], dim=1)
        logits: torch.Tensor = model.own_head(sentences, at >= 0, batch.answers["positions"])
        return logits

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.row_losses(self.logits(model, batch), batch).sum()

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return binary_cross_entropy_with_logits(logits, batch.answers["labels"], reduction="none")

    def infer(self, model: Any, examples: Sequence[Example]) -> list[np.ndarray]:
        logits = self.logits(model, self.collate(examples, np.random.default_rng(0)).to(model.device)).cpu()
        return [part.numpy() for part in logits.split([len(example["at"]) for example in examples])]

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        logits = np.concatenate(outputs)
        sentences = _sentences(item.record)
        # Not `words`: in a script without spaces, any three characters in common would block a sentence.
        words = text_metrics.spaced_words if self.data_rules > 1 else _words_by_the_first_rules
        taken: list[int] = []
        seen: set[tuple[str, ...]] = set()
        for number in np.argsort(-logits, kind="stable").tolist():
            if len(taken) == self.options.sentences:
                break
            trigrams = _ngrams(words(sentences[number]), 3).keys()
            if seen.isdisjoint(trigrams) or not self.options.block_trigrams:
                taken = sorted([*taken, number])
                seen.update(trigrams)
        summary = "\n".join(sentences[number] for number in taken)
        return {"output": summary, "sentences": taken, "scores": expit(logits[taken]).tolist()}

    def reply(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: Section) -> Any:
        return {"summary_text": self.decode(item, outputs)["output"]}

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        logits = np.concatenate(outputs)
        labels = np.concatenate([example["labels"] for example in item.examples])
        loss = float((np.logaddexp(0, logits) - labels * logits).sum())
        rouge = text_metrics.rouge(self.decode(item, outputs)["output"], item.record.answer, self.data_rules)
        return list(ExtractOutcome(rouge, loss, len(labels)))

    def score(self, outcomes: Sequence[Any]) -> Scores:
        read = [ExtractOutcome(*outcome) for outcome in outcomes]
        loss = sum(outcome.loss for outcome in read) / sum(outcome.sentences for outcome in read)
        return Scores(text_metrics.mean_rouge([outcome.rouge for outcome in read]) | {"loss": loss})


def oracle(
    sentences: Sequence[str], references: Sequence[str], most: int, words: Words = text_metrics.words
) -> list[int]:
    """Choose sentences greedily, for as long as ROUGE-1 plus ROUGE-2 with the closest reference rises."""
    own, wanted = ([[_ngrams(words(text), n) for n in (1, 2)] for text in texts] for texts in (sentences, references))

    def overlap(chosen: list[int]) -> float:
        given = [sum((own[number][n] for number in chosen), Counter()) for n in range(2)]
        return max(
            sum(2 * (a & b).total() / max(a.total() + b.total(), 1) for a, b in zip(given, gold, strict=True))
            for gold in wanted
        )

    chosen: list[int] = []
    for _ in range(min(most, len(sentences))):
        best = max((n for n in range(len(sentences)) if n not in chosen), key=lambda n: overlap([*chosen, n]))
        if overlap([*chosen, best]) <= overlap(chosen):
            break
        chosen.append(best)
    return chosen


def _words_by_the_first_rules(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _ngrams(words: list[str], length: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(length)), strict=False))


def _sentences(record: Record) -> list[str]:
    return [record.text[start:end].strip() for start, end in record.extra]
