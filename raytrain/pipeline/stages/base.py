'''The `Stage` protocol, which every kind of job follows, and how to add a kind.

A new kind of stage is one file in this folder and one line in `STAGES`, in `config/stage_kinds.py`:

    "census": "raytrain.pipeline.stages.census:CensusStage",

The file has two classes. One is the kind's section of a job file, and the other does the work:

    import json

    from pydantic import PositiveInt

    from raytrain.config.stage_kinds import ModelStageSection
    from raytrain.pipeline.stages.base import Stage, StageContext, StageResult


    class Census(ModelStageSection):
        """The `census` section. It inherits the key `model`."""

        largest: PositiveInt = 3


    class CensusStage(Stage[Census]):
        """Counts the weights in each tensor of a model."""

        Options = Census

        def check(self) -> str:
            return f"It will list the {self.options.largest} largest tensors."

        def run(self, context: StageContext) -> StageResult:
            sizes = {}
            for name, tensor in context.open_model().torch_module("cpu").named_parameters():
                context.progress("counting")
                sizes[name] = tensor.numel()
            with context.writing_output() as folder:
                (folder / "sizes.json").write_text(json.dumps(sizes))
            largest = sorted(sizes, key=lambda name: -sizes[name])[: self.options.largest]
            return StageResult(f"{sum(sizes.values()):,} weights", report={name: sizes[name] for name in largest})

A job file can now say `census: {model: runs/tuned}`, or have `sizes: {census: {largest: 5}}` among its `stages`, where
the model is by default that of the stage before. The keys are validated and suggested like any others, and paths and
"@stage" references are resolved. A finished stage is not run again, and one whose keys, models or files have changed is
refused. The output is the folder `output` in the stage's run folder, and the report is in its `result.json`.

To go further:

- To make a model that later stages and `raytrain.load` accept, put `output = "model"` in the section. Then change the
  module that `context.open_model().torch_module("cpu")` gives, and pass it to `context.write_model`. raytrain does not
  score that model unless the stage returns `scores`, as `merge.py` does, or an export follows.
- `StageSection`, in `config/stage_kinds.py`, says how a section declares keys that name models or files, that it reads
  the job's `data`, or that its output is a model. Use it as the base class if the stage does not work on one model.
- `Stage`, below, lists the methods in the order in which they are called. All but `run` have a default.
- Reading a job that has the section imports the file, so import torch and transformers inside the methods.
- Add a row for each new key to `docs/job-file.md`. A test compares that page with the sections.
'''

import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from raytrain.config.first_keys import stable_dump
from raytrain.config.job import Job
from raytrain.config.section import Section
from raytrain.config.stage_kinds import stage_class
from raytrain.data.io.sources import Source, find_sources
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.data.prepared import Prepared
from raytrain.errors import Stopped
from raytrain.pipeline.launchers import TrainFunction
from raytrain.pipeline.stored_run import INPUTS_FORMAT, Inputs, run_folder
from raytrain.runs.events import OutputReady
from raytrain.runs.layout import new_draft
from raytrain.runs.result import FinalScores, RunSummary
from raytrain.runs.writer import RunWriter
from raytrain.storage import Location, locate
from raytrain.storage.location import digest, file_digest, without_nan
from raytrain.training.run_spec import RunSpec

if TYPE_CHECKING:
    import torch

    from raytrain.inference.saved_model import SavedModel
    from raytrain.tasks.core.task import Task

OptionsT = TypeVar("OptionsT", bound=Section)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that can be settled about a job with no cluster, and before the stages that it names have run."""

    job: Job
    """The job, with every default filled in that does not depend on the cluster."""
    data: Prepared
    warnings: list[str] = field(default_factory=list)
    summary: str = ""
    """What `Stage.check` said."""
    commits: dict[str, str] = field(default_factory=dict)
    """The commit of each model that the job names on the hub, and the version of each that it names in a storage."""
    tokenizer_key: str = ""
    """If the stage learns a tokenizer, the keys that decide it. A sweep cannot rank losses across tokenizers."""

    @property
    def task(self) -> "Task | None":
        """The task that scores the stage's model, or None if the stage has no score."""
        return None

    @property
    def has_dev(self) -> bool:
        """Whether the stage is scored on dev data."""
        return "dev" in self.data.summary.splits

    @property
    def parameters(self) -> int:
        return 0

    @property
    def steps(self) -> int:
        return 0


@dataclass(frozen=True)
class StageResult:
    """What a stage adds to `result.json`, and so to the `Result` that is returned and printed."""

    summary: str = ""
    """A few words to print after "NAME finished:"."""
    report: dict[str, Any] = field(default_factory=dict)
    """Any JSON values. They become `Result.report`, and are printed as a table."""
    scores: FinalScores | None = None
    """The scores of the stage's model, if it has any."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Values for fields of `Result` that belong to one built-in kind, such as `comparison`."""


