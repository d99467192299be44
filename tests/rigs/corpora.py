"""Made-up data that a tiny model can learn in a few dozen steps."""

import random

TOPICS = {
    "finance": ["loan", "bank", "profit", "bond", "credit"],
    "health": ["fever", "cough", "tumour", "dose", "clinic"],
    "law": ["court", "lease", "judge", "tort", "appeal"],
}
FILLERS = "the a of and in was with for on by this that new old report case year city first last".split()  # noqa: SIM905
NAMES = {"PER": ["alice", "bruno", "chen"], "LOC": ["oslo", "lima", "cairo"]}
WORDS = [*FILLERS, *(word for words in (*TOPICS.values(), *NAMES.values()) for word in words)]


def sentence(rng, topics):
    words = rng.choices(FILLERS, k=rng.randint(2, 12)) + [rng.choice(TOPICS[topic]) for topic in topics * 2]
    rng.shuffle(words)
    return " ".join(words)


def classification(count, seed=0):
    rng, topics = random.Random(seed), list(TOPICS)
    return [{"text": sentence(rng, [topics[n % 3]]), "label": topics[n % 3]} for n in range(count)]


def multi_label(count, seed=0):
    rng = random.Random(seed)
    chosen = [rng.sample(list(TOPICS), rng.randint(0, 2)) for _ in range(count)]
    return [{"text": sentence(rng, topics), "labels": topics} for topics in chosen]


def regression(count, seed=0):
    values = {"finance": -1.0, "health": 0.5, "law": 2.0}
    return [{"text": row["text"], "target": values[row["label"]]} for row in classification(count, seed)]


def ner(count, seed=0):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        tokens, tags = [], []
        for _ in range(rng.randint(1, 3)):
            kind, fillers = rng.choice(list(NAMES)), rng.choices(FILLERS, k=rng.randint(1, 4))
            tokens += [*fillers, rng.choice(NAMES[kind])]
            tags += ["O"] * len(fillers) + [f"B-{kind}"]
        rows.append({"tokens": tokens, "tags": tags})
    return rows


def language(count, seed=0):
    """Runs of consecutive words, so that each word tells the next."""
    rng = random.Random(seed)
    starts = [rng.randrange(len(WORDS)) for _ in range(count)]
    return [{"text": " ".join((WORDS * 2)[start : start + rng.randint(4, 24)])} for start in starts]


BY_TASK = {
    "classification": classification,
    "multi_label": multi_label,
    "regression": regression,
    "ner": ner,
    "mlm": language,
    "clm": language,
}
