"""Code for the model card, which gives raytrain's own answers with nothing but transformers.

Each example defines `predict`. A user's own task has none, since it may encode or decode in any way.
"""

import re
import string
from collections.abc import Callable
from typing import Any

import numpy as np

from raytrain.config.data import ReadOptions
from raytrain.tasks.classification import Classification
from raytrain.tasks.completion import Completion
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.task import Task
from raytrain.tasks.domain_ner import DomainEntityRecognition
from raytrain.tasks.multi_label import MultiLabel
from raytrain.tasks.multiple_choice import MultipleChoice
from raytrain.tasks.ner import EntityRecognition
from raytrain.tasks.prompted import Prompted
from raytrain.tasks.question_answering import QUESTION_TOKENS, QuestionAnswering
from raytrain.tasks.regression import Regression
from raytrain.tasks.retrieval import Retrieval
from raytrain.tasks.seq2seq import SequenceToSequence, Summarization, Translation

_LOAD = """\
{imports}import torch
from transformers import {head}, AutoTokenizer

folder = "."  # the folder that holds this card
tokenizer = AutoTokenizer.from_pretrained(folder{settings})
model = {head}.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
"""

_WINDOWS = """
def windows(length, room):
    starts = [*range(0, length - room, room - int(room * $overlap)), max(length - room, 0)]
    return [(start, min(start + room, length)) for start in starts]
"""

_IN_WINDOWS = """
def in_windows(found, first, length):
    \"\"\"For each window over the `length` tokens from `first`, its start, its end and the model's output.\"\"\"
    inputs = {name: found[name] for name in ("input_ids", "token_type_ids") if name in found}
    total = found["input_ids"].shape[1]
    for start, end in windows(length, $max_length - (total - length)):
        kept = [*range(first), *range(first + start, first + end), *range(first + length, total)]
        yield start, end, model(**{name: values[:, kept] for name, values in inputs.items()})
"""

_CUT_TEXT = """
def predict(text, text_pair=None):
    inputs = tokenizer(text, text_pair, truncation=True, max_length=$max_length, return_tensors="pt")
    logits = model(**inputs).logits[0]
"""

_WHOLE_TEXT = """
def predict(text):
    found = tokenizer(text, return_tensors="pt", verbose=False)
    parts = in_windows(found, $first, found.sequence_ids().count(0))
    logits = torch.cat([output.logits for _, _, output in parts])
"""
_POOLING = {
    "mean": "    logits = logits.mean(dim=0)\n",
    "smooth_max": "    logits = logits.logsumexp(dim=0) - torch.tensor(len(logits)).log()\n",
}

_LABEL = """\
    score, best = logits.softmax(dim=0).max(dim=0)
    return {"label": model.config.id2label[int(best)], "score": float(score)}
"""

_LABELS = """\
    scores, order = logits.sigmoid().sort(descending=True, stable=True)
    given = scores >= $threshold
    return {"labels": [model.config.id2label[n] for n in order[given].tolist()], "scores": scores[given].tolist()}
"""

_VALUE = """\
    return {"value": float(logits[0])}
"""

_EMBEDDING = """
def predict(text):
    states = model(**tokenizer(text, truncation=True, max_length=$max_length, return_tensors="pt")).last_hidden_state[0]
    return {"embedding": torch.nn.functional.normalize(%s, dim=0).tolist()}
"""

_CHOICE = """
def predict(text, choices):
    logits = []
    for choice in choices:
        inputs = tokenizer([text], [choice.strip()], return_tensors="pt")
        if inputs["input_ids"].shape[1] > $max_length:
            raise ValueError("The text is too long. raytrain would cut it.")
        logits.append(model(**{name: values[None] for name, values in inputs.items()}).logits[0, 0])
    scores = torch.stack(logits).softmax(dim=0)
    best = int(scores.argmax())
    return {"label": best + $count_from, "choice": choices[best].strip(), "scores": scores.tolist()}
"""

