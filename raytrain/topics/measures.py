"""How well a topic's words go together, and how well topics cover the labels that people gave the documents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import adjusted_mutual_info_score
from sklearn.metrics.pairwise import cosine_similarity

from raytrain.topics.fitting import Topics

WORDS_IN_A_TOPIC = 10


def top_words(topics: Topics) -> np.ndarray:
    return np.argsort(-topics.word_shares, axis=1, kind="stable")[:, :WORDS_IN_A_TOPIC]


def coherences(topics: Topics, counts: Any) -> list[float]:
    """Return each topic's mean NPMI over the pairs of its first words: -1 if no document has both, 0 by chance."""
    found = []
    for words in top_words(topics):
        present = (counts[:, words] > 0).astype(float)
        together = (present.T @ present).toarray() / counts.shape[0]
        first, second = np.triu_indices(len(words), 1)
        joint = together[first, second]
        with np.errstate(divide="ignore", invalid="ignore"):
            npmi = np.log(joint / (together[first, first] * together[second, second])) / -np.log(joint)
        found.append(float(np.where(joint > 0, npmi, -1).mean()))
    return found


def against_labels(topics: Topics, counts: Any, labels: Sequence[str]) -> dict[str, Any]:
    """Compare the topics with a column of labels. Documents that have no label or no topic are left out."""
    given = np.array(labels, dtype=object)
    usable = (given != "") & topics.document_shares.any(axis=1)
    names = sorted(set(given[usable]))
    if not names:
        return {}
    by_label = np.stack([counts[np.flatnonzero(usable & (given == name))].sum(axis=0) for name in names])
    similarities = cosine_similarity(topics.word_shares, by_label)
    nearest = similarities.argmax(axis=1)
    main = topics.document_shares[usable].argmax(axis=1)
    return {
        "mutual_information": float(adjusted_mutual_info_score(given[usable].astype(str), main)),
        "coverage": len(set(nearest.tolist())) / len(names),
        "nearest": [[names[label], float(own[label])] for label, own in zip(nearest, similarities, strict=True)],
        "uncovered": [name for label, name in enumerate(names) if label not in nearest],
    }
