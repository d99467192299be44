"""The jobs that a sweep's setting and seed stand for."""

import copy
import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raytrain.config.job import Job
from raytrain.config.loading import JobTree, read_tree
from raytrain.config.overrides import Overrides, change, within_stage
from raytrain.config.paths import THIS_MACHINE, Machine
from raytrain.config.stages import as_list, dotted, jobs_in, references
from raytrain.config.sweep import MAX_TRIALS, Sweep, SweepSource, read_sweep_tree
from raytrain.config.validation import suggest, validate
from raytrain.errors import InputError
from raytrain.storage import locate
from raytrain.sweep.schedulers import MUTABLE_KEYS, is_mutable
from raytrain.sweep.state import TRIALS

_RESERVED_KEYS = {"name": "name", "storage": "storage", "train.seed": "seeds"}
"""The job keys that no trial may set, each with the key of the sweep file that takes its place."""


class TrialJobs:
    """Reads and checks a sweep file, and builds the jobs of any of its trials.

    A job key comes from the last of these that sets it: the job file, the sweep's `set`, the variant, the command
    line, and the space.
    """

    def __init__(
        self,
        source: SweepSource | JobTree,
        overrides: Overrides = (),
        job_files: Mapping[str, JobTree] | None = None,
        machine: Machine = THIS_MACHINE,
    ) -> None:
        """For a sweep that was read on another `machine`, give its `tree` and its `job_files` as they were there."""
        self.tree = source if isinstance(source, JobTree) else read_sweep_tree(source, overrides)
        self.job_files = dict(job_files or {})
        """The keys of each job file that the sweep names, by its path."""
        self.sweep = validate(Sweep, self.tree.tree, self.tree.origin)
        self._folder = self.tree.folder
        self._typed = self.tree.starts
        self._machine = machine
        self._refuse_clashes()
        variant, values = self.probes()[0]
        if self.sweep.storage:
            self.storage = self._path("storage", self.sweep.storage)
        else:
            self.storage = self.jobs(variant, values, 0)[0].storage
        self.folder = locate(self.storage) / self.sweep.name
        self._refuse_idle_dimensions()
        if self.sweep.scheduler and self.sweep.scheduler.kind == "pbt" and not self.mutable_keys(variant):
            keys = ", ".join(MUTABLE_KEYS)
            raise InputError(f"pbt needs a range, in the stage that is scored, for a dropout or one of {keys}.")

    def jobs(self, variant: str, values: Mapping[str, Any], seed: int) -> list[Job]:
        """Return every stage of a trial, as its job file would give them."""
        sweep = self.sweep
        own = sweep.each_variant[variant]
        file = self._path(f"variants.{variant}.job", own.job) if own.job else self._path("job", str(sweep.job))
        if file not in self.job_files:
            self.job_files[file] = read_tree(file, ())
        tree, origin, folder, _ = copy.deepcopy(self.job_files[file])
        fixed = [(f"set.{key}", key, value) for key, value in dotted(sweep.set)]
        fixed += [(f"variants.{variant}.{key}", key, value) for key, value in dotted(own.set)]
        from_file = [(place, key, value) for place, key, value in fixed if place not in self._typed]
        typed = [(place, key, value) for place, key, value in fixed if place in self._typed]
        changes = {key: value for _, key, value in from_file + typed} | self._keys_for(values)
        starts = dict.fromkeys(changes, self._folder)
        starts |= {key: self._typed[place] for place, key, _ in typed}
        scored = self._scored_stage(tree, origin)
        prefix = f"stages.{scored}." if scored else ""
        changes |= {"train.seed": seed, f"{prefix}train.seed": seed}
        if metric := own.metric or sweep.metric:
            changes[f"{prefix}train.metric"] = metric
        change(tree, copy.deepcopy(changes))
        jobs = jobs_in(tree, f"{origin}, as the sweep changes it", folder, starts, self._machine)
        return as_list(jobs)

    def chain(self, variant: str, values: Mapping[str, Any], seed: int) -> list[Job]:
        """Return the stages that a trial runs: those that the scored stage needs, and then that one."""
        jobs = self.jobs(variant, values, seed)
        needed = {self.sweep.stage or jobs[-1].stage}
        chain: list[Job] = []
        for job in reversed(jobs):
            if job.stage in needed:
                needed |= set(references(job))
                chain.insert(0, job.model_copy(update={"storage": str(self.folder / TRIALS)}))
        return chain

    def probes(self) -> list[tuple[str, dict[str, Any]]]:
        """Return variants and settings that between them have every option, and both ends of every range.

        Each variant has a first setting, and then that setting with one of its values changed at a time.
        """
        ends = {name: each.options or list(each.bounds or ()) for name, each in self.sweep.space.items()}
        first = {name: options[0] for name, options in ends.items()}
        settings = [first, *(first | {name: option} for name, options in ends.items() for option in options[1:])]
        return [(variant, values) for variant in self.sweep.each_variant for values in settings]

    def every_kind_of_job(self) -> list[Job]:
        """Return the stages of all the probes, which between them have the largest size of a trial."""
        return [job for variant, values in self.probes() for job in self.chain(variant, values, 0)]

    def jobs_with_every_input(self) -> list[Job]:
        """Return the stages of every combination of the options that may bear on which files and modules are read."""
        _, first = self.probes()[0]
        options = {
            name: each.options
            for name, each in self.sweep.space.items()
            if any(_may_name_an_input(key) for option in each.options for key in each.keys_for(name, option))
        }
        if math.prod(map(len, options.values())) * len(self.sweep.each_variant) > MAX_TRIALS:
            raise InputError(
                f"The options of {', '.join(options)} have over {MAX_TRIALS:,} combinations to look through."
            )
        jobs = self.every_kind_of_job()
        for variant, *values in itertools.product(self.sweep.each_variant, *options.values()):
            with suppress(InputError):  # such a combination fails only its own trials
                jobs += self.chain(variant, first | dict(zip(options, values, strict=True)), 0)
        return jobs

    def mutable_keys(self, variant: str) -> list[str]:
        """Return the ranges that PBT may perturb. One that reaches an earlier stage would make another model."""
        _, first = self.probes()[0]
        earlier_stages = self.chain(variant, first, 0)[:-1]
        keys = []
        for name, dimension in self.sweep.space.items():
            if dimension.bounds and is_mutable(within_stage(name)):
                _, high = dimension.bounds
                if self.chain(variant, first | {name: high}, 0)[:-1] == earlier_stages:
                    keys.append(name)
        return keys

    def _keys_for(self, values: Mapping[str, Any]) -> dict[str, Any]:
        parts = (self.sweep.space[name].keys_for(name, value) for name, value in values.items())
        return {key: value for part in parts for key, value in part.items()}

    def _path(self, key: str, path: str) -> str:
        return self._machine.absolute(self._typed.get(key, self._folder), path)

    def _scored_stage(self, tree: Mapping[str, Any], origin: str) -> str | None:
        stages = list(map(str, tree["stages"])) if isinstance(tree.get("stages"), dict) else []
        if self.sweep.stage and self.sweep.stage not in stages:
            raise InputError(f"stage: {origin} has no stage {self.sweep.stage}.{suggest(self.sweep.stage, stages)}")
        return self.sweep.stage or (stages[-1] if stages else None)

    def _refuse_clashes(self) -> None:
        varied = {key for _, values in self.probes() for key in self._keys_for(values)}
        sets = [self.sweep.set, *(variant.set for variant in self.sweep.variants.values())]
        fixed = {key for keys in sets for key, _ in dotted(keys)}
        if reserved := (varied | fixed) & set(_RESERVED_KEYS):
            key = min(reserved)
            raise InputError(f"{key} cannot be set for a trial. Use the sweep's own key {_RESERVED_KEYS[key]}.")
        if typed := varied & {place.removeprefix("set.") for place in self._typed}:
            key = min(typed)
            raise InputError(f"{key} is one of the keys that the sweep varies. To change that, set space.{key}.")

    def _refuse_idle_dimensions(self) -> None:
        """Refuse a dimension that changes no job. Parsing each probe also finds misspelt keys and bad values."""
        chains = [(variant, values, self.chain(variant, values, 0)) for variant, values in self.probes()]
        firsts = {variant: (values, chain) for variant, values, chain in reversed(chains)}
        for name in self.sweep.space:
            unchanged = []
            for variant, values, chain in chains:
                first_values, first_chain = firsts[variant]
                if values[name] != first_values[name]:
                    unchanged.append(chain == first_chain)
            if unchanged and all(unchanged):
                raise InputError(
                    f"space: {name} changes nothing in the stages that are scored. "
                    f"If a stage sets that key itself, vary stages.NAME.{name}."
                )


def _may_name_an_input(key: str) -> bool:
    return not within_stage(key).startswith(("train.", "config.", "options.", "lora.", "cluster.", "checkpoint."))
