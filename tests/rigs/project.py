"""A user's folder: data files, jobs over them, and runs in this process."""

import itertools
import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from raytrain.config.loading import dump_job, job_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.runner import run_job
from raytrain.runs.callbacks import Callback
from raytrain.storage import locate
from raytrain.tasks.core.capabilities import ScoredByReference
from tests.rigs import corpora

_MODELS = dict.fromkeys(("clm", "completion", "prompted"), "gpt2") | {"sentscore": "t5", "translation": "t5"}
_MODELS |= dict.fromkeys(("summarization", "infilling", "back_translation", "word_by_word"), "bart")
_MODELS |= {"span_corruption": "t5", "electra": "electra", "permutation": "xlnet", "mlm_sop": "albert"}
_OPTIONS = {task: {"max_new_tokens": 8} for task in ("summarization", "translation", "seq2seq", "completion")}
_OPTIONS |= {"extractive_summarization": {"sentences": 1}, "prompted": {"template": "{text}:"}}
_MODELS["question_generation"] = "t5"
_OPTIONS["question_generation"] = {"max_new_tokens": 8, "num_beams": 1, "template": "{text} {text_pair}"}
_OPTIONS["back_translation"] = {"max_new_tokens": 8, "num_beams": 1}
_OPTIONS["word_by_word"] = _OPTIONS["back_translation"] | {"language_embeddings": True}
_MODELS |= {"bilm": "elmo"}
_OPTIONS |= {"graph_classification": {"fusion": "kbert"}, "graph_qa": {"candidates": 3}, "linking": {"threshold": 0}}
_MODELS["multitask"] = "t5"
_OPTIONS["multitask"] = {
    "max_new_tokens": 8,
    "num_beams": 1,
    "templates": {"words": "alice {text}", "first": "oslo {text}"},
}
_MODELS |= dict.fromkeys(("chat", "preference"), "llama")
_OPTIONS |= {task: {"max_new_tokens": 8} for task in ("chat", "preference")}
_OPTIONS["kepler"] = {"negatives": 8}
_KNOWLEDGE = {"linking": ("dictionary", corpora.DICTIONARY)}
_KNOWLEDGE |= dict.fromkeys(("graph_classification", "graph_qa"), ("graph", corpora.GRAPH))
_KNOWLEDGE["word_by_word"] = ("dictionary", [{"en": word, "de": word} for word in corpora.WORDS])


class Project:
    def __init__(self, folder, models):
        self.folder, self.models = folder, models

    def write(self, name, content):
        """Text, bytes, or rows for a JSON Lines file."""
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def job(self, task="classification", rows=(48, 18, 18), model=None, **keys):
        """`rows` has a count, or the rows, for train, dev and test. `train__lr=...` sets `train.lr`."""
        data = {"root": str(self.folder), "max_length": 64 if task in ("chat", "preference") else 32}
        for seed, (split, given) in enumerate(zip(("train", "dev", "test"), rows, strict=False)):
            if given:
                content = corpora.BY_TASK[task](given, seed) if isinstance(given, int) else given
                data[split] = self.write(f"{split}.jsonl", content).name
        if task in _KNOWLEDGE:
            key, content = _KNOWLEDGE[task]
            data[key] = self.write(f"{key}.jsonl", content).name
        tree = {
            "name": "run",
            "storage": str(self.folder / "runs"),
            "task": task,
            "model": str(self.models[model or _MODELS.get(task, "bert")]),
            "options": _OPTIONS.get(task, {}),
            "data": data,
            "train": {"steps": 12, "batch_size": 8, "micro_batch": 2, "lr": 3e-3},
        }
        if task == "link_prediction":
            tree |= {"model": "transe", "weights": "random", "config": {"hidden_size": 32}}
        return changed(tree, **keys)

    def staged(self, job, **stages):
        """The keys of a job file that has these stages under `job`."""
        return job.model_dump(mode="json", exclude_unset=True) | {"stages": stages}

    def job_file(self, job):
        return self.write(f"{job.name}.yaml", dump_job(job))


def changed(job, **keys):
    return job_from(job, {key.replace("__", "."): value for key, value in keys.items()})


def run(job, callback=None, launcher=in_this_process):
    return run_job(job, callback or Callback(), launcher)


def stopping_when(condition):
    """A venue whose run is told to stop once `condition(status)` holds."""

    @contextmanager
    def launcher(job, show_worker_output):
        with in_this_process(job, show_worker_output) as (fitted, train):
            yield (
                fitted,
                lambda run_spec, run_writer, _: train(run_spec, run_writer, lambda: condition(run_writer.status)),
            )

    return launcher


class Killed(BaseException):
    pass


class Killer(Callback):
    """Ends a run after a step, with no chance to save."""

    def __init__(self, step):
        self._step = step

    def on_status(self, status):
        if status.step == self._step and status.state == "training":
            raise Killed


class Recorder(Callback):
    def __init__(self):
        self.warnings, self.events, self.statuses = [], [], []
        self.warn, self.on_status = self.warnings.append, self.statuses.append

    def on_event(self, event):
        self.events.append(event.to_json())


def folder_of(job):
    return Path(job.storage, job.path)


def lines(job, name="metrics"):
    content = (locate(job.storage) / job.path / f"{name}.jsonl").read() or b""
    return [json.loads(line) for line in content.splitlines(keepends=True) if line.endswith(b"\n")]


def events(job, *kinds):
    return [line for line in lines(job, "events") if line["event"] in kinds]


def losses(job):
    return [line["loss"] for line in lines(job)]


def weights(job):
    content = (locate(job.storage) / job.path / "model" / "model.safetensors").read()
    assert content
    return content


def assert_undisturbed(job, result, redone=0):
    """An exact run, whatever befell it, is the same as one on a single worker that was left alone."""
    alone = changed(job, name="alone", cluster__workers=1, cluster__replica=1)
    expected = run(alone)
    assert (result.metrics, result.steps_redone) == (expected.metrics, redone)
    for key in ("step", "loss", "lr", "tokens"):
        assert [line[key] for line in lines(job)] == [line[key] for line in lines(alone)]
    assert weights(job) == weights(alone)
    evaluated = [line["step"] for line in events(job, "evaluated")]
    if redone:  # an evaluation after the checkpoint is made again too
        evaluated = list(dict.fromkeys(evaluated))
    assert evaluated == [line["step"] for line in events(alone, "evaluated")]


def sizes(job):
    """The worker counts that a run went through."""
    return [size for size, _ in itertools.groupby(line["workers"] for line in lines(job))]


def with_reference_scores(task, examples):
    """The examples as training is given them, with made-up scores where a task needs a reference model's."""
    scores = {"soft": np.float32([-9, -7])} if isinstance(task, ScoredByReference) else {}
    return [example | scores for example in examples]


def examples_in(task, items):
    return with_reference_scores(task, [example for item in items for example in item.examples])
