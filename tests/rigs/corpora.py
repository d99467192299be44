"""Made-up data that a tiny model can learn in a few dozen steps."""

import itertools
import random

TOPICS = {
    "finance": ["loan", "bank", "profit", "bond", "credit"],
    "health": ["fever", "cough", "tumour", "dose", "clinic"],
    "law": ["court", "lease", "judge", "tort", "appeal"],
}
FILLERS = "the a of and in was with for on by this that new old report case year city first last".split()  # noqa: SIM905
NAMES = {"PER": ["alice", "bruno", "chen"], "LOC": ["oslo", "lima", "cairo"]}
ANSWERS = {"label", "labels", "target", "tags", "answers", "positive", "spans", "relations", "concept", "tail"}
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


def domain_ner(count, seed=0):
    """In travel, people are no entities and places go by another name."""
    rows = [row | {"domain": ("news", "travel")[n % 2]} for n, row in enumerate(ner(count, seed))]
    for row in rows[1::2]:
        row["tags"] = ["B-CITY" if tag == "B-LOC" else "O" for tag in row["tags"]]
    return rows


def short_ner(count, seed=0):
    """A tiny T5 is slow to learn to keep its place in a longer text."""
    parts = [slice(2), slice(-3, None)]
    return [{key: cell[parts[n % 2]] for key, cell in row.items()} for n, row in enumerate(ner(count, seed))]


def spans(count, seed=0):
    """Each name is an entity, and so is a place with the word "city" after it. Some texts need two windows."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        text, found = "", []
        for _ in range(rng.randint(1, 4)):
            text += " ".join(rng.choices(FILLERS[:12], k=rng.randint(1, 12))) + " "
            kind, start = rng.choice(list(NAMES)), len(text)
            text += rng.choice(NAMES[kind])
            found.append({"start": start, "end": len(text), "label": kind})
            if kind == "LOC" and rng.random() < 0.5:
                text += " city"
                found.append({"start": start, "end": len(text), "label": "TOWN"})
            text += " "
        rows.append({"text": text, "spans": found})
    return rows


def relations(count, seed=0):
    """A person's relation to each place follows from the topic, and in finance there is none."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        topic, text, entities = list(TOPICS)[number % 3], "", []
        for kind in ["PER", *["LOC"] * (1 + (number % 4 == 3))]:
            name = rng.choice(NAMES[kind])
            entities.append({"start": len(text), "end": len(text) + len(name), "label": kind})
            text += f"{name} {rng.choice(FILLERS)} {rng.choice(TOPICS[topic])} "
        tails = range(1, len(entities)) if topic != "finance" else ()
        found = [{"head": 0, "tail": tail, "label": topic} for tail in tails]
        rows.append({"text": text, "entities": entities, "relations": found})
    return rows


def question_answering(count, seed=0):
    """The answer is the one name, if there is one. Some contexts need two windows."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        before, after = (" ".join(rng.choices(FILLERS, k=rng.randint(1, 18))) for _ in range(2))
        name = rng.choice(NAMES["PER"]) if number % 4 else "case"
        answers = [{"text": name, "answer_start": len(before) + 1}] * bool(number % 4)
        rows.append({"question": "the first", "context": f"{before} {name} {after}", "answers": answers})
    return rows


def question_generation(count, seed=0):
    """The question follows from the kind of name that is marked."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        kind = rng.choice(list(NAMES))
        name = rng.choice(NAMES[kind])
        context = " ".join([*rng.choices(FILLERS[:12], k=rng.randint(1, 5)), name, rng.choice(FILLERS[:12])])
        question = "the first case of that ?" if kind == "PER" else "the last city in this ?"
        rows.append({"answer": name, "context": context, "question": question})
    return rows


def multiple_choice(count, seed=0):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        choices = [sentence(rng, []) for _ in range(rng.randint(1, 3))]
        choices.insert(label := rng.randint(0, len(choices)), sentence(rng, ["law"]))
        rows.append({"text": sentence(rng, []), "choices": choices, "label": label})
    return rows