_ANSWER = """
def predict(question, context):
    found = tokenizer(question, context, return_offsets_mapping=True, return_tensors="pt", verbose=False)
    if found.sequence_ids().count(0) > $longest_question:
        raise ValueError("The question is too long. raytrain would cut it.")
    first, length = found.sequence_ids().index(1), found.sequence_ids().count(1)
    offsets, spans, nulls = found["offset_mapping"][0, first:].tolist(), [], []
    for start, end, output in in_windows(found, first, length):
        logits = torch.stack([output.start_logits[0], output.end_logits[0]])[:, [0, *range(first, first + end - start)]]
        chances, sums = logits.softmax(dim=1), logits[0, 1:, None] + logits[1, None, 1:]
        allowed = torch.ones_like(sums).triu().tril($max_answer_length - 1).bool()
        a, b = divmod(int(sums.masked_fill(~allowed, -torch.inf).argmax()), end - start)
        score = float(chances[0, a + 1] * chances[1, b + 1])
        spans.append((float(sums[a, b]), score, offsets[start + a][0], offsets[start + b][1]))
        nulls.append((float(logits[:, 0].sum()) - $null_margin, float(chances[:, 0].prod()), 0, 0))
    may_have_no_answer = $unanswerable
    _, score, start, end = max([*spans, min(nulls)] if may_have_no_answer else spans, key=lambda span: span[0])
    answer = context[start:end].lstrip()
    return {"answer": answer, "score": score, "start": end - len(answer), "end": end}
"""

_ENTITIES = r"""
def logits_of(words):
    '''The model was trained on words that are joined by spaces, and tags the first piece of each.'''
    found = tokenizer(" ".join(words), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ends, pieces = list(itertools.accumulate(len(word) + 1 for word in words)), [[] for _ in words]
    for piece, (start, _) in zip(found["input_ids"], found["offset_mapping"]):
        pieces[bisect.bisect(ends, start + 1)].append(piece)
    pieces = [each or [$unknown] for each in pieces]
    ids, before, after, logits = list(itertools.chain(*pieces)), $before, $after, []
    parts = windows(len(ids), $room)
    borders = [0, *((end + start) // 2 for (_, end), (start, _) in itertools.pairwise(parts)), len(ids)]
    for (start, end), (own_start, own_end) in zip(parts, itertools.pairwise(borders)):
        output = model(torch.tensor([before + ids[start:end] + after])).logits[0, len(before) :]
        logits.append(output[own_start - start : own_end - start])
    return torch.cat(logits)[[0, *itertools.accumulate(map(len, pieces[:-1]))]]


def predict(%s):
    words = list(regex.finditer(r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}_]]+|\X(?<!\s)", text))
    if not words:
        return {"entities": []}
    tags = %s
    chances, best = logits_of([word[0] for word in words])[:, list(tags)].softmax(dim=1).max(dim=1)
    names, entities, open_label = list(tags.values()), [], None
    for word, tag, chance in zip(words, [names[n] for n in best.tolist()], chances.tolist()):
        prefix, label = tag[0].upper(), tag[2:] or "ENTITY"
        if prefix != "O":
            if prefix not in "IEL" or label != open_label:
                entities.append({"label": label, "start": word.start()})
                own = []
            own.append(chance)
            covered = text[entities[-1]["start"] : word.end()]
            entities[-1] |= {"end": word.end(), "text": covered, "score": sum(own) / len(own)}
        open_label = label if prefix in "BI" else None
    return {"entities": entities}
""".replace("'''", '"""')
_TAGS_OF_A_DOMAIN = """{n: name.partition("/") for n, name in model.config.id2label.items()}
    tags = {n: tag for n, (own, _, tag) in tags.items() if own == domain.strip().casefold().replace("/", "-")}"""

_PROMPT = """
def prompt_for(text, text_pair):
    fields = {"{text}": text, "{text_pair}": text_pair}
    return re.sub(r"{text(_pair)?}", lambda field: fields[field[0]], $template)
"""

