"""Classifiers with no pretrained weights, which train in seconds: TF-IDF with a linear model, and fastText's model."""

import itertools
import math
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_union
from sklearn.svm import LinearSVC

_WORD = r"\w+|\S"
_MOST_FEATURES = 200_000
_BUCKETS = 1 << 18
_WIDTH = 50
_BATCH = 16
_FEWEST_STEPS = 1000

RowLosses = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def tf_idf_vectorizer() -> Any:
    """Return TF-IDF over words and their pairs, and over runs of 2 to 5 characters."""
    words = TfidfVectorizer(token_pattern=_WORD, ngram_range=(1, 2), sublinear_tf=True, max_features=_MOST_FEATURES)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=_MOST_FEATURES)
    return make_union(words, characters)


def linear_margins(learnt: Any, given: np.ndarray, judged: Any, penalty: float, balanced: bool = False) -> np.ndarray:
    """Fit a linear SVM for each column of `given`, and return its margins for the rows of `judged`."""
    margins = np.zeros((judged.shape[0], given.shape[1]))
    for column, wanted in enumerate(given.T):
        if wanted.all() or not wanted.any():
            margins[:, column] = 1 if wanted.all() else -1
        else:
            weights = "balanced" if balanced else None
            classifier = LinearSVC(C=penalty, tol=0.01, dual=True, random_state=0, class_weight=weights)
            margins[:, column] = classifier.fit(learnt, wanted).decision_function(judged)
    return margins


def tf_idf(texts: Sequence[str], answers: np.ndarray, others: Sequence[str], balanced: bool) -> np.ndarray:
    """Return outputs for `others`. `answers` has a row for each text: of booleans, or of one number."""
    vectorizer = tf_idf_vectorizer()
    learnt, judged = vectorizer.fit_transform(texts), vectorizer.transform(others)
    if answers.dtype == bool:
        return linear_margins(learnt, answers, judged, 0.5, balanced)
    return np.asarray(Ridge().fit(learnt, answers).predict(judged)).reshape(len(others), 1)


def fasttext(
    texts: Sequence[str],
    answers: np.ndarray,
    others: Sequence[str],
    loss: RowLosses,
    seed: int,
    progress: Callable[[], None],
) -> np.ndarray:
    """Return outputs for `others`, from a linear layer on the mean vector of a text's words and pairs of words."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        bags = list(map(_hashed, texts))
        targets = torch.from_numpy(answers).float()
        table = torch.nn.EmbeddingBag(_BUCKETS, _WIDTH, sparse=True)
        torch.nn.init.zeros_(table.weight)  # a word that train lacks then adds nothing
        output = torch.nn.Linear(_WIDTH, answers.shape[1])

        def outputs_for(some: Sequence[torch.Tensor]) -> torch.Tensor:
            offsets = torch.tensor([0, *map(len, some[:-1])]).cumsum(dim=0)
            logits: torch.Tensor = output(table(torch.cat(list(some)), offsets))
            return logits

        rate = 0.02
        optimizers = [torch.optim.SparseAdam(table.parameters(), rate), torch.optim.Adam(output.parameters(), rate)]
        epochs = max(5, math.ceil(_FEWEST_STEPS * _BATCH / len(texts)))
        batches = [rows for _ in range(epochs) for rows in torch.randperm(len(texts)).split(_BATCH)]
        for step, rows in enumerate(batches):
            progress()
            loss(outputs_for([bags[row] for row in rows]), targets[rows]).backward()
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate * (1 - step / len(batches))
                optimizer.step()
                optimizer.zero_grad()
        return outputs_for(list(map(_hashed, others))).detach().numpy()


def _hashed(text: str) -> torch.Tensor:
    words = ["<s>", *re.findall(_WORD, text.casefold()), "</s>"]
    features = [*words, *map(" ".join, itertools.pairwise(words))]
    return torch.tensor([zlib.crc32(each.encode()) % _BUCKETS for each in features])