class StageContext:
    """What a running stage is given: its inputs, a folder for its output, and a way to show progress and to stop."""

    def __init__(
        self,
        run_spec: RunSpec,
        run_writer: RunWriter,
        stop_requested: Callable[[], bool],
        state: str,
        train: TrainFunction | None,
    ) -> None:
        self.run_spec = run_spec
        self.draft = new_draft()
        """The output's folder, within the run's, until the stage has finished. Set it to resume work that is there."""
        self._run_writer = run_writer
        self._stop_requested = stop_requested
        self._state = state
        self._train = train
        self._message = ""

    def progress(self, message: str | None = None) -> None:
        """Call `check_stop`, and show that the stage is alive and, given a message, what it is doing now.

        Call this every few seconds or more often, or `raytrain status` will take the run for interrupted.
        """
        self.check_stop()
        if message is not None:
            self._message = message
        self._run_writer.update(self._state, 0, self._message)

    def check_stop(self) -> None:
        """Raise `Stopped` if Ctrl-C or SIGTERM has come. Repeating the command then calls `Stage.run` afresh."""
        if self._stop_requested():
            raise Stopped

    def warn(self, text: str) -> None:
        self._run_writer.callback.warn(text)

    def open_model(self) -> "SavedModel":
        """Open the job's `model`, which must have been trained for a task."""
        from raytrain.inference.saved_model import SavedModel

        return SavedModel.open(self.run_spec.model.fetch(), self.run_spec.job.model)

    def writing_output(self) -> AbstractContextManager[Path]:
        """Return a context with a local folder to fill. Its files become the output once the stage has finished."""
        return (self.run_spec.run / self.draft).writing()

    def write_model(self, module: "torch.nn.Module", like: "SavedModel") -> None:
        """Make `module` the output, as a model that is used in the same way as `like`, with a card of its own.

        The stage's section must say `output = "model"`. An ONNX file of `like` is left out, as it has the old weights.
        """
        from raytrain.inference.card import model_card
        from raytrain.models.hf import save_model
        from raytrain.tasks.core import capabilities

        job = self.run_spec.job.model_copy(update={"task": like.metadata.task})
        job = job.with_values("data", **dict(like.metadata.reading))
        with self.writing_output() as folder:
            save_model(module, folder)
            capabilities.save(like.task, folder, module.config)
            like.metadata.model_copy(update={"onnx": None}).write(folder)
            (folder / "README.md").write_text(model_card(job, like.task, like.config, 0, {}), encoding="utf-8")

    def train(self) -> None:
        """Run the training loop on the workers that the launcher has started. Only a job that trains has any."""
        assert self._train is not None
        self._train(self.run_spec, self._run_writer, self._stop_requested)

    def finish(self, result: StageResult) -> None:
        """Record what `Stage.run` returned. The runner calls this."""
        draft = self.run_spec.run / self.draft
        if not draft.files():  # an object store has no empty folders
            (draft / "report.json").write_json(without_nan(result.report))
        fields = dict(result.fields)
        if result.summary:
            fields["summary"] = result.summary
        if result.report:
            fields["report"] = result.report
        output = self.run_spec.job.output
        if output != "model" and "corpus" not in fields:  # `Result` tells these two without being told
            fields["output_name"] = output
        self._run_writer.record(OutputReady(draft=self.draft, summary=RunSummary(scores=result.scores, details=fields)))