_WHOLE_PROMPT = """
def ids_of(prompt):
    ids = tokenizer(prompt, add_special_tokens=False)["input_ids"]
    if len(ids) > $room:
        raise ValueError("The text is too long. raytrain would cut it.")
    return $before + ids + $after
"""

_OPEN_PROMPT = """
def ids_of(prompt, answer="a"):
    \"\"\"Those of a prompt and those of an answer, which are tokenized as one text.\"\"\"
    ends_with_a_special_token = $ends_with_a_token
    joined = prompt + ("" if prompt[-1:].isspace() or ends_with_a_special_token else " ") + answer
    found = tokenizer(joined, add_special_tokens=False, return_offsets_mapping=True)
    length = sum(start < len(prompt.removesuffix(" ")) for start, _ in found["offset_mapping"])
    if length > $room:
        raise ValueError("The text is too long. raytrain would cut it.")
    return $before + found["input_ids"][:length], found["input_ids"][length:]
"""

_GENERATE = """
def predict(text, text_pair=""):
    ids = torch.tensor([ids_of(prompt_for(text, text_pair))%s])
    search = $search
    written = model.generate(ids, attention_mask=torch.ones_like(ids), **search)[0]
    output = tokenizer.decode(written, skip_special_tokens=True)%s
    for stop in $stop:
        output = output.partition(stop)[0]
    return {"output": output.strip()}
"""

_LIKELIEST_LABEL = """
def predict(text, text_pair=""):
    words, sums = $words, []
    for each in words.values():
        prompt, answer = ids_of(prompt_for(text, text_pair), each)
        logs = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(dim=1)
        sums.append(logs[range(len(answer)), answer].sum())
    score, best = torch.stack(sums).softmax(dim=0).max(dim=0)
    return {"label": list(words)[best], "score": float(score)}
"""


def example_for(task: Task, reading: ReadOptions) -> str | None:
    """Return the code for this task, or None if there is no short way to the same answers."""
    write = _WRITERS.get(type(task))
    has_own_framing = any(getattr(task.options, key, None) for key in ("shots", "sentence_markers", "best_windows"))
    body = write(task, reading) if write and not has_own_framing else None
    if not body:
        return None
    settings = "" if _template_has_special_tokens(task) else ", split_special_tokens=True"
    if task.tokenizer.pretrained.truncation_side != "right":
        settings += ', truncation_side="right"'
    standard = _imports_for(body, ("bisect", "itertools", "re"))
    others = _imports_for(body, ("regex",))
    imports = f"{standard}\n{others}" if standard else others
    return _LOAD.format(imports=imports, head=task.head, settings=settings) + "\n" + body


def _imports_for(code: str, modules: tuple[str, ...]) -> str:
    return "".join(f"import {name}\n" for name in modules if re.search(rf"\b{name}\.", code))


def _code(task: Task, *parts: str, **values: Any) -> str:
    """Join the parts, and fill in each `$name` from `values` or from the task's options.

    A value is only ever written as a Python literal, on one line and with no backtick.
    """
    before, after = _special_tokens_around(task)
    known = task.options.model_dump() | {
        "max_length": task.tokenizer.max_length,
        "room": task.tokenizer.max_content_length(),
    }
    known |= {"before": before, "after": after} | values
    literals = {name: repr(value).replace("`", r"\x60") for name, value in known.items()}
    return string.Template("\n".join(parts)).substitute(literals)


def _special_tokens_around(task: Task) -> tuple[list[int], list[int]]:
    """Return the ids of the special tokens before a text, and of those after it."""
    framed = task.tokenizer.add_special_tokens(np.array([-1]))["input_ids"].tolist()
    return framed[: framed.index(-1)], framed[framed.index(-1) + 1 :]


def _sequence_example(ending: str) -> "Writer":
    def write(task: Any, reading: ReadOptions) -> str | None:
        if not task.reads_windows:
            return _code(task, _CUT_TEXT + ending)
        if reading.text_pair:
            return None
        parts = _WINDOWS, _IN_WINDOWS, _WHOLE_TEXT + _POOLING[task.pooling] + ending
        return _code(task, *parts, first=task.tokenizer.prefix_length)

    return write


