"""What `raytrain submit` stores in a run's folder: all that a driver on another machine needs in order to run it."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from raytrain.cluster.grant import Need
from raytrain.config.job import Job
from raytrain.config.loading import JobTree, dump_tree
from raytrain.config.paths import Machine
from raytrain.config.stages import jobs_in
from raytrain.config.yaml import yaml_codec
from raytrain.runs.layout import SUBMISSION
from raytrain.service.records import Record
from raytrain.storage import Location
from raytrain.sweep.trial_jobs import TrialJobs

Work = Job | list[Job] | TrialJobs
"""What a file can hold: a job, its stages, or a sweep."""


class StoredTree(BaseModel):
    """A `JobTree`. Its keys are kept as YAML, in which a mapping's keys need not be text."""

    model_config = ConfigDict(frozen=True)

    keys: str
    origin: str
    folder: Path
    starts: dict[str, Path]

    @classmethod
    def of(cls, tree: JobTree) -> Self:
        return cls(keys=dump_tree(tree.tree), origin=tree.origin, folder=tree.folder.absolute(), starts=tree.starts)

    def opened(self) -> JobTree:
        return JobTree(yaml_codec().load(self.keys), self.origin, self.folder, dict(self.starts))


class Definition(BaseModel):
    """A job or a sweep as its owner wrote it, and where the things that it names are now."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["run", "sweep"]
    file: StoredTree
    job_files: dict[str, StoredTree] = {}
    """The job files that a sweep names."""
    machine: Machine
    modules: str | None = None
    """The address of the copy of the user's own modules."""

    def opened(self) -> Work:
        if self.kind == "run":
            return jobs_in(*self.file.opened(), self.machine)
        job_files = {path: tree.opened() for path, tree in self.job_files.items()}
        return TrialJobs(self.file.opened(), job_files=job_files, machine=self.machine)


class Submission(Record):
    """A run as it was last submitted."""

    owner: str
    priority: int
    time: float
    webhook: str | None = None
    need: Need
    """What it needs in order to begin. Its driver says what it needs later."""
    definition: Definition


def read_submission(run: Location) -> Submission | None:
    return Submission.read(run / SUBMISSION)
