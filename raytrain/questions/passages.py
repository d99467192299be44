"""Cutting a document into passages of whole sentences, and finding the passage that answers its title."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sklearn.feature_extraction.text import TfidfVectorizer

from raytrain.data.io.whole_documents import Document
from raytrain.data.sentences import sentence_spans

QUESTION_MARKS = ("?", "\uff1f", "\u061f")

_QUESTION_WORD = re.compile(r"(what|when|where|which|who|whom|whose|why|how|do|does|can|could)\s", re.IGNORECASE)
_SUMMARY = re.compile(r"^\W*(\d[\d.]*\s+)?(abstract|summary|conclusions?)\s*([:.]|$)", re.IGNORECASE | re.MULTILINE)
_SUMMARY_CHARACTERS = 2500
_LONGEST_TITLE = 300
_SHORTEST_SENTENCE = 6

Span = tuple[int, int]


class Passage(NamedTuple):
    """Some consecutive sentences of a document."""

    citation: str
    text: str
    sentences: list[Span]
    """The sentences that state something, and are long enough to ask about."""
    title: tuple[str, Span] | None = None
    """The document's title if that is a question and this passage answers it, with the sentence that does."""


def passages_of(document: Document, words: int, with_title: bool) -> Iterator[Passage]:
    """Yield passages of up to `words` words. A longer sentence, which is most often a table, is left out."""
    text = document.text
    groups: list[list[Span]] = [[]]
    length = 0
    for start, end in sentence_spans(text):
        count = max(len(text[start:end].split()), (end - start) // 20)
        if length + count > words:
            groups.append([])
            length = 0
        if count <= words:
            groups[-1].append((start, end))
            length += count
    statements = [[span for span in group if _is_a_statement(text[slice(*span)], document.title)] for group in groups]
    question = question_in(document.title) if with_title else None
    answer = _closest(question, text, [span for group in statements for span in group]) if question else None
    for group, spans in zip(groups, statements, strict=True):
        if spans:
            first = group[0][0]
            own = [(start - first, end - first) for start, end in spans]
            title = (question, own[spans.index(answer)]) if question and answer and answer in spans else None
            yield Passage(document.citation, text[first : group[-1][1]], own, title)


def question_in(title: str) -> str | None:
    """Return a title as a question, if it ends in a question mark or opens with a word that asks."""
    title = " ".join(title.split())
    if len(title) > _LONGEST_TITLE or title.startswith("WHO "):
        return None
    if title.endswith(QUESTION_MARKS):
        return title
    if not _QUESTION_WORD.match(title):
        return None
    return re.split(r"[?:]", title)[0].rstrip(" .") + "?"  # what follows is a subtitle


def _is_a_statement(sentence: str, title: str) -> bool:
    is_long = len(sentence.split()) >= _SHORTEST_SENTENCE or (not sentence.isascii() and len(sentence) >= 20)
    is_the_title = sentence in title or sentence.partition("\n")[0].strip() == title
    return is_long and not is_the_title and not sentence.endswith(QUESTION_MARKS)


def _closest(question: str, text: str, sentences: list[Span]) -> Span | None:
    """Return the sentence of the abstract or the conclusion that is most like the question, by TF-IDF.

    A document that has neither heading is searched from its start.
    """
    starts = [heading.start() for heading in _SUMMARY.finditer(text)] or [0]
    spans = [span for span in sentences if any(0 <= span[1] - start < _SUMMARY_CHARACTERS for start in starts)]
    if not spans:
        return None
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 4))
    likeness = vectors.fit_transform(text[start:end] for start, end in spans) @ vectors.transform([question]).T
    return spans[likeness.argmax()] if likeness.nnz else None
