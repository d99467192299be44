"""The kinds of stage that a job can be, and what reading a job file needs to know of each.

To add a kind, write one file in `pipeline/stages/` and add one line to `STAGES`. `pipeline/stages/base.py` shows how.
"""

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

from raytrain.config.section import Section

STAGES = {
    "train": "raytrain.pipeline.stages.train:TrainStage",
    "export": "raytrain.pipeline.stages.export:ExportStage",
    "merge": "raytrain.pipeline.stages.merge:MergeStage",
    "vocabulary": "raytrain.pipeline.stages.vocabulary:VocabularyStage",
    "corpus": "raytrain.pipeline.stages.corpus:CorpusStage",
    "questions": "raytrain.pipeline.stages.questions:QuestionsStage",
    "topics": "raytrain.pipeline.stages.topics:TopicsStage",
    "lexicon": "raytrain.pipeline.stages.lexicon:LexiconStage",
    "label": "raytrain.pipeline.stages.label:LabelStage",
    "gguf": "raytrain.pipeline.stages.gguf:GgufStage",
    "baseline": "raytrain.pipeline.stages.baseline:BaselineStage",
}
"""The class of each kind, by the name of its section in a job file. A job that has no other kind's section trains."""

MODEL_LABELLED = "model-labelled"
"""The output folder of a label stage. A job that reads one says so, in a warning or on its model's card."""

MODEL_SETTINGS = ("weights", "init", "config", "tokenizer", "lowercase", "layers")
"""The top-level keys that say how to build `model`, and so mean nothing for another model."""


def stage_class(kind: str) -> Any:
    """Import the `Stage` subclass of a kind."""
    return pkgutil.resolve_name(STAGES[kind])


def section_kinds() -> list[str]:
    """Return the kinds that a job chooses by having their section, which is all but `train`."""
    return [kind for kind in STAGES if kind != "train"]


class StageSection(Section):
    """The section of a job file that makes the job a stage of some kind, such as `export:` or `corpus:`.

    Its fields are the section's keys. Its class variables say how those keys relate to the rest of the file.
    """

    output: ClassVar[str] = "output"
    """The folder that the stage leaves in its run folder. Later stages can start from `model`, and train on `corpus`
    or `questions`."""
    model_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that name one model or several: a folder, an address, a hub name or `"@stage"`."""
    file_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that name one file or several: a path, a glob, an address or an earlier `"@stage"`'s output folder."""
    job_keys: ClassVar[tuple[str, ...]] = ()
    """Which of the top-level keys `task`, `model` and `data` the stage reads. The others are emptied."""
    not_inherited: ClassVar[tuple[str, ...]] = (*MODEL_SETTINGS, "lora", "distill")
    """The top-level keys that the stage does not inherit in a file with `stages`."""
    passed_on: ClassVar[tuple[str, ...]] = ()
    """The top-level keys that a later stage takes from this one when its `model` is this one's."""
    may_be_bare: ClassVar[bool] = True
    """Whether the section's name with nothing under it, in one of `stages`, asks for the defaults or for no section."""

    @classmethod
    def complete_job(cls, job: dict[str, Any], kind: str) -> dict[str, Any]:
        """Return a job's keys, before validation, with those filled in that this kind does not ask the user for."""
        job = dict(job)
        if "task" not in cls.job_keys:
            job |= {"task": "", "options": {}}
        if "model" not in cls.job_keys:
            job |= {"model": "", "tokenizer": None}
        if "data" not in cls.job_keys:
            job |= {"data": {}}
        return job

    @property
    def main_model(self) -> str | None:
        """The model of this section that is also the job's `model`, if there is one."""
        return None

    def describe_origin(self, quote: Callable[[str], str]) -> str:
        """Return the sentence of a model card that says how the stage made its model. `quote` shows a model's name."""
        models = ", ".join(quote(name) for _, name in self.names_in(self.model_keys))
        return f"Made with raytrain from {models}." if models else "Made with raytrain."

    def names_in(self, keys: Iterable[str]) -> list[tuple[str, str]]:
        """Return each model or file that these keys name, after its key."""
        found = []
        for key in keys:
            value = getattr(self, key)
            names = value if isinstance(value, tuple | list) else [value]
            found += [(key, name) for name in names if name]
        return found

    def with_names(self, keys: Iterable[str], change: Callable[[str, str], str]) -> Self:
        """Return a copy in which `change(key, name)` replaces each model or file that these keys name."""
        changed: dict[str, Any] = {}
        for key in keys:
            value = getattr(self, key)
            if isinstance(value, tuple | list):
                changed[key] = type(value)(change(key, name) if name else name for name in value)
            elif value:
                changed[key] = change(key, value)
        return self.model_copy(update=changed)


class ModelStageSection(StageSection):
    """The section of a stage that works on one trained model, which becomes the job's `model` too.

    In a file with `stages`, the model is by default that of the stage before, and the stage inherits its top-level
    keys from the stage that made the model.
    """

    model_keys: ClassVar[tuple[str, ...]] = ("model",)
    job_keys: ClassVar[tuple[str, ...]] = ("model",)

    model: str

    @classmethod
    def complete_job(cls, job: dict[str, Any], kind: str) -> dict[str, Any]:
        section = job[kind]
        completed = super().complete_job(job, kind)
        if not isinstance(section, dict):
            return completed
        model = section.get("model") or job.get("model")
        if not model:
            return completed
        return completed | {"model": model, kind: section | {"model": model}}

    @property
    def main_model(self) -> str:
        return self.model