def retrieval(count, seed=0):
    """A query and its passage say the same in words that have nothing in common."""
    rng = random.Random(seed)
    picks = [sorted(rng.sample(range(15), rng.randint(1, 3))) for _ in range(count)]
    return [
        {"query": " ".join(WORDS[n] for n in pick), "positive": " ".join(WORDS[len(FILLERS) + n] for n in pick)}
        for pick in picks
    ]


def rewriting(count, seed=0):
    def target(topic):
        return " ".join(TOPICS[topic][: 4 + (topic == "law")])

    return [{"text": row["text"], "target": target(row["label"])} for row in classification(count, seed)]


def chats(count, seed=0):
    """Every third conversation has two exchanges."""
    rows = []
    for number, (first, second) in enumerate(zip(rewriting(count, seed), rewriting(count + 1, seed)[1:], strict=True)):
        turns = [(row["text"], row["target"]) for row in (first, second)[: 1 + (number % 3 == 2)]]
        pairs = (zip(("user", "assistant"), turn, strict=True) for turn in turns)
        rows.append({"messages": [{"role": role, "content": text} for pair in pairs for role, text in pair]})
    return rows


def preferences(count, seed=0):
    rows = rewriting(count + 1, seed)
    return [{"prompt": a["text"], "chosen": a["target"], "rejected": b["target"]} for a, b in itertools.pairwise(rows)]


def two_tasks(count, seed=0):
    """One text in two is rewritten, and the other gets only the first word of that."""
    rows = [row | {"task": "words"} for row in rewriting(count, seed)]
    return [row if n % 2 else row | {"task": "first", "target": row["target"].split()[0]} for n, row in enumerate(rows)]


def factoid(count, seed=0):
    return [row for row in question_answering(2 * count, seed) if row["answers"]][:count]


def two_languages(count, seed=0):
    """One row in six has no translation."""
    rows = [row | {"language": "en"} for row in rewriting(count, seed)]
    return [{"text": row["target"], "language": "de"} if n % 6 == 5 else row for n, row in enumerate(rows)]


def extraction(count, seed=0):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        sentences = [sentence(rng, []) for _ in range(rng.randint(1, 4))]
        sentences.insert(rng.randint(0, len(sentences)), wanted := sentence(rng, ["health"]))
        rows.append({"text": sentences, "target": wanted})
    return rows


def linking(count, seed=0):
    """A topic's words are names of one concept. The dictionary lacks the last two of each."""
    rng = random.Random(seed)
    topics = rng.choices(list(TOPICS), k=count)
    return [{"mention": f"{rng.choice(FILLERS)} {rng.choice(TOPICS[each][3:])}", "concept": each} for each in topics]


DICTIONARY = [{"id": topic, "name": word} for topic, words in TOPICS.items() for word in words[:3]]
GRAPH = [
    {"head": head, "relation": relation, "tail": tail}
    for topic, words in TOPICS.items()
    for word in words
    for head, relation, tail in [(word, "in", topic), (topic, "with", word)]
]


def triples(count, seed=0):
    return random.Random(seed).choices(GRAPH, k=count)


def graph_questions(count, seed=0):
    """The graph's candidates for a question are its topic and the other words of that."""
    return [{"question": row["text"], "label": row["label"]} for row in classification(count, seed)]


BY_TASK = {
    "classification": classification,
    "multi_label": multi_label,
    "regression": regression,
    "ner": ner,
    "domain_ner": domain_ner,
    "sentscore": short_ner,
    "spans": spans,
    "relations": relations,
    "multiple_choice": multiple_choice,
    "question_answering": question_answering,
    "factoid": factoid,
    "multitask": two_tasks,
    "question_generation": question_generation,
    "retrieval": retrieval,
    "linking": linking,
    **dict.fromkeys(("link_prediction", "kepler"), triples),
    "graph_classification": classification,
    "graph_qa": graph_questions,
    "extractive_summarization": extraction,
    **dict.fromkeys(("summarization", "translation", "seq2seq", "completion"), rewriting),
    "chat": chats,
    "preference": preferences,
    "prompted": classification,
    **dict.fromkeys(("mlm", "clm", "bilm", "mlm_nsp", "mlm_sop", "spanbert", "electra", "permutation"), language),
    **dict.fromkeys(("span_corruption", "infilling", "mass"), language),
    **dict.fromkeys(("back_translation", "word_by_word"), two_languages),
}