def _embedding_example(task: Task, reading: ReadOptions) -> str:
    return _code(task, _EMBEDDING % ("states[0]" if task.options.pooling == "cls" else "states.mean(dim=0)"))


def _question_answering_example(task: Task, reading: ReadOptions) -> str:
    longest = min(QUESTION_TOKENS, task.tokenizer.max_content_length(pair=True) // 2)
    return _code(task, _WINDOWS, _IN_WINDOWS, _ANSWER, longest_question=longest)


def _entities_example(task: Task, reading: ReadOptions) -> str | None:
    options = task.options.model_dump()
    if options.get("units") not in (None, "words") or options.get("heads") in ("adapters", "mixture"):
        return None
    if options.get("heads") == "domain":
        entities = _ENTITIES % ("text, domain", _TAGS_OF_A_DOMAIN)
    else:
        entities = _ENTITIES % ("text", "model.config.id2label")
    return _code(task, _WINDOWS, entities, unknown=task.tokenizer.unknown_id)


def _code_with_template(task: Task, *parts: str, **values: Any) -> str | None:
    """Return code that builds a prompt, or None for the first release, which tokenized templates in its own way."""
    if task.data_rules == 1:
        return None
    template = task.options.template
    before, after = _special_tokens_around(task)
    written = task.tokenizer.pretrained(template, add_special_tokens=False)["input_ids"]
    values |= {"before": [] if written[: len(before)] == before else before}
    values |= {"after": [] if written[len(written) - len(after) :] == after else after}
    return _code(task, _PROMPT, *parts, ends_with_a_token=template.endswith(_special_tokens(task)), **values)


def _special_tokens(task: Task) -> tuple[str, ...]:
    return tuple(token.content for token in task.tokenizer.pretrained.added_tokens_decoder.values() if token.special)


def _template_has_special_tokens(task: Task) -> bool:
    return any(token in task.options.model_dump().get("template", "") for token in _special_tokens(task))


def _seq2seq_example(task: Any, reading: ReadOptions) -> str | None:
    stop = [*filter(None, task.options.stop)]
    return _code_with_template(task, _WHOLE_PROMPT, _GENERATE % ("", ""), search=task.generate_kwargs(), stop=stop)


def _completion_example(task: Any, reading: ReadOptions) -> str | None:
    search = task.generate_kwargs() | {"max_new_tokens": task.tokenizer.max_content_length() - task.prompt_room}
    generate = _GENERATE % ("[0]", "[len(tokenizer.decode(ids[0], skip_special_tokens=True)) :]")
    stop = [*filter(None, task.options.stop)]
    return _code_with_template(task, _OPEN_PROMPT, generate, search=search, stop=stop, room=task.prompt_room)


def _prompted_example(task: Task, reading: ReadOptions) -> str | None:
    words = capabilities.settled_options(task)["labels"]
    longest = max(map(len, task.tokenizer.encode([f" {each}" for each in words.values()])))
    room = task.tokenizer.max_content_length() - longest + 1
    return _code_with_template(task, _OPEN_PROMPT, _LIKELIEST_LABEL, words=words, room=room)


Writer = Callable[[Any, ReadOptions], str | None]
_WRITERS: dict[type[Task], Writer] = {
    Classification: _sequence_example(_LABEL),
    MultiLabel: _sequence_example(_LABELS),
    Regression: _sequence_example(_VALUE),
    MultipleChoice: lambda task, _: _code(task, _CHOICE),
    QuestionAnswering: _question_answering_example,
    Retrieval: _embedding_example,
    **dict.fromkeys((EntityRecognition, DomainEntityRecognition), _entities_example),
    **dict.fromkeys((SequenceToSequence, Summarization, Translation), _seq2seq_example),
    Completion: _completion_example,
    Prompted: _prompted_example,
}