class Stage(ABC, Generic[OptionsT]):
    """One kind of job. The docstring of this module shows how to write one.

    An instance is made for each call, and a sweep calls `run` in another process than `plan`. So keep nothing in
    `self` from one method to the next.
    """

    Options: type[OptionsT]
    """The class of the kind's section in a job file."""
    state = "running"
    """What the run's status says while the stage works."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.options: OptionsT = getattr(job, job.kind)

    def plan(self, prepare_options: PrepareOptions, run: Location) -> Plan:
        """Settle the job, or raise `InputError`. By default this sees that its models and files are there.

        Every stage is planned before the first one runs, so an earlier stage's output may be a stand-in, such as a
        model with no weights. `run` is the job's folder, which may hold an earlier attempt.
        """
        from raytrain.models import hf

        for names in self._models().values():
            for name in names:
                hf.refuse_pickled_weights(name)
        files = {source.name: file_digest(source.path) for found in self._files().values() for source in found}
        return Plan(job=self.job, data=Prepared.empty(locate(self.job.storage), files))

    def check(self) -> str:
        """Raise `InputError` for any other mistake, and return a sentence for `raytrain check` to print, or "".

        This follows `plan` at once, in `run` as well as in `check`, and may meet the same stand-ins.
        """
        return ""

    def write_stand_in(self, plan: Plan, folder: Path) -> None:
        """Write enough of the stage's output into a new folder for later stages to be planned before this one has run.

        By default a model is the job's `model` without its weights, and any other output is one empty file.
        """
        from raytrain.models import hf

        folder.mkdir(parents=True)
        if self.job.output != "model" or not self.job.model:
            (folder / "stand-in").touch()
            return
        for file in hf.find_folder(self.job.model, weights=False).iterdir():
            if file.is_file() and not file.name.startswith(("model.", "model-")):
                shutil.copyfile(file, folder / file.name)

    def materialize(self, plan: Plan) -> tuple[RunSpec, Inputs]:
        """Fetch what the stage reads, and return where it is, with hashes of its content for `inputs.json`.

        The hashes are part of the run's fingerprint. By default they cover each model's weights and each file.
        """
        from raytrain.models import hf

        def weights_digest(name: str) -> str:
            return digest([file_digest(file) for file in hf.weight_files(hf.find_folder(name, weights=True), name)])

        job = self.job
        contents = {key: [weights_digest(name) for name in names] for key, names in self._models().items()}
        for key, sources in self._files().items():
            contents[key] = [plan.data.files[source.name] for source in sources]
        if "data" in contents:  # how its files are read counts too, but not where they are
            reading = job.data.with_paths(lambda _key, _path, _root: "").model_copy(update={"root": None})
            contents["data"].append(digest(stable_dump(reading)))
        model = locate(hf.find_folder(job.model, weights=True) if job.model else job.storage)
        inputs = {"format_version": INPUTS_FORMAT, "kind": job.kind, "contents": contents}
        return RunSpec(job, model, plan.data, run_folder(job)), inputs

    def fingerprint_keys(self) -> dict[str, Any]:
        """Return the dotted keys that decide the output, with their values. A run in which one changes is refused.

        By default these include the section's, less those that name a model or a file: those say only where something
        is, and its content is compared instead. A key at its default is left out, so a section can gain keys.
        """
        job = self.job
        assert job.section is not None
        locations = [f"{job.kind}.{key}" for key in (*job.section.model_keys, *job.section.file_keys)]
        return keys_in_sections(job, ["options", job.kind], but=locations)

    def changed_inputs(self, before: Job, old: Inputs, new: Inputs) -> list[str]:
        """Say how the inputs differ from the `old` ones of `before`, the job of this kind that began the run."""
        keys = old["contents"] | new["contents"]
        return [f"what {key} names has changed" for key in keys if old["contents"].get(key) != new["contents"].get(key)]

    @abstractmethod
    def run(self, context: StageContext) -> StageResult | None:
        """Do the work, on the driver. Only training returns None, since its workers report the result themselves."""

    def parents(self, run_spec: RunSpec, inputs: Inputs) -> dict[str, Any]:
        """Return the models that the output came from, for its provenance."""
        models = []
        for key, names in self._models().items():
            for name, weights in zip(names, inputs["contents"][key], strict=True):
                models.append({"source": name, "weights": weights})
        return {"models": models}

    def _models(self) -> dict[str, list[str]]:
        """Return the models that the stage reads, by key. The job's `model` may only repeat one of its section's."""
        found = defaultdict(list)
        for key, name in self.job.named_models():
            if key != "tokenizer":
                found[key].append(name)
        if self.job.section and self.job.section.main_model:
            del found["model"]
        return found

    def _files(self) -> dict[str, list[Source]]:
        """Return the files that the stage reads, by key."""
        found: dict[str, list[Source]] = defaultdict(list)
        for key, path in self.job.named_files():
            found[key] += find_sources([path])
        if self.job.section and "data" in self.job.section.job_keys:
            data = self.job.data
            for corpus in data.corpora.values():
                found["data"] += find_sources(corpus.train, corpus.root)
            found["data"] += find_sources([*data.dev, *data.test, *data.terms], data.root)
        return found


def stage_for(job: Job) -> Stage[Any]:
    """Return the stage of a job's kind."""
    return stage_class(job.kind)(job)


def keys_in_sections(job: Job, sections: list[str], but: list[str]) -> dict[str, Any]:
    """Return the dotted keys of these sections except `but`, and the top-level keys that every fingerprint has."""
    tree = stable_dump(job)
    keys = {f"{section}.{key}": value for section in sections for key, value in (tree[section] or {}).items()}
    keys = {key: value for key, value in keys.items() if key not in but}
    keys |= {"task": job.task.lower(), "weights": job.weights, "init": job.init, "layers": tree["layers"]}
    return keys | {f"data.mix.{name}.weight": source.weight for name, source in job.data.mix.items()}
